"""A folder or bucket of one fleet's backups.

    ledger/NAME.rdb     a snapshot of Redis
    ledger/NAME.json    its manifest, which is written last: a backup without one does not count
    store/...           the store's files, which the backups share

NAME is the time at which the backup began, so names sort by age.
"""

import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from chordal_shared.errors import NotFound, Refused
from chordal_shared.settings import mask_url
from chordal_shared.store.store import Missing, Store

_LEDGERS, _FILES = "ledger/", "store/"
_AT_ONCE = 8


class Manifest(msgspec.Struct, frozen=True):
    name: str
    namespace: str
    fleet: str
    database: int
    files: dict[str, float]
    """Each of the store's files, with when it was written. That is 0 for one whose name is its digest."""
    format: int = 1

    @property
    def snapshot(self) -> str:
        return f"{_LEDGERS}{self.name}.rdb"


class Backups:
    def __init__(self, url: str) -> None:
        self.place = Store(url)

    def names(self) -> list[str]:
        """Oldest first."""
        paths = (path.removeprefix(_LEDGERS) for path in self.place.list(_LEDGERS))
        return [path.removesuffix(".json") for path in paths if path.endswith(".json")]

    def read(self, name: str | None = None) -> Manifest:
        """The backup of that name, or the latest."""
        names, shown = self.names(), mask_url(self.place.url)
        if not names or (name and name not in names):
            others = f" called {name!r}; the latest are {', '.join(names[-5:])}" if names else ""
            raise NotFound(f"{shown} has no backup{others}")
        path = f"{_LEDGERS}{name or names[-1]}.json"
        try:
            return msgspec.json.decode(self.place.read(path), type=Manifest)
        except msgspec.DecodeError as error:
            raise Refused(f"{path} in {shown} is damaged: {error}") from None

    def add_files(self, store: Store, known: dict[str, float]) -> tuple[dict[str, float], int]:
        """Copies the files that have changed since `known`. Returns all the files, and how many it copied."""

        def copy_if_changed(path: str) -> float | None:
            with suppress(Missing):  # It has been removed meanwhile.
                written = 0.0 if path.startswith("blobs/") else store.modified(path)
                if known.get(path) != written:
                    _copy(store, path, self.place, _FILES + path)
                return written
            return None

        paths = store.list()
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            times = zip(paths, threads.map(copy_if_changed, paths), strict=True)
            files = {path: written for path, written in times if written is not None}
        return files, sum(known.get(path) != written for path, written in files.items())

    def finish(self, manifest: Manifest) -> None:
        self.place.write(f"{_LEDGERS}{manifest.name}.json", msgspec.json.encode(manifest))

    def prune(self, keep: int) -> list[str]:
        """Removes all but the latest backups, with the files that only they had. Returns their names."""
        names = self.names()
        removed, needed = names[:-keep], set[str]()
        for name in names[-keep:] if removed else ():
            needed.update(self.read(name).files)
        for manifest in map(self.read, removed):
            for path in manifest.files.keys() - needed:
                self.place.delete(_FILES + path)
            needed.update(manifest.files)
            self.place.delete(manifest.snapshot)
            self.place.delete(f"{_LEDGERS}{manifest.name}.json")
        return removed

    def read_file(self, path: str) -> bytes:
        """One of the store's files, as it was backed up."""
        return self.place.read(_FILES + path)

    def restore_files(self, paths: Iterable[str], store: Store) -> None:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(lambda path: _copy(self.place, _FILES + path, store, path), paths))


def _copy(source: Store, path: str, target: Store, target_path: str) -> None:
    with source.open_read(path) as original, target.open_write(target_path) as copy:
        shutil.copyfileobj(original, copy)
