"""Second receipts. One stays in the operators' queue until it is acknowledged, and on record for good."""

from collections.abc import Iterator

import msgspec

from chordal.engine.commit import index_entry
from chordal.history import audit
from chordal.history.indexes import pages, range_of
from chordal.history.unreadable import passing_over
from chordal_shared.errors import Failure, Refused
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Stale
from chordal_shared.model.records import Conflict, Error

CONFLICT = "CH-4111"
_OPEN, _ACKNOWLEDGED = "conflicts", "acknowledged"
_MOST_ERRORS = 100


def open_conflicts(ledger: Ledger, run_id: str | None = None) -> Iterator[Conflict]:
    for entries in pages(ledger, _OPEN, run_id):
        yield from _read(ledger, entries)


def runs_in_conflict(ledger: Ledger) -> set[str]:
    return {entry.partition("\n")[0] for entries in pages(ledger, _OPEN, None) for entry in entries}


def conflicts_of(ledger: Ledger, run_id: str) -> list[Conflict]:
    """Acknowledged or not, in one round trip if there is none."""
    indexes = map(ledger.keys.index, (_OPEN, _ACKNOWLEDGED))
    found = ledger.connection.batch(
        [("ZRANGEBYLEX", index, *range_of(run_id), "LIMIT", 0, _MOST_ERRORS) for index in indexes]
    )
    return _read(ledger, list(dict.fromkeys(found[0] + found[1])))


def as_error(conflict: Conflict, node: str) -> Error:
    message = f"attempt {conflict.attempt} took effect under key {conflict.key} after it had been given up"
    if conflict.acknowledged:
        message += f" (acknowledged by {conflict.acknowledged})"
    return Error(conflict.operation, node, conflict.attempt, Failure(CONFLICT, message))


def acknowledge(ledger: Ledger, run_id: str, operation: str, attempt: int, by: str, reason: str) -> None:
    keys, entry = ledger.keys, f"{index_entry(run_id, operation)}\n{attempt}"
    while True:
        text = ledger.connection.call("HGET", keys.conflicts, entry)
        conflict = text and msgspec.json.decode(text, type=Conflict)
        if not conflict or conflict.acknowledged:
            already = f": it was acknowledged by {conflict.acknowledged}" if conflict else ""
            raise Refused(f"{operation!r} has no open conflict{already}", code="CH-1021")
        signed = msgspec.structs.replace(conflict, acknowledged=f"{by}: {reason}")
        write = ledger.write()
        write.require_same(keys.conflicts, {entry: text})
        write.set_fields(keys.conflicts, {entry: msgspec.json.encode(signed).decode()})
        write.command("ZREM", keys.index(_OPEN), entry)
        write.command("ZADD", keys.index(_ACKNOWLEDGED), 0, entry)
        audit.record(
            write, "acknowledge", by, run=run_id, operation=operation, attempt=attempt, reason=reason
        )
        try:
            ledger.apply_anyway(write)
        except Stale:
            continue
        return


def _read(ledger: Ledger, entries: list[str]) -> list[Conflict]:
    found = []
    for entry, text in zip(entries, ledger.fields(ledger.keys.conflicts, entries), strict=True):
        with passing_over(entry.partition("\n")[0]):
            found += [msgspec.json.decode(text, type=Conflict)] if text else []
    return found
