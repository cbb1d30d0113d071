"""Drives an executor in a worker's pool process, with the real clock, threads and signals.

    the main thread      serves Celery tasks, and runs the plain steps
    the event loop       runs the async steps, and gives each threaded one a thread
    the committer        makes the turns that the main thread is not there to make
    the supervisor       stops overdue steps; it never waits for Redis or for another thread

The main thread and the committer reach the executor through `Slot._send`, which holds the lock for one
event. Overlapping steps must not wait for that, so they leave their events in the inbox.
"""

import asyncio
import contextvars
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import NoReturn

from chordal.engine.assignment import TaskMessage
from chordal.engine.dispatch.task_summary import TaskSummary, outcome_of
from chordal.engine.engine import Engine
from chordal.engine.executor import P, State, T, WaitForOffer
from chordal.engine.latency import SHARE_EVERY
from chordal.engine.logs import JsonFormatter, log_attempt
from chordal.engine.running import RunningAttempt
from chordal.engine.watchdog import TICK, Watchdog
from chordal.witness.deaths import Witness
from chordal_shared.errors import Unavailable
from chordal_shared.garbage import collect_rarely
from chordal_shared.ledger.offers import IDLE_WAIT_SECONDS
from chordal_shared.model.attempt import Report
from chordal_shared.model.requests import Request
from chordal_shared.steps.registry import Registry
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.executor.driver import AttemptDriver
from chordal_workers.executor.slot_table import SlotEntry
from chordal_workers.executor.supervisor import Supervisor

log = logging.getLogger("chordal.worker")

_OWN_COMMIT = 0.0007
"""About what a step adds to its batch's time when it cannot share a write."""
_STARTED_TOGETHER = 16
"""In one round of the loop. Hundreds would go through each await in step, and all wait for the last."""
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
    """Serves Celery tasks, one at a time. Make it in the main thread, as it takes over two signals.

    `resources` is all that its worker has for heavy steps.
    """

    def __init__(
        self,
        engine: Engine,
        registry: Registry,
        queues: tuple[str, ...],
        entry: SlotEntry,
        resources: Request | None = None,
    ) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self._driver = AttemptDriver(engine, registry, time.monotonic, self._ask, queues, entry.lock_fd)
        self.runner = self._driver.runner
        self._executor = executor = self._driver.executor
        executor.holdings.resources = resources
        self._watchdog = Watchdog(executor, self._send)
        self._supervisor = Supervisor(executor, self._watchdog, self.runner, entry)
        self._lock = threading.Lock()
        self._inbox: deque[Callable[[], None]] = deque()
        self._busy, self._news, self._recalled = threading.Event(), threading.Event(), threading.Event()
        self._is_serving = False
        self._tasks: set[asyncio.Task[Report]] = set()
        self._main_thread, self._variables = threading.get_ident(), contextvars.copy_context()
        self._summary = TaskSummary()
        self._checked_after = -1.0
        self._logs_every_attempt = engine.ledger.settings.log_format == "json"
        collect_rarely(engine.ledger.settings.async_slots)
        JsonFormatter.running = self.runner.current_invocation
        Witness(engine.ledger).watch_for_restores()
        signal.signal(signal.SIGUSR2, self._on_interrupt)
        self._when_idle_on_sigterm = signal.signal(signal.SIGTERM, self._on_sigterm)
        for name, work in (("supervisor", self._supervise), ("committer", self._commit)):
            threading.Thread(target=self._for_life, args=(work,), name=name, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        """Whether it has no task, no step, and nothing to commit."""
        return not self._busy.is_set()

    def serve(self, message: TaskMessage) -> TaskSummary | None:
        """Does one Celery task. None if another copy of its message got there first.

        Overlapping steps may still be running when it returns. They count in the next task's summary.
        """
        executor = self._executor
        try:
            self._send(self._set_serving, True)
            if not self._send(executor.message_received, message):
                return None
            while executor.state is not State.IDLE:
                instruction = self._send(executor.advance)
                if isinstance(instruction, RunningAttempt):
                    report, instruction.has_report = self._driver.perform(instruction), True
                    self._inbox.append(partial(self._end, instruction, report))
                elif isinstance(instruction, WaitForOffer):
                    self._send(executor.wait, IDLE_WAIT_SECONDS)
                elif instruction:
                    self._wait_until(lambda: executor.state is not State.OVERLAPPING)
            return self._send(self._take_summary)
        except Exception:
            self._fail()
        finally:
            self._send(self._set_serving, False)

    def finish(self) -> None:
        """Takes on no more work, and waits until all that it holds is committed."""
        self._executor.draining = True
        self._wait_until(lambda: self.is_idle)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            self._recalled.clear()
            if condition():
                return
            self._recalled.wait()

    def _set_serving(self, is_serving: bool) -> None:
        self._is_serving = is_serving

    def _take_summary(self) -> TaskSummary:
        summary, self._summary = self._summary, TaskSummary()
        return summary

    def _send(self, event: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Gives the executor the inbox and one event, and acts on the state that they lead to."""
        with self._lock:
            if self._inbox:
                while self._inbox:
                    self._inbox.popleft()()
                if self._executor.state is not State.STARTING:
                    self._supervisor.show(busy=True)  # The write that comes next may take long.
            try:
                result = event(*args, **kwargs)
            except Unavailable:  # The store is away. The connection itself waits for Redis.
                result = until_available(partial(event, *args, **kwargs), f"slot {self._engine.actor}")
            self._act(result)
            return result

    def _act(self, result: object) -> None:
        """Shows the keeper the slot's state, and only then lets any step start or go on."""
        executor = self._executor
        launched, answered = executor.launched, executor.calls.answered
        step = executor.blocking
        may_send = launched or answered or (step and step.claim.invocation.contract.guarded)
        if may_send and self._ledger.connection.failed_at > self._checked_after:
            for attempt in (result, *launched, *(question.answer for question in answered)):
                if isinstance(attempt, RunningAttempt):
                    self._refuse_restored_ledger(attempt)
        busy = self._is_serving or executor.is_busy
        self._supervisor.show(busy, launched)
        if busy != self._busy.is_set():
            self._busy.set() if busy else self._busy.clear()
        if launched:
            executor.launched = []
            self.runner.loop.call_soon_threadsafe(self._start, launched, context=self._variables.copy())
        if answered:
            self._driver.deliver_answers()

    def _post(self, event: Callable[[], None]) -> None:
        self._inbox.append(event)
        if not self._news.is_set():
            self._news.set()

    def _ask(self, event: Callable[[], None]) -> None:
        if threading.get_ident() != self._main_thread:
            self._post(event)
            return
        self._inbox.append(event)
        try:
            self._send(self._executor.carry_on)
        except Exception:
            self._fail()

    def _start(self, attempts: list[RunningAttempt]) -> None:
        self._supervisor.loop_watch.note_turn()
        if rest := attempts[_STARTED_TOGETHER:]:
            self.runner.loop.call_soon(self._start, rest)
        for attempt in attempts[:_STARTED_TOGETHER]:
            self._tasks.add(task := self._driver.start(attempt))
            task.add_done_callback(partial(self._on_done, attempt))

    def _on_done(self, attempt: RunningAttempt, task: "asyncio.Task[Report]") -> None:
        self._tasks.discard(task)
        try:
            report, attempt.has_report = task.result(), True
        except BaseException:
            self._fail()
        self._post(partial(self._end, attempt, report))

    def _end(self, step: RunningAttempt, report: Report) -> None:
        invocation, engine = step.claim.invocation, self._engine
        if self.runner.wear.reason():
            self._executor.draining = True
        if self._executor.draining:
            engine.latencies.hurry()
        self._executor.attempt_ended(step, report)
        self._summary.add(invocation, report, step.cancelled)
        if not invocation.probing:
            node, seconds = step.claim.ref.node, report.seconds
            engine.durations.observe(node, seconds + _OWN_COMMIT if invocation.contract.guarded else seconds)
            engine.latencies.observe(node.impl or "", seconds)
            engine.latencies.ended[node.queue, outcome_of(invocation, report, step.cancelled)] += 1
        if report.failure or self._logs_every_attempt:
            log_attempt(invocation, report)

    def _refuse_restored_ledger(self, attempt: RunningAttempt) -> None:
        """On a new connection, no effect is sent until the store has been asked, however long that takes."""
        if not attempt.claim.invocation.contract.guarded:
            return
        ledger = self._ledger
        if ledger.connection.failed_at > self._checked_after:
            self._checked_after = ledger.connection.failed_at
            until_available(lambda: Witness(ledger).look_for_restore(), f"slot {self._engine.actor}")
            ledger.apply_anyway(ledger.write())
        if ledger.epoch != attempt.assignment.run.epoch:
            log.warning("Redis was restored from a backup, so slot %s starts afresh", self._engine.actor)
            os._exit(_FAILED)

    def _for_life(self, work: Callable[[], None]) -> None:
        try:
            while True:
                work()
        except Exception:
            self._fail()

    def _fail(self) -> NoReturn:
        """Its death is what lets others recover the work, and settle an intent that it left open."""
        log.exception("slot %s failed, and is leaving its work to others", self._engine.actor)
        with suppress(Exception):
            if self._lock.acquire(timeout=1.0):
                self._executor.give_back()
        os._exit(_FAILED)

    def _supervise(self) -> None:
        if self._busy.wait(SHARE_EVERY):
            time.sleep(TICK)
            self._supervisor.tick()
        self._news.set()

    def _commit(self) -> None:
        executor = self._executor
        self._news.wait()
        self._news.clear()
        if self.is_idle:
            self._send(self._share_latencies)
            return
        if executor.overlapping or self._inbox or executor.calls.any_wait or not self._is_running_a_batch():
            if self._send(executor.carry_on):
                self._news.set()
            if executor.state is not State.OVERLAPPING:
                self._recalled.set()
            if self._engine.latencies.is_overdue:
                self._send(self._share_latencies)
        self._watchdog.time_passed()

    def _is_running_a_batch(self) -> bool:
        """Whether the main thread is making turns often enough by itself, and is best left the lock."""
        executor = self._executor
        is_recent = time.monotonic() - executor.batch_started < TICK
        return is_recent and executor.state not in (State.IDLE, State.OVERLAPPING)

    def _share_latencies(self) -> None:
        """Writes them by themselves, since a slot that is idle or in a long step makes no other write."""
        latencies = self._engine.latencies
        try:
            if latencies.share(write := self._ledger.write()):
                self._ledger.apply_anyway(write)
                latencies.shared()
        except Unavailable as error:
            log.warning("%s", error)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.runner.interruption.is_open and self._executor.blocking in self._watchdog.overdue():
            raise Interrupted

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """Lets the running steps end, since the signal may have been sent to the whole process group."""
        self._executor.draining = True
        if self.is_idle and callable(self._when_idle_on_sigterm):
            self._when_idle_on_sigterm(number, frame)
