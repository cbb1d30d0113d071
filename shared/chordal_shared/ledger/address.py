"""What CHORDAL_URL says, for the ledger's connections and for Celery's."""

import re
import ssl
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from chordal_shared.errors import Unavailable

_START = r"(?P<login>[^?]*@)?(?P<hosts>[^/@?]+)"
_END = r"(?P<db>/\d*)?(?:\?(?P<query>.*))?"
_SENTINELS = re.compile(rf"sentinel://{_START}/(?P<master>[^/?@]+){_END}")
_NODES = re.compile(rf"rediss?://{_START}{_END}")
_SENTINEL_PORT, _PORT = 26379, 6379
_LOGIN = ("username", "password")


class Node(NamedTuple):
    """Where a server or a Sentinel listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Broker(NamedTuple):
    url: str
    tls: dict[str, Any] | None


class Address:
    """`nodes` are the one server, some nodes of a cluster, or the Sentinels that know `master` by name."""

    def __init__(self, url: str, sentinel_password: str | None = None) -> None:
        scheme, _, rest = url.partition("://")
        self.shown = f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
        self.master: str | None = None
        self._sentinel_login = {"password": sentinel_password} if sentinel_password else {}
        try:
            if match := _SENTINELS.fullmatch(url):
                self.master = match["master"]
                self.shown = f"sentinel://{match['hosts']}/{self.master}{match['db'] or ''}"
                parsed = _parse_each(match, *self._take_sentinel_options(match["query"] or ""))
            elif (match := _NODES.fullmatch(url)) and "," in match["hosts"]:
                parsed = _parse_each(match, scheme, match["query"] or "")
            else:
                parsed = [_parse(url)]
        except ValueError:
            # The library's message may quote a piece of the password.
            raise Unavailable(
                "CHORDAL_URL must look like redis://[:PASSWORD@]HOST:PORT/DB, rediss://..., unix://PATH or "
                "sentinel://[:PASSWORD@]HOST:PORT,HOST:PORT/MASTER/DB, with odd characters percent-encoded"
            ) from None
        port = _SENTINEL_PORT if self.master else _PORT
        self.nodes = [Node(parts.pop("host", "localhost"), parts.pop("port", port)) for parts in parsed]
        self._options = parsed[0]
        self.database = int(self._options.get("db", 0))
        self.is_tls = self._options.get("connection_class") is redis.SSLConnection

    def pool(self, timeout: float, node: Node | None = None, **changes: Any) -> redis.ConnectionPool:
        """For connections to the node, or to the first that the URL names."""
        timeouts: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        options = {"protocol": 2, "decode_responses": True, "retry": Retry(NoBackoff(), 0), **timeouts}
        if "path" not in self._options:
            options |= (node or self.nodes[0])._asdict()
        return redis.ConnectionPool(**{**options, **self._options, **changes})

    def sentinel_logins(self) -> list[dict[str, str | None]]:
        """Those to try in turn. Unless the Sentinels have one of their own, they want none or Redis's."""
        servers = {name: self._options[name] for name in _LOGIN if name in self._options}
        logins = [self._sentinel_login] if self._sentinel_login else [{}, servers]
        return [{name: login.get(name) for name in _LOGIN} for login in logins]

    def broker(self) -> Broker:
        parts = self._options
        user, password = (quote(parts.get(name) or "", safe="") for name in _LOGIN)
        login = f"{user}:{password}@" if user or password else ""
        if "path" in parts:
            return Broker(f"redis+socket://{login}{quote(parts['path'])}?virtual_host={self.database}", None)
        place = f"{login}{self.nodes[0]}/{self.database}"
        if not self.is_tls:
            return Broker(f"redis://{place}", None)
        # Left to itself, kombu checks no certificate.
        checked = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
        return Broker(f"rediss://{place}", checked | {k: v for k, v in parts.items() if k.startswith("ssl_")})

    def _take_sentinel_options(self, query: str) -> tuple[str, str]:
        """Returns the scheme and the query for the Redis client, which knows none of these options."""
        options = dict(parse_qsl(query))
        for name in _LOGIN:
            if value := options.pop(f"sentinel_{name}", None):
                self._sentinel_login[name] = value
        is_tls = any(name.startswith("ssl_") for name in options)
        if (given := options.pop("ssl", str(is_tls)).lower()) not in ("true", "false"):
            raise Unavailable("the option `ssl` in CHORDAL_URL must be true or false")
        return "rediss" if given == "true" else "redis", urlencode(options, quote_via=quote)


def _parse_each(match: re.Match[str], scheme: str, query: str) -> list[dict[str, Any]]:
    login, db, hosts = match["login"] or "", match["db"] or "", match["hosts"].split(",")
    if not all(hosts):
        raise ValueError
    return [_parse(f"{scheme}://{login}{host.strip()}{db}?{query}") for host in hosts]


def _parse(url: str) -> dict[str, Any]:
    parts = dict(parse_url(url))  # type: ignore[no-untyped-call]
    try:
        redis.ConnectionPool(**parts).make_connection()  # It does not connect yet.
    except TypeError:
        raise Unavailable("CHORDAL_URL has an option after `?` that the Redis client does not know") from None
    return parts
