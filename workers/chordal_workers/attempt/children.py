"""The processes that a step starts: they write to its log, bear its mark, and hold its lock if need be.

Python has no hook for this, so the functions that start processes are wrapped.
"""

import functools
import itertools
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakKeyDictionary

import psutil

from chordal.witness.attempt_marks import POOLED, kill_marked, set_mark
from chordal_workers.attempt.capture import CAPTURE
from chordal_workers.attempt.current import CURRENT, Attempt, current_attempt

_marks = itertools.count(secrets.randbits(48) * 2 + 2, 2)
_locks: list[int] = []
_starting = threading.RLock()
"""Held while this process bears an attempt's mark, for a child to inherit."""
_fork = threading.local()


@dataclass
class _Children:
    mark: int = field(default_factory=_marks.__next__)
    processes: list[psutil.Process] = field(default_factory=list)
    """Those that it started itself, for a system that has no marks."""
    has_pool: bool = False


_children: WeakKeyDictionary[Attempt, _Children] = WeakKeyDictionary()


def kill_children(attempt: Attempt) -> bool:
    """Kills all that the attempt has started. True if that may have broken a pool that other steps use."""
    if (children := _children.get(attempt)) is None:
        return False
    for process in children.processes:
        with suppress(psutil.Error):
            for doomed in (*process.children(recursive=True), process):
                doomed.kill()
    return kill_marked(lambda mark: mark & ~POOLED == children.mark) and children.has_pool


@contextmanager
def children_inherit(lock_fd: int) -> Iterator[None]:
    """Has children inherit the lock, so that a killed attempt is not over while its child can still act."""
    _locks.append(lock_fd)
    os.set_inheritable(lock_fd, True)
    try:
        yield
    finally:
        _locks.remove(lock_fd)
        if not _locks:
            os.set_inheritable(lock_fd, False)
            if _locks:  # Another thread has begun meanwhile.
                os.set_inheritable(lock_fd, True)


@functools.cache
def follow_children() -> None:
    subprocess.Popen.__init__ = _wrap_popen(subprocess.Popen.__init__)  # type: ignore[method-assign]
    BaseProcess.start = _wrap_start(BaseProcess.start)  # type: ignore[method-assign]
    os.posix_spawn, os.posix_spawnp = _wrap_spawn(os.posix_spawn), _wrap_spawn(os.posix_spawnp)
    os.system = _wrap_system(os.system)


@functools.cache
def follow_forks() -> None:
    """Call it in the process that runs the steps, and not in a worker that has yet to fork its slots."""
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork)


def _owner() -> tuple[Attempt, _Children] | None:
    """The attempt that is starting a process. A built-in step looks after its own."""
    if CAPTURE.is_forked or (attempt := current_attempt()) is None or attempt.is_built_in:
        return None
    attempt.has_children = True
    return attempt, _children.get(attempt) or _children.setdefault(attempt, _Children())


@contextmanager
def _starting_child(*, pooled: bool = False) -> Iterator[tuple[int | None, Callable[[int], None]]]:
    """Yields the descriptor for a child's output, if it has one, and a function to give the child's id to."""
    if (owner := _owner()) is None:
        with nullcontext() if CAPTURE.is_forked else _starting:  # Or it could get another attempt's mark.
            yield None, lambda _: None
        return
    attempt, children = owner
    children.has_pool |= pooled

    def started(pid: int) -> None:
        if sys.platform != "linux":
            with suppress(psutil.Error):
                children.processes.append(psutil.Process(pid))

    pipe = CAPTURE.output.open_for_child(attempt, children.mark)
    try:
        with _starting:
            before = set_mark(children.mark | POOLED * pooled)
            try:
                _fork.is_marked = True
                yield pipe, started
            finally:
                _fork.is_marked = False
                set_mark(before)
    finally:
        if pipe is not None:
            os.close(pipe)


def _wrap_popen(start: Callable[..., None]) -> Any:
    @functools.wraps(start)
    def start_for_attempt(self: Any, *args: Any, **options: Any) -> None:
        # `subprocess` closes all other descriptors.
        if (locks := set(_locks)) and options.get("close_fds", True):
            options["pass_fds"] = (*options.get("pass_fds", ()), *locks)
        with _starting_child() as (pipe, started):
            captured = [] if pipe is None else CAPTURE.output.captured()
            for name, default in (("stdout", 1), ("stderr", 2))[max(len(args) - 4, 0) :]:
                if captured and _descriptor_of(options.get(name), default) in captured:
                    options[name] = pipe
            start(self, *args, **options)
            started(self.pid)

    return start_for_attempt


def _descriptor_of(stream: Any, default: int) -> int:
    return default if stream is None else int(stream if isinstance(stream, int) else stream.fileno())


def _wrap_start(start: Callable[[BaseProcess], None]) -> Any:
    @functools.wraps(start)
    def start_for_attempt(self: BaseProcess) -> None:
        with _starting_child(pooled=True) as (_, started):
            start(self)
            started(self.pid or 0)

    return start_for_attempt


def _wrap_spawn(spawn: Callable[..., int]) -> Any:
    @functools.wraps(spawn)
    def spawn_for_attempt(*args: Any, **options: Any) -> int:
        with _starting_child() as (pipe, started):
            if pipe is not None:
                redirections = [
                    (os.POSIX_SPAWN_DUP2, pipe, descriptor) for descriptor in CAPTURE.output.captured()
                ]
                options["file_actions"] = [*redirections, *(options.get("file_actions") or ())]
            started(pid := spawn(*args, **options))
        return pid

    return spawn_for_attempt


def _wrap_system(system: Callable[[Any], int]) -> Any:
    @functools.wraps(system)
    def system_for_attempt(command: Any) -> int:
        if _owner() is None:
            return system(command)
        status = subprocess.call(os.fspath(command), shell=True, close_fds=False)
        return status << 8 if status >= 0 else -status

    return system_for_attempt


def _before_fork() -> None:
    _fork.pipe = _fork.mark = None
    if owner := _owner():
        attempt, children = owner
        _fork.pipe, _fork.mark = CAPTURE.output.open_for_child(attempt, children.mark), children.mark


def _after_fork() -> None:
    if _fork.pipe is not None:
        os.close(_fork.pipe)


def _in_fork() -> None:
    if not (CAPTURE.is_forked or getattr(_fork, "is_marked", False)):
        set_mark(_fork.mark)
    CAPTURE.continue_in_fork(_fork.pipe)
    if CAPTURE.is_forked:
        CURRENT.set(None)
        # The slot's handlers would keep `Pool.terminate` from ending it.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_DFL)
