"""A step's call through an adapter, in a run that has a lineage."""

from typing import Any

from chordal.rules.attempts.claims import Claim
from chordal.rules.digests import digest_of, request_digest, request_likeness
from chordal.rules.graph_index import OperationRef, key_id, stable_id
from chordal.rules.operations.endings import report_error, succeed
from chordal.rules.reuse import duplicates, inheritance, replay
from chordal.rules.reuse.results import CONFLICT, begin_reuse, lineage_of, mark_reused, stop_run
from chordal.rules.transaction import Transaction
from chordal_shared.errors import EffectUnknown, Fault, StepError
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.prior_results import RECORDED, STRAYED, Recorded, calls_field
from chordal_shared.model.records import Operation, SubCall

Answer = dict[str, Any] | Exception | None
_GIVEN = "@given:"


def first_record(tx: Transaction, caller: OperationRef, at: OperationRef) -> Operation:
    """A call with no intent on record gets a new key when its caller has been undone, or its key renewed."""
    above, op = inheritance.past_of(tx, caller.id), tx.read(caller.id)
    renewed = above.renewed + bool(above.may_renew and op and op.generation > above.generation)
    past = inheritance.past_of(tx, at.id)
    if past.fence or past.effect:
        return Operation(fence=past.fence, generation=past.generation)
    return Operation(generation=above.undone + renewed)


def answer(tx: Transaction, running: list[Claim], claimed: Claim, frozen: SubCall) -> Answer:
    """What the step is to get or see raised. None if the call is to be made."""
    at, call, caller = claimed.at, claimed.call, running[0 if running[0].call.probing else -1]
    step = request_digest(call.node, call.graph)
    try:
        if lineage_of(tx).kind == "replay":
            return _replay(tx, running[0].at, claimed, frozen, digest_of((step, claimed.inputs_digest)))
        past = inheritance.past_of(tx, at.id)
        if past.effect is None:
            if call.contract.guarded:
                duplicates.check_not_moved(tx, at, past, step, claimed.inputs_digest)
                _check_on_the_same_path(tx, running[0].at)
                return None
            return _earlier_result(tx, running[0].at, claimed, frozen, step)
        op = first_record(tx, caller.at, at)
        op.sub_call = frozen
        inheritance.take_effect(tx, at, op, past.effect, step, claimed.inputs_digest)
    except Fault as fault:
        failure = stop_run(tx, at, fault.failure).failure
        if failure.code == CONFLICT:  # Its step may catch the error, or be stopped before it fails.
            report_error(tx, at, Operation(), failure)
        return StepError(f"{at.id} was not made: {failure.message}", code=failure.code)
    _enter(tx, at, op)
    if op.state == SUCCEEDED:
        return {port: tx.value(stored) for port, stored in (op.outputs or {}).items()}
    parent = tx.edit(caller.at.id)
    parent.open_calls = (*parent.open_calls, at.id)
    return EffectUnknown(f"the effect of {at.id} is unknown, and is being reconciled")


def _earlier_result(
    tx: Transaction, step: OperationRef, claimed: Claim, frozen: SubCall, asked: str
) -> Answer:
    """For an idempotent call that came before one of its step's effects. Each result is given once."""
    at, name = claimed.at, key_id(claimed.at.id)
    past, request = inheritance.past_of(tx, name), request_likeness(asked, claimed.inputs_digest)
    if inheritance.past_of(tx, step.id).rerun:
        tx.set(STRAYED + stable_id(step.id), True)
        return None
    if not past.successes:
        return None
    tx.preload([_GIVEN + name])
    given = tx.read_field(_GIVEN + name, tuple[int, ...]) or ()
    left = [(i, result) for i, result in enumerate(past.successes) if i not in given]
    for index, result in left:
        if result.question == request:
            tx.set(_GIVEN + name, (*given, index))
            op = tx.create(at.id)
            op.sub_call, op.inputs_digest = frozen, claimed.inputs_digest
            begin_reuse(tx, at, op, result.run)
            succeed(tx, at, op, result.outputs)
            return {port: tx.value(stored) for port, stored in (result.outputs or {}).items()}
    if left and request not in past.unanswered:
        tx.set(STRAYED + stable_id(step.id), True)
    return None


def _check_on_the_same_path(tx: Transaction, step: OperationRef) -> None:
    """A step that has had new answers could ask for an old effect under a new name. Raises `Fault`."""
    name = stable_id(step.id)
    if tx.peek(STRAYED + name, bool):
        calls = tx.peek(calls_field(name), tuple[str, ...]) or ()
        tx.preload(calls)
        if missed := next((call for call in calls if tx.read(call) is None), None):
            raise Fault(
                CONFLICT,
                f"its step has had other answers than those that led to {missed}, and has not asked for "
                "that effect again, so this could repeat it",
            )


def _enter(tx: Transaction, at: OperationRef, op: Operation) -> None:
    tx.create(at.id)
    tx.set(at.id, op)


def _replay(tx: Transaction, caller: OperationRef, claimed: Claim, frozen: SubCall, request: str) -> Answer:
    at, source = claimed.at, lineage_of(tx).source
    recorded = tx.peek(RECORDED + at.id, Recorded)
    if recorded is None or (recorded.request != request and not claimed.call.contract.guarded):
        # An idempotent call may differ from run to run, so the whole step is taken from the source instead.
        whole = tx.peek(RECORDED + caller.id, Recorded)
        if whole is None or claimed.call.contract.guarded:
            raise replay.diverged(tx, at)
        parent = tx.edit(caller.id)
        mark_reused(tx, caller, parent, "replay", source)
        replay.end_as_recorded(tx, caller, parent, whole)
        return StepError(f"{at.id} was not made: this is a replay", code="CH-4112")
    if recorded.request != request:
        raise replay.diverged(tx, at)
    if tx.read(at.id) is None:
        op = tx.create(at.id)
        op.sub_call, op.inputs_digest = frozen, claimed.inputs_digest
        begin_reuse(tx, at, op, source)
        replay.end_as_recorded(tx, at, op, recorded)
    if failure := recorded.failure:
        return StepError(failure.message, error_class=failure.error_class, code=failure.code)
    return {port: tx.value(stored) for port, stored in (recorded.outputs or {}).items()}
