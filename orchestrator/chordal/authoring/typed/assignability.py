"""Whether a value of one type may be passed where another is wanted."""

from collections import abc
from datetime import date, datetime
from types import NoneType
from typing import Any, get_args

from chordal_shared.steps import hints
from chordal_shared.steps.hints import class_of, element_of


def fits(given: Any, wanted: Any, *, exactly: bool = True) -> bool:
    """With `exactly`, `Any` takes only plain JSON, since nothing else could be rebuilt from its JSON."""
    if given is wanted or given == wanted:
        return True
    takers = hints.choices(wanted)
    return all(any(_fits(one, taker, exactly) for taker in takers) for one in hints.choices(given))


def problem_with(given: Any, wanted: Any, *, may_be_none: bool) -> str | None:
    """Why it does not fit, as the end of a sentence. `may_be_none` lets a value that may be None pass."""
    if may_be_none and given is not NoneType and hints.admits_none(given):
        given = hints.without_none(given)
    if fits(given, wanted, exactly=not hints.is_core(given)):
        return None
    has, takes = hints.name_of(given), hints.name_of(wanted)
    if fits(given, wanted, exactly=False):
        return f"would get plain JSON in place of {has}; annotate it in full, so that the value is rebuilt"
    if fits(hints.without_none(given), wanted, exactly=False):
        advice = "write either(value, fallback), or make the call inside `with when(value != None):`"
        return f"takes {takes}, and is given {has}; {advice}"
    return f"takes {takes}, and is given {has}"


def _fits(given: Any, wanted: Any, exactly: bool) -> bool:
    if given is Any or given == wanted or (given, wanted) == (int, float):
        return True
    if wanted is Any:
        return not exactly or hints.is_json(given)
    kind, wanted_kind = class_of(given), class_of(wanted)
    if hints.is_typed_dict(wanted_kind):
        return _fits_keys(given, hints.fields_of(wanted) or {}, exactly)
    # JSON holds these apart, though Python counts the first as the second.
    if (kind, wanted_kind) in ((bool, int), (datetime, date)) or not _is_subclass(kind, wanted_kind):
        return False
    ours, theirs = get_args(given), get_args(wanted)
    if issubclass(kind, abc.Mapping):
        fields = hints.fields_of(given)
        value = hints.union(field.hint for field in fields.values()) if fields else element_of(given)
        ours, theirs = (str if fields or not ours else ours[0], value), theirs or (Any, Any)
    elif kind in hints.SEQUENCES and (
        wanted_kind is not tuple or not theirs or ... in (*ours, *theirs) or not ours
    ):
        ours, theirs = (element_of(given),), (element_of(wanted),)
    elif kind is tuple and len(ours) != len(theirs):
        return False
    pairs = zip(ours, theirs or [Any] * len(ours), strict=False)
    return all(fits(one, other, exactly=exactly) for one, other in pairs)


def _is_subclass(kind: Any, wanted: Any) -> bool:
    try:
        return issubclass(kind, wanted)
    except TypeError:
        return False


def _fits_keys(given: Any, wanted: dict[str, hints.Field], exactly: bool) -> bool:
    if not hints.is_typed_dict(class_of(given)):
        return class_of(given) in hints.MAPPINGS
    fields = hints.fields_of(given) or {}
    return all(
        fits(fields[name].hint, field.hint, exactly=exactly) if name in fields else field.default is None
        for name, field in wanted.items()
    )
