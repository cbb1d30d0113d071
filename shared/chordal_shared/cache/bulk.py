"""Looks up one node's results for many sets of inputs.

It gives a hit only where `Cache.look_up` would give the same one. It never reads much for one entry, so it
passes over those that would take long to check, and it explains no miss.
"""

from collections.abc import Sequence
from typing import Any

from chordal_shared.cache import files
from chordal_shared.cache.cache import CacheEntry, entry_path, intact_entry, name_in_its_stead
from chordal_shared.cache.keys import CacheKey, KeyMaker
from chordal_shared.files import streams
from chordal_shared.files.locations import is_url
from chordal_shared.files.reference import FileRef, refs_in
from chordal_shared.model.cache_hits import CacheHit
from chordal_shared.store.files import FileStore

_LARGEST_ENTRY = 64 * 1024


def find_all(stored: FileStore, maker: KeyMaker, inputs: Sequence[dict[str, Any]]) -> list[CacheHit | None]:
    """`maker` must work `quickly`. Raises `Unavailable` or `FileError` if the store fails."""

    def find(values: dict[str, Any]) -> CacheHit | None:
        try:
            # A key covers only a file's content, and anybody may write a digest.
            if all(map(stored.is_genuine, refs_in(values))):
                return _find(stored, maker.key_of(values), values)
        except (files.TooSlow, OSError):
            pass
        return None

    return streams.for_each(find, inputs, waits=not stored.store.is_local)


def _find(stored: FileStore, key: CacheKey, inputs: dict[str, Any]) -> CacheHit | None:
    entry = _read(stored, name := key.digest)
    if entry and (other := name_in_its_stead(entry, name, inputs)):
        entry = _read(stored, other)
    if entry is None or not _is_current(stored, entry):
        return None
    return CacheHit(entry.outputs, entry.run, name, key.parts, entry.facts)


def _read(stored: FileStore, name: str) -> CacheEntry | None:
    text = stored.store.read_start(entry_path(name), _LARGEST_ENTRY)
    return intact_entry(text, name) if text else None


def _is_current(stored: FileStore, entry: CacheEntry) -> bool:
    """Whether all that the step wrote is as it left it."""
    for path, digest in entry.files.items():
        if files.digest_at(path, quickly=True) != digest:
            return False
    return not entry.artifacts and all(_is_there(stored, ref) for ref in entry.refs)


def _is_there(stored: FileStore, ref: FileRef) -> bool:
    if ref.place is None:
        return not ref.folder and stored.seems_whole(ref)
    return not is_url(ref.place) and files.digest_at(ref.place, quickly=True) == ref.digest
