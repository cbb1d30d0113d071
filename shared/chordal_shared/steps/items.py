"""What became of one item of a loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from chordal_shared.errors import Failure
from chordal_shared.values import RETURN

T = TypeVar("T", covariant=True)
R = TypeVar("R", covariant=True)


def returned(outputs: Any) -> Any:
    """What a loop's body gave: its return value if it has one, and otherwise all its outputs."""
    if not isinstance(outputs, dict):
        return outputs
    return outputs[RETURN] if outputs.keys() == {RETURN} else outputs or None


class _AsOutputs:
    """Tells pydantic that JSON holds the value as a loop's `results` do, among the body's outputs."""

    @staticmethod
    def __get_pydantic_core_schema__(source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def write(value: Any, as_json: Any) -> Any:
            return None if value is None else {RETURN: as_json(value)}

        schema = handler(source)
        writer = core_schema.wrap_serializer_function_ser_schema(write, schema=schema, when_used="json")
        return core_schema.json_or_python_schema(
            core_schema.no_info_before_validator_function(returned, schema), schema, serialization=writer
        )


@dataclass(frozen=True)
class Item(Generic[T, R]):
    """An item with its key, and either the `value` that was returned for it or the `error` it met."""

    key: str | int
    item: T
    value: Annotated[R | None, _AsOutputs] = None
    error: Failure | None = None
    state: str = field(default="", compare=False, repr=False)
    operation: str = field(default="", compare=False, repr=False)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Item[Any, Any]":
        """Reads one of a loop's `results`. The item and its value stay JSON."""
        error = record["error"] and msgspec.convert(record["error"], Failure)
        state, operation = record.get("state", ""), record.get("operation", "")
        return Item(record["key"], record["item"], returned(record["value"]), error, state, operation)
