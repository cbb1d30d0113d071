"""What the rules ask of the cache when a loop starts some of its items, and what they are told."""

from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Raw

from chordal_shared.model.plan import Graph, Node


class CacheHit(msgspec.Struct, gc=False):
    """A result that the run `run` made. `key` is the digest of `parts`."""

    outputs: dict[str, Raw]
    run: str
    key: str
    parts: dict[str, str]
    facts: dict[str, Any]


class CacheFinder(Protocol):
    """Looks in the cache with a slot's own code, files and environment. It never raises."""

    def code_digest(self, node: Node, graph: Graph) -> str | None:
        """The digest of the node's step. None unless this slot could run it, and so may answer for it."""

    def find(self, node: Node, graph: Graph, inputs: Sequence[dict[str, Any]]) -> list[CacheHit | None]:
        """A hit for each set of inputs. None proves nothing: the step's attempt looks again."""
