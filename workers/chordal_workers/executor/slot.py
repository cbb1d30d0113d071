"""Drives an executor in a worker's pool process, with the real clock, threads and signals.

The main thread carries out the executor's instructions, and so runs the steps. A second thread runs the
watchdog, and interrupts an overdue step with SIGUSR2. A step's own threads may make calls. Each of them
reaches the executor through `Slot._send`, which holds the lock for one event.
"""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

from chordal.engine.assignment import TaskMessage
from chordal.engine.dispatch.task_summary import TaskSummary
from chordal.engine.engine import Engine
from chordal.engine.executor import P, RunningAttempt, State, T
from chordal.engine.latency import SHARE_EVERY
from chordal.engine.logs import JsonFormatter, log_attempt
from chordal.engine.watchdog import TICK, Watchdog
from chordal.rules.attempts.claims import TIMEOUT_GRACE, Claim
from chordal.witness.deaths import Witness
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.offers import wait_for_wake_up
from chordal_shared.model.attempt import Report
from chordal_shared.steps.registry import Registry
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.executor.driver import AttemptDriver
from chordal_workers.executor.slot_table import SlotEntry

log = logging.getLogger("chordal.worker")

_OWN_COMMIT = 0.0007
"""About what a step adds to its batch's time when it cannot share a write."""
_KILL_AFTER = TIMEOUT_GRACE + 0.3
_CANCELLED_KILL_AFTER = 5.0
_FAILED = 70
"""The exit status of a slot that cannot go on."""


def until_available(action: Callable[[], T], who: str) -> T:
    """Repeats the action for as long as something that it needs is away."""
    while True:
        try:
            return action()
        except Unavailable as error:
            log.warning("%s is waiting: %s", who, error)
            time.sleep(1.0)


class Slot:
    """Serves Celery tasks, one at a time. Make it in the main thread, as it takes over two signals."""

    def __init__(self, engine: Engine, registry: Registry, queues: tuple[str, ...], entry: SlotEntry) -> None:
        self._engine, self._ledger, self._entry = engine, engine.ledger, entry
        self._driver = AttemptDriver(engine, registry, time.monotonic, self._send, queues, entry.lock_fd)
        self._executor = executor = self._driver.executor
        self._watchdog = Watchdog(executor, self._send)
        self._lock = threading.Lock()
        self._busy = threading.Event()
        self._checked_after = -1.0
        self._logs_every_attempt = engine.ledger.settings.log_format == "json"
        JsonFormatter.running = lambda: next((step.claim.invocation for step in tuple(executor.steps)), None)
        Witness(engine.ledger).watch_for_restores()
        signal.signal(signal.SIGUSR2, self._on_interrupt)
        self._when_idle_on_sigterm = signal.signal(signal.SIGTERM, self._on_sigterm)
        main_thread = threading.get_ident()
        threading.Thread(target=self._watch, args=(main_thread,), name="watchdog", daemon=True).start()

    def serve(self, message: TaskMessage) -> TaskSummary | None:
        """Does one Celery task. None if another copy of its message got there first."""
        executor, summary = self._executor, TaskSummary()
        self._send(self._busy.set)
        try:
            if not self._send(executor.message_received, message):
                return None
            while executor.state is not State.IDLE:
                instruction = self._send(executor.advance)
                if isinstance(instruction, RunningAttempt):
                    self._measure(instruction.claim, self._driver.perform(instruction), summary)
                elif instruction:
                    self._send(executor.wait_ended, woken=wait_for_wake_up(self._ledger, instruction.queue))
        except Exception:
            # Its death is what lets others recover the work, and settle an intent that it left open.
            log.exception("slot %s failed, and is leaving its work to others", self._engine.actor)
            with suppress(Exception):
                self._send(executor.give_back)
            os._exit(_FAILED)
        finally:
            self._send(self._busy.clear)
        return summary

    def _send(self, event: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Gives the executor one event, and shows the keeper the state that it leads to."""
        with self._lock:
            try:
                try:
                    result = event(*args, **kwargs)
                except Unavailable:  # The store is away. The connection itself waits for Redis.
                    result = until_available(partial(event, *args, **kwargs), f"slot {self._engine.actor}")
                has_reconnected = self._ledger.connection.failed_at > self._checked_after
                if has_reconnected and isinstance(result, RunningAttempt):
                    self._refuse_restored_ledger(result.claim)
                return result
            finally:
                self._show_state()

    def _refuse_restored_ledger(self, claim: Claim) -> None:
        """On a new connection, no effect is sent until the store has been asked, however long that takes."""
        if not claim.invocation.contract.guarded:
            return
        ledger = self._ledger
        self._checked_after = ledger.connection.failed_at
        until_available(lambda: Witness(ledger).look_for_restore(), f"slot {self._engine.actor}")
        ledger.apply_anyway(ledger.write())
        if ledger.epoch != self._executor.assignment.epoch:
            log.warning("Redis was restored from a backup, so slot %s starts afresh", self._engine.actor)
            os._exit(_FAILED)

    def _measure(self, claim: Claim, report: Report, summary: TaskSummary) -> None:
        summary.add(claim.invocation, report)
        if not claim.invocation.probing:
            commit = _OWN_COMMIT if claim.invocation.contract.guarded else 0.0
            self._engine.durations.observe(claim.ref.node, report.seconds + commit)
            self._engine.latencies.observe(claim.ref.node.impl or "", report.seconds)
        if report.failure or self._logs_every_attempt:
            log_attempt(claim.invocation, report)

    def _show_state(self) -> None:
        executor = self._executor
        kill_at = blocking_since = stoppable_since = 0.0
        for step in executor.steps:
            if step.deadline < math.inf and step.may_interrupt:
                kill_at = step.deadline + (_CANCELLED_KILL_AFTER if step.cancelled else _KILL_AFTER)
            if executor.unstarted or executor.assignment.tickets:
                blocking_since = step.started
            if not (step.open_call or step.claim.invocation.contract.guarded):
                stoppable_since = step.started
        started, busy = len(executor.reports) + 1, self._busy.is_set()
        self._entry.update(self._ledger.seen, kill_at, blocking_since, started, busy, stoppable_since)

    def _watch(self, main_thread: int) -> None:
        worker = os.getppid()
        while True:
            while not self._busy.wait(SHARE_EVERY):
                self._share_latencies()
            time.sleep(TICK)
            if os.getppid() != worker:
                os._exit(_FAILED)
            try:
                if self._watchdog.overdue():
                    signal.pthread_kill(main_thread, signal.SIGUSR2)
                    time.sleep(5 * TICK)
                self._watchdog.time_passed()
            except Exception:
                log.exception("slot %s failed, and is leaving its work to others", self._engine.actor)
                os._exit(_FAILED)

    def _share_latencies(self) -> None:
        """Writes the last of them, since an idle slot makes no other write that could carry them."""
        latencies = self._engine.latencies
        with self._lock:
            try:
                if not self._busy.is_set() and latencies.share(write := self._ledger.write()):
                    self._ledger.apply_anyway(write)
                    latencies.shared()
            except Unavailable as error:
                log.warning("%s", error)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._driver.runner.interruption.is_open and self._watchdog.overdue():
            raise Interrupted

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """Lets the running step end, since the signal may have been sent to the whole process group."""
        self._executor.draining = True
        if not self._busy.is_set() and callable(self._when_idle_on_sigterm):
            self._when_idle_on_sigterm(number, frame)
