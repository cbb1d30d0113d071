"""Second receipts. Each is kept for good, and is in the `conflicts` index until it is acknowledged."""

from collections.abc import Sequence

import msgspec

from chordal_shared.ledger.indexes import range_of
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.records import Conflict

OPEN, ACKNOWLEDGED = "conflicts", "acknowledged"


def entry_of(run_id: str, operation: str, attempt: int) -> str:
    return f"{run_id}\n{operation}\n{attempt}"


def entries_of_run(ledger: Ledger, run_id: str, most: int) -> list[str]:
    """Up to `most` open ones, and then as many that have been acknowledged."""
    keys = map(ledger.keys.index, (OPEN, ACKNOWLEDGED))
    reads = [("ZRANGEBYLEX", key, *range_of(run_id), "LIMIT", 0, most) for key in keys]
    found = ledger.connection.batch(reads)
    return list(dict.fromkeys(found[0] + found[1]))


def texts(ledger: Ledger, entries: Sequence[str]) -> list[str | None]:
    return ledger.fields(ledger.keys.conflicts, entries)


def add(write: Write, conflict: Conflict) -> None:
    entry, text = _stored(conflict)
    write.command("HSET", write.keys.conflicts, entry, text)
    write.command("ZADD", write.keys.index(ACKNOWLEDGED if conflict.acknowledged else OPEN), 0, entry)


def acknowledge(write: Write, old_text: str, acknowledged: Conflict) -> None:
    """Replaces an open conflict. The write raises `Stale` if that has changed since it was read."""
    entry, _ = _stored(acknowledged)
    write.require_same(write.keys.conflicts, {entry: old_text})
    write.command("ZREM", write.keys.index(OPEN), entry)
    add(write, acknowledged)


def overwrite(ledger: Ledger, conflict: Conflict) -> None:
    ledger.connection.call("HSET", ledger.keys.conflicts, *_stored(conflict))


def _stored(conflict: Conflict) -> tuple[str, str]:
    entry = entry_of(conflict.run, conflict.operation, conflict.attempt)
    return entry, msgspec.json.encode(conflict).decode()
