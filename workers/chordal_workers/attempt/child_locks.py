"""Passes the attempt's lock to the processes that a step starts."""

import functools
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_locks: list[int] = []


@contextmanager
def children_inherit(lock_fd: int) -> Iterator[None]:
    """Has children inherit the lock, so that a killed attempt is not over while its child can still act."""
    _extend_popen()
    before = os.get_inheritable(lock_fd)
    os.set_inheritable(lock_fd, True)
    _locks.append(lock_fd)
    try:
        yield
    finally:
        _locks.remove(lock_fd)
        os.set_inheritable(lock_fd, before)


@functools.cache
def _extend_popen() -> None:
    """Adds the locks to every `pass_fds`. `subprocess` closes all other descriptors, and has no hook."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_with_lock(self: Any, *args: Any, **options: Any) -> None:
        if _locks and options.get("close_fds", True):
            options["pass_fds"] = (*options.get("pass_fds", ()), *_locks)
        start(self, *args, **options)

    subprocess.Popen.__init__ = start_with_lock  # type: ignore[method-assign]
