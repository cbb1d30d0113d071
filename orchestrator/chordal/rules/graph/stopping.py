"""Cancels what is under way, where that is safe."""

from chordal.rules.graph.loops import iterations_started, members_of
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import finish
from chordal.rules.operations.halts import halt, halt_over, halt_stopping
from chordal.rules.transaction import Transaction
from chordal_shared.model import deferred
from chordal_shared.model.events import MoveEvent
from chordal_shared.model.lifecycle import CANCELLED, RUNNING, SETTLED
from chordal_shared.model.operation_id import iteration_prefix, subworkflow_prefix
from chordal_shared.model.plan import BATCH
from chordal_shared.model.records import Halt, Operation


def stop_children(tx: Transaction, container: str, done: int) -> None:
    """Cancels the next batch of a halted graph's or loop's operations. The empty id stands for the run."""
    children, more = _children(tx, container, done)
    tx.preload(children)
    tx.work += len(children) // 4
    for child in children:
        op = tx.peek(child, Operation) if tx.run.texts.get(child) or child in tx.writes else None
        if op is not None and op.state not in SETTLED and halt_over(tx, at := tx.place(child)):
            cancel(tx, at)
    if more:
        tx.do_in_later_write(deferred.StopChildren(container, done + BATCH))
    elif container and tx.place(container).node.loop:
        tx.do_in_this_write(deferred.AdvanceLoop(container))


def cancel_losers(tx: Transaction, join: str, done: int) -> None:
    """Cancels the next batch of the branches that an `any` join has started without."""
    at = tx.place(join)
    losers = [at.frame.prefix + loser for loser in at.node.losers[done : done + BATCH]]
    tx.preload(losers)
    for loser in losers:
        _cancel_loser(tx, loser)
    if done + BATCH < len(at.node.losers):
        tx.do_in_later_write(deferred.CancelLosers(join, done + BATCH))


def _cancel_loser(tx: Transaction, operation: str) -> None:
    op = tx.read(operation)
    if op is None or op.state in SETTLED:
        return
    at, op = tx.place(operation), tx.edit(operation)
    op.lost_race = True
    if op.waiting == "children":
        halt(tx, at, at.attempt_id(op), Halt("outrun"))
    else:
        cancel(tx, at)


def cancel(tx: Transaction, at: OperationRef) -> None:
    """Cancels an operation. An attempt that may have an effect to account for is left to end by itself."""
    op = tx.read(at.id)
    if op is None or op.state in SETTLED:
        return
    if op.waiting == "children":
        tx.do_in_this_write(deferred.StopChildren(at.id, 0))
        return
    is_left_to_finish = op.committed_call and not halt_stopping(tx, at, op)
    if is_left_to_finish or (op.state == RUNNING and _has_open_intent(tx, op)):
        return
    _interrupt(tx, at)


def _has_open_intent(tx: Transaction, op: Operation) -> bool:
    calls = (tx.read(call) for call in op.open_calls)
    return op.effect is not None or any(call and _has_open_intent(tx, call) for call in calls)


def _interrupt(tx: Transaction, at: OperationRef) -> None:
    op = tx.edit(at.id)
    op.maybe_applied, op.ending = op.maybe_applied or op.holder is not None, None
    for call in op.open_calls:
        _interrupt(tx, tx.place(call))
    finish(tx, at, op, CANCELLED, MoveEvent(interrupted=op.holder) if op.holder else None)


def _children(tx: Transaction, container: str, done: int) -> tuple[list[str], bool]:
    """The next batch of a container's operations, and whether more follow."""
    prefix = ""
    if container:
        at, op = tx.place(container), tx.read(container)
        if op is None or op.waiting != "children":
            return [], False
        attempt_id = at.attempt_id(op)
        if at.node.loop:
            started = iterations_started(tx, attempt_id)
            members = members_of(at.frame.nodes, at.node.loop)
            indexes = range(done, min(started, done + BATCH))
            children = [iteration_prefix(attempt_id, i) + member for i in indexes for member in members]
            return children, indexes.stop < started
        prefix = subworkflow_prefix(attempt_id)
    order = tx.run.program.frame(prefix).graph_index.order
    return [prefix + node for node in order[done : done + BATCH]], done + BATCH < len(order)
