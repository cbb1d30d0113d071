"""Works out which of the store's files a pass of retention must keep."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from chordal.evidence.references import StoredBundle
from chordal.evidence.stored_files import genuine_among
from chordal_shared.errors import Refused
from chordal_shared.files.reference import FileError, FileRef
from chordal_shared.store.files import FILES, KEY_PATH, FileStore, file_path
from chordal_shared.store.store import Store, is_blob


class FileSweep:
    """`paths` are the files that the store had when the pass began. No later one is touched."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.paths = frozenset(filter(is_blob, store.list(FILES)))
        self._cached: set[FileRef] = set()
        self._uncached: set[FileRef] = set()
        self._paths_in = cache(FileStore(store).paths_of)

    def note_cached(self, files: Iterable[FileRef], *, is_kept: bool) -> None:
        """Takes in the files of a cache entry, which has been kept or has just been removed."""
        (self._cached if is_kept else self._uncached).update(files)

    def paths_of(self, bundles: Iterable[StoredBundle]) -> set[str]:
        """What the store has for the bundles, as far as that can be told."""
        return self._paths_of({ref for stored in bundles for ref in stored.files}, lambda _: None)

    def needed(
        self, live: set[FileRef], bundles: Iterable[StoredBundle], idle: bool, report: Callable[[str], object]
    ) -> set[str]:
        """The answer is not complete if anything is reported.

        Unless the fleet is `idle`, a step may have just been given the files of an entry that has gone since.
        """
        refs = live.union(self._cached, () if idle else self._uncached, *(stored.files for stored in bundles))
        return self._paths_of(refs, report) if self.paths else set()

    def _paths_of(self, refs: set[FileRef], report: Callable[[str], object]) -> set[str]:
        """What only looks like a file is kept too, but what only looks like a folder is not opened."""
        found, folders = set[str](), [ref for ref in refs if ref.folder and ref.place is None]
        for ref in (ref for ref in refs if ref.folder or ref.place is None):
            with suppress(Refused):  # It has no real digest.
                found.add(file_path(ref.digest))
        if folders and not self._store.exists(KEY_PATH):
            report(f"{KEY_PATH} has gone from the store")
        for ref in genuine_among(folders, self._store):
            try:
                found.update(self._paths_in(ref))
            except FileError as error:
                report(error.message)
        return found & self.paths
