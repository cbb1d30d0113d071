"""Compensation: undoes a halted graph's successes, the latest first.

As each operation that may need undoing ends, it joins its graph's undo list. Once a halted graph has settled,
a `Cursor` walks that list backwards. At each success it runs the compensators in order, waiting for each to
settle, and marks the operation COMPENSATED if one ran and all that ran succeeded. A compensator that fails
is reported, and the walk goes on.

A subworkflow with no compensator of its own is undone from the inside: a cursor for its undo list goes on
top of the stack, and hands its outcome down when it is through. The stack is stored after every step, so any
worker can take the next.

Neighbouring entries that are items of one node, and could run at once, are undone at once, as a *wave*. Each
member is a walk of its own over that one entry, and the last to end lets the walk that started them go on.
A walk is named by its graph's prefix, or by the operation of its member.

At the end of the run's own list, `left_in_place` and `inherited_effects` look for what a compensator should
have undone and did not. Only then does the run get its outcome.
"""

import msgspec
from msgspec.structs import replace

from chordal.rules.graph.progress import conclude_graph
from chordal.rules.graph.starting import start
from chordal.rules.graph.waves import next_wave
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import is_taken
from chordal.rules.operations import left_in_place, repeated_covers
from chordal.rules.operations.endings import report_error
from chordal.rules.reuse import inherited_effects
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
from chordal_shared.model import deferred
from chordal_shared.model.fields import (
    COMPENSATION,
    NOT_UNDONE,
    SPENT_KEYS,
    UNDO_LIST,
    UNDONE,
    WAVE_MEMBERS_ENDED,
    item_field,
)
from chordal_shared.model.lifecycle import COMPENSATED, FAILED, SKIPPED, SUCCEEDED
from chordal_shared.model.operation_id import split_id, subworkflow_prefix, undo_prefix
from chordal_shared.model.records import Operation, Record
from chordal_shared.steps.builtin import BUILTIN_PREFIX


class Cursor(Record, frozen=True):
    """A position in one graph's undo list, and how the walk has gone so far."""

    prefix: str
    remaining: int = msgspec.field(name="left")
    """How many entries are left, counting the current one."""
    next_route: int = msgspec.field(default=0, name="route")
    """Which of the current entry's compensators comes next."""
    undone: bool = False
    """Whether something of the current entry has been undone."""
    not_undone: bool = msgspec.field(default=False, name="spoilt")
    """Whether something of it could not be."""
    any_undone: bool = False
    any_not_undone: bool = msgspec.field(default=False, name="any_spoilt")
    """The same two, for the entries that have been passed."""
    floor: int = 0
    """The value of `remaining` at which it is through."""


class CompensationState(Record, frozen=True):
    """How far a graph's compensation has come."""

    cursors: tuple[Cursor, ...] = msgspec.field(name="levels")
    """The graph's own, and then one for each subworkflow that the walk is inside."""
    checked: int = 0
    """How much of what compensators cover has been looked at since the last one ran."""
    inherited: int = 0
    """The same for what the run has inherited, which is looked at first."""
    wave: tuple[str, ...] = ()
    """The members that it waits for."""
    in_waves: int = 0
    """How many members its waves have had."""
    member_of: tuple[str, int] | None = None
    """For a member: the walk that started it, and that walk's `in_waves`."""


def advance_compensation(tx: Transaction, walk: str) -> None:
    """Takes one step of a walk. It queues the next, unless it has started a compensator or a wave."""
    field = COMPENSATION + walk
    state = tx.read_field(field, CompensationState) or CompensationState((_new_cursor(tx, walk),))
    *outer, cursor = state.cursors
    tx.work += 1
    if state.wave:
        cursors, state = [_after_wave(tx, cursor, state.wave)], replace(state, wave=())
        tx.do_in_this_write(_next_step(walk))
    elif cursor.remaining > cursor.floor:
        action = tx.locate(tx.peek(item_field(UNDO_LIST + cursor.prefix, cursor.remaining), str) or "")
        may_share = action.scope.kind == "iteration" and not cursor.next_route
        wave = (
            next_wave(tx, cursor.prefix, cursor.remaining, action)
            if may_share and (outer or not state.member_of)
            else []
        )
        if len(wave) > 1:
            tx.set(field, _start_wave(tx, walk, state, wave))
            return
        cursors = _advance_cursor(tx, walk, cursor, action)
    elif outer:
        cursors = [replace(outer.pop(), undone=cursor.any_undone, not_undone=cursor.any_not_undone)]
        tx.do_in_this_write(_next_step(walk))
    elif state.member_of:
        starter, total = state.member_of
        tx.arrive(WAVE_MEMBERS_ENDED + starter, total, total, _next_step(starter))
        return
    elif not walk and (onward := _check_what_is_left(tx, state)):
        tx.set(field, onward)
        tx.do_in_later_write(deferred.AdvanceCompensation(walk))
        return
    else:
        conclude_graph(tx, walk, half_undone=cursor.any_not_undone and tx.read_field(UNDONE, bool) is False)
        return
    tx.set(field, replace(state, cursors=(*outer, *cursors)))


def _next_step(walk: str) -> deferred.DeferredTask:
    is_member = split_id(walk)[1]
    return deferred.AdvanceWaveMember(walk) if is_member else deferred.AdvanceCompensation(walk)


def _start_wave(
    tx: Transaction, walk: str, state: CompensationState, wave: list[OperationRef]
) -> CompensationState:
    cursor, total = state.cursors[-1], state.in_waves + len(wave)
    for passed, member in enumerate(wave):
        own = Cursor(cursor.prefix, cursor.remaining - passed, floor=cursor.remaining - passed - 1)
        tx.set(COMPENSATION + member.id, CompensationState((own,), member_of=(walk, total)))
        tx.do_in_this_write(_next_step(member.id))
    return replace(state, wave=tuple(member.id for member in wave), in_waves=total)


def _after_wave(tx: Transaction, cursor: Cursor, wave: tuple[str, ...]) -> Cursor:
    """Moves the cursor past a wave that has ended, and takes in how each member fared."""
    fields = [COMPENSATION + member for member in wave]
    tx.preload(fields)
    ended = [state.cursors[0] for field in fields if (state := tx.read_field(field, CompensationState))]
    for field in fields:
        tx.set(field, None)
    return replace(
        cursor,
        remaining=cursor.remaining - len(wave),
        any_undone=any(each.any_undone for each in (cursor, *ended)),
        any_not_undone=any(each.any_not_undone for each in (cursor, *ended)),
    )


def _check_what_is_left(tx: Transaction, state: CompensationState) -> CompensationState | None:
    """Looks for effects still in place, in one batch. Returns the new state, or None once all are seen."""
    if inherited := inherited_effects.check(tx, state.inherited):
        return replace(state, inherited=inherited)
    checked = left_in_place.check(tx, state.checked)
    return replace(state, checked=checked) if checked else None


def record_compensator(tx: Transaction, operation: str) -> None:
    """Notes how a compensator ended, and lets the walk go on."""
    ref, op = tx.locate(operation), tx.peek_settled(operation)
    action = ref.scope.owner
    assert op is not None and op.compensated_graph is not None and action is not None
    _show(tx, ref, op.state, unless=FAILED)
    if COMPENSATION + op.compensated_graph not in tx.writes:
        tx.preload([COMPENSATION + op.compensated_graph])  # Another slot has most likely started it.
    state = tx.read_field(COMPENSATION + op.compensated_graph, CompensationState)
    assert state is not None
    *outer, cursor = state.cursors
    if op.state == SUCCEEDED:
        cursor = replace(cursor, undone=True)
        tx.set(UNDONE, tx.read_field(UNDONE, bool) is not False)
        if _rests_on_its_key(ref, op) or _rests_on_its_key(action, tx.peek_settled(action.id)):
            for container in action.outwards()[1:]:
                if container.node.retry:
                    tx.set(SPENT_KEYS + container.id, action.id)
    else:
        cursor = replace(cursor, not_undone=True)
        if op.state == SKIPPED and not op.attempt:
            failure = Failure("CH-4108", f"{action.id} was not undone: the guard of its compensator is false")
            tx.set(NOT_UNDONE, True)
        else:
            cause = op.failure.message if op.failure else "it timed out"
            error_class = op.failure.error_class if op.failure else "timeout"
            failure = Failure("HX-4110", f"{action.id} could not be undone: {cause}", error_class)
            tx.set(UNDONE, False)
        report_error(tx, ref, op, failure)
    tx.set(COMPENSATION + op.compensated_graph, replace(state, cursors=(*outer, cursor)))
    tx.do_in_this_write(_next_step(op.compensated_graph))


def _rests_on_its_key(ref: OperationRef, op: Operation | None) -> bool:
    """Whether a remote system may have seen an idempotency key of this operation, or of one inside it."""
    node = ref.node
    may_hide_one = node.loop or node.subworkflow or (node.impl or "").startswith(BUILTIN_PREFIX)
    return bool(may_hide_one or (op and (op.used_key or op.effect or op.made_calls)))


def _new_cursor(tx: Transaction, prefix: str) -> Cursor:
    return Cursor(prefix, tx.peek_count(UNDO_LIST + prefix))


def _advance_cursor(tx: Transaction, walk: str, cursor: Cursor, action: OperationRef) -> list[Cursor]:
    """Starts the entry's next compensator, enters its subworkflow, or moves on. Returns the new cursors."""
    op = tx.peek_settled(action.id)
    assert op is not None
    routes = action.node.compensators if op.state == SUCCEEDED else ()
    onward = replace(cursor, next_route=cursor.next_route + 1)
    if cursor.next_route < len(routes):
        if not _start_compensator(tx, walk, action, cursor.next_route):
            tx.do_in_this_write(_next_step(walk))
        return [onward]
    tx.do_in_this_write(_next_step(walk))
    may_enter = action.node.subworkflow and not routes and not cursor.next_route
    if may_enter and not repeated_covers.success_of(tx, action):
        return [onward, _new_cursor(tx, subworkflow_prefix(action.attempt_id(op)))]
    if cursor.undone and not cursor.not_undone and op.state == SUCCEEDED:
        tx.move(action, tx.edit(action.id), COMPENSATED)
        _show(tx, action, COMPENSATED, unless=SUCCEEDED)
    elif cursor.not_undone:
        _show(tx, action, SUCCEEDED, unless=SUCCEEDED)
    any_undone = cursor.any_undone or cursor.undone
    any_not_undone = cursor.any_not_undone or cursor.not_undone
    return [
        Cursor(
            cursor.prefix,
            cursor.remaining - 1,
            any_undone=any_undone,
            any_not_undone=any_not_undone,
            floor=cursor.floor,
        )
    ]


def _start_compensator(tx: Transaction, walk: str, action: OperationRef, position: int) -> bool:
    """Returns whether it started. One that has run already, or whose edge's condition is false, does not."""
    route, failure = action.node.compensators[position], None
    ref = tx.locate(undo_prefix(action.id) + route.target)
    try:
        if tx.read_field(ref.id, Operation) is not None or not is_taken(tx, ref, route):
            return False
    except Fault as fault:
        failure = fault.failure
    op = tx.create(ref.id)
    op.compensated_graph = walk
    tx.added_operations += 1
    start(tx, ref, op, failure)
    return True


def _show(tx: Transaction, ref: OperationRef, state: str, *, unless: str) -> None:
    """Has the node's top-level record show this state, unless it shows the bad news `unless` already."""
    if ref.scope.kind != "graph":
        summary = tx.edit(ref.scope.home.prefix + ref.node.id)
        if summary.shown_state != unless:
            summary.shown_state = state
