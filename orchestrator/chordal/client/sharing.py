"""Lets the coroutines of an event loop share a thread, and with it round trips to Redis.

Each loop that has calls under way has one task that serves them all. The task ends when they are answered.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from chordal.client.watching import Watch
from chordal.engine.engine import Engine
from chordal.history.status import Status

T = TypeVar("T")
R = TypeVar("R")
_MOST_IN_A_BATCH = 500


class Batcher(Generic[T, R]):
    """Hands `work` the items that have come since it last began, for a result or an error for each."""

    def __init__(self, work: Callable[[list[T]], Sequence[R | Exception]]) -> None:
        self._work = work
        self._queues: dict[asyncio.AbstractEventLoop, deque[tuple[T, asyncio.Future[R]]]] = {}
        self._tasks: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}

    async def call(self, item: T) -> R:
        loop = asyncio.get_running_loop()
        if loop not in self._queues:
            self._queues[loop], self._tasks[loop] = deque(), loop.create_task(self._serve(loop))
        future: asyncio.Future[R] = loop.create_future()
        self._queues[loop].append((item, future))
        return await future

    async def drain(self) -> None:
        if task := self._tasks.get(asyncio.get_running_loop()):
            await asyncio.shield(task)

    async def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        queue = self._queues[loop]
        batch: list[tuple[T, asyncio.Future[R]]] = []
        try:
            while batch := [queue.popleft() for _ in range(min(len(queue), _MOST_IN_A_BATCH))]:
                try:
                    outcomes = await asyncio.to_thread(self._work, [item for item, _ in batch])
                except Exception as error:
                    outcomes = [error] * len(batch)
                for (_, future), outcome in zip(batch, outcomes, strict=True):
                    _settle([future], outcome)
        finally:
            del self._queues[loop], self._tasks[loop]
            for _, future in (*batch, *queue):
                future.cancel()


class Waits:
    """The runs that coroutines wait for, which one `Watch` polls."""

    def __init__(
        self, engine: Engine, loop: asyncio.AbstractEventLoop, when_done: Callable[[], object]
    ) -> None:
        self._watch, self._loop, self._when_done = Watch(engine), loop, when_done
        self._futures: dict[str, set[asyncio.Future[Status]]] = {}
        self._news = asyncio.Event()
        self._task = loop.create_task(self._serve())

    async def until_at_rest(self, run_id: str) -> Status:
        futures = self._futures.setdefault(run_id, set())
        future: asyncio.Future[Status] = self._loop.create_future()
        futures.add(future)
        self._news.set()
        try:
            return await future
        finally:
            futures.discard(future)
            if not futures and self._futures.get(run_id) is futures:
                del self._futures[run_id]

    async def _serve(self) -> None:
        try:
            while self._futures:
                run_ids = list(self._futures)
                self._news.clear()
                try:
                    found: dict[str, Any] = await asyncio.to_thread(self._watch.look, run_ids)
                except Exception as error:
                    found = dict.fromkeys(run_ids, error)
                for run_id, outcome in found.items():
                    _settle(self._futures.pop(run_id, ()), outcome)
                await self._pause()
        finally:
            self._when_done()
            for futures in self._futures.values():
                for future in futures:
                    future.cancel()

    async def _pause(self) -> None:
        await asyncio.sleep(self._watch.least_pause)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._watch.pause - self._watch.least_pause):
                await self._news.wait()
                self._watch.hurry()


def _settle(futures: Iterable[asyncio.Future[R]], outcome: R | Exception) -> None:
    for future in futures:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
