"""Walks from an output or a node back to its attempts, execution, plan and graph."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from chordal.evidence.indexes import effect_key
from chordal.evidence.lineage import execution_fingerprint, operation_of, sources_of
from chordal.evidence.reasons import Reasons
from chordal.history import event_log
from chordal.history.sealed.values import digest_of
from chordal.history.sealed.view import BundleView
from chordal.history.view import RunView
from chordal.rules.graph_index import OperationRef
from chordal_shared.errors import NotFound
from chordal_shared.model.facts import own_facts
from chordal_shared.model.lifecycle import PENDING, RUNNING
from chordal_shared.model.records import RESULT, Operation, Result, is_operation
from chordal_shared.suggestions import did_you_mean

_MOST_UPSTREAM = 50
_MOST_ITEMS = 50
_REUSE = {"cache": "the cache", "resume": "the run that it resumes", "fork": "the run that it forks"}


class Attempt(msgspec.Struct, omit_defaults=True):
    attempt: int
    worker: str
    started: float
    ended: float | None = None
    ending: str | None = None
    error: str | None = None


class Upstream(msgspec.Struct, frozen=True, omit_defaults=True):
    operation: str
    feeds: str
    state: str
    attempt: int
    execution: str | None = None
    reused: str | None = None


class Items(msgspec.Struct, frozen=True):
    """What became of a loop's iterations. `notable` has the first few that missed the cache or failed."""

    counts: dict[str, int]
    notable: dict[str, str]


class Explanation(msgspec.Struct, omit_defaults=True):
    run: str
    operation: str
    node: str
    state: str
    why: list[str]
    plan: str
    graph: str
    output: str | None = None
    digest: str | None = None
    attempts: list[Attempt] = []
    step: str | None = None
    execution: str | None = None
    code: str | None = None
    inputs: str | None = None
    environment: str | None = None
    cache: dict[str, Any] | None = None
    reused: dict[str, Any] | None = None
    effect: dict[str, Any] | None = None
    outputs: dict[str, str] = {}
    artifacts: list[dict[str, Any]] = []
    items: Items | None = None
    upstream: list[Upstream] = []


def explain(view: RunView, subject: str, namespace: str, *, is_output: bool = False) -> Explanation:
    """`subject` is an operation's id or, failing that, the name of one of the run's outputs."""
    erased = isinstance(view, BundleView) and view.manifest.erased is not None
    at = None if is_output else _locate(view, subject)
    output = None if at else subject
    at = at or _producer(view, subject)
    op, plan = view.get(at.id, Operation), view.sparse_program.plan
    stands_in = bool(at.node.owners) and at.frame.kind == "graph" and not (op and op.attempt)
    why = (
        [f"it runs within the loop {' and '.join(at.node.owners)}"]
        if stands_in
        else Reasons(view, erased).why(at, op)
    )
    op = op or Operation()
    found = Explanation(
        view.id, at.id, at.node.id, op.visible_state, why, plan.fingerprint, plan.graph_fingerprint
    )
    if output is not None:
        stored = (view.get(RESULT, Result) or Result("")).outputs.get(output)
        found.output, found.digest = output, digest_of(stored, erased) if stored else None
    found.step, found.execution = at.node.impl, execution_fingerprint(at.node, op)
    found.code, found.inputs = op.code_digest, op.inputs_digest
    found.outputs = {
        name: digest_of(value, erased) for name, value in (op.outputs or op.received or {}).items()
    }
    if effect := op.effect:
        key = effect_key(namespace, view.head, at.id, op)
        found.effect = {"key": key, "guarantee": effect.contract.guarantee, "status": effect.status}
        found.effect |= {"verdicts": effect.verdicts, "settled_by": effect.settled_by}
    _add_history(found, view, at)
    if stands_in or at.node.loop:
        found.items = _items(view, at)
    found.upstream = _upstream(view, at)
    return found


def _locate(view: RunView, operation: str) -> OperationRef | None:
    try:
        at = view.sparse_program.locate(operation)
    except (LookupError, ValueError, RecursionError):
        return None
    if at.frame.owner is not None and view.get(operation, Operation) is None:
        raise NotFound(
            f"run {view.id!r} has no operation {operation!r}; explain {at.frame.owner.id!r} to see why"
        )
    return at


def _producer(view: RunView, output: str) -> OperationRef:
    root, graph = view.sparse_program.root, view.sparse_program.plan.graphs[0]
    if output not in graph.outputs:
        view.all_fields()  # Raises if the evidence has been removed.
        hint = did_you_mean(output, [*graph.outputs, *graph.nodes])
        raise NotFound(f"run {view.id!r} has no node or output {output!r}{hint}")
    sink, port = graph.outputs[output]
    op = view.get(sink, Operation)
    links = (
        graph.nodes[sink].links if op and port in (op.received or ()) and port not in op.undelivered else ()
    )
    source = next((link.source for link in links if link.kind == "data" and link.to_port == port), sink)
    return root.place(operation_of(root, source))


def _events(view: RunView, text: str) -> Iterator[dict[str, Any]]:
    """Those of the writes that mention the text."""
    quoted = msgspec.json.encode(text).decode()[1:-1]
    return (event for entry in view.log() if quoted in entry for event in event_log.events_of(entry))


def _add_history(found: Explanation, view: RunView, at: OperationRef) -> None:
    for event in _events(view, at.id):
        what = event.get("event")
        if event.get("operation") != at.id:
            continue
        if event.get("to") == RUNNING or what == "call-running":
            found.attempts.append(Attempt(event["attempt"], event["worker"], event["time"]))
        elif found.attempts and (event.get("from") == RUNNING or str(what).startswith("call-")):
            last = found.attempts[-1]
            last.ended, last.ending = event["time"], event.get("to") or str(what)[5:].upper()
            last.error = (
                "{code} {message}".format_map(event["error"]) if "error" in event else event.get("excused")
            )
        elif what == "facts":
            _add_facts(found, own_facts(event))
        elif what == "reused":
            found.reused = {"kind": event["kind"], "source": event["source"]}
            origin = _REUSE.get(event["kind"], "the record")
            found.why.append(
                f"no step was called: its result came from {origin}, and was made in run {event['source']!r}"
            )
        elif what == "decision":
            found.why.append(f"{event['by']} decided it")
        elif what == "settled":
            found.why.append(
                f"its effect was in doubt, and was settled as {event['status']} by {event['by']}"
            )
    if found.cache and found.cache["result"] != "hit":
        verb = "missed the cache" if found.cache["result"] == "miss" else "could not use the cache"
        found.why.append(f"it {verb}: {found.cache.get('reason')}")
    elif found.cache:
        found.why.append("it hit the cache: no part of its key had changed")


def _add_facts(found: Explanation, facts: dict[str, Any]) -> None:
    found.environment = facts.get("environment", found.environment)
    found.artifacts = facts.get("artifacts", found.artifacts)
    if "cache" in facts:
        parts = {
            name.removeprefix("cache_"): fact for name, fact in facts.items() if name.startswith("cache_")
        }
        found.cache = {"result": facts["cache"], **parts}


def _items(view: RunView, at: OperationRef) -> Items:
    body = at.node.loop.body if at.node.loop else at.node.id
    starts = (f"{at.id}[", f"{at.id}#") if at.node.loop else (at.frame.prefix,)

    def is_item(operation: str) -> bool:
        return operation.endswith(f"]/{body}") and operation.startswith(starts)

    fates = {
        name: f"taken from {op.reused}" if op.reused else op.visible_state.lower()
        for name, text in view.all_fields()
        if is_operation(name) and is_item(name) and (op := msgspec.json.decode(text, type=Operation))
    }
    notable: dict[str, str] = {}
    for event in _events(view, f"]/{body}"):
        if is_item(event.get("operation", "")) and len(notable) < _MOST_ITEMS:
            if event.get("cache") == "miss":
                notable[event["operation"]] = f"missed the cache: {event.get('cache_reason')}"
            elif event.get("to") == "FAILED":
                notable[event["operation"]] = "failed: {code} {message}".format_map(event["error"])
    return Items(dict(Counter(fates.values())), notable)


def _upstream(view: RunView, start: OperationRef) -> list[Upstream]:
    """Breadth first, so that the nearest are those that are shown."""
    found: list[Upstream] = []
    places, seen = [start], {start.id}
    for at in places:
        for name in sources_of(at):
            if name not in seen and len(found) < _MOST_UPSTREAM:
                seen.add(name)
                places.append(source := view.sparse_program.locate(name))
                op = view.get(name, Operation) or Operation(PENDING)
                execution = execution_fingerprint(source.node, op)
                found.append(Upstream(name, at.id, op.visible_state, op.attempt, execution, op.reused))
    return found
