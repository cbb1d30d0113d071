"""Checks that Redis's user may do all that Chordal asks of it, and names what it may not."""

import msgspec

from chordal_shared.errors import Unavailable
from chordal_shared.ledger.connection import Connection, Script
from chordal_shared.ledger.keys import Keys

_DENIED = Script("denied")
# Each has arguments enough for Redis to find its keys.
_IN_SCRIPTS = """
    DEL key, EXISTS key, EXPIRE key 1, GET key, GETDEL key, HDEL key a, HEXISTS key a, HGET key a,
    HINCRBY key a 1, HMGET key a, HSET key a a, HSETNX key a a, LLEN key, PERSIST key, RENAME key key,
    RPUSH key a, SADD key a, SCARD key, SET key a, SREM key a, TIME, UNLINK key, XADD key * a a, ZADD key 1 a,
    ZCARD key, ZRANGE key 1 1, ZRANGEBYLEX key - +, ZRANGEBYSCORE key 1 1, ZREM key a,
    ZREMRANGEBYSCORE key 1 1, ZSCORE key a
"""
_ELSEWHERE = """
    BLPOP key 1, BRPOP key 1, EVALSHA a 0, EXEC, HGETALL key, HLEN key, HSCAN key 0, HSTRLEN key a, INFO,
    LPUSH key a, LRANGE key 1 1, MGET key, MULTI, PING, PTTL key, SISMEMBER key a, SMEMBERS key,
    SMISMEMBER key a, XRANGE key - +, XREAD STREAMS key 0, XREVRANGE key + -, ZCOUNT key 1 1, ZMSCORE key a
"""


def check_writing(connection: Connection, keys: Keys) -> None:
    """Checks the scripts' commands. One that was denied half-way would leave half a write."""
    _check(connection, keys, _commands(_IN_SCRIPTS, keys))


def check_serving(connection: Connection, keys: Keys, database: int) -> None:
    """Checks all that a worker needs. Its Celery also listens for control messages and publishes events."""
    control, events = (f"{keys.broker}/{database}.{name}" for name in ("celery.pidbox", "celeryev/*"))
    channels = [["PSUBSCRIBE", control], ["PUBLISH", events, ""]]
    _check(connection, keys, [*_commands(f"{_IN_SCRIPTS},{_ELSEWHERE}", keys), *channels])


def _commands(listed: str, keys: Keys) -> list[list[str]]:
    return [[keys.run("") if word == "key" else word for word in line.split()] for line in listed.split(",")]


def _check(connection: Connection, keys: Keys, commands: list[list[str]]) -> None:
    positions = connection.call("EVAL", _DENIED.source, 0, msgspec.json.encode(commands), may_be_lost=True)
    if denied := [commands[position] for position in positions]:
        names = [f"{name} {rest[0]}" if name in ("PSUBSCRIBE", "PUBLISH") else name for name, *rest in denied]
        raise Unavailable(
            f"Redis at {connection.address} must grant its user more. It may not run: {', '.join(names)}. "
            f"These rules are enough: ~{keys.prefix}* &* +@all -@dangerous +info +config|get",
            code="CH-1065",
        )
