"""Runs the steps that a slot's hand claims, while a second thread watches the clock."""

import logging
import math
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

from chordal.engine.assignment import Assignment, Turn
from chordal.engine.dispatch.offers import SLICE_SECONDS
from chordal.engine.dispatch.task_summary import TaskSummary
from chordal.engine.engine import Engine
from chordal.engine.latency import SHARE_EVERY
from chordal.engine.logs import JsonFormatter, log_attempt
from chordal.rules.attempts.claims import TIMEOUT_GRACE, Claim
from chordal.rules.operations.endings import may_halt
from chordal.witness.deaths import Witness
from chordal_shared.errors import StepError, Unavailable
from chordal_shared.ledger.write import LINGER_SECONDS
from chordal_shared.model.attempt import Call, Report
from chordal_shared.model.offers import Line
from chordal_shared.steps.registry import Registry
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.runner import AttemptRunner
from chordal_workers.executor.call_results import outputs_of
from chordal_workers.executor.catalog import StepCatalog
from chordal_workers.runtime.slot_table import Presence

log = logging.getLogger("chordal.worker")

T = TypeVar("T")
QUANTUM = 0.25
"""For how long a task goes on to further quick steps before it lets other messages have the slot."""
_MOST_QUANTA = 4
"""It takes further quanta while no message waits, but not so many that a drain or Flower has to."""
_OWN_COMMIT = 0.0007
"""About what a step adds to its slice's time when it cannot share a write."""
_TICK = 0.02
_KILL_AFTER = TIMEOUT_GRACE + 0.3
_CANCELLED_KILL_AFTER = 5.0
_LONGEST_PROBE = 60.0


class Slot:
    """The main thread holds `_lock` except while it is inside a step."""

    def __init__(
        self, engine: Engine, registry: Registry, queues: tuple[str, ...], presence: Presence
    ) -> None:
        self._engine = engine
        self._assignment = Assignment(engine, engine.actor, StepCatalog(registry), queues)
        self._presence = presence
        self._runner = AttemptRunner(registry, engine.ledger.settings, self)
        self._lock = threading.Lock()
        self._calling = threading.RLock()
        self._busy = threading.Event()
        self._draining = False
        self._unstarted: list[Claim] = []
        self._reports: list[tuple[Claim, Report]] = []
        self._slice_started = self._step_started = 0.0
        self._stop_at = self._look_at = math.inf
        self._cancelled = False
        self._carried = TaskSummary()
        self._logs_every_attempt = engine.ledger.settings.log_format == "json"
        JsonFormatter.running = lambda: next((claim.call for claim in self._assignment.running), None)
        self._main_thread = threading.get_ident()
        self._checked_after = -1.0
        Witness(engine.ledger).watch_for_restores()
        signal.signal(signal.SIGUSR2, self._on_interrupt)
        self._when_idle_on_sigterm = signal.signal(signal.SIGTERM, self._on_sigterm)
        threading.Thread(target=self._watch, name="watcher", daemon=True).start()

    @staticmethod
    def name_for(worker: str) -> str:
        return f"{worker}:{os.getpid()}-{secrets.token_hex(2)}"

    def run_offer(self, task_id: str, line: Line) -> str | None:
        """Returns what the task carried, or None if another copy of its message got there first."""
        return self._serve(task_id, lambda: self._assignment.take(task_id, line), None)

    def run_pool(self, task_id: str, line: Line) -> str | None:
        return self._serve(
            task_id, lambda: self._assignment.take_pooled(line, task_id, linger=True) or True, line
        )

    def run_join(self, task_id: str, run_id: str, chore: str, join: str, line: Line) -> str | None:
        def take() -> bool:
            self._assignment.take_join(run_id, chore, join, line)
            return True

        return self._serve(task_id, take, None)

    @property
    def lock_fd(self) -> int:
        return self._presence.fd

    def cancelled(self) -> bool:
        return self._cancelled or time.monotonic() > self._stop_at

    def subcall(
        self, parent: Call, impl: str, name: str, inputs: dict[str, Any], config: dict[str, str]
    ) -> dict[str, Any]:
        # One at a time, also from a step's threads, so that a crash leaves one call in doubt.
        with self._runner.shielded(), self._calling, self._lock:
            assignment = self._assignment
            if not assignment.running:
                raise StepError(f"call {name!r} was not made: its step has already ended", code="CH-4112")
            self._give_back()
            answer = self._wait_out(assignment.open_call, name, impl, config, inputs)
            if not isinstance(answer, Claim):
                return answer
            report = self._perform(answer)
            if not assignment.running[0].call.probing:
                self._turn([(answer, report)], Turn())
        return outputs_of(report, name)

    def about_to_commit(self) -> None:
        with self._lock:
            self._wait_out(self._assignment.about_to_commit)

    def _serve(self, task_id: str, take: Callable[[], bool], pool: Line | None) -> str | None:
        assignment = self._assignment
        assignment.task, assignment.sent_singles = task_id, False
        self._carried = TaskSummary()
        with self._lock:
            self._busy.set()
            self._publish_state()
            try:
                if not take():
                    return None
                self._work(pool)
            except Exception:
                # Its death is what lets others recover the work, and settle an intent that it left open.
                log.exception("slot %s failed, and is leaving its work to others", assignment.slot)
                with suppress(Exception):
                    self._turn(self._reports, Turn(give_back=True))
                os._exit(70)
            finally:
                self._busy.clear()
                self._publish_state()
        return str(self._carried)

    def _work(self, pool: Line | None) -> None:
        assignment = self._assignment
        alone = bool(assignment.offer and assignment.offer.chord)
        until, offer = time.monotonic() + QUANTUM if pool else math.inf, None
        quanta = 1
        while True:
            now = time.monotonic()
            if now >= until and quanta < _MOST_QUANTA:
                waited_for = assignment.has_messages_waiting()
                quanta, until = (_MOST_QUANTA, until) if waited_for else (quanta + 1, now + QUANTUM)
            if assignment.offer is not offer or not assignment.tickets:
                offer, self._slice_started = assignment.offer, now
            more = now < until and not (alone or self._draining)
            reports, self._reports = self._reports, []
            if reports or assignment.has_work:
                spent = bool(reports) and now - self._slice_started > SLICE_SECONDS
                next_pool = pool if more and not assignment.sent_singles else None
                self._unstarted = self._turn(reports, Turn(more, spent, next_pool))[::-1]
                if self._unstarted:
                    self._perform_claims()
                    until = min(until, time.monotonic() + QUANTUM)
            elif pool is None or not self._wait_for_pool(pool, more and not assignment.sent_singles):
                return

    def _wait_for_pool(self, pool: Line, more: bool) -> bool:
        assignment, ledger = self._assignment, self._engine.ledger
        nudged = False
        if assignment.lingering:
            nudged = (
                ledger.connection.call("BLPOP", ledger.keys.wake_up(pool.queue), LINGER_SECONDS) is not None
            )
        elif not more or assignment.asked_pool:
            return False
        # A nudge stands in for a message, so the pool is always asked after lingering.
        return (
            assignment.take_pooled(pool, linger=more and (nudged or not assignment.lingering))
            or assignment.lingering
        )

    def _perform_claims(self) -> None:
        while self._unstarted:
            claim = self._unstarted.pop()
            self._cancelled, self._stop_at = False, _deadline(claim)
            self._step_started = now = time.monotonic()
            self._look_at = now + 5 * _TICK
            report = self._perform(claim)
            self._stop_at = self._look_at = math.inf
            self._reports.append((claim, report))
            self._carried.add(claim.call, report)
            if not claim.call.probing:
                commit = _OWN_COMMIT if claim.call.contract.guarded else 0.0
                self._engine.durations.observe(claim.at.node, report.seconds + commit)
                self._engine.latencies.observe(claim.at.node.impl or "", report.seconds)
            if report.failure or self._logs_every_attempt:
                log_attempt(claim.call, report)
            if _may_halt(claim, report) or now + report.seconds - self._slice_started > SLICE_SECONDS:
                self._return_unstarted()

    def _perform(self, claim: Claim) -> Report:
        if self._engine.ledger.connection.failed_at > self._checked_after and claim.call.contract.guarded:
            self._refuse_restored_ledger()
        self._assignment.running.append(claim)
        self._publish_state()
        self._lock.release()
        try:
            return self._runner.perform(claim.call)
        finally:
            with self._calling:  # A thread that the step left behind may be in the middle of a call.
                self._lock.acquire()
            self._assignment.running.pop()
            self._publish_state()

    def _refuse_restored_ledger(self) -> None:
        """On a new connection, no effect is sent until the store has been asked, however long that takes."""
        ledger = self._engine.ledger
        self._checked_after = ledger.connection.failed_at
        self._wait_out(lambda: Witness(ledger).look_for_restore())
        ledger.apply_anyway(ledger.write())
        if ledger.epoch != self._assignment.epoch:
            log.warning("Redis was restored from a backup, so slot %s starts afresh", self._assignment.slot)
            os._exit(70)

    def _wait_out(self, action: Callable[..., T], *args: Any) -> T:
        """Repeats it while the store is away. The link does so for Redis."""
        while True:
            try:
                return action(*args)
            except Unavailable as error:
                log.warning("slot %s is waiting: %s", self._assignment.slot, error)
                time.sleep(1.0)

    def _turn(self, reports: list[tuple[Claim, Report]], turn: Turn) -> list[Claim]:
        return self._wait_out(self._assignment.turn, reports, turn)

    def _return_unstarted(self) -> None:
        self._assignment.tickets.extendleft((claim.at.id, claim.call.fence - 1) for claim in self._unstarted)
        self._unstarted = []

    def _give_back(self) -> None:
        """While a step runs on: commits what came before it, and offers what was to come after."""
        assignment = self._assignment
        if (
            self._reports
            or self._unstarted
            or assignment.tickets
            or assignment.chores
            or assignment.running[0].batched
        ):
            self._return_unstarted()
            reports, self._reports = self._reports, []
            self._turn(reports, Turn(give_back=True))
            while assignment.chores:
                self._turn([], Turn(give_back=True))
            self._publish_state()

    def _publish_state(self) -> None:
        running = self._assignment.running
        killable = self._stop_at < math.inf and running and all(_may_interrupt(c.call) for c in running)
        kill_at = (
            self._stop_at + (_CANCELLED_KILL_AFTER if self._cancelled else _KILL_AFTER) if killable else 0.0
        )
        blocking_since = (
            self._step_started if running and (self._unstarted or self._assignment.tickets) else 0.0
        )
        seen = self._engine.ledger.seen
        stoppable_since = (
            self._step_started if len(running) == 1 and not running[0].call.contract.guarded else 0.0
        )
        self._presence.update(
            kill_at, seen, blocking_since, len(self._reports) + 1, self._busy.is_set(), stoppable_since
        )

    def _watch(self) -> None:
        worker = os.getppid()
        while True:
            while not self._busy.wait(SHARE_EVERY):
                self._share_latencies()
            time.sleep(_TICK)
            if os.getppid() != worker:
                os._exit(70)
            try:
                self._look()
            except Exception:
                log.exception("slot %s failed, and is leaving its work to others", self._assignment.slot)
                os._exit(70)

    def _share_latencies(self) -> None:
        """An idle slot makes no write for them to ride on."""
        ledger, latencies = self._engine.ledger, self._engine.latencies
        if latencies.untold and self._lock.acquire(blocking=False):
            try:
                if latencies.share(write := ledger.write()):
                    ledger.apply_anyway(write)
                    latencies.shared()
            except Unavailable as error:
                log.warning("%s", error)
            finally:
                self._lock.release()

    def _look(self) -> None:
        now, assignment = time.monotonic(), self._assignment
        if now > self._stop_at and all(_may_interrupt(claim.call) for claim in assignment.running):
            signal.pthread_kill(self._main_thread, signal.SIGUSR2)
            time.sleep(5 * _TICK)
        if (
            now - self._slice_started < SLICE_SECONDS
            or now - self._step_started < _TICK
            or not assignment.running
        ):
            return
        with self._lock:
            if not assignment.running:
                return
            claim = assignment.running[0]
            self._give_back()
        if now > self._look_at:
            try:
                held, wanted = assignment.is_wanted(claim)
            except Exception as error:  # The step may be about to return a receipt, so it goes on.
                log.warning(
                    "slot %s cannot tell whether its step is still wanted: %r", assignment.slot, error
                )
                held = wanted = True
            with self._lock:
                if assignment.running and assignment.running[0] is claim:
                    self._look_at = now + min((now - self._step_started) / 4, 1.0)
                    self._cancelled = self._cancelled or not wanted
                    if not held and (claim.call.probing or not claim.call.contract.guarded):
                        self._stop_at = min(self._stop_at, now)
                        self._publish_state()

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        runner = self._runner
        stoppable = all(_may_interrupt(claim.call) for claim in self._assignment.running)
        if runner.interruptible and stoppable and time.monotonic() > self._stop_at:
            raise Interrupted

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """A signal sent to the whole process group must not interrupt a step."""
        self._draining = True
        if not self._busy.is_set() and callable(self._when_idle_on_sigterm):
            self._when_idle_on_sigterm(number, frame)


def _may_halt(claim: Claim, report: Report) -> bool:
    """Once a failure stops the run, nothing more may start."""
    if report.ending in ("declined", "raised") and report.failure:
        return may_halt(claim.at, claim.call.attempt, report.failure)
    return report.ending != "returned"


def _may_interrupt(call: Call) -> bool:
    return call.probing or call.contract.idempotent


def _deadline(claim: Claim) -> float:
    call, timeout = claim.call, claim.at.node.timeout
    if call.probing:
        return time.monotonic() + min(max(call.contract.patience, 5.0), _LONGEST_PROBE)
    return time.monotonic() + timeout.seconds if timeout else math.inf
