"""Turns an input into the bytes that are sent. The same value always gives the same bytes."""

import base64
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import msgspec

from chordal_shared.model.attempt import Contract
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import StepOptions, refuse_unused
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


def to_json(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def media_type(value: object, *, is_base64: bool = False) -> str:
    if is_base64 or isinstance(value, bytes):
        return "application/octet-stream"
    return "text/plain; charset=utf-8" if isinstance(value, str) else "application/json"


class StoreOptions(StepOptions, kw_only=True):
    """The options of an adapter that stores the input `content` at a path below its resource's uri."""

    path: str
    base64: bool = False
    patience: timedelta = timedelta(seconds=300)

    @property
    def contract(self) -> Contract:
        return Contract(probe=True, fences=True, patience=self.patience.total_seconds())

    def data(self, inputs: Mapping[str, Any], *other_inputs: str) -> bytes:
        if inputs.get("content") is None:
            raise bad_input("the input 'content' has no value")
        refuse_unused(inputs, ["content", *other_inputs, *placeholders(self.path)])
        return to_bytes("content", inputs["content"], is_base64=self.base64)
