"""CPUs and memory: what a step asks for, and what a worker has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from chordal_shared.model.requests import Request
from chordal_shared.sizes import parse_size
from chordal_shared.values import describe

_MOST_CPUS, _LEAST_MEMORY, _MOST_MEMORY = 1_000_000, 2**20, 2**46
CPUS_WANTED = "a number from 0.001 to 1000000"
MEMORY_WANTED = "a size from 1M to 64T, such as 512M or 8G"


def millicpus_of(cpus: object) -> int:
    """Raises `ValueError`, with the end of a sentence, unless it is a number of CPUs."""
    if isinstance(cpus, bool) or not isinstance(cpus, int | float) or not 0.001 <= cpus <= _MOST_CPUS:
        raise ValueError(f"must be {CPUS_WANTED}, not {describe(cpus)}")
    return round(cpus * 1000)


def bytes_of(memory: object) -> int:
    """As `millicpus_of`, for a size. A bare number is in bytes, so a forgotten unit is refused."""
    size = parse_size(memory) if isinstance(memory, str) else memory
    if not isinstance(size, int) or not _LEAST_MEMORY <= size <= _MOST_MEMORY:
        raise ValueError(f"must be {MEMORY_WANTED}, not {describe(memory)}")
    return size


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
