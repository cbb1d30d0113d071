"""A run's log, as one record for each event."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from chordal.history.view import RunView
from chordal_shared.model.facts import as_fields

EVENT_FIELDS = frozenset(
    {"node", "operation", "event", "from", "to", "attempt", "time", "worker", "task", "errorClass"}
)
"""What an event has beside its detail."""
_TAKEN = EVENT_FIELDS | {"error"}
_decode_entry = msgspec.json.Decoder(tuple[int, Any, str | None, list[list[Any]]]).decode


class Log(msgspec.Struct, frozen=True):
    """What one attempt, or a probe of it, printed and logged. `time` is when it ended."""

    node: str
    operation: str
    attempt: int
    time: float
    text: str


def decode_entry(entry: str | bytes) -> tuple[int, str, str | None, list[list[Any]]]:
    """In ledger 1 a client's name may be any JSON."""
    milliseconds, actor, task, batch = _decode_entry(entry)
    return milliseconds, str(actor), task, batch


def events(view: RunView) -> Iterator[dict[str, Any]]:
    """A move has `from` and `to`; any other event has `event`. The run's own have no `node`."""
    for entry in view.log():
        yield from events_of(entry)


def events_of(entry: str) -> Iterator[dict[str, Any]]:
    milliseconds, actor, task, batch = decode_entry(entry)
    for operation, what, attempt, *detail in batch:
        old, is_move, new = what.partition(">")
        event: dict[str, Any] = {"node": node_of(operation), "operation": operation} if operation else {}
        event.update({"from": old, "to": new} if is_move else {"event": what})
        if what == "facts":
            detail = [as_fields(dict(*detail), _TAKEN)]
        event.update(*detail, attempt=attempt, time=milliseconds / 1000, worker=actor, task=task)
        if is_move and "error" in event:
            event["errorClass"] = event["error"].get("class", "internal")
        yield event


def logs(view: RunView) -> Iterator[Log]:
    for entry in view.log():
        if '"log"' in entry:
            yield from filter(None, map(as_log, events_of(entry)))


def as_log(event: dict[str, Any]) -> Log | None:
    return msgspec.convert(event, Log) if event.get("event") == "log" else None


def iteration_of(operation: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\[(\d+)\]/", operation.partition(":call/")[0])))


def node_of(operation: str) -> str:
    """A sub-call counts as the node that made it."""
    return operation.partition(":call/")[0].rpartition("/")[2]
