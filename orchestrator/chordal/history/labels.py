"""The names and descriptions of a run's nodes, which its documents have and its plan does not."""

from threading import Condition
from typing import NamedTuple

from cachetools import LRUCache, cached
from lxml import etree

from chordal.history.view import RunView
from chordal.language.document.elements import HARNESS_NAMESPACE
from chordal.rules.graph_index import OperationRef

_CACHED_PLANS = 16
_NODES, _DESCRIPTION = f"{{{HARNESS_NAMESPACE}}}nodes/*", f"{{{HARNESS_NAMESPACE}}}description"


class Label(NamedTuple):
    name: str | None = None
    description: str | None = None


def labels_in(view: RunView, graph: int) -> dict[str, Label]:
    """By node id, for the nodes of one of the plan's graphs that have a name or a description."""
    return _labels(view)[graph]


def label_of(view: RunView, ref: OperationRef) -> Label:
    """That of an operation's node. A call has none."""
    if ref.scope.kind == "call":
        return Label()
    owner = ref.scope.home.owner
    graph = owner.node.subworkflow.graph if owner and owner.node.subworkflow else 0
    return labels_in(view, graph or 0).get(ref.node.id, Label())


@cached(LRUCache(_CACHED_PLANS), key=lambda view: view.head.plan, condition=Condition())
def _labels(view: RunView) -> list[dict[str, Label]]:
    return [_read(document) for document in view.documents()]


def _read(document: bytes) -> dict[str, Label]:
    parser = etree.XMLParser(encoding="utf-8", resolve_entities=False, huge_tree=True, remove_comments=True)
    return {
        node.get("id", "").strip(): label
        for node in etree.fromstring(document, parser).iterfind(_NODES)
        if any(label := Label(node.get("name") or None, _as_prose(node.findtext(_DESCRIPTION, "")) or None))
    }


def _as_prose(text: str) -> str:
    """Without the indentation that it has in the document."""
    return "\n".join(map(str.strip, text.strip().splitlines()))
