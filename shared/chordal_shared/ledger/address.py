"""What CHORDAL_URL says, for the ledger's connections and for Celery's."""

import re
import ssl
from typing import Any, NamedTuple
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from chordal_shared.errors import Unavailable

_SENTINEL = re.compile(r"sentinel://(?P<login>.*@)?(?P<hosts>[^/@]+)/(?P<master>[^/?]+)(?P<db>/\d+)?")


class Broker(NamedTuple):
    url: str
    tls: dict[str, Any] | None
    options: dict[str, str]


class Address:
    def __init__(self, url: str) -> None:
        self._scheme, _, rest = url.partition("://")
        self.shown = f"{self._scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
        self._master: str | None = None
        try:
            if self._scheme != "sentinel":
                self._hosts = [_parse(url)]
            elif match := _SENTINEL.fullmatch(url):
                self._master = match["master"]
                login, db = match["login"] or "", match["db"] or ""
                self._hosts = [
                    {"port": 26379, **_parse(f"redis://{login}{host}{db}")}
                    for host in match["hosts"].split(",")
                ]
            else:
                raise ValueError
        except ValueError:
            # The library's message may quote a piece of the password.
            raise Unavailable(
                "CHORDAL_URL must look like redis://[:PASSWORD@]HOST:PORT/DB, rediss://..., unix://PATH or "
                "sentinel://[:PASSWORD@]HOST:PORT,HOST:PORT/MASTER/DB, with odd characters percent-encoded"
            ) from None
        self.may_fail_over = self._master is not None
        self.database = int(self._hosts[0].get("db", 0))

    def pool(self, timeout: float) -> redis.ConnectionPool:
        timeouts: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        options = {"protocol": 2, "decode_responses": True, "retry": Retry(NoBackoff(), 0), **timeouts}
        if self._master is None:
            return redis.ConnectionPool(**{**options, **self._hosts[0]})
        from redis.sentinel import Sentinel, SentinelConnectionPool

        addresses = [(host["host"], host["port"]) for host in self._hosts]
        login = {name: value for name, value in self._hosts[0].items() if name not in ("host", "port")}
        sentinels = Sentinel(addresses, sentinel_kwargs={"retry": options["retry"], **timeouts})
        return SentinelConnectionPool(self._master, sentinels, **options, **login)  # type: ignore[no-untyped-call]

    def broker(self) -> Broker:
        url = ";".join(map(self._broker_url, self._hosts))
        if self._scheme != "rediss":
            return Broker(url, None, {"master_name": self._master} if self._master else {})
        # Left to itself, kombu checks no certificate.
        given = {name: value for name, value in self._hosts[0].items() if name.startswith("ssl_")}
        return Broker(url, {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True, **given}, {})

    def _broker_url(self, parts: dict[str, Any]) -> str:
        user, password = (quote(parts.get(name) or "", safe="") for name in ("username", "password"))
        login, db = f"{user}:{password}@" if user or password else "", parts.get("db", 0)
        if "path" in parts:
            return f"redis+socket://{login}{quote(parts['path'])}?virtual_host={db}"
        host = parts.get("host", "localhost")
        host = f"[{host}]" if ":" in host else host
        return f"{self._scheme}://{login}{host}:{parts.get('port', 6379)}/{db}"


def _parse(url: str) -> dict[str, Any]:
    parts = dict(parse_url(url))  # type: ignore[no-untyped-call]
    try:
        redis.ConnectionPool(**parts).make_connection()  # It does not connect yet.
    except TypeError:
        raise Unavailable("CHORDAL_URL has an option after `?` that the Redis client does not know") from None
    return parts
