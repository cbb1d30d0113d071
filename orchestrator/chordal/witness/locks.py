"""Lock files: proving that a folder can hold them, and keeping one in place for the life of a process."""

import fcntl
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

log = logging.getLogger("chordal.witness")

_KEEP_EVERY = 0.5
_LOCAL_DISKS = (
    *("apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs"),
    *("jfs", "overlay", "ramfs", "tmpfs", "ufs", "xfs", "zfs"),
)


def prove_locks(folder: Path) -> None:
    """Raises `OSError` unless a file can be written in the folder, and a lock on it keeps others out."""
    path = folder / f".proof-{secrets.token_hex(8)}"
    try:
        with path.open("xb", 0) as holder, path.open("rb", 0) as other:
            holder.write(b"\0")
            fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
                raise OSError("its file system grants a lock that is already held")
    finally:
        with suppress(OSError):
            path.unlink()


def is_on_local_disk(folder: Path) -> bool:
    """Whether the folder is on a kind of file system that only one running kernel can have mounted."""
    import psutil

    try:
        mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    except OSError:
        return False
    folder = folder.resolve()
    return next((mounts[path] for path in (folder, *folder.parents) if path in mounts), "") in _LOCAL_DISKS


def is_locked(fd: int, lock: Callable[[int, int], object] | None = None) -> bool:
    """Whether another holds the file. A lock that cannot be tested counts as held."""
    try:
        # Shared, so that two who look do not take each other for the holder.
        (lock or fcntl.flock)(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def make_folder(folder: Path) -> None:
    """Makes the folder and its parent, for this user alone."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    require_own(folder)


def require_own(folder: Path) -> None:
    """Raises `OSError` if another user could swap the folder's files."""
    if {folder.parent.stat().st_uid, folder.stat().st_uid} - {0, os.getuid()} and os.getuid() != 0:
        raise PermissionError(f"{folder} belongs to another user")


class KeptFile:
    """A file that is made again whenever it is missing, as after a cleaning or once a full disk has room.

    `fill` locks and writes each new file, given its descriptor, before the file gets its name.
    """

    def __init__(self, path: Path, fill: Callable[[int], None]) -> None:
        self._path, self._fill = path, fill
        self.fd = os.open(os.devnull, os.O_RDWR)
        """Keeps its number when the file is made again."""
        self._failing = False
        self._keep()
        threading.Thread(target=self._keep_for_life, name="lock-file", daemon=True).start()

    def _keep(self) -> None:
        """Makes the file if need be. A failure is logged once, and is no reason to stop working."""
        try:
            if not self.is_in_place():
                self._make()
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("CHORDAL_WITNESS: cannot keep %s, and will keep trying: %s", self._path, error)
            self._failing = True

    def _keep_for_life(self) -> None:
        while True:
            time.sleep(_KEEP_EVERY)
            self._keep()

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), self._path.stat())
        except OSError:
            return False

    def _make(self) -> None:
        make_folder(self._path.parent)
        draft = self._path.with_name(f".{self._path.name}")
        new = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)  # NFS locks only a writable file.
        os.dup2(new, self.fd, os.get_inheritable(self.fd))
        os.close(new)
        try:
            self._fill(self.fd)
            draft.rename(self._path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
