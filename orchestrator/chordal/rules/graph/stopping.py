"""Cancels what is under way, where that is safe."""

from chordal.rules.graph.loops import members_of, started_field
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import finish
from chordal.rules.operations.halts import halt, halt_over, halt_stopping
from chordal.rules.transaction import BATCH, Transaction
from chordal_shared.model.lifecycle import CANCELLED, RUNNING, SETTLED
from chordal_shared.model.records import Halt, Operation


def stop(tx: Transaction, container: str, done: int) -> None:
    """Goes through the operations of a halted graph or loop. The run's own graph is the empty id."""
    children, more = _children(tx, container, done)
    tx.preload(children)
    tx.work += len(children) // 4
    for child in children:
        op = tx.peek(child, Operation) if tx.run.texts.get(child) or child in tx.writes else None
        if op is not None and op.state not in SETTLED and halt_over(tx, at := tx.place(child)):
            cancel(tx, at)
    if more:
        tx.afterwards("stop", container, done + BATCH)
    elif container and tx.place(container).node.loop:
        tx.then("tend", container)


def outrun(tx: Transaction, join: str, done: int) -> None:
    """Goes through the branches that an `any` join has started without."""
    at = tx.place(join)
    losers = [at.frame.prefix + loser for loser in at.node.losers[done : done + BATCH]]
    tx.preload(losers)
    for loser in losers:
        _withdraw(tx, loser)
    if done + BATCH < len(at.node.losers):
        tx.afterwards("outrun", join, done + BATCH)


def _withdraw(tx: Transaction, operation: str) -> None:
    op = tx.read(operation)
    if op is None or op.state in SETTLED:
        return
    at, op = tx.place(operation), tx.edit(operation)
    op.withheld = True
    if op.waiting == "children":
        halt(tx, at, at.stem(op), Halt("outrun"))
    else:
        cancel(tx, at)


def cancel(tx: Transaction, at: OperationRef) -> None:
    """An attempt that may have an effect to account for is left to end by itself."""
    op = tx.read(at.id)
    if op is None or op.state in SETTLED:
        return
    if op.waiting == "children":
        tx.then("stop", at.id, 0)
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
    finish(tx, at, op, CANCELLED, {"interrupted": op.holder} if op.holder else None)


def _children(tx: Transaction, container: str, done: int) -> tuple[list[str], bool]:
    prefix = ""
    if container:
        at, op = tx.place(container), tx.read(container)
        if op is None or op.waiting != "children":
            return [], False
        stem = at.stem(op)
        if at.node.loop:
            started = tx.read_field(started_field(stem), int) or 0
            members = members_of(at.frame.nodes, at.node.loop)
            indexes = range(done, min(started, done + BATCH))
            return [f"{stem}[{i}]/{member}" for i in indexes for member in members], indexes.stop < started
        prefix = stem + "/"
    order = tx.run.program.frame(prefix).graph_index.order
    return [prefix + node for node in order[done : done + BATCH]], done + BATCH < len(order)
