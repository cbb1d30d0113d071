"""What a step can know about the attempt that it is part of."""

import copy
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import msgspec

from chordal_shared import amounts, identities
from chordal_shared.files.reference import refs_in
from chordal_shared.steps.awaited_calls import AwaitedCall, may_await, run_on_private_loop
from chordal_shared.steps.calls import Call, Called, CallNames, gives_outputs, ports_of, read_call
from chordal_shared.steps.resources import ResolvedResource
from chordal_shared.steps.signature import BaseContext, Signature
from chordal_shared.values import RETURN, encode_as, to_json

if TYPE_CHECKING:
    from pathlib import Path

    from chordal_shared.steps.artifacts import ArtifactHandle
    from chordal_shared.steps.workspace import Workspace

P = ParamSpec("P")
T = TypeVar("T")
STEP_LOGGER = "chordal.step"
NOTHING: Mapping[str, Any] = MappingProxyType({})


class Context(BaseContext):
    """Passed to a step or probe that has a parameter named `ctx`.

    Every argument has a default, so a unit test can call `charge(Context(), amount=5)`.
    """

    run_id: str
    node: str
    operation: str
    """The operation's id: the node within its loops and subworkflows. It is the same for every attempt."""
    iteration_path: tuple[Any, ...]
    attempt: int
    fence: int
    """Rises with every claim of the operation."""
    config: Mapping[str, str]
    resources: Mapping[str, ResolvedResource] = NOTHING
    artifacts: Mapping[str, "ArtifactHandle"] = NOTHING
    _notes: Mapping[str, bytes] = NOTHING
    _charges: Sequence[tuple[str, Decimal]] = ()
    _files: "Workspace | None" = None
    _key_seed: str
    _key: str | None = None
    _call_names: CallNames | None = None
    unmade_calls: dict[AwaitedCall, None] | None = None

    def __init__(
        self,
        *,
        run_id: str = "test",
        node: str = "node",
        operation: str | None = None,
        iteration: int | str | None = None,
        iteration_path: tuple[int | str, ...] = (),
        attempt: int = 1,
        fence: int = 1,
        config: Mapping[str, str] = NOTHING,
        idempotency_key: str | None = None,
        resources: Mapping[str, ResolvedResource] = NOTHING,
        artifacts: Mapping[str, "ArtifactHandle"] = NOTHING,
        outputs: Mapping[str, str | None] = NOTHING,
        cancelled: bool = False,
    ) -> None:
        self.run_id = run_id
        self.node = node
        self.iteration_path = iteration_path or (() if iteration is None else (iteration,))
        self.operation = operation or node + "".join(f"[{index}]" for index in self.iteration_path)
        self.attempt = attempt
        self.fence = fence
        self.config = config
        self.resources = resources
        self.artifacts = artifacts
        self._key = idempotency_key
        self._key_seed = idempotency_key or identities.key_seed("test", run_id, self.operation)
        self._outputs = outputs
        self._cancelled = cancelled

    @property
    def iteration(self) -> Any:
        """The index in the innermost loop, or the key as text if its items have keys. None outside loops."""
        return self.iteration_path[-1] if self.iteration_path else None

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt of this operation, on every worker."""
        return self._key or identities.idempotency_key(self._key_seed)

    def key_for(self, *parts: object) -> str:
        """A stable key for one of several calls. The text of each part must itself be stable."""
        return identities.idempotency_key(self._key_seed, *parts) if parts else self.idempotency_key

    @property
    def outputs(self) -> Mapping[str, str | None]:
        """The node's output ports and their types."""
        return self._outputs

    @property
    def cancelled(self) -> bool:
        """Whether the run no longer wants this attempt. A long step should look now and then."""
        return self._cancelled

    @property
    def lock_fd(self) -> int | None:
        """The lock that a child process must hold for the attempt not to be over while it lives."""
        return None

    @property
    def reached_commit(self) -> bool:
        """For a probe: False if no attempt in doubt got past `about_to_commit`, and none still can."""
        return False

    def about_to_commit(self) -> None:
        """On a worker, records that the next thing may be the effect."""

    @property
    def may_resend(self) -> bool:
        """For an adapter: whether a request that got no answer can simply be sent again."""
        return False

    @contextmanager
    def stopped_by(self, stop: Callable[[], object]) -> Iterator[None]:
        """On a worker, has `stop` called from another thread if the attempt is interrupted in the block.

        It is for ending a wait that an exception cannot end, as by shutting a socket.
        """
        yield

    @property
    def folder(self) -> "Path":
        """The attempt's own empty folder. It goes with the attempt, apart from the files that it returns."""
        from pathlib import Path

        return Path(self.files.folder)

    @property
    def files(self) -> "Workspace":
        """For Chordal's own use: what opens and keeps the attempt's files."""
        files: Workspace = self._files or vars(self).setdefault("_files", self._new_workspace())
        return files

    @property
    def has_files(self) -> bool:
        return self._files is not None

    def _new_workspace(self) -> "Workspace":
        """Outside a worker, a test may look at a returned file after its context has gone."""
        import atexit

        from chordal_shared.steps.workspace import Workspace

        atexit.register((files := Workspace(lambda: None)).close)
        return files

    @property
    def log(self) -> logging.Logger:
        return logging.getLogger(STEP_LOGGER)

    def resource(self, role: str) -> ResolvedResource:
        """The resource that the node refers to with this role, or with this id."""
        by_id = {resource.id: resource for resource in self.resources.values()}
        return self._find("resource", role, {**by_id, **self.resources})

    def artifact(self, id: str) -> "ArtifactHandle":
        return self._find("artifact", id, self.artifacts)

    def note(self, /, **facts: Any) -> None:
        """Keep JSON facts with this attempt's evidence, under any names."""
        notes = dict(self._notes)
        for name, fact in facts.items():
            text = encode_as(fact, None, place=f"ctx.note[{name!r}]")
            notes[to_json(name, "string", place="ctx.note")] = text
        self._notes = notes

    def charge(self, amount: amounts.Amount, unit: str = amounts.COST) -> None:
        """Adds to what the run has spent. It is recorded when the attempt ends, even if that fails.

        A limit that is weighted in this `unit` counts it in place of its estimate.
        """
        charge = amounts.as_unit(unit), amounts.as_amount(amount)
        vars(self).setdefault("_charges", []).append(charge)  # Both are atomic, so threads may charge.

    @property
    def charges(self) -> dict[str, Decimal]:
        """What `charge` has added up, for each unit."""
        total: dict[str, Decimal] = {}
        for unit, amount in self._charges:
            total = amounts.added(total, {unit: amount})
        return total

    @property
    def facts(self) -> dict[str, Any] | None:
        """A copy of what `note` has recorded."""
        return {name: msgspec.json.decode(text) for name, text in self._notes.items()} or None

    @overload
    def call(
        self,
        step: Called[..., Any],
        name: str,
        inputs: Mapping[str, Any],
        config: Mapping[str, str] | None = None,
    ) -> Any: ...
    @overload
    def call(self, step: Called[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def call(self, step: Called[..., Any], *args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
        """Run another step, with an intent and a key of its own, and have its result recorded.

        Give the step's own arguments, or else `name, inputs, config`. `name` tells this call from the step's
        others, and must be the same in every attempt. Raises `StepError` if the call did nothing and
        `EffectUnknown` if nobody knows. In an async function, await it. Outside a worker the step is simply
        called, and nothing is recorded.
        """
        call = self._read_call(step, args, kwargs)
        name = self._names.take(call) if call.name is None else call.name
        make = partial(self._make, call, name)
        if self.unmade_calls is None:
            self.unmade_calls = {}
        if may_await(sys._getframe(1)):
            return AwaitedCall(make, partial(self._make_async, call, name), self.unmade_calls)
        self.make_unmade_calls()
        return make()

    def make_unmade_calls(self) -> None:
        """Makes, in order, the calls that could have been awaited and were not."""
        if self.unmade_calls:
            next(reversed(self.unmade_calls)).result()

    @property
    def _names(self) -> CallNames:
        names: CallNames = self._call_names or vars(self).setdefault("_call_names", CallNames())
        return names

    def _make(self, call: Call, name: str) -> Any:
        with self._keeping_name(call, name):
            return self._value_of(call, self._call(call.step, name, call.inputs, call.config))

    async def _make_async(self, call: Call, name: str) -> Any:
        with self._keeping_name(call, name):
            return self._value_of(call, await self._call_async(call.step, name, call.inputs, call.config))

    def _value_of(self, call: Call, outputs: dict[str, Any]) -> Any:
        value = call.value_of(outputs)
        return self.files.restore(value) if any(refs_in(outputs)) else value

    @contextmanager
    def _keeping_name(self, call: Call, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if call.name is None:
                self._names.give_back(call, name)
            raise

    def _read_call(self, step: Called[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return read_call(step, args, kwargs)

    def _call(
        self, step: Called[..., Any], name: str, inputs: Mapping[str, Any], config: Mapping[str, str] | None
    ) -> dict[str, Any]:
        result = self._call_function(step, name, inputs, config)
        return _as_outputs(step, run_on_private_loop(result) if isinstance(result, Awaitable) else result)

    async def _call_async(
        self, step: Called[..., Any], name: str, inputs: Mapping[str, Any], config: Mapping[str, str] | None
    ) -> dict[str, Any]:
        result = self._call_function(step, name, inputs, config)
        return _as_outputs(step, await result if isinstance(result, Awaitable) else result)

    def _call_function(
        self, step: Called[..., Any], name: str, inputs: Mapping[str, Any], config: Mapping[str, str] | None
    ) -> Any:
        inner = copy.copy(self)
        inner.config, inner._outputs = config or NOTHING, NOTHING
        inner._key = inner._key_seed = self.key_for("call", name)
        inner.unmade_calls = None
        inner._charges = vars(self).setdefault("_charges", [])
        vars(inner).pop("_call_names", None)
        vars(inner).pop("_files", None)
        return step.function(**Signature(step.function).bind(inner, dict(inputs), ports_of(step)))

    def _find(self, kind: str, name: str, known: Mapping[str, T]) -> T:
        if name not in known:
            listed = ", ".join(map(repr, known)) or "none"
            raise LookupError(f"node {self.node!r} refers to no {kind} {name!r} (it has {listed})")
        return known[name]


def _as_outputs(step: Called[..., Any], result: Any) -> dict[str, Any]:
    if gives_outputs(step, result):
        return dict(result or {})
    return {RETURN: step.interface.returns.dump(result, "the result")}
