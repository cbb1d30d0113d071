"""Whether a graph or a loop may still start things."""

from chordal.rules.graph_index import Frame, OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared.model.records import Halt, Operation, halt_field


def halt_over(tx: Transaction, at: OperationRef | None) -> Halt | None:
    """The innermost halt that covers an operation. Compensation carries on under any halt."""
    while at is not None and at.frame.kind != "undo":
        frame = at.frame
        halt = tx.read_field(frame.halt_field, Halt) if frame.halt_field else None
        if halt is not None and not (halt.kind == "item" and _is_handler(frame, at)):
            return halt
        at = frame.owner
    return None


def halt_stopping(tx: Transaction, at: OperationRef, op: Operation) -> Halt | None:
    """The halt that stops this operation, if any.

    A step that has had an effect through a call is left to finish, since only a success can be undone. A
    person's cancellation stops it all the same, unless it is to be undone.
    """
    reason = halt_over(tx, at)
    if reason is None or not op.committed_call or reason.kind == "conflict":
        return reason
    is_wanted = reason.kind != "cancelled" or (reason.compensate and at.node.compensators)
    return None if is_wanted else reason


def own_halt(tx: Transaction, stem: str) -> Halt | None:
    return tx.read_field(halt_field(stem), Halt)


def halt(tx: Transaction, owner: OperationRef | None, stem: str, reason: Halt) -> None:
    """Nothing new starts in the loop or graph from this write on.

    The first reason stands, unless it is an iteration's failure, which lets handlers go on.
    """
    current = own_halt(tx, stem)
    if current is None or (current.kind == "item" and reason.kind != "item"):
        tx.set(halt_field(stem), reason)
        tx.note(owner.id if owner else "", "halted", kind=reason.kind, by=reason.operation)
        # Afterwards, so that it meets every operation that was started before the halt was written.
        tx.afterwards("stop", owner.id if owner else "", 0)


def _is_handler(frame: Frame, at: OperationRef) -> bool:
    loop = frame.owner.node.loop if frame.owner else None
    return loop is not None and at.node.id != loop.body
