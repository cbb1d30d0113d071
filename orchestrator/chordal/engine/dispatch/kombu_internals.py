"""Every use of kombu's private parts. `channel` is the Redis channel on which a worker takes messages."""

import time
from typing import Any

from kombu.connection import Connection, ConnectionPool, PooledConnection
from kombu.messaging import Producer
from kombu.transport import redis

from chordal.engine.dispatch.compatibility import require

_RECONNECTING = {"interval_start": 0.25, "interval_step": 0.25, "interval_max": 0.5}


def check() -> None:
    """Raises `Incompatible` if a part that is used here has gone."""
    require("kombu", redis.Channel, "do_restore", "_in_poll", "_brpop_sent_at", "qos")
    require("kombu", redis.QoS, "can_consume")
    require("kombu", Producer, "batch")


def broker_connection_class(redis_class: Any) -> type:
    """A kombu connection whose channels reach Redis through that class, and which is quick to reconnect."""
    require("kombu", redis.Channel, "connection_class", "connection_class_ssl")
    require("kombu", Connection, "get_transport_cls", "_ensure_connection", "_info")

    class Channel(redis.Channel):
        connection_class = connection_class_ssl = redis_class

    transport = type("Transport", (redis.Transport,), {"Channel": Channel})

    class BrokerConnection(Connection):
        def get_transport_cls(self) -> type:
            return transport

        def _ensure_connection(
            self, errback: Any = None, max_retries: Any = None, *_: Any, **options: Any
        ) -> Any:
            # Its own pauses grow to 30 s, and a promotion may come at any moment.
            return super()._ensure_connection(errback, max_retries, **options | _RECONNECTING)  # type: ignore[no-untyped-call]

        def Pool(self, limit: int | None = None, **options: Any) -> Any:
            return Pool(self, limit, **options)  # type: ignore[no-untyped-call]

    class Pool(ConnectionPool):
        def new(self) -> Any:
            return pooled(self, **dict(self.connection._info(resolve=False)))

    pooled = type("PooledConnection", (PooledConnection, BrokerConnection), {})
    return BrokerConnection


def never_restore(channel: Any) -> None:
    """Leaves lost offers to the sweepers. Kombu would resend them, or pickle them if Redis is away."""
    channel.do_restore = False


def seconds_since_poll(channel: Any) -> float:
    return time.monotonic() - float(channel._brpop_sent_at or 0.0)


def has_room(channel: Any) -> bool:
    return bool(channel.qos.can_consume())


def stop_polling(channel: Any) -> None:
    """Starts no new BRPOP. The reply to one that is waiting is still read, or its message would be lost."""
    channel.qos.can_consume = lambda: bool(channel._in_poll)


def abandon_poll(channel: Any) -> None:
    """Closes the connection of a waiting BRPOP, so that Redis hands it no message."""
    if connection := channel._in_poll:
        connection.disconnect()
