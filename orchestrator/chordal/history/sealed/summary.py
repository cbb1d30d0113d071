"""The summary that stays in Redis when a run is sealed."""

from collections.abc import Sequence

from msgspec.structs import replace

from chordal.history.sealed.format import Manifest
from chordal.history.unreadable import Unreadable, read_in_bulk, reading_run
from chordal_shared.ledger import lists, summaries
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.lists import RunList
from chordal_shared.model.records import EvidenceState, Head, RunResult, Sealed


def summarize_sealed(
    head: Head, result: RunResult, ended: float, *, refers: bool, pack: str | None = None
) -> Sealed:
    return Sealed(
        head.identity,
        head.workflow,
        result.outcome,
        failed_items=result.failed_items,
        by=head.by,
        ended=ended,
        refers=refers,
        pack=pack,
    )


def readable_summaries(ledger: Ledger, run_ids: Sequence[str]) -> dict[str, Sealed]:
    """The summaries of those runs that have one which can be read."""
    found = read_in_bulk(run_ids, lambda ids: summaries.read(ledger, ids).items())
    return dict(one for one in found if not isinstance(one, Unreadable))


def summary_of(ledger: Ledger, run_id: str) -> Sealed | None:
    with reading_run(run_id):
        return summaries.read(ledger, [run_id]).get(run_id)


def difference(ledger: Ledger, run_id: str, summary: Sealed, manifest: Manifest) -> str | None:
    """What shows that the bundle is not the one that this ledger sealed the run into, if anything does."""
    submitted = lists.submitted_at(
        ledger, run_id, RunList(summary.workflow, summary.outcome, summary.failed_items > 0)
    )
    recorded = {
        "run": run_id,
        "workflow": summary.workflow,
        "outcome": summary.outcome,
        "submitted": submitted and submitted / 1000,
        "ended": summary.ended,
    }
    for name, value in recorded.items():
        if value not in (None, found := getattr(manifest, name)):
            return f"its `{name}` is {found!r}, and the ledger has {value!r}"
    return None


def set_evidence(ledger: Ledger, run_ids: Sequence[str], evidence: EvidenceState) -> None:
    """Records the state of sealed runs' evidence. A run that has been removed stays so."""
    summaries.update(
        ledger, run_ids, lambda old: old if old.evidence == "removed" else replace(old, evidence=evidence)
    )
