"""Applies a report from a slot that no longer holds its operation, such as one that froze and woke.

Such a slot cannot change the run as a holder does, but what it says is never dropped. A receipt settles an
effect that is still unknown, and takes the place of a next attempt that has not been sent. Otherwise it is
checked against the record, and reported as a conflict if the effect may exist twice or the record denies it.
"""

from msgspec.structs import replace

from chordal.rules.attempts.claims import Claim
from chordal.rules.effects import reconciliation, senders, settlement
from chordal.rules.operations.endings import begin_attempt, report_error
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Failure
from chordal_shared.model.deferred import RecheckEffect
from chordal_shared.model.effect import Effect, EffectEvent
from chordal_shared.model.events import ConflictEvent, LateEvent, SettledEvent
from chordal_shared.model.fields import owed_field
from chordal_shared.model.lifecycle import READY, RETRYING, RUNNING, SETTLED
from chordal_shared.model.records import Conflict, Ending, Operation

_RECEIPTS = ("returned", "unusable", "committed")


def apply_late_report(tx: Transaction, claimed: Claim, ending: Ending, slot: str) -> None:
    at, call = claimed.at, claimed.call
    op = tx.read(at.id)
    tx.record(at.id, LateEvent(ending.kind, slot, ending.failure), call.attempt)
    if op is None or not call.contract.guarded:
        return
    if call.probing:
        if ending.kind == "committed":
            _apply_late_verdict(tx, claimed, op, replace(ending, kind="returned"), slot)
        return
    tx.set(owed_field(tx.run.id, at.id, call.attempt), None)
    effect = op.effect
    is_sender = effect is not None and (call.attempt, slot) in effect.senders
    if is_sender:
        op = tx.edit(at.id)
        senders.end_sender(tx, op, call.attempt, may_land=ending.kind != "declined")
    is_in_doubt = effect is not None and reconciliation.is_unsettled(op) and effect.attempt == call.attempt
    if op.state == RUNNING and (is_sender or is_in_doubt):
        _apply_while_in_doubt(tx, claimed, tx.edit(at.id), ending, is_sender)
    elif ending.kind in _RECEIPTS:
        _apply_after_settlement(tx, claimed, op, ending, slot)


def apply_report_after_sealing(tx: Transaction, claimed: Claim, kind: str, slot: str) -> None:
    """Reports a receipt that the sealed record does not account for. `tx` is the fleet's, not a run's."""
    call = claimed.call
    if call.probing:
        return
    owed = owed_field(call.run_id, call.operation, call.attempt)
    is_on_record = bool(tx.read_field(owed, bool))
    tx.set(owed, None)
    if call.contract.dedup_window is None:
        is_news = not is_on_record and _may_be_repeat(tx, claimed)
    else:
        # Within the window it repeats nothing, but it may be the only request that landed.
        is_news = not is_on_record or _may_be_repeat(tx, claimed)
    if kind in _RECEIPTS and is_news:
        tx.outbox.conflicts.append(_conflict(claimed, Ending(kind), slot))


def _apply_late_verdict(tx: Transaction, claimed: Claim, op: Operation, ending: Ending, slot: str) -> None:
    effect = op.effect
    # Once there is a later attempt, what the probe found may be that attempt's work.
    if effect is None or op.attempt != claimed.call.attempt or op.open_calls:
        return
    if reconciliation.is_unsettled(op):
        at, found = claimed.at, EffectEvent.FOUND
        settlement.settle_committed(tx, at, tx.edit(at.id), ending.outputs, "probe", effect.attempt, found)
    elif effect.status == "absent":
        _apply_after_settlement(tx, claimed, op, ending, slot)


def _apply_while_in_doubt(
    tx: Transaction, claimed: Claim, op: Operation, ending: Ending, is_sender: bool
) -> None:
    at, kind = claimed.at, ending.kind
    holds_the_run = kind == "unusable" or reconciliation.is_key_reused(ending)
    is_decisive = kind == "returned" or (holds_the_run and senders.effect_of(op).status != "committed")
    if is_decisive:
        tx.cancel_timer(RecheckEffect(at.id, op.fence))
        op.fence, op.holder = op.fence + 1, None
    if op.open_calls:
        if is_decisive:
            op.ending, op.waiting = ending, "calls"
    elif is_decisive:
        reconciliation.after_attempt(tx, at, op, claimed.call.attempt, ending)
    elif kind == "declined" and is_sender and senders.is_only_request(tx, op):
        # Its failure does not stand: it may have been refused only because it had been given up.
        settlement.settle_absent(tx, at, op, "step", EffectEvent.DECLINED)
    elif is_sender:
        reconciliation.after_sender_ended(tx, at, op)


def _apply_after_settlement(
    tx: Transaction, claimed: Claim, op: Operation, ending: Ending, slot: str
) -> None:
    at, attempt, effect = claimed.at, claimed.call.attempt, op.effect
    if effect and effect.status == "committed" and effect.attempt == attempt:
        return
    if op.state in (READY, RETRYING) or (ending.kind == "returned" and _may_be_called_again(tx, op)):
        _replace_next_attempt(tx, claimed, tx.edit(at.id), ending)
    elif _may_be_repeat(tx, claimed) or _record_denies_effect(op):
        conflict = _conflict(claimed, ending, slot)
        tx.outbox.conflicts.append(conflict)
        tx.record(at.id, ConflictEvent(conflict.key, slot), attempt)
        message = f"attempt {attempt} took effect under key {conflict.key} after it had been given up"
        report_error(tx, at, op, Failure("CH-4111", message))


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
    at, call = claimed.at, claimed.call
    if op.state == RETRYING:
        tx.move(at, op, READY)
    begin_attempt(tx, at, op)
    op.waiting = op.failure = None
    op.effect = Effect(call.contract, attempt=call.attempt, in_doubt=1)
    tx.record(at.id, SettledEvent("committed", "a late receipt"), call.attempt)
    reconciliation.after_attempt(tx, at, op, call.attempt, ending)


def _may_be_repeat(tx: Transaction, claimed: Claim) -> bool:
    contract = claimed.call.contract
    if contract.dedup_window is not None:
        return tx.run.now() > claimed.window_end
    # A fenced remote answers an idempotent step's late request with the one effect that it has.
    return not (contract.repeatable or (contract.idempotent and contract.fences))


def _conflict(claimed: Claim, ending: Ending, slot: str) -> Conflict:
    call = claimed.call
    key = identities.idempotency_key(call.key_seed)
    return Conflict(call.run_id, call.operation, call.attempt, key, slot, ending.outputs)
