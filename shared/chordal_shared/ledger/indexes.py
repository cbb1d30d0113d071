"""Fleet-wide lists of the operations that may need a person, in order of run id.

They are `effects` (unsettled), `inbox` (human nodes that wait), `conflicts` and `acknowledged`. An entry is
the run's id, a newline and the operation's id. That of a conflict goes on with a newline and the attempt.
"""

from collections.abc import Iterator

from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

_PAGE = 500


def sizes(ledger: Ledger, *indexes: str) -> list[int]:
    return ledger.connection.batch([("ZCARD", ledger.keys.index(index)) for index in indexes])


def count(ledger: Ledger, run_id: str | None, *indexes: str) -> int:
    """How many entries those indexes have together, of one run or of all."""
    reads = [("ZLEXCOUNT", ledger.keys.index(index), *range_of(run_id)) for index in indexes]
    return sum(ledger.connection.batch(reads))


def pages(ledger: Ledger, index: str, run_id: str | None = None) -> Iterator[list[str]]:
    """The entries of one run, or of all."""
    key, (low, high) = ledger.keys.index(index), range_of(run_id)
    while entries := ledger.connection.call("ZRANGEBYLEX", key, low, high, "LIMIT", 0, _PAGE):
        yield entries
        low = "(" + entries[-1]


def range_of(run_id: str | None) -> tuple[str, str]:
    return ("-", "+") if run_id is None else (f"[{run_id}\n", f"({run_id}\x0b")


def split(entry: str) -> tuple[str, str]:
    """The run's id, and the rest."""
    run_id, _, rest = entry.partition("\n")
    return run_id, rest


def update(write: Write, index: str, run_id: str, operation: str, present: bool) -> None:
    if present:
        write.command("ZADD", write.keys.index(index), 0, f"{run_id}\n{operation}")
    else:
        write.command("ZREM", write.keys.index(index), f"{run_id}\n{operation}")
