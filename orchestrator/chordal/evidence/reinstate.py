"""Puts back into the ledger the finished runs that only the store remembers.

A ledger that was restored, or that adopted the store, would otherwise run them again under their old ids.
"""

from contextlib import suppress

import msgspec

from chordal.engine.engine import Engine
from chordal.evidence.references import sealed_runs_at
from chordal.history.sealed.bundle import RUNS, Bundle, archive_path
from chordal.history.sealed.summary import summarize_sealed
from chordal.history.sealed.view import BundleView
from chordal.history.unreadable import passing_over
from chordal.reuse.family import family_field
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Refused
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Rejected
from chordal_shared.model.records import HEAD, RESULT, Result


class _Known(Rejected):
    """The ledger has a run of that id."""


def reinstate_if_stored(engine: Engine, run_id: str) -> bool:
    """For an id that the ledger does not know. One forgotten run means that there may be others."""
    ledger, store = engine.ledger, engine.store.intended()
    path = archive_path(ledger.settings.namespace, run_id)
    if store is None or not store.exists(path):
        return False
    reinstate_runs(engine)
    known = [("HEXISTS", ledger.keys.run(run_id), HEAD), ("HEXISTS", ledger.keys.sealed, run_id)]
    if not any(ledger.connection.batch(known)):
        raise Refused(
            f"the store has {path}, which cannot be read, for an earlier run {run_id!r}; use a new id"
        )
    return True


def reinstate_runs(engine: Engine) -> int:
    """Returns how many. A bundle that cannot be read is reported and passed over."""
    ledger = engine.ledger
    if engine.store.open() is None:
        engine.store.join()
    store = engine.store.reopen()
    if store is None:
        return 0
    paths, count = set(store.list(RUNS)), 0
    families: list[tuple[str, ...]] = []
    for path in sorted(paths - sealed_runs_at(ledger, paths).keys()):
        with passing_over(path), suppress(_Known):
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
    keys, result = ledger.keys, view.get(RESULT, Result)
    assert result is not None
    summary = msgspec.json.encode(summarize_sealed(view.head, result, view.manifest)).decode()
    write = ledger.write()
    write.require_field(keys.run(view.id), HEAD, False, _Known)
    write.require_field(keys.sealed, view.id, False, _Known)
    ledger.apply_anyway(write)
    # A resume probes for forgotten effects only if its family began in an earlier epoch.
    while 0 < ledger.epoch <= view.head.epoch:
        ledger.begin_epoch()
    write.set_fields(keys.sealed, {view.id: summary})
    write.command("ZADD", keys.runs, round(view.manifest.submitted * 1000), view.id)
    ledger.apply_anyway(write)


def _extend_family(engine: Engine, members: tuple[str, ...]) -> None:
    """So that the next resume builds on the last member, which holds all that the family has done."""

    def extend(tx: Transaction) -> None:
        known = tx.read_field(family_field(members[0]), tuple[str, ...]) or ()
        if known == members[: len(known)]:
            tx.set(family_field(members[0]), members)

    engine.act("", extend)
