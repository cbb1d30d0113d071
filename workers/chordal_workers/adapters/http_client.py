"""Sends an HTTP request from a thread. The inference backend shares its credentials and `Retry-After`."""

import base64
import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult

from chordal_shared.proxies import proxy_for
from chordal_shared.steps.context import Context
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.options import split_uri
from chordal_workers.adapters.pool import Pool, key_of
from chordal_workers.adapters.tls import verifying_context

if TYPE_CHECKING:
    import httpx

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
LONGEST_RETRY_AFTER = 86_400.0
BAD_PROXY = "the proxy in the worker's HTTP_PROXY, HTTPS_PROXY or ALL_PROXY is not an http or https URL"
_DEFAULT_HEADERS = {"accept": "*/*", "connection": "keep-alive"}
IDLE_SECONDS = 4.0
CLOSED_WITHIN = 1.0
"""A connection that fails later than this was not already being closed."""


class NotSent(Exception):
    """The request failed before its first byte was written."""


class _Connection:
    """A transport with one connection. httpcore's own pool does work for each connection on every request.

    An `httpx.Client` round it would cost half as much again, for cookies and defaults that are not wanted.
    """

    def __init__(self, ca_file: str | None, proxy: str | None) -> None:
        import httpx

        context = verifying_context(ca_file)
        try:
            self.transport = httpx.HTTPTransport(verify=context, proxy=proxy, trust_env=False)
        except (ValueError, ImportError, httpx.InvalidURL):
            # Without the error's text, which may quote the proxy's password.
            raise NotSent(f"{BAD_PROXY} (a SOCKS proxy needs the package socksio)") from None
        self.is_stopped = False
        self._socket: socket.socket | None = None
        self._is_reused = self._has_begun = False

    def send(self, request: "httpx.Request") -> "httpx.Response":
        import httpx

        started = time.monotonic()
        try:
            return self._send_once(request)
        except (httpx.NetworkError, httpx.RemoteProtocolError) as error:
            if self.is_stopped or not self._is_reused or time.monotonic() > started + CLOSED_WITHIN:
                raise
            # The server closed the connection as the request was on its way, and may or may not have read it.
            try:
                return self._send_once(request)
            except NotSent:
                raise error from None

    def stop(self) -> None:
        self.is_stopped = True
        if self._socket:
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # TLS's own is not for another thread.

    def _send_once(self, request: "httpx.Request") -> "httpx.Response":
        import httpx

        self._is_reused, self._has_begun, request.extensions["trace"] = True, False, self._trace
        try:
            response = self.transport.handle_request(request)
        except (httpx.HTTPError, ValueError) as error:
            if self._has_begun:
                raise
            raise NotSent(str(error)) from None
        response.request = request
        return response

    def _trace(self, event: str, details: Mapping[str, Any]) -> None:
        if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
            self._is_reused, self._socket = False, details["return_value"].get_extra_info("socket")
        elif event.endswith(".send_request_headers.started") and details["request"].method != b"CONNECT":
            if self.is_stopped:
                raise NotSent("the attempt was interrupted")
            self._has_begun = True


_pool = Pool[_Connection](lambda connection: connection.transport.close(), IDLE_SECONDS)


def preload() -> None:
    """Loads the libraries and the certificates that the first request would."""
    _Connection(None, None).transport.close()


@contextmanager
def send(
    ctx: Context,
    resource: ResolvedResource,
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes | None,
    *,
    timeout: float,
    may_resend: bool,
) -> Iterator["httpx.Response"]:
    """Send one request, and yield the response with its body unread. Nothing is followed.

    On a connection that has been used before, a request that was never read looks like a lost reply. So only
    one that `may_resend` shares connections. Any other has a new one, and is sent once.
    """
    import httpx

    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise bad_input(f"{url!r:.200} is not a URL: {error}") from None
    proxy = proxy_for(url)
    headers = {**_DEFAULT_HEADERS, "user-agent": f"python-httpx/{httpx.__version__}", **headers}
    timeouts = httpx.Timeout(timeout).as_dict()
    key = key_of(resource, address.scheme, address.netloc, proxy)
    connection = (may_resend and _pool.take(key)) or _Connection(resource.properties.get("caFile"), proxy)
    try:
        with ctx.stopped_by(connection.stop):
            try:
                request = httpx.Request(
                    method, address, headers=headers, content=body, extensions={"timeout": timeouts}
                )
            except ValueError as error:
                raise NotSent(str(error)) from None
            with closing(connection.send(request)) as response:
                yield response
    except BaseException:
        _pool.close(connection)
        raise
    if may_resend and not connection.is_stopped:
        _pool.give_back(key, connection)
    else:
        _pool.close(connection)


def split_http_uri(uri: str | None) -> SplitResult:
    parts = split_uri(uri, "https", "http")
    if parts.username is not None:
        raise bad_input("the resource's uri holds a user name; use <credential> with the property auth=basic")
    return parts


def credential_header(resource: ResolvedResource, default: str = "bearer") -> dict[str, str]:
    """The credential, sent as the resource's property `auth` says."""
    if resource.credential is None:
        return {}
    secret, scheme = resource.credential.strip(), resource.properties.get("auth", default)
    if scheme == "basic":
        return {"authorization": "Basic " + base64.b64encode(secret.encode()).decode()}
    if not secret or not HEADER_VALUE.fullmatch(secret):
        raise bad_input(f"the credential of resource {resource.id!r} is not one line of ASCII")
    if scheme == "bearer":
        return {"authorization": f"Bearer {secret}"}
    kind, _, name = scheme.partition(":")
    if kind != "header" or not HEADER_NAME.fullmatch(name):
        raise bad_input(f"resource {resource.id!r} has auth={scheme!r}; use bearer, basic or header:NAME")
    return {name.lower(): secret}


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks us to wait, up to a day."""
    for name, in_a_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text := headers.get(name, "")):
            return min(float(text) / in_a_second, LONGEST_RETRY_AFTER)
    if (then := _moment(headers.get("retry-after", ""))) is None:
        return None
    # By the server's own clock, where it gives one.
    return min(max(then - (_moment(headers.get("date", "")) or time.time()), 0.0), LONGEST_RETRY_AFTER)


def _moment(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if parts := parsedate_tz(text):
            return mktime_tz(parts)
    return None
