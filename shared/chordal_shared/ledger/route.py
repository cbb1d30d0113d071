"""Keeps a process's connections on the primary, wherever a failover or a resharding takes it.

A primary whose host has died, or is cut off, closes no connection: it only stops answering. So for as long
as the process has a connection, a thread keeps asking where the primary is, and breaks every connection
that leads elsewhere. Whoever was using one gets an error and connects again, as after a restart. The ledger,
the broker, the result backend and Flower all connect through `Route.connection_class`.
"""

import logging
import math
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import redis
from redis.exceptions import AskError, MovedError, TryAgainError

from chordal_shared.ledger.address import Address, Node
from chordal_shared.ledger.connection import Command

log = logging.getLogger("chordal.ledger")

ASKING_TIMEOUT = 1.0
_CONNECTING_TIMEOUT = 2.0
_WATCH_EVERY = 0.5
_FRESH_FOR = 0.1
_MOST_ASKED = 7
_WARNING_OF_A_PROMOTION = 0.05
"""A Sentinel shows that a failover has begun at least 0.1 s before it promotes a replica."""
_PASSED_OVER_FOR = 30.0


class Sighting(NamedTuple):
    """What one Sentinel, or one node of a cluster, says of the primary."""

    version: int
    """It rises with every failover, so the highest is the latest."""
    primary: Node
    replicas: int
    """How many servers could take its place, counting those that are down."""
    sentinels: int = 0
    quorum: int = 0
    outgoing: Node | None = None
    """The primary that a failover is replacing, if the informant leads one."""


class Route(ABC):
    """The way to a primary that can change. A subclass says whom to ask, and how."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.latest: Sighting | None = None
        self._failed_at: dict[Node, float] = {}
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self._asking, self._listing = threading.Lock(), threading.Lock()
        self._asked_at = -math.inf
        self._settled: tuple[Node | None, float] = None, -math.inf
        """The primary that nobody was replacing, and when that was last asked."""
        self._clients: dict[Node, redis.Redis] = {}
        self._sockets: WeakKeyDictionary[socket.socket, Node] = WeakKeyDictionary()
        self._is_watching = False

    @abstractmethod
    def informants(self) -> tuple[list[Node], int]:
        """Those that know where the primary is, and how many to hear before one is sure to be up to date."""

    @abstractmethod
    def ask(self, informant: Node) -> Sighting: ...

    def find(self) -> Sighting:
        """The present state, or the last that was known. Raises a `RedisError` if nobody has ever said."""
        with self._asking:
            if self.latest is None or time.monotonic() > self._asked_at + _FRESH_FOR:
                earlier, self.latest, self._asked_at = self.latest, self._ask_round(), time.monotonic()
                if earlier and earlier.primary != self.latest.primary:
                    log.info("the primary of %s is now %s", self.address.shown, self.latest.primary)
            return self.latest

    def is_replacing(self, primary: Node, *, is_routine: bool = False) -> bool:
        """Whether anybody knows of a failover from that primary, even one that has only begun.

        A routine look trusts an answer of a moment ago, and does not wait again for one that gave none.
        """
        with self._asking:
            informants, now = self.informants()[0], time.monotonic()
            if is_routine:
                if self._settled[0] == primary and now < self._settled[1] + _WARNING_OF_A_PROMOTION:
                    return False
                informants = [
                    n for n in informants if now > self._failed_at.get(n, -math.inf) + _PASSED_OVER_FOR
                ]
            heard = self._hear(informants, most=_MOST_ASKED)[0]
            latest = max(heard, key=lambda sighting: sighting.version, default=None)
            if latest and (latest.primary != primary or any(it.outgoing == primary for it in heard)):
                self._settled = None, -math.inf
                return True
            self._settled = primary, now
            return False

    @cached_property
    def connection_class(self) -> type[redis.Connection]:
        """Makes connections that go to the primary, whatever host and port they are given."""
        base = redis.SSLConnection if self.address.is_tls else redis.Connection
        return type("RoutedConnection", (_Routed, base), {"route": self})

    def watch(self, connection: socket.socket, node: Node) -> None:
        """Has the connection broken once the node is no longer the primary."""
        with self._listing:
            self._sockets[connection] = node
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, name="route", daemon=True).start()

    def send(self, informant: Node, *commands: Command, **login: Any) -> list[Any]:
        if informant not in self._clients:
            pool = self.address.pool(ASKING_TIMEOUT, informant, db=0, **login)
            self._clients[informant] = redis.Redis.from_pool(pool)
        pipeline = self._clients[informant].pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)  # type: ignore[no-untyped-call]
        try:
            return list(pipeline.execute())
        except redis.RedisError:
            self._clients.pop(informant).close()
            raise

    def _hear(self, informants: list[Node], most: int) -> tuple[list[Sighting], list[redis.RedisError]]:
        heard: list[Sighting] = []
        errors: list[redis.RedisError] = []
        for informant in sorted(informants, key=lambda node: self._failed_at.get(node, -math.inf)):
            try:
                heard.append(self.ask(informant))
                self._failed_at.pop(informant, None)
            except redis.RedisError as error:
                self._failed_at[informant] = time.monotonic()
                errors.append(error)
            if len(heard) == most:
                break
        return heard, errors

    def _ask_round(self) -> Sighting:
        informants, enough = self.informants()
        heard, errors = self._hear(informants, enough)
        # Too few may all be cut off with an old primary. Enough are believed even if they have begun anew.
        if len(heard) < enough and self.latest:
            heard.append(self.latest)
        if not heard:
            # One that answered has more to say than one that is down.
            raise min(errors, key=lambda error: type(error) in (redis.ConnectionError, redis.TimeoutError))
        return max(heard, key=lambda sighting: sighting.version)

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_EVERY)
            with self._listing:
                still_open = [(each, node) for each, node in self._sockets.items() if each.fileno() >= 0]
                if not still_open:
                    self._is_watching = False
                    return
            try:
                primary = self.find().primary
            except Exception:
                log.exception("the primary of %s could not be looked for", self.address.shown)
                continue
            for connection in (each for each, node in still_open if node != primary):
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)  # TLS's own is not for two threads.


class _Routed(redis.Connection):
    route: Route

    def _connect(self) -> socket.socket:
        self.host, self.port = node = self.route.find().primary
        # Until it is made it cannot be broken, so a dead host must not be waited for.
        timeout = self.socket_timeout
        self.socket_timeout = self.socket_connect_timeout = _CONNECTING_TIMEOUT
        try:
            connection: socket.socket = super()._connect()  # type: ignore[no-untyped-call]
        finally:
            self.socket_timeout = timeout
        connection.settimeout(timeout)
        self.route.watch(connection, node)
        return connection

    def read_response(self, *args: Any, **options: Any) -> Any:
        """Turns word that this is the wrong server into a lost connection, which every caller can handle.

        `ASK` is not followed. A write needs all of its keys on one shard, so it waits until they have moved.
        """
        try:
            return super().read_response(*args, **options)
        except (redis.ReadOnlyError, MovedError):
            problem = f"{Node(self.host, self.port)} is no longer the primary"
        except (AskError, TryAgainError):
            problem = "the namespace is being moved to another shard; if that has stopped half-way, finish it"
        self.disconnect()  # type: ignore[no-untyped-call]
        raise redis.ConnectionError(problem)
