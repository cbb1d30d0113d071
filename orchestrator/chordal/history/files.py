"""The files that a run's operations took and made, and how two sets of files differ."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import Raw

from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import resolve_inputs
from chordal.rules.transaction import Transaction
from chordal_shared.errors import ChordalError, Fault
from chordal_shared.files.reference import FileRef, read_listing, refs_in, refs_in_text
from chordal_shared.identities import digest as digest_of
from chordal_shared.model.records import Operation, blob_digest
from chordal_shared.settings import mask_url

_LONG_LIST = 100


class FileChange(msgspec.Struct, frozen=True, omit_defaults=True):
    """`name` is the file's place if it has one. If it was renamed, `was` is what it was called.

    `folder` is set for a folder that has changed.
    """

    change: Literal["changed", "added", "removed", "renamed"]
    name: str
    digests: tuple[str | None, str | None]
    was: str | None = None
    folder: bool = False

    def __str__(self) -> str:
        if self.change == "renamed":
            return f"{self.was} has been renamed {self.name}"
        return f"{self.name} has {'changed' if self.change == 'changed' else 'been ' + self.change}"


class OperationFiles:
    """Reads through `tx`. A large value that a loop hands to every item is searched once."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._in_blobs: dict[str, list[FileRef]] = {}
        self._in_large_values: dict[int, tuple[Any, list[FileRef]]] = {}

    def inputs(self, ref: OperationRef, op: Operation) -> dict[str, Any]:
        """The operation's inputs, or none if it failed for want of one."""
        with suppress(Fault):
            return resolve_inputs(self._tx, ref, op)
        return {}

    def taken(self, ref: OperationRef, op: Operation) -> list[FileRef]:
        return [file for value in self.inputs(ref, op).values() for file in self.in_value(value)]

    def in_ports(self, ports: Mapping[str, Raw] | None) -> list[FileRef]:
        return [file for stored in (ports or {}).values() for file in self._in_stored(stored)]

    def in_value(self, value: Any) -> list[FileRef]:
        if id(value) in self._in_large_values:
            return self._in_large_values[id(value)][1]
        found = list(refs_in(value))
        if len(found) > _LONG_LIST or (isinstance(value, list | dict) and len(value) > _LONG_LIST):
            self._in_large_values[id(value)] = value, found
        return found

    def _in_stored(self, stored: Raw) -> list[FileRef]:
        if (digest := blob_digest(stored)) is None:
            return refs_in_text(bytes(stored))
        if digest not in self._in_blobs:
            self._in_blobs[digest] = refs_in_text(self._tx.text(stored))
        return self._in_blobs[digest]


class FolderChanges:
    """Finds what has changed inside folders. `read` gives the listing that has a digest."""

    def __init__(self, read: Callable[[str], bytes]) -> None:
        self._read, self._inside = read, cache(self._compare)

    def added_to(self, changes: Sequence[FileChange]) -> list[FileChange]:
        """The changes, with those inside each folder after the folder's own."""
        return list(dict.fromkeys(one for change in changes for one in (change, *self.inside(change))))

    def inside(self, change: FileChange) -> list[FileChange]:
        """Empty if it is no folder, or if one of its listings has not been kept."""
        return self._inside(change) if change.folder else []

    def _compare(self, change: FileChange) -> list[FileChange]:
        with suppress(ChordalError, msgspec.DecodeError):
            return changes_between(*(self._files(change.name, digest or "") for digest in change.digests))
        return []

    def _files(self, folder: str, digest: str) -> list[FileRef]:
        if digest_of(text := self._read(digest)) != digest:
            raise ChordalError(f"the listing of {folder} is damaged")
        members = (member for member in read_listing(text) if member.digest)
        return [FileRef("", f"{folder.rstrip('/')}/{one.path}", one.size, one.digest) for one in members]


def shown_name(file: FileRef) -> str:
    return file.name if file.place is None else mask_url(file.place)


def changes_between(old: Sequence[FileRef], new: Sequence[FileRef]) -> list[FileChange]:
    """A file with the same name and content is the same file, wherever it lies or stands in its list."""
    _, gone, come = _paired(old, new, lambda file: (file.name, file.digest))
    in_place, gone, come = _paired(gone, come, shown_name)
    # A name that several files have, as in a folder for each sample, does not say which one has moved.
    names = Counter(file.name for file in set(old)) | Counter(file.name for file in set(new))
    moved, gone, come = _paired(gone, come, lambda file: file.name if names[file.name] == 1 else file)
    renamed, gone, come = _paired(gone, come, lambda file: file.digest)
    return [
        *(
            FileChange("changed", shown_name(b), (a.digest, b.digest), folder=a.folder and b.folder)
            for a, b in (*in_place, *moved)
        ),
        *(FileChange("renamed", shown_name(b), (a.digest, b.digest), shown_name(a)) for a, b in renamed),
        *(FileChange("added", shown_name(file), (None, file.digest)) for file in come),
        *(FileChange("removed", shown_name(file), (file.digest, None)) for file in gone),
    ]


def _paired(
    old: Sequence[FileRef], new: Sequence[FileRef], key: Callable[[FileRef], object]
) -> tuple[list[tuple[FileRef, FileRef]], list[FileRef], list[FileRef]]:
    """The pairs that have one key, and what is left of each side. Files at one place are paired first."""
    waiting: dict[object, dict[str | None, list[FileRef]]] = defaultdict(lambda: defaultdict(list))
    for file in reversed(old):
        waiting[key(file)][file.place].append(file)
    pairs, later, left = [], [], []
    for file in new:
        if alike := waiting[key(file)].get(file.place):
            pairs.append((alike.pop(), file))
        else:
            later.append(file)
    rest = {name: [file for files in at.values() for file in files] for name, at in waiting.items()}
    for file in later:
        if alike := rest[key(file)]:
            pairs.append((alike.pop(), file))
        else:
            left.append(file)
    return pairs, sorted((file for files in rest.values() for file in files), key=shown_name), left


def summary_of(changes: Sequence[FileChange], most: int = 3) -> str:
    more = f", and {len(changes) - most:,} more" if len(changes) > most else ""
    return ", ".join(map(str, changes[:most])) + more
