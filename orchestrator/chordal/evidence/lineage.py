"""What an operation read, and the fingerprint of what it executed."""

from collections.abc import Callable
from hashlib import sha256

import msgspec

from chordal.history.user_data import ERASED
from chordal.language.expressions.evaluation import subtrees
from chordal.rules.graph_index import OperationRef, Scope
from chordal_shared import identities
from chordal_shared.model.plan import Expression, Node
from chordal_shared.model.records import Operation

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def execution_fingerprint(node: Node, op: Operation) -> str | None:
    """Returns the digest of the step, its config, its code and its inputs, or None if no step was called."""
    if op.inputs_digest is None:
        return None
    impl, config = step_and_config(node, op)
    return "sha256:" + sha256(_encode_sorted((impl, config, op.code_digest, op.inputs_digest))).hexdigest()


def step_and_config(node: Node, op: Operation) -> tuple[str | None, dict[str, str] | str]:
    """Returns the step and its config. A call's config counts by its digest, all that erasing leaves."""
    if op.sub_call is None:
        return node.impl, node.config
    config = op.sub_call.config
    return op.sub_call.impl, config.get(ERASED) or identities.digest(_encode_sorted(config))


def nodes_read(node: Node) -> list[str]:
    """The nodes whose outputs make up its inputs, or the items of its loop."""
    names = [link.source for link in node.links if link.kind == "data"]
    for port in node.inputs:
        for expression in (port.value, port.default):
            if expression is not None and expression.tree[0] != "const":
                names += _nodes_in(expression)
    if node.loop and node.loop.over:
        names += _nodes_in(node.loop.over)
    return list(dict.fromkeys(names)) if len(names) > 1 else names


def _nodes_in(expression: Expression) -> list[str]:
    """The nodes that it reads, breadth first, which is the order that bundles list them in."""
    trees = [expression.tree]
    for tree in trees:
        trees += subtrees(tree)
    return [tree[1] for tree in trees if tree[0] == "out"]


def operation_of(scope: Scope, node_id: str) -> str:
    """The operation that stands for a node, as seen from a scope."""
    owners = scope.nodes[node_id].owners
    while scope.kind != "graph" and scope.owner:
        if scope.kind == "undo" and scope.owner.node.id == node_id:
            return scope.owner.id
        if scope.kind == "iteration" and scope.owner.node.id in owners:
            break
        scope = scope.owner.scope
    return scope.prefix + node_id


def sources_of(ref: OperationRef, read_by: Callable[[Node], list[str]] = nodes_read) -> list[str]:
    """Returns the operations that this one read. `read_by` stands in for `nodes_read` below the top level.

    A loop's item comes from what the loop read, and a subworkflow's inputs from what its caller read.
    """
    scope = ref.scope
    if scope.owner is None:
        return nodes_read(ref.node)
    sources = [operation_of(scope, name) for name in read_by(ref.node)]
    if scope.kind == "iteration" or ref.node.type == "source":
        owner = scope.owner
        outer = sources_of(owner, read_by) if owner.scope.owner else read_by(owner.node)
        sources += [source for source in outer if source not in sources]
    return sources
