"""Puts back into the ledger the finished runs that only the store remembers.

A ledger that was restored, or that adopted the store, would otherwise run them again under their old ids.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from chordal.engine.engine import Engine
from chordal.history.sealed.bundle import RUNS, Bundle, archive_path
from chordal.history.sealed.pack import PACKS, Pack, PackedView, pack_name
from chordal.history.sealed.summary import readable_summaries, summarize_sealed
from chordal.history.sealed.view import BundleView
from chordal.history.unreadable import passing_over
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Refused
from chordal_shared.ledger import runs, summaries
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.upgrading import is_upgraded
from chordal_shared.ledger.write import Rejected, Reply, Restored
from chordal_shared.model.fields import FAMILY
from chordal_shared.model.records import Head, Sealed
from chordal_shared.store.store import Store


class _AlreadyKnown(Rejected):
    """The ledger has a run of that id."""


class _Found(NamedTuple):
    run: str
    head: Head
    summary: Sealed
    submitted: float


def reinstate_if_stored(engine: Engine, run_id: str) -> bool:
    """Returns whether the store has a run that the ledger does not know. If so, all are reinstated."""
    ledger, store = engine.ledger, engine.store.intended()
    path = archive_path(ledger.settings.namespace, run_id)
    if store is None:
        return False
    has_archive = store.exists(path)
    # Nothing tells which pack a run is in, so all are read, once for each epoch.
    if has_archive or (not (has_read := summaries.has_read_packs(ledger)) and store.list(PACKS)):
        reinstate_runs(engine)
    elif has_read:
        return False
    else:
        summaries.note_packs_read(ledger)
    is_known = any(*runs.heads_and_summaries(ledger, [run_id]))
    if has_archive and not is_known:
        raise Refused(
            f"the store has {path}, which cannot be read, for an earlier run {run_id!r}; use a new id"
        )
    return is_known


def reinstate_runs(engine: Engine) -> int:
    """Returns how many were put back. A bundle that cannot be read is reported and passed over."""
    from chordal.evidence.sealing import unpack

    ledger = engine.ledger
    if engine.store.open() is None:
        engine.store.join()
    store = engine.store.reopen()
    if store is None:
        return 0
    packed, count = _forgotten_in_packs(ledger, store), 0
    families: list[tuple[str, ...]] = []
    may_have_packs = is_upgraded(ledger)
    for found in chain(_from_archives(ledger, store, packed), _from_packs(store, packed)):
        for one in _enter(ledger, found):
            count += 1
            if one.summary.pack and not may_have_packs:
                unpack(engine, one.run)
            if (lineage := one.head.lineage) and lineage.family:
                families.append((*lineage.family, one.run))
    for members in families:
        _extend_family(engine, members)
    summaries.note_packs_read(ledger)
    return count


def _forgotten_in_packs(ledger: Ledger, store: Store) -> dict[str, tuple[float, str]]:
    """For each packed run that has no summary, when its latest copy ended and which pack has that."""
    latest: dict[str, tuple[float, str]] = {}
    for path in store.list(PACKS):
        with passing_over(path):
            pack = Pack(store, path)
            known = readable_summaries(ledger, [entry.run for entry in pack.entries])
            for entry in pack.entries if pack.namespace == ledger.settings.namespace else ():
                if entry.run not in known:
                    latest[entry.run] = max(latest.get(entry.run, (0.0, "")), (entry.ended, path))
    return latest


def _from_archives(
    ledger: Ledger, store: Store, packed: dict[str, tuple[float, str]]
) -> Iterator[list[_Found]]:
    """An archive counts before a packed copy that ended no later, since it may have been erased."""
    from chordal.evidence.references import sealed_runs_at

    paths = set(store.list(RUNS))
    for path in sorted(paths - sealed_runs_at(ledger, paths).keys()):
        found = []
        with passing_over(path):
            view = BundleView(Bundle.in_store(store, path))
            is_latest = view.manifest.ended >= packed.get(view.id, (0.0, ""))[0]
            if is_latest and path == archive_path(ledger.settings.namespace, view.id):
                found.append(_found(view, refers=bool(view.manifest.refers_to)))
        yield found


def _from_packs(store: Store, packed: dict[str, tuple[float, str]]) -> Iterator[list[_Found]]:
    by_pack = defaultdict(list)
    for run_id, (_, path) in packed.items():
        by_pack[path].append(run_id)
    for path, run_ids in by_pack.items():
        found = []
        with passing_over(path):
            pack = Pack(store, path)
            for run_id in run_ids:
                with passing_over(run_id):
                    view = pack.view(run_id)
                    found.append(_found(view, refers=view.entry.may_refer, pack=pack_name(path)))
        yield found


def _found(view: BundleView | PackedView, *, refers: bool, pack: str | None = None) -> _Found:
    result, (submitted, ended) = view.result(), view.times()
    assert result is not None
    summary = summarize_sealed(view.head, result, ended, refers=refers, pack=pack)
    return _Found(view.id, view.head, summary, submitted)


def _enter(ledger: Ledger, found: list[_Found]) -> list[_Found]:
    """Gives a summary to each run that the ledger does not know, and returns those."""

    def applied(wanted: list[_Found], *, only_check: bool) -> list[_Found]:
        writes = [ledger.write() for _ in wanted]
        for one, write in zip(wanted, writes, strict=True):
            runs.require_unknown(write, one.run, _AlreadyKnown)
            if not only_check:
                summaries.reinstate(write, one.run, one.summary, one.submitted)
        outcomes = ledger.apply_many(writes)
        if any(isinstance(outcome, Restored) for outcome in outcomes):
            return applied(wanted, only_check=only_check)
        for outcome in outcomes:
            if isinstance(outcome, Exception) and not isinstance(outcome, _AlreadyKnown):
                raise outcome
        return [one for one, outcome in zip(wanted, outcomes, strict=True) if isinstance(outcome, Reply)]

    unknown = applied(found, only_check=True)
    # A resume probes for forgotten effects only if its family began in an earlier epoch.
    while 0 < ledger.epoch <= max((one.head.epoch for one in unknown), default=0):
        ledger.begin_epoch()
    return applied(unknown, only_check=False)


def _extend_family(engine: Engine, members: tuple[str, ...]) -> None:
    """Lists the members, so that the next resume builds on the last, which knows all that they did."""

    def extend(tx: Transaction) -> None:
        known = tx.read_field(FAMILY + members[0], tuple[str, ...]) or ()
        if known == members[: len(known)]:
            tx.set(FAMILY + members[0], members)

    engine.apply_rule("", extend)
