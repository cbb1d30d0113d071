"""A copy of a command that loads a worker's code while the command plans, and then starts that worker.

It is forked before the command imports any of the user's code. Once it has its order it is the worker's
guard, and forks the worker, so Celery and Redis's client are imported once for all the processes.
"""

import json
import os
import pkgutil
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from chordal.local import guard
from chordal.local.forking import Fork, run_module

WORKER = "chordal_workers"
_PRELOAD = f"{WORKER}.runtime.main:preload"


class Standby:
    """`close` is all that one needs if it never gets an order."""

    def __init__(self) -> None:
        self._link, its_end = socket.socketpair()
        with its_end:
            self._process = Fork("chordal-guard", partial(_stand_by, its_end), [its_end.fileno()])
        # The guard goes by this link to tell that the command has gone, whatever the user's code has forked.
        os.register_at_fork(after_in_child=self._link.close)
        self._has_order = False

    def start_worker(
        self, arguments: Sequence[str], environment: Mapping[str, str], output: int, users_lock: int
    ) -> Fork:
        """Returns the guard. It inherits `users_lock`, and it and the worker write to `output`."""
        self._has_order = True
        with suppress(ConnectionError):  # It has died, which the caller learns as it would of any guard.
            socket.send_fds(self._link, [b"\n"], [output, users_lock])
            self._link.sendall(json.dumps([arguments, environment]).encode() + b"\n")
        return self._process

    def close(self) -> None:
        if not self._has_order:
            self._process.kill()
            self._process.wait()
        self._link.close()


def _stand_by(link: socket.socket) -> int:
    os.setsid()
    _redirect(os.open(os.devnull, os.O_RDWR), 0, 1, 2)
    if not sys.flags.safe_path:
        del sys.path[0]  # As `python -P` would have it.
    with suppress(Exception):  # The worker meets the same error, and has a log to tell it in.
        pkgutil.resolve_name(_PRELOAD)()
    _, descriptors, *_ = socket.recv_fds(link, 1, 2)
    with link.makefile("rb") as orders:
        if not (order := orders.readline()).endswith(b"\n"):
            return 0
    arguments, environment = json.loads(order)
    os.environ.clear()
    os.environ.update(environment)
    _redirect(descriptors[0], 1, 2)
    return guard.guard(partial(Fork, "chordal-worker", partial(_work, arguments)), link.fileno())


def _work(arguments: Sequence[str]) -> int:
    os.setpgid(0, 0)
    return run_module(WORKER, arguments)


def _redirect(descriptor: int, *streams: int) -> None:
    for stream in streams:
        os.dup2(descriptor, stream)
    if descriptor not in streams:
        os.close(descriptor)
