"""Ends a worker on SIGTERM or Ctrl-C: it takes no more messages, and leaves once its steps have ended.

Celery's own warm shutdown stops the event loop first, and then spends half a second on each slot for
each result that is still to come.
"""

import logging
import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from chordal.engine.dispatch import celery_internals, kombu_internals
from chordal_shared.files.scratch import remove_abandoned
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import withdraw
from chordal_workers.attempt.files import cache_of
from chordal_workers.executor.slot_table import SlotTable

log = logging.getLogger("chordal.worker")

_LOOK_EVERY = 0.015
_QUIET_SECONDS = 2.0
_SIGN_OFF_SECONDS = 1.0


class Drain:
    """Once a signal has come, checks on an alarm whether the slots are idle, and then exits."""

    def __init__(self, celery: Any, ledger: Ledger, name: str, table: SlotTable) -> None:
        self._celery, self._ledger, self._name, self._table = celery, ledger, name, table
        self._pid = os.getpid()
        self._asked, self._status = False, 0
        self._idle_looks = self._quiet_looks = 0

    def take_over_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._begin)

    def give_up(self, why: str) -> None:
        if not self._asked:
            log.error("%s, so this worker is stopping", why)
            self._status = 2
            signal.raise_signal(signal.SIGTERM)

    def _begin(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            return  # A slot that has only just been forked.
        if self._asked and number == signal.SIGINT:
            self._leave(1)
        self._asked = True
        signal.signal(signal.SIGALRM, self._look)
        self._look(number, frame)

    def _look(self, number: int, frame: FrameType | None) -> None:
        """Exits if all is done. It runs in the main thread, so no message can reach a slot meanwhile."""
        try:
            self._leave_if_done()
        finally:
            signal.setitimer(signal.ITIMER_REAL, _LOOK_EVERY)

    def _leave_if_done(self) -> None:
        # Again each time, since a reconnection makes a new channel.
        if channel := celery_internals.task_channel(self._celery.consumer):
            kombu_internals.stop_polling(channel)
        busy = self._table.busy_pids()
        idle = not (busy or celery_internals.counted_tasks())
        self._idle_looks = self._idle_looks + 1 if idle else 0
        self._quiet_looks = 0 if busy else self._quiet_looks + 1
        # Idle twice over gives the loop time to send the last task's event. Celery may also go on counting a
        # task whose slot has died, so slots that stay quiet are believed over it.
        if self._idle_looks > 1 or self._quiet_looks > _QUIET_SECONDS / _LOOK_EVERY:
            self._leave(self._status)

    def _leave(self, status: int) -> None:
        try:
            self._close()
        except Exception:
            log.exception("the worker could not close in good order")
            status = 1
        finally:
            os._exit(status)

    def _close(self) -> None:
        # First, or Redis would hand its waiting BRPOP a message, which only a sweep would then recover.
        if channel := celery_internals.task_channel(self._celery.consumer):
            kombu_internals.abandon_poll(channel)
        pids = celery_internals.pool_pids(self._celery)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in pids:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
        cache_of(self._ledger.settings).clear()
        remove_abandoned()
        # In a thread, as the signal may have landed while this one held a connection.
        signing_off = threading.Thread(target=self._sign_off, daemon=True)
        signing_off.start()
        signing_off.join(_SIGN_OFF_SECONDS)

    def _sign_off(self) -> None:
        with suppress(Exception):
            withdraw(self._ledger, self._name)
            with self._celery.app.events.default_dispatcher(self._celery.hostname) as events:
                events.send("worker-offline")
