"""A replay runs steps again, and takes effects, waits and decisions from the record. It sends nothing."""

from chordal.rules.digests import digest_of, is_answered_from_outside
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import resolve_inputs, store_all
from chordal.rules.operations.endings import fail, finish, succeed
from chordal.rules.operations.halts import halt, own_halt
from chordal.rules.reuse.results import begin_reuse, halt_in_conflict, lineage_of
from chordal.rules.transaction import Transaction
from chordal.rules.waits import park
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.deferred import EndReplay
from chordal_shared.model.fields import FAILING, PARKED, RECORDED, RESULT, SOURCE_HALT, tally_field
from chordal_shared.model.lifecycle import CANCELLED, FAILED, READY, SKIPPED
from chordal_shared.model.prior_results import Recorded
from chordal_shared.model.records import Halt, Operation, RunResult
from chordal_shared.steps.builtin import BUILTIN_PREFIX

_LOOK_AGAIN = 0.1
_FAILURES_AT_ONCE = 64
_COMMANDS = ("chordal.shell", "chordal.container")


def is_replay(tx: Transaction) -> bool:
    lineage = tx.run.head.lineage
    return lineage is not None and lineage.kind == "replay"


def reaches_outside(ref: OperationRef) -> bool:
    """Whether the document shows that running its step may change something, even harmlessly."""
    node = ref.node
    is_adapter = (node.impl or "").startswith(BUILTIN_PREFIX) and node.impl not in _COMMANDS
    return bool(
        not node.idempotent
        or is_adapter
        or node.effects
        or any(direction != "in" for _, direction in node.artifacts)
        or any(outer.node.compensators or outer.scope.kind == "undo" for outer in ref.outwards())
    )


def take_over(tx: Transaction, ref: OperationRef, op: Operation) -> bool:
    """Ends an operation from the record, or parks it. False if it is to run as in any other run."""
    node = ref.node
    from_outside = is_answered_from_outside(node)
    if node.impl is None and not from_outside:
        return False
    recorded = tx.peek(RECORDED + ref.id, Recorded)
    may_run = not (from_outside or reaches_outside(ref))
    if recorded is None and may_run and tx.peek(SOURCE_HALT, Halt) is None:
        return False
    if recorded is None or recorded.state == CANCELLED:
        # The source never finished it. What stopped it there should stop it here.
        _put_off(tx, ref, PARKED)
        return True
    op.generation = recorded.generation
    if recorded.again:
        return False
    if recorded.state == FAILED and _ends_the_run(ref):
        # A record fails at once, and would cut short steps that the source had time to finish.
        _put_off(tx, ref, FAILING)
    else:
        _take_record(tx, ref, op, recorded)
    return True


def _ends_the_run(ref: OperationRef) -> bool:
    return not any(
        outer.node.handlers
        or (outer.id != ref.id and (outer.node.retry or outer.node.timeout))
        or outer.scope.kind == "undo"
        or (outer.node.loop and outer.node.loop.on_item_failure != "fail")
        for outer in ref.outwards()
    )


def _put_off(tx: Transaction, ref: OperationRef, among: str) -> None:
    park(tx, ref, "step")
    tx.append(among, ref.id)
    tx.set_timer(_LOOK_AGAIN, EndReplay())


def _still_open(tx: Transaction, among: str) -> list[str]:
    names = tx.peek_items(among, 0, tx.peek_count(among))
    return [name for name, op in zip(names, tx.peek_all_settled(names), strict=True) if op is None]


def _take_record(tx: Transaction, ref: OperationRef, op: Operation, recorded: Recorded) -> None:
    node = ref.node
    try:
        inputs = resolve_inputs(tx, ref, op)
        op.received = store_all(tx, inputs) if node.type in ("sink", "human") else None
    except Fault as fault:
        fail(tx, ref, op, fault.failure)
        return
    op.inputs_digest = digest_of(inputs) if node.impl else None
    begin_reuse(tx, ref, op, lineage_of(tx).source)
    end_as_recorded(tx, ref, op, recorded)


def end_as_recorded(tx: Transaction, ref: OperationRef, op: Operation, recorded: Recorded) -> None:
    if recorded.state == FAILED and recorded.failure:
        fail(tx, ref, op, recorded.failure)
    elif recorded.state == SKIPPED:
        finish(tx, ref, op, SKIPPED)
    else:
        succeed(tx, ref, op, recorded.outputs)


def diverged(tx: Transaction, ref: OperationRef) -> Fault:
    """Stops a replay that has come to something that it may not do and cannot look up."""
    message = f"run {lineage_of(tx).source!r} has no record of this effect or answer, and a replay makes none"
    return halt_in_conflict(tx, ref, Failure("CH-4121", message))


def end_replay(tx: Transaction) -> None:
    """Once nothing is left but what the source never finished, the replay stops, as the source did."""
    if tx.peek(RESULT, RunResult):
        return
    if any(tx.peek_count(tally_field(name)) for name in ("ready", "running", "chores")):
        tx.set_timer(_LOOK_AGAIN, EndReplay())
        return
    parked, failing = _still_open(tx, PARKED), _still_open(tx, FAILING)
    reason = tx.peek(SOURCE_HALT, Halt)
    if tx.peek_count(tally_field("waiting")) > len(parked) + len(failing):
        tx.set_timer(_LOOK_AGAIN, EndReplay())
    elif failing:
        for name in failing[:_FAILURES_AT_ONCE]:
            op, recorded = tx.edit(name), tx.peek(RECORDED + name, Recorded)
            if recorded and op.state == READY:
                op.waiting = None
                _take_record(tx, tx.locate(name), op, recorded)
        tx.set_timer(_LOOK_AGAIN, EndReplay())
    elif parked and reason and not own_halt(tx, ""):
        halt(tx, None, "", reason)
    elif parked:
        ref = tx.locate(parked[-1])
        fail(tx, ref, tx.edit(ref.id), diverged(tx, ref).failure)
        tx.set_timer(_LOOK_AGAIN, EndReplay())
