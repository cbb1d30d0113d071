"""Formulas: a small part of Python's expressions, for what `${ }` cannot say exactly.

A `transform` node with no `impl` and the property `chordal.formula` gives the formula's value as its output
`return`. The formula's names are the node's inputs. The rules work it out, so it needs no worker.
"""

import ast
import decimal
import functools
import operator
from collections.abc import Callable, Collection, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from chordal_shared.errors import Fault
from chordal_shared.model.plan import Node

FORMULA = "chordal.formula"
ATTRIBUTES = frozenset(
    ("year", "month", "day", "hour", "minute", "second", "microsecond", "days", "seconds", "microseconds")
)
_MOST_BITS = 13_000
_MOST_DIGITS = 3_000
_MOST_JOINED = 16 * 1024 * 1024
_TRAPS = [decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow]
_DECIMALS = decimal.Context(28, decimal.ROUND_HALF_EVEN, -999_999, 999_999, 1, 0, [], _TRAPS)
"""Python's default, whatever a step has since done to its thread's."""


class BadFormula(Exception):
    """The text is not a formula."""


def formula_of(node: Node) -> str | None:
    return node.config.get(FORMULA) if node.type == "transform" and node.impl is None else None


def check(formula: str, names: Collection[str]) -> None:
    """Raises `BadFormula` unless it is a formula of these names."""
    parts = list(ast.walk(_parse(formula)))
    called = {id(part.func) for part in parts if isinstance(part, ast.Call)}
    for part in parts:
        if isinstance(part, ast.Name) and id(part) not in called and part.id not in names:
            raise BadFormula(f"{part.id!r:.80} is not an input of the node")


def compute(formula: str, inputs: Mapping[str, Any]) -> Any:
    """The formula's value, as JSON. `inputs` are JSON too. A failure names no value of the run."""
    try:
        with decimal.localcontext(_DECIMALS):
            return _as_json(_value(_parse(formula), inputs))
    except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise Fault("CH-4350", f"{formula:.200} raised {type(error).__name__}") from None


@functools.lru_cache(maxsize=1024)
def _parse(formula: str) -> ast.expr:
    try:
        tree = ast.parse(formula.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BadFormula("it is not one of Python's expressions") from None
    for part in ast.walk(tree):
        match part:
            case ast.Call(ast.Name(name), keywords=[]) if name in _FUNCTIONS:
                pass
            case ast.Attribute(attr=name) if name in ATTRIBUTES:
                pass
            case ast.Constant(None | bool() | int() | float() | str()) | ast.Compare(ops=[_]):
                pass
            case ast.Dict(keys) if None not in keys:
                pass
            case _ if type(part) not in _OPERATORS and not isinstance(part, _PLAIN):
                raise BadFormula(f"a formula cannot hold {ast.unparse(part) or type(part).__name__!r:.80}")
    return tree


def _value(part: ast.expr | None, inputs: Mapping[str, Any]) -> Any:
    match part:
        case ast.Constant(constant):
            return constant
        case ast.Name(name):
            return inputs.get(name)
        case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
            return _OPERATORS[type(symbol)](_value(left, inputs), _value(right, inputs))
        case ast.UnaryOp(symbol, operand):
            return _OPERATORS[type(symbol)](_value(operand, inputs))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name](*[_value(each, inputs) for each in arguments])
        case ast.Subscript(whole, index):
            return _value(whole, inputs)[_value(index, inputs)]
        case ast.Slice(start, stop, step):
            return slice(_value(start, inputs), _value(stop, inputs), _value(step, inputs))
        case ast.Attribute(whole, name):
            return getattr(_value(whole, inputs), name)
        case ast.IfExp(test, then, otherwise):
            return _value(then if _value(test, inputs) else otherwise, inputs)
        case ast.List(elements):
            return [_value(each, inputs) for each in elements]
        case ast.Dict(keys, values):
            return {_value(key, inputs): _value(each, inputs) for key, each in zip(keys, values, strict=True)}
    return None


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(each) for each in value]
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, timedelta):
        return _timedeltas().dump_python(value, mode="json")
    if isinstance(value, Decimal) and not value.is_finite():
        raise ArithmeticError
    return (
        value.isoformat() if isinstance(value, date) else str(value) if isinstance(value, Decimal) else value
    )


@functools.cache
def _timedeltas() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(timedelta)


def _bounded(calculate: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """An operator that refuses what would take long, since the rules must not."""

    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, str | list) or isinstance(right, str | list):
            if calculate is not operator.add:
                raise TypeError
            if len(left) + len(right) > _MOST_JOINED:
                raise OverflowError
        are_whole = isinstance(left, int) and isinstance(right, int)
        if calculate is operator.pow and are_whole and (left.bit_length() - 1) * right > _MOST_BITS:
            raise OverflowError
        result = calculate(left, right)
        if isinstance(result, complex) or (isinstance(result, int) and result.bit_length() > _MOST_BITS):
            raise OverflowError
        return result

    return apply


def _round(number: Any, digits: int | None = None) -> Any:
    if abs(digits or 0) > _MOST_DIGITS or (isinstance(number, Decimal) and number.adjusted() > _MOST_DIGITS):
        raise OverflowError
    return round(number, digits)


def _reader(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Reads a value from its JSON, unless it has been read already."""
    return lambda value: read(value) if isinstance(value, str | int | float) else value


_PLAIN = (ast.Name, ast.Load, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Slice, ast.IfExp, ast.List)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _bounded(operator.add),
    ast.Sub: _bounded(operator.sub),
    ast.Mult: _bounded(operator.mul),
    ast.Div: _bounded(operator.truediv),
    ast.FloorDiv: _bounded(operator.floordiv),
    ast.Mod: _bounded(operator.mod),
    ast.Pow: _bounded(operator.pow),
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda part, whole: part in whole,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Decimal": _reader(lambda value: Decimal(str(value))),
    "date": _reader(date.fromisoformat),
    "datetime": _reader(datetime.fromisoformat),
    "timedelta": _reader(lambda value: _timedeltas().validate_python(value)),
    "abs": abs,
    "bool": bool,
    "len": len,
    "round": _round,
    "either": lambda *values: next((value for value in values if value is not None), None),
    "get": lambda whole, key: None if whole is None else whole.get(key),
}
