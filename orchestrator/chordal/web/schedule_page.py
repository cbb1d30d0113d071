"""What the pages say of schedules. Times are given as text, in the schedule's own zone."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from chordal.history.listing import Listed, describe_runs
from chordal.maintenance.schedules.model import Schedule
from chordal.maintenance.schedules.timetable import Timetable
from chordal.web.start_form import as_shown
from chordal_shared.ledger.ledger import Ledger

_LATE_AFTER = 5.0
_COMING = 5
_RECENT_IN_A_ROW = 8
_LONGEST_VALUE = 4000


def state_of(schedule: Schedule, now: float) -> str:
    if schedule.paused:
        return "paused"
    return "late" if schedule.problem or (schedule.next or now) < now - _LATE_AFTER else "active"


def rows(
    ledger: Ledger, schedules: Sequence[Schedule], recent: int = _RECENT_IN_A_ROW
) -> list[dict[str, Any]]:
    """Describes each schedule, with that many of its latest times and runs."""
    now, histories = ledger.now(), [_history(schedule)[:recent] for schedule in schedules]
    started = {each["run"]: each["at"] for history in histories for each in history if each["run"]}
    runs = {listed.run: listed for listed in describe_runs(ledger, started)}
    return [_row(one, history, runs, now) for one, history in zip(schedules, histories, strict=True)]


def details(ledger: Ledger, schedule: Schedule) -> dict[str, Any]:
    terms, (row,) = schedule.terms, rows(ledger, [schedule], recent=100)
    inputs = {name: as_shown(value)[:_LONGEST_VALUE] for name, value in terms.inputs.items()}
    return {
        **row,
        **timing(schedule, ledger.now()),
        **{name: getattr(terms, name) for name in ("overlap", "missed", "group")},
        "by": schedule.by,
        "paused_by": schedule.paused_by,
        "inputs": inputs,
        "time_inputs": {name: time.format for name, time in terms.time_inputs.items()},
    }


def timing(schedule: Schedule, now: float, count: int = _COMING) -> dict[str, Any]:
    """Its times in words, and the next few of them."""
    timetable = Timetable(schedule.terms.cron, schedule.terms.zone)

    def from_next() -> Iterator[int]:
        instant = schedule.next
        while instant is not None:
            yield instant
            instant = timetable.after(instant)

    coming = [{"time": as_time(timetable, at), "in": at - now} for at in islice(from_next(), count)]
    return {"timing": timetable.in_words(), "coming": coming}


def as_time(timetable: Timetable, instant: float) -> str:
    local = timetable.local(instant)
    return f"{local:%a} {local.day} {local:%b %Y, %H:%M}" + (f":{local:%S}" if local.second else "")


def _history(schedule: Schedule) -> list[dict[str, Any]]:
    fired = (
        {"at": each.time, "run": each.run, "outcome": each.outcome, "why": each.why, "before": each.before}
        for each in schedule.firings
    )
    by_hand = ({"at": at, "run": run, "by_hand": True} for at, run in schedule.by_hand)
    both: list[dict[str, Any]] = [*fired, *by_hand]
    return sorted(both, key=lambda each: each["at"])[::-1]


def _row(
    schedule: Schedule, history: list[dict[str, Any]], runs: dict[str, Listed], now: float
) -> dict[str, Any]:
    terms, state = schedule.terms, state_of(schedule, now)
    timetable = Timetable(terms.cron, terms.zone)

    def described(entry: dict[str, Any]) -> dict[str, Any]:
        listed, before = runs.get(entry["run"]), entry.get("before")
        span = f", as was every time before {as_time(timetable, before)}" if before else ""
        if listed:
            outcome, note = (
                listed.outcome,
                f"started by {listed.by}" if "by_hand" in entry else listed.problem,
            )
        elif entry["run"]:
            outcome, note = "removed", "this run is no longer kept"
        else:
            outcome, note = entry["outcome"], f"{entry['outcome']}{span}: {entry['why']}"
        return {
            "time": as_time(timetable, entry["at"]),
            "run": listed and listed.run,
            "outcome": outcome,
            "failed_items": listed.failed_items if listed else 0,
            "note": note,
        }

    return {
        "name": schedule.name,
        "version": schedule.version,
        "state": state,
        "problem": schedule.problem
        or ("no worker or reconciler has started it" if state == "late" else None),
        **{name: getattr(terms, name) for name in ("workflow", "cron", "zone")},
        **timing(schedule, now, 1),
        "recent": list(map(described, history)),
    }
