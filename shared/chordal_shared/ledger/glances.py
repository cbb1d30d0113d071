"""Reads what a status needs of many runs in one round trip, if they are small."""

from collections.abc import Sequence
from typing import NamedTuple

from chordal_shared.ledger.conflicts import ACKNOWLEDGED, OPEN
from chordal_shared.ledger.connection import Command, pairs
from chordal_shared.ledger.ledger import Ledger

_FIELDS = 64


class Glance(NamedTuple):
    """What one read showed of a run. The defaults tell nothing, so that a reader asks for all it needs."""

    fields: dict[str, str] | None = None
    """All the fields of a small run. It is empty if the run is not live."""
    summary: str | None = None
    may_have_conflicts: bool = True


def take(ledger: Ledger, run_ids: Sequence[str], wait: float = 0.0) -> list[Glance]:
    """With `wait`, it first blocks for up to that many seconds until one of the runs, unless sealed, ends."""
    keys = ledger.keys
    reads: list[Command] = [("HSCAN", keys.run(run_id), 0, "COUNT", _FIELDS) for run_id in run_ids]
    reads += [("HMGET", keys.sealed, *run_ids), ("EXISTS", keys.index(OPEN), keys.index(ACKNOWLEDGED))]
    if wait:
        streams = *map(keys.completion, run_ids), *[0] * len(run_ids)
        reads.insert(0, ("XREAD", "BLOCK", max(int(wait * 1000), 1), "STREAMS", *streams))
    *scans, summaries, conflicts = ledger.connection.batch(reads)[bool(wait) :]
    return [
        Glance(dict(pairs(flat)) if cursor == "0" else None, summary, bool(conflicts))
        for (cursor, flat), summary in zip(scans, summaries, strict=True)
    ]
