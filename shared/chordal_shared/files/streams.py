"""Hashes and copies files a chunk at a time, and works on many at once."""

import fcntl
import hashlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeVar

A = TypeVar("A")
T = TypeVar("T")
CHUNK = 1 << 20
_AT_ONCE = 8
_FICLONE = 0x40049409
PART, _MOST_PARTS = 16 << 20, 9_000


class Content(NamedTuple):
    digest: str
    size: int


def measure(source: IO[bytes], copy: IO[bytes] | None = None, algorithm: str = "sha256") -> Content:
    """Reads a stream to its end, and writes what it reads to `copy`."""
    hasher, size = hashlib.new(algorithm), 0
    while chunk := source.read(CHUNK):
        hasher.update(chunk)
        size += len(chunk)
        if copy is not None:
            copy.write(chunk)
    return Content(f"{algorithm}:{hasher.hexdigest()}", size)


def measure_file(path: str) -> Content:
    with open(path, "rb", buffering=0) as source:
        return measure(source)


def copy_file(path: str, target: str) -> Content:
    """Makes a new file with the same content. The two share blocks if their file system can do that."""
    with open(path, "rb", buffering=0) as source, open(target, "xb") as copy:
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.ioctl(copy, _FICLONE, source.fileno())
                return measure_file(target)
        return measure(source, copy)


def download(filesystem: Any, path: str, target: str) -> None:
    filesystem.get_file(path, target, **({"max_concurrency": 1} if "s3" in filesystem.protocol else {}))


def upload_options(filesystem: Any, size: int) -> dict[str, int]:
    """s3fs would hold 500 MB of a large file in memory."""
    is_s3 = "s3" in filesystem.protocol
    return {"chunksize": max(PART, size // _MOST_PARTS), "max_concurrency": 2} if is_s3 else {}


def for_each(action: Callable[[A], T], items: Sequence[A], *, waits: bool) -> list[T]:
    """Threads pay only if the action `waits`, for a network or a sync."""
    if len(items) < 2 or not waits:
        return [action(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(threads.map(action, items))
    finally:
        threads.shutdown(cancel_futures=True)
