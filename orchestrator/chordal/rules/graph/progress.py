"""Carries a graph forward: from its roots, through each settled node's targets, to its end."""

from msgspec import Raw

from chordal.rules.graph import joins
from chordal.rules.graph.joins import Gate, Judgement
from chordal.rules.graph.starting import start
from chordal.rules.graph_index import Frame, OperationRef
from chordal.rules.inputs import last_success
from chordal.rules.operations import invalidation
from chordal.rules.operations.endings import (
    fail,
    fail_attempt,
    finish,
    halt_unless_handled,
    succeed,
    timeout_failure,
)
from chordal.rules.operations.halts import halt_over, own_halt
from chordal.rules.operations.left_in_place import NOT_UNDONE
from chordal.rules.transaction import BATCH, Transaction
from chordal_shared.errors import Failure
from chordal_shared.model.lifecycle import CANCELLED, FAILED, UNREACHED
from chordal_shared.model.records import ERRORS, FAILED_ITEMS, RESULT, Error, Halt, Operation, Result

UNDONE = "@undone"
"""Absent until a compensation has run; then whether all of them have succeeded."""
RESTORED = "@restored"
"""Present if the run stopped early after a restore, and so may have effects that it knows nothing of."""


def join_counter(operation: str) -> str:
    return "@join:" + operation


def open_graph(tx: Transaction, prefix: str, done: int) -> None:
    frame = tx.run.program.frame(prefix)
    roots = frame.graph_index.graph.roots
    for root in roots[done : done + BATCH]:
        _judge(tx, frame.place(root))
    _carry_on(tx, len(roots), done, "open", prefix)


def notify(tx: Transaction, operation: str, done: int = 0) -> None:
    """Tells the targets of a node that has settled."""
    at = tx.place(operation)
    node, frame = at.node, at.frame
    op = tx.peek_settled(operation)
    assert op is not None
    for target_id in node.targets[done : done + BATCH]:
        target = frame.place(target_id)
        sources = target.node.sources
        tx.work += 1
        if sources == 1:
            _judge(tx, target)
        elif not (tx.run.texts.get(target.id) or target.id in tx.writes):
            threshold = joins.threshold(tx, at, op, target)
            tx.arrive(join_counter(target.id), threshold, sources, "judge", target.id)
    if _carry_on(tx, len(node.targets), done, "notify", operation):
        return
    if node.watchers:
        tx.afterwards("wake", operation, 0)
    terminal_nodes = frame.graph_index.terminal_nodes
    if node.id in terminal_nodes:
        tx.arrive("@settled:" + frame.prefix, len(terminal_nodes), len(terminal_nodes), "close", frame.prefix)


def judge(tx: Transaction, operation: str) -> None:
    _judge(tx, tx.place(operation))


def close_graph(tx: Transaction, prefix: str) -> None:
    frame = tx.run.program.frame(prefix)
    halt = own_halt(tx, frame.stem)
    # A resume or a fork answers for what it has inherited too.
    undoable = frame.graph_index.undoable or (tx.run.head.lineage and not prefix)
    if halt and (halt.kind in ("failed", "timeout") or halt.compensate) and undoable:
        tx.afterwards("unwind", prefix)
    else:
        conclude_graph(tx, prefix)


def conclude_graph(tx: Transaction, prefix: str, *, half_undone: bool = False) -> None:
    frame = tx.run.program.frame(prefix)
    halt = own_halt(tx, frame.stem)
    at = frame.owner
    if at is None:
        if not (halt and tx.read_field(RESULT, Result)):  # One that could not unwind has been ended already.
            end_run(tx, _result(tx, frame, halt), halt)
        return
    op = tx.edit(at.id)
    if half_undone:
        # Neither a retry nor a skip may pass over what was left in place.
        fail(
            tx, at, op, Failure("HX-4110", "the subworkflow stopped, and could not undo all that it had done")
        )
    elif halt and halt.kind == "timeout":
        fail_attempt(tx, at, op, timeout_failure(at))
    elif halt and halt.failure:
        fail_attempt(tx, at, op, failure_within(halt))
    elif halt or halt_over(tx, at):
        finish(tx, at, op, CANCELLED)
    else:
        outputs = _outputs(tx, frame)
        succeed(
            tx, at, op, {port.name: outputs[port.name] for port in at.node.outputs if port.name in outputs}
        )


def failure_within(halt: Halt) -> Failure:
    """A loop's or subworkflow's failure, which takes its class from the operation that caused it."""
    cause = halt.failure
    assert cause is not None
    message = f"{halt.operation} failed: {cause.code} {cause.message}"
    return Failure("CH-4110", message, cause.error_class, structural=cause.structural)


def _carry_on(tx: Transaction, length: int, done: int, chore: str, subject: str) -> bool:
    tx.crowded = tx.crowded or length > BATCH
    if done + BATCH < length:
        tx.afterwards(chore, subject, done + BATCH)
    return done + BATCH < length


def _judge(tx: Transaction, at: OperationRef) -> None:
    if tx.read_field(at.id, Operation) is not None:
        return
    node = at.node
    halt = halt_over(tx, at)
    races = at.frame.graph_index.races
    pointless = halt or (node.id in races and _is_outrun(tx, at, races[node.id]))
    judgement = Judgement(Gate.DEAD) if pointless else joins.judge_links(tx, at)
    if judgement.gate is not Gate.WAIT and tx.run.head.lineage:
        invalidation.note_turn(tx, at, is_passed_over=judgement.gate is Gate.DEAD and not halt)
    if judgement.gate is Gate.START:
        op = tx.create(at.id)
        op.undelivered = judgement.undelivered
        if node.losers:
            tx.then("outrun", at.id, 0)
        start(tx, at, op, judgement.failure)
    elif judgement.gate is Gate.DEAD:
        owners = tx.peek_all_settled([at.frame.prefix + owner for owner in node.owners])
        if all(owners):
            _settle_without_running(tx, at, halt, [owner for owner in owners if owner])
            for source in judgement.fired:
                failed = at.frame.place(source)
                halt_unless_handled(tx, failed, tx.peek_settled(failed.id) or Operation())


def _is_outrun(tx: Transaction, at: OperationRef, races: list[str]) -> bool:
    records = (tx.read_field(at.frame.prefix + join, Operation) for join in races)
    return any(join is not None and join.state != UNREACHED for join in records)


def _settle_without_running(
    tx: Transaction, at: OperationRef, halt: Halt | None, owners: list[Operation]
) -> None:
    op = tx.create(at.id)
    last = last_success(tx, at.frame, at.node) if owners else None
    if last is not None:
        # A loop's member stands for its last successful iteration.
        op.state, op.outputs, op.received, op.last = last.state, last.outputs, last.received, last.last
    elif halt and halt.kind == "cancelled" and at.node.flows:
        tx.move(at, op, CANCELLED)
    else:
        op.state = UNREACHED
    if owners:
        tried = {member: state for loop in owners for member, state in (loop.tried or {}).items()}
        op.shown = tried.get(at.node.id) if last is None else None
        op.tried = tried if at.node.loop and tried else None
    tx.then("notify", at.id)


def _outputs(tx: Transaction, frame: Frame) -> dict[str, Raw]:
    declared = frame.graph_index.graph.outputs
    sinks = tx.peek_all_settled([frame.prefix + node for node, _ in declared.values()])
    return {
        name: sink.received[port]
        for (name, (_, port)), sink in zip(declared.items(), sinks, strict=True)
        if sink and sink.received and port in sink.received and sink.state != FAILED
    }


def _result(tx: Transaction, root: Frame, halt: Halt | None) -> Result:
    if halt and tx.run.epoch > tx.run.head.epoch:
        _report_restore(tx)
    failed_items = tx.count(FAILED_ITEMS) if root.graph_index.has_items else 0
    return Result(_outcome(tx, halt), {} if halt else _outputs(tx, root), failed_items)


def end_run(tx: Transaction, result: Result, halt: Halt | None) -> None:
    tx.set(RESULT, result)
    tx.note("", "ended", outcome=result.outcome)
    tx.outbox.ended = True
    tx.outbox.metrics["runs:" + result.outcome] += 1
    if result.outcome in ("failed", "compensated"):
        tx.outbox.notices.append((result.outcome, halt.operation or "" if halt else ""))
    if result.failed_items:
        tx.outbox.metrics["failed_items"] += result.failed_items
        tx.outbox.notices.append(("failed_items", ""))


def _report_restore(tx: Transaction) -> None:
    """A run that stops early never gets to ask about the effects that a restored ledger has forgotten."""
    message = (
        "the ledger was restored from a backup, so steps that this run did not reach may have had effects"
    )
    tx.append(ERRORS, Error("", "", 0, Failure("CH-4116", message)))
    tx.set(RESTORED, True)


def _outcome(tx: Transaction, halt: Halt | None) -> str:
    if halt is None:
        return "succeeded"
    undone = tx.read_field(UNDONE, bool)
    was_to_undo = halt.kind != "cancelled" or halt.compensate
    if (
        undone is False
        or halt.kind == "conflict"
        or (was_to_undo and (tx.read_field(NOT_UNDONE, bool) or tx.read_field(RESTORED, bool)))
    ):
        return "failed"
    return "cancelled" if halt.kind == "cancelled" else "compensated" if undone else "failed"
