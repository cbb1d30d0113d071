"""Where an operation's artifacts lie, and which operation may write to each address."""

import posixpath
import re
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from chordal.language.document.locations import as_path, is_url
from chordal.language.expressions.evaluation import Bindings, evaluate
from chordal.language.expressions.operations import as_text
from chordal.rules.graph_index import OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared import identities, values
from chordal_shared.errors import Fault
from chordal_shared.model.fields import ARTIFACT_WRITER
from chordal_shared.model.lifecycle import SETTLED, SUCCEEDED
from chordal_shared.model.operation_id import is_in_compensator
from chordal_shared.model.plan import Expression, Graph, Node

_NOT_IN_A_NAME = re.compile(r"[/\\\x00-\x1f\x7f]")
_PERCENT_ENCODED = ("file:", "http:", "https:")


def resolve_addresses(node: Node, scope: Bindings) -> dict[str, str]:
    """The expanded URIs, under names that no port can have. They count among the operation's inputs."""
    return {_input_name(name): _expand(name, address, scope) for name, address in node.addresses.items()}


def apply_addresses(node: Node, graph: Graph, inputs: dict[str, Any]) -> Graph:
    """Moves the expanded URIs out of `inputs`, and into the graph that the step is given."""
    expanded = {
        name: replace(graph.artifacts[name], uri=inputs.pop(_input_name(name))) for name in node.addresses
    }
    return replace(graph, artifacts=graph.artifacts | expanded) if expanded else graph


def reserve_addresses(tx: Transaction, ref: OperationRef, scope: Bindings) -> None:
    """Notes where the operation will write. Raises `Fault` if it would overwrite what another writes."""
    expanded = resolve_addresses(ref.node, scope)
    read = {name for name, direction in ref.node.artifacts if direction != "out"}
    for name in {name: None for name, direction in ref.node.artifacts if direction != "in"}:
        uri = expanded.get(_input_name(name), ref.scope.graph_index.graph.artifacts[name].uri)
        if uri is None or uri.endswith("/"):
            continue
        address = uri if is_url(uri) else posixpath.normpath(as_path(uri))
        field = ARTIFACT_WRITER + identities.digest(address.encode())[-32:]
        writer = tx.read_field(field, str)
        if writer and not _is_from_an_earlier_attempt(tx, writer):
            _check_overwrite(tx, ref, name, uri, writer, updates=name in read or is_in_compensator(ref.id))
        tx.set(field, ref.id)


def _is_from_an_earlier_attempt(tx: Transaction, writer: str) -> bool:
    """Whether a loop or subworkflow round it has been retried since, and so starts afresh."""
    return any(
        (op := tx.read(owner.id)) and owner.attempt_id(op) != ref.scope.attempt_id
        for ref in tx.locate(writer).outwards()
        if ref.scope.kind in ("graph", "iteration") and (owner := ref.scope.owner) and owner.node.retry
    )


def _check_overwrite(
    tx: Transaction, ref: OperationRef, name: str, uri: str, writer: str, *, updates: bool
) -> None:
    other = tx.read(writer)
    if other is None or other.state not in SETTLED:
        problem = "is writing too; give each its own uri, or run one after the other"
    elif other.state == SUCCEEDED and not updates:
        problem = (
            'has written; give each its own uri, such as out/${index}.txt, or say direction="inout" '
            "if this one is meant to replace it"
        )
    else:
        return
    raise Fault("CH-4131", f"artifact {name!r} would be written to {uri}, which {writer!r} {problem}")


def _input_name(artifact: str) -> str:
    return f"uri of {artifact}"


def _expand(artifact: str, address: Expression, scope: Bindings) -> str:
    """Fills in a URI. A value fills one name of the path, or part of one, and adds or climbs no level."""
    parts = [evaluate(Expression(address.source, tree), scope) for tree in address.tree[1:]]
    start: str = parts[0]
    uri = start
    for value, following in zip(parts[1::2], parts[2::2], strict=True):
        text = as_text(value) if isinstance(value, str | int | float) else ""
        written = quote(text, safe="") if start.startswith(_PERCENT_ENCODED) else text
        level = uri.rpartition("/")[2] + written + following.partition("/")[0]
        # fsspec reads `::` as a chain of file systems, and object stores read `?` and `#` as a version.
        is_special = "::" in level or (is_url(start) and ("?" in written or "#" in written))
        if not text or _NOT_IN_A_NAME.search(text) or level in (".", "..") or is_special:
            raise Fault(
                "CH-4132",
                f"artifact {artifact!r}: {values.describe(value)} cannot go into the uri "
                f"{address.source:.200}, as it is not a plain name for a file or folder",
            )
        uri += written + following
    return uri
