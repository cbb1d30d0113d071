"""Records that an attempt is about to be made, in the write that claims it."""

from msgspec.structs import replace

from chordal.rules.effects.reconciliation import doubt
from chordal.rules.effects.senders import effect_of, is_within_window, may_have_forgotten, restored_slot
from chordal.rules.graph_index import OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared.model.attempt import Contract
from chordal_shared.model.effect import Effect
from chordal_shared.model.records import Operation

_FENCES_LOST_IN_A_RESTORE = 1_000_000


def record_intent(
    tx: Transaction,
    ref: OperationRef,
    op: Operation,
    contract: Contract,
    target: str | None,
    earlier: Effect | None,
) -> bool:
    """Returns False if sending the request may repeat it, in which case the effect is reconciled first.

    `earlier` is the last effect under the same key.
    """
    assert op.holder is not None
    may_exist = earlier is not None and not earlier.is_proven_absent
    op.effect = own = Effect(
        contract,
        attempt=op.attempt,
        target=target,
        first_sent=_window_start(tx, contract.dedup_window, earlier) if contract.dedup_window else None,
        in_doubt=1,
        senders=((op.attempt, op.holder),),
        unproven=may_exist,
        preparing=contract.probe and not may_exist,
    )
    if may_have_forgotten(tx, op):
        doubt_after_restore(tx, ref, op, unsent=True)
        return False
    if earlier is None or earlier.first_sent is None:
        return True
    # The dedup window runs from the first request that may have landed.
    op.effect = replace(own, first_sent=earlier.first_sent, senders=earlier.senders, over_at=earlier.over_at)
    if is_within_window(op.effect, tx.run.now()):
        op.effect = replace(op.effect, in_doubt=2, senders=(*earlier.senders, *own.senders))
        return True
    op.loss_excused = True
    doubt(tx, ref, op, None, "an earlier request may have landed, and its dedup window has run out")
    return False


def _window_start(tx: Transaction, window: float, earlier: Effect | None) -> float:
    """Now, unless the remote may still know the key from an attempt that did nothing."""
    now, declined_at = tx.run.now(), earlier.declined_at if earlier else None
    return declined_at if declined_at and now < declined_at + window else now


def doubt_after_restore(tx: Transaction, ref: OperationRef, op: Operation, *, unsent: bool) -> None:
    """Makes the effect unknown. With `unsent`, this attempt sent nothing, but a forgotten one may have."""
    effect = effect_of(op)
    # The ledger may also have forgotten that a sender died, so the restore stands for those not seen alive.
    senders = () if unsent else tuple(sender for sender in effect.senders if tx.run.seen_alive(sender[1]))
    op.effect = replace(
        effect,
        senders=(*senders, (op.attempt, restored_slot(tx.run.epoch))),
        in_doubt=effect.in_doubt + (not unsent),
        first_sent=0.0 if effect.contract.dedup_window else None,
        preparing=False,
    )
    op.epoch, op.loss_excused = tx.run.epoch, True
    op.fence += _FENCES_LOST_IN_A_RESTORE
    doubt(tx, ref, op, None, "the ledger was restored from a backup")
