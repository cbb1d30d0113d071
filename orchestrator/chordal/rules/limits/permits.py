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
from chordal_shared.model import deferred
from chordal_shared.model.deferred import FLEET
from chordal_shared.model.fields import ALLOWANCE, is_permit_for, permit_field
from chordal_shared.model.lifecycle import READY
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
        op.permits = _permit_fields(tx, ref, op)
    except Fault as fault:
        fail(tx, ref, op, fault.failure)
        return
    _wait_for(tx, ref, op, 0, urgent=False)


def accept(tx: Transaction, operation: str, field: str, urgent: bool) -> None:
    """Takes a granted permit, and asks for the next. With the last, offers the operation."""
    op = tx.read(operation)
    if op is None or op.waiting != "limit" or field not in op.permits:
        return
    ref, op = tx.locate(operation), tx.edit(operation)
    following = op.permits.index(field) + 1
    if following < len(op.permits):
        _wait_for(tx, ref, op, following, urgent=urgent)
        return
    op.waiting = None
    tx.offer(ref, op)
    if not urgent:
        tx.set_timer(tx.run.settings.lease, deferred.ForfeitPermits(operation, op.permits[0]))


def forfeit(tx: Transaction, operation: str, field: str) -> None:
    """Gives up the permits of an operation that no slot has claimed. It comes first when a slot does."""
    op = tx.read(operation)
    if op and op.state == READY and not op.waiting and field in op.permits:
        release_permits(tx, tx.locate(operation), tx.edit(operation))


def may_start(tx: Transaction, ref: OperationRef) -> bool:
    """Whether an attempt or a resend may be claimed. If not, the operation is offered again when it may."""
    op = tx.edit(ref.id)
    if op.permits and not is_permit_for(op.permits[0], op.attempt):
        release_permits(tx, ref, op)  # They were for the attempt before.
    if not op.permits:
        op.permits = _permit_fields(tx, ref, op)
        wanted = {field: _permit(tx, ref, position, urgent=True) for position, field in enumerate(op.permits)}
        if not allowances.take_at_once(tx, wanted):
            _wait_for(tx, ref, op, 0, urgent=True)
            return False
    tx.cancel_timer(deferred.ForfeitPermits(ref.id, op.permits[0]))
    rates = _rates(ref, op)
    if pause := max((allowances.paused_for(tx, field) for field in rates), default=0.0):
        op.waiting, op.fence = "limit", op.fence + 1
        tx.set_timer(pause, deferred.AcceptPermit(ref.id, op.permits[-1], False))
        return False
    for field, limit in rates.items():
        tx.set_timer(min(_LONGEST_START, limit.per), deferred.CountStart(field), run=FLEET)
    return True


def hold_back(tx: Transaction, ref: OperationRef, op: Operation, seconds: float) -> None:
    """Applies a remote system's Retry-After to all who share the operation's rate limits."""
    for field in _rates(ref, op):
        allowances.pause(tx, field, min(seconds, LONGEST_PAUSE))


def _wait_for(tx: Transaction, ref: OperationRef, op: Operation, position: int, *, urgent: bool) -> None:
    op.waiting, op.fence = "limit", op.fence + 1
    permit = _permit(tx, ref, position, urgent=urgent)
    allowances.enqueue(tx, op.permits[position], permit, HIGH if urgent else lane_of(ref))


def _permit(tx: Transaction, ref: OperationRef, position: int, *, urgent: bool) -> Permit:
    return Permit(tx.run.id, ref.id, replace(_in_order(ref)[position], key=None), urgent)


def _permit_fields(tx: Transaction, ref: OperationRef, op: Operation) -> tuple[str, ...]:
    fields = []
    for limit in _in_order(ref):
        key = values.encode(evaluate(limit.key, Reader(tx, ref.scope))) if limit.key else b""
        allowance = identities.digest(limit.name.encode() + b"\0" + key)[-32:]
        fields.append(permit_field(ALLOWANCE + allowance, tx.run.id, ref.id, op.fence, op.attempt))
    return tuple(fields)


def _rates(ref: OperationRef, op: Operation) -> dict[str, Limit]:
    limits = zip(op.permits, _in_order(ref), strict=True)
    return {field: limit for field, limit in limits if limit.rate is not None}


def _in_order(ref: OperationRef) -> list[Limit]:
    """The node's limits. Those with keys come first, since holding one of them keeps fewer others waiting."""
    return sorted(ref.node.limits, key=lambda limit: (limit.key is None, limit.name))
