"""Replaces local mode's worker whenever the code of its steps is edited."""

import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import watchfiles

from chordal.local.processes import GuardedProcess
from chordal.local.stack import LocalStack

_LOOK_EVERY_MS = 200


class Reloader:
    """Starts workers with `start`. One that is replaced takes no more work, and ends when its steps have.

    It is never killed, however long they take, so that an edit cannot cut a step short.
    """

    def __init__(
        self,
        stack: LocalStack,
        steps: Sequence[str],
        start: Callable[[], GuardedProcess],
        tell: Callable[[str], None],
    ) -> None:
        self._stack, self._start, self._tell = stack, start, tell
        self._current: GuardedProcess | None = None
        self._draining: list[GuardedProcess] = []
        self._edits = watchfiles.watch(
            *{Path.cwd(), *(folder for module in steps for folder in _folders_of(module))},
            watch_filter=watchfiles.PythonFilter(),
            rust_timeout=_LOOK_EVERY_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )

    def __enter__(self) -> Self:
        """Begins to watch, and takes the stack's worker over, so that its failure does not end the stack."""
        next(self._edits)
        self._current = self._stack.workers.pop()
        return self

    def __exit__(self, *_: object) -> None:
        self._edits.close()
        self._stack.workers += [*self._draining, *filter(None, [self._current])]

    def look(self) -> None:
        """Waits a moment for an edit, and replaces the worker if there is one."""
        edited = sorted({path for _, path in next(self._edits)})
        if self._current and not self._current.running:
            self._tell("The worker has stopped. Runs wait, and the next edit starts it again.")
            self._retire()
        if edited:
            self._tell(f"{', '.join(map(os.path.relpath, edited[:3]))} changed, so the worker is restarting.")
            self._retire()
            for path in edited:
                # Python goes by a file's size and its time in whole seconds, and so can miss a quick edit.
                with suppress(OSError):
                    os.unlink(importlib.util.cache_from_source(path))
            self._start()
            self._current = self._stack.workers.pop()
        for worker in [worker for worker in self._draining if not worker.running]:
            worker.kill()
            self._draining.remove(worker)

    def _retire(self) -> None:
        if worker := self._current:
            worker.drain()
            self._current, self._draining = None, [*self._draining, worker]


def _folders_of(module: str) -> Iterator[Path]:
    """Where a file or a module of `--steps` lies. It is not imported."""
    if os.path.isfile(module):
        yield Path(module).resolve().parent
    elif spec := importlib.util.find_spec(module.partition(".")[0]):
        folders = spec.submodule_search_locations or [os.path.dirname(spec.origin or "")]
        yield from map(Path, filter(os.path.isdir, folders))
