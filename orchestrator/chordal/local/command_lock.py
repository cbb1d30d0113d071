"""Tells a command that is still running from one that has gone, by a lock that it holds on a file."""

import os
from functools import cached_property
from pathlib import Path

from chordal.local.folders import lock_folder
from chordal.local.server_watcher import try_lock
from chordal_shared.store.folder import make_private_folder


class CommandLock:
    """One command's lock, under the name of its local workers. An inherited `descriptor` holds it already."""

    def __init__(self, home: str, name: str, descriptor: int | None = None) -> None:
        self._home, self._name = Path(home), name
        self.descriptor = descriptor

    @cached_property
    def _path(self) -> Path:
        return lock_folder(self._home) / "commands" / self._name

    def take(self) -> bool:
        """Takes the lock. False if a living command has it."""
        if self.descriptor is None:
            make_private_folder(self._path.parent)
            self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            if not try_lock(self.descriptor):
                self.hand_on()
        return self.descriptor is not None

    def hand_on(self) -> None:
        """Lets go, and leaves the lock to any process that has inherited it."""
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def release(self) -> None:
        if self.descriptor is not None:
            self._path.unlink(missing_ok=True)
        self.hand_on()
