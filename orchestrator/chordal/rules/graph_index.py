"""Finds the node that an operation id stands for, and what the rules need to know of its graph.

A `Program` is a plan with a `GraphIndex` for each graph. `Program.locate` turns an id into an `OperationRef`,
which holds the node and the scope that it runs in. `chordal_shared.model.operation_id` describes the ids.
"""

from functools import cache, cached_property, lru_cache

import msgspec
from msgspec.structs import replace

from chordal_shared.model.fields import HALT
from chordal_shared.model.operation_id import (
    Label,
    ScopeKind,
    attempt_id,
    index_or_key,
    parse_prefix,
    split_id,
)
from chordal_shared.model.plan import FORWARD, Graph, Link, Node, Plan
from chordal_shared.model.records import Operation

_CACHED_SCOPES = 4096


class InboundEdges:
    """The links into a node, grouped so that one source's ending can be evaluated without the rest."""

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
        self.inbound_edges = cache(lambda node_id: InboundEdges(graph.nodes[node_id]))

    @cached_property
    def order(self) -> list[str]:
        return list(self.graph.nodes)

    @cached_property
    def terminal_nodes(self) -> frozenset[str]:
        """The nodes that the graph's end waits for. Each of the others is the only source of some node."""
        nodes = self.graph.nodes.values()
        followers = {node.id for node in nodes if node.sources <= 1}
        return frozenset([node.id for node in nodes if followers.isdisjoint(node.targets)])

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

    @cached_property
    def undoable(self) -> bool:
        """Whether a compensator may run in it, at any depth."""
        return any(node.compensators or node.subworkflow for node in self.graph.nodes.values())

    @cached_property
    def has_items(self) -> bool:
        """Whether a loop may run in it, at any depth."""
        return any(node.loop or node.subworkflow for node in self.graph.nodes.values())

    @cached_property
    def sequential(self) -> bool:
        """Whether it is one chain, with no branches."""
        graph = self.graph
        return len(graph.roots) == 1 and all(len(node.targets) <= 1 for node in graph.nodes.values())

    @cached_property
    def after_work(self) -> frozenset[str]:
        """The nodes that some step, loop or subworkflow comes before."""
        nodes = self.graph.nodes
        reached = [node.id for node in nodes.values() if node.impl or node.loop or node.subworkflow]
        found: set[str] = set()
        for name in reached:
            reached += [target for target in nodes[name].targets if target not in found]
            found.update(nodes[name].targets)
        return frozenset(found)

    @cached_property
    def input_names(self) -> dict[tuple[str, str], str]:
        return {port: name for name, port in self.graph.inputs.items()}


class Scope(msgspec.Struct, eq=False):
    """A scope: the run's graph, a subworkflow, an iteration, or the compensators or calls of a step.

    Its operations share `prefix`. `owner` opened it, in the attempt that `attempt_id` names.
    """

    kind: ScopeKind
    prefix: str
    attempt_id: str
    graph_index: GraphIndex
    owner: "OperationRef | None"
    nodes: dict[str, Node]
    halt_field: str | None
    halt_fields: tuple[str, ...]
    """Those of every halt that may cover it."""
    is_covered: bool
    """Whether anything round it has a compensator."""
    outer_graph: "Scope | None"
    """Its `home`, unless it is that itself."""
    label: Label = 0

    @classmethod
    def opened(
        cls, kind: ScopeKind, prefix: str, attempt_id: str, index: GraphIndex, owner: "OperationRef | None"
    ) -> "Scope":
        field = HALT + attempt_id if kind in ("graph", "iteration") else None
        outer = owner.scope.halt_fields if owner and kind != "undo" else ()
        fields = (field, *outer) if field else outer
        is_covered = owner is not None and bool(owner.node.compensators or owner.scope.is_covered)
        home = owner.scope.home if owner and kind != "graph" else None
        return cls(kind, prefix, attempt_id, index, owner, index.graph.nodes, field, fields, is_covered, home)

    def sibling(self, prefix: str, label: Label) -> "Scope":
        """Another iteration in the same attempt of its loop."""
        return replace(self, prefix=prefix, label=label)

    @property
    def home(self) -> "Scope":
        """The nearest scope that is a whole graph."""
        return self.outer_graph or self

    @property
    def is_keyed(self) -> bool:
        """Whether it is, or lies in, an iteration whose `label` is a key."""
        return self.owner is not None and (type(self.label) is str or self.owner.scope.is_keyed)

    def ref(self, node_id: str) -> "OperationRef":
        return OperationRef(self.prefix + node_id, self.nodes[node_id], self)


class OperationRef(msgspec.Struct, frozen=True):
    """An operation's id, with its node and its scope."""

    id: str
    node: Node
    scope: Scope

    def outwards(self) -> list["OperationRef"]:
        """This operation, then each that it lies in."""
        refs = [self]
        while owner := refs[-1].scope.owner:
            refs.append(owner)
        return refs

    @property
    def iteration(self) -> tuple[int | str, ...]:
        """The index or the key of each iteration round it, outermost first."""
        indexes: tuple[int | str, ...] = ()
        scope = self.scope
        while scope.owner:
            indexes = (index_or_key(scope.label), *indexes) if scope.kind == "iteration" else indexes
            scope = scope.owner.scope
        return indexes

    def attempt_id(self, op: Operation) -> str:
        """Names the current attempt of a loop or a subworkflow."""
        return attempt_id(self.id, op.attempt)


class Program:
    """A plan, ready to run."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.graph_indexes = [GraphIndex(graph) for graph in plan.graphs]
        self.root = Scope.opened("graph", "", "", self.graph_indexes[0], None)
        self.scope = lru_cache(_CACHED_SCOPES)(self._scope_of)
        """The scope that a prefix names."""
        self.any_iteration = lru_cache(_CACHED_SCOPES)(self._any_iteration)
        """A scope with no prefix, whose siblings are the iterations of a loop's attempt."""
        self.locate = lru_cache(_CACHED_SCOPES)(self._locate)
        """The operation that an id names. Raises `LookupError` or `ValueError` if the id fits no node."""

    def _locate(self, operation: str) -> OperationRef:
        if node := self.root.nodes.get(operation):
            return OperationRef(operation, node, self.root)
        prefix, name = split_id(operation)
        scope = self.scope(prefix)
        if scope.kind == "call" and scope.owner:
            return OperationRef(operation, _as_sub_call(scope.owner.node), scope)
        return OperationRef(operation, scope.nodes[name], scope)

    def find(self, operation: str) -> OperationRef | None:
        """As `locate`, but None if the id fits no node."""
        try:
            return self.locate(operation)
        except (LookupError, ValueError):
            return None

    def knows(self, name: str) -> bool:
        """Whether it is the id of a node in any of the graphs, or could be an operation's."""
        return any(name in graph.nodes for graph in self.plan.graphs) or self.find(name) is not None

    def _scope_of(self, prefix: str) -> Scope:
        if not prefix:
            return self.root
        parsed = parse_prefix(prefix)
        if parsed.kind == "iteration":
            return self.any_iteration(parsed.owner, parsed.attempt_id).sibling(prefix, parsed.iteration)
        owner = self.locate(parsed.owner)
        graph_index = owner.scope.graph_index
        if parsed.kind == "graph":
            child = owner.node.subworkflow
            if child is None or child.graph is None:
                raise LookupError(owner.id)
            graph_index = self.graph_indexes[child.graph]
        return Scope.opened(parsed.kind, prefix, parsed.attempt_id, graph_index, owner)

    def _any_iteration(self, loop: str, attempt_id: str) -> Scope:
        owner = self.locate(loop)
        return Scope.opened("iteration", "", attempt_id, owner.scope.graph_index, owner)


def _as_sub_call(caller: Node) -> Node:
    """The node of a call, which has its caller's resources, permissions and queue."""
    return Node(
        caller.id,
        "task",
        resources=caller.resources,
        effects=caller.effects,
        queue=caller.queue,
        priority=caller.priority,
    )
