"""Lets the rules' own readers look at a run, live or sealed."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from chordal.history.view import RunView
from chordal.rules.transaction import Snapshot, Transaction

T = TypeVar("T")


class _ViewSnapshot:
    """As much of a `Snapshot` as reading needs."""

    def __init__(self, view: RunView) -> None:
        self.id, self.head, self.program, self.blob = view.id, view.head, view.sparse_program, view.blob
        self._view = view
        self.texts: dict[str, str] = {}
        self.records: dict[str, Any] = {}
        self._remembered: dict[str, Any] = {}

    def fetch(self, fields: Sequence[str]) -> list[str]:
        return [text or "" for text in self._view.fields(fields)]

    def refresh(self, fields: Sequence[str]) -> None:
        self.texts.update(zip(fields, self.fetch(fields), strict=True))

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        if key not in self._remembered:
            self._remembered[key] = compute()
        value: T = self._remembered[key]
        return value


def transaction_over(view: RunView) -> Transaction:
    """A transaction that reads the view, and is never committed."""
    return Transaction(cast(Snapshot, _ViewSnapshot(view)))
