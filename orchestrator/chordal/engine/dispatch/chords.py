"""Gathers slow steps that were made ready together into the members of Celery chords."""

import math
import uuid
from collections import defaultdict
from typing import NamedTuple

from chordal.language.planning.chords import form_chords, waits_for_all
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.routing import queue_lane_of
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.model.deferred import AdvanceLoop, EvaluateJoin
from chordal_shared.model.fields import ITERATIONS_ENDED, JOIN_ARRIVALS
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import OVERLAPPING, Chord, QueueLane
from chordal_shared.model.plan import MOST_IN_A_WRITE
from chordal_shared.model.records import Operation

_OVERLAPPING_MEMBERS = 8
"""Overlapping steps are spread over this many members, so that several idle slots each get some."""
_IN_A_WIDE_MEMBER = MOST_IN_A_WRITE // 2

Ready = tuple[OperationRef, Operation]


class Member(NamedTuple):
    """The steps of one offer, with its place in a chord if it has one."""

    kind: str
    steps: list[Ready]
    chord: Chord | None = None
    place: int = 0


class _Join(NamedTuple):
    """A join or a loop, and the count of arrivals that it waits for."""

    counter: str
    ref: OperationRef
    task_name: str
    total: int

    def chord(self, chord_id: str, size: int) -> Chord:
        ref = self.ref
        return Chord(chord_id, size, ref.id, self.task_name, self.counter, queue_lane_of(ref), label_of(ref))


def label_of(ref: OperationRef) -> str:
    return f"{ref.scope.graph_index.graph.id}.{ref.node.id}"


def chords_of(tx: Transaction, singles: list[Member], most: int) -> tuple[list[Member], list[Member]]:
    """The members of the chords that these steps form, and the steps that are in none.

    Steps that are all that a join still waits for are a header. A member has at most `most` of them.
    """
    if len(singles) < 2:
        return [], singles
    joins: dict[str, _Join] = {}
    feeding: list[tuple[int, str]] = []
    for position, single in enumerate(singles):
        ref, op = single.steps[0]
        for join in _joins_fed_by(tx, ref) if op.state == READY else ():
            feeding.append((position, join.counter))
            joins[join.counter] = join

    def waits_only_for(counter: str, header: list[int]) -> bool:
        others = joins[counter].total - len(header)
        return tx.peek_count(counter, others) == others

    members, loose = [], dict(enumerate(singles))
    for counter, positions in form_chords(feeding, waits_only_for):
        header = _gathered([loose.pop(position) for position in positions], most)
        chord = joins[counter].chord(uuid.uuid4().hex, len(header))
        members += [member._replace(chord=chord, place=index) for index, member in enumerate(header)]
    return members, list(loose.values())


def members_of_wide_loops(tx: Transaction, singles: list[Member]) -> tuple[list[Member], list[Member]]:
    """As `chords_of`, for overlapping steps of a loop that starts all of its items, but in many writes.

    Each write adds members to the same chord, whose id and size follow from the loop alone.
    """
    parts: dict[tuple[str, int], list[Member]] = defaultdict(list)
    loose = []
    for single in singles:
        ref, op = single.steps[0]
        if ref.scope.kind == "iteration" and not op.attempt and not op.missing_step:
            index = ref.scope.label if isinstance(ref.scope.label, int) else op.index
            parts[ref.scope.attempt_id, index // _IN_A_WIDE_MEMBER].append(single)
        else:
            loose.append(single)
    members = []
    for (attempt_id, index), part in parts.items():
        joins = _joins_fed_by(tx, part[0].steps[0][0])
        total = joins[0].total if joins else 0
        if total > MOST_IN_A_WRITE and len(part) == min(total - index * _IN_A_WIDE_MEMBER, _IN_A_WIDE_MEMBER):
            chord_id = identities.digest(f"{tx.run.id}\0{attempt_id}".encode())[-32:]
            chord = joins[0].chord(chord_id, math.ceil(total / _IN_A_WIDE_MEMBER))
            members.append(Member(OVERLAPPING, [single.steps[0] for single in part], chord, index))
        else:
            loose += part
    return members, loose


def _gathered(singles: list[Member], most: int) -> list[Member]:
    """Puts the overlapping steps of a header together, in a few members."""
    members = [single for single in singles if single.kind != OVERLAPPING]
    by_lane: dict[QueueLane, list[Ready]] = defaultdict(list)
    for single in singles:
        if single.kind == OVERLAPPING:
            by_lane[queue_lane_of(*single.steps[0])] += single.steps
    for steps in by_lane.values():
        size = min(math.ceil(len(steps) / _OVERLAPPING_MEMBERS), most)
        members += [Member(OVERLAPPING, steps[first : first + size]) for first in range(0, len(steps), size)]
    return members


def _joins_fed_by(tx: Transaction, ref: OperationRef) -> list[_Join]:
    scope = ref.scope
    if scope.kind == "iteration" and (owner := scope.owner) and owner.node.loop:
        record = tx.peek(owner.id, Operation)
        if not (record and record.item_count and record.item_count <= owner.node.loop.max_concurrency):
            return []
        return [_Join(ITERATIONS_ENDED + scope.attempt_id, owner, AdvanceLoop.name, record.item_count)]
    targets = map(scope.ref, ref.node.targets if scope.kind == "graph" else ())
    return [
        _Join(JOIN_ARRIVALS + join.id, join, EvaluateJoin.name, join.node.sources)
        for join in targets
        if waits_for_all(join.node)
    ]
