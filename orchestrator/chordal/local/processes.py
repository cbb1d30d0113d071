"""Starts the worker processes of local mode, and says why one has gone."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from chordal.local import guard
from chordal_shared.errors import Unavailable
from chordal_shared.settings import Settings
from chordal_shared.store.folder import make_private_folder

LOGS_KEPT = 20
CANNOT_START = 2
TAIL_BYTES = 8192


StartGuard = Callable[[Mapping[str, str], int, int], guard.Child]
"""Starts a guard, given its environment, the descriptor that it writes to, and the lock that it inherits."""


def spawn_guard(
    module: str, arguments: Sequence[str], environment: Mapping[str, str], output: int, users_lock: int
) -> guard.Child:
    """Has a fresh interpreter guard another, which runs the module."""
    python = [sys.executable, "-P"]
    # In a session of its own, Ctrl-C at the terminal cannot interrupt a step half-way.
    return subprocess.Popen(
        [*python, guard.__file__, *python, "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        env=environment,
        pass_fds=[users_lock],
        start_new_session=True,
    )


class GuardedProcess:
    """A worker, or Flower, run by `guard.py`. `pid` is the guard's, which leads the session that they share.

    It inherits `users_lock`, and writes to a new file in the folder `logs`, or else to standard error.
    """

    def __init__(self, start: StartGuard, settings: Settings, users_lock: int, logs: Path | None) -> None:
        self.log = new_log(logs) if logs else None
        with self.log.open("ab") if self.log else nullcontext() as log:
            output = log.fileno() if log else 2
            self._guard = start(os.environ | settings.to_environment(), output, users_lock)
        self.pid = self._guard.pid
        self._status: int | None = None

    @property
    def running(self) -> bool:
        if self._status is None:
            self._status = self._guard.poll()
            if (self._status or 0) < 0:
                guard.kill_session(self.pid)  # The guard was killed before it could do this.
        return self._status is None

    def check(self) -> None:
        """Raises `Unavailable`, with the end of its log, if the worker has ended."""
        if self.running:
            return
        status = self._guard.wait()
        said = last_lines(self.log) if self.log else ""
        if status == CANNOT_START and said:
            raise Unavailable(f"the local worker could not start: {said}", code="CH-1014")
        detail = f". Its log, {self.log}, ends:\n{said}" if said else ""
        raise Unavailable(f"the local worker {how_it_ended(status)}{detail}", code="CH-1014")

    def drain(self) -> None:
        if self.running:
            self._guard.terminate()

    def kill(self) -> None:
        if self.running:
            guard.kill_session(self.pid)
            self._guard.kill()  # One that has only just been forked leads no session yet.
        self._status = self._guard.wait()
        if isinstance(self._guard, subprocess.Popen):
            self._guard.communicate()  # Closes its lifeline.


def new_log(folder: Path) -> Path:
    """Creates an empty log file, and removes the oldest."""
    make_private_folder(folder)
    with suppress(FileNotFoundError):  # Another command is pruning too.
        for old in sorted(folder.glob("worker-*.log"), key=lambda log: log.stat().st_mtime)[: 1 - LOGS_KEPT]:
            old.unlink()
    with tempfile.NamedTemporaryFile(prefix="worker-", suffix=".log", dir=folder, delete=False) as log:
        return Path(log.name)


def last_lines(log: Path, count: int = 30) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-count:]).strip()
    except OSError:
        return ""


def how_it_ended(status: int) -> str:
    """Describes an exit status, as `subprocess` gives it or as a shell does: 128 plus a signal's number."""
    number = -status if status < 0 else status - 128
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names[number]}" if number in names else f"exited with status {status}"
