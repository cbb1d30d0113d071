"""A document's declarations by name. Where a name is used twice, the first one stands."""

from collections.abc import Iterable
from typing import TypeVar

from chordal.language.document.model import (
    CHORDAL_NAMESPACE,
    Artifact,
    Document,
    Edge,
    Extension,
    Node,
    Port,
    Resource,
)
from chordal.language.findings import Findings, quote

Declared = TypeVar("Declared", Node, Edge, Resource, Artifact)


class Index:
    def __init__(self, document: Document, report: Findings) -> None:
        self.document = document
        self.nodes = _by_id(document.nodes, "node", report)
        self.resources = _by_id(document.resources, "resource", report)
        self.artifacts = _by_id(document.artifacts, "artifact", report)
        _by_id(document.edges, "edge", report)
        self.inputs: dict[tuple[str, str], Port] = {}
        self.outputs: dict[tuple[str, str], Port] = {}
        for node in self.nodes.values():
            if node.inputs:
                _add_ports(self.inputs, node, node.inputs, "input", report)
            if node.outputs:
                _add_ports(self.outputs, node, node.outputs, "output", report)

    def feeds_required_input(self, edge: Edge) -> bool:
        port = self.inputs.get((edge.target, edge.to_port or "")) if edge.type == "data" else None
        return port is not None and port.required and port.default is None


def our_extension(extensions: Iterable[Extension]) -> Extension | None:
    return next((extension for extension in extensions if extension.namespace == CHORDAL_NAMESPACE), None)


def _by_id(elements: Iterable[Declared], kind: str, report: Findings) -> dict[str, Declared]:
    found: dict[str, Declared] = {}
    for element in elements:
        if element.id and found.setdefault(element.id, element) is not element:
            report.error("HX-1101", element.at, f"there is already a {kind} {quote(element.id)}", element.id)
    return found


def _add_ports(
    found: dict[tuple[str, str], Port], node: Node, ports: Iterable[Port], kind: str, report: Findings
) -> None:
    for port in ports:
        if port.name and found.setdefault((node.id, port.name), port) is not port:
            report.error(
                "HX-1101", port.at, f"node '{node.id}' already has an {kind} '{port.name}'", port.name
            )
