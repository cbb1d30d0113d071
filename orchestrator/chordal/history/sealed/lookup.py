"""Finds a sealed run in the store: in a pack, or in an archive of its own.

Two ledgers may have sealed runs of one id into one store, and the later then moved the earlier's bundle
aside. So a bundle counts as the run's only if it fits the summary that this ledger keeps.
"""

import os
from contextlib import suppress
from functools import lru_cache

from chordal.engine.engine import Engine
from chordal.history.sealed.bundle import Bundle, OtherFormat, archive_path, superseded_paths
from chordal.history.sealed.format import Damaged
from chordal.history.sealed.pack import Pack, PackedView, pack_path
from chordal.history.sealed.summary import difference, summary_of
from chordal.history.sealed.view import BundleView
from chordal_shared.errors import ChordalError, NotFound, Unavailable
from chordal_shared.model.records import EvidenceState, Sealed
from chordal_shared.store.store import Missing, Store


def require_summary(engine: Engine, run_id: str) -> Sealed:
    """Returns the summary of a run that is not in Redis."""
    summary = summary_of(engine.ledger, run_id)
    if summary is None:
        raise NotFound(f"there is no run {run_id!r}")
    return summary


def require_store(engine: Engine, run_id: str) -> Store:
    store = engine.store.open()
    if store is None:
        message = f"the bundle of run {run_id!r} needs a store, and the ledger names none"
        raise Unavailable(message, code="CH-5003")
    return store


def find_view(engine: Engine, run_id: str, summary: Sealed) -> BundleView | PackedView:
    """Returns a view of the run. That of an archive is the same view for as long as the file is unchanged."""
    if packed := find_packed(engine, run_id, summary, afresh=False):
        return packed
    store, path = require_store(engine, run_id), archive_path(engine.ledger.settings.namespace, run_id)
    with suppress(Missing):
        view = _view(store, path, summary.evidence, (store.modified(path), os.getpid()))
        if _difference(engine, run_id, summary, view.bundle) is None:
            return view
    return BundleView(find_bundle(engine, run_id, summary), summary.evidence)


@lru_cache(maxsize=2)
def _view(store: Store, path: str, evidence: EvidenceState, version: object) -> BundleView:
    """Cached, because one command reads a run several times, and a remote bundle should be fetched once."""
    return BundleView(Bundle.in_store(store, path), evidence)


def find_packed(engine: Engine, run_id: str, summary: Sealed, *, afresh: bool = True) -> PackedView | None:
    """Returns the run from its pack, or None if it has an archive of its own."""
    if summary.pack is None:
        return None
    store, path = require_store(engine, run_id), pack_path(summary.pack)
    try:
        view = (Pack(store, path) if afresh else _pack(store, path, os.getpid())).view(
            run_id, summary.evidence
        )
    except Missing:
        # Erasing has moved it since the summary was read, or since the backup that the summary is from.
        if store.exists(archive_path(engine.ledger.settings.namespace, run_id)):
            return None
        raise
    if (view.entry.ended, view.head.identity) != (summary.ended, summary.identity):
        raise Damaged(f"{path} does not have this ledger's run {run_id!r}, but another", code="CH-5076")
    return view


@lru_cache(maxsize=8)
def _pack(store: Store, path: str, process: int) -> Pack:
    """Cached with no check, because a run in a pack never changes for as long as its summary points there."""
    return Pack(store, path)


def find_bundle(engine: Engine, run_id: str, summary: Sealed) -> Bundle:
    """Returns the run's own archive, from its usual place or from where it was moved aside."""
    store, path = require_store(engine, run_id), archive_path(engine.ledger.settings.namespace, run_id)
    problem: ChordalError
    try:
        bundle = Bundle.in_store(store, path)
        if (differs := _difference(engine, run_id, summary, bundle)) is None:
            return bundle
        problem = Damaged(f"{path} is not this ledger's run {run_id!r}: {differs}", code="CH-5076")
    except Missing as error:
        problem = error
    for aside in superseded_paths(store, path):
        with suppress(Damaged, OtherFormat):
            earlier = Bundle.in_store(store, aside)
            if earlier.manifest and _difference(engine, run_id, summary, earlier) is None:
                return earlier
    raise problem


def _difference(engine: Engine, run_id: str, summary: Sealed, bundle: Bundle) -> str | None:
    """What shows that the bundle is another run's. Damage is left for whoever reads it to find."""
    with suppress(Damaged):
        if differs := difference(engine.ledger, run_id, summary, bundle.manifest):
            return differs
        if bundle.identity not in (None, summary.identity):
            return "it was submitted with another plan or other inputs"
    return None
