"""Turns a plan into boxes and edges. Each node has a box, but a loop's body is drawn in its loop's."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from threading import Condition
from typing import Any

import msgspec
from cachetools import LRUCache, cached

from chordal.history.view import RunView
from chordal.language.validation.analysis import collector_paused
from chordal_shared.errors import NotFound
from chordal_shared.model.operation_id import is_call, scopes_of, split_id
from chordal_shared.model.plan import Loop, Route, Subworkflow

_CACHED_PLANS = 16
_CACHED_NODES = 400_000


class DrawnLink(msgspec.Struct, frozen=True, gc=False):
    kind: str
    source: str
    awaits: tuple[str, ...] = ()


class DrawnNode(msgspec.Struct, frozen=True, gc=False):
    """What is drawn of a `Node`. Its other fields are not decoded."""

    id: str
    type: str
    impl: str | None = None
    idempotent: bool = True
    flows: bool = True
    owners: tuple[str, ...] = ()
    awaits: tuple[str, ...] = ()
    links: tuple[DrawnLink, ...] = ()
    compensators: tuple[Route, ...] = ()
    loop: Loop | None = None
    subworkflow: Subworkflow | None = None

    def sources(self) -> Iterator[tuple[str, str]]:
        """Each node that it comes after, with the kind of edge. What its expressions read comes last."""
        for link in self.links:
            if link.kind != "invariant":
                yield link.source, link.kind
        for owner in self.owners:
            yield owner, "control" if self.flows else "error"
        for link in self.links:
            for source in (link.source, *link.awaits) if link.kind == "invariant" else link.awaits:
                yield source, "reads"
        for source in self.awaits:
            yield source, "reads"


class DrawnGraph(msgspec.Struct, dict=True):
    """What is drawn of a `Graph`."""

    id: str
    nodes: dict[str, DrawnNode]

    @cached_property
    def boxes(self) -> list[DrawnNode]:
        """The nodes that have a box of their own."""
        return [node for node in self.nodes.values() if node.flows or not self._is_only_a_body(node)]

    def box_of(self, name: str) -> str:
        """The node in whose box this one is drawn."""
        while self._is_only_a_body(node := self.nodes[name]):
            name = node.owners[0]
        return name

    def bodies(self, node: DrawnNode) -> list[DrawnNode]:
        """A loop's body, then the body of that if it is a loop too, and so on."""
        if node.loop is None:
            return []
        body = self.nodes[node.loop.body]
        return [body, *self.bodies(body)]

    def edges(self) -> dict[str, list[int]]:
        """For each kind of edge, the positions in `boxes` of each edge's source and target, by turns."""
        position = {node.id: at for at, node in enumerate(self.boxes)}
        position.update({name: position[self.box_of(name)] for name in self.nodes.keys() - position.keys()})
        kinds: dict[tuple[int, int], str] = {}
        for node in self.nodes.values():
            own = position[node.id]
            for source, kind in node.sources():
                if kinds.get(ends := (position[source], own), "reads") == "reads":
                    kinds[ends] = kind
            for route in node.compensators:
                kinds[own, position[route.target]] = "undo"
        edges = defaultdict[str, list[int]](list)
        for ends, kind in kinds.items():
            if ends[0] != ends[1]:
                edges[kind] += ends
        return edges

    def _is_only_a_body(self, node: DrawnNode) -> bool:
        loops = (self.nodes[owner].loop for owner in node.owners)
        return not node.flows and any(loop and loop.body == node.id for loop in loops)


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
