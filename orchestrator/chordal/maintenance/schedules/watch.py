"""Looks for schedules that are due, as one of a sweeper's duties."""

import logging
from functools import cached_property
from typing import TYPE_CHECKING

from chordal.engine.engine import Engine

if TYPE_CHECKING:
    from chordal.maintenance.schedules.firing import Firer

log = logging.getLogger("chordal.schedules")

_LOOK_EVERY = 0.5
_BATCH = 20


class ScheduleWatch:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @cached_property
    def _firer(self) -> "Firer":
        from chordal.maintenance.schedules.firing import Firer

        return Firer(self._engine)

    def fire_schedules(self) -> float:
        """Returns the seconds until it should be called again."""
        ledger = self._engine.ledger
        if ledger.settings.crew:
            return _LOOK_EVERY  # A command's workers would not serve the runs that they started.
        first = ledger.connection.call("ZRANGE", ledger.keys.schedules_due, 0, 0, "WITHSCORES")
        wait = float(first[1]) / 1000 - ledger.now() if first else _LOOK_EVERY
        if wait > 0:
            return min(wait, _LOOK_EVERY)
        firer, write = self._firer, ledger.write()
        write.take_due(ledger.keys.schedules_due, _BATCH, ledger.settings.lease / 2)
        for name in ledger.apply_anyway(write).due:
            try:
                firer.fire(name)
            except Exception:
                log.exception("schedule %r could not be fired, and will fall due again", name)
        return 0.0
