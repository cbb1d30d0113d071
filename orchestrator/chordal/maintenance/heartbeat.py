"""The files by which `chordal health` tells whether this host's workers and reconcilers are at work.

A process locks its file for life, and keeps moving the file's time into the future while it does its job.
"""

import fcntl
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from chordal.witness.locks import KeptFile, is_locked
from chordal.witness.survivors import host_name
from chordal_shared.errors import Unavailable
from chordal_shared.settings import Settings

_SHORTEST_LIFE = 3.0


class ProcessHealth(NamedTuple):
    role: str
    pid: int
    healthy: bool


class Heartbeat:
    def __init__(self, settings: Settings, role: str) -> None:
        self._life = max(settings.lease, _SHORTEST_LIFE)
        self._until = 0.0
        folder = _folder(settings)
        _remove_abandoned(folder)
        # Containers may have the same host name and the same process id.
        name = f"{_prefix(settings)}{role}@{os.getpid()}@{secrets.token_hex(4)}"
        self._file = KeptFile(folder / name, self._fill)

    def beat(self) -> None:
        self._until = time.time() + self._life
        if self._file.is_in_place():
            with suppress(OSError):
                os.utime(self._file.fd, (self._until, self._until))

    def _fill(self, fd: int) -> None:
        # Unlike flock's, this lock is not inherited by the slots that a worker forks.
        fcntl.lockf(fd, fcntl.LOCK_EX)
        os.utime(fd, (self._until, self._until))


def read_heartbeats(settings: Settings) -> list[ProcessHealth]:
    """One for each living process. Never call it from one of them: closing a file drops one's own lock."""
    folder, prefix, found = _folder(settings), _prefix(settings), []
    try:
        names = sorted(name for name in os.listdir(folder) if name.startswith(prefix))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Unavailable(f"CHORDAL_WITNESS: cannot read {folder}: {error.strerror}") from None
    for name in names:
        with suppress(FileNotFoundError):
            if _is_locked(folder / name):
                role, pid, *_ = name.removeprefix(prefix).split("@")
                found.append(ProcessHealth(role, int(pid), (folder / name).stat().st_mtime > time.time()))
    return found


def _folder(settings: Settings) -> Path:
    return Path(settings.witness, "health")


def _prefix(settings: Settings) -> str:
    return f"{host_name()}@{settings.namespace}@"


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob("[!.]*"):
        with suppress(OSError):
            if not _is_locked(path):
                path.unlink()


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        return is_locked(file.fileno(), fcntl.lockf)
