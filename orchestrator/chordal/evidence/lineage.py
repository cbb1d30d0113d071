"""What an operation read, and the fingerprint of what it executed."""

from hashlib import sha256

import msgspec

from chordal.history.sealed.values import ERASED
from chordal.rules.graph_index import Frame, OperationRef
from chordal_shared import identities
from chordal_shared.model.plan import Expression, Node
from chordal_shared.model.records import Operation

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def execution_fingerprint(node: Node, op: Operation) -> str | None:
    """None if no step was called."""
    if op.inputs_digest is None:
        return None
    impl, config = step_of(node, op)
    return "sha256:" + sha256(_encode_sorted((impl, config, op.code_digest, op.inputs_digest))).hexdigest()


def step_of(node: Node, op: Operation) -> tuple[str | None, dict[str, str] | str]:
    """A sub-call's config counts by its digest, which is all that is left of it after an erasure."""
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
                names += [name for name, _ in ports_read(expression)]
    if node.loop and node.loop.over:
        names += [name for name, _ in ports_read(node.loop.over)]
    return list(dict.fromkeys(names)) if len(names) > 1 else names


def ports_read(expression: Expression) -> list[tuple[str, str]]:
    found, trees = [], [expression.tree]
    for tree in trees:
        if tree[0] == "out":
            found.append((tree[1], tree[2]))
        elif tree[0] == "key":
            trees.append(tree[1])
        elif tree[0] == "lookup":
            trees.append(tree[3])
        elif tree[0] != "const":
            trees += [part for part in tree[1:] if isinstance(part, list)]
    return found


def operation_of(frame: Frame, node_id: str) -> str:
    """The operation that stands for a node, as seen from a frame."""
    owners = frame.nodes[node_id].owners
    while frame.kind != "graph" and frame.owner:
        if frame.kind == "undo" and frame.owner.node.id == node_id:
            return frame.owner.id
        if frame.kind == "iteration" and frame.owner.node.id in owners:
            break
        frame = frame.owner.frame
    return frame.prefix + node_id


def sources_of(at: OperationRef) -> list[str]:
    """A loop's item comes from what the loop read, and a subworkflow's inputs from what its caller read."""
    frame, names = at.frame, nodes_read(at.node)
    if frame.owner is None:
        return names
    sources = [operation_of(frame, name) for name in names]
    if frame.kind == "iteration" or at.node.type == "source":
        sources += [source for source in sources_of(frame.owner) if source not in sources]
    return sources
