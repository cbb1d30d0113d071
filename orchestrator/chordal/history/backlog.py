"""How much work waits in each queue, and for how long it has."""

from collections import defaultdict

import msgspec

from chordal_shared.ledger import queues
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers
from chordal_shared.model.offers import whole_queue


class Backlog(msgspec.Struct):
    offers: int = 0
    """Offers that no slot has claimed. One may carry many quick steps."""
    age: float = 0.0
    messages: int = 0
    busy: int = 0
    waiting: int = 0
    """Steps that are ready and wait for a slot."""
    running: int = 0
    """Steps that slots have taken. A batch of quick steps counts as one."""
    slots: int = 0
    workers: int = 0


def backlogs(ledger: Ledger) -> dict[str, Backlog]:
    """Returns the backlog of each queue that has had work or has a worker."""
    found: defaultdict[str, Backlog] = defaultdict(Backlog, default=Backlog())
    now, lanes = ledger.now(), defaultdict(list)
    for lane in queues.lanes(ledger):
        lanes[whole_queue(lane.queue)].append(lane)
    found.update({name: Backlog(*queues.measure(ledger, own, now)) for name, own in lanes.items()})
    for worker in live_workers(ledger):
        for name in set(map(whole_queue, worker.queues)):
            found[name].workers += 1
            found[name].slots += worker.slots
    return dict(sorted(found.items()))
