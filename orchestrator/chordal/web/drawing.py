"""Turns a plan into boxes and edges. In a large graph, similar nodes are folded into one box."""

from collections import defaultdict
from functools import cached_property
from threading import Condition
from typing import Any

import msgspec
from cachetools import LRUCache, cached
from msgspec import Raw

from chordal.history.view import RunView
from chordal.language.validation.analysis import collector_paused
from chordal_shared.errors import NotFound
from chordal_shared.model.operation_id import is_call, scopes_of, split_id
from chordal_shared.model.plan import Link, Loop, Route, Subworkflow

MOST_BOXES = 80
_MOST_BANDS = 16
_MOST_IN_A_BAND = 6
_CACHED_PLANS = 16
_CACHED_NODES = 400_000


class DrawnNode(msgspec.Struct, frozen=True, gc=False):
    """What is drawn of a `Node`. Its other fields are not decoded."""

    id: str
    type: str
    impl: str | None = None
    idempotent: bool = True
    flows: bool = True
    sources: int = 0
    targets: tuple[str, ...] = ()
    owners: tuple[str, ...] = ()
    awaits: tuple[str, ...] = ()
    links: Raw = Raw(b"[]")
    compensators: tuple[Route, ...] = ()
    loop: Loop | None = None
    subworkflow: Subworkflow | None = None


class DrawnGraph(msgspec.Struct, dict=True):
    """What is drawn of a `Graph`."""

    id: str
    nodes: dict[str, DrawnNode]

    @property
    def is_folded(self) -> bool:
        return len(self.nodes) > MOST_BOXES

    @cached_property
    def boxes(self) -> dict[str, list[str]]:
        """The nodes that each box stands for. A box of several has an id that starts with `*`."""
        nodes = self.nodes
        if not self.is_folded:
            return {name: [name] for name in nodes if not self._is_only_a_body(nodes[name])}
        groups = _fold(self._levels(), nodes)
        return {group[0] if len(group) == 1 else f"*{n}": group for n, group in enumerate(groups)}

    @cached_property
    def drawing(self) -> dict[str, Any]:
        boxes = [self._describe(box, members) for box, members in self.boxes.items()]
        edges = self._folded_edges() if self.is_folded else self._edges()
        return {
            "workflow": self.id,
            "boxes": boxes,
            "edges": [{"from": a, "to": b, "kind": kind} for (a, b), kind in edges.items() if a != b],
        }

    def _is_only_a_body(self, node: DrawnNode) -> bool:
        loops = (self.nodes[owner].loop for owner in node.owners)
        return not node.flows and any(loop and loop.body == node.id for loop in loops)

    def _describe(self, box: str, members: list[str]) -> dict[str, Any]:
        first = self.nodes[members[0]]
        if len(members) > 1:
            kinds = {self.nodes[name].impl or self.nodes[name].type for name in members}
            kind = kinds.pop() if len(kinds) == 1 else f"{len(kinds):,} kinds"
            return {"id": box, "type": "group", "size": len(members), "kind": kind}
        body = self.nodes[first.loop.body] if first.loop else None
        return {**describe(first), "body": body and describe(body)}

    def _edges(self) -> dict[tuple[str, str], str]:
        edges: dict[tuple[str, str], str] = {}
        for node in self.nodes.values():
            links = msgspec.json.decode(node.links, type=list[Link])
            found = [(link.source, node.id, link.kind) for link in links if link.kind != "invariant"]
            for source, target, kind in [*found, *((node.id, r.target, "undo") for r in node.compensators)]:
                edges.setdefault((self._box_of(source), self._box_of(target)), kind)
            for owner in node.owners:
                kind = "control" if node.flows else "error"
                edges.setdefault((self._box_of(owner), self._box_of(node.id)), kind)
        # What an expression reads is drawn only from a node that would otherwise lead nowhere.
        leading = {source for source, _ in edges}
        for node in self.nodes.values():
            for source in set(map(self._box_of, node.awaits)) - leading:
                edges[source, self._box_of(node.id)] = "reads"
        return edges

    def _box_of(self, name: str) -> str:
        while name not in self.boxes:
            name = self.nodes[name].owners[0]
        return name

    def _folded_edges(self) -> dict[tuple[str, str], str]:
        box_of = {name: box for box, members in self.boxes.items() for name in members}
        return {
            (box_of[name], box_of[t]): "control" for name, node in self.nodes.items() for t in node.targets
        }

    def _levels(self) -> list[list[str]]:
        """Groups the nodes by level. Each is one level below the lowest of its sources."""
        nodes, arrived = self.nodes, defaultdict[str, int](int)
        levels = [[name for name, node in nodes.items() if not node.sources]]
        for level in levels:
            following = []
            for name in level:
                for target in nodes[name].targets:
                    if (sources := nodes[target].sources) > 1:
                        arrived[target] += 1
                    if sources == 1 or arrived[target] == sources:
                        following.append(target)
            if following:
                levels.append(following)
        return levels


class DrawnPlan(msgspec.Struct):
    """What is drawn of a `Plan`."""

    graphs: tuple[DrawnGraph, ...]

    def graph_at(self, prefix: str) -> DrawnGraph:
        """The graph that the operations with this prefix are in."""
        graph = self.graphs[0]
        for name in _subworkflows_in(prefix):
            node = graph.nodes.get(name)
            if node is None or node.subworkflow is None or node.subworkflow.graph is None:
                raise NotFound(f"{name!r} is not a subworkflow of this run")
            graph = self.graphs[node.subworkflow.graph]
        return graph

    def node(self, operation: str) -> DrawnNode:
        prefix, name = split_id(operation)
        if is_call(operation):
            return DrawnNode(name, "call")
        if (node := self.graph_at(prefix).nodes.get(name)) is None:
            raise NotFound(f"there is no operation {operation!r} in this run")
        return node


def _subworkflows_in(prefix: str) -> list[str]:
    try:
        return [split_id(scope.owner)[1] for scope in scopes_of(prefix) if scope.kind == "graph"]
    except ValueError:
        raise NotFound(f"this run has no operations under {prefix!r}") from None


def _cache_size(plan: DrawnPlan) -> int:
    nodes = sum(len(graph.nodes) for graph in plan.graphs)
    return min(max(nodes, _CACHED_NODES // _CACHED_PLANS), _CACHED_NODES)


# A page asks several things at once, and the condition makes them share one reading.
@cached(LRUCache(_CACHED_NODES, _cache_size), key=lambda view: view.head.plan, condition=Condition())
def drawn_plan(view: RunView) -> DrawnPlan:
    with collector_paused():
        return msgspec.json.decode(view.plan_text(), type=DrawnPlan)


def describe(node: DrawnNode) -> dict[str, Any]:
    kind = node.impl or (node.loop.kind if node.loop else node.type)
    return {"id": node.id, "type": node.type, "kind": kind, "idempotent": node.idempotent}


def _fold(levels: list[list[str]], nodes: dict[str, DrawnNode]) -> list[list[str]]:
    """Groups nodes into boxes by kind. A band is one level, or a row of equal levels of a single kind."""
    bands: list[dict[str, list[str]]] = []
    width = 0
    for level in levels:
        kinds = {nodes[name].impl or nodes[name].type for name in level}
        if len(level) != width or len(kinds) > 1 or bands[-1].keys() != kinds:
            bands.append(defaultdict(list))
        width = len(level)
        for name in level:
            bands[-1][nodes[name].impl or nodes[name].type].append(name)
    size = -(-len(bands) // _MOST_BANDS)
    starts = range(0, len(bands), size or 1)
    return [group for first in starts for group in _merge(bands[first : first + size])]


def _merge(bands: list[dict[str, list[str]]]) -> list[list[str]]:
    by_kind = defaultdict[str, list[str]](list)
    for band in bands:
        for kind, names in band.items():
            by_kind[kind] += names
    groups = sorted(by_kind.values(), key=len, reverse=True)
    # Bands that were merged have edges among their kinds both ways, so they make one box.
    apart = _MOST_IN_A_BAND - 1 if len(bands) == 1 else 0
    return [*groups[:apart], *filter(None, [[name for group in groups[apart:] for name in group]])]
