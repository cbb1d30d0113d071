"""Calls a step or its probe, and reports how that ended."""

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Any

from chordal_shared.cache.environment import environment_fingerprint
from chordal_shared.errors import Failure
from chordal_shared.model.attempt import Invocation, Report, Verdict
from chordal_shared.policy import check_node, load_policy
from chordal_shared.settings import Settings
from chordal_shared.steps.calls import ports_of
from chordal_shared.steps.definition import BadStep
from chordal_shared.steps.registry import Registry
from chordal_shared.steps.signature import Mismatch, Signature
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate
from chordal_shared.values import BadValue
from chordal_workers.attempt import capture, failures
from chordal_workers.attempt.child_locks import children_inherit
from chordal_workers.attempt.context import AttemptContext, Host
from chordal_workers.attempt.failures import Declined
from chordal_workers.attempt.interruption import InterruptionGate
from chordal_workers.attempt.redaction import SECRETS
from chordal_workers.attempt.results import encode_outputs, safe_message

if TYPE_CHECKING:
    from chordal_workers.attempt.coroutines import EventLoop

_VERDICTS: dict[type, Verdict] = {
    Absent: "absent",
    Conflicting: "conflicting",
    Indeterminate: "indeterminate",
}
_DETAIL_LIMIT = 4_000


class _PreparedStep:
    """A step, with all that can be worked out before its first attempt."""

    def __init__(self, registry: Registry, name: str) -> None:
        try:
            step = registry.get(name)
            if step is None:
                raise BadStep(registry.why_missing(name))
        except BadStep as error:
            raise Declined(Failure(failures.NO_SUCH_STEP, error.message, structural=True)) from None
        self.name, self.step = name, step
        self.function = step.function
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
    """Performs attempts. It keeps what they share; what belongs to one is in its `AttemptContext`."""

    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry = registry
        self.settings = settings
        self.policy = load_policy(settings)
        self.interruption = InterruptionGate()
        self._prepare = cache(partial(_PreparedStep, registry))

    def perform(self, invocation: Invocation, host: Host, caller: AttemptContext | None = None) -> Report:
        """Calls the step or its probe, and reports how that ended. `caller` is the maker of a `ctx.call`.

        It never raises for anything that a step does, and a probe always gives a verdict. A `committed`
        verdict whose outputs cannot be used has no `outputs`, and a `failure` that says why.
        """
        started = perf_counter()
        context = AttemptContext(self, invocation, host, caller)
        if caller is None:
            self.interruption.thread = get_ident()
        token = capture.begin(context.output)
        try:
            report = self._attempt(context)
        except BaseException as error:
            report = _failed(context, error)
        finally:
            context.over = True
            capture.end(context.output, token)
        report.seconds = perf_counter() - started
        if context.made_calls:
            context.wait_for_open_call()
        report.log, report.keyed = context.output.text(), context.used_key
        if context.facts or context.own_facts:
            report.facts = context.all_facts()
        return report

    def _attempt(self, context: AttemptContext) -> Report:
        invocation = context.invocation
        node = invocation.node
        try:
            step = self._prepare(node.impl or "")
            if denial := check_node(node, invocation.graph, self.policy):
                raise Declined(denial)
            arguments = step.bind(context)
        except Declined:
            raise
        except Exception as error:
            # A model's validator, say. The step itself has not started.
            raise Declined(failures.explain(error)[1]) from None
        if node.environment and not invocation.probing:
            context.own_facts["environment"] = environment_fingerprint(node.environment)
        if node.cache and not invocation.probing:
            from chordal_workers.attempt.caching import through_cache

            return through_cache(context, self.registry, partial(self._start, step, context, arguments))
        return self._start(step, context, arguments)

    def _start(self, step: _PreparedStep, context: AttemptContext, arguments: dict[str, Any]) -> Report:
        invocation = context.invocation
        node = invocation.node
        lock_fd = context.lock_fd if invocation.contract.guarded else None
        if lock_fd is None and not node.resources and not node.artifacts:
            return self._run(step, context, arguments)
        with ExitStack() as cleanup:
            if lock_fd is not None:
                cleanup.enter_context(children_inherit(lock_fd))
            context.resolve_resources(cleanup)
            if node.artifacts:
                context.open_artifacts(cleanup)
            report = self._run(step, context, arguments)
            if not invocation.probing:
                context.record_artifacts()
            return report

    def _run(self, step: _PreparedStep, context: AttemptContext, arguments: dict[str, Any]) -> Report:
        if not context.invocation.probing:
            return Report("returned", _outputs(self._invoke(step.function, arguments), step, context))
        assert step.probe is not None
        verdict = self._invoke(step.probe, arguments)
        if isinstance(verdict, Committed):
            return Report("committed", _outputs(verdict.outputs, step, context))
        if type(verdict) not in _VERDICTS:
            kind = type(verdict).__name__
            raise TypeError(f"a probe returns Committed, Absent, Conflicting or Indeterminate, not {kind}")
        if verdict.detail:
            context.own_facts["detail"] = SECRETS.clean(str(verdict.detail), _DETAIL_LIMIT)
        return Report(_VERDICTS[type(verdict)])

    def _invoke(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        process = os.getpid()
        try:
            try:
                self.interruption.allow(True)
                result = function(**arguments)
                if result is not None and type(result) is not dict and isinstance(result, Awaitable):
                    result = self._loop.run(result)
            finally:
                self.interruption.allow(False)
        except BaseException as error:
            self.interruption.allow(False)  # The signal may have landed on the line above.
            if os.getpid() != process:
                os._exit(0 if isinstance(error, SystemExit) and not error.code else 1)
            raise
        if os.getpid() != process:
            os._exit(0)  # The step forked. Its child must not go on to report, or to take other work.
        return result

    @cached_property
    def _loop(self) -> "EventLoop":
        with self.interruption.shielded():
            from chordal_workers.attempt.coroutines import EventLoop

            return EventLoop()


def _outputs(result: Any, step: _PreparedStep, context: AttemptContext) -> dict[str, bytes]:
    return encode_outputs(result, step.step, context.outputs, context.secrets, is_call=context.is_call)


def _failed(context: AttemptContext, error: BaseException) -> Report:
    ending, failure = failures.explain(error)
    if not context.invocation.probing:
        return Report(ending, failure=failure)
    context.own_facts["detail"] = failure.message
    return Report("committed" if ending == "unusable" else "indeterminate", failure=failure)
