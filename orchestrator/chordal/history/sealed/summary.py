"""The summary that stays in Redis when a run is sealed."""

from msgspec.structs import replace

from chordal.history.sealed.format import Manifest
from chordal.history.unreadable import reading_run
from chordal_shared.ledger import runs, summaries
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.records import EvidenceState, Head, RunResult, Sealed


def summarize_sealed(head: Head, result: RunResult, manifest: Manifest) -> Sealed:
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
        return summaries.read(ledger, [run_id]).get(run_id)


def difference(ledger: Ledger, run_id: str, summary: Sealed, manifest: Manifest) -> str | None:
    """What shows that the bundle is not the one that this ledger sealed the run into, if anything does."""
    recorded = {
        "run": run_id,
        "workflow": summary.workflow,
        "outcome": summary.outcome,
        "submitted": runs.times(ledger, run_id)[0],
        "ended": summary.ended,
    }
    for name, value in recorded.items():
        if value not in (None, found := getattr(manifest, name)):
            return f"its `{name}` is {found!r}, and the ledger has {value!r}"
    return None


def set_evidence(ledger: Ledger, run_id: str, evidence: EvidenceState) -> None:
    """Records the state of a sealed run's evidence. A run that has been removed stays so."""
    summaries.update(
        ledger, run_id, lambda old: old if old.evidence == "removed" else replace(old, evidence=evidence)
    )
