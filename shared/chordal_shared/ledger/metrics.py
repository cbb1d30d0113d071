"""The fleet's counters, and how long each step usually takes."""

from chordal_shared.ledger.connection import pairs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

_DURATIONS_KEPT_FOR = 7 * 86400


def counters(ledger: Ledger) -> dict[str, int]:
    return {name: int(count) for name, count in pairs(ledger.connection.call("HGETALL", ledger.keys.metrics))}


def add(write: Write, counter: str, amount: int) -> None:
    # As text, since Lua would write a large number with an exponent.
    write.command("HINCRBY", write.keys.metrics, counter, str(amount))


def increment(ledger: Ledger, counter: str) -> None:
    ledger.connection.call("HINCRBY", ledger.keys.metrics, counter, 1)


def duration(ledger: Ledger, step: str) -> tuple[float, float]:
    """The step's typical and peak seconds. Both are zero if it has not been measured."""
    typical, peak = (ledger.connection.call("GET", ledger.keys.duration(step)) or "0 0").split()
    return float(typical), float(peak)


def set_duration(write: Write, step: str, typical: float, peak: float) -> None:
    write.command("SET", write.keys.duration(step), f"{typical} {peak}", "EX", _DURATIONS_KEPT_FOR)
