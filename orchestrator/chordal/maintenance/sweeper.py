"""Due timers, lapsed leases and lost offers, each a bounded pass that any number of sweepers may make."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import msgspec

from chordal.engine.engine import Engine
from chordal.engine.recovery import recover_assignment
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import assignments, offers, queues, timers
from chordal_shared.model.deferred import DeferredEntry, TimeOutAttempt
from chordal_shared.model.offers import QueueLane

log = logging.getLogger("chordal.sweeper")

T = TypeVar("T")
_BATCH = 200
_WAIT_AFTER_A_FAILURE = 0.7


class Sweeper:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._ledger = engine, engine.ledger
        self._lease = engine.ledger.settings.lease
        self._marks: dict[QueueLane, tuple[float, float]] = {}
        """For each queue lane, how far the broker had delivered, and when that was noted."""

    def fire_timers(self, *, may_time_out: Callable[[DeferredEntry], bool] = lambda _: True) -> float | None:
        """Does those that are due, and returns the seconds until the next. A timeout left out comes again."""
        if (first := timers.next_due(self._ledger)) is None:
            return None
        if (wait := first - self._ledger.now()) > 0:
            return wait
        by_run, left_out = defaultdict(list), []
        for entry in _readable(DeferredEntry.parse, timers.take_due(self._ledger, _BATCH)):
            if not isinstance(entry.task, TimeOutAttempt) or may_time_out(entry):
                by_run[entry.run].append(entry)
            else:
                left_out.append(entry.text)
        if left_out:  # Soon, since another sweeper may have no reason to wait.
            timers.make_due(self._ledger, left_out, self._ledger.now() + _WAIT_AFTER_A_FAILURE)
        for entries in by_run.values():
            self.engine.run_deferred(entries, seconds=0.1)
        return 0.0

    def recover_leases(self, *, trust_silence: bool, as_of: float | None = None) -> None:
        """Takes back the assignments whose lease has run out.

        Without `trust_silence`, only those of slots known to be gone: others may have been cut off with us.
        """
        until = (as_of or self._ledger.now()) if trust_silence else 0
        for slot in assignments.lapsed(self._ledger, until, _BATCH):
            try:
                recover_assignment(self.engine, slot)
            except Unavailable as error:
                log.warning("what %s held must wait: %s", slot, error)
            except Exception:
                log.exception("what %s held could not be recovered", slot)

    def resend_lost_offers(self) -> None:
        """Sends again each offer that is unclaimed half a lease after the broker moved past its message.

        It waits less just after Redis has failed, since a failover loses the latest messages.
        """
        wait = self._lease / 2
        if 0 < self._ledger.connection.failed_at > time.monotonic() - self._lease:
            wait = min(wait, _WAIT_AFTER_A_FAILURE)
        for lane in queues.lanes(self._ledger):
            mark = self._marks.get(lane)
            if mark is not None and time.monotonic() - mark[1] < wait:
                continue
            if mark is None or self._resend(lane, mark[0]) < _BATCH:
                self._marks[lane] = offers.delivered_until(self._ledger, lane), time.monotonic()

    def _resend(self, queue_lane: QueueLane, until: float) -> int:
        if lost := offers.take_lost(self._ledger, queue_lane, until, _BATCH):
            self.engine.publisher.send(list(_readable(offers.decode_offer, filter(None, lost))), (), None)
        if wakes := offers.replace_lost_wakes(self._ledger, queue_lane, until):
            self.engine.publisher.send((), [(queue_lane, message_id) for _, message_id in wakes], None)
        queues.forget_taken(self._ledger, queue_lane)
        return len(lost)


def _readable(parse: Callable[[str], T], texts: Iterable[str]) -> Iterator[T]:
    """Parses each text. A damaged one is logged, and does not keep back the others."""
    for text in texts:
        try:
            yield parse(text)
        except (ValueError, TypeError, msgspec.DecodeError) as error:
            log.error("the ledger has an entry that cannot be read, %.200r: %s", text, error)
