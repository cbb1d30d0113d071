"""The fleet's runs, newest first, whether live or sealed."""

from collections.abc import Collection, Iterator, Sequence

import msgspec

from chordal.history.status import SUMMARY_FIELDS, summarize
from chordal.history.unreadable import Unreadable, read_in_bulk, warn
from chordal_shared.errors import Refused
from chordal_shared.ledger import runs, summaries
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.events import Given
from chordal_shared.model.fields import HEAD

UNFINISHED = ("running", "paused", "held")
UNREADABLE = "unreadable"
OUTCOMES = (*UNFINISHED, "succeeded", "failed", "compensated", "cancelled", UNREADABLE)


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
) -> Iterator[Listed]:
    """Yields the runs that match, newest first.

    `before` is the last run of the previous page. With `failed_items`, only the runs that have some.
    """
    outcomes = {outcome} if isinstance(outcome, str) else set(outcome)
    if unknown := outcomes - set(OUTCOMES):
        raise Refused(f"there is no outcome {min(unknown)!r}; there are: {', '.join(OUTCOMES)}")

    def is_wanted(listed: Listed) -> bool:
        if listed.problem:
            warn(listed.problem)
        return (
            workflow in (None, listed.workflow)
            and (not outcomes or listed.outcome in outcomes)
            and (not failed_items or listed.failed_items > 0)
        )

    pages = runs.newest_first(ledger, before)
    return filter(is_wanted, (one for page in pages for one in _describe(ledger, page)))


def failed_items_of(ledger: Ledger, run_id: str) -> int:
    """Counts a run's failed items, without reading its bundle."""
    return sum(listed.failed_items for listed in _describe(ledger, {run_id: 0.0}))


def _describe(ledger: Ledger, submitted: dict[str, float]) -> Iterator[Listed]:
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
            found[run] = Listed(run, head.workflow, now.outcome, at, head.by, False, now.failed_items)
    return found
