"""A fleet's ledger: opening it, and applying writes."""

import logging
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from os import getpid
from typing import Any

import msgspec
import redis

from chordal_shared.errors import Unavailable
from chordal_shared.ledger.connecting import address_of, connect, keys_of
from chordal_shared.ledger.connection import Command, Connection, Script
from chordal_shared.ledger.durability import check_server
from chordal_shared.ledger.keys import FIRST_LEDGER_FORMAT, LEDGER_FORMAT, Keys
from chordal_shared.ledger.permissions import check_serving, check_writing
from chordal_shared.ledger.terms import KnownCounts, Term
from chordal_shared.ledger.write import PrimaryChanged, Reply, Restored, Write
from chordal_shared.settings import Settings

log = logging.getLogger("chordal.ledger")

_WRITE = Script("bulk", "shares", "reservations", "offers", "allowances", "sums", "write")
_READ_BATCH = 2000
_MOST_IN_A_CALL = 256
_MOST_BYTES_IN_A_CALL = 1_000_000
BEYOND_ANY_COUNT = 10_000_000_000
_PATIENCE = 10.0
_PATIENCE_FOR_A_FAILOVER = 40.0
"""Unless it is told otherwise, Sentinel waits for 30 s before it begins one."""
_encode = msgspec.json.Encoder().encode
_decode_replies = msgspec.json.Decoder(list[Reply], strict=False).decode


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
        self.keys = Keys(settings.namespace, in_cluster=connection.in_cluster)
        self._clock = clock
        self._writer = _Writer()
        self._checked_at = math.inf
        """When the server was last found fit to write to. A simulation never checks."""
        self._keeps_terms = False
        self.fleet_id, self.epoch, self.term, writes = self._join()
        self._counts = KnownCounts(0 if connection.replicas_needed else writes)

    @classmethod
    def open(cls, settings: Settings, *, patience: float | None = None) -> "Ledger":
        """Connects, or fails at once unless a failover is under way.

        Calls that fail are repeated for `patience` seconds, which also bounds the wait for that failover.
        """
        connection = connect(settings)
        if connection.may_fail_over:
            connection.patience = min(_PATIENCE_FOR_A_FAILOVER, math.inf if patience is None else patience)
        check_server(connection, settings.durability)
        if connection.replicas_needed:
            from chordal_shared.ledger.replication import check_topology

            check_topology(connection, keys_of(settings), settings.durability)
        ledger = cls(connection, settings)
        connection.patience = (connection.patience or _PATIENCE) if patience is None else patience
        ledger._checked_at = -math.inf
        return ledger

    @property
    def seen(self) -> int:
        """The highest count of writes that this process knows the ledger to have reached for good."""
        return self._counts.highest

    def check_access(self) -> None:
        """Raises `Unavailable` if Redis's user lacks a command, a key or a channel that a worker needs."""
        check_serving(self.connection, self.keys, address_of(self.settings).database)

    def _check_again(self) -> None:
        """Checks the server, which may have been reconfigured or replaced since it was last checked."""
        while True:
            started = time.monotonic()
            try:
                self._keeps_terms |= check_server(self.connection, self.settings.durability)
                check_writing(self.connection, self.keys)
                self._checked_at = started
                return
            except Unavailable as error:
                if self.connection.patience < math.inf:
                    raise
                log.warning("nothing is written while %s", error)
                time.sleep(1.0)

    def _join(self) -> tuple[str, int, Term, int]:
        fleet = self.keys.fleet
        read = ("HMGET", fleet, "format", "id", "epoch", "term", "writes")
        version, fleet_id, epoch, term, writes = self.connection.call(*read, may_be_lost=True)
        if fleet_id is None:
            initial = {"format": LEDGER_FORMAT, "id": secrets.token_hex(8)}
            create = [("HSETNX", fleet, name, value) for name, value in initial.items()]
            version, fleet_id, epoch, term, writes = self.connection.batch([*create, read])[-1]
        self.check_format(version, (FIRST_LEDGER_FORMAT, LEDGER_FORMAT))
        return fleet_id, int(epoch or 0), Term.parse(term), int(writes or 0)

    def check_format(self, version: str | None, accepted: tuple[str, ...]) -> None:
        if version not in accepted:
            raise Unavailable(
                f"namespace {self.settings.namespace!r} at {self.connection.address} "
                f"has ledger format {version}, and this version of Chordal reads format {LEDGER_FORMAT}",
                code="CH-1004",
            )

    def write(self) -> Write:
        return Write(self.keys, self.settings.lease)

    def apply(self, write: Write) -> Reply:
        """Applies the write, or raises a `Rejected`."""
        (outcome,) = self.apply_many((write,))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def apply_many(self, writes: Sequence[Write]) -> list[Reply | Exception]:
        """Applies the writes in order, in one round trip unless they are very many or very large.

        Each is applied whole or not at all, whatever becomes of the others. It never raises: for each write
        it returns the reply, or what `apply` would have raised.
        """
        outcomes: dict[int, Reply | Exception] = {}
        waiting = deque(enumerate(writes))
        try:
            while waiting:
                epoch, term = self.epoch, self.term  # Another thread may learn of a new one meanwhile.
                sent, keys, texts = _pack(waiting, epoch, term, outcomes)
                replies = self._send(epoch, term, keys, texts, sent[0][1].waits_for) if sent else []
                if replies is None:
                    waiting.extendleft(reversed(sent))
                    continue
                for (place, write), reply in zip(sent, replies, strict=True):
                    if reply.refused == "full":
                        waiting.append((place, write))  # Without those that are exempt, it waits for room.
                    else:
                        outcomes[place] = _error_for(write, reply) if reply.refused else reply
        except Exception as error:
            return [outcomes.get(place, error) for place in range(len(writes))]
        return [outcomes[place] for place in range(len(writes))]

    def _send(
        self, epoch: int, term: Term, keys: list[str], texts: list[bytes], after: Command
    ) -> list[Reply] | None:
        """Returns None, with nothing written, if another term has begun."""
        if self._checked_at < max(self.connection.failed_at, time.monotonic() - self.settings.lease):
            self._check_again()
        writer = self._writer
        if writer.pid != (pid := getpid()):
            # A forked process must not carry on its parent's series.
            writer.id, writer.pid = secrets.token_hex(8), pid
        writer.serial += 1
        now = int(self._clock() * 1000) if self._clock else 0
        counts, unshown = self._counts, self._counts.unshown
        known_term = self._keeps_terms and term.text
        about_writer = _encode((writer.serial, epoch, known_term, now, counts.highest, *unshown))
        keys = [self.keys.fleet, self.keys.writer(writer.id), *keys]
        replies = _decode_replies(self.connection.run(_WRITE, keys, about_writer, *texts, after=after))
        if replies[0].refused == "epoch":
            self.epoch = replies[0].epoch
            raise Restored
        if replies[0].refused == "term":
            self.term = Term.parse(replies[0].term)
            return None
        counts.accept(max([reply.writes for reply in replies]), unshown, self.term)
        return replies

    def apply_anyway(self, write: Write) -> Reply:
        """Applies a write that rests on nothing remembered, and so holds after a restore too."""
        while True:
            try:
                return self.apply(write)
            except Restored:
                continue

    def recall(self, *counts: int) -> None:
        """Takes word that the ledger once reached these counts. If it has not, it has been restored."""
        if self._counts.hear(counts, self.term):
            self.apply_anyway(self.write())

    def begin_epoch(self) -> None:
        """Has the ledger treat itself as restored."""
        self.apply_anyway(self.write())  # It learns the count.
        self.recall(self.seen + BEYOND_ANY_COUNT)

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


def _pack(
    waiting: deque[tuple[int, Write]], epoch: int, term: Term, outcomes: dict[int, Reply | Exception]
) -> tuple[list[tuple[int, Write]], list[str], list[bytes]]:
    """Takes as many writes as suit one call of the script, and gives their keys and their texts."""
    sent, size = [], 0
    texts: list[bytes] = []
    keys: list[str] = []
    while waiting and len(texts) < _MOST_IN_A_CALL and size < _MOST_BYTES_IN_A_CALL:
        place, write = waiting.popleft()
        try:
            if write.epoch not in (None, epoch):
                raise Restored
            if write.term is not None and write.term != term:
                raise PrimaryChanged
            own = write.positions
            text = _encode((len(keys) + 2, len(own), write.guards, write.commands, write.exemption))
        except Exception as error:
            outcomes[place] = error
            continue
        sent.append((place, write))
        texts.append(text)
        keys += own
        size += len(text)
    return sent, keys, texts


def _error_for(write: Write, reply: Reply) -> Exception:
    if reply.refused == "error":
        return redis.ResponseError(reply.error)
    rejection, subject = write.rejections[reply.guard - 1]
    return rejection(subject)
