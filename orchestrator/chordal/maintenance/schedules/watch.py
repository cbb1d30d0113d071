"""Looks for schedules that are due, as one of a sweeper's periodic tasks."""

import logging
from functools import cached_property
from typing import TYPE_CHECKING

from chordal.engine.engine import Engine
from chordal_shared.ledger import schedules

if TYPE_CHECKING:
    from chordal.maintenance.schedules.firing import ScheduleStarter

log = logging.getLogger("chordal.schedules")

_LOOK_EVERY = 0.5
_BATCH = 20


class ScheduleWatch:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @cached_property
    def _starter(self) -> "ScheduleStarter":
        from chordal.maintenance.schedules.firing import ScheduleStarter

        return ScheduleStarter(self._engine)

    def fire_schedules(self) -> float:
        """Returns the seconds until it should be called again."""
        ledger = self._engine.ledger
        if ledger.settings.crew:
            return _LOOK_EVERY  # A command's workers would not serve the runs that they started.
        first = schedules.next_due(ledger)
        wait = _LOOK_EVERY if first is None else first - ledger.now()
        if wait > 0:
            return min(wait, _LOOK_EVERY)
        starter = self._starter
        for name in schedules.take_due(ledger, _BATCH):
            try:
                starter.fire(name)
            except Exception:
                log.exception("schedule %r could not be fired, and will fall due again", name)
        return 0.0
