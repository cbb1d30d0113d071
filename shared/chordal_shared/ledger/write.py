"""Builds one atomic write for `write.lua`."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec

from chordal_shared.ledger.keys import Keys
from chordal_shared.model.offers import DeferredTask, Line, Offer
from chordal_shared.model.records import HEAD, tally_field

# Lua cannot unpack much more than 8,000 values.
_MOST_FIELDS = 2000
_MOST_WAKES = 4
LINGER_SECONDS = 0.05
_encode = msgspec.json.Encoder().encode


class Reply(msgspec.Struct, gc=False):
    """What `write.lua` answers. The fields after `epoch` are what its commands report."""

    now: int = 0
    writes: int = 0
    refused: str | None = None
    guard: int = 0
    epoch: int = 0
    chores: list[str] = []
    counts: list[tuple[str, int]] = []
    wakes: list[tuple[str, str]] = []
    due: list[str] = []
    taken: str | None = None
    asked_pool: bool = False
    is_idle_waiter: bool = msgspec.field(default=False, name="linger")
    linger = property(lambda self: self.is_idle_waiter)  # OLD


class Rejected(Exception):
    """A guard failed, and nothing was written."""


class Stale(Rejected):
    """Something that the rule read has changed."""


class RunGone(Rejected):
    """The run is not in Redis."""


class PlanGone(Rejected):
    """The plan is not in Redis."""


class AssignmentChanged(Rejected):
    """The slot does not hold what the writer believes it holds."""


class DeferredTaskGone(Rejected):
    """Somebody else has done the deferred task."""


class Restored(Rejected):
    """Redis went back to an earlier state, so nothing remembered of it holds."""


class Write:
    """Guards and commands. Outside the ledger, they are added through each concept's module."""

    __slots__ = ("_positions", "commands", "exemption", "guards", "keys", "lease_ms", "rejections")

    def __init__(self, keys: Keys, lease: float) -> None:
        self.keys = keys
        self.lease_ms = int(lease * 1000)
        self.guards: list[tuple[Any, ...]] = []
        self.rejections: list[tuple[type[Rejected], str]] = []
        self.commands: list[tuple[Any, ...]] = []
        self.exemption: tuple[int, str] | tuple[()] = ()
        """A key and a field. If the field is there, the write is made even when Redis is full."""
        self._positions: dict[str, int] = {}

    def key(self, name: str) -> int:
        """The key's position among the script's. The first two are the fleet's and the writer's."""
        return self._positions.setdefault(name, len(self._positions) + 3)

    @property
    def key_names(self) -> list[str]:
        return list(self._positions)

    def allow_when_full(self) -> None:
        """For a write that adds little, and leads to room being made."""
        self.exemption = 1, "id"  # The fleet always has one.

    def allow_when_full_if(self, key: str, field: str) -> None:
        self.exemption = self.key(key), field

    def command(self, name: str, key: str, *args: str | int) -> None:
        self.commands.append((name, self.key(key), *args))

    def require_same(self, key: str, values: Mapping[str, str], otherwise: type[Rejected] = Stale) -> None:
        """Requires that a hash has these values. An empty one stands for an absent field."""
        fields, expected = list(values), list(values.values())
        for start in range(0, len(fields), _MOST_FIELDS):
            end = start + _MOST_FIELDS
            self.guards.append(("same", self.key(key), fields[start:end], expected[start:end]))
            self.rejections.append((otherwise, ""))

    def require_field(self, key: str, field: str, present: bool, otherwise: type[Rejected]) -> None:
        self.guards.append(("has", self.key(key), field, int(present)))
        self.rejections.append((otherwise, field))

    def require_member(self, key: str, member: str, otherwise: type[Rejected], overdue: bool = False) -> None:
        """Requires that a sorted set has the member and, with `overdue`, that its time has come."""
        self.guards.append(("scored", self.key(key), member, int(overdue)))
        self.rejections.append((otherwise, member))

    def require_run(self, run_id: str) -> None:
        self.require_field(self.keys.run(run_id), HEAD, True, RunGone)

    def require_assignment(self, slot: str, held: bool) -> None:
        self.require_field(self.keys.assignments, slot, held, AssignmentChanged)

    def require_lapsed(self, slot: str) -> None:
        self.guards.append(("scored", self.key(self.keys.leases), slot, 1))
        self.rejections.append((AssignmentChanged, slot))

    def set_fields(self, key: str, values: Mapping[str, str]) -> None:
        """Sets fields of a hash. An empty value removes its field."""
        if not all(values.values()):
            self.command("HDEL", key, *(field for field, value in values.items() if not value))
            values = {field: value for field, value in values.items() if value}
        flat = list(chain.from_iterable(values.items()))
        for start in range(0, len(flat), 2 * _MOST_FIELDS):
            self.commands.append(("HSET", self.key(key), *flat[start : start + 2 * _MOST_FIELDS]))

    def schedule(self, key: str, seconds: float, member: str) -> None:
        """Puts the member in a sorted set, with the time that is `seconds` from now as its score."""
        self.commands.append(("at", self.key(key), min(int(seconds * 1000), 2**46), member))

    def log(self, run_id: str, actor: str, task: str | None, events: Sequence[object]) -> None:
        rest = _encode((actor, task, events))[1:].decode()
        self.commands.append(("log", self.key(self.keys.log(run_id)), rest))

    def append(self, run_id: str, list_field: str, value: str) -> None:
        key = self.keys.shared if list_field[0] == "!" else self.keys.run(run_id)
        self.commands.append(("append", self.key(key), list_field, value))

    def count(
        self, run_id: str, field: str, amount: int, threshold: int, chore: str, delay: float | None
    ) -> None:
        """Records `chore` if the count reaches `threshold`: as a follow-up, or a timer after `delay`."""
        run, timers = self.key(self.keys.run(run_id)), self.key(self.keys.timers)
        wait = self.lease_ms if delay is None else int(delay * 1000)
        self.commands.append(("count", run, field, amount, threshold, timers, chore, wait, delay is not None))

    def follow_up(self, run_id: str, chore: str) -> None:
        """The writer does it next; a sweeper does if a lease passes first."""
        run = self.key(self.keys.run(run_id)) if run_id else 0
        self.commands.append(("follow_up", run, self.key(self.keys.timers), chore, self.lease_ms))

    def do_chore(self, chore: DeferredTask, counted_in: str) -> None:
        self.guards.append(("scored", self.key(self.keys.timers), chore.entry, 0))
        self.rejections.append((DeferredTaskGone, chore.entry))
        self.command("ZREM", self.keys.timers, chore.entry)
        if chore.is_follow_up and counted_in:
            self.command("HINCRBY", self.keys.run(counted_in), tally_field("chores"), -1)

    def take_due(self, key: str, most: int, seconds: float) -> None:
        self.commands.append(("due", self.key(key), most, int(seconds * 1000)))

    def offer(self, offer: Offer) -> None:
        keys, line = self.keys, offer.line
        self.command("HSET", keys.offers, offer.id, _encode(offer).decode())
        self.command("SADD", keys.load(line.queue), *offer.load_members)
        self.schedule(keys.pool(line) if offer.pooled else keys.sent(line), 0, offer.id)

    def wake(self, line: Line) -> None:
        keys, key = self.keys, self.key
        self.command("SADD", keys.lines, line.name)
        pool, wakes = key(keys.pool(line)), key(keys.wakes(line))
        idle_waiter, wake_up = key(keys.idle_waiter(line.queue)), key(keys.wake_up(line.queue))
        self.commands.append(("wake", pool, wakes, idle_waiter, wake_up, line.name, _MOST_WAKES))

    def received(self, waiting_in: str, message_id: str, line: Line) -> None:
        self.commands.append(
            ("received", self.key(waiting_in), message_id, self.key(self.keys.passed), line.name)
        )

    def take(self, offer_id: str, line: Line, slot: str) -> None:
        self.received(self.keys.sent(line), offer_id, line)
        self.commands.append(("take", offer_id, *self._taking(line, slot)))

    def take_pooled(self, line: Line, slot: str) -> None:
        self.commands.append(("take_pooled", self.key(self.keys.pool(line)), *self._taking(line, slot)))

    def linger(self, line: Line, queues: tuple[str, ...]) -> None:
        idle_waiter, wake_up = (
            self.key(self.keys.idle_waiter(line.queue)),
            self.key(self.keys.wake_up(line.queue)),
        )
        messages = [self.key(name) for name in self.keys.all_messages(queues)]
        self.commands.append(
            ("become_idle_waiter", idle_waiter, wake_up, line.name, int(LINGER_SECONDS * 1000), *messages)
        )

    def hold(self, slot: str, offer: Offer, *, first: bool) -> None:
        self.command("HSET", self.keys.assignments, slot, _encode(offer).decode())
        if first:
            self.schedule(self.keys.leases, self.lease_ms / 1000, slot)
            self.command("SADD", self.keys.load(offer.line.queue), slot)

    def release(self, slot: str, queue: str) -> None:
        self.command("HDEL", self.keys.assignments, slot)
        self.command("ZREM", self.keys.leases, slot)
        self.command("SREM", self.keys.load(queue), slot)

    def _taking(self, line: Line, slot: str) -> tuple[Any, ...]:
        keys, key = self.keys, self.key
        return (
            key(keys.offers),
            key(keys.assignments),
            key(keys.leases),
            key(keys.load(line.queue)),
            slot,
            self.lease_ms,
        )
