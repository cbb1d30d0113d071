"""The periodic tasks of a worker or a reconciler, each repeated in a thread of its own."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from chordal.engine.engine import Engine
from chordal.history.unreadable import passing_over
from chordal.maintenance.monitoring.reporting import reporting_tasks
from chordal.maintenance.rerouting import Rerouter
from chordal.maintenance.schedules.watch import ScheduleWatch
from chordal.maintenance.sealer import Sealer
from chordal.maintenance.sorter import Sorter
from chordal.maintenance.sweeper import Sweeper
from chordal.rules.allowances import grant_permits
from chordal.rules.transaction import Transaction
from chordal.witness.deaths import Witness
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import fleet, permits, slots
from chordal_shared.ledger.upgrading import is_upgraded
from chordal_shared.ledger.write import RunGone
from chordal_shared.model.deferred import FLEET, DeferredEntry, TimeOutAttempt

log = logging.getLogger("chordal.sweeper")

PeriodicTask = Callable[[], float]
"""Makes one pass, and returns the seconds until the next.

Its reads are provisional. A write to the ledger or to the store confirms them, but before it tells anything
to the outside it must be in a `confirming` block.
"""

_TIMER_POLL = 0.1
_MARK_EVERY = 1.0
_SHORTEST_TIMEOUT = 2.0


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._ledger = engine, engine.ledger
        self.witness = Witness(engine.ledger)
        self.stopping = threading.Event()
        self.swept_at = time.monotonic()
        self._sweeper = Sweeper(engine)
        self._lease = engine.ledger.settings.lease
        self._tick = min(self._lease / 8, 0.25)
        self._connected_since = self._last_ping = time.monotonic()
        self._outage_ended = -math.inf
        self._earlier_holders = slots.at_work(engine.ledger)
        """They may have been through an outage that ended before this process connected."""
        self._may_have_earlier_workers = True

    def periodic_tasks(self) -> list[PeriodicTask]:
        tasks: list[PeriodicTask] = [self._ping, self._leave_mark, Rerouter(self.engine).reroute]
        if self._ledger.settings.sweep:
            tasks += [self._fire_timers, self._recover, Sealer(self.engine).seal_due]
            tasks += [ScheduleWatch(self.engine).fire_schedules, Sorter(self._ledger).sort_runs]
            tasks.append(self._grant_missed_permits)
        return tasks + reporting_tasks(self.engine)

    def start(self, *more: PeriodicTask) -> None:
        self.witness.watch_for_restores()
        for task in (*self.periodic_tasks(), *more):
            threading.Thread(target=self._repeat, args=(task,), name=task.__name__, daemon=True).start()

    def _repeat(self, task: PeriodicTask) -> None:
        wait = 0.0
        while not self.stopping.wait(wait):
            try:
                with self._ledger.connection.provisional():
                    wait = task()
            except Unavailable as error:
                log.warning("%s", error)
                wait = self._tick
            except Exception:
                log.exception("a periodic task failed, and will be tried again")
                wait = 1.0

    def _ping(self) -> float:
        """Watches for outages. No lease could be renewed in one, so none lapses for a lease after it."""
        fleet.ping(self._ledger)
        now = time.monotonic()
        if now - self._last_ping > self._lease / 2 or self._ledger.connection.failed_at > self._last_ping:
            # The others' connections may have stalled, and that takes a moment to find out.
            self._connected_since = self._outage_ended = now + max(_SHORTEST_TIMEOUT - self._lease / 2, 0)
        self._last_ping = now
        return self._tick

    def _is_connected(self, since: float) -> bool:
        """Whether Redis is answering, and a lease has passed since that time."""
        now = time.monotonic()
        unbroken = self._ledger.connection.failed_at < self._last_ping > now - self._lease / 2
        return unbroken and now - since >= self._lease

    def _fire_timers(self) -> float:
        wait = self._sweeper.fire_timers(may_time_out=self._may_time_out)
        self.swept_at = time.monotonic()
        return _TIMER_POLL if wait is None else min(wait, _TIMER_POLL)

    def _may_time_out(self, entry: DeferredEntry) -> bool:
        """A step that ended in time during an outage gets a lease in which to say so."""
        if not self._is_connected(since=self._outage_ended):
            return False
        if not self._earlier_holders or self._is_connected(since=self._connected_since):
            return True
        assert isinstance(entry.task, TimeOutAttempt)
        with suppress(RunGone), passing_over(entry.run):
            op = Transaction(self.engine.new_snapshot(entry.run)).read(entry.task.operation)
            return op is None or op.holder not in self._earlier_holders
        return True

    def _recover(self) -> float:
        self.witness.report()
        now = self._ledger.now()  # First, so that an outage cannot slip in after the check for one.
        self._sweeper.recover_leases(trust_silence=self._is_connected(since=self._connected_since), as_of=now)
        self._sweeper.resend_lost_offers()
        return self._tick

    def _grant_missed_permits(self) -> float:
        """Until the ledger is upgraded, a worker of format 1 may make room and not see who waits for it."""
        if self._may_have_earlier_workers:
            is_last_pass = is_upgraded(self._ledger)
            for allowance in permits.waited_for(self._ledger):
                self.engine.apply_rule(FLEET, partial(grant_permits, allowance=allowance))
            self._may_have_earlier_workers = not is_last_pass
        return self._lease / 4

    def _leave_mark(self) -> float:
        self.engine.store.keep_mark()
        return _MARK_EVERY
