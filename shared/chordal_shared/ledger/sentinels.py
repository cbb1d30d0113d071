"""Asks Sentinels where the primary is."""

import redis

from chordal_shared.ledger.address import Address, Node
from chordal_shared.ledger.connection import Misdirected, pairs
from chordal_shared.ledger.route import Route, Sighting

FEWEST_REPLICAS = 2


class SentinelRoute(Route):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._logins = address.sentinel_logins()

    def informants(self) -> tuple[list[Node], int]:
        return self.address.nodes, len(self.address.nodes) // 2 + 1

    def ask(self, informant: Node) -> Sighting:
        for _ in self._logins:
            try:
                return self._ask(informant)
            except redis.AuthenticationError:
                self._logins.append(self._logins.pop(0))
        raise redis.AuthenticationError(
            f"the Sentinel at {informant} wants another. Give it as CHORDAL_SENTINEL_PASSWORD"
        )

    def _ask(self, informant: Node) -> Sighting:
        name = self.address.master
        # Only the second gives the new address as soon as a replica is promoted.
        questions = ("SENTINEL", "MASTER", name), ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)
        try:
            flat, (host, port) = self.send(informant, *questions, **self._logins[0])
        except redis.exceptions.NoPermissionError:
            raise
        except redis.ResponseError:
            raise Misdirected(f"{informant} is not a Sentinel that watches a master {name!r}") from None
        told = dict(pairs(flat))
        return Sighting(
            version=int(told["config-epoch"]),
            primary=Node(host, int(port)),
            replicas=self._count_replicas(informant, int(told["num-slaves"])),
            sentinels=int(told["num-other-sentinels"]) + 1,
            quorum=int(told["quorum"]),
            outgoing=Node(told["ip"], int(told["port"])) if "failover_in_progress" in told["flags"] else None,
        )

    def _count_replicas(self, informant: Node, listed: int) -> int:
        """Sentinel takes whoever has fetched a snapshot for a replica on port 0, and never forgets it."""
        if listed <= FEWEST_REPLICAS:
            return listed
        (replicas,) = self.send(informant, ("SENTINEL", "REPLICAS", self.address.master), **self._logins[0])
        return sum(int(dict(pairs(flat))["port"]) > 0 for flat in replicas)
