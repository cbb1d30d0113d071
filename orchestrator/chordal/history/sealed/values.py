"""Where users' values are in a record or an event."""

from collections.abc import Callable

import msgspec
from msgspec import Raw

from chordal_shared import identities
from chordal_shared.model.records import BLOB_MARK

ERASED = "$erased"
ERASED_MARK = b'{"$erased"'
_PORT_MAPS = ("inputs", "outputs", "received")
_NESTED = ("sub_call", "ending", "effect", "successes")
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


def parts_of(text: Raw | bytes) -> dict[str, Raw] | None:
    """None if it is not an object."""
    return _decode_object(text) if bytes(memoryview(text)[:1]) == b"{" else None


def map_items(text: Raw | bytes, change: Callable[[Raw], Raw]) -> Raw:
    """What is not an array stays as it is."""
    if bytes(memoryview(text)[:1]) != b"[":
        return Raw(text)
    return Raw(msgspec.json.encode([change(item) for item in msgspec.json.decode(text, type=list[Raw])]))


def map_values(text: Raw | bytes, change: Callable[[Raw], Raw]) -> Raw:
    parts = parts_of(text)
    if parts is None:
        return map_items(text, lambda item: map_values(item, change))
    for name, part in parts.items():
        if name == "item":
            parts[name] = change(part)
        elif name in _PORT_MAPS and (ports := parts_of(part)):
            parts[name] = Raw(msgspec.json.encode({port: change(value) for port, value in ports.items()}))
        elif name in _NESTED:
            parts[name] = map_values(part, change)
    return Raw(msgspec.json.encode(parts))


def collect_blobs(text: Raw | bytes, digests: set[str]) -> None:
    def collect(value: Raw) -> Raw:
        if bytes(value).startswith(BLOB_MARK):
            digests.add(digest_of(value))
        return value

    if BLOB_MARK in bytes(text):
        map_values(text, collect)


def digest_of(stored: Raw, erased: bool = False) -> str:
    """Of the value's JSON text, wherever that is kept."""
    text = bytes(stored)
    if text.startswith(BLOB_MARK) or (erased and text.startswith(ERASED_MARK)):
        return next(iter(msgspec.json.decode(text, type=dict[str, str]).values()))
    return identities.digest(text)
