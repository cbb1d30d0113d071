"""Values between typed steps, and expressions on them, are what plain Python has."""

import enum
import random
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, SecretStr

from chordal import (
    RunFailed,
    StepError,
    choose,
    contains,
    either,
    length,
    otherwise,
    parallel,
    step,
    when,
    workflow,
)
from chordal_shared.steps.interface import Codec
from chordal_shared.values import BadValue
from support.typed import Stage, result_of


class Colour(enum.Enum):
    RED = "red"


class Pair(NamedTuple):
    left: Decimal
    right: str


class Row(TypedDict):
    day: date


@dataclass(frozen=True)
class Parcel:
    weight: Decimal
    label: bytes = b""


class Order(BaseModel):
    unit_price: Decimal = Field(alias="Unit price")
    due: date
    colour: Colour = Colour.RED
    parcels: list[Parcel] = []
    note: str | None = None


ORDER = Order(
    **{"Unit price": Decimal("0.10")}, due=date(2027, 1, 31), parcels=[Parcel(Decimal("1.50"), b"ok")]
)
VALUES = [
    (Decimal, Decimal("12345678901234567890.120")),
    (UUID, UUID(int=5)),
    (datetime, datetime(2027, 1, 2, 3, 4, 5, 6, UTC)),
    (time, time(3, 4)),
    (timedelta, timedelta(days=400, microseconds=1)),
    (Colour, Colour.RED),
    (Order, ORDER),
    (Parcel, Parcel(Decimal(1), b"\xfb\xff")),
    (Pair, Pair(Decimal(1), "a")),
    (Row, {"day": date(2027, 1, 2)}),
    (dict[int, set[date]], {1: {date(2027, 1, 2)}}),
    (tuple[bytes, ...], (b"\xfb\xff",)),
    (bytes | None, b"\xfb\xff"),
    (date | None, None),
    (str, " ${item} \t é\n"),
    (str, ""),
    (int, 10**40),
    (float, 1e-7),
    (list[dict[str, Any]], [{"$a": [None, True]}]),
]


@pytest.mark.parametrize(("hint", "value"), VALUES, ids=lambda each: type(each).__name__)
def test_a_value_arrives_as_it_was_sent(hint, value):
    @step
    def same(given: hint) -> hint:
        assert repr(given) == repr(value).replace("datetime.timezone.utc", repr(getattr(given, "tzinfo", 0)))
        return given

    @workflow
    def inner(given: hint = value) -> hint:
        return same.map([given, value])[0]

    @workflow
    def flow(given: hint) -> tuple[hint, hint, hint]:
        return same(same(given)), inner(same(value)), inner()

    assert result_of(flow, given=value) == (value, value, value)


class Secretive(BaseModel):
    secret: SecretStr


class Special(Order):
    extra: int = 1


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (dict[str, Any], {"a": Decimal(1)}),
        (tuple[Any], (Decimal(1),)),
        (str | Decimal, Decimal(1)),
        (Secretive, Secretive(secret="a")),
        (Order, Special(**ORDER.model_dump(by_alias=True))),
        (tuple[float], (float("nan"),)),
        (int, None),
    ],
)
def test_a_value_that_would_arrive_changed_is_refused(hint, value):
    with pytest.raises(BadValue):
        Codec(hint).dump(value, "it")


def test_numpy_s_scalars_are_numbers():
    numpy = pytest.importorskip("numpy")
    given = [numpy.int64(3), numpy.float32(0.5), numpy.bool_(True)]
    assert Codec(Any).dump(given, "it") == Codec(tuple[int, float, bool]).dump(given, "it") == [3, 0.5, True]
    assert Codec(Parcel).dump(Parcel(numpy.float64(0.5)), "it")["weight"] == "0.5"


def test_expressions_give_what_python_gives():
    def everything(order, n, word, moment):
        price, due, (left, right) = order.unit_price, order.due, pair_of(n)
        return (
            (
                price * 3,
                price + Decimal("0.20") == Decimal("0.3"),
                1 / price,
                -price,
                round(price / 3, 4),
                price < 9,
            ),
            (
                order.parcels[-1].weight > price,
                order.colour == Colour.RED,
                order.colour.value,
                left * n,
                right,
            ),
            (due + timedelta(days=1), (due - date(2027, 1, 1)).days, due.month, due > date(2026, 12, 31)),
            (moment < datetime.fromisoformat("2027-01-02T04:00:00+02:00"), moment - n * timedelta(hours=1)),
            (n / 7, n // 2, n % 3, n**2, abs(n), n * 2.0, 2 - n - 1, (n < 0) & (word != "")),
            (
                word + "'${x}",
                word[1:],
                length(word),
                contains(["a", word], "héllo"),
                either(order.note, word),
            ),
            (choose(n > 0, price, Decimal(0)), Parcel(price * 2), order.note == None),  # noqa: E711
        )

    @step
    def pair_of(n: int) -> Pair:
        return Pair(Decimal(n), "r")

    @workflow
    def flow(order: Order, n: int, word: str, moment: datetime):
        return everything(order, n, word, moment)

    inputs = {"order": ORDER, "n": -7, "word": "héllo", "moment": datetime(2027, 1, 2, 3, tzinfo=UTC)}
    found, expected = result_of(flow, **inputs), everything(**inputs)
    assert found == expected
    assert repr(found[::4]) == repr(expected[::4])


def test_a_formula_that_raises_fails_the_run():
    with pytest.raises(RunFailed, match=r"CH-4350.*IndexError"):
        result_of(workflow(lambda: spread(2)[5]))


effects = []


@step
def mix(a: int, b: int) -> int:
    return (a * 3 + b) % 17 - 8


@step(idempotent=False)
def record(a: int) -> int:
    effects.append(a)
    return a + 1


@step
def spread(a: int) -> list[int]:
    return list(range(a % 4))


@step
def picky(a: int) -> int:
    if a % 3 == 0:
        raise StepError("a multiple of three")
    return a


@step
def add_up(values: list[int]) -> int:
    return sum(values)


@step
def instead(a: int) -> int:
    return a - 1


def random_block(rng, values, depth):
    """Calls steps on the values, and returns one of its own results. It draws the same whatever they are."""
    values = list(values)

    def value():
        a, b = rng.choice(values), rng.choice([*values, 2, -3])
        return rng.choice([lambda: a, lambda: a + b, lambda: a * b % 7, lambda: -a // 2, lambda: a - b])()

    for _ in range(rng.randint(1, 4)):
        match rng.randrange(9 if depth else 6):
            case 0:
                values.append(mix(value(), value()))
            case 1:
                values.append(record(value()))
            case 2:
                values.append(add_up(rng.choice([record, instead]).map(spread(value()))))
            case 3:
                values.append(either(picky.try_map([value(), value()])[1].value, value()))
            case 4:
                values.append(picky.options(on_error=instead)(value()))
            case 5:
                values.append(mix.repeat(value(), times=2, b=value()))
            case 6:
                with when((value() > 0) | (value() == 2)):
                    then = random_block(rng, values, depth - 1)
                with otherwise():
                    other = random_block(rng, values, depth - 1)
                values.append(either(then, other))
            case 7:
                with parallel(), when(value() < 3):
                    maybe = random_block(rng, values, depth - 1)
                values.append(either(maybe, value()))
            case 8:
                values.append(random_workflow(rng.random(), depth - 1)(value(), value()))
    return mix(values[-1], value())


def random_workflow(seed, depth):
    @workflow
    def flow(x: int, y: int) -> int:
        return random_block(random.Random(seed), [x, y], depth)

    return flow


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 120), marks=pytest.mark.long)], ids=len)
def test_random_workflows_do_on_the_engine_what_they_do_as_plain_python(seeds):
    stage = Stage()
    for seed in seeds:
        flow, x, y = random_workflow(seed, 3), seed % 7 - 3, seed % 5
        effects.clear()
        expected = flow(x, y), effects.copy()
        effects.clear()
        assert (stage.submit(flow, x=x, y=y).result(0), effects) == expected, seed
        assert stage.client.documents.prepare(flow).warnings == (), seed
