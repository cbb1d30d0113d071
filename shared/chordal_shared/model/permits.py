"""The records of fleet-wide limits, which `ledger/allowances.lua` keeps and the rules ask it to change."""

import math
from typing import Any, Literal

import msgspec

from chordal_shared.model.records import Record


class Terms(Record, frozen=True):
    """A limit's numbers. Each permit carries its own, since two documents may differ in them."""

    name: str
    concurrency: int | None = None
    rate: int | None = None
    per: float = 1.0


class Permit(Record, frozen=True):
    """An operation's share of an allowance. The ledger adds where it waits, and when it was counted."""

    run: str
    operation: str
    terms: Terms
    weight: int = 1
    """How much of the rate it takes."""
    stage: Literal["waiting", "granted", "counted"] = "waiting"
    urgent: bool = False
    """A slot has come for the operation already, so it goes to the front and is not forfeited."""


class Allowance(Record, frozen=True):
    """How much of one limit is in use at one value of its key. It is removed once that is nothing."""

    held: float = 0
    uncounted: float = 0
    """The weight of the permits whose steps may start at any moment."""
    spent: tuple[tuple[float, float], ...] = ()
    """How much weight ceases to count against the rate at each time, soonest first."""
    paused_until: float = 0.0
    waiting: float = 0
    """How many permits wait for it."""

    @property
    def used(self) -> float:
        """How much counts against the rate, at most."""
        return self.uncounted + sum(weight for _, weight in self.spent)


class AllowanceChange(msgspec.Struct, gc=False):
    """What one write does to an allowance, and what must be true of the allowance beforehand."""

    actions: list[tuple[Any, ...]] = []
    """In order, each as `allowances.lua` describes it."""
    held: int = 0
    """How many more permits are held after the actions so far."""
    used: int = 0
    has_waiters: bool = False
    paused_for: float = 0.0
    most_held: float = math.inf
    most_used: float = math.inf
    """If either of these two is finite, nobody may be waiting, and there may be no pause."""
    must_be_unpaused: bool = False
