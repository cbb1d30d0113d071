"""Runs a worker, and ends it with all its processes when the command that wanted it is gone.

The command holds the other end of a descriptor, which the kernel closes however the command dies.
The guard also inherits the command's hold on the server, so a draining worker can still commit.
As a script it runs the command that it is given, and imports little, since that cannot start until it has.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

ORPHAN_DRAIN_SECONDS = 2.0
KILL_PATIENCE_SECONDS = 5.0


class Child(Protocol):
    """A `Popen` or a `Fork`."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self) -> int: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


def guard(start: Callable[[], Child], lifeline: int) -> int:
    """Call it in the leader of a session. `lifeline` is the descriptor that ends with the command."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        worker = start()
        signal.signal(signal.SIGTERM, lambda *_: worker.terminate())
        threading.Thread(target=_stop_when_orphaned, args=[worker, lifeline], daemon=True).start()
        import psutil  # noqa: F401  Loaded while the worker starts, and not while the command waits to exit.

        status = worker.wait()
    finally:
        kill_session(os.getpid())
    return status if status >= 0 else 128 - status


def _stop_when_orphaned(worker: Child, lifeline: int) -> None:
    os.read(lifeline, 1)
    worker.terminate()
    time.sleep(ORPHAN_DRAIN_SECONDS)
    kill_session(os.getpid())


def kill_session(session: int) -> None:
    """Kills the session's processes and their descendants, which may have left it. Spares the caller."""
    deadline = time.monotonic() + KILL_PATIENCE_SECONDS
    while (doomed := _members(session)) and time.monotonic() < deadline:
        for pid in doomed:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)


def _members(session: int) -> set[int]:
    import psutil

    found = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid in (0, os.getpid()) or pid in found or os.getsid(pid) != session:
                continue
            if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                found |= {pid, *(child.pid for child in process.children(recursive=True))}
    return found


if __name__ == "__main__":
    sys.exit(guard(partial(subprocess.Popen, sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0), 0))
