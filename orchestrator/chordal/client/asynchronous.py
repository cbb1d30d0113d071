"""The client for asyncio.

Submitting and waiting are shared among coroutines, so any number may do them at once. Every other call is the
plain client's, made in a thread. Each is listed by name, so that type checkers see it.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from chordal.client.client import Client
from chordal.client.run import NextRun, Run, ids_of
from chordal.client.selection import Selection
from chordal.client.sharing import Batcher, Waits
from chordal.client.submitting import new_submission, submit_each
from chordal.client.watching import wait_for_all
from chordal.engine.documents import Document, Prepared
from chordal.engine.submission import Submission
from chordal.history.status import Status
from chordal_shared.amounts import Budget
from chordal_shared.durations import checked_timeout
from chordal_shared.files.reference import refs_in
from chordal_shared.settings import Settings
from chordal_shared.steps.items import Item

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
W = TypeVar("W")
Method = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]


def _threaded_as(
    convert: Callable[[T, "AsyncClient"], W], method: Callable[Concatenate[S, P], T]
) -> Method[P, W]:
    """Makes a coroutine of a plain method. `convert` is applied to its result, in the same thread."""

    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> W:
        return await asyncio.to_thread(lambda: convert(method(self.sync, *args, **kwargs), self._client))

    return call


def _threaded(method: Callable[Concatenate[S, P], T]) -> Method[P, T]:
    return _threaded_as(lambda result, _: result, method)


def _as_run(run: Run, client: "AsyncClient") -> "AsyncRun":
    return AsyncRun(run, client)


def _as_runs(runs: list[Run], client: "AsyncClient") -> list["AsyncRun"]:
    return [AsyncRun(run, client) for run in runs]


def _as_list(items: Iterable[Item[Any, Any]], _: "AsyncClient") -> list[Item[Any, Any]]:
    return list(items)


class AsyncNextRun:
    """`NextRun`, with its call as a coroutine."""

    def __init__(self, next_run: NextRun, client: "AsyncClient") -> None:
        self.sync, self._client = next_run, client
        self.forecast = next_run.forecast

    start = _threaded_as(_as_run, NextRun.start)


class AsyncRun:
    """`Run`, with its calls as coroutines."""

    def __init__(self, run: Run, client: "AsyncClient") -> None:
        self.sync, self.id, self._client = run, run.id, client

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
        if self.sync._types and not any(refs_in(status.outputs)):
            return self.sync._result_in(status)
        return await asyncio.to_thread(self.sync._result_in, status)

    resume = _threaded_as(_as_run, Run.resume)
    fork = _threaded_as(_as_run, Run.fork)
    continuation = _threaded_as(AsyncNextRun, Run.continuation)
    items = _threaded_as(_as_list, Run.items)
    summary = _threaded(Run.summary)
    status = _threaded(Run.status)
    waiting_for = _threaded(Run.waiting_for)
    poll = _threaded(Run.poll)
    trace = _threaded(Run.trace)
    logs = _threaded(Run.logs)
    cancel = _threaded(Run.cancel)
    pause = _threaded(Run.pause)
    unpause = _threaded(Run.unpause)
    set_budget = _threaded(Run.set_budget)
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

    def __init__(self, selection: Selection, client: "AsyncClient") -> None:
        self.sync, self.ids, self._client = selection, selection.ids, client

    cancel = _threaded(Selection.cancel)
    pause = _threaded(Selection.pause)
    resume = _threaded(Selection.resume)
    unpause = _threaded(Selection.unpause)
    apply = _threaded(Selection.apply)


class _Call(NamedTuple):
    """A call of `submit` that waits for the shared thread."""

    document: Document | Prepared
    submission_of: Callable[[Prepared], Submission]


class AsyncClient:
    """`Client`, with its calls as coroutines. Cancelling a task takes back no call, and stops no run."""

    def __init__(
        self,
        url: str | None = None,
        *,
        profile: str | None = None,
        settings: Settings | None = None,
        by: str | None = None,
    ) -> None:
        self.sync, self._client = Client(url, profile=profile, settings=settings, by=by), self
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

    async def submit(
        self,
        document: Document | Prepared,
        inputs: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        *,
        no_cache: bool = False,
        group: str | None = None,
        budget: Budget | None = None,
    ) -> AsyncRun:
        """As `Client.submit`. Runs that are submitted at the same time share writes."""

        def submission_of(prepared: Prepared) -> Submission:
            return new_submission(
                self.sync, prepared, inputs, run_id, no_cache=no_cache, group=group, budget=budget
            )

        return await self._submissions.call(_Call(document, submission_of))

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

    submit_many = _threaded_as(_as_runs, Client.submit_many)
    run = _threaded_as(_as_run, Client.run)
    select = _threaded_as(AsyncSelection, Client.select)
    warm_up = _threaded(Client.warm_up)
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
    backfill_schedule = _threaded(Client.backfill_schedule)

    def _waits_for(self, run: Run) -> Waits:
        loop = asyncio.get_running_loop()
        if loop not in self._waits:
            self._waits[loop] = Waits(run._engine, loop, lambda: self._waits.pop(loop))
        return self._waits[loop]

    def _submit_each(self, calls: list[_Call]) -> list[AsyncRun | Exception]:
        prepared: dict[int, Prepared] = {}
        made: list[Submission | Exception] = []
        for document, submission_of in calls:
            try:
                if id(document) not in prepared:
                    prepared[id(document)] = self.sync.documents.prepare(document)
                made.append(submission_of(prepared[id(document)]))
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
