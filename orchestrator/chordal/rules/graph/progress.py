"""Carries a graph forward: from its roots, through each settled node's targets, to its end."""

from msgspec import Raw

from chordal.rules.graph import joins
from chordal.rules.graph.joins import Evaluation, Readiness
from chordal.rules.graph.starting import start
from chordal.rules.graph_index import OperationRef, Scope
from chordal.rules.inputs import last_success
from chordal.rules.operations import invalidation
from chordal.rules.operations.endings import end_halted, fail, halt_unless_handled, succeed
from chordal.rules.operations.halts import halt_over, own_halt
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure
from chordal_shared.model import deferred, events, fields
from chordal_shared.model.lifecycle import CANCELLED, FAILED, UNREACHED
from chordal_shared.model.plan import MOST_IN_A_WRITE
from chordal_shared.model.records import Error, Halt, Operation, RunResult


def open_graph(tx: Transaction, prefix: str, done: int) -> None:
    """Starts the next batch of a graph's roots."""
    scope = tx.run.program.scope(prefix)
    roots = scope.graph_index.graph.roots
    for root in roots[done : done + MOST_IN_A_WRITE]:
        _start_if_ready(tx, scope.ref(root))
    if _has_more(tx, len(roots), done):
        tx.do_in_later_write(deferred.OpenGraph(prefix, done + MOST_IN_A_WRITE))


def notify_targets(tx: Transaction, operation: str, done: int = 0) -> None:
    """Tells the next batch of a settled node's targets. After the last, counts towards the graph's end."""
    ref = tx.locate(operation)
    node, scope = ref.node, ref.scope
    op = tx.peek_settled(operation)
    assert op is not None
    for target_id in node.targets[done : done + MOST_IN_A_WRITE]:
        target = scope.ref(target_id)
        sources = target.node.sources
        tx.work += 1
        if sources == 1:
            _start_if_ready(tx, target)
        elif not (tx.run.texts.get(target.id) or target.id in tx.writes):
            threshold = joins.threshold(tx, ref, op, target)
            tx.arrive(fields.JOIN_ARRIVALS + target.id, threshold, sources, deferred.EvaluateJoin(target.id))
    if _has_more(tx, len(node.targets), done):
        tx.do_in_later_write(deferred.NotifyMoreTargets(operation, done + MOST_IN_A_WRITE))
        return
    if node.watchers:
        tx.do_in_later_write(deferred.WakeWaiters(operation, 0))
    terminal_nodes = scope.graph_index.terminal_nodes
    if node.id in terminal_nodes:
        total = len(terminal_nodes)
        tx.arrive(fields.TERMINALS_SETTLED + scope.prefix, total, total, deferred.CloseGraph(scope.prefix))


def evaluate_join(tx: Transaction, operation: str) -> None:
    _start_if_ready(tx, tx.locate(operation))


def close_graph(tx: Transaction, prefix: str) -> None:
    """Ends a graph whose nodes have all settled, after compensating it if its halt calls for that."""
    scope = tx.run.program.scope(prefix)
    halt = own_halt(tx, scope.attempt_id)
    # A resume or a fork answers for what it has inherited too.
    undoable = scope.graph_index.undoable or (tx.run.head.lineage and not prefix)
    if halt and (halt.kind in ("failed", "timeout") or halt.compensate) and undoable:
        tx.do_in_later_write(deferred.AdvanceCompensation(prefix))
    else:
        conclude_graph(tx, prefix)


def conclude_graph(tx: Transaction, prefix: str, *, half_undone: bool = False) -> None:
    """Gives the run its result, or ends the subworkflow node that ran this graph."""
    scope = tx.run.program.scope(prefix)
    halt = own_halt(tx, scope.attempt_id)
    ref = scope.owner
    if ref is None:
        if not (halt and tx.read_field(fields.RESULT, RunResult)):  # An abandoned run has been ended already.
            end_run(tx, _result(tx, scope, halt), halt)
        return
    op = tx.edit(ref.id)
    if half_undone:
        # Neither a retry nor a skip may pass over what was left in place.
        message = "the subworkflow stopped, and could not undo all that it had done"
        fail(tx, ref, op, Failure("HX-4110", message))
    elif halt or halt_over(tx, ref):
        end_halted(tx, ref, op, halt)
    else:
        outputs = _outputs(tx, scope)
        declared = {port.name: outputs[port.name] for port in ref.node.outputs if port.name in outputs}
        succeed(tx, ref, op, declared)


def _has_more(tx: Transaction, length: int, done: int) -> bool:
    """Whether another batch follows this one. Marks the write as partial if the list needs several."""
    tx.is_partial = tx.is_partial or length > MOST_IN_A_WRITE
    return done + MOST_IN_A_WRITE < length


def _start_if_ready(tx: Transaction, ref: OperationRef) -> None:
    """Starts a node, or settles it if it can no longer be reached, or leaves it to wait."""
    if tx.read_field(ref.id, Operation) is not None:
        return
    node = ref.node
    halt = halt_over(tx, ref)
    races = ref.scope.graph_index.races
    pointless = halt or (node.id in races and _has_lost_race(tx, ref, races[node.id]))
    evaluation = Evaluation(Readiness.UNREACHABLE) if pointless else joins.evaluate(tx, ref)
    if evaluation.readiness is not Readiness.WAIT and tx.run.head.lineage:
        is_passed_over = evaluation.readiness is Readiness.UNREACHABLE and not halt
        invalidation.note_turn(tx, ref, is_passed_over=is_passed_over)
    if evaluation.readiness is Readiness.START:
        op = tx.create(ref.id)
        op.undelivered = evaluation.undelivered
        if node.losers:
            tx.do_in_this_write(deferred.CancelLosers(ref.id, 0))
        start(tx, ref, op, evaluation.failure)
    elif evaluation.readiness is Readiness.UNREACHABLE:
        owners = tx.peek_all_settled([ref.scope.prefix + owner for owner in node.owners])
        if all(owners):
            _settle_without_running(tx, ref, halt, [owner for owner in owners if owner])
            for source in evaluation.failed_sources:
                failed = ref.scope.ref(source)
                halt_unless_handled(tx, failed, tx.peek_settled(failed.id) or Operation())


def _has_lost_race(tx: Transaction, ref: OperationRef, races: list[str]) -> bool:
    records = (tx.read_field(ref.scope.prefix + join, Operation) for join in races)
    return any(join is not None and join.state != UNREACHED for join in records)


def _settle_without_running(
    tx: Transaction, ref: OperationRef, halt: Halt | None, owners: list[Operation]
) -> None:
    op = tx.create(ref.id)
    last = last_success(tx, ref.scope, ref.node) if owners else None
    if last is not None:
        # A loop's member stands for its last successful iteration.
        op.state, op.last_successes = last.state, last.last_successes
        op.outputs, op.received = last.outputs, last.received
    elif halt and halt.kind == "cancelled" and ref.node.flows:
        tx.move(ref, op, CANCELLED)
    else:
        op.state = UNREACHED
    if owners:
        unsuccessful = {name: state for loop in owners for name, state in (loop.unsuccessful or {}).items()}
        op.shown_state = unsuccessful.get(ref.node.id) if last is None else None
        op.unsuccessful = unsuccessful if ref.node.loop and unsuccessful else None
    tx.do_in_this_write(deferred.NotifyTargets(ref.id))


def _outputs(tx: Transaction, scope: Scope) -> dict[str, Raw]:
    declared = scope.graph_index.graph.outputs
    sinks = tx.peek_all_settled([scope.prefix + node for node, _ in declared.values()])
    return {
        name: sink.received[port]
        for (name, (_, port)), sink in zip(declared.items(), sinks, strict=True)
        if sink and sink.received and port in sink.received and sink.state != FAILED
    }


def _result(tx: Transaction, root: Scope, halt: Halt | None) -> RunResult:
    if halt and tx.run.epoch > tx.run.head.epoch:
        # A run that stopped early never asked about the effects that a restore may have hidden.
        risk = "steps that this run did not reach may have had effects"
        failure = Failure("CH-4116", f"the ledger was restored from a backup, so {risk}")
        tx.append(fields.ERRORS, Error("", "", 0, failure))
        tx.set(fields.RESTORED, True)
    failed_items = tx.peek_count(fields.FAILED_ITEMS) if root.graph_index.has_items else 0
    return RunResult(_outcome(tx, halt), {} if halt else _outputs(tx, root), failed_items)


def end_run(tx: Transaction, result: RunResult, halt: Halt | None) -> None:
    tx.set(fields.RESULT, result)
    tx.record("", events.EndedEvent(result.outcome))
    tx.outbox.ended = True
    tx.outbox.metrics["runs:" + result.outcome] += 1
    if result.outcome in ("failed", "compensated"):
        tx.outbox.notices.append((result.outcome, halt.operation or "" if halt else ""))
    if result.failed_items:
        tx.outbox.metrics["failed_items"] += result.failed_items
        tx.outbox.notices.append(("failed_items", ""))


def _outcome(tx: Transaction, halt: Halt | None) -> str:
    if halt is None:
        return "succeeded"
    undone = tx.read_field(fields.UNDONE, bool)
    was_to_undo = halt.kind != "cancelled" or halt.compensate
    if (
        undone is False
        or halt.kind == "conflict"
        or (was_to_undo and (tx.read_field(fields.NOT_UNDONE, bool) or tx.read_field(fields.RESTORED, bool)))
    ):
        return "failed"
    return "cancelled" if halt.kind == "cancelled" else "compensated" if undone else "failed"
