"""Turns a port's JSON value into a value of a Python type, and back, with pydantic."""

import dataclasses
import math
import operator
import sys
import types
import typing
from collections import abc, deque
from collections.abc import Mapping
from datetime import date, time
from functools import cache, reduce
from typing import Annotated, Any

import msgspec
import typing_extensions
from pydantic import AfterValidator, ConfigDict, TypeAdapter, ValidationError

from chordal_shared import values
from chordal_shared.files.value import FileValue, written
from chordal_shared.steps.annotations import hints_of, resolve
from chordal_shared.steps.items import Item, returned
from chordal_shared.suggestions import closest
from chordal_shared.values import BadValue

_SEQUENCES = (list, tuple, deque)


class Conversion:
    """Builds values of one type. `globalns` has the names that its annotation can see.

    Making one raises an error of pydantic's, or a `NameError`, if the type cannot be checked. With
    `any_class`, a class that pydantic does not know is checked by `isinstance` alone.
    """

    def __init__(self, hint: Any, globalns: Mapping[str, Any], *, any_class: bool = True) -> None:
        self._name = hint.__name__ if isinstance(hint, type) else repr(hint).replace("typing.", "")
        self._globals = globalns
        self._typed_dicts: dict[str, Any] = {}
        # Inside a tuple, because pydantic takes no config for a class that could have its own.
        self.adapter = TypeAdapter[tuple[Any]](
            tuple[self._checkable(hint, {})],  # type: ignore[misc, arg-type]
            config=ConfigDict(
                arbitrary_types_allowed=any_class,
                revalidate_instances="always",
                ser_json_bytes="base64",
                val_json_bytes="base64",
            ),
        )
        self.adapter.rebuild()

    def build(self, value: Any, port_type: str | None, *, place: str) -> Any:
        """The value as this type. Raises `BadValue` if it is not of the port's type, or does not fit."""
        given, text = (
            values.from_json(value, port_type, place=place),
            msgspec.json.encode([value], enc_hook=written),
        )
        try:
            is_plain = given == value
            built = self._from_json(text, given) if is_plain else self._from_typed(given, text, port_type)
            # Python holds True equal to 1.
            if built != given or b"true" in text or b"false" in text:
                _refuse_guesses(given, built)
        except ValidationError as error:
            raise self._misfit(error, place) from None
        except BadValue as error:
            raise error.within(place) from None
        return built

    def dump(self, value: Any, port_type: str, *, place: str) -> Any:
        """The value as JSON. Raises `BadValue` if it does not fit, or if `build` would not give it back."""
        try:
            checked = self._from_python(values.from_numpy(value))
            (data,) = self.adapter.dump_python(
                (checked,), mode="json", by_alias=True, round_trip=True, warnings=False, fallback=_written
            )
        except ValidationError as error:
            raise self._misfit(error, place) from None
        except ValueError as error:
            raise BadValue(f"cannot be made JSON ({error})", value, place) from None
        # pydantic's base64 is the kind for URLs, and a binary port's is not.
        data = values.to_json(checked if "binary" in port_type else data, port_type, place=place)
        if not _is_same(checked, arrived := self.build(data, port_type, place=place)):
            problem = f"would arrive as {values.describe(arrived)}, since JSON cannot hold it as {self._name}"
            raise BadValue(problem, value, place)
        return data

    def _misfit(self, error: ValidationError, place: str) -> BadValue:
        first = error.errors()[0]
        place += "".join(f"[{part!r}]" for part in first["loc"][1:])
        return BadValue(f"does not fit {self._name} ({first['msg']})", first["input"], place)

    def _from_json(self, text: bytes, given: Any) -> Any:
        """A strict model takes a date as text only from JSON, and a class is checked only in Python."""
        try:
            return self.adapter.validate_json(text)[0]
        except ValidationError as error:
            if all(each["type"] != "needs_python_object" for each in error.errors()):
                raise
        return self._from_python(given)

    def _from_typed(self, given: Any, text: bytes, port_type: str | None) -> Any:
        """Where text is wanted, a date is the text that it came as. Base64 is not what bytes mean."""
        try:
            return self._from_python(given)
        except ValidationError:
            if "binary" in (port_type or ""):
                raise
        return self._from_json(text, given)

    def _from_python(self, given: Any) -> Any:
        return self.adapter.validate_python((given,))[0]

    def _checkable(self, hint: Any, variables: dict[Any, Any]) -> Any:
        """The same type, in the form under which pydantic hands over the whole value."""
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if isinstance(hint, typing.TypeVar):
            return variables.get(hint) or (_either(hint.__constraints__) if hint.__constraints__ else hint)
        if isinstance(hint, typing.ForwardRef):
            # All that is left unresolved is an alias that refers to itself.
            alias = cache(lambda: Conversion(resolve(hint, self._globals), self._globals))
            return Annotated[Any, AfterValidator(lambda value: alias()._from_python(value))]
        if origin is typing.Literal or origin is abc.Callable:
            return hint
        if origin is Annotated:
            return Annotated[self._checkable(arguments[0], variables), *arguments[1:]]
        inner = tuple(self._checkable(each, variables) for each in arguments)
        if typing_extensions.is_typeddict(origin):
            return self._open_typed_dict(origin, inner)
        if origin in (abc.Iterable, abc.Collection):
            # pydantic would give an iterator that can be used once, and fails only as the step uses it.
            item = inner[0] if inner else Any
            return _either([list[item], dict[item, Any], *[str] * (item in (str, Any))])  # type: ignore[valid-type]
        if origin in (typing.Union, types.UnionType):
            return _either(inner)
        return hint if inner == arguments else origin[inner if len(inner) > 1 else inner[0]]

    def _open_typed_dict(self, original: Any, arguments: tuple[Any, ...]) -> Any:
        """A copy that keeps the keys it does not list. Before Python 3.12 pydantic refuses `typing`'s own."""
        identity = f"{id(original)} {arguments}"
        if identity not in self._typed_dicts:
            fields = hints_of(original, getattr(sys.modules.get(original.__module__), "__dict__", {}))
            required = original.__required_keys__
            keys = {name: Any if name in required else typing.NotRequired[Any] for name in fields}
            copy = typing.cast(Any, typing_extensions.TypedDict)(original.__name__, keys)
            copy.__pydantic_config__ = {
                "extra": "allow",
                "arbitrary_types_allowed": True,
                **getattr(original, "__pydantic_config__", {}),
            }
            # Before its fields, since one may be of this very type.
            self._typed_dicts[identity] = copy
            variables = dict(zip(getattr(original, "__parameters__", ()), arguments, strict=False))
            copy.__annotations__ = {name: self._checkable(hint, variables) for name, hint in fields.items()}
        return self._typed_dicts[identity]


def _either(choices: abc.Iterable[Any]) -> Any:
    """With `bytes` last, since JSON's text fits it as well as it fits `str`."""
    return reduce(operator.or_, sorted(choices, key=lambda choice: choice is bytes))


def _written(value: Any) -> Any:
    """The JSON of what pydantic does not know."""
    if isinstance(value, FileValue):
        return value.to_json()
    if (plain := values.from_numpy(value)) is value:
        raise ValueError(f"it holds a {type(value).__name__}")
    return plain


def _is_same(sent: Any, arrived: Any) -> bool:
    """Equality, in which a tuple may have become a list, and only a model's fields count."""
    if sent == arrived:
        return True
    if isinstance(sent, FileValue):
        return bool(sent.to_json() == arrived)  # Where no type calls for a file, a workspace restores it.
    if isinstance(sent, _SEQUENCES) and isinstance(arrived, _SEQUENCES):
        return len(sent) == len(arrived) and all(map(_is_same, sent, arrived))
    if isinstance(sent, dict) and isinstance(arrived, dict):
        return sent.keys() == arrived.keys() and all(_is_same(sent[key], arrived[key]) for key in sent)
    fields = getattr(type(sent), "__pydantic_fields__", None) or getattr(sent, "__dataclass_fields__", ())
    is_alike = bool(fields) and isinstance(arrived, type(sent))
    return is_alike and all(
        _is_same(getattr(sent, name, None), getattr(arrived, name, None)) for name in fields
    )


def _refuse_guesses(given: Any, built: Any) -> None:
    """Refuses what pydantic converts by a guess, or with a loss. A model has rules of its own."""
    parts: abc.Iterable[tuple[Any, Any, Any]] = ()
    if isinstance(given, list):
        if isinstance(built, _SEQUENCES):
            parts = zip(range(len(given)), given, built, strict=False)
    elif isinstance(given, dict):
        if isinstance(built, Item):
            parts = [
                ("item", given["item"], built.item),
                ("value", returned(given.get("value")), built.value),
            ]
        elif dataclasses.is_dataclass(built):
            names = {field.name for field in dataclasses.fields(built)}
            for key in given.keys() - names:
                if meant := closest(str(key), names - given.keys(), cutoff=0.85):
                    raise BadValue(f"is no field, and {meant!r} is missing; is it misspelt?", key)
            parts = [(name, part, getattr(built, name)) for name, part in given.items() if name in names]
            parts = [each for each in parts if not isinstance(each[2], bytes)]  # JSON has these as base64.
        elif isinstance(built, dict):
            if len(built) < len(given) and all(key not in built for key in given):
                raise BadValue("has two keys that mean the same", given)
            parts = [(key, part, built[key]) for key, part in given.items() if key in built]
            if not parts:  # Every key has been converted.
                parts = zip(given, given.values(), built.values(), strict=False)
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
    if isinstance(built, float) and not math.isfinite(built):
        return "is not a finite number"
    if isinstance(given, str) and isinstance(built, bytes | bytearray):
        return "is text, not bytes; give its port the type binary"
    if isinstance(built, date | time) and str(given).lstrip("+-").replace(".", "", 1).isdigit():
        return "is a number, not a date or a time (such as 2027-01-31T09:30:00Z)"
    return None
