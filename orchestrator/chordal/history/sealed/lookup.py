"""Finds a run's bundle."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import msgspec

from chordal.engine.engine import Engine
from chordal.evidence.sealing import seal, superseded_paths, write_archive
from chordal.history.sealed.bundle import Bundle, OtherFormat, archive_path
from chordal.history.sealed.format import Damaged
from chordal.history.sealed.summary import difference, summary_of
from chordal.history.sealed.view import BundleView
from chordal.history.view import RunView
from chordal.rules.graph_index import Program
from chordal_shared.errors import ChordalError, NotFound, Refused, Unavailable
from chordal_shared.ledger.write import PlanGone, RunGone
from chordal_shared.model.plan import PLAN_FORMAT, Graph, Plan
from chordal_shared.model.records import HEAD, RESULT, EvidenceState, Head, Result, Sealed
from chordal_shared.store.store import Missing, Store

log = logging.getLogger("chordal.sealer")


def sealed_view(engine: Engine, run_id: str) -> RunView:
    """For a run that is not in Redis."""
    summary = summary_of(engine.ledger, run_id)
    if summary is None:
        raise NotFound(f"there is no run {run_id!r}")
    if summary.evidence == "removed":
        return RemovedView(run_id, summary)
    store = _store(engine, run_id)
    path = archive_path(engine.ledger.settings.namespace, run_id)
    with suppress(Missing):
        view = _view(store, path, summary.evidence, (store.modified(path), os.getpid()))
        if _difference(engine, run_id, summary, view.bundle) is None:
            return view
    return BundleView(_stored(engine, run_id, summary), summary.evidence)


@lru_cache(maxsize=2)
def _view(store: Store, path: str, standing: EvidenceState, version: object) -> BundleView:
    """One command reads a run several times, and a remote bundle should be fetched once."""
    return BundleView(Bundle.in_store(store, path), standing)


def sealed_bundle(engine: Engine, run_id: str) -> Bundle:
    """The one in the store. Seals the run first, if that is still to do."""
    seal(engine, run_id)
    if _has_ended_in_redis(engine, run_id):
        _store(engine, run_id)
        return sealed_bundle(engine, run_id)
    summary = summary_of(engine.ledger, run_id)
    if summary is None:
        raise NotFound(f"there is no run {run_id!r}")
    if summary.evidence == "removed":
        raise _removed(run_id, summary)
    return _stored(engine, run_id, summary)


def any_bundle(engine: Engine, run_id: str) -> Bundle:
    """As `sealed_bundle`, but made for the occasion if there is no store, or the store takes nothing."""
    store = None
    try:
        store = engine.store.open()
        seal(engine, run_id)
    except Unavailable as error:
        if not _has_ended_in_redis(engine, run_id):
            raise
        log.warning("run %r stays in Redis until it can be sealed: %s", run_id, error)
    if _has_ended_in_redis(engine, run_id):
        file = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            write_archive(engine, run_id, file)
            return Bundle.in_archive(file, f"of run {run_id!r}", store)
        except (RunGone, PlanGone):
            file.close()
    return sealed_bundle(engine, run_id)


def _has_ended_in_redis(engine: Engine, run_id: str) -> bool:
    head, result = engine.ledger.fields(engine.ledger.keys.run(run_id), (HEAD, RESULT))
    if head and not result:
        raise Refused(f"run {run_id!r} has not ended, so it has no bundle yet", code="CH-5004")
    return bool(head)


def _store(engine: Engine, run_id: str) -> Store:
    store = engine.store.open()
    if store is None:
        raise Unavailable(
            f"the bundle of run {run_id!r} needs a store, and the ledger names none", code="CH-5003"
        )
    return store


def _stored(engine: Engine, run_id: str, summary: Sealed) -> Bundle:
    """Another ledger may have sealed a run of the same id since, and moved this one's bundle aside."""
    store, path = _store(engine, run_id), archive_path(engine.ledger.settings.namespace, run_id)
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
    """Damage is left for whoever reads the bundle to find."""
    with suppress(Damaged):
        if differs := difference(engine.ledger, run_id, summary, bundle.manifest):
            return differs
        if bundle.identity not in (None, summary.identity):
            return "it was submitted with another plan or other inputs"
    return None


def _removed(run_id: str, summary: Sealed) -> NotFound:
    return NotFound(
        f"run {run_id!r} {summary.outcome}, and `chordal gc` has since removed its evidence", code="CH-5005"
    )


class RemovedView(RunView):
    """Only the outcome is left."""

    def __init__(self, run_id: str, summary: Sealed) -> None:
        super().__init__(run_id)
        self._summary, self.standing = summary, summary.evidence

    @cached_property
    def program(self) -> Program:
        return Program(Plan(PLAN_FORMAT, (Graph(self._summary.workflow, {}, ()),), "", ""))

    def fields(self, names: Sequence[str]) -> list[str | None]:
        summary = self._summary
        known = {
            RESULT: Result(summary.outcome, failed_items=summary.failed_items),
            HEAD: Head(summary.workflow, "", summary.identity, self.id, by=summary.by),
        }
        return [msgspec.json.encode(known[name]).decode() if name in known else None for name in names]

    def all_fields(self) -> Iterator[tuple[str, str]]:
        raise _removed(self.id, self._summary)

    def log(self, start: int = 0) -> Iterator[str]:
        raise _removed(self.id, self._summary)

    def blob(self, digest: str) -> bytes:
        raise _removed(self.id, self._summary)
