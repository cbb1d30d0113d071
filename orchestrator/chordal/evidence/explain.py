"""Walks from an output or a node back to its attempts, execution, plan and graph."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from chordal.evidence.file_lineage import FileLineage, TracedFile
from chordal.evidence.indexes import effect_key
from chordal.evidence.lineage import execution_fingerprint, operation_of, sources_of
from chordal.evidence.reasons import Explainer
from chordal.history.attempts import AttemptTracker
from chordal.history.operation_events import events_of
from chordal.history.user_data import digest_of, digests_of
from chordal.history.view import RunView
from chordal.rules.graph_index import OperationRef
from chordal_shared.errors import NotFound, Refused
from chordal_shared.files.reference import FileRef
from chordal_shared.model import events as kinds
from chordal_shared.model.events import EventLine, MoveEvent
from chordal_shared.model.facts import OwnFacts, own_facts
from chordal_shared.model.fields import is_operation
from chordal_shared.model.lifecycle import FAILED, PENDING
from chordal_shared.model.operation_id import is_in_iteration_of, loop_member_suffix, spelling_hint
from chordal_shared.model.records import Operation, RunResult
from chordal_shared.suggestions import did_you_mean

_MOST_UPSTREAM = 50
_MOST_ITEMS = 50
_REUSE = {"cache": "the cache", "resume": "the run that it resumes", "fork": "the run that it forks"}


class ExplainedAttempt(msgspec.Struct, omit_defaults=True):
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


class ItemSummary(msgspec.Struct, frozen=True):
    """What became of a loop's iterations. `notable` has the first few that missed the cache or failed."""

    counts: dict[str, int]
    notable: dict[str, str]


class Explanation(msgspec.Struct, omit_defaults=True):
    """What `chordal explain` reports."""

    run: str
    operation: str
    node: str
    state: str
    why: list[str]
    plan: str
    graph: str
    output: str | None = None
    digest: str | None = None
    attempts: list[ExplainedAttempt] = []
    step: str | None = None
    execution: str | None = None
    code: str | None = None
    inputs: str | None = None
    environment: str | None = None
    cache: dict[str, Any] | None = None
    reused: dict[str, Any] | None = None
    effect: dict[str, Any] | None = None
    outputs: dict[str, str] = {}
    artifacts: list[Mapping[str, Any]] = []
    items: ItemSummary | None = None
    upstream: list[Upstream] = []
    files: list[TracedFile] = []
    """The files that it is, or that it gave."""
    made_from: list[TracedFile] = []
    source_files: list[TracedFile] = []


def explain(view: RunView, subject: str, namespace: str, *, is_output: bool = False) -> Explanation:
    """Explains `subject`: an operation's id or, failing that, one of the run's outputs or files."""
    ref = None if is_output else _locate(view, subject)
    lineage, named = FileLineage(view), list[FileRef]()
    if ref is None and not is_output and subject not in view.sparse_program.plan.graphs[0].outputs:
        ref, named = _maker_of_file(view, lineage, subject)
    output = None if ref else subject
    ref = ref or _producer(view, subject)
    op, plan = view.get(ref.id, Operation), view.sparse_program.plan
    stands_in = bool(ref.node.owners) and ref.scope.kind == "graph" and not (op and op.attempt)
    if stands_in:
        why = [f"it runs within the loop {' and '.join(ref.node.owners)}"]
    else:
        why = Explainer(view).why(ref, op)
    op = op or Operation()
    found = Explanation(
        view.id, ref.id, ref.node.id, op.visible_state, why, plan.fingerprint, plan.graph_fingerprint
    )
    if output is not None:
        stored = (view.result() or RunResult("")).outputs.get(output)
        found.output, found.digest = output, digest_of(stored, view.erased) if stored else None
    found.step, found.execution = ref.node.impl, execution_fingerprint(ref.node, op)
    found.code, found.inputs = op.code_digest, op.inputs_digest
    found.outputs = digests_of(op.outputs or op.received, view.erased)
    if effect := op.effect:
        key = effect_key(namespace, view.head, ref.id, op)
        found.effect = {"key": key, "guarantee": effect.contract.guarantee, "status": effect.status}
        found.effect |= {"verdicts": effect.verdicts, "settled_by": effect.settled_by}
    _add_history(found, events_of(view, ref.id))
    if stands_in or ref.node.loop:
        found.items = _items(view, ref)
    found.upstream = _upstream(view, ref)
    if not view.erased:
        _add_files(found, view, lineage, ref, op, named)
    return found


def _maker_of_file(
    view: RunView, lineage: FileLineage, subject: str
) -> tuple[OperationRef | None, list[FileRef]]:
    """The step that made the file, or the source node that was given it. None if there is no such file."""
    files = [] if view.erased else lineage.find(subject)
    makers = list({ref.id: ref for file in files for ref in lineage.makers.get(file, ())}.values())
    if len({file.digest for file in files}) > 1:
        some = ", ".join(repr(ref.id) for ref in makers[:5]) + ", ..." * (len(makers) > 5)
        raise Refused(
            f"run {view.id!r} has {len(files):,} files called {subject!r}. Give a path or a digest, "
            f"or the operation that made the one that you mean: {some}",
            code="CH-5020",
        )
    if files and not makers:
        root = view.sparse_program.root
        sources = (
            (name, view.get(name, Operation)) for name, node in root.nodes.items() if node.type == "source"
        )
        makers = [
            root.ref(name) for name, op in sources if op and files[0] in lineage.files.in_ports(op.outputs)
        ]
    return (makers[0], files) if makers else (None, [])


def _add_files(
    found: Explanation,
    view: RunView,
    lineage: FileLineage,
    ref: OperationRef,
    op: Operation,
    named: list[FileRef],
) -> None:
    """Traces the files that were named, or else those of the output or the operation."""
    outputs = (view.result() or RunResult("")).outputs
    ports = {found.output: outputs[found.output]} if found.output in outputs else op.outputs or op.received
    files = named or lineage.files.in_ports(ports)
    before = (view.get(one.operation, Operation) or Operation() for one in found.upstream)
    if not (
        files or lineage.files.taken(ref, op) or any(lineage.files.in_ports(one.outputs) for one in before)
    ):
        return
    for file in dict.fromkeys(files):
        known = lineage.makers.get(file, [])
        own = [maker for maker in known if maker.id == ref.id]
        found.files += [lineage.describe(file, one) for one in own or known] or [lineage.describe(file, None)]
    makers = [view.sparse_program.locate(one.operation) for one in found.files if one.operation]
    trace = lineage.trace(makers or [ref])
    found.made_from, found.source_files = trace.between, trace.sources


def _locate(view: RunView, operation: str) -> OperationRef | None:
    try:
        ref = view.sparse_program.locate(operation)
    except (LookupError, ValueError, RecursionError):
        return None
    if ref.scope.owner is not None and view.get(operation, Operation) is None:
        hint = spelling_hint(operation) or f"; explain {ref.scope.owner.id!r} to see why"
        raise NotFound(f"run {view.id!r} has no operation {operation!r}{hint}")
    return ref


def _producer(view: RunView, output: str) -> OperationRef:
    root, graph = view.sparse_program.root, view.sparse_program.plan.graphs[0]
    if output not in graph.outputs:
        view.all_fields()  # Raises if the evidence has been removed.
        hint = spelling_hint(output) or did_you_mean(output, [*graph.outputs, *graph.nodes])
        raise NotFound(f"run {view.id!r} has no node or output {output!r}{hint}")
    sink, port = graph.outputs[output]
    op = view.get(sink, Operation)
    is_delivered = op and port in (op.received or ()) and port not in op.undelivered
    links = graph.nodes[sink].links if is_delivered else ()
    source = next((link.source for link in links if link.kind == "data" and link.to_port == port), sink)
    return root.ref(operation_of(root, source))


def _attempts(events: list[EventLine]) -> Iterator[ExplainedAttempt]:
    tracker = AttemptTracker()
    for attempt in tracker.ended_by(events):
        start, move = attempt.start, attempt.end.decode(MoveEvent)
        error = f"{move.error.code} {move.error.message}" if move.error else move.excused
        times = start.time / 1000, attempt.end.time / 1000
        yield ExplainedAttempt(start.attempt, start.worker, *times, attempt.ending, error)
    for start in tracker.running.values():
        yield ExplainedAttempt(start.attempt, start.worker, start.time / 1000)


def _add_history(found: Explanation, events: list[EventLine]) -> None:
    found.attempts = list(_attempts(events))
    for event in events:
        if event.event == kinds.FactsEvent.NAME:
            _add_facts(found, own_facts(event))
        elif event.event == kinds.ReusedEvent.NAME:
            reused = event.decode(kinds.ReusedEvent)
            found.reused, origin = msgspec.structs.asdict(reused), _REUSE.get(reused.kind, "the record")
            found.why.append(
                f"no step was called: its result came from {origin}, and was made in run {reused.source!r}"
            )
        elif event.event == kinds.DecisionEvent.NAME:
            found.why.append(f"{event.decode(kinds.DecisionEvent).by} decided it")
        elif event.event == kinds.SettledEvent.NAME:
            settled = event.decode(kinds.SettledEvent)
            found.why.append(f"its effect was in doubt, and was settled as {settled.status} by {settled.by}")
    if found.cache and found.cache["result"] != "hit":
        verb = "missed the cache" if found.cache["result"] == "miss" else "could not use the cache"
        found.why.append(f"it {verb}: {found.cache.get('reason')}")
    elif found.cache:
        found.why.append("it hit the cache: no part of its key had changed")


def _add_facts(found: Explanation, facts: OwnFacts) -> None:
    found.environment = facts.environment or found.environment
    found.artifacts = facts.artifacts or found.artifacts
    if facts.cache is not None:
        named = msgspec.to_builtins(facts).items()
        parts = {name.removeprefix("cache_"): fact for name, fact in named if name.startswith("cache_")}
        found.cache = {"result": facts.cache, **parts}


def _items(view: RunView, ref: OperationRef) -> ItemSummary:
    """Sums up the iterations of a loop, or those of a loop's member."""
    suffix = loop_member_suffix(ref.node.loop.body if ref.node.loop else ref.node.id)

    def is_item(operation: str) -> bool:
        if ref.node.loop:
            return operation.endswith(suffix) and is_in_iteration_of(operation, ref.id)
        return operation.endswith(suffix) and operation.startswith(ref.scope.prefix)

    fates = {
        name: f"taken from {op.reused}" if op.reused else op.visible_state.lower()
        for name, text in view.all_fields()
        if is_operation(name) and is_item(name) and (op := msgspec.json.decode(text, type=Operation))
    }
    notable: dict[str, str] = {}
    for event in view.events(mentioning=suffix):
        if is_item(event.operation) and len(notable) < _MOST_ITEMS:
            if event.event == kinds.FactsEvent.NAME and (facts := own_facts(event)).cache == "miss":
                notable[event.operation] = f"missed the cache: {facts.cache_reason}"
            elif event.event.endswith(">" + FAILED) and (error := event.decode(MoveEvent).error):
                notable[event.operation] = f"failed: {error.code} {error.message}"
    return ItemSummary(dict(Counter(fates.values())), notable)


def _upstream(view: RunView, start: OperationRef) -> list[Upstream]:
    """Lists what the operation read, breadth first, so that the nearest are those that are shown."""
    found: list[Upstream] = []
    refs, seen = [start], {start.id}
    for ref in refs:
        for name in sources_of(ref):
            if name not in seen and len(found) < _MOST_UPSTREAM:
                seen.add(name)
                refs.append(source := view.sparse_program.locate(name))
                op = view.get(name, Operation) or Operation(PENDING)
                execution = execution_fingerprint(source.node, op)
                found.append(Upstream(name, ref.id, op.visible_state, op.attempt, execution, op.reused))
    return found
