"""From ready to running: guards, and the nodes that need no worker."""

from typing import Any

import msgspec

from chordal.language.expressions.evaluation import holds
from chordal.language.expressions.formulas import compute, formula_of
from chordal.rules import waits
from chordal.rules.artifacts import reserve_addresses
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader, is_taken, items_of, resolve_inputs, store_all
from chordal.rules.iterations import iterations_of
from chordal.rules.limits import permits
from chordal.rules.operations.endings import begin_attempt, fail, finish, succeed
from chordal.rules.operations.halts import halt_stopping
from chordal.rules.ports import values_for_inputs
from chordal.rules.reuse import inheritance, replay
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Failure, Fault
from chordal_shared.files.item_keys import all_hold_files
from chordal_shared.model import deferred
from chordal_shared.model.fields import tally_field
from chordal_shared.model.lifecycle import CANCELLED, READY, RETRYING, SKIPPED
from chordal_shared.model.operation_id import subworkflow_prefix
from chordal_shared.model.records import Operation
from chordal_shared.values import RETURN


def start(tx: Transaction, ref: OperationRef, op: Operation, failure: Failure | None = None) -> None:
    """Makes an operation ready, and skips, fails, offers or runs it.

    `failure` is that of a condition on the way here, which fails the node without running it.
    """
    tx.move(ref, op, READY)
    guard = ref.node.guard
    try:
        if failure is None and guard is not None and not holds(guard, Reader(tx, ref.scope)):
            finish(tx, ref, op, SKIPPED)
            return
        if failure is None and ref.node.artifacts and ref.node.impl:
            reserve_addresses(tx, ref, Reader(tx, ref.scope))
    except Fault as fault:
        failure = fault.failure
    if failure is None:
        _launch(tx, ref, op)
    else:
        fail(tx, ref, op, failure)


def retry(tx: Transaction, operation: str, fence: int) -> None:
    """Begins the next attempt, once its backoff is over."""
    op = tx.read(operation)
    if op is None or op.state != RETRYING or op.fence != fence:
        return
    ref, op = tx.locate(operation), tx.edit(operation)
    if halt_stopping(tx, ref, op):
        finish(tx, ref, op, CANCELLED)
    else:
        tx.move(ref, op, READY)
        _launch(tx, ref, op)


def _launch(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Takes over a prior result, or offers the step to the workers, or runs a node that has no step."""
    node = ref.node
    if (lineage := tx.run.head.lineage) and not op.attempt:
        take_over = replay.take_over if lineage.kind == "replay" else inheritance.take_over
        if take_over(tx, ref, op):
            return
    if node.impl is not None:
        permits.offer(tx, ref, op)
        return
    begin_attempt(tx, ref, op)
    try:
        run_without_a_step(tx, ref, op)
    except Fault as fault:
        fail(tx, ref, op, fault.failure)
    if op.waiting and node.timeout:
        tx.set_timer(node.timeout.seconds, deferred.TimeOutAttempt(ref.id, op.attempt))


def run_without_a_step(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    inputs = resolve_inputs(tx, ref, op)
    match ref.node.type:
        case "parallel" | "barrier":
            succeed(tx, ref, op)
        case "source":
            succeed(tx, ref, op, _given_inputs(tx, ref))
        case "sink":
            op.received = store_all(tx, inputs)
            succeed(tx, ref, op)
        case "human":
            op.received = store_all(tx, inputs)
            waits.ask_person(tx, ref, op)
        case "wait":
            waits.begin_wait(tx, ref, op)
        case "decision":
            _decide(tx, ref, op)
        case "loop":
            _begin_loop(tx, ref, op)
        case "subworkflow":
            _begin_subworkflow(tx, ref, op, inputs)
        case "transform" if formula := formula_of(ref.node):
            succeed(tx, ref, op, store_all(tx, {RETURN: compute(formula, inputs)}))
        case _:
            raise Fault("CH-4101", f"the {ref.node.type} node has no impl")


def _decide(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    op.chosen = next((case.target for case in ref.node.cases if is_taken(tx, ref, case)), None)
    if op.chosen is None:
        tried = ", ".join(case.condition.source for case in ref.node.cases if case.condition)
        raise Fault("HX-4103", f"no case holds and there is no <otherwise>: tried {tried}")
    succeed(tx, ref, op)


def _given_inputs(tx: Transaction, ref: OperationRef) -> dict[str, msgspec.Raw]:
    """The inputs of the run or the subworkflow that are this source's outputs."""
    home = ref.scope.home
    caller = tx.read(home.owner.id) if home.owner else None
    given = (caller.received or {}) if caller else tx.run.head.inputs
    input_names = home.graph_index.input_names
    names = {port.name: input_names.get((ref.node.id, port.name)) for port in ref.node.outputs}
    return {port: given[name] for port, name in names.items() if name is not None and name in given}


def _begin_loop(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    loop = ref.node.loop
    assert loop is not None
    op.item_count = loop.count
    if loop.kind == "forEach":
        items = items_of(tx, ref, op)
        op.item_count, op.items_digest = len(items), identities.digest(msgspec.json.encode(items))[-24:]
        op.keyed_by_file = loop.key is None and all_hold_files(items)
    if op.item_count is not None and op.item_count > loop.max_iterations:
        raise Fault(
            "HX-4104", f"the loop has {op.item_count} items, and maxIterations is {loop.max_iterations}"
        )
    iterations_of(tx, ref, op)  # Refuses a missing or repeated key before any item starts.
    add_operations(tx, op.item_count or 0)
    op.last_successes, op.unsuccessful, op.waiting = None, None, "children"
    tx.do_in_this_write(deferred.AdvanceLoop(ref.id))


def _begin_subworkflow(tx: Transaction, ref: OperationRef, op: Operation, inputs: dict[str, Any]) -> None:
    child = ref.node.subworkflow
    assert child is not None
    if child.graph is None:
        raise Fault("HX-4109", child.problem or f"{child.href!r} could not be loaded")
    graph = tx.run.program.plan.graphs[child.graph]
    op.received = subworkflow_inputs(tx, ref, inputs)
    if missing := [port.name for port in ref.node.outputs if port.name not in graph.outputs]:
        offered = ", ".join(graph.outputs) or "none"
        raise Fault("HX-4101", f"subworkflow {child.href!r} has no output {missing[0]!r}; it has: {offered}")
    add_operations(tx, len(graph.nodes))
    op.waiting = "children"
    tx.do_in_this_write(deferred.OpenGraph(subworkflow_prefix(ref.attempt_id(op)), 0))


def subworkflow_inputs(tx: Transaction, ref: OperationRef, inputs: dict[str, Any]) -> dict[str, msgspec.Raw]:
    """What a subworkflow receives. Raises `Fault` if the values do not suit it."""
    child = ref.node.subworkflow
    assert child is not None and child.graph is not None
    try:
        return store_all(tx, values_for_inputs(tx.run.program.plan.graphs[child.graph], inputs))
    except ValueError as error:
        raise Fault("HX-4101", f"subworkflow {child.href!r}: {error}") from None


def add_operations(tx: Transaction, more: int) -> None:
    """Counts operations that are about to be made. Raises `Fault` past the limit."""
    limit = tx.run.settings.max_operations
    # The count is read afresh only once in a write, which may open hundreds of subworkflows.
    total = (
        tx.peek_count(tally_field("total"), 0 if tx.added_operations else None) + tx.added_operations + more
    )
    if total > limit:
        raise Fault(
            "CH-4106", f"the run would have {total:,} operations; CHORDAL_MAX_OPERATIONS allows {limit:,}"
        )
    tx.added_operations += more
