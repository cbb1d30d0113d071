"""When an operation takes its permits. It is offered only once it has them all, so waiting holds no slot.

Permits are taken one by one, in an order that is the same everywhere, and kept while waiting for the next.
So a step with several limits can neither deadlock nor be passed over for ever.
"""

import math
from functools import lru_cache

from chordal.language.expressions.evaluation import evaluate
from chordal.rules import allowances
from chordal.rules.allowances import limits_in_order, release_permits
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader
from chordal.rules.operations.endings import fail
from chordal.rules.transaction import Transaction
from chordal_shared import identities, values
from chordal_shared.errors import Fault
from chordal_shared.model import deferred
from chordal_shared.model.deferred import FLEET
from chordal_shared.model.fields import ALLOWANCE, is_permit_for, permit_field
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.permits import Permit, Terms
from chordal_shared.model.plan import Limit
from chordal_shared.model.records import Operation

LONGEST_PAUSE = 3600.0
_LONGEST_START = 0.25
"""A step starts a little after its claim, so the start is dated at the step's end, or this much later."""


def offer(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Offers an operation now, or when its limits allow."""
    if not ref.node.limits or op.state != READY:
        tx.offer(ref, op)
        return
    try:
        has_all = _ask(tx, ref, op, urgent=False)
    except Fault as fault:
        fail(tx, ref, op, fault.failure)
        return
    if has_all:
        _offer_with_permits(tx, ref, op, urgent=False)


def accept(tx: Transaction, operation: str, field: str, urgent: bool) -> None:
    """Takes a granted permit, and asks for the rest. With the last, offers the operation."""
    op = tx.read(operation)
    if op is None or op.waiting != "limit" or field not in op.permits:
        return
    ref, op = tx.locate(operation), tx.edit(operation)
    following = op.permits.index(field) + 1
    rest = [_permit(tx, ref, limit) for limit in limits_in_order(ref.node)[following:]]
    if _take(tx, ref, op, rest, urgent=urgent):
        op.waiting = None
        _offer_with_permits(tx, ref, op, urgent=urgent)


def forfeit(tx: Transaction, operation: str, field: str) -> None:
    """Gives up the permits of an operation that no slot has claimed. It comes first when a slot does."""
    op = tx.read(operation)
    if op is None or op.state != READY or op.waiting or field not in op.permits:
        return
    ref, op = tx.locate(operation), tx.edit(operation)
    if op.in_batch:  # It may be running this moment. If it is still ready after another lease, it is not.
        op.in_batch = False
        tx.set_timer(tx.run.settings.lease, deferred.ForfeitPermits(operation, field))
    else:
        release_permits(tx, ref, op)


def may_start(tx: Transaction, ref: OperationRef) -> bool:
    """Whether an attempt or a resend may be claimed. If not, the operation is offered again when it may."""
    op = tx.edit(ref.id)
    op.in_batch = False
    if op.permits and not is_permit_for(op.permits[0], op.attempt):
        release_permits(tx, ref, op)  # They were for the attempt before.
    if not op.permits and not _ask(tx, ref, op, urgent=True):
        return False
    if pause := _paused_for(tx, ref, op):
        op.waiting, op.fence = "limit", op.fence + 1
        tx.set_timer(pause, deferred.AcceptPermit(ref.id, op.permits[-1], False))
    return not pause


def may_start_in_batch(tx: Transaction, ref: OperationRef, op: Operation) -> bool:
    """Whether it may have a batched claim. If so, its permits are kept from being forfeited meanwhile."""
    if not op.permits or _paused_for(tx, ref, op):
        return False
    tx.edit(ref.id).in_batch = True
    return True


def note_start(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Has a claimed step counted against its rates, if it has not ended by then."""
    op.in_batch = False
    for field, limit in _rates(ref, op):
        tx.set_timer(min(_LONGEST_START, limit.per), deferred.CountStart(field), run=FLEET)


def after_lost_batch(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Counts a start that a lost slot may have made, and leaves the next claim to ask for new permits."""
    for field, _ in _rates(ref, op):
        allowances.count_start(tx, field)
    op.in_batch = False
    release_permits(tx, ref, op)


def hold_back(tx: Transaction, ref: OperationRef, op: Operation, seconds: float) -> None:
    """Applies a remote system's Retry-After to all who share the operation's rate limits."""
    for field, _ in _rates(ref, op):
        allowances.pause(tx, field, min(seconds, LONGEST_PAUSE))


def _ask(tx: Transaction, ref: OperationRef, op: Operation, *, urgent: bool) -> bool:
    """Asks for all its permits, and says whether it has them. Raises `Fault` for a bad key or weight."""
    limits = limits_in_order(ref.node)
    wanted = [_permit(tx, ref, limit) for limit in limits]
    op.permits = tuple(
        [
            permit_field(_allowance(tx, ref, limit), tx.run.id, ref.id, op.fence, op.attempt)
            for limit in limits
        ]
    )
    return _take(tx, ref, op, wanted, urgent=urgent)


def _take(tx: Transaction, ref: OperationRef, op: Operation, wanted: list[Permit], *, urgent: bool) -> bool:
    """Takes the last of its permits, which are `wanted`, up to one that it must wait for."""
    for field, permit in zip(op.permits[len(op.permits) - len(wanted) :], wanted, strict=True):
        if not allowances.take(tx, field, permit):
            op.waiting, op.fence = "limit", op.fence + 1
            allowances.wait(tx, ref, field, permit, urgent=urgent)
            return False
    return True


def _offer_with_permits(tx: Transaction, ref: OperationRef, op: Operation, *, urgent: bool) -> None:
    tx.offer(ref, op)
    if not urgent:
        tx.set_timer(tx.run.settings.lease, deferred.ForfeitPermits(ref.id, op.permits[0]))


def _permit(tx: Transaction, ref: OperationRef, limit: Limit) -> Permit:
    weight = evaluate(limit.weight, Reader(tx, ref.scope)) if limit.weight else 1
    if type(weight) not in (int, float) or not 0 <= weight <= (limit.rate or 1):
        problem = f"must be a number from 0 to its rate of {limit.rate}"
        shown = f"{values.encode(weight).decode():.80}"
        raise Fault("CH-4342", f"the weight under limit {limit.name!r} {problem}, and is {shown}")
    terms = Terms(limit.name, limit.concurrency, limit.rate, limit.per)
    return Permit(tx.run.id, ref.id, terms, math.ceil(weight), "granted")


def _allowance(tx: Transaction, ref: OperationRef, limit: Limit) -> str:
    key = values.encode(evaluate(limit.key, Reader(tx, ref.scope))) if limit.key else b""
    return _allowance_at(limit.name, key) if key else _unkeyed_allowance(limit.name, key)


def _allowance_at(name: str, key: bytes) -> str:
    return ALLOWANCE + identities.digest(name.encode() + b"\0" + key)[-32:]


_unkeyed_allowance = lru_cache(1024)(_allowance_at)


def _paused_for(tx: Transaction, ref: OperationRef, op: Operation) -> float:
    return max([allowances.paused_for(tx, field) for field, _ in _rates(ref, op)], default=0.0)


def _rates(ref: OperationRef, op: Operation) -> list[tuple[str, Limit]]:
    limits = zip(op.permits, limits_in_order(ref.node), strict=False)  # It has all or none.
    return [(field, limit) for field, limit in limits if limit.rate]
