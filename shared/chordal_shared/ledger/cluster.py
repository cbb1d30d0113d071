"""Asks the nodes of a cluster which of them has the namespace, all of whose keys share one hash slot."""

from typing import Any

import redis
from redis.crc import key_slot

from chordal_shared.ledger.address import Address, Node
from chordal_shared.ledger.connection import pairs
from chordal_shared.ledger.route import Route, Sighting

_ENOUGH = 2


class ClusterRoute(Route):
    def __init__(self, address: Address, namespace: str) -> None:
        super().__init__(address)
        self.hash_slot = key_slot(namespace.encode())
        self.shard: list[Node] = []
        """The namespace's primary, and then those of its replicas that are up."""
        self._others: list[Node] = []

    def informants(self) -> tuple[list[Node], int]:
        """A replica is the first to know that it has been promoted, and a primary the last."""
        nodes = list(dict.fromkeys([*self.shard[1:], *self._others, *self.address.nodes, *self.shard[:1]]))
        return nodes, min(_ENOUGH, len(nodes))

    def ask(self, informant: Node) -> Sighting:
        questions = [("CLUSTER", subject) for subject in ("INFO", "SLOTS", "SHARDS")]
        info, ranges, shards = self.send(informant, *questions)
        found = next((nodes for first, last, *nodes in ranges if first <= self.hash_slot <= last), None)
        if found is None:
            raise redis.exceptions.ClusterDownError(
                f"no node of the cluster has hash slot {self.hash_slot}, in which the namespace lives"
            )
        self.shard = [_node(informant, *entry) for entry in found]
        everyone = (_node(informant, *entry) for _, _, *nodes in ranges for entry in nodes)
        self._others = [node for node in everyone if node not in self.shard]
        version = int(dict(line.split(":", 1) for line in info.split())["cluster_current_epoch"])
        return Sighting(version, self.shard[0], max(len(found), _size_of_shard(shards, found[0][2])) - 1)


def _node(informant: Node, host: str | None, port: int, *_: Any) -> Node:
    """A node that gives no host is reached at the informant's."""
    return Node(informant.host if host in (None, "", "?") else str(host), port)


def _size_of_shard(shards: list[Any], member: str) -> int:
    """It counts the nodes that have failed, which `CLUSTER SLOTS` leaves out."""
    for shard in shards:
        nodes = dict(pairs(shard))["nodes"]
        if any(member in fields for fields in nodes):
            return len(nodes)
    return 0
