"""The `@step` decorator and what it makes."""

import functools
import hashlib
import inspect
import marshal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, ParamSpec, TypeVar

import msgspec

from chordal_shared.durations import Duration, usable_seconds
from chordal_shared.errors import ChordalError
from chordal_shared.model.attempt import Contract
from chordal_shared.model.plan import Node
from chordal_shared.steps.annotations import unwrapped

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


class Step(Generic[P, R]):
    """A function that documents can name in `impl`. Calling it just calls the function."""

    defined: ClassVar[list["Step[..., Any]"]] = []
    """Every step made in this process, so that loading a module finds those that it keeps no name for."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str,
        contract: Contract,
        rule: ContractRule | None,
        *,
        threaded: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = name
        self.threaded = threaded
        self._runs_on: RunsOn = "loop" if _is_async(function) else "thread" if threaded else "main"
        self._probe_runs_on = self._runs_on
        self.probe_function: Callable[..., Any] | None = None
        self.target_function: Callable[..., str] | None = None
        self.check: Callable[[Node], object] | None = None
        """For a built-in step: refuses a node before its run starts, with no I/O."""
        self._contract = contract
        self._rule = rule
        Step.defined.append(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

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

    @functools.cached_property
    def code_digest(self) -> str:
        """The digest of the source files that define the step and its probe, without what they import."""
        hasher = hashlib.sha256()
        for function in filter(None, (self.function, self.probe_function)):
            hasher.update(hashlib.sha256(_source(function)).digest())
        return hasher.hexdigest()[:16]


def step(
    name: str,
    *,
    idempotent: bool = True,
    dedup_window: Duration | None = None,
    contract: ContractRule | None = None,
    threaded: bool = False,
) -> Callable[[Callable[P, T]], Step[P, T]]:
    """Make a function the step that nodes with `impl="NAME"` run.

    `idempotent=False` holds whatever the document says. `dedup_window` is how long the remote system
    ignores a repeated key. `contract` is for adapters, whose promises depend on the node's config.
    `threaded` says that a plain function mostly waits, and is safe to run in many threads at once.
    """
    if not isinstance(name, str) or not name.strip():
        raise BadStep(f'a step needs a name, as in @step("billing.charge"), not {name!r}')
    window = None if dedup_window is None else _seconds(name, "dedup_window", dedup_window)
    if window == 0:
        raise BadStep(f"step {name!r}: dedup_window must be more than 0 seconds")

    def define(function: Callable[P, T]) -> Step[P, T]:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise BadStep(f"step {name!r} is a generator; a step returns its outputs")
        if threaded and _is_async(function):
            raise BadStep(f"step {name!r} is async, and so overlaps already; leave out threaded=True")
        terms = Contract(idempotent=idempotent, dedup_window=window)
        return Step(function, name, terms, contract, threaded=threaded)

    return define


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
