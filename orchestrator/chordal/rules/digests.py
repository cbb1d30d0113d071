"""Digests that say whether two runs ask the same of an operation."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from chordal.rules.graph_index import OperationRef
from chordal_shared.model.plan import Graph, Node

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def digest_of(value: Any) -> str:
    return hashlib.sha256(_encode_sorted(value)).hexdigest()[:24]


def request_digest(node: Node, graph: Graph) -> str:
    """What a step is asked to do, apart from its inputs. Its code is left out, so that it can be mended."""
    resources = [
        (role, replace(graph.resources[name], credential_ref=None, credential_store=None))
        for role, name in node.resources
    ]
    artifacts = [(graph.artifacts[name], direction) for name, direction in node.artifacts]
    return digest_of((node.impl, node.config, resources, artifacts))


def result_digest(node: Node, graph: Graph) -> str:
    """All in the document that bears on a node's result."""
    ports = [(port.name, port.type, port.required) for port in (*node.inputs, *node.outputs)]
    return digest_of((request_digest(node, graph), node.type, ports, node.environment, node.wait))


def item_places(at: OperationRef) -> list[OperationRef]:
    """The body of each `forEach` iteration round an operation, innermost first."""
    return [
        place.frame.place(loop.body)
        for place in at.outwards()
        if place.frame.kind == "iteration"
        and place.frame.owner
        and (loop := place.frame.owner.node.loop)
        and loop.kind == "forEach"
    ]


def request_likeness(step: str, inputs: str | None) -> str:
    return digest_of((step, inputs))


def likenesses(operation: str, step: str, inputs: str | None, items: tuple[str, ...]) -> list[str]:
    """Two effects look alike if they make one request, or if one node makes them for one item."""
    same_request = request_likeness(step, inputs)
    if not items:
        return [same_request]
    return [same_request, digest_of((operation.rpartition("]/")[2], items))]


def is_answered_from_outside(node: Node) -> bool:
    """Whether it waits for a person, a signal or the clock."""
    return node.type == "human" or (node.wait is not None and node.wait.until is None)


def holders_of(operation: str) -> Iterator[str]:
    """The operation, and each loop, subworkflow or step that it is inside."""
    yield from (operation[: found.start()] for found in re.finditer(r"\[\d+\]/|:\w+/|/", operation))
    yield operation


def is_meant(name: str, operation: str) -> bool:
    """Whether the id of a node or an operation stands for this operation, or for one that it is inside."""
    return any(name in (holder, holder.rpartition("/")[2]) for holder in holders_of(operation))


def rounds_of(operation: str) -> list[int]:
    """Sorts the attempts of the loops and subworkflows round an operation into the order that they ran in."""
    parts = operation.split("/") if "#" in operation else ()
    return [int(found[1]) if (found := re.search(r"#(\d+)", part)) else 1 for part in parts]
