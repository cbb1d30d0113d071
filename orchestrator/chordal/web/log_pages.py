"""Reads a run's logs for a page that follows them, a bounded number at a time."""

from collections import deque
from itertools import groupby, takewhile
from typing import Any

from chordal.history.event_log import logs_among
from chordal.history.logs import with_live_logs
from chordal.history.view import RunView
from chordal_shared.model.events import EventLine, LogEvent
from chordal_shared.model.logs import Log

_MOST_LOGS = 50


def latest_logs(view: RunView, search: str, start: int, before: int | None) -> dict[str, Any]:
    """The last logs that were recorded from write `start` on, and unless there is a `before`, the live ones.

    Each word of `search` must be in a log's text or in its operation's id. `left_out` counts the earlier
    ones that match, which the answer's `before` leads to. `next` is the `start` for what comes later.
    """
    words = search.casefold().split()

    def matches(operation: str, text: str) -> bool:
        searched = f"{operation} {text}".casefold()
        return all(word in searched for word in words)

    def is_wanted(line: EventLine) -> bool:
        return line.event == LogEvent.NAME and (
            not words or matches(line.operation, line.decode(LogEvent).text)
        )

    live = [log for log in view.live_logs() if matches(log.operation, log.text)] if before is None else []
    following, count, left_out = next_write(view), 0, 0
    kept = deque[tuple[int, list[EventLine]]]()
    lines = view.events(start, mentioning=LogEvent.NAME)
    wanted = takewhile(lambda line: before is None or line.write < before, lines)
    # A write's logs stay together, since a page can only begin at a write.
    for write, together in groupby(wanted, lambda line: line.write):
        following = max(following, write + 1)
        if found := list(filter(is_wanted, together)):
            kept.append((write, found))
            count += len(found)
            while count - (oldest := len(kept[0][1])) >= _MOST_LOGS:
                kept.popleft()
                count, left_out = count - oldest, left_out + oldest
    live = sorted(live, key=lambda log: log.time)[-_MOST_LOGS:]
    recorded = list(logs_among(line for _, found in kept for line in found))
    return {
        "logs": list(map(describe_log, with_live_logs(recorded, live))),
        "left_out": left_out,
        "before": kept[0][0] if left_out else None,
        "next": following,
    }


def next_write(view: RunView) -> int:
    """The number that a live run's next write will have, or less."""
    return max((line.write + 1 for line in view.latest_events(1)[1]), default=0)


def describe_log(log: Log) -> dict[str, Any]:
    """`length` counts all that was written, and `tail` is how much of its end the text has unbroken."""
    return {
        "operation": log.operation,
        "attempt": log.attempt,
        "time": log.time,
        "text": log.text,
        "length": log.length,
        "tail": log.tail_length,
    }
