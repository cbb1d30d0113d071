"""What is known of the lives of slots. A suspect is one that may still send a request that is in doubt."""

from collections.abc import Collection, Sequence

from chordal_shared.ledger.connection import pairs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

_GONE_KEPT_FOR = 90 * 86400


def worker_of(slot: str) -> str:
    return slot.rpartition(":")[0]


def suspect(write: Write, slot: str) -> None:
    write.command("SADD", write.keys.suspects, slot)


def at_work(ledger: Ledger) -> frozenset[str]:
    """The slots that have an assignment."""
    return frozenset(ledger.connection.call("ZRANGE", ledger.keys.leases, 0, -1))


def silent(ledger: Ledger) -> set[str]:
    """The suspects, and the slots whose lease has run out."""
    keys = ledger.keys
    reads = [("SMEMBERS", keys.suspects), ("ZRANGEBYSCORE", keys.leases, "-inf", ledger.now() * 1000)]
    return set().union(*ledger.connection.batch(reads))


def leases(ledger: Ledger) -> dict[str, float]:
    """Each slot that holds work, with the time in seconds at which its lease runs out."""
    found = ledger.connection.call("ZRANGE", ledger.keys.leases, 0, -1, "WITHSCORES")
    return {slot: float(until) / 1000 for slot, until in pairs(found)}


def declare_alive(ledger: Ledger, slots: Sequence[str]) -> None:
    """Notes, for a lease, that those of the slots that are suspects have just been seen."""
    call, keys, lasts = ledger.connection.call, ledger.keys, int(ledger.settings.lease * 1000)
    suspected = call("SMISMEMBER", keys.suspects, *slots) if slots else []
    for slot, is_suspect in zip(slots, suspected, strict=True):
        if is_suspect and call("PTTL", keys.alive(slot)) < lasts / 2:
            call("SET", keys.alive(slot), 1, "PX", lasts)


def seen_alive(ledger: Ledger, slot: str) -> bool:
    keys = ledger.keys
    seen, lease = ledger.connection.batch([("EXISTS", keys.alive(slot)), ("ZSCORE", keys.leases, slot)])
    return bool(seen) or (lease is not None and float(lease) / 1000 > ledger.now())


def declare_gone(ledger: Ledger, slots: Collection[str], *, for_ever: bool = False) -> None:
    """Notes that the slots and all that they started have ended, and ends their leases."""
    if slots:
        keys, now, write = ledger.keys, ledger.now(), ledger.write()
        for slot in slots:
            write.command("SET", keys.gone(slot), repr(now), "NX", "EX", _GONE_KEPT_FOR)
            if for_ever:
                write.command("PERSIST", keys.gone(slot))
            write.command("DEL", keys.alive(slot))
            write.command("SREM", keys.suspects, slot)
            write.command("ZADD", keys.leases, "XX", 0, slot)
        ledger.apply_anyway(write)


def gone_at(ledger: Ledger, slot: str) -> float | None:
    when = ledger.connection.call("GET", ledger.keys.gone(slot))
    return None if when is None else float(when)
