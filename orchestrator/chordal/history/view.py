"""`RunView`, the one interface through which a run is read."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from chordal.rules.graph_index import Program
from chordal_shared.model.events import EventLine
from chordal_shared.model.fields import HEAD, RESULT, is_operation, item_field
from chordal_shared.model.logs import Log
from chordal_shared.model.operation_id import item_round, subworkflow_prefix
from chordal_shared.model.records import CACHED_MARK, EvidenceState, Head, Operation, RunResult, blob_digest

T = TypeVar("T")
_decode_operation = msgspec.json.Decoder(Operation).decode
_encode = msgspec.json.Encoder().encode


class RunView(ABC):
    """A run's plan, records, log and values. Readers need not know whether it is live, sealed or removed."""

    evidence: EvidenceState | None = None
    """None until the run is sealed."""
    erased = False
    """Whether its values have been replaced by their digests."""

    def __init__(self, run_id: str) -> None:
        self.id = run_id

    @property
    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def plan_text(self) -> bytes:
        """The plan as JSON."""

    @abstractmethod
    def documents(self) -> list[bytes]:
        """The source of each of the plan's graphs."""

    @abstractmethod
    def times(self) -> tuple[float | None, float | None]:
        """When it was submitted and when it ended, in seconds since 1970, as far as those are known."""

    @abstractmethod
    def stored_fields(self, names: Sequence[str]) -> list[str | None]:
        """The JSON text of each field. `model.fields` has their names."""

    @abstractmethod
    def all_stored_fields(self) -> Iterator[tuple[str, str]]:
        """Every field with its text, in no order. While the run is live, a field may come twice."""

    @abstractmethod
    def events(self, start: int = 0, mentioning: str = "") -> Iterator[EventLine]:
        """The log's events, from write number `start` on.

        With `mentioning`, it saves time by skipping most of those whose operation and name lack that text.
        """

    @abstractmethod
    def blob(self, digest: str) -> bytes:
        """The JSON text of a large value."""

    def fields(self, names: Sequence[str]) -> list[str | None]:
        """As `stored_fields`, with the operations that their cached item's record holds."""
        texts = self.stored_fields(names)
        absent = (name for name, text in zip(names, texts, strict=True) if text is None and name)
        items = {item_round(name) for name in absent if is_operation(name)}
        if not (wanted := list(filter(None, items))):
            return texts
        held = dict(
            _with_cached(zip(wanted, (text or "" for text in self.stored_fields(wanted)), strict=True))
        )
        return [text or held.get(name) or None for name, text in zip(names, texts, strict=True)]

    def all_fields(self) -> Iterator[tuple[str, str]]:
        """As `all_stored_fields`, with the operations that their cached item's record holds."""
        return _with_cached(self.all_stored_fields())

    @property
    def sparse_program(self) -> Program:
        """The program, for a reader that only looks nodes up and so need not decode a large plan whole."""
        return self.program

    def latest_events(self, writes: int) -> tuple[float, list[EventLine]]:
        """The time now, and the events of a live run's last so many writes."""
        return 0.0, []

    def live_logs(self) -> list[Log]:
        """The logs of attempts that are running, or were killed. A sealed run has them among its events."""
        return []

    @cached_property
    def head(self) -> Head:
        head = self.get(HEAD, Head)
        assert head is not None
        return head

    def result(self) -> RunResult | None:
        """None until the run has ended."""
        return self.get(RESULT, RunResult)

    def get(self, field: str, kind: type[T]) -> T | None:
        text = self.fields([field])[0]
        return None if text is None else msgspec.json.decode(text, type=kind)

    def items(self, list_field: str, kind: type[T], count: int) -> list[T]:
        """The first `count` items of a list."""
        texts = self.fields([item_field(list_field, position + 1) for position in range(count)])
        return [msgspec.json.decode(text, type=kind) for text in texts if text]

    def operations(self) -> Iterator[tuple[str, Operation]]:
        return ((field, _decode_operation(text)) for field, text in self.all_fields() if is_operation(field))

    def value(self, stored: Raw) -> Any:
        """Decodes a value that a record holds, fetching it if it is large."""
        digest = blob_digest(stored)
        return msgspec.json.decode(stored if digest is None else self.blob(digest))

    def values(self, stored: dict[str, Raw] | None) -> dict[str, Any]:
        return {name: self.value(value) for name, value in (stored or {}).items()}


def _with_cached(fields: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for field, text in fields:
        yield field, text
        if CACHED_MARK in text and is_operation(field):
            prefix = subworkflow_prefix(field)
            for inner in _decode_operation(text).cached_operations:
                yield prefix + inner.node, _encode(inner.as_operation()).decode()
