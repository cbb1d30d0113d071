"""The summary that stays in Redis when a run is sealed."""

from contextlib import suppress

import msgspec

from chordal.history.sealed.format import Manifest
from chordal.history.unreadable import reading_run
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Restored, Stale
from chordal_shared.model.records import EvidenceState, Head, Result, Sealed

decode_summary = msgspec.json.Decoder(Sealed).decode


def summarize_sealed(head: Head, result: Result, manifest: Manifest) -> Sealed:
    return Sealed(
        head.identity,
        head.workflow,
        result.outcome,
        failed_items=result.failed_items,
        by=head.by,
        ended=manifest.ended,
        refers=bool(manifest.refers_to),
    )


def summary_of(ledger: Ledger, run_id: str) -> Sealed | None:
    with reading_run(run_id):
        text = ledger.connection.call("HGET", ledger.keys.sealed, run_id)
        return decode_summary(text) if text else None


def difference(ledger: Ledger, run_id: str, summary: Sealed, manifest: Manifest) -> str | None:
    """What shows that the bundle is not the one that this ledger sealed the run into, if anything does."""
    score = ledger.connection.call("ZSCORE", ledger.keys.runs, run_id)
    recorded = {
        "run": run_id,
        "workflow": summary.workflow,
        "outcome": summary.outcome,
        "submitted": score and int(float(score)) / 1000,
        "ended": summary.ended,
    }
    for name, value in recorded.items():
        if value not in (None, found := getattr(manifest, name)):
            return f"its `{name}` is {found!r}, and the ledger has {value!r}"
    return None


def set_standing(ledger: Ledger, run_id: str, standing: EvidenceState) -> None:
    """A run that has been removed stays so."""
    key = ledger.keys.sealed
    while (text := ledger.connection.call("HGET", key, run_id)) is not None:
        summary = decode_summary(text)
        if summary.evidence in (standing, "removed"):
            return
        write = ledger.write()
        write.require_same(key, {run_id: text})
        changed = msgspec.structs.replace(summary, evidence=standing)
        write.set_fields(key, {run_id: msgspec.json.encode(changed).decode()})
        with suppress(Stale, Restored):
            ledger.apply(write)
