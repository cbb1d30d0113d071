"""Refuses a Redis that could lose what it has acknowledged."""

import time

import redis

from chordal_shared.errors import Unavailable
from chordal_shared.ledger.connection import Connection, pairs

_SAFE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_WORTH_REWRITING, _QUICK_TO_REWRITE = 1_000_000, 32_000_000
_BRIEF_PATIENCE = 0.25
_REWRITE_PATIENCE = 60.0
OR_RELAX = "to accept that writes may be lost and effects repeated, set CHORDAL_DURABILITY=relaxed"
UNFIT_TO_FAIL_OVER = "CH-1181"
_SENTINEL_URL = "sentinel://HOST:PORT,HOST:PORT,HOST:PORT/MASTER"


def read_info(connection: Connection, *sections: str) -> dict[str, str]:
    lines = "\n".join(connection.batch([("INFO", section) for section in sections])).splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def memory_use(info: dict[str, str]) -> tuple[int, int]:
    """Bytes used, and the most there can be: `maxmemory`, or else the host's memory. 0 if unknown."""
    most = int(info.get("maxmemory", 0)) or int(info.get("total_system_memory", 0))
    return int(info.get("used_memory", 0)), most


def shorten_append_only_file(connection: Connection) -> None:
    """Has it rewritten if it has grown and the data is small, since a server replays it all as it starts."""
    info = read_info(connection, "memory", "persistence")
    growth = int(info.get("aof_current_size", 0)) - int(info.get("aof_base_size", 0))
    if growth > _WORTH_REWRITING and memory_use(info)[0] < _QUICK_TO_REWRITE:
        rewrite_append_only_file(connection, _BRIEF_PATIENCE)


def rewrite_append_only_file(connection: Connection, patience: float = _REWRITE_PATIENCE) -> str | None:
    """Has Redis drop the commands that it has logged, values and all. Returns why that was not done."""
    deadline = time.monotonic() + patience

    def is_idle() -> bool:
        while time.monotonic() < deadline:
            info = read_info(connection, "persistence")
            if not any(int(info.get(f"aof_rewrite_{state}", 0)) for state in ("in_progress", "scheduled")):
                return True
            time.sleep(0.005)
        return False

    if read_info(connection, "persistence").get("aof_enabled") == "0":
        return None
    try:
        # A rewrite that is under way may have begun while Redis still had the run.
        if not (is_idle() and connection.call("BGREWRITEAOF") and is_idle()):
            return "a rewrite is still under way"
    except (redis.ResponseError, Unavailable) as error:
        return f"BGREWRITEAOF failed: {error}"
    failed = read_info(connection, "persistence").get("aof_last_bgrewrite_status") == "err"
    return "the rewrite failed; Redis's log says why" if failed else None


def check_server(connection: Connection, durability: str) -> bool:
    """Returns whether its data may pass from one server to another, so that terms must be kept."""
    info = read_info(connection, "server", "memory", "persistence", "replication")
    where = f"Redis at {connection.address}"
    if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
        raise Unavailable(f"{where} is a Sentinel. Name them all, as in {_SENTINEL_URL}")
    _check_any(info, where, waits=connection.replicas_needed > 0)
    if durability == "managed":
        return False
    if durability != "relaxed":
        if not connection.may_fail_over:
            _check_role(connection, info, where)
        _check_syncing(_config(connection), info, where, is_stated=durability == "stated")
    was_promoted = info.get("second_repl_offset", "-1") != "-1"
    return connection.may_fail_over or was_promoted or int(info.get("connected_slaves", 0)) > 0


def check_replica(connection: Connection, durability: str) -> dict[str, str]:
    """Refuses one that would be refused as a primary. Returns its `INFO`, which is empty if it is down."""
    where = f"the replica at {connection.address}"
    try:
        info = read_info(connection, "server", "memory", "persistence", "replication")
        config = _config(connection)
    except Unavailable:
        return {}
    if info.get("master_link_status") != "up":
        info.pop("aof_enabled", None)  # It is off while the replica copies its primary.
    try:
        _check_any(info, where, waits=True)
        _check_syncing(config, info, where, is_stated=durability == "stated")
    except Unavailable as error:
        raise Unavailable(error.message, code=UNFIT_TO_FAIL_OVER) from None
    return info


def sentinels_watching(connection: Connection) -> int:
    # Each listens on this channel of the servers that it watches.
    return int((connection.call_if_allowed("PUBSUB", "NUMSUB", "__sentinel__:hello") or [0])[-1])


def _check_any(info: dict[str, str], where: str, *, waits: bool) -> None:
    version = info.get("redis_version", "7.2")
    release = tuple(map(int, version.split(".")[:2]))
    if release < (7, 0):
        raise Unavailable(f"{where} is version {version}; Chordal needs 7.0 or later, or Valkey")
    if waits and release < (7, 2):
        raise Unavailable(
            f"{where} is version {version}, which cannot tell when a replica has a write on disk (WAITAOF), "
            f"so a failover could lose one. Use Redis 7.2 or later, or Valkey; {OR_RELAX}",
            code=UNFIT_TO_FAIL_OVER,
        )
    policy = info.get("maxmemory_policy")
    if policy not in (None, "noeviction"):
        raise Unavailable(
            f"{where} may evict runs (maxmemory-policy {policy}); set maxmemory-policy noeviction"
        )


def _check_role(connection: Connection, info: dict[str, str], where: str) -> None:
    if info.get("role", "master") != "master":
        raise Unavailable(
            f"{where} is a replica, so it loses what is written to it when it next copies its primary. "
            f"Use the primary; {OR_RELAX}"
        )
    if sentinels_watching(connection):
        raise Unavailable(
            f"{where} is watched by Sentinel, and a failover can lose an acknowledged write. Name the "
            f"Sentinels instead, as in {_SENTINEL_URL}; {OR_RELAX}"
        )


def _config(connection: Connection) -> dict[str, str]:
    return dict(pairs(connection.call_if_allowed("CONFIG", "GET", "*append*") or []))


def _check_syncing(config: dict[str, str], info: dict[str, str], where: str, *, is_stated: bool) -> None:
    if info.get("aof_enabled") == "0":
        config["appendonly"] = "no"
    if unsafe := [name for name, safe in _SAFE.items() if config.get(name, safe) != safe]:
        found, wanted = (", ".join(f"{name} {values[name]}" for name in unsafe) for values in (config, _SAFE))
        # Such a service hides CONFIG, and keeps a log of its own.
        managed = "; for a service that promises to lose no write, set CHORDAL_DURABILITY=managed"
        cure = f"Set {wanted}{managed * ('appendfsync' not in config)}; {OR_RELAX}"
        raise Unavailable(f"{where} is not durable ({found}). {cure}")
    if not is_stated and ("maxmemory_policy" not in info or "appendfsync" not in config):
        wanted = ", ".join(f"{name} {value}" for name, value in _SAFE.items())
        raise Unavailable(
            f"{where} will not say whether it is durable. If it has {wanted} and maxmemory-policy "
            f"noeviction, set CHORDAL_DURABILITY=stated; {OR_RELAX}"
        )
