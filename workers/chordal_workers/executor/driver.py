"""Joins an executor to real steps. Workers and the crash kit share it."""

import logging
from collections.abc import Callable
from typing import Any

from chordal.engine.engine import Engine
from chordal.engine.executor import Executor, RunningAttempt, Send
from chordal.rules.attempts.calls import Request
from chordal.rules.attempts.claims import StepTerms
from chordal_shared import identities, values
from chordal_shared.errors import ChordalError, EffectUnknown, Fault, StepError
from chordal_shared.model.attempt import Invocation, Report
from chordal_shared.model.plan import Node
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_shared.steps.definition import BadStep
from chordal_shared.steps.registry import Registry
from chordal_shared.steps.targets import target_of
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.runner import AttemptRunner

log = logging.getLogger("chordal.worker")


class AttemptDriver:
    """Makes an executor for a registry's steps, and performs the attempts that it starts."""

    def __init__(
        self,
        engine: Engine,
        registry: Registry,
        clock: Callable[[], float],
        send: Send,
        queues: tuple[str, ...] = (),
        lock_fd: int | None = None,
    ) -> None:
        engine.traits.registry = registry
        self.executor = Executor(engine, _StepCatalog(registry), clock, queues)
        self.runner = AttemptRunner(registry, engine.ledger.settings)
        self.send, self.lock_fd = send, lock_fd

    def perform(self, attempt: RunningAttempt, caller: AttemptContext | None = None) -> Report:
        """Calls the step or its probe, and tells the executor how that ended."""
        report = self.runner.perform(attempt.claim.invocation, _AttemptHost(self, attempt), caller)
        self.send(self.executor.attempt_ended, attempt, report)
        return report


class _StepCatalog:
    """Tells the rules what a registry's steps promise."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._reported: set[str | None] = set()

    def terms(self, node: Node) -> StepTerms | None:
        try:
            step = self._registry.get(node.impl or "")
        except BadStep as error:
            if node.impl not in self._reported:
                self._reported.add(node.impl)
                log.error("%s", error.message)
            return None  # Another worker may have what it takes to import it.
        if step is None:
            return None
        try:
            return StepTerms(step.contract_for(node.config).under(node), step.code_digest)
        except (StepError, ChordalError) as error:
            raise Fault(error.code, error.message) from None
        except Exception as error:
            raise Fault("CH-4114", f"the config does not suit step {step.name!r}: {error}") from None

    def target(self, invocation: Invocation) -> str | None:
        node = invocation.node
        if (node.impl or "").startswith(BUILTIN_PREFIX):
            key = identities.idempotency_key(invocation.key_seed)
            return target_of(node, invocation.graph, invocation.inputs, key)
        return node.resources[0][1] if node.resources else None


class _AttemptHost:
    """Turns what one attempt asks of its slot into events that name the attempt."""

    def __init__(self, driver: AttemptDriver, attempt: RunningAttempt) -> None:
        self._driver, self._attempt, self.lock_fd = driver, attempt, driver.lock_fd

    def cancelled(self) -> bool:
        step = self._attempt.step
        return step.cancelled or self._driver.executor.clock() > step.deadline

    def call(self, caller: AttemptContext, request: Request) -> dict[str, Any]:
        driver = self._driver
        answer = driver.send(driver.executor.call_requested, self._attempt, request)
        if isinstance(answer, RunningAttempt):
            return _outputs_of(driver.perform(answer, caller), request.name)
        return answer

    def about_to_commit(self) -> None:
        self._driver.send(self._driver.executor.about_to_commit, self._attempt)


def _outputs_of(report: Report, name: str) -> dict[str, Any]:
    """What `ctx.call` returns or raises for the report of its call."""
    failure = report.failure
    if report.ending == "returned":
        return {port: values.decode(text) for port, text in (report.outputs or {}).items()}
    if report.ending == "interrupted" or failure is None:
        raise Interrupted
    if report.ending == "declined":
        raise StepError(
            failure.message,
            error_class=failure.error_class,
            code=failure.code,
            retry_after=failure.retry_after,
        )
    raise EffectUnknown(f"call {name!r}: {failure.message}", failure.error_class, failure.retry_after)
