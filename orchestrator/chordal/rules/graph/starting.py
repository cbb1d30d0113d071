"""From ready to running: guards, and the nodes that need no worker."""

from collections.abc import Callable
from typing import Any

import msgspec

from chordal.language.expressions.evaluation import holds
from chordal.rules import waits
from chordal.rules.artifacts import reserve_addresses
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader, is_taken, items_of, resolve_inputs, store_all
from chordal.rules.limits import permits
from chordal.rules.operations.endings import begin_attempt, fail, finish, succeed
from chordal.rules.operations.halts import halt_stopping
from chordal.rules.ports import values_for_inputs
from chordal.rules.reuse import inheritance, replay
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Failure, Fault
from chordal_shared.model import deferred
from chordal_shared.model.fields import tally_field
from chordal_shared.model.lifecycle import CANCELLED, READY, RETRYING, SKIPPED
from chordal_shared.model.operation_id import subworkflow_prefix
from chordal_shared.model.records import Operation

Inputs = dict[str, Any]


def start(tx: Transaction, at: OperationRef, op: Operation, failure: Failure | None = None) -> None:
    """Makes an operation ready, and skips, fails, offers or runs it.

    `failure` is that of a condition on the way here, which fails the node without running it.
    """
    tx.move(at, op, READY)
    guard = at.node.guard
    try:
        if failure is None and guard is not None and not holds(guard, Reader(tx, at.frame)):
            finish(tx, at, op, SKIPPED)
            return
        if failure is None and at.node.artifacts and at.node.impl:
            reserve_addresses(tx, at, Reader(tx, at.frame))
    except Fault as fault:
        failure = fault.failure
    if failure is None:
        _launch(tx, at, op)
    else:
        fail(tx, at, op, failure)


def retry(tx: Transaction, operation: str, fence: int) -> None:
    """Begins the next attempt, once its backoff is over."""
    op = tx.read(operation)
    if op is None or op.state != RETRYING or op.fence != fence:
        return
    at, op = tx.place(operation), tx.edit(operation)
    if halt_stopping(tx, at, op):
        finish(tx, at, op, CANCELLED)
    else:
        tx.move(at, op, READY)
        _launch(tx, at, op)


def _launch(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """Takes over a prior result, or offers the step to the workers, or runs a node that has no step."""
    node = at.node
    if (lineage := tx.run.head.lineage) and not op.attempt:
        take_over = replay.take_over if lineage.kind == "replay" else inheritance.take_over
        if take_over(tx, at, op):
            return
    if node.impl is not None:
        permits.offer(tx, at, op)
        return
    begin_attempt(tx, at, op)
    try:
        _WITHOUT_A_STEP.get(node.type, _lack_step)(tx, at, op, resolve_inputs(tx, at, op))
    except Fault as fault:
        fail(tx, at, op, fault.failure)
    if op.waiting and node.timeout:
        tx.set_timer(node.timeout.seconds, deferred.TimeOutAttempt(at.id, op.attempt))


def _lack_step(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    raise Fault("CH-4101", f"the {at.node.type} node has no impl")


def _pass(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    succeed(tx, at, op)


def _decide(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    op.chosen = next((case.target for case in at.node.cases if is_taken(tx, at, case)), None)
    if op.chosen is None:
        tried = ", ".join(case.condition.source for case in at.node.cases if case.condition)
        raise Fault("HX-4103", f"no case holds and there is no <otherwise>: tried {tried}")
    succeed(tx, at, op)


def _source(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    home = at.frame.home
    caller = tx.read(home.owner.id) if home.owner else None
    given = (caller.received or {}) if caller else tx.run.head.inputs
    outputs = {}
    for port in at.node.outputs:
        name = home.graph_index.input_names.get((at.node.id, port.name))
        if name is not None and name in given:
            outputs[port.name] = given[name]
    succeed(tx, at, op, outputs)


def _sink(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    op.received = store_all(tx, inputs)
    succeed(tx, at, op)


def _human(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    op.received = store_all(tx, inputs)
    waits.ask_person(tx, at, op)


def _wait(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    waits.begin_wait(tx, at, op)


def _loop(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    loop = at.node.loop
    assert loop is not None
    op.item_count = loop.count
    if loop.kind == "forEach":
        items = items_of(tx, at, op)
        op.item_count, op.items_digest = len(items), identities.digest(msgspec.json.encode(items))[-24:]
    if op.item_count is not None and op.item_count > loop.max_iterations:
        raise Fault(
            "HX-4104", f"the loop has {op.item_count} items, and maxIterations is {loop.max_iterations}"
        )
    add_operations(tx, op.item_count or 0)
    op.last_successes, op.unsuccessful, op.waiting = None, None, "children"
    tx.do_in_this_write(deferred.AdvanceLoop(at.id))


def _subworkflow(tx: Transaction, at: OperationRef, op: Operation, inputs: Inputs) -> None:
    child = at.node.subworkflow
    assert child is not None
    if child.graph is None:
        raise Fault("HX-4109", child.problem or f"{child.href!r} could not be loaded")
    graph = tx.run.program.plan.graphs[child.graph]
    try:
        op.received = store_all(tx, values_for_inputs(graph, inputs))
    except ValueError as error:
        raise Fault("HX-4101", f"subworkflow {child.href!r}: {error}") from None
    if missing := [port.name for port in at.node.outputs if port.name not in graph.outputs]:
        offered = ", ".join(graph.outputs) or "none"
        raise Fault("HX-4101", f"subworkflow {child.href!r} has no output {missing[0]!r}; it has: {offered}")
    add_operations(tx, len(graph.nodes))
    op.waiting = "children"
    tx.do_in_this_write(deferred.OpenGraph(subworkflow_prefix(at.attempt_id(op)), 0))


def add_operations(tx: Transaction, more: int) -> None:
    """Counts operations that are about to be made. Raises `Fault` past the limit."""
    limit = tx.run.settings.max_operations
    total = tx.peek_count(tally_field("total")) + tx.added_operations + more
    if total > limit:
        raise Fault(
            "CH-4106", f"the run would have {total:,} operations; CHORDAL_MAX_OPERATIONS allows {limit:,}"
        )
    tx.added_operations += more


_WITHOUT_A_STEP: dict[str, Callable[[Transaction, OperationRef, Operation, Inputs], None]] = {
    "parallel": _pass,
    "barrier": _pass,
    "decision": _decide,
    "source": _source,
    "sink": _sink,
    "human": _human,
    "wait": _wait,
    "loop": _loop,
    "subworkflow": _subworkflow,
}
