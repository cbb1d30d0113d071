"""Finds the entries of an undo list that may be undone at once: items of one node that could run at once."""

from collections.abc import Hashable
from typing import NamedTuple

from chordal.rules.graph_index import OperationRef
from chordal.rules.iterations import sequence_of
from chordal.rules.transaction import Transaction
from chordal_shared.model.fields import UNDO_LIST
from chordal_shared.model.plan import MOST_IN_A_WRITE
from chordal_shared.model.records import Operation


class _Place(NamedTuple):
    """Operations of one `group` could overlap, `width` at a time, unless they are of one `sequence`."""

    group: tuple[str, str]
    sequence: tuple[Hashable, ...]
    width: int


def next_wave(tx: Transaction, prefix: str, remaining: int, latest: OperationRef) -> list[OperationRef]:
    """`latest`, which is entry number `remaining`, and those just before it that may be undone with it."""
    first = _place_of(tx, latest)
    most = min(first.width, remaining, MOST_IN_A_WRITE)
    wave, read = {first.sequence: latest}, 1
    while read < most:  # It reads ever more, so that a short wave costs little.
        stop, read = remaining - read, min(read * 8, most)
        operations = tx.peek_items(UNDO_LIST + prefix, remaining - read, stop)
        tx.preload(operations)
        for ref in map(tx.locate, reversed(operations)):
            place = _place_of(tx, ref)
            if place.group != first.group or place.sequence in wave:
                return list(wave.values())
            wave[place.sequence] = ref
    return list(wave.values())


def _place_of(tx: Transaction, ref: OperationRef) -> _Place:
    """Goes inwards from the outermost wide loop of its graph, as far as a loop that keeps an order."""
    home = ref.scope.home.prefix
    scopes = [outer.scope for outer in reversed(ref.outwards()) if outer.scope.home.prefix == home]
    outermost, sequence, width = "", list[Hashable](), 1
    for scope in scopes:
        loop = scope.owner.node.loop if scope.kind == "iteration" and scope.owner else None
        if loop is None or (loop.max_concurrency == 1 and width == 1):
            continue
        if loop.max_concurrency == 1:
            break
        outermost, width = outermost or scope.attempt_id, width * loop.max_concurrency
        if loop.ordered_by and (body := tx.peek(scope.prefix + loop.body, Operation)) and body.item:
            sequence.append(sequence_of(loop.ordered_by, body.index, tx.value(body.item)))
            break
        sequence.append(scope.label)
    return _Place((ref.node.id, outermost), tuple(sequence), width)
