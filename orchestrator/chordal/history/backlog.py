"""How much work waits in each queue, for how long it has, and who is using the queue."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from chordal.history.held_steps import Held, held_steps
from chordal_shared.ledger import queues
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers
from chordal_shared.model.offers import whole_queue

_MOST_READ = 1000


class _Steps(msgspec.Struct, kw_only=True):
    waiting: int = 0
    """Steps that are ready and wait for a slot."""
    running: int = 0
    lost: int = 0
    """Steps whose worker was lost, and which no keeper has recovered yet."""

    @property
    def is_in_use(self) -> bool:
        return bool(self.waiting or self.running or self.lost)

    def add_held(self, held: Held) -> None:
        if held.is_lost:
            self.lost += held.steps
        else:
            self.running += held.steps


class Backlog(_Steps):
    offers: int = 0
    """Offers that no slot has claimed. One may carry many quick steps."""
    age: float = 0.0
    messages: int = 0
    busy: int = 0
    slots: int = 0
    workers: int = 0


class Use(_Steps, kw_only=True):
    slots: float = 0.0
    """How many it holds. An overlapping step counts as a hundredth of one."""

    def add(self, share: queues.Share) -> None:
        self.waiting += share.waiting
        self.slots = round(self.slots + share.slots, 2)


class RunUse(Use):
    run: str


class GroupUse(Use):
    group: str
    runs: list[RunUse] = []
    """Those that use the most."""


def users_of(
    ledger: Ledger, queue: str, most: int = 20, held: Sequence[Held] | None = None
) -> list[GroupUse]:
    """The groups that use the queue most, each with as many of its runs. Of thousands it reads a sample."""
    lanes = [lane for lane in queues.lanes(ledger) if whole_queue(lane.queue) == queue]
    held = [one for one in (held_steps(ledger) if held is None else held) if one.queue == queue]
    lone = queues.lone_batches(ledger, lanes)
    groups: dict[str, GroupUse] = {}
    shares = [found for lane in lanes for found in queues.shares(ledger, lane, most=_MOST_READ).items()]
    for name, share in (*shares, *((batch.group, batch.share) for batch in lone)):
        groups.setdefault(name, GroupUse(name)).add(share)
    for one in held:
        groups.setdefault(one.offer.group, GroupUse(one.offer.group)).add_held(one)
    largest = sorted(groups.values(), key=_largest_first)[:most]
    for group in largest:
        runs: dict[str, RunUse] = {}
        shares = [(batch.run, batch.share) for batch in lone if batch.group == group.group]
        for lane in lanes:
            shares += queues.shares(ledger, lane, group.group, most=_MOST_READ).items()
        for name, share in shares:
            runs.setdefault(name, RunUse(name)).add(share)
        for one in held:
            if one.offer.group == group.group:
                runs.setdefault(one.offer.run, RunUse(one.offer.run)).add_held(one)
        group.runs = sorted(runs.values(), key=_largest_first)[:most]
    return largest


def _largest_first(use: Use) -> tuple[float, int]:
    return -use.slots, -use.waiting


def backlogs(ledger: Ledger, held: Sequence[Held] | None = None) -> dict[str, Backlog]:
    """Returns the backlog of each queue that has had work or has a worker."""
    found: defaultdict[str, Backlog] = defaultdict(Backlog, default=Backlog())
    now, lanes, at_work = ledger.now(), defaultdict(list), defaultdict(set)
    for lane in queues.lanes(ledger):
        lanes[whole_queue(lane.queue)].append(lane)
    found.update({name: Backlog(**queues.measure(ledger, own, now)._asdict()) for name, own in lanes.items()})
    for one in held_steps(ledger) if held is None else held:
        found[one.queue].add_held(one)
        if not one.is_lost:
            at_work[one.queue].add(one.slot)
    for name, backlog in found.items():
        backlog.busy = min(backlog.busy, len(at_work[name]))
    for worker in live_workers(ledger):
        for name in set(map(whole_queue, worker.queues)):
            found[name].workers += 1
            found[name].slots += worker.slots
    return dict(sorted(found.items()))
