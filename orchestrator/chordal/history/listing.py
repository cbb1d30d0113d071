"""Lists the fleet's runs, whether live or sealed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

import msgspec

from chordal.history.searching import matcher, read_sort
from chordal.history.status import SUMMARY_FIELDS, summarize
from chordal.history.unreadable import Unreadable, read_in_bulk, warn
from chordal_shared.errors import NotFound, Refused
from chordal_shared.ledger import lists, runs, summaries
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.lists import RunList
from chordal_shared.model.events import Given
from chordal_shared.model.fields import HEAD

UNFINISHED = ("running", "paused", "held")
UNREADABLE = "unreadable"
OUTCOMES = (*UNFINISHED, "succeeded", "failed", "compensated", "cancelled", UNREADABLE)
_FIRST_PAGE, _LARGEST_PAGE = 64, 2048
NEWEST_FIRST = "-submitted"
_SORT_KEYS: dict[str, Callable[[lists.Row], Any]] = {
    "submitted": itemgetter(0, 1),
    "run": lambda row: (row[1].casefold(), row[1]),
    "workflow": lambda row: ((row[2] or "").casefold(), -row[0], row[1]),
}


class Listed(msgspec.Struct, frozen=True, gc=False):
    """One run in a list. `submitted` is in seconds since 1970, and `problem` says why it is `unreadable`."""

    run: str
    workflow: str
    outcome: str
    submitted: float
    by: str | None
    sealed: bool
    failed_items: int = 0
    problem: str | None = None
    cancelling: bool = False

    @property
    def place(self) -> RunList:
        """The list that it belongs in."""
        if self.outcome in UNFINISHED:
            return RunList(self.workflow)
        return RunList(self.workflow, self.outcome, self.failed_items > 0)


class _HeadSummary(msgspec.Struct, gc=False):
    workflow: str
    by: Given = None


_decode_head = msgspec.json.Decoder(_HeadSummary).decode


def list_runs(
    ledger: Ledger,
    outcome: str | Collection[str] = (),
    workflow: str | None = None,
    before: str | None = None,
    *,
    failed_items: bool = False,
    search: str = "",
    sort: str = NEWEST_FIRST,
) -> Iterator[Listed]:
    """Yields the runs that match.

    `before` is the last run of the previous page. With `failed_items`, only the runs that have some. Each
    word of `search` must be in a run's id or its workflow's.
    """
    outcomes, matches = {outcome} if isinstance(outcome, str) else set(outcome), matcher(search)
    key, is_descending = read_sort(sort, _SORT_KEYS)
    if unknown := outcomes - set(OUTCOMES):
        raise Refused(f"there is no outcome {min(unknown)!r}; there are: {', '.join(OUTCOMES)}")

    def may_hold_some(one: RunList) -> bool:
        possible = {UNREADABLE, *((one.outcome,) if one.outcome else UNFINISHED)}
        return (
            workflow in (None, one.workflow)
            and (not outcomes or not outcomes.isdisjoint(possible))
            and (not failed_items or one.has_failed_items or one.outcome is None)
        )

    def is_named(run_id: str, its_workflow: str | None) -> bool:
        return matches is None or its_workflow is None or matches(f"{run_id}\n{its_workflow}")

    def is_wanted(listed: Listed) -> bool:
        if listed.problem:
            warn(listed.problem)
        return (
            workflow in (None, listed.workflow)
            and (not outcomes or listed.outcome in outcomes)
            and (not failed_items or listed.failed_items > 0)
            and is_named(listed.run, listed.workflow)
        )

    last = None if before is None else _row_of(ledger, before)
    rows: Iterable[lists.Row]
    if sort == NEWEST_FIRST and not matches:
        rows = lists.newest_first(ledger, may_hold_some, last and last[:2])
    else:
        rows = (row for row in lists.in_any_order(ledger, may_hold_some) if is_named(row[1], row[2]))
        rows = _with_workflows(ledger, list(rows)) if key == "workflow" else rows
        rows = _sorted(rows, _SORT_KEYS[key], is_descending, last)
    pages = _pages((run, at / 1000) for at, run, _ in rows)
    return filter(is_wanted, (one for page in pages for one in describe_runs(ledger, page)))


def _row_of(ledger: Ledger, run_id: str) -> lists.Row:
    likely = [one.place for one in describe_runs(ledger, {run_id: 0.0}) if not one.problem]
    at = lists.submitted_at(ledger, run_id, *likely) or lists.submitted_at(ledger, run_id)
    if at is None:
        raise NotFound(f"there is no run {run_id!r} to list from")
    return at, run_id, likely[0].workflow if likely else None


def _with_workflows(ledger: Ledger, rows: list[lists.Row]) -> list[lists.Row]:
    """Fills in the workflows of the runs that are in the unsorted list."""
    pages = _pages((run, at) for at, run, workflow in rows if workflow is None)
    known = {one.run: one.workflow for page in pages for one in describe_runs(ledger, page)}
    return [(at, run, workflow or known.get(run)) for at, run, workflow in rows] if known else rows


def _sorted(
    rows: Iterable[lists.Row], key: Callable[[lists.Row], Any], is_descending: bool, last: lists.Row | None
) -> list[lists.Row]:
    """Those that come after `last`, in order."""
    if last is not None:
        end = key(last)
        rows = (row for row in rows if (key(row) < end if is_descending else key(row) > end))
    return sorted(rows, key=key, reverse=is_descending)


def _pages(submitted: Iterator[tuple[str, float]]) -> Iterator[dict[str, float]]:
    size = _FIRST_PAGE
    while page := dict(islice(submitted, size)):
        yield page
        size = min(size * 4, _LARGEST_PAGE)


def describe_runs(ledger: Ledger, submitted: dict[str, float]) -> Iterator[Listed]:
    """Reads the runs that `submitted` gives a time for, and passes over any that does not exist."""
    for found in read_in_bulk(list(submitted), lambda ids: _read(ledger, ids, submitted)):
        if isinstance(found, Unreadable):
            yield Listed(found.run_id, "", UNREADABLE, submitted[found.run_id], None, False, 0, found.message)
        else:
            yield found


def _read(ledger: Ledger, ids: Sequence[str], submitted: dict[str, float]) -> list[Listed]:
    found = _sealed(ledger, ids, submitted)
    found |= _live(ledger, [run for run in ids if run not in found], submitted)
    # A run may have been sealed between the two reads.
    found |= _sealed(ledger, [run for run in ids if run not in found], submitted)
    return [found[run] for run in ids if run in found]


def _sealed(ledger: Ledger, ids: Sequence[str], submitted: dict[str, float]) -> dict[str, Listed]:
    return {
        run: Listed(run, one.workflow, one.outcome, submitted[run], one.by, True, one.failed_items)
        for run, one in summaries.read(ledger, ids).items()
    }


def _live(ledger: Ledger, ids: list[str], submitted: dict[str, float]) -> dict[str, Listed]:
    replies, found = runs.fields_of_many(ledger, [(run, (HEAD, *SUMMARY_FIELDS)) for run in ids]), {}
    for run, (text, *texts) in zip(ids, replies, strict=True):
        if text:
            head, now, at = _decode_head(text), summarize(texts), submitted[run]
            found[run] = Listed(
                run,
                head.workflow,
                now.outcome,
                at,
                head.by,
                False,
                now.failed_items,
                cancelling=now.cancelling,
            )
    return found
