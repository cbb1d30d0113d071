"""The offers that each slot has claimed, and the one lease under which it holds them.

The ledger gives each assignment a name when the slot takes it. Chordal 0.1.0 kept a slot's only assignment
in a hash of the whole fleet. One that it left there has the slot's name.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from chordal_shared.ledger.connection import pairs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.offers import decode_offer
from chordal_shared.ledger.write import AssignmentChanged, Write
from chordal_shared.model.offers import OVERLAPPING, Offer

_WHOLE_SLOT = 100
_encode = msgspec.json.Encoder().encode


class StoredAssignment(NamedTuple):
    slot: str
    name: str
    offer: Offer
    text: str


def read(ledger: Ledger, *slots: str) -> list[StoredAssignment]:
    if not slots:
        return []
    keys = ledger.keys
    reads = [("HGETALL", keys.assignments(slot)) for slot in slots]
    earlier, *held = ledger.connection.batch([("HMGET", keys.first_assignments, *slots), *reads])
    return [
        StoredAssignment(slot, name, decode_offer(text), text)
        for slot, own, left in zip(slots, held, earlier, strict=True)
        for name, text in ([(slot, left)] if left else pairs(own))
    ]


def any_exists(ledger: Ledger) -> bool:
    return bool(ledger.connection.call("EXISTS", ledger.keys.leases))


def any_of_run(ledger: Ledger, run_id: str) -> bool:
    """Whether some slot holds work of the run. It reads every assignment of the fleet."""
    slots = ledger.connection.call("ZRANGE", ledger.keys.leases, 0, -1)
    return any(stored.offer.run == run_id for stored in read(ledger, *slots))


def renew(ledger: Ledger, slots: Sequence[str]) -> None:
    """Extends the lease of each slot that has one."""
    if slots:
        until = int((ledger.now() + ledger.settings.lease) * 1000)
        scored = (part for slot in slots for part in (until, slot))
        ledger.connection.call("ZADD", ledger.keys.leases, "XX", "GT", *scored, may_be_lost=True)


def lapsed(ledger: Ledger, by: float, most: int) -> list[str]:
    """Slots whose lease had run out by that time. That of a slot which is known to be gone ran out at 0."""
    key = ledger.keys.leases
    return list(ledger.connection.call("ZRANGEBYSCORE", key, "-inf", by * 1000, "LIMIT", 0, most))


def require(write: Write, slot: str, name: str) -> None:
    """Requires that the slot still has the assignment."""
    write.require_field(write.keys.assignments(slot), name, True, AssignmentChanged)


def require_none(write: Write, slot: str) -> None:
    write.require_no_key(write.keys.assignments(slot), AssignmentChanged)


def require_unchanged(write: Write, stored: StoredAssignment) -> None:
    keys, slot = write.keys, stored.slot
    key = keys.first_assignments if stored.name == slot else keys.assignments(slot)
    write.require_same(key, {stored.name: stored.text}, AssignmentChanged)


def require_lapsed(write: Write, slot: str) -> None:
    write.require_member(write.keys.leases, slot, AssignmentChanged, overdue=True)


def begin(write: Write, slot: str, offer: Offer) -> str:
    """Makes a blocking offer that never waited, and which has a group, an assignment. Returns its name."""
    name, about = f"{offer.id}*{_WHOLE_SLOT}", (offer.queue_lane.name, offer.group, offer.run, offer.id)
    write.commands.append(("offers", "begin", slot, write.lease_ms, name, _encode(offer).decode(), *about))
    return name


def hold(write: Write, slot: str, name: str, offer: Offer) -> None:
    """Records the tickets that an assignment has now. Each overlapping one counts in the load."""
    text = _encode(offer).decode()
    if offer.kind == OVERLAPPING:
        about = offer.queue_lane.name, offer.group, offer.run
        write.commands.append(("offers", "hold_overlapping", slot, name, *about, len(offer.tickets), text))
    else:
        write.command("HSET", write.keys.assignments(slot), name, text)


def release(write: Write, slot: str, name: str, offer: Offer) -> None:
    """Ends an assignment. The slot's lease ends with its last."""
    if name == slot:
        write.command("HDEL", write.keys.first_assignments, slot)
        write.command("SREM", write.keys.load(offer.queue_lane.queue), slot)
    about = offer.queue_lane.name, offer.group, offer.run, offer.kind, offer.id
    write.commands.append(("offers", "release", slot, name, *about))
