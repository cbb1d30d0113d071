"""What a scripted step, person or event does."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from chordal_shared.amounts import Budget
from chordal_shared.durations import Duration
from chordal_shared.errors import ChordalError


class BadScenario(ChordalError):
    """The scenario cannot be read, or does not fit the workflow."""

    code = "CH-1700"


@dataclass(frozen=True)
class Ok:
    """Succeeds with exactly these outputs, or with default ones if none are given."""

    outputs: Any = None
    """A mapping by port, or the value that a typed step returns."""
    _: KW_ONLY
    after: Duration = 0.0
    charges: Budget | None = None
    any_port: bool = field(default=False, repr=False)
    """Whether it may bind a port that the node does not declare."""


@dataclass(frozen=True)
class Fail:
    """Fails, having done nothing."""

    error_class: str = "internal"
    message: str = "simulated failure"
    _: KW_ONLY
    after: Duration = 0.0
    charges: Budget | None = None
    retry_after: float | None = None


@dataclass(frozen=True)
class Timeout:
    """Runs until the node's timeout, and has then ended without an effect."""


@dataclass(frozen=True)
class Silence:
    """Never answers."""


Answer = Ok | Fail | Timeout | Silence
Script = Answer | Mapping[str, Any] | Callable[..., Any]


def as_answer(given: object, who: str) -> Answer:
    if isinstance(given, Answer):
        return given
    if isinstance(given, Mapping):
        return Ok(given)
    raise BadScenario(f"{who}: {given!r:.80} is not a mapping of outputs, Ok, Fail, Timeout or Silence")
