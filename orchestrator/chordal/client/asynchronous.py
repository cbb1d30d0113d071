"""The client for asyncio.

Submitting and waiting are shared among coroutines, so any number may do them at once. Every other call is the
plain client's, made in a thread. So a method that `Client` or `Run` gains is here too.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from chordal.client.client import Client
from chordal.client.items import Items
from chordal.client.run import NextRun, Run, ids_of
from chordal.client.selection import Selection
from chordal.client.sharing import Batcher, Waits
from chordal.client.submitting import new_submission, submit_each
from chordal.client.watching import wait_for_all
from chordal.engine.documents import Prepared
from chordal.engine.submission import Submission
from chordal.history.status import Status
from chordal_shared.durations import checked_timeout
from chordal_shared.settings import Settings

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
C = TypeVar("C", bound=type)
Method = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
_Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


class _Wrapper:
    """Stands for an object of the plain client's, which is `sync`."""

    def __init__(self, sync: Any, client: "AsyncClient") -> None:
        self.sync, self._client = sync, client

    def _wrapped(self, result: Any) -> Any:
        if isinstance(result, list | Iterator | Items):
            return list(map(self._wrapped, result))
        wrapper = _WRAPPERS.get(type(result))
        return wrapper(result, self._client) if wrapper else result

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


_WRAPPERS: dict[type, type] = {}


def _threaded(method: Callable[Concatenate[S, P], T]) -> Method[P, T]:
    @functools.wraps(method)
    async def call(self: _Wrapper, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await asyncio.to_thread(lambda: self._wrapped(method(self.sync, *args, **kwargs)))
        return result

    return call


def _wrapping(plain: type) -> Callable[[C], C]:
    """Gives a class a coroutine for each public method of `plain` that it lacks, except `follow`."""

    def complete(wrapper: C) -> C:
        for name, method in inspect.getmembers(plain, inspect.isfunction):
            if not (name.startswith("_") or hasattr(wrapper, name) or name == "follow"):
                setattr(wrapper, name, _threaded(method))
        _WRAPPERS[plain] = wrapper
        return wrapper

    return complete


@_wrapping(Run)
class AsyncRun(_Wrapper):
    """`Run`, with its calls as coroutines."""

    sync: Run

    @property
    def id(self) -> str:
        return self.sync.id

    def __repr__(self) -> str:
        return f"AsyncRun({self.id!r})"

    async def wait(self, timeout: float | None = None) -> Status:
        """Waits as `Run.wait` does, but holds no thread, so any number can wait at once."""
        seconds = checked_timeout(timeout)
        with suppress(TimeoutError):
            async with asyncio.timeout(None if timeout is None else seconds):
                return await self._client._waits_for(self.sync).until_at_rest(self.id)
        # A run that was at rest all along is found, however short the timeout.
        if (status := await self.poll()) is None:
            raise self.sync.timeout_error(timeout)
        return status

    async def result(self, timeout: float | None = None) -> Any:
        """As `Run.result`, and it waits as `wait` does."""
        status = await self.wait(timeout)
        return (
            self.sync._result_in(status)
            if self.sync._types
            else await asyncio.to_thread(self.sync._result_in, status)
        )

    poll = _threaded(Run.poll)


@_wrapping(Selection)
class AsyncSelection(_Wrapper):
    """`Selection`, with its calls as coroutines."""

    @property
    def ids(self) -> list[str]:
        ids: list[str] = self.sync.ids
        return ids


@_wrapping(NextRun)
class AsyncNextRun(_Wrapper):
    """`NextRun`, with its calls as coroutines."""


@_wrapping(Client)
class AsyncClient(_Wrapper):
    """`Client`, with its calls as coroutines. Cancelling a task takes back no call, and stops no run."""

    sync: Client

    def __init__(
        self, url: str | None = None, *, settings: Settings | None = None, by: str | None = None
    ) -> None:
        super().__init__(Client(url, settings=settings, by=by), self)
        self._submissions: Batcher[_Call, AsyncRun] = Batcher(self._submit_each)
        self._waits: dict[asyncio.AbstractEventLoop, Waits] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Finishes the submissions that are under way, and disconnects."""
        await self._submissions.drain()
        await asyncio.to_thread(self.sync.close)

    async def submit(self, document: Any, *args: Any, **kwargs: Any) -> AsyncRun:
        """Takes what `Client.submit` does. Runs that are submitted at the same time share writes."""
        return await self._submissions.call((document, args, kwargs))

    async def wait_many(self, runs: Iterable[AsyncRun | str], timeout: float | None = None) -> list[Status]:
        """Waits as `Client.wait_many` does, but holds no thread."""
        checked_timeout(timeout)
        run_ids = ids_of(runs)
        plain = await asyncio.to_thread(lambda: [Run(self.sync, run_id) for run_id in run_ids])
        waits = [asyncio.ensure_future(AsyncRun(run, self).wait()) for run in plain]
        try:
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.gather(*waits), timeout)
        finally:
            for wait in waits:
                wait.cancel()
        return await asyncio.to_thread(wait_for_all, self.sync.engine, run_ids, timeout, has_waited=True)

    def _waits_for(self, run: Run) -> Waits:
        loop = asyncio.get_running_loop()
        if loop not in self._waits:
            self._waits[loop] = Waits(run._engine, loop, lambda: self._waits.pop(loop))
        return self._waits[loop]

    def _submit_each(self, calls: list[_Call]) -> list[AsyncRun | Exception]:
        prepared: dict[int, Prepared] = {}
        made: list[Submission | Exception] = []
        for document, args, kwargs in calls:
            try:
                if id(document) not in prepared:
                    prepared[id(document)] = self.sync.documents.prepare(document)
                made.append(new_submission(self.sync, prepared[id(document)], *args, **kwargs))
            except Exception as error:
                made.append(error)
        good = [one for one in made if isinstance(one, Submission)]
        errors = iter(submit_each(self.sync, good) if good else ())
        return [
            one
            if isinstance(one, Exception)
            else next(errors) or AsyncRun(Run(self.sync, one.run_id, one.prepared.types), self)
            for one in made
        ]
