"""The files that a host has fetched lately, which its workers share. It holds a bounded number of bytes.

A small file is copied out, and checked as it is. A large one is lent by a hard link. Its modification time
is set to `_UNTOUCHED`, so any write to it shows, even one by root.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from chordal_shared.files import streams
from chordal_shared.files.known_digests import host_folder
from chordal_shared.files.reference import FileRef
from chordal_shared.store.folder import sync_file

LARGE = 16 << 20
_UNTOUCHED = 10**18
_BLOCK = 4096
_TRIMS = 16
"""How often a process looks at the whole cache, in the time that it takes to fill it."""


class FileCache:
    """It only saves work, so a failure to use it is a miss. `name` sets one fleet's apart from another's."""

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self._added = limit

    def fetch(self, ref: FileRef, target: str, download: Callable[[FileRef, str], None]) -> None:
        """Makes the file at `target`, by `download` if it has to."""
        if not self._give(ref, target):
            download(ref, target)
            if ref.size > LARGE:
                self.take(ref, target)
            else:
                self._keep_copy(ref, target)

    def take(self, ref: FileRef, path: str) -> None:
        """Keeps a file by a link. Nobody may write to `path` afterwards, unless `was_written` is asked."""
        with suppress(OSError):
            if ref.size > LARGE:
                os.chmod(path, 0o555 if ref.executable else 0o444)
                os.utime(path, ns=(_UNTOUCHED, _UNTOUCHED))
            if self._make_room(ref.size):
                if ref.size > LARGE:
                    with open(path, "rb") as file:
                        sync_file(file.fileno())  # After a power cut, nothing else would show a hole.
                os.link(os.path.realpath(path), self._path(ref))

    def was_written(self, ref: FileRef, lent: int) -> bool:
        """Whether a large file, open as `lent` since it was fetched, has been changed."""
        return not _is_untouched(ref, os.fstat(lent))

    def clear(self) -> None:
        with suppress(OSError):
            host_folder(make=False)
            self._trim(0)
            os.rmdir(self._folder())

    def _give(self, ref: FileRef, target: str) -> bool:
        with suppress(OSError):
            path = self._path(ref)
            if ref.size > LARGE:
                os.link(path, target)
                if _is_untouched(ref, os.stat(target)):
                    return True
            elif streams.copy_file(path, target).digest == ref.digest:
                os.utime(path)
                if ref.executable:
                    os.chmod(target, 0o755)
                return True
            os.unlink(path)
        with suppress(FileNotFoundError):
            os.unlink(target)
        return False

    def _keep_copy(self, ref: FileRef, path: str) -> None:
        """A copy that is cut short does no harm, as it fails its check."""
        with suppress(OSError):
            if self._make_room(ref.size):
                streams.copy_file(path, self._path(ref))

    def _make_room(self, size: int) -> bool:
        if size > self._limit or not self._limit:
            return False
        self._added += max(size, _BLOCK)
        if self._added > (slack := self._limit // _TRIMS):
            self._added = 0
            self._trim(self._limit - size - slack)
        os.makedirs(self._folder(), 0o700, exist_ok=True)
        return True

    def _trim(self, room: int) -> None:
        """Removes the files that were used longest ago. One that is lent lives on under its other name."""
        entries = []
        with suppress(FileNotFoundError), os.scandir(self._folder()) as listing:
            for entry in listing:
                with suppress(FileNotFoundError):
                    entries.append((entry.stat().st_ctime_ns, max(entry.stat().st_size, _BLOCK), entry.path))
        for _, size, path in sorted(entries, reverse=True):
            if (room := room - size) < 0:
                with suppress(FileNotFoundError):
                    os.unlink(path)

    def _folder(self) -> str:
        return os.path.join(host_folder(), self._name)

    def _path(self, ref: FileRef) -> str:
        return os.path.join(self._folder(), ref.digest.partition(":")[2] + ".x" * ref.executable)


def _is_untouched(ref: FileRef, found: os.stat_result) -> bool:
    return found.st_mtime_ns == _UNTOUCHED and found.st_size == ref.size
