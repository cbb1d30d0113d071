"""The threads in which tasks of the event loop call threaded steps, and do whatever else may block.

A `ThreadPoolExecutor` would do, but its futures and locks cost as much as all the rest of a step.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import Any

log = logging.getLogger("chordal.worker")

Outcome = tuple[Any, BaseException | None]
"""What a function returned or raised. A future cannot carry every exception."""


class Job:
    """A call in another thread, with the context variables of whoever made it."""

    __slots__ = ("_ended", "action", "outcome", "variables")

    def __init__(self, action: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> None:
        self.action, self.variables = action, copy_context()
        self.outcome: Outcome | None = None
        self._ended: asyncio.Future[None] = loop.create_future()

    @property
    def ended(self) -> asyncio.Future[None]:
        """Done once there is an outcome. Cancelling it ends only that wait."""
        if self._ended.cancelled():
            self._ended = self._ended.get_loop().create_future()
            if self.outcome:
                self._ended.set_result(None)
        return self._ended

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        if not self._ended.done():
            self._ended.set_result(None)


class StepThreads:
    """Has a thread for every job. Use it only in the loop's thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: SimpleQueue[Job | None] = SimpleQueue()
        self._ended: deque[tuple[Job, Outcome]] = deque()
        self._threads = self._jobs = 0
        self._has_called_loop = False

    def start(self, action: Callable[[], Any]) -> Job:
        self._waiting.put(job := Job(action, self._loop))
        self._jobs += 1
        if self._jobs > self._threads:
            try:
                Context().run(threading.Thread(target=self._serve, name="step", daemon=True).start)
                self._threads += 1
            except RuntimeError as error:  # The job is queued all the same, so its attempt must not end.
                log.warning("a step must wait for another's thread (%s); lower --async-slots", error)
        return job

    def close(self) -> None:
        for _ in range(self._threads):
            self._waiting.put(None)

    def _serve(self) -> None:
        while job := self._waiting.get():
            try:
                self._ended.append((job, (job.variables.run(job.action), None)))
            except BaseException as error:
                self._ended.append((job, (None, error)))
            del job  # An idle thread must not keep a step's values alive.
            if not self._has_called_loop and not self._loop.is_closed():
                self._has_called_loop = True
                self._loop.call_soon_threadsafe(self._end_jobs)

    def _end_jobs(self) -> None:
        self._has_called_loop = False
        while self._ended:
            job, outcome = self._ended.popleft()
            self._jobs -= 1
            job.end(outcome)
