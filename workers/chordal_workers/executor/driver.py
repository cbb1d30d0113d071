"""Joins an executor to real steps. Workers and the crash kit share it."""

from collections.abc import Callable
from typing import Any

from chordal.engine.engine import Engine
from chordal.engine.executor import Executor, RunningAttempt, Send
from chordal.rules.attempts.calls import Request
from chordal_shared import values
from chordal_shared.errors import EffectUnknown, StepError
from chordal_shared.model.attempt import Report
from chordal_shared.steps.registry import Registry
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.runner import AttemptRunner
from chordal_workers.executor.catalog import StepCatalog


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
        self.executor = Executor(engine, StepCatalog(registry), clock, queues)
        self.runner = AttemptRunner(registry, engine.ledger.settings)
        self.send, self.lock_fd = send, lock_fd

    def perform(self, attempt: RunningAttempt, caller: AttemptContext | None = None) -> Report:
        """Calls the step or its probe, and tells the executor how that ended."""
        report = self.runner.perform(attempt.claim.invocation, _AttemptHost(self, attempt), caller)
        self.send(self.executor.attempt_ended, attempt, report)
        return report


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
