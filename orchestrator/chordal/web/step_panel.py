"""Reads what the panel of one operation shows: its record, its events and its logs."""

from typing import Any

from chordal.history import event_log
from chordal.history.logs import with_live_logs
from chordal.history.view import RunView
from chordal.web.log_pages import describe_log, next_write
from chordal.web.run_page import previews, read_states
from chordal.web.step_details import locate
from chordal_shared.model.events import EventLine, LogEvent
from chordal_shared.model.operation_id import ancestry_of, call_prefix, subworkflow_prefix, undo_prefix
from chordal_shared.model.records import Operation

_MOST_EVENTS = 500
_MOST_RELATED = 50


def operation(view: RunView, name: str, start: int) -> dict[str, Any]:
    """The events, logs and related operations are those from write `start` on. `next` is where to go on."""
    ref, op = locate(view, name), view.get(name, Operation) or Operation()
    node, state = ref.node, read_states(view, [name])[0].display_state
    live = [log for log in view.live_logs() if log.operation == name]
    following, inside = next_write(view), (call_prefix(name), undo_prefix(name))
    own, related = list[EventLine](), dict[str, None]()
    for line in view.events(start, mentioning=name):
        following = max(following, line.write + 1)
        if line.operation == name:
            own.append(line)
        elif line.operation.startswith(inside) and len(related) < _MOST_RELATED:
            related[line.operation] = None
    latest, is_call = own[-_MOST_EVENTS:], ref.scope.kind == "call"
    return {
        "operation": name,
        "ancestors": list(ancestry_of(name))[:-1],
        "type": "call" if is_call else node.type,
        "kind": op.sub_call.impl
        if op.sub_call
        else node.impl or (node.loop.kind if node.loop else node.type),
        "state": state,
        "attempt": op.attempt,
        "waiting": op.waiting,
        "reused": op.reused,
        "cached_by": op.cached_by,
        "within": subworkflow_prefix(ref.attempt_id(op)) if node.subworkflow and op.attempt else None,
        "error": op.failure or (op.effect and op.effect.cause),
        "effect": op.effect and {"status": op.effect.status, "guarantee": op.effect.contract.guarantee},
        "outputs": previews(op.outputs),
        "related": list(related),
        "events": [_without_values(line) for line in latest if line.event != LogEvent.NAME],
        "earlier_events": len(own) - len(latest),
        "logs": list(map(describe_log, with_live_logs(list(event_log.logs_among(latest)), live))),
        "next": following,
    }


def _without_values(line: EventLine) -> dict[str, Any]:
    event = event_log.describe(line)
    return {field: value for field, value in event.items() if field not in ("outputs", "inputs")}
