"""Withdraws the offers of work that is cancelled or paused, so that it leaves the load without any worker."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress

from chordal.engine.change import Rule
from chordal.engine.snapshot import RunSnapshot
from chordal.rules.transaction import Transaction
from chordal_shared.ledger import offers, queues
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.deferred import DeferredEntry, StopChildren
from chordal_shared.model.fields import HALT, PAUSE
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Offer, Ticket
from chordal_shared.model.plan import MOST_IN_A_WRITE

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
    for batch in _waiting(ledger, run, _TICKETS_AT_ONCE):
        write, stale = ledger.write(), _settled(Transaction(run), batch)
        write.epoch = run.epoch
        write.allow_when_full()
        _withdraw(write, stale)
        if stale:
            ledger.apply(write)


def rules_that_park(ledger: Ledger, run: RunSnapshot) -> list[Rule[None]]:
    """Rules that do for a paused run's offers what the slots that took them would do."""
    return [partial(_park, batch) for batch in _waiting(ledger, run, MOST_IN_A_WRITE)]


def _park(batch: list[Offer], tx: Transaction, write: Write) -> None:
    if tx.read_field(PAUSE, bool):
        tx.preload([operation for offer in batch for operation, _ in offer.tickets])
        spent = [[_is_spent_by_parking(tx, ticket) for ticket in offer.tickets] for offer in batch]
        _withdraw(write, list(compress(batch, map(all, spent))))


def _is_spent_by_parking(tx: Transaction, ticket: Ticket) -> bool:
    """False for what a slot must still see to: a probe, or a step that is to be stopped."""
    from chordal.rules import waits
    from chordal.rules.attempts.claims import is_claimable
    from chordal.rules.operations.halts import halt_stopping

    ref, op = tx.locate(ticket[0]), tx.read(ticket[0])
    if op is None or not is_claimable(op, ticket[1]):
        return True
    if op.state != READY or halt_stopping(tx, ref, op):
        return False
    waits.park(tx, ref, "resume")
    waits.subscribe(tx, waits.RESUME, ref)
    return True


def _waiting(ledger: Ledger, run: RunSnapshot, tickets: int) -> Iterator[list[Offer]]:
    """The run's unclaimed offers, in batches of about that many tickets at most."""
    waiting = list(queues.offers_of_run(ledger, run.head.group or run.head.workflow, run.id))
    at_once = max(tickets // max((len(offer.tickets) for offer in waiting), default=1), 1)
    return (waiting[first : first + at_once] for first in range(0, len(waiting), at_once))


def _withdraw(write: Write, stale: list[Offer]) -> None:
    for offer in stale:
        offers.withdraw(write, offer.id)
    for queue_lane in {offer.queue_lane for offer in stale}:
        offers.drop_messages(write, queue_lane)


def _settled(tx: Transaction, batch: list[Offer]) -> list[Offer]:
    operations = [operation for offer in batch for operation, _ in offer.tickets]
    records = dict(zip(operations, tx.peek_all_settled(operations), strict=True))
    return [offer for offer in batch if all(records[operation] for operation, _ in offer.tickets)]
