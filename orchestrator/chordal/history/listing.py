"""The fleet's runs, newest first, whether live or sealed."""

from collections.abc import Collection, Iterator, Sequence

import msgspec

from chordal.history.status import SUMMARY_FIELDS, summarize
from chordal.history.unreadable import Unreadable, read_in_bulk, warn
from chordal_shared.errors import NotFound, Refused
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.records import HEAD, Given, Sealed

UNFINISHED = ("running", "paused", "held")
UNREADABLE = "unreadable"
OUTCOMES = (*UNFINISHED, "succeeded", "failed", "compensated", "cancelled", UNREADABLE)
_FIRST_PAGE, _LARGEST_PAGE = 64, 2048


class Listed(msgspec.Struct, frozen=True, gc=False):
    """`submitted` is in seconds since 1970. If the outcome is `unreadable`, `problem` says why."""

    run: str
    workflow: str
    outcome: str
    submitted: float
    by: str | None
    sealed: bool
    failed_items: int = 0
    problem: str | None = None


class _Head(msgspec.Struct, gc=False):
    workflow: str
    by: Given = None


_decode_head = msgspec.json.Decoder(_Head).decode
_decode_sealed = msgspec.json.Decoder(Sealed).decode


def list_runs(
    ledger: Ledger,
    outcome: str | Collection[str] = (),
    workflow: str | None = None,
    before: str | None = None,
    *,
    failed_items: bool = False,
) -> Iterator[Listed]:
    """`before` is the last run of the previous page. With `failed_items`, only the runs that have some."""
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

    return filter(is_wanted, (one for page in _pages(ledger, before) for one in _describe(ledger, page)))


def failed_items_of(ledger: Ledger, run_id: str) -> int:
    """Of a live or a sealed run, without reading its bundle."""
    return sum(listed.failed_items for listed in _describe(ledger, {run_id: 0.0}))


def _pages(ledger: Ledger, before: str | None) -> Iterator[dict[str, float]]:
    """By rank from the oldest, which new runs do not shift. Removals do, so each page is found afresh."""
    link, key = ledger.connection, ledger.keys.runs
    end = link.call("ZCARD", key) if before is None else link.call("ZRANK", key, before)
    if end is None:
        raise NotFound(f"there is no run {before!r} to list from")
    size = _FIRST_PAGE
    while end and (flat := link.call("ZRANGE", key, start := max(end - size, 0), end - 1, "WITHSCORES")):
        yield {run: float(score) / 1000 for run, score in zip(flat[-2::-2], flat[::-2], strict=True)}
        rank = link.call("ZRANK", key, flat[0])
        end, size = start if rank is None else rank, min(size * 4, _LARGEST_PAGE)


def _describe(ledger: Ledger, submitted: dict[str, float]) -> Iterator[Listed]:
    for found in read_in_bulk(list(submitted), lambda runs: _read(ledger, runs, submitted)):
        if isinstance(found, Unreadable):
            yield Listed(found.run_id, "", UNREADABLE, submitted[found.run_id], None, False, 0, found.message)
        else:
            yield found


def _read(ledger: Ledger, runs: Sequence[str], submitted: dict[str, float]) -> list[Listed]:
    found = _sealed(ledger, runs, submitted)
    found |= _live(ledger, [run for run in runs if run not in found], submitted)
    # A run may have been sealed between the two reads.
    found |= _sealed(ledger, [run for run in runs if run not in found], submitted)
    return [found[run] for run in runs if run in found]


def _sealed(ledger: Ledger, runs: Sequence[str], submitted: dict[str, float]) -> dict[str, Listed]:
    texts = ledger.fields(ledger.keys.sealed, runs)
    found = {run: _decode_sealed(text) for run, text in zip(runs, texts, strict=True) if text}
    return {
        run: Listed(run, kept.workflow, kept.outcome, submitted[run], kept.by, True, kept.failed_items)
        for run, kept in found.items()
    }


def _live(ledger: Ledger, runs: list[str], submitted: dict[str, float]) -> dict[str, Listed]:
    commands = [("HMGET", ledger.keys.run(run), HEAD, *SUMMARY_FIELDS) for run in runs]
    found = {}
    for run, (text, *texts) in zip(runs, ledger.connection.batch(commands) if runs else (), strict=True):
        if text:
            head, now = _decode_head(text), summarize(texts)
            found[run] = Listed(
                run, head.workflow, now.outcome, submitted[run], head.by, False, now.failed_items
            )
    return found
