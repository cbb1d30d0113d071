"""Pairs each deferred task with its rule, and does the tasks that a transaction has queued."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec

from chordal.rules import containment, waits
from chordal.rules.attempts import calls, reports
from chordal.rules.effects import reconciliation
from chordal.rules.graph import compensation, loops, progress, starting, stopping
from chordal.rules.limits import allowances, permits
from chordal.rules.reuse import replay
from chordal.rules.transaction import Transaction
from chordal_shared.model import deferred
from chordal_shared.model.deferred import DeferredTask
from chordal_shared.model.plan import BATCH

P = ParamSpec("P")
_FULL = 4 * BATCH

RULES: dict[str, Callable[..., None]] = {}
"""The rule for each stored name."""


def _pair(task: Callable[P, DeferredTask], rule: Callable[Concatenate[Transaction, P], None]) -> None:
    """The signature has mypy check that the task's fields are the rule's arguments."""
    RULES[task.name] = rule  # type: ignore[attr-defined]


_pair(deferred.OpenGraph, progress.open_graph)
_pair(deferred.NotifyMoreTargets, progress.notify_targets)
_pair(deferred.EvaluateJoin, progress.evaluate_join)
_pair(deferred.CloseGraph, progress.close_graph)
_pair(deferred.AdvanceLoop, loops.advance_loop)
_pair(deferred.AdvanceIteration, loops.advance_iteration)
_pair(deferred.RetryOperation, starting.retry)
_pair(deferred.StopChildren, stopping.stop_children)
_pair(deferred.CancelLosers, stopping.cancel_losers)
_pair(deferred.AdvanceCompensation, compensation.advance_compensation)
_pair(deferred.RecordCompensator, compensation.record_compensator)
_pair(deferred.TimeOutAttempt, reports.time_out)
_pair(deferred.NotifyCaller, calls.called)
_pair(deferred.RecheckEffect, reconciliation.recheck)
_pair(deferred.FreeHeldPermits, reconciliation.free_permits)
_pair(deferred.EndTimedWait, waits.end_timed_wait)
_pair(deferred.WakeWaiters, waits.wake_waiters)
_pair(deferred.RecheckWait, waits.recheck_wait)
_pair(deferred.EndReplay, replay.end_replay)
_pair(deferred.AcceptPermit, permits.accept)
_pair(deferred.ForfeitPermits, permits.forfeit)
_pair(deferred.GrantPermits, allowances.grant_permits)
_pair(deferred.CountStart, allowances.count_start)
_pair(deferred.ReturnTimedPermits, allowances.return_permits)
_pair(deferred.AbandonRun, containment.abandon_run)


def work_through(tx: Transaction) -> None:
    """Does the pending tasks, and those that they queue. Once the write is full, the rest are follow-ups."""
    pending = tx.pending
    while pending:
        task = pending.popleft()
        name, arguments = task.stored()
        if failure := tx.enter(task):
            containment.after_failed_task(tx, task, failure)
        elif name not in RULES:
            containment.put_off(tx, task)  # A later version's workers may know it.
        elif tx.work < _FULL or isinstance(task, deferred.NotifyCaller):
            # A caller always learns of its call's end in the same write.
            RULES[name](tx, *arguments)
        else:
            tx.is_partial = True
            tx.do_in_later_write(task)
        tx.leave()


# OLD
CHORES = RULES
