"""Waiting for time, an event, a condition or a person. None of it holds a worker."""

from typing import Any

from msgspec import Raw

from chordal.language.expressions.evaluation import holds
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader, loops_round
from chordal.rules.limits import permits
from chordal.rules.operations.endings import fail, release_permits, succeed
from chordal.rules.transaction import BATCH, Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.plan import Expression
from chordal_shared.model.records import Operation, Record, Waiting, item_field

RESUME = "resume"


class Signal(Record, frozen=True):
    outputs: dict[str, Raw]


def signal_field(event: str) -> str:
    return "@signal:" + event


def begin_wait(tx: Transaction, at: OperationRef, op: Operation) -> None:
    wait = at.node.wait
    assert wait is not None
    if wait.seconds is not None:
        op.waiting = "timer"
        tx.after(wait.seconds, "elapse", at.id, op.fence)
    elif wait.event is not None:
        op.waiting = "event"
        if not _take_signal(tx, at):
            subscribe(tx, signal_field(wait.event), at)
    else:
        op.waiting = "condition"
        for watched in wait.watches:
            subscribe(tx, at.frame.home.prefix + watched, at)
        # Afterwards, so that a node that settles meanwhile is either seen or finds the subscription.
        tx.afterwards("rouse", at.id)


def ask_person(tx: Transaction, at: OperationRef, op: Operation) -> None:
    op.holder, op.waiting = None, "person"
    release_permits(tx, at, op)
    tx.index("inbox", at.id, present=True)


def park(tx: Transaction, at: OperationRef, until: Waiting) -> Operation:
    """Takes a ready operation out of circulation, until `rouse` offers it again."""
    op = tx.edit(at.id)
    release_permits(tx, at, op)
    op.waiting = until
    op.fence += 1
    return op


def subscribe(tx: Transaction, topic: str, at: OperationRef) -> None:
    tx.append(_waiters(topic), at.id)


def wake(tx: Transaction, topic: str, done: int) -> None:
    waiters = _waiters(topic)
    length = tx.count(waiters)
    end = min(length, done + BATCH // 2)
    fields = [item_field(waiters, position + 1) for position in range(done, end)]
    tx.preload(fields)
    operations = [tx.peek(field, str) or "" for field in fields]
    tx.preload(operations)
    for operation in operations:
        rouse(tx, operation)
    if end < length:
        tx.crowded = True
        tx.afterwards("wake", topic, end)


def rouse(tx: Transaction, operation: str) -> None:
    op = tx.read(operation)
    waiting = op.waiting if op else None
    at = tx.place(operation)
    if waiting == "event":
        _take_signal(tx, at)
    elif waiting == "condition":
        _test_condition(tx, at)
    elif waiting in ("resume", "step"):
        op = tx.edit(operation)
        op.waiting = None
        permits.offer(tx, at, op)


def elapse(tx: Transaction, operation: str, fence: int) -> None:
    op = tx.read(operation)
    if op and op.waiting == "timer" and op.fence == fence:
        succeed(tx, tx.place(operation), tx.edit(operation))


def _waiters(topic: str) -> str:
    # The bracket keeps a topic that ends in ":1" apart from an item of another topic's list.
    return f"@waiters[{topic}]"


def _take_signal(tx: Transaction, at: OperationRef) -> bool:
    assert at.node.wait is not None and at.node.wait.event is not None
    signal = tx.read_field(signal_field(at.node.wait.event), Signal)
    if signal is not None:
        outputs = {
            port.name: signal.outputs[port.name] for port in at.node.outputs if port.name in signal.outputs
        }
        succeed(tx, at, tx.edit(at.id), outputs)
    return signal is not None


def _test_condition(tx: Transaction, at: OperationRef) -> None:
    wait = at.node.wait
    assert wait is not None and wait.until is not None
    records = tx.peek_all_settled([at.frame.home.prefix + watched for watched in wait.watches])
    unsettled = {name for name, record in zip(wait.watches, records, strict=True) if record is None}
    try:
        if (
            _foregone(wait.until, _SoFar(tx, at, unsettled))
            if unsettled
            else holds(wait.until, Reader(tx, at.frame))
        ):
            succeed(tx, at, tx.edit(at.id))
        elif not unsettled and at.node.timeout is None:
            raise Fault("CH-4107", f"until={wait.until.source} is false, and nothing can change it any more")
    except Fault as fault:
        fail(tx, at, tx.edit(at.id), fault.failure)


class _NotYet(Exception):
    """The expression reads a node that has still to end."""


class _SoFar(Reader):
    """Does not take a value that has yet to arrive for null, which could make a condition true."""

    def __init__(self, tx: Transaction, at: OperationRef, unsettled: set[str]) -> None:
        super().__init__(tx, at.frame)
        self._unsettled = unsettled

    def output(self, node: str, port: str) -> Any:
        if not self._unsettled.isdisjoint((node, *loops_round(self._frame, self._frame.nodes[node]))):
            raise _NotYet
        return super().output(node, port)


def _foregone(condition: Expression, scope: _SoFar) -> bool | None:
    """The condition's value if what is still to come cannot change it, as when one side of `or` is true."""
    kind, *operands = condition.tree
    if kind in ("and", "or", "not"):
        known = {_foregone(Expression(condition.source, operand), scope) for operand in operands}
        deciding = kind == "or"
        if kind == "not":
            return None if None in known else False in known
        return deciding if deciding in known else None if None in known else not deciding
    try:
        return holds(condition, scope)
    except (_NotYet, Fault):
        return None
