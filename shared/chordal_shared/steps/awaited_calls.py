"""What `ctx.call` gives to an async function: a call that is made when it is awaited.

A call is never dropped for want of an `await`. Where its caller plainly will not await it, it is made at
once. Otherwise it is made when its outputs are first read, or else when the step returns.
"""

import dis
import functools
import inspect
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def may_await(frame: FrameType | None) -> bool:
    """Whether the code that gets the result of the call being made in this frame could await it."""
    is_in_expression = False
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module.startswith("chordal_workers.attempt."):
            return False
        if code.co_flags & _ASYNC:
            return _awaits(code) and (is_in_expression or _next_step(code, frame.f_lasti) != "POP_TOP")
        is_in_expression |= code.co_name.startswith("<")  # A comprehension, say, or a lambda.
        is_helper = module.startswith("chordal_workers.adapters.")
        if not (is_in_expression or is_helper or _next_step(code, frame.f_lasti) == "RETURN_VALUE"):
            return False
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _awaits(code: CodeType) -> bool:
    return any(each.opname in ("GET_AWAITABLE", "GET_ANEXT") for each in dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def _next_step(code: CodeType, offset: int) -> str:
    # A specialised call may be at its PRECALL, and skip the CALL that follows.
    later = (each.opname for each in dis.get_instructions(code) if each.offset > offset)
    return next((name for name in later if name != "CALL"), "")


class LikeCoroutine(Coroutine[Any, Any, T]):
    """An awaitable that `asyncio.create_task` takes too."""

    _steps: Coroutine[Any, Any, T] | None = None

    @abstractmethod
    async def _wait(self) -> T: ...

    @abstractmethod
    def withdraw(self) -> None:
        """Called when its task is cancelled, which may be before it has begun."""

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    def send(self, value: Any) -> Any:
        self._steps = self._steps or self._wait()
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        self.withdraw()
        self._steps = self._steps or self._wait()
        return self._steps.throw(*error)

    def close(self) -> None:
        self.withdraw()
        if self._steps:
            self._steps.close()


class AwaitedCall(LikeCoroutine[Any], Mapping[str, Any]):
    """`unmade` holds the attempt's calls that nobody has awaited or read, in order."""

    def __init__(
        self,
        make: Callable[[], Any],
        start: Callable[[], Awaitable[Any]],
        unmade: dict["AwaitedCall", None],
    ) -> None:
        self._make, self._start, self._unmade = make, start, unmade
        self._outcome: tuple[Any, Exception | None] | None = None
        unmade[self] = None

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return "<a call that has yet to be awaited>" if self._outcome is None else repr(self._outcome[0])

    def __str__(self) -> str:
        return str(self.result())

    def __getitem__(self, name: str) -> Any:
        return self.result()[name]

    def __iter__(self) -> Iterator[str]:
        yield from self.result()

    def __len__(self) -> int:
        return len(self.result())

    def withdraw(self) -> None:
        self._unmade.pop(self, None)

    def result(self) -> Any:
        """Makes the call if need be, after those before it, and blocks meanwhile."""
        while self in self._unmade:
            first = next(iter(self._unmade))
            first.withdraw()
            try:
                first._outcome = first._make(), None
            except Exception as error:
                first._outcome = None, error
                raise
        if self._outcome is None:
            raise RuntimeError("this call is being awaited elsewhere, or was cancelled")
        value, failure = self._outcome
        if failure is not None:
            raise failure
        return value

    async def _wait(self) -> Any:
        if self in self._unmade:
            self.withdraw()
            try:
                self._outcome = await self._start(), None
            except Exception as error:
                self._outcome = None, error
        return self.result()


def run_on_private_loop(awaitable: Awaitable[T]) -> T:
    """For a thread whose own loop is blocked until this returns."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def wait() -> T:
        return await awaitable

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, wait()).result()
