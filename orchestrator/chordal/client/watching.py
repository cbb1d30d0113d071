"""Waits for many runs at once, and reads only those that may have come to rest."""

import time
from collections.abc import Collection, Sequence

from chordal.client.status import statuses_at_rest
from chordal.engine.engine import Engine
from chordal.history.commands import follow_or_cancel
from chordal.history.status import Status
from chordal.history.unreadable import Unreadable, read_in_bulk
from chordal_shared.durations import checked_timeout
from chordal_shared.errors import ChordalError
from chordal_shared.ledger import ended, runs
from chordal_shared.model.fields import tally_field

POLL_SECONDS = 0.2
_SHORTEST_PAUSE = 0.001
_PAUSE_FOR_A_RUN, _THOROUGH_PAUSE_FOR_A_RUN = 2e-5, 2e-4
"""About ten times what it takes to look at one."""
_ASKED_AT_ONCE = 1000
_TALLIES = tally_field("total"), tally_field("held")


class Watch:
    """Polls a changing set of runs. After each `look`, `pause` is how long to wait before the next.

    A new run to watch may cut that short, but not below `least_pause`, which keeps polling cheap.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thorough_at = 0.0
        self.pause = self.least_pause = _SHORTEST_PAUSE

    def look(self, run_ids: Sequence[str], *, thorough: bool = False) -> dict[str, Status | ChordalError]:
        """Returns the runs that have come to rest, or cannot be read.

        Finding those that have ended is cheap. Finding those that are held is not, so it is done less often.
        """
        thorough = thorough or time.monotonic() >= self._thorough_at
        return self._engine.ledger.connection.confirmed(lambda: self._look(run_ids, thorough), only_if=bool)

    def _look(self, run_ids: Sequence[str], thorough: bool) -> dict[str, Status | ChordalError]:
        started = time.monotonic()
        likely: dict[str, None] = {}
        for first in range(0, len(run_ids), _ASKED_AT_ONCE):
            batch = run_ids[first : first + _ASKED_AT_ONCE]
            likely |= dict.fromkeys(ended.among(self._engine.ledger, batch))
            if thorough and (rest := [run_id for run_id in batch if run_id not in likely]):
                for one in read_in_bulk(rest, self._held_or_gone):
                    likely[one.run_id if isinstance(one, Unreadable) else one] = None
        if thorough:
            self._thorough_at = started + max(len(run_ids) * _THOROUGH_PAUSE_FOR_A_RUN, POLL_SECONDS)
        statuses = zip(likely, statuses_at_rest(self._engine, list(likely)), strict=True)
        found = {run_id: status for run_id, status in statuses if status is not None}
        self.least_pause = min(_SHORTEST_PAUSE + len(run_ids) * _PAUSE_FOR_A_RUN, POLL_SECONDS)
        self.pause = self.least_pause if found else min(max(self.pause * 1.5, self.least_pause), POLL_SECONDS)
        return found

    def hurry(self) -> None:
        """Looks often again, since there is a new run to watch."""
        self.pause = _SHORTEST_PAUSE

    def _held_or_gone(self, run_ids: Sequence[str]) -> list[str]:
        tallies = runs.fields_of_many(self._engine.ledger, [(run_id, _TALLIES) for run_id in run_ids])
        pairs = zip(run_ids, tallies, strict=True)
        return [run_id for run_id, (total, held) in pairs if total is None or int(held or 0)]


def wait_for_all(
    engine: Engine, run_ids: Sequence[str], timeout: float | None, *, has_waited: bool = False
) -> list[Status]:
    """Returns each run's status once all have ended or are held. If it `has_waited`, it only looks once."""
    deadline, watch = time.monotonic() + (0.0 if has_waited else checked_timeout(timeout)), Watch(engine)
    statuses: dict[str, Status] = {}
    waiting = list(dict.fromkeys(run_ids))
    while True:
        left = deadline - time.monotonic()
        for run_id, status in watch.look(waiting, thorough=left <= 0).items():
            if isinstance(status, ChordalError):
                raise status
            statuses[run_id] = status
        if not (waiting := [run_id for run_id in waiting if run_id not in statuses]):
            return [statuses[run_id] for run_id in run_ids]
        if left <= 0:
            raise timeout_error(waiting, timeout)
        time.sleep(min(watch.pause, left))


def timeout_error(going: Collection[str], timeout: float | None) -> TimeoutError:
    first = next(iter(going))
    message = f"run {first!r} has not ended after {timeout:g} s, and is still going"
    others = f", as are {len(going) - 1:,} more" if len(going) > 1 else ""
    return TimeoutError(f"{message}{others}. {follow_or_cancel(first)}")
