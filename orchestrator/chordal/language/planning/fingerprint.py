"""The graph fingerprint: a digest of what a document means, however it is written."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from chordal.language.document import elements
from chordal.language.document.elements import CHORDAL_NAMESPACE, EdgeElement, ExpressionText, NodeElement
from chordal.language.expressions.parser import Malformed, without_spacing
from chordal_shared.identities import digest

_BY_NAME = attrgetter("name")


def _meaning(value: object) -> Any:
    """Encodes what msgspec cannot. A tag's index and a description mean nothing."""
    if not isinstance(value, ExpressionText):
        return None
    # The tree of a lookup may hold an artifact's resolved URI, which depends on where the file lies.
    if value.compiled and "artifact" not in value.text:
        return value.compiled.tree
    try:
        return without_spacing(value.text) if "${" in value.text else value.text
    except Malformed:
        return value.text


_encode = msgspec.json.Encoder(enc_hook=_meaning, order="deterministic").encode


def graph_fingerprint(document: elements.DocumentElement, subworkflows: Iterable[str] = ()) -> str:
    """The digest of a document, and of what each of its subworkflow nodes was pinned to.

    The order of nodes, ports, properties and edges does not count, except among a node's compensation edges.
    """
    compensations = [edge for edge in document.edges if edge.type == "compensation"]
    parts = [
        [_encode(_tidy(replace(document, nodes=(), edges=(), resources=(), artifacts=())))],
        sorted(_encode(_tidy_node(node)) for node in document.nodes),
        sorted(_encode(_tidy_edge(edge)) for edge in document.edges),
        [_encode(_tidy_edge(edge)) for edge in sorted(compensations, key=attrgetter("source"))],
        sorted(_encode(_tidy_declaration(resource)) for resource in document.resources),
        sorted(_encode(_tidy_declaration(artifact)) for artifact in document.artifacts),
        sorted(map(_encode, subworkflows)),
    ]
    return digest(b"".join(b"\n".join(part) + b"\0" for part in parts))


def _tidy(element: Any) -> Any:
    """Drops other vendors' optional extensions, which change nothing about a run."""
    if not element.extensions:
        return element
    ours = (extension for extension in element.extensions if extension.namespace == CHORDAL_NAMESPACE)
    return replace(element, extensions=[replace(extension, required=False) for extension in ours])


def _tidy_declaration(element: elements.ResourceElement | elements.ArtifactElement) -> Any:
    return _tidy(replace(element, properties=sorted(element.properties, key=_BY_NAME)))


def _tidy_edge(edge: EdgeElement) -> Any:
    return _tidy(replace(edge, id=None) if edge.id else edge)


def _tidy_node(node: NodeElement) -> Any:
    if len(node.inputs) > 1 or len(node.outputs) > 1 or len(node.config) > 1:
        lists = {name: sorted(getattr(node, name), key=_BY_NAME) for name in ("inputs", "outputs", "config")}
        node = replace(node, **lists)
    if node.type == "inference":  # The model is told how the outputs are described.
        return _tidy(node), [port.description and port.description.text.split() for port in node.outputs]
    return _tidy(node)
