"""The reconciler's rules: what follows when an attempt's effect is unknown.

Nothing is sent again until the effect is finally absent, except within a declared dedup window.
"""

from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import after_loss, fail, fail_attempt, release_permits, succeed
from chordal.rules.operations.halts import halt_over
from chordal.rules.transaction import Transaction
from chordal_shared.errors import KEY_REUSED, Failure
from chordal_shared.model.attempt import Contract
from chordal_shared.model.lifecycle import RUNNING
from chordal_shared.model.records import Effect, Ending, Operation

MOST_RESENDS = 3
_FIRST_DELAY = 0.2
_LONGEST_DELAY = 10.0
_LOOK_AT_SENDER = 0.5
_KEPT_VERDICTS = 10
_TIME_TO_ASK = 5.0
_TIME_TO_RETURN = 10.0
NEVER_ARRIVED = "CH-4109"
REPEAT_IS_HARMLESS = "the step's idempotence"
_FENCES_LOST_IN_A_RESTORE = 1_000_000


def restored_slot(epoch: int) -> str:
    """Stands for whoever sent requests that a restored ledger has forgotten."""
    return f"restore-{epoch}"


def owed_field(run_id: str, operation: str, attempt: int) -> str:
    """Present while an attempt that is known to have committed may still report so itself."""
    return f"!owed:{run_id}\n{operation}\n{attempt}"


def callers_of(tx: Transaction, op: Operation) -> list[str]:
    """For a call, the operation that made it and each one above, up to the step's own."""
    callers = []
    record: Operation | None = op
    while record and record.sub_call:
        callers.append(record.sub_call.caller)
        record = tx.read(callers[-1])
    return callers


def is_unsettled(op: Operation | None) -> bool:
    return bool(op and op.state == RUNNING and op.effect and op.effect.since is not None)


def intend(
    tx: Transaction, op: Operation, contract: Contract, slot: str, target: str | None, earlier: Effect | None
) -> None:
    """Records that an attempt is about to be made. `earlier` is the last effect under the same key."""
    may_exist = earlier is not None and not earlier.is_proven_absent
    op.effect = Effect(
        contract,
        attempt=op.attempt,
        target=target,
        first_sent=tx.run.now() if contract.dedup_window else None,
        in_doubt=1,
        senders=((op.attempt, slot),),
        unproven=may_exist,
        preparing=contract.probe and not may_exist,
    )


def about_to_commit(tx: Transaction, operation: str, fence: int, slot: str) -> bool:
    """Records that the attempt is passing its last safe point. False if it has been given up."""
    op = tx.read(operation)
    if op is None or op.holder != slot or op.fence != fence:
        return False
    if op.effect and op.effect.preparing:
        tx.edit(operation).effect = replace(op.effect, preparing=False)
    return True


def continue_window(tx: Transaction, at: OperationRef, op: Operation, earlier: Effect) -> bool:
    """The dedup window runs from the first request that may have landed. False if too little is left."""
    own = _effect(op)
    op.effect = effect = replace(
        own, first_sent=earlier.first_sent, senders=earlier.senders, over_at=earlier.over_at
    )
    if _within_window(effect, tx.run.now()):
        op.effect = replace(effect, in_doubt=2, senders=(*earlier.senders, *own.senders))
        return True
    op.accompanied = True
    _doubt(tx, at, op, None, "an earlier request may have landed, and its dedup window has run out")
    return False


def window_end(op: Operation) -> float:
    """Until when the remote ignores a repeat."""
    effect = _effect(op)
    return (effect.first_sent or 0.0) + (effect.contract.dedup_window or 0.0)


def is_revived(tx: Transaction, op: Operation) -> bool:
    """Whether the ledger was restored since the run began, and so may have forgotten a request."""
    return tx.run.epoch > max(op.epoch, tx.run.head.epoch)


def revive(tx: Transaction, at: OperationRef, op: Operation, *, unsent: bool) -> None:
    """`unsent` says that the attempt on record is only a stand-in for the forgotten ones."""
    effect = _effect(op)
    # The ledger may also have forgotten that a sender died, so the restore stands for those not seen alive.
    senders = () if unsent else tuple(sender for sender in effect.senders if tx.run.seen_alive(sender[1]))
    op.effect = replace(
        effect,
        senders=(*senders, (op.attempt, restored_slot(tx.run.epoch))),
        in_doubt=effect.in_doubt + (not unsent),
        first_sent=0.0 if effect.contract.dedup_window else None,
        preparing=False,
    )
    op.epoch, op.accompanied = tx.run.epoch, True
    op.fence += _FENCES_LOST_IN_A_RESTORE
    _doubt(tx, at, op, None, "the ledger was restored from a backup")


def inherit_doubt(tx: Transaction, at: OperationRef, op: Operation, why: str, *, committed: bool) -> None:
    """For an effect that an earlier run of the family left in doubt."""
    cause = Failure("CH-4122", why)
    tx.note(at.id, "unknown", op.attempt, why=why)
    _open(tx, at, op, "committed" if committed else "unknown", cause if committed else None)
    if _effect(op).contract.probe:
        _pursue(tx, at, op, ask_first=True)
    else:
        _hold(tx, at, op, why, then=None)


def after_attempt(tx: Transaction, at: OperationRef, op: Operation, attempt: int, ending: Ending) -> None:
    """`lost` and `overdue` are the endings after which the attempt may still be running."""
    kind = ending.kind
    if kind not in ("lost", "overdue"):
        end_sender(tx, op, attempt, may_land=kind not in ("returned", "declined"))
    effect = _effect(op)
    if ending.failure and ending.failure.retry_after:
        op.effect = effect = replace(effect, not_before=tx.run.now() + ending.failure.retry_after)
    if kind == "returned":
        settle_committed(tx, at, op, ending.outputs, "receipt", attempt)
    elif is_key_reused(ending):
        # A look-up would find the other request, and take it for this one.
        tx.note(at.id, "unknown", attempt, error=ending.failure)
        _open(tx, at, op, "unknown", ending.failure)
        weigh(tx, at, op, "conflicting", None, _failure(ending).message)
    elif kind == "unusable":
        _commit_without_result(tx, at, op, _failure(ending))
    elif kind == "declined" and is_only_request(tx, op):
        _close(tx, at, op, "absent", "step")
        _after_absence(tx, at, op, effect.cause or ending.failure)
    elif kind == "declined":
        op.effect = replace(effect, in_doubt=effect.in_doubt - 1)
        _doubt(
            tx, at, op, ending.failure if effect.since is None else None, "an earlier request may have landed"
        )
    else:
        _doubt(tx, at, op, ending.failure, "its worker was lost")


def is_key_reused(ending: Ending) -> bool:
    return ending.kind == "raised" and _failure(ending).code == KEY_REUSED


def end_sender(tx: Transaction, op: Operation, attempt: int, *, may_land: bool) -> None:
    """The attempt is over. If it may have sent its request, that starts the time to settle."""
    effect = _effect(op)
    senders = tuple(sender for sender in effect.senders if sender[0] != attempt or _is_restore(sender[1]))
    op.effect = replace(effect, senders=senders, over_at=tx.run.now() if may_land else effect.over_at)


def is_only_request(tx: Transaction, op: Operation) -> bool:
    """Whether one attempt's word that it did nothing settles the effect."""
    effect = _effect(op)
    return effect.in_doubt == 1 and effect.status != "committed" and not is_revived(tx, op)


def reconsider(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """A sender has ended, so a resend that it stood in the way of may now go ahead."""
    effect = _effect(op)
    waits_for_a_person = effect.status == "unknown" and effect.next is None and op.holder is None
    if waits_for_a_person and not (effect.contract.probe or op.waiting or "conflicting" in effect.verdicts):
        _pursue(tx, at, op, ask_first=False)


def ask_after_attestation(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """The probe gets the time that it needs to make use of an operator's word."""
    effect = _effect(op)
    if effect.next == "ask":
        op.effect = replace(effect, held=None, attested_at=tx.run.now())
        follow_up(tx, at.id, op.fence)


def prepare_probe(tx: Transaction, op: Operation) -> None:
    """The grounds for a final Absent must hold before the probe starts."""
    effect = _without_gone_senders(tx, _effect(op))
    contract, now = effect.contract, tx.run.now()
    settled = contract.settle is not None and not effect.senders and now >= effect.over_at + contract.settle
    op.effect = replace(effect, grounded=contract.fences or settled)


def prepare_resend(tx: Transaction, at: OperationRef, op: Operation, slot: str) -> bool:
    """Time has passed since the resend was planned, so its grounds are checked again."""
    effect = _effect(op)
    if not _may_resend(tx, at, op):
        _pursue(tx, at, op, ask_first=True)
        return False
    op.effect = replace(
        effect,
        attempt=op.attempt + 1,
        resends=effect.resends + 1,
        grounded=False,
        in_doubt=effect.in_doubt + 1,
        senders=(*effect.senders, (op.attempt + 1, slot)),
        next=None,
    )
    return True


def weigh(
    tx: Transaction,
    at: OperationRef,
    op: Operation,
    verdict: str,
    outputs: dict[str, Raw] | None,
    detail: Any,
) -> None:
    effect = _effect(op)
    final = verdict == "absent" and effect.grounded
    given = "committed" if verdict == "unusable" else verdict
    shown = "absent, not final" if verdict == "absent" and not final else given
    op.effect = replace(effect, asks=effect.asks + 1, verdicts=(*effect.verdicts, shown)[-_KEPT_VERDICTS:])
    tx.note(at.id, "verdict", effect.attempt, verdict=given, final=final or None, detail=detail)
    tx.outbox.metrics["verdicts:" + ("absent_final" if final else given)] += 1
    if verdict == "unusable":
        _commit_without_result(
            tx, at, op, Failure("CH-4003", f"the probe's outputs cannot be used: {detail}")
        )
    elif verdict == "committed":
        settle_committed(tx, at, op, outputs, "probe", effect.attempt)
    elif final:
        settle_absent(tx, at, op, "probe")
    elif verdict == "absent" and effect.contract.repeatable:
        op.maybe_applied, op.effect = True, replace(_effect(op), unproven=True)
        settle_absent(tx, at, op, REPEAT_IS_HARMLESS)
    elif verdict == "conflicting":
        _hold(tx, at, op, f"the remote system has something else under its key: {detail}", then=None)
    else:
        _pursue(tx, at, op, ask_first=False)


def pursue_again(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """For a probe that was lost with its worker."""
    op.effect = replace(_effect(op), asks=_effect(op).asks + 1)
    _pursue(tx, at, op, ask_first=True)


def hold_unasked(tx: Transaction, at: OperationRef, op: Operation, failure: Failure) -> None:
    """For a probe or a resend that cannot be made. A probe is tried again, in case the cause is mended."""
    why = f"its effect is unknown, and cannot be looked into: {failure.code} {failure.message}"
    _hold(tx, at, op, why, then=_LONGEST_DELAY if _effect(op).contract.probe else None)


def follow_up(tx: Transaction, operation: str, fence: int) -> None:
    op = tx.read(operation)
    if op and op.fence == fence and awaits_slot(op):
        tx.offer(tx.place(operation), op)
    elif op and op.fence == fence and is_unsettled(op) and _effect(op).held is None:
        reconsider(tx, tx.place(operation), tx.edit(operation))


def awaits_slot(op: Operation) -> bool:
    """Whether a probe or a resend is due to be claimed."""
    return is_unsettled(op) and op.holder is None and op.waiting is None and _effect(op).next is not None


def settle_committed(
    tx: Transaction, at: OperationRef, op: Operation, outputs: dict[str, Raw] | None, by: str, attempt: int
) -> None:
    effect = _effect(op)
    if effect.senders:
        effect = _without_gone_senders(tx, effect)
        for sender, _ in effect.senders:
            tx.set(owed_field(tx.run.id, at.id, sender), True)
    op.effect = replace(effect, attempt=attempt)
    if effect.cause and effect.cause.error_class == "timeout" and at.node.timeout:
        tx.note(at.id, "late", attempt, ending="committed after its timeout")
    _close(tx, at, op, "committed", by)
    succeed(tx, at, op, outputs)


def settle_absent(tx: Transaction, at: OperationRef, op: Operation, by: str) -> None:
    cause = _effect(op).cause
    _close(tx, at, op, "absent", by)
    _after_absence(tx, at, op, cause)


def settle_failed(tx: Transaction, at: OperationRef, op: Operation, by: str, reason: str) -> None:
    """Gives up on the operation without saying whether its effect exists."""
    op.maybe_applied = True
    _close(tx, at, op, "committed" if _effect(op).status == "committed" else "failed", by)
    fail(tx, at, op, Failure("CH-4103", f"{by} resolved its effect as failed: {reason}"))


def free_permits(tx: Transaction, operation: str, field: str) -> None:
    """A held operation gives its permits back, but not while an attempt that is overdue still runs."""
    op = tx.read(operation)
    if op is None or field not in op.permits:
        return
    if op.holder or (op.effect and living_sender(tx, op)):
        tx.after(_LOOK_AT_SENDER, "free-permits", operation, field)
    else:
        release_permits(tx, tx.place(operation), tx.edit(operation))


def living_sender(tx: Transaction, op: Operation) -> str | None:
    senders = _without_gone_senders(tx, _effect(op)).senders
    return next((slot for _, slot in senders if tx.run.seen_alive(slot)), None)


def _after_absence(tx: Transaction, at: OperationRef, op: Operation, cause: Failure | None) -> None:
    if op.sub_call is not None:
        fail(tx, at, op, cause or Failure(NEVER_ARRIVED, "the call never reached the remote system"))
    elif cause is None:
        after_loss(tx, at, op)
    else:
        fail_attempt(tx, at, op, cause)


def _commit_without_result(tx: Transaction, at: OperationRef, op: Operation, failure: Failure) -> None:
    effect = _effect(op)
    if effect.contract.repeatable:
        op.maybe_applied = True
        _close(tx, at, op, "committed", "receipt")
        fail(tx, at, op, failure)
    else:
        _open(tx, at, op, "committed", failure)
        _hold(tx, at, op, "the effect is committed, but the step's result cannot be used", then=None)


def _doubt(tx: Transaction, at: OperationRef, op: Operation, cause: Failure | None, otherwise: str) -> None:
    effect = _effect(op)
    tx.note(at.id, "unknown", op.attempt, error=cause, why=None if cause else otherwise)
    tx.outbox.suspects.extend(slot for _, slot in effect.senders if not _is_restore(slot))
    _open(tx, at, op, "unknown", effect.cause or cause)
    _pursue(tx, at, op, ask_first=True)


def _open(tx: Transaction, at: OperationRef, op: Operation, status: Any, cause: Failure | None) -> None:
    effect = _effect(op)
    op.holder = None
    op.effect = replace(effect, status=status, cause=cause, since=effect.since or tx.run.now())
    tx.index("effects", at.id, present=True)
    for caller in callers_of(tx, op):
        tx.edit(caller).doubted_call = at.id


def _close(tx: Transaction, at: OperationRef, op: Operation, status: Any, by: str) -> None:
    effect = _effect(op)
    if effect.since is not None:
        tx.index("effects", at.id, present=False)
        tx.after(None, "follow-up", at.id, op.fence)
        tx.note(at.id, "settled", effect.attempt, status=status, by=by)
        op.fence += 1  # A probe or a resend that is under way has nothing more to say.
    op.effect = Effect(
        effect.contract, status, effect.attempt, effect.target, verdicts=effect.verdicts, settled_by=by
    )
    if status == "absent":
        op.effect = replace(op.effect, grounded=effect.grounded, unproven=effect.unproven)
    elif effect.first_sent is not None:
        op.effect = replace(op.effect, first_sent=effect.first_sent, over_at=effect.over_at)


def _pursue(tx: Transaction, at: OperationRef, op: Operation, *, ask_first: bool) -> None:
    effect = _effect(op)
    contract, now = effect.contract, tx.run.now()
    tries = effect.asks + effect.resends
    delay = min(_FIRST_DELAY * 2 ** min(tries, 10), _LONGEST_DELAY)
    if not (contract.probe and ask_first) and _may_resend(tx, at, op):
        op.effect = replace(effect, held=None)
        backoff = min(delay * 2, (contract.dedup_window or 0) / 10)
        _plan(tx, at, op, "resend", max(backoff, effect.not_before - now))
    elif not contract.probe and (left := _time_to_return(tx, op, now)):
        op.effect = replace(effect, next=None)
        tx.after(left, "follow-up", at.id, op.fence)
    elif not contract.probe:
        _hold(tx, at, op, "its effect is unknown, and the step has no probe to ask", then=None)
    else:
        _plan_to_ask(tx, at, op, delay if tries else 0.0, now)


def _time_to_return(tx: Transaction, op: Operation, now: float) -> float:
    """An attempt that is only a little overdue settles its own effect, so nobody is called yet."""
    effect = _effect(op)
    overdue = effect.cause and effect.cause.code == "HX-4108" and _without_gone_senders(tx, effect).senders
    if effect.held or not overdue:
        return 0.0
    return max(round((effect.since or now) + _TIME_TO_RETURN - now, 1), 0.0)


def _plan_to_ask(tx: Transaction, at: OperationRef, op: Operation, delay: float, now: float) -> None:
    effect = _effect(op)
    contract, settle = effect.contract, effect.contract.settle
    if settle is not None and not effect.senders and not effect.grounded:
        delay = min(delay, max(effect.over_at + settle - now, 0.0) + _FIRST_DELAY / 10)
    patient_until = (effect.since or now) + contract.patience
    if effect.attested_at:
        patient_until = max(patient_until, effect.attested_at + (settle or 0.0) + _TIME_TO_ASK)
    if patient_until <= now and effect.asks:
        _hold(tx, at, op, f"the probe could not settle its effect in {contract.patience:g} s", then=delay)
    else:
        _plan(tx, at, op, "ask", min(delay, max(patient_until - now, 0.0)))


def _plan(tx: Transaction, at: OperationRef, op: Operation, what: Any, delay: float) -> None:
    op.effect = replace(_effect(op), next=what)
    if delay:
        tx.after(delay, "follow-up", at.id, op.fence)
    else:
        tx.offer(at, op)


def _hold(tx: Transaction, at: OperationRef, op: Operation, why: str, then: float | None) -> None:
    """`then` is the delay before the probe is asked again."""
    effect = _effect(op)
    if effect.held is None:
        tx.note(at.id, "held", effect.attempt, why=why)
        tx.outbox.notices.append(("held", at.id))
        permitted = [at.id, *callers_of(tx, op)][-1]
        if (record := tx.read(permitted)) and record.permits:
            tx.then("free-permits", permitted, record.permits[0])
    op.effect = replace(effect, held=why, next=None)
    if then is not None:
        _plan(tx, at, op, "ask", then)


def _may_resend(tx: Transaction, at: OperationRef, op: Operation) -> bool:
    effect = _effect(op)
    overdue = effect.cause is not None and any(tx.run.seen_alive(slot) for _, slot in effect.senders)
    return (
        effect.resends < MOST_RESENDS
        and _within_window(effect, max(tx.run.now(), effect.not_before))
        and not (overdue or op.withheld or halt_over(tx, at))
    )


def _within_window(effect: Effect, now: float) -> bool:
    window = effect.contract.dedup_window
    return window is not None and effect.first_sent is not None and now < effect.first_sent + window / 2


def _without_gone_senders(tx: Transaction, effect: Effect) -> Effect:
    gone = {sender: tx.run.gone_at(sender[1]) for sender in effect.senders}
    return replace(
        effect,
        senders=tuple(sender for sender, when in gone.items() if when is None),
        over_at=max([effect.over_at, *filter(None, gone.values())]),
    )


def _is_restore(slot: str) -> bool:
    return ":" not in slot and slot.startswith("restore-")


def _effect(op: Operation) -> Effect:
    assert op.effect is not None
    return op.effect


def _failure(ending: Ending) -> Failure:
    assert ending.failure is not None
    return ending.failure
