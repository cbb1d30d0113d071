"""How a timeout or a cancellation stops a step."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

from chordal_workers.attempt.current import Attempt


class Interrupted(KeyboardInterrupt):
    """Stops a step. It is raised in a thread only while the `InterruptionGate` is open for that thread.

    It is a KeyboardInterrupt because asyncio swallows any other BaseException that lands in a callback,
    and because database drivers answer that one by cancelling their query.
    """


class InterruptionGate:
    """Says which threads are in a step's own code.

    The slot's signal handler interrupts the main thread, if `is_open`. Any other gets the exception at its
    next line of Python, so a built-in step, which has a surer way to stop, never opens the gate there.
    """

    def __init__(self) -> None:
        self.is_open = False
        self._main_thread = threading.main_thread().ident
        self._threads: dict[int, Attempt] = {}
        self._lock = threading.Lock()

    def open(self, attempt: Attempt) -> None:
        if (thread := get_ident()) == self._main_thread:
            self.is_open = True
        elif not attempt.is_built_in:
            self._threads[thread] = attempt

    def close(self) -> None:
        if (thread := get_ident()) == self._main_thread:
            self.is_open = False
            return
        with self._lock:
            if (attempt := self._threads.pop(thread, None)) and attempt.interrupted:
                raise_in_thread(thread, None)

    @contextmanager
    def shielded(self, attempt: Attempt) -> Iterator[None]:
        """Keeps interruptions out of the slot's own code when a step calls back into it."""
        thread = get_ident()
        was_open = self.is_open if thread == self._main_thread else thread in self._threads
        self.close()
        try:
            yield
        finally:
            if was_open:
                self.open(attempt)

    def interrupt_thread(self, attempt: Attempt) -> None:
        with self._lock:
            for thread, running in self._threads.copy().items():
                if running is attempt:
                    raise_in_thread(thread, Interrupted)


def raise_in_thread(thread: int, error: type[BaseException] | None) -> None:
    """Has the thread raise the error at its next line of Python. None takes back one that is still due."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error and ctypes.py_object(error))
