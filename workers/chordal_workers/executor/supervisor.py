"""Stops a slot's overdue steps, names one that blocks the event loop, and shows the keeper what it must know.

The keeper can stop a step only by killing its process. So a slot shows it a time to do that, ahead of each
step, as one that holds the GIL stops this code too. For overlapping steps that time is put off again and
again, for as long as the others would lose more by it than they lose by waiting.
"""

import asyncio
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence

from chordal.engine.executor import Executor
from chordal.engine.recovery import progress_mark
from chordal.engine.running import RunningAttempt
from chordal.engine.watchdog import TICK, Watchdog
from chordal.rules.attempts.claims import TIMEOUT_GRACE
from chordal_shared.model.attempt import Invocation
from chordal_workers.attempt.runner import AttemptRunner
from chordal_workers.executor.slot_table import SlotEntry

log = logging.getLogger("chordal.worker")

LOOP_BLOCKED = "CH-4300"
_BLOCKED_AFTER = 0.25
_INTERRUPT_EVERY = 5 * TICK
_KILL_AFTER = TIMEOUT_GRACE + 0.3
_KILL_MUCH_LATER = 5.0
_ORPHANED = 70


class Supervisor:
    """Make it in the main thread. Any thread may call `show`, and one calls `tick` while the slot is busy."""

    def __init__(
        self, executor: Executor, watchdog: Watchdog, runner: AttemptRunner, entry: SlotEntry
    ) -> None:
        self._executor, self._watchdog, self._runner, self._entry = executor, watchdog, runner, entry
        self._ledger = executor.engine.ledger
        self._main_thread, self._worker = threading.get_ident(), os.getppid()
        self.loop_watch = LoopWatch(runner)
        self._showing = threading.Lock()
        self._busy = False
        self._interrupted_at = self._ticked_at = 0.0
        self._kill_at = math.inf
        """For the overlapping steps."""

    def show(self, busy: bool | None = None, launched: Sequence[RunningAttempt] = ()) -> None:
        """Updates the slot's row. `launched` are overlapping steps that are about to start."""
        executor = self._executor
        with self._showing:
            if busy is not None:
                self._busy = busy
            if launched:
                self._ticked_at = launched[0].started
                self._kill_at = min(self._kill_at, _first_deadline(launched) + _KILL_MUCH_LATER)
            kill_at = blocking_since = stoppable_since = 0.0
            mark = 0
            if step := executor.blocking:
                if step.deadline < math.inf and step.may_interrupt:
                    kill_at = _kill_time(step)
                if executor.unstarted or executor.holdings.due:
                    assignment = step.assignment
                    blocking_since, mark = (
                        step.started,
                        progress_mark(assignment.name, len(assignment.reports) + 1),
                    )
                if not (step.open_calls or step.claim.invocation.contract.guarded):
                    stoppable_since = step.started
            elif executor.overlapping:
                kill_at, stoppable_since = self._kill_at if self._kill_at < math.inf else 0.0, self._ticked_at
            else:
                self._kill_at = math.inf
            if executor.capacity.intents and executor.overlapping:
                kill_at = stoppable_since = 0.0  # A person would have to settle that effect.
            self._entry.update(self._ledger.seen, kill_at, blocking_since, mark, self._busy, stoppable_since)

    def tick(self) -> None:
        if os.getppid() != self._worker:
            os._exit(_ORPHANED)
        executor, now = self._executor, time.monotonic()
        overdue = self._watchdog.overdue() if executor.timed else []
        if overdue and now - self._interrupted_at >= _INTERRUPT_EVERY:
            self._interrupted_at = now
            for step in overdue:
                if step.claim.overlaps:
                    self._runner.interrupt(step.claim.invocation)
                else:
                    signal.pthread_kill(self._main_thread, signal.SIGUSR2)
        calls = executor.calls
        calls.is_loop_waited_for = self._runner.is_loop_waited_for
        is_loop_shared = executor.overlapping or (calls.any_wait and calls.is_loop_waited_for)
        calls.blocks_loop = blocker = self.loop_watch.look(now) if is_loop_shared else None
        if executor.overlapping:
            with self._showing:
                self._ticked_at, self._kill_at = now, self._next_kill_time(overdue, blocker, now)
        if executor.overlapping or executor.timed:
            self.show()

    def _next_kill_time(self, overdue: list[RunningAttempt], blocker: Invocation | None, now: float) -> float:
        if stuck := [step for step in overdue if step.claim.invocation is blocker]:
            return _kill_time(stuck[0])
        if overdue and len(overdue) >= len(self._executor.overlapping):
            return max(map(_kill_time, overdue))
        return max(_first_deadline(tuple(self._executor.timed)), now) + _KILL_MUCH_LATER


class LoopWatch:
    """Finds the step that keeps the event loop from going round, and names it once in each attempt."""

    def __init__(self, runner: AttemptRunner) -> None:
        self._runner = runner
        self._thread = 0
        self._is_pinging = False
        self._task: asyncio.Task[object] | None = None
        self._since = 0.0
        self._named: Invocation | None = None

    def look(self, now: float) -> Invocation | None:
        """The attempt that is blocking the loop now."""
        loop = self._runner.loop
        if not self._is_pinging:
            self._is_pinging, self._task = True, None
            loop.call_soon_threadsafe(self.note_turn)
            return None
        if (task := asyncio.current_task(loop)) is not self._task or task is None:
            self._task, self._since = task, now
        if task is None or now - self._since < _BLOCKED_AFTER:
            return None
        blocker = self._runner.invocation_of(task)
        if blocker is not None and blocker is not self._named:
            self._named = blocker
            self._name(blocker)
        return blocker

    def note_turn(self) -> None:
        """Called by the loop, which shows that it goes round, and in which thread."""
        self._is_pinging, self._thread = False, threading.get_ident()

    def _name(self, blocker: Invocation) -> None:
        frame = sys._current_frames().get(self._thread)
        where = f", at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        message = (
            f"{LOOP_BLOCKED} step {blocker.node.impl!r} is blocking the event loop{where}, so the other "
            "async steps of its process cannot go on; await something there, or make it a plain function "
            "with threaded=True"
        )
        log.warning("run %r: %s: %s", blocker.run_id, blocker.operation, message)
        self._runner.write_to_log(blocker, f"WARNING: {message}")


def _kill_time(step: RunningAttempt) -> float:
    return step.deadline + (_KILL_MUCH_LATER if step.cancelled else _KILL_AFTER)


def _first_deadline(steps: Sequence[RunningAttempt]) -> float:
    """The earliest at which one of them may be interrupted."""
    first = math.inf
    for step in steps:
        if step.deadline < first and step.may_interrupt:
            first = step.deadline
    return first
