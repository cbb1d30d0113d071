"""What the run page shows. No answer grows with the run: each is folded, or is one page."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from chordal.history.event_log import events_of
from chordal.history.live import LiveView
from chordal.history.sealed.view import BundleView
from chordal.history.status import MOST_ERRORS, SUMMARY_FIELDS, describe_error, summarize
from chordal.history.view import RunView
from chordal.rules.graph.loops import iteration_counter, started_field
from chordal.rules.graph_index import CALL, UNDO
from chordal.web.outline import Outline, describe
from chordal_shared.errors import NotFound
from chordal_shared.model.lifecycle import PENDING, RUNNING, UNREACHED
from chordal_shared.model.records import ERRORS, Error, Operation, blob_digest

_MOST_ITERATIONS_COUNTED = 5000
_MOST_EVENTS = 500
_MOST_VALUES = 50
_LONGEST_VALUE = 4000
_BATCH = 5000


class _Held(msgspec.Struct, gc=False):
    held: str | None = None


class _Glance(msgspec.Struct, gc=False):
    """The little of an `Operation` that colours its box."""

    state: str = PENDING
    shown: str | None = None
    attempt: int = 0
    waiting: str | None = None
    length: int | None = None
    effect: _Held | None = None

    @property
    def colour(self) -> str:
        """Its state, but `HELD` or `WAITING` in place of a `RUNNING` that uses no worker."""
        if self.state == RUNNING:
            if self.effect and self.effect.held:
                return "HELD"
            return RUNNING if self.waiting in (None, "children", "calls") else "WAITING"
        return self.shown or (PENDING if self.state == UNREACHED else self.state)

    def stem(self, operation: str) -> str:
        return operation if self.attempt <= 1 else f"{operation}#{self.attempt}"


_decode_glances = msgspec.json.Decoder(list[_Glance]).decode


def overview(view: RunView) -> dict[str, Any]:
    summary, head = summarize(view.fields(SUMMARY_FIELDS)), view.head
    errors = view.items(ERRORS, Error, min(summary.errors, MOST_ERRORS))
    return {
        "run": view.id,
        "workflow": head.workflow,
        "outcome": summary.outcome,
        "failed_items": summary.failed_items,
        "by": head.by,
        "source": head.lineage and head.lineage.source,
        "evidence": view.standing,
        **_times(view),
        "progress": summary.progress,
        "errors": [describe_error(error) for error in errors],
        "more_errors": summary.errors - len(errors),
        "inputs": _previews(head.inputs),
        "outputs": _previews(summary.result.outputs if summary.result else None),
    }


def states(view: RunView, outline: Outline, prefix: str) -> dict[str, Any]:
    """For each box its state, and for a loop or a group how many operations are in each state."""
    shape, found = outline.shape(prefix), dict[str, Any]()
    singles = [shape.nodes[box] for box, members in shape.boxes.items() if len(members) == 1]
    for node, op in zip(singles, _glances(view, [prefix + node.id for node in singles]), strict=True):
        found[node.id] = {"state": op.colour, "attempt": op.attempt}
        if node.loop:
            found[node.id].update(_iterations(view, op.stem(prefix + node.id), node.loop.body, op.length))
    # A compensator runs as an operation of the node that it undoes.
    undoings = {
        f"{prefix}{node.id}{UNDO}{route.target}": route.target
        for node in singles
        for route in node.compensators
    }
    for (name, box), op in zip(undoings.items(), _glances(view, list(undoings)), strict=True):
        if op.state != PENDING and box in found:
            found[box] = {"state": op.colour, "attempt": op.attempt, "operation": name}
    for box, members in shape.boxes.items():
        if len(members) > 1:
            found[box] = {"total": len(members), "counts": _count(view, [prefix + name for name in members])}
    return found


def members(view: RunView, outline: Outline, of: str, state: str | None, start: int, limit: int) -> Any:
    """A page of a loop's iterations or of a group's nodes. `next` is the `start` of the page after it."""
    size, name_of = _members_of(view, outline, of)
    step = _BATCH if state else limit + 1
    matches = (
        (index, op)
        for first in range(start, size, step)
        for index, op in enumerate(
            _glances(view, list(map(name_of, range(first, min(first + step, size))))), first
        )
        if state in (None, op.colour)
    )
    page = list(islice(matches, limit + 1))
    rows = [{"operation": name_of(index), "state": op.colour, "attempt": op.attempt} for index, op in page]
    return {"total": size, "operations": rows[:limit], "next": page[limit][0] if len(page) > limit else None}


def operation(view: RunView, outline: Outline, name: str) -> dict[str, Any]:
    node, op = outline.node(name), view.get(name, Operation) or Operation()
    glance = _glances(view, [name])[0]
    events, related = list[dict[str, Any]](), dict[str, None]()
    for event in _events_near(view, name):
        if event["operation"] == name:
            events.append(_without_values(event))
        elif len(related) < _MOST_VALUES:
            related[event["operation"]] = None
    return {
        **describe(node),
        "operation": name,
        "state": glance.colour,
        "attempt": op.attempt,
        "waiting": op.waiting,
        "reused": op.reused,
        "within": glance.stem(name) + "/" if node.subworkflow and op.attempt else None,
        "error": op.failure or (op.effect and op.effect.cause),
        "effect": op.effect and {"status": op.effect.status, "guarantee": op.effect.contract.guarantee},
        "inputs": _previews({"item": op.item} if op.item else op.received),
        "outputs": _previews(op.outputs),
        "related": list(related),
        "events": events[-_MOST_EVENTS:],
        "earlier_events": max(len(events) - _MOST_EVENTS, 0),
    }


def _times(view: RunView) -> dict[str, float | None]:
    if isinstance(view, BundleView):
        return {"submitted": view.manifest.submitted, "ended": view.manifest.ended}
    if not isinstance(view, LiveView):
        return {"submitted": None, "ended": None}
    keys = view.engine.ledger.keys
    reads = [("ZSCORE", keys.runs, view.id), ("XRANGE", keys.completion(view.id), "-", "+", "COUNT", 1)]
    submitted, rung = view.engine.ledger.connection.batch(reads)
    ended = int(rung[0][0].partition("-")[0]) / 1000 if rung else None
    return {"submitted": submitted and float(submitted) / 1000, "ended": ended}


def _previews(stored: dict[str, Raw] | None) -> dict[str, str]:
    """Values as JSON text, which a browser would round if it were parsed. A large one is not fetched."""
    previews = {}
    for name, value in islice((stored or {}).items(), _MOST_VALUES):
        digest, text = blob_digest(value), str(value, "utf-8")
        short = text[:_LONGEST_VALUE] + "…" * (len(text) > _LONGEST_VALUE)
        previews[name] = f"(a large value, {digest})" if digest else short
    return previews


def _glances(view: RunView, names: Sequence[str]) -> list[_Glance]:
    return _decode_glances(f"[{','.join([text or '{}' for text in view.fields(names)])}]")


def _count(view: RunView, names: Sequence[str]) -> Counter[str]:
    return Counter([op.colour for op in _glances(view, names)])


def _iterations(view: RunView, stem: str, body: str, length: int | None) -> dict[str, Any]:
    started, ended = (int(text or 0) for text in view.fields([started_field(stem), iteration_counter(stem)]))
    if started > _MOST_ITERATIONS_COUNTED and not _has_trouble(view):
        counts = +Counter(ENDED=ended, RUNNING=started - ended)
    else:
        counts = _count(view, [f"{stem}[{index}]/{body}" for index in range(started)])
    return {"total": length or started, "counts": counts}


def _has_trouble(view: RunView) -> bool:
    progress = summarize(view.fields(SUMMARY_FIELDS)).progress
    return bool(progress.failed or progress.held)


def _members_of(view: RunView, outline: Outline, of: str) -> tuple[int, Callable[[int], str]]:
    box = of.rpartition("/")[2]
    prefix = of.removesuffix(box)
    shape = outline.shape(prefix)
    if box.startswith("*") and (group := shape.boxes.get(box)):
        return len(group), lambda index: prefix + group[index]
    if (loop := outline.node(of).loop) is None:
        raise NotFound(f"{of!r} is neither a loop nor a group of nodes")
    stem = _glances(view, [of])[0].stem(of)
    return view.get(started_field(stem), int) or 0, lambda index: f"{stem}[{index}]/{loop.body}"


def _events_near(view: RunView, name: str) -> Iterator[dict[str, Any]]:
    """Those of the operation, of the calls that it made and of its compensators."""
    inside = (name + CALL, name + UNDO)
    if isinstance(view, BundleView):
        lines = (e for e in view.events() if e.operation == name or e.operation.startswith(inside))
        parts = ((e.time, e.worker, e.task, [(e.operation, e.event, e.attempt, e.details)]) for e in lines)
        entries: Iterator[str] = (msgspec.json.encode(part).decode() for part in parts)
    else:
        own, inner = f'["{name}"', f'["{name}:'
        entries = (entry for entry in view.log() if own in entry or inner in entry)
    for entry in entries:
        for event in events_of(entry):
            if (about := event.get("operation", "")) == name or about.startswith(inside):
                yield event


def _without_values(event: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in event.items() if name not in ("outputs", "inputs")}
