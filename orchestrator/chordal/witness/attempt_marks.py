"""Finding, and killing, the processes that descend from one attempt.

Like a slot's mark, an attempt's is a number in a resource limit that Linux no longer uses, which every
descendant inherits. Other systems have no such marks.
"""

import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import psutil

from chordal.witness.processes import RLIMIT_LOCKS, number_of, start_of

POOLED = 1
"""The bit that is set in the mark of a process that `multiprocessing` started."""
_MARKED = 1 << 61
_PATIENCE = 2.0


def set_mark(mark: int | None) -> int | None:
    """Gives this process the mark, or none, and returns the one that it had."""
    if sys.platform != "linux":
        return None
    before, hard = resource.getrlimit(resource.RLIMIT_RSS)
    if hard == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_RSS, (hard if mark is None else _MARKED | mark, hard))
    return _as_mark(before)


def kill_marked(is_doomed: Callable[[int], bool], slot: str | None = None) -> bool:
    """Kills each process with such a mark, among the slot's if one is named. Says whether there were any."""
    found, deadline = False, time.monotonic() + _PATIENCE
    while (doomed := list(_marked(is_doomed, slot))) and time.monotonic() < deadline:
        found = True
        for pid in doomed:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.001)
    return found


def _marked(is_doomed: Callable[[int], bool], slot: str | None) -> Iterator[int]:
    if sys.platform != "linux":
        return
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(OSError):
            mark = _as_mark(resource.prlimit(pid, resource.RLIMIT_RSS)[0])
            if mark is None or not is_doomed(mark) or start_of(pid) is None:
                continue
            if slot is None or resource.prlimit(pid, RLIMIT_LOCKS)[0] == number_of(slot):
                yield pid


def _as_mark(limit: int) -> int | None:
    return limit - _MARKED if _MARKED <= limit < 2 * _MARKED else None
