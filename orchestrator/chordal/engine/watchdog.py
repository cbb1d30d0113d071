"""Watches an executor's running steps, for which time passes while the executor gets no events.

It gives back what waits behind a slow step, finds out that a step has been cancelled or lost, and says when
a step is to be interrupted. Like the executor it never sleeps or signals: its driver calls it every `TICK`.
"""

import logging

from chordal.engine.dispatch.offers import BATCH_SECONDS
from chordal.engine.executor import Executor, RunningAttempt, Send
from chordal.rules.attempts.claims import Claim
from chordal.rules.operations.halts import halt_over
from chordal.rules.transaction import Transaction

log = logging.getLogger("chordal.worker")

TICK = 0.02
_FIRST_CHECK = 0.1
_LONGEST_BETWEEN_CHECKS = 1.0


class Watchdog:
    """It may run in another thread than the executor, which it changes only through `send`."""

    def __init__(self, executor: Executor, send: Send) -> None:
        self._executor, self._send = executor, send

    def overdue(self) -> list[RunningAttempt]:
        """The steps to interrupt now. It takes no lock and does no I/O, so a signal handler may ask."""
        now = self._executor.clock()
        return [step for step in tuple(self._executor.steps) if now > step.deadline and step.may_interrupt]

    def time_passed(self) -> None:
        executor = self._executor
        now = executor.clock()
        if now - executor.batch_started < BATCH_SECONDS:
            return
        for step in tuple(executor.steps):
            seconds = now - step.started
            if seconds >= TICK:
                self._send(executor.batch_overran, step)
            # The longer a step has run, the less often its run is asked.
            due = max(step.checked + min(step.checked / 4, _LONGEST_BETWEEN_CHECKS), _FIRST_CHECK)
            if seconds > due and not step.ended:
                has_lease, wanted = self._check(step.claim)
                self._send(executor.step_checked, step, has_lease=has_lease, wanted=wanted)

    def _check(self, claim: Claim) -> tuple[bool, bool]:
        """Whether this slot still holds the operation, and whether its run still wants it."""
        assignment = self._executor.assignment
        try:
            run = assignment.engine.new_snapshot(claim.invocation.run_id)
            run.refresh([claim.ref.id, *filter(None, (ref.scope.halt_field for ref in claim.ref.outwards()))])
            op = (tx := Transaction(run)).read(claim.ref.id)
            if op is None or op.holder != assignment.slot or op.fence != claim.invocation.fence:
                return False, False
            return True, not op.lost_race and not halt_over(tx, claim.ref)
        except Exception as error:  # The step may be about to return a receipt, so it goes on.
            log.warning("slot %s cannot tell whether its step is still wanted: %r", assignment.slot, error)
            return True, True
