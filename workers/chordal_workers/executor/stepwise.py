"""A slot for the crash kit. It takes one step at a time, and can die in the middle of one."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from chordal.engine.assignment import Assignment, Turn
from chordal.engine.engine import Engine
from chordal.rules.attempts.claims import Claim
from chordal_shared.model.attempt import Call, Report
from chordal_shared.steps.registry import Registry
from chordal_workers.attempt.runner import AttemptRunner
from chordal_workers.executor.call_results import outputs_of
from chordal_workers.executor.catalog import StepCatalog


class _Death(BaseException):
    """Stands in for SIGKILL."""


class StepwiseSlot:
    lock_fd = None

    def __init__(self, engine: Engine, registry: Registry) -> None:
        self.assignment = Assignment(engine, engine.actor, StepCatalog(registry))
        self._registry = registry
        self._runner = AttemptRunner(registry, engine.ledger.settings, self)
        self._claims: list[Claim] = []
        self._reports: list[tuple[Claim, Report]] = []
        self._dies_when: Callable[[], bool] | None = None
        self._files: set[str] = set()

    def claim(self) -> bool:
        """Commits what has been performed, and says whether there is more to perform."""
        reports, self._reports = self._reports, []
        self._claims = self.assignment.turn(reports, Turn())
        return bool(self._claims)

    def perform(self, dies_when: Callable[[], bool] | None = None) -> None:
        """`dies_when` is asked before each line of the step's own file, and before a sub-call's commit."""
        self._dies_when, tracer = dies_when, sys.gettrace()
        try:
            if dies_when is not None:
                sys.settrace(self._trace)
            self._reports = [(claim, self._perform(claim)) for claim in self._claims]
        finally:
            sys.settrace(tracer)

    def work(self) -> None:
        while self._reports or self.assignment.has_work:
            if self.claim():
                self.perform()

    def cancelled(self) -> bool:
        return False

    def subcall(
        self, parent: Call, impl: str, name: str, inputs: dict[str, Any], config: dict[str, str]
    ) -> dict[str, Any]:
        self._die_if_due()
        answer = self.assignment.open_call(name, impl, config, inputs)
        if not isinstance(answer, Claim):
            return answer
        report = self._perform(answer)
        self._die_if_due()
        if not self.assignment.running[0].call.probing:
            self.assignment.turn([(answer, report)], Turn())
        return outputs_of(report, name)

    def about_to_commit(self) -> None:
        self.assignment.about_to_commit()
        self._die_if_due()

    def _perform(self, claim: Claim) -> Report:
        step = self._registry.get(claim.call.node.impl or "")
        if step and (code := getattr(inspect.unwrap(step.function), "__code__", None)):
            self._files.add(code.co_filename)
        self.assignment.running.append(claim)
        try:
            return self._runner.perform(claim.call)
        finally:
            self.assignment.running.pop()

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename not in self._files:
            return None
        if event == "line":
            self._die_if_due()
        return self._trace

    def _die_if_due(self) -> None:
        if self._dies_when is not None and self._dies_when():
            raise _Death
