"""Exact sums of decimals in a run's hash, which many slots add to without conflict."""

from collections.abc import Mapping
from decimal import Decimal

from chordal_shared.amounts import EXACT, PLACES
from chordal_shared.ledger.write import Misjudged, Write


def add(write: Write, run_id: str, field: str, amounts: Mapping[str, Decimal]) -> None:
    parts = [(name, *_split(amount)) for name, amount in amounts.items()]
    write.commands.append(("add_to_sums", write.key(write.keys.run(run_id)), field, parts))


def require_below(write: Write, run_id: str, field: str, name: str, bound: Decimal) -> None:
    write.guards.append(("below", write.key(write.keys.run(run_id)), field, name, *_split(bound)))
    write.rejections.append((Misjudged, field))


def _split(amount: Decimal) -> tuple[int, int]:
    whole, fraction = divmod(int(amount.scaleb(PLACES, EXACT)), 10**PLACES)
    return whole, fraction
