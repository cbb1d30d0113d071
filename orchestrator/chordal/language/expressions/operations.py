"""What the operators and functions do. Nothing is coerced, and a boolean is never a number."""

import math
import operator
from collections.abc import Callable, Sized
from typing import Any, TypeGuard

import msgspec

Number = int | float
Operator = Callable[[Any, Any], Any]

# Beyond this Python refuses to write an integer as text, so it could not be stored.
_MAX_INTEGER_BITS = 14_000
_TYPE_NAMES = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "a map",
}


class BadOperand(Exception):
    """An operator or a function was given a value that it has no meaning for."""


def describe(value: Any) -> str:
    """Names the type alone, since messages travel further than a run's data should."""
    return _TYPE_NAMES.get(type(value), type(value).__name__)


def is_number(value: Any) -> TypeGuard[Number]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_boolean(value: Any, needed_by: str) -> bool:
    if isinstance(value, bool):
        return value
    raise BadOperand(f"'{needed_by}' needs a boolean, not {describe(value)}")


def as_number(value: Any, needed_by: str) -> Number:
    if is_number(value):
        return value
    raise BadOperand(f"'{needed_by}' needs a number, not {describe(value)}")


def as_string(value: Any, needed_by: str) -> str:
    if isinstance(value, str):
        return value
    raise BadOperand(f"'{needed_by}' needs a string, not {describe(value)}")


def as_text(value: Any) -> str:
    """How a value reads inside mixed text."""
    if isinstance(value, str):
        return value
    if value is None:
        raise BadOperand("null cannot be written into text; give a fallback with ??")
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return msgspec.json.encode(value).decode()


def equal(left: Any, right: Any) -> bool:
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(equal, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(equal(item, right[key]) for key, item in left.items())
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def _ordering(symbol: str, compare: Operator) -> Operator:
    def apply(left: Any, right: Any) -> Any:
        if (is_number(left) and is_number(right)) or (isinstance(left, str) and isinstance(right, str)):
            return compare(left, right)
        raise BadOperand(f"'{symbol}' cannot compare {describe(left)} with {describe(right)}")

    return apply


def _arithmetic(symbol: str, calculate: Operator) -> Operator:
    def apply(left: Any, right: Any) -> Any:
        if not (is_number(left) and is_number(right)):
            if symbol == "+" and isinstance(left, str) and isinstance(right, str):
                return left + right
            raise BadOperand(f"'{symbol}' cannot combine {describe(left)} with {describe(right)}")
        if right == 0 and symbol in "/%":
            raise BadOperand("division by zero")
        result = calculate(left, right)
        if result.bit_length() > _MAX_INTEGER_BITS if isinstance(result, int) else not math.isfinite(result):
            raise OverflowError
        return result

    return apply


def _divide(left: Number, right: Number) -> Number:
    exact = isinstance(left, int) and isinstance(right, int) and left % right == 0
    return left // right if exact else left / right


def _remainder(left: Number, right: Number) -> Number:
    size = abs(left) % abs(right)
    return -size if left < 0 else size


def _round(value: Any) -> int:
    size = abs(as_number(value, "round()"))
    if isinstance(size, float) and not math.isfinite(size):
        raise OverflowError
    whole = math.floor(size)
    if size - whole >= 0.5:
        whole += 1
    return -whole if value < 0 else whole


def _sized(value: Any, needed_by: str) -> Sized:
    if isinstance(value, str | list | dict):
        return value
    raise BadOperand(f"'{needed_by}' needs a string, an array or a map, not {describe(value)}")


def _member(item: Any, collection: Any, needed_by: str) -> bool:
    if isinstance(_sized(collection, needed_by), list):
        return any(equal(item, element) for element in collection)
    return as_string(item, needed_by) in collection


def _contains(collection: Any, item: Any) -> bool:
    if not isinstance(collection, str | list):
        raise BadOperand(f"'contains()' needs a string or an array, not {describe(collection)}")
    return _member(item, collection, "contains()")


def _has(mapping: Any, key: Any) -> bool:
    if not isinstance(mapping, dict):
        raise BadOperand(f"'has()' needs a map, not {describe(mapping)}")
    return as_string(key, "has()") in mapping


OPERATORS: dict[str, Operator] = {
    "==": equal,
    "!=": lambda left, right: not equal(left, right),
    "<": _ordering("<", operator.lt),
    "<=": _ordering("<=", operator.le),
    ">": _ordering(">", operator.gt),
    ">=": _ordering(">=", operator.ge),
    "in": lambda item, collection: _member(item, collection, "in"),
    "+": _arithmetic("+", operator.add),
    "-": _arithmetic("-", operator.sub),
    "*": _arithmetic("*", operator.mul),
    "/": _arithmetic("/", _divide),
    "%": _arithmetic("%", _remainder),
}

FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "len": (1, lambda value: len(_sized(value, "len()"))),
    "empty": (1, lambda value: len(_sized(value, "empty()")) == 0),
    "has": (2, _has),
    "contains": (2, _contains),
    "lower": (1, lambda value: as_string(value, "lower()").lower()),
    "upper": (1, lambda value: as_string(value, "upper()").upper()),
    "abs": (1, lambda value: abs(as_number(value, "abs()"))),
    "min": (2, lambda left, right: min(as_number(left, "min()"), as_number(right, "min()"))),
    "max": (2, lambda left, right: max(as_number(left, "max()"), as_number(right, "max()"))),
    "round": (1, _round),
}
"""Each function's number of arguments, and its code."""
