"""Steps that note, return and raise whatever a seed draws."""

import datetime
import decimal
import enum
import random

from chordal import Absent, Committed, Conflicting, EffectUnknown, Indeterminate, StepError, step

DIGEST = "sha256:" + "ab" * 32
OUR_NAMES = """
artifacts environment cache cache_key cache_parts cache_reason notes detail target inputs outputs
received item sub_call ending effect successes config message text error event from to node
operation attempt time worker task source kind reused by reason seconds interrupted self last tried
state $blob $erased @head =total
""".split()  # noqa: SIM905


class Text(str):
    pass


class Level(enum.IntEnum):
    HIGH = 1


class Unprintable:
    def __repr__(self):
        raise RuntimeError("no repr")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def circular():
    value = {}
    value["self"] = value
    return value


TEXTS = [
    *(
        "",
        " ",
        "a\0b",
        "a\nb",
        "\u2028",
        "né 語 🎉",
        '"',
        "\\",
        "{}",
        "%s",
        "*",
        "..",
        "a/b",
        "a[0]",
        ":call/",
    ),
    *("log", "ended", "cancel", "reused", "CH-4111", DIGEST, f'{{"$blob":"{DIGEST}"}}', "x" * 9_000),
]
JSON = [
    *(None, True, 0, -1, 1042, 2**64, 10**400, 1.5, 1e308, [], {}, ["report.pdf"], nested(100), nested(127)),
    *({"$blob": DIGEST}, {"$blob": 5}, {"$blob": "../x"}, {"$blob": DIGEST, "more": 1}, {"$erased": DIGEST}),
    *({"$erased": []}, {"v": {"$blob": DIGEST}}, [{"id": "a"}], [{"id": 1, "digest": {}, "access": None}]),
]
NOT_JSON = [
    *("\ud800", {"\udcff": 1}, {1: 2}, {(1,): 2}, b"\xff", float("nan"), float("inf"), 10**5000, 1j, {1}),
    *(nested(129), nested(5000), circular(), object(), Unprintable(), decimal.Decimal(1), datetime.date.min),
    *(Text("text"), Level.HIGH, datetime.timedelta.max, (1, 2)),
]
HUGE = ["y" * 300_000, "z" * 2_000_000]


def odd_name(rng):
    return rng.choice(rng.choices([OUR_NAMES, TEXTS, ["\ud800", Text("text")]], [8, 2, 1])[0])


def odd_value(rng, depth=0):
    if depth < 2 and rng.random() < 0.25:
        return {odd_name(rng): odd_value(rng, depth + 1) for _ in range(rng.randint(1, 3))}
    return rng.choice(rng.choices([TEXTS, JSON, NOT_JSON, HUGE], [10, 14, 6, 1])[0])


def take_notes(ctx, rng):
    for _ in range(rng.randint(0, 5)):
        try:
            ctx.note(**{odd_name(rng): odd_value(rng)})
        except ValueError as refusal:
            ctx.log.warning("%s", refusal)
    print(rng.choice([*TEXTS, "\ud800"]))


def odd_error(rng):
    fields = {name: odd_value(rng) for name in ("error_class", "code", "retry_after") if rng.random() < 0.5}
    kind = rng.choice([StepError, StepError, EffectUnknown, ValueError, KeyError, OSError, SystemExit])
    return kind(odd_value(rng), **fields) if kind in (StepError, EffectUnknown) else kind(odd_value(rng))


def behave(ctx, seed):
    rng = random.Random(f"{seed} {ctx.operation} {ctx.attempt}")
    take_notes(ctx, rng)
    if "seed" not in ctx.config and rng.random() < 0.3:
        config = {"seed": "", odd_name(rng): rng.choice(TEXTS)}
        inputs = {"seed": seed, odd_name(rng): odd_value(rng)}
        ctx.call(rng.choice([plain, guarded]), rng.choice([odd_name, odd_value])(rng), inputs, config)
    ending = rng.random()
    if ending < 0.25:
        raise odd_error(rng)
    return odd_value(rng) if ending < 0.4 else {"v": odd_value(rng)}


@step("odd.plain")
def plain(ctx, seed, **rest):
    return behave(ctx, seed)


@step("odd.guarded", idempotent=False)
def guarded(ctx, seed, **rest):
    return behave(ctx, seed)


@guarded.probe(settle=0, patience=0.01)
def look(ctx, seed, **rest):
    rng = random.Random(f"{seed} {ctx.operation} probe")
    take_notes(ctx, rng)
    if rng.random() < 0.1:
        raise odd_error(rng)
    kind = rng.choice([Committed, Absent, Conflicting, Indeterminate, lambda value: Committed({"v": value})])
    return kind(odd_value(rng))


@step("odd.note")
def note(ctx, facts):
    ctx.note(**facts)
    for artifact in ctx.artifacts.values():
        artifact.write_text("written")
