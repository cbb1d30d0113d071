"""Starts a loop's iterations as earlier ones end, and gathers their results.

An iteration is the loop's body and, if that fails, its handlers, one at a time. While a loop runs, its
progress is two counts in the run's hash: the sequences started, and the sequences ended. A sequence is one
iteration, unless the loop has `orderedBy` (see `rules.iterations`).

`advance_iteration` runs whenever a member of an iteration settles. When the iteration is over it starts the
next of its sequence, which so keeps its place under `maxConcurrency`. After the last it adds one to the
second count, which conflicts with no other iteration. That queues `advance_loop`: at once if more may have
to be started, and otherwise only when the last has ended.

`advance_loop` alone writes the first count. It starts as many sequences as `maxConcurrency` allows, a batch
in each write, and none under a halt. When the counts are equal and no more may start, it ends the loop. Only
then are all the iterations' records read, so the cost of an iteration does not grow with the loop.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal

from msgspec import Raw, json

from chordal.language.expressions.evaluation import holds
from chordal.rules.graph import cached_items
from chordal.rules.graph.joins import resolve_edges, undelivered
from chordal.rules.graph.starting import add_operations, start
from chordal.rules.graph_index import OperationRef, Scope
from chordal.rules.inputs import Reader, index_of, is_taken, items_of, loop_of
from chordal.rules.iterations import Iterations, iterations_of
from chordal.rules.operations.endings import end_halted, fail, fail_attempt, succeed, taken_handlers
from chordal.rules.operations.halts import halt, halt_over, own_halt
from chordal.rules.reuse import inheritance
from chordal.rules.transaction import Transaction
from chordal_shared import values
from chordal_shared.errors import Failure, Fault
from chordal_shared.model import deferred
from chordal_shared.model.fields import (
    ITEMS_CANCELLED,
    ITEMS_FAILED,
    ITEMS_FOLLOWED,
    ITERATIONS_ENDED,
    ITERATIONS_FAILED,
    ITERATIONS_STARTED,
)
from chordal_shared.model.lifecycle import FAILED, PENDING, SUCCEEDED, SUCCESSFUL
from chordal_shared.model.operation_id import Label, iteration_prefix
from chordal_shared.model.plan import FAILED_INDEXES, MOST_IN_A_WRITE, RESULTS, Loop, Node
from chordal_shared.model.records import Halt, Operation

_READ_AT_ONCE = 2000
_TOO_MANY_FAILED = "CH-4362"
NOT_FINISHED = Failure("CH-4130", "the loop broke off before this item was done")


def iterations_started(tx: Transaction, attempt_id: str) -> int:
    return tx.read_field(ITERATIONS_STARTED + attempt_id, int) or 0


def members_of(nodes: dict[str, Node], loop: Loop) -> list[str]:
    """The nodes of an iteration: the body, then its handlers and theirs."""
    members = [loop.body]
    for member in members:
        members.extend(route.target for route in nodes[member].handlers if route.target not in members)
    return members


def advance_loop(tx: Transaction, operation: str) -> None:
    """Starts the iterations that may start now, or ends the loop."""
    op = tx.read(operation)
    if op is None or op.waiting != "children":
        return
    if tx.is_partial and (tx.run.id, deferred.AdvanceLoop(operation)) in tx.outbox.later_tasks:
        return  # This write has started a batch, whose items were all reused.
    ref = tx.locate(operation)
    loop, attempt_id = ref.node.loop, ref.attempt_id(op)
    assert loop is not None
    if is_concurrent := loop.max_concurrency > 1:
        tx.preload([ITERATIONS_STARTED + attempt_id, ITERATIONS_ENDED + attempt_id])  # Other slots move them.
    started = iterations_started(tx, attempt_id)
    ended = tx.peek_count(ITERATIONS_ENDED + attempt_id, at_most=0 if is_concurrent else started)
    try:
        stopped = own_halt(tx, attempt_id) or halt_over(tx, ref)
        iterations = iterations_of(tx, ref, op)
        length = iterations.sequence_count or op.item_count
        allowed = started if stopped else _allowed(tx, ref, op, loop, length, started, ended)
        if not started:
            allowed = cached_items.first_few(tx, ref, ref.scope.nodes[loop.body], allowed)
        if allowed > started:
            sequences = range(started, min(allowed, started + MOST_IN_A_WRITE))
            tx.set(ITERATIONS_STARTED + attempt_id, sequences.stop)
            _start_iterations(tx, ref, op, iterations, list(map(iterations.first_of, sequences)))
            if has_more := allowed > started + MOST_IN_A_WRITE:
                tx.do_in_later_write(deferred.AdvanceLoop(operation))
            # The first window of a wide loop comes in batches. Topping it up later is ordinary work.
            tx.is_partial = tx.is_partial or has_more or MOST_IN_A_WRITE <= started < loop.max_concurrency
        elif ended == started:
            _end_loop(tx, ref, tx.edit(operation), loop, iterations, started)
    except Fault as fault:
        # Only a sequential loop's condition or a result too large raises, so no iteration is in flight.
        fail(tx, ref, tx.edit(operation), fault.failure)


def advance_iteration(tx: Transaction, operation: str) -> None:
    """Follows up a member that has settled: starts the next handler or item, or ends its sequence."""
    ref = tx.locate(operation)
    scope = ref.scope
    owner, loop = loop_of(scope)
    op = tx.peek_settled(operation)
    assert op is not None
    if op.state == FAILED:
        _halt_for_failure(tx, ref, op, loop)
    if (op.state == FAILED or ref.node.id != loop.body) and _start_next_handler(tx, scope, loop):
        return
    if op.state == FAILED or ref.node.id != loop.body:
        tx.add(ITEMS_FAILED + scope.attempt_id, 1)
    elif op.state not in SUCCESSFUL:
        tx.add(ITEMS_CANCELLED + scope.attempt_id, 1)
    record = tx.peek(owner.id, Operation)
    length = (record.item_count if record else None) or 0
    if loop.ordered_by and (record := tx.read(owner.id)):
        iterations = iterations_of(tx, owner, record)
        following, length = iterations.after(index_of(tx, scope)), iterations.sequence_count or 0
        if following is not None and not (own_halt(tx, scope.attempt_id) or halt_over(tx, owner)):
            tx.add(ITEMS_FOLLOWED + scope.attempt_id, 1)
            _start_iterations(tx, owner, record, iterations, (following,))
            return
    threshold = length if 0 < length <= loop.max_concurrency and tx.has_none_of(scope.halt_fields) else 1
    started = tx.peek(ITERATIONS_STARTED + scope.attempt_id, int) or 0
    if started == cached_items.FEW < length:
        threshold = 1
    tx.arrive(ITERATIONS_ENDED + scope.attempt_id, threshold, started, deferred.AdvanceLoop(owner.id))


def fail_loop(tx: Transaction, operation: str, failure: Failure) -> None:
    """Fails a loop that cannot be advanced, or halts it while some of its iterations are under way."""
    op = tx.read(operation)
    if op is None or op.waiting != "children":
        return
    ref = tx.locate(operation)
    attempt_id = ref.attempt_id(op)
    started = iterations_started(tx, attempt_id)
    if tx.peek_count(ITERATIONS_ENDED + attempt_id) < started:
        halt(tx, ref, attempt_id, Halt("failed", failure, operation))
    else:
        op = tx.edit(operation)
        op.maybe_applied = op.maybe_applied or bool(started and ref.node.compensators)
        fail(tx, ref, op, failure)


def _allowed(
    tx: Transaction,
    ref: OperationRef,
    op: Operation,
    loop: Loop,
    length: int | None,
    started: int,
    ended: int,
) -> int:
    """How many sequences may have been started by now. `length` is how many there are, if that is known."""
    if length is not None:
        return min(length, ended + loop.max_concurrency)
    if ended < started:
        return started
    if started:
        op = tx.edit(ref.id)
        _Results(tx, ref, op, loop, iterations_of(tx, ref, op), range(started - 1, started)).record_on(op)
    assert loop.condition is not None
    is_while = loop.kind == "while"
    if (is_while or started) and holds(loop.condition, Reader(tx, ref.scope, ref)) != is_while:
        return started
    if started >= loop.max_iterations:
        raise Fault(
            "HX-4104", f"{loop.condition.source} asks for more than maxIterations={loop.max_iterations}"
        )
    add_operations(tx, 1)
    return started + 1


def _start_iterations(
    tx: Transaction, ref: OperationRef, op: Operation, iterations: Iterations, indexes: Sequence[int]
) -> None:
    loop, attempt_id = ref.node.loop, ref.attempt_id(op)
    assert loop is not None
    items = items_of(tx, ref, op) if loop.kind == "forEach" else None
    links = ref.scope.nodes[loop.body].links
    # Without conditions, its edges bring every iteration the same.
    are_alike, first = all(link.condition is None for link in links), None
    if tx.run.head.lineage:
        prefixes = (iteration_prefix(attempt_id, iterations.labels[index]) for index in indexes)
        inheritance.preload_priors(tx, ref.scope.nodes[loop.body], prefixes)
    any_iteration = tx.run.program.any_iteration(ref.id, attempt_id)
    made = []
    for index in indexes:
        label = iterations.labels[index]
        body = any_iteration.sibling(iteration_prefix(attempt_id, label), label).ref(loop.body)
        iteration, failure = tx.create(body.id), None
        if type(label) is str:
            iteration.index = index
        if items is not None:
            try:
                iteration.item = tx.store(values.encode_as(items[index], None))
            except Fault as fault:
                failure = fault.failure
        if first is None:
            failure = _follow_edges(tx, body, iteration, failure)
            first = iteration if are_alike else None
        else:
            iteration.undelivered = first.undelivered
        made.append((body, iteration, failure))
    if cached_items.may_be_cached(ref.scope.nodes[loop.body]):
        cached_items.settle(tx, [(body, iteration) for body, iteration, failure in made if failure is None])
    for body, iteration, failure in made:
        if iteration.state == PENDING:
            start(tx, body, iteration, failure)


def _follow_edges(
    tx: Transaction, ref: OperationRef, op: Operation, failure: Failure | None
) -> Failure | None:
    """Notes which of a member's data edges bring nothing. Returns the failure with which it is to start."""
    if data := [link for link in ref.node.links if link.kind == "data"]:
        edges, condition_failure = resolve_edges(tx, ref, data)
        op.undelivered, failure = undelivered(edges), failure or condition_failure
    return failure


def _halt_for_failure(tx: Transaction, ref: OperationRef, op: Operation, loop: Loop) -> None:
    scope = ref.scope
    if ref.node.id == loop.body:
        if loop.on_item_failure != "continue":
            halt(tx, scope.owner, scope.attempt_id, Halt("item", op.failure, ref.id))
        elif not loop.outlasts_failures:
            _count_failure(tx, ref, op, loop)
    elif not taken_handlers(tx, ref):
        halt(tx, scope.owner, scope.attempt_id, Halt("failed", op.failure, ref.id))


def _count_failure(tx: Transaction, ref: OperationRef, op: Operation, loop: Loop) -> None:
    """Halts the loop in the very write of the failure that passes `maxFailures`."""
    scope, most = ref.scope, loop.max_failures
    record = tx.read(loop_of(scope)[0].id)
    assert most is not None and op.failure is not None and record is not None
    length = record.item_count or 0
    allowed = int(Decimal(most[:-1]) * length / 100) if most.endswith("%") else int(most)
    field = ITERATIONS_FAILED + scope.attempt_id
    tx.preload([field])  # Other slots move it too.
    tx.set(field, failures := (tx.read_field(field, int) or 0) + 1)
    if failures > allowed:
        message = (
            f"{failures:,} of {length:,} items have failed, and max_failures is {most}. "
            f"The last was {ref.id}: {op.failure.code} {op.failure.message}"
        )
        failure = Failure(_TOO_MANY_FAILED, message, op.failure.error_class, structural=op.failure.structural)
        halt(tx, scope.owner, scope.attempt_id, Halt("item", failure, ref.id))


def _start_next_handler(tx: Transaction, scope: Scope, loop: Loop) -> bool:
    for member in map(scope.ref, members_of(scope.nodes, loop)):
        op = tx.peek_settled(member.id)
        for route in taken_handlers(tx, member) if op and op.state == FAILED else ():
            handler = scope.ref(route.target)
            if tx.read(handler.id) is None and not halt_over(tx, handler):
                failure = None
                try:
                    is_taken(tx, member, route)
                except Fault as fault:
                    failure = fault.failure
                tx.added_operations += 1
                op = tx.create(handler.id)
                start(tx, handler, op, _follow_edges(tx, handler, op, failure))
                return True
    return False


def _settled_members(
    tx: Transaction, attempt_id: str, member: str, labels: Sequence[Label], indexes: Sequence[int]
) -> Iterator[tuple[int, str, Operation | None]]:
    """The index, the id and the settled record of one member in each of these iterations."""
    for first in range(0, len(indexes), _READ_AT_ONCE):
        batch = indexes[first : first + _READ_AT_ONCE]
        ids = [iteration_prefix(attempt_id, labels[index]) + member for index in batch]
        yield from zip(batch, ids, tx.peek_all_settled(ids), strict=True)


class _Results:
    """What the iterations in a range came to."""

    def __init__(
        self,
        tx: Transaction,
        ref: OperationRef,
        op: Operation,
        loop: Loop,
        iterations: Iterations,
        indexes: range,
    ) -> None:
        self._tx, self._labels = tx, iterations.labels
        self.started = 0
        self.last_successes = dict(op.last_successes or {})
        self.unsuccessful = dict(op.unsuccessful or {})
        self.failed: list[int] = []
        self.successes = 0
        self.first_failure: Halt | None = None
        self.handler_failure: Halt | None = None
        produced = {port.name for port in ref.scope.nodes[loop.body].outputs}
        self.columns: dict[str, list[bytes]] = {p.name: [] for p in ref.node.outputs if p.name in produced}
        self._gather(ref.attempt_id(op), loop.body, indexes)
        for handler in members_of(ref.scope.nodes, loop)[1:]:
            for _, operation, record in _settled_members(
                tx, ref.attempt_id(op), handler, self._labels, self.failed
            ):
                if record:
                    self._note_unsuccessful(handler, record)
                if record and record.state in SUCCESSFUL:
                    self._note_success(handler, operation, record)
                elif record and record.failure and not taken_handlers(tx, tx.locate(operation)):
                    self.handler_failure = Halt("failed", record.failure, operation)

    def record_on(self, loop: Operation) -> None:
        loop.last_successes, loop.unsuccessful = self.last_successes or None, self.unsuccessful or None

    def _gather(self, attempt_id: str, body: str, indexes: range) -> None:
        for index, operation, record in _settled_members(self._tx, attempt_id, body, self._labels, indexes):
            if record is None:
                continue  # A halt cut its sequence short.
            self.started += 1
            if record.unsuccessful or record.state not in SUCCESSFUL:
                self._note_unsuccessful(body, record)
            if record.state == FAILED:
                self.failed.append(index)
                self.first_failure = self.first_failure or Halt("item", record.failure, operation)
            elif record.state in SUCCESSFUL:
                self.successes += 1
                self._note_success(body, operation, record)
                for name, column in self.columns.items():
                    if record.outputs and name in record.outputs:
                        column.append(self._tx.text(record.outputs[name]))

    def _note_unsuccessful(self, member: str, record: Operation) -> None:
        for name, state in (*(record.unsuccessful or {}).items(), (member, record.state)):
            if state not in SUCCESSFUL and self.unsuccessful.get(name) != FAILED:
                self.unsuccessful[name] = state

    def _note_success(self, member: str, operation: str, record: Operation) -> None:
        if record.state == SUCCEEDED or member not in self.last_successes:
            self.last_successes[member] = operation
        if record.last_successes:
            self.last_successes.update(record.last_successes)


def _item_records(
    tx: Transaction, ref: OperationRef, op: Operation, loop: Loop, iterations: Iterations, reached: range
) -> bytes:
    """The loop's `results`, as JSON: a record for every item, in order, whatever became of it."""
    items = items_of(tx, ref, op) if loop.kind == "forEach" else range(op.item_count or len(reached))
    settled = _settled_members(tx, ref.attempt_id(op), loop.body, iterations.labels, reached)
    bodies = [body for _, _, body in settled]
    records = []
    for index, item in enumerate(items):
        body = bodies[index] if index in reached else None
        value = error = None
        if body and body.state == SUCCEEDED:
            value = {name: Raw(tx.text(stored)) for name, stored in (body.outputs or {}).items()}
        elif body is None or body.state not in SUCCESSFUL:
            error = ((body.failure if body else None) or NOT_FINISHED).as_value()
        records.append({"key": iterations.keys[index], "item": item, "value": value, "error": error})
    return json.encode(records)


def _end_loop(
    tx: Transaction, ref: OperationRef, op: Operation, loop: Loop, iterations: Iterations, started: int
) -> None:
    reached = range((op.item_count or 0) if loop.ordered_by else started)
    results = _Results(tx, ref, op, loop, iterations, reached)
    results.record_on(op)
    tx.added_operations -= (op.item_count or started) - results.started
    reason = results.handler_failure or own_halt(tx, ref.attempt_id(op))
    all_failed = results.failed and not results.successes and loop.max_failures is None
    if reason is None and all_failed and not halt_over(tx, ref):
        reason = results.first_failure
    elif reason and reason.kind == "item" and loop.on_item_failure == "break":
        reason = None
    if reason is None and not halt_over(tx, ref):
        outputs = {name: tx.store(b"[%b]" % b",".join(column)) for name, column in results.columns.items()}
        own = {port.name for port in ref.node.outputs} - outputs.keys()
        if FAILED_INDEXES in own:
            outputs[FAILED_INDEXES] = tx.store(values.encode(results.failed))
        if RESULTS in own:
            outputs[RESULTS] = tx.store(_item_records(tx, ref, op, loop, iterations, reached))
        succeed(tx, ref, op, outputs)
        return
    op.maybe_applied = op.maybe_applied or bool(started and ref.node.compensators)
    if reason and reason.failure and reason.failure.code == _TOO_MANY_FAILED:
        fail_attempt(tx, ref, op, reason.failure)
    else:
        end_halted(tx, ref, op, reason)
