"""`{name}` placeholders in paths, queries and headers. A value stays a value wherever it lands."""

import datetime
import json
import re
from collections.abc import Callable, Mapping

from chordal_workers.adapters.errors import bad_input

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
_NOT_ONE_NAME = re.compile(r"[/\\\x00-\x1f\x7f]")


def placeholders(template: str) -> list[str]:
    return [match[1] for match in _PIECE.finditer(template) if match[1]]


def fill(template: str, values: Mapping[str, object], escape: Callable[[str], str] = str) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1]:
            if match[1] not in values:
                raise bad_input(f"{template!r} needs an input named {match[1]!r}")
            return escape(as_text(match[1], values[match[1]]))
        if len(match[0]) == 1:
            raise bad_input(f"{template!r} has a lone {match[0]!r}; double it to mean the character")
        return match[0][0]

    return _PIECE.sub(replace, template)


def fill_path(template: str, values: Mapping[str, object], escape: Callable[[str], str] = str) -> str:
    """Fill a path so that no value adds, drops or climbs a level."""

    def within_a_level(text: str) -> str:
        # Escaping is not enough: many servers decode %2F before they route.
        if not text or _NOT_ONE_NAME.search(text):
            raise bad_input(
                f"{text!r:.200} cannot go into the path {template!r}: "
                "it is empty, or has a slash or a control character"
            )
        return escape(text)

    path = fill(template, values, within_a_level)
    if {".", ".."} & set(path.split("/")):
        raise bad_input(f"the path {path!r:.200} has a level named '.' or '..'")
    return path


def as_text(name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    raise bad_input(f"{name!r} must be text, a number or a boolean, not {value!r:.200}")
