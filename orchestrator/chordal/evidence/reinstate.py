"""Puts back into the ledger the finished runs that only the store remembers.

A ledger that was restored, or that adopted the store, would otherwise run them again under their old ids.
"""

from contextlib import suppress

from chordal.engine.engine import Engine
from chordal.evidence.references import sealed_runs_at
from chordal.history.sealed.bundle import RUNS, Bundle, archive_path
from chordal.history.sealed.summary import summarize_sealed
from chordal.history.sealed.view import BundleView
from chordal.history.unreadable import passing_over
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Refused
from chordal_shared.ledger import runs, summaries
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Rejected
from chordal_shared.model.fields import FAMILY


class _AlreadyKnown(Rejected):
    """The ledger has a run of that id."""


def reinstate_if_stored(engine: Engine, run_id: str) -> bool:
    """Returns whether the store has a run that the ledger does not know. If so, all are reinstated."""
    ledger, store = engine.ledger, engine.store.intended()
    path = archive_path(ledger.settings.namespace, run_id)
    if store is None or not store.exists(path):
        return False
    reinstate_runs(engine)
    if not any(*runs.heads_and_summaries(ledger, [run_id])):
        raise Refused(
            f"the store has {path}, which cannot be read, for an earlier run {run_id!r}; use a new id"
        )
    return True


def reinstate_runs(engine: Engine) -> int:
    """Returns how many were put back. A bundle that cannot be read is reported and passed over."""
    ledger = engine.ledger
    if engine.store.open() is None:
        engine.store.join()
    store = engine.store.reopen()
    if store is None:
        return 0
    paths, count = set(store.list(RUNS)), 0
    families: list[tuple[str, ...]] = []
    for path in sorted(paths - sealed_runs_at(ledger, paths).keys()):
        with passing_over(path), suppress(_AlreadyKnown):
            view = BundleView(Bundle.in_store(store, path))
            if path == archive_path(ledger.settings.namespace, view.id):
                _enter(ledger, view)
                count += 1
                if (lineage := view.head.lineage) and lineage.family:
                    families.append((*lineage.family, view.id))
    for members in families:
        _extend_family(engine, members)
    return count


def _enter(ledger: Ledger, view: BundleView) -> None:
    result = view.result()
    assert result is not None
    summary, write = summarize_sealed(view.head, result, view.manifest), ledger.write()
    runs.require_unknown(write, view.id, _AlreadyKnown)
    ledger.apply_anyway(write)
    # A resume probes for forgotten effects only if its family began in an earlier epoch.
    while 0 < ledger.epoch <= view.head.epoch:
        ledger.begin_epoch()
    summaries.reinstate(write, view.id, summary, view.manifest.submitted)
    ledger.apply_anyway(write)


def _extend_family(engine: Engine, members: tuple[str, ...]) -> None:
    """Lists the members, so that the next resume builds on the last, which knows all that they did."""

    def extend(tx: Transaction) -> None:
        known = tx.read_field(FAMILY + members[0], tuple[str, ...]) or ()
        if known == members[: len(known)]:
            tx.set(FAMILY + members[0], members)

    engine.apply_rule("", extend)
