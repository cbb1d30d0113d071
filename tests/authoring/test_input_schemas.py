"""A stored schema takes and refuses what the input's own type does, and gives the same JSON."""

import dataclasses
import enum
import json
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, field_validator

from chordal import File
from chordal.authoring.typed.input_schemas import OWN_CHECKS, conform, schemas_of
from chordal_shared.steps.interface import Interface
from chordal_shared.values import BadValue


class Speed(enum.Enum):
    SLOW, FAST = "slow", "fast"


@dataclasses.dataclass
class Payout:
    seller: str
    amount: Decimal
    speed: Speed = Speed.SLOW
    on: date | None = None
    tags: list[str] = dataclasses.field(default_factory=list)


class Tree(BaseModel):
    size: int = Field(ge=1, alias="Size")
    branches: list["Tree"] = []


class Options(TypedDict):
    depth: int
    note: NotRequired[str]


class Checked(BaseModel):
    name: str

    @field_validator("name")
    @classmethod
    def lower(cls, name):
        return name.lower()


class Fresh(BaseModel):
    id: UUID = Field(default_factory=uuid4)


def interface_of(hint):
    def flow(given):
        pass

    flow.__annotations__ = {"given": hint}
    return Interface(flow)


def stored(hint):
    return json.loads(json.dumps(schemas_of(interface_of(hint))["given"]))


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Decimal, ["12.50", "12345678901234567890.01", 3], ["12,50", "NaN", True]),
        (Annotated[Decimal, Field(le=1000, decimal_places=2)], ["1000"], ["1000.01", "1.001"]),
        (Annotated[Decimal | None, Field(gt=0)], ["1", None], ["0"]),
        (Annotated[date, Field(ge=date(2027, 1, 1))], ["2027-01-01"], ["2026-12-31"]),
        (Annotated[int, Field(gt=0)], [2**70], [0, "x"]),
        (Annotated[str, Field(pattern="^a", max_length=2)], ["ab"], ["b", "abc"]),
        (Literal["eu", "us"] | None, ["eu", None], ["EU"]),
        (Speed, ["fast"], ["FAST"]),
        (timedelta, ["PT1H30M"], ["soon"]),
        (UUID, ["00000000-0000-4000-8000-00000000000A"], ["0"]),
        (
            list[Payout],
            [[{"seller": "a", "amount": "1.10"}], []],
            [
                [{"seller": "a"}],
                [{"seller": "a", "amount": "1", "on": "never"}],
                [{"seller": 1, "amount": "1"}],
            ],
        ),
        (Tree, [{"Size": 1, "branches": [{"Size": 2}]}], [{"Size": 1, "branches": [{"Size": 0}]}]),
        (Options, [{"depth": 1}, {"depth": 1, "more": 2}], [{"note": "a"}]),
        (tuple[int, datetime], [[1, "2027-01-04T06:30:00Z"]], [[1]]),
        (Sequence[int], [[1]], [["a"]]),
        (dict[str, Decimal], [{"a": "1.0"}], [{"a": "x"}]),
        (int | str, [1, "1"], [[]]),
    ],
)
def test_a_schema_agrees_with_its_type(hint, good, bad):
    codec, schema = interface_of(hint).codec("given"), stored(hint)
    assert OWN_CHECKS not in schema
    for value in good:
        assert conform(value, schema, "it") == codec.accept(value, "it")
    for value in bad:
        for check in (codec.accept, lambda value, place: conform(value, schema, place)):
            with pytest.raises(BadValue):
                check(value, "it")


def test_a_field_that_is_unknown_or_has_no_fixed_default_is_named():
    with pytest.raises(BadValue, match=r"it\[0\]\['sped'\]"):
        conform([{"seller": "a", "amount": "1", "sped": "fast"}], stored(list[Payout]), "it")
    with pytest.raises(BadValue, match=r"it\['id'\].*required"):
        conform({}, stored(Fresh), "it")


@pytest.mark.parametrize(
    "hint", [Path, list[Checked], Annotated[str, AfterValidator(str.upper)], tuple[File, int]]
)
def test_a_type_that_needs_its_code_is_marked(hint):
    assert stored(hint)[OWN_CHECKS]


def test_descriptions_come_from_annotations_and_the_docstring():
    def flow(a: Annotated[int, "First."], b: Annotated[int, Field(description="Second.")], c, d, e, f):
        """Does it.

        Args:
            c (int): Third, on
                two lines.

        :param d: Fourth.

        e : int
            Fifth.
        """

    described = {name: schema["description"] for name, schema in schemas_of(Interface(flow)).items()}
    assert described == {
        "a": "First.",
        "b": "Second.",
        "c": "Third, on two lines.",
        "d": "Fourth.",
        "e": "Fifth.",
    }
