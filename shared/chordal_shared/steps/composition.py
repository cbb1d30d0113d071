"""What steps and workflows have in common: they can be called, mapped over items and repeated.

What such a use does depends on the current `Composer`. While a workflow is built it adds nodes, and at any
other time it is plain Python, which `Direct` carries out.
"""

import functools
import inspect
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
)

from chordal_shared.durations import Duration
from chordal_shared.errors import EffectUnknown, Failure, Refused, StepError
from chordal_shared.files.item_keys import all_hold_files, keys_by_file
from chordal_shared.files.reference import refs_in
from chordal_shared.steps.awaited_calls import AwaitedCall
from chordal_shared.steps.context import Context
from chordal_shared.steps.error_classes import classify
from chordal_shared.steps.interface import Codec, Interface
from chordal_shared.steps.items import Item
from chordal_shared.steps.signature import BaseContext
from chordal_shared.suggestions import did_you_mean

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
V = TypeVar("V")


class CallOptions(TypedDict, total=False):
    """The options of the node that a call makes."""

    id: str
    retry: Any
    timeout: Duration
    on_error: "Callee[..., Any]"
    undo: "Callee[..., Any]"
    queue: str
    priority: Literal["high", "normal", "low"]
    limits: Sequence[Any]
    cache: bool
    cpus: float
    memory: int | str
    config: Mapping[str, Any]
    resources: Mapping[str, Any]
    effects: Sequence[str]
    environment: Any
    security: Any
    description: str


class Loop(NamedTuple):
    """How to go over items. `keeps_going` is for `try_map`."""

    keeps_going: bool
    key: str | None
    ordered_by: str | None
    concurrency: int | None
    max_failures: int | str | None = None


class Composer(Protocol):
    """Gives meaning to the uses of steps and workflows. `fixed` are the arguments that every round gets."""

    def call(self, callee: "Callee[..., Any]", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def map(self, callee: "Callee[..., Any]", items: Any, fixed: dict[str, Any], loop: Loop) -> Any: ...

    def repeat(
        self,
        callee: "Callee[..., Any]",
        first: Any,
        fixed: dict[str, Any],
        times: int,
        until: Callable[[Any], Any] | None,
    ) -> Any: ...


COMPOSER: ContextVar[Composer | None] = ContextVar("composer", default=None)
ATTEMPT: ContextVar[Any] = ContextVar("attempt", default=None)
"""On a worker, the context of the attempt that the running code belongs to."""


@contextmanager
def composing(composer: Composer | None) -> Iterator[None]:
    token = COMPOSER.set(composer)
    try:
        yield
    finally:
        COMPOSER.reset(token)


def checked_options(options: Mapping[str, Any], known: type = CallOptions) -> dict[str, Any]:
    """The options that are not None. Raises `Refused` for one that is unknown."""
    for name in options.keys() - known.__annotations__.keys():
        hint = did_you_mean(name, known.__annotations__) or f"; there are {', '.join(known.__annotations__)}"
        raise Refused(f"there is no option {name!r}{hint}")
    return {name: value for name, value in options.items() if value is not None}


class Callee(Generic[P, R]):
    """A step or a workflow, with the options for its calls. `origin` is the one that was defined."""

    __name__: str
    is_step = False

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], origin: "Callee[P, R] | None" = None
    ) -> None:
        self.__name__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self.function, self.call_options, self.origin = function, options, origin or self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = (COMPOSER.get() or Direct()).call(self, args, kwargs)
        return result

    @functools.cached_property
    def interface(self) -> Interface:
        return Interface(self.function) if self.origin is self else self.origin.interface

    def options(self, **options: Unpack[CallOptions]) -> "Callee[P, R]":
        """The same step or workflow, with these options laid over its own. None takes one away."""
        return Callee(self.function, checked_options({**self.call_options, **options}), self.origin)

    def map(
        self: Callable[Concatenate[T, ...], V],
        items: Iterable[T],
        /,
        *,
        key: str | None = None,
        ordered_by: str | None = None,
        concurrency: int | None = None,
        **fixed: Any,
    ) -> list[V]:
        """Calls it for each item, and gives the results in order. The first item that fails fails the loop.

        `key` and `ordered_by` name a field of the item. Further keywords are passed to every call.
        """
        loop = Loop(False, key, ordered_by, concurrency)
        results: list[V] = (COMPOSER.get() or Direct()).map(cast(Any, self), items, fixed, loop)
        return results

    def try_map(
        self: Callable[Concatenate[T, ...], V],
        items: Iterable[T],
        /,
        *,
        key: str | None = None,
        ordered_by: str | None = None,
        concurrency: int | None = None,
        max_failures: int | str | None = None,
        **fixed: Any,
    ) -> list[Item[T, V]]:
        """As `map`, but it goes on past up to `max_failures` failures, and gives an `Item` for each item."""
        loop = Loop(True, key, ordered_by, concurrency, max_failures)
        results: list[Item[T, V]] = (COMPOSER.get() or Direct()).map(cast(Any, self), items, fixed, loop)
        return results

    def repeat(
        self: Callable[Concatenate[T, ...], V],
        first: T,
        /,
        *,
        times: int,
        until: Callable[[V], object] | None = None,
        **fixed: Any,
    ) -> V:
        """Calls it with `first`, then with its own result, and so on, and gives the last result.

        It goes round `times` times, or only until the test holds for a result, and fails if it never does.
        """
        if isinstance(times, bool) or not isinstance(times, int) or times < 1:
            raise Refused(f"repeat: times must be a whole number from 1 up, not {times!r}")
        result: V = (COMPOSER.get() or Direct()).repeat(cast(Any, self), first, fixed, times, until)
        return result


def follower_arguments(follower: Callee[..., Any], given: Mapping[str, T], extra: T) -> dict[str, T]:
    """The arguments for a call's handler or compensator, which are those of the call that it names.

    Its first other parameter gets `extra`, which is the error or the result.
    """
    interface = follower.interface
    arguments = {name: value for name, value in given.items() if name in interface.parameters}
    others = [name for name in interface.parameters if name not in given and name != interface.rest]
    return interface.bind((), {**arguments, **dict.fromkeys(others[:1], extra)})


class NotRun:
    """Stands for a value from a `when` block that plain Python has passed over."""

    def _same(self, *_: object) -> "NotRun":
        return self

    def __getattr__(self, name: str) -> "NotRun":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        raise Refused("this value comes from a `when` block that did not run; merge it with either(...)")

    __iter__ = None
    __getitem__ = __neg__ = __abs__ = __invert__ = __round__ = __lt__ = __le__ = __gt__ = __ge__ = _same
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __and__ = __or__ = _same
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _same
    __rand__ = __ror__ = _same
    __eq__ = __ne__ = _same  # type: ignore[assignment]


class Direct:
    """Runs calls at once and one after another. It records nothing, and does not retry."""

    def __init__(self) -> None:
        self._run_id = f"direct-{secrets.token_hex(8)}"
        self._calls: Counter[str] = Counter()
        self._to_undo: list[tuple[Callee[..., Any], dict[str, Any]]] = []

    def call(self, callee: Callee[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, NotRun):
                bool(argument)
        options, earlier = callee.call_options, len(self._to_undo)
        try:
            result = self._run(callee, args, kwargs)
        except Exception as error:
            while len(self._to_undo) > earlier:
                compensator, arguments = self._to_undo.pop()
                self._run(compensator, (), arguments)
            if (handler := options.get("on_error")) is None or isinstance(error, Refused):
                raise
            given = callee.interface.defaults | callee.interface.bind(args, kwargs)
            return self.call(handler, (), follower_arguments(handler, given, _failure_of(error)))
        if (undo := options.get("undo")) is not None:
            given = callee.interface.defaults | callee.interface.bind(args, kwargs)
            self._to_undo[earlier:] = [(undo, follower_arguments(undo, given, result))]
        return result

    def map(self, callee: Callee[..., Any], items: Any, fixed: dict[str, Any], loop: Loop) -> Any:
        items, name = list(items), callee.interface.first_free(fixed)
        keys = [_key_of(item, loop.key) for item in items] if loop.key else None
        for key, count in Counter(keys or ()).most_common(1):
            if count > 1:
                raise Refused(f"{callee.__name__}: {count} items have the key {key!r}")
        if not loop.keeps_going:
            return [self.call(callee, (), {name: item, **fixed}) for item in items]
        most = len(items) if loop.max_failures is None else loop.max_failures
        left = (
            float(most.rstrip("%")) * (len(items) / 100 if "%" in most else 1)
            if isinstance(most, str)
            else most
        )
        results: list[Item[Any, Any]] = []
        for key, item in zip(keys or _unnamed_keys(items), items, strict=True):
            try:
                results.append(Item(key, item, self.call(callee, (), {name: item, **fixed})))
            except Exception as error:
                if isinstance(error, Refused) or (left := left - 1) < 0:
                    raise
                results.append(Item(key, item, error=_failure_of(error)))
        return results

    def repeat(
        self,
        callee: Callee[..., Any],
        first: Any,
        fixed: dict[str, Any],
        times: int,
        until: Callable[[Any], Any] | None,
    ) -> Any:
        value, name = first, callee.interface.first_free(fixed)
        for _ in range(times):
            value = self.call(callee, (), {name: value, **fixed})
            if until is not None and is_true(until(value)):
                return value
        if until is not None:
            raise StepError(f"{callee.__name__}.repeat: `until` is still false after {times} times")
        return value

    def _run(self, callee: Callee[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not callee.origin.is_step:
            with composing(self):
                result = callee.function(*args, **kwargs)
            return bool(result) if isinstance(result, NotRun) else result
        if needs_record(callee, args, kwargs):
            with composing(None):
                return recorded_call(callee, args, kwargs)
        if lacks_context(callee, args, kwargs, surely=True):
            self._calls[callee.__name__] += 1
            operation = f"{callee.__name__}-{self._calls[callee.__name__]}"
            config = {name: str(value) for name, value in callee.call_options.get("config", {}).items()}
            context = Context(run_id=self._run_id, node=callee.__name__, operation=operation, config=config)
            args, kwargs = (
                (),
                {**callee.interface.bind(args, kwargs), callee.interface.context or "": context},
            )
        with composing(None):
            result = callee.function(*args, **kwargs)
            if inspect.iscoroutine(result):
                import asyncio

                result = asyncio.run(result)
        return result


def lacks_context(
    callee: Callee[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], *, surely: bool = False
) -> bool:
    """Whether a call leaves out a context that the step takes. Unless `surely`, a mock may stand for it."""
    interface = callee.interface
    if interface.context in (None, *kwargs) or any(isinstance(each, BaseContext) for each in args):
        return False
    try:
        interface.whole.bind(*args, **kwargs)
    except TypeError:
        return True
    return surely


def needs_record(callee: Callee[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether a running step's plain call of another could repeat an effect, or would send a made-up key.

    Raises `Refused` for the latter if the step has a name, as `ctx.call` would give its outputs as a dict.
    """
    if (caller := ATTEMPT.get()) is None or caller.over:
        return False
    step = cast(Any, callee.origin)
    lacks_key = lacks_context(callee, args, kwargs, surely=not step.is_named)
    if step.is_named and lacks_key:
        raise Refused(f"step {step.name!r} takes a context; inside a step, call it with ctx.call")
    return lacks_key or (not step.is_named and caller.may_resend and step.contract_for({}).guarded)


def recorded_call(callee: Callee[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Makes the call through the running step's `ctx.call`, and waits for its result."""
    result = ATTEMPT.get().call(callee.origin, **own_arguments(callee, args, kwargs))
    return result.result() if isinstance(result, AwaitedCall) else result


def own_arguments(
    callee: Callee[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments by name, without any context."""
    by_name = {name: value for name, value in kwargs.items() if name != callee.interface.context}
    return callee.interface.bind(tuple(each for each in args if not isinstance(each, BaseContext)), by_name)


def is_true(condition: object) -> bool:
    """Whether a condition holds, as `when` reads it in plain Python."""
    if type(condition) is not int:
        return bool(condition)
    # Python's ~ makes an int of a bool, and the truth is then in its lowest bit.
    if not -2 <= condition <= 1:
        raise Refused(f"a condition cannot be a number, such as {condition}; compare it, as in x != 0")
    return bool(condition & 1)


def _unnamed_keys(items: list[Any]) -> Sequence[Any]:
    with suppress(TypeError, ValueError):  # A plain call may be given what JSON cannot hold.
        if items and any(refs_in(Codec(Any).dump(items[0], "an item"))):
            data = Codec(Any).dump(items, "the items")
            if all_hold_files(data):
                return keys_by_file(data)
    return range(len(items))


def _key_of(item: Any, field: str) -> Any:
    for name in filter(None, field.split(".")):
        item = item[name] if isinstance(item, Mapping) else getattr(item, name)
    return Codec(type(item)).dump(item, f"the key {field!r}")


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, StepError | EffectUnknown):
        return Failure(error.code, error.message, error.error_class)
    return Failure("CH-4002", f"{type(error).__name__}: {error}", classify(error))
