"""The `@step` decorator and what it makes."""

import functools
import hashlib
import inspect
import marshal
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    overload,
)

import msgspec

from chordal_shared.durations import Duration, usable_seconds
from chordal_shared.errors import ChordalError, Refused
from chordal_shared.model.attempt import Contract
from chordal_shared.model.plan import Node
from chordal_shared.resources import request_of
from chordal_shared.steps.annotations import globals_of, unwrapped
from chordal_shared.steps.celery_tasks import as_task, function_of
from chordal_shared.steps.composition import (
    ATTEMPT,
    COMPOSER,
    Callee,
    CallOptions,
    checked_options,
    lacks_context,
    needs_record,
    own_arguments,
    recorded_call,
)
from chordal_shared.steps.context import Context

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
ContractRule = Callable[[Mapping[str, str]], Contract]
RunsOn = Literal["main", "loop", "thread"]
"""Where in a slot an attempt runs: on its main thread, on its event loop, or in a thread of its own."""


class BadStep(ChordalError):
    """A step is defined wrongly, or its module cannot be loaded."""

    code = "CH-1200"


class Step(Callee[P, R]):
    """A function that workflows can call, and documents can name in `impl`.

    Outside a workflow, calling it just calls the function, unless a running step's call `needs_record`.
    `is_named` says that its author chose its name.
    """

    is_step = True
    defined: ClassVar[list["Step[..., Any]"]] = []
    """Every step made in this process, so that loading a module finds those that it keeps no name for."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        contract: Contract,
        rule: ContractRule | None,
        *,
        threaded: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(function, options or {})
        self.name, self.is_named = name or default_name(function), name is not None
        self.threaded = threaded
        self._runs_on: RunsOn = "loop" if _is_async(function) else "thread" if threaded else "main"
        self._probe_runs_on = self._runs_on
        self.probe_function: Callable[..., Any] | None = None
        self.target_function: Callable[..., str] | None = None
        self.check: Callable[[Node], object] | None = None
        """For a built-in step: refuses a node before its run starts, with no I/O."""
        self.preload: Callable[[], object] | None = None
        """For a built-in step: imports what only an attempt needs, so that a worker's slots can share it."""
        self._contract = contract
        self._rule = rule
        Step.defined.append(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        composer = COMPOSER.get()
        result: R
        if composer is not None:
            result = composer.call(self, args, kwargs)
        elif needs_record(self, args, kwargs):
            make: Callable[..., Any] = _awaited_call if self._runs_on == "loop" else recorded_call
            result = make(self, args, kwargs)
        elif lacks_context(self, args, kwargs):
            result = self.function(
                **self.interface.bind(args, kwargs), **{self.interface.context or "": Context()}
            )
        else:
            result = self.function(*args, **kwargs)
        return result

    def __repr__(self) -> str:
        return f"<step {self.name!r}>"

    def probe(
        self, *, settle: Duration | None = None, fences: bool = False, patience: Duration = 300.0
    ) -> Callable[[F], F]:
        """Name the function that asks the remote system whether an attempt took effect.

        `settle` bounds how long after an attempt is over its request can still land. `fences` says that
        the probe bars `ctx.fence` and lower numbers at the remote. After `patience`, a person is asked.
        """
        terms = {
            "settle": None if settle is None else _seconds(self.name, "settle", settle),
            "patience": _seconds(self.name, "patience", patience),
        }

        def attach(function: F) -> F:
            if self.probe_function is not None:
                raise BadStep(f"step {self.name!r} already has a probe")
            self.probe_function = function
            self._probe_runs_on = "loop" if _is_async(function) else "thread" if self.overlaps else "main"
            self._contract = msgspec.structs.replace(self._contract, probe=True, fences=fences, **terms)
            return function

        return attach

    def target(self, function: Callable[..., str]) -> Callable[..., str]:
        """Name the function of `(ctx, inputs)` that says what an attempt acts on, with no I/O or secret."""
        self.target_function = function
        return function

    def contract_for(self, config: Mapping[str, str]) -> Contract:
        """What the step promises for a node with this config. A `contract=` function has the last word."""
        return self._contract if self._rule is None else self._rule(config)

    def runs_on(self, probing: bool = False) -> RunsOn:
        """Where the step runs, or its probe. A plain step's plain probe has not promised thread safety."""
        return self._probe_runs_on if probing else self._runs_on

    @property
    def overlaps(self) -> bool:
        """Whether a slot may hold many attempts of it at once."""
        return self._runs_on != "main"

    @property
    def is_never_idempotent(self) -> bool:
        return self._rule is None and not self._contract.idempotent

    @property
    def is_recoverable(self) -> bool:
        """Whether it has a probe or a dedup window."""
        return self._contract.probe or self._contract.dedup_window is not None

    @functools.cached_property
    def code_digest(self) -> str:
        """The digest of the source files that define the step and its probe, without what they import."""
        hasher = hashlib.sha256()
        for function in filter(None, (self.function, self.probe_function)):
            hasher.update(hashlib.sha256(_source(function)).digest())
        return hasher.hexdigest()[:16]


if TYPE_CHECKING:

    class StepWithContext(Step[P, R]):
        """For type checkers: a step whose context a workflow leaves out, and a test may give."""

        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        @overload
        def __call__(self, ctx: Context, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> R: ...  # type: ignore[misc]


class StepDecorator(Protocol):
    """For type checkers. In a workflow, a call of an `async` step stands for its result."""

    @overload
    def __call__(
        self, function: Callable[Concatenate[Context, P], Coroutine[Any, Any, T]], /
    ) -> "StepWithContext[P, T]": ...
    @overload
    def __call__(self, function: Callable[Concatenate[Context, P], T], /) -> "StepWithContext[P, T]": ...
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, T]], /) -> Step[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Step[P, T]: ...


@overload
def step(
    function: Callable[Concatenate[Context, P], Coroutine[Any, Any, T]], /
) -> "StepWithContext[P, T]": ...
@overload
def step(function: Callable[Concatenate[Context, P], T], /) -> "StepWithContext[P, T]": ...
@overload
def step(function: Callable[P, Coroutine[Any, Any, T]], /) -> Step[P, T]: ...
@overload
def step(function: Callable[P, T], /) -> Step[P, T]: ...
@overload
def step(
    name: str | None = None,
    *,
    idempotent: bool = True,
    dedup_window: Duration | None = None,
    contract: ContractRule | None = None,
    threaded: bool = False,
    **options: Unpack[CallOptions],
) -> StepDecorator: ...
def step(
    name: Any = None,
    *,
    idempotent: bool | None = None,
    dedup_window: Duration | None = None,
    contract: ContractRule | None = None,
    threaded: bool = False,
    **options: Any,
) -> Any:
    """Make a function a step. Unless it is given a name, it is named after its file and itself.

    `idempotent=False` holds whatever the document says. `dedup_window` is how long the remote system
    ignores a repeated key. `contract` is for adapters, whose promises depend on the node's config.
    `threaded` says that a plain function mostly waits, and is safe to run in many threads at once.
    `cpus` and `memory` are what a worker sets aside while it runs.
    The other options are for the nodes that call it from a workflow.

    A Celery task will do for the function. It keeps its name, and is idempotent only with `acks_late`.
    """
    given, name = (name, None) if callable(name) else (None, name)
    if name is not None and not (isinstance(name, str) and name.strip()):
        raise BadStep(f'a step\'s name is text, as in @step("billing.charge"), not {name!r}')
    if name is not None and dedup_window is not None:
        _window(name, dedup_window)

    def define(function: Callable[..., Any]) -> Step[..., Any]:
        if task := as_task(function):
            function = function_of(task)
        label = name or (task.name if task else default_name(function))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise BadStep(f"step {label!r} is a generator; a step returns its outputs")
        if threaded and _is_async(function):
            raise BadStep(f"step {label!r} is async, and so overlaps already; leave out threaded=True")
        try:
            for_calls = checked_options(options)
            request_of(options.get("cpus"), options.get("memory"))
        except Refused as refusal:
            raise BadStep(f"step {label!r}: {refusal.message}") from None
        except ValueError as error:
            raise BadStep(f"step {label!r}: {error}") from None
        window = None if dedup_window is None else _window(label, dedup_window)
        by_default = bool(task.acks_late) if task else True
        terms = Contract(idempotent=by_default if idempotent is None else idempotent, dedup_window=window)
        made: Step[..., Any] = Step(function, name, terms, contract, threaded=threaded, options=for_calls)
        if task:
            made.name, made.__name__ = label, task.__name__
        return made

    is_bare = idempotent is None and not (dedup_window or contract or threaded or options)
    if is_bare and (bare_task := as_task(given)):
        if bare_task not in _OF_TASKS:
            _OF_TASKS[bare_task] = define(bare_task)
        return _OF_TASKS[bare_task]
    return define if given is None else define(given)


_OF_TASKS: dict[Any, Step[..., Any]] = {}
"""So that `step(task)` is one step, however often it is written."""


def default_name(function: Callable[..., Any]) -> str:
    """`package.file.function`. It comes from where the file lies, and not from how that was loaded."""
    written = unwrapped(function)
    own = getattr(written, "__qualname__", type(written).__qualname__).replace("<locals>.", "")
    file = globals_of(function).get("__file__")
    return f"{_module_at(file) if file else written.__module__}.{own}"


@functools.cache
def _module_at(file: str) -> str:
    path = Path(file).resolve()
    names = [] if path.stem == "__init__" else [path.stem]
    while (path := path.parent).name and (path / "__init__.py").is_file():
        names.append(path.name)
    return ".".join(reversed(names))


async def _awaited_call(step: Step[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return await ATTEMPT.get().call(step, **own_arguments(step, args, kwargs))


def _window(step_name: str, duration: Duration) -> float:
    if not (seconds := _seconds(step_name, "dedup_window", duration)):
        raise BadStep(f"step {step_name!r}: dedup_window must be more than 0 seconds")
    return seconds


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _seconds(step_name: str, what: str, duration: Duration) -> float:
    seconds = usable_seconds(duration)
    if seconds is None or isinstance(duration, bool):
        raise BadStep(
            f"step {step_name!r}: {what} must be seconds or a timedelta, and not negative; got {duration!r}"
        )
    return float(seconds)


def _source(function: Callable[..., Any]) -> bytes:
    function = unwrapped(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return repr(function).encode()
    path = Path(code.co_filename)
    # Code typed at a prompt has no file.
    return path.read_bytes() if path.is_file() else marshal.dumps(code)
