"""Cancels what is under way, where that is safe."""

from chordal.rules import waits
from chordal.rules.graph.loops import iterations_started, members_of
from chordal.rules.graph_index import OperationRef
from chordal.rules.iterations import iterations_of
from chordal.rules.operations.endings import finish
from chordal.rules.operations.halts import halt, halt_over, halt_stopping
from chordal.rules.transaction import Transaction
from chordal_shared.model import deferred
from chordal_shared.model.events import MoveEvent
from chordal_shared.model.lifecycle import CANCELLED, RUNNING, SETTLED
from chordal_shared.model.operation_id import iteration_prefix, subworkflow_prefix
from chordal_shared.model.plan import MOST_IN_A_WRITE
from chordal_shared.model.records import Halt, Operation


def stop_children(tx: Transaction, container: str, done: int) -> None:
    """Cancels the next batch of a halted graph's or loop's operations. The empty id stands for the run."""
    if not (container or done):
        waits.end_pause_for_budget(tx, "its budget", "the run is stopping")
    children, more = _children(tx, container, done)
    tx.preload(children)
    tx.work += len(children) // 4
    for child in children:
        op = tx.peek(child, Operation) if tx.run.texts.get(child) or child in tx.writes else None
        if op is not None and op.state not in SETTLED and halt_over(tx, ref := tx.locate(child)):
            cancel(tx, ref)
    if more:
        tx.do_in_later_write(deferred.StopChildren(container, done + MOST_IN_A_WRITE))
    elif container and tx.locate(container).node.loop:
        tx.do_in_this_write(deferred.AdvanceLoop(container))


def cancel_losers(tx: Transaction, join: str, done: int) -> None:
    """Cancels the next batch of the branches that an `any` join has started without."""
    ref = tx.locate(join)
    losers = [ref.scope.prefix + loser for loser in ref.node.losers[done : done + MOST_IN_A_WRITE]]
    tx.preload(losers)
    for loser in losers:
        op = tx.read(loser)
        if op is None or op.state in SETTLED:
            continue
        loser_ref, op = tx.locate(loser), tx.edit(loser)
        op.lost_race = True
        if op.waiting == "children":
            halt(tx, loser_ref, loser_ref.attempt_id(op), Halt("outrun"))
        else:
            cancel(tx, loser_ref)
    if done + MOST_IN_A_WRITE < len(ref.node.losers):
        tx.do_in_later_write(deferred.CancelLosers(join, done + MOST_IN_A_WRITE))


def cancel(tx: Transaction, ref: OperationRef) -> None:
    """Cancels an operation. An attempt that may have an effect to account for is left to end by itself."""
    op = tx.read(ref.id)
    if op is None or op.state in SETTLED:
        return
    if op.waiting == "children":
        tx.do_in_this_write(deferred.StopChildren(ref.id, 0))
        return
    is_left_to_finish = op.committed_call and not halt_stopping(tx, ref, op)
    if is_left_to_finish or (op.state == RUNNING and _has_open_intent(tx, op)):
        return
    _interrupt(tx, ref)


def _has_open_intent(tx: Transaction, op: Operation) -> bool:
    calls = (tx.read(call) for call in op.open_calls)
    return op.effect is not None or any(call and _has_open_intent(tx, call) for call in calls)


def _interrupt(tx: Transaction, ref: OperationRef) -> None:
    op = tx.edit(ref.id)
    op.maybe_applied, op.ending = op.maybe_applied or op.holder is not None, None
    for call in op.open_calls:
        _interrupt(tx, tx.locate(call))
    finish(tx, ref, op, CANCELLED, MoveEvent(interrupted=op.holder) if op.holder else None)


def _children(tx: Transaction, container: str, done: int) -> tuple[list[str], bool]:
    """The next batch of a container's operations, and whether more follow."""
    prefix, end = "", done + MOST_IN_A_WRITE
    if container:
        ref, op = tx.locate(container), tx.read(container)
        if op is None or op.waiting != "children":
            return [], False
        attempt_id = ref.attempt_id(op)
        if ref.node.loop:
            iterations = iterations_of(tx, ref, op)
            started = iterations.count_in(iterations_started(tx, attempt_id))
            members = members_of(ref.scope.nodes, ref.node.loop)
            labels = (iterations.labels[index] for index in iterations.by_sequence(done, min(started, end)))
            children = [
                iteration_prefix(attempt_id, label) + member for label in labels for member in members
            ]
            return children, end < started
        prefix = subworkflow_prefix(attempt_id)
    order = tx.run.program.scope(prefix).graph_index.order
    return [prefix + node for node in order[done:end]], end < len(order)
