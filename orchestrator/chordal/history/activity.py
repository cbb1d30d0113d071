"""What the fleet is doing now: each queue's work and users, and each worker's steps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from chordal.history.backlog import GroupUse, backlogs, users_of
from chordal.history.held_steps import Held, held_steps, states_of, steps_of
from chordal_shared.ledger import ended_steps
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import live_workers, memory_of
from chordal_shared.model.lifecycle import RUNNING, SETTLED
from chordal_shared.model.offers import OVERLAPPING, whole_queue
from chordal_shared.model.operation_id import node_of

_MOST_LISTED = 100


class QueueActivity(msgspec.Struct):
    queue: str
    waiting: int
    """Steps that are ready and wait for a slot."""
    running: int
    lost: int
    """Steps whose worker was lost, and which no keeper has recovered yet."""
    oldest_wait: float
    """In seconds."""
    ended_last_minute: int
    slots: int
    workers: int
    groups: list[GroupUse]
    """Those that use it most."""


class Doing(msgspec.Struct):
    """The steps that a worker is running for one node of one run. `operation` is one of them."""

    queue: str
    run: str
    node: str
    operation: str
    steps: int = 0


class WorkerActivity(msgspec.Struct):
    worker: str
    """Its name in Celery and in Flower."""
    name: str
    """Its name in logs and metrics, with which its slots' names begin."""
    queues: list[str]
    slots: int
    busy_slots: int
    running: int
    ended: dict[str, int]
    """How many attempts it has made since it started, for each way in which they ended."""
    memory: int | None
    doing: list[Doing]
    """The hundred with the most steps."""


def queue_activity(ledger: Ledger) -> list[QueueActivity]:
    held, recent = held_steps(ledger), ended_steps.recently(ledger)
    return [
        QueueActivity(
            queue=name,
            waiting=backlog.waiting,
            running=backlog.running,
            lost=backlog.lost,
            oldest_wait=round(backlog.age, 3),
            ended_last_minute=recent[name],
            slots=backlog.slots,
            workers=backlog.workers,
            groups=users_of(ledger, name, held=held) if backlog.is_in_use else [],
        )
        for name, backlog in backlogs(ledger, held).items()
    ]


def worker_activity(ledger: Ledger) -> list[WorkerActivity]:
    """One for each live worker, by name."""
    workers = sorted(live_workers(ledger), key=lambda worker: worker.name)
    names, held = [worker.name for worker in workers], [one for one in held_steps(ledger) if not one.is_lost]
    slots, doing = defaultdict(set), defaultdict[str, dict[tuple[str, str, str], Doing]](dict)
    for one, operation in _running(ledger, held):
        slots[one.worker].add(one.slot)
        about = one.queue, one.offer.run, node_of(operation)
        doing[one.worker].setdefault(about, Doing(*about, operation)).steps += 1
    memory, running = memory_of(ledger, names), Counter[str]()
    for one in held:
        running[one.worker] += one.steps
    return [
        WorkerActivity(
            worker=worker.celery_name,
            name=worker.name,
            queues=sorted(set(map(whole_queue, worker.queues))),
            slots=worker.slots,
            busy_slots=len(slots[worker.name]),
            running=running[worker.name],
            ended=ended,
            memory=memory.get(worker.name),
            doing=sorted(doing[worker.name].values(), key=_most_first)[:_MOST_LISTED],
        )
        for worker, ended in zip(workers, ended_steps.of_workers(ledger, names), strict=True)
    ]


def _most_first(doing: Doing) -> tuple[int, str, str]:
    return -doing.steps, doing.run, doing.node


def _running(ledger: Ledger, held: Sequence[Held]) -> Iterator[tuple[Held, str]]:
    """Each step that is running. Only their records tell which of several plain steps a slot has come to."""
    batches = []
    for one in held:
        steps = steps_of(one.offer)
        if one.offer.kind == OVERLAPPING or len(steps) < 2:
            yield from ((one, operation) for operation in steps)
        else:
            batches.append((one, steps))
    for (one, steps), states in zip(
        batches, states_of(ledger, [one.offer for one, _ in batches]), strict=True
    ):
        place = min(range(len(steps)), key=lambda at: (states[at] != RUNNING, states[at] in SETTLED))
        yield one, steps[place]
