"""Remembers, for all of a user's processes on a host, the digest that each file had when it was last read.

It only saves work, so a failure to read or write it is the same as not knowing.
"""

import os
import stat
import tempfile
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import sqlite3

_MOST = 1_000_000
_open: dict[int, tuple[threading.Lock, list["sqlite3.Connection"]]] = {}
"""By process. A child must neither use nor close what it inherits."""


def host_folder(*, make: bool = True) -> str:
    """Where this user's processes keep what they know of files. Raises `OSError` if it is another's."""
    folder = os.path.join(tempfile.gettempdir(), f"chordal-files-{os.getuid()}")
    if make and not os.path.lexists(folder):
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"{folder} is not this user's own folder; remove it, or set TMPDIR")
    return folder


def recall(place: str, version: str) -> str | None:
    rows = _execute("SELECT digest FROM digests WHERE place = ? AND version = ?", os.fsencode(place), version)
    return rows[0][0] if rows else None


def remember(place: str, version: str, digest: str) -> None:
    _execute("REPLACE INTO digests VALUES (?, ?, ?)", os.fsencode(place), version, digest)


def _execute(statement: str, *parameters: str | bytes) -> list[tuple[str]]:
    import sqlite3

    lock, connections = _open.setdefault(os.getpid(), (threading.Lock(), []))
    with lock, suppress(sqlite3.Error, OSError):
        if not connections:
            connections.append(_connect())
        return connections[0].execute(statement, parameters).fetchall()
    return []


def _connect() -> "sqlite3.Connection":
    import sqlite3

    path = os.path.join(host_folder(), "digests.sqlite")
    connection = sqlite3.connect(path, timeout=1, isolation_level=None, check_same_thread=False)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
        "CREATE TABLE IF NOT EXISTS digests (place BLOB PRIMARY KEY, version TEXT, digest TEXT);"
        f"DELETE FROM digests WHERE rowid < (SELECT max(rowid) FROM digests) - {_MOST};"
    )
    return connection
