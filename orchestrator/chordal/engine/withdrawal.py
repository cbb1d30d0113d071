"""Withdraws the offers of work that has been cancelled, so that it leaves the load without any worker."""

from collections.abc import Sequence
from itertools import islice

from chordal.engine.snapshot import RunSnapshot
from chordal.rules.transaction import Transaction
from chordal_shared.ledger import offers, queues
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.deferred import DeferredEntry, StopChildren
from chordal_shared.model.fields import HALT
from chordal_shared.model.offers import Offer

_TICKETS_AT_ONCE = 2000


def has_stopped(run: RunSnapshot, done: Sequence[DeferredEntry], follow_ups: Sequence[DeferredEntry]) -> bool:
    """Whether a write has finished stopping the run, or one of its own loops or subworkflows.

    Looking after each of the many that may lie deeper would cost more than the slots lose to stale offers.
    """
    stopped = [entry.task.container for entry in done if isinstance(entry.task, StopChildren)]
    if not stopped or any(isinstance(entry.task, StopChildren) for entry in follow_ups):
        return False
    return bool(run.texts.get(HALT)) or any("/" not in container for container in stopped)


def withdraw_settled(ledger: Ledger, run: RunSnapshot) -> None:
    """Withdraws each of the run's offers whose operations have all been settled, which cannot be undone."""
    waiting = list(queues.offers_of_run(ledger, run.head.group or run.head.workflow, run.id))
    unread = iter(waiting)
    at_once = max(_TICKETS_AT_ONCE // max((len(offer.tickets) for offer in waiting), default=1), 1)
    while batch := list(islice(unread, at_once)):
        write, stale = ledger.write(), _settled(Transaction(run), batch)
        write.epoch = run.epoch
        write.allow_when_full()
        for offer in stale:
            offers.withdraw(write, offer.id)
        for queue_lane in {offer.queue_lane for offer in stale}:
            offers.drop_messages(write, queue_lane)
        if stale:
            ledger.apply(write)


def _settled(tx: Transaction, batch: list[Offer]) -> list[Offer]:
    operations = [operation for offer in batch for operation, _ in offer.tickets]
    records = dict(zip(operations, tx.peek_all_settled(operations), strict=True))
    return [offer for offer in batch if all(records[operation] for operation, _ in offer.tickets)]
