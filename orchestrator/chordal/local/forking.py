"""Starts a process as a copy of this one, so that it need not import again what this one has."""

import gc
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from chordal_shared.settings import Settings

_DESCRIPTORS = "/proc/self/fd"


def may_fork(settings: Settings) -> bool:
    """Ask before any of the user's code is imported. macOS's own libraries crash in a forked process."""
    is_fit = sys.platform == "linux" and os.path.isdir(_DESCRIPTORS)
    return is_fit and settings.start_method != "spawn" and threading.active_count() == 1


class Fork:
    """A child that calls `main` and exits with the status that it returns. It is handled as a `Popen` is.

    It has the standard streams and the descriptors in `keep`, and no signal handler of its parent's. Its
    command line stays its parent's, so `name`, of up to 15 letters, is what tells it apart in `top`.
    """

    def __init__(self, name: str, main: Callable[[], int], keep: Collection[int] = ()) -> None:
        self.returncode: int | None = None
        _flush()
        gc.freeze()  # A collection would write to every object, and so copy the memory that the two share.
        self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                _start_afresh(name, keep)
                status = main()
            except SystemExit as ending:
                status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
            except Exception:
                traceback.print_exc()
            finally:
                _flush()
                os._exit(status)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        return self._reap(0) or 0

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # SIGCHLD is ignored, so the system has not kept the status.
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode


def run_module(module: str, arguments: Sequence[str]) -> int:
    """The `main` of a fork that is to do as `python -m` would."""
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    return 0


def _start_afresh(name: str, keep: Collection[int]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)
    # Some builds' `closerange` tries every number up to the limit, which in a container may be a billion.
    for descriptor in {*map(int, os.listdir(_DESCRIPTORS))}.difference(range(3), keep):
        with suppress(OSError):  # One was the listing's own.
            os.close(descriptor)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
