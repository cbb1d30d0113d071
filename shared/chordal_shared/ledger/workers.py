"""Which workers are alive, and what each serves."""

from functools import partial

import msgspec

from chordal_shared.ledger import ended_steps
from chordal_shared.ledger.keys import FIRST_LEDGER_FORMAT
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.offers import queue_for_step
from chordal_shared.model.requests import Request
from chordal_shared.policy import Policy

_FORGOTTEN_AT_ONCE = 100


class WorkerInfo(msgspec.Struct, frozen=True):
    """What a worker serves. `name` is its host and process id, and begins each of its slots' names."""

    name: str
    queues: tuple[str, ...]
    slots: int
    steps: tuple[str, ...]
    non_idempotent: tuple[str, ...]
    policy: Policy
    has_store: bool
    requires_signatures: bool = False
    trusted_keys: dict[str, bytes] = {}
    ledger_format: str = FIRST_LEDGER_FORMAT
    """The latest that it reads."""
    resources: Request | None = None
    """What its heavy steps are fitted into."""
    versions: dict[str, str] = {}
    """The version of each step that it was given."""

    @property
    def celery_name(self) -> str:
        host, _, process = self.name.partition(":")
        return f"chordal-{process}@{host}"

    @property
    def step_queues(self) -> set[str]:
        """The parts of its queues that it may serve, since it has a step or a version of one."""
        steps = [*((step, None) for step in self.steps), *self.versions.items()]
        return {queue_for_step(queue, step, version) for queue in self.queues for step, version in steps}

    def serves(self, queue: str) -> bool:
        return queue in self.queues or (queue.startswith(self.queues) and queue in self.step_queues)


def announce(ledger: Ledger, worker: WorkerInfo) -> None:
    """The worker's heartbeat, which holds for one lease. It also forgets workers that are long gone."""
    keys, now = ledger.keys, ledger.now()
    commands = [
        ("ZADD", keys.workers_seen, now + ledger.settings.lease, worker.name),
        ("HSETNX", keys.workers, worker.name, msgspec.json.encode(worker)),
        ("EXPIRE", keys.worker_steps(worker.name), ended_steps.KEPT_FOR),
        ("ZRANGEBYSCORE", keys.workers_seen, "-inf", now - 60, "LIMIT", 0, _FORGOTTEN_AT_ONCE),
    ]
    withdraw(ledger, *ledger.connection.batch(commands, may_be_lost=True)[-1])


def report_memory(ledger: Ledger, name: str, used: int) -> None:
    ledger.connection.call("HSET", ledger.keys.workers_memory, name, used, may_be_lost=True)


def memory_of(ledger: Ledger, names: list[str]) -> dict[str, int]:
    """The bytes that each worker used, with its slots and their children, when it last reported."""
    found = zip(names, ledger.fields(ledger.keys.workers_memory, names), strict=True)
    return {name: int(used) for name, used in found if used}


def withdraw(ledger: Ledger, *names: str) -> None:
    if names:
        keys = ledger.keys
        commands = [("ZREM", keys.workers_seen, *names), ("HDEL", keys.workers, *names)]
        commands.append(("HDEL", keys.workers_memory, *names))
        ledger.connection.batch(commands, may_be_lost=True)


def has_heartbeat(ledger: Ledger, name: str) -> bool:
    until = ledger.connection.call("ZSCORE", ledger.keys.workers_seen, name)
    return until is not None and float(until) > ledger.now()


def live_workers(ledger: Ledger) -> list[WorkerInfo]:
    call, keys = partial(ledger.connection.call, may_be_lost=True), ledger.keys
    names = call("ZRANGEBYSCORE", keys.workers_seen, ledger.now(), "+inf")
    texts = call("HMGET", keys.workers, *names) if names else []
    return [msgspec.json.decode(text, type=WorkerInfo) for text in texts if text]
