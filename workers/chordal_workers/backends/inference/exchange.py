"""Posts a request to a model and reads a bounded reply, on the event loop.

A process waits for hundreds of these at once. With a thread for each, as the HTTP adapter has, a call costs
twice as much.
"""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from chordal_shared.proxies import proxy_for
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.http_client import BAD_PROXY, CLOSED_WITHIN, IDLE_SECONDS, NotSent
from chordal_workers.adapters.pool import key_of
from chordal_workers.adapters.tls import verifying_context
from chordal_workers.attempt.context import AttemptContext
from chordal_workers.attempt.current import CURRENT

_CONNECT_SECONDS, _SILENT_SECONDS = 30, 600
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
    address, proxy, ca_file = _address(url), _proxy(url), resource.properties.get("caFile")
    # A call that holds up the slot's loop runs on one that ends with it.
    is_shared, loop = ctx.may_resend and not ctx.holds_loop, asyncio.get_running_loop()
    session = aiohttp.ClientSession(
        connector=_shared_connector(loop, key_of(resource), ca_file) if is_shared else _Connector(ca_file),
        connector_owner=not is_shared,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
        max_field_size=_LONGEST_HEADER,
    )

    def send() -> Awaitable[aiohttp.ClientResponse]:
        return session.post(
            address, data=io.BytesIO(body), headers=headers, proxy=proxy, allow_redirects=False
        )

    try:
        async with session, await _response_to(send) as response:
            content = bytearray()
            while len(content) <= ctx.settings.max_value_bytes and (part := await _next_part(response)):
                content += part
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        raise NoAnswer(error) from None
    return ModelReply(response.status, response.headers, bytes(content))


async def _response_to(send: Callable[[], Awaitable[aiohttp.ClientResponse]]) -> aiohttp.ClientResponse:
    started = time.monotonic()
    async with asyncio.timeout(_CONNECT_SECONDS + _SILENT_SECONDS):
        try:
            return await send()
        except aiohttp.ClientConnectionError as error:
            if not _is_reused.get() or time.monotonic() > started + CLOSED_WITHIN:
                raise
            # The server closed the connection as the request was on its way.
            try:
                return await send()
            except NotSent:
                raise error from None


async def _next_part(response: aiohttp.ClientResponse) -> bytes:
    """Looks up each second, since aiohttp closes on a malformed chunk and never tells the body's reader."""
    for _ in range(_SILENT_SECONDS):
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                return await response.content.readany()
        if response.connection and response.connection.closed and not response.content.is_eof():
            raise aiohttp.ClientPayloadError("the reply broke off")
    raise TimeoutError


@lru_cache(16)
def _address(url: str) -> URL:
    """Keeps the URL's escapes as they are, since a gateway may have signed them."""
    parts = urlsplit(url)
    target = quote(f"{parts.path}?{parts.query}".removesuffix("?"), safe="%/:?@!$&'()*+,;=[]")
    try:
        return URL(f"{URL(url).origin()}{target}", encoded=True)
    except ValueError as error:
        raise bad_input(f"{url!r:.200} is not a URL: {error}") from None


def _proxy(url: str) -> URL | None:
    if (text := proxy_for(url)) is None:
        return None
    with suppress(ValueError):
        if (proxy := URL(text)).scheme in ("http", "https") and proxy.host:
            # aiohttp sends a login in Latin-1, and these are its bytes in UTF-8.
            user, password = (
                part and part.encode().decode("latin-1") for part in (proxy.user, proxy.password)
            )
            return proxy.with_user(user).with_password(password) if user else proxy
    raise NotSent(BAD_PROXY)


def _describe(error: Exception) -> str:
    """Leaves out the reply's headers, and the proxy's URL with its password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return "the reply is malformed"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "the server closed the connection"
    return str(error) or type(error).__name__
