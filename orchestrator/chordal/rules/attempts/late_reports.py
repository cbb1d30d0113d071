"""Reports from a slot that no longer holds the operation. They are kept, and a receipt is never dropped."""

from msgspec.structs import replace

from chordal.rules.attempts.claims import Claim
from chordal.rules.effects import reconciliation
from chordal.rules.operations.endings import begin_attempt, report_error
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Failure
from chordal_shared.model.lifecycle import READY, RETRYING, RUNNING, SETTLED
from chordal_shared.model.records import Conflict, Effect, Ending, Operation

RECEIPTS = ("returned", "unusable", "committed")


def weigh_late_report(tx: Transaction, claimed: Claim, ending: Ending, slot: str) -> None:
    at, call = claimed.at, claimed.call
    op = tx.read(at.id)
    tx.note(at.id, "late", call.attempt, ending=ending.kind, slot=slot, error=ending.failure)
    if op is None or not call.contract.guarded:
        return
    if call.probing:
        if ending.kind == "committed":
            _weigh_late_verdict(tx, claimed, op, replace(ending, kind="returned"), slot)
        return
    tx.set(reconciliation.owed_field(tx.run.id, at.id, call.attempt), None)
    effect = op.effect
    is_sender = effect is not None and (call.attempt, slot) in effect.senders
    if is_sender:
        op = tx.edit(at.id)
        reconciliation.end_sender(tx, op, call.attempt, may_land=ending.kind != "declined")
    is_in_doubt = effect is not None and reconciliation.is_unsettled(op) and effect.attempt == call.attempt
    if op.state == RUNNING and (is_sender or is_in_doubt):
        _weigh_in_doubt(tx, claimed, tx.edit(at.id), ending, is_sender)
    elif ending.kind in RECEIPTS:
        _weigh_after_settlement(tx, claimed, op, ending, slot)


def weigh_report_after_sealing(tx: Transaction, claimed: Claim, kind: str, slot: str) -> None:
    """`tx` belongs to the fleet, as the run has left Redis."""
    call = claimed.call
    if call.probing:
        return
    owed = reconciliation.owed_field(call.run_id, call.operation, call.attempt)
    is_on_record = bool(tx.read_field(owed, bool))
    tx.set(owed, None)
    if call.contract.dedup_window is None:
        is_news = not is_on_record and _may_be_repeat(tx, claimed)
    else:
        # Within the window it repeats nothing, but it may be the only request that landed.
        is_news = not is_on_record or _may_be_repeat(tx, claimed)
    if kind in RECEIPTS and is_news:
        tx.outbox.conflicts.append(_conflict(claimed, Ending(kind), slot))


def _weigh_late_verdict(tx: Transaction, claimed: Claim, op: Operation, ending: Ending, slot: str) -> None:
    """Once there is a later attempt, what the probe found may be that attempt's work."""
    effect = op.effect
    if effect is None or op.attempt != claimed.call.attempt or op.open_calls:
        return
    if reconciliation.is_unsettled(op):
        reconciliation.settle_committed(
            tx, claimed.at, tx.edit(claimed.at.id), ending.outputs, "probe", effect.attempt
        )
    elif effect.status == "absent":
        _weigh_after_settlement(tx, claimed, op, ending, slot)


def _weigh_in_doubt(tx: Transaction, claimed: Claim, op: Operation, ending: Ending, is_sender: bool) -> None:
    at, attempt, kind = claimed.at, claimed.call.attempt, ending.kind
    assert op.effect is not None
    holds_the_run = kind == "unusable" or reconciliation.is_key_reused(ending)
    is_decisive = kind == "returned" or (holds_the_run and op.effect.status != "committed")
    if is_decisive:
        tx.after(None, "follow-up", at.id, op.fence)
        op.fence, op.holder = op.fence + 1, None
    if op.open_calls:
        if is_decisive:
            op.ending, op.waiting = ending, "calls"
    elif is_decisive:
        reconciliation.after_attempt(tx, at, op, attempt, ending)
    elif kind == "declined" and is_sender and reconciliation.is_only_request(tx, op):
        # Its failure does not stand: it may have been refused only because it had been given up.
        reconciliation.settle_absent(tx, at, op, "step")
    elif is_sender:
        reconciliation.reconsider(tx, at, op)


def _weigh_after_settlement(
    tx: Transaction, claimed: Claim, op: Operation, ending: Ending, slot: str
) -> None:
    at, call, effect = claimed.at, claimed.call, op.effect
    if effect and effect.status == "committed" and effect.attempt == call.attempt:
        return
    if op.state in (READY, RETRYING) or (ending.kind == "returned" and _may_be_called_again(tx, op)):
        _forestall_next_attempt(tx, claimed, tx.edit(at.id), ending)
    elif _may_be_repeat(tx, claimed) or _belies_the_record(op):
        _report_conflict(tx, claimed, op, ending, slot)


def _belies_the_record(op: Operation) -> bool:
    """A late request that repeats nothing may still be the only one that landed."""
    effect = op.effect
    if effect is None or effect.contract.repeatable:
        return False
    return op.state in SETTLED and effect.status != "committed"


def _may_be_called_again(tx: Transaction, op: Operation) -> bool:
    if op.sub_call is None or op.effect is None or op.effect.status != "absent":
        return False
    caller = tx.read(op.sub_call.caller)
    return caller is not None and caller.state not in SETTLED


def _forestall_next_attempt(tx: Transaction, claimed: Claim, op: Operation, ending: Ending) -> None:
    """The next attempt has not been sent, and now need not be."""
    at, call = claimed.at, claimed.call
    if op.state == RETRYING:
        tx.move(at, op, READY)
    begin_attempt(tx, at, op)
    op.waiting = op.failure = None
    op.effect = Effect(call.contract, attempt=call.attempt, in_doubt=1)
    tx.note(at.id, "settled", call.attempt, status="committed", by="a late receipt")
    reconciliation.after_attempt(tx, at, op, call.attempt, ending)


def _report_conflict(tx: Transaction, claimed: Claim, op: Operation, ending: Ending, slot: str) -> None:
    at, attempt = claimed.at, claimed.call.attempt
    conflict = _conflict(claimed, ending, slot)
    tx.outbox.conflicts.append(conflict)
    tx.note(at.id, "conflict", attempt, key=conflict.key, slot=slot)
    message = f"attempt {attempt} took effect under key {conflict.key} after it had been given up"
    report_error(tx, at, op, Failure("CH-4111", message))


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
