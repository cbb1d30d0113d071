"""Offers that wait for a slot, and the Celery messages that bring slots to them.

An offer either has a message of its own, or waits in its queue lane's pool. For a pool, a few wake-up
messages stand for any number of offers. One slot of each queue that finds the pool empty may become the
idle waiter: it blocks for a moment on a list, through which it is woken with no message at all.

The broker delivers messages in order of arrival, but the ledger decides what a slot gets. While slots are
idle, a message brings its own offer. Once messages have to wait, it brings the offer whose turn it is, and
its own moves to the pool. A busy slot may take an offer ahead of its message. If that offer overlaps, the
message then brings whatever else has been kept waiting. `offers.lua` does all this, and `shares.lua` keeps
the turns.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from chordal_shared.ledger.connection import Command
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Rejected, Reply, Write
from chordal_shared.model.offers import PRIORITIES, Offer, QueueLane
from chordal_shared.model.requests import BOUNDLESS, Request

IDLE_WAIT_SECONDS = 0.05
_PAGE = 200
_RANKS = _POOLED, _SENT, _PUT_OFF = range(3)
_encode = msgspec.json.Encoder().encode
decode_offer = msgspec.json.Decoder(Offer).decode


class OfferGone(Rejected):
    """A slot has taken the offer, or a sweeper has moved it."""


class Room(NamedTuple):
    """What a slot can take: one blocking offer, or some quick batches, or some overlapping steps."""

    blocking: bool = True
    overlapping: int = 0
    """How many overlapping steps. An offer that has more is split."""
    batches: int = 1
    """How many quick batches, each of another run, in place of one blocking offer."""
    busy: bool = False
    """Whether it holds steps already, and so gets only what idle slots have left."""
    resources: Request | None = None
    """All that its worker has for heavy steps. None sets no bound."""


def add(write: Write, offer: Offer) -> None:
    offer.group = offer.group or offer.run
    rank = _SENT if not offer.pooled else _PUT_OFF if offer.must_be_sorted and not offer.cost else _POOLED
    about = offer.queue_lane.name, offer.group, offer.run, offer.kind, offer.id, len(offer.tickets)
    is_quick = rank == _POOLED and offer.cost > 0
    rank -= len(_RANKS) * offer.is_begun
    write.commands.append(("offers", "offer", *about, rank, is_quick, _encode(offer).decode()))


def add_all(write: Write, made: Sequence[Offer]) -> None:
    """Adds the offers, and sees to it that slots come for those in a pool."""
    heavy: dict[QueueLane, int] = {}
    for offer in made:
        add(write, offer)
        heavy[offer.queue_lane] = heavy.get(offer.queue_lane, 0) + (offer.pooled and len(offer.kind) > 1)
    for queue_lane, count in heavy.items():
        wake(write, queue_lane, count)


def wake(write: Write, queue_lane: QueueLane, heavy: int = 0) -> None:
    """Sees to it that slots come for the pool, and for `heavy` heavy offers. The reply names the messages."""
    write.commands.append(("offers", "wake", queue_lane.name, heavy))


def wake_for_heavy(write: Write, queue_lane: QueueLane, worker: str, resources: Request, count: int) -> None:
    """Has the reply name `count` wake-up messages, if the worker has room for a heavy offer that waits."""
    write.commands.append(("offers", "wake_for_heavy", queue_lane.name, worker, *resources, count))


def take(
    write: Write,
    slot: str,
    room: Room,
    lanes: Sequence[QueueLane],
    message_id: str | None = None,
    pooled: bool = True,
    waits_for: tuple[str, ...] = (),
) -> None:
    """Assigns to the slot what is due in the first of the lanes that has something for it. See `taken`.

    `message_id` is the message that brought the slot: a wake-up, or if not `pooled` an offer's own. If it
    gets nothing, and none of the queues `waits_for` has a message, it asks to be the idle waiter.
    """
    wait_ms = int(IDLE_WAIT_SECONDS * 1000) if waits_for else 0
    about = slot, write.lease_ms, (*room[:-1], *(room.resources or BOUNDLESS)), [lane.name for lane in lanes]
    messages = write.keys.all_messages(waits_for)
    write.commands.append(("offers", "take", *about, message_id or "", pooled, wait_ms, messages))


def taken(reply: Reply, message_id: str | None = None) -> list[tuple[str, Offer]]:
    """The slot's new assignments, by name. Only the message's own offer is still a member of its chord."""
    found = [(name, decode_offer(text)) for name, text in reply.taken]
    for _, offer in found:
        if offer.id != message_id:
            offer.chord = None
    return found


def lanes_of(queues: Iterable[str]) -> list[QueueLane]:
    """The queues' lanes, by priority."""
    return sorted(
        (QueueLane(queue, lane) for queue in queues for lane in PRIORITIES.values()), key=lambda it: it.lane
    )


def any_waiting(ledger: Ledger, lanes: Sequence[QueueLane]) -> bool:
    return bool(ledger.connection.call("EXISTS", *(key for it in lanes for key in ledger.keys.unclaimed(it))))


def after_wake_up(write: Write, queue: str, seconds: float) -> None:
    """Has the idle waiter's write wait up to that long. It then shares a sync with whatever woke it."""
    write.waits_for = "BLPOP", write.keys.wake_up(queue), seconds


def waiting(ledger: Ledger, queue_lane: QueueLane, ignored: Container[str]) -> Iterator[tuple[str, Offer]]:
    """The stored text and the content of each unclaimed offer of the queue lane whose id is not `ignored`."""
    for key in ledger.keys.unclaimed(queue_lane):
        for page in pages(ledger, key):
            ids = [offer_id for offer_id in page if offer_id not in ignored]
            for offer_id, text in zip(ids, ledger.fields(ledger.keys.offers, ids), strict=True):
                if not text:
                    ledger.connection.call("ZREM", key, offer_id)  # A worker of 0.1.0 took it.
                elif (offer := decode_offer(text)).queue_lane == queue_lane:
                    yield text, offer


def pages(ledger: Ledger, key: str) -> Iterator[list[str]]:
    """The members of a sorted set of offers. If some are taken meanwhile, others may be missed."""
    start = 0
    while page := ledger.connection.call("ZRANGE", key, start, start + _PAGE - 1):
        start += _PAGE
        yield page


def remove(write: Write, found: Sequence[tuple[str, Offer]]) -> None:
    """Removes offers that `waiting` gave, so that they can be added to another queue lane."""
    write.require_same(write.keys.offers, {offer.id: text for text, offer in found}, OfferGone)
    for _, offer in found:
        withdraw(write, offer.id)


def withdraw(write: Write, offer_id: str) -> None:
    """Removes the offer, if it still waits."""
    write.commands.append(("offers", "withdraw", offer_id))


def drop_messages(write: Write, queue_lane: QueueLane) -> None:
    """Empties the broker's list for the queue lane, if no offer waits in it."""
    write.commands.append(("offers", "drop_messages", queue_lane.name, write.keys.messages(queue_lane)))


def delivered_until(ledger: Ledger, queue_lane: QueueLane) -> float:
    """A time, in milliseconds, up to which every message that was sent has left the broker."""
    now, keys = ledger.now() * 1000, ledger.keys
    reads: list[Command] = [("EXISTS", keys.messages(queue_lane)), ("HGET", keys.passed, queue_lane.name)]
    # After a failover to a server whose clock is behind, some were sent later than now.
    reads += [("ZRANGE", key(queue_lane), -1, -1, "WITHSCORES") for key in (keys.sent, keys.wakes)]
    queued, last, *latest = ledger.connection.batch(reads)
    return float(last or 0) - 1 if queued else max([now, *(float(found[1]) for found in latest if found)])


def take_lost(ledger: Ledger, queue_lane: QueueLane, until: float, most: int) -> list[str | None]:
    """The texts of unclaimed offers that were sent by `until`. They count as sent again now."""
    connection, sent = ledger.connection, ledger.keys.sent(queue_lane)
    lost = connection.call("ZRANGEBYSCORE", sent, "-inf", until, "LIMIT", 0, most)
    if lost:
        again = int(ledger.now() * 1000) + 0.5  # The fraction marks a message that was sent twice.
        connection.call("ZADD", sent, "XX", *(part for offer_id in lost for part in (again, offer_id)))
    return ledger.fields(ledger.keys.offers, lost)


def replace_lost_wakes(ledger: Ledger, queue_lane: QueueLane, until: float) -> list[tuple[str, str]]:
    """Forgets the undelivered wake-up messages that were sent by `until`, and returns those to send now."""
    keys, write = ledger.keys, ledger.write()
    reads = [("ZCOUNT", keys.wakes(queue_lane), "-inf", until), ("EXISTS", keys.pool(queue_lane))]
    if not any(ledger.connection.batch(reads)):
        return []
    write.command("ZREMRANGEBYSCORE", keys.wakes(queue_lane), "-inf", repr(until))
    wake(write, queue_lane)
    return ledger.apply_anyway(write).wakes
