"""Temporary folders that a kill does not leave behind for good.

Each is locked by the process that made it. So one of this host's that is not locked has been abandoned, and
the next process to make a folder beside it removes it.
"""

import atexit
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PREFIX = f"chordal-{hashlib.sha256(os.fsencode(os.uname().nodename)).hexdigest()[:12]}-"
"""It names the host, since a network file system may not show one host the locks of another."""
_OWN_NAME = re.compile(rf"\.?{_PREFIX}\w{{8}}")
_roots: dict[tuple[int, str], str] = {}
_swept: set[tuple[int, str]] = set()
"""Both are by process, and by the folder in which the others are made."""


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """A folder under `TMPDIR`. A process keeps all of its own in one, and so needs only one lock."""
    key = os.getpid(), tempfile.gettempdir()
    if not os.path.isdir(root := _roots.get(key, "")):
        root = _roots[key] = _locked_folder(key[1], _PREFIX)[0]
    return tempfile.TemporaryDirectory(prefix="", dir=root, ignore_cleanup_errors=True)


@atexit.register
def remove_own() -> None:
    """Removes this process's folders under `TMPDIR`."""
    for (pid, _), root in list(_roots.items()):
        if pid == os.getpid():
            _remove(root)


@contextmanager
def drafts_in(folder: "str | os.PathLike[str]") -> Iterator[str]:
    """A hidden folder for the block, in which to make what is then renamed into `folder`."""
    path, lock = _locked_folder(os.path.abspath(folder), "." + _PREFIX)
    try:
        yield path
    finally:
        try:
            _remove(path)
        finally:
            os.close(lock)


def is_in_scratch(path: str) -> bool:
    """Whether the path is in a `scratch_folder`, so that it will not last."""
    return re.search(r"/chordal-[0-9a-f]{12}-\w{8}/", path + "/") is not None and "://" not in path


def remove_abandoned(folder: str | None = None) -> None:
    """Removes what this user's killed processes have left in a folder, which is `TMPDIR` if None."""
    with suppress(OSError):
        folder = folder or tempfile.gettempdir()
        for name in filter(_OWN_NAME.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                lock = _open(path := os.path.join(folder, name))
                try:
                    if os.fstat(lock).st_uid == os.getuid():
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        _remove(path)
                finally:
                    os.close(lock)


def _locked_folder(parent: str, prefix: str) -> tuple[str, int]:
    if (key := (os.getpid(), parent)) not in _swept:
        _swept.add(key)
        remove_abandoned(parent)
    while True:
        path = tempfile.mkdtemp(prefix=prefix, dir=parent)
        # Until it is locked, another process may take it for abandoned.
        with suppress(FileNotFoundError):
            lock = _open(path)
            with suppress(OSError):  # Where nothing can be locked, nothing is removed either.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.isdir(path):
                return path, lock
            os.close(lock)


def _open(folder: str) -> int:
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _remove(root: str) -> None:
    for folder, inner, _ in os.walk(root):
        for path in (os.path.join(folder, name) for name in inner):
            if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(root, ignore_errors=True)
