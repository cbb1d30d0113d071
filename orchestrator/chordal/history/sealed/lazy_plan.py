"""Decodes a large plan's nodes one at a time. Whole, it takes five times the memory of its text."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from chordal.engine.plans import decode_plan
from chordal.rules.graph_index import Program
from chordal_shared.model.plan import Node

_WHOLE_UP_TO = 1024 * 1024
_COSTLY_NODE = 16 * 1024
_KEPT_NODES = 4096
_decode_node = msgspec.json.Decoder(Node).decode


def sparse_program(text: bytes) -> Program:
    """Returns a program that is only for looking nodes up: its plan cannot be encoded or compared."""
    if len(text) <= _WHOLE_UP_TO:
        return Program(decode_plan(text))
    parts: dict[str, Any] = msgspec.json.decode(text, type=dict[str, Raw])
    graphs = msgspec.json.decode(parts["graphs"], type=list[dict[str, Raw]])
    parts["graphs"] = [{**graph, "nodes": {}} for graph in graphs]
    plan = decode_plan(msgspec.json.encode(parts))
    filled = (
        replace(bare, nodes=_Nodes(graph["nodes"])) for bare, graph in zip(plan.graphs, graphs, strict=True)
    )
    return Program(replace(plan, graphs=tuple(filled)))


class _Nodes(Mapping[str, Node]):
    def __init__(self, text: Raw) -> None:
        self._texts = msgspec.json.decode(text, type=dict[str, Raw])
        self._costly: dict[str, Node] = {}
        self._recent = lru_cache(_KEPT_NODES)(partial(_decode_named, self._texts, self._costly))

    def __getitem__(self, name: str) -> Node:
        return self._costly.get(name) or self._recent(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


def _decode_named(texts: dict[str, Raw], costly: dict[str, Node], name: str) -> Node:
    """A node with many edges is needed by each of its sources, so it is kept for good."""
    node = _decode_node(texts[name])
    if len(texts[name]) > _COSTLY_NODE:
        costly[name] = node
    return node
