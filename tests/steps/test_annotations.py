from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from numbers import Number
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NotRequired, TypedDict, TypeVar, Unpack

import pytest
from pydantic import Field

from chordal import Absent, step
from chordal_shared.model.plan import Port
from chordal_shared.steps.signature import Mismatch, Signature
from chordal_shared.values import BadValue
from support.performing import perform

if TYPE_CHECKING:
    from collections.abc import Sequence  # noqa: F401
    from uuid import UUID  # noqa: F401

    from not_installed import Frame  # noqa: F401

T = TypeVar("T")
Amounts = Decimal | list["Amounts"]


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Payout:
    amount: Decimal
    count: int = 1


class Row(TypedDict):
    day: date
    rows: NotRequired[list[Row]]


class Page(TypedDict, Generic[T]):
    first: T


def received(annotation, value, port_type=None):
    def function(x): ...

    function.__annotations__["x"] = annotation
    return Signature(function).bind(None, {"x": value}, (Port("x", port_type),))["x"]


@pytest.mark.parametrize(
    ("annotation", "value", "port_type", "expected"),
    [
        (int, "500", None, 500),
        ("int", "500", "string", 500),
        (int, 10**30, None, 10**30),
        (bool, "false", None, False),
        (float, 5, None, 5.0),
        (Decimal, "19.990", None, Decimal("19.990")),
        (Decimal, 0.1, "number", Decimal("0.1")),
        (date, "2027-01-02", None, date(2027, 1, 2)),
        (date, "2027-01-02", "date", date(2027, 1, 2)),
        (str, "2027-01-02", "date", "2027-01-02"),
        (list[str], ["2027-01-02T09:00:00Z"], "array<dateTime>", ["2027-01-02T09:00:00Z"]),
        (bytes, "aGk=", "binary", b"hi"),
        (list, ["2027-01-02"], "array<date>", [date(2027, 1, 2)]),
        (dict[int, bytes], {"1": "aGk="}, "map<integer,binary>", {1: b"hi"}),
        ("int | None", None, None, None),
        (Colour, "red", None, Colour.RED),
        (Literal["a", "b"], "a", None, "a"),
        (Annotated[int, Field(gt=0)], "5", None, 5),
        (tuple[int, str], [1, "a"], None, (1, "a")),
        (set[int], [1], None, {1}),
        ("list[Payout]", [{"amount": "1.10"}], None, [Payout(Decimal("1.10"))]),
        (Row, {"day": "2027-01-02", "more": 1}, None, {"day": date(2027, 1, 2), "more": 1}),
        (
            "Row | None",
            {"day": "2027-01-02", "rows": [{"day": "2027-01-03"}]},
            None,
            {"day": date(2027, 1, 2), "rows": [{"day": date(2027, 1, 3)}]},
        ),
        (Page[Decimal], {"first": "1"}, None, {"first": Decimal(1)}),
        (Iterable[int], ["1"], None, [1]),
        ("Sequence[Decimal]", ["1"], None, [Decimal(1)]),
        (Amounts, [[["1"]]], None, [[[Decimal(1)]]]),
        (bytes | str, "a", None, "a"),
        (Number, 1, None, 1),
        (Any, {"a": "1"}, None, {"a": "1"}),
        (dict[str, Any], {"a": True}, None, {"a": True}),
    ],
)
def test_a_parameter_gets_the_type_that_it_is_annotated_with(annotation, value, port_type, expected):
    assert repr(received(annotation, value, port_type)) == repr(expected)


def test_a_type_imported_only_for_type_checkers_is_honoured():
    assert received("UUID", "0" * 32).int == 0


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (int, "many", "input 'x': 'many' does not fit int"),
        (int, 1.5, "fractional"),
        (int, None, "None does not fit int"),
        (str, 5, "5 does not fit str"),
        (list[str], "ab", "does not fit list"),
        (Literal["a"], "c", "'a'"),
        (Annotated[int, Field(gt=0)], 0, "greater than 0"),
        (list[Row], [{"day": "soon"}], r"input 'x'\[0\]\['day'\]: 'soon'"),
        (int, True, "a boolean, not a number"),
        (list[Payout], [{"amount": 1, "count": True}], r"\[0\]\['count'\]: True is a boolean"),
        (float, 2**60 + 1, "too long for a float"),
        (datetime, "20270102", "a number, not a date"),
        (date, 0, "a number, not a date"),
        (bytes, "aGk=", "give its port the type binary"),
        (dict[int, str], {"1": "a", "01": "b"}, "two keys"),
        (dict[int, int], {"1": True}, "a boolean, not a number"),
        (float, "nan", "not a finite number"),
        (Payout, {"amount": 1, "counts": 2}, "'count' is missing"),
        (Signature, {}, "does not fit Signature"),
    ],
)
def test_a_value_that_does_not_fit_its_annotation_is_refused(annotation, value, words):
    with pytest.raises(BadValue, match=words):
        received(annotation, value)


@pytest.mark.parametrize("annotation", ["Frame", "Nowhere"])
def test_an_annotation_that_cannot_be_found_is_not_ignored(annotation):
    with pytest.raises(Mismatch, match="parameter 'x' cannot be checked"):
        received(annotation, 1)


def test_keyword_arguments_partials_and_defaults_of_none_are_honoured():
    def rest(*names: str, limit: int = None, **amounts: Decimal): ...  # noqa: RUF013
    def unpacked(**row: Unpack[Row]): ...

    assert Signature(rest).bind(None, {"limit": None, "a": "1.5"}, ()) == {"limit": None, "a": Decimal("1.5")}
    assert Signature(functools.partial(rest, limit=1)).bind(None, {"a": "2"}, ()) == {"a": Decimal(2)}
    given = {"day": "2027-01-02", "rows": []}
    assert Signature(unpacked).bind(None, given, ()) == {"day": date(2027, 1, 2), "rows": []}


def test_a_step_is_not_called_if_its_probe_could_not_take_the_inputs():
    calls = []
    pay = step("annotations.pay")(lambda amount: calls.append(amount))

    @pay.probe(settle=1)
    def find(amount: int):
        return Absent()

    assert (perform(pay, {"amount": "lots"}).failure.code, calls) == ("CH-4005", [])
