"""Settles from the cache, as a loop starts them, the items that need no step to run.

An item's body is a cached step, or a subworkflow whose steps are all cached and all sure to run. A slot that
could run those steps looks them up for a whole batch of items, one node after another. An item that hits at
every step succeeds in the write that starts it, with no offer. Any other item starts in the usual way, and
nothing of the look-up is recorded.

A subworkflow that is settled so gets one record, which holds its operations as `CachedOperation`s. They have
no events of their own. `history.view` shows them as if each had its record.
"""

from collections.abc import Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

from msgspec import Raw

from chordal.language.expressions.formulas import formula_of
from chordal.rules.digests import digest_and_size
from chordal.rules.graph import starting
from chordal.rules.graph_index import GraphIndex, OperationRef, Scope
from chordal.rules.inputs import resolve_inputs
from chordal.rules.operations import invalidation
from chordal.rules.operations.endings import begin_attempt, succeed
from chordal.rules.operations.halts import halt_over
from chordal.rules.reuse import inheritance, replay
from chordal.rules.reuse.results import mark_reused, passes_cache_by
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.cache_hits import CacheFinder, CacheHit
from chordal_shared.model.deferred import AdvanceLoop
from chordal_shared.model.events import FactsEvent, ReusedEvent
from chordal_shared.model.fields import PAUSE, tally_field
from chordal_shared.model.lifecycle import READY, RUNNING
from chordal_shared.model.operation_id import subworkflow_prefix
from chordal_shared.model.plan import FORWARD, Node
from chordal_shared.model.records import CachedOperation, Operation

Item = tuple[OperationRef, Operation]
"""The body of an iteration, which has a record and has not started."""

_AT_ONCE = 64
FEW = 32
"""How many items are started by a process that cannot look in the cache."""
_WAIT_FOR_A_SLOT = 2.0
_WORK_OF_A_LOOK_UP = 100
"""A loop with a narrow window looks often, and each time may wait for the store."""
_MOST_BYTES = 8 << 20
"""Of inputs and outputs, in one batch."""
_MOST_NODES = 50
_UNREMARKABLE = {"exit_status": 0}
"""The facts of most commands, which are not worth an event."""
_PENDING = Operation()


def may_be_cached(body: Node) -> bool:
    return bool(body.cache or body.subworkflow) and _is_plain(body)


def first_few(tx: Transaction, loop: OperationRef, body: Node, allowed: int) -> int:
    """How many of a loop's first items to start, if `allowed` may be.

    A client or a keeper cannot look in the cache. It leaves most of them to the slot that ends the first, or
    to a timer if none has ended soon.
    """
    run = tx.run
    if run.cache is not None or allowed <= 2 * FEW or not _is_wanted(tx) or run.head.simulated:
        return allowed
    if not (may_be_cached(body) and _nodes_of(tx, loop.scope, body)):
        return allowed
    tx.set_timer(_WAIT_FOR_A_SLOT, AdvanceLoop(loop.id))
    return FEW


def settle(tx: Transaction, items: Sequence[Item]) -> None:
    """Ends those items that the cache answers for. Their bodies are of one node, which `may_be_cached`."""
    run = tx.run
    if not items or run.cache is None or not _is_wanted(tx):
        return
    body = items[0][0]
    if (lookup := _LookUp.of(tx, run.cache, body)) is None:
        return
    if run.refusal or tx.read_field(PAUSE, bool) or halt_over(tx, body):
        return
    tx.work += _WORK_OF_A_LOOK_UP
    for first in range(0, len(items), _AT_ONCE):
        # In a first run everything misses, so after many misses one item stands for the next few.
        group = items[first : first + _AT_ONCE]
        if lookup.has_hit:
            lookup.settle(group)
        elif lookup.settle(group[:1]):
            lookup.settle(group[1:])


def _is_wanted(tx: Transaction) -> bool:
    # A run with no group may be sealed by a worker of 0.1.0, which does not know cached operations.
    head = tx.run.head
    return bool(head.group) and head.no_cache is not True and not replay.is_replay(tx)


def _nodes_of(tx: Transaction, scope: Scope, body: Node) -> tuple[GraphIndex, list[Node]] | None:
    """The nodes that an item has to pass, in order, with their graph. None if they need a worker."""
    if scope.is_covered or any(port.default for port in body.outputs):
        return None
    if body.subworkflow is None:
        return (scope.graph_index, [body]) if body.impl else None
    if (number := body.subworkflow.graph) is None:
        return None
    index = tx.run.program.graph_indexes[number]
    nodes = tx.run.remember(f"cached nodes {number}", lambda: _in_order(index))
    fits = all(port.name in index.graph.outputs for port in body.outputs)
    return (index, nodes) if fits and nodes and any(node.impl for node in nodes) else None


def _must_be_offered(tx: Transaction, ref: OperationRef) -> bool:
    """Whether a resume or a fork has more to do about it than to ask the cache."""
    prior = inheritance.prior_of(tx, ref.id)
    return bool(prior.effect or prior.failure or prior.key_use) or passes_cache_by(tx.run.head, ref.id)


def _is_plain(node: Node) -> bool:
    """Whether it is sure to start, and leaves nothing but its outputs."""
    is_special = node.guard or node.compensators or node.artifacts
    return not is_special and all(link.condition is None for link in node.links)


def _in_order(graph_index: GraphIndex) -> list[Node] | None:
    """The nodes, each after those that it follows. None unless each is sure to run, and needs no worker."""
    nodes = graph_index.graph.nodes
    if len(nodes) > _MOST_NODES:
        return None
    for node in nodes.values():
        needs_no_worker = node.cache if node.impl else node.type in ("source", "sink") or formula_of(node)
        is_joined_plainly = node.quorum is None and all(link.kind in FORWARD for link in node.links)
        if not (needs_no_worker and is_joined_plainly and _is_plain(node) and node.flows):
            return None
        if not (node.entry or node.links):
            return None
    before = {name: [*(link.source for link in node.links), *node.awaits] for name, node in nodes.items()}
    return [nodes[name] for name in TopologicalSorter(before).static_order()]


class _Trial:
    """One item on its way through the cache. `scope` is that of the nodes that it passes."""

    __slots__ = ("body", "facts", "op", "passed", "received", "scope")

    def __init__(self, body: OperationRef, op: Operation) -> None:
        self.body, self.op, self.scope = body, op, body.scope
        self.received: dict[str, Raw] = {}
        self.passed: list[CachedOperation] = []
        self.facts: list[tuple[str, dict[str, Any]]] = []


_Hit = tuple[_Trial, OperationRef, CacheHit, dict[str, Raw], str]
"""A step that is in the cache, with its outputs as a record holds them, and the digest of its inputs."""


class _LookUp:
    """Takes items through `nodes`. `codes` has the digest of each step's code."""

    def __init__(
        self, tx: Transaction, cache: CacheFinder, index: GraphIndex, nodes: list[Node], codes: dict[str, str]
    ) -> None:
        self._tx, self._cache, self._index, self._nodes, self._codes = tx, cache, index, nodes, codes
        self._is_special = bool(tx.run.head.lineage or tx.run.head.no_cache)
        self.has_hit = True
        """False if none of the last items was settled."""
        self.size = 0

    @classmethod
    def of(cls, tx: Transaction, cache: CacheFinder, body: OperationRef) -> "_LookUp | None":
        if (found := _nodes_of(tx, body.scope, body.node)) is None:
            return None
        (index, nodes), codes = found, {}
        for node in nodes:
            if node.impl:
                if (code := cache.code_digest(node, index.graph)) is None:
                    return None
                codes[node.id] = code
        return cls(tx, cache, index, nodes, codes)

    def settle(self, items: Sequence[Item]) -> bool:
        """Returns whether it settled any."""
        self.has_hit = False
        if not items or self.size > _MOST_BYTES:
            return False
        if items[0][0].node.subworkflow:
            draft = Transaction(self._tx.run)
            for trial in self._through_subworkflow(draft, items):
                with suppress(Fault):
                    self._end_subworkflow(draft, trial)
        else:
            trials = [_Trial(*item) for item in items]
            for trial, _, hit, outputs, digest in self._hits(self._tx, items[0][0].node, trials):
                self._end_step(trial, hit, outputs, digest)
        return self.has_hit

    def _hits(self, tx: Transaction, node: Node, trials: list[_Trial]) -> list[_Hit]:
        asked, inputs, hits = [], [], []
        for trial in trials:
            if self.size > _MOST_BYTES:
                break
            ref = trial.scope.ref(node.id)
            if self._is_special and _must_be_offered(tx, ref):
                continue
            with suppress(Fault):
                values = resolve_inputs(tx, ref, trial.op if node is trial.body.node else _PENDING)
                digest, size = digest_and_size(values)
                asked.append((trial, ref, digest))
                inputs.append(values)
                self.size += size
        found = self._cache.find(node, self._index.graph, inputs)
        for (trial, ref, digest), hit in zip(asked, found, strict=True):
            if hit is not None:
                self.size += sum(map(len, hit.outputs.values()))
                with suppress(Fault):
                    outputs = {name: tx.store(bytes(text)) for name, text in hit.outputs.items()}
                    hits.append((trial, ref, hit, outputs, digest))
        return hits

    def _begin(self, ref: OperationRef, op: Operation) -> None:
        tx = self._tx
        tx.move(ref, op, READY)
        if tx.run.head.lineage:
            prior = inheritance.prior_of(tx, ref.id)
            op.generation, op.fence = prior.generation, prior.fence
            invalidation.member_before(tx, ref)
        begin_attempt(tx, ref, op)
        self.has_hit = True

    def _end_step(self, trial: _Trial, hit: CacheHit, outputs: dict[str, Raw], digest: str) -> None:
        tx, ref, op = self._tx, trial.body, trial.op
        self._begin(ref, op)
        op.inputs_digest, op.code_digest = digest, self._codes[ref.node.id]
        facts = {"cache_key": hit.key, "cache_parts": hit.parts, **hit.facts, "cache": "hit"}
        tx.record(ref.id, FactsEvent.of(facts), op.attempt)
        mark_reused(tx, ref, op, "cache", hit.run)
        succeed(tx, ref, op, outputs)

    def _through_subworkflow(self, draft: Transaction, items: Sequence[Item]) -> list[_Trial]:
        """Returns the items that got through. Their operations end in `draft`, which is never committed."""
        tx, trials = self._tx, []
        draft.blobs, draft.blobs_tried = tx.blobs, tx.blobs_tried
        for body, op in items:
            if self._is_special and _must_be_offered(tx, body):
                continue
            with suppress(Fault):
                trial = _Trial(body, op)
                trial.received = starting.subworkflow_inputs(tx, body, resolve_inputs(tx, body, op))
                trial.scope = Scope.opened("graph", subworkflow_prefix(body.id), body.id, self._index, body)
                draft.writes[body.id] = Operation(received=trial.received)
                trials.append(trial)
        for node in self._nodes:
            trials = (self._pass_step if node.impl else self._pass_without_a_step)(draft, node, trials)
        return trials

    def _pass_step(self, draft: Transaction, node: Node, trials: list[_Trial]) -> list[_Trial]:
        code, passed = self._codes[node.id], []
        for trial, ref, hit, outputs, digest in self._hits(draft, node, trials):
            op = Operation(RUNNING, inputs_digest=digest, reused="cache", cached_by=hit.run)
            draft.writes[ref.id] = op
            with suppress(Fault):
                succeed(draft, ref, op, outputs)
                inner = CachedOperation(node.id, op.outputs, None, digest, code, hit.run, hit.key)
                trial.passed.append(inner)
                if hit.facts and hit.facts != _UNREMARKABLE:
                    trial.facts.append((ref.id, hit.facts))
                passed.append(trial)
        return passed

    def _pass_without_a_step(self, draft: Transaction, node: Node, trials: list[_Trial]) -> list[_Trial]:
        passed = []
        for trial in trials:
            ref = trial.scope.ref(node.id)
            op = draft.writes[ref.id] = Operation(RUNNING)
            with suppress(Fault):
                starting.run_without_a_step(draft, ref, op)
                trial.passed.append(CachedOperation(node.id, op.outputs, op.received))
                passed.append(trial)
        return passed

    def _end_subworkflow(self, draft: Transaction, trial: _Trial) -> None:
        tx, ref, op = self._tx, trial.body, trial.op
        starting.add_operations(tx, len(trial.passed))
        tx.add(tally_field("done"), len(trial.passed))
        self._begin(ref, op)
        if tx.run.head.lineage:
            invalidation.take_from_draft(tx, draft, ref)
        op.received, op.cached_operations = trial.received, tuple(trial.passed)
        for operation, facts in trial.facts:
            tx.record(operation, FactsEvent.of(facts), 1)
        *earlier, last = dict.fromkeys(inner.cached_by for inner in trial.passed if inner.cached_by)
        for source in earlier:
            tx.record(ref.id, ReusedEvent("cache", source), op.attempt)
        mark_reused(tx, ref, op, "cache", last)
        sinks = {inner.node: inner.received for inner in trial.passed if inner.received}
        given = ((port.name, *self._index.graph.outputs[port.name]) for port in ref.node.outputs)
        succeed(tx, ref, op, {name: sinks[sink][at] for name, sink, at in given if at in sinks.get(sink, ())})
