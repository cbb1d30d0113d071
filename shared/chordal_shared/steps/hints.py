"""What a Python type means for a port: its port type, its fields, and whether JSON alone can carry it.

`KINDS` is where a new kind of value joins. Its class also has to tell pydantic how it is written and read.
"""

import dataclasses
import enum
import inspect
import operator
import sys
import types
import typing
from collections import abc, deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin
from uuid import UUID

from chordal_shared.errors import Failure
from chordal_shared.files.value import File, Folder
from chordal_shared.steps.annotations import hints_of
from chordal_shared.steps.items import Item
from chordal_shared.values import RETURN


class Kind(NamedTuple):
    """A type whose values have no parts. `example` is one as JSON, for a simulation to make up."""

    port_type: str
    example: Any
    is_core: bool = False
    """Whether the port type is enough to write it and read it back."""


KINDS: dict[Any, Kind] = {
    bool: Kind("boolean", True, is_core=True),
    int: Kind("integer", 1, is_core=True),
    float: Kind("number", 1.0, is_core=True),
    str: Kind("string", "text", is_core=True),
    bytes: Kind("binary", "", is_core=True),
    date: Kind("date", "2001-09-09", is_core=True),
    datetime: Kind("dateTime", "2001-09-09T00:00:00+00:00", is_core=True),
    time: Kind("time", "00:00:00"),
    timedelta: Kind("timedelta", "PT1S"),
    Decimal: Kind("decimal", "1"),
    UUID: Kind("uuid", "00000000-0000-4000-8000-000000000001"),
    File: Kind("file", None, is_core=True),
    Folder: Kind("folder", None, is_core=True),
}
SEQUENCES = (list, tuple, set, frozenset, deque, abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
NO_DEFAULT: Any = inspect.Parameter.empty
_JSON_SCALARS = (Any, NoneType, bool, int, float, str, File, Folder)
_QUALIFIERS = (Annotated, typing.Required, typing.NotRequired, typing.Final)
_DEEPEST = 16
"""How far a type that refers to itself is followed."""


class Field(NamedTuple):
    """A named part of a model. `path` leads to it in the model's JSON."""

    hint: Any
    path: tuple[str | int, ...]
    default: Any = NO_DEFAULT


def bare(hint: Any) -> Any:
    """The type without what only names, qualifies or constrains it."""
    while type(hint) is not type:
        if get_origin(hint) in _QUALIFIERS:
            hint = get_args(hint)[0]
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        elif type(hint).__name__ == "TypeAliasType":
            hint = hint.__value__
        elif isinstance(hint, typing.TypeVar | typing.ForwardRef | str):
            return Any
        else:
            return NoneType if hint is None else hint
    return Any if hint in (object, NO_DEFAULT) else hint


def choices(hint: Any) -> list[Any]:
    """The members of a union, or the type alone. A `Literal` stands for the types of its values."""
    origin = get_origin(hint := bare(hint))
    if origin is Literal:
        return list(dict.fromkeys(map(type, get_args(hint))))
    if origin in (typing.Union, types.UnionType):
        return [choice for member in get_args(hint) for choice in choices(member)]
    return [hint]


def union(hints: abc.Iterable[Any]) -> Any:
    """The union of the types. That of none is `Any`."""
    distinct: list[Any] = []
    for hint in hints:
        distinct += [] if hint in distinct else [hint]
    return reduce(operator.or_, distinct) if distinct and Any not in distinct else Any


def admits_none(hint: Any) -> bool:
    return any(choice is NoneType or choice is Any for choice in choices(hint))


def without_none(hint: Any) -> Any:
    """The type that a value has if it is not None."""
    return union([choice for choice in choices(hint) if choice is not NoneType] or [NoneType])


def class_of(hint: Any) -> Any:
    return get_origin(hint) or hint


def element_of(hint: Any) -> Any:
    """The type of each element of a collection, or of each value of a map."""
    arguments = [each for each in get_args(hint) if each is not ...]
    return union(arguments if class_of(hint) is tuple else arguments[-1:])


def values_of(kind: type[enum.Enum]) -> Any:
    return union(type(member.value) for member in kind)


def is_enum(hint: Any) -> bool:
    return isinstance(hint, enum.EnumMeta)


def port_type(hint: Any, depth: int = 0) -> str:
    """The type of the port that carries such values."""
    if type(hint) is type and hint in KINDS:
        return KINDS[hint].port_type
    kind = class_of(hint := without_none(hint))
    if len(members := choices(hint)) > 1:
        found = {port_type(member, depth + 1) for member in members}
        return found.pop() if len(found) == 1 else "json"
    if is_enum(kind):
        return port_type(values_of(kind), depth + 1)
    if kind in KINDS:
        return KINDS[kind].port_type
    if kind in SEQUENCES and depth < _DEEPEST:
        return f"array<{port_type(element_of(hint), depth + 1)}>"
    if kind in MAPPINGS and depth < _DEEPEST:
        key = port_type(next(iter(get_args(hint)), str), _DEEPEST)
        key = key if key in ("integer", "date", "dateTime") else "string"
        return f"map<{key},{port_type(element_of(hint), depth + 1)}>"
    # A class such as `Path` gets a domain type too, for which people can type plain text.
    is_whole = isinstance(kind, type) and kind not in (Any, NoneType) and not hasattr(kind, "__iter__")
    name = kind.__name__.partition("[")[0] if is_whole or fields_of(hint) is not None else ""
    return name if name.isascii() and name[:1].isupper() else "json"


def is_core(hint: Any, depth: int = 0) -> bool:
    """Whether `port_type` says all that there is to say of it, so that pydantic is not needed."""
    kind, arguments = class_of(hint), get_args(hint)
    if kind in (typing.Union, types.UnionType):
        others = [each for each in arguments if each is not NoneType]
        return len(others) == 1 and is_core(others[0], depth)
    if kind is dict and arguments and arguments[0] not in (str, int, date, datetime):
        return False
    if kind in (list, dict):
        return depth < _DEEPEST and all(is_core(each, depth + 1) for each in arguments)
    return kind in (Any, None, NoneType, object, NO_DEFAULT) or (kind in KINDS and KINDS[kind].is_core)


def is_json(hint: Any, depth: int = 0) -> bool:
    """Whether its values arrive as they were with no type to go by, as JSON's own and files do."""
    for choice in choices(hint) if depth < _DEEPEST else ():
        kind = class_of(choice)
        if is_typed_dict(kind):
            parts = [field.hint for field in (fields_of(choice) or {}).values()]
        elif kind is list or (kind is dict and choices(next(iter(get_args(choice)), str)) in ([str], [Any])):
            parts = [element_of(choice)]
        elif choice in _JSON_SCALARS:
            continue
        else:
            return False
        if not all(is_json(part, depth + 1) for part in parts):
            return False
    return True


def is_typed_dict(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def fields_of(hint: Any) -> dict[str, Field] | None:
    """The fields of a pydantic model, a dataclass, a `TypedDict` or a `NamedTuple`. None for other types."""
    kind = class_of(hint)
    if kind in (File, Folder):
        return {
            "name": Field(str, ("name",)),
            "size": Field(int, ("size",)),
            "digest": Field(str, ("digest",)),
            "place": Field(str | None, ("place",), None),
        }
    if not isinstance(kind, type) or kind in KINDS or getattr(kind, "__pydantic_root_model__", False):
        return None
    if kind is Failure:
        keys = {"code": "code", "message": "message", "error_class": "class"}
        return {name: Field(str, (key,)) for name, key in keys.items()}
    fields = _pydantic_fields(kind) if hasattr(kind, "__pydantic_fields__") else _declared_fields(kind)
    if fields is not None and (arguments := get_args(hint)):
        variables = dict(zip(kind.__parameters__, arguments, strict=False))  # type: ignore[attr-defined]
        fields = {name: each._replace(hint=_filled(each.hint, variables)) for name, each in fields.items()}
    if fields and kind is Item:
        fields = {name: fields[name] for name in ("key", "item", "value", "error")}
        fields["value"] = fields["value"]._replace(path=("value", RETURN))
    return fields


def name_of(hint: Any) -> str:
    """The type as a person would write it, for a message."""
    if hint is NoneType or hint is ...:
        return "None" if hint is NoneType else "..."
    kind, arguments = class_of(hint), get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return " | ".join(map(name_of, arguments))
    if kind is Annotated:
        return name_of(arguments[0])
    name = getattr(kind, "__name__", None) or repr(kind)
    return f"{name}[{', '.join(map(name_of, arguments))}]" if arguments else name


def _pydantic_fields(kind: Any) -> dict[str, Field]:
    if hasattr(kind, "model_rebuild"):
        kind.model_rebuild(raise_errors=False)
    return {
        name: Field(
            field.annotation,
            (field.serialization_alias or name,),
            NO_DEFAULT if field.is_required() or field.default_factory else field.default,
        )
        for name, field in kind.__pydantic_fields__.items()
        if not field.exclude
    }


def _declared_fields(kind: Any) -> dict[str, Field] | None:
    is_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    if not (is_tuple or is_typed_dict(kind) or dataclasses.is_dataclass(kind)):
        return None
    hints = hints_of(kind, getattr(sys.modules.get(kind.__module__), "__dict__", {}))
    if is_tuple:
        return {name: Field(hints.get(name, Any), (index,)) for index, name in enumerate(kind._fields)}
    if is_typed_dict(kind):
        required = kind.__required_keys__
        return {name: Field(hints[name], (name,), NO_DEFAULT if name in required else None) for name in hints}
    return {
        each.name: Field(
            hints[each.name],
            (each.name,),
            NO_DEFAULT if each.default is dataclasses.MISSING else each.default,
        )
        for each in dataclasses.fields(kind)
    }


def _filled(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return variables.get(hint, Any)
    if get_origin(hint) and (open_ones := getattr(hint, "__parameters__", ())):
        return hint[tuple(variables.get(each, Any) for each in open_ones)]
    return hint
