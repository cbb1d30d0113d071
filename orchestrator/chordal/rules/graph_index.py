"""Operation ids, and where in a plan they point.

pay                  a top-level node
each[3]/pay          in the fourth iteration of the loop `each`
child/pay            in the subworkflow that `child` runs
each#2[3]/pay        as above, in the loop's second attempt
pay:undo/refund      the compensator that undoes `pay`
pay:call/charge      a call that `pay` made with `ctx.call`
pay:call/poll+2      its second idempotent call of that name
"""

import re
from functools import cached_property
from typing import Literal

import msgspec

from chordal_shared.model.plan import FORWARD, Graph, Link, Node, Plan
from chordal_shared.model.records import Operation, halt_field

UNDO = ":undo/"
CALL = ":call/"
_ROUND = re.compile(r"#\d+")
_REPEAT = re.compile(r"\+\d+")
_MOST_FRAMES = 4096


class InboundEdges:
    """The links into a node, sorted so that one source's arrival can be weighed without the rest."""

    def __init__(self, node: Node) -> None:
        self.by_source: dict[str, list[Link]] = {}
        for link in node.links:
            self.by_source.setdefault(link.source, []).append(link)
        self.forward = sum(link.kind in FORWARD for link in node.links)
        self.needed = {link.source for link in node.links if link.required}.union(node.awaits)
        """It cannot start before these are settled."""
        self.failing = sum(all(link.kind == "error" for link in links) for links in self.by_source.values())
        """How many sources have only error edges to it."""


class GraphIndex:
    """What the rules derive from a graph, once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._ways: dict[str, InboundEdges] = {}

    @cached_property
    def order(self) -> list[str]:
        return list(self.graph.nodes)

    @cached_property
    def terminal_nodes(self) -> frozenset[str]:
        """Once these are settled all are: each of the others is the only source of some node."""
        nodes = self.graph.nodes
        return frozenset(
            node.id for node in nodes.values() if all(nodes[target].sources > 1 for target in node.targets)
        )

    @cached_property
    def races(self) -> dict[str, list[str]]:
        """The `any` joins that make each node pointless. A handler still has a failure to deal with."""
        races: dict[str, list[str]] = {}
        for join in self.graph.nodes.values():
            for loser in join.losers:
                if loser not in self.handlers:
                    races.setdefault(loser, []).append(join.id)
        return races

    @cached_property
    def handlers(self) -> frozenset[str]:
        return frozenset(route.target for node in self.graph.nodes.values() for route in node.handlers)

    def inbound_edges(self, node: Node) -> "InboundEdges":
        ways = self._ways.get(node.id)
        if ways is None:
            ways = self._ways[node.id] = InboundEdges(node)
        return ways

    @cached_property
    def undoable(self) -> bool:
        return any(node.compensators or node.subworkflow for node in self.graph.nodes.values())

    @cached_property
    def has_items(self) -> bool:
        """Whether a loop may run in it, at any depth."""
        return any(node.loop or node.subworkflow for node in self.graph.nodes.values())

    @cached_property
    def sequential(self) -> bool:
        graph = self.graph
        return len(graph.roots) == 1 and all(len(node.targets) <= 1 for node in graph.nodes.values())

    @cached_property
    def input_names(self) -> dict[tuple[str, str], str]:
        return {port: name for name, port in self.graph.inputs.items()}


class Frame:
    """What the operations with one prefix share. `stem` names the attempt of the operation that owns it."""

    __slots__ = (
        "graph_index",
        "halt_field",
        "home",
        "index",
        "is_covered",
        "kind",
        "nodes",
        "owner",
        "prefix",
        "stem",
    )

    def __init__(
        self,
        kind: Literal["graph", "iteration", "undo", "call"],
        prefix: str,
        stem: str,
        shape: GraphIndex,
        owner: "OperationRef | None",
        index: int = 0,
    ) -> None:
        self.kind, self.prefix, self.stem, self.owner, self.index = kind, prefix, stem, owner, index
        self.graph_index = shape
        self.nodes = shape.graph.nodes
        self.halt_field = halt_field(stem) if kind in ("graph", "iteration") else None
        self.is_covered: bool = owner is not None and bool(owner.node.compensators or owner.frame.is_covered)
        self.home: Frame = owner.frame.home if owner and kind != "graph" else self

    def place(self, node_id: str) -> "OperationRef":
        return OperationRef(self.prefix + node_id, self.nodes[node_id], self)


class OperationRef(msgspec.Struct, frozen=True):
    id: str
    node: Node
    frame: Frame

    def outwards(self) -> list["OperationRef"]:
        """This place, then each that holds it."""
        places = [self]
        while owner := places[-1].frame.owner:
            places.append(owner)
        return places

    @property
    def iteration(self) -> tuple[int, ...]:
        if self.frame.owner is None:
            return ()
        return tuple(at.frame.index for at in reversed(self.outwards()) if at.frame.kind == "iteration")

    def stem(self, op: Operation) -> str:
        return self.id if op.attempt <= 1 else f"{self.id}#{op.attempt}"


def stable_id(operation: str) -> str:
    """The id without the attempts of the loops and subworkflows round it."""
    return _ROUND.sub("", operation) if "#" in operation else operation


def key_id(operation: str) -> str:
    """The id that its idempotency key is derived from. Calls of one name share it."""
    return stable_id(_REPEAT.sub("", operation) if "+" in operation else operation)


class Program:
    """A plan, ready to run."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.shapes = [GraphIndex(graph) for graph in plan.graphs]
        self.root = Frame("graph", "", "", self.shapes[0], None)
        self._frames: dict[str, Frame] = {}

    def locate(self, operation: str) -> OperationRef:
        """Raises `LookupError` or `ValueError` if the id fits no node."""
        cut = operation.rfind("/") + 1
        if not cut:
            return OperationRef(operation, self.root.nodes[operation], self.root)
        frame = self.frame(operation[:cut])
        if frame.kind == "call" and frame.owner:
            return OperationRef(operation, _as_sub_call(frame.owner.node), frame)
        return frame.place(operation[cut:])

    def knows(self, name: str) -> bool:
        """Whether it is the id of a node in any of the graphs, or could be an operation's."""
        try:
            return any(name in graph.nodes for graph in self.plan.graphs) or bool(self.locate(name))
        except (LookupError, ValueError):
            return False

    def frame(self, prefix: str) -> Frame:
        if not prefix:
            return self.root
        frame = self._frames.get(prefix)
        if frame is None:
            if len(self._frames) > _MOST_FRAMES:
                self._frames = {}
            frame = self._frames[prefix] = self._build(prefix)
        return frame

    def _build(self, prefix: str) -> Frame:
        if prefix.endswith((UNDO, CALL)):
            owner = self.locate(prefix[: -len(UNDO)])
            kind: Literal["undo", "call"] = "undo" if prefix.endswith(UNDO) else "call"
            return Frame(kind, prefix, owner.id, owner.frame.graph_index, owner)
        stem, index = prefix[:-1], ""
        if stem.endswith("]"):
            stem, _, index = stem[:-1].rpartition("[")
        owner = self.locate(stem[: stem.rfind("#")] if stem.rfind("#") > stem.rfind("/") else stem)
        if index:
            return Frame("iteration", prefix, stem, owner.frame.graph_index, owner, int(index))
        child = owner.node.subworkflow
        if child is None or child.graph is None:
            raise LookupError(owner.id)
        return Frame("graph", prefix, stem, self.shapes[child.graph], owner)


def _as_sub_call(caller: Node) -> Node:
    return Node(
        caller.id,
        "task",
        resources=caller.resources,
        effects=caller.effects,
        queue=caller.queue,
        priority=caller.priority,
    )
