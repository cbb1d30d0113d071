"""Reports how a Redis that can fail over stands, and refuses a set-up that could not lose a host."""

import re
from contextlib import closing
from typing import Literal

import msgspec

from chordal_shared.errors import Unavailable
from chordal_shared.ledger.address import Node
from chordal_shared.ledger.cluster import ClusterRoute
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.durability import (
    OR_RELAX,
    UNFIT_TO_FAIL_OVER,
    check_replica,
    read_info,
    sentinels_watching,
)
from chordal_shared.ledger.keys import Keys
from chordal_shared.ledger.replicated import ReplicatedConnection
from chordal_shared.ledger.route import ASKING_TIMEOUT
from chordal_shared.ledger.sentinels import FEWEST_REPLICAS

_FEWEST_SENTINELS = 3
WAS_COMPLETE = "had-spares"
"""A field of the fleet's record: its servers were once found able to lose a host."""


class Replica(msgspec.Struct, frozen=True):
    """One that is connected to the primary."""

    node: Node
    is_online: bool
    """False while it is still copying the primary's data."""
    lag_bytes: int
    silent_seconds: int
    """A replica that is well reports every second."""


class Replication(msgspec.Struct, frozen=True):
    kind: Literal["sentinel", "cluster"]
    primary: Node
    replicas: list[Replica]
    known_replicas: int
    """It counts those that are down too."""
    needed_replicas: int
    """How many must have each write. It is 0 if Chordal waits for none."""
    shortage: str | None
    """Why writes are not being confirmed, if they are not."""
    sentinels: int
    """How many the Sentinels know of, counting those that are down."""
    live_sentinels: int
    quorum: int
    hash_slot: int | None

    @property
    def live_replicas(self) -> int:
        return sum(replica.is_online and replica.silent_seconds <= 2 for replica in self.replicas)


def read_replication(connection: Connection, *, try_confirming: bool = True) -> Replication | None:
    """Returns None for a single server. If no replica confirms, finding that out takes a second."""
    if not isinstance(connection, ReplicatedConnection):
        return None
    shortage = connection.shortage(look=True) if try_confirming else None
    route, info = connection.route, read_info(connection, "replication")
    sighting, written = route.find(), int(info.get("master_repl_offset", 0))
    listed = (_replica(text, written) for name, text in info.items() if re.fullmatch(r"slave\d+", name))
    replicas = [replica for replica in listed if replica.node.port > 0]  # The others only fetch a snapshot.
    hash_slot = route.hash_slot if isinstance(route, ClusterRoute) else None
    watching = sentinels_watching(connection)
    # Sentinels that have just started take some seconds to find the replicas, and each other.
    return Replication(
        kind="cluster" if connection.in_cluster else "sentinel",
        primary=sighting.primary,
        replicas=replicas,
        known_replicas=max(sighting.replicas, len(replicas)),
        needed_replicas=connection.replicas_needed,
        shortage=shortage,
        sentinels=max(sighting.sentinels, watching),
        live_sentinels=watching,
        quorum=sighting.quorum,
        hash_slot=hash_slot,
    )


def check_topology(connection: Connection, keys: Keys, durability: str) -> None:
    """Raises `Unavailable` unless every server is fit to be promoted, and there are enough of them."""
    if not (isinstance(connection, ReplicatedConnection) and connection.replicas_needed):
        return
    route, state = connection.route, read_replication(connection, try_confirming=False)
    assert state is not None
    if isinstance(route, ClusterRoute):
        _check_replicas(connection, route.shard[1:], durability)
        return
    priorities = _check_replicas(connection, [replica.node for replica in state.replicas], durability)
    if len(set(priorities.values())) > 1 or "0" in priorities.values():
        found = ", ".join(f"{priority} at {node}" for node, priority in priorities.items())
        raise Unavailable(
            f"Sentinel could promote a replica that lacks a write, because replica-priority is {found}. "
            f"Give every server the same replica-priority, other than 0; {OR_RELAX}",
            code=UNFIT_TO_FAIL_OVER,
        )
    # A fleet that has lost a host must go on, even if its Sentinels have forgotten that host.
    if connection.call("HGET", keys.fleet, WAS_COMPLETE, may_be_lost=True):
        return
    if lack := _what_is_lacking(state):
        message = f"Redis at {connection.address} could not lose a host and go on. {lack}; {OR_RELAX}"
        raise Unavailable(message, code=UNFIT_TO_FAIL_OVER)
    connection.call("HSET", keys.fleet, WAS_COMPLETE, 1, may_be_lost=True)


def _what_is_lacking(state: Replication) -> str | None:
    """What a set-up with Sentinels needs before it can lose any one host."""
    if state.known_replicas < FEWEST_REPLICAS:
        return f"It needs {FEWEST_REPLICAS} replicas, and has {state.known_replicas}. Start another"
    if state.sentinels < _FEWEST_SENTINELS:
        return f"It needs {_FEWEST_SENTINELS} Sentinels, and has {state.sentinels}. Start another"
    if state.quorum >= state.sentinels:
        return f"Its Sentinels' quorum is {state.quorum}. Lower that to {state.sentinels // 2 + 1}"
    return None


def _check_replicas(connection: ReplicatedConnection, nodes: list[Node], durability: str) -> dict[Node, str]:
    """Checks those that answer, and returns the priority of each."""
    priorities = {}
    for node in nodes:
        pool = connection.route.address.pool(ASKING_TIMEOUT, node)
        with closing(Connection(pool, str(node), patience=0)) as replica:
            if priority := check_replica(replica, durability).get("slave_priority"):
                priorities[node] = priority
    return priorities


def _replica(text: str, written: int) -> Replica:
    told = dict(part.split("=", 1) for part in text.split(",") if "=" in part)
    node, lag = Node(told["ip"], int(told["port"])), max(written - int(told["offset"]), 0)
    return Replica(node, told["state"] == "online", lag, int(told["lag"]))
