"""The fleet's own record: its epoch, its counts of writes, its store, and the last mark left in the store."""

from typing import NamedTuple

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

_MARKING_TURN_MS = 900


class WriteCounts(NamedTuple):
    """How far the ledger had got at some time."""

    writes: int
    time: float
    news: str
    """Changes with every write about an effect, and with every operator's action."""


def ping(ledger: Ledger) -> None:
    ledger.connection.call("PING")


def try_a_write(ledger: Ledger) -> None:
    """Raises `Unavailable` if Redis answers but takes no writes, for want of replicas or of disk."""
    patience, ledger.connection.patience = ledger.connection.patience, 0
    try:
        ledger.connection.call("DEL", ledger.keys.staged("doctor"), may_be_lost=True)
    finally:
        ledger.connection.patience = patience


def epoch(ledger: Ledger) -> int:
    """As Redis has it now. `ledger.epoch` is as this process last learnt it."""
    return int(ledger.connection.call("HGET", ledger.keys.fleet, "epoch") or 0)


def writes(ledger: Ledger) -> int:
    return int(ledger.connection.call("HGET", ledger.keys.fleet, "writes") or 0)


def count_effect_write(write: Write) -> None:
    write.command("HINCRBY", write.keys.fleet, "effect-writes", 1)


def store(ledger: Ledger) -> list[str | None]:
    """The identity of the fleet's store, and the URL that its workers use."""
    return ledger.fields(ledger.keys.fleet, ("store", "store-url"))


def bind_store(ledger: Ledger, identity: bytes) -> None:
    """Records the store's identity, unless the fleet has one already."""
    ledger.connection.call("HSETNX", ledger.keys.fleet, "store", identity)


def share_store_url(ledger: Ledger, url: str) -> None:
    ledger.connection.call_even_if_full("HSET", ledger.keys.fleet, "store-url", url)


def progress(ledger: Ledger) -> tuple[int, str, WriteCounts]:
    """The present `writes` and `news`, and the progress at the last mark."""
    counts = ("HMGET", ledger.keys.fleet, "writes", "effect-writes", "marked")
    last_action = ("XREVRANGE", ledger.keys.actions, "+", "-", "COUNT", 1)
    (count, effects, marked), action = ledger.connection.batch([counts, last_action])
    marked_writes, marked_at, marked_news = (marked or "0 0 -").split()
    news = f"{effects}/{action and action[0][0]}"
    return int(count or 0), news, WriteCounts(int(marked_writes), float(marked_at), marked_news)


def take_marking_turn(ledger: Ledger) -> bool:
    """False if another process has just taken it, and so is leaving a mark."""
    key = ledger.keys.marking
    return bool(ledger.connection.call_even_if_full("SET", key, 1, "NX", "PX", _MARKING_TURN_MS))


def note_marked(ledger: Ledger, marked: WriteCounts) -> None:
    ledger.connection.call_even_if_full("HSET", ledger.keys.fleet, "marked", " ".join(map(str, marked)))
