"""A large plan whose nodes are decoded one at a time. Whole, it takes five times the memory of its text."""

from collections.abc import Iterator, Mapping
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
    """For looking nodes up. Its plan cannot be encoded or compared."""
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
        self._recent: dict[str, Node] = {}
        self._costly: dict[str, Node] = {}

    def __getitem__(self, name: str) -> Node:
        node = self._recent.get(name) or self._costly.get(name)
        if node is None:
            if len(self._recent) >= _KEPT_NODES:
                self._recent = {}
            text = self._texts[name]
            node = (self._costly if len(text) > _COSTLY_NODE else self._recent)[name] = _decode_node(text)
        return node

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)
