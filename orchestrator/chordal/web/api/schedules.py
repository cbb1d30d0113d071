"""Shows and changes schedules, and starts their workflows.

A change may name the `version` of the schedule that it was made against.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from chordal.client.backfill import Backfill
from chordal.client.client import Client
from chordal.client.submitting import new_submission, submit_each
from chordal.maintenance.schedules import manager
from chordal.maintenance.schedules.firing import ID_TAKEN, prepared_for
from chordal.maintenance.schedules.model import Schedule
from chordal.maintenance.schedules.records import StoredSchedule
from chordal.maintenance.schedules.timetable import Timetable
from chordal.web import schedule_page
from chordal.web.api.shapes import Changed, Offset, PageSize, changed, page_of
from chordal.web.endpoints import ApiRequest, endpoint
from chordal.web.roles import Role
from chordal.web.start_form import StartForm
from chordal_shared.errors import NotFound
from chordal_shared.ledger.schedules import ScheduleChanged
from chordal_shared.ledger.write import PlanGone

_MOST_BACKFILL_TIMES = 1000
_ORDERS: dict[str, Callable[[Schedule], Any]] = {
    "name": lambda each: each.name.lower(),
    "workflow": lambda each: each.terms.workflow.lower(),
    "next": lambda each: each.next or float("inf"),
}


class ScheduleChange(TypedDict):
    schedule: str


@endpoint("GET", "/schedules", Role.VIEWER, internal=True)
def schedules(
    request: ApiRequest,
    search: str = "",
    state: Literal["", "active", "late", "paused"] = "",
    sort: Literal["name", "-name", "workflow", "-workflow", "next", "-next"] = "name",
    start: Offset = 0,
    limit: PageSize = 50,
) -> Any:
    """Lists the schedules, with their next times and latest runs."""
    ledger, words = request.client.engine.ledger, search.casefold().split()
    now = ledger.now()
    found = [
        each
        for each in manager.listed(ledger)
        if state in ("", schedule_page.state_of(each, now))
        and all(word in f"{each.name} {each.terms.workflow}".casefold() for word in words)
    ]
    found.sort(key=_ORDERS[sort.lstrip("-")], reverse=sort.startswith("-"))
    page = page_of("schedules", found, start, limit)
    return {**page, "schedules": schedule_page.rows(ledger, page["schedules"]), "total": len(found)}


@endpoint("GET", "/schedules/details", Role.VIEWER, internal=True)
def schedule_details(request: ApiRequest, name: str) -> Any:
    """Describes one schedule."""
    ledger = request.client.engine.ledger
    return schedule_page.details(ledger, manager.named(ledger, name))


@endpoint("POST", "/schedules/pause", Role.OPERATOR)
def pause_schedule(request: ApiRequest, name: str, version: str | None = None) -> ScheduleChange:
    """Starts no more of a schedule's runs."""
    manager.pause(request.client.engine.ledger, name, request.client.by, version)
    return {"schedule": name}


@endpoint("POST", "/schedules/resume", Role.OPERATOR)
def resume_schedule(request: ApiRequest, name: str, version: str | None = None) -> ScheduleChange:
    """Lets a paused schedule go on from its next time."""
    manager.resume(request.client.engine.ledger, name, request.client.by, version)
    return {"schedule": name}


@endpoint("POST", "/schedules/remove", Role.ADMIN)
def remove_schedule(request: ApiRequest, name: str, version: str | None = None) -> ScheduleChange:
    """Removes a schedule. The runs that it started carry on."""
    manager.remove(request.client.engine.ledger, name, request.client.by, version)
    return {"schedule": name}


@endpoint("GET", "/schedules/times", Role.VIEWER, internal=True)
def schedule_times(request: ApiRequest, name: str, cron: str = "", zone: str = "") -> Any:
    """Says when a schedule would run with another expression or zone."""
    engine = request.client.engine
    would_be = manager.with_times(engine, manager.named(engine.ledger, name), cron, zone, request.client.by)
    return schedule_page.timing(would_be, engine.ledger.now())


@endpoint("POST", "/schedules/times", Role.ADMIN)
def change_schedule_times(
    request: ApiRequest, name: str, cron: str, zone: str, version: str | None = None
) -> ScheduleChange:
    """Gives a schedule another expression or zone. The new times take over where the old ones left off."""
    manager.change_times(request.client.engine, name, cron, zone, request.client.by, version)
    return {"schedule": name}


@endpoint("GET", "/schedules/start", Role.VIEWER, internal=True)
def schedule_form(request: ApiRequest, name: str) -> Any:
    """Gives the fields of the form that starts a schedule's workflow."""
    engine = request.client.engine
    schedule = manager.named(engine.ledger, name)
    form = StartForm(
        schedule.terms, prepared_for(engine, schedule.terms.plan), request.role, engine.ledger.now()
    )
    return {"version": schedule.version, "fields": form.fields()}


@endpoint("POST", "/schedules/start", Role.OPERATOR)
def start_schedule(
    request: ApiRequest,
    name: str,
    key: Annotated[str, Field(pattern="^[A-Za-z0-9_-]{1,64}$")],
    texts: Mapping[str, str] = {},
    json_texts: Mapping[str, str] = {},
    version: str | None = None,
) -> Changed:
    """Starts a schedule's workflow now, with some inputs changed. Each `key` starts at most one run."""
    client, run_id, callers_files = request.client, f"{name}-manual-{key}", request.client.files
    engine = _reading_files(client).engine
    while True:
        with suppress(NotFound):
            return changed(client.run(run_id), first=False)
        stored = StoredSchedule.read(engine.ledger, name)
        terms, now = manager.as_seen(stored, version).terms, engine.ledger.now()
        prepared = prepared_for(engine, terms.plan)
        inputs = StartForm(terms, prepared, request.role, now).read(texts, json_texts, callers_files)
        submission = new_submission(client, prepared, inputs, run_id, group=terms.group)
        noting = manager.noting_run(stored, run_id, client.by, now)
        error = submit_each(client, [submission._replace(first=noting)])[0]
        if error is None:
            return changed(client.run(run_id), first=True)
        if not isinstance(error, ScheduleChanged | PlanGone) and getattr(error, "code", None) != ID_TAKEN:
            raise error


@endpoint("GET", "/schedules/backfill", Role.VIEWER, internal=True)
def backfill_forecast(request: ApiRequest, name: str, start: str = "", end: str = "") -> Any:
    """Lists a schedule's past times in a span, and the run of each that has one."""
    return _listed(Backfill(request.client, name, start, end, 1, most=_MOST_BACKFILL_TIMES))


@endpoint("POST", "/schedules/backfill", Role.OPERATOR, internal=True)
def backfill_schedule(
    request: ApiRequest, name: str, start: str, end: str, version: str, max_active: int = 1
) -> Any:
    """Starts as many of a span's missing runs as `max_active` has room for. Repeating it carries on."""
    work = Backfill(_reading_files(request.client), name, start, end, max_active, most=_MOST_BACKFILL_TIMES)
    manager.require_version(work.schedule, version)
    work.advance()
    return _listed(work)


def _reading_files(client: Client) -> Client:
    """Lets this request's client read the files that a schedule names, which no caller has chosen."""
    client.files = client.files.for_schedules
    return client


def _listed(work: Backfill) -> Any:
    timetable = Timetable(work.schedule.terms.cron, work.schedule.terms.zone)
    runs = [
        {
            "at": each.time.isoformat(),
            "time": schedule_page.as_time(timetable, each.time.timestamp()),
            "run": each.run,
            "outcome": each.outcome,
        }
        for each in work.runs
    ]
    return {"version": work.schedule.version, "runs": runs}
