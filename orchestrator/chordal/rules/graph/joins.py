"""Decides whether a node starts, waits, or can no longer be reached.

A node has no record until that is decided. Each link into it has an `EdgeState`, worked out from its
source's record, and `evaluate` combines those states. A settled source never changes, so none of this is a
checked read, and evaluating a join too early or twice does no harm.

What costs is evaluating it at every arrival, since each evaluation reads all its sources. So a source that
settles only adds one to the join's count, with a `threshold` at which Redis queues an evaluation:

- A source that succeeded, at a join that waits for all of them, asks for none until the last has arrived.
- Any other ending may decide the join early, and asks for one at once.
- A join with more than `_FEW_SOURCES` keeps further counts, such as edges for and against its quorum. It is
  evaluated only when one of them shows that it may be decided, or when the last source has arrived.
"""

from collections.abc import Iterable, Sequence
from enum import Enum

import msgspec

from chordal.language.expressions.evaluation import holds
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader, sources_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
from chordal_shared.model import deferred, fields
from chordal_shared.model.lifecycle import FAILED, SUCCESSFUL, UNREACHED
from chordal_shared.model.plan import FORWARD, Link, Node
from chordal_shared.model.records import Operation

_FEW_SOURCES = 32


class EdgeState(Enum):
    OPEN = "open"
    """Its source, or a node that its condition reads, has not settled."""
    SATISFIED = "satisfied"
    NEGATIVE = "negative"
    """It will never be taken."""
    BLOCKED = "blocked"
    """Its source failed, which keeps an `all` join shut."""


class Readiness(Enum):
    WAIT = "wait"
    START = "start"
    UNREACHABLE = "unreachable"


class Evaluation(msgspec.Struct, frozen=True, gc=False):
    readiness: Readiness
    undelivered: tuple[str, ...] = ()
    failure: Failure | None = None
    """That of an edge's condition, with which the node fails as it starts."""
    failed_sources: tuple[str, ...] = ()
    """The failed nodes whose error edges lead here."""


_START = Evaluation(Readiness.START)
Edges = list[tuple[Link, EdgeState]]


def evaluate(tx: Transaction, ref: OperationRef) -> Evaluation:
    """Whether a node may start, going by those of its sources that have settled."""
    node = ref.node
    if node.sources == 1 == len(node.links) and _follows_plainly(tx, ref, node.links[0]):
        return _START
    if node.entry and node.flows and not (node.links or node.awaits):
        return _START
    if node.sources > _FEW_SOURCES and _lacks_a_needed_source(tx, ref):
        return Evaluation(Readiness.WAIT)
    edges, failure = resolve_edges(tx, ref, node.links)
    if not node.awaits and edges and all(edge is EdgeState.SATISFIED for _, edge in edges) and node.flows:
        is_led_to = node.entry or any(link.kind != "invariant" for link in node.links)
        return Evaluation(Readiness.START if is_led_to else Readiness.UNREACHABLE, failure=failure)
    readiness = _readiness(node, edges)
    if readiness is Readiness.START and not _all_settled(tx, ref.scope.prefix, node.awaits):
        readiness = Readiness.WAIT
    failed_sources = tuple(
        link.source for link, edge in edges if link.kind == "error" and edge is EdgeState.SATISFIED
    )
    return Evaluation(readiness, undelivered(edges), failure, failed_sources)


def _follows_plainly(tx: Transaction, ref: OperationRef, link: Link) -> bool:
    """Whether its one link is plain and satisfied. This is by far the commonest case."""
    if link.condition is not None or link.kind == "invariant" or ref.scope.kind != "graph":
        return False
    source = ref.scope.prefix + link.source
    return ref.node.flows and _edge(ref, link, tx.peek_settled(source)) is EdgeState.SATISFIED


def _lacks_a_needed_source(tx: Transaction, ref: OperationRef) -> bool:
    """A quick look that spares a wide join from being read in full at every further arrival."""
    if ref.node.quorum is None and ref.node.id not in ref.scope.graph_index.handlers:
        return False
    return not _all_settled(tx, ref.scope.prefix, ref.scope.graph_index.inbound_edges(ref.node.id).needed)


def _all_settled(tx: Transaction, prefix: str, nodes: Iterable[str]) -> bool:
    return all(tx.peek_all_settled([prefix + node for node in nodes]))


def undelivered(edges: Edges) -> tuple[str, ...]:
    """The inputs whose data edges have brought nothing."""
    return tuple(
        link.to_port or "" for link, edge in edges if link.kind == "data" and edge is not EdgeState.SATISFIED
    )


def resolve_edges(tx: Transaction, ref: OperationRef, links: Sequence[Link]) -> tuple[Edges, Failure | None]:
    """Each link's state, and the failure of the first condition that raised.

    Such a link counts as satisfied: it leads to a node that fails with that error.
    """
    edges, failure = [], None
    for link, source in zip(links, sources_of(tx, ref.scope, links), strict=True):
        edge = _edge(ref, link, source)
        if edge is EdgeState.SATISFIED and link.condition is not None:
            try:
                if not _all_settled(tx, ref.scope.home.prefix, link.awaits):
                    edge = EdgeState.OPEN
                elif not holds(link.condition, Reader(tx, ref.scope)):
                    edge = EdgeState.NEGATIVE
            except Fault as fault:
                failure = failure or fault.failure
        edges.append((link, edge))
    return edges, failure


def threshold(tx: Transaction, source: OperationRef, op: Operation, target: OperationRef) -> int:
    """The count of arrivals at which `target` is to be evaluated, given how `source` has ended."""
    node = target.node
    if node.sources > _FEW_SOURCES:
        if node.quorum is not None or node.id in target.scope.graph_index.handlers:
            _count_at_wide_join(tx, source, target)
        return node.sources
    succeeded = op.state in SUCCESSFUL and not op.lost_race and op.chosen in (None, node.id)
    return node.sources if succeeded and node.quorum is None and all(map(_is_plain, node.links)) else 1


def _count_at_wide_join(tx: Transaction, source: OperationRef, target: OperationRef) -> None:
    """Adds a source's edges to the counts that show when a wide join may be decided."""
    node, inbound = target.node, target.scope.graph_index.inbound_edges(target.node.id)

    def count(prefix: str, enough: int) -> None:
        tx.arrive(prefix + target.id, max(enough, 1), 0, deferred.EvaluateJoin(target.id))

    edges = resolve_edges(tx, target, inbound.by_source.get(source.node.id, []))[0]
    others = [(link, edge) for link, edge in edges if link.kind != "error"]
    if any(link.kind == "error" and edge is not EdgeState.NEGATIVE for link, edge in edges):
        count(fields.ERROR_EDGES_TAKEN, 1)
    if node.id in target.scope.graph_index.handlers and (others or not edges):
        count(fields.HANDLER_SOURCES_SETTLED, node.sources - inbound.failing)
    if node.quorum is None:
        return
    if source.node.id in inbound.needed:
        count(fields.NEEDED_SOURCES_SETTLED, len(inbound.needed))
    elif not edges or any(link.kind not in FORWARD for link, _ in others):
        count(fields.OTHER_SOURCES_SETTLED, 1)
    for link, edge in others:
        if link.kind in FORWARD and edge in (EdgeState.SATISFIED, EdgeState.OPEN):
            count(fields.EDGES_FOR, node.quorum)
        elif link.kind in FORWARD:
            count(fields.EDGES_AGAINST, inbound.forward - node.quorum + 1)


def _is_plain(link: Link) -> bool:
    return link.condition is None and link.kind != "error"


def _edge(ref: OperationRef, link: Link, source: Operation | None) -> EdgeState:
    if source is None:
        return EdgeState.OPEN
    state, kind = source.state, link.kind
    if state == UNREACHED or source.lost_race:
        return EdgeState.NEGATIVE
    if kind != "case" and source.chosen not in (None, ref.node.id):
        rejected = any(case.target == ref.node.id for case in ref.scope.nodes[link.source].cases)
        if rejected:
            return EdgeState.NEGATIVE
    if kind == "dependency":
        return EdgeState.SATISFIED
    if kind == "error":
        return EdgeState.SATISFIED if state == FAILED else EdgeState.NEGATIVE
    if kind == "case":
        return EdgeState.SATISFIED if source.chosen == ref.node.id else EdgeState.NEGATIVE
    if state in SUCCESSFUL:
        return EdgeState.SATISFIED
    return EdgeState.BLOCKED if state == FAILED and not link.bypassed else EdgeState.NEGATIVE


def _readiness(node: Node, edges: Edges) -> Readiness:
    if not node.flows:
        return Readiness.UNREACHABLE
    errors = {edge for link, edge in edges if link.kind == "error"}
    needed = {edge for link, edge in edges if link.required}
    inputs = {edge for link, edge in edges if link.kind in ("data", "dependency", "invariant")}
    if needed & {EdgeState.NEGATIVE, EdgeState.BLOCKED}:
        readiness = Readiness.UNREACHABLE
    elif EdgeState.SATISFIED in errors:
        readiness = Readiness.WAIT if EdgeState.OPEN in inputs else Readiness.START
    else:
        readiness = _forward_readiness(node, edges, is_handler=bool(errors))
    if readiness is Readiness.UNREACHABLE:
        # Even a handler that cannot run waits for its sources, so that it can say that it did not.
        return Readiness.WAIT if EdgeState.OPEN in errors else Readiness.UNREACHABLE
    invariants = {edge for link, edge in edges if link.kind == "invariant"}
    return Readiness.WAIT if EdgeState.OPEN in needed | invariants else readiness


def _forward_readiness(node: Node, edges: Edges, *, is_handler: bool) -> Readiness:
    cases = {edge for link, edge in edges if link.kind == "case"}
    control = {edge for link, edge in edges if link.kind == "control"}
    forward = [edge for link, edge in edges if link.kind in FORWARD]
    if _are_all_refused(cases) or (is_handler and not control and not cases):
        return Readiness.UNREACHABLE
    if not forward:
        readiness = Readiness.START if cases or node.entry else Readiness.UNREACHABLE
    elif node.quorum is None:
        readiness = _all_readiness(set(forward), control)
    elif (satisfied := forward.count(EdgeState.SATISFIED)) >= node.quorum:
        readiness = Readiness.START
    else:
        possible = satisfied + forward.count(EdgeState.OPEN)
        readiness = Readiness.WAIT if possible >= node.quorum else Readiness.UNREACHABLE
    if readiness is Readiness.START and cases and EdgeState.SATISFIED not in cases:
        return Readiness.WAIT
    return readiness


def _are_all_refused(states: set[EdgeState]) -> bool:
    """Whether there are such edges, and none of them can still be taken."""
    return bool(states) and not states & {EdgeState.SATISFIED, EdgeState.OPEN}


def _all_readiness(forward: set[EdgeState], control: set[EdgeState]) -> Readiness:
    # Data alone must not start a node whose control path was refused: it would pay a declined invoice.
    if EdgeState.BLOCKED in forward or _are_all_refused(control):
        return Readiness.UNREACHABLE
    if EdgeState.OPEN in forward:
        return Readiness.WAIT
    return Readiness.START if EdgeState.SATISFIED in forward else Readiness.UNREACHABLE
