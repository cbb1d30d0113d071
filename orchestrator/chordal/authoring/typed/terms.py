"""Terms: how a value that exists only in a run is worked out, and what Python's operators make of it.

A term is an expression where `${ }` gives exactly what Python would, and otherwise a formula, in which the
expressions that it reads stand between two marks. Each operator's type is found by trying it on examples.
"""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from types import NoneType
from typing import TYPE_CHECKING, Any, NoReturn, get_args
from uuid import UUID

from chordal.authoring.operators import Expr, Output, as_expression
from chordal.authoring.parts import NOTHING
from chordal.authoring.typed.refusals import BAD_WIRING
from chordal.language.expressions import formulas
from chordal.language.expressions.parser import SUM
from chordal_shared.errors import Refused
from chordal_shared.steps import hints
from chordal_shared.steps.hints import class_of, name_of
from chordal_shared.suggestions import did_you_mean
from chordal_shared.values import names_files

if TYPE_CHECKING:
    from chordal.authoring.typed.ordering import Block

MARK = "\0"
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PATH = re.compile(r"[A-Za-z_][A-Za-z0-9_.\-]*")
_EXAMPLES: dict[Any, Any] = {
    bool: True,
    int: 2,
    float: 2.0,
    Decimal: Decimal(2),
    str: "a",
    date: date(2001, 9, 9),
    datetime: datetime(2001, 9, 9, tzinfo=UTC),
    timedelta: timedelta(2),
}
_READ_FROM_JSON = (Decimal, date, datetime, timedelta)
_NUMBERS = (bool, int, float, Decimal)
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
SYMBOLS = (*_ARITHMETIC, *_COMPARISONS, "==", "!=", "&", "|")


@dataclass(slots=True, eq=False)
class Term:
    """A value of the type `hint`. It is a `constant`, or has an `expression`, a `formula` or both.

    With both, the expression gives null where the formula fails, and serves only where no formula can stand.
    """

    hint: Any
    expression: Expr | None = None
    formula: str = ""
    reads: tuple[str, ...] = ()
    """The nodes that must have ended."""
    block: "Block | None" = None
    constant: Any = NOTHING
    """As JSON."""
    is_json: bool = True
    """False if the formula surely gives a `Decimal` or the like, which then need not be read from JSON."""
    size: int = 0
    computed: "Term | None" = None
    """The output of a node that has worked it out."""
    parts: "dict[str, Term] | None" = None
    """By key, if it was put together from them."""

    @property
    def output(self) -> Output | None:
        return self.expression if isinstance(self.expression, Output) else None

    @property
    def exact(self) -> Expr | None:
        """Its expression, if that gives just what Python would."""
        return None if self.formula else self.loose

    @property
    def loose(self) -> Expr | None:
        if self.constant is NOTHING:
            return self.expression
        is_spelt = not isinstance(self.constant, list | dict) and str(self.constant).isprintable()
        return as_expression(self.constant) if is_spelt else None

    @property
    def text(self) -> str:
        """As part of a formula."""
        if self.constant is not NOTHING:
            # A config's text must not look like an expression.
            return f"({self.constant!r})".replace("$", "\\x24")
        return (
            self.formula or f"{MARK}{self.expression.within(0) if self.expression is not None else ''}{MARK}"
        )

    @property
    def typed(self) -> str:
        """As `text`, with the Python type that it is annotated with."""
        kind = _kind_of(self)
        return f"{kind.__name__}({self.text})" if self.is_json and kind in _READ_FROM_JSON else self.text


def _built(
    hint: Any,
    formula: str,
    parts: Sequence[Term],
    express: Callable[..., Expr] | None = None,
    is_json: bool = True,
) -> Term:
    """A term made of others. `express` makes its expression of theirs, if `${ }` has the same meaning."""
    expressions = [each for part in parts if express and (each := part.loose) is not None]
    expression = express(*expressions) if express and len(expressions) == len(parts) else None
    is_exact = expression is not None and not any(part.formula for part in parts)
    reads = tuple(dict.fromkeys(node for part in parts for node in part.reads))
    size = 1 + sum(part.size for part in parts)
    return Term(hint, expression, "" if is_exact else formula, reads, is_json=is_json or is_exact, size=size)


def _refuse(problem: str) -> NoReturn:
    raise Refused(problem, code=BAD_WIRING)


def _kind_of(term: Term) -> Any:
    """The one class of its values, apart from None. It is `Any` if only the run can tell."""
    kinds = {class_of(choice) for choice in hints.choices(hints.without_none(term.hint))}
    kind: Any = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else None
    if hints.is_enum(kind):
        return next((base for base in (int, float, str) if issubclass(kind, base)), kind)
    return kind or (Any if hints.is_json(term.hint) else object)


def binary(symbol: str, left: Term, right: Term) -> Term:
    if symbol in ("==", "!="):
        return _equality(symbol, left, right)
    if symbol in ("&", "|"):
        if not {_kind_of(left), _kind_of(right)} <= {bool, Any}:
            _refuse(
                f"{symbol} joins two conditions, and is given {_both(left, right)}; bracket each comparison"
            )
        join = operator.and_ if symbol == "&" else operator.or_
        is_native = _kind_of(left) is _kind_of(right) is bool
        return _built(
            bool, f"({left.text} {symbol} {right.text})", (left, right), join if is_native else None
        )
    kinds = (_kind_of(left), _kind_of(right))
    formula = f"({left.typed} {symbol} {right.typed})"
    if symbol == "+" and kinds == (list, list):
        elements = (hints.element_of(hints.without_none(part.hint)) for part in (left, right))
        return _built(list[hints.union(elements)], formula, (left, right))  # type: ignore[misc]
    calculate = _ARITHMETIC.get(symbol) or _COMPARISONS[symbol]
    if str in kinds and symbol in ("*", "%"):
        _refuse(f"a workflow cannot use {symbol} on text; join text with +, or build it in a step")
    hint = _result_of(symbol, calculate, left, right)
    if symbol in _COMPARISONS:
        is_native = set(kinds) <= {int, float, Any} or kinds in ((str, str), (date, date))
        return _built(bool, formula, (left, right), calculate if is_native else None)
    has_whole_float = any(isinstance(p.constant, float) and p.constant.is_integer() for p in (left, right))
    is_native = (
        symbol in "+-*" and (set(kinds) <= {int, float} or kinds == (str, str)) and not has_whole_float
    )
    return _built(hint, formula, (left, right), calculate if is_native else None, is_json=False)


def _result_of(symbol: str, calculate: Callable[..., Any], *operands: Term) -> Any:
    kinds = [_kind_of(operand) for operand in operands]
    if not all(kind in _EXAMPLES or kind is Any for kind in kinds):
        _refuse(f"a workflow cannot use {symbol} on {_both(*operands)}; do that in a step")
    try:
        result = type(calculate(*(_EXAMPLES.get(kind, "a" if str in kinds else 2) for kind in kinds)))
    except TypeError:
        _refuse(f"Python has no {symbol} for {_both(*operands)}")
    return Any if Any in kinds and hints.is_json(result) else result


def _both(*terms: Term) -> str:
    return " and ".join(name_of(term.hint) for term in terms)


def _equality(symbol: str, left: Term, right: Term) -> Term:
    compare, kinds = operator.eq if symbol == "==" else operator.ne, {_kind_of(left), _kind_of(right)}
    formula = f"({left.typed} {symbol} {right.typed})"
    (kind, *others) = kinds
    is_same_text = not others and (kind in (str, bool, date, UUID) or hints.is_enum(kind))
    if NoneType in kinds or kinds <= {int, float} or is_same_text or kinds == {Any, str}:
        return _built(bool, formula, (left, right), compare)
    # Equal files may lie in different places, so their JSON may differ.
    are_json = all(
        hints.is_json(side.hint) and not names_files(hints.port_type(side.hint)) for side in (left, right)
    )
    if (
        kinds <= {*_NUMBERS, Any}
        or kinds in ({datetime}, {timedelta})
        or (are_json and (Any in kinds or not others))
    ):
        return _built(bool, formula, (left, right))
    if others:
        _refuse(f"{symbol} compares {_both(left, right)}, which are never equal")
    _refuse(f"a workflow cannot compare two {name_of(left.hint)}; compare their fields, or do it in a step")


def negative(term: Term) -> Term:
    express = operator.neg if _kind_of(term) in (int, float) else None
    return _built(_result_of("-", operator.neg, term), f"(-{term.typed})", [term], express, is_json=False)


def absolute(term: Term) -> Term:
    express = abs if _kind_of(term) in (int, float) else None
    return _built(_result_of("abs", abs, term), f"abs({term.typed})", [term], express, is_json=False)


def rounded(term: Term, *digits: Term) -> Term:
    formula = f"round({', '.join([term.typed, *(each.text for each in digits)])})"
    return _built(_result_of("round", round, term, *digits), formula, [term, *digits], is_json=False)


def opposite(term: Term) -> Term:
    if _kind_of(term) not in (bool, Any):
        _refuse(f"~ takes a condition, and is given {name_of(term.hint)}; bracket the comparison")
    return _built(bool, f"(not {term.text})", [term], operator.invert if term.hint is bool else None)


def truth(term: Term) -> Term:
    """The term as a condition."""
    kind = _kind_of(term)
    if term.hint is bool:
        return term
    if kind in _NUMBERS[1:] or kind in (timedelta, object) or hints.is_enum(kind):
        _refuse(f"a condition cannot be {name_of(term.hint)}; compare it, as in x != 0")
    tested = _built(bool, f"bool({term.text})", [term])
    tested.expression = term.loose if kind in (bool, Any) else None
    return tested


def length(term: Term) -> Term:
    if _kind_of(term) not in (str, Any, *hints.SEQUENCES, *hints.MAPPINGS):
        _refuse(f"{name_of(term.hint)} has no length in a workflow")
    return _built(int, f"len({term.text})", [term], Expr.length)


def contains(whole: Term, part: Term) -> Term:
    kind, hint = _kind_of(whole), hints.without_none(whole.hint)
    if kind in hints.MAPPINGS or hints.is_typed_dict(kind):
        element = str if _kind_of(part) is str else NoneType
    else:
        element = (
            hints.element_of(hint) if kind in hints.SEQUENCES else kind if kind in (str, Any) else NoneType
        )
    if (
        element is NoneType
        or _kind_of(part) in (Decimal, datetime, timedelta)
        or _kind_of(Term(element)) is Decimal
    ):
        _refuse(f"a workflow cannot look for {name_of(part.hint)} in {name_of(whole.hint)}; do it in a step")
    _equality("==", Term(element), part)
    return _built(bool, f"({part.text} in {whole.text})", (whole, part))


def first_given(terms: Sequence[Term], hint: Any) -> Term:
    def express(*each: Expr) -> Expr:
        return Expr("${" + " ?? ".join(one.within(SUM) for one in each) + "}")

    return _built(hint, f"either({', '.join(term.text for term in terms)})", terms, express)


def chosen(condition: Term, then: Term, otherwise: Term) -> Term:
    pair = (then, otherwise)
    formula = f"({then.text} if {condition.text} else {otherwise.text})"
    return _built(hints.union(each.hint for each in pair), formula, (condition, *pair))


def listed(hint: Any, elements: Sequence[Term]) -> Term:
    formula = f"[{', '.join(term.text for term in elements)}]"
    return _built(hint, formula, elements, lambda *each: as_expression(each))


def keyed(hint: Any, parts: dict[str, Term]) -> Term:
    pairs = (f"{Term(str, constant=key).text}: {term.text}" for key, term in parts.items())
    whole = _built(hint, f"{{{', '.join(pairs)}}}", list(parts.values()))
    whole.parts = parts
    return whole


def attribute(term: Term, name: str) -> Term:
    hint, kind = hints.without_none(term.hint), _kind_of(term)
    if kind in _READ_FROM_JSON and name in formulas.ATTRIBUTES and hasattr(_EXAMPLES[kind], name):
        return _built(int, f"{term.typed}.{name}", [term])
    if hints.is_enum(hint) and name == "value":
        return _built(hints.values_of(hint), term.text, [term], lambda same: same)
    if hint is Any:
        return element(term, Term(str, constant=name))
    if kind in hints.MAPPINGS or hints.is_typed_dict(kind):
        _refuse(f"{name_of(hint)} has no attribute {name!r} in a workflow; for a key, write x[{name!r}]")
    return _field(term, hint, name)


def field_of(hint: Any, name: str) -> hints.Field:
    """A field of a model, or the one that all the models of a union have."""
    found = []
    for choice in hints.choices(hint):
        fields = hints.fields_of(choice) or {}
        if name not in fields and hasattr(class_of(choice), name):
            _refuse(f"a workflow reads only fields, and {name_of(choice)}.{name} is none; use it in a step")
        if name not in fields:
            _refuse(f"{name_of(choice)} has no field {name!r}{did_you_mean(name, fields)}")
        found.append(fields[name])
    if any(field.path != found[0].path for field in found) or "binary" in hints.port_type(found[0].hint):
        _refuse(f"a workflow cannot read {name_of(hint)}.{name} exactly; read it in a step")
    return found[0]._replace(hint=hints.union(field.hint for field in found))


def _field(term: Term, hint: Any, name: str) -> Term:
    field = field_of(hint, name)
    if term.parts and (known := term.parts.get(str(field.path[0]))) and len(field.path) == 1:
        return replace(known)
    for key in field.path:
        if isinstance(key, int):
            term = _built(field.hint, f"{term.text}[{key}]", [term])
        else:
            size, formula = term.size, f"get({term.text}, {Term(str, constant=key).text})"
            term = _built(field.hint, formula, [term], _reading(key))
            term.size = size
    return term


def _reading(key: Any) -> Callable[[Expr], Expr] | None:
    if not (isinstance(key, str) and _PLAIN_NAME.fullmatch(key)):
        return None
    return lambda whole: Expr(f"{whole.text}.{key}") if _PATH.fullmatch(whole.text) else whole[key]


def element(term: Term, index: Term) -> Term:
    hint, kind, by = hints.without_none(term.hint), _kind_of(term), _kind_of(index)
    if hints.is_typed_dict(kind) and isinstance(index.constant, str):
        return _field(term, hint, index.constant)
    if kind is Any or (kind in hints.MAPPINGS and by in (str, Any)):
        found = _built(
            hints.element_of(hint) if kind is not Any else Any, f"{term.text}[{index.text}]", (term, index)
        )
        express = _reading(index.constant)
        found.expression = express(term.loose) if express and term.loose is not None else None
        return found
    if kind in hints.MAPPINGS and index.constant is not NOTHING:
        return element(term, Term(str, constant=str(index.constant)))
    if by not in (int, Any) or not (kind in (str, list, Sequence) or places_of(hint) or kind is tuple):
        _refuse(f"a workflow cannot index {name_of(hint)} by {name_of(index.hint)}")
    result = str if kind is str else hints.element_of(hint)
    if (places := places_of(hint)) and isinstance(index.constant, int):
        if not -len(places) <= index.constant < len(places):
            _refuse(f"{name_of(hint)} has no element {index.constant}")
        result = places[index.constant]
    return _built(result, f"{term.text}[{index.text}]", (term, index))


def part(term: Term, start: Term, stop: Term, step: Term) -> Term:
    bounds = (start, stop, step)
    if _kind_of(term) not in (str, list, Any) or any(
        _kind_of(each) not in (int, NoneType, Any) for each in bounds
    ):
        _refuse(f"a workflow cannot slice {name_of(term.hint)} by {_both(*bounds)}")
    formula = f"{term.text}[{':'.join(each.text for each in bounds)}]"
    return _built(hints.without_none(term.hint), formula, (term, *bounds))


def places_of(hint: Any) -> list[Any]:
    """The type of each element of a tuple whose length is fixed. Empty for any other type."""
    kind = class_of(hint)
    if kind is tuple:
        return [] if ... in get_args(hint) else list(get_args(hint))
    is_named = isinstance(kind, type) and issubclass(kind, tuple)
    return [field.hint for field in (hints.fields_of(hint) or {}).values()] if is_named else []
