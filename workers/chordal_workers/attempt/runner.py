"""Calls a step or its probe, and reports how that ended."""

import asyncio
from collections.abc import Coroutine
from contextlib import ExitStack
from functools import cache, cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import msgspec

from chordal_shared.cache.environment import environment_fingerprint
from chordal_shared.errors import Failure
from chordal_shared.files import value as file_values
from chordal_shared.files.reference import MARK, FileError
from chordal_shared.model.attempt import Invocation, Report, Verdict
from chordal_shared.policy import check_node, load_policy
from chordal_shared.settings import Settings
from chordal_shared.steps.calls import ports_of
from chordal_shared.steps.definition import BadStep
from chordal_shared.steps.registry import Registry
from chordal_shared.steps.signature import Mismatch, Signature
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate
from chordal_shared.values import BadValue
from chordal_workers.attempt import children, failures
from chordal_workers.attempt.calling import Blocking, OnLoop
from chordal_workers.attempt.capture import CAPTURE
from chordal_workers.attempt.context import AttemptContext, Host
from chordal_workers.attempt.current import CURRENT, follow_threads
from chordal_workers.attempt.failures import Declined, Unusable
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.redaction import SECRETS
from chordal_workers.attempt.results import encode_outputs, safe_message
from chordal_workers.attempt.wear import Wear

if TYPE_CHECKING:
    from chordal_shared.steps.workspace import Workspace
    from chordal_workers.attempt.files import WorkerFiles

Caller = Blocking | OnLoop
_VERDICTS: dict[type, Verdict] = {
    Absent: "absent",
    Conflicting: "conflicting",
    Indeterminate: "indeterminate",
}
_DETAIL_LIMIT = 4_000
_encode = msgspec.json.Encoder().encode


class _PreparedStep:
    """A step, with all that can be worked out before its first attempt."""

    def __init__(self, registry: Registry, name: str) -> None:
        try:
            step = registry.get(name)
            if step is None:
                raise BadStep(registry.why_missing(name))
        except BadStep as error:
            raise Declined(Failure(failures.NO_SUCH_STEP, error.message, structural=True)) from None
        if step.preload:
            step.preload()
        self.name, self.step = name, step
        self.function, self.runs_on, self.probe_runs_on = step.function, step.runs_on(), step.runs_on(True)
        self.signature = Signature(step.function)
        self.probe = step.probe_function
        self.probe_signature = self.probe and Signature(self.probe, partial=True)

    def bind(self, context: AttemptContext) -> dict[str, Any]:
        invocation, who = context.invocation, "the probe of step"
        try:
            ports = ports_of(self.step) if context.is_call else invocation.node.inputs
            if self.probe_signature is not None:
                if invocation.probing:
                    return self.probe_signature.bind(context, invocation.inputs, ports)
                # A probe that does not fit must not come to light only when an effect is in doubt.
                self.probe_signature.bind(context, invocation.inputs, ports)
            elif invocation.probing:
                raise Mismatch("this worker's code has none")
            who = "step"
            return self.signature.bind(context, invocation.inputs, ports)
        except Mismatch as error:
            message = f"{who} {self.name!r} does not fit node {invocation.node.id!r}: {error}"
            raise Declined(Failure(failures.BAD_SIGNATURE, message, structural=True)) from None
        except BadValue as error:
            failure = Failure(failures.BAD_INPUT, safe_message(error), "invalid_input", structural=True)
            raise Declined(failure) from None


class AttemptRunner:
    """Performs attempts, many at once. What belongs to one of them is in its `AttemptContext`."""

    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry = registry
        self.settings = settings
        self.policy = load_policy(settings)
        self.wear = Wear(settings)
        self._blocking = Blocking(self.wear)
        self._on_loop = OnLoop(self._blocking, self.wear)
        self.interruption = self._blocking.gate
        self._prepare = cache(partial(_PreparedStep, registry))
        self._running: dict[int, AttemptContext] = {}
        file_values.opener_of_attempt = _files_of_attempt
        follow_threads()
        children.follow_children()
        children.follow_forks()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The loop of the async steps, which runs in a thread of its own from when it is first asked for."""
        return self._blocking.shared.loop

    @property
    def is_loop_waited_for(self) -> bool:
        """Whether some thread cannot go on until the loop does."""
        return bool(self._blocking.waiting_for_loop)

    @cached_property
    def files(self) -> "WorkerFiles":
        from chordal_workers.attempt.files import WorkerFiles

        return WorkerFiles(self.settings)

    def perform(self, invocation: Invocation, host: Host, caller: AttemptContext | None = None) -> Report:
        """Calls the step or its probe, and reports how that ended. `caller` is the maker of a `ctx.call`.

        It never raises for anything that a step does, and a probe always gives a verdict. A `committed`
        verdict whose outputs cannot be used has no `outputs`, and a `failure` that says why.
        """
        try:
            self._perform(self._blocking, invocation, host, caller).send(None)
        except StopIteration as end:
            report: Report = end.value
            return report
        raise AssertionError("a blocking attempt was suspended")

    def perform_async(
        self, invocation: Invocation, host: Host, caller: AttemptContext | None = None
    ) -> Coroutine[Any, Any, Report]:
        """As `perform`, for a task of `loop`, which it never blocks. Cancelling it interrupts the step."""
        return self._perform(self._on_loop, invocation, host, caller)

    def interrupt(self, invocation: Invocation) -> None:
        """Stops the attempt, if it still runs and can safely be stopped. Call it again until it has ended."""
        if context := self._running.get(id(invocation)):
            self._blocking.interrupt(context)

    def invocation_of(self, task: "asyncio.Future[Any]") -> Invocation | None:
        """The attempt whose own code the task runs."""
        attempt = self._blocking.shared.owners.get(task)
        return attempt.invocation if attempt else None

    @staticmethod
    def current_invocation() -> Invocation | None:
        return attempt.invocation if (attempt := CURRENT.get()) and not attempt.over else None

    def write_to_log(self, invocation: Invocation, line: str) -> None:
        """Adds a line to a running attempt's log."""
        if context := self._running.get(id(invocation)):
            CAPTURE.output.write(context, f"{line}\n".encode(errors="backslashreplace"))

    async def _perform(
        self, how: Caller, invocation: Invocation, host: Host, caller: AttemptContext | None
    ) -> Report:
        started = perf_counter()
        context = self._running[id(invocation)] = AttemptContext(self, invocation, host, caller)
        if caller is None:
            CAPTURE.begin(context)
        else:
            caller.open_calls.add(context)
        token = CURRENT.set(context)
        try:
            report = await self._attempt(how, context)
        except BaseException as error:
            report = _failed(context, error)
        CURRENT.reset(token)
        if context.has_children and context.may_stop and context.cancelled:
            await how.aside(context, partial(self._blocking.kill_children, context))
        log = CAPTURE.end(context)
        del self._running[id(invocation)]
        report.seconds = (now := perf_counter()) - started
        if context.made_calls and context.is_in_blocking_call:
            await how.aside(context, context.wait_for_open_call)
        if context.has_files:
            await how.aside(context, context.files.close)
        report.log = log
        context.add_to(report)
        for secret in context.secrets:
            SECRETS.release(secret)
        if caller is None:
            self.wear.note_attempt(invocation.node.impl, now)
        else:
            caller.open_calls.discard(context)
        return report

    async def _attempt(self, how: Caller, context: AttemptContext) -> Report:
        invocation = context.invocation
        node = invocation.node
        try:
            step = self._prepare(node.impl or "")
            if denial := check_node(node, invocation.graph, self.policy):
                raise Declined(denial)
            if not invocation.is_flat and MARK in _encode(invocation.inputs):
                arguments = await how.aside(context, partial(_bind_with_files, step, context))
            else:
                arguments = step.bind(context)
        except Declined:
            raise
        except Exception as error:
            # A model's validator, say. The step itself has not started.
            raise Declined(failures.explain(error)[1]) from None
        if node.environment and not invocation.probing:
            context.own_facts["environment"] = environment_fingerprint(node.environment)
        is_bare = not (node.resources or node.artifacts or invocation.contract.guarded)
        run = _run if is_bare else _run_with_resources
        if not node.cache or invocation.probing:
            return await run(how, step, context, arguments)
        from chordal_workers.attempt.caching import CachedAttempt

        cached = CachedAttempt(context, self.registry)
        if (report := await how.aside(context, cached.look_up)) is None:
            report = await run(how, step, context, arguments)
            await how.aside(context, partial(cached.keep, report))
        return report


async def _run_with_resources(
    how: Caller, step: _PreparedStep, context: AttemptContext, arguments: dict[str, Any]
) -> Report:
    invocation = context.invocation
    node, resources = invocation.node, invocation.graph.resources
    with ExitStack() as cleanup:
        if invocation.contract.guarded and context.lock_fd is not None:
            cleanup.enter_context(children.children_inherit(context.lock_fd))
        if any(resources[name].credential_store not in (None, "env") for _, name in node.resources):
            await how.aside(context, context.resolve_resources)
        elif node.resources:
            context.resolve_resources()
        if node.artifacts:
            await how.aside(context, partial(context.open_artifacts, cleanup))
        report = await _run(how, step, context, arguments)
        if node.artifacts and not invocation.probing:
            await how.aside(context, context.record_artifacts)
        return report


async def _run(
    how: Caller, step: _PreparedStep, context: AttemptContext, arguments: dict[str, Any]
) -> Report:
    probing = context.invocation.probing
    function, runs_on = (step.probe, step.probe_runs_on) if probing else (step.function, step.runs_on)
    assert function is not None
    if (runs_on == "loop" or context.invocation.contract.guarded) and context.has_files:
        await how.aside(context, partial(_fetch_inputs, step, context))
    if context.interrupted:
        raise Interrupted
    try:
        result = await how.call(context, function, arguments, runs_on)
    except Interrupted:
        context.interrupted = True
        raise
    except BaseException as error:
        # Whatever an interrupted step raises, it cannot know that it did nothing.
        if context.interrupted:
            raise Interrupted().with_traceback(error.__traceback__) from None
        raise
    if context.unmade_calls:
        await how.aside(context, context.make_unmade_calls)
    if probing and not isinstance(result, Committed):
        return _other_verdict(result, context)
    given = result.outputs if probing else result
    outputs = encode_outputs(given, step.step, context.outputs, context.secrets, is_call=context.is_call)
    if context.has_files or MARK in b"".join(outputs.values()):
        try:
            outputs = await how.aside(context, partial(context.files.keep_outputs, outputs, result))
        except FileError as error:
            raise Unusable(error.failure) from None
    return Report("committed" if probing else "returned", outputs)


def _other_verdict(result: Any, context: AttemptContext) -> Report:
    if type(result) not in _VERDICTS:
        kind = type(result).__name__
        raise TypeError(f"a probe returns Committed, Absent, Conflicting or Indeterminate, not {kind}")
    if result.detail:
        context.own_facts["detail"] = SECRETS.clean(str(result.detail), _DETAIL_LIMIT)
    return Report(_VERDICTS[type(result)])


def _bind_with_files(step: _PreparedStep, context: AttemptContext) -> dict[str, Any]:
    context.files.expect(context.invocation.inputs)
    arguments: dict[str, Any] = context.files.restore(step.bind(context))
    return arguments


def _fetch_inputs(step: _PreparedStep, context: AttemptContext) -> None:
    """Most steps fetch a file when they use it. That would block the loop, or leave an effect in doubt."""
    try:
        if not context.invocation.probing or step.probe_runs_on == "loop":
            context.files.fetch_all(context.invocation.inputs)
    except FileError as error:
        if not context.invocation.probing:  # A probe may not need a file that has gone.
            raise Declined(error.failure) from None


def _files_of_attempt() -> "Workspace | None":
    attempt = CURRENT.get()
    return attempt.files if isinstance(attempt, AttemptContext) else None


def _failed(context: AttemptContext, error: BaseException) -> Report:
    ending, failure = failures.explain(error)
    if not context.invocation.probing:
        return Report(ending, failure=failure)
    context.own_facts["detail"] = failure.message
    return Report("committed" if ending == "unusable" else "indeterminate", failure=failure)
