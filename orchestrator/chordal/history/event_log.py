"""A run's log as users see it: the dicts of `Run.trace`."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from chordal.history.view import RunView
from chordal_shared.model.events import EventLine, FactsEvent, LogEvent
from chordal_shared.model.facts import as_fields
from chordal_shared.model.logs import Log
from chordal_shared.model.operation_id import node_of

EVENT_FIELDS = frozenset(
    {"node", "operation", "event", "from", "to", "attempt", "time", "worker", "task", "errorClass"}
)
"""What a trace's event has beside its detail."""
_TAKEN = EVENT_FIELDS | {"error"}


def events(view: RunView) -> Iterator[dict[str, Any]]:
    return map(describe, view.events())


def describe(line: EventLine) -> dict[str, Any]:
    """A trace's event. It has `from` and `to` or else `event`, and a `node` unless it is the run's."""
    old, is_move, new = line.event.partition(">")
    event: dict[str, Any] = {}
    if line.operation:
        event.update(node=node_of(line.operation), operation=line.operation)
    event.update({"from": old, "to": new} if is_move else {"event": line.event})
    event.update(as_fields(line, _TAKEN) if line.event == FactsEvent.NAME else line.details)
    event.update(attempt=line.attempt, time=line.time / 1000, worker=line.worker, task=line.task)
    if is_move and "error" in event:
        event["errorClass"] = event["error"].get("class", "internal")
    return event


def logs_among(lines: Iterable[EventLine]) -> Iterator[Log]:
    return (msgspec.convert(describe(line), Log) for line in lines if line.event == LogEvent.NAME)
