"""Port values: strict JSON, and the core types laid over it.

Null fits every type. A type that is not a core one holds any JSON.
"""

import base64
import functools
import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import msgspec

from chordal_shared.files.locations import holds_credential
from chordal_shared.files.value import File, FileValue, Folder

MAX_DEPTH = 128
RETURN = "return"
"""The output that takes the whole of what a step returns."""
RESULT = "result"
"""The run's output that has what its workflow returns."""
FAILURE_TYPE = "chordal.failure"
"""The type of a handler's optional input that is told the error."""
PREVIOUS = "chordal.previous"
"""As a loop's `var`, it has the outputs of the iteration before."""
PLAIN_TYPES: Mapping[str | None, type] = {"integer": int, "string": str, "boolean": bool}
"""The port types whose values are the same in JSON and in Python."""
_INTEGER_BOUND = 10**4000  # Python will not turn much longer integers into text.
_EXACT_FLOAT_BOUND = 2**53
_ARRAY = re.compile(r"array(?:<(.+)>)?")
_MAP = re.compile(r"map(?:<([^,<>]+),(.+)>)?")
_INTEGER = re.compile(r"[+-]?[0-9]{1,4000}")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_REFERENCE = re.compile(r'\{\s*"(\$|\\u0024)file"')
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}

Converter = Callable[[Any, int], Any]

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


class BadValue(ValueError):
    """A value is not JSON, or not of its port's type."""

    def __init__(self, problem: str, value: Any, place: str = "") -> None:
        super().__init__(problem, value, place)
        self.problem = problem
        self.value = value
        self.place = place

    def __str__(self) -> str:
        return f"{self.place or 'value'}: {describe(self.value)} {self.problem}"

    def within(self, place: str) -> "BadValue":
        self.place = (place + self.place)[:200]
        return self


def describe(value: Any) -> str:
    """A short `repr` for a message."""
    try:
        return _brief.repr(value)
    except ValueError:
        return f"a huge {type(value).__name__}"


def encode(value: Any) -> bytes:
    """JSON text. Whatever JSON would change is refused, except that a tuple becomes an array."""
    return encode_as(value, None)


def encode_as(value: Any, port_type: str | None, *, place: str = "value") -> bytes:
    """`encode(to_json(...))` in one pass."""
    try:
        return _encode(_converter(port_type, True)(value, 0))
    except BadValue as error:
        raise error.within(place) from None


def decode(data: bytes | str) -> Any:
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadValue(f"is not JSON ({error})", data) from None


def read_json(data: bytes | str) -> Any:
    """JSON that came from outside, in which a key that appears twice is refused and not overwritten.

    Bytes may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
    """
    try:
        return json.loads(
            data, object_pairs_hook=_without_repeats, parse_float=_read_float, parse_constant=_no_constant
        )
    except UnicodeDecodeError as error:
        raise BadValue(f"is not UTF-8 text (byte {error.start}); save it as UTF-8", data) from None
    except (ValueError, RecursionError) as error:
        raise BadValue(f"cannot be read as JSON ({error})", data) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {describe(repeated)} appears twice")
    return found


def _read_float(text: str) -> float:
    """Refuses a number that is written out in full, and so long that a float would change its hundredths."""
    number = float(text)
    if abs(number) > 1e13 and "e" not in text.lower() and abs(Decimal(repr(number)) - Decimal(text)) >= 0.005:
        raise BadValue("has more digits than a number can hold; give it as a string", text)
    return number


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a finite number")


def to_json(value: Any, port_type: str | None, *, place: str = "value") -> Any:
    """A checked copy, with `bytes` as base64 and dates as ISO text where the type calls for them."""
    try:
        return _converter(port_type, True)(value, 0)
    except BadValue as error:
        raise error.within(place) from None


def from_json(value: Any, port_type: str | None, *, place: str = "value") -> Any:
    """What a step receives for a JSON value: checked, with `bytes`, `date` and `datetime` restored."""
    try:
        return _converter(port_type, False)(value, 0)
    except BadValue as error:
        raise error.within(place) from None


def has_domain_type(port_type: str | None) -> bool:
    """Whether the type is not a core one, or is an array or a map of such a type."""
    return not {*re.findall(r"[^<>,\s]+", port_type or "")} <= {*_SCALARS, "array", "map", "json"}


def names_files(port_type: str | None) -> bool:
    """Whether the type is `file` or `folder`, or an array or a map of one."""
    return not {"file", "folder"}.isdisjoint(re.findall(r"[^<>,\s]+", port_type or ""))


def parse_text(text: str, port_type: str | None, *, place: str = "value") -> Any:
    """The JSON value that someone means by typing `text` for a port.

    An untyped port takes the text itself. A domain type takes a JSON array or object, or else the text. A
    file's path stays text, since only a client may take it for a file.
    """
    kind = "".join((port_type or "string").split())
    try:
        value = _read(text, kind)
    except BadValue as error:
        raise error.within(place) from None
    return to_json(value, None if names_files(kind) else port_type, place=place)


def _read(text: str, kind: str) -> Any:
    bare = text.strip()
    if kind == "string":
        return text
    if kind in ("file", "folder"):
        return read_json(bare) if _REFERENCE.match(bare) else text
    if kind in ("integer", "number") and _INTEGER.fullmatch(bare):
        return int(bare)
    if kind == "number" and _DECIMAL.fullmatch(bare):
        return _read_float(bare)
    if kind == "boolean":
        return _BOOLEANS.get(bare.lower(), text)
    if kind in _SCALARS:
        return bare
    structured = kind == "json" or _ARRAY.fullmatch(kind) or _MAP.fullmatch(kind)
    return read_json(bare) if structured or bare.startswith(("[", "{")) else text


@functools.lru_cache(maxsize=1024)
def _converter(port_type: str | None, outward: bool, nesting: int = 0) -> Converter:
    kind = "".join((port_type or "").split())
    if kind in _SCALARS:
        convert = _SCALARS[kind][outward]
        if kind in ("integer", "number"):
            return lambda value, _: (
                value
                if value is None or (type(value) is int and abs(value) < _INTEGER_BOUND)
                else convert(value)
            )
        return lambda value, _: None if value is None else convert(value)
    if nesting < MAX_DEPTH:
        if array := _ARRAY.fullmatch(kind):
            return functools.partial(_array, _converter(array[1], outward, nesting + 1))
        if mapping := _MAP.fullmatch(kind):
            key = _KEYS[mapping[1]][outward] if mapping[1] in _KEYS else _key
            return functools.partial(_map, key, _converter(mapping[2], outward, nesting + 1))
    return _anything if outward else _unchanged


def _unchanged(value: Any, depth: int) -> Any:
    return value


def _anything(value: Any, depth: int) -> Any:
    if value is None or (type(value) in (int, bool) and abs(value) < _INTEGER_BOUND):
        return value
    if type(value) is dict:
        return _plain_map(value, depth)
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, int | float):
        return _number(value)
    if isinstance(value, list | tuple):
        return _array(_anything, value, depth)
    if isinstance(value, dict | Mapping):
        return _map(_key, _anything, value, depth)
    if isinstance(value, FileValue):
        return value.to_json()
    if hasattr(type(value), "__pydantic_serializer__") and hasattr(value, "model_dump"):
        return _anything(dump_model(value), depth)
    if (plain := from_numpy(value)) is not value:
        return _anything(plain, depth)
    hint = {bytes: "binary", date: "date", datetime: "dateTime"}.get(type(value))
    advice = f"; give its port the type {hint}" if hint else ""
    if hasattr(value, "__fspath__"):
        advice = "; give a file as File(path), or a path as text"
    raise BadValue(f"is of type {type(value).__name__}, which JSON cannot hold{advice}", value)


def _plain_map(value: dict[Any, Any], depth: int) -> Any:
    """Most maps hold only text and small integers, which need no more than a look."""
    try:
        for name, each in value.items():
            if type(name) is not str or not (type(each) is str or (type(each) is int and abs(each) < 2**63)):
                break
            if not name.isascii() or (type(each) is str and not each.isascii()):
                f"{name}{each}".encode()
        else:
            _check_depth(value, depth)
            return value.copy()
    except UnicodeEncodeError:
        pass
    return _map(_key, _anything, value, depth)


def from_numpy(value: Any) -> Any:
    """One of numpy's numbers or booleans as Python's own. Anything else is left as it is."""
    if getattr(value, "ndim", None) == 0 and type(value).__module__ == "numpy" and value.dtype.kind in "biuf":
        return plain if isinstance(plain := value.item(), int | float) else value
    return value


def dump_model(model: Any, exclude: set[str] | None = None) -> Any:
    """A pydantic model as JSON data, by the model's own rules."""
    try:
        return model.model_dump(mode="json", by_alias=True, exclude=exclude)
    except ValueError as error:
        raise BadValue(f"cannot be made JSON ({error})", model) from None


def _array(item: Converter, value: Any, depth: int) -> Any:
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        raise BadValue("is not an array", value)
    _check_depth(value, depth)
    result: list[Any] = []
    try:
        for each in value:
            result.append(item(each, depth + 1))
    except BadValue as error:
        raise error.within(f"[{len(result)}]") from None
    return result


def _map(key: Callable[[Any], Any], item: Converter, value: Any, depth: int) -> Any:
    if value is None:
        return None
    if hasattr(type(value), "model_dump"):
        value = dump_model(value)
    if not isinstance(value, dict | Mapping):
        raise BadValue("is not a map", value)
    _check_depth(value, depth)
    result = {}
    for name, each in value.items():
        converted = key(name)
        try:
            result[converted] = item(each, depth + 1)
        except BadValue as error:
            raise error.within(f"[{name!r}]") from None
    if len(result) != len(value):
        raise BadValue("has two keys that mean the same", value)
    return result


def _check_depth(value: Any, depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise BadValue(f"contains itself, or is nested more than {MAX_DEPTH} deep", value)


def _key(name: Any) -> str:
    if not isinstance(name, str):
        raise BadValue("is a key, and keys must be text", name)
    return _string(name)


def _integer_key(name: Any) -> int:
    return _integer(int(name) if isinstance(name, str) and _INTEGER.fullmatch(name) else name)


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise BadValue("is not a string", value)
    if type(value) is str and value.isascii():
        return value
    try:
        return str.encode(value).decode()
    except UnicodeEncodeError:
        raise BadValue("holds a lone surrogate, so it is not valid text", value) from None


def _number(value: Any) -> int | float:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise BadValue("is not a finite number", value)
        return float(value)
    if not isinstance(value, int) or isinstance(value, bool):
        if (plain := from_numpy(value)) is not value:
            return _number(plain)
        raise BadValue("is not a number", value)
    if abs(value) >= _INTEGER_BOUND:
        raise BadValue("has more than 4,000 digits", value)
    return int(value)


def _integer(value: Any) -> int:
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_FLOAT_BOUND
    if not whole and (not isinstance(value, int) or isinstance(value, bool)):
        if (plain := from_numpy(value)) is not value:
            return _integer(plain)
        raise BadValue("is not an integer", value)
    return int(_number(value))


def _boolean(value: Any) -> bool:
    if not isinstance(value := from_numpy(value), bool):
        raise BadValue("is not a boolean (true or false)", value)
    return value


def _binary(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    try:
        return base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise BadValue("is not binary (bytes, or base64 text)", value) from None


def _date(value: Any) -> date:
    if isinstance(value, date) and not isinstance(value, datetime):
        return value
    try:
        return date.fromisoformat(value)
    except (TypeError, ValueError):
        raise BadValue("is not a date (such as 2027-01-31)", value) from None


def _date_time(value: Any) -> datetime:
    if isinstance(value, datetime):
        return value
    try:
        return datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise BadValue("is not a dateTime (such as 2027-01-31T09:30:00Z)", value) from None


def _file(kind: type[FileValue], value: Any) -> FileValue:
    try:
        return kind.read(value)
    except ValueError as error:
        is_secret = isinstance(value, str) and holds_credential(value)
        raise BadValue(str(error), value.partition("://")[0] + "://..." if is_secret else value) from None


# Each pair is the way in to a step, then the way out to JSON.
_Pair = tuple[Callable[[Any], Any], Callable[[Any], Any]]
_SCALARS: dict[str, _Pair] = {
    "string": (_string, _string),
    "number": (_number, _number),
    "integer": (_integer, _integer),
    "boolean": (_boolean, _boolean),
    "binary": (_binary, lambda value: base64.b64encode(_binary(value)).decode()),
    "date": (_date, lambda value: _date(value).isoformat()),
    "dateTime": (_date_time, lambda value: _date_time(value).isoformat()),
    "file": (lambda value: _file(File, value), lambda value: _file(File, value).to_json()),
    "folder": (lambda value: _file(Folder, value), lambda value: _file(Folder, value).to_json()),
}
_KEYS: dict[str, _Pair] = {
    "integer": (_integer_key, lambda name: str(_integer_key(name))),
    "date": _SCALARS["date"],
    "dateTime": _SCALARS["dateTime"],
}
