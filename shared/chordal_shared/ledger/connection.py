"""The connection to Redis: one for each thread, and repeated calls when it fails."""

import hashlib
import logging
import math
import os
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import resources
from typing import Any, TypeVar

import hiredis
import redis

from chordal_shared.errors import Unavailable

log = logging.getLogger("chordal.ledger")

T = TypeVar("T")
Command = Sequence[Any]
_SCANNED_AT_ONCE = 1000
_PASSING_ERRORS = (
    redis.ConnectionError,
    redis.TimeoutError,
    redis.OutOfMemoryError,
    redis.ReadOnlyError,
    redis.exceptions.ClusterDownError,
    redis.exceptions.TryAgainError,
)
_PASSING_REPLIES = ("BUSY", "MISCONF", "NOREPLICAS", "UNBLOCKED")
_DENIALS = (redis.AuthenticationError, redis.exceptions.NoPermissionError)


class Unreachable(Unavailable):
    """Redis is down, starting or failing over, and nothing need be changed for it to come back."""


class Misdirected(redis.ConnectionError):
    """Something answered, and is not what the URL says that it is."""


class NoReplica(Unreachable):
    """The primary answers, but too few of its replicas have what it has written."""

    code = "CH-1180"


class Script:
    """One or more Lua files, joined. Each may use what those before it define."""

    def __init__(self, *names: str) -> None:
        self.source = "".join(
            resources.files(__package__).joinpath(f"{name}.lua").read_text() for name in names
        )
        self.sha = hashlib.sha1(self.source.encode()).hexdigest()


_EVEN_IF_FULL = Script("even_if_full")


class _Local(threading.local):
    """What belongs to one thread."""

    connection: Any = None
    failures = 0
    is_recovering = False
    longest_stall = math.inf
    line = ""
    replicas_in_step = replicas_last_time = 0
    reading: Any = None


class Connection:
    """Sends commands. Each must be safe to repeat, since a reply can be lost after it took effect.

    `patience` is for how many seconds a failing call is repeated. A refused login or command takes an
    operator to put right, so only endless patience waits for that.

    This class is for a single server, whose answers are final. `replicated` says what it means to confirm.
    """

    may_fail_over = in_cluster = False
    confirms_reads = True

    def __init__(self, pool: redis.ConnectionPool, address: str, patience: float) -> None:
        self.address = address
        self.patience = patience
        self.failed_at = self._recovered_from = 0.0
        self.after_failure: Callable[[], None] | None = None
        """Called before the next command, as the server may have come back with other data."""
        self._pool = pool
        self._local = _Local()

    @property
    def replicas_needed(self) -> int:
        """How many must have a write before it is confirmed."""
        return 0

    def call(self, *command: Any, binary: bool = False, may_be_lost: bool = False) -> Any:
        return self.batch((command,), binary=binary, may_be_lost=may_be_lost)[0]

    def call_if_allowed(self, *command: Any) -> Any:
        """As `call`, but returns None if the server lacks the command or keeps it from this user."""
        with suppress(redis.ResponseError):
            return self.batch((command,), optional=True)[0]
        return None

    def call_even_if_full(self, name: str, key: str, *args: Any) -> Any:
        """Sends a command that adds nothing, but that Redis would refuse at `maxmemory` in case it did."""
        return self.run(_EVEN_IF_FULL, (key,), name, *args)

    def batch(
        self,
        commands: Sequence[Command],
        *,
        binary: bool = False,
        optional: bool = False,
        may_be_lost: bool = False,
    ) -> list[Any]:
        first_failure = None
        while True:
            try:
                if self.failed_at > self._recovered_from:
                    self._recover()
                return self._exchange(commands, binary, may_be_lost)
            except redis.RedisError as error:
                is_forbidden = isinstance(error, redis.exceptions.NoPermissionError)
                if not _may_pass(error) or (optional and is_forbidden):
                    raise
                if isinstance(error, _DENIALS) and self.patience < math.inf:
                    raise self.explain(error) from None
                self._local.failures += 1
                self.failed_at = now = time.monotonic()
                if first_failure is None:
                    first_failure = now
                    log.info("Redis at %s failed: %s", self.address, error)
                if now - first_failure >= self.patience:
                    raise self.explain(error) from None
                time.sleep(min(0.02 + (now - first_failure) / 4, 0.5))

    def run(self, script: Script, keys: Sequence[str], *args: Any, after: Command = ()) -> Any:
        """`after` is a command to send before it, in the same round trip."""
        command = ("EVALSHA", script.sha, len(keys), *keys, *args)
        try:
            return self.batch((after, command) if after else (command,))[-1]
        except redis.exceptions.NoScriptError:
            return self.call("EVAL", script.source, len(keys), *keys, *args)

    def provisional(self) -> AbstractContextManager[None]:
        """In this block, this thread's reads are confirmed only by its next write, or by `confirm`.

        If the primary changes before that, the rest of the block's commands raise `Unavailable`.
        """
        return nullcontext()

    def confirming(self) -> AbstractContextManager[None]:
        """Undoes `provisional` for this block."""
        return nullcontext()

    def confirm(self) -> None:
        """Returns once no failover can lose what this thread has read."""

    def confirmed(self, read: Callable[[], T], only_if: Callable[[T], object] | None = None) -> T:
        """Calls `read` provisionally and confirms once, or not at all if its result fails `only_if`.

        It is called again if the primary changes. Inside `provisional`, confirming is left to that block.
        """
        return read()

    def shortage(self, *, look: bool = False) -> str | None:
        """Why writes are not being confirmed. Without `look`, it tries only if the process has waited."""
        return None

    def waiting_for_replicas(self, seconds: float) -> AbstractContextManager[None]:
        """In this block, this thread raises `NoReplica` after that long, though never within a second."""
        return nullcontext()

    def first_time(self, key: str, lowest: int | str = "-inf") -> float | None:
        """The earliest time, in seconds, of a sorted set whose scores are milliseconds."""
        first = self.call("ZRANGEBYSCORE", key, lowest, "+inf", "WITHSCORES", "LIMIT", 0, 1)
        return float(first[1]) / 1000 if first else None

    def scan_hash(self, key: str) -> Iterator[tuple[bytes, bytes]]:
        return (pair for page in self._scan(("HSCAN", key)) for pair in pairs(page))

    def scan_keys(self, pattern: str) -> Iterator[bytes]:
        return (key for page in self._scan(("SCAN",), "MATCH", pattern) for key in page)

    def close(self) -> None:
        """Closes this thread's connection. Those of other threads close as they are collected."""
        self._connection().disconnect()

    def new_socket(self) -> socket.socket:
        """Logs in to the primary anew, for an exchange that is not in commands and replies."""
        connection = self._pool.connection_class(**self._pool.connection_kwargs)
        connection.connect()
        # Its parser would read ahead into what follows an answer.
        link: socket.socket = connection._sock
        connection._sock = None
        return link

    def _scan(self, command: Command, *options: str) -> Iterator[list[bytes]]:
        cursor, failures = None, 0
        while cursor != b"0":
            following, page = self.call(
                *command, cursor or 0, *options, "COUNT", _SCANNED_AT_ONCE, binary=True
            )
            # A cursor means nothing to another server, or to one that has restarted.
            cursor = following if cursor is None or self._local.failures == failures else None
            failures = self._local.failures
            yield page

    def explain(self, error: Exception) -> Unavailable:
        if isinstance(error, redis.AuthenticationError):
            return Unavailable(f"Redis at {self.address} refused the password: {error}")
        if isinstance(error, redis.exceptions.NoPermissionError):
            return Unavailable(f"Redis at {self.address} must grant its user more: {error}", code="CH-1065")
        kind = Unreachable if _is_outage(error) else Unavailable
        return kind(f"cannot use Redis at {self.address}: {error}")

    def _recover(self) -> None:
        if self.after_failure is None or self._local.is_recovering:
            return
        failed_at, self._local.is_recovering = self.failed_at, True
        try:
            with suppress(Unavailable):
                self.after_failure()
        finally:
            self._recovered_from, self._local.is_recovering = failed_at, False

    def _exchange(self, commands: Sequence[Command], binary: bool, may_be_lost: bool = False) -> list[Any]:
        connection = self._connection()
        try:
            # The client's own packing costs more than a step's rules.
            packed = b"".join(map(hiredis.pack_command, map(tuple, commands)))
            connection.send_packed_command((packed,), check_health=False)
            return [connection.read_response(disable_decoding=binary) for _ in commands]
        except BaseException:
            # An unread reply would be taken for the next command's.
            connection.disconnect()
            raise

    def _connection(self) -> Any:
        connection = self._local.connection
        if connection is None or connection.pid != os.getpid():
            connection = self._pool.connection_class(**self._pool.connection_kwargs)
            self._local.connection = connection
        return connection


def pairs(flat: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Pairs up a reply in which names and values alternate."""
    return zip(flat[::2], flat[1::2], strict=True)


def stream_time(entry_id: str) -> float:
    """When a stream's entry was added, in seconds."""
    return int(entry_id.partition("-")[0]) / 1000


def _is_outage(error: Exception) -> bool:
    cause = error.__cause__ or error.__context__
    is_tls = isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError)
    # A socket's file appears when its server starts, and a certificate's does not.
    lacks_file = isinstance(cause, FileNotFoundError | PermissionError) and re.search(r":\d+\. ", str(error))
    outages = redis.ConnectionError, redis.TimeoutError, redis.exceptions.ClusterDownError
    return isinstance(error, outages) and not (is_tls or lacks_file or isinstance(error, Misdirected))


def _may_pass(error: redis.RedisError) -> bool:
    """Whether it is about the state of the server, and not about the command or the data."""
    return isinstance(error, (*_PASSING_ERRORS, *_DENIALS)) or str(error).startswith(_PASSING_REPLIES)
