"""What `ctx.call` raises for a call that has failed, whether just now or on the record."""

from chordal.rules.graph_index import OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared.errors import EffectUnknown, Failure, StepError
from chordal_shared.model.records import Operation
from chordal_shared.steps.builtin import BUILTIN_PREFIX

_REFUSED_CALLS = ("CH-4005", "CH-4006", "CH-4008", "CH-4101", "CH-4103", "CH-4112", "CH-4113")


def error_for(name: str, failure: Failure, *, did_nothing: bool) -> StepError | EffectUnknown:
    message, error_class, retry_after = failure.message, failure.error_class, failure.retry_after
    if did_nothing:
        return StepError(message, error_class=error_class, code=failure.code, retry_after=retry_after)
    return EffectUnknown(f"call {name!r}: {message}", error_class, retry_after)


def is_let_through(tx: Transaction, ref: OperationRef, op: Operation, failure: Failure | None) -> bool:
    """Whether a step that must not be repeated ended with a call's `StepError`, and not with its own.

    That says nothing of what the step itself did before the call.
    """
    if failure is None or failure.structural or op.effect is None or op.effect.contract.idempotent:
        return False
    if (op.sub_call.impl if op.sub_call else ref.node.impl or "").startswith(BUILTIN_PREFIX):
        return False
    of_calls = (call.failure for call in map(tx.read, op.failed_calls) if call and call.failure)
    return failure.code in _REFUSED_CALLS or any(each.message == failure.message for each in of_calls)
