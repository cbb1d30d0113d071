"""Stand-ins: what a workflow's body has in place of the values that exist only when it runs."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Protocol, cast, runtime_checkable

import msgspec
from typing_extensions import TypedDict

from chordal.authoring.operators import has_marks, marked
from chordal.authoring.typed import terms
from chordal.authoring.typed.assignability import problem_with
from chordal.authoring.typed.refusals import BAD_WIRING, NO_VALUE_YET
from chordal.authoring.typed.terms import Term
from chordal_shared.errors import Refused
from chordal_shared.files.reference import refs_in
from chordal_shared.steps import hints
from chordal_shared.steps.composition import COMPOSER
from chordal_shared.steps.interface import Codec
from chordal_shared.values import from_numpy

IN_A_STEP = "do that in a step"
_AS_TEXT = "join text with +, or pass the value to a step and format it there"
_PLAIN = frozenset((type(None), bool, int, float, str))
_COLLECTIONS = (list, tuple, set, frozenset, range)


@runtime_checkable
class Scope(Protocol):
    """The workflow that is being built."""

    def apply(self, operation: Callable[..., Term], *operands: Any) -> "StandIn":
        """The stand-in for an operation on stand-ins and constants."""


def _apply(operation: Callable[..., Term], *operands: Any) -> "StandIn":
    scope = COMPOSER.get()
    if not isinstance(scope, Scope):
        raise Refused("a stand-in has no meaning outside the body of its workflow", code=NO_VALUE_YET)
    return scope.apply(operation, *operands)


def _operator(symbol: str, *, reflected: bool = False) -> Callable[["StandIn", Any], "StandIn"]:
    def operation(left: Term, right: Term) -> Term:
        return terms.binary(symbol, left, right)

    return lambda self, other: _apply(operation, *((other, self) if reflected else (self, other)))


def _refusal(use: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(self: "StandIn", *_: object) -> NoReturn:
        what = hints.name_of(self._term.hint)
        raise Refused(
            f"this {what} has no value until the workflow runs, so {use}; {advice}", code=NO_VALUE_YET
        )

    return refuse


class StandIn:
    """A value of a run. Attributes, indexes and operators give further ones, and any other use is refused."""

    __slots__ = ("_term",)
    __array_ufunc__ = None
    _term: Term

    def __init__(self, term: Term) -> None:
        object.__setattr__(self, "_term", term)

    def __repr__(self) -> str:
        # Marked, so that text which was made with it is known when it is passed on.
        return marked(f"<stand-in for {hints.name_of(self._term.hint)}>")

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("_"):
            raise AttributeError(f"a stand-in has no attribute {name!r}")
        return _apply(lambda term: terms.attribute(term, name), self)

    def __getitem__(self, index: Any) -> "StandIn":
        if isinstance(index, slice):
            return _apply(terms.part, self, index.start, index.stop, index.step)
        return _apply(terms.element, self, index)

    def __iter__(self) -> Iterator["StandIn"]:
        """Only a tuple whose length is fixed can be unpacked."""
        if not (places := terms.places_of(hints.bare(self._term.hint))):
            _refusal("`for` cannot go over it", "write step.map(items), or step.try_map(items)")(self)
        return iter([self[index] for index in range(len(places))])

    def __neg__(self) -> "StandIn":
        return _apply(terms.negative, self)

    def __abs__(self) -> "StandIn":
        return _apply(terms.absolute, self)

    def __invert__(self) -> "StandIn":
        return _apply(terms.opposite, self)

    def __round__(self, digits: Any = None) -> "StandIn":
        return _apply(terms.rounded, self, *(() if digits is None else (digits,)))

    def __copy__(self, *_: object) -> "StandIn":
        return self

    __deepcopy__ = __copy__
    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]

    __bool__ = _refusal(
        "`if`, `while`, `and`, `or` and `not` cannot test it",
        "write `with when(condition):` for if, and & | ~ for and, or and not, with brackets round each "
        "comparison. For `in`, write contains(values, x), and for max or min, choose(a > b, a, b)",
    )
    __len__ = _refusal("`len` cannot measure it", "write length(x)")
    __contains__ = _refusal("`in` cannot search it", "write contains(x, part)")
    __reversed__ = _refusal("it cannot be reversed", "write x[::-1]")
    __str__ = __format__ = _refusal("an f-string, `str` or `print` cannot make text of it", _AS_TEXT)
    __fspath__ = __bytes__ = _refusal("it is no path or bytes", IN_A_STEP)
    __index__ = _refusal(
        "it cannot count or index", "pass it to a step, or map over a list that a step gives"
    )
    __int__ = __float__ = __complex__ = _refusal("it cannot be converted", IN_A_STEP)
    __floor__ = __ceil__ = __trunc__ = _refusal("it cannot be converted", "write x // 1, or " + IN_A_STEP)
    __hash__ = _refusal("it cannot be a key or be in a set", "write contains(values, x), or " + IN_A_STEP)
    __call__ = _refusal("it cannot be called", IN_A_STEP)
    __await__ = _refusal("it cannot be awaited", "call an async step as you would any other")
    __setattr__ = __setitem__ = __delitem__ = _refusal("it cannot be changed", "return a new one from a step")


def holds_stand_in(value: Any) -> bool:
    if type(value) in _PLAIN:
        return False
    return isinstance(value, StandIn) or any(map(holds_stand_in, (_parts_of(value) or {}).values()))


def constant(value: Any, codec: Codec, place: str) -> Term:
    """A term for a value that is known when the workflow is built. Raises `BadValue` if it does not fit."""
    data = codec.dump(value, place)
    if isinstance(data, str | list | dict) and has_marks(msgspec.json.encode(data).decode()):
        raise Refused(
            f"{place} is text made from a stand-in, which has no value yet; {_AS_TEXT}", code=NO_VALUE_YET
        )
    if any(refs_in(data)) and (graph := COMPOSER.get()) is not None:
        term: Term = cast(Any, graph).file_input(data, codec)
        return term
    return Term(codec.hint, constant=data)


def term_of(value: Any, visible: Callable[[Term], Term]) -> Term:
    """A term for any value, such as a list of stand-ins. `visible` checks that of each stand-in."""
    if isinstance(value, StandIn):
        return visible(value._term)
    if not holds_stand_in(value):
        return constant(value, Codec(_hint_of(value)), "a constant")
    parts = {key: term_of(part, visible) for key, part in (_parts_of(value) or {}).items()}
    if isinstance(value, Mapping):
        if not all(type(key) is str for key in parts):
            raise Refused(
                f"a dict that holds a stand-in needs keys that are text; {IN_A_STEP}", code=BAD_WIRING
            )
        return terms.keyed(_collection(value, {key: part.hint for key, part in parts.items()}), parts)
    if (fields := hints.fields_of(type(value))) is None:
        hint = _collection(value, {key: part.hint for key, part in parts.items()})
        return terms.listed(hint, list(parts.values()))
    for (name, field), part in zip(fields.items(), parts.values(), strict=False):
        if part.block and (problem := problem_with(part.hint, field.hint, may_be_none=True)):
            raise Refused(f"{type(value).__name__}.{name} {problem}", code=BAD_WIRING)
    if isinstance(value, tuple):
        return terms.listed(type(value), list(parts.values()))
    return terms.keyed(type(value), {str(fields[name].path[0]): part for name, part in parts.items()})


def _parts_of(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, _COLLECTIONS):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def _hint_of(value: Any) -> Any:
    is_collection = type(value) in _COLLECTIONS or isinstance(value, Mapping)
    if not is_collection:
        return type(from_numpy(value))
    return _collection(value, {key: _hint_of(part) for key, part in (_parts_of(value) or {}).items()})


def _collection(value: Any, parts: dict[Any, Any]) -> Any:
    """The type of a collection whose parts have these types."""
    each, generic = hints.union(parts.values()), cast(Any, type(value))
    if isinstance(value, Mapping) and parts and all(type(key) is str for key in parts):
        is_uniform = all(hint == each for hint in parts.values())
        return cast(Any, dict)[str, each] if is_uniform else cast(Any, TypedDict)("dict", parts)
    if isinstance(value, Mapping):
        return cast(Any, dict)[hints.union(map(_hint_of, parts)), each]
    if isinstance(value, tuple):
        return generic[tuple(parts.values())] if parts else tuple
    return cast(Any, list)[each] if isinstance(value, range) else generic[each]
