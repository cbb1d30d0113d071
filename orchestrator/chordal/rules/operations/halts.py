"""Whether a graph or a loop may still start things."""

from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import loop_with_body
from chordal.rules.transaction import Transaction
from chordal_shared.model import deferred, events
from chordal_shared.model.fields import HALT
from chordal_shared.model.records import Halt, Operation


def halt_over(tx: Transaction, ref: OperationRef | None) -> Halt | None:
    """The innermost halt that covers an operation. Compensation carries on under any halt."""
    if ref is None or tx.has_none_of(ref.scope.halt_fields):
        return None
    while ref is not None and ref.scope.kind != "undo":
        scope = ref.scope
        halt = tx.read_field(scope.halt_field, Halt) if scope.halt_field else None
        if halt is not None and (halt.kind != "item" or loop_with_body(ref)):
            return halt
        ref = scope.owner
    return None


def halt_stopping(tx: Transaction, ref: OperationRef, op: Operation) -> Halt | None:
    """The halt that stops this operation, if any.

    A step that has had an effect through a call is left to finish, since only a success can be undone. A
    person's cancellation stops it all the same, unless it is to be undone.
    """
    reason = halt_over(tx, ref)
    if reason is None or not op.committed_call or reason.kind == "conflict":
        return reason
    is_wanted = reason.kind != "cancelled" or (reason.compensate and ref.node.compensators)
    return None if is_wanted else reason


def own_halt(tx: Transaction, attempt_id: str) -> Halt | None:
    """The halt of this very loop or graph. The empty id stands for the run."""
    return tx.read_field(HALT + attempt_id, Halt)


def halt(tx: Transaction, owner: OperationRef | None, attempt_id: str, reason: Halt) -> None:
    """Halts a loop or a graph: nothing new starts there, and what is under way is cancelled.

    The first reason stands, unless it is an iteration's failure, which lets handlers go on.
    """
    current = own_halt(tx, attempt_id)
    if current is None or (current.kind == "item" and reason.kind != "item"):
        tx.set(HALT + attempt_id, reason)
        tx.record(owner.id if owner else "", events.HaltedEvent(reason.kind, reason.operation))
        # In a later write, so that it meets every operation that was started before the halt was written.
        tx.do_in_later_write(deferred.StopChildren(owner.id if owner else "", 0))
