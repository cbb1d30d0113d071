"""The background duties of a worker or a reconciler, each repeated in a thread of its own."""

import logging
import math
import threading
import time
from collections.abc import Callable

from chordal.engine.engine import Engine
from chordal.maintenance.monitoring.duties import reporting_duties
from chordal.maintenance.rerouting import Rerouter
from chordal.maintenance.schedules.watch import ScheduleWatch
from chordal.maintenance.sealer import Sealer
from chordal.maintenance.sweeper import Sweeper
from chordal.witness.deaths import Witness
from chordal_shared.errors import Unavailable

log = logging.getLogger("chordal.sweeper")

Duty = Callable[[], float]
"""Makes one pass, and returns the seconds until the next."""

_TIMER_POLL = 0.1
_MARK_EVERY = 1.0
_SHORTEST_LINK_TIMEOUT = 2.0


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.witness = Witness(engine.ledger)
        self.stopping = threading.Event()
        self.swept_at = time.monotonic()
        self._sweeper = Sweeper(engine)
        self._lease = engine.ledger.settings.lease
        self._tick = min(self._lease / 8, 0.25)
        self._in_touch_since = self._last_touch = time.monotonic()
        self._outage_ended = -math.inf

    def duties(self) -> list[Duty]:
        duties: list[Duty] = [self._keep_in_touch, self._leave_mark, Rerouter(self.engine).reroute]
        if self.engine.ledger.settings.sweep:
            duties += [self._fire_timers, self._recover, Sealer(self.engine).seal_due]
            duties.append(ScheduleWatch(self.engine).fire_schedules)
        return duties + reporting_duties(self.engine)

    def start(self, *more: Duty) -> None:
        self.witness.watch_for_restores()
        for duty in (*self.duties(), *more):
            threading.Thread(target=self._repeat, args=(duty,), name=duty.__name__, daemon=True).start()

    def _repeat(self, duty: Duty) -> None:
        wait = 0.0
        while not self.stopping.wait(wait):
            try:
                wait = duty()
            except Unavailable as error:
                log.warning("%s", error)
                wait = self._tick
            except Exception:
                log.exception("a background duty failed, and will be tried again")
                wait = 1.0

    def _keep_in_touch(self) -> float:
        """A gap may be Redis's, in which no lease could be renewed, so none lapses for a lease after it."""
        link = self.engine.ledger.connection
        link.call("PING")
        now = time.monotonic()
        if now - self._last_touch > self._lease / 2 or link.failed_at > self._last_touch:
            # The others' links may have stalled, and that takes a moment to find out.
            self._in_touch_since = self._outage_ended = now + max(_SHORTEST_LINK_TIMEOUT - self._lease / 2, 0)
        self._last_touch = now
        return self._tick

    def _is_in_touch(self, since: float) -> bool:
        now = time.monotonic()
        unbroken = self.engine.ledger.connection.failed_at < self._last_touch > now - self._lease / 2
        return unbroken and now - since >= self._lease

    def _fire_timers(self) -> float:
        # A step that ended in time during an outage gets a lease in which to say so.
        wait = self._sweeper.fire_timers(may_time_out=lambda: self._is_in_touch(since=self._outage_ended))
        self.swept_at = time.monotonic()
        return _TIMER_POLL if wait is None else min(wait, _TIMER_POLL)

    def _recover(self) -> float:
        self.witness.testify()
        now = self.engine.ledger.now()  # First, so that an outage cannot slip in after the check for one.
        self._sweeper.recover_leases(trust_silence=self._is_in_touch(since=self._in_touch_since), as_of=now)
        self._sweeper.resend_lost_offers()
        return self._tick

    def _leave_mark(self) -> float:
        self.engine.store.keep_mark()
        return _MARK_EVERY
