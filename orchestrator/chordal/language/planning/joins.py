"""What a join needs to know of the paths that lead to it."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from chordal.language.document.elements import EdgeElement
from chordal.language.validation.analysis import Analysis
from chordal.language.validation.control_flow import ControlFlow
from chordal.language.validation.graphs import Pair, reachable

# Past this many in one document, a race's losers leave out the branches of races nested in it.
_LOSER_BUDGET = 250_000


def find_bypasses(flow: ControlFlow) -> set[Pair]:
    """The links, as source and target, whose target also lies on a handler path of the source."""
    targets_of = defaultdict(set)
    for target, edge in _links(flow) if flow.handlers else ():
        if edge.source in flow.handlers and edge.type in ("control", "data"):
            targets_of[edge.source].add(target)
    bypasses: set[Pair] = set()
    questions: list[tuple[str, str, str]] = []
    for source, targets in targets_of.items():
        handlers = {edge.target for edge in flow.handlers[source]}
        if len(handlers) * len(targets) > len(flow.graph.order):  # One search costs less than all the pairs.
            handled = reachable(flow.graph.successors, handlers)
            bypasses.update((source, target) for target in targets & handled)
        else:
            questions += [(source, handler, target) for handler in handlers for target in targets]
    joined = flow.graph.connected(question[1:] for question in questions)
    return bypasses.union((source, to) for source, handler, to in questions if (handler, to) in joined)


def find_losers(analysis: Analysis) -> dict[str, tuple[str, ...]]:
    """For each `any` join, the nodes that may still be active when it opens and serve nothing else."""
    flow, nodes = analysis.flow, analysis.index.nodes
    any_joins = {name for name, node in nodes.items() if node.join_policy == "any"}
    races = any_joins - flow.not_top_level
    if not races:
        return {}
    before: dict[str, set[str]] = defaultdict(set)
    ways_on: dict[str, int] = defaultdict(int)
    for source, target in set(_forward_links(flow)):
        before[target].add(source)
        ways_on[source] += 1
    losers = {}
    budget = _LOSER_BUDGET
    for join in sorted(races, key=flow.graph.position.__getitem__):
        opaque = races if budget < 0 else set()
        latest_first = _walk_back(join, _needed_by(join, analysis), opaque, before, ways_on, flow)
        losers[join] = tuple(latest_first)[::-1]
        budget -= len(losers[join])
    return losers


def _links(flow: ControlFlow) -> Iterator[tuple[str, EdgeElement]]:
    for target, edges in (*flow.incoming.items(), *flow.invariants.items()):
        yield from ((target, edge) for edge in edges)


def _forward_links(flow: ControlFlow) -> Iterator[Pair]:
    """Forward links between top-level operations. A loop stands for its members."""
    for target, edge in _links(flow):
        if target not in flow.not_top_level and edge.type != "error":
            yield from ((source, target) for source in flow.top_level_nodes(edge.source))
    for target, decisions in flow.chosen_by.items():
        yield from ((source, target) for source in decisions if source not in flow.not_top_level)


def _needed_by(join: str, analysis: Analysis) -> set[str]:
    flow, waits = analysis.flow, analysis.dependencies
    edges = [edge for edge in flow.incoming.get(join, ()) if analysis.index.feeds_required_input(edge)]
    edges += flow.invariants.get(join, ())
    producers = {name for edge in edges for name in flow.top_level_nodes(edge.source)}
    return producers.union(*(each.get(join, ()) for each in (waits.awaits, waits.watches, flow.chosen_by)))


def _walk_back(
    join: str,
    needed: set[str],
    opaque: set[str],
    before: dict[str, set[str]],
    ways_on: dict[str, int],
    flow: ControlFlow,
) -> Iterator[str]:
    """The losers, latest first, back to the branches' fork, which is over before the join can open."""
    position, order = flow.graph.position, flow.graph.order
    ways_here = dict.fromkeys(before[join], 1)
    frontier = [-position[name] for name in ways_here]
    heapq.heapify(frontier)
    single_origin = join not in flow.handling
    while len(frontier) > single_origin:
        name = order[-heapq.heappop(frontier)]
        loses = ways_here[name] == ways_on[name] and name not in needed
        if loses:
            yield name
        if not loses or name in opaque or not before[name] or name in flow.handling:
            single_origin = False
        for source in before[name] if loses and name not in opaque else ():
            if source not in ways_here:
                heapq.heappush(frontier, -position[source])
            ways_here[source] = ways_here.get(source, 0) + 1
