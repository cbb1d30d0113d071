"""CPUs and memory: what a step asks for, and what a worker has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from chordal_shared.model.requests import Request
from chordal_shared.sizes import bytes_of, millicpus_of


def request_of(cpus: object, memory: object) -> Request:
    """Either may be None. Raises `ValueError`, naming the one that is wrong."""
    amounts = []
    for name, read, given in (("cpus", millicpus_of, cpus), ("memory", bytes_of, memory)):
        try:
            amounts.append(0 if given is None else read(given))
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    return Request(*amounts)


def in_words(request: Request) -> str:
    """Such as `4 CPUs and 8 GB`."""
    cpus, megabytes = request.millicpus / 1000, request.memory / 2**20
    memory = f"{round(megabytes / 1024, 1):g} GB" if megabytes >= 1024 else f"{round(megabytes, 1):g} MB"
    parts = (cpus and f"{cpus:g} CPU{'s' * (cpus != 1)}", megabytes and memory)
    return " and ".join(part for part in parts if part)


def available(root: Path = Path("/")) -> Request:
    """What this process may use: the host's CPUs and memory, or less if its control group says so."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    millicpus, memory = cpus * 1000, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for folder in _control_groups(root):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            millicpus = min(millicpus, quota[0] * 1000 // quota[1])
        memory = min([memory, *_numbers(folder, "memory.max"), *_numbers(folder, "memory.limit_in_bytes")])
    return Request(millicpus, memory)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's control groups, of either version, and of those above them."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files. There are none if a file is missing, or says `max`."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
