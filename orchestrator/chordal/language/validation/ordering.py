"""Puts the nodes in order: reports cycles, and sets aside the error edges that would make one."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from chordal.language.document.elements import EdgeElement, TagIndex
from chordal.language.findings import Findings
from chordal.language.validation import graphs
from chordal.language.validation.graphs import AcyclicGraph, Successors, topological_order


class ImplicitEdge(NamedTuple):
    """An order that no `<edge>` states, such as a decision before its case, or a loop before its body."""

    source: str
    target: str
    at: TagIndex


AnyEdge = ImplicitEdge | EdgeElement


def successors_of(nodes: Iterable[str], *groups: Iterable[AnyEdge]) -> dict[str, list[str]]:
    successors: dict[str, list[str]] = {node: [] for node in nodes}
    for edges in groups:
        for edge in edges:
            successors[edge.source].append(edge.target)
    return successors


def put_in_order(
    nodes: Iterable[str], edges: list[AnyEdge], errors: list[EdgeElement], starts: set[str], report: Findings
) -> tuple[AcyclicGraph, list[EdgeElement], bool]:
    """The ordered graph, the error edges that it keeps, and whether there was a cycle.

    A cycle's edges are left out once it is reported, so that the other rules can still be checked.
    """
    successors = successors_of(nodes, edges, errors)
    if len(order := topological_order(successors)) == len(successors):
        return AcyclicGraph(successors, order), errors, False
    acyclic = _without_cycles(successors_of(nodes, edges), edges, report)
    successors = successors_of(nodes, acyclic)
    backward = AcyclicGraph(successors, topological_order(successors)).connected(
        (edge.target, edge.source) for edge in errors
    )
    forward = [edge for edge in errors if (edge.target, edge.source) not in backward]
    kept = _without_error_cycles(successors_of(nodes, acyclic, forward), forward, starts)
    successors = successors_of(nodes, acyclic, kept)
    return AcyclicGraph(successors, topological_order(successors)), kept, len(acyclic) < len(edges)


def _without_cycles(successors: Successors, edges: list[AnyEdge], report: Findings) -> list[AnyEdge]:
    component = graphs.components(successors)
    closing = {
        component[edge.source]: edge
        for edge in sorted(edges, key=lambda edge: edge.at)
        if component[edge.source] == component[edge.target]
    }
    for edge in closing.values():
        cycle = graphs.cycle_through(successors, component, edge.source, edge.target)
        message = f"these nodes form a cycle: {cycle}; repeat work with a loop"
        report.error("HX-3003", edge.at, message, cycle)
    return [edge for edge in edges if component[edge.source] != component[edge.target]]


def _without_error_cycles(
    successors: Successors, errors: list[EdgeElement], starts: set[str]
) -> list[EdgeElement]:
    """Breaks each cycle that takes several error edges at the node where a run would first meet it."""
    component = graphs.components(successors)
    on_cycle = [edge for edge in errors if component[edge.source] == component[edge.target]]
    optional = Counter((edge.source, edge.target) for edge in on_cycle)
    waiting = Counter(target for targets in successors.values() for target in targets)
    optional_into = Counter(edge.target for edge in on_cycle)
    ready = deque(node for node in successors if not waiting[node])
    met = deque(node for node in successors if node in starts and waiting[node] == optional_into[node] > 0)
    unmet = deque(node for node in successors if waiting[node] == optional_into[node] > 0)
    position: dict[str, int] = {}
    while queue := ready or met or unmet:
        if (node := queue.popleft()) in position:
            continue
        position[node] = len(position)
        for target in successors[node]:
            waiting[target] -= 1
            if optional[node, target]:
                optional[node, target] -= 1
                optional_into[target] -= 1
            if waiting[target] == optional_into[target]:
                (met if waiting[target] else ready).append(target)
    return [edge for edge in errors if position[edge.source] < position[edge.target]]
