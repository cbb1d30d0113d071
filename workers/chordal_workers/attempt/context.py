"""The context that a step gets on a worker."""

import asyncio
import contextvars
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from chordal.rules.attempts.calls import Request
from chordal_shared.errors import Failure, Fault, StepError
from chordal_shared.files.reference import MARK, FileError
from chordal_shared.model.attempt import Invocation, Report
from chordal_shared.model.facts import NOTES
from chordal_shared.model.operation_id import is_call
from chordal_shared.model.plan import Node
from chordal_shared.policy import Policy, downgrades
from chordal_shared.settings import Settings
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_shared.steps.calls import Call, Called
from chordal_shared.steps.context import Context
from chordal_shared.steps.error_classes import classify
from chordal_shared.steps.registry import Registry
from chordal_shared.steps.resources import ResolvedResource
from chordal_shared.steps.signature import Mismatch
from chordal_shared.values import BadValue, encode, to_json
from chordal_workers.attempt import capture, failures
from chordal_workers.attempt.credentials import resolve_credential
from chordal_workers.attempt.current import Attempt, run_for
from chordal_workers.attempt.failures import Declined, Ended, Unusable
from chordal_workers.attempt.interruption import Interrupted, InterruptionGate
from chordal_workers.attempt.redaction import SECRETS, Secret
from chordal_workers.attempt.results import safe_message

if TYPE_CHECKING:
    from chordal_shared.steps.artifacts import ArtifactHandle
    from chordal_shared.steps.workspace import Workspace
    from chordal_workers.attempt.files import WorkerFiles

_MOST_NOTED_BYTES = 1024 * 1024
_LEFT_OUT = "[left out]"
_stopping = Lock()


class Host(Protocol):
    """What one attempt needs from the slot that runs it."""

    lock_fd: int | None
    """The lock that shows the attempt to be alive. Child processes inherit it."""

    def cancelled(self) -> bool: ...

    def call(self, caller: "AttemptContext", request: Request) -> dict[str, Any]:
        """Makes a `ctx.call`. Raises `StepError` if it did nothing, and `EffectUnknown` if nobody knows."""

    async def call_async(
        self, caller: "AttemptContext", request: Request, is_withdrawn: Callable[[], bool]
    ) -> dict[str, Any]:
        """As `call`, in a task of the loop that nothing cancels. An attempt may have several at once.

        One that is withdrawn while it waits its turn is not made.
        """

    def about_to_commit(self) -> None:
        """Raises `StepError` if the attempt has been given up."""


class _Runner(Protocol):
    registry: Registry
    settings: Settings
    policy: Policy
    interruption: InterruptionGate

    @property
    def loop(self) -> asyncio.AbstractEventLoop: ...

    @property
    def files(self) -> "WorkerFiles": ...


class AttemptContext(Context, Attempt):
    """All that the worker keeps for one attempt. Beyond `Context`, it is for the built-in steps."""

    made_calls = False
    used_key = False
    """Whether it, or a call under it, asked for the idempotency key of a step with no guarded effect."""
    knows_position = False
    """Whether the step has asked where in the workflow it is, so that its result may depend on that."""

    interrupted_at = 0.0
    task: "asyncio.Task[Any] | None" = None
    """The task that is waiting for the step, and that an interruption cancels."""
    call_tasks: "set[asyncio.Task[Any]] | frozenset[asyncio.Task[Any]]" = frozenset()
    _stops: tuple[Callable[[], object], ...] = ()

    def __init__(
        self, runner: _Runner, invocation: Invocation, host: Host, caller: "AttemptContext | None"
    ) -> None:
        self._runner, self.invocation, self._host, self._caller = runner, invocation, host, caller
        self._key_seed = invocation.key_seed
        self.run_id = invocation.run_id
        self.node = (node := invocation.node).id
        self.attempt = invocation.attempt
        self.fence = invocation.fence
        self.config = MappingProxyType(node.config)
        self.secrets: list[Secret] = []
        self.own_facts: dict[str, Any] = {}
        """What the worker found out. `note` is the step's, and cannot reach these."""
        self.is_built_in = (node.impl or "").startswith(BUILTIN_PREFIX)
        self.is_call = caller is not None or is_call(invocation.operation)
        """Whether `ctx.call` asked for it. The probe or the resend of a call has no caller."""
        self.open_calls: set[AttemptContext] = set()
        self.holds_loop: bool = caller is not None and caller.holds_loop
        """Whether the event loop is blocked until it ends, by a call that was not awaited."""
        self._one_call_at_a_time = Lock()

    @property
    def operation(self) -> str:  # type: ignore[override]
        self.knows_position = True
        return self.invocation.operation

    @property
    def iteration_path(self) -> tuple[Any, ...]:  # type: ignore[override]
        self.knows_position = True
        return self.invocation.iteration

    @property
    def idempotency_key(self) -> str:
        if self.invocation.shares_key and not self.is_built_in:
            raise StepError(
                f"{self.invocation.operation} would send the idempotency key of an earlier call with "
                "another request, and could be taken for a repeat of it; give each call its own name",
                error_class="invalid_input",
                code="CH-4113",
            )
        self._note_key()
        return super().idempotency_key

    def key_for(self, *parts: object) -> str:
        self._note_key()
        return super().key_for(*parts)

    def _note_key(self) -> None:
        """A built-in step always asks for the key, and its contract says what it makes of it."""
        if not (self.plan_node.type == "transform" or self.is_built_in or self.invocation.contract.guarded):
            context: AttemptContext | None = self
            while context is not None:
                context.used_key, context = True, context._caller

    @property
    def outputs(self) -> Mapping[str, str | None]:
        return {port.name: port.type for port in self.invocation.node.outputs}

    @property
    def plan_node(self) -> Node:
        return self.invocation.node

    @property
    def json_inputs(self) -> dict[str, Any]:
        return self.invocation.inputs

    @property
    def settings(self) -> Settings:
        return self._runner.settings

    def _new_workspace(self) -> "Workspace":
        return self._runner.files.new_workspace()

    @property
    def cancelled(self) -> bool:
        return self.over or self.interrupted or self._host.cancelled()

    @property
    def may_resend(self) -> bool:
        return self.invocation.contract.repeatable and not self.invocation.contract.guarded

    @contextmanager
    def stopped_by(self, stop: Callable[[], object]) -> Iterator[None]:
        self._stops += (stop,)
        try:
            if self.interrupted:
                raise Interrupted
            yield
        finally:
            # Under the lock, so that a connection is not shut once it has gone to another attempt.
            with _stopping:
                self._stops = tuple(each for each in self._stops if each is not stop)

    def stop_waiting(self) -> None:
        with _stopping:
            for stop in self._stops:
                with suppress(Exception):
                    stop()

    @property
    def lock_fd(self) -> int | None:
        return self._host.lock_fd

    @property
    def reached_commit(self) -> bool:
        """For a probe: False if no attempt in doubt got past `about_to_commit`, and none still can."""
        return self.invocation.reached_commit

    def about_to_commit(self) -> None:
        """Records durably that the next thing may be the effect. Raises `StepError` if it must not be."""
        with self._runner.interruption.shielded(self):
            run_for(None, self._host.about_to_commit)

    def _read_call(self, step: Called[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        try:
            return super()._read_call(step, args, kwargs)
        except (Mismatch, BadValue) as error:
            message = (
                f"a call of {step.name!r}: {safe_message(error) if isinstance(error, BadValue) else error}"
            )
            raise StepError(message, error_class="invalid_input", code=failures.BAD_INPUT) from None

    def _call(
        self, step: Called[..., Any], name: str, inputs: Mapping[str, Any], config: Mapping[str, str] | None
    ) -> dict[str, Any]:
        request = self._with_files_kept(self._request(step, name, inputs, config))
        # One at a time, also from a step's threads, so that a crash leaves one call in doubt.
        with self._one_call_at_a_time, self._runner.interruption.shielded(self):
            self._refuse_late_call(name)
            return run_for(None, self._host.call, self, request)

    async def _call_async(
        self, step: Called[..., Any], name: str, inputs: Mapping[str, Any], config: Mapping[str, str] | None
    ) -> dict[str, Any]:
        if asyncio.get_running_loop() is not self._runner.loop:
            return await asyncio.to_thread(self._call, step, name, inputs, config)
        request = self._request(step, name, inputs, config)
        request = request._replace(is_concurrent=asyncio.current_task() is not self.task)
        if MARK in msgspec.json.encode(request.inputs):
            request = await asyncio.to_thread(self._with_files_kept, request)
        self._refuse_late_call(name)

        async def make() -> dict[str, Any] | BaseException:
            try:
                return await self._host.call_async(self, request, awaited.cancelled)
            except BaseException as error:
                return asyncio.CancelledError() if isinstance(error, Interrupted) else error

        # In a task of its own, so that cancelling the caller cannot leave the call half recorded.
        tasks = self.call_tasks = self.call_tasks if isinstance(self.call_tasks, set) else set()
        tasks.add(task := run_for(None, lambda: asyncio.Task(make(), context=contextvars.copy_context())))
        task.add_done_callback(tasks.discard)
        awaited: asyncio.Future[dict[str, Any] | BaseException] = asyncio.shield(task)
        if isinstance(outcome := await awaited, BaseException):
            raise outcome
        if MARK in msgspec.json.encode(outcome):
            await asyncio.to_thread(self.files.fetch_all, outcome)
        return outcome

    def _with_files_kept(self, request: Request) -> Request:
        """The request is recorded, so its files must outlast the attempt."""
        if MARK not in msgspec.json.encode(request.inputs):
            return request
        try:
            return request._replace(inputs=self.files.settle(request.inputs))
        except FileError as error:
            failure = error.failure
            raise StepError(failure.message, error_class=failure.error_class, code=failure.code) from None

    def _refuse_late_call(self, name: str) -> None:
        if self.over:
            raise StepError(f"call {name!r} comes after the attempt of node {self.node!r} has ended")

    def _request(
        self, step: Called[..., Any], name: str, inputs: Mapping[str, Any], config: Mapping[str, str] | None
    ) -> Request:
        registry, self.made_calls = self._runner.registry, True
        if registry.get(step.name) is None:
            raise StepError(registry.why_missing(step.name), code=failures.NO_SUCH_STEP)
        try:
            request = to_json({"name": name, "inputs": inputs}, None, place=f"call {name!r} ")
            settings = to_json(config or {}, "map<string,string>", place=f"call {name!r} config")
        except BadValue as error:
            message = safe_message(error)
            raise StepError(message, error_class="invalid_input", code=failures.BAD_INPUT) from None
        if SECRETS.known and (secret := SECRETS.find(encode([request, settings]).decode(), self.secrets)):
            raise StepError(
                f"call {name!r} holds the credential {secret.ref!r}, and a call's inputs are recorded; "
                "let the called step take it from the node's resource",
                error_class="invalid_input",
                code=failures.CREDENTIAL_IN_DATA,
            )
        return Request(name, step.name, settings, request["inputs"], self._names.series_of(name))

    @property
    def is_in_blocking_call(self) -> bool:
        return self._one_call_at_a_time.locked()

    def wait_for_open_call(self) -> None:
        """Waits until a thread that the step left behind is not in the middle of a call."""
        with self._one_call_at_a_time:
            pass

    def resolve_resources(self) -> None:
        self.resources = {role: self._resolve(name) for role, name in self.invocation.node.resources}
        if self.secrets:
            capture.mask_log_records()

    def _resolve(self, name: str) -> ResolvedResource:
        declared = self.invocation.graph.resources[name]
        credential = None
        if (ref := declared.credential_ref) is not None:
            credential = resolve_credential(declared, ref, self.settings, self._runner.policy)
            self.secrets.append(SECRETS.add(ref, credential))
        return ResolvedResource(
            id=declared.id,
            type=declared.type,
            name=declared.name,
            provider=declared.provider,
            uri=declared.uri,
            properties=MappingProxyType(declared.properties),
            credential=credential,
        )

    def open_artifacts(self, cleanup: ExitStack) -> None:
        """Sets `artifacts`, and checks each input that has a digest. A probe may find one changed."""
        from chordal_shared.steps.artifacts import ArtifactHandle

        node, graph = self.invocation.node, self.invocation.graph
        self.artifacts = artifacts = dict[str, ArtifactHandle]()
        for name, direction in node.artifacts:
            both = name in artifacts and artifacts[name].direction != direction
            declared = msgspec.structs.asdict(graph.artifacts[name])
            declared["properties"] = dict(declared["properties"])
            artifacts[name] = ArtifactHandle(**declared, direction="inout" if both else direction)
        for warning in downgrades(node, graph):
            self.log.warning(warning)
        for artifact in artifacts.values():
            cleanup.callback(self._close, artifact)
            if self.invocation.probing:
                artifact.digest = artifact.digest if artifact.direction != "inout" else None
            elif artifact.digest and artifact.uri and artifact.direction != "out":
                self.fetch(artifact)

    def fetch(self, artifact: "ArtifactHandle") -> Path:
        """Returns its checked copy. Use it before anything is done: a failure declines the attempt."""
        with _reading(artifact, Declined):
            return artifact.path

    def record_artifacts(self) -> None:
        for artifact in self.artifacts.values():
            with _reading(artifact, Unusable):
                artifact.record_result()

    def add_to(self, report: Report) -> None:
        """Gives the report what the attempt has charged and noted, and whether it used its key."""
        report.keyed = self.used_key
        if self._charges:
            report.charges = self.charges
        if self._notes or self.own_facts:
            report.facts = self.all_facts()

    def all_facts(self) -> dict[str, Any]:
        """The detail of the attempt's `facts` event, with credentials masked.

        What a built-in step notes, such as its target, counts among Chordal's facts.
        """
        notes, own = _within_limit(self.facts or {}), _encodable(self.own_facts)
        if notes and not self.is_built_in:
            return {**SECRETS.mask_json(own), NOTES: SECRETS.mask_json(notes)}
        facts: dict[str, Any] = SECRETS.mask_json({**notes, **own})
        return facts

    def _close(self, artifact: "ArtifactHandle") -> None:
        artifact.close()
        if artifact.records:
            self.own_facts.setdefault("artifacts", []).extend(artifact.records)


def _within_limit(notes: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the notes that do not fit. Refusing one would fail a step that may have had its effect."""
    kept, room = {}, _MOST_NOTED_BYTES
    for name, note in notes.items():
        if (size := len(msgspec.json.encode({name: note}))) <= room:
            kept[name], room = note, room - size
    if left_out := [name[:100] for name in notes if name not in kept]:
        kept[_LEFT_OUT] = f"past the limit of {_MOST_NOTED_BYTES:,} bytes: {', '.join(left_out[:20])}"
    return kept


def _encodable(fact: Any) -> Any:
    """Escapes what is not valid text, as a file's name need not be."""
    if isinstance(fact, dict):
        return {_encodable(name): _encodable(value) for name, value in fact.items()}
    if isinstance(fact, list | tuple):
        return [_encodable(item) for item in fact]
    return fact.encode(errors="backslashreplace").decode() if isinstance(fact, str) else fact


@contextmanager
def _reading(artifact: "ArtifactHandle", ended: type[Ended]) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise ended(fault.failure) from None
    except Exception as error:
        message = f"artifact {artifact.id!r} at {artifact.uri} could not be read: {error!r}"
        raise ended(Failure(failures.ARTIFACT_UNREADABLE, message, classify(error))) from None
