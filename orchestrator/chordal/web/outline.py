"""The shape of a plan, folded until it can be drawn. Only a few fields of each node are decoded."""

import threading
from collections import defaultdict
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw

from chordal.history.live import LiveView
from chordal.history.sealed.format import PLAN
from chordal.history.sealed.view import BundleView
from chordal.history.view import RunView
from chordal.language.validation.analysis import collector_paused
from chordal_shared.errors import NotFound
from chordal_shared.ledger.write import PlanGone, RunGone
from chordal_shared.model.plan import Link, Loop, Route, Subworkflow

MOST_BOXES = 80
_MOST_BANDS = 16
_MOST_IN_A_BAND = 6
_KEPT_OUTLINES = 16
_KEPT_NODES = 400_000


class DrawnNode(msgspec.Struct, frozen=True, gc=False):
    """What is drawn of a `Node`."""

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
                edges.setdefault(
                    (self._box_of(owner), self._box_of(node.id)), "control" if node.flows else "error"
                )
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
        """Each node is one level below the lowest of its sources."""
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


class Outline(msgspec.Struct):
    graphs: tuple[DrawnGraph, ...]

    def shape(self, prefix: str) -> DrawnGraph:
        """The graph that the operations with this prefix are in."""
        shape = self.graphs[0]
        for part in prefix.split("/")[:-1]:
            if not part.endswith(("]", ":undo", ":call")):
                node = shape.nodes.get(part.partition("#")[0])
                if node is None or node.subworkflow is None or node.subworkflow.graph is None:
                    raise NotFound(f"{part!r} is not a subworkflow of this run")
                shape = self.graphs[node.subworkflow.graph]
        return shape

    def node(self, operation: str) -> DrawnNode:
        prefix, slash, name = operation.rpartition("/")
        if prefix.endswith(":call"):
            return DrawnNode(name, "call")
        if (node := self.shape(prefix + slash).nodes.get(name)) is None:
            raise NotFound(f"there is no operation {operation!r} in this run")
        return node


class Outlines:
    """Those of the plans last looked at. A page asks several things at once, and they share one reading."""

    def __init__(self) -> None:
        self._kept: dict[str, Outline] = {}
        self._lock = threading.Lock()

    def of(self, view: RunView) -> Outline:
        key = view.head.plan
        if (outline := self._kept.get(key)) is not None:
            return outline
        with self._lock, collector_paused():
            if key not in self._kept:
                nodes = sum(len(shape.nodes) for kept in self._kept.values() for shape in kept.graphs)
                if len(self._kept) >= _KEPT_OUTLINES or nodes > _KEPT_NODES:
                    self._kept = {}
                self._kept[key] = msgspec.json.decode(_plan_text(view), type=Outline)
            return self._kept[key]


def describe(node: DrawnNode) -> dict[str, Any]:
    kind = node.impl or (node.loop.kind if node.loop else node.type)
    return {"id": node.id, "type": node.type, "kind": kind, "idempotent": node.idempotent}


def _plan_text(view: RunView) -> bytes:
    if isinstance(view, BundleView):
        return view.bundle.read(PLAN)
    if not isinstance(view, LiveView):
        return msgspec.json.encode(view.program.plan)
    try:
        return view.engine.plans.text(view.head.plan)
    except PlanGone:
        raise RunGone(view.id) from None


def _fold(levels: list[list[str]], nodes: dict[str, DrawnNode]) -> list[list[str]]:
    """Nodes of one kind on one level share a box, and so do equal levels in a row of only that kind."""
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
    return [
        group for first in range(0, len(bands), size or 1) for group in _merge(bands[first : first + size])
    ]


def _merge(bands: list[dict[str, list[str]]]) -> list[list[str]]:
    by_kind = defaultdict[str, list[str]](list)
    for band in bands:
        for kind, names in band.items():
            by_kind[kind] += names
    groups = sorted(by_kind.values(), key=len, reverse=True)
    # Bands that were merged have edges among their kinds both ways, so they make one box.
    apart = _MOST_IN_A_BAND - 1 if len(bands) == 1 else 0
    return [*groups[:apart], *filter(None, [[name for group in groups[apart:] for name in group]])]
