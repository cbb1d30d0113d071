"""The lists by which runs are found, newest first, without reading all of history.

A run is in exactly one list, scored by when it was submitted, so the lists take no more room than one would.
There is one for each workflow's unfinished runs, and the write that ends a run moves it to the one for its
workflow and its ending. A listing merges those that its filter allows.

A run of an earlier ledger, or one that was reinstated, starts in the unsorted list, which every listing
reads. A keeper moves it once it has ended.
"""

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby, islice, repeat
from typing import NamedTuple

from chordal_shared.ledger.connection import Command
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

_UNFINISHED, _HAS_FAILED_ITEMS = "unfinished", "+"
_FIRST_PAGE, _LARGEST_PAGE = 16, 4096
_OPENED_AT_ONCE = 64
_AFTER_ANY_ID = "\U0010ffff" * 201

Row = tuple[float, str, str | None]
"""When a run was submitted in milliseconds, its id, and its workflow unless it is unsorted."""
Position = tuple[float, str]


class RunList(NamedTuple):
    """`outcome` is None for unfinished runs, which are listed whether or not they have failed items."""

    workflow: str
    outcome: str | None = None
    has_failed_items: bool = False

    @property
    def name(self) -> str:
        return f"{self.outcome or _UNFINISHED}{_HAS_FAILED_ITEMS * self.has_failed_items}:{self.workflow}"

    @classmethod
    def named(cls, name: str) -> "RunList":
        state, _, workflow = name.partition(":")
        outcome = state.removesuffix(_HAS_FAILED_ITEMS)
        return cls(workflow, None if outcome == _UNFINISHED else outcome, outcome != state)


def add(write: Write, run_id: str, workflow: str) -> None:
    """Lists a run as submitted now."""
    _move(write, run_id, None, RunList(workflow))


def end(write: Write, run_id: str, ending: RunList) -> None:
    """Moves a run from its workflow's unfinished ones, if it is there."""
    _move(write, run_id, write.keys.listed(RunList(ending.workflow).name), ending)


def sort(write: Write, run_id: str, ending: RunList) -> None:
    """Moves a run that has ended from the unsorted list, if it is there."""
    _move(write, run_id, write.keys.unsorted, ending)


def _move(write: Write, run_id: str, source: str | None, to: RunList) -> None:
    keys, name = write.keys, to.name
    places = write.key(source) if source else 0, write.key(keys.listed(name)), write.key(keys.lists)
    write.commands.append(("enlist", *places, name, run_id))


def unsorted(ledger: Ledger, start: int, count: int) -> list[str]:
    return list(ledger.connection.call("ZRANGE", ledger.keys.unsorted, start, start + count - 1))


def submitted_at(ledger: Ledger, run_id: str, likely: RunList | None = None) -> float | None:
    """When the run was submitted, in milliseconds. Without a `likely` list, it looks in every one."""
    keys = ledger.keys
    lists = [RunList(likely.workflow), likely] if likely else [one for _, one in _directory(ledger)]
    # In the order in which a run moves.
    names = [keys.listed(one.name) for one in sorted(lists, key=lambda one: one.outcome is not None)]
    scores = ledger.connection.batch([("ZSCORE", key, run_id) for key in (keys.unsorted, *names)])
    return next((float(score) for score in scores if score is not None), None)


def newest_first(
    ledger: Ledger, is_wanted: Callable[[RunList], bool], before: Position | None
) -> Iterator[Row]:
    """Yields the unsorted runs and those of the wanted lists, from just after `before`.

    For each stretch of time it reads the lists that runs leave before those that they enter. So a run that
    ends meanwhile is seen in one or both.
    """
    top, size = before or (math.inf, ""), 256
    lists = [pair for pair in _directory(ledger) if pair[1].outcome is None and is_wanted(pair[1])]
    moving = _merged(ledger, [(math.inf, None), *lists], top, -math.inf)
    while True:
        page = list(islice(moving, size))
        bottom = page[-1][:2] if len(page) == size else (-math.inf, "")
        lists = [pair for pair in _directory(ledger) if pair[1].outcome and is_wanted(pair[1])]
        both = heapq.merge(page, _merged(ledger, lists, top, bottom[0]), key=_position, reverse=True)
        for position, same in groupby(both, _position):
            if position < bottom:
                break
            yield next(same)
        if len(page) < size:
            return
        top, size = bottom, min(size * 4, _LARGEST_PAGE)


def in_any_order(ledger: Ledger, is_wanted: Callable[[RunList], bool]) -> Collection[Row]:
    """All the unsorted runs and those of the wanted lists, which is much quicker than merging them all.

    As in `newest_first`, the lists that runs leave are read before those that they enter.
    """
    found: dict[str, Row] = {}
    for has_ended in (False, True):
        wanted = [one for _, one in _directory(ledger) if bool(one.outcome) == has_ended and is_wanted(one)]
        for one, page in _whole(ledger, wanted if has_ended else [None, *wanted]):
            runs, workflows = page[::2], repeat(one and one.workflow)
            found.update(zip(runs, zip(map(float, page[1::2]), runs, workflows, strict=False), strict=True))
    return found.values()


def _whole(ledger: Ledger, lists: Sequence[RunList | None]) -> Iterator[tuple[RunList | None, list[str]]]:
    """Yields pages of ids and times, which may overlap. None is the unsorted list."""
    for first in range(0, len(lists), _OPENED_AT_ONCE):
        group = lists[first : first + _OPENED_AT_ONCE]
        keys = [ledger.keys.listed(one.name) if one else ledger.keys.unsorted for one in group]
        pages = ledger.connection.batch([_read(key, math.inf, -math.inf, _LARGEST_PAGE) for key in keys])
        for one, key, page in zip(group, keys, pages, strict=True):
            size = _LARGEST_PAGE
            yield one, page
            while len(page) == 2 * size:
                size = _LARGEST_PAGE + page[1::2].count(page[-1])
                page = ledger.connection.call(*_read(key, float(page[-1]), -math.inf, size))
                yield one, page


def _position(row: Row) -> Position:
    return row[0], row[1]


def _directory(ledger: Ledger) -> list[tuple[float, RunList]]:
    """Every list, with a time that none of its runs was submitted after."""
    found = dict(ledger.connection.scan_hash(ledger.keys.lists))
    return [(float(time), RunList.named(name.decode())) for name, time in found.items()]


def _merged(
    ledger: Ledger, lists: Sequence[tuple[float, RunList | None]], top: Position, lowest: float
) -> Iterator[Row]:
    """Merges lists, and reads none until the runs have come down to its time. None is the unsorted list."""
    ordered = sorted((pair for pair in lists if pair[0] >= lowest), key=lambda pair: -pair[0])
    groups = [ordered[first : first + _OPENED_AT_ONCE] for first in range(0, len(ordered), _OPENED_AT_ONCE)]

    def rows_of(group: list[tuple[float, RunList | None]]) -> Iterator[Row]:
        if group is not groups[0]:
            yield group[0][0], _AFTER_ANY_ID, None  # The merge asks for more only when it gets this far.
        keys = [ledger.keys.listed(one.name) if one else ledger.keys.unsorted for _, one in group]
        pages = ledger.connection.batch([_read(key, top[0], lowest, _FIRST_PAGE) for key in keys])
        each = [
            _descending(ledger, key, one and one.workflow, page, top, lowest)
            for key, (_, one), page in zip(keys, group, pages, strict=True)
            if page
        ]
        yield from heapq.merge(*each, key=_position, reverse=True)

    merged = heapq.merge(*map(rows_of, groups), key=_position, reverse=True)
    return (row for row in merged if row[1] is not _AFTER_ANY_ID)


def _read(key: str, highest: float, lowest: float, count: int) -> Command:
    return "ZREVRANGEBYSCORE", key, str(highest), str(lowest), "WITHSCORES", "LIMIT", 0, count


def _descending(
    ledger: Ledger, key: str, workflow: str | None, page: list[str], top: Position, lowest: float
) -> Iterator[Row]:
    """Goes on from a list's first page. Each page begins with the last one's final millisecond again."""
    size = _FIRST_PAGE
    while True:
        rows = [(at, run, workflow) for run, at in zip(page[::2], map(float, page[1::2]), strict=True)]
        yield from (new := [row for row in rows if row[0] < top[0] or row[1] < top[1]])
        if len(rows) < size:
            return
        top = _position(new[-1]) if new else top
        size = min(size * 4, _LARGEST_PAGE + sum(row[0] == top[0] for row in rows))
        page = ledger.connection.call(*_read(key, top[0], lowest, size))
