"""Works out whether a request that is in doubt can still be sent, and whether a repeat would be ignored.

A *sender* is an attempt that is not known to be over. An attempt is over when it reports, when its slot is
seen to be gone, or when an operator attests that. Silence proves nothing, since a frozen process may wake.
"""

from msgspec.structs import replace

from chordal.rules.transaction import Transaction
from chordal_shared.model.effect import Effect
from chordal_shared.model.records import Operation


def restored_slot(epoch: int) -> str:
    """The name that stands for whoever sent requests that a restored ledger has forgotten."""
    return f"restore-{epoch}"


def is_restored_slot(slot: str) -> bool:
    return ":" not in slot and slot.startswith("restore-")


def may_have_forgotten(tx: Transaction, op: Operation) -> bool:
    """Whether the ledger was restored since the run began, and so may have forgotten a request."""
    return tx.run.epoch > max(op.epoch, tx.run.head.epoch)


def effect_of(op: Operation) -> Effect:
    assert op.effect is not None
    return op.effect


def about_to_commit(tx: Transaction, operation: str, fence: int, slot: str) -> bool:
    """Records that the attempt is passing its last safe point. False if it has been given up."""
    op = tx.read(operation)
    if op is None or op.holder != slot or op.fence != fence:
        return False
    if op.effect and op.effect.preparing:
        tx.edit(operation).effect = replace(op.effect, preparing=False)
    return True


def end_sender(tx: Transaction, op: Operation, attempt: int, *, may_land: bool) -> None:
    """Notes that an attempt is over. If it may have sent its request, that starts the time to settle."""
    effect = effect_of(op)
    senders = tuple(sent for sent in effect.senders if sent[0] != attempt or is_restored_slot(sent[1]))
    op.effect = replace(effect, senders=senders, over_at=tx.run.now() if may_land else effect.over_at)


def without_gone_senders(tx: Transaction, effect: Effect) -> Effect:
    """The record without the senders whose slots have been witnessed or attested to be gone."""
    gone = {sender: tx.run.gone_at(sender[1]) for sender in effect.senders}
    return replace(
        effect,
        senders=tuple(sender for sender, when in gone.items() if when is None),
        over_at=max([effect.over_at, *filter(None, gone.values())]),
    )


def quiet_since(tx: Transaction, effect: Effect) -> float:
    """From when `settle` counts. A failover starts it again, as the new primary's clock may be ahead."""
    return effect.over_at and max(effect.over_at, tx.run.clock_began())


def living_sender(tx: Transaction, op: Operation) -> str | None:
    """A slot that is seen alive and could still send the request."""
    senders = without_gone_senders(tx, effect_of(op)).senders
    return next((slot for _, slot in senders if tx.run.seen_alive(slot)), None)


def is_only_request(tx: Transaction, op: Operation) -> bool:
    """Whether one attempt's word that it did nothing settles the effect."""
    effect = effect_of(op)
    return effect.in_doubt == 1 and effect.status != "committed" and not may_have_forgotten(tx, op)


def is_within_window(effect: Effect, now: float) -> bool:
    """Whether half of the dedup window is left. The other half is for a request that is slow to arrive."""
    window = effect.contract.dedup_window
    return window is not None and effect.first_sent is not None and now < effect.first_sent + window / 2


def window_end(effect: Effect) -> float:
    """Until when the remote ignores a repeat."""
    return (effect.first_sent or 0.0) + (effect.contract.dedup_window or 0.0)
