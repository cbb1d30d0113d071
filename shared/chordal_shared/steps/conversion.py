"""Builds a value of a Python type from a port's JSON value, with pydantic."""

import dataclasses
import operator
import sys
import types
import typing
from collections import abc, deque
from datetime import date, time
from functools import reduce
from typing import Annotated, Any

import typing_extensions
from pydantic import ConfigDict, TypeAdapter, ValidationError

from chordal_shared import values
from chordal_shared.steps.annotations import hints_of
from chordal_shared.values import BadValue

_SEQUENCES = (list, tuple, deque)


class Conversion:
    """Raises one of pydantic's errors, or a `NameError`, if the type cannot be checked."""

    def __init__(self, hint: Any) -> None:
        self._name = hint.__name__ if isinstance(hint, type) else repr(hint).replace("typing.", "")
        # Inside a tuple, because pydantic takes no config for a class that could have its own.
        self._adapter = TypeAdapter[tuple[Any]](
            tuple[_checkable(hint, {}, {})],  # type: ignore[misc, arg-type]
            config=ConfigDict(arbitrary_types_allowed=True),
        )
        self._adapter.rebuild()

    def build(self, value: Any, port_type: str | None, *, place: str) -> Any:
        """Raises `BadValue` if the value is not of the port's type, or cannot be made one of this type."""
        given = values.from_json(value, port_type, place=place)
        try:
            if given is value or given == value:
                (built,) = self._adapter.validate_json(b"[%b]" % values.encode_as(value, None, place=place))
            else:
                (built,) = self._adapter.validate_python((given,))
            _refuse_guesses(given, built)
        except ValidationError as error:
            first = error.errors()[0]
            place += "".join(f"[{part!r}]" for part in first["loc"][1:])
            raise BadValue(f"does not fit {self._name} ({first['msg']})", first["input"], place) from None
        except BadValue as error:
            raise error.within(place) from None
        return built


def _checkable(hint: Any, variables: dict[Any, Any], made: dict[str, Any]) -> Any:
    """The same type, in the form under which pydantic hands over the whole value."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if isinstance(hint, typing.TypeVar):
        return variables.get(hint, hint)
    if origin is typing.Literal or origin is abc.Callable:
        return hint
    if origin is Annotated:
        return Annotated[_checkable(arguments[0], variables, made), *arguments[1:]]
    inner = tuple(_checkable(each, variables, made) for each in arguments)
    if typing_extensions.is_typeddict(origin):
        return _open_typed_dict(origin, inner, made)
    if origin in (abc.Iterable, abc.Collection):
        # pydantic would give an iterator that can be used once, and fails only as the step uses it.
        item = inner[0] if inner else Any
        return list[item] | dict[item, Any] | (str if item in (str, Any) else list[item])  # type: ignore[valid-type]
    if inner == arguments:
        return hint
    if origin in (typing.Union, types.UnionType):
        return reduce(operator.or_, inner)
    return origin[inner if len(inner) > 1 else inner[0]]


def _open_typed_dict(original: Any, arguments: tuple[Any, ...], made: dict[str, Any]) -> Any:
    """A copy that keeps the keys it does not list. Before Python 3.12 pydantic refuses `typing`'s own."""
    identity = f"{id(original)} {arguments}"
    if identity not in made:
        fields = hints_of(original, vars(sys.modules[original.__module__]))
        keys = {
            name: Any if name in original.__required_keys__ else typing.NotRequired[Any] for name in fields
        }
        copy = made[identity] = typing.cast(Any, typing_extensions.TypedDict)(original.__name__, keys)
        copy.__pydantic_config__ = {
            "extra": "allow",
            "arbitrary_types_allowed": True,
            **getattr(original, "__pydantic_config__", {}),
        }
        variables = dict(zip(getattr(original, "__parameters__", ()), arguments, strict=False))
        # Afterwards, since a field may be of this very type.
        copy.__annotations__ = {name: _checkable(hint, variables, made) for name, hint in fields.items()}
    return made[identity]


def _refuse_guesses(given: Any, built: Any) -> None:
    """Refuses what pydantic converts by a guess, or with a loss. A model has rules of its own."""
    parts: abc.Iterable[tuple[Any, Any, Any]] = ()
    if isinstance(given, list):
        if isinstance(built, _SEQUENCES):
            parts = zip(range(len(given)), given, built, strict=False)
    elif isinstance(given, dict):
        if dataclasses.is_dataclass(built):
            names = [field.name for field in dataclasses.fields(built) if field.name in given]
            parts = [(name, given[name], getattr(built, name)) for name in names]
        elif isinstance(built, dict):
            if len(built) < len(given) and all(key not in built for key in given):
                raise BadValue("has two keys that mean the same", given)
            parts = [(key, part, built[key]) for key, part in given.items() if key in built]
    elif type(given) is not type(built) and (problem := _guess(given, built)):
        raise BadValue(problem, given)
    for key, part, built_part in parts:
        try:
            _refuse_guesses(part, built_part)
        except BadValue as error:
            raise error.within(f"[{key!r}]") from None


def _guess(given: Any, built: Any) -> str | None:
    if isinstance(given, bool) and isinstance(built, int | float):
        return "is a boolean, not a number"
    if isinstance(given, int) and isinstance(built, float) and given != built:
        return "is too long for a float to hold exactly"
    if isinstance(given, str) and isinstance(built, bytes | bytearray):
        return "is text, not bytes; give its port the type binary"
    if isinstance(built, date | time) and str(given).lstrip("+-").replace(".", "", 1).isdigit():
        return "is a number, not a date or a time (such as 2027-01-31T09:30:00Z)"
    return None
