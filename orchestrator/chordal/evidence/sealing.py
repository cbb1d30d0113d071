"""Seals an ended run: writes its bundle to the store, and only then drops the run from Redis.

Sealing takes no lock. It may be repeated, raced or killed at any point, because of the order of its steps:

1. Note the length of the run's log. An ended run can still change, as when a late report arrives, and every
   such change makes the log longer.
2. Stream the plan, the log and the records into an archive, a batch at a time, so that memory does not grow
   with the values or the log. The archive appears in the store whole and durable, or not at all.
3. Check that the store is still the fleet's, since a volume can be lost while its folder stays.
4. In one script, replace the run with its summary, unless the log has grown. If it has, start again.

Until step 4 readers use Redis, and after it the bundle. A sealer that dies in between leaves a bundle that
the next one replaces. A bundle of another run with the same id is never overwritten: it is moved aside.

Many small runs that are sealed together share a file instead: see `packing`.
"""

import logging
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from typing import IO

import msgspec
from msgspec import Raw

from chordal.engine.engine import Engine
from chordal.evidence.packing import (
    LARGE_PLAN_BYTES,
    MOST_IN_A_PACK,
    PackedSource,
    bundle_of_packed,
    pack_runs,
)
from chordal.evidence.writer import BundleSource, archive_writer, write_bundle
from chordal.history.live import LiveView
from chordal.history.logs import record_live_logs
from chordal.history.removed import RemovedView
from chordal.history.sealed.bundle import CHUNK, Bundle, archive_path, superseded_path
from chordal.history.sealed.format import Damaged, Erasure, Manifest, RecordLine, ValueLine
from chordal.history.sealed.lazy_plan import sparse_program
from chordal.history.sealed.lookup import find_bundle, find_packed, require_store, require_summary
from chordal.history.sealed.summary import summarize_sealed
from chordal.history.unreadable import Unreadable, passing_over, reading_run, warn
from chordal.rules.graph_index import Program
from chordal_shared.errors import Refused, Unavailable
from chordal_shared.ledger import blobs, ended, plans, runs, summaries
from chordal_shared.ledger.write import PlanGone, RunGone
from chordal_shared.model.events import EventLine, decode_entries
from chordal_shared.model.fields import HEAD, RESULT
from chordal_shared.model.records import NO_VALUE, RunResult
from chordal_shared.store.store import Store

log = logging.getLogger("chordal.sealer")

_FIELDS_AT_ONCE = 1000
_ENTRIES_AT_ONCE = 50


class _SealAgain(Exception):
    """The run changed while it was being sealed, or another sealer got there first."""


def seal(engine: Engine, run_id: str) -> bool:
    """Returns whether the run is sealed now. It is not if it has not ended, or if the fleet has no store."""
    return engine.ledger.connection.confirmed(lambda: _seal(engine, run_id))


def _seal(engine: Engine, run_id: str) -> bool:
    ledger, store = engine.ledger, engine.store.open()
    while store is not None:
        with reading_run(run_id):
            head, result = runs.fields(ledger, run_id, (HEAD, RESULT))
        if head is None:
            ended.remove(ledger, run_id)
            return summaries.exists(ledger, run_id)
        if result is None:
            return False
        with _reading_ended(engine, run_id), suppress(_SealAgain):
            record_live_logs(engine, run_id)
            source = LiveSource(engine, run_id)
            engine.store.reopen()
            manifest = _store_bundle(store, source, source.require_unchanged)
            engine.store.reopen()
            if _drop(engine, source, msgspec.json.decode(result, type=RunResult), manifest):
                return True
    return False


def seal_all(engine: Engine, seconds: float = float("inf"), report: Callable[[str], object] = warn) -> int:
    """Seals the runs that have ended, the latest first, and starts on none after `seconds`.

    One that cannot be read stays in Redis, and is reported.
    """
    ledger, deadline = engine.ledger, time.monotonic() + seconds
    waiting, count, passed = ended.count(ledger), 0, set[str]()
    while count < waiting and time.monotonic() < deadline and engine.store.open():
        batch = [run for run in ended.latest(ledger, len(passed) + MOST_IN_A_PACK) if run not in passed]
        if not batch:
            break
        rest = pack_runs(engine, batch)
        count += len(batch) - len(rest)
        for run_id in takewhile(lambda _: time.monotonic() < deadline, rest):
            passed.add(run_id)
            with passing_over(run_id, report):
                if seal(engine, run_id):
                    passed.remove(run_id)
            count += 1
    return count - len(passed)


def sealed_bundle(engine: Engine, run_id: str) -> Bundle:
    """Returns the run's bundle in the store. Seals the run first, if that is still to do."""
    seal(engine, run_id)
    if _has_ended_in_redis(engine, run_id):
        require_store(engine, run_id)
        return sealed_bundle(engine, run_id)
    summary = require_summary(engine, run_id)
    if summary.evidence == "removed":
        RemovedView(run_id, summary).refuse()
    packed = find_packed(engine, run_id, summary)
    return bundle_of_packed(packed) if packed else find_bundle(engine, run_id, summary)


def unpack(engine: Engine, run_id: str) -> None:
    """Gives a sealed run an archive of its own, if it is in a pack. The pack keeps a spare copy for now."""
    summary = require_summary(engine, run_id)
    if packed := find_packed(engine, run_id, summary):
        with reading_run(run_id), suppress(_SealAgain):
            _store_bundle(packed.pack.store, PackedSource(packed))
        engine.store.reopen()
    summaries.update(engine.ledger, [run_id], lambda old: msgspec.structs.replace(old, pack=None))


def any_bundle(engine: Engine, run_id: str) -> Bundle:
    """As `sealed_bundle`, but makes a temporary one if there is no store, or the store takes nothing."""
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
            _write_archive(engine, run_id, file)
            return Bundle.in_archive(file, f"of run {run_id!r}", store)
        except (RunGone, PlanGone):
            file.close()
    return sealed_bundle(engine, run_id)


def _has_ended_in_redis(engine: Engine, run_id: str) -> bool:
    head, result = runs.fields(engine.ledger, run_id, (HEAD, RESULT))
    if head and not result:
        raise Refused(f"run {run_id!r} has not ended, so it has no bundle yet", code="CH-5004")
    return bool(head)


@contextmanager
def _reading_ended(engine: Engine, run_id: str) -> Iterator[None]:
    """It is no error if another sealer drops the run meanwhile."""
    try:
        with reading_run(run_id):
            yield
    except (RunGone, PlanGone):
        if runs.exists(engine.ledger, run_id):
            raise Unreadable(run_id, "its plan is missing from Redis") from None


def _write_archive(engine: Engine, run_id: str, file: IO[bytes]) -> None:
    while True:
        file.seek(0)
        file.truncate()
        with reading_run(run_id), suppress(_SealAgain), archive_writer(file) as writer:
            write_bundle(LiveSource(engine, run_id), writer)
            return


def _store_bundle(store: Store, source: BundleSource, check: Callable[[], None] = lambda: None) -> Manifest:
    path = archive_path(source.namespace, source.run_id)
    # Of sealers who find no bundle only one can create it, so one that was frozen replaces nothing.
    earlier = store.exists(path)
    try:
        with store.open_write(path, replace=earlier) as file:
            with archive_writer(file) as writer:
                manifest = write_bundle(source, writer)
            check()
            if earlier:
                _keep_if_another_run(store, path, manifest)
    except Unavailable:
        if not earlier and store.exists(path):
            raise _SealAgain from None
        raise
    return manifest


def _keep_if_another_run(store: Store, path: str, manifest: Manifest) -> None:
    """Moves aside the bundle of an earlier run of the same id, which a lost or restored ledger allows."""
    with suppress(Damaged):
        earlier = Bundle.in_store(store, path).manifest
        if (earlier.submitted, earlier.ended) != (manifest.submitted, manifest.ended):
            name = superseded_path(path, earlier.ended)
            with store.open_read(path) as old, store.open_write(name) as kept:
                shutil.copyfileobj(old, kept, CHUNK)


def _drop(engine: Engine, source: "LiveSource", result: RunResult, manifest: Manifest) -> bool:
    summary = summarize_sealed(source.head, result, manifest.ended, refers=bool(manifest.refers_to))
    dropping = summaries.Dropping(source.run_id, source.head.plan, source.length, summary)
    return summaries.replace_runs(engine.ledger, [dropping]) != ["changed"]


class LiveSource:
    """The `BundleSource` of an ended run in Redis, as far as its log went when this was made."""

    def __init__(self, engine: Engine, run_id: str) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self.run_id, self.namespace = run_id, engine.ledger.settings.namespace
        self.length = runs.log_length(self._ledger, run_id)
        self.head = LiveView(engine, run_id).head
        self._packed = plans.read(self._ledger, self.head.plan)

    @cached_property
    def program(self) -> Program:
        if len(self._packed) <= LARGE_PLAN_BYTES:
            return self._engine.plans.program(self.head.plan)
        return sparse_program(zlib.decompress(self._packed))

    def require_unchanged(self) -> None:
        if runs.log_length(self._ledger, self.run_id) != self.length:
            raise _SealAgain

    def plan(self) -> Iterator[bytes]:
        inflater, step = zlib.decompressobj(), CHUNK // 16
        return (inflater.decompress(self._packed[at : at + step]) for at in range(0, len(self._packed), step))

    def documents(self) -> list[bytes]:
        return self._engine.plans.documents(self.head.plan)

    def events(self) -> Iterator[list[EventLine]]:
        for start in range(0, self.length, _ENTRIES_AT_ONCE):
            count = min(_ENTRIES_AT_ONCE, self.length - start)
            if not (entries := runs.log_entries(self._ledger, self.run_id, start, count)):
                raise _SealAgain
            yield decode_entries(enumerate(entries, start))

    def records(self) -> Iterator[list[RecordLine]]:
        names = sorted({name.decode() for name, _ in runs.all_fields(self._ledger, self.run_id)})
        for start in range(0, len(names), _FIELDS_AT_ONCE):
            batch = names[start : start + _FIELDS_AT_ONCE]
            texts = runs.raw_fields(self._ledger, self.run_id, batch)
            yield [RecordLine(name, Raw(text)) for name, text in zip(batch, texts, strict=True) if text]
        self.require_unchanged()

    def values(self, digests: set[str]) -> Iterator[ValueLine]:
        for digest in sorted(digests):
            text = blobs.get(self._ledger, self.run_id, digest)
            yield ValueLine(digest, NO_VALUE if text is None else Raw(text))

    def erasure(self) -> Erasure | None:
        return None
