"""Applies a report from a slot that no longer holds its operation, such as one that froze and woke.

Such a slot cannot change the run as a holder does, but what it says is never dropped. A receipt settles an
effect that is still unknown, and takes the place of a next attempt that has not been sent. Otherwise it is
checked against the record, and reported as a conflict if the effect may exist twice or the record denies it.
"""

from msgspec.structs import replace

from chordal.rules.attempts.claims import Claim
from chordal.rules.effects import reconciliation, senders, settlement
from chordal.rules.effects.call_errors import is_let_through
from chordal.rules.operations.endings import begin_attempt, report_error
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Failure
from chordal_shared.model.deferred import RecheckEffect
from chordal_shared.model.effect import Effect, EffectEvent, EffectState
from chordal_shared.model.events import ConflictEvent, LateEvent, SettledEvent
from chordal_shared.model.fields import LATEST_WITH_KEY, owed_field
from chordal_shared.model.lifecycle import READY, RETRYING, RUNNING, SETTLED
from chordal_shared.model.operation_id import stable_id
from chordal_shared.model.records import Conflict, Ending, Operation

_RECEIPTS = ("returned", "unusable", "committed")


def apply_late_report(tx: Transaction, claimed: Claim, ending: Ending, slot: str) -> None:
    ref, invocation = claimed.ref, claimed.invocation
    op = tx.read(ref.id)
    tx.record(ref.id, LateEvent(ending.kind, slot, ending.failure), invocation.attempt)
    if op is None or not invocation.contract.guarded:
        return
    if invocation.probing:
        if ending.kind == "committed":
            _apply_late_verdict(tx, claimed, op, replace(ending, kind="returned"), slot)
        return
    tx.set(owed_field(tx.run.id, ref.id, invocation.attempt), None)
    effect = op.effect
    is_sender = effect is not None and (invocation.attempt, slot) in effect.senders
    if is_sender:
        op = tx.edit(ref.id)
        senders.end_sender(tx, op, invocation.attempt, may_land=ending.kind != "declined")
    is_in_doubt = (
        effect is not None and reconciliation.is_unsettled(op) and effect.attempt == invocation.attempt
    )
    if op.state == RUNNING and (is_sender or is_in_doubt):
        _apply_while_in_doubt(tx, claimed, tx.edit(ref.id), ending, is_sender)
    elif ending.kind in _RECEIPTS:
        _apply_after_settlement(tx, claimed, op, ending, slot)


def apply_report_after_sealing(tx: Transaction, claimed: Claim, kind: str, slot: str) -> None:
    """Reports a receipt that the sealed record does not account for. `tx` is the fleet's, not a run's."""
    invocation = claimed.invocation
    if invocation.probing:
        return
    owed = owed_field(invocation.run_id, invocation.operation, invocation.attempt)
    is_on_record = bool(tx.read_field(owed, bool))
    tx.set(owed, None)
    if invocation.contract.dedup_window is None:
        is_news = not is_on_record and _may_be_repeat(tx, claimed)
    else:
        # Within the window it repeats nothing, but it may be the only request that landed.
        is_news = not is_on_record or _may_be_repeat(tx, claimed)
    if kind in _RECEIPTS and is_news:
        tx.outbox.conflicts.append(_conflict(claimed, Ending(kind), slot))


def _apply_late_verdict(tx: Transaction, claimed: Claim, op: Operation, ending: Ending, slot: str) -> None:
    effect = op.effect
    # Once there is a later attempt, what the probe found may be that attempt's work.
    if effect is None or op.attempt != claimed.invocation.attempt or op.open_calls:
        return
    if reconciliation.is_unsettled(op):
        ref, found = claimed.ref, EffectEvent.FOUND
        settlement.settle_committed(tx, ref, tx.edit(ref.id), ending.outputs, "probe", effect.attempt, found)
    elif effect.status == "absent" and not _has_later_round(tx, claimed.ref.id):
        _apply_after_settlement(tx, claimed, op, ending, slot)


def _has_later_round(tx: Transaction, operation: str) -> bool:
    """Whether a retried loop or subworkflow has since claimed the same step, under the same key."""
    return tx.read_field(LATEST_WITH_KEY + stable_id(operation), str) not in (None, operation)


def _apply_while_in_doubt(
    tx: Transaction, claimed: Claim, op: Operation, ending: Ending, is_sender: bool
) -> None:
    ref, kind, state = claimed.ref, ending.kind, senders.effect_of(op).state
    holds_the_run = kind == "unusable" or reconciliation.is_key_reused(ending)
    is_decisive = kind == "returned" or (holds_the_run and state is not EffectState.UNUSABLE)
    if is_decisive:
        tx.cancel_timer(RecheckEffect(ref.id, op.fence))
        op.fence, op.holder = op.fence + 1, None
    if op.open_calls:
        if is_decisive:
            op.ending, op.waiting = ending, "calls"
    elif is_decisive:
        reconciliation.after_attempt(tx, ref, op, claimed.invocation.attempt, ending)
    elif (
        kind == "declined"
        and is_sender
        and senders.is_only_request(tx, op)
        and not is_let_through(tx, ref, op, ending.failure)
    ):
        # Its failure does not stand: it may have been refused only because it had been given up.
        settlement.settle_absent(tx, ref, op, "step", EffectEvent.DECLINED)
    elif is_sender:
        reconciliation.after_sender_ended(tx, ref, op)


def _apply_after_settlement(
    tx: Transaction, claimed: Claim, op: Operation, ending: Ending, slot: str
) -> None:
    ref, attempt, effect = claimed.ref, claimed.invocation.attempt, op.effect
    if effect and effect.status == "committed" and effect.attempt == attempt:
        return
    if op.state in (READY, RETRYING) or (ending.kind == "returned" and _may_be_called_again(tx, op)):
        _replace_next_attempt(tx, claimed, tx.edit(ref.id), ending)
    elif _may_be_repeat(tx, claimed) or _record_denies_effect(op):
        conflict = _conflict(claimed, ending, slot)
        tx.outbox.conflicts.append(conflict)
        tx.record(ref.id, ConflictEvent(conflict.key, slot), attempt)
        message = f"attempt {attempt} took effect under key {conflict.key} after it had been given up"
        report_error(tx, ref, op, Failure("CH-4111", message))


def _record_denies_effect(op: Operation) -> bool:
    if op.effect is None or op.effect.contract.repeatable:
        return False
    return op.state in SETTLED and op.effect.status != "committed"


def _may_be_called_again(tx: Transaction, op: Operation) -> bool:
    if op.sub_call is None or op.effect is None or op.effect.status != "absent":
        return False
    caller = tx.read(op.sub_call.caller)
    return caller is not None and caller.state not in SETTLED


def _replace_next_attempt(tx: Transaction, claimed: Claim, op: Operation, ending: Ending) -> None:
    """Lets the receipt stand for the next attempt, which has not been sent and now need not be."""
    ref, invocation = claimed.ref, claimed.invocation
    if op.state == RETRYING:
        tx.move(ref, op, READY)
    begin_attempt(tx, ref, op)
    op.waiting = op.failure = None
    op.effect = Effect(invocation.contract, attempt=invocation.attempt, in_doubt=1)
    tx.record(ref.id, SettledEvent("committed", "a late receipt"), invocation.attempt)
    reconciliation.after_attempt(tx, ref, op, invocation.attempt, ending)


def _may_be_repeat(tx: Transaction, claimed: Claim) -> bool:
    contract = claimed.invocation.contract
    if contract.dedup_window is not None:
        return tx.run.now() > claimed.window_end
    # A fenced remote answers an idempotent step's late request with the one effect that it has.
    return not (contract.repeatable or (contract.idempotent and contract.fences))


def _conflict(claimed: Claim, ending: Ending, slot: str) -> Conflict:
    invocation = claimed.invocation
    key = identities.idempotency_key(invocation.key_seed)
    return Conflict(invocation.run_id, invocation.operation, invocation.attempt, key, slot, ending.outputs)
