"""Reads one attribute's text as the value that it stands for."""

import functools
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from chordal_shared import sizes

Reader = Callable[[str], Any]

WHITESPACE = " \t\r\n"
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_.\-]{0,254}")
_INTEGER = re.compile(r"\+?0*+([0-9]{1,18})")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]{1,300}+(?:\.[0-9]*+)?|\.[0-9]++)")
_COUNT = re.compile(r"[0-9]{1,18}")
_PERCENTAGE = re.compile(r"([0-9]{1,3}(?:\.[0-9]{1,12})?) ?%")
_DURATION = re.compile(
    r"P(?=.)(?:([0-9]++)D)?(?:T(?=.)(?:([0-9]++)H)?(?:([0-9]++)M)?(?:([0-9]++(?:\.[0-9]++)?)S)?)?"
)
_CALENDAR_DURATION = re.compile(r"-?P[0-9]++[YM]")
_DATE_TIME = re.compile(r"(\d{4}-\d\d-\d\dT)(24:00:00|\d\d:\d\d:\d\d)(?:\.\d++)?(Z|[+-]\d\d:\d\d)?", re.ASCII)
_SPEC_VERSION = re.compile(r"1\.[0-9]++")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_LONGEST_DURATION = 365_000 * 86_400


class BadAttribute(Exception):
    """An attribute's text is wrong. A `stand_in` takes its place, so that one mistake gives one finding."""

    def __init__(
        self, wanted: str, code: str = "HX-1001", choices: Sequence[str] = (), stand_in: Any = None
    ) -> None:
        self.wanted, self.code, self.choices, self.stand_in = wanted, code, choices, stand_in


def matching(pattern: re.Pattern[str], wanted: str, code: str = "HX-1001") -> Reader:
    def read(text: str) -> str:
        if pattern.fullmatch(text):
            return text
        raise BadAttribute(f"must be {wanted}", code=code, stand_in=text)

    return read


_IDENTIFIER_RULE = "at most 255 ASCII letters, digits, '_', '.' and '-', starting with a letter or '_'"
# Cached, so that a name which recurs is checked once and stored once.
identifier = functools.lru_cache(maxsize=4096)(matching(_IDENTIFIER, _IDENTIFIER_RULE))
spec_version = matching(_SPEC_VERSION, "1.0 or a later 1.x", "HX-1002")
child_version = matching(_SPEC_VERSION, "1.0 or a later 1.x")
queue_name = matching(
    re.compile(r"[A-Za-z0-9][A-Za-z0-9_.\-]{0,254}"),
    "ASCII letters, digits, '_', '.' and '-', starting with a letter or digit",
)
variable_name = matching(re.compile(r"[A-Za-z_][A-Za-z0-9_]*+"), "the name of an environment variable")


def one_of(*choices: str) -> Reader:
    known = {choice: choice for choice in choices}

    def read(text: str) -> str:
        if text in known:
            return known[text]
        raise BadAttribute(f"must be one of {', '.join(choices)}", code="HX-1003", choices=choices)

    return read


def trimmed(text: str) -> str:
    return text.strip(WHITESPACE)


def not_empty(text: str) -> str:
    if not text:
        raise BadAttribute("must not be empty")
    return text


@functools.lru_cache(maxsize=256)
def type_name(text: str) -> str:
    return not_empty(text).replace(" ", "")


def words(text: str) -> tuple[str, ...]:
    return tuple(sorted(set(text.split())))


def boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(trimmed(text))) is None:
        raise BadAttribute("must be true or false", choices=("true", "false"))
    return value


def positive(text: str) -> int:
    if match := _INTEGER.fullmatch(trimmed(text)):
        return int(match[1])
    raise BadAttribute("must be a whole number from 1 up, of at most 18 digits", stand_in=0)


def attempts(text: str) -> int:
    if not (match := _INTEGER.fullmatch(trimmed(text))) or int(match[1]) > 1000:
        raise BadAttribute("must be a whole number from 1 to 1000")
    return int(match[1])


def count_or_share(text: str) -> str:
    """A count such as `3` or a percentage such as `0.5%`, in one spelling."""
    if match := _COUNT.fullmatch(trimmed(text)):
        return str(int(match[0]))
    if (match := _PERCENTAGE.fullmatch(trimmed(text))) and (share := Decimal(match[1])) <= 100:
        return f"{share.normalize():f}%"
    raise BadAttribute("must be a whole number from 0 up, or a percentage from 0% to 100%")


def decimal(text: str) -> float:
    if not _DECIMAL.fullmatch(trimmed(text)):
        raise BadAttribute("must be a decimal number such as 1.5")
    return float(text)


def cpus(text: str) -> int:
    """In thousandths."""
    try:
        return sizes.millicpus_of(decimal(text))
    except (BadAttribute, ValueError):
        raise BadAttribute(f"must be {sizes.CPUS_WANTED}", stand_in=1) from None


def memory(text: str) -> int:
    try:
        return sizes.bytes_of(text)
    except ValueError:
        raise BadAttribute(f"must be {sizes.MEMORY_WANTED}", stand_in=1) from None


def duration(text: str) -> float:
    if _CALENDAR_DURATION.match(trimmed(text)):
        raise BadAttribute(
            "uses months or years, whose length varies; write days (P30D), or minutes after a T (PT5M)",
            code="HX-3401",
            stand_in=1.0,
        )
    if not (match := _DURATION.fullmatch(trimmed(text))):
        raise BadAttribute(
            "must be a duration in days, hours, minutes and seconds, like P1DT2H30S", stand_in=1.0
        )
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    if (total := ((days * 24 + hours) * 60 + minutes) * 60 + seconds) > _LONGEST_DURATION:
        raise BadAttribute("must be at most 365,000 days", stand_in=1.0)
    return total


def date_time(text: str) -> str:
    try:
        if not (match := _DATE_TIME.fullmatch(trimmed(text))):
            raise ValueError
        datetime.fromisoformat(match[1] + match[2].replace("24:00:00", "00:00:00") + (match[3] or ""))
    except ValueError:
        raise BadAttribute("must be a date and time such as 2027-01-02T09:00:00Z") from None
    return text
