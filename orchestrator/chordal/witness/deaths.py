"""Deciding, from lock files and the host's processes, that a slot and all that it started are gone.

Each worker and each slot locks a file for life, which says where it runs. A held lock, a living process id
or a process with the slot's mark shows that the slot is alive. With no such sign, it is gone only if:

- the witness has examined every process of the slot's PID namespace; or
- its worker was a container's command and has ended: its lock is free and its heartbeat has stopped; or
- the host has restarted since, and the worker's heartbeat has stopped.

Otherwise there is no verdict. A file that is missing or unreadable proves nothing.
"""

import fcntl
import os
import struct
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from chordal.witness import processes
from chordal.witness.locks import KeptFile, is_locked, is_on_local_disk, make_folder, prove_locks, require_own
from chordal.witness.processes import Location
from chordal_shared.errors import Unavailable
from chordal_shared.files.scratch import remove_abandoned
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.slots import declare_alive, declare_gone
from chordal_shared.ledger.workers import has_heartbeat
from chordal_shared.settings import Settings
from chordal_shared.store.fleet import FleetStore

_HEAD = struct.Struct("=q8xq25x")
"""A lock file begins with the process id and how far it has seen the ledger get. A `LockOwner` follows."""
_UNDECIDED_KEPT_FOR = 30 * 86400


class LockOwner(msgspec.Struct, frozen=True):
    """What a lock file says of its process, as a line of JSON."""

    place: Location
    started: str | None
    inode: int
    """A copy of the file has another, and its lock is not the owner's."""
    ends_container: bool


class _LockState(NamedTuple):
    pid: int
    seen: int
    owner: LockOwner | None
    """None in a file that release 0.1 wrote."""
    locked: bool
    stat: os.stat_result


def check_witness(settings: Settings) -> list[str]:
    """Raises `Unavailable` unless lock files work in the folder. Returns what else keeps deaths unseen."""
    folder = Path(settings.witness, "health")
    try:
        make_folder(folder)
        prove_locks(folder)
    except OSError as error:
        raise Unavailable(
            f"CHORDAL_WITNESS: cannot keep lock files in {folder.parent}: {error.strerror or error}. "
            "Set it to a folder on a local disk that has room."
        ) from None
    notes = []
    if hidden := processes.why_processes_are_hidden():
        notes.append(f"{hidden}, so an effect that a dead slot leaves in doubt may be held for a person")
    if not is_on_local_disk(folder):
        notes.append(
            f"{folder.parent} is not on a local disk, so it cannot show that this host has restarted"
        )
    return notes


def folder_of(ledger: Ledger) -> Path:
    return Path(ledger.settings.witness, ledger.fleet_id)


class LockFile:
    """The file of a worker or a slot, which the process that makes this object keeps locked for life."""

    def __init__(self, path: Path, location: Location, *, ends_container: bool = False) -> None:
        self._location, self._ends_container = location, ends_container
        self._pid, self._seen = os.getpid(), 0
        self.fd = KeptFile(path, self._fill).fd

    def note_seen(self, writes: int) -> None:
        """Records how far the ledger has got, by which a restore is noticed after this process has died."""
        if writes != self._seen:
            self._seen = writes
            with suppress(OSError):
                os.pwrite(self.fd, _HEAD.pack(self._pid, writes), 0)

    def _fill(self, fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        started, inode = processes.start_of(self._pid), os.fstat(fd).st_ino
        owner = LockOwner(self._location, started, inode, self._ends_container)
        with open(fd, "wb", closefd=False) as file:
            file.write(_HEAD.pack(self._pid, self._seen) + msgspec.json.encode(owner) + b"\n")


class Witness:
    """Tells the ledger which of this host's slots have died, and whether it has been restored."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._folder = folder_of(ledger)
        self._store = FleetStore(ledger)
        self._ended: set[str] = set()

    @cached_property
    def _place(self) -> Location:
        return Location.here(self._folder)

    def watch_for_restores(self) -> None:
        """Looks now, and after each reconnection before any write can make up for what was forgotten."""
        self._ledger.connection.after_failure = self.look_for_restore
        with suppress(Unavailable):
            self.look_for_restore()

    def look_for_restore(self) -> None:
        """Makes the ledger begin a new epoch if the store, or a slot here, has seen it get further."""
        self._ledger.recall(*(file.seen for file in self._files().values()))
        self._store.check_mark()

    def note_ended(self, slots: Collection[str]) -> None:
        """Takes word that slots of this process's own worker have died. They are judged even with no file."""
        self._ended.update(slots)

    def report(self) -> list[str]:
        """Tells the ledger which slots are gone and which suspects are alive. Returns those newly gone."""
        files = self._files()
        self._ledger.recall(*(file.seen for file in files.values()))
        slots = {name: file for name, file in files.items() if _is_slot(name)}
        alive = {slot for slot, file in slots.items() if file.locked or self._has_its_pid(file)}
        in_sight = {slot for slot, file in slots.items() if slot not in alive and self._can_see(file)}
        in_sight |= self._ended.copy() - alive
        outlived = {slot for slot in slots.keys() - alive if self._has_lost_its_host(slot, files)}
        gone: list[str] = []
        if in_sight or outlived:
            search = processes.search_for(in_sight | outlived)
            alive |= search.found
            gone = sorted((outlived | in_sight if search.complete else outlived) - alive)
        declare_gone(self._ledger, gone)
        self._ended.difference_update(gone)
        if gone:
            remove_abandoned()
            # Their files are about to go, and with them the word of how far the ledger got.
            with suppress(Unavailable):
                self._store.leave_mark()
        self._tidy(files, alive, gone)
        declare_alive(self._ledger, sorted(alive))
        return gone

    def _files(self) -> dict[str, _LockState]:
        files = {}
        with suppress(OSError):
            require_own(self._folder)
            for name in os.listdir(self._folder):
                if not name.startswith("."):
                    with suppress(OSError, struct.error, msgspec.DecodeError):
                        files[name] = _read(self._folder / name)
        return files

    def _has_its_pid(self, file: _LockState) -> bool:
        owner = file.owner
        if owner is None or owner.started is None or not self._place.shares_pids(owner.place):
            return False
        return processes.start_of(file.pid) == owner.started

    def _can_see(self, file: _LockState) -> bool:
        return file.owner is not None and self._place.can_see(file.owner.place)

    def _has_lost_its_host(self, slot: str, files: dict[str, _LockState]) -> bool:
        """Whether the container or the kernel that ran the slot has ended."""
        worker, owner, here = _worker_of(slot), files[slot].owner, self._place
        if owner is None:
            ended = here.local_disk
        else:
            ended = here.follows_restart_of(owner.place) or self._has_ended_container(files.get(worker))
        return ended and not has_heartbeat(self._ledger, worker)

    def _has_ended_container(self, worker: _LockState | None) -> bool:
        if worker is None or worker.locked or (owner := worker.owner) is None:
            return False
        is_original = owner.inode == worker.stat.st_ino
        if not (owner.ends_container and is_original and self._place.shares_kernel(owner.place)):
            return False
        return owner.place.namespace != self._place.namespace

    def _tidy(self, files: dict[str, _LockState], alive: set[str], gone: list[str]) -> None:
        """Removes the files that can prove nothing more. A living process would make its own again."""
        old = time.time() - _UNDECIDED_KEPT_FOR
        needed = {_worker_of(name) for name in files if _is_slot(name) and name not in gone}
        for name, file in files.items():
            if file.locked or name in alive or name in needed:
                continue
            local_worker = not _is_slot(name) and file.owner and self._place.shares_kernel(file.owner.place)
            if name in gone or local_worker or file.stat.st_mtime < old:
                with suppress(OSError):
                    (self._folder / name).unlink()


def _is_slot(name: str) -> bool:
    """A worker is named `host:process`, and its slots `host:process:process`."""
    return name.count(":") > 1


def _worker_of(slot: str) -> str:
    return slot.rpartition(":")[0]


def _read(path: Path) -> _LockState:
    with open(path, "rb", 0) as file:
        fd = file.fileno()
        locked = is_locked(fd)
        # Twice, as the owner may be half-way through an update.
        while (text := os.pread(fd, 4096, 0)) != os.pread(fd, 4096, 0):
            pass
        pid, seen = _HEAD.unpack_from(text)
        line = text[_HEAD.size :].partition(b"\n")[0]
        owner = msgspec.json.decode(line, type=LockOwner) if line else None
        return _LockState(pid, seen, owner, locked, os.fstat(fd))
