"""Whether importing the steps has left the worker's process with something that a fork would break."""

import gc
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

_HARMLESS_THREADS = ("jemalloc_bg_thd",)


class ForkSafety:
    """Make it just before the steps are imported."""

    def __init__(self) -> None:
        self._threads, self._native = set(threading.enumerate()), _native_threads()

    def obstacle(self) -> str | None:
        """What a forked slot would lack, or would share with every other slot."""
        if started := [thread for thread in threading.enumerate() if thread not in self._threads]:
            return f"started the thread {started[0].name!r}"
        pools = sys.modules.get("concurrent.futures.process")
        if pools and any(issubclass(type(each), pools.ProcessPoolExecutor) for each in gc.get_objects()):
            return "made a pool of processes"  # Its pipes would bring one slot's results to another.
        if self._new_native_threads():
            # A library that can survive a fork, such as NumPy's BLAS, stops its threads for one.
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            if names := self._new_native_threads():
                return f"started the thread {names[0]!r} in a C library"
        return None

    def _new_native_threads(self) -> list[str]:
        new = (name for thread, name in _native_threads().items() if thread not in self._native)
        return [name for name in new if name not in _HARMLESS_THREADS]


def _native_threads() -> dict[str, str]:
    """The name of each thread, by its id, where the system tells."""
    names = {}
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            names[path.parent.name] = path.read_text(errors="replace").strip()
    return names
