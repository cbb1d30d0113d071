"""Joins an executor to real steps. Workers and the crash kit share it."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from chordal.engine.engine import Engine
from chordal.engine.executor import Executor
from chordal.engine.questions import AboutToCommit, CallEnded, OpenCall, Question
from chordal.engine.running import RunningAttempt
from chordal.rules.attempts.calls import Request
from chordal.rules.attempts.claims import StepTerms
from chordal.rules.effects.call_errors import error_for
from chordal_shared import identities, values
from chordal_shared.errors import ChordalError, Fault, StepError
from chordal_shared.model.attempt import Invocation, Report
from chordal_shared.model.plan import Node
from chordal_shared.steps.builtin import BUILTIN_PREFIX
from chordal_shared.steps.definition import BadStep
from chordal_shared.steps.registry import Registry
from chordal_shared.steps.targets import target_of
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.interruption import Interrupted
from chordal_workers.attempt.runner import AttemptRunner
from chordal_workers.attempt.slot_cache import SlotCache

log = logging.getLogger("chordal.worker")

_PATIENCE, _ASK_AGAIN_AFTER = 10.0, 0.05

Ask = Callable[[Callable[[], None]], None]
"""Gives the executor an event that asks a question, from any thread, and sees to it that a turn follows."""


class AttemptDriver:
    """Makes an executor for a registry's steps, and performs the attempts that it starts.

    Without `overlap`, the executor takes every step for a plain one.
    """

    def __init__(
        self,
        engine: Engine,
        registry: Registry,
        clock: Callable[[], float],
        ask: Ask,
        queues: tuple[str, ...] = (),
        lock_fd: int | None = None,
        *,
        overlap: bool = True,
    ) -> None:
        engine.traits.registry = registry
        self.executor = Executor(engine, _StepCatalog(registry, overlap), clock, queues)
        self.executor.holdings.cache = SlotCache(engine.ledger, registry, queues)
        self.runner = AttemptRunner(registry, engine.ledger.settings)
        self.ask, self.lock_fd = ask, lock_fd

    def perform(self, attempt: RunningAttempt, caller: AttemptContext | None = None) -> Report:
        """Calls the step or its probe in this thread."""
        return self.runner.perform(attempt.claim.invocation, _AttemptHost(self, attempt), caller)

    def start(self, attempt: RunningAttempt) -> "asyncio.Task[Report]":
        """Starts a step or a probe that overlaps. Call it in the event loop's thread."""
        performing = self.runner.perform_async(attempt.claim.invocation, _AttemptHost(self, attempt))
        return asyncio.Task(performing)

    def deliver_answers(self) -> None:
        """Wakes the attempts whose questions have been answered. Call it after each event."""
        answered, self.executor.calls.answered = self.executor.calls.answered, []
        for question in answered:
            if question.then:
                question.then()


class _StepCatalog:
    """Tells the rules what a registry's steps promise."""

    def __init__(self, registry: Registry, overlap: bool) -> None:
        self._registry, self._overlap = registry, overlap
        self._reported: set[str | None] = set()
        self._without_config: dict[tuple[str | None, bool], StepTerms] = {}

    def terms(self, node: Node) -> StepTerms | None:
        if node.config:
            return self._work_out(node)
        terms = self._without_config.get(key := (node.impl, node.idempotent))
        if terms is None and (terms := self._work_out(node)):
            self._without_config[key] = terms
        return terms

    def target(self, invocation: Invocation) -> str | None:
        node = invocation.node
        if (node.impl or "").startswith(BUILTIN_PREFIX):
            key = identities.idempotency_key(invocation.key_seed)
            return target_of(node, invocation.graph, invocation.inputs, key)
        return node.resources[0][1] if node.resources else None

    def _work_out(self, node: Node) -> StepTerms | None:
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
            contract = step.contract_for(node.config).under(node)
        except (StepError, ChordalError) as error:
            raise Fault(error.code, error.message) from None
        except Exception as error:
            raise Fault("CH-4114", f"the config does not suit step {step.name!r}: {error}") from None
        overlaps, probe_overlaps = (
            self._overlap and step.runs_on(probing) != "main" for probing in (False, True)
        )
        return StepTerms(contract, step.code_digest, overlaps, probe_overlaps)


class _AttemptHost:
    """Turns what one attempt asks of its slot into events that name the attempt."""

    __slots__ = ("_attempt", "_driver", "_patient_until", "lock_fd")

    def __init__(self, driver: AttemptDriver, attempt: RunningAttempt) -> None:
        self._driver, self._attempt, self.lock_fd = driver, attempt, driver.lock_fd
        self._patient_until = math.inf

    def cancelled(self) -> bool:
        step = self._attempt.step
        return step.cancelled or self._driver.executor.clock() > step.deadline

    def call(self, caller: AttemptContext, request: Request) -> dict[str, Any]:
        driver, attempt = self._driver, self._attempt
        call = self._wait_for(OpenCall(attempt.chain, request), driver.executor.asked, attempt)
        if not isinstance(call, RunningAttempt):
            return dict(call)
        report = driver.perform(call, caller)
        self._wait_for(CallEnded(), driver.executor.call_ended, call, report)
        return _outputs_of(report, request.name)

    async def call_async(
        self, caller: AttemptContext, request: Request, is_withdrawn: Callable[[], bool]
    ) -> dict[str, Any]:
        driver, call = self._driver, await self._open(request, is_withdrawn)
        if not isinstance(call, RunningAttempt):
            return dict(call)
        report = await driver.runner.perform_async(call.claim.invocation, _AttemptHost(driver, call), caller)
        await self._await(CallEnded(), driver.executor.call_ended, call, report)
        return _outputs_of(report, request.name)

    async def _open(self, request: Request, is_withdrawn: Callable[[], bool]) -> Any:
        """A new call gives the attempt's other tasks a while to ask for those that are on record."""
        attempt, executor = self._attempt, self._driver.executor
        while not is_withdrawn():
            question = OpenCall(attempt.chain, request, is_withdrawn)
            question.may_come_back = request.is_concurrent and time.monotonic() < self._patient_until
            if (answer := await self._await(question, executor.asked, attempt)) is not None:
                return answer
            patience = min(_PATIENCE, (attempt.step.deadline - executor.clock()) / 4)
            self._patient_until = min(self._patient_until, time.monotonic() + patience)
            await asyncio.sleep(_ASK_AGAIN_AFTER)
        raise asyncio.CancelledError

    def about_to_commit(self) -> None:
        self._wait_for(AboutToCommit(self._attempt.claim), self._driver.executor.asked, self._attempt)

    def _wait_for(self, question: Question, event: Callable[..., None], *about: object) -> Any:
        answered = threading.Lock()
        answered.acquire()
        question.then = answered.release
        self._driver.ask(partial(event, *about, question))
        answered.acquire()
        return _answer_to(question)

    async def _await(self, question: Question, event: Callable[..., None], *about: object) -> Any:
        loop = asyncio.get_running_loop()
        answered = loop.create_future()
        question.then = partial(loop.call_soon_threadsafe, answered.set_result, None)
        self._driver.ask(partial(event, *about, question))
        await answered
        return _answer_to(question)


def _answer_to(question: Question) -> Any:
    if isinstance(question.answer, Exception):
        raise question.answer
    return question.answer


def _outputs_of(report: Report, name: str) -> dict[str, Any]:
    """What `ctx.call` returns or raises for the report of its call."""
    if report.ending == "returned":
        return {port: values.decode(text) for port, text in (report.outputs or {}).items()}
    if report.ending == "interrupted" or report.failure is None:
        raise Interrupted
    raise error_for(name, report.failure, did_nothing=report.ending == "declined")
