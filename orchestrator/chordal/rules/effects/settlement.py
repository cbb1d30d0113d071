"""Settles an effect as committed, absent or given up, and ends its operation's attempt accordingly."""

from msgspec import Raw
from msgspec.structs import replace

from chordal.rules.effects.senders import effect_of, without_gone_senders
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import after_loss, fail, fail_attempt, succeed
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure
from chordal_shared.model.deferred import RecheckEffect
from chordal_shared.model.effect import EffectEvent
from chordal_shared.model.events import LateEvent, SettledEvent
from chordal_shared.model.fields import owed_field
from chordal_shared.model.records import Operation

NEVER_ARRIVED = "CH-4109"


def settle_committed(
    tx: Transaction,
    ref: OperationRef,
    op: Operation,
    outputs: dict[str, Raw] | None,
    by: str,
    attempt: int,
    event: EffectEvent,
) -> None:
    """Succeeds the operation. A sender that has yet to report may still do so without a conflict."""
    effect = effect_of(op)
    if effect.senders:
        effect = without_gone_senders(tx, effect)
        for sender, _ in effect.senders:
            tx.set(owed_field(tx.run.id, ref.id, sender), True)
    op.effect = replace(effect, attempt=attempt)
    if effect.cause and effect.cause.error_class == "timeout" and ref.node.timeout:
        tx.record(ref.id, LateEvent("committed after its timeout"), attempt)
    _close(tx, ref, op, event, by)
    succeed(tx, ref, op, outputs)


def settle_absent(
    tx: Transaction,
    ref: OperationRef,
    op: Operation,
    by: str,
    event: EffectEvent,
    failure: Failure | None = None,
) -> None:
    """Runs the step again if its worker was lost. If it had failed, that failure stands."""
    cause = effect_of(op).cause or failure
    _close(tx, ref, op, event, by)
    if op.sub_call is not None:
        fail(tx, ref, op, cause or Failure(NEVER_ARRIVED, "the call never reached the remote system"))
    elif cause is None:
        after_loss(tx, ref, op)
    else:
        fail_attempt(tx, ref, op, cause)


def settle_failed(
    tx: Transaction, ref: OperationRef, op: Operation, by: str, event: EffectEvent, failure: Failure
) -> None:
    """Fails the operation for good, though its effect exists or may exist."""
    op.maybe_applied = True
    _close(tx, ref, op, event, by)
    fail(tx, ref, op, failure)


def resolve(
    tx: Transaction,
    ref: OperationRef,
    op: Operation,
    resolution: str,
    outputs: dict[str, Raw] | None,
    by: str,
    reason: str,
) -> None:
    """Settles an effect on a person's word: `committed`, `absent` or `failed`."""
    if resolution == "committed":
        settle_committed(tx, ref, op, outputs, by, effect_of(op).attempt, EffectEvent.RESOLVED_COMMITTED)
    elif resolution == "absent":
        settle_absent(tx, ref, op, by, EffectEvent.RESOLVED_ABSENT)
    else:
        failure = Failure("CH-4103", f"{by} resolved its effect as failed: {reason}")
        settle_failed(tx, ref, op, by, EffectEvent.RESOLVED_FAILED, failure)


def _close(tx: Transaction, ref: OperationRef, op: Operation, event: EffectEvent, by: str) -> None:
    before = effect_of(op)
    op.effect = effect = before.after(event, settled_by=by)
    if before.since is not None:
        tx.index("effects", ref.id, present=False)
        tx.cancel_timer(RecheckEffect(ref.id, op.fence))
        tx.record(ref.id, SettledEvent(effect.status, by), effect.attempt)
        op.fence += 1  # A probe or a resend that is under way has nothing more to say.
