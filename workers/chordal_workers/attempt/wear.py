"""When a slot is due to be replaced by a fresh process."""

import asyncio
from typing import Any

import psutil

from chordal_shared.settings import MEGABYTE, Settings
from chordal_shared.sizes import parse_size

_MEASURE_EVERY = 0.01
_LEAK = 512 * MEGABYTE
_SPARE_THREADS = 32


class Wear:
    """Counts a process's attempts, its memory, and the threads that it has had to give up.

    With no bound on memory, what a step takes in its first attempt counts as needed, since that is when it
    loads a model. The process is replaced when it has grown by as much again, and by 512 MB.
    """

    def __init__(self, settings: Settings) -> None:
        given = settings.max_memory_per_child
        self._most_memory = None if given is None else parse_size(str(given), bare_unit=1024)
        self._most_attempts = settings.max_tasks_per_child
        # Cancelling one wide run may leave a thread for every async slot, and most of them soon end.
        self._most_stuck = settings.async_slots + _SPARE_THREADS
        self._attempts = 0
        self._process = psutil.Process()
        self._memory = self._needed = self._process.memory_info().rss
        self._measured_at = 0.0
        self._seen: set[str | None] = set()
        self._stuck: set[asyncio.Future[Any]] = set()
        self._reason: str | None = None

    def reason(self) -> str | None:
        """Why the process should take no more work, if it should not."""
        return self._reason

    def note(self, reason: str) -> None:
        self._reason = self._reason or reason

    def note_attempt(self, step: str | None, now: float) -> None:
        self._attempts += 1
        if self._most_attempts and self._attempts >= self._most_attempts:
            self.note(f"it has made {self._attempts} attempts")
        if now > self._measured_at + _MEASURE_EVERY or step not in self._seen:
            self._measure(step, now)

    def note_stuck(self, job: asyncio.Future[Any]) -> None:
        self._stuck.add(job)
        job.add_done_callback(self._stuck.discard)
        if len(self._stuck) > self._most_stuck:
            self.note(f"{len(self._stuck)} threads of steps that were given up are still running")

    def _measure(self, step: str | None, now: float) -> None:
        before, self._memory, self._measured_at = self._memory, self._process.memory_info().rss, now
        if step not in self._seen:
            self._seen.add(step)
            self._needed += max(self._memory - before, 0)
        bound = self._needed + max(self._needed, _LEAK) if self._most_memory is None else self._most_memory
        if 0 < bound < self._memory:
            self.note(f"it has grown to {self._memory // MEGABYTE} MB, past {bound // MEGABYTE} MB")
