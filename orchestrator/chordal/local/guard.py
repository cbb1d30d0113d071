"""Runs a worker, and ends it with all its processes when the command that wanted it is gone.

The command holds the other end of standard input, which the kernel closes however the command dies.
The guard also inherits the command's hold on the server, so a draining worker can still commit.
It runs as a script, and imports little, because the worker cannot start until it has.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

ORPHAN_DRAIN_SECONDS = 2.0
KILL_PATIENCE_SECONDS = 5.0


def main(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
        signal.signal(signal.SIGTERM, lambda *_: worker.terminate())
        threading.Thread(target=_stop_when_orphaned, args=[worker], daemon=True).start()
        import psutil  # noqa: F401  Loaded while the worker starts, and not while the command waits to exit.

        status = worker.wait()
    finally:
        kill_session(os.getpid())
    return status if status >= 0 else 128 - status


def _stop_when_orphaned(worker: "subprocess.Popen[bytes]") -> None:
    os.read(0, 1)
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
    sys.exit(main(sys.argv[1:]))
