"""Looks up and keeps results. An entry is one file in the store, with a whole result and its checksum."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from chordal_shared import identities
from chordal_shared.cache import files
from chordal_shared.cache.keys import CacheKey, CodeKey, content_of, digest_of, key_of
from chordal_shared.errors import ChordalError
from chordal_shared.files.reference import FileRef, refs_in, refs_in_text
from chordal_shared.model.attempt import Contract, Invocation
from chordal_shared.model.operation_id import stable_id
from chordal_shared.model.plan import Node
from chordal_shared.steps.builtin import LIST_FILES
from chordal_shared.store.files import FileStore
from chordal_shared.store.store import Missing, Store

ENTRIES = "cache/entries"
LATEST = "cache/latest"
"""For each operation, the name of the entry that it kept last, to explain a miss with. For each file that a
node has written, a mark that says so."""
_CLOCK_SLACK = 0.011
"""A file's times come from a clock that may be a tick behind."""
_MOST_FOLDERS = 100
"""Of more, only what their paths have in common is searched for."""


class CacheEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A result, with the run and the operation that made it."""

    run: str
    operation: str
    outputs: dict[str, Raw] = {}
    files: dict[str, str] = {}
    artifacts: dict[str, str | None] = {}
    """With `files`, what the step wrote. It must still be there."""
    facts: dict[str, Any] = {}
    key: CacheKey | None = None
    places: str | None = None
    """The digest of where its input files lay, if the result depends on that. Its key does not say."""

    @property
    def refs(self) -> list[FileRef]:
        """The files among its outputs."""
        return [ref for text in self.outputs.values() for ref in refs_in_text(bytes(text))]


class _Envelope(msgspec.Struct, frozen=True):
    """An entry as it is stored. `digest` covers its name too, so it cannot pass for another entry."""

    digest: str
    entry: Raw


_decode_envelope = msgspec.json.Decoder(_Envelope).decode
_decode_entry = msgspec.json.Decoder(CacheEntry).decode


class CacheLookup(msgspec.Struct, frozen=True):
    """A hit if it has an `entry`. Otherwise `why` explains the miss."""

    why: str
    key: CacheKey | None = None
    """None if the result cannot be cached."""
    entry: CacheEntry | None = None


class StateBefore:
    """How things stood when a step was about to run."""

    def __init__(self, key: CacheKey) -> None:
        self.key, self.time = key, time.time()
        self.modified = {path: _modified(path) for path in key.files}


class Cache:
    """The entries in one store. With no store, every look-up is a miss."""

    def __init__(self, store: Store | None) -> None:
        self._store = store

    def look_up(self, invocation: Invocation, code: Callable[[], CodeKey]) -> CacheLookup:
        if why := why_never_cached(invocation.node, invocation.contract):
            return CacheLookup(why)
        if self._store is None:
            return CacheLookup("the fleet has no store to keep a cache in")
        try:
            key = key_of(invocation, code())
        except Exception as error:  # Each filesystem raises errors of its own.
            return CacheLookup(f"what it depends on could not be read: {error}")
        if invocation.no_cache:
            return CacheLookup("it was asked to run whatever the cache holds", key)
        try:
            return self._find(self._store, invocation, key)
        except Exception as error:
            return CacheLookup(f"the cache could not be read: {error}", key)

    def keep(
        self,
        invocation: Invocation,
        before: StateBefore,
        after: CacheKey,
        entry: CacheEntry,
        *,
        by_position: bool,
        by_place: bool,
    ) -> str | None:
        """Stores a result, or returns why not. `after` is its key now that the step has run."""
        assert self._store is not None
        key, written = before.key, self._written(self._store, invocation, before, after, entry)
        changed = {path for path, _ in key.files.items() ^ after.files.items()}
        if changed - written.keys() or {**after.parts, "files": ""} != {**key.parts, "files": ""}:
            return f"{after.changes_since(key)} while the step ran"
        outgoing = (name for name, direction in invocation.node.artifacts if direction != "in")
        artifacts = {name: content_of(invocation.graph.artifacts[name]) for name in outgoing}
        places = _places_of(invocation.inputs) if by_place or _names_a_place(entry, invocation) else None
        entry = replace(entry, files=written, artifacts=artifacts, key=after, places=places)
        text = msgspec.json.encode(entry)
        name = _positioned(after, invocation) if by_position else after.digest
        # Like files in other folders share the key's own name, under which a look-up learns of the other.
        for each in (_placed(name, places), name) if places else (name,):
            envelope = _Envelope(_checksum(each, text), Raw(text))
            self._store.write_unsynced(entry_path(each), msgspec.json.encode(envelope))
        self._store.write_unsynced(_latest_path(invocation), msgspec.json.encode(name))
        return None

    def _written(
        self, store: Store, invocation: Invocation, before: StateBefore, after: CacheKey, entry: CacheEntry
    ) -> dict[str, str]:
        """The files that the step wrote.

        A file that it was given and that has changed may have been edited by somebody else. It counts as the
        step's own only if the node has been seen to make it, or to write it again as it was.
        """
        returned = set(files.texts_in([msgspec.json.decode(text) for text in entry.outputs.values()]))
        new = list(returned - before.key.files.keys())
        written = files.digests_of(new, changed_since=before.time - _CLOCK_SLACK)
        for path, digest in after.files.items():
            if path in before.key.files and digest != before.key.files[path]:
                with suppress(Missing):
                    store.read(_written_path(invocation, path))
                    written[path] = digest
            elif path in before.key.files and _modified(path) != before.modified[path]:
                written[path] = digest
        for path in written.keys() & after.files.keys():
            store.write(_written_path(invocation, path), b"true")
        return written

    def _find(self, store: Store, invocation: Invocation, key: CacheKey) -> CacheLookup:
        for name in (key.digest, _positioned(key, invocation)):
            with suppress(Missing):
                entry = intact_entry(store.read(entry_path(name)), name)
                if entry and (other := name_in_its_stead(entry, name, invocation.inputs)):
                    try:
                        entry = intact_entry(store.read(entry_path(other)), other)
                    except Missing:
                        return CacheLookup("its result depends on where its files lie, which changed", key)
                return _checked(store, entry, invocation, key)
        with suppress(ChordalError, msgspec.DecodeError):
            name = msgspec.json.decode(store.read(_latest_path(invocation)), type=str)
            if earlier := read_entry(store.read(entry_path(name))).key:
                return CacheLookup(key.changes_since(earlier), key)
        return CacheLookup("the cache has no result of it", key)


def read_entry(text: bytes) -> CacheEntry:
    """Decodes an entry without checking it. Raises `msgspec.DecodeError`."""
    return _decode_entry(_decode_envelope(text).entry)


def intact_entry(text: bytes, name: str) -> CacheEntry | None:
    """Decodes the entry that is stored under this name. None if it does not match its checksum."""
    try:
        envelope = _decode_envelope(text)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return (
        _decode_entry(envelope.entry) if envelope.digest == _checksum(name, bytes(envelope.entry)) else None
    )


def name_in_its_stead(entry: CacheEntry, name: str, inputs: dict[str, Any]) -> str | None:
    """The name to look under, if the entry under this one holds only for files that lie elsewhere."""
    if entry.places is None or entry.places == (places := _places_of(inputs)):
        return None
    return _placed(name, places)


def entry_path(name: str) -> str:
    return _path(ENTRIES, name)


def why_never_cached(node: Node, contract: Contract) -> str | None:
    if contract.guarded or node.compensators or _changes_a_remote(node):
        return "the step has an effect to account for, so it is never cached"
    return "a listing is always made afresh" if node.impl == LIST_FILES else None


def _changes_a_remote(node: Node) -> bool:
    """A PUT is safe to repeat, but not to leave out: another may have come between."""
    return node.impl == "chordal.http" and node.config.get("method", "").upper() in ("PUT", "DELETE")


def _checked(store: Store, entry: CacheEntry | None, invocation: Invocation, key: CacheKey) -> CacheLookup:
    if entry is None:
        return CacheLookup("its entry is damaged", key)
    changed = [path for path, digest in entry.files.items() if files.digest_at(path) != digest]
    declared = invocation.graph.artifacts
    changed += [name for name, digest in entry.artifacts.items() if content_of(declared[name]) != digest]
    stored = FileStore(store)
    changed += sorted(ref.name for ref in stored.spoiled(entry.refs) if stored.is_genuine(ref))
    if changed:
        return CacheLookup(f"{changed[0]}, which the step wrote, has changed or gone", key)
    return CacheLookup("hit", key, entry)


def _checksum(name: str, entry: bytes) -> str:
    return identities.digest(name.encode() + entry)


def _positioned(key: CacheKey, invocation: Invocation) -> str:
    """Names the entry of a step that asked where in the workflow it is."""
    return digest_of((key.digest, stable_id(invocation.operation)))


def _placed(name: str, places: str) -> str:
    return digest_of((name, "places", places))


def _places_of(inputs: dict[str, Any]) -> str:
    return digest_of([ref.place for ref in refs_in(inputs)])


def _names_a_place(entry: CacheEntry, invocation: Invocation) -> bool:
    """Whether the outputs mention the folder of an input file that is outside the store."""
    folders = {os.path.dirname(ref.place) for ref in refs_in(invocation.inputs) if ref.place}
    if len(folders) > _MOST_FOLDERS:
        folders = {os.path.commonprefix(list(folders))}  # noqa: RUF071 - `commonpath` would spoil a URL.
    sought = [msgspec.json.encode(folder)[1:-1] for folder in folders]
    return any(one in text for text in map(bytes, entry.outputs.values()) for one in sought)


def _latest_path(invocation: Invocation) -> str:
    return _path(LATEST, digest_of((invocation.graph.id, stable_id(invocation.operation))))


def _written_path(invocation: Invocation, path: str) -> str:
    return _path(LATEST, digest_of((invocation.graph.id, invocation.node.id, path)))


def _modified(path: str) -> int | None:
    found = files.status_of(path)
    return found.st_mtime_ns if found else None


def _path(folder: str, digest: str) -> str:
    name = digest.partition(":")[2]
    return f"{folder}/{name[:2]}/{name}.json"
