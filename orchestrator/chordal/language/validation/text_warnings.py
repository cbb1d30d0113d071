"""Warns of text that is not read as its author must have meant, such as `${ }` in a property."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from chordal.language.document.elements import Element, NodeElement, PortElement, Properties
from chordal.language.expressions.evaluation import Tree, walk
from chordal.language.expressions.parser import NAME
from chordal.language.findings import Findings, quote
from chordal.language.validation.expressions import ExpressionCompiler
from chordal.language.validation.index import Index
from chordal.language.validation.names import longest_match

Variables = Collection[str]
_FIRST_NAME = re.compile(rf"(?<!\$)\$\{{[\s(]*+(?:[a-z]++\()?({NAME})")
_MEANT_TYPES = {
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("int", "integer"), "integer"),
    **dict.fromkeys(("float", "double", "number"), "number"),
}
_HELD_AS: dict[str | None, tuple[type, ...]] = {
    "boolean": (bool,),
    **dict.fromkeys(("integer", "number"), (int, float)),
    **dict.fromkeys(("string", "date", "dateTime", "binary"), (str,)),
}


class TextWarnings:
    def __init__(self, index: Index, expressions: ExpressionCompiler, report: Findings) -> None:
        self._index, self._expressions, self._report = index, expressions, report
        self._outputs = {f"{node}.{port}" for node, port in index.outputs}

    def check(self) -> None:
        document = self._index.document
        for node in self._index.nodes.values():
            self._check_node(node)
        every_variable = {name for names in self._expressions.variables.values() for name in names}
        for resource in document.resources:
            self._check_fixed(resource, f"resource '{resource.id}', uri", resource.uri or "", every_variable)
            self._check_properties(resource.properties, f"resource '{resource.id}'", every_variable)
        for artifact in document.artifacts:
            self._check_properties(artifact.properties, f"artifact '{artifact.id}'", every_variable)
        for parsed in self._expressions.parsed:
            for output, constant in _comparisons(parsed.tree):
                self._check_comparison(parsed.at, parsed.subject, output, constant)

    def name_in(self, text: str, variables: Variables) -> str | None:
        """The first output or variable that the text would read, if its `${ }` were expressions."""
        names = _FIRST_NAME.findall(text) if "${" in text else ()
        declared = (n for n in names if longest_match(n, variables) or longest_match(n, self._outputs))
        return next(declared, None)

    def _check_node(self, node: NodeElement) -> None:
        variables, owner = self._expressions.variables.get(node.id, ()), f"node '{node.id}'"
        self._check_properties(node.config, owner, variables)
        if node.subworkflow:
            self._check_fixed(node.subworkflow, f"{owner}, href", node.subworkflow.href, variables)
        if node.wait and node.wait.event:
            self._check_fixed(node.wait, f"{owner}, event", node.wait.event, variables)
        for port in node.inputs:
            literal = port.value.text if port.value and "${" not in port.value.text else None
            self._check_port(port, owner, variables, reads_text=literal is not None)
            if literal and (literal in self._outputs or literal in variables):
                message = (
                    f"{owner}: input '{port.name}' gets the text {quote(literal)}, not the value of that "
                    f"name; for the value write ${{{literal}}}, which in Python is Expr({literal!r})"
                )
                self._report.warn("CH-2123", port.at, message, literal)
        for port in node.outputs:
            self._check_port(port, owner, variables, reads_text=node.is_answered_in_text)

    def _check_port(self, port: PortElement, owner: str, variables: Variables, *, reads_text: bool) -> None:
        if port.default:
            self._check_fixed(port, f"{owner}, the default of '{port.name}'", port.default.text, variables)
        meant = _MEANT_TYPES.get(port.type.lower(), port.type) if port.type else None
        if meant != port.type and (reads_text or port.default):
            message = f"{owner}: {port.type!r} is no core type, so '{port.name}' gets text; write {meant!r}"
            self._report.warn("CH-2120", port.at, message, port.type)

    def _check_properties(self, properties: Properties, owner: str, variables: Variables) -> None:
        for item in properties:
            self._check_fixed(item, f"{owner}, property '{item.name}'", item.value, variables)

    def _check_fixed(self, element: Element, subject: str, text: str, variables: Variables) -> None:
        if name := self.name_in(text, variables):
            message = f"{subject}: ${{ }} is not read here, so {quote(name)} stays mere text; use an input"
            self._report.warn("CH-2118", element.at, message, name)

    def _check_comparison(self, at: int, subject: str, output: Tree, constant: Any) -> None:
        node, port = self._index.nodes[output[1]], self._index.outputs[output[1], output[2]]
        name = f"{node.id}.{port.name}"
        if port.type in _HELD_AS and type(constant) not in _HELD_AS[port.type]:
            message = f"{subject}: {name} is of type {port.type}, so it never equals {constant!r:.80}"
            self._report.warn("CH-2119", at, message, name)
        elif port.type is None and node.is_answered_in_text and isinstance(constant, int | float):
            is_approval = node.type == "human" and isinstance(constant, bool)
            message = (
                f"{subject}: {name} has no type, so what a person types for it is text, and never equals "
                f"{str(constant).lower()}; give it a type"
            )
            self._report.warn("CH-2119" if is_approval else "CH-2124", at, message, name)


def _comparisons(tree: Tree) -> Iterator[tuple[Tree, Any]]:
    """Each output that is tested for equality with a constant other than null, and that constant."""
    for part in walk(tree):
        if part[0] == "chain" and part[2] in ("==", "!=", "in"):
            _, left, operator, right = part
            pairs = [(left, right), (right, left)]
            if operator == "in":
                pairs = [(left, item) for item in right[1:]] if right[0] == "list" else []
            yield from ((a, b[1]) for a, b in pairs if (a[0], b[0]) == ("out", "const") and b[1] is not None)
