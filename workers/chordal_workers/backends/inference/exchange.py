"""Posts a request to a model and reads a bounded reply, on the event loop.

A process waits for hundreds of these at once. With a thread for each, as the HTTP adapter has, a call costs
twice as much.
"""

import asyncio
import io
import time
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection

from chordal_shared.proxies import proxy_for
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.http_client import BAD_PROXY, CLOSED_WITHIN, IDLE_SECONDS, NotSent
from chordal_workers.adapters.pool import key_of
from chordal_workers.adapters.tls import verifying_context
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.current import CURRENT

_TIMEOUT = aiohttp.ClientTimeout(total=3600, connect=30, sock_read=600)
_LONGEST_HEADER = 65_536
_is_reused = ContextVar("is_reused", default=False)


class ModelReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes
    """It breaks off soon after the limit on a value."""


class NoAnswer(Exception):
    """The request may have been read."""

    def __init__(self, error: Exception) -> None:
        super().__init__(_describe(error))
        self.error_class = "timeout" if isinstance(error, TimeoutError) else "unavailable"


class _Connector(aiohttp.TCPConnector):
    """Raises `NotSent` for whatever fails before a request has its connection."""

    def __init__(self, ca_file: str | None) -> None:
        super().__init__(ssl=verifying_context(ca_file), limit=0, keepalive_timeout=IDLE_SECONDS)
        self._used: WeakSet[Any] = WeakSet()

    def __del__(self, *_: Any) -> None:
        """Says nothing of idle connections, which a shared one is meant to have."""

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        # Attempts share the look-up of a name, so it must not end with the one that began it.
        token = CURRENT.set(None)
        try:
            connection = await super().connect(*args, **kwargs)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise NotSent(_describe(error)) from None
        finally:
            CURRENT.reset(token)
        _is_reused.set(connection.protocol in self._used)
        self._used.add(connection.protocol)
        return connection


@lru_cache(64)
def _shared_connector(loop: asyncio.AbstractEventLoop, key: Hashable, ca_file: str | None) -> _Connector:
    return _Connector(ca_file)


async def post(
    ctx: AttemptContext, resource: ResolvedResource, url: str, headers: Mapping[str, str], body: bytes
) -> ModelReply:
    """Raises `NotSent` or `NoAnswer`. Connections are shared as `http_client.send` shares them."""
    ca_file, proxy, started = resource.properties.get("caFile"), proxy_for(url), time.monotonic()
    if proxy and not proxy.lower().startswith(("http://", "https://")):
        raise NotSent(BAD_PROXY)
    # A call that holds up the slot's loop runs on one that ends with it.
    is_shared, loop = ctx.may_resend and not ctx.holds_loop, asyncio.get_running_loop()
    session = aiohttp.ClientSession(
        connector=_shared_connector(loop, key_of(resource), ca_file) if is_shared else _Connector(ca_file),
        connector_owner=not is_shared,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=_TIMEOUT,
        max_field_size=_LONGEST_HEADER,
    )

    async def post_once() -> ModelReply:
        content, limit = bytearray(), ctx.settings.max_value_bytes
        try:
            async with session.post(
                url, data=io.BytesIO(body), headers=headers, proxy=proxy, allow_redirects=False
            ) as response:
                while len(content) <= limit and (part := await response.content.readany()):
                    content += part
        except ValueError as error:
            raise NotSent(BAD_PROXY if proxy else str(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise NoAnswer(error) from None
        return ModelReply(response.status, response.headers, bytes(content))

    async with session:
        try:
            return await post_once()
        except NoAnswer as error:
            if not _is_reused.get() or time.monotonic() > started + CLOSED_WITHIN:
                raise
            # The server closed the connection as the request was on its way.
            try:
                return await post_once()
            except NotSent:
                raise error from None


def _describe(error: Exception) -> str:
    """Leaves out the URL of a failed response, which may be the proxy's and hold its password."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"{error.status} {error.message}"
    return str(error) or type(error).__name__
