"""The types that a function takes and gives, and their values as JSON."""

import inspect
from collections.abc import Callable, Mapping
from dis import get_instructions
from functools import cached_property
from itertools import pairwise
from types import NoneType
from typing import TYPE_CHECKING, Any

from chordal_shared import values
from chordal_shared.model.plan import Port
from chordal_shared.steps import hints
from chordal_shared.steps.annotations import globals_of, resolve, unwrapped
from chordal_shared.steps.signature import Mismatch, Signature
from chordal_shared.suggestions import did_you_mean
from chordal_shared.values import BadValue

if TYPE_CHECKING:
    from chordal_shared.steps.conversion import Conversion


class Codec:
    """Writes values of one type as JSON, and reads them back. Core types cost no import of pydantic."""

    def __init__(self, hint: Any, globalns: Mapping[str, Any] | None = None) -> None:
        self.hint, self._globals = hint, globalns or {}
        self.port_type = hints.port_type(hint)
        self.admits_none = hints.admits_none(hint)
        self.is_core = hints.is_core(hint)

    def dump(self, value: Any, place: str) -> Any:
        """The value as JSON. Raises `BadValue` unless it is of the type, and `load` would give it back."""
        if not self.is_core:
            return self.conversion.dump(value, self.port_type, place=place)
        if value is None and not self.admits_none:
            raise BadValue(f"does not fit {hints.name_of(self.hint)}", value, place)
        return values.to_json(value, self.port_type, place=place)

    def load(self, data: Any, place: str) -> Any:
        if self.is_core:
            return values.from_json(data, self.port_type, place=place)
        return self.conversion.build(data, self.port_type, place=place)

    def accept(self, value: Any, place: str) -> Any:
        """As `dump`, for a value that may be JSON already."""
        if not self.is_core and _is_json(value):
            value = self.load(value, place)
        return self.dump(value, place)

    def check(self, owner: str) -> None:
        """Raises `Mismatch` if the type has no form in JSON."""
        if self.is_core:
            return
        from chordal_shared.steps.conversion import Conversion

        try:
            Conversion(self.hint, self._globals, any_class=False)
        except Exception as error:  # A model's schema is the user's code, and may raise anything.
            reason = str(error).partition(". ")[0].partition("\n")[0]
            advice = "use a pydantic model, a dataclass or plain data"
            problem = f"{owner} is {hints.name_of(self.hint)}, which cannot be stored as JSON ({reason})"
            raise Mismatch(f"{problem}; {advice}") from None

    @cached_property
    def conversion(self) -> "Conversion":
        from chordal_shared.steps.conversion import Conversion

        return Conversion(self.hint, self._globals)


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(part) for key, part in value.items())
    return (
        all(map(_is_json, value)) if type(value) is list else type(value) in (NoneType, bool, int, float, str)
    )


class Interface:
    """A step's or a workflow's parameters, apart from the context, and what it returns.

    A type is worked out when it is first asked for. That raises `Mismatch` if its annotation is faulty.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self._globals = function, globals_of(function)
        self.whole = inspect.signature(function)
        self.context = Signature(function).context
        self.parameters = {name: p for name, p in self.whole.parameters.items() if name != self.context}
        self._signature = self.whole.replace(parameters=list(self.parameters.values()))
        self.rest = next((p.name for p in self.parameters.values() if p.kind is p.VAR_KEYWORD), None)
        is_plain = all(p.kind is p.POSITIONAL_OR_KEYWORD for p in self.parameters.values())
        self._names = list(self.parameters) if is_plain else None
        self._codecs: dict[str, Codec] = {}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call by name, without the defaults. Raises `Mismatch`."""
        if self._names is not None and len(args) == len(self._names) and not kwargs:
            return dict(zip(self._names, args, strict=True))
        for name in () if self.rest else kwargs.keys() - self.parameters.keys():
            raise Mismatch(f"it has no parameter {name!r}{did_you_mean(name, self.parameters)}")
        try:
            bound = dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise Mismatch(str(error)) from None
        for name in bound:
            if self.parameters[name].kind in (
                inspect.Parameter.POSITIONAL_ONLY,
                inspect.Parameter.VAR_POSITIONAL,
            ):
                raise Mismatch(f"its parameter {name!r} cannot be given by name, as inputs are; take a list")
        rest: dict[str, Any] = bound.pop(self.rest or "", {})
        return bound | rest

    def first_free(self, taken: Mapping[str, Any]) -> str:
        """The first parameter that is not among `taken`, which is the one that gets a loop's item."""
        for name in self.parameters:
            if name not in taken and name != self.rest:
                return name
        raise Mismatch("it has no parameter left for the item")

    def codec(self, name: str) -> Codec:
        """That of the parameter which takes the input of this name."""
        name = name if name in self.parameters else self.rest or name
        if name not in self._codecs:
            annotation = self.parameters[name].annotation if name in self.parameters else Any
            is_optional = name in self.parameters and self.parameters[name].default is None
            self._codecs[name] = self._codec(annotation, f"its parameter {name!r}", or_none=is_optional)
        return self._codecs[name]

    @cached_property
    def returns(self) -> Codec:
        annotation = self.whole.return_annotation
        if annotation is hints.NO_DEFAULT and not _returns_a_value(self.function):
            annotation = None
        return self._codec(annotation, "its return value")

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        """The typed inputs of a call, which has no node to declare them."""
        return tuple(Port(name, self.codec(name).port_type) for name in self.parameters)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: p.default for name, p in self.parameters.items() if p.default is not p.empty}

    @cached_property
    def checked(self) -> "Interface":
        """Itself, once each of its types is known to have a form in JSON. Raises `Mismatch` otherwise."""
        self.check_parameters()
        self.returns.check("its return value")
        return self

    def check_parameters(self) -> None:
        for name in self.parameters:
            self.codec(name).check(f"its parameter {name!r}")

    @property
    def returns_nothing(self) -> bool:
        return self.returns.hint is NoneType

    def _codec(self, annotation: Any, owner: str, *, or_none: bool = False) -> Codec:
        try:
            hint = Any if annotation is hints.NO_DEFAULT else resolve(annotation, self._globals)
            hint = NoneType if hints.name_of(hint) in ("NoReturn", "Never") else hint
            return Codec(hint | None if or_none and not hints.admits_none(hint) else hint, self._globals)
        except Exception as error:  # An annotation is the user's code, and may raise anything.
            reason = str(error).partition("\n")[0]
            raise Mismatch(f"the annotation of {owner} cannot be checked: {reason}") from None


def _returns_a_value(function: Callable[..., Any]) -> bool:
    """Whether it has a `return` with anything but None. It may have, if its code cannot be seen."""
    code = getattr(unwrapped(function), "__code__", None)
    return code is None or any(
        (last.opname == "RETURN_CONST" and last.argval is not None)
        or (last.opname == "RETURN_VALUE" and (last.is_jump_target or before.argrepr != "None"))
        for before, last in pairwise(get_instructions(code))
    )
