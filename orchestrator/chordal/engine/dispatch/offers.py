"""Turns the operations that a transaction made ready into offers: batches, single tasks and chords."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, repeat

from chordal.engine.dispatch.chords import Member, Ready, chords_of, label_of, members_of_wide_loops
from chordal.engine.durations import QUICK, StepDurations
from chordal.engine.traits import StepTraits, request_of_node
from chordal.language.planning.chords import MANY_UNMEASURED
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.routing import queue_lane_of
from chordal.rules.transaction import Transaction
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import BLOCKING, OVERLAPPING, UNKNOWN, Offer, QueueLane
from chordal_shared.model.records import Operation
from chordal_shared.model.requests import NO_REQUEST, Request, Traits

BATCH_SECONDS = 0.05
"""After this long, what a batch has not started goes back for others to claim."""
MOST_IN_A_BATCH = 256
_MOST_OVERLAPPING = 64
"""In a pooled offer. A slot with less room splits it, at a cost that grows with its size."""
_FEW = 8


def quick_seconds(durations: StepDurations, ref: OperationRef, op: Operation) -> float | None:
    """How long the step takes, if it is measured to be quick. A probe or a resend never is."""
    seconds = durations.seconds(ref.node) if op.state == READY else None
    return seconds if seconds is not None and seconds < QUICK else None


def kind_of(traits: StepTraits, ref: OperationRef, op: Operation) -> str:
    """The kind of offer that suits the operation."""
    known = traits.of(ref.node)
    if (request := request_for(known, ref, op)) != NO_REQUEST:
        return request.kind
    if op.reserves_intent:
        return BLOCKING
    if known is None:
        return UNKNOWN
    return OVERLAPPING if known.overlaps and op.company != 1 else BLOCKING


def overlaps(traits: StepTraits, ref: OperationRef, op: Operation) -> bool:
    return kind_of(traits, ref, op) == OVERLAPPING


def has_room(traits: StepTraits, held: Offer, ref: OperationRef, op: Operation) -> bool:
    """Whether what the worker set aside for an assignment is enough for the operation."""
    request = request_for(traits.of(ref.node), ref, op)
    return request == NO_REQUEST or held.request.covers(request)


def request_for(known: Traits | None, ref: OperationRef, op: Operation) -> Request:
    """What a worker must set aside for the operation. `known` are its step's traits."""
    if op.state != READY and op.effect is not None and op.effect.next == "ask":
        return NO_REQUEST  # A probe only asks.
    return request_of_node(known, ref.node)


def make_offers(
    tx: Transaction, durations: StepDurations, traits: StepTraits, most_in_a_batch: int
) -> list[Offer]:
    """Batches quick steps and those that overlap. Each other gets a message, in a chord if it can."""
    sorter = _Sorter(tx, durations, most_in_a_batch)
    for _, group in groupby(tx.ready, _what_is_alike):
        ref, op = (alike := list(group))[0]
        kind = kind_of(traits, ref, op)
        sorter.add(
            alike, kind, durations.seconds(ref.node) if op.state == READY and len(kind) == 1 else QUICK
        )
    return sorter.offers()


def _what_is_alike(ready: Ready) -> int:
    """A loop's iterations travel in the same way, unless something has happened to one."""
    ref, op = ready
    is_marked = op.company or op.reserves_intent or op.missing_step or op.version
    return id(op if is_marked or op.state != READY else ref.node)


class _Sorter:
    """Sorts ready operations by the way in which they will travel."""

    def __init__(self, tx: Transaction, durations: StepDurations, most_in_a_batch: int) -> None:
        self._tx, self._durations, self._most = tx, durations, most_in_a_batch
        self._quick: dict[QueueLane, list[tuple[Ready, float]]] = defaultdict(list)
        self._unmeasured: dict[str | None, list[Member]] = defaultdict(list)
        self._slow: list[Member] = []
        self._quick_overlapping: list[Member] = []

    def add(self, alike: list[Ready], kind: str, seconds: float | None) -> None:
        ref, op = alike[0]
        is_quick = seconds is not None and seconds < QUICK
        if kind == OVERLAPPING and not self._tx.run.head.group:
            kind = UNKNOWN  # A worker of 0.1.0 may take it, and would leave it in the load.
        if seconds is not None and is_quick and kind != OVERLAPPING:
            self._quick[queue_lane_of(ref, op)] += zip(alike, repeat(seconds))
            return
        members = [Member(kind, [ready]) for ready in alike]
        if is_quick:
            self._quick_overlapping += members
        elif seconds is None and kind != OVERLAPPING:
            self._unmeasured[ref.node.impl] += members
        else:
            self._slow += members

    def offers(self) -> list[Offer]:
        offers = self._offer_slow() if self._slow or self._unmeasured else []
        for queue_lane, timed in self._quick.items():
            offers += self._batches(queue_lane, timed)
        if self._quick_overlapping:
            offers += self._pool(self._quick_overlapping, min(self._most, _MOST_OVERLAPPING))
        return offers

    def _offer_slow(self) -> list[Offer]:
        """What is put off waits in the pool. The slot that takes it offers it again, knowing more."""
        tx, slow, put_off = self._tx, self._slow, []
        for siblings in self._unmeasured.values():
            now = len(siblings) if len(siblings) <= MANY_UNMEASURED else _FEW
            slow += siblings[:now]
            put_off += siblings[now:]
        if tx.is_partial:
            put_off = [one for one in slow if one.kind != OVERLAPPING] + put_off
            members, loose = members_of_wide_loops(tx, [one for one in slow if one.kind == OVERLAPPING])
        else:
            members, loose = chords_of(tx, slow, self._most)
        offers = [self._offer(member.kind, member.steps) for member in members]
        for offer, member in zip(offers, members, strict=True):
            offer.chord, offer.index = member.chord, member.place
        overlapping = [one for one in loose if one.kind == OVERLAPPING]
        offers += self._offer_loose([one for one in loose if one.kind != OVERLAPPING])
        offers += self._pool(overlapping, min(self._most, _MOST_OVERLAPPING))
        for offer in self._pool([one._replace(kind=_until_sorted(one.kind)) for one in put_off], self._most):
            offer.weigh(len(offer.tickets) - 1)
            offers.append(offer)
        return offers

    def _offer_loose(self, singles: list[Member]) -> list[Offer]:
        """Gives each a message, unless they are part of a backlog, whose messages would lie in the broker.

        Those wait in the pool, and if they are short a few go together, to share their writes.
        """
        offers, is_backlog = [], len(singles) > MANY_UNMEASURED
        by_node: dict[int, list[Member]] = defaultdict(list)
        for one in singles:
            by_node[id(one.steps[0][0].node)].append(one)
        for alike in by_node.values():
            ref = alike[0].steps[0][0]
            is_plain = all(one.kind == BLOCKING and one.steps[0][1].state == READY for one in alike)
            seconds = self._durations.seconds(ref.node) if is_plain else None
            together = min(int(0.9 * BATCH_SECONDS / seconds), self._most) if seconds else 0
            if is_backlog or (together > 1 and _is_in_wide_loop(ref)):
                for offer in self._pool(alike, max(together, 1) if is_backlog else 1):
                    offer.is_sorted = True
                    offer.weigh(len(offer.tickets) - 1)
                    offers.append(offer)
            else:
                offers += [self._offer(one.kind, one.steps) for one in alike]
        return offers

    def _pool(self, singles: list[Member], most: int) -> list[Offer]:
        alike: dict[tuple[str, QueueLane], list[Ready]] = defaultdict(list)
        for one in singles:
            alike[one.kind, queue_lane_of(*one.steps[0])] += one.steps
        return [
            self._offer(kind, steps[first : first + most], pooled=True)
            for (kind, _), steps in alike.items()
            for first in range(0, len(steps), most)
        ]

    def _batches(self, queue_lane: QueueLane, timed: list[tuple[Ready, float]]) -> list[Offer]:
        batches, first, spent = [], 0, 0.0
        for last, (_, seconds) in enumerate(timed, 1):
            spent += seconds
            if spent >= BATCH_SECONDS or last - first >= self._most or last == len(timed):
                batch = self._offer(BLOCKING, [ready for ready, _ in timed[first:last]], pooled=True)
                batch.cost = max(int(spent * 1e6), 1)
                batches.append(batch)
                first, spent = last, 0.0
        return batches

    def _offer(self, kind: str, steps: Sequence[Ready], pooled: bool = False) -> Offer:
        run, (first, op) = self._tx.run, steps[0]
        tickets = [(ref.id, op.fence) for ref, op in steps]
        offer = Offer(uuid.uuid4().hex, run.id, queue_lane_of(first, op), tickets, label_of(first), pooled)
        offer.group, offer.kind = run.head.group or run.head.workflow, kind
        offer.is_begun = first.scope.owner is not None and _is_in_begun_item(first)
        return offer


def _is_in_begun_item(ref: OperationRef) -> bool:
    """Whether it lies in an item of a loop, and other work of that item comes before it."""
    follows_work = False
    for outer in ref.outwards()[:-1]:
        if outer.scope.kind == "graph":
            follows_work = follows_work or outer.node.id in outer.scope.graph_index.after_work
        elif outer.scope.kind == "iteration" and follows_work:
            return True
    return False


def _is_in_wide_loop(ref: OperationRef) -> bool:
    loop = ref.scope.owner and ref.scope.owner.node.loop
    return bool(loop and loop.max_concurrency > MANY_UNMEASURED)


def _until_sorted(kind: str) -> str:
    """The kind of an offer that was put off. Sorting heavy steps takes no room."""
    return kind if kind == UNKNOWN else BLOCKING
