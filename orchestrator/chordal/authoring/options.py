"""Refuses an option of the builder that is unknown, or that Python would let pass for something else."""

from collections.abc import Iterable, Mapping
from typing import Any

from chordal.authoring.operators import Expr
from chordal.authoring.parts import Environment, Limit, Retry, Security
from chordal_shared.errors import Refused
from chordal_shared.values import describe

_MAPPING = (Mapping, "a dict")
_KINDS: dict[str, tuple[Any, str]] = {
    "inputs": _MAPPING,
    "config": _MAPPING,
    "resources": _MAPPING,
    "artifacts": _MAPPING,
    "security": (Security, "a Security"),
    "environment": (Environment, "an Environment"),
    "retry": (Retry | int, "a number of attempts or a Retry"),
    "safe_retry": (Retry | int, "a number of attempts or a Retry"),
    "description": (str, "text"),
}


def checked(options: Mapping[str, Any], known: type, owner: str) -> Any:
    """A copy of the options, without those that are None. Validation checks the values that XML can spell."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise Refused(f"{owner} has no option {min(unknown)!r}; there are {', '.join(known.__annotations__)}")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & _KINDS.keys():
        require(given[name], *_KINDS[name], f"{owner}: {name}")
    if "limits" in given:
        given["limits"] = several(given["limits"], Limit, "a Limit", f"{owner}: limits")
    return given


def require(value: object, kind: Any, wanted: str, place: str) -> None:
    """A bool passes only where a bool is wanted."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise Refused(f"{place} must be {wanted}, not {describe(value)}")


def several(given: Any, kind: Any, wanted: str, place: str) -> list[Any]:
    """A list of the kind, for one thing or many. A string is one thing, and never its letters."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Expr)
    items = list(given) if is_many else [given]
    for item in items:
        require(item, kind, wanted, f"{place}: each" if is_many else place)
    return items
