"""Waiting for time, an event, a condition or a person. None of it holds a worker."""

from typing import Any

from chordal.language.expressions.evaluation import holds
from chordal.rules import approvals
from chordal.rules.allowances import release_permits
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader, loops_round
from chordal.rules.limits import permits
from chordal.rules.operations.endings import fail, succeed
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model import deferred, events
from chordal_shared.model.fields import OUT_OF_BUDGET, PAUSE, SIGNAL, waiters_field
from chordal_shared.model.plan import MOST_IN_A_WRITE, Expression
from chordal_shared.model.records import Asking, Operation, Signal, Waiting

RESUME = "resume"


def begin_wait(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Has a `wait` node wait for its time, its event or its condition."""
    wait = ref.node.wait
    assert wait is not None
    if wait.seconds is not None:
        op.waiting = "timer"
        tx.set_timer(wait.seconds, deferred.EndTimedWait(ref.id, op.fence))
    elif wait.event is not None:
        op.waiting = "event"
        if not _take_signal(tx, ref):
            subscribe(tx, SIGNAL + wait.event, ref)
    else:
        op.waiting = "condition"
        for watched in wait.watches:
            subscribe(tx, ref.scope.home.prefix + watched, ref)
        # In a later write, so that a node that settles meanwhile is either seen or finds the subscription.
        tx.do_in_later_write(deferred.RecheckWait(ref.id))


def ask_person(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Puts a `human` node in the inbox."""
    try:
        if approval := ref.node.approval:
            approvals.ask(tx, ref, op, approval)
        else:
            op.asking = Asking(since=tx.run.now())
    except Fault as fault:
        fail(tx, ref, op, fault.failure)
        return
    op.holder, op.waiting = None, "person"
    release_permits(tx, ref, op)
    tx.index("inbox", ref.id, present=True)


def park(tx: Transaction, ref: OperationRef, until: Waiting) -> Operation:
    """Takes a ready operation out of circulation, until `recheck_wait` offers it again."""
    op = tx.edit(ref.id)
    release_permits(tx, ref, op)
    op.waiting = until
    op.fence += 1
    return op


def unpause(tx: Transaction) -> bool:
    """Has the operations that a pause parked offered again. False if the run was not paused."""
    if paused := bool(tx.read_field(PAUSE, bool)):
        tx.set(PAUSE, None)
        tx.do_in_later_write(deferred.WakeWaiters(RESUME, 0))
    return paused


def end_pause_for_budget(tx: Transaction, by: str, reason: str | None) -> None:
    """Lets a run that was paused for its budget go on, unless a person has paused it too."""
    if (is_only_cause := tx.read_field(OUT_OF_BUDGET, bool)) is not None:
        tx.set(OUT_OF_BUDGET, None)
        if is_only_cause and unpause(tx):
            tx.record("", events.ResumeEvent(by, reason))


def subscribe(tx: Transaction, topic: str, ref: OperationRef) -> None:
    """Has the operation rechecked whenever `WakeWaiters` is done for the topic."""
    tx.append(waiters_field(topic), ref.id)


def wake_waiters(tx: Transaction, topic: str, done: int) -> None:
    """Rechecks the next batch of a topic's subscribers."""
    waiters = waiters_field(topic)
    length = tx.peek_count(waiters)
    end = min(length, done + MOST_IN_A_WRITE // 2)
    operations = tx.peek_items(waiters, done, end)
    tx.preload(operations)
    for operation in operations:
        recheck_wait(tx, operation)
    if end < length:
        tx.is_partial = True
        tx.do_in_later_write(deferred.WakeWaiters(topic, end))


def recheck_wait(tx: Transaction, operation: str) -> None:
    """Lets a waiting operation go on, if what it waits for has come."""
    op = tx.read(operation)
    waiting = op.waiting if op else None
    ref = tx.locate(operation)
    if waiting == "event":
        _take_signal(tx, ref)
    elif waiting == "condition":
        _test_condition(tx, ref)
    elif waiting in ("resume", "step"):
        op = tx.edit(operation)
        op.waiting = None
        permits.offer(tx, ref, op)


def end_timed_wait(tx: Transaction, operation: str, fence: int) -> None:
    op = tx.read(operation)
    if op and op.waiting == "timer" and op.fence == fence:
        succeed(tx, tx.locate(operation), tx.edit(operation))


def _take_signal(tx: Transaction, ref: OperationRef) -> bool:
    assert ref.node.wait is not None and ref.node.wait.event is not None
    signal = tx.read_field(SIGNAL + ref.node.wait.event, Signal)
    if signal is not None:
        sent = signal.outputs
        outputs = {port.name: sent[port.name] for port in ref.node.outputs if port.name in sent}
        succeed(tx, ref, tx.edit(ref.id), outputs)
    return signal is not None


def _test_condition(tx: Transaction, ref: OperationRef) -> None:
    wait = ref.node.wait
    assert wait is not None and wait.until is not None
    records = tx.peek_all_settled([ref.scope.home.prefix + watched for watched in wait.watches])
    unsettled = {name for name, record in zip(wait.watches, records, strict=True) if record is None}
    try:
        if unsettled:
            is_true = _decided_value(wait.until, _SettledReader(tx, ref, unsettled))
        else:
            is_true = holds(wait.until, Reader(tx, ref.scope))
        if is_true:
            succeed(tx, ref, tx.edit(ref.id))
        elif not unsettled and ref.node.timeout is None:
            raise Fault("CH-4107", f"until={wait.until.source} is false, and nothing can change it any more")
    except Fault as fault:
        fail(tx, ref, tx.edit(ref.id), fault.failure)


class _Unsettled(Exception):
    """The expression reads a node that has still to end."""


class _SettledReader(Reader):
    """Reads only settled nodes. To take a value still to come for null could make a condition true."""

    def __init__(self, tx: Transaction, ref: OperationRef, unsettled: set[str]) -> None:
        super().__init__(tx, ref.scope)
        self._unsettled = unsettled

    def output(self, node: str, port: str) -> Any:
        if not self._unsettled.isdisjoint((node, *loops_round(self._scope, self._scope.nodes[node]))):
            raise _Unsettled
        return super().output(node, port)


def _decided_value(condition: Expression, scope: _SettledReader) -> bool | None:
    """The condition's value if what is still to come cannot change it, as when one side of `or` is true."""
    kind, *operands = condition.tree
    if kind in ("and", "or", "not"):
        known = {_decided_value(Expression(condition.source, operand), scope) for operand in operands}
        deciding = kind == "or"
        if kind == "not":
            return None if None in known else False in known
        return deciding if deciding in known else None if None in known else not deciding
    try:
        return holds(condition, scope)
    except (_Unsettled, Fault):
        return None
