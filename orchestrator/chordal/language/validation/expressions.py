"""Compiles every expression and literal of a document, and notes which nodes each one reads."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

import msgspec

from chordal.language.document.limits import DocumentLimits
from chordal.language.document.locations import resolve
from chordal.language.document.model import Artifact, Edge, Formula, Node, Port, TagIndex
from chordal.language.expressions.evaluation import Tree
from chordal.language.expressions.parser import Malformed, TooDeep, parse_condition, parse_value, split
from chordal.language.findings import Findings, quote
from chordal.language.validation.credentials import may_be_credential
from chordal.language.validation.extensions import limits_of
from chordal.language.validation.flow import Flow
from chordal.language.validation.index import Index, our_extension
from chordal.language.validation.names import Resolver
from chordal_shared.model.plan import Expression
from chordal_shared.values import BadValue, parse_text

Moment = Literal["start", "between iterations", "while waiting", "end", "unwinding"]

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
    edge: Edge | None


class Parsed(msgspec.Struct, gc=False):
    """An expression, and where it stands."""

    tree: Tree
    at: TagIndex
    subject: str


class Formulas:
    """A limit's key and an artifact's uri can serve many nodes, so those are kept here and not in place."""

    def __init__(
        self, index: Index, flow: Flow, location: str | None, report: Findings, limits: DocumentLimits
    ) -> None:
        self.reads: list[Read] = []
        self.parsed: list[Parsed] = []
        self.limit_keys: dict[tuple[str, str], Expression | None] = {}
        self.addresses: dict[str, dict[str, Expression]] = {}
        self._artifacts, self._location = index.artifacts, location
        self._flow = flow
        self._report = report
        self._max_depth = limits.max_depth
        self._names = Resolver(index, location, report)
        self.variables = _visible_variables(index, flow)
        self._defaults = our_extension(index.document.extensions)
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

    def _compile_node(self, node: Node) -> None:
        for port in node.inputs:
            if port.value:
                self._compile_port(node, port, port.value)
            if port.default:
                self._literal(node, port, port.default, port.default.text)
        for port in node.outputs:
            if port.default:
                self._literal(node, port, port.default, port.default.text)
            if port.value:
                self._compile(node, Formula(port.value.text), port.at, f"output '{port.name}'", "unwinding")
                message = (
                    f"node '{node.id}': the value of output '{port.name}' is ignored; only inputs take one"
                )
                self._report.warn("CH-2102", port.at, message, port.name)
        if node.guard and node.guard.when:
            self._compile(node, node.guard.when, node.guard.at, "the guard", "start", condition=True)
        for case in node.cases.cases if node.cases else ():
            if case.when:
                self._compile(node, case.when, case.at, f"the case for '{case.to}'", "start", condition=True)
        if node.wait and node.wait.until:
            self._compile(node, node.wait.until, node.wait.at, "until", "while waiting", condition=True)
        if node.loop:
            self._compile_loop(node)
        for use in node.artifact_refs if node.step else ():
            if (artifact := self._artifacts.get(use.ref)) and artifact.uri and "${" in artifact.uri:
                self._compile_address(node, artifact, artifact.uri)
        if self._defaults or node.extensions:
            for limit in limits_of(node, self._defaults):
                if limit.key:
                    key = Formula(limit.key.text)
                    self._compile(node, key, limit.at, f"the key of limit '{limit.name}'", "start")
                    self.limit_keys[node.id, limit.name] = key.compiled

    def _compile_address(self, node: Node, artifact: Artifact, uri: str) -> None:
        part = f"the uri of artifact '{artifact.id}'"
        if self._compile(node, Formula(uri), artifact.at, part, "start") is None:
            return
        pieces = split(uri)
        gapped = "".join(f"\ufdd0{index}\ufdd0" if index % 2 else piece for index, piece in enumerate(pieces))
        resolved = _GAP.split(resolve(gapped, self._location))
        if resolved[1::2] != [str(index) for index in range(1, len(pieces), 2)] or (
            len(pieces) > 1 and not _FIXED_START.match(resolved[0])
        ):
            message = f"{part}, {quote(uri)}, may have ${{ }} only in its path, and no '..' after one"
            self._report.error("CH-2007", artifact.at, message, uri)
            return
        tree: Tree = ["text"]
        for index, text in enumerate(resolved):
            if index % 2:
                value = parse_condition(f"${{{pieces[index]}}}", self._names, self._max_depth)
                tree.append(self._names.as_written(value))
            else:
                tree.append(["const", text])
        self.addresses.setdefault(node.id, {})[artifact.id] = Expression(uri, tree)

    def _compile_loop(self, node: Node) -> None:
        assert node.loop
        loop = node.loop
        if loop.condition:
            self._compile(node, loop.condition, loop.at, "while", "between iterations", condition=True)
        if loop.over:
            loop.over.text = loop.over.text.strip()
            tree = self._compile(node, loop.over, loop.at, "over", "start")
            if isinstance(tree, str) or (tree and tree[0] == "text"):
                message = (
                    f"loop '{node.id}': over={quote(loop.over.text)} is text, not an array; use one ${{ }}"
                )
                self._report.warn("HX-4106", loop.at, message, loop.over.text)

    def _compile_port(self, node: Node, port: Port, value: Formula) -> None:
        tree = self._compile(node, value, port.at, f"input '{port.name}'", "start")
        if isinstance(tree, str):
            self._literal(node, port, value, tree)
        elif tree and port.type == "string" and (written := self._names.as_written(tree)) is not tree:
            value.compiled = Expression(value.text, written)

    def _compile_edge(self, edge: Edge, condition: Formula, source: Node) -> None:
        moment: Moment = "unwinding" if edge.type == "compensation" else "end"
        in_iteration = edge.type in ("error", "compensation") or (
            edge.target in self._flow.idle
            and self._flow.owners.get(edge.target) == self._flow.owners.get(source.id)
        )
        variables = self.variables.get(source.id, ()) if in_iteration else ()
        subject = f"{edge.label}, the condition"
        self._names.enter(source, variables, edge.at, subject)
        self._parse(condition, edge.at, subject, condition=True)
        if edge.target in self._flow.dag.position:
            self.reads += [
                Read(source.id, name, moment, edge.at, subject, edge) for name in self._names.reads
            ]

    def _compile(
        self, node: Node, formula: Formula, at: TagIndex, part: str, moment: Moment, condition: bool = False
    ) -> Tree | str | None:
        subject = f"node '{node.id}', {part}"
        self._names.enter(node, self.variables.get(node.id, ()), at, subject)
        tree = self._parse(formula, at, subject, condition)
        for name in self._names.reads:
            self.reads.append(Read(node.id, name, moment, at, subject, None))
        return tree

    def _parse(self, formula: Formula, at: TagIndex, subject: str, condition: bool) -> Tree | str | None:
        text = formula.text
        try:
            tree = (parse_condition if condition else parse_value)(text, self._names, self._max_depth)
        except TooDeep:
            message = (
                f"{subject} is nested more than {self._max_depth} deep; CHORDAL_MAX_DEPTH raises the limit"
            )
            self._report.error("HX-3101", at, message, text)
        except Malformed as problem:
            self._report.error("HX-3101", at, f"{subject}: in {quote(text)}, {problem}", text)
        else:
            formula.compiled = Expression(text, ["const", tree] if isinstance(tree, str) else tree)
            if not isinstance(tree, str):
                self.parsed.append(Parsed(tree, at, subject))
            return tree
        return None

    def _literal(self, node: Node, port: Port, formula: Formula, text: str) -> None:
        try:
            formula.compiled = Expression(formula.text, ["const", parse_text(text, port.type)])
        except BadValue as bad:
            shown = "***" if may_be_credential(port.name, text) else text
            message = f"node '{node.id}', port '{port.name}': {quote(shown)}{bad.place[5:]} {bad.problem}"
            self._report.error("CH-2006", port.at, message, shown)


def _visible_variables(index: Index, flow: Flow) -> dict[str, Collection[str]]:
    """A loop's variables reach its members, their members, and whatever undoes any of them."""
    heirs = defaultdict(list)
    pending = []
    for member, owners in flow.owners.items():
        for owner in owners:
            heirs[owner].append(member)
            if loop := index.nodes[owner].loop:
                pending += [(member, loop.var), (member, loop.index_var)]
    for action, edges in flow.compensations.items():
        heirs[action] += [edge.target for edge in edges]
    visible: dict[str, set[str]] = defaultdict(set)
    while pending:
        node, variable = pending.pop()
        if variable not in visible[node]:
            visible[node].add(variable)
            pending += [(heir, variable) for heir in heirs.get(node, ())]
    return dict(visible)
