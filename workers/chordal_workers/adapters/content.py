"""Turns an input into the bytes that are sent. The same value always gives the same bytes."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import refuse_unused
from chordal_workers.adapters.templates import placeholders


def to_bytes(name: str, value: object, *, is_base64: bool = False) -> bytes:
    """Bytes as they are, text as UTF-8, and anything else as JSON with sorted keys."""
    if isinstance(value, bytes):
        return value
    if is_base64:
        try:
            return base64.b64decode(str(value), validate=True)
        except ValueError:
            raise bad_input(f"{name!r} must be base64 text, not {value!r:.80}") from None
    return value.encode() if isinstance(value, str) else to_json(value)


def to_store(inputs: Mapping[str, Any], path: str, *other_inputs: str, is_base64: bool) -> bytes:
    """The `content` input of a file or an object."""
    if inputs.get("content") is None:
        raise bad_input("the input 'content' has no value")
    refuse_unused(inputs, ["content", *other_inputs, *placeholders(path)])
    return to_bytes("content", inputs["content"], is_base64=is_base64)


def to_json(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def media_type(value: object, *, is_base64: bool = False) -> str:
    if is_base64 or isinstance(value, bytes):
        return "application/octet-stream"
    return "text/plain; charset=utf-8" if isinstance(value, str) else "application/json"
