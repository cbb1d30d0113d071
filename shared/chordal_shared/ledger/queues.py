"""The queue lanes that have had work, how much waits and runs in them, and for whom."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec

from chordal_shared.ledger import offers
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.offers import Offer, QueueLane
from chordal_shared.model.requests import Request

_WHOLE_SLOT = 100


class Share(msgspec.Struct, array_like=True, frozen=True):
    """The part of a queue lane that a run, a group or the whole lane is using, as `shares.lua` keeps it."""

    weight: int = 0
    used: float = 0.0
    at: float = 0.0
    floor: float = 0.0
    members: int = 0
    """How many groups the lane has, or how many runs the group."""
    waiting: int = 0
    running: int = 0
    kinds: dict[str, int] | tuple[()] = ()
    """The kinds of offer that wait."""

    @property
    def slots(self) -> float:
        """How many slots it holds. An overlapping step counts as a hundredth of one."""
        return self.weight / _WHOLE_SLOT

    @property
    def requests(self) -> list[Request]:
        """What its waiting heavy steps ask for."""
        return sorted(Request.of_kind(kind) for kind in self.kinds if len(kind) > 1)


class LoneBatch(msgspec.Struct):
    """A quick batch that is all the work in its lane. It is given a share only when other work comes."""

    id: str
    group: str
    run: str
    steps: int
    is_taken: bool = False

    @property
    def share(self) -> Share:
        return Share(_WHOLE_SLOT, running=1) if self.is_taken else Share(waiting=self.steps)


_decode_share = msgspec.json.Decoder(Share).decode
_decode_lone = msgspec.json.Decoder(LoneBatch).decode


class QueueUsage(NamedTuple):
    offers: int
    age: float
    """For how many seconds the oldest unclaimed offer has waited."""
    messages: int
    busy: int
    waiting: int


def lanes(ledger: Ledger) -> list[QueueLane]:
    return [QueueLane.named(name) for name in ledger.connection.call("SMEMBERS", ledger.keys.lines)]


def has_offers(ledger: Ledger, queue_lane: QueueLane) -> bool:
    return offers.any_waiting(ledger, (queue_lane,))


def has_messages(ledger: Ledger, queues: tuple[str, ...]) -> bool:
    return bool(ledger.connection.call("EXISTS", *ledger.keys.all_messages(queues)))


def load(ledger: Ledger, queue: str) -> int:
    """The queue's steps that are ready or running, as an autoscaler counts them."""
    return int(ledger.connection.call("SCARD", ledger.keys.load(queue)))


def in_use(ledger: Ledger) -> dict[QueueLane, Share]:
    """Each queue lane in which steps wait or run, other than a lone quick batch."""
    found = ledger.connection.scan_hash(ledger.keys.lane_shares)
    return {QueueLane.named(name.decode()): _decode_share(text) for name, text in found}


def shares(ledger: Ledger, queue_lane: QueueLane, group: str | None = None, *, most: int) -> dict[str, Share]:
    """Up to `most` of the lane's groups, or of the runs of one of them."""
    found = islice(ledger.connection.scan_hash(ledger.keys.shares(queue_lane, group)), most)
    return {name.decode(): _decode_share(text) for name, text in found}


def shares_of_run(ledger: Ledger, group: str, run_id: str) -> dict[QueueLane, Share]:
    """The run's share of each queue lane in which its steps wait or run."""
    used = list(in_use(ledger))
    reads = [("HGET", ledger.keys.shares(queue_lane, group), run_id) for queue_lane in used]
    texts = ledger.connection.batch(reads) if reads else []
    return {queue_lane: _decode_share(text) for queue_lane, text in zip(used, texts, strict=True) if text}


def lone_batches(ledger: Ledger, queue_lanes: Sequence[QueueLane]) -> list[LoneBatch]:
    texts = ledger.connection.call("MGET", *map(ledger.keys.lone, queue_lanes)) if queue_lanes else []
    return [_decode_lone(text) for text in texts if text]


def offers_of_run(ledger: Ledger, group: str, run_id: str) -> Iterator[Offer]:
    """The run's unclaimed offers."""
    ids = [batch.id for batch in lone_batches(ledger, lanes(ledger)) if batch.run == run_id]
    yield from map(offers.decode_offer, filter(None, ledger.fields(ledger.keys.offers, ids)))
    for queue_lane, share in shares_of_run(ledger, group, run_id).items():
        for kind in share.kinds:
            for page in offers.pages(ledger, ledger.keys.offers_of_run(queue_lane, run_id, kind)):
                texts = ledger.fields(ledger.keys.offers, [member.rpartition("#")[0] for member in page])
                yield from map(offers.decode_offer, filter(None, texts))


def measure(ledger: Ledger, queue_lanes: Sequence[QueueLane], now: float) -> QueueUsage:
    """Reads the lanes of one queue at one instant."""
    keys = ledger.keys
    waiting = [key for queue_lane in queue_lanes for key in keys.unclaimed(queue_lane)]
    commands = [
        ("HMGET", keys.lane_shares, *(queue_lane.name for queue_lane in queue_lanes)),
        ("MGET", *map(keys.lone, queue_lanes)),
        *(("ZCARD", key) for key in waiting),
        *(("ZRANGE", key, 0, 0, "WITHSCORES") for key in waiting),
        *(("LLEN", keys.messages(queue_lane)) for queue_lane in queue_lanes),
    ]
    texts, lone, *replies = ledger.connection.batch([("MULTI",), *commands, ("EXEC",)])[-1]
    used = [_decode_share(text) for text in texts if text]
    used += [_decode_lone(text).share for text in lone if text]
    sizes, firsts = replies[: len(waiting)], replies[len(waiting) : -len(queue_lanes)]
    oldest = min((float(first[1]) / 1000 for first in firsts if first), default=now)
    return QueueUsage(
        offers=sum(sizes),
        age=max(now - oldest, 0.0),
        messages=sum(replies[-len(queue_lanes) :]),
        # Quick batches that share a slot may weigh a little more than one slot together.
        busy=sum(max(int(share.slots), share.weight > 0) for share in used),
        waiting=max(sum(share.waiting for share in used), sum(sizes)),
    )


def forget_taken(ledger: Ledger, queue_lane: QueueLane) -> None:
    """Stops counting steps as waiting when no offer is left, as after a worker of 0.1.0 has taken them."""
    keys = ledger.keys
    reads = [("HGET", keys.lane_shares, queue_lane.name), ("GET", keys.lone(queue_lane))]
    share, lone, has_any = ledger.connection.batch([*reads, ("EXISTS", *keys.unclaimed(queue_lane))])
    if not has_any and (
        (share and _decode_share(share).waiting) or (lone and _decode_lone(lone).share.waiting)
    ):
        (write := ledger.write()).commands.append(("offers", "forget_taken", queue_lane.name))
        ledger.apply_anyway(write)


def forget_if_empty(ledger: Ledger, queue_lane: QueueLane) -> None:
    """Removes every key of a queue lane that no worker will serve again, unless an offer waits in it."""
    if has_offers(ledger, queue_lane):
        return
    keys, queue, name = ledger.keys, queue_lane.queue, queue_lane.name
    leftovers = keys.messages(queue_lane), keys.wakes(queue_lane), keys.wake_up(queue), *keys.bindings(queue)
    tidy = [("UNLINK", *leftovers), ("HDEL", keys.passed, name), ("SREM", keys.lines, name)]
    if ledger.connection.batch([*tidy, ("EXISTS", *keys.unclaimed(queue_lane))])[-1]:
        ledger.connection.call("SADD", keys.lines, name)  # An offer came before its worker was up.
