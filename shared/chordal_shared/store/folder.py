"""A store in a folder. It avoids fsspec, which is slow to import and does not sync what it writes."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from chordal_shared.files import streams
from chordal_shared.store.uploads import Upload

PARTIAL = ".partial-"


class Folder:
    failures: tuple[type[Exception], ...] = (OSError,)

    def __init__(self, root: str) -> None:
        self._root = Path(os.path.abspath(os.path.expanduser(root)))
        self._synced: set[str] = set()

    @contextmanager
    def open_write(self, path: str, *, replace: bool) -> Iterator[BinaryIO]:
        target = self._root / path
        make_private_folder(target.parent)
        with _draft_in(str(target.parent)) as (file, name):
            yield file
            file.flush()
            sync_file(file.fileno())
            (_name if replace else _link)(name, str(target))
        # Another writer may have made one of these folders and not synced it yet.
        for folder in Path(path).parents:
            sync_folder(self._root / folder)

    def write_unsynced(self, path: str, data: bytes) -> None:
        target = f"{self._root}/{path}"
        if not os.path.isdir(parent := os.path.dirname(target)):
            make_private_folder(Path(parent))
        with _draft_in(parent) as (draft, name):
            draft.write(data)
            draft.flush()
            _name(name, target)

    def read_start(self, path: str, size: int) -> bytes:
        descriptor = os.open(f"{self._root}/{path}", os.O_RDONLY)
        try:
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)

    def open_read(self, path: str) -> BinaryIO:
        return open(self._root / path, "rb")

    open_stream = open_read

    def put_file(self, path: str, source: str, check: Callable[[], None], *, move: bool) -> None:
        target = os.path.join(self._root, path)
        parent = os.path.dirname(target)
        if parent not in self._synced or not os.path.isdir(parent):
            make_private_folder(Path(parent))
            for folder in Path(path).parents[1:]:
                sync_folder(self._root / folder)
            self._synced.add(parent)
        with open(source, "rb", buffering=0) as original:
            if move and (found := os.fstat(original.fileno())).st_dev == os.stat(parent).st_dev:
                check()
                os.utime(original.fileno())
                sync_file(original.fileno())
                with suppress(OSError):  # Two mounts of one device cannot share a link either.
                    _name(os.path.realpath(source), target)
                    return sync_folder(parent)
                os.utime(original.fileno(), ns=(found.st_atime_ns, found.st_mtime_ns))  # For `check`.
            with _draft_in(parent) as (draft, name):
                shutil.copyfileobj(original, draft, streams.CHUNK)
                draft.flush()
                check()
                sync_file(draft.fileno())
                _name(name, target)
        sync_folder(parent)

    def get_file(self, path: str, target: str) -> streams.Content:
        return streams.copy_file(os.path.join(self._root, path), target)

    def exists(self, path: str) -> bool:
        try:
            os.stat(f"{self._root}/{path}")
        except FileNotFoundError:
            return False
        return True

    def size(self, path: str) -> int:
        return os.stat(f"{self._root}/{path}").st_size

    def find(self, path: str) -> Iterator[str]:
        for folder, _, names in os.walk(self._root / path, onerror=_raise_unless_missing):
            relative = Path(folder).relative_to(self._root)
            yield from (str(relative / name) for name in names)

    def delete(self, path: str) -> None:
        target = self._root / path
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target, onerror=lambda _call, _path, failure: _raise_unless_missing(failure[1]))
        else:
            target.unlink()

    def uploads(self, path: str) -> list[Upload]:
        return []

    def modified(self, path: str) -> float:
        return (self._root / path).stat().st_mtime


@contextmanager
def _draft_in(folder: str) -> Iterator[tuple[BinaryIO, str]]:
    """A new file and a path to it. On Linux it has no name, so a writer that is killed leaves nothing."""
    try:
        descriptor = os.open(folder, getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, 0o600)
        name, is_named = f"/proc/self/fd/{descriptor}", False
    except OSError:
        (descriptor, name), is_named = tempfile.mkstemp(prefix=PARTIAL, dir=folder), True
    try:
        with open(descriptor, "wb") as file:
            yield file, name
    finally:
        if is_named:
            Path(name).unlink(missing_ok=True)


def _name(source: str, target: str) -> None:
    """Gives a whole file a name, in the place of any file that has it. Only a draft loses its old one."""
    if os.path.dirname(source) == os.path.dirname(target):
        return os.replace(source, target)
    try:
        _link(source, target)
    except FileExistsError:
        _link(source, partial := os.path.join(os.path.dirname(target), PARTIAL + os.urandom(8).hex()))
        try:
            os.replace(partial, target)
        except OSError:
            os.unlink(partial)
            raise


def _link(source: str, target: str) -> None:
    """Gives a whole file a further name, unless another has it."""
    folder, name = os.path.split(target)
    # Only with a folder's descriptor does Python have the system follow /proc's link.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.link(source, name, dst_dir_fd=descriptor)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        raise OSError(
            f"its file system has no hard links ({error.strerror}), as is so of Azure Files over SMB and of "
            "most mounted buckets; use an NFS share, or the bucket's own URL"
        ) from None
    finally:
        os.close(descriptor)


def make_private_folder(folder: Path) -> None:
    """Make the folder and its missing parents, durably, for their owner alone."""
    make_folder(folder, 0o700)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        with suppress(FileExistsError):
            missing.mkdir(mode=mode)
        sync_folder(missing.parent)


def sync_folder(folder: Path | str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS fsync stops at the drive's cache. Network volumes there have nothing stronger.
    if flush_drive := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, flush_drive)


def _raise_unless_missing(error: BaseException) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
