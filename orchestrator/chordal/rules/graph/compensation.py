"""Compensation: undoes a graph's successes one at a time, the latest first."""

import msgspec

from chordal.rules.graph.progress import UNDONE, conclude_graph
from chordal.rules.graph.starting import start
from chordal.rules.graph_index import UNDO, OperationRef
from chordal.rules.inputs import is_taken
from chordal.rules.operations import left_in_place
from chordal.rules.operations.endings import report_error, spent_keys_field, undo_list
from chordal.rules.reuse import inherited_effects
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.lifecycle import COMPENSATED, FAILED, SKIPPED, SUCCEEDED
from chordal_shared.model.records import Operation, Record, item_field
from chordal_shared.steps.builtin import BUILTIN_PREFIX


class Level(Record, frozen=True):
    """Progress through one graph's list of successes. A subworkflow that is unwound adds a level."""

    prefix: str
    left: int
    route: int = 0
    """The next compensation edge of the success in hand."""
    undone: bool = False
    spoilt: bool = False
    """Whether something of the success in hand has been undone, and whether something has not."""
    any_undone: bool = False
    any_spoilt: bool = False


class Unwinding(Record, frozen=True):
    levels: tuple[Level, ...]
    checked: int = 0
    """How much of what compensators cover has been looked at since the last one ran."""
    inherited: int = 0
    """The same for what the run has inherited, which is looked at first."""


def _field(prefix: str) -> str:
    return "@unwinding:" + prefix


def unwind(tx: Transaction, prefix: str) -> None:
    """Takes one step. It leaves a chore for the next, unless it has started a compensator."""
    state = tx.read_field(_field(prefix), Unwinding)
    *outer, level = state.levels if state else (_first_level(tx, prefix),)
    tx.work += 1
    if level.left:
        entry = item_field(undo_list(tx.run.program.frame(level.prefix)), level.left)
        levels = _advance(tx, prefix, level, tx.place(tx.peek(entry, str) or ""))
    elif outer:
        levels = [msgspec.structs.replace(outer.pop(), undone=level.any_undone, spoilt=level.any_spoilt)]
        tx.then("unwind", prefix)
    elif not prefix and (onward := _check_what_is_left(tx, state or Unwinding(()))):
        tx.set(_field(prefix), msgspec.structs.replace(onward, levels=(level,)))
        tx.afterwards("unwind", prefix)
        return
    else:
        conclude_graph(tx, prefix, half_undone=level.any_spoilt and tx.read_field(UNDONE, bool) is False)
        return
    tx.set(_field(prefix), Unwinding((*outer, *levels)))


def _check_what_is_left(tx: Transaction, state: Unwinding) -> Unwinding | None:
    """Looks at one batch. None once all have been seen."""
    if inherited := inherited_effects.check(tx, state.inherited):
        return msgspec.structs.replace(state, inherited=inherited)
    checked = left_in_place.check(tx, state.checked)
    return msgspec.structs.replace(state, checked=checked) if checked else None


def undone(tx: Transaction, operation: str) -> None:
    """A compensator has settled."""
    at, op = tx.place(operation), tx.peek_settled(operation)
    action = at.frame.owner
    assert op is not None and op.unwinder is not None and action is not None
    _show(tx, at, op.state, unless=FAILED)
    state = tx.read_field(_field(op.unwinder), Unwinding)
    assert state is not None
    *outer, level = state.levels
    if op.state == SUCCEEDED:
        level = msgspec.structs.replace(level, undone=True)
        tx.set(UNDONE, tx.read_field(UNDONE, bool) is not False)
        if _rests_on_its_key(at, op) or _rests_on_its_key(action, tx.peek_settled(action.id)):
            for container in action.outwards()[1:]:
                if container.node.retry:
                    tx.set(spent_keys_field(container), action.id)
    else:
        level = msgspec.structs.replace(level, spoilt=True)
        if op.state == SKIPPED and not op.attempt:
            failure = Failure("CH-4108", f"{action.id} was not undone: the guard of its compensator is false")
            tx.set(left_in_place.NOT_UNDONE, True)
        else:
            cause = op.failure.message if op.failure else "it timed out"
            error_class = op.failure.error_class if op.failure else "timeout"
            failure = Failure("HX-4110", f"{action.id} could not be undone: {cause}", error_class)
            tx.set(UNDONE, False)
        report_error(tx, at, op, failure)
    tx.set(_field(op.unwinder), Unwinding((*outer, level)))
    tx.then("unwind", op.unwinder)


def _rests_on_its_key(at: OperationRef, op: Operation | None) -> bool:
    node = at.node
    may_hide_one = node.loop or node.subworkflow or (node.impl or "").startswith(BUILTIN_PREFIX)
    return bool(may_hide_one or (op and (op.keyed or op.effect or op.made_calls)))


def _first_level(tx: Transaction, prefix: str) -> Level:
    return Level(prefix, tx.count(undo_list(tx.run.program.frame(prefix))))


def _advance(tx: Transaction, prefix: str, level: Level, action: OperationRef) -> list[Level]:
    op = tx.peek_settled(action.id)
    assert op is not None
    routes = action.node.compensators if op.state == SUCCEEDED else ()
    onward = msgspec.structs.replace(level, route=level.route + 1)
    if level.route < len(routes):
        if not _start_compensator(tx, prefix, action, level.route):
            tx.then("unwind", prefix)
        return [onward]
    tx.then("unwind", prefix)
    if action.node.subworkflow and not routes and not level.route:
        return [onward, _first_level(tx, action.stem(op) + "/")]
    if level.undone and not level.spoilt and op.state == SUCCEEDED:
        tx.move(action, tx.edit(action.id), COMPENSATED)
        _show(tx, action, COMPENSATED, unless=SUCCEEDED)
    elif level.spoilt:
        _show(tx, action, SUCCEEDED, unless=SUCCEEDED)
    any_undone, any_spoilt = level.any_undone or level.undone, level.any_spoilt or level.spoilt
    return [Level(level.prefix, level.left - 1, any_undone=any_undone, any_spoilt=any_spoilt)]


def _start_compensator(tx: Transaction, prefix: str, action: OperationRef, position: int) -> bool:
    route, failure = action.node.compensators[position], None
    at = tx.place(action.id + UNDO + route.target)
    try:
        if tx.read_field(at.id, Operation) is not None or not is_taken(tx, at, route):
            return False
    except Fault as fault:
        failure = fault.failure
    op = tx.create(at.id)
    op.unwinder = prefix
    tx.added_operations += 1
    start(tx, at, op, failure)
    return True


def _show(tx: Transaction, at: OperationRef, state: str, *, unless: str) -> None:
    """Lets the node's top-level record show how it went. `unless` is bad news, and is not painted over."""
    if at.frame.kind != "graph":
        summary = tx.edit(at.frame.home.prefix + at.node.id)
        if summary.shown != unless:
            summary.shown = state
