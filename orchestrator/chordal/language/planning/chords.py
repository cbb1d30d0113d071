"""Which tasks form a chord. The engine and `chordal plan` both ask `form_chords`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import msgspec

from chordal_shared.model.plan import FORWARD, MOST_IN_A_WRITE, Graph, Loop, Node

MANY_UNMEASURED = 64
"""Of more blocking siblings than this, most wait until their step has been timed, and so join no chord."""
_MOST_SEARCHED = 1000
_OVERLAPS = "the step is async or threaded"

Task = TypeVar("Task", bound=Hashable)
Join = TypeVar("Join", bound=Hashable)


class PlannedChord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A chord that a run will form. `body` is a join or a loop; `only_if` is what a plan cannot tell.

    `header` names steps. Those that overlap travel several to a member.
    """

    workflow: str
    header: list[str]
    body: str
    only_if: str | None = None


def waits_for_all(node: Node) -> bool:
    return node.sources > 1 and node.quorum is None and node.flows


def form_chords(
    feeding: Iterable[tuple[Task, Join]], waits_only_for: Callable[[Join, list[Task]], bool]
) -> Iterator[tuple[Join, list[Task]]]:
    """Each join with its header. `feeding` pairs the tasks that are sent together with their joins."""
    feeders: dict[Join, list[Task]] = defaultdict(list)
    for task, join in feeding:
        feeders[join].append(task)
    taken: set[Task] = set()
    for join, header in feeders.items():
        if len(header) > 1 and taken.isdisjoint(header) and waits_only_for(join, header):
            taken.update(header)
            yield join, header


def planned_chords(graph: Graph) -> list[PlannedChord]:
    """The chords that a run forms however its steps are timed, if it gets that far and none is quick."""
    found = list(_ChordFinder(graph).chords())
    found += filter(None, (_of_loop(graph, node, node.loop) for node in graph.nodes.values() if node.loop))
    order = {node_id: position for position, node_id in enumerate(graph.nodes)}
    return sorted(found, key=lambda chord: order[chord.body])


def _of_loop(graph: Graph, node: Node, loop: Loop) -> PlannedChord | None:
    """The loop's chord, if all of its iterations start at once."""
    all_at_once = min(loop.max_concurrency, loop.max_iterations)
    widest = min(all_at_once, MOST_IN_A_WRITE)
    if widest < 2 or not _is_sent_when_ready(graph.nodes[loop.body]):
        return None
    if loop.kind == "forEach":
        only_if = f"it has 2 to {min(widest, MANY_UNMEASURED)} items"
        only_if += f", or up to {widest} once the step has been timed" if widest > MANY_UNMEASURED else ""
        only_if += f", or up to {all_at_once} if {_OVERLAPS}" if all_at_once > MANY_UNMEASURED else ""
        return PlannedChord(graph.id, [loop.body], node.id, only_if)
    if loop.kind == "times" and loop.count and 2 <= loop.count <= all_at_once:
        condition = _if_timed(loop.count) if loop.count <= widest else _OVERLAPS
        return PlannedChord(graph.id, [loop.body], node.id, condition)
    return None


def _if_timed(siblings: int) -> str | None:
    return f"{_OVERLAPS}, or has been timed by an earlier run" if siblings > MANY_UNMEASURED else None


def _is_sent_when_ready(node: Node) -> bool:
    return node.impl is not None and node.type != "human" and node.guard is None and not node.limits


class _ChordFinder:
    """Finds the steps that one write makes ready: those that wait for the same nodes that take time."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self._sources: dict[str, list[str]] = defaultdict(list)
        for node in graph.nodes.values():
            for target in node.targets:
                self._sources[target].append(node.id)
        self._after: dict[str, frozenset[str]] = {}
        self._together: dict[frozenset[str], list[Node]] = defaultdict(list)
        unseen, ready = Counter({node.id: node.sources for node in graph.nodes.values()}), list(graph.roots)
        for node in map(graph.nodes.__getitem__, ready):
            self._place(node)
            unseen.subtract(node.targets)
            ready += [target for target in node.targets if not unseen[target]]

    def chords(self) -> Iterator[PlannedChord]:
        for after, steps in self._together.items():
            if 1 < len(steps) <= MOST_IN_A_WRITE:
                yield from self._among(steps, after)

    def _among(self, steps: list[Node], after: frozenset[str]) -> Iterator[PlannedChord]:
        contested: set[str] = set()

        def is_certain(join: str, header: list[str]) -> bool:
            """An earlier join may get a task by the luck of timing, and each task is in one chord."""
            is_free = contested.isdisjoint(header)
            contested.update(header)
            return is_free and self._rest_settled(after, join, header)

        siblings = Counter(step.impl for step in steps)
        feeding = ((step.id, to) for step in steps for to in step.targets if waits_for_all(self._nodes[to]))
        for join, header in form_chords(feeding, is_certain):
            most = max(siblings[self._nodes[step].impl] for step in header)
            yield PlannedChord(self._graph.id, header, join, _if_timed(most))

    def _place(self, node: Node) -> None:
        """Notes what the node's end waits for. One that runs no step ends in the write that starts it."""
        self._after[node.id] = frozenset([node.id])
        certain = all(link.kind in FORWARD and not link.condition for link in node.links)
        if not (certain and node.flows and node.quorum is None and not node.owners):
            return
        if sum(self._nodes[source].impl is not None for source in self._sources[node.id]) > 1:
            return  # It may be the body of a chord, which starts in a write of its own.
        waits = [self._after[source] for source in self._sources[node.id]]
        after = waits[0] if len(waits) == 1 else frozenset().union(*waits)
        if _is_sent_when_ready(node):
            self._together[after].append(node)
        elif node.type in ("source", "parallel", "barrier") and not node.impl and node.guard is None:
            self._after[node.id] = after

    def _rest_settled(self, after: frozenset[str], join: str, header: list[str]) -> bool:
        rest = set(self._sources[join]).difference(header)
        pending = set[str]().union(*(self._after.get(source, {source}) for source in rest)) - after
        return not pending or pending.issubset(islice(self._settled_before(header[0]), _MOST_SEARCHED))

    def _settled_before(self, node_id: str) -> Iterator[str]:
        queue, seen = [node_id], {node_id}
        for node in map(self._nodes.__getitem__, queue):
            if node.quorum is None:
                queue += (more := [source for source in self._sources[node.id] if source not in seen])
                seen.update(more)
                yield from more
