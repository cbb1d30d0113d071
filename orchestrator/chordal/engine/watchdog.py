"""Watches an executor's running steps, for which time passes while the executor gets no events.

It gives back what waits behind a slow step, finds out that a step has been cancelled or lost, and says when
a step is to be interrupted. Like the executor it never sleeps or signals: its driver calls it every `TICK`.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence

from chordal.engine.dispatch.offers import BATCH_SECONDS
from chordal.engine.executor import Executor, Send
from chordal.engine.running import RunningAttempt
from chordal.engine.snapshot import refresh_all
from chordal.rules.operations.halts import halt_over
from chordal.rules.transaction import Transaction

log = logging.getLogger("chordal.worker")

TICK = 0.02
_FIRST_CHECK = 0.1
_LONGEST_BETWEEN_CHECKS = 1.0
_FIRST_OVERLAPPING_CHECK, _BETWEEN_ROUNDS = 0.5, 0.2
_MOST_IN_A_ROUND = 1000
"""Overlapping steps are checked in rounds, whose size and pace bound what thousands of them cost."""


class Watchdog:
    """It may run in another thread than the executor, which it changes only through `send`."""

    def __init__(self, executor: Executor, send: Send) -> None:
        self._executor, self._send = executor, send
        self._checked_at = 0.0

    def overdue(self) -> list[RunningAttempt]:
        """The steps to interrupt now. It takes no lock and does no I/O, so a signal handler may ask."""
        now = self._executor.clock()
        return [step for step in tuple(self._executor.timed) if now > step.deadline and step.may_interrupt]

    def time_passed(self) -> None:
        executor = self._executor
        now, due = executor.clock(), []
        if (step := executor.blocking) and now - executor.batch_started >= BATCH_SECONDS:
            if now - step.started >= TICK:
                self._send(executor.batch_overran, step)
            due = _due_for_check([step], now, _FIRST_CHECK)
        if executor.overlapping and now - self._checked_at >= _BETWEEN_ROUNDS:
            self._checked_at = now
            due += _due_for_check(tuple(executor.overlapping), now, _FIRST_OVERLAPPING_CHECK)
        if len(due) > _MOST_IN_A_ROUND:
            due = sorted(due, key=lambda step: step.started + step.checked)[:_MOST_IN_A_ROUND]
        if due:
            self._send(self._tell, self._check(due))

    def _tell(self, findings: dict[RunningAttempt, tuple[bool, bool]]) -> None:
        for step, (has_lease, wanted) in findings.items():
            self._executor.step_checked(step, has_lease=has_lease, wanted=wanted)

    def _check(self, steps: list[RunningAttempt]) -> dict[RunningAttempt, tuple[bool, bool]]:
        """For each, whether this slot still holds the operation, and whether its run still wants it."""
        engine, findings = self._executor.engine, dict.fromkeys(steps, (True, True))
        by_run = defaultdict(list)
        for step in steps:
            by_run[step.claim.invocation.run_id].append(step)
        runs = {engine.new_snapshot(run_id): own for run_id, own in by_run.items()}
        refresh_all(engine.ledger, [(run, _fields_of(own)) for run, own in runs.items()])
        for run, own in runs.items():
            try:
                tx = Transaction(run)
                for step in own:
                    op, claim = tx.read(step.claim.ref.id), step.claim
                    if op is None or op.holder != engine.actor or op.fence != claim.invocation.fence:
                        findings[step] = False, False
                    else:
                        findings[step] = True, not op.lost_race and not halt_over(tx, claim.ref)
            except Exception as error:  # The step may be about to return a receipt, so it goes on.
                log.warning("slot %s cannot tell whether its step is still wanted: %r", engine.actor, error)
        return findings


def _due_for_check(steps: Sequence[RunningAttempt], now: float, first: float) -> list[RunningAttempt]:
    """The longer a step has run, the less often its run is asked."""
    return [
        step
        for step in steps
        if now - step.started > first
        and now - step.started > step.checked + min(step.checked / 4, _LONGEST_BETWEEN_CHECKS)
    ]


def _fields_of(steps: list[RunningAttempt]) -> list[str]:
    refs = [step.claim.ref for step in steps]
    halts = {field for ref in refs for outer in ref.outwards() if (field := outer.scope.halt_field)}
    return [*(ref.id for ref in refs), *halts]
