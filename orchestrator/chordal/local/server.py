"""The private Redis of one home, shared by every command that is using that home.

Four `flock` locks coordinate them. The kernel frees a lock when its holder dies.

    gate     held by a command while it joins or leaves, so that they do so one at a time
    users    shared by the commands; the watcher waits to hold it alone, and then stops the server
    watcher  held by the watcher, so that a command can tell when a new one is needed
    server   held by the server, so that two never write the same data; its file names its process group
"""

import fcntl
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from chordal.local import server_watcher
from chordal.local.folders import lock_folder, make_own_folder, own_temporary_path
from chordal.local.installation import find_server, refuse_if_old
from chordal.local.processes import how_it_ended, last_lines
from chordal.local.server_watcher import try_lock
from chordal_shared.errors import Unavailable

SOCKET = "redis.sock"
# macOS allows 103 bytes. Other characters would need escaping in a URL, which clients undo differently.
USABLE_SOCKET_PATH = re.compile(r"[A-Za-z0-9_./-]{1,100}")
WATCHER_LOCK = "keeper"  # Commands of different versions may share a home, so the file keeps this name.
SILENCE_SECONDS = 30.0
LOG_FOLDER = "appendonlydir"
CONFIG = {
    "port": "0",
    "unixsocketperm": "600",
    "appendonly": "yes",
    "appendfsync": "always",
    "appenddirname": LOG_FOLDER,  # Unknown before 7.0, so an older server ends before it touches the data.
    "aof-load-truncated": "yes",
    "auto-aof-rewrite-min-size": "8mb",  # Every start replays the log.
    "maxmemory-policy": "noeviction",
    "save": "",
    "hz": "100",  # SIGTERM is acted on at the next tick.
}
# The shell records the pid, so no moment exists at which a server runs that the watcher cannot name.
RECORD_PID_AND_RUN = ["/bin/sh", "-c", 'echo $$ >&0 && exec "$@"', "sh"]


class Server:
    """One command's use of the server, from `join` to `leave`."""

    def __init__(self, folder: Path) -> None:
        self._folder = self._locks = folder
        self._log = folder / "redis.log"
        self._children: list[subprocess.Popen[bytes]] = []
        self.socket_path = folder / SOCKET
        self.users_lock = -1

    @property
    def locks(self) -> Path:
        """Where the home's lock files go, once the server has been joined."""
        return self._locks.parent

    def join(self) -> None:
        """Returns once the server answers. It then lasts until `users_lock` is closed everywhere."""
        make_own_folder(self._folder)
        self._locks = lock_folder(self._folder.parent) / self._folder.name
        make_own_folder(self._locks)
        with self._lock("gate") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            self.users_lock = self._open_lock("users")
            fcntl.flock(self.users_lock, fcntl.LOCK_SH)
            self.socket_path = self._choose_socket_path()
            self._ensure_watcher()
            self._ensure_answering()

    def leave(self) -> None:
        """Gives up the server. The last command to do so waits until it has stopped."""
        if self.users_lock < 0:
            return
        users_lock, self.users_lock = self.users_lock, -1
        try:
            # If the home has been deleted, the watcher still has its locks and needs no help.
            with suppress(OSError), self._lock("gate") as gate:
                fcntl.flock(gate, fcntl.LOCK_EX)
                self._ensure_watcher()
                fcntl.flock(users_lock, fcntl.LOCK_UN)
                if not self._has_users():
                    self._wait_for_children_and_watcher()
        finally:
            os.close(users_lock)
            for child in self._children:
                if child.poll() is None:
                    threading.Thread(target=child.wait, daemon=True).start()

    def check(self) -> None:
        if not self._is_listening():
            raise Unavailable(
                f"the local Redis has stopped. Run the same command again to carry on. Its log is {self._log}"
            )

    def _ensure_watcher(self) -> None:
        with self._lock(WATCHER_LOCK) as own, self._lock("users") as users, self._lock("server") as server:
            if not try_lock(own):
                return
            locks = (own, users, server)
            self._children.append(
                subprocess.Popen(
                    [sys.executable, "-I", "-S", server_watcher.__file__, *map(str, locks)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    pass_fds=locks,
                    start_new_session=True,
                )
            )

    def _ensure_answering(self) -> None:
        started = None
        deadline = time.monotonic() + SILENCE_SECONDS
        while True:
            started = started or self._start_unless_running()
            reply = self._ping()
            if reply.startswith(b"+PONG"):
                return
            if reply.startswith(b"-LOADING"):
                deadline = time.monotonic() + SILENCE_SECONDS
            if started and started.poll() is not None:
                refuse_if_old(find_server())
                raise self._failure(f"{how_it_ended(started.returncode)} as it started")
            if time.monotonic() > deadline:
                raise self._failure(f"has not answered on {self.socket_path} for {SILENCE_SECONDS:g} s")
            time.sleep(0.003)

    def _start_unless_running(self) -> "subprocess.Popen[bytes] | None":
        with self._lock("server") as lock:
            if not try_lock(lock) or self._is_listening():  # The lock's file may have been deleted.
                return None
            os.ftruncate(lock, 0)
            self.socket_path.unlink(missing_ok=True)
            _tidy_after_crash(self._folder)
            with self._log.open("wb") as log:
                server = subprocess.Popen(
                    RECORD_PID_AND_RUN + self._command(),
                    stdin=lock,
                    stdout=log,
                    stderr=log,
                    cwd=self._folder,
                    env=os.environ | {"LC_ALL": "C"},  # Redis will not start under a locale that is missing.
                    umask=0o077,
                    start_new_session=True,
                )
        self._children.append(server)
        return server

    def _command(self) -> list[str]:
        # A relative path, so that the server of a deleted home cannot remove its successor's socket.
        address = SOCKET if self.socket_path.parent == self._folder else str(self.socket_path)
        config = CONFIG | {"unixsocket": address}
        return [find_server(), *(word for name, value in config.items() for word in (f"--{name}", value))]

    def _choose_socket_path(self) -> Path:
        if USABLE_SOCKET_PATH.fullmatch(str(self._locks / SOCKET)):
            return self._locks / SOCKET
        found = self._folder.stat()
        return own_temporary_path(f"{found.st_dev}:{found.st_ino}").with_suffix(".sock")

    def _is_listening(self) -> bool:
        try:
            with self._connect():
                return True
        except (TimeoutError, BlockingIOError):
            return True  # Too busy to accept, but there.
        except (ConnectionError, FileNotFoundError):
            return False

    def _has_users(self) -> bool:
        with self._lock("users") as users:
            # Neither kind can be had while the watcher is stopping the server.
            return not try_lock(users) and try_lock(users, fcntl.LOCK_SH) and not self._watcher_is_gone()

    def _watcher_is_gone(self) -> bool:
        with self._lock(WATCHER_LOCK) as lock:
            return try_lock(lock)

    def _wait_for_children_and_watcher(self) -> None:
        deadline = time.monotonic() + 2 * server_watcher.SHUTDOWN_SECONDS
        while time.monotonic() < deadline:
            if self._watcher_is_gone() and all(child.poll() is not None for child in self._children):
                return
            time.sleep(0.002)

    @contextmanager
    def _connect(self) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(1)
            connection.connect(str(self.socket_path))
            yield connection

    def _ping(self) -> bytes:
        try:
            with self._connect() as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(64)
        except OSError:
            return b""

    def _failure(self, what: str) -> Unavailable:
        return Unavailable(f"the local Redis {what}. Its log, {self._log}, ends:\n{last_lines(self._log, 4)}")

    def _open_lock(self, name: str) -> int:
        return os.open(self._locks / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)

    @contextmanager
    def _lock(self, name: str) -> Iterator[int]:
        descriptor = self._open_lock(name)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _tidy_after_crash(folder: Path) -> None:
    """Removes an abandoned rewrite, and the zeros that a power cut can leave, which Redis cannot skip."""
    for abandoned_rewrite in folder.glob("temp-rewriteaof-*.aof"):
        abandoned_rewrite.unlink()
    for log in (folder / LOG_FOLDER).glob("*.incr.aof"):
        with log.open("r+b") as file:
            size = end = file.seek(0, os.SEEK_END)
            while end:
                start = max(0, end - 4096)
                end = start + len(os.pread(file.fileno(), end - start, start).rstrip(b"\0"))
                if end > start:
                    break
            if end < size:
                file.truncate(end)
