"""Shared memory in which each slot shows its state, so that its worker can watch it without needing its GIL.

The memory has no name, so nothing that happens to a folder or a disk can disturb it. A slot locks its row
with a lock that no child inherits, so the lock is held for exactly as long as the slot lives.
"""

import fcntl
import mmap
import os
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from chordal.engine.dispatch.celery_internals import hand_to_spawned
from chordal.witness.deaths import LockFile
from chordal.witness.processes import Location, mark_as

_ROW = 256
"""Bytes: one that says whether the row is in use, the state, and the slot's name."""
_STATE = struct.Struct("=qddq?d")
_NAME_AT = 1 + _STATE.size
_ROWS_FOR_THE_DEAD = 32


class SlotState(NamedTuple):
    pid: int
    kill_at: float = 0.0
    """On the monotonic clock: when the step is to be killed if it has not stopped. Zero for never."""
    blocking_since: float = 0.0
    """On the monotonic clock: when a step began that others in its batch wait behind. Zero for none."""
    started: int = 0
    """How many steps of the coming commit the slot has begun."""
    busy: bool = False
    stoppable_since: float = 0.0
    """On the monotonic clock: when a step began that may be killed if its run gives it up. Zero for none."""


class SlotTable:
    """One row for each slot of a worker."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.fd = fd
        self._memory = mmap.mmap(fd, 0)

    @classmethod
    def create(cls, slots: int) -> "SlotTable":
        if hasattr(os, "memfd_create"):  # A full disk cannot touch this kind.
            fd = os.memfd_create("chordal-slots")
        else:
            fd, name = tempfile.mkstemp()
            os.unlink(name)
        os.write(fd, bytes(_ROW * (2 * slots + _ROWS_FOR_THE_DEAD)))
        return cls(fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (hand_to_spawned(self.fd),)

    def take_row(self, slot: str) -> int:
        """Gives this process a row for life. If the dead have them all, waits for the keeper to free one."""
        while True:
            for row in range(0, len(self._memory), _ROW):
                if not self._memory[row] and self._try_lock(row, fcntl.LOCK_EX):
                    if not self._memory[row]:
                        self.state_in(row)[:] = _STATE.pack(*SlotState(os.getpid()))
                        self._memory[row + _NAME_AT : row + _ROW] = slot.encode().ljust(_ROW - _NAME_AT)
                        self._memory[row] = 1
                        return row
                    fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, row)
            time.sleep(0.1)

    def state_in(self, row: int) -> memoryview:
        return memoryview(self._memory)[row + 1 : row + _NAME_AT]

    def living(self) -> dict[str, SlotState]:
        """Each living slot's state. Not for a slot to call: testing its own lock would drop it."""
        return {slot: state for _, slot, state, lives in self._rows() if lives}

    def busy_pids(self) -> set[int]:
        """The processes of the slots that are alive and in a task."""
        return {state.pid for state in self.living().values() if state.busy}

    def remove_dead(self) -> list[str]:
        """Frees the rows of slots that have died, and returns their names. For one thread of the keeper."""
        dead = {row: slot for row, slot, _, lives in self._rows() if not lives}
        for row in dead:
            self._memory[row] = 0
        return list(dead.values())

    def _rows(self) -> Iterator[tuple[int, str, SlotState, bool]]:
        for row in range(0, len(self._memory), _ROW):
            if self._memory[row]:
                # Twice, as the slot may be half-way through an update.
                while (text := self._memory[row : row + _ROW]) != self._memory[row : row + _ROW]:
                    pass
                if is_free := self._try_lock(row, fcntl.LOCK_SH):
                    fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, row)
                state = SlotState(*_STATE.unpack_from(text, 1))
                yield row, text[_NAME_AT:].decode().rstrip(), state, not is_free

    def _try_lock(self, row: int, kind: int) -> bool:
        try:
            fcntl.lockf(self.fd, kind | fcntl.LOCK_NB, 1, row)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _receive(handed: Any) -> SlotTable:
    return SlotTable(handed.detach())


class SlotEntry:
    """Shows that a slot lives: its row to its worker, and its marks and its lock file to any witness."""

    def __init__(self, slot: str, table: SlotTable, folder: Path, location: Location) -> None:
        mark_as(slot)
        self._pid, self._seen = os.getpid(), 0
        self._state = table.state_in(table.take_row(slot))
        self._file = LockFile(folder / slot, location)
        self.lock_fd = self._file.fd
        os.dup2(self.lock_fd, 0)  # Most children inherit standard input, and with it the lock.

    def update(
        self,
        seen: int,
        kill_at: float,
        blocking_since: float,
        started: int,
        busy: bool,
        stoppable_since: float,
    ) -> None:
        """Shows the ledger's count of writes, and the fields of `SlotState`."""
        if seen != self._seen:
            self._seen = seen
            self._file.note_seen(seen)
        self._state[:] = _STATE.pack(self._pid, kill_at, blocking_since, started, busy, stoppable_since)
