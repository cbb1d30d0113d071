"""Due timers, lapsed leases and lost offers, each a bounded pass that any number of sweepers may make."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import msgspec

from chordal.engine.engine import Engine
from chordal.engine.recovery import decode_offer, recover_assignment
from chordal_shared.errors import Unavailable
from chordal_shared.model.offers import DeferredTask, Line

log = logging.getLogger("chordal.sweeper")

T = TypeVar("T")
_BATCH = 200


class Sweeper:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._ledger, self._keys, self._link = engine.ledger, engine.ledger.keys, engine.ledger.connection
        self._lease = engine.ledger.settings.lease
        self._marks: dict[Line, tuple[float, float]] = {}

    def fire_timers(self, *, may_time_out: Callable[[], bool] = lambda: True) -> float | None:
        """Returns the seconds until the next one, if there is any. Timeouts left out fall due again."""
        first = self._link.call("ZRANGE", self._keys.timers, 0, 0, "WITHSCORES")
        if not first:
            return None
        if (wait := float(first[1]) / 1000 - self._ledger.now()) > 0:
            return wait
        write = self._ledger.write()
        write.take_due(self._keys.timers, _BATCH, self._lease / 2)
        write.allow_when_full()
        by_run = defaultdict(list)
        for chore in _readable(DeferredTask.parse, self._ledger.apply_anyway(write).due):
            if chore.name != "timeout" or may_time_out():
                by_run[chore.run].append(chore)
        for chores in by_run.values():
            self.engine.pursue(chores, seconds=0.1)
        return 0.0

    def recover_leases(self, *, trust_silence: bool, as_of: float | None = None) -> None:
        """Without `trust_silence`, only slots known to be gone: the others may have been cut off with us."""
        until = (as_of or self._ledger.now()) * 1000 if trust_silence else 0
        for slot in self._link.call("ZRANGEBYSCORE", self._keys.leases, "-inf", until, "LIMIT", 0, _BATCH):
            try:
                recover_assignment(self.engine, slot)
            except Unavailable as error:
                log.warning("what %s held must wait: %s", slot, error)
            except Exception:
                log.exception("what %s held could not be recovered", slot)

    def resend_lost_offers(self) -> None:
        """A message is lost if it is unclaimed half a lease after the broker's line had moved past it."""
        for line in map(Line.named, self._link.call("SMEMBERS", self._keys.lines)):
            mark = self._marks.get(line)
            if mark is not None and time.monotonic() - mark[1] < self._lease / 2:
                continue
            if mark is None or self._resend(line, mark[0]) < _BATCH:
                self._marks[line] = self._passed(line), time.monotonic()

    def _passed(self, line: Line) -> float:
        now = self._ledger.now() * 1000
        waiting, passed = self._link.batch(
            [("EXISTS", self._keys.messages(line)), ("HGET", self._keys.passed, line.name)]
        )
        return float(passed or 0) - 1 if waiting else now

    def _resend(self, line: Line, passed: float) -> int:
        keys, link = self._keys, self._link
        lost = link.call("ZRANGEBYSCORE", keys.sent(line), "-inf", passed, "LIMIT", 0, _BATCH)
        if lost:
            again = int(self._ledger.now() * 1000) + 0.5
            link.call("ZADD", keys.sent(line), "XX", *(part for offer in lost for part in (again, offer)))
            offers = list(_readable(decode_offer, filter(None, self._ledger.fields(keys.offers, lost))))
            self.engine.publisher.send(offers, (), None)
        lost_wakes, pooled = link.batch(
            [("ZCOUNT", keys.wakes(line), "-inf", passed), ("EXISTS", keys.pool(line))]
        )
        if lost_wakes or pooled:
            write = self._ledger.write()
            write.command("ZREMRANGEBYSCORE", keys.wakes(line), "-inf", repr(passed))
            write.wake(line)
            self.engine.send(self._ledger.apply_anyway(write))
        return len(lost)


def _readable(parse: Callable[[str], T], texts: Iterable[str]) -> Iterator[T]:
    """A damaged entry must not keep back the others of its batch."""
    for text in texts:
        try:
            yield parse(text)
        except (ValueError, TypeError, msgspec.DecodeError) as error:
            log.error("the ledger has an entry that cannot be read, %.200r: %s", text, error)
