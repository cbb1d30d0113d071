"""The process beside a worker that renews its slots' leases, stops overdue steps, and sweeps.

It is a process of its own so that no step can hold it up, not even one that keeps the GIL. Its arguments
are three descriptors: the worker's `SlotTable`, the socket on which slots hand over their output, and a
socket to the main process. On the last it reads its environment and the worker's description, and writes a
byte once it is up. It ends when that socket closes.
"""

import json
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait

import msgspec
import psutil

from chordal.engine.dispatch.publisher import CeleryPublisher
from chordal.engine.engine import Engine
from chordal.engine.logs import set_up_logging
from chordal.engine.recovery import is_assignment_wanted, offer_unstarted_steps
from chordal.maintenance import heavy_steps
from chordal.maintenance.service import Service
from chordal_shared.errors import Unavailable
from chordal_shared.files.scratch import remove_own
from chordal_shared.garbage import collect_rarely
from chordal_shared.ledger import assignments
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import WorkerInfo, announce, report_memory, withdraw
from chordal_shared.settings import load_settings
from chordal_workers.executor.slot_table import SlotTable
from chordal_workers.runtime.slot_output import SlotOutput

log = logging.getLogger("chordal.worker")

_CONNECT_EVERY = 0.25
_REPORT_MEMORY_EVERY = 10.0
_ENFORCE_EVERY = 0.1
_RENEWALS_IN_A_LEASE = 6
_RELIEVE_AFTER = 0.3
_GRACE_WHEN_GIVEN_UP = 5.0
_LAST_LOOKS = 3


class Keeper:
    """Each of its periodic tasks returns the seconds until it is next due."""

    def __init__(self, ledger: Ledger, worker: WorkerInfo, table: SlotTable, link: socket.socket) -> None:
        self._ledger, self._worker, self._table = ledger, worker, table
        self._output = SlotOutput(ledger, link)
        self._service = Service(Engine(ledger, CeleryPublisher(ledger.settings), worker.name))
        self._relieved: dict[str, float] = {}
        self._given_up: dict[tuple[str, float], float] = {}

    def start(self) -> None:
        self._output.start()
        self._service.start(
            self._output.publish,
            self._renew,
            self._report_memory,
            self._note_deaths,
            self._enforce_deadlines,
            self._relieve_blocked,
            self._find_given_up,
            self._fetch_heavy_steps,
        )

    def stop(self) -> None:
        self._service.stopping.set()
        self._ledger.connection.patience = 0
        with suppress(Unavailable):
            self._output.stop()
            withdraw(self._ledger, self._worker.name)
            for _ in range(_LAST_LOOKS):  # A killed slot closes its files a moment before it has ended.
                self._service.witness.report()
                time.sleep(0.02)

    def _renew(self) -> float:
        ledger, slots = self._ledger, self._table.living()
        working = [slot for slot, state in slots.items() if state.busy and not _is_stopped(state.pid)]
        assignments.renew(ledger, working)
        announce(ledger, self._worker)
        return ledger.settings.lease / _RENEWALS_IN_A_LEASE

    def _fetch_heavy_steps(self) -> float:
        if sum(state.busy for state in self._table.living().values()) < self._worker.slots:
            heavy_steps.wake_for_heavy_steps(self._service.engine, self._worker)
        return heavy_steps.LOOK_EVERY

    def _report_memory(self) -> float:
        worker, used = psutil.Process(os.getppid()), 0
        for process in (worker, *worker.children(recursive=True)):
            with suppress(psutil.Error):
                used += process.memory_info().rss
        report_memory(self._ledger, self._worker.name, used)
        return _REPORT_MEMORY_EVERY

    def _note_deaths(self) -> float:
        self._service.witness.note_ended(self._table.remove_dead())
        return _ENFORCE_EVERY

    def _enforce_deadlines(self) -> float:
        for name, state in self._table.living().items():
            kill_times = state.kill_at, self._given_up.get((name, state.stoppable_since), 0.0)
            if any(0 < kill_at < time.monotonic() for kill_at in kill_times):
                with suppress(psutil.Error):
                    slot = psutil.Process(state.pid)
                    if slot.ppid() == os.getppid():
                        for process in [*slot.children(recursive=True), slot]:
                            process.kill()
        return _ENFORCE_EVERY

    def _find_given_up(self) -> float:
        """Finds cancelled steps to kill. One that holds the GIL keeps its slot's watchdog from noticing."""
        now, engine = time.monotonic(), self._service.engine
        self._given_up = {
            (step := (slot, state.stoppable_since)): self._given_up.get(step, now + _GRACE_WHEN_GIVEN_UP)
            for slot, state in self._table.living().items()
            if 0 < state.stoppable_since < now - 1.0 and not is_assignment_wanted(engine, slot)
        }
        return 1.0

    def _relieve_blocked(self) -> float:
        """Gives back the rest of a batch whose step holds the GIL, and so stops its slot's watchdog."""
        blocked, engine = self._blocked(), self._service.engine
        for slot, (since, started) in blocked.items():
            if self._relieved.get(slot) != since:
                offer_unstarted_steps(engine, slot, started, partial(self._is_blocked, slot, since))
        self._relieved = {slot: since for slot, (since, _) in blocked.items()}
        return _RELIEVE_AFTER / 2

    def _blocked(self) -> dict[str, tuple[float, int]]:
        return {
            slot: (state.blocking_since, state.started)
            for slot, state in self._table.living().items()
            if 0 < state.blocking_since < time.monotonic() - _RELIEVE_AFTER
        }

    def _is_blocked(self, slot: str, since: float) -> bool:
        return self._blocked().get(slot, (0.0,))[0] == since


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def main() -> None:
    # It must outlast the steps that a worker is draining.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    collect_rarely()
    table, link, control = map(int, sys.argv[1:])
    with suppress(ConnectionError):
        _keep(SlotTable(table), socket.socket(fileno=link), socket.socket(fileno=control))
    remove_own()
    os._exit(0)


def _keep(table: SlotTable, link: socket.socket, control: socket.socket) -> None:
    with control.makefile("rb") as order:
        variables, description = order.readline(), order.readline()
    if not description.endswith(b"\n"):
        return  # The worker could not start.
    os.environ.clear()
    os.environ.update(json.loads(variables))
    settings, worker = load_settings(), msgspec.json.decode(description, type=WorkerInfo)
    set_up_logging(settings)
    keeper, told = None, ""
    while keeper is None:
        try:
            keeper = Keeper(Ledger.open(settings, patience=1.0), worker, table, link)
        except Unavailable as error:
            if told != error.message:
                log.warning("the keeper is waiting: %s", told := error.message)
            if wait([control], _CONNECT_EVERY):
                return
    keeper.start()
    with suppress(ConnectionError):
        control.sendall(b"\n")
        control.recv(1)
    keeper.stop()


if __name__ == "__main__":
    main()
