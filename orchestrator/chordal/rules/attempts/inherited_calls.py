"""Answers a step's `ctx.call` from earlier runs, in a resume, a fork or a replay."""

from typing import Any

from msgspec import Raw

from chordal.rules.attempts.claims import Claim
from chordal.rules.digests import request_digest, step_digest
from chordal.rules.effects.call_errors import error_for
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import fail, report_error, succeed
from chordal.rules.reuse import duplicates, inheritance, replay
from chordal.rules.reuse.results import CONFLICT, begin_reuse, halt_in_conflict, lineage_of, mark_reused
from chordal.rules.transaction import Transaction
from chordal_shared.errors import EffectUnknown, Fault, StepError
from chordal_shared.model.fields import ANSWERS_GIVEN, DIVERGED, PRIOR_CALLS, RECORDED
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.operation_id import key_id, stable_id
from chordal_shared.model.prior_results import Recorded
from chordal_shared.model.records import Operation, SubCall

Answer = dict[str, Any] | Exception | None


def first_record(tx: Transaction, caller: OperationRef, ref: OperationRef) -> Operation:
    """A call's first record. One with no intent gets a new key when its caller does."""
    above, op = inheritance.prior_of(tx, caller.id), tx.read(caller.id)
    renewed = above.times_renewed + bool(above.may_renew and op and op.generation > above.generation)
    prior = inheritance.prior_of(tx, ref.id)
    if prior.fence or prior.effect:
        return Operation(fence=prior.fence, generation=prior.generation)
    return Operation(generation=above.times_undone + renewed)


def answer(tx: Transaction, running: list[Claim], claimed: Claim, frozen: SubCall) -> Answer:
    """What the step is to get or see raised. None if the call is to be made."""
    ref, invocation = claimed.ref, claimed.invocation
    caller = running[0 if running[0].invocation.probing else -1]
    step = step_digest(invocation.node, invocation.graph)
    try:
        if lineage_of(tx).kind == "replay":
            return _replay(tx, running[0].ref, claimed, frozen, request_digest(step, claimed.inputs_digest))
        prior = inheritance.prior_of(tx, ref.id)
        if prior.failure and prior.effect is None:
            op = _begin_reused_call(tx, claimed, frozen, prior.failure[0])
            op.failure_stands, op.failed_as = True, "declined"
            fail(tx, ref, op, prior.failure[1])
            return error_for(ref.id, prior.failure[1], did_nothing=True)
        if prior.effect is None:
            if invocation.contract.guarded:
                duplicates.check_not_moved(tx, ref, prior, step, claimed.inputs_digest)
                _check_on_the_same_path(tx, running[0].ref)
                return None
            return _earlier_result(tx, running[0].ref, claimed, frozen, step)
        op = first_record(tx, caller.ref, ref)
        op.sub_call = frozen
        inheritance.take_effect(tx, ref, op, prior.effect, step, claimed.inputs_digest)
    except Fault as fault:
        failure = halt_in_conflict(tx, ref, fault.failure).failure
        if failure.code == CONFLICT:  # Its step may catch the error, or be stopped before it fails.
            report_error(tx, ref, Operation(), failure)
        return StepError(f"{ref.id} was not made: {failure.message}", code=failure.code)
    tx.create(ref.id)
    tx.set(ref.id, op)
    if op.state == SUCCEEDED:
        return _values(tx, op.outputs)
    parent = tx.edit(caller.ref.id)
    parent.open_calls = (*parent.open_calls, ref.id)
    return EffectUnknown(f"the effect of {ref.id} is unknown, and is being reconciled")


def _earlier_result(
    tx: Transaction, step: OperationRef, claimed: Claim, frozen: SubCall, asked: str
) -> Answer:
    """Answers an idempotent call that came before one of its step's effects. Each result is given once."""
    ref, name = claimed.ref, key_id(claimed.ref.id)
    prior, request = inheritance.prior_of(tx, name), request_digest(asked, claimed.inputs_digest)
    if inheritance.prior_of(tx, step.id).rerun:
        tx.set(DIVERGED + stable_id(step.id), True)
        return None
    if not prior.successes:
        return None
    tx.preload([ANSWERS_GIVEN + name])
    given = tx.read_field(ANSWERS_GIVEN + name, tuple[int, ...]) or ()
    left = [(i, result) for i, result in enumerate(prior.successes) if i not in given]
    for index, result in left:
        if result.fingerprint == request:
            tx.set(ANSWERS_GIVEN + name, (*given, index))
            succeed(tx, ref, _begin_reused_call(tx, claimed, frozen, result.run), result.outputs)
            return _values(tx, result.outputs)
    if left and request not in prior.failed_requests:
        tx.set(DIVERGED + stable_id(step.id), True)
    return None


def _check_on_the_same_path(tx: Transaction, step: OperationRef) -> None:
    """Raises `Fault` if a step that has had new answers could ask for an old effect under a new name."""
    name = stable_id(step.id)
    if tx.peek(DIVERGED + name, bool):
        calls = tx.peek(PRIOR_CALLS + name, tuple[str, ...]) or ()
        tx.preload(calls)
        if missed := next((call for call in calls if tx.read(call) is None), None):
            raise Fault(
                CONFLICT,
                f"its step has had other answers than those that led to {missed}, and has not asked for "
                "that effect again, so this could repeat it",
            )


def _begin_reused_call(tx: Transaction, claimed: Claim, frozen: SubCall, source: str) -> Operation:
    op = tx.create(claimed.ref.id)
    op.sub_call, op.inputs_digest = frozen, claimed.inputs_digest
    begin_reuse(tx, claimed.ref, op, source)
    return op


def _values(tx: Transaction, outputs: dict[str, Raw] | None) -> dict[str, Any]:
    return {port: tx.value(stored) for port, stored in (outputs or {}).items()}


def _replay(tx: Transaction, caller: OperationRef, claimed: Claim, frozen: SubCall, request: str) -> Answer:
    ref, source = claimed.ref, lineage_of(tx).source
    recorded = tx.peek(RECORDED + ref.id, Recorded)
    if recorded is None or (recorded.request != request and not claimed.invocation.contract.guarded):
        # An idempotent call may differ from run to run, so the whole step is taken from the source instead.
        whole = tx.peek(RECORDED + caller.id, Recorded)
        if whole is None or claimed.invocation.contract.guarded:
            raise replay.diverged(tx, ref)
        parent = tx.edit(caller.id)
        mark_reused(tx, caller, parent, "replay", source)
        replay.end_as_recorded(tx, caller, parent, whole)
        return StepError(f"{ref.id} was not made: this is a replay", code="CH-4112")
    if recorded.request != request:
        raise replay.diverged(tx, ref)
    if tx.read(ref.id) is None:
        replay.end_as_recorded(tx, ref, _begin_reused_call(tx, claimed, frozen, source), recorded)
    if failure := recorded.failure:
        return error_for(ref.id, failure, did_nothing=True)
    return _values(tx, recorded.outputs)
