"""When and where each attempt ran, worked out from a run's log, so that steps pay nothing for it."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from chordal.history.event_log import decode_entry

_NOTES_THAT_END = {"unknown": "UNKNOWN", "lost": "LOST"}


class Attempt(msgspec.Struct, gc=False):
    """Times are in seconds. `end` is None while it runs. `state` is its next state, `UNKNOWN` or `LOST`."""

    operation: str
    number: int
    slot: str
    start: float
    end: float | None = None
    state: str = "RUNNING"
    error: dict[str, Any] | None = None


def attempts_in(log: Iterable[str]) -> Iterator[Attempt]:
    """In the order that they ended, and then those that have not."""
    running: dict[str, Attempt] = {}
    for entry in log:
        milliseconds, actor, _, events = decode_entry(entry)
        now, timed = milliseconds / 1000, []
        for operation, what, number, *details in events:
            if what in ("READY>RUNNING", "call-running"):
                running[operation] = Attempt(operation, number, actor, now)
            elif operation in running and (state := _state_after(what)):
                attempt, detail = running.pop(operation), details[0] if details else {}
                attempt.end, attempt.state, attempt.error = now, state, detail.get("error")
                if "seconds" in detail and attempt.slot == actor:
                    timed.append((attempt, detail["seconds"]))
                else:
                    yield attempt
        # Steps that share a commit have one time in the log. They ran one after another, up to it.
        at = now - sum(seconds for _, seconds in timed)
        for attempt, seconds in timed:
            attempt.start, attempt.end = at, (at := at + seconds)
            yield attempt
    yield from running.values()


def _state_after(what: str) -> str | None:
    if what.startswith("RUNNING>"):
        return what.removeprefix("RUNNING>")
    return what.removeprefix("call-").upper() if what.startswith("call-") else _NOTES_THAT_END.get(what)
