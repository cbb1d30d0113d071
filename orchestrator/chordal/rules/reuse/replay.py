"""A replay runs steps again, and takes effects, waits and decisions from the record. It sends nothing."""

import msgspec

from chordal.rules.digests import digest_of, is_answered_from_outside
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import resolve_inputs, store_all
from chordal.rules.operations.endings import fail, finish, succeed
from chordal.rules.operations.halts import halt, own_halt
from chordal.rules.reuse.results import DIVERGED, begin_reuse, lineage_of, stop_run
from chordal.rules.transaction import Transaction
from chordal.rules.waits import park
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.lifecycle import CANCELLED, FAILED, READY, SKIPPED
from chordal_shared.model.prior_results import RECORDED, SOURCE_HALT, Recorded
from chordal_shared.model.records import RESULT, Halt, Operation, Result, item_field, tally_field
from chordal_shared.steps.builtin import BUILTIN_PREFIX

_LOOK_AGAIN = 0.1
_PARKED, _FAILING = "@parked", "@failing"
_FAILURES_AT_ONCE = 64
_COMMANDS = ("chordal.shell", "chordal.container")


def is_replay(tx: Transaction) -> bool:
    lineage = tx.run.head.lineage
    return lineage is not None and lineage.kind == "replay"


def reaches_outside(at: OperationRef) -> bool:
    """Whether the document shows that running its step may change something, even harmlessly."""
    node = at.node
    is_adapter = (node.impl or "").startswith(BUILTIN_PREFIX) and node.impl not in _COMMANDS
    return bool(
        not node.idempotent
        or is_adapter
        or node.effects
        or any(direction != "in" for _, direction in node.artifacts)
        or any(place.node.compensators or place.frame.kind == "undo" for place in at.outwards())
    )


def take_over(tx: Transaction, at: OperationRef, op: Operation) -> bool:
    """False if the operation is to be launched as in any other run."""
    node = at.node
    from_outside = is_answered_from_outside(node)
    if node.impl is None and not from_outside:
        return False
    recorded = tx.peek(RECORDED + at.id, Recorded)
    may_run = not (from_outside or reaches_outside(at))
    if recorded is None and may_run and tx.peek(SOURCE_HALT, Halt) is None:
        return False
    if recorded is None or recorded.state == CANCELLED:
        # The source never finished it. What stopped it there should stop it here.
        _put_off(tx, at, _PARKED)
        return True
    op.generation = recorded.generation
    if recorded.again:
        return False
    if recorded.state == FAILED and _ends_the_run(at):
        # A record fails at once, and would cut short steps that the source had time to finish.
        _put_off(tx, at, _FAILING)
    else:
        _take_record(tx, at, op, recorded)
    return True


def _ends_the_run(at: OperationRef) -> bool:
    return not any(
        place.node.handlers
        or (place.id != at.id and (place.node.retry or place.node.timeout))
        or place.frame.kind == "undo"
        or (place.node.loop and place.node.loop.on_item_failure != "fail")
        for place in at.outwards()
    )


def _put_off(tx: Transaction, at: OperationRef, among: str) -> None:
    park(tx, at, "step")
    tx.append(among, at.id)
    tx.after(_LOOK_AGAIN, "end-replay")


def _still_open(tx: Transaction, among: str) -> list[str]:
    listed = tx.run.fetch([item_field(among, position + 1) for position in range(tx.count(among))])
    names: list[str] = [msgspec.json.decode(text) for text in listed]
    return [name for name, op in zip(names, tx.peek_all_settled(names), strict=True) if op is None]


def _take_record(tx: Transaction, at: OperationRef, op: Operation, recorded: Recorded) -> None:
    node = at.node
    try:
        inputs = resolve_inputs(tx, at, op)
        op.received = store_all(tx, inputs) if node.type in ("sink", "human") else None
    except Fault as fault:
        fail(tx, at, op, fault.failure)
        return
    op.inputs_digest = digest_of(inputs) if node.impl else None
    begin_reuse(tx, at, op, lineage_of(tx).source)
    end_as_recorded(tx, at, op, recorded)


def end_as_recorded(tx: Transaction, at: OperationRef, op: Operation, recorded: Recorded) -> None:
    if recorded.state == FAILED and recorded.failure:
        fail(tx, at, op, recorded.failure)
    elif recorded.state == SKIPPED:
        finish(tx, at, op, SKIPPED)
    else:
        succeed(tx, at, op, recorded.outputs)


def diverged(tx: Transaction, at: OperationRef) -> Fault:
    message = f"run {lineage_of(tx).source!r} has no record of this effect or answer, and a replay makes none"
    return stop_run(tx, at, Failure(DIVERGED, message))


def end_replay(tx: Transaction) -> None:
    """Once nothing is left but what the source never finished, the replay stops, as the source did."""
    if tx.peek(RESULT, Result):
        return
    if any(tx.count(tally_field(name)) for name in ("ready", "running", "chores")):
        tx.after(_LOOK_AGAIN, "end-replay")
        return
    parked, failing = _still_open(tx, _PARKED), _still_open(tx, _FAILING)
    reason = tx.peek(SOURCE_HALT, Halt)
    if tx.count(tally_field("waiting")) > len(parked) + len(failing):
        tx.after(_LOOK_AGAIN, "end-replay")
    elif failing:
        for name in failing[:_FAILURES_AT_ONCE]:
            op, recorded = tx.edit(name), tx.peek(RECORDED + name, Recorded)
            if recorded and op.state == READY:
                op.waiting = None
                _take_record(tx, tx.place(name), op, recorded)
        tx.after(_LOOK_AGAIN, "end-replay")
    elif parked and reason and not own_halt(tx, ""):
        halt(tx, None, "", reason)
    elif parked:
        at = tx.place(parked[-1])
        fail(tx, at, tx.edit(at.id), diverged(tx, at).failure)
        tx.after(_LOOK_AGAIN, "end-replay")
