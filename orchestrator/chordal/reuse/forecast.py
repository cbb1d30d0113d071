"""The dry run: says what a run would do, without running any step.

The real rules carry it as far as known results go: inherited ones, and those in the cache.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from chordal.reuse.cache_reader import CacheReader
from chordal.reuse.content import EarlierFiles
from chordal.reuse.memory_snapshot import MemorySnapshot
from chordal.rules import actions
from chordal.rules.attempts.claims import StepTerms, make_claim
from chordal.rules.digests import digest_of
from chordal.rules.graph_index import OperationRef, Program
from chordal.rules.inputs import loop_of, loop_with_body, resolve_inputs
from chordal.rules.iterations import iterations_of
from chordal.rules.operations.endings import begin_attempt, fail, succeed
from chordal.rules.operations.halts import halt_over
from chordal.rules.reuse.inheritance import prior_of
from chordal.rules.reuse.results import CONFLICT, mark_reused, passes_cache_by
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.files.listing import find_files, whole_pattern
from chordal_shared.files.locations import is_url
from chordal_shared.files.reference import MARK, FileError
from chordal_shared.model.attempt import Contract
from chordal_shared.model.events import ReusedEvent, UnknownEvent
from chordal_shared.model.lifecycle import FAILED, READY, RUNNING, SUCCEEDED
from chordal_shared.model.operation_id import ancestry_of, stable_id, subworkflow_prefix
from chordal_shared.model.plan import Node, Plan
from chordal_shared.model.prior_results import PriorResult
from chordal_shared.model.records import Head, Operation, blob_digest
from chordal_shared.policy import denied_effect, load_policy
from chordal_shared.settings import Settings
from chordal_shared.steps.builtin import LIST_FILES

Action = Literal["reuse", "run", "wait", "hold", "fail", "conflict", "follow", "look"]
MAY_BE_CACHED = "; the cache may have it"
"""Ends the `why` of a step that could not be looked up, for want of its code."""
_LARGEST_ITEM, _LARGEST_ITEM_WITH_A_FILE = 200, 1000
_WAITS = {"person": "a person", "event": "a signal", "timer": "its time"}


class ForecastEntry(msgspec.Struct, frozen=True):
    operation: str
    node: str
    why: str
    item: Any = None
    """The item of its `forEach`, unless that is large."""


class Forecast(msgspec.Struct):
    """Operations, by what would become of them."""

    reuse: list[ForecastEntry] = []
    run: list[ForecastEntry] = []
    wait: list[ForecastEntry] = []
    hold: list[ForecastEntry] = []
    fail: list[ForecastEntry] = []
    conflict: list[ForecastEntry] = []
    follow: list[ForecastEntry] = []
    """Nodes that come after something that has to run or wait, so that their fate is not known yet."""
    keep: list[ForecastEntry] = []
    """Effects of earlier runs among those. Each is taken over when the run gets there, and not made again."""
    leave: list[ForecastEntry] = []
    """Effects that stand, and that the run would neither take over nor undo."""
    look: list[ForecastEntry] = []
    """Steps that list files. The forecast has made each listing itself, and the run makes it again."""
    drop: list[ForecastEntry] = []
    """The earlier run's items whose keys are no longer in their loop's list."""
    unread: list[ForecastEntry] = []
    """Those of `reuse` that gave a loop a list in which items failed."""

    def to_json(self) -> dict[str, Any]:
        lists: dict[str, Any] = msgspec.to_builtins(self)
        return {"counts": {action: len(found) for action, found in lists.items()}, **lists}


def make_forecast(
    plan: Plan,
    inputs: Mapping[str, bytes],
    head: Head,
    settings: Settings,
    *,
    fields: Mapping[str, object] | None = None,
    blob: Callable[[str], bytes] | None = None,
    first: Callable[[Transaction], None] | None = None,
    cache: CacheReader | None = None,
    earlier: EarlierFiles | None = None,
    lists_files: bool = True,
) -> Forecast:
    """Forecasts a run that starts with `fields` and then applies `first`. `blob` reads their large values."""
    texts = {field: msgspec.json.encode(value).decode() for field, value in (fields or {}).items()}
    run = MemorySnapshot(head, Program(_without_limits(plan)), settings, texts, blob)
    run.records.update(fields or {})

    def submit(tx: Transaction) -> None:
        run.head = replace(head, inputs={name: tx.store(text) for name, text in inputs.items()})
        if first is not None:
            first(tx)
        actions.submit(tx, run.head)

    return _Forecaster(run, cache, earlier, lists_files).forecast(submit)


def _without_limits(plan: Plan) -> Plan:
    """The plan with no limits, so that no item is kept waiting behind another that would have to run."""

    def widened(node: Node) -> Node:
        if node.loop and node.loop.kind in ("forEach", "times"):
            at_once = max(node.loop.max_iterations, 1)
            return replace(node, loop=replace(node.loop, max_concurrency=at_once, ordered_by=None))
        return replace(node, limits=()) if node.limits else node

    graphs = (replace(g, nodes={name: widened(node) for name, node in g.nodes.items()}) for g in plan.graphs)
    return replace(plan, graphs=tuple(graphs))


class _Forecaster:
    """Stands in for the workers: it gives each ready step its cached result, or notes why it must run."""

    def __init__(
        self, run: MemorySnapshot, cache: CacheReader | None, earlier: EarlierFiles | None, lists_files: bool
    ) -> None:
        self._lists_files = lists_files
        self._run, self._cache, self._earlier = run, cache, earlier
        self._reasons: dict[str, str] = {}
        self._operations: dict[str, None] = {}
        self._ready: deque[OperationRef] = deque()

    def forecast(self, submit: Callable[[Transaction], None]) -> Forecast:
        self._apply(submit)
        while self._ready:
            self._apply(partial(self._try_step, self._ready.popleft()))
        forecast, tx = Forecast(), Transaction(self._run)
        open_scopes = [self._run.program.root]
        for operation in self._operations:
            ref, op = tx.locate(operation), self._run.records[operation]
            if fate := self._fate(ref, op):
                getattr(forecast, fate[0]).append(_entry(ref, op, fate[1]))
            elif op.waiting == "children" and ref.node.subworkflow:
                open_scopes.append(self._run.program.scope(subworkflow_prefix(ref.attempt_id(op))))
            elif op.waiting == "children" and op.item_count is None:
                forecast.follow.append(ForecastEntry(operation, ref.node.id, "it may go round again"))
        forecast.follow += [
            ForecastEntry(scope.prefix + node.id, node.id, "it comes after work that is still to be done")
            for scope in open_scopes
            for node in scope.nodes.values()
            if node.flows
            and (node.impl or node.loop or node.subworkflow or node.wait or node.type == "human")
            if scope.prefix + node.id not in self._operations
        ]
        forecast.drop = list(self._dropped_items(tx))
        if self._earlier:
            forecast.follow += self._reached_by_files(self._earlier, forecast) if self._lists_files else ()
            forecast.unread = list(self._lists_not_read_again(self._earlier, tx))
        return forecast

    def _reached_by_files(self, earlier: EarlierFiles, forecast: Forecast) -> list[ForecastEntry]:
        """The steps inside the nodes ahead that the change reaches, to judge by the earlier run."""
        ahead = {entry.operation for entry in forecast.follow}
        starts = [entry.operation for entry in (*forecast.run, *forecast.drop)]
        return [
            ForecastEntry(name, ref.node.id, f"it took {file.name}, which may change")
            for ref, file in earlier.reached_from(starts)
            if (name := stable_id(ref.id)) not in ahead and not ahead.isdisjoint(ancestry_of(name))
        ]

    def _lists_not_read_again(self, earlier: EarlierFiles, tx: Transaction) -> Iterator[ForecastEntry]:
        for name, (ref, op) in earlier.operations.items():
            loop = ref.node.loop
            if not (loop and loop.over and loop.over.tree[0] == "out") or op.keyed_by_file:
                continue
            source = stable_id(ref.scope.prefix) + (node := loop.over.tree[1])
            is_reused = source in self._operations and self._run.records[source].reused
            has_failed = (op.unsuccessful or {}).get(loop.body) == FAILED
            if has_failed and is_reused and tx.locate(source).node.impl and not prior_of(tx, source).effect:
                why = f"{name} will get the items that failed as they were"
                yield ForecastEntry(source, node, f"{why}; if you have mended them, add --rerun {node}")

    def _dropped_items(self, tx: Transaction) -> Iterator[ForecastEntry]:
        for name, (ref, op) in self._earlier.operations.items() if self._earlier else ():
            if name not in self._operations and isinstance(ref.scope.label, str) and loop_with_body(ref):
                owner = stable_id(loop_of(ref.scope)[0].id)
                loop = self._run.records[owner] if owner in self._operations else None
                if loop and loop.items_digest and loop.state != FAILED:
                    keys = iterations_of(tx, tx.locate(owner), loop).index_of_key
                    if ref.scope.label not in keys:
                        yield _entry(ref, op, "its key is no longer in the list")

    def _apply(self, rule: Callable[[Transaction], None]) -> None:
        for tx in self._run.apply(rule):
            self._operations.update(dict.fromkeys(tx.tallies_before))
            self._ready += (ref for ref, _ in tx.ready)
            for event in tx.events:
                if isinstance(detail := event[-1], ReusedEvent):
                    self._reasons[event[0]] = f"{detail.kind}: from run {detail.source!r}"
                elif isinstance(detail, UnknownEvent):
                    self._reasons[event[0]] = detail.why or ""

    def _try_step(self, ref: OperationRef, tx: Transaction) -> None:
        op = tx.read(ref.id)
        if op is None or op.state != READY or halt_over(tx, ref):
            return
        try:
            inputs = resolve_inputs(tx, ref, op)
        except Fault as fault:
            fail(tx, ref, tx.edit(ref.id), fault.failure)
            return
        if ref.node.impl == LIST_FILES:
            self._reasons[ref.id] = (
                self._list_files(tx, ref, inputs) if self._lists_files else "it lists files"
            )
            return
        changed = self._earlier.what_changed(ref, inputs) if self._earlier else None
        why = changed or _why_not_inherited(tx, ref, op)
        if ref.node.cache and self._cache is not None:
            claim = make_claim(tx, ref, op, ref.node, inputs, StepTerms(Contract(), None))
            found = self._cache.look_up(claim.invocation)
            if entry := found.entry:
                op = tx.edit(ref.id)
                begin_attempt(tx, ref, op)
                mark_reused(tx, ref, op, "cache", entry.run)
                succeed(tx, ref, op, {name: tx.store(bytes(text)) for name, text in entry.outputs.items()})
                return
            why = f"cache miss: {changed or found.why}"
        elif ref.node.cache and not passes_cache_by(tx.run.head, ref.id):
            why += MAY_BE_CACHED
        self._reasons[ref.id] = why

    def _list_files(self, tx: Transaction, ref: OperationRef, inputs: dict[str, Any]) -> str:
        """Ends the step with what this process finds, if it may look and can. Returns what to say of it."""
        pattern, under = inputs.get("pattern"), inputs.get("under") or ""
        if not (isinstance(pattern, str) and isinstance(under, str) and len(ref.node.outputs) == 1):
            return "it lists files"
        try:
            effect = "network" if is_url(whole_pattern(pattern, under)) else "files"
            if problem := denied_effect(ref.node, load_policy(self._run.settings), effect):
                return f"it {problem}"
            found = [file.to_json() for file in find_files(pattern, under)]
        except FileError as error:
            return f"it lists files, and this command could not: {error.message}"
        op = tx.edit(ref.id)
        begin_attempt(tx, ref, op)
        op.inputs_digest = digest_of(inputs)
        succeed(tx, ref, op, {ref.node.outputs[0].name: tx.store(msgspec.json.encode(found))})
        return f"it finds {len(found):,}"

    def _fate(self, ref: OperationRef, op: Operation) -> tuple[Action, str] | None:
        why = self._reasons.get(ref.id, "")
        if op.state == FAILED and op.failure and op.failure.code == CONFLICT:
            return "conflict", op.failure.message
        if op.state == FAILED and op.reused:
            why = f"its failure stands, as a handler's effect took its place; --rerun {ref.id} tries it"
            return "fail", why
        if op.state == FAILED and op.failure and op.failure.code != "CH-4110":
            return "fail", f"{op.failure.code} {op.failure.message}"
        if op.reused:
            return "reuse", why
        if op.state == SUCCEEDED and ref.node.impl == LIST_FILES:
            return "look", why
        if op.state == RUNNING and op.effect:
            return "hold", why
        if op.state == RUNNING and op.waiting in _WAITS:
            return "wait", f"it waits for {_WAITS[op.waiting]}"
        return ("run", why) if op.state == READY else None


def _entry(ref: OperationRef, op: Operation, why: str) -> ForecastEntry:
    text = bytes(op.item)
    is_small = 0 < len(text) <= (_LARGEST_ITEM_WITH_A_FILE if MARK in text else _LARGEST_ITEM)
    item = msgspec.json.decode(text) if is_small and not blob_digest(op.item) else None
    return ForecastEntry(ref.id, ref.node.id, why, item)


def _why_not_inherited(tx: Transaction, ref: OperationRef, op: Operation) -> str:
    if tx.run.head.lineage is None:
        return "it is not cached"
    prior = prior_of(tx, ref.id)
    if prior == PriorResult():
        return "it has not run yet"
    if prior.rerun:
        return "it was asked to run again"
    if prior.changed:
        return f"the {'folder' if prior.changed.is_listed else 'file'} {prior.changed.path} has changed"
    if op.generation > prior.generation:
        return "its request has changed, and is made under a new key"
    if prior.successes and ref.node.cache:
        return "its files may have changed"
    if prior.successes:
        return "its inputs or its node have changed, or it comes after a step that ran again"
    if prior.times_undone:
        return "it was compensated, and runs under a new key"
    return "it has no result to take over" if prior.key_sent else "it failed or was stopped, with no effect"
