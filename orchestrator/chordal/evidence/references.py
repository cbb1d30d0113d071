"""What is still in use: by live runs, by bundles in the store, by the cache and by promotions."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import msgspec

from chordal.evidence.packing import bundle_of_packed, place_in_pack
from chordal.evidence.stored_files import refs_of
from chordal.history.sealed.bundle import Bundle, OtherFormat, archive_path, was_at
from chordal.history.sealed.format import VALUES, Damaged, Manifest, ValueLine
from chordal.history.sealed.pack import PACKS, Pack, pack_name
from chordal.history.sealed.summary import difference, readable_summaries, summary_of
from chordal.history.unreadable import Unreadable, passing_over
from chordal_shared.cache.cache import ENTRIES, read_entry
from chordal_shared.errors import Unavailable
from chordal_shared.files.reference import FileRef, refs_in_text
from chordal_shared.ledger import blobs, runs, schedules, summaries
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.events import LineageEvent, ReusedEvent, decode_entries
from chordal_shared.store.store import Corrupt, Missing, Store

_DIGEST = "sha256:[0-9a-f]{64}"
_BLOB = re.compile(rb'"\$blob\\*":\s*\\*"(%b)' % _DIGEST.encode())


class StoredBundle(NamedTuple):
    """A bundle in the store. `run` is None unless it is the bundle of this ledger's run."""

    path: str
    run: str | None
    workflow: str
    ended: float
    family: str
    refers_to: tuple[str, ...]
    blobs: frozenset[str]
    pack: str | None = None
    """The path of the pack that holds it. Its own `path` is then no file's."""
    files: frozenset[FileRef] = frozenset()
    """The stored files and the folders that it refers to, if those were looked for."""


class CachedResult(NamedTuple):
    """An entry of the cache. `run` made it, and is None if it cannot be read."""

    path: str
    run: str | None
    files: list[FileRef]


def read_bundles(
    store: Store, paths: list[str], ledger: Ledger, unreadable: list[str], *, with_files: bool
) -> Iterator[StoredBundle]:
    """Yields what each bundle refers to, and lists in `unreadable` those that cannot be read."""
    for path in paths:
        try:
            if path.startswith(f"{PACKS}/"):
                yield from _read_pack(Pack(store, path), ledger, with_files=with_files)
            else:
                bundle = Bundle.in_store(store, path)
                yield _stored(bundle, is_own=_is_own(ledger, path, bundle.manifest), with_files=with_files)
        except Missing:
            continue
        except (Damaged, OtherFormat, Unreadable, Unavailable, OSError):
            unreadable.append(path)


def _stored(bundle: Bundle, *, is_own: bool, with_files: bool) -> StoredBundle:
    manifest = bundle.manifest
    named = (line.digest for line in bundle.lines(VALUES, ValueLine) if not line.value)
    digests = frozenset(filter(re.compile(_DIGEST).fullmatch, named))
    run, family = manifest.run if is_own else None, manifest.first_run or manifest.run
    files = frozenset(
        ref for ref in (refs_of(bundle) if with_files else ()) if ref.place is None or ref.folder
    )
    return StoredBundle(
        bundle.where, run, manifest.workflow, manifest.ended, family, manifest.refers_to, digests, files=files
    )


def _read_pack(pack: Pack, ledger: Ledger, *, with_files: bool) -> Iterator[StoredBundle]:
    found = readable_summaries(ledger, [entry.run for entry in pack.entries])
    for entry in pack.entries:
        is_here = entry.run not in found or found[entry.run].pack == pack_name(pack.path)
        is_own = is_here and pack.namespace == ledger.settings.namespace
        if entry.may_refer:
            bundle = bundle_of_packed(pack.view(entry.run))
            yield _stored(bundle, is_own=is_own, with_files=with_files)._replace(pack=pack.path)
        else:
            place, run = place_in_pack(pack.path, entry.run), entry.run if is_own else None
            yield StoredBundle(place, run, entry.workflow, entry.ended, entry.run, (), frozenset(), pack.path)


def _is_own(ledger: Ledger, path: str, manifest: Manifest) -> bool:
    """Whether it is the bundle of this ledger's run: by its summary or, until there is one, by its path."""
    usual = archive_path(ledger.settings.namespace, manifest.run)
    if path != usual and not was_at(path, usual):
        return False
    with suppress(Unreadable):
        if summary := summary_of(ledger, manifest.run):
            return difference(ledger, manifest.run, summary, manifest) is None
    return path == usual


def live_blobs(ledger: Ledger, report: Callable[[str], object]) -> set[str]:
    """Returns the large values that Redis refers to. The answer is not complete if a run is reported.

    It searches the text and decodes nothing, so a record that cannot be read still protects its values. What
    only looks like a reference counts too, since keeping too much does no harm.
    """
    found = _blobs_in(blobs.texts_outside_runs(ledger))
    for run_id in list(runs.live_ids(ledger)):
        with passing_over(run_id, report):
            records = (text for _, text in runs.all_fields(ledger, run_id))
            found |= _blobs_in(chain(records, runs.log(ledger, run_id)))
    return found


def live_files(ledger: Ledger, store: Store, report: Callable[[str], object]) -> set[FileRef]:
    """Returns the files that Redis refers to, as `live_blobs` does for large values."""
    found: set[FileRef] = set()

    def add(texts: Iterable[bytes]) -> None:
        digests = set()
        for text in texts:
            found.update(refs_in_text(text))
            digests |= _blobs_in([text])
        for digest in digests:
            with suppress(Missing):  # It is in Redis.
                found.update(refs_in_text(store.get_blob(digest)))

    try:
        add(chain(blobs.texts_outside_runs(ledger), schedules.read_all(ledger).values()))
        for run_id in list(runs.live_ids(ledger)):
            with passing_over(run_id, report):
                add(text for _, text in runs.all_fields(ledger, run_id))
                add(blobs.texts_of(ledger, run_id))
    except (msgspec.DecodeError, UnicodeError, Corrupt) as error:
        report(f"a value that is in use cannot be read: {error}")
    return found


def live_sources(ledger: Ledger, run_id: str) -> dict[str, str]:
    """The runs that a live run comes from or has taken a result from, each with which of the two."""
    sources = {}
    for entry in enumerate(runs.log(ledger, run_id)):
        for event in decode_entries([entry]):
            if event.event == LineageEvent.NAME:
                sources[event.decode(LineageEvent).source] = "comes from it"
            elif event.event == ReusedEvent.NAME and (source := event.decode(ReusedEvent).source):
                sources.setdefault(source, "took a result from it")
    return sources


def sealed_runs_at(ledger: Ledger, paths: Collection[str]) -> dict[str, str]:
    """Returns those of the paths that are a sealed run's, each with that run."""
    ids = summaries.run_ids(ledger) if paths else ()
    return {path: run for run in ids if (path := archive_path(ledger.settings.namespace, run)) in paths}


def cache_entries(store: Store) -> Iterator[CachedResult]:
    for path in store.list(ENTRIES):
        with suppress(Missing):
            try:
                entry = read_entry(store.read(path))
                files = [ref for text in entry.outputs.values() for ref in refs_in_text(bytes(text))]
            except (msgspec.DecodeError, UnicodeError):
                yield CachedResult(path, None, [])
            else:
                yield CachedResult(path, entry.run, files)


def _blobs_in(texts: Iterable[bytes]) -> set[str]:
    return {digest.decode() for text in texts for digest in _BLOB.findall(text)}
