"""Which attempt the running code belongs to, among the many that a process may hold."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from chordal_shared.model.attempt import Invocation
from chordal_shared.steps.composition import ATTEMPT

P = ParamSpec("P")
T = TypeVar("T")


class Attempt:
    """What the process knows of an attempt, apart from what its step sees."""

    invocation: Invocation
    is_built_in = False
    has_children = False
    over = False
    interrupted = False

    @property
    def may_stop(self) -> bool:
        """Whether it can safely be stopped half-way."""
        return self.invocation.probing or self.invocation.contract.idempotent

    @property
    def may_linger(self) -> bool:
        """Whether a thread of it may outlast its report, since nothing counts from when it is over."""
        contract = self.invocation.contract
        is_timed = contract.settle is not None or contract.dedup_window is not None
        return self.invocation.probing or (contract.idempotent and not is_timed)


CURRENT: ContextVar[Attempt | None] = ATTEMPT
running_steps: dict[Attempt, None] = {}
"""The running steps and probes, without their calls."""


def current_attempt() -> Attempt | None:
    """The running attempt that started this code. A thread from before any belongs to a lone step."""
    if (attempt := CURRENT.get()) is not None:
        return None if attempt.over else attempt
    return next(iter(steps)) if len(running_steps) == 1 and len(steps := running_steps.copy()) == 1 else None


def run_for(attempt: Attempt | None, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    token = CURRENT.set(attempt)
    try:
        return function(*args, **kwargs)
    finally:
        CURRENT.reset(token)


@functools.cache
def follow_threads() -> None:
    """Has new threads, and jobs for thread pools, belong to the attempt that gave them their work."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_for_attempt(self: threading.Thread) -> None:
        if attempt := CURRENT.get():
            self.run = functools.partial(run_for, attempt, self.run)  # type: ignore[method-assign]
        start(self)

    def submit_for_attempt(self: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if (attempt := CURRENT.get()) is None:
            return submit(self, job, *args, **kwargs)
        # A thread that the pool starts for this job will serve other attempts too.
        return run_for(None, submit, self, functools.partial(run_for, attempt, job), *args, **kwargs)

    threading.Thread.start = start_for_attempt  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_for_attempt  # type: ignore[method-assign,assignment]
