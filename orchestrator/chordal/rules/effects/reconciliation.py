"""Finds out what became of an effect: by a resend within its window, by its probe, or from a person."""

from typing import Any, Literal

from msgspec import Raw
from msgspec.structs import replace

from chordal.rules.allowances import release_permits
from chordal.rules.effects import senders, settlement
from chordal.rules.effects.call_errors import is_let_through
from chordal.rules.effects.senders import effect_of
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.halts import halt_over
from chordal.rules.transaction import Transaction
from chordal_shared.errors import KEY_REUSED, Failure
from chordal_shared.model.deferred import FreeHeldPermits, RecheckEffect
from chordal_shared.model.effect import EffectEvent, EffectState
from chordal_shared.model.events import HeldEvent, UnknownEvent, VerdictEvent
from chordal_shared.model.lifecycle import RUNNING
from chordal_shared.model.records import Ending, Operation

MOST_RESENDS = 3
_FIRST_DELAY = 0.2
_LONGEST_DELAY = 10.0
_LOOK_AT_SENDER = 0.5
_KEPT_VERDICTS = 10
_TIME_TO_ASK = 5.0
_TIME_TO_RETURN = 10.0


def is_unsettled(op: Operation | None) -> bool:
    """Whether its effect is unknown, held, or committed with no usable result."""
    return bool(op and op.state == RUNNING and op.effect and op.effect.since is not None)


def awaits_slot(op: Operation) -> bool:
    """Whether a probe or a resend is due to be claimed."""
    return is_unsettled(op) and op.holder is None and op.waiting is None and effect_of(op).next is not None


def callers_of(tx: Transaction, op: Operation) -> list[str]:
    """For a call, the operation that made it and each one above, up to the step's own."""
    callers = []
    record: Operation | None = op
    while record and record.sub_call:
        callers.append(record.sub_call.caller)
        record = tx.read(callers[-1])
    return callers


def is_key_reused(ending: Ending) -> bool:
    """Whether the remote system said that it knows the key for another request."""
    return ending.kind == "raised" and ending.failure is not None and ending.failure.code == KEY_REUSED


# What has been learnt.


def after_attempt(tx: Transaction, ref: OperationRef, op: Operation, attempt: int, ending: Ending) -> None:
    """Applies the end of a guarded attempt. After `lost` and `overdue` it may still be running."""
    kind, failure = ending.kind, ending.failure
    if kind not in ("lost", "overdue"):
        senders.end_sender(tx, op, attempt, may_land=kind not in ("returned", "declined"))
    effect = effect_of(op)
    if failure and failure.retry_after:
        op.effect = effect = replace(effect, not_before=tx.run.now() + failure.retry_after)
    if kind == "returned":
        settlement.settle_committed(tx, ref, op, ending.outputs, "receipt", attempt, EffectEvent.RETURNED)
    elif failure and is_key_reused(ending):
        # A look-up would find the other request, and take it for this one.
        tx.record(ref.id, UnknownEvent(error=failure), attempt)
        _leave_unsettled(tx, ref, op, EffectEvent.NO_ANSWER, failure)
        apply_verdict(tx, ref, op, "conflicting", None, failure.message)
    elif failure and kind == "unusable":
        _commit_without_result(tx, ref, op, failure)
    elif failure and kind == "declined" and is_let_through(tx, ref, op, failure):
        _after_call_s_error(tx, ref, op, failure)
    elif kind == "declined" and senders.is_only_request(tx, op):
        settlement.settle_absent(tx, ref, op, "step", EffectEvent.DECLINED, failure)
    elif kind == "declined":
        op.effect = replace(effect, in_doubt=effect.in_doubt - 1)
        doubt(tx, ref, op, failure if effect.since is None else None, "an earlier request may have landed")
    else:
        doubt(tx, ref, op, failure, "its worker was lost")


def _after_call_s_error(tx: Transaction, ref: OperationRef, op: Operation, failure: Failure) -> None:
    """Finds out whether the step acted before its call failed. With no means to, it fails for good."""
    effect = effect_of(op)
    if effect.contract.probe or effect.contract.dedup_window or effect.state is not EffectState.INTENDED:
        doubt(tx, ref, op, failure, "a call failed")
        return
    why = "The error is a call's, and the step may have acted before that call, so it is not repeated"
    if op.sub_call is None:  # A call's own caller knows the error again by its message.
        failure = replace(failure, message=f"{failure.message}. {why}")
    settlement.settle_failed(tx, ref, op, "step", EffectEvent.CALL_FAILED, failure)


def doubt(tx: Transaction, ref: OperationRef, op: Operation, cause: Failure | None, otherwise: str) -> None:
    """Makes the effect unknown and starts to find out. `otherwise` says why, if there is no `cause`."""
    effect = effect_of(op)
    tx.record(ref.id, UnknownEvent(cause, None if cause else otherwise), op.attempt)
    tx.outbox.suspects.extend(slot for _, slot in effect.senders if not senders.is_restored_slot(slot))
    _leave_unsettled(tx, ref, op, EffectEvent.NO_ANSWER, effect.cause or cause)
    _choose_next(tx, ref, op, ask_first=True)


def inherit_doubt(tx: Transaction, ref: OperationRef, op: Operation, why: str, *, committed: bool) -> None:
    """Takes over an effect that an earlier run of the family left in doubt, or with no usable result."""
    tx.record(ref.id, UnknownEvent(why=why), op.attempt)
    if committed:
        _leave_unsettled(tx, ref, op, EffectEvent.BAD_RESULT, Failure("CH-4122", why))
    else:
        _leave_unsettled(tx, ref, op, EffectEvent.NO_ANSWER, None)
    if effect_of(op).contract.probe:
        _choose_next(tx, ref, op, ask_first=True)
    else:
        _hold(tx, ref, op, why)


def apply_verdict(
    tx: Transaction,
    ref: OperationRef,
    op: Operation,
    verdict: str,
    outputs: dict[str, Raw] | None,
    detail: Any,
) -> None:
    """Applies a probe's answer. `unusable` is Committed with outputs that do not fit the node."""
    effect = effect_of(op)
    final = verdict == "absent" and effect.grounded
    given = "committed" if verdict == "unusable" else verdict
    shown = "absent, not final" if verdict == "absent" and not final else given
    op.effect = replace(effect, asks=effect.asks + 1, verdicts=(*effect.verdicts, shown)[-_KEPT_VERDICTS:])
    tx.record(ref.id, VerdictEvent(given, final or None, detail), effect.attempt)
    tx.outbox.metrics["verdicts:" + ("absent_final" if final else given)] += 1
    if verdict == "unusable":
        failure = Failure("CH-4003", f"the probe's outputs cannot be used: {detail}")
        _commit_without_result(tx, ref, op, failure)
    elif verdict == "committed":
        settlement.settle_committed(tx, ref, op, outputs, "probe", effect.attempt, EffectEvent.FOUND)
    elif final:
        settlement.settle_absent(tx, ref, op, "probe", EffectEvent.PROVEN_ABSENT)
    elif verdict == "absent" and effect.contract.repeatable:
        op.maybe_applied, op.effect = True, replace(op.effect, unproven=True)
        settlement.settle_absent(tx, ref, op, "the step's idempotence", EffectEvent.HARMLESS)
    elif verdict == "conflicting":
        _hold(tx, ref, op, f"the remote system has something else under its key: {detail}")
    else:
        _choose_next(tx, ref, op, ask_first=False)


def after_lost_probe(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    op.effect = replace(effect_of(op), asks=effect_of(op).asks + 1)
    _choose_next(tx, ref, op, ask_first=True)


def after_sender_ended(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Lets a resend go ahead that a running attempt stood in the way of."""
    effect = effect_of(op)
    is_in_doubt = effect.state in (EffectState.UNKNOWN, EffectState.HELD)
    is_idle = is_in_doubt and effect.next is None and op.holder is None
    if is_idle and not (effect.contract.probe or op.waiting or "conflicting" in effect.verdicts):
        _choose_next(tx, ref, op, ask_first=False)


def ask_after_attestation(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Asks the probe now, and gives it the time that it needs to make use of an operator's word."""
    effect = effect_of(op)
    if effect.next == "ask":
        op.effect = effect.after(EffectEvent.ATTESTED, attested_at=tx.run.now())
        recheck(tx, ref.id, op.fence)


def hold_unasked(tx: Transaction, ref: OperationRef, op: Operation, failure: Failure) -> None:
    """Holds an effect whose probe or resend cannot be made. A probe is tried again later."""
    why = f"its effect is unknown, and cannot be looked into: {failure.code} {failure.message}"
    _hold(tx, ref, op, why, ask_after=_LONGEST_DELAY if effect_of(op).contract.probe else None)


# When a slot claims the operation.


def prepare_probe(tx: Transaction, op: Operation) -> None:
    """Notes whether an Absent would be final. The grounds must hold before the probe starts."""
    effect = senders.without_gone_senders(tx, effect_of(op))
    contract, now = effect.contract, tx.run.now()
    settle = contract.settle
    has_waited = settle is not None and not effect.senders and now >= senders.quiet_since(tx, effect) + settle
    op.effect = replace(effect, grounded=contract.fences or has_waited)


def prepare_resend(tx: Transaction, ref: OperationRef, op: Operation, slot: str) -> bool:
    """Adds the slot as a sender. False if, in the time since it was planned, a resend has become unsafe."""
    effect = effect_of(op)
    if not _may_resend(tx, ref, op):
        _choose_next(tx, ref, op, ask_first=True)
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


# Deferred tasks.


def recheck(tx: Transaction, operation: str, fence: int) -> None:
    """Offers the probe or the resend that is due, or stops waiting for an overdue attempt to return."""
    op = tx.read(operation)
    if op and op.fence == fence and awaits_slot(op):
        tx.offer(tx.locate(operation), op)
    elif op and op.fence == fence and is_unsettled(op) and effect_of(op).held is None:
        after_sender_ended(tx, tx.locate(operation), tx.edit(operation))


def free_permits(tx: Transaction, operation: str, permit: str) -> None:
    """Gives back a held operation's permits, but not while an attempt that is overdue still runs."""
    op = tx.read(operation)
    if op is None or permit not in op.permits:
        return
    if op.holder or (op.effect and senders.living_sender(tx, op)):
        tx.set_timer(_LOOK_AT_SENDER, FreeHeldPermits(operation, permit))
    else:
        release_permits(tx, tx.locate(operation), tx.edit(operation))


def _commit_without_result(tx: Transaction, ref: OperationRef, op: Operation, failure: Failure) -> None:
    if effect_of(op).contract.repeatable:
        settlement.settle_failed(tx, ref, op, "receipt", EffectEvent.RETURNED, failure)
    else:
        _leave_unsettled(tx, ref, op, EffectEvent.BAD_RESULT, failure)
        _hold(tx, ref, op, "the effect is committed, but the step's result cannot be used")


def _leave_unsettled(
    tx: Transaction, ref: OperationRef, op: Operation, event: EffectEvent, cause: Failure | None
) -> None:
    """Takes the operation from its slot, and lists it among the effects that operators see."""
    effect = effect_of(op)
    op.holder, op.effect = None, effect.after(event, cause=cause, since=effect.since or tx.run.now())
    tx.index("effects", ref.id, present=True)
    for caller in callers_of(tx, op):
        tx.edit(caller).doubted_call = ref.id


def _choose_next(tx: Transaction, ref: OperationRef, op: Operation, *, ask_first: bool) -> None:
    """Plans a resend, a probe, a short wait or a hold. With `ask_first`, a probe goes before a resend."""
    effect = effect_of(op)
    contract, now = effect.contract, tx.run.now()
    tries = effect.asks + effect.resends
    delay = min(_FIRST_DELAY * 2 ** min(tries, 10), _LONGEST_DELAY)
    if not (contract.probe and ask_first) and _may_resend(tx, ref, op):
        op.effect = effect.after(EffectEvent.RESEND)
        backoff = min(delay * 2, (contract.dedup_window or 0) / 10)
        _plan(tx, ref, op, "resend", max(backoff, effect.not_before - now))
    elif contract.probe:
        _plan_to_ask(tx, ref, op, delay if tries else 0.0, now)
    elif left := _time_to_return(tx, op, now):
        op.effect = replace(effect, next=None)
        tx.set_timer(left, RecheckEffect(ref.id, op.fence))
    else:
        _hold(tx, ref, op, "its effect is unknown, and the step has no probe to ask")


def _may_resend(tx: Transaction, ref: OperationRef, op: Operation) -> bool:
    effect = effect_of(op)
    overdue = effect.cause is not None and any(tx.run.seen_alive(slot) for _, slot in effect.senders)
    return (
        effect.resends < MOST_RESENDS
        and senders.is_within_window(effect, max(tx.run.now(), effect.not_before))
        and not (overdue or op.lost_race or halt_over(tx, ref))
    )


def _time_to_return(tx: Transaction, op: Operation, now: float) -> float:
    """For how long an overdue attempt may still settle its own effect, before a person is called."""
    effect = effect_of(op)
    timed_out = effect.cause is not None and effect.cause.code == "HX-4108"
    if effect.held or not (timed_out and senders.without_gone_senders(tx, effect).senders):
        return 0.0
    return max(round((effect.since or now) + _TIME_TO_RETURN - now, 1), 0.0)


def _plan_to_ask(tx: Transaction, ref: OperationRef, op: Operation, delay: float, now: float) -> None:
    effect = effect_of(op)
    contract, settle = effect.contract, effect.contract.settle
    if settle is not None and not effect.senders and not effect.grounded:
        delay = min(delay, max(senders.quiet_since(tx, effect) + settle - now, 0.0) + _FIRST_DELAY / 10)
    patient_until = max(effect.since or now, tx.run.clock_began()) + contract.patience
    if effect.attested_at:
        patient_until = max(patient_until, effect.attested_at + (settle or 0.0) + _TIME_TO_ASK)
    if patient_until <= now and effect.asks:
        _hold(tx, ref, op, f"the probe could not settle its effect in {contract.patience:g} s", delay)
    else:
        _plan(tx, ref, op, "ask", min(delay, max(patient_until - now, 0.0)))


def _plan(
    tx: Transaction, ref: OperationRef, op: Operation, what: Literal["ask", "resend"], delay: float
) -> None:
    op.effect = replace(effect_of(op), next=what)
    if delay:
        tx.set_timer(delay, RecheckEffect(ref.id, op.fence))
    else:
        tx.offer(ref, op)


def _hold(
    tx: Transaction, ref: OperationRef, op: Operation, why: str, ask_after: float | None = None
) -> None:
    """Asks for a person. With `ask_after`, the probe is asked again after that delay all the same."""
    effect = effect_of(op)
    if effect.held is None:
        tx.record(ref.id, HeldEvent(why), effect.attempt)
        tx.outbox.notices.append(("held", ref.id))
        step = [ref.id, *callers_of(tx, op)][-1]
        if (record := tx.read(step)) and record.permits:
            tx.do_in_this_write(FreeHeldPermits(step, record.permits[0]))
    op.effect = effect.after(EffectEvent.CANNOT_TELL, held=why, next=None)
    if ask_after is not None:
        _plan(tx, ref, op, "ask", ask_after)
