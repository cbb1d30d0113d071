"""What a join needs to know of the paths that lead to it."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from chordal.language.validation.analysis import Analysis
from chordal.language.validation.flow import Flow
from chordal.language.validation.graphs import Pair, reachable

# Past this many in one document, a race's losers leave out the branches of races nested in it.
_LOSER_BUDGET = 250_000


def find_bypasses(flow: Flow) -> set[Pair]:
    """The links, as source and target, whose target also lies on a handler path of the source."""
    targets_of = defaultdict(set)
    for edges_by_target in (flow.incoming, flow.invariants):
        for target, edges in edges_by_target.items():
            for edge in edges:
                if edge.source in flow.handlers and edge.type in ("control", "data"):
                    targets_of[edge.source].add(target)
    bypasses: set[Pair] = set()
    questions: list[tuple[str, str, str]] = []
    for source, targets in targets_of.items():
        handlers = {edge.target for edge in flow.handlers[source]}
        if len(handlers) * len(targets) > len(flow.dag.order):  # One search costs less than all the pairs.
            bypasses.update((source, target) for target in targets & reachable(flow.dag.successors, handlers))
        else:
            questions += [(source, handler, target) for handler in handlers for target in targets]
    joined = flow.dag.connected(question[1:] for question in questions)
    return bypasses | {
        (source, target) for source, handler, target in questions if (handler, target) in joined
    }


def find_losers(analysis: Analysis) -> dict[str, tuple[str, ...]]:
    """For each `any` join, the nodes that may still be active when it opens and serve nothing else."""
    flow, nodes = analysis.flow, analysis.index.nodes
    races = {name for name, node in nodes.items() if node.join_policy == "any" and name not in flow.idle}
    if not races:
        return {}
    before: dict[str, set[str]] = defaultdict(set)
    ways_on: dict[str, int] = defaultdict(int)
    for source, target in set(_forward_steps(flow)):
        before[target].add(source)
        ways_on[source] += 1
    losers = {}
    budget = _LOSER_BUDGET
    for join in sorted(races, key=flow.dag.position.__getitem__):
        opaque = races if budget < 0 else set()
        losers[join] = tuple(_walk_back(join, _needed_by(join, analysis), opaque, before, ways_on, flow))[
            ::-1
        ]
        budget -= len(losers[join])
    return losers


def _forward_steps(flow: Flow) -> Iterator[Pair]:
    """Forward links between top-level operations. A loop stands for its members."""
    for edges_by_target in (flow.incoming, flow.invariants):
        for target, edges in edges_by_target.items():
            for edge in edges if target not in flow.idle else ():
                if edge.type != "error":
                    yield from ((source, target) for source in flow.anchors(edge.source))
    for target, decisions in flow.choosers.items():
        yield from ((source, target) for source in decisions if source not in flow.idle)


def _needed_by(join: str, analysis: Analysis) -> set[str]:
    flow, timing = analysis.flow, analysis.timing
    edges = [edge for edge in flow.incoming.get(join, ()) if analysis.index.feeds_required_input(edge)]
    producers = {name for edge in edges + flow.invariants.get(join, []) for name in flow.anchors(edge.source)}
    return producers.union(
        timing.awaits.get(join, ()), timing.watches.get(join, ()), flow.choosers.get(join, ())
    )


def _walk_back(
    join: str,
    needed: set[str],
    opaque: set[str],
    before: dict[str, set[str]],
    ways_on: dict[str, int],
    flow: Flow,
) -> Iterator[str]:
    """Latest first, until the branches meet: the node where they fork is over before the join can open."""
    position, order = flow.dag.position, flow.dag.order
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
