"""Asks the ledger to change allowances: to take a permit, to wait for one, or to give one back.

A permit counts against concurrency from its grant until it is given back. Against a rate it counts from its
grant until one period after its step has started, since the step may start at any moment in between.
"""

import math
from collections.abc import Sequence

import msgspec

from chordal.rules.graph_index import OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared.model import deferred
from chordal_shared.model.deferred import FLEET
from chordal_shared.model.fields import allowance_of
from chordal_shared.model.permits import Allowance, AllowanceChange, Permit
from chordal_shared.model.plan import Limit, Node
from chordal_shared.model.records import Operation

_PRIORITIES = {"high": 1, "normal": 2, "low": 3}
_TIMER_ROUNDING = 0.002
_LONGEST_STOP = 8.0
"""By when a cancelled step has stopped, or been killed."""
_LONGEST_BATCH = 1.0
_UNUSED = Allowance()
_UNKNOWN = -1
_encode = msgspec.json.Encoder().encode


def limits_in_order(node: Node) -> Sequence[Limit]:
    """The node's limits. Those with keys come first, since holding one of them keeps fewer others waiting."""
    limits = node.limits
    return limits if len(limits) == 1 else sorted(limits, key=lambda limit: (limit.key is None, limit.name))


def take(tx: Transaction, field: str, permit: Permit) -> bool:
    """Takes a permit if there seems to be room and nobody waits. The commit checks that."""
    name, terms = allowance_of(field), permit.terms
    change, known = _change_to(tx, name), tx.guess(name, Allowance) or _UNUSED
    weight = permit.weight if terms.rate else 0
    most_held = (terms.concurrency or math.inf) - change.held - 1
    most_used = (terms.rate or math.inf) - change.used - weight
    is_contended = change.has_waiters or known.paused_until or known.waiting
    if is_contended or known.held > most_held or known.used > most_used:
        return False
    change.most_held, change.most_used = min(change.most_held, most_held), min(change.most_used, most_used)
    change.held, change.used = change.held + 1, change.used + weight
    change.actions.append(("take", field, _encode(permit).decode(), weight))
    return True


def wait(tx: Transaction, ref: OperationRef, field: str, permit: Permit, *, urgent: bool) -> None:
    """Puts a permit on the waiting list. Runs take turns there, and so do a run's outermost loops."""
    change = _change_to(tx, allowance_of(field))
    waiter = msgspec.structs.replace(permit, stage="waiting", urgent=urgent)
    loops = [outer.id for outer in ref.outwards()[1:] if outer.node.loop]
    line = "\n".join((tx.run.id, *loops[-1:]))
    priority = _PRIORITIES["high" if urgent else ref.node.priority]
    change.actions.append(("wait", field, _encode(waiter).decode(), priority, line))
    change.has_waiters = True


def release_permits(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Gives the operation's permits back to the fleet, or takes them off their waiting lists."""
    if not op.permits:
        return
    tx.cancel_timer(deferred.ForfeitPermits(ref.id, op.permits[0]))
    has_all = op.waiting != "limit"
    if op.holder or op.in_batch:
        # The step may still be running. Its slot gives them back sooner if it reports.
        delay = _LONGEST_STOP if op.holder else _LONGEST_BATCH
        tx.set_timer(delay, deferred.ReturnPermits(op.permits, True), run=FLEET)
    else:
        started, seconds = has_all and op.state == "RUNNING", tx.seconds.get(ref.id, _UNKNOWN)
        for field, limit in zip(op.permits, limits_in_order(ref.node), strict=True):
            used = op.usage.get(limit.unit, _UNKNOWN) if op.usage and limit.weight else _UNKNOWN
            change = _change_to(tx, allowance_of(field))
            change.actions.append(("give_back", field, started, seconds, used))
            change.held -= has_all
            if started and limit.rate:
                tx.cancel_timer(deferred.CountStart(field), run=FLEET)
    op.permits, op.in_batch, op.usage = (), False, None


def pause(tx: Transaction, field: str, seconds: float) -> None:
    """Grants no more of a permit's allowance for a while."""
    change = _change_to(tx, allowance_of(field))
    change.actions.append(("pause", seconds))
    change.has_waiters, change.paused_for = True, max(change.paused_for, seconds + 2 * _TIMER_ROUNDING)


def paused_for(tx: Transaction, field: str) -> float:
    """The seconds left of a pause of a permit's allowance. The commit checks an answer of none."""
    name = allowance_of(field)
    change, known = _change_to(tx, name), tx.guess(name, Allowance)
    left = known.paused_until + _TIMER_ROUNDING - tx.run.now() if known and known.paused_until else 0.0
    if (left := max(left, change.paused_for)) > 0:
        return left + _TIMER_ROUNDING
    change.must_be_unpaused = True
    return 0.0


# Deferred tasks.


def grant_permits(tx: Transaction, allowance: str) -> None:
    """Grants the permits that time has made room for, and removes an allowance that is no longer in use."""
    _change_to(tx, allowance).actions.append(("look",))


def count_start(tx: Transaction, field: str) -> None:
    """Counts a permit's step against the rate, as having started now."""
    _change_to(tx, allowance_of(field)).actions.append(("count", field))


def return_permits(
    tx: Transaction, permits: Sequence[str], started: bool, seconds: float | None = None
) -> None:
    """Gives back the permits of a step that was still running when its operation ended."""
    for field in permits:
        action = ("give_back", field, started, _UNKNOWN if seconds is None else seconds, _UNKNOWN)
        _change_to(tx, allowance_of(field)).actions.append(action)
        tx.cancel_timer(deferred.CountStart(field), run=FLEET)


def _change_to(tx: Transaction, allowance: str) -> AllowanceChange:
    changes = tx.outbox.allowances
    return changes.get(allowance) or changes.setdefault(allowance, AllowanceChange())
