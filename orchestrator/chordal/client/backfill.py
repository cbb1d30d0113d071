"""Starts a schedule's runs for past times, a few at once.

A backfill keeps no record of its own. The runs say what has been done, so repeating it carries it on.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from chordal.client.session import Session
from chordal.client.status import statuses_at_rest
from chordal.client.submitting import submit_each
from chordal.client.watching import Watch
from chordal.history import audit
from chordal.history.sealed.summary import readable_summaries
from chordal.maintenance.schedules import manager
from chordal.maintenance.schedules.backfill import (
    BAD_BACKFILL,
    MOST_TIMES,
    BackfillRun,
    Bound,
    runs_at,
    times_between,
)
from chordal.maintenance.schedules.firing import ID_TAKEN, prepared_for, submission_at
from chordal.maintenance.schedules.timetable import Timetable
from chordal_shared.errors import ChordalError, Refused
from chordal_shared.model.lifecycle import ENDED

_BATCH = 500


class Backfill:
    """`runs` has every time in the span, oldest first, and is kept up to date by `carry_out`."""

    def __init__(
        self,
        session: Session,
        name: str,
        start: Bound,
        end: Bound,
        max_active: int,
        *,
        most: int = MOST_TIMES,
    ) -> None:
        if type(max_active) is not int or max_active < 1:
            raise Refused(f"max_active is a whole number from 1 up, not {max_active!r}", code=BAD_BACKFILL)
        self._session, self._engine, self._max_active = session, session.engine, max_active
        self.schedule = schedule = manager.named(session.engine.ledger, name)
        self._prepared = prepared_for(session.engine, schedule.terms.plan)
        timetable = Timetable(schedule.terms.cron, schedule.terms.zone)
        times = times_between(timetable, start, end, session.engine.ledger.now(), most)
        timed = list(runs_at(session.engine, schedule, self._prepared, times))
        self.runs = [run for _, run in timed]
        self._missing = deque((instant, run) for instant, run in timed if not run.existed)
        self._read_outcomes([run for run in self.runs if run.existed])

    def carry_out(self, on_change: Callable[[BackfillRun], object] = lambda _: None) -> None:
        """Returns when every run has ended, or when held runs take all the places that are in use."""
        active = {run.run: run for run in self.runs if run.existed and run.outcome not in ENDED}
        watch = Watch(self._engine)
        if self._missing:
            self._record(self.runs)
        while True:
            for run in self._start(self._max_active - len(active)):
                active[run.run] = run
                on_change(run)
                watch.hurry()
            at_rest = watch.look(list(active))
            for run_id, status in at_rest.items():
                if isinstance(status, ChordalError):
                    raise status
                run = active.pop(run_id) if status.outcome in ENDED else active[run_id]
                if run.outcome != status.outcome:
                    run.outcome = status.outcome
                    on_change(run)
            if self._missing and len(active) < self._max_active:
                continue
            if active.keys() <= at_rest.keys():
                return
            time.sleep(watch.pause)

    def advance(self) -> None:
        """Starts the runs for which there are places now, and does not wait."""
        active = sum(run.existed and run.outcome not in ENDED for run in self.runs)
        if due := [run for _, run in islice(self._missing, max(self._max_active - active, 0))][:_BATCH]:
            self._record(due)
            list(self._start(len(due)))

    def _start(self, places: int) -> Iterator[BackfillRun]:
        batch = [self._missing.popleft() for _ in range(min(places, len(self._missing), _BATCH))]
        files = self._session.files
        submissions = [submission_at(self.schedule, self._prepared, instant, files) for instant, _ in batch]
        errors = submit_each(self._session, submissions) if batch else []
        for (_, run), error in zip(batch, errors, strict=True):
            if error is not None and getattr(error, "code", None) != ID_TAKEN:
                raise error
            run.outcome = "running"
            yield run

    def _read_outcomes(self, runs: list[BackfillRun]) -> None:
        sealed = readable_summaries(self._engine.ledger, [run.run for run in runs]) if runs else {}
        live = [run.run for run in runs if run.run not in sealed]
        statuses = dict(zip(live, statuses_at_rest(self._engine, live), strict=True))
        for run in runs:
            found = sealed.get(run.run) or statuses[run.run]
            if isinstance(found, ChordalError):
                raise found
            run.outcome = found.outcome if found else "running"

    def _record(self, runs: list[BackfillRun]) -> None:
        ledger, span = self._engine.ledger, [run.time.isoformat() for run in (runs[0], runs[-1])]
        write = ledger.write()
        audit.record(write, "schedule backfill", self._session.by, name=self.schedule.name, span=span)
        ledger.apply_anyway(write)
