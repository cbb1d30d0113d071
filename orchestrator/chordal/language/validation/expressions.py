"""Compiles every expression and literal of a document, and notes which nodes each one reads."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

import msgspec

from chordal.language.credentials import may_be_credential
from chordal.language.document.elements import EdgeElement, ExpressionText, NodeElement, PortElement, TagIndex
from chordal.language.document.limits import DocumentLimits
from chordal.language.document.locations import resolve
from chordal.language.expressions.evaluation import Tree, outputs_read, walk
from chordal.language.expressions.parser import Malformed, TooDeep, parse_condition, parse_value, split
from chordal.language.findings import Findings, quote
from chordal.language.validation.control_flow import ControlFlow
from chordal.language.validation.extensions import items_in, limits_of
from chordal.language.validation.index import Index
from chordal.language.validation.names import Resolver
from chordal_shared.model.plan import Expression
from chordal_shared.values import BadValue, from_json, names_files, parse_text

Moment = Literal["start", "between iterations", "while waiting", "end", "compensation"]

_GAP = re.compile("\ufdd0([0-9]+)\ufdd0")
"""Stands for a value while an artifact's uri is resolved against the document."""
_FIXED_START = re.compile(r"[^:/]++://[^/]*+/|(?:file:)?/(?!/)")


class Read(msgspec.Struct, gc=False):
    """At that moment of `reader`, an expression needs an output of `node`."""

    reader: str
    node: str
    moment: Moment
    at: TagIndex
    subject: str
    edge: EdgeElement | None


class Parsed(msgspec.Struct, gc=False):
    """An expression, and where it stands."""

    tree: Tree
    at: TagIndex
    subject: str


class ExpressionCompiler:
    """Fills in `compiled` throughout a document, and lists what it has `parsed` and what that `reads`.

    Limits and artifacts can serve many nodes, so theirs go to `limit_keys`, `limit_weights` and `addresses`.
    """

    def __init__(
        self, index: Index, flow: ControlFlow, location: str | None, report: Findings, limits: DocumentLimits
    ) -> None:
        self.reads: list[Read] = []
        self.parsed: list[Parsed] = []
        self.limit_keys: dict[tuple[str, str], Expression | None] = {}
        self.limit_weights: dict[tuple[str, str], Expression | None] = {}
        self.addresses: dict[str, dict[str, Expression]] = {}
        self._index, self._flow, self._location, self._report = index, flow, location, report
        self._max_depth = limits.max_depth
        self._names = Resolver(index, location, report)
        self.variables = _visible_variables(index, flow)
        for node in index.nodes.values():
            self._compile_node(node)
        for edge in index.document.edges:
            if edge.condition and edge.source in index.nodes:
                self._compile_edge(edge, edge.condition, index.nodes[edge.source])
        for node in index.nodes.values():
            if node.config and (node.loop or node.subworkflow) and not self._names.has_read_config(node):
                message = (
                    f"nothing reads the config of '{node.id}': a {node.type} does not pass it to its steps"
                )
                report.warn("CH-2102", node.config[0].at, message)

    def _compile_node(self, node: NodeElement) -> None:
        for port in node.inputs:
            if port.value:
                self._compile_port(node, port, port.value)
            if port.default:
                self._literal(node, port, port.default, port.default.text)
        for port in node.outputs:
            if port.default:
                self._literal(node, port, port.default, port.default.text)
            if port.value:
                part = f"output '{port.name}'"
                self._compile(node, ExpressionText(port.value.text), port.at, part, "compensation")
                message = f"node '{node.id}': the value of {part} is ignored; only inputs take one"
                self._report.warn("CH-2102", port.at, message, port.name)
        if node.guard and node.guard.when:
            self._compile(node, node.guard.when, node.guard.at, "the guard")
        for case in node.cases.cases if node.cases else ():
            if case.when:
                self._compile(node, case.when, case.at, f"the case for '{case.to}'")
        if node.wait and node.wait.until:
            self._compile(node, node.wait.until, node.wait.at, "until", "while waiting")
        if node.loop and node.loop.condition:
            self._compile(node, node.loop.condition, node.loop.at, "while", "between iterations")
        if node.loop and node.loop.over:
            self._compile_items(node, node.loop.over, node.loop.at)
        if node.loop and (items := items_in(node.extensions)):
            for name, text in (("key", items.key), ("orderedBy", items.ordered_by)):
                if text:
                    self._compile_of_item(node, node.loop.var, text, items.at, name)
        for use in node.artifact_refs if node.step else ():
            if (artifact := self._index.artifacts.get(use.ref)) and artifact.uri and "${" in artifact.uri:
                self._compile_address(node, artifact.id, artifact.uri, artifact.at)
        for approver in approval.all_approvers if node.extensions and (approval := node.approval) else ():
            if approver.name:
                self._compile(node, approver.name, approver.at, "an approver")
        if self._index.defaults or node.extensions:
            for limit in limits_of(node, self._index.defaults):
                if limit.key:
                    key = ExpressionText(limit.key.text)
                    self._compile(node, key, limit.at, f"the key of limit '{limit.name}'")
                    self.limit_keys[node.id, limit.name] = key.compiled
                if limit.weight:
                    given = limit.weight.text.strip()
                    weight = ExpressionText(f"${{{given}}}" if given.isdigit() else given)
                    self._compile(node, weight, limit.at, f"the weight under limit '{limit.name}'")
                    self.limit_weights[node.id, limit.name] = weight.compiled

    def _compile_address(self, node: NodeElement, artifact: str, uri: str, at: TagIndex) -> None:
        part = f"the uri of artifact '{artifact}'"
        if self._compile(node, ExpressionText(uri), at, part) is None:
            return
        pieces = split(uri)
        gapped = "".join(f"\ufdd0{index}\ufdd0" if index % 2 else piece for index, piece in enumerate(pieces))
        resolved = _GAP.split(resolve(gapped, self._location))
        if resolved[1::2] != [str(index) for index in range(1, len(pieces), 2)] or (
            len(pieces) > 1 and not _FIXED_START.match(resolved[0])
        ):
            message = f"{part}, {quote(uri)}, may have ${{ }} only in its path, and no '..' after one"
            self._report.error("CH-2007", at, message, uri)
            return
        tree: Tree = ["text"]
        for index, text in enumerate(resolved):
            if index % 2:
                value = parse_condition(f"${{{pieces[index]}}}", self._names, self._max_depth)
                tree.append(self._names.as_written(value))
            else:
                tree.append(["const", text])
        self.addresses.setdefault(node.id, {})[artifact] = Expression(uri, tree)

    def _compile_items(self, loop: NodeElement, over: ExpressionText, at: TagIndex) -> None:
        over.text = over.text.strip()
        tree = self._compile(loop, over, at, "over")
        if isinstance(tree, str) or (tree and tree[0] == "text"):
            message = f"loop '{loop.id}': over={quote(over.text)} is text, not an array; use one ${{ }}"
            self._report.warn("HX-4106", at, message, over.text)

    def _compile_of_item(
        self, loop: NodeElement, item: str, text: ExpressionText, at: TagIndex, name: str
    ) -> None:
        """Compiles what is worked out from each item. Plain text names a field, or a path of them."""
        subject = f"loop '{loop.id}', {name}"
        self._names.enter(loop, {item, *self.variables.get(loop.id, ())}, at, subject)
        tree = self._parse(text, at, subject)
        if isinstance(tree, str) and tree:
            field: Tree = ["key", ["var", item], tree]
            path = ["key", ["var", item], *tree.split(".")]
            text.compiled = Expression(text.text, field if field == path else ["??", field, path])
        elif tree is not None:
            read = {tuple(part) for part in walk(tree or ["const", ""]) if part[0] in ("var", "out")}
            if read != {("var", item)}:
                message = (
                    f"{subject}: {quote(text.text)} must read '{item}' and nothing else, or name a field"
                )
                self._report.error("CH-2150", at, message, text.text)

    def _compile_port(self, node: NodeElement, port: PortElement, value: ExpressionText) -> None:
        tree = self._compile(node, value, port.at, f"input '{port.name}'")
        if isinstance(tree, str):
            self._literal(node, port, value, tree)
        elif tree and port.type == "string" and (written := self._names.as_written(tree)) is not tree:
            value.compiled = Expression(value.text, written)

    def _compile_edge(self, edge: EdgeElement, condition: ExpressionText, source: NodeElement) -> None:
        moment: Moment = "compensation" if edge.type == "compensation" else "end"
        in_iteration = edge.type in ("error", "compensation") or (
            edge.target in self._flow.not_top_level
            and self._flow.owners.get(edge.target) == self._flow.owners.get(source.id)
        )
        variables = self.variables.get(source.id, ()) if in_iteration else ()
        subject = f"{edge.label}, the condition"
        self._names.enter(source, variables, edge.at, subject)
        tree = self._parse(condition, edge.at, subject)
        if edge.target in self._index.nodes:
            self.reads += [Read(source.id, name, moment, edge.at, subject, edge) for name in _nodes(tree)]

    def _compile(
        self, node: NodeElement, text: ExpressionText, at: TagIndex, part: str, moment: Moment = "start"
    ) -> Tree | str | None:
        subject = f"node '{node.id}', {part}"
        self._names.enter(node, self.variables.get(node.id, ()), at, subject)
        tree = self._parse(text, at, subject)
        for name in _nodes(tree):
            self.reads.append(Read(node.id, name, moment, at, subject, None))
        return tree

    def _parse(self, attribute: ExpressionText, at: TagIndex, subject: str) -> Tree | str | None:
        text, most = attribute.text, self._max_depth
        parse = parse_condition if attribute.is_condition else parse_value
        try:
            tree = parse(text, self._names, most)
        except TooDeep:
            message = f"{subject} is nested more than {most} deep; CHORDAL_MAX_DEPTH raises the limit"
            self._report.error("HX-3101", at, message, text)
        except Malformed as problem:
            self._report.error("HX-3101", at, f"{subject}: in {quote(text)}, {problem}", text)
        else:
            attribute.compiled = Expression(text, ["const", tree] if isinstance(tree, str) else tree)
            if not isinstance(tree, str):
                self.parsed.append(Parsed(tree, at, subject))
            return tree
        return None

    def _literal(self, node: NodeElement, port: PortElement, attribute: ExpressionText, text: str) -> None:
        try:
            attribute.compiled = Expression(attribute.text, ["const", value := parse_text(text, port.type)])
            if names_files(port.type) and any(port is each for each in node.inputs):
                _refuse_path(value, port.type)
        except BadValue as bad:
            shown = "***" if may_be_credential(port.name, text) else text
            message = f"node '{node.id}', port '{port.name}': {quote(shown)}{bad.place[5:]} {bad.problem}"
            self._report.error("CH-2006", port.at, message, shown)


def _refuse_path(value: object, port_type: str | None) -> None:
    try:
        from_json(value, port_type)
    except BadValue as bad:
        bad.problem = (
            "cannot name a file here; give the path as the default of a source's output, and wire that"
        )
        raise


def _nodes(tree: Tree | str | None) -> Collection[str]:
    return {node: None for node, _ in outputs_read(tree)} if isinstance(tree, list) else ()


def _visible_variables(index: Index, flow: ControlFlow) -> dict[str, Collection[str]]:
    """A loop's variables reach its members, their members, and whatever undoes any of them."""
    inner = defaultdict(list)
    pending = []
    for member, owners in flow.owners.items():
        for owner in owners:
            inner[owner].append(member)
            if loop := index.nodes[owner].loop:
                pending += [(member, loop.var), (member, loop.index_var)]
    for action, edges in flow.compensations.items():
        inner[action] += [edge.target for edge in edges]
    visible: dict[str, set[str]] = defaultdict(set)
    while pending:
        node, variable = pending.pop()
        if variable not in visible[node]:
            visible[node].add(variable)
            pending += [(heir, variable) for heir in inner.get(node, ())]
    return dict(visible)
