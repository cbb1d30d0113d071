"""The steps that slots hold now, read from their assignments."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from chordal_shared.ledger import assignments, runs, slots
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.lifecycle import PENDING, SETTLED
from chordal_shared.model.offers import OVERLAPPING, Offer, whole_queue
from chordal_shared.model.operation_id import is_call


class Held(NamedTuple):
    """What one slot is running of one offer."""

    slot: str
    offer: Offer
    steps: int
    is_lost: bool
    """Whether the slot's lease has run out, so that the steps wait for a keeper to recover them."""

    @property
    def worker(self) -> str:
        return slots.worker_of(self.slot)

    @property
    def queue(self) -> str:
        return whole_queue(self.offer.queue_lane.queue)


class _State(msgspec.Struct, gc=False):
    state: str = PENDING


def steps_of(offer: Offer) -> list[str]:
    """The operations of an assignment, without the calls that they are making."""
    return [operation for operation, _ in offer.tickets if not is_call(operation)]


def states_of(ledger: Ledger, offers: Sequence[Offer]) -> list[list[str]]:
    """For each assignment, the state of each of its steps."""
    records = (
        runs.fields_of_many(ledger, [(offer.run, steps_of(offer)) for offer in offers]) if offers else []
    )
    return [[msgspec.json.decode(text or "{}", type=_State).state for text in texts] for texts in records]


def held_steps(ledger: Ledger, *, only_lost: bool = False) -> list[Held]:
    """A slot runs one plain step at a time, however many it has taken, and overlapping ones beside it.

    A lost slot cannot give back the rest of its batch, so all of that is lost with it.
    """
    now, leases = ledger.now(), slots.leases(ledger)
    wanted = [slot for slot, until in leases.items() if until <= now or not only_lost]
    found, blocked = [], set[str]()
    for slot, _, offer, _ in assignments.read(ledger, *wanted):
        if offer.kind == OVERLAPPING:
            steps = len(steps_of(offer))
        elif leases[slot] <= now and len(steps_of(offer)) > 1:
            steps = sum(state not in SETTLED for state in states_of(ledger, [offer])[0])
        elif leases[slot] <= now:
            steps = 1
        else:
            steps = int(slot not in blocked)
            blocked.add(slot)
        if steps:
            found.append(Held(slot, offer, steps, leases[slot] <= now))
    return found
