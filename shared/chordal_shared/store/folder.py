"""A store in a folder. It avoids fsspec, which is slow to import and does not sync what it writes."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial-"


class Folder:
    failures: tuple[type[Exception], ...] = (OSError,)

    def __init__(self, root: str) -> None:
        self._root = Path(os.path.abspath(os.path.expanduser(root)))

    @contextmanager
    def open_write(self, path: str, *, replace: bool) -> Iterator[BinaryIO]:
        target = self._root / path
        make_private_folder(target.parent)
        descriptor, partial = tempfile.mkstemp(prefix=PARTIAL, dir=target.parent)
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                sync_file(descriptor)
            (os.replace if replace else _link)(partial, target)
        finally:
            Path(partial).unlink(missing_ok=True)
        # Another writer may have made one of these folders and not synced it yet.
        for folder in Path(path).parents:
            sync_folder(self._root / folder)

    def open_read(self, path: str) -> BinaryIO:
        return open(self._root / path, "rb")

    def exists(self, path: str) -> bool:
        try:
            (self._root / path).stat()
        except FileNotFoundError:
            return False
        return True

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

    def modified(self, path: str) -> float:
        return (self._root / path).stat().st_mtime


def _link(partial: str, target: Path) -> None:
    """Gives a whole file its name, unless another has it."""
    try:
        os.link(partial, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        raise OSError(
            f"its file system has no hard links ({error.strerror}), as is so of Azure Files over SMB and of "
            "most mounted buckets; use an NFS share, or the bucket's own URL"
        ) from None


def make_private_folder(folder: Path) -> None:
    """Make the folder and its missing parents, durably, for their owner alone."""
    make_folder(folder, 0o700)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        with suppress(FileExistsError):
            missing.mkdir(mode=mode)
        sync_folder(missing.parent)


def sync_folder(folder: Path) -> None:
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
