"""Starts the runs of schedules that are due. A run is created in the write that moves its schedule on."""

import logging
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from chordal.engine.admission import Admission, size_of
from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine
from chordal.engine.input_files import InputFiles
from chordal.engine.plans import decode_plan
from chordal.engine.submission import Submission, already_submitted, checked_inputs, create_run, identity_of
from chordal.evidence.reinstate import reinstate_if_stored
from chordal.maintenance.schedules.model import Firing, Schedule, ScheduleSpec
from chordal.maintenance.schedules.records import StoredSchedule
from chordal.maintenance.schedules.timetable import Timetable
from chordal.rules.ports import input_ports
from chordal_shared.errors import ChordalError
from chordal_shared.ledger import runs, streams
from chordal_shared.ledger.schedules import ScheduleChanged
from chordal_shared.ledger.write import PlanGone, Write
from chordal_shared.model.fields import HEAD, RESULT
from chordal_shared.model.records import Head

log = logging.getLogger("chordal.schedules")

GRACE = 60.0
"""How late a time may be before `missed="skip"` gives it up."""
WAS_PAUSED = "the schedule was paused"
ID_TAKEN = "CH-1007"
_ASK_AGAIN = 1.0
_KEPT_PLANS = 16


def inputs_at(spec: ScheduleSpec, prepared: Prepared, instant: int, files: InputFiles) -> dict[str, bytes]:
    times = time_inputs_at(spec, prepared, Timetable(spec.cron, spec.zone).moment(instant))
    return checked_inputs(prepared, {**files.due(spec.inputs), **times}, files)


def time_inputs_at(spec: ScheduleSpec, prepared: Prepared, moment: datetime) -> dict[str, Any]:
    ports = input_ports(prepared.plan.graphs[0])
    return {name: how.value(moment, ports.get(name)) for name, how in spec.time_inputs.items()}


def submission_at(schedule: Schedule, prepared: Prepared, instant: int, files: InputFiles) -> Submission:
    """The schedule's run for one time, which is the same whoever starts it."""
    spec, run_id = schedule.terms, schedule.run_id(instant)
    inputs, by = inputs_at(spec, prepared, instant, files), f"schedule {schedule.name}"
    identity = identity_of(prepared, inputs)
    head = Head(spec.workflow, prepared.packed.key, identity, run_id, by=by, group=spec.group or "")
    return Submission(run_id, prepared, inputs, head)


def prepared_for(engine: Engine, plan_key: str) -> Prepared:
    return Prepared(decode_plan(engine.plans.text(plan_key)), tuple(engine.plans.documents(plan_key)))


class ScheduleStarter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, engine.ledger
        engine.reinstate = reinstate_if_stored
        self._admission = Admission(engine.ledger)
        self._files = InputFiles(engine.store.intended)
        self._prepared = lru_cache(_KEPT_PLANS)(partial(prepared_for, engine))

    def fire(self, name: str) -> None:
        """Deals with at most one time. Any number of sweepers may try at once."""
        stored, now = StoredSchedule.read(self._ledger, name), self._ledger.now()
        schedule = stored.schedule
        if schedule and not schedule.paused and schedule.next is not None and schedule.next <= now:
            # PlanGone, because the schedule has just been removed.
            with suppress(ScheduleChanged, PlanGone):
                self._deal_with(stored, schedule, schedule.next, now)

    def _deal_with(self, stored: StoredSchedule, schedule: Schedule, due: int, now: float) -> None:
        spec = schedule.terms
        timetable = Timetable(spec.cron, spec.zone)
        wanted = _first_wanted(spec, timetable, due, now)
        gaps = tuple(gap for gap in schedule.gaps if due <= gap[1])
        schedule = replace(schedule, gaps=gaps)
        if gaps and gaps[0][0] < due:
            firing = Firing(due, "missed", why=WAS_PAUSED, before=timetable.after(gaps[0][1]))
            self._pass_over(stored, schedule, firing, firing.before)
        elif wanted != due:
            firing = Firing(due, "missed", why=schedule.problem or "nothing was sweeping", before=wanted)
            self._pass_over(stored, schedule, firing, wanted)
        elif spec.overlap == "allow" or not self._is_going(schedule.last_run):
            self._start_or_report(stored, schedule, due, timetable.after(due))
        elif spec.overlap == "skip":
            firing = Firing(due, "skipped", why=f"run {schedule.last_run} had not ended")
            self._pass_over(stored, schedule, firing, timetable.after(due))
        else:
            why = f"run {schedule.last_run} has not ended"
            self._ledger.apply_anyway(self._put_off(stored, schedule, why))

    def _start_or_report(
        self, stored: StoredSchedule, schedule: Schedule, due: int, following: int | None
    ) -> None:
        run_id = schedule.run_id(due)
        try:
            self._start(stored, schedule.after(Firing(due, "started", run_id), following), due)
        except ChordalError as error:
            why = f"{error.code} {error.message}"
            if error.code == ID_TAKEN:
                self._pass_over(stored, schedule, Firing(due, "refused", why=why), following)
                return
            write = self._put_off(stored, schedule, why)
            if not (schedule.problem or "").startswith(error.code):
                log.warning("schedule %r cannot start run %s yet: %s", schedule.name, run_id, why)
                streams.add_notice(write, "schedule-refused", run_id, workflow=schedule.terms.workflow)
            self._ledger.apply_anyway(write)

    def _start(self, stored: StoredSchedule, moved_on: Schedule, due: int) -> None:
        run_id, prepared, inputs, head, *_ = submission_at(
            moved_on, self._prepared(moved_on.terms.plan), due, self._files
        )
        if already_submitted(self._engine, run_id, head.identity):
            stored.replace(write := self._ledger.write(), moved_on)
            self._ledger.apply_anyway(write)
            return
        self._admission.check(prepared, size_of(prepared, inputs))
        create_run(
            self._engine, run_id, prepared, inputs, head, lambda _, write: stored.replace(write, moved_on)
        )

    def _pass_over(self, stored: StoredSchedule, old: Schedule, firing: Firing, then: int | None) -> None:
        run_id = old.run_id(firing.time)
        stored.replace(write := self._ledger.write(), old.after(firing, then))
        streams.add_notice(write, f"schedule-{firing.outcome}", run_id, workflow=old.terms.workflow)
        self._ledger.apply_anyway(write)
        log.warning("schedule %r: run %s was %s: %s", old.name, run_id, firing.outcome, firing.why)

    def _put_off(self, stored: StoredSchedule, schedule: Schedule, why: str) -> Write:
        write = self._ledger.write()
        stored.replace(write, replace(schedule, problem=why), not_before=self._ledger.now() + _ASK_AGAIN)
        return write

    def _is_going(self, run_id: str | None) -> bool:
        if run_id is None:
            return False
        head, result = runs.fields(self._ledger, run_id, (HEAD, RESULT))
        return head is not None and result is None


def _first_wanted(spec: ScheduleSpec, timetable: Timetable, due: int, now: float) -> int | None:
    if spec.missed == "all":
        return due
    latest = timetable.latest(due, now)
    return timetable.after(now) if spec.missed == "skip" and now - latest > GRACE else latest
