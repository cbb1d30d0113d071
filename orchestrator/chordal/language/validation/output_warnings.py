"""Warns where the way that outputs are read, or left unread, lets a run succeed with a wrong result."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from chordal.language.document.elements import EdgeElement, ExpressionText, NodeElement
from chordal.language.expressions.evaluation import Tree, outputs_read, subtrees
from chordal.language.findings import Findings
from chordal.language.validation.control_flow import ControlFlow
from chordal.language.validation.expressions import ExpressionCompiler
from chordal.language.validation.graphs import reachable
from chordal.language.validation.index import Index
from chordal_shared.model.plan import FAILED_INDEXES, RESULTS

Source = tuple[str, ...]
"""Where a value comes from: `out`, node and port, or `var` and name, then keys; or `const` and a list."""


class OutputWarnings:
    def __init__(
        self, index: Index, flow: ControlFlow, expressions: ExpressionCompiler, report: Findings
    ) -> None:
        self._index, self._flow, self._expressions, self._report = index, flow, expressions, report

    def check(self) -> None:
        nodes = self._index.nodes.values()
        for node in nodes:
            if node.outputs and node.type in ("human", "wait") and not _stops_at_a_refusal(node):
                self._check_answer(node)
            if node.artifact_refs and node.step and node.id in self._flow.loops_of_body:
                self._check_addresses(node)
        self._check_bypasses()
        loops = {node.id: node for node in nodes if node.loop and node.loop.over and node.outputs}
        if any(map(self._why_gaps, loops.values())):
            for node in nodes:
                self._check_pairing(node, loops)

    @cached_property
    def _read(self) -> set[Source]:
        """Every output that an expression or a data edge reads."""
        parsed = self._expressions.parsed
        read: set[Source] = {("out", *out) for each in parsed for out in outputs_read(each.tree)}
        return read.union(*self._delivered.values())

    @cached_property
    def _delivered(self) -> dict[str, list[Source]]:
        """What data edges bring to each node."""
        delivered: dict[str, list[Source]] = defaultdict(list)
        for edge in self._index.document.edges:
            if edge.type == "data" and edge.from_port:
                delivered[edge.target].append(("out", edge.source, edge.from_port))
        return delivered

    def _is_read(self, node: str, port: str) -> bool:
        loops = self._flow.loops_around(node)
        collected = [("out", loop, name) for loop in loops for name in (port, RESULTS)]
        return not self._read.isdisjoint([("out", node, port), *collected])

    def _check_answer(self, node: NodeElement) -> None:
        unread = [port for port in node.outputs if not self._is_read(node.id, port.name)]
        for port in unread:
            if port.type == "boolean" or (port.type is None and len(unread) == len(node.outputs)):
                name = f"{node.id}.{port.name}"
                message = (
                    f"nothing reads {name}, so what follows runs whatever the answer is; make its edge "
                    f'conditional with condition="${{{name}}}", which in Python is '
                    f"flow.edge({node.id}, following, when={node.id}[{port.name!r}])"
                )
                is_approval = node.type == "human" and port.type == "boolean"
                self._report.warn("CH-2116" if is_approval else "CH-2124", port.at, message, name)

    @cached_property
    def _optional(self) -> set[str]:
        """The nodes that a run may pass by."""
        flow = self._flow
        gated = [
            name
            for name, edges in flow.incoming.items()
            if any(edge.condition or edge.type == "error" for edge in edges)
        ]
        return reachable(flow.graph.successors, [*gated, *flow.chosen_by, *flow.handlers])

    def _check_bypasses(self) -> None:
        """Warns of an edge that overrules a person's no, since an `all` join needs only one control edge."""
        bypasses = [
            (approval.source, other)
            for approval in self._index.document.edges
            if approval.condition and approval.type == "control" and self._rests_on_answer(approval)
            for other in self._flow.incoming.get(approval.target, ())
            if other.type == "control" and not other.condition
        ]
        if not bypasses:
            return
        earlier = self._flow.graph.connected(
            (other.source, asker) for asker, other in bypasses if other.source not in self._flow.handlers
        )
        for asker, other in bypasses:
            source = other.source
            if source == asker or (source, asker) in earlier or source not in self._optional:
                message = (
                    f"{other.label} starts '{other.target}' whatever the answer to '{asker}' is, since a "
                    f"join needs only one control edge; lead it to '{asker}' instead, or use a quorum"
                )
                self._report.warn("CH-2116", other.at, message, other.source)

    def _rests_on_answer(self, edge: EdgeElement) -> bool:
        """Whether the edge leaves a human node, and is all that keeps work from being done after a no."""
        asker, target = (self._index.nodes.get(name) for name in (edge.source, edge.target))
        if not (asker and target and asker.type == "human" and target.join_policy == "all"):
            return False
        if _stops_at_a_refusal(asker):
            return False
        guard = target.guard.when if target.guard else None
        if any(source[:2] == ("out", asker.id) for source in _passed_by(guard)):
            return False
        return bool(target.type != "sink" or target.impl)

    def _check_addresses(self, body: NodeElement) -> None:
        read = {use.ref for use in body.artifact_refs if use.direction != "out"}
        for use in body.artifact_refs:
            uri = artifact.uri if (artifact := self._index.artifacts.get(use.ref)) else None
            if uri and use.ref not in read and "${" not in uri and not uri.endswith("/"):
                message = (
                    f"every iteration of '{body.id}' writes the artifact '{use.ref}' to one address, so the "
                    'second will fail; put ${index} in its uri, or say direction="inout"'
                )
                self._report.warn("CH-2122", use.at, message, use.ref)

    def _why_gaps(self, node: NodeElement, taken: Collection[Source] = ()) -> str | None:
        """Why the loop's arrays may leave out an item before the last, and `taken` would not say which."""
        loop = node.loop
        if loop is None or loop.body is None or (body := self._index.nodes.get(loop.body.ref)) is None:
            return None
        reads_failed = ("out", node.id, FAILED_INDEXES) in taken
        knows_failed = reads_failed and not self._is_collected(node, FAILED_INDEXES)
        if loop.on_item_failure == "continue" and not knows_failed:
            return "failed"
        if loop.on_item_failure == "break" and loop.max_concurrency > 1:
            return "failed"
        return "skipped" if body.may_be_skipped else None

    def _check_pairing(self, node: NodeElement, loops: dict[str, NodeElement]) -> None:
        taken = self._inputs_of(node)
        arrays = {
            source: _passed_by(loop.loop.over if loop.loop else None)
            for source in taken
            if source[0] == "out" and (loop := loops.get(source[1])) and self._is_collected(loop, source[2])
        }
        for array, collection in arrays.items():
            others = taken + [
                each for other, items in arrays.items() if other[1] != array[1] for each in items
            ]
            if (why := self._why_gaps(loops[array[1]], taken)) and any(
                items[: len(other)] == other for items in collection for other in others
            ):
                message = (
                    f"node '{node.id}' reads {array[1]}.{array[2]}, which leaves {why} items out, beside the "
                    f"loop's items, so the two do not line up; declare the output '{RESULTS}' on "
                    f"'{array[1]}' and read that, as it has a record for every item"
                )
                self._report.warn("CH-2117", node.at, message, f"{array[1]}.{array[2]}")

    def _is_collected(self, loop: NodeElement, port: str) -> bool:
        return bool(loop.loop and loop.loop.body and (loop.loop.body.ref, port) in self._index.outputs)

    def _inputs_of(self, node: NodeElement) -> list[Source]:
        """A body that takes its loop's index can pair any array with that loop's items."""
        taken = [source for port in node.inputs for source in _passed_by(port.value)]
        for owner in (self._index.nodes[name] for name in self._flow.owners.get(node.id, ())):
            if owner.loop and ("var", owner.loop.index_var) in taken:
                taken += _passed_by(owner.loop.over)
        return [*taken, *self._delivered.get(node.id, ())]


def _passed_by(attribute: ExpressionText | None) -> list[Source]:
    return list(_sources(attribute.compiled.tree)) if attribute and attribute.compiled else []


def _sources(tree: Tree) -> Iterator[Source]:
    """What an expression passes on. Constant lists count, and what a function only measures does not."""
    keys: list[str] = []
    while tree[0] == "key":
        tree, keys = tree[1], [*tree[2:], *keys]
    if tree[0] in ("out", "var"):
        yield (*tree, *keys)
    elif isinstance(constant := _constant(tree), list):
        yield from [("const", repr(constant))] if constant else ()
    elif tree[0] != "call":
        for part in subtrees(tree):
            yield from _sources(part)


def _constant(tree: Tree) -> Any:
    """Its value, or `...` if that is not known before the run."""
    if tree[0] == "list":
        items = [_constant(item) for item in tree[1:]]
        return ... if ... in items else items
    if tree[0] == "neg" and isinstance(number := _constant(tree[1]), int | float):
        return -number
    return tree[1] if tree[0] == "const" else ...


def _stops_at_a_refusal(node: NodeElement) -> bool:
    return node.approval is not None and node.approval.on_refusal == "fail"
