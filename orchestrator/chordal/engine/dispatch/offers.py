"""Turns the operations that a transaction made ready into offers: batches, single tasks and chords."""

import uuid
from collections import defaultdict

from chordal.engine.durations import QUICK, StepDurations
from chordal.language.planning.chords import MANY_UNMEASURED, form_chords, waits_for_all
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.routing import queue_lane_of
from chordal.rules.transaction import Transaction
from chordal_shared.model.deferred import AdvanceLoop, EvaluateJoin
from chordal_shared.model.fields import ITERATIONS_ENDED, JOIN_ARRIVALS
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Chord, Offer, QueueLane, Ticket
from chordal_shared.model.records import Operation

BATCH_SECONDS = 0.05
"""After this long, what a batch has not started goes back for others to claim."""
MOST_IN_A_BATCH = 256
_FEW = 8

Ready = tuple[OperationRef, Operation]


def quick_seconds(durations: StepDurations, ref: OperationRef, op: Operation) -> float | None:
    """How long the step takes, if it is measured to be quick. A probe or a resend never is."""
    seconds = durations.seconds(ref.node) if op.state == READY else None
    return seconds if seconds is not None and seconds < QUICK else None


def make_offers(tx: Transaction, durations: StepDurations, most_in_a_batch: int) -> list[Offer]:
    """Batches the quick steps. Each of the others gets a message of its own, in a chord if it can."""
    quick: dict[QueueLane, list[tuple[Ready, float]]] = defaultdict(list)
    unmeasured: dict[str | None, list[Ready]] = defaultdict(list)
    singles: list[Ready] = []
    for ref, op in tx.ready:
        seconds = durations.seconds(ref.node) if op.state == READY else QUICK
        if seconds is None:
            unmeasured[ref.node.impl].append((ref, op))
        elif seconds < QUICK:
            quick[queue_lane_of(ref, op)].append(((ref, op), seconds))
        else:
            singles.append((ref, op))
    # What is put off waits in the pool. The slot that takes it offers it again, with what is known by then.
    put_off: list[Ready] = []
    for siblings in unmeasured.values():
        now = len(siblings) if len(siblings) <= MANY_UNMEASURED else _FEW
        singles += siblings[:now]
        put_off += siblings[now:]
    if tx.is_partial:
        singles, put_off = [], singles + put_off
    for ref, op in put_off:
        quick[queue_lane_of(ref, op)].append(((ref, op), 0.0))
    offers = [_offer(tx, ref, queue_lane_of(ref, op), [(ref.id, op.fence)]) for ref, op in singles]
    if len(offers) > 1:
        pairs = zip(singles, offers, strict=True)
        _form_chords(tx, [(ref, offer) for (ref, op), offer in pairs if op.state == READY])
    for queue_lane, timed in quick.items():
        offers += _batches(tx, queue_lane, timed, most_in_a_batch)
    return offers


def label_of(ref: OperationRef) -> str:
    return f"{ref.scope.graph_index.graph.id}.{ref.node.id}"


def _offer(
    tx: Transaction, first: OperationRef, queue_lane: QueueLane, tickets: list[Ticket], pooled: bool = False
) -> Offer:
    return Offer(uuid.uuid4().hex, tx.run.id, queue_lane, tickets, label_of(first), pooled)


def _batches(
    tx: Transaction, queue_lane: QueueLane, timed: list[tuple[Ready, float]], most: int
) -> list[Offer]:
    """Cuts steps into pooled offers. Each that was put off has no time, and counts in the queue's load."""
    batches: list[Offer] = []
    put_off: dict[int, int] = defaultdict(int)
    spent = BATCH_SECONDS
    for (ref, op), seconds in timed:
        if spent >= BATCH_SECONDS or len(batches[-1].tickets) >= most:
            batches.append(_offer(tx, ref, queue_lane, [], pooled=True))
            spent = 0.0
        batches[-1].tickets.append((ref.id, op.fence))
        spent += seconds
        if not seconds:
            put_off[len(batches) - 1] += 1
    for position, count in put_off.items():
        batches[position].weigh(count - 1)
    return batches


def _form_chords(tx: Transaction, singles: list[tuple[OperationRef, Offer]]) -> None:
    """Offers that are all that a join still waits for become the header of a chord."""
    joins: dict[str, tuple[OperationRef, str, int]] = {}
    feeding: list[tuple[int, str]] = []
    for position, (ref, _) in enumerate(singles):
        for counter, join, task_name, total in _joins_fed_by(tx, ref):
            feeding.append((position, counter))
            joins[counter] = join, task_name, total

    def waits_only_for(counter: str, header: list[int]) -> bool:
        others = joins[counter][2] - len(header)
        return tx.peek_count(counter, others) == others

    for counter, header in form_chords(feeding, waits_only_for):
        join, task_name, _ = joins[counter]
        chord = Chord(
            uuid.uuid4().hex, len(header), join.id, task_name, counter, queue_lane_of(join), label_of(join)
        )
        for index, position in enumerate(header):
            offer = singles[position][1]
            offer.chord, offer.index = chord, index


def _joins_fed_by(tx: Transaction, ref: OperationRef) -> list[tuple[str, OperationRef, str, int]]:
    scope = ref.scope
    if scope.kind == "iteration" and scope.owner:
        if not (loop := tx.peek(scope.owner.id, Operation)):
            return []
        return [(ITERATIONS_ENDED + scope.attempt_id, scope.owner, AdvanceLoop.name, loop.item_count or 0)]
    targets = map(scope.ref, ref.node.targets if scope.kind == "graph" else ())
    return [
        (JOIN_ARRIVALS + join.id, join, EvaluateJoin.name, join.node.sources)
        for join in targets
        if waits_for_all(join.node)
    ]
