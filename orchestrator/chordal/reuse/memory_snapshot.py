"""Applies the rules to a run that exists only in this process's memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec

from chordal.rules.graph_index import Program
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal_shared.model.cache_hits import CacheFinder, CacheHit
from chordal_shared.model.deferred import DeferredTask
from chordal_shared.model.fields import item_field, tally_field
from chordal_shared.model.plan import Graph, Node
from chordal_shared.model.records import Head
from chordal_shared.settings import Settings

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode


class _NoCache:
    """A forecast looks each step up when it is offered, and has no slot to wait for."""

    def code_digest(self, node: Node, graph: Graph) -> None:
        return None

    def find(self, node: Node, graph: Graph, inputs: Sequence[dict[str, Any]]) -> list[CacheHit | None]:
        return [None] * len(inputs)


@dataclass(eq=False, repr=False)
class MemorySnapshot:
    """A `Snapshot` that is never out of date. Its clock stands still, so no timer fires.

    `texts` are the fields that it starts with, and `earlier_blob` reads the large values that they refer to.
    """

    head: Head
    program: Program
    settings: Settings
    texts: dict[str, str]
    earlier_blob: Callable[[str], bytes] | None

    def __post_init__(self) -> None:
        self.id, self.epoch, self.refusal = "dry-run", 0, None
        self.cache: CacheFinder | None = _NoCache()
        self.records: dict[str, Any] = {}
        self._blobs: dict[str, bytes] = {}
        self._remembered: dict[str, Any] = {}

    def apply(self, rule: Callable[[Transaction], object]) -> Iterator[Transaction]:
        """Commits the rule and each follow-up that comes of it, and yields their transactions."""
        rules = deque([rule])
        while rules:
            tx = Transaction(self)
            rules.popleft()(tx)
            work_through(tx)
            rules += (partial(Transaction.do_in_this_write, task=task) for task in self._commit(tx))
            yield tx

    def _commit(self, tx: Transaction) -> list[DeferredTask]:
        for field, value in tx.writes.items():
            self.texts[field] = "" if value is None else _encode(value).decode()
        self.records.update(tx.writes)
        self._blobs.update(tx.blobs)
        self._add(tally_field("total"), tx.added_operations)
        for field, item in tx.outbox.appends:
            self.texts[item_field(field, self._add(field, 1))] = _encode(item).decode()
        follow_ups = [task for run, task in tx.outbox.later_tasks if run]
        for counter, arrival in tx.arrivals.items():
            if self._add(counter, arrival.amount) >= arrival.threshold > 0 and arrival.task:
                follow_ups.append(arrival.task)
        return follow_ups

    def _add(self, counter: str, amount: int) -> int:
        count = int(self.texts.get(counter) or 0) + amount
        self.texts[counter] = str(count)
        return count

    def fetch(self, fields: Sequence[str]) -> list[str]:
        return [self.texts.get(field, "") for field in fields]

    def refresh(self, fields: Sequence[str]) -> None:
        for field in fields:
            self.texts.setdefault(field, "")

    def blob(self, digest: str) -> bytes:
        if digest not in self._blobs and self.earlier_blob:
            return self.earlier_blob(digest)
        return self._blobs[digest]

    def remember(self, key: str, compute: Callable[[], T]) -> T:
        if key not in self._remembered:
            self._remembered[key] = compute()
        value: T = self._remembered[key]
        return value

    def now(self) -> float:
        return 0.0

    def clock_began(self) -> float:
        return 0.0

    def gone_at(self, slot: str) -> float | None:
        return None

    def versions(self, queue: str, step: str) -> dict[str, str]:
        return {}

    def has_assignments(self) -> bool:
        return False

    def seen_alive(self, slot: str) -> bool:
        return False
