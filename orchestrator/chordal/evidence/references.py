"""What is still in use: by live runs, by bundles in the store, by the cache and by promotions."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

import msgspec

from chordal.engine.engine import Engine
from chordal.evidence.sealing import SUPERSEDED, was_at
from chordal.history.event_log import decode_entry
from chordal.history.sealed.bundle import RUNS, Bundle, OtherFormat, archive_path
from chordal.history.sealed.format import VALUES, Damaged, Manifest, ValueLine
from chordal.history.sealed.summary import difference, summary_of
from chordal.history.unreadable import Unreadable, passing_over
from chordal_shared.cache.cache import ENTRIES, read_entry
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.store.marks import marks_by_fleet
from chordal_shared.store.store import Missing, Store

_DIGEST = "sha256:[0-9a-f]{64}"
_BLOB = re.compile(rb'"\$blob\\*":\s*\\*"(%b)' % _DIGEST.encode())
_PAGE = 1000
_ENTRIES = 50


class Kept(NamedTuple):
    """A bundle in the store. `run` is None unless it is the bundle of this ledger's run."""

    path: str
    run: str | None
    workflow: str
    ended: float
    family: str
    refers_to: tuple[str, ...]
    blobs: frozenset[str]


def read_bundles(store: Store, paths: list[str], ledger: Ledger, unreadable: list[str]) -> Iterator[Kept]:
    for path in paths:
        try:
            bundle = Bundle.in_store(store, path)
            manifest = bundle.manifest
            named = (line.digest for line in bundle.lines(VALUES, ValueLine) if not line.value)
            blobs = frozenset(filter(re.compile(_DIGEST).fullmatch, named))
        except Missing:
            continue
        except (Damaged, OtherFormat, Unavailable, OSError):
            unreadable.append(path)
            continue
        run = manifest.run if _is_own(ledger, path, manifest) else None
        family = manifest.first_run or manifest.run
        yield Kept(path, run, manifest.workflow, manifest.ended, family, manifest.refers_to, blobs)


def _is_own(ledger: Ledger, path: str, manifest: Manifest) -> bool:
    """Its summary decides. A run that is being sealed has none yet, so then its place does."""
    place = archive_path(ledger.settings.namespace, manifest.run)
    if path != place and not was_at(path, place):
        return False
    with suppress(Unreadable):
        if summary := summary_of(ledger, manifest.run):
            return difference(ledger, manifest.run, summary, manifest) is None
    return path == place


def bundle_paths(store: Store) -> list[str]:
    return [*store.list(RUNS), *store.list(SUPERSEDED)]


def live_runs(ledger: Ledger) -> Iterator[str]:
    prefix = ledger.keys.run("")
    return (key.decode().removeprefix(prefix) for key in _scan(ledger, ("SCAN",), "MATCH", prefix + "*"))


def live_blobs(engine: Engine, report: Callable[[str], object]) -> set[str]:
    """Anything that looks like a reference counts, since keeping too much does no harm.

    The answer is not complete if a run is reported.
    """
    ledger, keys = engine.ledger, engine.ledger.keys
    hashes = [*_scan(ledger, ("SCAN",), "MATCH", keys.staged("*")), keys.shared, keys.conflicts]
    found = _blobs_in(text for key in hashes for text in _scan(ledger, ("HSCAN", key)))
    for run_id in list(live_runs(ledger)):
        with passing_over(run_id, report):
            found |= _blobs_in(chain(_scan(ledger, ("HSCAN", keys.run(run_id))), _log(ledger, run_id)))
    return found


def live_sources(ledger: Ledger, run_id: str) -> dict[str, str]:
    """The runs that a live run comes from or has taken a result from, each with which of the two."""
    sources = {}
    for entry in _log(ledger, run_id):
        for _, what, _, *detail in decode_entry(entry)[3]:
            if what == "lineage":
                sources[detail[0]["source"]] = "comes from it"
            elif what == "reused":
                sources.setdefault(detail[0]["source"], "took a result from it")
    return sources


def sealed_runs_at(ledger: Ledger, paths: Collection[str]) -> dict[str, str]:
    """By each of the paths that is a sealed run's, that run."""
    runs = islice(_scan(ledger, ("HSCAN", ledger.keys.sealed)), 0, None, 2) if paths else ()
    places = ((archive_path(ledger.settings.namespace, run), run) for run in map(bytes.decode, runs))
    return {path: run for path, run in places if path in paths}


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


def _blobs_in(texts: Iterable[bytes]) -> set[str]:
    return {digest.decode() for text in texts for digest in _BLOB.findall(text)}


def _log(ledger: Ledger, run_id: str) -> Iterator[bytes]:
    key, start = ledger.keys.log(run_id), 0
    while entries := ledger.connection.call("LRANGE", key, start, start + _ENTRIES - 1, binary=True):
        yield from entries
        start += len(entries)


def _scan(ledger: Ledger, command: tuple[object, ...], *options: str) -> Iterator[bytes]:
    cursor = None
    while cursor != b"0":
        cursor, found = ledger.connection.call(*command, cursor or 0, *options, "COUNT", _PAGE, binary=True)
        yield from found
