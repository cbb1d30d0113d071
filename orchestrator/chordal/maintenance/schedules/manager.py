"""Adds, lists, pauses and removes schedules."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine, Rule
from chordal.engine.input_files import InputFiles
from chordal.history import audit
from chordal.history.unreadable import warn
from chordal.maintenance.schedules.firing import WAS_PAUSED, inputs_at, prepared_for, time_inputs_at
from chordal.maintenance.schedules.model import (
    KEPT_FIRINGS,
    Firing,
    Missed,
    Overlap,
    Schedule,
    ScheduledTime,
    ScheduleSpec,
)
from chordal.maintenance.schedules.records import StoredSchedule
from chordal.maintenance.schedules.timetable import BAD_SCHEDULE, Timetable
from chordal_shared.errors import NotFound, Refused
from chordal_shared.identities import check_group
from chordal_shared.ledger import plans, schedules, streams
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.schedules import ScheduleChanged
from chordal_shared.ledger.upgrading import NotUpgraded, require_upgraded, upgrade
from chordal_shared.ledger.write import PlanGone, Write

MOST_INPUT_BYTES = 256 * 1024
_NAME = re.compile(r"\w[\w.-]{0,99}")
_CODE = "%[-_0^#:]?[EO]?[aAbBcCdDeFfgGhHIjklmMpPrRsSTuUVwWxXyYzZ]"
_TIME_FORMAT = re.compile(f"(?:[^%]|%[%nt])*{_CODE}(?:[^%]|%[%nt]|{_CODE})*")


def checked_spec(
    prepared: Prepared,
    files: InputFiles,
    cron: str,
    zone: str,
    inputs: Mapping[str, Any],
    overlap: Overlap,
    missed: Missed | None,
    group: str | None = None,
) -> ScheduleSpec:
    times = {name: value for name, value in inputs.items() if isinstance(value, ScheduledTime)}
    if missed is None:
        # A run that is told its time handles its own period, so none may be left out.
        missed = "all" if times and overlap != "skip" else "latest"
    for name, value, kind in (("overlap", overlap, Overlap), ("missed", missed, Missed)):
        if value not in get_args(kind):
            raise Refused(f"{name} is {value!r}; give one of {', '.join(get_args(kind))}", code=BAD_SCHEDULE)
    if (overlap, missed) == ("skip", "all"):
        raise Refused("overlap 'skip' would drop the runs that missed 'all' makes up", code=BAD_SCHEDULE)
    for name, time in times.items():
        if time.format is not None and not (
            time.format.isprintable() and _TIME_FORMAT.fullmatch(time.format)
        ):
            message = (
                f"input {name!r}: the format {time.format!r:.100} must be printable text "
                "with one or more of strftime's codes, such as %Y-%m-%d"
            )
            raise Refused(message, code=BAD_SCHEDULE)
    workflow, group = prepared.plan.graphs[0].id, None if group is None else check_group(group)
    spec = ScheduleSpec(
        cron, zone, workflow, prepared.packed.key, dict(inputs), times, overlap, missed, group
    )
    first = inputs_at(spec, prepared, 10**9, files.postponed())
    texts = {name: text for name, text in first.items() if name not in times}
    if (size := sum(map(len, texts.values()))) > MOST_INPUT_BYTES:
        message = f"the inputs take {size:,} bytes, and a schedule keeps at most {MOST_INPUT_BYTES:,}"
        raise Refused(message, code=BAD_SCHEDULE)
    spec = replace(spec, inputs={name: msgspec.json.decode(text) for name, text in texts.items()})
    if prepared.types is None:
        return spec
    from chordal.authoring.typed.input_schemas import schemas_of

    return replace(spec, schemas=schemas_of(prepared.types.interface))


def add(
    engine: Engine,
    name: str,
    prepared: Prepared,
    spec: ScheduleSpec,
    by: str,
    *,
    overwrite: bool,
    keep_missed: bool = False,
) -> Schedule:
    """Stores a schedule. With `keep_missed`, one with time inputs keeps its rule for missed times."""
    ledger = engine.ledger
    _check_name(name)
    fresh = Schedule(name, spec, by, _first_time(ledger, spec))
    while True:
        stored, write = StoredSchedule.read(ledger, name), ledger.write()
        old = stored.schedule
        if old and keep_missed and old.terms.time_inputs and spec.time_inputs and spec.overlap != "skip":
            spec = replace(spec, missed=old.terms.missed)
        if old is not None and old.terms == spec:
            return old
        if old is not None and not overwrite and replace(old.terms, schemas=spec.schemas) != spec:
            raise Refused(
                f"schedule {name!r} exists with other terms; use replace to change it", code="CH-1061"
            )
        new = fresh if old is None else _succeeding(old, replace(fresh, terms=spec), prepared, ledger.now())
        require_upgraded(write)
        stored.replace(write, new)
        if old is None or old.terms.plan != spec.plan:
            plans.pin(write, spec.plan)  # Or sealing its last run would remove the plan.
            if old is not None:
                plans.unpin(ledger, write, old.terms.plan, ScheduleChanged)
        audit.record(write, "schedule add", by, name=name)
        try:
            ledger.apply_anyway(write)
            return new
        except ScheduleChanged:
            continue
        except NotUpgraded:
            upgrade(ledger)
        except PlanGone:
            engine.plans.upload(prepared.packed)


def listed(ledger: Ledger) -> list[Schedule]:
    found = []
    for name, text in sorted(schedules.read_all(ledger).items()):
        try:
            found.append(msgspec.json.decode(text, type=Schedule))
        except msgspec.DecodeError as error:
            warn(f"schedule {name!r} cannot be read: {error}")
    return found


def named(ledger: Ledger, name: str) -> Schedule:
    _check_name(name)
    return as_seen(StoredSchedule.read(ledger, name), None)


def remove(ledger: Ledger, name: str, by: str, version: str | None = None) -> None:
    def removed(old: Schedule, write: Write) -> None:
        plans.unpin(ledger, write, old.terms.plan, ScheduleChanged)

    _change(ledger, name, "remove", by, version, removed)


def pause(ledger: Ledger, name: str, by: str, version: str | None = None) -> None:
    def paused(old: Schedule, _: Write) -> Schedule:
        if old.paused:
            return old
        return replace(
            old,
            paused=True,
            next=None,
            problem=None,
            owed=old.next,
            paused_at=int(ledger.now()),
            paused_by=by,
        )

    _change(ledger, name, "pause", by, version, paused)


def resume(ledger: Ledger, name: str, by: str, version: str | None = None) -> None:
    """The times that passed meanwhile are not made up. With `all`, those that were due before are."""

    def resumed(old: Schedule, write: Write) -> Schedule:
        if not old.paused:
            return old
        first = _first_time(ledger, old.terms)
        new = replace(old, paused=False, next=first, owed=None, paused_at=None, paused_by=None)
        if old.owed is None or old.paused_at is None or old.owed > old.paused_at:
            return replace(new, next=max(old.owed or first, first))
        if old.terms.missed == "all":
            return replace(new, next=old.owed, gaps=(*old.gaps, (old.paused_at, int(ledger.now()))))
        streams.add_notice(write, "schedule-missed", old.run_id(old.owed), workflow=old.terms.workflow)
        return new.after(Firing(old.owed, "missed", why=WAS_PAUSED, before=first), first)

    _change(ledger, name, "resume", by, version, resumed)


def with_times(engine: Engine, old: Schedule, cron: str, zone: str, by: str) -> Schedule:
    """The schedule as it would be with another expression or zone."""
    ledger, spec = engine.ledger, replace(old.terms, cron=cron.strip(), zone=zone.strip())
    new = Schedule(old.name, spec, by, _first_time(ledger, spec))
    return _succeeding(old, new, prepared_for(engine, spec.plan), ledger.now())


def change_times(engine: Engine, name: str, cron: str, zone: str, by: str, version: str | None) -> None:
    _change(
        engine.ledger, name, "change", by, version, lambda old, _: with_times(engine, old, cron, zone, by)
    )


def noting_run(stored: StoredSchedule, run_id: str, by: str, now: float) -> Rule[None]:
    """The rule that notes a run which a person starts. Its write holds only if the schedule is as it was."""
    old = as_seen(stored, None)

    def note(_: object, write: Write) -> None:
        stored.replace(write, replace(old, by_hand=(*old.by_hand, (int(now), run_id))[-KEPT_FIRINGS:]))
        audit.record(write, "schedule start", by, name=old.name, run=run_id)

    return note


def as_seen(stored: StoredSchedule, version: str | None) -> Schedule:
    """Raises `NotFound` if there is no such schedule, and `Refused` if it is not of that version."""
    if (schedule := stored.schedule) is None:
        raise NotFound(f"there is no schedule {stored.name!r:.120}")
    require_version(schedule, version)
    return schedule


def require_version(schedule: Schedule, version: str | None) -> None:
    if version not in (None, schedule.version):
        now = f" and is now paused by {schedule.paused_by}" if schedule.paused_by else ""
        message = f"schedule {schedule.name!r} has changed since it was shown{now}, so nothing was done"
        raise Refused(message, code="CH-5065")


def _change(
    ledger: Ledger,
    name: str,
    action: str,
    by: str,
    version: str | None,
    change: Callable[[Schedule, Write], Schedule | None],
) -> None:
    _check_name(name)
    while True:
        stored, write = StoredSchedule.read(ledger, name), ledger.write()
        old = as_seen(stored, version)
        if (new := change(old, write)) == old:
            return
        stored.replace(write, new)
        audit.record(write, f"schedule {action}", by, name=name)
        with suppress(ScheduleChanged):
            ledger.apply_anyway(write)
            return


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        message = f"schedule name {name!r:.120} must be 1 to 100 letters, digits, '_', '.' or '-'"
        raise Refused(message, code=BAD_SCHEDULE)


def _succeeding(old: Schedule, new: Schedule, prepared: Prepared, now: float) -> Schedule:
    """A time that is due stays due. New times take up where the old ones left off."""
    following = old.owed if old.paused else old.next
    if (old.terms.cron, old.terms.zone) != (new.terms.cron, new.terms.zone):
        following = _taking_up(old, following, new.terms, prepared, now) if following else new.next
    return replace(old, terms=new.terms, by=new.by, **{"owed" if old.paused else "next": following})


def _taking_up(old: Schedule, due: int, new: ScheduleSpec, prepared: Prepared, now: float) -> int | None:
    """The first new time. Moving a daily run to another hour neither repeats a day nor leaves one out."""
    before, after = Timetable(old.terms.cron, old.terms.zone), Timetable(new.cron, new.zone)
    first = after.after(min(now, due - 1) if new.missed == "all" else now)
    if first is None or not new.time_inputs:
        return first

    def period(timetable: Timetable, instant: int | None) -> object:
        return instant and time_inputs_at(new, prepared, timetable.moment(instant))

    second, wanted = after.after(first), period(before, due)
    done = period(before, next((firing.time for firing in reversed(old.firings) if firing.run), None))
    if period(after, first) == period(after, second):
        return first
    if done == period(after, first):
        return second
    earlier = after.before(first)
    return earlier if period(after, earlier) == wanted != done else first


def _first_time(ledger: Ledger, spec: ScheduleSpec) -> int:
    first = Timetable(spec.cron, spec.zone).after(ledger.now())
    if first is None:
        raise Refused(f"cron expression {spec.cron!r} names no time that will come", code=BAD_SCHEDULE)
    return first
