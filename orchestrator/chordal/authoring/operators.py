"""Stand-ins for values that exist only when a workflow runs. Python's operators on them build expressions.

An f-string cannot return anything but text, so a stand-in is written there between two marks. The builder
finds them again, and so can tell `f"{fetch['name']}"` from the words "fetch.name".
"""

import math
import re
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Any, NoReturn

from chordal.language.expressions import parser
from chordal.language.expressions.parser import AND, COMPARISON, OR, PRODUCT, SUM, Malformed
from chordal_shared.errors import Refused
from chordal_shared.values import describe

# Unicode keeps these two out of all real text, for uses such as this.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARKED = re.compile(f"{_OPEN}(.*?){_CLOSE}", re.DOTALL)
_LOOSEST, _PREFIX, _ATOM = 0, PRODUCT + 1, PRODUCT + 2
_NAME = re.compile(parser.NAME)
_STRING = re.compile(parser.STRING, re.DOTALL)


def _binary(symbol: str, level: int, *, reflected: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def apply(self: "Expr", other: Any) -> "Expr":
        operand = as_condition(other, f"'{symbol}'") if level in (AND, OR) else as_expression(other)
        left, right = (operand, self) if reflected else (self, operand)
        if level == COMPARISON and (left.joins_bare_value or right.joins_bare_value):
            raise Refused(
                f"Python reads & and | before {symbol}, so this compares {left.written} with "
                f"{right.written}; put brackets round each comparison, and write ~(x & y) for its opposite"
            )
        # Operators of one level group from the left, except that comparisons do not group at all.
        left_level = level + 1 if level == COMPARISON else level
        built = _built(f"{left.within(left_level)} {symbol} {right.within(level + 1)}", level)
        built.joins_bare_value = level in (AND, OR) and _ATOM in (left._level, right._level)
        return built

    return apply


class Expr:
    """An expression: `Expr("item.id")`, or mixed text such as `Expr("Dear ${item.name}")`.

    Comparisons, arithmetic, `["key"]`, and `&`, `|` and `~` for and, or and not, build larger ones.
    """

    joins_bare_value = False
    """Whether `&` or `|` made it, from a value that a comparison beside it may have been meant for."""

    def __init__(self, text: "str | Expr") -> None:
        if isinstance(text, Expr):
            text = text.text
        if not isinstance(text, str):
            raise Refused(f"Expr takes the text of an expression, not {describe(text)}")
        self.text: str = _without_marks(text, is_text=False) if has_marks(text) else text
        self._source = _source_of(self.text)
        self._level = _ATOM if _NAME.fullmatch(self._source or "") else _LOOSEST

    def __repr__(self) -> str:
        return f"Expr({self.text!r})"

    def __str__(self) -> str:
        return marked(self.within(_ATOM))

    def __format__(self, spec: str) -> str:
        if spec:
            raise Refused(f"{self!r} has no value yet, so it cannot be formatted with {spec!r}; use a step")
        return str(self)

    @property
    def written(self) -> str:
        """As a document's attribute holds it."""
        return self.text if self._source is None else f"${{{self._source}}}"

    def within(self, level: int) -> str:
        """Its source, in brackets unless it binds at least as tightly as `level`."""
        if self._source is None:
            raise Refused(
                f"{self!r} is mixed text, which cannot be part of an expression; join strings with +"
            )
        return self._source if self._level >= level else f"({self._source})"

    def is_in(self, collection: Any) -> "Expr":
        """`self in collection`, which Python does not let a stand-in answer."""
        return _binary("in", COMPARISON)(self, collection)

    def contains(self, part: Any) -> "Expr":
        """`part in self`."""
        return as_expression(part).is_in(self)

    def length(self) -> "Expr":
        """`len(self)`."""
        return _built(f"len({self.within(_LOOSEST)})", _ATOM)

    def or_else(self, fallback: Any) -> "Expr":
        """Its value, or the fallback if that is null."""
        return _built(f"{self.within(SUM)} ?? {as_expression(fallback).within(SUM)}", _LOOSEST)

    __eq__ = _binary("==", COMPARISON)  # type: ignore[assignment]
    __ne__ = _binary("!=", COMPARISON)  # type: ignore[assignment]
    __lt__, __le__ = _binary("<", COMPARISON), _binary("<=", COMPARISON)
    __gt__, __ge__ = _binary(">", COMPARISON), _binary(">=", COMPARISON)
    __and__, __rand__ = _binary("and", AND), _binary("and", AND, reflected=True)
    __or__, __ror__ = _binary("or", OR), _binary("or", OR, reflected=True)
    __add__, __radd__ = _binary("+", SUM), _binary("+", SUM, reflected=True)
    __sub__, __rsub__ = _binary("-", SUM), _binary("-", SUM, reflected=True)
    __mul__, __rmul__ = _binary("*", PRODUCT), _binary("*", PRODUCT, reflected=True)
    __truediv__, __rtruediv__ = _binary("/", PRODUCT), _binary("/", PRODUCT, reflected=True)

    def __hash__(self) -> int:
        # By identity, so that a dict of a decision's cases never has to ask whether two are equal.
        return id(self)

    def __mod__(self, divisor: Any) -> "Expr":
        """With the sign of the divisor, as in Python. An expression's own `%` has that of the dividend."""
        remainder = _binary("%", PRODUCT)
        return remainder(remainder(self, divisor) + divisor, divisor)

    def __rmod__(self, dividend: Any) -> "Expr":
        return as_expression(dividend) % self

    def __invert__(self) -> "Expr":
        # Looser than it really binds, so that it gets brackets beside a comparison.
        return _built(f"not {self.within(_ATOM)}", AND)

    def __neg__(self) -> "Expr":
        return _built(f"-{self.within(_ATOM)}", _PREFIX)

    def __abs__(self) -> "Expr":
        return _built(f"abs({self.within(_LOOSEST)})", _ATOM)

    def __getitem__(self, key: str) -> "Expr":
        if not isinstance(key, str) or "." in key or not _NAME.fullmatch(key):
            raise Refused(
                f"an expression can read only a map's key that is a plain name, not {describe(key)}"
            )
        return _built(f"({self.within(_LOOSEST)}).{key}", _ATOM)

    def __bool__(self) -> NoReturn:
        self._refuse(
            "be true or false",
            "write & | ~ for and, or and not, with brackets round each comparison; (0 < x) & (x < 9) for "
            "0 < x < 9; x.is_in([...]) for in; and when= for if",
        )

    def __contains__(self, part: object) -> NoReturn:
        self._refuse("be searched", "write x.contains(part)")

    def __len__(self) -> NoReturn:
        self._refuse("be measured", "write x.length()")

    def __iter__(self) -> NoReturn:
        self._refuse("be iterated", "use for_each")

    def _refuse(self, use: str, advice: str) -> NoReturn:
        raise Refused(
            f"{self.written} has no value until the workflow runs, so it cannot {use} now: {advice}"
        )


class Output(Expr):
    """A node's output port, from `node["port"]`. Given alone as an input, it makes a data edge."""

    def __init__(self, node: str, port: str, type: str | None = None, workflow: str | None = None) -> None:
        super().__init__(f"{node}.{port}")
        self.node, self.port, self.type, self.workflow = node, port, type, workflow

    def __repr__(self) -> str:
        return f"Output({self.node!r}, {self.port!r})"


Condition = str | Expr
"""The `${ }` may be left off."""


def as_condition(value: object, needed_by: str) -> Expr:
    """A condition as an expression. Text is its source here, and not a string."""
    if isinstance(value, str | Expr):
        return value if isinstance(value, Expr) else Expr(value)
    advice = (
        "; Python has already worked this out, as it does for `is` and `in`, so write x == None or "
        "x.is_in([...]), with brackets round each comparison"
    )
    raise Refused(f"{needed_by} needs a condition, not {describe(value)}{advice * isinstance(value, bool)}")


def as_expression(value: object) -> Expr:
    """A stand-in as it is, or a Python value as a constant. Text is a string here."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Enum):
        return as_expression(value.value)
    if isinstance(value, list | tuple | range):
        return _built("[" + ", ".join(as_expression(item).within(_LOOSEST) for item in value) + "]", _ATOM)
    if isinstance(value, str | date):
        text = value.isoformat() if isinstance(value, date) else value
        if has_marks(text):
            raise Refused(f"{plain(text)!r} is an f-string inside an expression; join strings with +")
        return _built("'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'", _ATOM)
    if value is None or isinstance(value, bool):
        return _built({None: "null", True: "true", False: "false"}[value], _ATOM)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return _built(decimal(value), _PREFIX)
    raise Refused(f"an expression cannot hold {describe(value)}; pass it as a run's input")


def as_mixed_text(text: str) -> Expr:
    """An f-string, in which each stand-in gives way to its value when the workflow runs."""
    return Expr(_without_marks(text, is_text=True))


def decimal(number: float) -> str:
    """With no exponent, which neither expressions nor durations have."""
    return str(int(number)) if isinstance(number, int) else f"{Decimal(repr(float(number))).normalize():f}"


def marked(text: str) -> str:
    return f"{_OPEN}{text}{_CLOSE}"


def has_marks(text: str) -> bool:
    """Whether a stand-in was formatted into it. `json.dumps` and `repr` write a mark as an escape."""
    return _OPEN in text or _CLOSE in text or "\\ufdd0" in text


def plain(text: str) -> str:
    """For people to read: each stand-in is shown by its name."""
    return _MARKED.sub(r"\1", text)


def _built(source: str, level: int) -> Expr:
    built = Expr("")
    built.text, built._source, built._level = source, source, level
    return built


def _source_of(text: str) -> str | None:
    """What stands inside the one `${ }`. None for mixed text, and for text that validation will refuse."""
    if "${" not in text:
        return text
    try:
        pieces = parser.split(text)
    except Malformed:
        return None
    return pieces[1] if parser.is_lone(pieces) else None


def _without_marks(text: str, *, is_text: bool) -> str:
    sources, gapped = iter(_MARKED.findall(text)), _MARKED.sub(_OPEN, text)
    try:
        pieces = parser.split(gapped) if is_text or "${" in gapped else ["", gapped, ""]
    except Malformed as problem:
        raise Refused(f"in {plain(text)!r}, {problem}") from None
    if gapped.count(_OPEN) != text.count(_CLOSE) or has_marks(gapped.replace(_OPEN, "")):
        raise Refused(f"{plain(text)!r} holds an output's name that was changed after it was formatted")
    written = ""
    for index, piece in enumerate(pieces):
        if index % 2 == 0:
            first, *others = piece.replace("${", "$${").split(_OPEN)
            written += first
            for following in others:
                written = _followed_by(written, next(sources)) + following
        elif any(_OPEN in string for string in _STRING.findall(piece)):
            raise Refused(f"in {plain(text)!r}, the quotes make an output's name mere text; take them away")
        else:
            written = _followed_by(written, re.sub(_OPEN, lambda _: next(sources), piece))
    # A lone ${ } would keep its type, and an f-string is always text.
    return written + "${''}" * (is_text and _source_of(written) is not None)


def _followed_by(text: str, source: str) -> str:
    """A dollar sign just before an expression would escape it."""
    return (text[:-1] + "${'$'}" if text.endswith("$") else text) + f"${{{source}}}"
