"""What is still in use: by live runs, by bundles in the store, by the cache and by promotions."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import msgspec

from chordal.engine.engine import Engine
from chordal.evidence.bundle import RUNS, Bundle, OtherFormat, archive_path
from chordal.evidence.format import VALUES, Damaged, ValueLine
from chordal.evidence.sealing import SUPERSEDED
from chordal_shared.cache.cache import ENTRIES, read_entry
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.models.records import HEAD, Head
from chordal_shared.store.marks import marks_by_fleet
from chordal_shared.store.store import Missing, Store

_BLOB = re.compile(r'"\$blob\\*":\s*\\*"(sha256:[0-9a-f]{64})')
_PAGE = 1000
_ENTRIES = 50


class Kept(NamedTuple):
    """A bundle in the store. `run` is None if it belongs to another fleet, or was superseded."""

    path: str
    run: str | None
    workflow: str
    ended: float
    family: str
    refers_to: tuple[str, ...]
    blobs: frozenset[str]


def read_bundles(store: Store, paths: list[str], namespace: str, unreadable: list[str]) -> Iterator[Kept]:
    for path in paths:
        try:
            bundle = Bundle.in_store(store, path)
            manifest = bundle.manifest
            blobs = frozenset(line.digest for line in bundle.lines(VALUES, ValueLine) if not line.value)
        except Missing:
            continue
        except (Damaged, OtherFormat):
            unreadable.append(path)
            continue
        run = manifest.run if path == archive_path(namespace, manifest.run) else None
        family = manifest.first_run or manifest.run
        yield Kept(path, run, manifest.workflow, manifest.ended, family, manifest.refers_to, blobs)


def bundle_paths(store: Store) -> list[str]:
    return [*store.list(RUNS), *store.list(SUPERSEDED)]


def live_runs(ledger: Ledger) -> Iterator[tuple[str, Head]]:
    prefix = ledger.keys.run("")
    for key in _scan(ledger, ("SCAN",), "MATCH", prefix + "*"):
        if text := ledger.link.call("HGET", key, HEAD):
            yield key.removeprefix(prefix), msgspec.json.decode(text, type=Head)


def live_blobs(engine: Engine) -> set[str]:
    """Anything that looks like a reference counts, since keeping too much does no harm."""
    ledger, keys = engine.ledger, engine.ledger.keys
    hashes = [*_scan(ledger, ("SCAN",), "MATCH", keys.staged("*")), keys.shared, keys.conflicts]
    runs = [run_id for run_id, _ in live_runs(ledger)]
    texts = chain(
        (text for key in (*hashes, *map(keys.run, runs)) for text in _scan(ledger, ("HSCAN", key))),
        (entry for run_id in runs for entry in _log(ledger, run_id)),
    )
    return {digest for text in texts for digest in _BLOB.findall(text)}


def live_sources(ledger: Ledger, run_id: str) -> set[str]:
    """The runs that a live run has taken a result from, by inheritance or through the cache."""
    entries = (msgspec.json.decode(entry) for entry in _log(ledger, run_id) if '"reused"' in entry)
    return {event[3]["source"] for *_, events in entries for event in events if event[1] == "reused"}


def cache_entries(store: Store) -> Iterator[tuple[str, str | None]]:
    """Each one's path, and the run that made it if it can be read."""
    for path in store.list(ENTRIES):
        with suppress(Missing):
            try:
                yield path, read_entry(store.read(path)).run
            except (msgspec.DecodeError, UnicodeError):
                yield path, None


def other_fleets(engine: Engine, store: Store) -> list[str]:
    return [paths[-1] for fleet, paths in marks_by_fleet(store).items() if fleet != engine.ledger.fleet_id]


def _log(ledger: Ledger, run_id: str) -> Iterator[str]:
    start = 0
    while entries := ledger.link.call("LRANGE", ledger.keys.log(run_id), start, start + _ENTRIES - 1):
        yield from entries
        start += len(entries)


def _scan(ledger: Ledger, command: tuple[str, ...], *options: str) -> Iterator[str]:
    cursor = None
    while cursor != "0":
        cursor, found = ledger.link.call(*command, cursor or 0, *options, "COUNT", _PAGE)
        yield from found
