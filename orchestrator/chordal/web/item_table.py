"""Searches, filters and sorts the items of one loop, and describes a page of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from threading import Condition
from typing import Any, Literal, NamedTuple

import msgspec
from cachetools import LRUCache, cached
from msgspec import Raw

from chordal.history.item_counts import count_items
from chordal.history.items import ItemRecord, LoopItems
from chordal.history.view import RunView
from chordal.language.validation.analysis import collector_paused
from chordal.rules.effects.reconciliation import is_unsettled
from chordal.rules.iterations import Key
from chordal.web.run_page import previews, read_states, with_files_named
from chordal.web.step_details import locate
from chordal_shared.errors import NotFound
from chordal_shared.model.lifecycle import RUNNING
from chordal_shared.model.operation_id import ancestry_of, is_loop_member, iteration_of, scopes_of, split_id
from chordal_shared.model.records import Operation
from chordal_shared.steps.items import returned

Sort = Literal["index", "-index", "key", "-key", "state", "-state", "attempt", "-attempt", "item", "-item"]
_LONGEST_CELL = 300
_CACHED_CHARACTERS, _ENTRY_SIZE = 100_000_000, 300
_MOST_LOOPS = 100
_URGENCY = ("FAILED", "HELD", "CANCELLED", "RETRYING", "WAITING", "RUNNING", "READY", "PENDING")


class ItemQuery(NamedTuple):
    """Each word of `search` must be in an item's key, its own text, its result or its error."""

    search: str = ""
    state: str = ""
    sort: Sort = "index"


class _Entry(msgspec.Struct, frozen=True, gc=False):
    """What never changes of an item. `text` is its JSON."""

    key: Key | None
    operation: str
    text: str


class _Reason(msgspec.Struct, gc=False):
    code: str = ""
    message: Any = ""


class _Ending(msgspec.Struct, gc=False):
    """The fields of an `Operation` that are searched."""

    outputs: Raw = Raw()
    failure: _Reason | None = None


_decode_endings = msgspec.json.Decoder(list[_Ending]).decode


def loops_of(view: RunView) -> list[str]:
    """The loops that lie in no other: the run's own, and those that its subworkflows have begun."""
    own = [node.id for node in view.sparse_program.root.nodes.values() if node.loop and node.flows]
    return list(dict.fromkeys([*own, *(counts.loop for counts in count_items(view))]))[:_MOST_LOOPS]


class ItemTable:
    """`attended` are the run's unsettled effects and open questions, which may lie deep inside an item."""

    def __init__(self, view: RunView, loop: str, attended: Sequence[str]) -> None:
        ref = locate(view, loop)
        if ref.node.loop is None:
            raise NotFound(f"{loop!r} is not a loop")
        self._view, self._body, self._items = view, ref.node.loop.body, LoopItems(view, ref)
        self._attended = [name for name in attended if name.startswith(self._items.attempt_id)]

    def page(self, query: ItemQuery, start: int, limit: int) -> dict[str, Any]:
        """`start` and `next` are positions in the order, so a page stays put as items leave a filter."""
        order, wanted = self._order(query.sort), self._matches(query)
        positions: Sequence[int] = range(start, len(order))
        if wanted is not None:
            positions = [position for position in positions if order[position] in wanted]
        return {
            "operations": self._rows([order[position] for position in positions[:limit]]),
            "next": positions[limit] if len(positions) > limit else None,
            "total": len(order if wanted is None else wanted),
        }

    def records(self, query: ItemQuery, chosen: set[int] | None) -> Iterator[ItemRecord]:
        """The items that match, whole. With `chosen`, only those of these indexes."""
        filters = [wanted for wanted in (self._matches(query), chosen) if wanted is not None]
        indexes = [index for index in self._order(query.sort) if all(index in each for each in filters)]
        return self._items.records_at(indexes)

    def _order(self, sort: Sort) -> Sequence[int]:
        indexes = range(len(self._all) if self._view.erased else len(self._items))
        by, is_descending = sort.removeprefix("-"), sort.startswith("-")
        if by == "index":
            return indexes[::-1] if is_descending else indexes
        ranks: dict[str, Callable[[], Sequence[Any]]] = {
            "key": lambda: [_rank(entry.key) for entry in self._all],
            "item": lambda: [_rank(_number_or_text(entry.text)) for entry in self._all],
            "state": lambda: [_urgency(state) for state, _ in self._all_states],
            "attempt": lambda: [attempt for _, attempt in self._all_states],
        }
        with collector_paused():
            return sorted(indexes, key=ranks[by]().__getitem__, reverse=is_descending)

    def _matches(self, query: ItemQuery) -> set[int] | None:
        """None if all do."""
        words = query.search.casefold().split()
        if not (words or query.state):
            return None
        found: Sequence[int] = range(len(self._all))
        if query.state:
            found = [index for index in found if self._all_states[index][0] == query.state]
        if words:
            texts = dict(zip(found, self._searched([self._all[index] for index in found]), strict=True))
            for word in words:
                found = [index for index in found if word in texts[index]]
        return set(found)

    def _searched(self, entries: Sequence[_Entry]) -> Iterator[str]:
        records = self._view.fields([entry.operation for entry in entries])
        endings = _decode_endings(f"[{','.join([text or '{}' for text in records])}]")
        for entry, ending in zip(entries, endings, strict=True):
            error = f"{ending.failure.code} {ending.failure.message}" if ending.failure else ""
            yield f"{entry.key} {entry.text} {str(ending.outputs, 'utf-8')} {error}".casefold()

    def _rows(self, indexes: Sequence[int]) -> list[dict[str, Any]]:
        entries = [self._all[i] for i in indexes] if self._view.erased else self.entries(indexes)
        records = self._view.fields([entry.operation for entry in entries])
        rows = []
        for index, entry, text, (state, attempt) in zip(
            indexes, entries, records, self._states(entries), strict=True
        ):
            body = msgspec.json.decode(text, type=Operation) if text else None
            inner, error = self._attended_in.get(entry.operation), self._items.error(body)
            rows.append(
                {
                    "index": index,
                    "key": None if entry.key is None else str(entry.key),
                    "operation": entry.operation,
                    "state": state,
                    "attempt": attempt,
                    "reused": body and body.reused,
                    "item": _cell(with_files_named(entry.text)),
                    "value": _result(body),
                    "error": error and {**error, "message": _cell(str(error["message"]))},
                    "attended": inner and inner[0],
                    "effect": inner and self._effect(inner[0]),
                }
            )
        return rows

    def _effect(self, name: str) -> dict[str, Any] | None:
        op = self._view.get(name, Operation)
        if op is None or op.effect is None or not is_unsettled(op):
            return None
        effect, outputs = op.effect, locate(self._view, name).node.outputs
        return {"attempt": effect.attempt, "status": effect.status, "held": effect.held, "outputs": outputs}

    def _states(self, entries: Sequence[_Entry]) -> list[tuple[str, int]]:
        """Each item's state and attempt. One that is held or waits further in is shown so."""
        found = []
        for entry, body in zip(entries, read_states(self._view, [e.operation for e in entries]), strict=True):
            state, inner = body.display_state, self._attended_in.get(entry.operation)
            found.append((inner[1] if inner and state == RUNNING else state, body.attempt))
        return found

    @cached_property
    def _all_states(self) -> list[tuple[str, int]]:
        with collector_paused():
            return self._states(self._all)

    @cached_property
    def _attended_in(self) -> dict[str, tuple[str, str]]:
        """By the operations that they lie in: the most urgent one, and its state."""
        states = [op.display_state for op in read_states(self._view, self._attended)]
        ranked = sorted(zip(self._attended, states, strict=True), key=lambda pair: _urgency(pair[1]))
        return {outer: pair for pair in reversed(ranked) for outer in ancestry_of(pair[0])}

    @cached_property
    def _all(self) -> list[_Entry]:
        return _all_entries(self)

    @property
    def identity(self) -> tuple[object, ...]:
        """What its entries depend on."""
        view, items = self._view, self._items
        return view.id, view.head.identity, view.erased, items.attempt_id, items.digest, len(items)

    def entries(self, indexes: Sequence[int] | None = None) -> list[_Entry]:
        if self._view.erased:
            return self._erased_entries()
        found = map(self._items.entry, range(len(self._items)) if indexes is None else indexes)
        return [_Entry(key, name, msgspec.json.encode(item).decode()) for key, name, item in found]

    def _erased_entries(self) -> list[_Entry]:
        """The list is gone, but the ids of the items that began are not."""
        loop = self._items.attempt_id
        names = (
            name
            for name, _ in self._view.all_fields()
            if name.startswith(loop) and is_loop_member(name) and split_id(name)[1] == self._body
        )
        own = [
            _Entry(iteration_of(name)[-1], name, "")
            for name in names
            if scopes_of(name)[-1].attempt_id == loop
        ]
        return sorted(own, key=lambda entry: _rank(entry.key))


def _size(entries: list[_Entry]) -> int:
    return sum(len(entry.text) + _ENTRY_SIZE for entry in entries) + _ENTRY_SIZE


# Working out keys takes longer than all the rest of a search.
@cached(LRUCache(_CACHED_CHARACTERS, _size), key=lambda table: table.identity, condition=Condition())
def _all_entries(table: ItemTable) -> list[_Entry]:
    with collector_paused():
        return table.entries()


def _urgency(state: str) -> tuple[int, str]:
    return _URGENCY.index(state) if state in _URGENCY else len(_URGENCY), state


def _rank(value: object) -> tuple[bool, Any]:
    """Numbers come first, by size."""
    return (False, value) if isinstance(value, int | float) else (True, str(value).casefold())


def _number_or_text(text: str) -> object:
    return msgspec.json.decode(text) if text[:1].isdigit() or text[:1] == "-" else text


def _result(body: Operation | None) -> str | None:
    if body is None or not body.outputs:
        return None
    shown = returned(previews(body.outputs))
    return _cell(shown if isinstance(shown, str) else ", ".join(map(": ".join, shown.items())))


def _cell(text: str) -> str:
    return text[:_LONGEST_CELL] + "…" * (len(text) > _LONGEST_CELL)
