"""What `Run.items` returns."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, overload

import msgspec

from chordal.engine.engine import Engine
from chordal.history.items import ItemRecord, loops_named, read_items
from chordal.history.runs import read_run
from chordal_shared.steps.items import Item

AnyItem = Item[Any, Any]


class Items(Sequence[AnyItem]):
    """A loop's items, in the order of its list. Every use reads them afresh, a page at a time."""

    def __init__(
        self, engine: Engine, run_id: str, name: str, only_failed: bool, typed: Callable[[AnyItem], AnyItem]
    ) -> None:
        self._engine, self._run_id, self._name = engine, run_id, name
        self._only_failed, self._typed = only_failed, typed
        read_run(engine, run_id, lambda view: loops_named(view, name))

    def __repr__(self) -> str:
        return (
            f"<{'failed items' if self._only_failed else 'items'} of {self._name!r} in run {self._run_id!r}>"
        )

    def __iter__(self) -> Iterator[AnyItem]:
        return map(self._as_item, self.records())

    def __reversed__(self) -> Iterator[AnyItem]:
        return reversed(self[:])

    def __len__(self) -> int:
        if self._only_failed:
            return sum(1 for _ in self.records())
        return read_run(self._engine, self._run_id, lambda view: sum(map(len, loops_named(view, self._name))))

    @overload
    def __getitem__(self, position: int) -> AnyItem: ...
    @overload
    def __getitem__(self, position: slice) -> list[AnyItem]: ...
    def __getitem__(self, position: int | slice) -> AnyItem | list[AnyItem]:
        wanted = range(len(self))[position]
        if isinstance(wanted, int):
            return self._as_item(next(self.records(wanted)))
        rising = wanted if wanted.step > 0 else wanted[::-1]
        records = (
            islice(self.records(rising.start), 0, len(rising) * rising.step, rising.step) if rising else ()
        )
        return [self._as_item(record) for record in records][:: 1 if wanted.step > 0 else -1]

    def records(self, start: int = 0) -> Iterator[ItemRecord]:
        """The same items from that position on, with their values as JSON has them."""
        first, skipped = (0, start) if self._only_failed else (start, 0)
        found = read_items(self._engine, self._run_id, self._name, first, only_failed=self._only_failed)
        return (record for _, record in islice(found, skipped, None))

    def _as_item(self, record: ItemRecord) -> AnyItem:
        return self._typed(Item.from_record(msgspec.structs.asdict(record)))
