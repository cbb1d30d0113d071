"""Second receipts. One stays in the operators' queue until it is acknowledged, and on record for good."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from chordal.history import audit
from chordal.history.unreadable import passing_over
from chordal_shared.errors import Failure, Refused
from chordal_shared.ledger import conflicts, indexes
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Stale
from chordal_shared.model.records import Conflict, Error

CONFLICT = "CH-4111"
_MOST_ERRORS = 100


def open_conflicts(ledger: Ledger, run_id: str | None = None) -> Iterator[Conflict]:
    for entries in indexes.pages(ledger, conflicts.OPEN, run_id):
        yield from _read(ledger, entries)


def runs_in_conflict(ledger: Ledger) -> set[str]:
    return {indexes.split(entry)[0] for entries in indexes.pages(ledger, conflicts.OPEN) for entry in entries}


def conflicts_of(ledger: Ledger, run_id: str) -> list[Conflict]:
    """Returns a run's conflicts, acknowledged or not. That takes one round trip if it has none."""
    return _read(ledger, conflicts.entries_of_run(ledger, run_id, _MOST_ERRORS))


def as_error(conflict: Conflict, node: str) -> Error:
    message = f"attempt {conflict.attempt} took effect under key {conflict.key} after it had been given up"
    if conflict.acknowledged:
        message += f" (acknowledged by {conflict.acknowledged})"
    return Error(conflict.operation, node, conflict.attempt, Failure(CONFLICT, message))


def acknowledge(ledger: Ledger, run_id: str, operation: str, attempt: int, by: str, reason: str) -> None:
    """Takes an open conflict off the operators' queue, and records who did."""
    while True:
        (text,) = conflicts.texts(ledger, [conflicts.entry_of(run_id, operation, attempt)])
        conflict = text and msgspec.json.decode(text, type=Conflict)
        if not text or not conflict or conflict.acknowledged:
            already = f": it was acknowledged by {conflict.acknowledged}" if conflict else ""
            raise Refused(f"{operation!r} has no open conflict{already}", code="CH-1021")
        write = ledger.write()
        conflicts.acknowledge(write, text, msgspec.structs.replace(conflict, acknowledged=f"{by}: {reason}"))
        audit.record(
            write, "acknowledge", by, run=run_id, operation=operation, attempt=attempt, reason=reason
        )
        with suppress(Stale):
            ledger.apply_anyway(write)
            return


def _read(ledger: Ledger, entries: list[str]) -> list[Conflict]:
    found = []
    for entry, text in zip(entries, conflicts.texts(ledger, entries), strict=True):
        with passing_over(indexes.split(entry)[0]):
            found += [msgspec.json.decode(text, type=Conflict)] if text else []
    return found
