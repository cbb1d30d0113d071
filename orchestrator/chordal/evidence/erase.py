"""Rewrites a sealed run without its values. Their digests stay, so the story can still be checked."""

import time
from collections.abc import Iterable, Iterator

import msgspec
import redis
from msgspec import Raw

from chordal.evidence.writer import archive_writer, write_bundle
from chordal.history.sealed.bundle import Bundle
from chordal.history.sealed.format import (
    EVENTS,
    MANIFEST,
    PLAN,
    RECORDS,
    Erasure,
    EventLine,
    RecordLine,
    ValueLine,
)
from chordal.history.sealed.values import ERASED, digest_of, map_items, map_values, parts_of
from chordal.history.sealed.view import BundleView
from chordal_shared import identities
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.durability import read_info
from chordal_shared.model.facts import own_facts
from chordal_shared.model.records import Record

_FREE_TEXT = frozenset({"message", "traceback", "text", "detail", "why", "held", "target"})
_PORT_MAPS = frozenset({"inputs", "outputs", "received", "item", "last", "tried"})
_KEPT_FACTS = frozenset({"environment", "cache", "cache_key", "cache_parts", "artifacts"})
_REWRITE_PATIENCE = 60.0
_GONE = Raw(b'"[erased]"')


def erase_bundle(bundle: Bundle, by: str, reason: str | None, now: float, *, dry_run: bool) -> Erasure:
    """Replaces the bundle in its store, atomically."""
    bundle.require_intact()
    source = _Erased(BundleView(bundle), _Request(by, reason, now, identities.digest(bundle.read(MANIFEST))))
    if dry_run:
        for batches in (source.events(), source.records()):
            for _ in batches:
                pass
        return source.erasure()
    assert bundle.store is not None
    with bundle.store.open_write(bundle.where) as file, archive_writer(file) as writer:
        write_bundle(source, writer)
    return source.erasure()


def rewrite_append_only_file(link: Connection) -> str | None:
    """Has Redis drop the commands that it has logged, values and all. Returns why that was not done."""
    deadline = time.monotonic() + _REWRITE_PATIENCE

    def is_idle() -> bool:
        while time.monotonic() < deadline:
            info = read_info(link, "persistence")
            if not any(int(info.get(f"aof_rewrite_{state}", 0)) for state in ("in_progress", "scheduled")):
                return True
            time.sleep(0.02)
        return False

    if read_info(link, "persistence").get("aof_enabled") == "0":
        return None
    try:
        # A rewrite that is under way may have begun while Redis still had the run.
        if not (is_idle() and link.call("BGREWRITEAOF") and is_idle()):
            return "a rewrite is still under way"
    except (redis.ResponseError, Unavailable) as error:
        return f"BGREWRITEAOF failed: {error}"
    failed = read_info(link, "persistence").get("aof_last_bgrewrite_status") == "err"
    return "the rewrite failed; Redis's log says why" if failed else None


class _Request(Record, frozen=True):
    by: str
    reason: str | None
    time: float
    manifest: str


class _Erased:
    def __init__(self, view: BundleView, request: _Request) -> None:
        self._view, self._request = view, request
        self.run_id, self.namespace = view.id, view.manifest.namespace
        self.head, self.program = view.head, view.sparse_program
        self._values = self._texts = 0

    def plan(self) -> Iterable[bytes]:
        return self._view.bundle.chunks(PLAN)

    def documents(self) -> list[bytes]:
        return self._view.documents()

    def events(self) -> Iterator[list[EventLine]]:
        for batch in self._view.bundle.batches(EVENTS, EventLine):
            for line in batch:
                if line.detail:
                    line.detail = (
                        self._facts(line.detail) if line.event == "facts" else self._erase(line.detail)
                    )
            yield batch

    def records(self) -> Iterator[list[RecordLine]]:
        for batch in self._view.bundle.batches(RECORDS, RecordLine):
            yield [RecordLine(line.field, self._erase(line.value)) for line in batch]

    def values(self, digests: set[str]) -> Iterable[ValueLine]:
        return ()

    def erasure(self) -> Erasure:
        request = self._request
        return Erasure(request.by, request.time, self._values, self._texts, request.manifest, request.reason)

    def _erase(self, text: Raw) -> Raw:
        return self._without_text(map_values(text, self._value))

    def _value(self, stored: Raw) -> Raw:
        self._values += 1
        return Raw(msgspec.json.encode({ERASED: digest_of(stored)}))

    def _facts(self, detail: Raw) -> Raw:
        facts = msgspec.json.decode(detail, type=dict)
        kept = {name: fact for name, fact in own_facts(facts).items() if name in _KEPT_FACTS}
        self._texts += len(facts) - len(kept)
        return Raw(msgspec.json.encode({name: kept.get(name, _GONE) for name in facts}))

    def _without_text(self, text: Raw) -> Raw:
        """Messages, logs and targets quote values."""
        parts = parts_of(text)
        if parts is None:
            return map_items(text, self._without_text)
        for name, part in parts.items():
            if name in _FREE_TEXT:
                parts[name] = _GONE
                self._texts += 1
            elif name == "config":
                parts[name] = self._value(Raw(msgspec.json.encode(parts_of(part), order="sorted")))
            elif name not in _PORT_MAPS:
                parts[name] = self._without_text(part)
        return Raw(msgspec.json.encode(parts))
