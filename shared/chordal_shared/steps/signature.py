"""Matching a node's inputs to a function's parameters."""

import inspect
import keyword
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from chordal_shared.model.plan import Port
from chordal_shared.steps.annotations import globals_of, hints_of, resolve
from chordal_shared.suggestions import did_you_mean
from chordal_shared.values import PLAIN_TYPES, from_json

if TYPE_CHECKING:
    from chordal_shared.steps.conversion import Conversion

_ANYTHING = (inspect.Parameter.empty, Any, object, "Any", "object")
_PLAIN = (bool, int, float, str, list, dict, "bool", "int", "float", "str", "list", "dict")
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class BaseContext:
    """A parameter that is annotated with a subclass gets the context, whatever its name."""


class Mismatch(TypeError):
    """The function cannot be called with the node's inputs."""


class Signature:
    """What a step or probe asks for, worked out once. A `partial` one may leave inputs untaken."""

    def __init__(self, function: Callable[..., Any], *, partial: bool = False) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in _BY_KEYWORD]
        globalns = globals_of(function)
        self.context = next((p.name for p in named if _is_context(p, globalns)), None)
        self._parameters = {p.name: _Parameter(p, globalns) for p in named if p.name != self.context}
        required = [p for p in parameters if p.default is p.empty]
        self._required = {p.name for p in required if p.name in self._parameters}
        self._positional = [p.name for p in required if p.kind is p.POSITIONAL_ONLY]
        self._rest = next((_Parameter(p, globalns) for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self._partial = partial
        self._by_own_names = {} if self._positional else {name: name for name in self._parameters}

    @property
    def needs_pydantic(self) -> bool:
        """Whether binding it is likely to, since some parameter is not of a plain type."""
        return not all(parameter.is_plain for parameter in self._parameters.values())

    def bind(
        self, context: BaseContext | None, inputs: dict[str, Any], ports: tuple[Port, ...]
    ) -> dict[str, Any]:
        """Keyword arguments for JSON `inputs`. Raises `Mismatch` or `BadValue`."""
        matched, types, arguments = self._by_own_names, {}, {}
        if not matched or inputs.keys() != matched.keys():
            matched = self.match(inputs, ports)
        for port in ports:
            types[port.name] = port.type
        for parameter, name in matched.items():
            if name in inputs and (taker := self._parameters.get(parameter, self._rest)):
                arguments[parameter] = taker.convert(name, inputs[name], types.get(name))
            else:
                arguments[parameter] = None
        if self.context is not None:
            arguments[self.context] = context
        return arguments

    def match(self, inputs: dict[str, Any], ports: tuple[Port, ...]) -> dict[str, Any]:
        """The port that feeds each parameter."""
        if self._positional:
            raise Mismatch(
                f"its parameter {self._positional[0]!r} is positional-only; inputs come by keyword"
            )
        matched: dict[str, Any] = {}
        for name in inputs:
            parameter = name if name in self._parameters else self._stand_in(name, inputs)
            if parameter in matched:
                raise Mismatch(
                    f"inputs {matched[parameter]!r} and {name!r} both mean parameter {parameter!r}"
                )
            if parameter is not None:
                matched[parameter] = name
        if not self._required <= matched.keys():
            self._add_absent(matched, ports)
        return matched

    def _stand_in(self, name: str, inputs: dict[str, Any]) -> str | None:
        parameter = parameter_name(name)
        if parameter in self._parameters and parameter not in inputs:
            return parameter
        if self._rest and name != self.context:
            return name
        if self._partial:
            return None
        if name == self.context:
            raise Mismatch(f"input {name!r} has the name of its context parameter")
        hint = did_you_mean(parameter, self._parameters.keys() - inputs.keys())
        raise Mismatch(f"it has no parameter for input {name!r}{hint}")

    def _add_absent(self, matched: dict[str, Any], ports: tuple[Port, ...]) -> None:
        optional = {parameter_name(port.name): port.name for port in ports if not port.required}
        for parameter in sorted(self._required - matched.keys()):
            if parameter not in optional:
                hint = did_you_mean(parameter, [*matched.values(), *(port.name for port in ports)])
                raise Mismatch(f"its parameter {parameter!r} has no input and no default{hint}")
            matched[parameter] = optional[parameter]


class _Parameter:
    """Gives values the type that a parameter is annotated with."""

    def __init__(self, parameter: inspect.Parameter, globalns: dict[str, Any]) -> None:
        self._parameter, self._annotation, self._globals = parameter, parameter.annotation, globalns
        self._takes_anything = parameter.annotation in _ANYTHING
        self.is_plain = self._takes_anything or parameter.annotation in _PLAIN
        self._conversions: dict[str, Conversion] = {}

    def convert(self, port: str, value: Any, port_type: str | None) -> Any:
        if type(value) is self._annotation is PLAIN_TYPES.get(port_type):
            return value
        place, parameter = f"input {port!r}", self._parameter
        if self._takes_anything or (value is None and parameter.default is None):
            return from_json(value, port_type, place=place)
        # Most parameters are plain, and those cost neither pydantic's time nor its import.
        if self._annotation in (type(value), type(value).__name__):
            given = from_json(value, port_type, place=place)
            if type(given) is type(value):
                return given
        if port not in self._conversions:
            self._conversions[port] = self._conversion(port)
        return self._conversions[port].build(value, port_type, place=place)

    def _conversion(self, port: str) -> "Conversion":
        from chordal_shared.steps.conversion import Conversion

        try:
            hint = resolve(self._annotation, self._globals)
            if typing.get_origin(hint) is typing.Unpack:
                hint = hints_of(typing.get_args(hint)[0], self._globals).get(port, Any)
                while typing.get_origin(hint) in (typing.Required, typing.NotRequired):
                    (hint,) = typing.get_args(hint)
            return Conversion(hint, self._globals)
        except Exception as error:  # An annotation is the user's code, and may raise anything.
            reason = str(error).partition("\n")[0]
            raise Mismatch(
                f"the annotation of its parameter {self._parameter.name!r} cannot be checked: {reason}"
            ) from None


def parameter_name(port: str) -> str:
    name = port.replace("-", "_").replace(".", "_")
    return name + "_" if keyword.iskeyword(name) else name


def _is_context(parameter: inspect.Parameter, globalns: dict[str, Any]) -> bool:
    hint = parameter.annotation
    if parameter.name != "ctx" and isinstance(hint, str):
        with suppress(Exception):  # It is reported if an input comes for the parameter.
            hint = resolve(hint, globalns)
    return parameter.name == "ctx" or (isinstance(hint, type) and issubclass(hint, BaseContext))
