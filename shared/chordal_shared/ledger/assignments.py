"""The offer that each slot has claimed, and the lease under which it holds it."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.offers import decode_offer
from chordal_shared.ledger.write import AssignmentChanged, Write
from chordal_shared.model.offers import Offer

_encode = msgspec.json.Encoder().encode


class StoredAssignment(NamedTuple):
    slot: str
    offer: Offer
    text: str


def read(ledger: Ledger, slot: str) -> StoredAssignment | None:
    text = ledger.connection.call("HGET", ledger.keys.assignments, slot)
    return None if text is None else StoredAssignment(slot, decode_offer(text), text)


def any_exists(ledger: Ledger) -> bool:
    return bool(ledger.connection.call("EXISTS", ledger.keys.assignments))


def any_of_run(ledger: Ledger, run_id: str) -> bool:
    """Whether some slot holds work of the run. It reads every assignment of the fleet."""
    texts = ledger.connection.call("HGETALL", ledger.keys.assignments)[1::2]
    return any(decode_offer(text).run == run_id for text in texts)


def renew(ledger: Ledger, slots: Sequence[str]) -> None:
    """Extends the lease of each slot that has one."""
    if slots:
        until = int((ledger.now() + ledger.settings.lease) * 1000)
        scored = (part for slot in slots for part in (until, slot))
        ledger.connection.call("ZADD", ledger.keys.leases, "XX", "GT", *scored)


def lapsed(ledger: Ledger, by: float, most: int) -> list[str]:
    """Slots whose lease had run out by that time. That of a slot which is known to be gone ran out at 0."""
    key = ledger.keys.leases
    return list(ledger.connection.call("ZRANGEBYSCORE", key, "-inf", by * 1000, "LIMIT", 0, most))


def require(write: Write, slot: str, held: bool) -> None:
    """Requires that the slot has an assignment, or that it has none."""
    write.require_field(write.keys.assignments, slot, held, AssignmentChanged)


def require_unchanged(write: Write, stored: StoredAssignment) -> None:
    write.require_same(write.keys.assignments, {stored.slot: stored.text}, AssignmentChanged)


def require_lapsed(write: Write, slot: str) -> None:
    write.require_member(write.keys.leases, slot, AssignmentChanged, overdue=True)


def hold(write: Write, slot: str, offer: Offer, *, first: bool) -> None:
    """Records what the slot holds now. The `first` write of an assignment starts its lease."""
    write.command("HSET", write.keys.assignments, slot, _encode(offer).decode())
    if first:
        write.schedule(write.keys.leases, write.lease_ms / 1000, slot)
        write.command("SADD", write.keys.load(offer.queue_lane.queue), slot)


def release(write: Write, slot: str, queue: str) -> None:
    write.command("HDEL", write.keys.assignments, slot)
    write.command("ZREM", write.keys.leases, slot)
    write.command("SREM", write.keys.load(queue), slot)
