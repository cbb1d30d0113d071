"""Works out what starts each node: the run's start, an edge, a decision, a loop or a compensation."""

from collections import defaultdict
from collections.abc import Iterable

from chordal.language.document.elements import EdgeElement
from chordal.language.document.limits import DocumentLimits
from chordal.language.findings import Findings
from chordal.language.validation.graphs import reachable
from chordal.language.validation.index import Index
from chordal.language.validation.ordering import AnyEdge, ImplicitEdge, put_in_order, successors_of


class ControlFlow:
    """The graph as it will run. Its mappings are by node.

    A *member* of a loop is its body, or an error handler of a member. `owners` has a member's own loops, and
    `outermost` the loops around it that run at the top level. `invariants` has the edges that come from
    outside a loop to its members. `handlers` has the error edges out of a node, and `handling` their targets.
    """

    def __init__(
        self, index: Index, edges: list[EdgeElement], report: Findings, limits: DocumentLimits
    ) -> None:
        self._index = index
        self._report = report
        self._max_depth = limits.max_depth
        self.chosen_by: dict[str, dict[str, ImplicitEdge]] = {}
        self.loops_of_body: dict[str, list[ImplicitEdge]] = {}
        self.incoming: dict[str, list[EdgeElement]] = {}
        self.handlers: dict[str, list[EdgeElement]] = {}
        self.compensations: dict[str, list[EdgeElement]] = {}
        self.compensators = {edge.target for edge in edges if edge.type == "compensation"}
        self.owners: dict[str, tuple[str, ...]] = {}
        self.outermost: dict[str, tuple[str, ...]] = {}
        self.not_top_level: set[str] = set()
        self.invariants: dict[str, list[EdgeElement]] = {}
        self._enclosing: dict[str, set[str]] = {}

        implicit = self._read_nodes()
        self.entries = self._find_entries(edges)
        self._check_reached(edges, implicit)
        kept = self._order(edges, implicit)
        self._find_members(kept)
        self._add_links(kept)
        self._hoist_invariants()

    def top_level_nodes(self, node: str) -> tuple[str, ...]:
        """The top-level operations in which the node runs: its own, and those of its loops."""
        loops = self.outermost.get(node, ())
        return loops if node in self.not_top_level else (node, *loops)

    def loops_around(self, node: str) -> set[str]:
        """The loops that the node is a member of, directly or by nesting."""
        return reachable(self.owners, [node]) - {node}

    def loops_around_body(self, body: str) -> set[str]:
        """The loops that repeat the node as their body, directly or by nesting."""
        if body not in self._enclosing:
            found: set[str] = set()
            level = {body}
            for _ in range(self._max_depth + 1):
                level = {edge.source for name in level for edge in self.loops_of_body.get(name, ())} - found
                found |= level
                if not level:
                    break
            else:
                self._report.stop_too_deep(self._index.nodes[body].at, "loops are", self._max_depth)
            self._enclosing[body] = found
        return self._enclosing[body]

    def _read_nodes(self) -> list[AnyEdge]:
        nodes = self._index.nodes
        implicit: list[AnyEdge] = []
        for node in nodes.values():
            for case in node.cases.in_order() if node.cases else ():
                if case.to in nodes:
                    edge = ImplicitEdge(node.id, case.to, case.at)
                    self.chosen_by.setdefault(case.to, {}).setdefault(node.id, edge)
                    implicit.append(edge)
            if node.loop and (body := node.loop.body) and body.ref in nodes:
                edge = ImplicitEdge(node.id, body.ref, body.at)
                self.loops_of_body.setdefault(body.ref, []).append(edge)
                implicit.append(edge)
        return implicit

    def _find_entries(self, edges: list[EdgeElement]) -> set[str]:
        document, nodes = self._index.document, self._index.nodes
        if document.entry is not None:
            entries = {document.entry} & nodes.keys()
            reason = f"the entry '{document.entry}' is not a node"
        else:
            led_to = {edge.target for edge in edges}.union(self.chosen_by, self.loops_of_body)
            entries = {name for name, node in nodes.items() if name not in led_to and not node.compensates}
            reason = 'every node waits for another; name the first with entry="..."'
        if nodes and not entries:
            self._report.error("HX-3001", document.at, f"nothing can start: {reason}", document.entry)
        return entries

    def _check_reached(self, edges: list[EdgeElement], implicit: list[AnyEdge]) -> None:
        nodes = self._index.nodes
        reached = reachable(successors_of(nodes, edges, implicit), self.entries)
        if self.entries and len(reached) < len(nodes):
            for name, node in nodes.items():
                if name not in reached:
                    self._report.warn("HX-3005", node.at, f"node '{name}' can never be reached", name)

    def _order(self, edges: list[EdgeElement], implicit: list[AnyEdge]) -> list[EdgeElement]:
        """Orders the nodes. Returns the forward and error edges that take part in a run."""
        entry = self._index.document.entry
        errors, kept = [], []
        for edge in edges:
            if edge.type == "compensation":
                self.compensations.setdefault(edge.source, []).append(edge)
            elif edge.type == "error":
                errors.append(edge)
            elif edge.target not in self.loops_of_body or self._may_enter_body(edge, implicit):
                kept.append(edge)
        candidates = [edge for edge in errors if edge.target != entry]
        self.graph, handled, self.had_cycle = put_in_order(
            self._index.nodes, implicit + kept, candidates, self.entries, self._report
        )
        for edge in handled:
            self.handlers.setdefault(edge.source, []).append(edge)
        self.handling = {edge.target for edge in handled}
        tags = {edge.at for edge in handled}
        for edge in errors:
            if edge.at not in tags:
                message = f"{edge.label} points backwards and no node runs twice, so it handles nothing"
                self._report.warn("CH-2109", edge.at, message, edge.target)
        return sorted(kept + handled, key=lambda edge: edge.at) if handled else kept

    def _may_enter_body(self, edge: EdgeElement, implicit: list[AnyEdge]) -> bool:
        loops = self.loops_around_body(edge.target)
        if edge.type == "data":  # Sorted, since this order reaches the plan's bytes.
            implicit += [ImplicitEdge(edge.source, loop, edge.at) for loop in sorted(loops)]
        elif edge.source not in loops:
            message = (
                f"{edge.label}: '{edge.target}' is a loop's body, so point the {edge.type} edge at the loop"
            )
            self._report.error("HX-3004", edge.at, message, edge.target)
        elif edge.condition:
            message = f"{edge.label} is ignored with its condition; guard the body"
            self._report.warn("CH-2102", edge.at, message)
        return edge.type == "data"

    def _find_members(self, edges: list[EdgeElement]) -> None:
        nodes = self._index.nodes
        special = {*self.loops_of_body, *self.compensators}
        special.update(name for name, node in nodes.items() if node.compensates)
        if not special:
            return
        into = defaultdict(list)
        for edge in edges:
            into[edge.target].append(edge)
        depths: dict[str, int] = {}
        for name in self.graph.order:
            failing = [
                edge.source for edge in into[name] if edge.type == "error" and edge.source in self.owners
            ]
            if name not in special and not failing:
                continue
            loops = tuple(edge.source for edge in self.loops_of_body.get(name, ()))
            if owners := self._merge([loops, *(self.owners[source] for source in failing)]):
                self.owners[name] = owners
                self.outermost[name] = self._merge(map(self.top_level_nodes, owners))
                depths[name] = 1 + max(depths.get(owner, 0) for owner in owners)
                if depths[name] > self._max_depth:
                    self._report.stop_too_deep(nodes[name].at, "loops are", self._max_depth)
            if not self._starts_at_top_level(name, into[name]):
                self.not_top_level.add(name)

    def _merge(self, groups: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
        return tuple(sorted(set().union(*groups), key=self.graph.position.__getitem__))

    def _starts_at_top_level(self, name: str, edges: list[EdgeElement]) -> bool:
        if name in self.entries or name in self.chosen_by:
            return True
        if name not in self.owners and name not in self.compensators:
            return bool(edges)
        return any(
            edge.type == "control" or (edge.type == "error" and not self._only_in_loops(edge.source))
            for edge in edges
        )

    def _only_in_loops(self, name: str) -> bool:
        return name in self.not_top_level and name in self.owners

    def _add_links(self, edges: list[EdgeElement]) -> None:
        for edge in edges:
            if edge.target in self.entries or (edge.type == "error" and self._only_in_loops(edge.source)):
                continue
            if edge.target not in self.not_top_level or edge.target in self.owners:
                self.incoming.setdefault(edge.target, []).append(edge)

    def _hoist_invariants(self) -> None:
        """What a member takes from outside its loop must be there before the loop starts."""
        wanted = []
        for member, loops in self.outermost.items():
            for edge in self.incoming.get(member, ()):
                if edge.type in ("data", "dependency"):
                    inside = set(self.outermost.get(edge.source, ()))
                    wanted += [(loop, edge) for loop in loops if loop not in inside]
        too_late = self.graph.connected((loop, edge.source) for loop, edge in wanted)
        for loop, edge in wanted:
            if (loop, edge.source) not in too_late:
                self.invariants.setdefault(loop, []).append(edge)
            elif edge.type == "data" and not self.had_cycle:
                message = (
                    f"{edge.label}: '{edge.source}' ends after the loop '{loop}', "
                    f"so '{edge.target}' gets no value from it when it handles a failed iteration"
                )
                self._report.warn("CH-2110", edge.at, message, edge.source)
