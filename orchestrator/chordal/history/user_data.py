"""Finds users' data in a stored record or event, by the types that its class gives its fields.

A `Raw` field is a value, and a `dict[str, Raw]` has one for each port. A field marked `QUOTES_VALUES` is text
that may quote values, or a call's config. Sealing follows the values to their blobs, and erasing replaces all
of these. The work is done on JSON text, so everything else keeps its bytes, whichever version wrote it.
"""

from collections.abc import Callable
from functools import cache
from typing import Literal, TypeAlias

import msgspec
from msgspec import Raw, inspect

from chordal_shared import identities
from chordal_shared.model import fields
from chordal_shared.model.events import EVENT_TYPES, EventLine, MoveEvent
from chordal_shared.model.prior_results import PriorResult, Recorded
from chordal_shared.model.records import BLOB_MARK, Error, Halt, Head, Operation, RunResult, Signal

ERASED = "$erased"
ERASED_MARK = b'{"$erased"'
Role = Literal["value", "ports", "text", "config"]
Layout: TypeAlias = "dict[str, Role | Layout]"
"""The stored names of the fields that hold users' data, each with its role or its nested record's layout."""

# The classes that hold users' data, by how the names of their fields in a run's hash begin.
_RECORD_TYPES = {
    fields.HEAD: Head,
    fields.RESULT: RunResult,
    fields.ERRORS: Error,
    fields.HALT: Halt,
    fields.SOURCE_HALT: Halt,
    fields.SIGNAL: Signal,
    fields.PRIOR_RESULT: PriorResult,
    fields.RECORDED: Recorded,
}
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


def layout_of_field(field: str) -> Layout:
    """The layout of the record in a field of a run's hash."""
    if fields.is_operation(field):
        return layout_of(Operation)
    return layout_of(next((kind for start, kind in _RECORD_TYPES.items() if field.startswith(start)), None))


def layout_of_event(event: EventLine) -> Layout:
    return layout_of(MoveEvent if event.is_move else EVENT_TYPES.get(event.event))


@cache
def layout_of(kind: type | None) -> Layout:
    """The layout of a class. What has none is searched under every name that any class uses, to be safe."""
    if kind is None:
        known = (Operation, *_RECORD_TYPES.values(), MoveEvent, *EVENT_TYPES.values())
        return {name: role for record in known for name, role in layout_of(record).items()}
    layout = _role_of(inspect.type_info(kind))
    return layout if isinstance(layout, dict) else {}


def _role_of(kind: inspect.Type) -> "Role | Layout | None":
    match kind:
        case inspect.RawType():
            return "value"
        case inspect.DictType(value_type=inspect.RawType()):
            return "ports"
        case inspect.Metadata(extra={"quotes_values": True}):
            return "config" if isinstance(kind.type, inspect.DictType) else "text"
        case inspect.StructType():
            return {field.encode_name: role for field in kind.fields if (role := _role_of(field.type))}
        case inspect.UnionType(types=members) | inspect.TupleType(item_types=members):
            return next(filter(None, map(_role_of, members)), None)
        case inspect.CollectionType():
            return _role_of(kind.item_type)
    return None


def rewrite(text: Raw, layout: Layout, change: Callable[[Role, Raw], Raw]) -> Raw:
    """Returns the JSON text with `change` applied to each value, text and config in it."""
    if _starts_with(text, b"["):
        items = msgspec.json.decode(text, type=list[Raw])
        return Raw(msgspec.json.encode([rewrite(item, layout, change) for item in items]))
    if (parts := parts_of(text)) is None:
        return text
    for name in layout.keys() & parts.keys():
        role, part = layout[name], parts[name]
        if isinstance(role, dict):
            parts[name] = rewrite(part, role, change)
        elif role != "ports":
            parts[name] = change(role, part)
        elif ports := parts_of(part):
            changed = {port: change("value", value) for port, value in ports.items()}
            parts[name] = Raw(msgspec.json.encode(changed))
    return Raw(msgspec.json.encode(parts))


def blobs_in(text: Raw, layout: Layout) -> set[str]:
    """The digests of the large values that a record or an event refers to."""
    digests = set()

    def collect(role: Role, part: Raw) -> Raw:
        if role == "value" and _starts_with(part, BLOB_MARK):
            digests.add(digest_of(part))
        return part

    if BLOB_MARK in bytes(text):
        rewrite(text, layout, collect)
    return digests


def digest_of(stored: Raw, erased: bool = False) -> str:
    """The digest of a value's JSON text, wherever that is kept. In an `erased` run only digests are left."""
    text = bytes(stored)
    if text.startswith(BLOB_MARK) or (erased and text.startswith(ERASED_MARK)):
        return next(iter(msgspec.json.decode(text, type=dict[str, str]).values()))
    return identities.digest(text)


def digests_of(ports: dict[str, Raw] | None, erased: bool) -> dict[str, str]:
    return {name: digest_of(value, erased) for name, value in (ports or {}).items()}


def parts_of(text: Raw) -> dict[str, Raw] | None:
    """The members of a JSON object, or None if it is not one."""
    return _decode_object(text) if _starts_with(text, b"{") else None


def _starts_with(text: Raw, start: bytes) -> bool:
    return memoryview(text)[: len(start)] == start
