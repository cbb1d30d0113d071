"""Which of the steps that a slot's write makes ready stay on that slot, with no offer and no message.

Each function moves them from `tx.ready` to the tickets of the assignment whose offer is given.
"""

from collections import deque

from chordal.engine.dispatch.local_queues import shared_queue
from chordal.engine.dispatch.offers import BATCH_SECONDS, MOST_IN_A_BATCH, has_room, overlaps, quick_seconds
from chordal.engine.engine import Engine
from chordal.rules.operations.routing import queue_of
from chordal.rules.transaction import Transaction
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Offer, Ticket
from chordal_shared.model.requests import NO_REQUEST


def keep_quick(
    engine: Engine, tx: Transaction, offer: Offer, tickets: deque[Ticket], join: str | None
) -> None:
    """Keeps a batch's worth of the queue's quick steps, and the step of the `join` that the slot came for."""
    if offer.request != NO_REQUEST:
        return  # What its worker has set aside is for others now.
    left, spent, queue = [], 0.0, shared_queue(offer.queue_lane.queue)
    node, is_light, usual = None, True, None
    for ref, op in tx.ready:
        if ref.node is not node or op.state != READY:  # A loop's iterations are alike.
            node = ref.node if op.state == READY else None
            is_light, usual = (
                has_room(engine.traits, offer, ref, op),
                quick_seconds(engine.durations, ref, op),
            )
        seconds = 0.0 if ref.id == join else usual
        fits = len(tickets) < MOST_IN_A_BATCH and spent < BATCH_SECONDS
        if seconds is not None and fits and is_light and queue_of(ref, op) == queue:
            tickets.append((ref.id, op.fence))
            spent += seconds
        else:
            left.append((ref, op))
    tx.ready = left


def keep_overlapping(
    engine: Engine, tx: Transaction, offer: Offer, tickets: deque[Ticket], most: int
) -> None:
    """Keeps up to `most` of the queue's overlapping steps. A fan-out is left whole, for others to share."""
    if 2 * most <= len(tx.ready):
        return
    left, queue = [], shared_queue(offer.queue_lane.queue)
    for ref, op in tx.ready:
        if most and not op.company and overlaps(engine.traits, ref, op) and queue_of(ref, op) == queue:
            tickets.append((ref.id, op.fence))
            most -= 1
        else:
            left.append((ref, op))
    tx.ready = left
