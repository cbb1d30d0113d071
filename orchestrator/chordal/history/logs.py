"""What each attempt printed and logged.

An attempt's report puts its log among the run's events. Until then a keeper keeps a live copy beside the
run. That copy is all there is of an attempt that was killed, so it becomes an event when the run is sealed.
"""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from chordal.engine.engine import Engine
from chordal.history.event_log import logs_among
from chordal.history.live import LiveView
from chordal.history.view import RunView
from chordal.rules.transaction import Transaction
from chordal_shared.ledger import live_logs
from chordal_shared.ledger.write import Write
from chordal_shared.model.events import LogEvent
from chordal_shared.model.logs import Log


def read_logs(view: RunView) -> list[Log]:
    """In the order in which they ended, but with each operation's attempts in their own order."""
    live = view.live_logs()  # First, since a live copy is removed only after its event has been written.
    found = with_live_logs(list(logs_among(view.events(mentioning=LogEvent.NAME))), live)
    by_operation = defaultdict(list)
    for log in sorted(found, key=lambda log: log.attempt)[::-1]:
        by_operation[log.operation].append(log)
    return [by_operation[log.operation].pop() for log in found]


def with_live_logs(recorded: list[Log], live: list[Log]) -> list[Log]:
    """The recorded logs, and then the live copies that none of them replaces."""
    return [*recorded, *_unrecorded(live, recorded)]


def record_live_logs(engine: Engine, run_id: str) -> None:
    """Makes events of the live copies that no report has replaced."""
    view = LiveView(engine, run_id)
    if not (live := view.live_logs()):
        return
    unrecorded = _unrecorded(live, logs_among(view.events(mentioning=LogEvent.NAME)))

    def record(tx: Transaction, write: Write) -> None:
        live_logs.remove_all(write, run_id)
        for log in unrecorded:
            tx.record(log.operation, LogEvent(log.text), log.attempt)

    engine.transact(engine.new_snapshot(run_id), record)


class LogFollower:
    """Gives what has been added to a run's logs since it was last asked."""

    def __init__(self) -> None:
        self._next_write = 0
        self._running: dict[tuple[str, int], list[Log]] = defaultdict(list)
        self._ended: list[Log] = []

    def additions(self, view: RunView) -> list[Log]:
        live, lines = view.live_logs(), list(view.events(self._next_write))
        self._next_write = lines[-1].write + 1 if lines else self._next_write
        ended = list(logs_among(lines))
        # An ended log is remembered for as long as a live copy of it may still turn up.
        attempts = {(log.operation, log.attempt) for log in live}
        self._ended = [*(log for log in self._ended if (log.operation, log.attempt) in attempts), *ended]
        added = [self._added(log, goes_on=False) for log in ended]
        added += [self._added(log, goes_on=True) for log in _unrecorded(live, self._ended)]
        return [log for log in added if log.text]

    def _added(self, log: Log, *, goes_on: bool) -> Log:
        shown = self._running.pop((log.operation, log.attempt), [])
        before = next(filter(log.continues, shown), None)
        if kept := [each for each in shown if each is not before] + [log] * goes_on:
            self._running[log.operation, log.attempt] = kept
        return msgspec.structs.replace(log, text=log.after(before.length)) if before else log


def _unrecorded(live: list[Log], recorded: Iterable[Log]) -> list[Log]:
    by_attempt = defaultdict(list)
    for log in recorded if live else ():
        by_attempt[log.operation, log.attempt].append(log)
    return [
        log
        for log in sorted(live, key=lambda log: log.time)
        if not any(other.continues(log) for other in by_attempt[log.operation, log.attempt])
    ]
