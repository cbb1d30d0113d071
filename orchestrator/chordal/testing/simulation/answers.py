"""What a scripted step, person or event does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from chordal.language.expressions.evaluation import evaluate
from chordal_shared.durations import Duration, usable_seconds
from chordal_shared.errors import ChordalError
from chordal_shared.model.plan import Node, Port


class BadScenario(ChordalError):
    """The scenario cannot be read, or does not fit the workflow."""

    code = "CH-1700"


@dataclass(frozen=True)
class Ok:
    """Succeeds with exactly these outputs, or with default ones if none are given."""

    outputs: Mapping[str, Any] | None = None
    _: KW_ONLY
    after: Duration = 0.0
    any_port: bool = field(default=False, repr=False)
    """Whether it may bind a port that the node does not declare."""


@dataclass(frozen=True)
class Fail:
    """Fails, having done nothing."""

    error_class: str = "internal"
    message: str = "simulated failure"
    _: KW_ONLY
    after: Duration = 0.0


@dataclass(frozen=True)
class Timeout:
    """Runs until the node's timeout, and has then ended without an effect."""


@dataclass(frozen=True)
class Silence:
    """Never answers."""


Answer = Ok | Fail | Timeout | Silence
Script = Answer | Mapping[str, Any] | Callable[..., Any]
Scripts = Mapping[str, Script | Sequence[Script]]


def as_answer(given: object, who: str) -> Answer:
    if isinstance(given, Answer):
        return given
    if isinstance(given, Mapping):
        return Ok(given)
    raise BadScenario(f"{who}: {given!r:.80} is not a mapping of outputs, Ok, Fail, Timeout or Silence")


def milliseconds(duration: Duration) -> int:
    seconds = usable_seconds(duration)
    if seconds is None:
        raise BadScenario(f"a duration is a timedelta or seconds, from 0 up, and not {duration!r:.80}")
    return int(seconds * 1000)


def default_outputs(node: Node) -> dict[str, Any]:
    return {port.name: _default(node, port) for port in node.outputs}


def _default(node: Node, port: Port) -> Any:
    if node.type == "source" and port.default is not None:
        return evaluate(port.default, None)  # type: ignore[arg-type]  # A literal reads no scope.
    kind = port.type or ""
    if kind.startswith("array"):
        return [1, 2]
    defaults: dict[str, Any] = {"number": 1, "integer": 1, "boolean": True, "json": {}, "map": {}}
    return defaults.get(kind, f"{node.id}.{port.name}")
