"""Moves one finished run from Redis into the store. It may be repeated, raced or killed at any point."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import IO, Any

import msgspec
from msgspec import Raw

from chordal.engine.engine import Engine
from chordal.evidence.writer import archive_writer, write_bundle
from chordal.history.live import LiveView
from chordal.history.sealed.bundle import CHUNK, Bundle, archive_path
from chordal.history.sealed.format import Damaged, Erasure, EventLine, Manifest, RecordLine, ValueLine
from chordal.history.sealed.lazy_plan import sparse_program
from chordal.history.sealed.summary import summarize_sealed
from chordal.history.unreadable import Unreadable, reading_run
from chordal.rules.graph_index import Program
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.connection import Script
from chordal_shared.ledger.write import PlanGone, RunGone
from chordal_shared.model.records import HEAD, NO_VALUE, RESULT, Result
from chordal_shared.store.store import Store

SUPERSEDED = "superseded"
LARGE_PLAN_BYTES = 64 * 1024
_DROP = Script("drop")
_FIELDS_AT_ONCE = 1000
_ENTRIES_AT_ONCE = 50


class _Event(msgspec.Struct, array_like=True, gc=False):
    operation: str
    what: str
    attempt: int
    detail: Raw = NO_VALUE


_decode_entry = msgspec.json.Decoder(tuple[int, Any, str | None, list[_Event]]).decode


class _Changed(Exception):
    """The run's log grew while it was being read."""


def seal(engine: Engine, run_id: str) -> bool:
    """Whether the run is sealed now. It is not if it has not ended, or if the fleet has no store."""
    ledger, store = engine.ledger, engine.store.open()
    while store is not None:
        with reading_run(run_id):
            head, result = ledger.fields(ledger.keys.run(run_id), (HEAD, RESULT))
        if head is None:
            ledger.connection.call("ZREM", ledger.keys.ended, run_id)
            return bool(ledger.connection.call("HEXISTS", ledger.keys.sealed, run_id))
        if result is None:
            return False
        with _reading_ended(engine, run_id), suppress(_Changed):
            source = LiveSource(engine, run_id)
            engine.store.reopen()
            manifest = _store_bundle(store, source)
            engine.store.reopen()
            if _drop(engine, source, msgspec.json.decode(result, type=Result), manifest):
                return True
    return False


@contextmanager
def _reading_ended(engine: Engine, run_id: str) -> Iterator[None]:
    """It is no error if another sealer drops the run meanwhile."""
    try:
        with reading_run(run_id):
            yield
    except (RunGone, PlanGone):
        if engine.ledger.connection.call("HEXISTS", engine.ledger.keys.run(run_id), HEAD):
            raise Unreadable(run_id, "its plan is missing from Redis") from None


def write_archive(engine: Engine, run_id: str, file: IO[bytes]) -> None:
    """Leaves the run in Redis."""
    while True:
        file.seek(0)
        file.truncate()
        with reading_run(run_id), suppress(_Changed), archive_writer(file) as writer:
            write_bundle(LiveSource(engine, run_id), writer)
            return


def _store_bundle(store: Store, source: "LiveSource") -> Manifest:
    path = archive_path(source.namespace, source.run_id)
    # Of sealers who find no bundle only one can create it, so one that was frozen replaces nothing.
    earlier = store.exists(path)
    try:
        with store.open_write(path, replace=earlier) as file:
            with archive_writer(file) as writer:
                manifest = write_bundle(source, writer)
            source.require_unchanged()
            if earlier:
                _keep_if_another_run(store, path, manifest)
    except Unavailable:
        if not earlier and store.exists(path):
            raise _Changed from None
        raise
    return manifest


def _keep_if_another_run(store: Store, path: str, manifest: Manifest) -> None:
    """A ledger that was lost or restored can give a second run the same id."""
    with suppress(Damaged):
        earlier = Bundle.in_store(store, path).manifest
        if (earlier.submitted, earlier.ended) != (manifest.submitted, manifest.ended):
            name = f"{SUPERSEDED}/{earlier.ended:.3f}-{path.rpartition('/')[2]}"
            with store.open_read(path) as old, store.open_write(name) as kept:
                while chunk := old.read(CHUNK):
                    kept.write(chunk)


def superseded_paths(store: Store, path: str) -> list[str]:
    """Where the bundles are that were once at `path`."""
    return [old for old in store.list(SUPERSEDED) if was_at(old, path)]


def was_at(superseded: str, path: str) -> bool:
    return superseded.startswith(SUPERSEDED) and superseded.endswith("-" + path.rpartition("/")[2])


def _drop(engine: Engine, source: "LiveSource", result: Result, manifest: Manifest) -> bool:
    keys, run_id, head = engine.ledger.keys, source.run_id, source.head
    summary = msgspec.json.encode(summarize_sealed(head, result, manifest))
    own = keys.run(run_id), keys.log(run_id), keys.blobs(run_id), keys.completion(run_id)
    touched = (*own, keys.plan(head.plan), keys.ended, keys.sealed)
    return bool(engine.ledger.connection.run(_DROP, touched, run_id, source.length, summary))


class LiveSource:
    """An ended run in Redis, as far as its log went when this was made."""

    def __init__(self, engine: Engine, run_id: str) -> None:
        self._engine, self._link, self._keys = engine, engine.ledger.connection, engine.ledger.keys
        self.run_id, self.namespace = run_id, engine.ledger.settings.namespace
        self.length: int = self._link.call("LLEN", self._keys.log(run_id))
        self.head = LiveView(engine, run_id).head
        self._packed: bytes = self._link.call("HGET", self._keys.plan(self.head.plan), "plan", binary=True)
        if self._packed is None:
            raise PlanGone(self.head.plan)

    @cached_property
    def program(self) -> Program:
        if len(self._packed) <= LARGE_PLAN_BYTES:
            return self._engine.plans.program(self.head.plan)
        return sparse_program(zlib.decompress(self._packed))

    def require_unchanged(self) -> None:
        if self._link.call("LLEN", self._keys.log(self.run_id)) != self.length:
            raise _Changed

    def plan(self) -> Iterator[bytes]:
        inflater, step = zlib.decompressobj(), CHUNK // 16
        return (inflater.decompress(self._packed[at : at + step]) for at in range(0, len(self._packed), step))

    def documents(self) -> list[bytes]:
        return self._engine.plans.documents(self.head.plan)

    def events(self) -> Iterator[list[EventLine]]:
        for start in range(0, self.length, _ENTRIES_AT_ONCE):
            last = min(start + _ENTRIES_AT_ONCE, self.length) - 1
            entries = self._link.call("LRANGE", self._keys.log(self.run_id), start, last, binary=True)
            if not entries:
                raise _Changed
            yield [
                EventLine(write, time, str(worker), task, one.operation, one.what, one.attempt, one.detail)
                for write, (time, worker, task, events) in enumerate(map(_decode_entry, entries), start)
                for one in events
            ]

    def records(self) -> Iterator[list[RecordLine]]:
        key = self._keys.run(self.run_id)
        names = sorted({name.decode() for page in self._scan(key, _FIELDS_AT_ONCE) for name in page[::2]})
        for start in range(0, len(names), _FIELDS_AT_ONCE):
            batch = names[start : start + _FIELDS_AT_ONCE]
            texts = self._link.call("HMGET", key, *batch, binary=True)
            yield [RecordLine(name, Raw(text)) for name, text in zip(batch, texts, strict=True) if text]
        self.require_unchanged()

    def values(self, digests: set[str]) -> Iterator[ValueLine]:
        for digest in sorted(digests):
            text = self._link.call("HGET", self._keys.blobs(self.run_id), digest, binary=True)
            yield ValueLine(digest, NO_VALUE if text is None else Raw(text))

    def erasure(self) -> Erasure | None:
        return None

    def _scan(self, key: str, count: int) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, flat = self._link.call("HSCAN", key, cursor or 0, "COUNT", count, binary=True)
            yield flat
