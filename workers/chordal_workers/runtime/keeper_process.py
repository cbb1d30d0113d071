"""The main process's side of its keeper: starting one, waiting until it is up, and replacing it."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import msgspec

from chordal.local.forking import Fork, run_module
from chordal_shared.ledger.workers import WorkerInfo
from chordal_workers.executor.slot_table import SlotTable

_MODULE = "chordal_workers.runtime.keeper"
_TRIES_TO_START = 4
_PAUSE_AFTER_A_DEATH = 0.2


class KeeperProcess:
    """Make it before the steps are imported: the keeper loads meanwhile, and a forked one has none of them.

    `link` is where slots hand over their output.
    """

    def __init__(self, table: SlotTable, *, fork: bool) -> None:
        self.link, self._keepers_link = socket.socketpair(type=socket.SOCK_DGRAM)
        self.link.setblocking(False)
        self._table, self._pid = table, os.getpid()
        self._is_supervised = self._has_been_up = False
        self._settled = threading.Event()
        # A slot forked meanwhile would inherit the pipe that `Popen` waits on, and keep it open for good.
        self._starting = threading.Lock()
        self._start(None, fork=fork)
        starting = self._starting
        os.register_at_fork(
            before=starting.acquire, after_in_parent=starting.release, after_in_child=self._in_child
        )

    def supervise(self, worker: WorkerInfo, environment: dict[str, str]) -> None:
        """Sets the keeper to work, and starts another whenever it dies."""
        self._is_supervised = True
        threading.Thread(
            target=self._supervise, args=(worker, environment), name="keeper", daemon=True
        ).start()

    def wait_until_up(self) -> bool:
        """Waits until a keeper is at work, however long Redis is away. False if they keep dying first."""
        self._settled.wait()
        return self._has_been_up

    def _start(self, environment: dict[str, str] | None, *, fork: bool = False) -> None:
        self._control, its_end = socket.socketpair()
        with its_end:
            fds = [self._table.fd, self._keepers_link.fileno(), its_end.fileno()]
            arguments = [str(fd) for fd in fds]
            command = [sys.executable, "-P", "-m", _MODULE, *arguments]
            self._process = (
                Fork("chordal-keeper", partial(run_module, _MODULE, arguments), fds)
                if fork
                else subprocess.Popen(command, env=environment, pass_fds=fds)
            )

    def _supervise(self, worker: WorkerInfo, environment: dict[str, str]) -> None:
        order = b"%s\n%s\n" % (json.dumps(environment).encode(), msgspec.json.encode(worker))
        deaths = 0
        while True:
            with suppress(ConnectionError):
                self._control.sendall(order)
                if self._control.recv(1):
                    self._has_been_up = True
                    self._settled.set()
            self._process.wait()
            if (deaths := deaths + 1) == _TRIES_TO_START:
                self._settled.set()
            time.sleep(_PAUSE_AFTER_A_DEATH)
            with self._starting:
                self._control.close()
                self._start(environment)

    def _in_child(self) -> None:
        self._starting.release()
        # The keeper ends when this closes. It waits for slots, but not for a process of the steps'.
        if not (self._is_supervised and os.getppid() == self._pid):
            self._control.close()
