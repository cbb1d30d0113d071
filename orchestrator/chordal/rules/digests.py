"""Digests that say whether two runs ask the same of an operation."""

import hashlib
from typing import Any

import msgspec
from msgspec.structs import replace

from chordal.rules.graph_index import OperationRef
from chordal_shared.files.reference import MARK, by_content
from chordal_shared.model.operation_id import within_iteration
from chordal_shared.model.plan import Graph, Node

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def digest_of(value: Any) -> str:
    return digest_and_size(value)[0]


def digest_and_size(value: Any) -> tuple[str, int]:
    """A file counts by its name and content, and not by its place."""
    text = _encode_sorted(value)
    if MARK in text:
        text = _encode_sorted(by_content(msgspec.json.decode(text)))
    return hashlib.sha256(text).hexdigest()[:24], len(text)


def step_digest(node: Node, graph: Graph) -> str:
    """What a step is asked to do, apart from its inputs. Its code is left out, so that it can be mended."""
    resources = [
        (role, replace(graph.resources[name], credential_ref=None, credential_store=None))
        for role, name in node.resources
    ]
    artifacts = [(graph.artifacts[name], direction) for name, direction in node.artifacts]
    return digest_of((node.impl, node.config, resources, artifacts))


def result_fingerprint(node: Node, graph: Graph, inputs: str | None, items: tuple[str, ...]) -> str:
    """All that must be the same for a result to be taken over.

    A person's answer is about the loop items too, even where no input shows them. The 0 that stands in their
    place for other nodes is part of every stored fingerprint.
    """
    ports = [(port.name, port.type, port.required) for port in (*node.inputs, *node.outputs)]
    declared = digest_of((step_digest(node, graph), node.type, ports, node.environment, node.wait))
    if node.approval:
        return digest_of((declared, inputs, items, node.approval.on_refusal))
    if node.type == "human":
        return digest_of((declared, inputs, items))
    return digest_of((declared, 0) if node.wait else (declared, inputs, 0))


def item_bodies(ref: OperationRef) -> list[OperationRef]:
    """The body of each `forEach` iteration round an operation, innermost first."""
    return [
        outer.scope.ref(loop.body)
        for outer in ref.outwards()
        if outer.scope.kind == "iteration"
        and outer.scope.owner
        and (loop := outer.scope.owner.node.loop)
        and loop.kind == "forEach"
    ]


def request_digest(step: str, inputs: str | None) -> str:
    """One request: a `step_digest` with the digest of its inputs."""
    return digest_of((step, inputs))


def duplicate_digests(operation: str, step: str, inputs: str | None, items: tuple[str, ...]) -> list[str]:
    """What two effects share if they look alike: their request, or their node and its loop items."""
    by_item = [digest_of((within_iteration(operation), items))] if items else []
    return [request_digest(step, inputs), *by_item]


def is_answered_from_outside(node: Node) -> bool:
    """Whether it waits for a person, a signal or the clock."""
    return node.type == "human" or (node.wait is not None and node.wait.until is None)
