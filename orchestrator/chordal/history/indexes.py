"""Reads the ledger's indexes of operations, whose entries begin with the run's id and a newline."""

from collections.abc import Iterator

from chordal_shared.ledger.ledger import Ledger

_PAGE = 500


def range_of(run_id: str | None) -> tuple[str, str]:
    return ("-", "+") if run_id is None else (f"[{run_id}\n", f"({run_id}\x0b")


def pages(ledger: Ledger, index: str, run_id: str | None) -> Iterator[list[str]]:
    low, high = range_of(run_id)
    while entries := ledger.connection.call(
        "ZRANGEBYLEX", ledger.keys.index(index), low, high, "LIMIT", 0, _PAGE
    ):
        yield entries
        low = "(" + entries[-1]
