"""The connection to a Redis that can fail over. It hands on nothing that a failover could take back.

Redis answers before its replicas have a write. So this connection *confirms* each batch: in the same round
trip it waits until a majority of the servers have on disk all that the primary has done so far. To the
caller, a failover then looks like a restart.

A read is confirmed too, since it may show another process's write that no replica has yet. The wait covers
only what its own connection has changed, and neither a read nor a repeated write changes anything, so
`confirm.lua` always makes a change first.

A majority is enough if the primary has stopped. But a running primary can be replaced too, and may then go on
with one replica after the other has been promoted. So it waits a moment for every replica that is in step,
and when fewer answer than before it first makes sure that no failover has begun.

Confirming is the default, and there are three ways to do without it:

    may_be_lost=True          for one batch whose loss does no harm, such as a heartbeat
    provisional(), confirmed  for many reads, which are then confirmed together before anything rests on them
    confirms_reads = False    for a worker, which acts only on the replies to its writes
"""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import redis
from redis.utils import str_if_bytes

from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.ledger.address import Node
from chordal_shared.ledger.connection import Command, Connection, NoReplica, Script, T
from chordal_shared.ledger.keys import Keys
from chordal_shared.ledger.route import Route

log = logging.getLogger("chordal.ledger")

_CONFIRM = Script("confirm")
_WAIT_MS, _WAIT_FOR_ALL_MS = 500, 100
_LAG_IGNORED_FOR = 3.0
_FIRST_WARNING, _WARN_EVERY = 1.5, 15.0
_LINE = re.compile(r"master_replid:(\w+)")
_IN_STEP = re.compile(r"state=online,offset=\d+,lag=[01]\b")
_STANDING = ("INFO", "replication")
_NOT_ABOUT_RUNS = {"BGREWRITEAOF", "BLPOP", "CONFIG", "INFO", "PING", "PUBSUB", "TIME"}
_READS = _NOT_ABOUT_RUNS | {
    *("EXEC", "EXISTS", "GET", "LINDEX", "LLEN", "LRANGE", "MGET", "MULTI", "PTTL", "SCAN", "TTL"),
    *("HEXISTS", "HGET", "HGETALL", "HKEYS", "HLEN", "HMGET", "HSCAN", "HSTRLEN", "HVALS"),
    *("SCARD", "SISMEMBER", "SMEMBERS", "SMISMEMBER", "SSCAN", "XLEN", "XRANGE", "XREAD", "XREVRANGE"),
    *("ZCARD", "ZCOUNT", "ZINTER", "ZMSCORE", "ZRANGE", "ZRANGEBYLEX", "ZRANGEBYSCORE", "ZRANK"),
    *("ZLEXCOUNT", "ZREVRANGE", "ZREVRANGEBYLEX", "ZREVRANGEBYSCORE", "ZREVRANK", "ZSCAN", "ZSCORE"),
}
"""Any other command is taken for a write."""


class ReadsInDoubt(Unavailable):
    """The primary changed, and may not have what was provisionally read from the one before."""

    code = "CH-1182"


@dataclass(slots=True)
class _Reading:
    line: str | None = None
    """The line of replication from which it has read something that is not confirmed yet."""


class ReplicatedConnection(Connection):
    """It follows the primary along `route`. With `confirms` false it waits for no replica."""

    may_fail_over = True

    def __init__(self, route: Route, keys: Keys, timeout: float, *, confirms: bool) -> None:
        pool = route.address.pool(timeout, connection_class=route.connection_class)
        super().__init__(pool, route.address.shown, patience=0)
        self.route, self.confirms, self.in_cluster = route, confirms, keys.in_cluster
        self._keys = keys
        self._stalled_since: float | None = None
        self._warned_at = self._lagging_until = -math.inf

    @property
    def replicas_needed(self) -> int:
        """With the primary they are a majority, so two primaries can never both have a write confirmed."""
        if not self.confirms:
            return 0
        known = (self.route.latest or self.route.find()).replicas
        return max((known + 1) // 2, 0 if self.in_cluster else 1)

    def provisional(self) -> AbstractContextManager[None]:
        return self._in(self._local.reading or _Reading())

    def confirming(self) -> AbstractContextManager[None]:
        return self._in(None)

    def confirm(self) -> None:
        reading = self._local.reading
        if reading.line if reading else not self.confirms_reads:
            self.batch(())

    def confirmed(self, read: Callable[[], T], only_if: Callable[[T], object] | None = None) -> T:
        if self._local.reading:
            return read()
        while True:
            with suppress(ReadsInDoubt), self.provisional():
                try:
                    found = read()
                except ChordalError as error:
                    if not isinstance(error, Unavailable):
                        self.confirm()  # That there is no such run is an answer too.
                    raise
                if only_if is None or only_if(found):
                    self.confirm()
                return found

    def shortage(self, *, look: bool = False) -> str | None:
        if look or self._stalled_since is not None:
            try:
                with self.confirming(), self.waiting_for_replicas(0):
                    self.batch(())
            except NoReplica as error:
                return error.message
        return None

    @contextmanager
    def waiting_for_replicas(self, seconds: float) -> Iterator[None]:
        outer, self._local.longest_stall = self._local.longest_stall, seconds
        try:
            yield
        finally:
            self._local.longest_stall = outer

    @contextmanager
    def _in(self, reading: _Reading | None) -> Iterator[None]:
        outer, self._local.reading = self._local.reading, reading
        try:
            yield
        finally:
            self._local.reading = outer

    def _recover(self) -> None:
        with self._in(_Reading()):
            super()._recover()

    def _exchange(self, commands: Sequence[Command], binary: bool, may_be_lost: bool = False) -> list[Any]:
        local = self._local
        if self.confirms and not self._connection().is_connected:
            local.line, local.replicas_in_step = _standing(super()._exchange((_STANDING,), False)[0])
            local.replicas_last_time = self.route.find().replicas
        names = {command[0] for command in commands}
        if may_be_lost or (names and names <= _NOT_ABOUT_RUNS) or not self.replicas_needed:
            return self._send(commands, binary)
        reading, is_write = local.reading, not names <= _READS
        if reading and reading.line not in (None, local.line):
            raise ReadsInDoubt(f"the primary of Redis at {self.address} changed while it was being read")
        if commands and not is_write and (reading or not self.confirms_reads):
            replies = self._send(commands, binary)
            if reading:
                reading.line = local.line
            return replies
        if is_write and self._stalled_since is not None:
            # A write that was reported as failed would otherwise take effect once a replica is back.
            self._send_confirmed((), False, is_write=False)
        replies = self._send_confirmed(commands, binary, is_write=is_write)
        if reading:
            reading.line = None
        return replies

    def _send(self, commands: Sequence[Command], binary: bool) -> list[Any]:
        if not self.in_cluster:
            return super()._exchange(commands, binary)
        # While a hash slot is moving, a command that names a missing key is turned away. Without one, a
        # script could be stopped half-way by a key that it had just emptied, and SCAN could miss keys.
        absent = self._keys.absent
        guarded = [_with_key(command, absent) for command in commands]
        if any(command[0] == "SCAN" for command in commands):
            guarded.append(("EXISTS", absent))
        return super()._exchange(guarded, binary)[: len(commands)]

    def _send_confirmed(self, commands: Sequence[Command], binary: bool, *, is_write: bool) -> list[Any]:
        local, started, needed = self._local, time.monotonic(), self.replicas_needed
        wanted = needed if started < self._lagging_until else max(needed, local.replicas_in_step)
        waits = _waits(wanted, _WAIT_FOR_ALL_MS if wanted > needed else _WAIT_MS)
        change = ("EVAL", _CONFIRM.source, 1, self._keys.confirmed)
        while True:
            try:
                *replies, info, _, (here, count) = self._send((*commands, change, *waits), binary)
                break
            except redis.ResponseError as error:
                if not str(error).startswith("NOREPLICAS"):  # The server's own min-replicas-to-write.
                    raise
                self._note_stall(started, 0, is_sent=False)
                time.sleep(_WAIT_MS / 1000)
        while True:
            line, local.replicas_in_step = _standing(info)
            if line != local.line:
                self._connection().disconnect()
                raise redis.ConnectionError("it has been a replica since this connection was made")
            if here and count >= needed:
                break
            if time.monotonic() - started >= _WAIT_MS / 1000:
                self._note_stall(started, count, is_sent=is_write)
            needed = self.replicas_needed
            _, (here, count), info = self._send((*_waits(needed, _WAIT_MS), _STANDING), False)
        # A replica that has not answered may have been promoted, even if it has been missing for some time.
        has_dropped = count < max(wanted, local.replicas_last_time)
        is_short = not self.in_cluster and count < (self.route.latest or self.route.find()).replicas
        if (has_dropped or is_short) and self.route.is_replacing(self._primary(), is_routine=not has_dropped):
            self._connection().disconnect()
            raise redis.ConnectionError("another server is taking the primary's place")
        if count < wanted:
            self._lagging_until = time.monotonic() + _LAG_IGNORED_FOR
        local.replicas_last_time = min(count, wanted)
        self._note_progress()
        return replies

    def _primary(self) -> Node:
        return Node(self._connection().host, self._connection().port)

    def _note_stall(self, started: float, count: int, *, is_sent: bool) -> None:
        """Raises `NoReplica` if patience is over. It counts from when any thread first had to wait."""
        self.failed_at = now = time.monotonic()
        since = self._stalled_since = min(self._stalled_since or started, started)
        needed = self.replicas_needed
        problem = (
            f"the primary of Redis at {self._primary()} needs {needed} "
            f"replica{'s' * (needed > 1)} to have each write on disk, and has {count or 'none'}"
        )
        if now - since >= min(self.patience, self._local.longest_stall):
            unknown = ". The change that was asked for may yet take effect" * is_sent
            raise NoReplica(f"{problem}; work waits until a replica is back{unknown}")
        if now - since >= _FIRST_WARNING and now - self._warned_at >= _WARN_EVERY:
            self._warned_at = now
            log.warning("waiting for a replica: %s", problem)

    def _note_progress(self) -> None:
        if (since := self._stalled_since) is not None:
            self._stalled_since = None
            if self._warned_at > since:
                log.info("Redis's replicas are confirming writes again")


def _waits(replicas: int, milliseconds: int) -> tuple[Command, Command]:
    # A replica reports what it had synced before it read the request, and then nothing for a second. So the
    # first request lets it sync, and the second has it say so.
    return ("WAIT", replicas, milliseconds), ("WAITAOF", 1, replicas, milliseconds)


def _standing(info: str | bytes) -> tuple[str, int]:
    """The id that the primary shares with its replicas alone, and how many of those keep up with it."""
    line = _LINE.search(text := str_if_bytes(info))
    return line[1] if line else "unknown", len(_IN_STEP.findall(text))


def _with_key(command: Command, key: str) -> Command:
    if command[0] not in ("EVAL", "EVALSHA"):
        return command
    name, script, count, *rest = command
    return name, script, count + 1, *rest[:count], key, *rest[count:]
