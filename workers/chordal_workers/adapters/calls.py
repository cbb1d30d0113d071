"""What the functions that call an adapter from a Python step share: their arguments and their results."""

import base64
from collections.abc import Generator, Mapping
from datetime import timedelta
from typing import Any, Generic, Self, TypeVar

import msgspec

from chordal_shared.steps.awaited_calls import AwaitedCall, LikeCoroutine
from chordal_shared.suggestions import camel_case

T = TypeVar("T")
OptionValue = str | float | bool | timedelta | None


class CallResult(LikeCoroutine[Any]):
    """A call's outputs. If a person resolved the call, it has only those that they gave.

    An async step awaits it, as it would the call.
    """

    def __init__(self, outputs: Mapping[str, Any]) -> None:
        self.outputs = outputs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.outputs!r})"

    def __await__(self) -> Generator[Any, None, Self]:
        return self._wait().__await__()

    def withdraw(self) -> None:
        if isinstance(self.outputs, AwaitedCall):
            self.outputs.withdraw()

    async def _wait(self) -> Self:
        if isinstance(self.outputs, AwaitedCall):
            self.outputs = await self.outputs
        return self


class ResultField(Generic[T]):
    """An attribute that reads the output of the same name, and says why if that is missing."""

    def __init__(self, other_cause: str = "") -> None:
        self._other_cause = other_cause

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = camel_case(name)

    def __get__(self, result: CallResult, kind: type) -> T:
        if self._name not in result.outputs:
            raise ValueError(
                f"the call took effect, but has no output {self._name!r}: "
                f"{self._other_cause}it was resolved without `--output {self._name}=VALUE`"
            )
        value: T = result.outputs[self._name]
        return value


def as_config(**options: OptionValue) -> dict[str, str]:
    """Python keywords as a document would spell them: `dedup_window=60` is `dedupWindow="60"`."""
    return {camel_case(name): _text(value) for name, value in options.items() if value is not None}


def as_input(value: Any) -> tuple[Any, bool | None]:
    """Content from Python as a call's JSON input, and its config `base64`."""
    return (base64.b64encode(value).decode(), True) if isinstance(value, bytes) else (value, None)


def _text(value: OptionValue) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
