"""The arguments of a `ctx.call` as the request that is recorded, and its outputs as the value it gives."""

from collections import Counter
from collections.abc import Callable, Mapping
from threading import Lock
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from chordal_shared.model.plan import Port
from chordal_shared.steps.interface import Interface
from chordal_shared.steps.signature import Mismatch, parameter_name
from chordal_shared.values import RETURN, BadValue, encode

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
_EXPLICIT = ("name", "inputs", "config")


class Called(Protocol[P, R]):
    """A step, as far as calling it goes."""

    name: str
    is_named: bool
    function: Callable[..., Any]

    @property
    def interface(self) -> Interface: ...

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


class Call(NamedTuple):
    """`name` is None if the caller gave none. `inputs` are JSON if the call is typed."""

    step: Called[..., Any]
    name: str | None
    inputs: Mapping[str, Any]
    config: Mapping[str, str] | None = None

    def value_of(self, outputs: dict[str, Any]) -> Any:
        """What the call gives: the step's return value, or the outputs of a step that returns those."""
        if self.step.is_named and outputs.keys() != {RETURN}:
            return outputs
        returns, place = self.step.interface.returns, f"the result of {self.step.name!r}"
        if RETURN not in outputs and not returns.admits_none:
            raise BadValue(f"has no {RETURN!r}; the call was resolved without that output", outputs, place)
        return returns.load(outputs.get(RETURN), place)


def read_call(step: Called[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    """Reads either the step's own arguments, or `name, inputs, config`. Raises `Mismatch` or `BadValue`."""
    given = {**dict(zip(_EXPLICIT, args, strict=False)), **kwargs}
    is_explicit = (
        len(given) == len(args) + len(kwargs)
        and given.keys() <= set(_EXPLICIT)
        and isinstance(given.get("name"), str)
        and isinstance(given.get("inputs"), Mapping)
    )
    if is_explicit and step.is_named:
        return Call(step, **given)
    interface = step.interface
    if is_explicit and (_takes(interface, (), given["inputs"]) or not _takes(interface, args, kwargs)):
        call = Call(step, **given)
    else:
        call = Call(step, None, interface.bind(args, kwargs))
    inputs = {
        name: interface.codec(parameter_name(name)).accept(value, f"input {name!r}")
        for name, value in call.inputs.items()
    }
    return call._replace(inputs=inputs)


def ports_of(step: Called[..., Any]) -> tuple[Port, ...]:
    """The types of a call's inputs. A step with a name of its own takes plain JSON."""
    return () if step.is_named else step.interface.ports


def gives_outputs(step: Called[..., Any], result: object) -> bool:
    """Whether what a called step returned is its outputs by name, and not one value."""
    return step.is_named and (result is None or has_named_parts(result))


def has_named_parts(result: object) -> bool:
    return isinstance(result, dict | Mapping) or hasattr(type(result), "model_dump")


def _takes(interface: Interface, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        interface.bind(args, kwargs)
    except (Mismatch, TypeError):
        return False
    return True


def numbered(series: str, number: int) -> str:
    return series if number == 1 else f"{series}-{number}"


class CallNames:
    """Names an attempt's calls after their steps, in the order in which they are made: `ask`, `ask-2`."""

    def __init__(self) -> None:
        self._made: Counter[str] = Counter()
        self._failed: dict[tuple[str, bytes], str] = {}
        self._series: dict[str, str] = {}
        self._lock = Lock()

    def take(self, call: Call) -> str:
        """A request that has failed keeps its name, or a retry of the caller could make both."""
        base = call.step.name.rpartition(".")[2]
        with self._lock:
            if self._failed and (name := self._failed.pop((call.step.name, encode(call.inputs)), None)):
                return name
            self._made[base] += 1
            self._series[name := numbered(base, self._made[base])] = base
            return name

    def series_of(self, name: str) -> str:
        """What the name is numbered from. Empty for one that the step gave."""
        return self._series.get(name, "")

    def give_back(self, call: Call, name: str) -> None:
        """Notes that the call failed, or that its caller gave up waiting for it."""
        with self._lock:
            self._failed[call.step.name, encode(call.inputs)] = name
