"""Finds out what CHORDAL_URL leads to: one server, Sentinels or a cluster."""

from functools import cache
from typing import TYPE_CHECKING

import redis

from chordal_shared.errors import Unavailable
from chordal_shared.ledger.address import Address
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.durability import read_info
from chordal_shared.ledger.keys import Keys
from chordal_shared.settings import Settings

if TYPE_CHECKING:
    from chordal_shared.ledger.route import Route

_clusters: set[str | None] = set()
"""The URLs that this process has found to lead to one."""


def connect(settings: Settings) -> Connection:
    """Returns a connection with no patience. Raises `Unavailable` at once if nothing answers."""
    address = address_of(settings)
    timeout = min(max(settings.lease / 2, 2.0), 5.0)
    if address.master is None:
        direct, is_cluster = _first_to_answer(address, timeout)
        if not is_cluster:
            _clusters.discard(settings.url)
            return direct
        direct.close()
        _clusters.add(settings.url)
    from chordal_shared.ledger.replicated import ReplicatedConnection

    route = route_of(settings)
    assert route is not None
    confirms = settings.durability in ("strict", "stated")
    connection = ReplicatedConnection(route, keys_of(settings), timeout, confirms=confirms)
    try:
        route.find()
    except redis.RedisError as error:
        raise connection.explain(error) from None
    return connection


def address_of(settings: Settings) -> Address:
    if settings.url is None:
        raise Unavailable("CHORDAL_URL is not set, and no URL was given")
    return Address(settings.url, settings.sentinel_password)


def keys_of(settings: Settings) -> Keys:
    """The process must have opened the ledger, which finds out whether it is in a cluster."""
    return Keys(settings.namespace, in_cluster=settings.url in _clusters)


def route_of(settings: Settings) -> "Route | None":
    """The process's one route, or None for a single server. It must have opened the ledger."""
    url = settings.url or ""
    if url.startswith("sentinel://"):
        return _through_sentinels(url, settings.sentinel_password)
    return _through_cluster(url, settings.namespace) if url in _clusters else None


@cache
def _through_sentinels(url: str, password: str | None) -> "Route":
    from chordal_shared.ledger.sentinels import SentinelRoute

    return SentinelRoute(Address(url, password))


@cache
def _through_cluster(url: str, namespace: str) -> "Route":
    from chordal_shared.ledger.cluster import ClusterRoute

    return ClusterRoute(Address(url), namespace)


def _first_to_answer(address: Address, timeout: float) -> tuple[Connection, bool]:
    """A connection to one of the nodes, and whether that is part of a cluster."""
    errors = []
    for node in address.nodes:
        connection = Connection(address.pool(timeout, node), address.shown, patience=0)
        try:
            is_cluster = read_info(connection, "cluster").get("cluster_enabled") == "1"
        except Unavailable as error:
            errors.append(error)
            continue
        except redis.ResponseError as error:  # Such as a database that the server does not have.
            raise connection.explain(error) from None
        if not is_cluster and len(address.nodes) > 1:
            raise Unavailable(
                f"CHORDAL_URL names several servers, and {node} is not part of a cluster. Name one server, "
                "or name the Sentinels, as in sentinel://HOST:PORT,HOST:PORT/MASTER"
            )
        return connection, is_cluster
    raise errors[0]
