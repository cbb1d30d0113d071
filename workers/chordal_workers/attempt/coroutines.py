"""Runs async steps."""

import asyncio
import contextvars
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class EventLoop:
    """One loop for all of a process's attempts, since a client that a module keeps is bound to its loop."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner()

    def run(self, awaitable: Awaitable[Any]) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            # An async step is making a call, and its loop is blocked until that ends.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, _alone(awaitable)).result()
        try:
            return self._runner.run(_alone(awaitable), context=contextvars.copy_context())
        except (KeyboardInterrupt, SystemExit):
            # Closing cancels the step's tasks and waits for its threads, so that the attempt is truly over.
            stopped, self._runner = self._runner, asyncio.Runner()
            stopped.close()
            raise


async def _alone(awaitable: Awaitable[Any]) -> Any:
    """Awaits the step, then cancels the tasks that it started, so that none runs on into another attempt."""
    try:
        return await awaitable
    finally:
        if strays := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in strays:
                task.cancel()
            await asyncio.wait(strays)
