"""Stops the local Redis once no command uses it. `server.py` describes the locks.

It runs as a script with nothing but the standard library, and is given the locks as open descriptors.
"""

import fcntl
import os
import signal
import sys
import time
from contextlib import suppress

SHUTDOWN_SECONDS = 3.0


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def main(watcher: int, users: int, server: int) -> None:
    # Whatever stops the commands stops the watcher next, and it has work to do first.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    fcntl.flock(users, fcntl.LOCK_EX)
    _stop(server)
    # A command that is waiting for `users` must find the other two free.
    for lock in (server, watcher, users):
        fcntl.flock(lock, fcntl.LOCK_UN)


def _stop(server: int) -> None:
    deadline = time.monotonic() + SHUTDOWN_SECONDS
    sent = None
    while not try_lock(server):
        # The lock is held, so the process group named in its file is still the server's.
        group = os.pread(server, 32, 0).strip()
        due = signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL
        if group and due != sent:
            with suppress(OSError):
                os.killpg(int(group), due)
            sent = due
        time.sleep(0.002)
    os.ftruncate(server, 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
