"""A run's side of limits: an operation is offered only once it has its permits, so waiting holds no slot.

Permits are taken one by one, in an order that is the same everywhere, and kept while waiting for the next.
So a step with several limits can neither deadlock nor be passed over for ever.
"""

from msgspec.structs import replace

from chordal.language.expressions.evaluation import evaluate
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader
from chordal.rules.limits import allowances
from chordal.rules.limits.allowances import Permit
from chordal.rules.operations.endings import fail, release_permits
from chordal.rules.operations.routing import HIGH, lane_of
from chordal.rules.transaction import Transaction
from chordal_shared import identities, values
from chordal_shared.errors import Fault
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.plan import Limit
from chordal_shared.model.records import Operation

LONGEST_PAUSE = 3600.0
_LONGEST_START = 0.25
"""A step starts a little after its claim, so the start is dated at the step's end, or this much later."""


def offer(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """Now, or when its limits allow."""
    if not at.node.limits or op.state != READY:
        tx.offer(at, op)
        return
    try:
        op.permits = _permit_fields(tx, at, op)
    except Fault as fault:
        fail(tx, at, op, fault.failure)
        return
    _wait_for(tx, at, op, 0, urgent=False)


def permitted(tx: Transaction, operation: str, field: str, urgent: bool) -> None:
    op = tx.read(operation)
    if op is None or op.waiting != "limit" or field not in op.permits:
        return
    at, op = tx.place(operation), tx.edit(operation)
    following = op.permits.index(field) + 1
    if following < len(op.permits):
        _wait_for(tx, at, op, following, urgent=urgent)
        return
    op.waiting = None
    tx.offer(at, op)
    if not urgent:
        tx.after(tx.run.settings.lease, "forfeit", operation, op.permits[0])


def forfeit(tx: Transaction, operation: str, field: str) -> None:
    """No slot has come for it, so others may have its permits. Its turn comes first when a slot does."""
    op = tx.read(operation)
    if op and op.state == READY and not op.waiting and field in op.permits:
        release_permits(tx, tx.place(operation), tx.edit(operation))


def may_start(tx: Transaction, at: OperationRef) -> bool:
    """For the claim of an attempt or a resend. If not, the operation is offered again when it may."""
    op = tx.edit(at.id)
    if op.permits and not op.permits[0].endswith(f"\n{op.attempt}"):
        release_permits(tx, at, op)  # They were for the attempt before.
    if not op.permits:
        op.permits = _permit_fields(tx, at, op)
        wanted = {field: _permit(tx, at, position, urgent=True) for position, field in enumerate(op.permits)}
        if not allowances.take_at_once(tx, wanted):
            _wait_for(tx, at, op, 0, urgent=True)
            return False
    tx.after(None, "forfeit", at.id, op.permits[0])
    rates = _rates(at, op)
    if pause := max((allowances.paused_for(tx, field) for field in rates), default=0.0):
        op.waiting, op.fence = "limit", op.fence + 1
        tx.after(pause, "permitted", at.id, op.permits[-1], False)
        return False
    for field, limit in rates.items():
        tx.after(min(_LONGEST_START, limit.per), "count-start", field, run="")
    return True


def hold_back(tx: Transaction, at: OperationRef, op: Operation, seconds: float) -> None:
    """A remote system's Retry-After applies to all who share the operation's rate limits."""
    for field in _rates(at, op):
        allowances.pause(tx, field, min(seconds, LONGEST_PAUSE))


def _wait_for(tx: Transaction, at: OperationRef, op: Operation, position: int, *, urgent: bool) -> None:
    op.waiting, op.fence = "limit", op.fence + 1
    permit = _permit(tx, at, position, urgent=urgent)
    allowances.join(tx, op.permits[position], permit, HIGH if urgent else lane_of(at))


def _permit(tx: Transaction, at: OperationRef, position: int, *, urgent: bool) -> Permit:
    return Permit(tx.run.id, at.id, replace(_in_order(at)[position], key=None), urgent)


def _permit_fields(tx: Transaction, at: OperationRef, op: Operation) -> tuple[str, ...]:
    fields = []
    for limit in _in_order(at):
        key = values.encode(evaluate(limit.key, Reader(tx, at.frame))) if limit.key else b""
        allowance = identities.digest(limit.name.encode() + b"\0" + key)[-32:]
        fields.append(f"!limit:{allowance}\n{tx.run.id}\n{at.id}\n{op.fence}\n{op.attempt}")
    return tuple(fields)


def _rates(at: OperationRef, op: Operation) -> dict[str, Limit]:
    limits = zip(op.permits, _in_order(at), strict=True)
    return {field: limit for field, limit in limits if limit.rate is not None}


def _in_order(at: OperationRef) -> list[Limit]:
    """Those with keys come first, since fewer others are kept waiting while one of them is held."""
    return sorted(at.node.limits, key=lambda limit: (limit.key is None, limit.name))
