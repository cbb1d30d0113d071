"""Moving offers between a command's queues and the shared ones."""

from chordal.engine.dispatch.local_queues import move
from chordal_shared.model.offers import Chord, Offer, QueueLane


def test_the_body_of_a_chord_moves_with_its_member():
    offer = Offer("o1", "r1", QueueLane("default", 2), [("a", 0)])
    offer.chord = Chord("c1", 2, "join", "join", "count", QueueLane("gpu", 1), "flow.join")
    move(offer, "5f3a")
    assert (offer.queue_lane, offer.chord.queue_lane) == (("default~@5f3a", 2), ("gpu~@5f3a", 1))
    move(offer, None)
    assert (offer.queue_lane, offer.chord.queue_lane) == (("default", 2), ("gpu", 1))
