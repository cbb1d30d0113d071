"""Connections that attempts hand on to one another."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from chordal_shared.steps.context import Context
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input, nothing_done
from chordal_workers.attempt.current import run_for

C = TypeVar("C")


class _Turns:
    def __init__(self) -> None:
        self.taken, self.changed = 0, threading.Condition()

    def wake_all(self) -> None:
        with self.changed:
            self.changed.notify_all()


class Pool(Generic[C]):
    """Idle connections by key, which holds all that a connection was opened with, its credential too.

    One attempt has a connection at a time. It gives back only one that is sound and keeps nothing of its own.
    """

    def __init__(self, close: Callable[[C], object], idle_seconds: float) -> None:
        self._close, self._idle_seconds = close, idle_seconds
        self._idle: dict[Hashable, list[tuple[float, C]]] = {}
        self._turns: WeakValueDictionary[Hashable, _Turns] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._is_swept = False

    def take(self, key: Hashable) -> C | None:
        """The one that was used last, since it is the least likely to have been closed."""
        with self._lock:
            idle = self._idle.get(key)
            return idle.pop()[1] if idle else None

    def give_back(self, key: Hashable, connection: C) -> None:
        with self._lock:
            self._idle.setdefault(key, []).append((time.monotonic() + self._idle_seconds, connection))
            if not self._is_swept:
                self._is_swept = True
                run_for(None, threading.Thread(target=self._sweep, name="connections", daemon=True).start)

    def close(self, connection: C) -> None:
        with suppress(Exception):
            self._close(connection)

    @contextmanager
    def turn(self, ctx: Context, key: Hashable, most: int) -> Iterator[None]:
        """Waits until fewer than `most` of this process's attempts have a turn under the key."""
        with self._lock:
            turns = self._turns.setdefault(key, _Turns())
        with ctx.stopped_by(turns.wake_all), turns.changed:
            while turns.taken >= most:
                if ctx.cancelled:
                    raise nothing_done(f"all {most} connections were in use", "timeout")
                turns.changed.wait()
            turns.taken += 1
        try:
            yield
        finally:
            with turns.changed:
                turns.taken -= 1
                turns.changed.notify()

    def _sweep(self) -> None:
        while True:
            time.sleep(self._idle_seconds / 4)
            with self._lock:
                now = time.monotonic()
                expired = [each for idle in self._idle.values() for until, each in idle if until <= now]
                fresh = {key: [each for each in idle if each[0] > now] for key, idle in self._idle.items()}
                self._idle = {key: idle for key, idle in fresh.items() if idle}
                self._is_swept = goes_on = bool(self._idle)
            for connection in expired:
                self.close(connection)
            if not goes_on:
                return


def key_of(resource: ResolvedResource, *more: Hashable) -> Hashable:
    return resource.uri, resource.credential, frozenset(resource.properties.items()), *more


def most_connections(resource: ResolvedResource, default: int) -> int:
    text = resource.properties.get("maxConnections", str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) > 0):
        raise bad_input(f"resource {resource.id!r} has maxConnections={text!r:.80}; give a number, 1 or more")
    return int(text)
