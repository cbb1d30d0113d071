"""Takes a snapshot of Redis, and copies a ledger from one server to another.

A snapshot is an RDB file, which Redis makes in a forked process as it does for a new replica. So it shows
one moment, and the fleet does not have to wait for it. Only Redis can read one, so a restore loads it into a
scratch server and copies from there, with plain commands that any version takes.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import redis

from chordal_shared.errors import Refused, Unavailable
from chordal_shared.ledger.connection import Command, Connection, pairs
from chordal_shared.ledger.keys import FIRST_LEDGER_FORMAT, LEDGER_FORMAT, Keys
from chordal_shared.ledger.ledger import BEYOND_ANY_COUNT
from chordal_shared.ledger.replication import WAS_COMPLETE

SNAPSHOT_FAILED = "CH-1190"
_CHUNK = 1 << 20
_PAGE = 500
_LONGEST_SILENCE = 60.0
_UNFINISHED = "0 (a restore has not finished; run `chordal restore` again)"


def save_snapshot(connection: Connection, file: BinaryIO) -> None:
    """Writes all that the primary holds, in every namespace, to the file."""
    try:
        with connection.new_socket() as link, link.makefile("rb") as replies:
            link.settimeout(_LONGEST_SILENCE)
            link.sendall(b"REPLCONF rdb-only 1\r\n")
            _answer(replies)
            # With any port that could exist, even 0, Sentinel would list this process as a replica for good.
            link.sendall(b"REPLCONF listening-port -1\r\n")
            replies.readline()
            link.sendall(b"SYNC\r\n")
            left = int(_answer(replies))
            while left:
                if not (chunk := replies.read(min(left, _CHUNK))):
                    raise redis.ConnectionError("the connection was closed")
                file.write(chunk)
                left -= len(chunk)
    except redis.ResponseError as error:
        raise Unavailable(
            f"Redis at {connection.address} will not give a snapshot: {error}. Its user needs +sync and "
            "+replconf. A managed service allows neither, so use its own snapshots",
            code=SNAPSHOT_FAILED,
        ) from None
    except (redis.RedisError, ConnectionError, TimeoutError) as error:
        message = f"the snapshot of Redis at {connection.address} broke off: {error}"
        raise Unavailable(message, code=SNAPSHOT_FAILED) from None


def _answer(replies: BinaryIO) -> bytes:
    while (line := replies.readline()) == b"\n":  # Redis sends these while it writes the file.
        pass
    if not line:
        raise redis.ConnectionError("the connection was closed")
    if line.startswith(b"-"):
        raise redis.ResponseError(line[1:].decode(errors="replace").strip())
    return line[1:]


def connect_to_scratch(path: str, database: int) -> Connection:
    """Connects to a server that is loading a snapshot. Raises `Unavailable` until it has finished."""
    options: dict[str, Any] = {"path": path, "db": database, "protocol": 2, "decode_responses": True}
    pool = redis.ConnectionPool(connection_class=redis.UnixDomainSocketConnection, **options)
    connection = Connection(pool, "the backup", patience=0)
    connection.call("PING")
    return connection


def find_ledger(connection: Connection, namespace: str) -> Keys:
    """The keys of the namespace's ledger in a snapshot, which may be of a cluster or of a single server."""
    for keys in (Keys(namespace), Keys(namespace, in_cluster=True)):
        if version := connection.call("HGET", keys.fleet, "format"):
            if version not in (FIRST_LEDGER_FORMAT, LEDGER_FORMAT):
                raise Refused(f"the backup has ledger format {version}, which this version cannot read")
            return keys
    found = sorted(key.decode().split(":")[1].strip("{}") for key in connection.scan_keys("chordal:*:fleet"))
    raise Refused(f"the backup has no namespace {namespace!r}; it has {', '.join(found) or 'none'}")


def has_workers(connection: Connection, keys: Keys) -> bool:
    return bool(connection.call("ZCOUNT", keys.workers_seen, connection.call("TIME")[0], "+inf"))


def has_runs(connection: Connection, keys: Keys) -> bool:
    """Whether the ledger has runs or schedules, other than those of a restore that broke off."""
    is_unfinished = connection.call("HGET", keys.fleet, "format") == _UNFINISHED
    return not is_unfinished and bool(connection.call("EXISTS", keys.lists, keys.unsorted, keys.schedules))


def replace_ledger(source: Connection, theirs: Keys, target: Connection, ours: Keys) -> None:
    """Makes the target's ledger a copy of the source's, in a new epoch. Until then nothing can open it.

    The target must have no patience, since a command that adds to a list is not safe to repeat.
    """
    record = dict(pairs(source.call("HGETALL", theirs.fleet)))
    epoch, writes = target.call("HMGET", ours.fleet, "epoch", "writes")
    # Its epoch is ahead of every process's, so it also refuses one that is still connected.
    epoch = max(int(epoch or 0), int(record.get("epoch", 0))) + 1
    writes = max(int(writes or 0), int(record.get("writes", 0))) + BEYOND_ANY_COUNT
    target.call("HSET", ours.fleet, "format", _UNFINISHED, "id", record["id"])
    for key in target.scan_keys(ours.prefix + "*"):
        if key != ours.fleet.encode():
            target.call("UNLINK", key, may_be_lost=True)
    commands: list[Command] = []
    for key in set(source.scan_keys(theirs.prefix + "*")):
        # Messages are only offers, which are sent again. No worker of the backup is still there,
        # and a session may have been ended since.
        if not key.decode().startswith((theirs.broker, theirs.workers, theirs.fleet, theirs.session(""))):
            name = ours.prefix.encode() + key.removeprefix(theirs.prefix.encode())
            for command in _commands_to_copy(source, key, name):
                commands.append(command)
                if len(commands) > _PAGE or len(command) > _PAGE:
                    target.batch(commands)
                    commands = []
    record.pop(WAS_COMPLETE, None)  # That was said of other servers.
    sign = "+" * record.get("writes", "").startswith("+")
    record |= {"epoch": epoch, "writes": f"{sign}{writes}"}
    last = [("MULTI",), ("DEL", ours.fleet), ("HSET", ours.fleet, *chain(*record.items())), ("EXEC",)]
    target.batch(commands + last)


def _commands_to_copy(source: Connection, key: bytes, name: bytes) -> Iterator[Command]:
    def call(*command: Any) -> Any:
        return source.call(*command, binary=True)

    kind, life = source.batch([("TYPE", key), ("PTTL", key)])
    if kind == "string" and (value := call("GET", key)) is not None:
        yield "SET", name, value
    elif kind == "list":
        for start in range(0, call("LLEN", key), _PAGE):
            yield "RPUSH", name, *call("LRANGE", key, start, start + _PAGE - 1)
    elif kind == "stream":
        after = b"-"
        while entries := call("XRANGE", key, after, "+", "COUNT", _PAGE):
            yield from (("XADD", name, entry_id, *flat) for entry_id, flat in entries)
            after = b"(" + entries[-1][0]
    elif kind in ("hash", "set", "zset"):
        letter, cursor = kind[0].upper(), None
        while cursor != b"0":
            cursor, page = call(f"{letter}SCAN", key, cursor or 0, "COUNT", _PAGE)
            if page:  # Reversed, each score comes before its member.
                yield (
                    "HSET" if kind == "hash" else f"{letter}ADD",
                    name,
                    *(page[::-1] if kind == "zset" else page),
                )
    if life > 0:
        yield "PEXPIRE", name, life
