"""Builds one atomic write for `write.lua`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, count, islice
from typing import Any

import msgspec

from chordal_shared.ledger.keys import Keys
from chordal_shared.ledger.terms import Term

# Lua cannot unpack much more than 8,000 values.
_MOST_FIELDS = 2000


class Reply(msgspec.Struct, gc=False):
    """What `write.lua` answers to one write. The fields after `epoch` are what its commands report."""

    now: int = 0
    writes: int = 0
    refused: str | None = None
    guard: int = 0
    error: str = ""
    term: str = ""
    epoch: int = 0
    follow_ups: list[str] = msgspec.field(default_factory=list, name="chores")
    counts: list[tuple[str, int]] = []
    learnt: list[tuple[str, str]] = []
    """Fields that Redis itself has changed or read, with their texts."""
    wakes: list[tuple[str, str]] = []
    due: list[str] = []
    taken: list[tuple[str, str]] = []
    is_first_copy: bool = False
    """For an offer's own message: whether no copy of it has come before."""
    asked_pool: bool = False
    is_idle_waiter: bool = msgspec.field(default=False, name="linger")


class Rejected(Exception):
    """A guard failed, and nothing was written."""


class Stale(Rejected):
    """Something that the rule read has changed."""


class PrimaryChanged(Rejected):
    """The rule read from an earlier primary, which may have had writes that this one never got."""


class Misjudged(Stale):
    """Something that the rule guessed at is not as it guessed."""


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

    __slots__ = (
        *("commands", "epoch", "exemption", "guards", "key", "keys", "lease_ms", "positions", "rejections"),
        *("term", "waits_for"),
    )

    def __init__(self, keys: Keys, lease: float) -> None:
        self.keys = keys
        self.lease_ms = int(lease * 1000)
        self.epoch: int | None = None
        """The epoch under which its writer read, if that may be an earlier one than the process now knows."""
        self.term: Term | None = None
        """Likewise the term."""
        self.waits_for: tuple[Any, ...] = ()
        """A blocking command to send first. Redis applies the write the moment that it returns."""
        self.guards: list[tuple[Any, ...]] = []
        self.rejections: list[tuple[type[Rejected], str]] = []
        self.commands: list[tuple[Any, ...]] = []
        self.exemption: tuple[int, str] | tuple[()] = ()
        """A key and a field. If the field is there, the write is made even when Redis is full."""
        self.positions: dict[str, int] = defaultdict(count(3).__next__)
        self.key = self.positions.__getitem__
        """Gives a key's position among the write's. The first two are the fleet's and the writer's."""

    @property
    def changes_anything(self) -> bool:
        return bool(self.commands)

    def allow_when_full(self) -> None:
        """For a write that adds little, and leads to room being made."""
        self.exemption = 1, "id"  # The fleet always has one.

    def allow_when_full_if(self, key: str, field: str) -> None:
        self.exemption = self.key(key), field

    def command(self, name: str, key: str, *args: str | int) -> None:
        self.commands.append((name, self.key(key), *args))

    def require_same(self, key: str, values: Mapping[str, str], otherwise: type[Rejected] = Stale) -> None:
        """Requires that a hash has these values. An empty one stands for an absent field."""
        for part in (values,) if len(values) <= _MOST_FIELDS else _parts(values):
            if part:
                self.guards.append(("same", self.key(key), [*part], [*part.values()]))
                self.rejections.append((otherwise, ""))

    def require_field(self, key: str, field: str, present: bool, otherwise: type[Rejected]) -> None:
        self.guards.append(("has", self.key(key), field, int(present)))
        self.rejections.append((otherwise, field))

    def require_no_key(self, key: str, otherwise: type[Rejected]) -> None:
        self.guards.append(("absent", self.key(key)))
        self.rejections.append((otherwise, ""))

    def require_member(self, key: str, member: str, otherwise: type[Rejected], overdue: bool = False) -> None:
        """Requires that a sorted set has the member and, with `overdue`, that its time has come."""
        self.guards.append(("scored", self.key(key), member, int(overdue)))
        self.rejections.append((otherwise, member))

    def set_fields(self, key: str, values: Mapping[str, str]) -> None:
        """Sets fields of a hash. An empty value removes its field."""
        if not all(values.values()):
            self.command("HDEL", key, *(field for field, value in values.items() if not value))
            values = {field: value for field, value in values.items() if value}
        for part in (values,) if len(values) <= _MOST_FIELDS else _parts(values):
            if part:
                self.commands.append(("HSET", self.key(key), *chain.from_iterable(part.items())))

    def schedule(self, key: str, seconds: float, *members: str) -> None:
        """Puts the members in a sorted set, with the time that is `seconds` from now as their score."""
        self.commands.append(("at", self.key(key), min(int(seconds * 1000), 2**46), members))

    def unschedule(self, key: str, *members: str) -> None:
        self.commands.append(("unschedule", self.key(key), members))

    def take_due(self, key: str, most: int, seconds: float) -> None:
        """Has the reply list a sorted set's due members, and puts them off for `seconds`."""
        self.commands.append(("due", self.key(key), most, int(seconds * 1000)))


def _parts(values: Mapping[str, str]) -> Iterator[dict[str, str]]:
    items = iter(values.items())
    while part := dict(islice(items, _MOST_FIELDS)):
        yield part
