"""Works out from a run's log when and where each attempt ran, so that steps pay nothing for it."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec

from chordal.history.view import RunView
from chordal_shared.model.events import EventLine, LostEvent, MoveEvent, ReusedEvent, UnknownEvent
from chordal_shared.model.lifecycle import MOVE_NAMES, READY, RUNNING

_CLOCK_SLACK = 0.005
"""By how many seconds the times of a slot's attempts may disagree, since the log's times are rounded."""
_STARTS = (MOVE_NAMES[READY, RUNNING], "call-running")
_ENDS = (RUNNING + ">", "call-")


class LoggedAttempt(msgspec.Struct, gc=False):
    """The events that began and ended an attempt."""

    start: EventLine
    end: EventLine

    @property
    def ending(self) -> str:
        """The operation's next state, or `UNKNOWN` or `LOST`."""
        return self.end.event.removeprefix(_ENDS[0]).removeprefix(_ENDS[1]).upper()


class AttemptTracker:
    """Pairs the starts and ends of attempts, in events that may come in batches.

    An attempt ends when its operation leaves RUNNING, which for an effect in doubt may be long after the step
    stopped. With `until_doubt` it ends as soon as its worker is lost or its effect is unknown.
    """

    def __init__(self, *, until_doubt: bool = False) -> None:
        self.running: dict[str, EventLine] = {}
        self.reused: set[tuple[str, int]] = set()
        """The attempts that took an earlier result, and so did no work."""
        self._doubts = (LostEvent.NAME, UnknownEvent.NAME) if until_doubt else ()

    def ended_by(self, events: Iterable[EventLine]) -> Iterator[LoggedAttempt]:
        running, doubts = self.running, self._doubts
        for event in events:
            name = event.event
            if name in _STARTS:
                running[event.operation] = event
            elif name == ReusedEvent.NAME:
                self.reused.add((event.operation, event.attempt))
            elif (name.startswith(_ENDS) or name in doubts) and (start := running.pop(event.operation, None)):
                yield LoggedAttempt(start, event)


class AttemptSpan(msgspec.Struct, gc=False):
    """When a slot was busy with an attempt. Times are in seconds, and `error` is a failure's code."""

    operation: str
    number: int
    slot: str
    start: float
    end: float | None = None
    state: str = RUNNING
    error: str | None = None

    @classmethod
    def begun_by(cls, start: EventLine) -> "AttemptSpan":
        return cls(start.operation, start.attempt, start.worker, start.time / 1000)


def attempt_spans(view: RunView) -> Iterator[AttemptSpan]:
    """Yields the attempts that were not reused, in the order that they ended, and then those that go on."""
    tracker = AttemptTracker(until_doubt=True)
    for span in spans_of(tracker.ended_by(view.events())):
        if (span.operation, span.number) not in tracker.reused:
            yield span
    yield from map(AttemptSpan.begun_by, tracker.running.values())


def spans_of(attempts: Iterable[LoggedAttempt]) -> Iterator[AttemptSpan]:
    """Gives times to attempts that have ended. Those of one write must come in one call."""
    for _, together in groupby(attempts, lambda attempt: attempt.end.write):
        timed = []
        for attempt in together:
            span, move = AttemptSpan.begun_by(attempt.start), attempt.end.decode(MoveEvent)
            span.end = now = attempt.end.time / 1000
            span.state, span.error = attempt.ending, move.error.code if move.error else None
            if move.seconds is not None and span.slot == attempt.end.worker:
                timed.append((span, move.seconds))
            else:
                yield span
        yield from _timed(timed, now)


def _timed(steps: list[tuple[AttemptSpan, float]], commit: float) -> Iterator[AttemptSpan]:
    """Steps that share a commit have one time in the log, so their own times follow from their lengths.

    They ran one after another up to it, unless there was no time for that since they were claimed.
    """
    claimed = [(span.start, seconds) for span, seconds in steps if span.start < commit]
    since = min((start for start, _ in claimed), default=commit)
    overlapped = sum(seconds for _, seconds in claimed) > commit - since + _CLOCK_SLACK
    now = commit - sum(seconds for _, seconds in steps)
    for span, seconds in steps:
        span.start, span.end = (commit - seconds, commit) if overlapped else (now, now := now + seconds)
        yield span
