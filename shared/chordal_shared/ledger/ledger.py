"""A fleet's ledger: opening it, and applying writes."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from os import getpid
from typing import Any

import msgspec

from chordal_shared.errors import Unavailable
from chordal_shared.ledger.address import Address
from chordal_shared.ledger.connection import Connection, Script
from chordal_shared.ledger.durability import check_server
from chordal_shared.ledger.keys import FIRST_LEDGER_FORMAT, LEDGER_FORMAT, Keys
from chordal_shared.ledger.permissions import check_serving, check_writing
from chordal_shared.ledger.write import Reply, Restored, Write
from chordal_shared.settings import Settings

log = logging.getLogger("chordal.ledger")

_WRITE = Script("write")
_READ_BATCH = 2000
_BEYOND_ANY_COUNT = 10_000_000_000
_encode = msgspec.json.Encoder().encode
_decode_reply = msgspec.json.Decoder(Reply).decode


class _Writer(threading.local):
    id = ""
    serial = pid = 0


class Ledger:
    """One process's connection to a fleet's ledger. `clock` replaces Redis's time, for simulations."""

    def __init__(
        self, connection: Connection, settings: Settings, clock: Callable[[], float] | None = None
    ) -> None:
        self.connection = connection
        self.settings = settings
        self.keys = Keys(settings.namespace)
        self._clock = clock
        self._writer = _Writer()
        self._checked_at = math.inf
        """When the server was last found fit to write to. A simulation never checks."""
        self.fleet_id, self.epoch, self.seen = self._join()

    @classmethod
    def open(cls, settings: Settings, *, patience: float = 10.0) -> "Ledger":
        """Connects, or fails at once. Later calls that fail are repeated for `patience` seconds."""
        if settings.url is None:
            raise Unavailable("CHORDAL_URL is not set, and no URL was given")
        timeout = min(max(settings.lease / 2, 2.0), 5.0)
        address = Address(settings.url)
        if address.may_fail_over and settings.durability != "relaxed":
            raise Unavailable(
                "a Sentinel failover can lose an acknowledged write, and so repeat an effect; "
                "to accept that, set CHORDAL_DURABILITY=relaxed"
            )
        connection = Connection(address.pool(timeout), address.shown, patience=0)
        check_server(connection, settings.durability)
        ledger = cls(connection, settings)
        connection.patience, ledger._checked_at = patience, -math.inf
        return ledger

    def check_access(self) -> None:
        """Raises `Unavailable` if Redis's user lacks a command, a key or a channel that a worker needs."""
        check_serving(self.connection, self.keys, Address(self.settings.url or "").database)

    def _check_again(self) -> None:
        """Checks the server, which may have been reconfigured or replaced since it was last checked."""
        while True:
            started = time.monotonic()
            try:
                check_server(self.connection, self.settings.durability)
                check_writing(self.connection, self.keys)
                self._checked_at = started
                return
            except Unavailable as error:
                if self.connection.patience < math.inf:
                    raise
                log.warning("nothing is written while %s", error)
                time.sleep(1.0)

    def _join(self) -> tuple[str, int, int]:
        fleet = self.keys.fleet
        read = ("HMGET", fleet, "format", "id", "epoch", "writes")
        version, fleet_id, epoch, writes = self.connection.call(*read)
        if fleet_id is None:
            initial = {"format": LEDGER_FORMAT, "id": secrets.token_hex(8)}
            create = [("HSETNX", fleet, name, value) for name, value in initial.items()]
            version, fleet_id, epoch, writes = self.connection.batch([*create, read])[-1]
        self.check_format(version, (FIRST_LEDGER_FORMAT, LEDGER_FORMAT))
        return fleet_id, int(epoch or 0), int(writes or 0)

    def check_format(self, version: str | None, accepted: tuple[str, ...]) -> None:
        if version not in accepted:
            raise Unavailable(
                f"namespace {self.settings.namespace!r} at {self.connection.address} "
                f"has ledger format {version}, and this version of Chordal reads format {LEDGER_FORMAT}",
                code="CH-1004",
            )

    def write(self) -> Write:
        return Write(self.keys, self.settings.lease)

    def apply(self, write: Write, *, epoch: int | None = None) -> Reply:
        """Applies the write, or raises a `Rejected`. `epoch` is the one under which the writer read."""
        if self._checked_at < max(self.connection.failed_at, time.monotonic() - self.settings.lease):
            self._check_again()
        writer = self._writer
        if writer.pid != (pid := getpid()):
            # A forked process must not carry on its parent's series.
            writer.id, writer.pid = secrets.token_hex(8), pid
        writer.serial += 1
        now = int(self._clock() * 1000) if self._clock else 0
        known_epoch = self.epoch if epoch is None else epoch
        request = _encode(
            (writer.serial, known_epoch, self.seen, now, write.guards, write.commands, write.exemption)
        )
        keys = (self.keys.fleet, self.keys.writer(writer.id), *write.positions)
        reply = _decode_reply(self.connection.run(_WRITE, keys, request))
        if reply.refused == "epoch":
            self.epoch = reply.epoch
            raise Restored
        if reply.refused:
            rejection, subject = write.rejections[reply.guard - 1]
            raise rejection(subject)
        self.seen = max(self.seen, reply.writes)
        return reply

    def apply_anyway(self, write: Write) -> Reply:
        """Applies a write that rests on nothing remembered, and so holds after a restore too."""
        while True:
            try:
                return self.apply(write)
            except Restored:
                continue

    def recall(self, writes: int) -> None:
        """Takes word that the ledger once got this far. If it has not, it has been restored."""
        if writes > self.seen:
            self.seen = writes
            self.apply_anyway(self.write())

    def begin_epoch(self) -> None:
        """Has the ledger treat itself as restored."""
        self.recall(self.seen + _BEYOND_ANY_COUNT)

    def now(self) -> float:
        if self._clock:
            return self._clock()
        seconds, microseconds = self.connection.call("TIME")
        return int(seconds) + int(microseconds) / 1e6

    def fields(self, key: str, names: Sequence[str], *, binary: bool = False) -> list[Any]:
        """Those fields of a hash, with None for each that is absent."""
        values = []
        for start in range(0, len(names), _READ_BATCH):
            values += self.connection.call("HMGET", key, *names[start : start + _READ_BATCH], binary=binary)
        return values
