"""Pairs each deferred task with its rule, and does the tasks that a transaction has queued."""

from collections.abc import Callable
from functools import partial
from typing import TypeVarTuple

from msgspec.structs import astuple

from chordal.rules import allowances, approvals, containment, waits
from chordal.rules.attempts import calls, reports
from chordal.rules.effects import reconciliation
from chordal.rules.graph import compensation, loops, progress, starting, stopping
from chordal.rules.limits import permits
from chordal.rules.reuse import replay
from chordal.rules.transaction import Transaction
from chordal_shared.model import deferred
from chordal_shared.model.deferred import DeferredTask
from chordal_shared.model.plan import MOST_IN_A_WRITE

Fields = TypeVarTuple("Fields")
_FULL = 4 * MOST_IN_A_WRITE

RULES: dict[str, Callable[..., None]] = {}
"""The rule for each stored name."""


def _rule_for(
    task: Callable[[*Fields], DeferredTask],
) -> Callable[[Callable[[Transaction, *Fields], None]], None]:
    """Registers a rule. It takes two calls, so that mypy checks the rule's arguments against the fields."""
    return partial(RULES.__setitem__, task.name)  # type: ignore[attr-defined]


_rule_for(deferred.OpenGraph)(progress.open_graph)
_rule_for(deferred.NotifyMoreTargets)(progress.notify_targets)
_rule_for(deferred.EvaluateJoin)(progress.evaluate_join)
_rule_for(deferred.CloseGraph)(progress.close_graph)
_rule_for(deferred.AdvanceLoop)(loops.advance_loop)
_rule_for(deferred.AdvanceIteration)(loops.advance_iteration)
_rule_for(deferred.RetryOperation)(starting.retry)
_rule_for(deferred.StopChildren)(stopping.stop_children)
_rule_for(deferred.CancelLosers)(stopping.cancel_losers)
_rule_for(deferred.AdvanceCompensation)(compensation.advance_compensation)
_rule_for(deferred.AdvanceWaveMember)(compensation.advance_compensation)
_rule_for(deferred.RecordCompensator)(compensation.record_compensator)
_rule_for(deferred.TimeOutAttempt)(reports.time_out)
_rule_for(deferred.NotifyCaller)(calls.called)
_rule_for(deferred.RecheckEffect)(reconciliation.recheck)
_rule_for(deferred.FreeHeldPermits)(reconciliation.free_permits)
_rule_for(deferred.EndTimedWait)(waits.end_timed_wait)
_rule_for(deferred.WakeWaiters)(waits.wake_waiters)
_rule_for(deferred.RecheckWait)(waits.recheck_wait)
_rule_for(deferred.Escalate)(approvals.escalate)
_rule_for(deferred.EndReplay)(replay.end_replay)
_rule_for(deferred.AcceptPermit)(permits.accept)
_rule_for(deferred.ForfeitPermits)(permits.forfeit)
_rule_for(deferred.GrantPermits)(allowances.grant_permits)
_rule_for(deferred.CountStart)(allowances.count_start)
_rule_for(deferred.ReturnTimedPermits)(allowances.return_permits)
_rule_for(deferred.AbandonRun)(containment.abandon_run)


def work_through(tx: Transaction) -> None:
    """Does the pending tasks, and those that they queue. Once the write is full, the rest are follow-ups."""
    pending = tx.pending
    while pending:
        task = pending.popleft()
        rule = RULES.get(task.name)
        if failure := tx.enter(task):
            containment.after_failed_task(tx, task, failure)
        elif rule is None:
            containment.put_off(tx, task)  # A later version's workers may know it.
        elif tx.work < _FULL or isinstance(task, deferred.NotifyCaller):
            # A caller always learns of its call's end in the same write.
            rule(tx, *astuple(task))
        else:
            tx.is_partial = True
            tx.do_in_later_write(task)
        tx.part = None
