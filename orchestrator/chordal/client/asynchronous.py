"""The client for asyncio. Each call is the plain client's, made in a thread."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from chordal.client.client import Client
from chordal.client.run import POLL_SECONDS, Run
from chordal.client.selection import Selection
from chordal.history.status import Status
from chordal_shared.durations import checked_timeout
from chordal_shared.settings import Settings

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
W = TypeVar("W")
_FIRST_POLL_SECONDS = 0.002


def _threaded(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self.sync, *args, **kwargs)

    return call


def _threaded_as(
    wrapper: Callable[[T], W], method: Callable[Concatenate[S, P], T]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, W]]:
    return _threaded(functools.wraps(method)(lambda *args, **kwargs: wrapper(method(*args, **kwargs))))


class AsyncRun:
    """`Run`, with its calls as coroutines."""

    def __init__(self, run: Run) -> None:
        self.sync, self.id = run, run.id

    def __repr__(self) -> str:
        return f"AsyncRun({self.id!r})"

    async def wait(self, timeout: float | None = None) -> Status:
        """Waits as `Run.wait` does, but holds no thread between polls, so any number can wait at once."""
        deadline = time.monotonic() + checked_timeout(timeout)
        pause = _FIRST_POLL_SECONDS
        while (status := await asyncio.to_thread(self.sync.poll)) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise self.sync.timeout_error(timeout)
            await asyncio.sleep(min(pause, left))
            pause = min(pause * 1.5, POLL_SECONDS)
        return status

    resume = _threaded_as(lambda run: AsyncRun(run), Run.resume)
    fork = _threaded_as(lambda run: AsyncRun(run), Run.fork)
    summary = _threaded(Run.summary)
    status = _threaded(Run.status)
    poll = _threaded(Run.poll)
    trace = _threaded(Run.trace)
    logs = _threaded(Run.logs)
    cancel = _threaded(Run.cancel)
    pause = _threaded(Run.pause)
    unpause = _threaded(Run.unpause)
    signal = _threaded(Run.signal)
    decide = _threaded(Run.decide)
    resolve = _threaded(Run.resolve)
    acknowledge = _threaded(Run.acknowledge)
    export = _threaded(Run.export)
    verify = _threaded(Run.verify)
    explain = _threaded(Run.explain)
    promote = _threaded(Run.promote)
    erase = _threaded(Run.erase)


class AsyncSelection:
    """`Selection`, with its calls as coroutines."""

    def __init__(self, selection: Selection) -> None:
        self.sync, self.ids = selection, selection.ids

    cancel = _threaded(Selection.cancel)
    pause = _threaded(Selection.pause)
    resume = _threaded(Selection.resume)


class AsyncClient:
    """`Client`, with its calls as coroutines. Cancelling a task takes back no call, and stops no run."""

    def __init__(
        self, url: str | None = None, *, settings: Settings | None = None, by: str | None = None
    ) -> None:
        self.sync = Client(url, settings=settings, by=by)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    submit = _threaded_as(AsyncRun, Client.submit)
    run = _threaded_as(AsyncRun, Client.run)
    select = _threaded_as(AsyncSelection, Client.select)
    close = _threaded(Client.close)
    runs = _threaded(Client.runs)
    dry_run = _threaded(Client.dry_run)
    replay = _threaded(Client.replay)
    effects = _threaded(Client.effects)
    inbox = _threaded(Client.inbox)
    resolve = _threaded(Client.resolve)
    attest = _threaded(Client.attest)
    history = _threaded(Client.history)
    verify = _threaded(Client.verify)
    diff = _threaded(Client.diff)
    gc = _threaded(Client.gc)
    workers = _threaded(Client.workers)
    add_schedule = _threaded(Client.add_schedule)
    schedules = _threaded(Client.schedules)
    pause_schedule = _threaded(Client.pause_schedule)
    resume_schedule = _threaded(Client.resume_schedule)
    remove_schedule = _threaded(Client.remove_schedule)
