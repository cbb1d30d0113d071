"""Works out which runs a schedule has for a span of past times, and which of them exist."""

import calendar
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta

import msgspec

from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine
from chordal.engine.input_files import InputFiles
from chordal.engine.submission import Submission, find_submitted
from chordal.history.listing import list_runs
from chordal.maintenance.schedules.firing import submission_at, time_inputs_at
from chordal.maintenance.schedules.model import RUN_TIME, Schedule
from chordal.maintenance.schedules.timetable import Timetable
from chordal_shared.errors import Refused

BAD_BACKFILL = "CH-1230"
MOST_TIMES = 20_000
_LOOKED_UP_AT_ONCE = 500
Bound = str | date | datetime


class BackfillRun(msgspec.Struct):
    """One of a backfill's times. `outcome` is None while it has no run."""

    time: datetime
    run: str
    existed: bool
    """Whether its run was there before this backfill."""
    outcome: str | None = None


def times_between(
    timetable: Timetable, start: Bound, end: Bound, now: float, most: int = MOST_TIMES
) -> list[int]:
    """The times that have come, from `start` to `end` inclusive. A date stands for the whole of its day."""
    first, last = _span(timetable, start, "from")[0], _span(timetable, end, "to")[1]
    if last < first:
        raise Refused(f"the backfill would end at {end}, before it begins at {start}", code=BAD_BACKFILL)
    times: list[int] = []
    instant = timetable.after(first - 1)
    while instant is not None and instant <= min(last, now):
        if len(times) == most:
            message = (
                f"there are more than {most:,} times from {start} to {end}; "
                f"backfill up to {timetable.local(times[-1]).isoformat()} first"
            )
            raise Refused(message, code=BAD_BACKFILL)
        times.append(instant)
        instant = timetable.after(instant)
    return times


def runs_at(
    engine: Engine, schedule: Schedule, prepared: Prepared, times: list[int]
) -> Iterator[tuple[int, BackfillRun]]:
    """A run that has the id exists, whatever workflow and inputs the schedule had when it was made."""
    timetable = Timetable(schedule.terms.cron, schedule.terms.zone)
    files = InputFiles(engine.store.intended).postponed()  # Only the ids matter here.
    moved = _under_earlier_times(engine, schedule, prepared, timetable) if times else {}
    for first in range(0, len(times), _LOOKED_UP_AT_ONCE):
        batch = times[first : first + _LOOKED_UP_AT_ONCE]
        submissions: list[Submission] = [
            submission_at(schedule, prepared, instant, files) for instant in batch
        ]
        for instant, one, found in zip(batch, submissions, find_submitted(engine, submissions), strict=True):
            other = (
                moved.get(_period(schedule, prepared, timetable, instant)) if moved and not found else None
            )
            yield instant, BackfillRun(timetable.local(instant), other or one.run_id, bool(found or other))


def _under_earlier_times(
    engine: Engine, schedule: Schedule, prepared: Prepared, timetable: Timetable
) -> dict[bytes, str]:
    """Its runs at times that it no longer has, by period: a day run at 06:00 is not run again for 18:00."""
    found, prefix = {}, f"{schedule.name}-"
    for listed in list_runs(engine.ledger, search=prefix) if schedule.terms.time_inputs else ():
        with suppress(ValueError):
            instant = calendar.timegm(time.strptime(listed.run.removeprefix(prefix), RUN_TIME))
            if listed.run == schedule.run_id(instant) and timetable.after(instant - 1) != instant:
                found[_period(schedule, prepared, timetable, instant)] = listed.run
    return found


def _period(schedule: Schedule, prepared: Prepared, timetable: Timetable, instant: int) -> bytes:
    return msgspec.json.encode(time_inputs_at(schedule.terms, prepared, timetable.moment(instant)))


def _span(timetable: Timetable, bound: Bound, option: str) -> tuple[int, int]:
    """The first and the last instant that a bound stands for."""
    try:
        given = _parsed(bound) if isinstance(bound, str) else bound
        if isinstance(given, datetime):
            both = [int(given.timestamp())] if given.tzinfo else timetable.readings(given)
            return min(both), max(both)
        return timetable.start_of(given), timetable.start_of(given + timedelta(days=1)) - 1
    except (ValueError, OverflowError, TypeError, AttributeError):
        message = (
            f"a backfill cannot go {option} {bound!r:.80}; "
            "give a date such as 2027-01-04, or a time such as 2027-01-04T06:30"
        )
        raise Refused(message, code=BAD_BACKFILL) from None


def _parsed(text: str) -> date | datetime:
    with suppress(ValueError):
        return date.fromisoformat(text.strip())
    return datetime.fromisoformat(text.strip())
