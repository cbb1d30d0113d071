"""How much work waits in each queue, for how long it has, and who is using the queue."""

from collections import defaultdict

import msgspec

from chordal_shared.ledger import queues
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers
from chordal_shared.model.offers import whole_queue

_MOST_READ = 1000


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


class Use(msgspec.Struct, kw_only=True):
    waiting: int = 0
    running: int = 0
    slots: float = 0.0
    """How many it holds. An overlapping step counts as a hundredth of one."""

    def add(self, share: queues.Share) -> None:
        self.waiting += share.waiting
        self.running += share.running
        self.slots = round(self.slots + share.slots, 2)


class RunUse(Use):
    run: str


class GroupUse(Use):
    group: str
    runs: list[RunUse] = []
    """Those that use the most."""


def users_of(ledger: Ledger, queue: str, most: int = 20) -> list[GroupUse]:
    """The groups that use the queue most, each with as many of its runs. Of thousands it reads a sample."""
    lanes = [lane for lane in queues.in_use(ledger) if whole_queue(lane.queue) == queue]
    groups: dict[str, GroupUse] = {}
    for lane in lanes:
        for name, share in queues.shares(ledger, lane, most=_MOST_READ).items():
            groups.setdefault(name, GroupUse(name)).add(share)
    largest = sorted(groups.values(), key=_largest_first)[:most]
    for group in largest:
        runs: dict[str, RunUse] = {}
        for lane in lanes:
            for name, share in queues.shares(ledger, lane, group.group, most=_MOST_READ).items():
                runs.setdefault(name, RunUse(name)).add(share)
        group.runs = sorted(runs.values(), key=_largest_first)[:most]
    return largest


def _largest_first(use: Use) -> tuple[float, int]:
    return -use.slots, -use.waiting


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
