"""Offers that wait for a slot, and the Celery messages that bring slots to them.

An offer either has a message of its own, or waits in its queue lane's pool. For a pool, a few wake-up
messages stand for any number of offers. One slot of each queue that finds the pool empty may become the
idle waiter: it blocks for a moment on a list, through which it is woken with no message at all.
"""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import msgspec

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Rejected, Write
from chordal_shared.model.offers import Offer, QueueLane

IDLE_WAIT_SECONDS = 0.05
_MOST_WAKES = 4
_PAGE = 200
_encode = msgspec.json.Encoder().encode
decode_offer = msgspec.json.Decoder(Offer).decode


class OfferGone(Rejected):
    """A slot has taken the offer, or a sweeper has moved it."""


def add(write: Write, offer: Offer) -> None:
    keys, queue_lane = write.keys, offer.queue_lane
    write.command("HSET", keys.offers, offer.id, _encode(offer).decode())
    write.command("SADD", keys.load(queue_lane.queue), *offer.load_members)
    write.schedule(keys.pool(queue_lane) if offer.pooled else keys.sent(queue_lane), 0, offer.id)


def wake(write: Write, queue_lane: QueueLane) -> None:
    """Sees to it that slots come for the pool. The reply names the wake-up messages to send."""
    keys, key = write.keys, write.key
    write.command("SADD", keys.lines, queue_lane.name)
    pool, wakes = key(keys.pool(queue_lane)), key(keys.wakes(queue_lane))
    idle_waiter, wake_up = key(keys.idle_waiter(queue_lane.queue)), key(keys.wake_up(queue_lane.queue))
    write.commands.append(("wake", pool, wakes, idle_waiter, wake_up, queue_lane.name, _MOST_WAKES))


def take(write: Write, offer_id: str, queue_lane: QueueLane, slot: str) -> None:
    """Assigns to the slot the offer whose message has arrived. The reply has it, unless it is gone."""
    _note_delivery(write, write.keys.sent(queue_lane), offer_id, queue_lane)
    write.commands.append(("take", offer_id, *_taking(write, queue_lane, slot)))


def take_pooled(write: Write, queue_lane: QueueLane, slot: str, wake_id: str | None = None) -> None:
    """Takes the pool's oldest offer, if it has any. `wake_id` is the message that brought the slot."""
    if wake_id:
        _note_delivery(write, write.keys.wakes(queue_lane), wake_id, queue_lane)
    pool = write.key(write.keys.pool(queue_lane))
    write.commands.append(("take_pooled", pool, *_taking(write, queue_lane, slot)))


def become_idle_waiter(write: Write, queue_lane: QueueLane, queues: tuple[str, ...]) -> None:
    """Asks to be the idle waiter, if this write takes no offer and none of `queues` has a message."""
    keys, key = write.keys, write.key
    own = key(keys.idle_waiter(queue_lane.queue)), key(keys.wake_up(queue_lane.queue))
    messages = map(key, keys.all_messages(queues))
    wait_ms = int(IDLE_WAIT_SECONDS * 1000)
    write.commands.append(("become_idle_waiter", *own, queue_lane.name, wait_ms, *messages))


def wait_for_wake_up(ledger: Ledger, queue: str) -> bool:
    """Blocks the idle waiter for a moment. True if it was woken."""
    return ledger.connection.call("BLPOP", ledger.keys.wake_up(queue), IDLE_WAIT_SECONDS) is not None


def waiting(ledger: Ledger, queue_lane: QueueLane, ignored: Container[str]) -> Iterator[tuple[str, Offer]]:
    """The stored text and the content of each unclaimed offer of the queue lane whose id is not `ignored`."""
    connection, keys = ledger.connection, ledger.keys
    for key in (keys.sent(queue_lane), keys.pool(queue_lane)):
        start = 0
        while ids := connection.call("ZRANGE", key, start, start + _PAGE - 1):
            start += _PAGE
            ids = [offer_id for offer_id in ids if offer_id not in ignored]
            for offer_id, text in zip(ids, ledger.fields(keys.offers, ids), strict=True):
                if not text:
                    connection.call("ZREM", key, offer_id)  # Taken by the message that it had before.
                elif (offer := decode_offer(text)).queue_lane == queue_lane:
                    yield text, offer


def remove(write: Write, queue_lane: QueueLane, found: Sequence[tuple[str, Offer]]) -> None:
    """Takes offers that `waiting` gave off their queue lane, so that they can be added to another."""
    texts = {offer.id: text for text, offer in found}
    write.require_same(write.keys.offers, texts, OfferGone)
    write.command("ZREM", write.keys.sent(queue_lane), *texts)
    write.command("ZREM", write.keys.pool(queue_lane), *texts)


def delivered_until(ledger: Ledger, queue_lane: QueueLane) -> float:
    """A time, in milliseconds, up to which every message that was sent has left the broker."""
    now, keys = ledger.now() * 1000, ledger.keys
    reads = [("EXISTS", keys.messages(queue_lane)), ("HGET", keys.passed, queue_lane.name)]
    queued, last = ledger.connection.batch(reads)
    return float(last or 0) - 1 if queued else now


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


def _note_delivery(write: Write, undelivered: str, message_id: str, queue_lane: QueueLane) -> None:
    key = write.key
    write.commands.append(("received", key(undelivered), message_id, key(write.keys.passed), queue_lane.name))


def _taking(write: Write, queue_lane: QueueLane, slot: str) -> tuple[Any, ...]:
    keys, key = write.keys, write.key
    load = key(keys.load(queue_lane.queue))
    return key(keys.offers), key(keys.assignments), key(keys.leases), load, slot, write.lease_ms
