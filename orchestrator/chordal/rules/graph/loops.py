"""Starts a loop's iterations as earlier ones end, and gathers their results."""

from msgspec import Raw, json

from chordal.language.expressions.evaluation import holds
from chordal.rules.graph.joins import resolve_edges, undelivered
from chordal.rules.graph.progress import failure_within
from chordal.rules.graph.starting import add_operations, start
from chordal.rules.graph_index import Frame, OperationRef
from chordal.rules.inputs import Reader, is_taken, items_of, loop_of
from chordal.rules.operations.endings import (
    fail,
    fail_attempt,
    finish,
    succeed,
    taken_handlers,
    timeout_failure,
)
from chordal.rules.operations.halts import halt, halt_over, own_halt
from chordal.rules.transaction import BATCH, Transaction
from chordal_shared import values
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.lifecycle import CANCELLED, FAILED, SUCCEEDED, SUCCESSFUL
from chordal_shared.model.plan import FAILED_INDEXES, RESULTS, Loop, Node
from chordal_shared.model.records import Halt, Operation

_SURVEY = 2000
_NOT_FINISHED = Failure("CH-4130", "the loop broke off before this item was done")


def started_field(stem: str) -> str:
    return "@started:" + stem


def iteration_counter(stem: str) -> str:
    return "@iterated:" + stem


def members_of(nodes: dict[str, Node], loop: Loop) -> list[str]:
    """The body, then its handlers and theirs."""
    members = [loop.body]
    for member in members:
        members.extend(route.target for route in nodes[member].handlers if route.target not in members)
    return members


def tend(tx: Transaction, operation: str) -> None:
    op = tx.read(operation)
    if op is None or op.waiting != "children":
        return
    at = tx.place(operation)
    loop, stem = at.node.loop, at.stem(op)
    assert loop is not None
    if loop.max_concurrency > 1:
        tx.preload([started_field(stem)])  # Other slots move it too.
    started = tx.read_field(started_field(stem), int) or 0
    ended = tx.count(iteration_counter(stem), at_most=started)
    try:
        stopped = own_halt(tx, stem) or halt_over(tx, at)
        allowed = started if stopped else _allowed(tx, at, op, loop, started, ended)
        if allowed > started:
            _start_iterations(tx, at, op, loop, range(started, min(allowed, started + BATCH)))
            if allowed > started + BATCH:
                tx.afterwards("tend", operation)
            # The first window of a wide loop comes in batches. Topping it up later is ordinary work.
            tx.crowded = tx.crowded or allowed > started + BATCH or BATCH <= started < loop.max_concurrency
        elif ended == started:
            _close(tx, at, tx.edit(operation), loop, started)
    except Fault as fault:
        # Only a sequential loop's condition or a result too large raises, so no iteration is in flight.
        fail(tx, at, tx.edit(operation), fault.failure)


def iterated(tx: Transaction, operation: str) -> None:
    """A member of an iteration has settled: its handlers run, one by one, and then the iteration is over."""
    at = tx.place(operation)
    frame = at.frame
    owner, loop = loop_of(frame)
    op = tx.peek_settled(operation)
    assert op is not None
    if op.state == FAILED:
        _halt_for_failure(tx, at, op, loop)
    if (op.state == FAILED or at.node.id != loop.body) and _start_next_handler(tx, frame, loop):
        return
    record = tx.peek(owner.id, Operation)
    length = (record.length if record else None) or 0
    all_at_once = 0 < length <= loop.max_concurrency and not own_halt(tx, frame.stem)
    threshold = length if all_at_once and not halt_over(tx, owner) else 1
    started = tx.peek(started_field(frame.stem), int) or 0
    tx.arrive(iteration_counter(frame.stem), threshold, started, "tend", owner.id)


def _allowed(tx: Transaction, at: OperationRef, op: Operation, loop: Loop, started: int, ended: int) -> int:
    """How many iterations may have been started by now."""
    if op.length is not None:
        return min(op.length, ended + loop.max_concurrency)
    if ended < started:
        return started
    if started:
        op = tx.edit(at.id)
        _Results(tx, at, op, loop, range(started - 1, started)).record_on(op)
    assert loop.condition is not None
    is_while = loop.kind == "while"
    if (is_while or started) and holds(loop.condition, Reader(tx, at.frame, at)) != is_while:
        return started
    if started >= loop.max_iterations:
        raise Fault(
            "HX-4104", f"{loop.condition.source} asks for more than maxIterations={loop.max_iterations}"
        )
    add_operations(tx, 1)
    return started + 1


def _start_iterations(tx: Transaction, at: OperationRef, op: Operation, loop: Loop, indexes: range) -> None:
    stem = at.stem(op)
    items = items_of(tx, at, op) if loop.kind == "forEach" else None
    tx.set(started_field(stem), indexes.stop)
    for index in indexes:
        body = Frame("iteration", f"{stem}[{index}]/", stem, at.frame.graph_index, at, index).place(loop.body)
        iteration, failure = tx.create(body.id), None
        if items is not None:
            try:
                iteration.item = tx.store(values.encode(items[index]))
            except Fault as fault:
                failure = fault.failure
        _start_member(tx, body, iteration, failure)


def _start_member(tx: Transaction, at: OperationRef, op: Operation, failure: Failure | None) -> None:
    if data := [link for link in at.node.links if link.kind == "data"]:
        edges, condition_failure = resolve_edges(tx, at, data)
        op.undelivered, failure = undelivered(edges), failure or condition_failure
    start(tx, at, op, failure)


def _halt_for_failure(tx: Transaction, at: OperationRef, op: Operation, loop: Loop) -> None:
    frame = at.frame
    if at.node.id == loop.body:
        if loop.on_item_failure != "continue":
            halt(tx, frame.owner, frame.stem, Halt("item", op.failure, at.id))
    elif not taken_handlers(tx, at):
        halt(tx, frame.owner, frame.stem, Halt("failed", op.failure, at.id))


def _start_next_handler(tx: Transaction, frame: Frame, loop: Loop) -> bool:
    for member in map(frame.place, members_of(frame.nodes, loop)):
        op = tx.peek_settled(member.id)
        for route in taken_handlers(tx, member) if op and op.state == FAILED else ():
            handler = frame.place(route.target)
            if tx.read(handler.id) is None and not halt_over(tx, handler):
                failure = None
                try:
                    is_taken(tx, member, route)
                except Fault as fault:
                    failure = fault.failure
                tx.added_operations += 1
                _start_member(tx, handler, tx.create(handler.id), failure)
                return True
    return False


class _Results:
    """What the iterations in a range came to."""

    def __init__(self, tx: Transaction, at: OperationRef, op: Operation, loop: Loop, indexes: range) -> None:
        self._tx, self._stem = tx, at.stem(op)
        self.last = dict(op.last or {})
        self.tried = dict(op.tried or {})
        self.failed: list[int] = []
        self.successes = 0
        self.first_failure: Halt | None = None
        self.handler_failure: Halt | None = None
        produced = {port.name for port in at.frame.nodes[loop.body].outputs}
        self.columns: dict[str, list[bytes]] = {p.name: [] for p in at.node.outputs if p.name in produced}
        handlers = members_of(at.frame.nodes, loop)[1:]
        for first in range(0, len(indexes), _SURVEY):
            self._gather(loop.body, indexes[first : first + _SURVEY])
        for handler in handlers:
            ids = [f"{self._stem}[{index}]/{handler}" for index in self.failed]
            for operation, record in zip(ids, tx.peek_all_settled(ids), strict=True):
                if record:
                    self._note_mishaps(handler, record)
                if record and record.state in SUCCESSFUL:
                    self._note_success(handler, operation, record)
                elif record and record.failure and not taken_handlers(tx, tx.place(operation)):
                    self.handler_failure = Halt("failed", record.failure, operation)

    def record_on(self, loop: Operation) -> None:
        loop.last, loop.tried = self.last or None, self.tried or None

    def _gather(self, body: str, indexes: range) -> None:
        ids = [f"{self._stem}[{index}]/{body}" for index in indexes]
        for index, operation, record in zip(indexes, ids, self._tx.peek_all_settled(ids), strict=True):
            assert record is not None
            if record.tried or record.state not in SUCCESSFUL:
                self._note_mishaps(body, record)
            if record.state == FAILED:
                self.failed.append(index)
                self.first_failure = self.first_failure or Halt("item", record.failure, operation)
            elif record.state in SUCCESSFUL:
                self.successes += 1
                self._note_success(body, operation, record)
                for name, column in self.columns.items():
                    if record.outputs and name in record.outputs:
                        column.append(self._tx.text(record.outputs[name]))

    def _note_mishaps(self, member: str, record: Operation) -> None:
        for name, state in (*(record.tried or {}).items(), (member, record.state)):
            if state not in SUCCESSFUL and self.tried.get(name) != FAILED:
                self.tried[name] = state

    def _note_success(self, member: str, operation: str, record: Operation) -> None:
        if record.state == SUCCEEDED or member not in self.last:
            self.last[member] = operation
        if record.last:
            self.last.update(record.last)


def _item_records(tx: Transaction, at: OperationRef, op: Operation, loop: Loop, started: int) -> bytes:
    """The loop's `results`, as JSON: a record for every item, in order, whatever became of it."""
    items = items_of(tx, at, op) if loop.kind == "forEach" else range(op.length or started)
    ids = [f"{at.stem(op)}[{index}]/{loop.body}" for index in range(started)]
    bodies = [
        body
        for first in range(0, started, _SURVEY)
        for body in tx.peek_all_settled(ids[first : first + _SURVEY])
    ]
    records = []
    for index, item in enumerate(items):
        body = bodies[index] if index < started else None
        value = error = None
        if body and body.state == SUCCEEDED:
            value = {name: Raw(tx.text(stored)) for name, stored in (body.outputs or {}).items()}
        elif body is None or body.state not in SUCCESSFUL:
            failure = (body.failure if body else None) or _NOT_FINISHED
            error = {"code": failure.code, "class": failure.error_class, "message": failure.message}
        records.append({"key": index, "item": item, "value": value, "error": error})
    return json.encode(records)


def _close(tx: Transaction, at: OperationRef, op: Operation, loop: Loop, started: int) -> None:
    results = _Results(tx, at, op, loop, range(started))
    results.record_on(op)
    tx.added_operations -= (op.length or started) - started
    reason = results.handler_failure or own_halt(tx, at.stem(op))
    if reason is None and results.failed and not results.successes and not halt_over(tx, at):
        reason = results.first_failure
    elif reason and reason.kind == "item" and loop.on_item_failure == "break":
        reason = None
    if reason is None and not halt_over(tx, at):
        outputs = {name: tx.store(b"[%b]" % b",".join(column)) for name, column in results.columns.items()}
        own = {port.name for port in at.node.outputs} - outputs.keys()
        if FAILED_INDEXES in own:
            outputs[FAILED_INDEXES] = tx.store(values.encode(results.failed))
        if RESULTS in own:
            outputs[RESULTS] = tx.store(_item_records(tx, at, op, loop, started))
        succeed(tx, at, op, outputs)
        return
    op.maybe_applied = op.maybe_applied or bool(started and at.node.compensators)
    if reason and reason.kind == "timeout":
        fail_attempt(tx, at, op, timeout_failure(at))
    elif reason and reason.failure:
        fail_attempt(tx, at, op, failure_within(reason))
    else:
        finish(tx, at, op, CANCELLED)
