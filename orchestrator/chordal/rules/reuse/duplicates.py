"""Notices an effect that is about to be made again under another name or at another place in a loop.

Keys follow positions, so the remote system would take it for a new one.
"""

from functools import partial

from chordal.rules.digests import digest_of, item_places, likenesses, request_likeness
from chordal.rules.graph_index import CALL, OperationRef, stable_id
from chordal.rules.inputs import items_of
from chordal.rules.reuse.results import CONFLICT, lineage_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.prior_results import PAST, Guarded, PriorResult, guarded_field, twins_field
from chordal_shared.model.records import Operation

_ADVICE = "keep each item at its position and each node under its id, and add new items at the end"


def item_digests(tx: Transaction, at: OperationRef) -> tuple[str, ...]:
    bodies = (tx.peek(body.id, Operation) for body in item_places(at))
    return tuple(digest_of(tx.value(body.item)) if body and body.item else "" for body in bodies)


def check_not_moved(tx: Transaction, at: OperationRef, past: PriorResult, step: str, inputs: str) -> None:
    """For an operation that has no effect on record. Raises `Fault`."""
    alike, items = [], item_digests(tx, at)
    # What was already tried in this very place has not been moved here.
    if past.tried != request_likeness(step, inputs):
        alike = likenesses(stable_id(at.id), step, inputs, items)
    for likeness in alike:
        if twins := tx.peek(twins_field(likeness), tuple[str, ...]):
            tx.run.remember(f"twins {likeness} {items}", partial(_check_twins, tx, at, twins))
    for body in item_places(at):
        loop = body.frame.owner
        assert loop is not None
        guarded = tx.peek(guarded_field(stable_id(loop.id)), Guarded)
        if guarded and (at.node.id in guarded.nodes or at.frame.kind == "call" or not at.node.idempotent):
            tx.run.remember(f"guarded {loop.id}", partial(_check_items, tx, loop, guarded))


def _check_twins(tx: Transaction, at: OperationRef, twins: tuple[str, ...]) -> None:
    for twin in twins:
        past = tx.peek(PAST + twin, PriorResult)
        assert past is not None and past.effect is not None
        if twin != stable_id(at.id) and not _keeps_its_place(tx, at, twin, past.effect.items):
            raise Fault(CONFLICT, f"run {past.effect.run!r} already made this effect, as {twin}; {_ADVICE}")


def _keeps_its_place(tx: Transaction, at: OperationRef, twin: str, items: tuple[str, ...]) -> bool:
    """Whether the run accounts for the earlier effect, so that this one is a second that is really wanted."""
    try:
        place = tx.place(twin)
    except (LookupError, ValueError):
        return False
    caller = twin.partition(CALL)[0] if CALL in twin else None
    own, whole = tx.peek_settled(twin), tx.peek_settled(caller or twin)
    if own or whole:
        return any(op and (op.reused or op.effect) for op in (own, whole))
    if caller and caller == stable_id(at.id).partition(CALL)[0]:
        return False
    # It has not been reached yet, so only its items can speak for it.
    for body, item in zip(item_places(place), items, strict=False):
        loop = body.frame.owner
        record = tx.peek(loop.id, Operation) if loop else None
        if loop and record and record.length is not None:
            now = items_of(tx, loop, record)[body.frame.index : body.frame.index + 1]
            if not now or digest_of(now[0]) != item:
                return False
    is_repeated_item = bool(items) and items == item_digests(tx, at) and place.frame.stem == at.frame.stem
    return is_repeated_item or not lineage_of(tx).forked


def _check_items(tx: Transaction, loop: OperationRef, guarded: Guarded) -> None:
    record = tx.peek(loop.id, Operation)
    assert record is not None
    items = items_of(tx, loop, record)
    for index, digest in guarded.items.items():
        if index >= len(items) or digest_of(items[index]) != digest:
            fate = "is gone" if index >= len(items) else "has changed"
            raise Fault(CONFLICT, f"item {index} of {loop.id} has had its effect, and {fate}; {_ADVICE}")
