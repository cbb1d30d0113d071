"""The queue lanes that have had work, and how much waits in them."""

from collections.abc import Sequence
from typing import NamedTuple

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.offers import QueueLane


class QueueUsage(NamedTuple):
    offers: int
    age: float
    """For how many seconds the oldest unclaimed offer has waited."""
    messages: int
    busy: int


def lanes(ledger: Ledger) -> list[QueueLane]:
    return [QueueLane.named(name) for name in ledger.connection.call("SMEMBERS", ledger.keys.lines)]


def has_offers(ledger: Ledger, queue_lane: QueueLane) -> bool:
    return bool(ledger.connection.call("EXISTS", ledger.keys.sent(queue_lane), ledger.keys.pool(queue_lane)))


def has_messages(ledger: Ledger, queues: tuple[str, ...]) -> bool:
    return bool(ledger.connection.call("EXISTS", *ledger.keys.all_messages(queues)))


def load(ledger: Ledger, queue: str) -> int:
    """The queue's unclaimed offers and busy slots, as an autoscaler counts them."""
    return int(ledger.connection.call("SCARD", ledger.keys.load(queue)))


def measure(ledger: Ledger, queue_lanes: Sequence[QueueLane], now: float) -> QueueUsage:
    """Reads the lanes of one queue at one instant."""
    keys = ledger.keys
    waiting = [key for lane in queue_lanes for key in (keys.sent(lane), keys.pool(lane))]
    commands = [
        ("ZINTER", 2, keys.leases, keys.load(queue_lanes[0].queue)),
        *(("ZCARD", key) for key in waiting),
        *(("ZRANGE", key, 0, 0, "WITHSCORES") for key in waiting),
        *(("LLEN", keys.messages(queue_lane)) for queue_lane in queue_lanes),
    ]
    busy, *replies = ledger.connection.batch([("MULTI",), *commands, ("EXEC",)])[-1]
    sizes, firsts = replies[: len(waiting)], replies[len(waiting) : -len(queue_lanes)]
    oldest = min((float(first[1]) / 1000 for first in firsts if first), default=now)
    return QueueUsage(sum(sizes), max(now - oldest, 0.0), sum(replies[-len(queue_lanes) :]), len(busy))


def forget_if_empty(ledger: Ledger, queue_lane: QueueLane) -> None:
    """Removes every key of a queue lane that no worker will serve again, unless an offer waits in it."""
    if has_offers(ledger, queue_lane):
        return
    keys, queue, name = ledger.keys, queue_lane.queue, queue_lane.name
    leftovers = keys.messages(queue_lane), keys.wakes(queue_lane), keys.wake_up(queue), *keys.bindings(queue)
    tidy = [("UNLINK", *leftovers), ("HDEL", keys.passed, name), ("SREM", keys.lines, name)]
    if ledger.connection.batch([*tidy, ("EXISTS", keys.sent(queue_lane), keys.pool(queue_lane))])[-1]:
        ledger.connection.call("SADD", keys.lines, name)  # An offer came before its worker was up.
