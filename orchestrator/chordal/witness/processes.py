"""Where a process runs, and finding the processes that descend from a slot.

A slot marks itself twice, and its descendants inherit both marks. One is a variable. The other, on Linux,
is a number in a resource limit that the kernel no longer uses. That one survives a cleared environment,
closed descriptors, `setsid` and a change of user, and every user can read it in /proc.
"""

import hashlib
import os
import re
import resource
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from chordal.witness.locks import is_on_local_disk

SLOT_VARIABLE = "CHORDAL_SLOT"
_LINUX = sys.platform == "linux"
RLIMIT_LOCKS = 10
_CAP_SYS_PTRACE = 1 << 19
_HOST_NAMESPACE = "pid:[4026531836]"
"""The kernel gives its first PID namespace this fixed name. All the others are inside it."""
_MOST_LISTINGS = 20


class Location(msgspec.Struct, frozen=True):
    """Where a process that uses a witness folder runs. What the system does not tell is empty."""

    boot: str
    namespace: str
    local_disk: bool
    """Whether it has the folder on a disk that no other running kernel can share."""
    marks: bool
    """Whether its slots can put their mark in a resource limit."""

    @classmethod
    def here(cls, folder: Path) -> "Location":
        boot = namespace = ""
        with suppress(OSError):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            namespace = os.readlink("/proc/self/ns/pid")
        marks = _LINUX and resource.getrlimit(RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY
        return cls(boot, namespace, is_on_local_disk(folder), marks)

    def shares_kernel(self, other: "Location") -> bool:
        return self.boot == other.boot and (bool(self.boot) or self._shares_disk(other))

    def follows_restart_of(self, other: "Location") -> bool:
        return bool(self.boot and other.boot) and self.boot != other.boot and self._shares_disk(other)

    def shares_pids(self, other: "Location") -> bool:
        return self.shares_kernel(other) and self.namespace == other.namespace

    def can_see(self, other: "Location") -> bool:
        """Whether a slot there, and all that descends from it, is among the processes here."""
        from_above = self.namespace == _HOST_NAMESPACE and other.marks and self.shares_kernel(other)
        return from_above or self.shares_pids(other)

    def _shares_disk(self, other: "Location") -> bool:
        return self.local_disk and other.local_disk


class Search(NamedTuple):
    found: set[str]
    """The slots that have a living process."""
    complete: bool
    """Whether every process in this PID namespace was examined."""


def mark_as(slot: str) -> None:
    """Marks this process, and all that it goes on to start, as the slot's."""
    os.environ[SLOT_VARIABLE] = slot
    if _LINUX:
        with suppress(ValueError):  # Under a hard limit, as `Location.marks` records.
            resource.setrlimit(RLIMIT_LOCKS, (number_of(slot), resource.RLIM_INFINITY))


def search_for(slots: Collection[str]) -> Search:
    """Looks through the processes for those that bear the slots' marks."""
    by_mark = {mark: slot for slot in slots for mark in (slot, str(number_of(slot)))}
    found: set[str] = set()
    examined: set[int] = set()
    complete = why_processes_are_hidden() is None
    for _ in range(_MOST_LISTINGS):
        try:
            pids = set(psutil.pids()) - examined
        except (OSError, IndexError):
            break
        examined |= pids
        settled = True
        for pid in pids:
            try:
                found.update(by_mark[mark] for mark in _marks_on(pid) if mark in by_mark)
            except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                settled = False  # It may have left a child since the listing.
            except (psutil.Error, OSError):
                complete = False
        if settled:
            return Search(found, complete)
    return Search(found, False)


def why_processes_are_hidden() -> str | None:
    """What keeps this process from examining every process in its PID namespace, if anything does."""
    if not _LINUX:
        return None
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return "/proc belongs to another PID namespace"
        mounts = Path("/proc/self/mounts").read_text(errors="replace")
        status = Path("/proc/self/status").read_text(errors="replace")
        Path("/proc/self/limits").read_bytes()
    except OSError:
        return "/proc cannot be read"
    options = "".join(re.findall(r"(?m)^\S+ /proc proc (\S+)", mounts)[-1:]).split(",")
    exempt = any(f"gid={group}" in options for group in (os.getegid(), *os.getgroups()))
    privileged = any(int(bits, 16) & _CAP_SYS_PTRACE for bits in re.findall(r"CapEff:\s*(\w+)", status))
    hiding = next((option for option in options if option.startswith("hidepid=")), None)
    if hiding and not (privileged or (exempt and hiding != "hidepid=ptraceable")):
        return f"/proc is mounted with {hiding}"
    return None


def start_of(pid: int) -> str | None:
    """When a living process began, which tells it from a later one with its id. None if none is seen."""
    try:
        if _has_exited(process := psutil.Process(pid)):
            return None
        if _LINUX:  # In ticks since boot, as the time of day may be set meanwhile.
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return repr(process.create_time())
    except (psutil.Error, OSError, IndexError):
        return None


def container_ends_with_this_process(has_helpers: bool) -> bool:
    """Whether this process is its container's command, perhaps under wrappers such as `tini` and `sh`.

    The kernel then kills all that is left in the container when it ends. With `has_helpers` the wrappers
    may have other children, as local mode's command has.
    """
    try:
        if os.readlink("/proc/self/ns/pid") == _HOST_NAMESPACE or why_processes_are_hidden():
            return False
        process = psutil.Process()
        while process.pid != 1:
            if not process.ppid():
                return False
            process = psutil.Process(process.ppid())
            if len(process.children()) > 1 and not has_helpers:
                return False
    except (psutil.Error, OSError):
        return False
    return True


def number_of(slot: str) -> int:
    return 1 << 61 | int.from_bytes(hashlib.sha256(slot.encode()).digest()[:7])


def _marks_on(pid: int) -> list[str]:
    process, marks = psutil.Process(pid), []
    if _LINUX:
        marks = re.findall(r"Max file locks +(\d+)", Path(f"/proc/{pid}/limits").read_text())
    with suppress(psutil.AccessDenied, psutil.NoSuchProcess, OSError):
        marks.append(process.environ().get(SLOT_VARIABLE, ""))
    if _has_exited(process):
        raise psutil.ZombieProcess(pid)
    return marks


def _has_exited(process: psutil.Process) -> bool:
    """Linux also calls a process a zombie when only its first thread has ended."""
    return process.status() == psutil.STATUS_ZOMBIE and not (_LINUX and process.num_threads() > 1)
