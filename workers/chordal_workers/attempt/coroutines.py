"""The event loop that a process's attempts share, and the tasks and threads that each has on it."""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import Any, ParamSpec, TypeVar

from chordal_workers.attempt.current import CURRENT, Attempt
from chordal_workers.attempt.threads import StepThreads

P = ParamSpec("P")
T = TypeVar("T")


class _Threads(ThreadPoolExecutor):
    """Has a thread for every job, and knows which of them are each attempt's."""

    def __init__(self) -> None:
        super().__init__(sys.maxsize, "step")
        self.jobs: dict[Future[Any], Attempt] = {}

    def submit(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(job, *args, **kwargs)
        if attempt := CURRENT.get():
            self.jobs[future] = attempt
            future.add_done_callback(self.jobs.pop)
        return future


class EventLoop:
    """One loop for all of a process's attempts, since a client that a module keeps is bound to its loop."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.threads = _Threads()
        """Those that steps' own code asks the loop for."""
        self.step_threads = StepThreads(self.loop)
        self.owners: dict[asyncio.Future[Any], Attempt] = {}
        """Each task that is in a step's own code, with the step."""
        self._started: dict[Attempt, set[asyncio.Future[Any]]] = {}
        self._is_closing = False
        self.loop.set_task_factory(self._make_task)
        self.loop.set_default_executor(self.threads)
        self.thread = threading.Thread(target=self._run_for_life, name="event-loop", daemon=True)
        Context().run(self.thread.start)

    def close(self) -> None:
        self._is_closing = True
        with suppress(RuntimeError):  # It has seen the flag already.
            self.loop.call_soon_threadsafe(self.loop.stop)

    def has_tasks_of(self, attempt: Attempt) -> bool:
        return attempt in self._started

    async def cancel_tasks_of(self, attempt: Attempt) -> None:
        """Ends the tasks that the attempt has started, so that none runs on after it."""
        while strays := self._started.pop(attempt, None):
            for task in strays:
                task.cancel()
            await outlast(*strays)

    async def wait_for_threads_of(self, attempt: Attempt) -> None:
        jobs = [job for job, owner in self.threads.jobs.copy().items() if owner is attempt]
        await outlast(*map(asyncio.wrap_future, jobs))

    def _make_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        task = asyncio.Task(coroutine, loop=loop, **options)
        attempt = CURRENT.get() if (given := options.get("context")) is None else given.get(CURRENT)
        if attempt and not attempt.over:
            self.owners[task] = attempt
            self._started.setdefault(attempt, set()).add(task)
            task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Future[Any]) -> None:
        attempt = self.owners.pop(task)
        if (tasks := self._started.get(attempt)) is not None:
            tasks.discard(task)
            if not tasks:
                del self._started[attempt]

    def _run_for_life(self) -> None:
        asyncio.set_event_loop(self.loop)
        while not self._is_closing:
            # Either of these stops the loop when a task raises it, though the task has its own copy.
            with suppress(KeyboardInterrupt, SystemExit):
                self.loop.run_forever()
        self.step_threads.close()
        self.loop.close()


async def outlast(*futures: asyncio.Future[Any]) -> bool:
    """Waits until all are done, whatever cancels the wait. Says whether something tried to."""
    was_cancelled = False
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError:
            was_cancelled = True
    return was_cancelled
