"""A document's declarations by name. Where a name is used twice, the first one stands."""

from collections.abc import Iterable
from typing import TypeVar

from chordal.language.document import elements
from chordal.language.document.elements import EdgeElement, ExtensionElement, NodeElement, PortElement
from chordal.language.findings import Findings, quote

Declared = TypeVar("Declared", NodeElement, EdgeElement, elements.ResourceElement, elements.ArtifactElement)


class Index:
    def __init__(self, document: elements.DocumentElement, report: Findings) -> None:
        self.document = document
        self.nodes = _by_id(document.nodes, "node", report)
        self.resources = _by_id(document.resources, "resource", report)
        self.artifacts = _by_id(document.artifacts, "artifact", report)
        _by_id(document.edges, "edge", report)
        self.defaults = our_extension(document.extensions)
        self.inputs: dict[tuple[str, str], PortElement] = {}
        self.outputs: dict[tuple[str, str], PortElement] = {}
        for node in self.nodes.values():
            for kind, found in (("input", self.inputs), ("output", self.outputs)):
                for port in node.inputs if kind == "input" else node.outputs:
                    if port.name and found.setdefault((node.id, port.name), port) is not port:
                        message = f"node '{node.id}' already has an {kind} '{port.name}'"
                        report.error("HX-1101", port.at, message, port.name)

    def feeds_required_input(self, edge: EdgeElement) -> bool:
        port = self.inputs.get((edge.target, edge.to_port or "")) if edge.type == "data" else None
        return port is not None and port.required and port.default is None


def our_extension(extensions: Iterable[ExtensionElement]) -> ExtensionElement | None:
    return next((ours for ours in extensions if ours.namespace == elements.CHORDAL_NAMESPACE), None)


def _by_id(declared: Iterable[Declared], kind: str, report: Findings) -> dict[str, Declared]:
    found: dict[str, Declared] = {}
    for element in declared:
        if element.id and found.setdefault(element.id, element) is not element:
            report.error("HX-1101", element.at, f"there is already a {kind} {quote(element.id)}", element.id)
    return found
