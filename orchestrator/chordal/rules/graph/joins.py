"""Whether a node starts, waits, or can no longer be reached."""

from enum import Enum
from typing import NamedTuple

from chordal.language.expressions.evaluation import holds
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader, sources_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.lifecycle import FAILED, SUCCESSFUL, UNREACHED
from chordal_shared.model.plan import FORWARD, Link, Node
from chordal_shared.model.records import Operation

_FEW_SOURCES = 32


class EdgeState(Enum):
    OPEN = "open"
    SATISFIED = "satisfied"
    NEGATIVE = "negative"
    BLOCKED = "blocked"
    """Its source failed, which keeps an `all` join shut."""


class Gate(Enum):
    WAIT = "wait"
    START = "start"
    DEAD = "dead"


class Judgement(NamedTuple):
    gate: Gate
    undelivered: tuple[str, ...] = ()
    failure: Failure | None = None
    fired: tuple[str, ...] = ()
    """The failed nodes whose error edges lead here."""


_START = Judgement(Gate.START)
Edges = list[tuple[Link, EdgeState]]


def judge_links(tx: Transaction, at: OperationRef) -> Judgement:
    node = at.node
    if node.sources == 1 == len(node.links) and _follows_plainly(tx, at, node.links[0]):
        return _START
    if node.sources > _FEW_SOURCES and _lacks_a_needed_source(tx, at):
        return Judgement(Gate.WAIT)
    edges, failure = resolve_edges(tx, at, node.links)
    if not node.awaits and edges and all(edge is EdgeState.SATISFIED for _, edge in edges) and node.flows:
        gate = Gate.START if node.entry or any(link.kind != "invariant" for link in node.links) else Gate.DEAD
        return Judgement(gate, failure=failure)
    gate = _gate(node, edges)
    if gate is Gate.START and not all(tx.peek_all_settled([at.frame.prefix + read for read in node.awaits])):
        gate = Gate.WAIT
    fired = tuple(link.source for link, edge in edges if link.kind == "error" and edge is EdgeState.SATISFIED)
    return Judgement(gate, undelivered(edges), failure, fired)


def _follows_plainly(tx: Transaction, at: OperationRef, link: Link) -> bool:
    """The commonest case by far, told without the general machinery."""
    if link.condition is not None or link.kind == "invariant" or at.frame.kind != "graph":
        return False
    return (
        at.node.flows
        and _edge(at, link, tx.peek_settled(at.frame.prefix + link.source)) is EdgeState.SATISFIED
    )


def _lacks_a_needed_source(tx: Transaction, at: OperationRef) -> bool:
    """A quick look that spares a wide join from being read in full at every further arrival."""
    if at.node.quorum is None and at.node.id not in at.frame.graph_index.handlers:
        return False
    return not all(
        tx.peek_all_settled(
            [at.frame.prefix + name for name in at.frame.graph_index.inbound_edges(at.node).needed]
        )
    )


def undelivered(edges: Edges) -> tuple[str, ...]:
    return tuple(
        link.to_port or "" for link, edge in edges if link.kind == "data" and edge is not EdgeState.SATISFIED
    )


def resolve_edges(
    tx: Transaction, at: OperationRef, links: list[Link] | tuple[Link, ...]
) -> tuple[Edges, Failure | None]:
    """An edge whose condition raises counts as satisfied: it leads to a node that fails with that error."""
    edges, failure = [], None
    for link, source in zip(links, sources_of(tx, at.frame, links), strict=True):
        edge = _edge(at, link, source)
        if edge is EdgeState.SATISFIED and link.condition is not None:
            try:
                if not all(tx.peek_all_settled([at.frame.home.prefix + read for read in link.awaits])):
                    edge = EdgeState.OPEN
                elif not holds(link.condition, Reader(tx, at.frame)):
                    edge = EdgeState.NEGATIVE
            except Fault as fault:
                failure = failure or fault.failure
        edges.append((link, edge))
    return edges, failure


def threshold(tx: Transaction, source: OperationRef, op: Operation, target: OperationRef) -> int:
    """From how many arrivals on this one could decide `target`."""
    node = target.node
    if node.sources > _FEW_SOURCES:
        if node.quorum is not None or node.id in target.frame.graph_index.handlers:
            _count_towards_opening(tx, source, target)
        return node.sources
    smooth = op.state in SUCCESSFUL and not op.withheld and op.chosen in (None, node.id)
    return node.sources if smooth and node.quorum is None and all(map(_is_plain, node.links)) else 1


def _count_towards_opening(tx: Transaction, source: OperationRef, target: OperationRef) -> None:
    """Judging a wide join reads all its sources, so it is put off until counts show that it may decide."""
    node, ways = target.node, target.frame.graph_index.inbound_edges(target.node)

    def count(name: str, enough: int) -> None:
        tx.arrive(f"@{name}:{target.id}", max(enough, 1), 0, "judge", target.id)

    edges = resolve_edges(tx, target, ways.by_source.get(source.node.id, []))[0]
    others = [(link, edge) for link, edge in edges if link.kind != "error"]
    if any(link.kind == "error" and edge is not EdgeState.NEGATIVE for link, edge in edges):
        count("fired", 1)
    if node.id in target.frame.graph_index.handlers and (others or not edges):
        count("informed", node.sources - ways.failing)
    if node.quorum is None:
        return
    if source.node.id in ways.needed:
        count("needed", len(ways.needed))
    elif not edges or any(link.kind not in FORWARD for link, _ in others):
        count("consulted", 1)
    for link, edge in others:
        if link.kind in FORWARD and edge in (EdgeState.SATISFIED, EdgeState.OPEN):
            count("for", node.quorum)
        elif link.kind in FORWARD:
            count("against", ways.forward - node.quorum + 1)


def _is_plain(link: Link) -> bool:
    return link.condition is None and link.kind != "error"


def _edge(at: OperationRef, link: Link, source: Operation | None) -> EdgeState:
    if source is None:
        return EdgeState.OPEN
    state, kind = source.state, link.kind
    if state == UNREACHED or source.withheld:
        return EdgeState.NEGATIVE
    if kind != "case" and source.chosen not in (None, at.node.id):
        rejected = any(case.target == at.node.id for case in at.frame.nodes[link.source].cases)
        if rejected:
            return EdgeState.NEGATIVE
    if kind == "dependency":
        return EdgeState.SATISFIED
    if kind == "error":
        return EdgeState.SATISFIED if state == FAILED else EdgeState.NEGATIVE
    if kind == "case":
        return EdgeState.SATISFIED if source.chosen == at.node.id else EdgeState.NEGATIVE
    if state in SUCCESSFUL:
        return EdgeState.SATISFIED
    return EdgeState.BLOCKED if state == FAILED and not link.bypassed else EdgeState.NEGATIVE


def _gate(node: Node, edges: Edges) -> Gate:
    if not node.flows:
        return Gate.DEAD
    errors = {edge for link, edge in edges if link.kind == "error"}
    needed = {edge for link, edge in edges if link.required}
    inputs = {edge for link, edge in edges if link.kind in ("data", "dependency", "invariant")}
    if needed & {EdgeState.NEGATIVE, EdgeState.BLOCKED}:
        gate = Gate.DEAD
    elif EdgeState.SATISFIED in errors:
        gate = Gate.WAIT if EdgeState.OPEN in inputs else Gate.START
    else:
        gate = _forward_gate(node, edges, is_handler=bool(errors))
    if gate is Gate.DEAD:
        # Even a handler that cannot run waits for its sources, so that it can say that it did not.
        return Gate.WAIT if EdgeState.OPEN in errors else Gate.DEAD
    invariants = {edge for link, edge in edges if link.kind == "invariant"}
    return Gate.WAIT if EdgeState.OPEN in needed | invariants else gate


def _forward_gate(node: Node, edges: Edges, *, is_handler: bool) -> Gate:
    cases = {edge for link, edge in edges if link.kind == "case"}
    control = {edge for link, edge in edges if link.kind == "control"}
    forward = [edge for link, edge in edges if link.kind in FORWARD]
    if (cases and not cases & {EdgeState.SATISFIED, EdgeState.OPEN}) or (
        is_handler and not control and not cases
    ):
        return Gate.DEAD
    if not forward:
        gate = Gate.START if cases or node.entry else Gate.DEAD
    elif node.quorum is None:
        gate = _all_gate(set(forward), control)
    else:
        satisfied = forward.count(EdgeState.SATISFIED)
        possible = satisfied + forward.count(EdgeState.OPEN)
        gate = Gate.START if satisfied >= node.quorum else Gate.WAIT if possible >= node.quorum else Gate.DEAD
    return Gate.WAIT if gate is Gate.START and cases and EdgeState.SATISFIED not in cases else gate


def _all_gate(forward: set[EdgeState], control: set[EdgeState]) -> Gate:
    # Data alone must not start a node whose control path was refused: it would pay a declined invoice.
    if EdgeState.BLOCKED in forward or (control and not control & {EdgeState.SATISFIED, EdgeState.OPEN}):
        return Gate.DEAD
    if EdgeState.OPEN in forward:
        return Gate.WAIT
    return Gate.START if EdgeState.SATISFIED in forward else Gate.DEAD
