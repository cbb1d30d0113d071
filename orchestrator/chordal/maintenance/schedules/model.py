"""What the ledger keeps of a schedule."""

import time
from datetime import datetime
from typing import Any, Literal

import msgspec

from chordal_shared.identities import digest
from chordal_shared.model.events import Given
from chordal_shared.model.plan import Port

Overlap = Literal["wait", "skip", "allow"]
Missed = Literal["latest", "skip", "all"]

KEPT_FIRINGS = 20
RUN_TIME = "%Y%m%dT%H%M%SZ"
"""How a run's id gives its time, which is in UTC."""


class ScheduledTime(msgspec.Struct, frozen=True):
    """An input that gets each firing's time in the schedule's zone: by `strftime`, or as suits its port."""

    format: str | None = None

    def value(self, moment: datetime, port: Port | None) -> Any:
        kind = port.type if port else None
        if self.format is not None:
            return moment.strftime(self.format)
        if kind in ("integer", "number"):
            return int(moment.timestamp())
        return (moment.date() if kind == "date" else moment).isoformat()


class ScheduleSpec(msgspec.Struct, frozen=True):
    """What a schedule was given. `plan` is the key of the stored plan."""

    cron: str
    zone: str
    workflow: str
    plan: str
    inputs: dict[str, Any]
    time_inputs: dict[str, ScheduledTime]
    overlap: Overlap
    missed: Missed
    group: str | None = None
    schemas: dict[str, dict[str, Any]] = {}
    """What a typed workflow's code says of its inputs, for the form that starts it by hand."""


class Firing(msgspec.Struct, frozen=True):
    """What became of a time. A `missed` one stands for all from `time` until just `before`."""

    time: int
    outcome: Literal["started", "skipped", "missed", "refused"]
    run: str | None = None
    why: str | None = None
    before: int | None = None


class Schedule(msgspec.Struct, frozen=True):
    """`next` is the earliest time not yet dealt with. If it has passed, `problem` says what is in its way."""

    name: str
    terms: ScheduleSpec
    by: Given
    next: int | None
    paused: bool = False
    problem: str | None = None
    last_run: str | None = None
    firings: tuple[Firing, ...] = ()
    paused_at: int | None = None
    owed: int | None = None
    """What `next` was when the schedule was paused."""
    gaps: tuple[tuple[int, int], ...] = ()
    """The start and end of each pause that lies after times which are still to be made up."""
    paused_by: Given = None
    by_hand: tuple[tuple[int, str], ...] = ()
    """The time and the id of each of the latest runs that people started."""

    @property
    def version(self) -> str:
        """It changes when a person changes the schedule, and not when the schedule fires."""
        return digest(msgspec.json.encode([self.terms, self.paused_at]))[-16:]

    def run_id(self, instant: int) -> str:
        return f"{self.name}-{time.strftime(RUN_TIME, time.gmtime(instant))}"

    def after(self, firing: Firing, following: int | None) -> "Schedule":
        return msgspec.structs.replace(
            self,
            next=following,
            problem=self.problem if firing.outcome == "missed" else None,
            last_run=firing.run or self.last_run,
            firings=(*self.firings, firing)[-KEPT_FIRINGS:],
        )
