"""The amounts that steps charge and budgets allow: exact decimals, each of a named unit."""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import ROUND_HALF_EVEN, Context, Decimal
from numbers import Real

import msgspec

COST, TOKENS = "cost", "tokens"
PLACES = 12
EXACT = Context(prec=60, rounding=ROUND_HALF_EVEN)
"""For all arithmetic on amounts, since a step may have changed its thread's own context."""
_MOST = 10**13
_SMALLEST = Decimal(f"1e-{PLACES}")
_UNIT = re.compile(r"[A-Za-z_][A-Za-z0-9_.\-]{0,63}")

Amount = Decimal | int | float | str
Budget = Amount | Mapping[str, Amount]
"""An amount of `cost`, or an amount for each unit."""


def as_amount(given: object) -> Decimal:
    """Rounded to `PLACES`. A float stands for the decimal that it prints as. Raises `ValueError`."""
    if isinstance(given, Decimal | Real | str) and not isinstance(given, bool):
        with suppress(ArithmeticError, ValueError):
            if 0 <= (amount := Decimal(str(given))) < _MOST:
                return tidy(amount.quantize(_SMALLEST, context=EXACT).copy_abs())
    raise ValueError(f"an amount is a number from 0 to below {_MOST:,}, and not {given!r:.80}")


def as_unit(given: object) -> str:
    if isinstance(given, str) and _UNIT.fullmatch(given):
        return given
    raise ValueError(f"a unit is one short word, such as {TOKENS!r}, and not {given!r:.80}")


def by_unit(given: Budget) -> dict[str, Decimal]:
    amounts = given if isinstance(given, Mapping) else {COST: given}
    return {as_unit(unit): as_amount(amount) for unit, amount in amounts.items()}


def added(first: Mapping[str, Decimal], second: Mapping[str, Decimal]) -> dict[str, Decimal]:
    return {**first, **{unit: tidy(EXACT.add(first.get(unit, 0), more)) for unit, more in second.items()}}


def read_amounts(texts: Mapping[str, str] | None) -> dict[str, Decimal]:
    """Amounts as the ledger keeps them."""
    return {unit: tidy(Decimal(text)) for unit, text in sorted((texts or {}).items())}


def decode_amounts(stored: str | None) -> dict[str, Decimal]:
    return read_amounts(msgspec.json.decode(stored)) if stored else {}


def tidy(amount: Decimal) -> Decimal:
    """The same amount, with no zeros after its last digit."""
    return Decimal(f"{amount.normalize(EXACT):f}")
