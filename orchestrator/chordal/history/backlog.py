"""How much work waits in each queue, and for how long it has."""

from collections import defaultdict

import msgspec

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers
from chordal_shared.model.offers import Line, whole_queue


class Backlog(msgspec.Struct):
    offers: int = 0
    """Offers that no slot has claimed. One may carry many quick steps."""
    age: float = 0.0
    messages: int = 0
    busy: int = 0
    slots: int = 0
    workers: int = 0


def backlogs(ledger: Ledger) -> dict[str, Backlog]:
    """By the name of each queue that has had work or has a worker."""
    keys, now = ledger.keys, ledger.now()
    queues: defaultdict[str, Backlog] = defaultdict(Backlog, default=Backlog())
    lines = defaultdict(list)
    for line in map(Line.named, ledger.connection.call("SMEMBERS", keys.lines)):
        lines[whole_queue(line.queue)].append(line)
    queues.update({name: _measure(ledger, own, now) for name, own in lines.items()})
    for worker in live_workers(ledger):
        for name in set(map(whole_queue, worker.queues)):
            queues[name].workers += 1
            queues[name].slots += worker.slots
    return dict(sorted(queues.items()))


def _measure(ledger: Ledger, lines: list[Line], now: float) -> Backlog:
    keys = ledger.keys
    waiting = [key for line in lines for key in (keys.sent(line), keys.pool(line))]
    commands = [
        ("ZINTER", 2, keys.leases, keys.load(lines[0].queue)),
        *(("ZCARD", key) for key in waiting),
        *(("ZRANGE", key, 0, 0, "WITHSCORES") for key in waiting),
        *(("LLEN", keys.messages(line)) for line in lines),
    ]
    busy, *replies = ledger.connection.batch([("MULTI",), *commands, ("EXEC",)])[-1]
    sizes, firsts, messages = (
        replies[: len(waiting)],
        replies[len(waiting) : -len(lines)],
        replies[-len(lines) :],
    )
    oldest = min((float(first[1]) / 1000 for first in firsts if first), default=now)
    return Backlog(sum(sizes), max(now - oldest, 0.0), sum(messages), len(busy))
