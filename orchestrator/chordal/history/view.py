"""A run's records, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from chordal.rules.graph_index import Program
from chordal_shared.model.records import (
    HEAD,
    EvidenceState,
    Head,
    Operation,
    blob_digest,
    is_operation,
    item_field,
)

T = TypeVar("T")


class RunView(ABC):
    standing: EvidenceState | None = None
    """None until the run is sealed."""

    def __init__(self, run_id: str) -> None:
        self.id = run_id

    @property
    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def fields(self, names: Sequence[str]) -> list[str | None]:
        """The JSON text of each field."""

    @abstractmethod
    def all_fields(self) -> Iterator[tuple[str, str]]:
        """In no order. While the run is live, a field may come twice."""

    @abstractmethod
    def log(self, start: int = 0) -> Iterator[str]:
        """An entry for each write, as JSON: milliseconds, actor, Celery task id, events."""

    @abstractmethod
    def blob(self, digest: str) -> bytes: ...

    @property
    def sparse_program(self) -> Program:
        """For a reader that only looks nodes up, and so may not need a large plan decoded whole."""
        return self.program

    @cached_property
    def head(self) -> Head:
        head = self.get(HEAD, Head)
        assert head is not None
        return head

    def get(self, field: str, kind: type[T]) -> T | None:
        text = self.fields([field])[0]
        return None if text is None else msgspec.json.decode(text, type=kind)

    def items(self, list_field: str, kind: type[T], count: int) -> list[T]:
        texts = self.fields([item_field(list_field, position + 1) for position in range(count)])
        return [msgspec.json.decode(text, type=kind) for text in texts if text]

    def operations(self) -> Iterator[tuple[str, Operation]]:
        decode = msgspec.json.Decoder(Operation).decode
        return ((field, decode(text)) for field, text in self.all_fields() if is_operation(field))

    def value(self, stored: Raw) -> Any:
        digest = blob_digest(stored)
        return msgspec.json.decode(stored if digest is None else self.blob(digest))

    def values(self, stored: dict[str, Raw] | None) -> dict[str, Any]:
        return {name: self.value(value) for name, value in (stored or {}).items()}
