"""A slot on a virtual clock, which runs real steps and can die in the middle of one."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Any

from chordal.engine.engine import Engine
from chordal.engine.executor import Executor, P, RunningAttempt, State, T
from chordal_shared.steps.registry import Registry


class _Death(BaseException):
    """Stands in for SIGKILL."""


class VirtualSlot:
    """Drives a worker's executor a stage at a time. Give `executor` a message first.

    Its steps run one at a time, whatever their kind. Only their calls overlap.
    """

    def __init__(self, engine: Engine, registry: Registry) -> None:
        # Only the workers' package can call a step, and it is above this one.
        make_driver = import_module("chordal_workers.executor.driver").AttemptDriver
        self._driver = make_driver(engine, registry, engine.ledger.now, self._ask, overlap=False)
        self._lock = threading.RLock()
        self.executor: Executor = self._driver.executor
        self.name = engine.actor
        self._registry = registry
        self._claimed: RunningAttempt | None = None
        self._dies_when: Callable[[], bool] | None = None
        self._step_files: set[str] = set()

    def claim(self) -> bool:
        """Commits what has been performed, and says whether there is a step to perform next."""
        while self._claimed is None and self.executor.state is not State.IDLE:
            if isinstance(instruction := self._send(self.executor.advance), RunningAttempt):
                self._claimed = instruction
        return self._claimed is not None

    @property
    def operation(self) -> str | None:
        """The one that has been claimed and is still to be performed."""
        return self._claimed.claim.ref.id if self._claimed else None

    def perform(self, dies_when: Callable[[], bool] | None = None) -> None:
        """Runs the claimed step. `dies_when` is asked before each line of its file, and round each write."""
        attempt, self._claimed = self._claimed, None
        self._dies_when, tracer = dies_when, sys.gettrace()
        try:
            if dies_when is not None:
                sys.settrace(self._trace)
            with suppress(_Death):
                assert attempt is not None
                self._send(self.executor.attempt_ended, attempt, self._driver.perform(attempt))
        finally:
            sys.settrace(tracer)
            self._dies_when = None

    def work(self) -> None:
        """Goes on until its Celery task would end."""
        while self.claim():
            self.perform()

    def _ask(self, event: Callable[[], None]) -> None:
        self._send(event)
        while self._send(self.executor.carry_on):
            pass

    def _send(self, event: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            try:
                self._die_if_due()
                result = event(*args, **kwargs)
                for attempt in (result, *(question.answer for question in self.executor.calls.answered)):
                    if isinstance(attempt, RunningAttempt):
                        self._note_file(attempt)
                self._die_if_due()
            except _Death:
                self.executor.calls.refuse_waiting("its slot has died")
                raise
            finally:
                self._driver.deliver_answers()
        return result

    def _note_file(self, attempt: RunningAttempt) -> None:
        step = self._registry.get(attempt.claim.invocation.node.impl or "")
        if step and (code := getattr(inspect.unwrap(step.function), "__code__", None)):
            self._step_files.add(code.co_filename)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename not in self._step_files:
            return None
        if event == "line":
            self._die_if_due()
        return self._trace

    def _die_if_due(self) -> None:
        if self._dies_when is not None and self._dies_when():
            raise _Death
