"""Checks what a caller gives to be recorded, before anything is written."""

from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from chordal_shared import values
from chordal_shared.amounts import Budget, by_unit
from chordal_shared.errors import Refused

if TYPE_CHECKING:
    from chordal.engine.change import Rule

LONGEST_NAME = 1_000
LONGEST_REASON = 100_000


def checked_text(given: object, place: str, longest: int | None = None) -> str:
    if not isinstance(given, str):
        raise Refused(f"{place} must be text, and is {values.describe(given)}")
    if longest is not None and len(given) > longest:
        raise Refused(f"{place} has {len(given):,} characters, and the limit is {longest:,}")
    try:
        text: str = values.to_json(given, "string", place=place)
    except values.BadValue as error:
        raise Refused(str(error)) from None
    return text


def optional_reason(reason: object) -> str | None:
    return None if reason is None else checked_text(reason, "the reason", LONGEST_REASON)


def require_reason(reason: object) -> str:
    text = optional_reason(reason)
    if not text or not text.strip():
        raise Refused("a reason is needed, for the record")
    return text


def checked_flag(given: object, place: str) -> bool:
    """Text such as "no" would count as true."""
    if given is not None and given not in (True, False):
        raise Refused(f"{place} must be True or False, and is {values.describe(given)}")
    return bool(given)


def checked_outputs(outputs: object) -> dict[str, Any]:
    """Only their names. The values are checked against their ports."""
    if not isinstance(outputs, Mapping | None):
        raise Refused(f"outputs must map names to values, and are {values.describe(outputs)}")
    return {checked_text(name, "an output's name"): value for name, value in (outputs or {}).items()}


def checked_budget(budget: Budget) -> dict[str, Decimal]:
    try:
        return by_unit(budget)
    except ValueError as error:
        raise Refused(f"the budget cannot be used: {error}", code="CH-1143") from None


def with_budget(budget: Budget | None) -> "Rule[None] | None":
    """The rule that gives a new run this budget, if it is to have one."""

    if budget is None:
        return None
    from chordal.rules.limits import budgets

    checked = checked_budget(budget)
    return lambda tx, _: budgets.begin(tx, checked, {})
