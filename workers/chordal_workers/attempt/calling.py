"""The two ways to call a step's function: from a thread that waits for it, or from a task of the loop.

The runner is written once, as a coroutine that uses either. With `Blocking` it never suspends.
"""

import asyncio
import os
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from chordal_shared.steps.awaited_calls import run_on_private_loop
from chordal_shared.steps.definition import RunsOn
from chordal_workers.attempt.children import kill_children
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.coroutines import EventLoop, outlast
from chordal_workers.attempt.current import Attempt
from chordal_workers.attempt.interruption import Interrupted, InterruptionGate, raise_in_thread
from chordal_workers.attempt.threads import Outcome
from chordal_workers.attempt.wear import Wear

T = TypeVar("T")
_GRACE = 0.5
"""How long an interrupted step has to clean up, before it is interrupted again or its thread is given up."""


class Blocking:
    """Calls functions in this thread, and waits while the loop runs what is awaitable."""

    def __init__(self, wear: Wear) -> None:
        self.gate, self._wear = InterruptionGate(), wear
        self._shared: EventLoop | None = None
        self._lock = threading.Lock()
        self.waiting_for_loop: set[AttemptContext] = set()
        """The attempts for which a thread waits while the loop runs them."""

    @property
    def shared(self) -> EventLoop:
        if self._shared is None:
            with self._lock:
                if self._shared is None:
                    self._shared = EventLoop()
                    # The crash kit makes a runner for every slot that it kills.
                    weakref.finalize(self, self._shared.close).atexit = False
        return self._shared

    async def call(
        self, context: AttemptContext, function: Callable[..., Any], arguments: dict[str, Any], on: RunsOn
    ) -> Any:
        if context.is_call and self._shared and threading.current_thread() is self._shared.thread:
            context.holds_loop = True
        result = self.call_here(context, function, arguments)
        if result is not None and type(result) is not dict and isinstance(result, Awaitable):
            return self._wait_for(context, result)
        return result

    async def aside(self, context: AttemptContext, action: Callable[[], T]) -> T:
        """Does something that may block, and that is not to be interrupted."""
        return action()

    def call_here(
        self, context: AttemptContext, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> Any:
        process, gate = os.getpid(), self.gate
        try:
            try:
                gate.open(context)
                result = function(**arguments)
            finally:
                gate.close()
        except BaseException as error:
            gate.close()  # The interruption may have landed on the line above.
            if os.getpid() != process:
                os._exit(0 if isinstance(error, SystemExit) and not error.code else 1)
            raise
        if os.getpid() != process:
            os._exit(0)  # The step forked. Its child must not go on to report, or to take other work.
        return result

    async def await_step(self, context: AttemptContext, awaitable: Awaitable[Any]) -> Any:
        """Awaits a step on the loop, and then ends all that it has left there."""
        shared, task = self.shared, asyncio.current_task()
        assert task is not None
        context.task = task
        is_adopted = shared.owners.setdefault(task, context) is context
        try:
            return await awaitable
        except BaseException as error:
            is_cancelled = any(
                isinstance(each, asyncio.CancelledError) for each in (error, error.__context__)
            )
            context.interrupted |= is_cancelled and task.cancelling() > 0
            raise
        finally:
            context.task = None
            if is_adopted:
                del shared.owners[task]
            if shared.has_tasks_of(context):
                await shared.cancel_tasks_of(context)
            if context.call_tasks:
                await self._end_calls(context)
            if shared.threads.jobs and context.interrupted and not context.may_linger:
                await shared.wait_for_threads_of(context)
            while task.cancelling():
                task.uncancel()

    def interrupt(self, context: AttemptContext) -> None:
        """Stops the attempt and its open calls by every means that does not need the main thread."""
        if (
            not context.may_stop
            or context.over
            or (now := time.monotonic()) < context.interrupted_at + _GRACE
        ):
            return
        is_repeat, context.interrupted, context.interrupted_at = context.interrupted_at > 0, True, now
        for call in context.open_calls.copy():
            self.interrupt(call)
        self.gate.interrupt_thread(context)
        context.stop_waiting()
        self.kill_children(context)
        if shared := self._shared:
            shared.loop.call_soon_threadsafe(_cancel, context)
            if is_repeat and not context.is_in_blocking_call and self.on_loop_now() is context:
                raise_in_thread(shared.thread.ident or 0, Interrupted)

    def kill_children(self, context: AttemptContext) -> None:
        if kill_children(context):
            self._wear.note("a step's pool of processes was killed")

    def on_loop_now(self) -> Attempt | None:
        """The attempt whose own code the loop is running."""
        shared = self._shared
        task = shared and asyncio.current_task(shared.loop)
        return shared.owners.get(task) if shared and task else None

    async def _end_calls(self, context: AttemptContext) -> None:
        """Waits for the calls that nobody awaits any more. Those with no effect to guard are stopped."""
        while tasks := [task for task in context.call_tasks if not task.done()]:
            for call in context.open_calls.copy():
                if not call.invocation.contract.guarded:
                    self.interrupt(call)
            await outlast(asyncio.Task(asyncio.wait(tasks, timeout=_GRACE / 5)))

    def _wait_for(self, context: AttemptContext, awaitable: Awaitable[Any]) -> Any:
        shared = self.shared
        if context.holds_loop:
            return run_on_private_loop(awaitable)
        ended: Future[Outcome] = Future()
        tracer = sys.gettrace()  # The crash kit's, or a debugger's.

        async def run() -> None:
            outcome: Outcome
            before = sys.gettrace()
            sys.settrace(tracer)
            try:
                outcome = await self.await_step(context, awaitable), None
            except BaseException as error:
                outcome = None, error
            sys.settrace(before)
            ended.set_result(outcome)

        shared.loop.call_soon_threadsafe(lambda: asyncio.Task(run(), loop=shared.loop))
        over = threading.Lock()
        over.acquire()
        self.waiting_for_loop.add(context)
        ended.add_done_callback(lambda _: self.waiting_for_loop.discard(context))
        ended.add_done_callback(lambda _: over.release())
        while not ended.done():
            try:
                self.call_here(context, over.acquire, {"timeout": _GRACE})
            except Interrupted:
                context.interrupted = True
            if context.interrupted:
                self.interrupt(context)
        return _unpack(ended.result())


class OnLoop:
    """Awaits an async function in this task, and gives any other to a thread."""

    def __init__(self, blocking: Blocking, wear: Wear) -> None:
        self._blocking, self._wear = blocking, wear

    async def call(
        self, context: AttemptContext, function: Callable[..., Any], arguments: dict[str, Any], on: RunsOn
    ) -> Any:
        if on == "loop":
            return await self._blocking.await_step(context, function(**arguments))
        result = await self._in_thread(
            context, partial(self._blocking.call_here, context, function, arguments)
        )
        if result is not None and type(result) is not dict and isinstance(result, Awaitable):
            return await self._blocking.await_step(context, result)
        return result

    async def aside(self, context: AttemptContext, action: Callable[[], T]) -> T:
        job = self._blocking.shared.step_threads.start(action)
        context.interrupted |= await outlast(job.ended) and context.may_stop
        result: T = _unpack(job.outcome)
        return result

    async def _in_thread(self, context: AttemptContext, action: Callable[[], Any]) -> Any:
        job, give_up_at = self._blocking.shared.step_threads.start(action), None
        context.task = asyncio.current_task()
        try:
            while job.outcome is None:
                try:
                    await (
                        asyncio.wait([job.ended], timeout=_GRACE / 5) if context.interrupted else job.ended
                    )
                except asyncio.CancelledError:
                    context.interrupted |= context.may_stop
                if context.interrupted and job.outcome is None:
                    self._blocking.interrupt(context)
                    give_up_at = give_up_at or time.monotonic() + _GRACE
                    if (
                        time.monotonic() > give_up_at
                        and context.may_linger
                        and not context.is_in_blocking_call
                    ):
                        self._wear.note_stuck(job.ended)
                        raise Interrupted
        finally:
            context.task = None
        return _unpack(job.outcome)


def _cancel(context: AttemptContext) -> None:
    if context.task:
        context.task.cancel()


def _unpack(outcome: Outcome | None) -> Any:
    assert outcome is not None
    result, error = outcome
    if error is not None:
        raise error
    return result
