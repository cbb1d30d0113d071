"""Refuses a Redis that could lose what it has acknowledged."""

import time

import redis

from chordal_shared.errors import Unavailable
from chordal_shared.ledger.connection import Connection, pairs

_SAFE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_REWRITE_PATIENCE = 60.0
_OR_RELAX = "to accept that writes may be lost and effects repeated, set CHORDAL_DURABILITY=relaxed"


def read_info(connection: Connection, *sections: str) -> dict[str, str]:
    lines = "\n".join(connection.batch([("INFO", section) for section in sections])).splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def memory_use(info: dict[str, str]) -> tuple[int, int]:
    """Bytes used, and the most there can be: `maxmemory`, or else the host's memory. 0 if unknown."""
    most = int(info.get("maxmemory", 0)) or int(info.get("total_system_memory", 0))
    return int(info.get("used_memory", 0)), most


def rewrite_append_only_file(connection: Connection) -> str | None:
    """Has Redis drop the commands that it has logged, values and all. Returns why that was not done."""
    deadline = time.monotonic() + _REWRITE_PATIENCE

    def is_idle() -> bool:
        while time.monotonic() < deadline:
            info = read_info(connection, "persistence")
            if not any(int(info.get(f"aof_rewrite_{state}", 0)) for state in ("in_progress", "scheduled")):
                return True
            time.sleep(0.02)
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


def check_server(connection: Connection, durability: str) -> None:
    info = read_info(connection, "server", "memory", "cluster", "persistence", "replication")
    where = f"Redis at {connection.address}"
    version = info.get("redis_version", "7")
    if int(version.split(".")[0]) < 7:
        raise Unavailable(f"{where} is version {version}; Chordal needs 7.0 or later, or Valkey")
    if info.get("cluster_enabled") == "1":
        raise Unavailable(f"{where} is in cluster mode, which Celery does not support")
    policy = info.get("maxmemory_policy")
    if policy not in (None, "noeviction"):
        raise Unavailable(
            f"{where} may evict runs (maxmemory-policy {policy}); set maxmemory-policy noeviction"
        )
    if durability != "relaxed":
        _check_role(connection, info, where)
        _check_syncing(connection, info, where, is_stated=durability == "stated")


def _check_role(connection: Connection, info: dict[str, str], where: str) -> None:
    if info.get("role", "master") != "master":
        raise Unavailable(
            f"{where} is a replica, so it loses what is written to it when it next copies its primary. "
            f"Use the primary; {_OR_RELAX}"
        )
    # Each Sentinel listens on this channel of the servers that it watches.
    if (connection.call_if_allowed("PUBSUB", "NUMSUB", "__sentinel__:hello") or [0])[-1]:
        raise Unavailable(
            f"{where} is watched by Sentinel, and a failover can lose an acknowledged write; {_OR_RELAX}"
        )


def _check_syncing(connection: Connection, info: dict[str, str], where: str, *, is_stated: bool) -> None:
    config = dict(pairs(connection.call_if_allowed("CONFIG", "GET", "*append*") or []))
    if info.get("aof_enabled") == "0":
        config["appendonly"] = "no"
    if unsafe := [name for name, safe in _SAFE.items() if config.get(name, safe) != safe]:
        found, wanted = (", ".join(f"{name} {values[name]}" for name in unsafe) for values in (config, _SAFE))
        raise Unavailable(f"{where} is not durable ({found}). Set {wanted}; {_OR_RELAX}")
    if not is_stated and ("maxmemory_policy" not in info or "appendfsync" not in config):
        wanted = ", ".join(f"{name} {value}" for name, value in _SAFE.items())
        raise Unavailable(
            f"{where} will not say whether it is durable. If it has {wanted} and maxmemory-policy "
            f"noeviction, set CHORDAL_DURABILITY=stated; {_OR_RELAX}"
        )
