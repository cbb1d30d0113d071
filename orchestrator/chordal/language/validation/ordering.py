"""Puts the nodes in order: reports cycles, and sets aside the error edges that would make one."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from chordal.language.document.model import Edge, TagIndex
from chordal.language.findings import Findings
from chordal.language.validation.graphs import Dag, components, cycle_through, topological_order


class Arrow(NamedTuple):
    """`source` is settled before `target`. An edge has the same three fields."""

    source: str
    target: str
    at: TagIndex


class Ordering(NamedTuple):
    dag: Dag
    error_edges: list[Edge]
    had_cycle: bool


def successors_of(nodes: Iterable[str], *groups: Iterable[Arrow | Edge]) -> dict[str, list[str]]:
    successors: dict[str, list[str]] = {node: [] for node in nodes}
    for arrows in groups:
        for arrow in arrows:
            successors[arrow.source].append(arrow.target)
    return successors


def put_in_order(
    nodes: Iterable[str],
    arrows: list[Arrow | Edge],
    error_edges: list[Edge],
    starts: set[str],
    report: Findings,
) -> Ordering:
    """Arrows on a cycle are left out once it is reported, so that the other rules can still be checked."""
    successors = successors_of(nodes, arrows, error_edges)
    if len(order := topological_order(successors)) == len(successors):
        return Ordering(Dag(successors, order), error_edges, False)
    acyclic = _without_cycles(successors_of(nodes, arrows), arrows, report)
    successors = successors_of(nodes, acyclic)
    backward = Dag(successors, topological_order(successors)).connected(
        (edge.target, edge.source) for edge in error_edges
    )
    forward = [edge for edge in error_edges if (edge.target, edge.source) not in backward]
    kept = _without_rings(successors_of(nodes, acyclic, forward), forward, starts)
    successors = successors_of(nodes, acyclic, kept)
    return Ordering(Dag(successors, topological_order(successors)), kept, len(acyclic) < len(arrows))


def _without_cycles(
    successors: dict[str, list[str]], arrows: list[Arrow | Edge], report: Findings
) -> list[Arrow | Edge]:
    component = components(successors)
    closing = {
        component[arrow.source]: arrow
        for arrow in sorted(arrows, key=lambda arrow: arrow.at)
        if component[arrow.source] == component[arrow.target]
    }
    for arrow in closing.values():
        cycle = cycle_through(successors, component, arrow.source, arrow.target)
        report.error(
            "HX-3003", arrow.at, f"these nodes form a cycle: {cycle}; repeat work with a loop", cycle
        )
    return [arrow for arrow in arrows if component[arrow.source] != component[arrow.target]]


def _without_rings(successors: dict[str, list[str]], error_edges: list[Edge], starts: set[str]) -> list[Edge]:
    """Breaks each cycle that takes several error edges at the node where a run would first meet it."""
    component = components(successors)
    ringed = [edge for edge in error_edges if component[edge.source] == component[edge.target]]
    optional = Counter((edge.source, edge.target) for edge in ringed)
    waiting = Counter(target for targets in successors.values() for target in targets)
    yielding = Counter(edge.target for edge in ringed)
    ready = deque(node for node in successors if not waiting[node])
    met = deque(node for node in successors if node in starts and waiting[node] == yielding[node] > 0)
    unmet = deque(node for node in successors if waiting[node] == yielding[node] > 0)
    position: dict[str, int] = {}
    while queue := ready or met or unmet:
        if (node := queue.popleft()) in position:
            continue
        position[node] = len(position)
        for target in successors[node]:
            waiting[target] -= 1
            if optional[node, target]:
                optional[node, target] -= 1
                yielding[target] -= 1
            if waiting[target] == yielding[target]:
                (met if waiting[target] else ready).append(target)
    return [edge for edge in error_edges if position[edge.source] < position[edge.target]]
