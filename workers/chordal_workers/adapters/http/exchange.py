"""Sends one request, with no retry of its own, and reads a bounded reply."""

import time
from typing import TYPE_CHECKING, NamedTuple

from chordal_shared.errors import EffectUnknown
from chordal_shared.steps.resources import Resource
from chordal_workers.adapters.http.options import HttpOptions
from chordal_workers.adapters.http.outgoing import Outgoing
from chordal_workers.adapters.http_client import NotSent, credential_header, send
from chordal_workers.adapters.outcomes import nothing_done

if TYPE_CHECKING:
    import httpx

MAX_REDIRECTS = 5
_HARMLESS = ("accept", "accept-encoding", "user-agent")


class Reply(NamedTuple):
    """`problem` says why `body` is not whole. The status still tells what became of the request."""

    status: int
    headers: dict[str, str]
    body: bytes
    charset: str
    problem: str | None = None


def exchange(request: Outgoing, resource: Resource, options: HttpOptions, *, follow: bool) -> Reply:
    import httpx

    headers = {"accept-encoding": "identity", **request.headers, **credential_header(resource)}
    ca_file, timeout = resource.properties.get("caFile"), options.timeout.total_seconds()
    hop, redirects_left = request._replace(headers=headers), MAX_REDIRECTS if follow else 0
    try:
        while True:
            with send(*hop, ca_file=ca_file, timeout=timeout) as response:
                if not redirects_left or (onward := _redirected(hop, response)) is None:
                    return _read(response, options)
            hop, redirects_left = onward, redirects_left - 1
    except NotSent as error:
        raise nothing_done(f"{describe(request)} was not sent: {error}", "unavailable") from None
    except httpx.HTTPError as error:
        error_class = "timeout" if isinstance(error, httpx.TimeoutException) else "transient"
        message = f"{describe(request)} got no answer: {error}"
        if options.reads:
            raise nothing_done(message, error_class) from None
        raise EffectUnknown(message, error_class=error_class) from None


def describe(request: Outgoing) -> str:
    return f"{request.method} {request.url.partition('?')[0]}"


def _redirected(request: Outgoing, response: "httpx.Response") -> Outgoing | None:
    """Once a redirect leaves the origin, the credential and the document's headers stay behind for good."""
    if response.next_request is None:
        return None
    last, url = response.request.url, response.next_request.url
    if url.scheme not in (last.scheme, "https"):
        return None
    headers = request.headers
    if (url.scheme, url.netloc) != (last.scheme, last.netloc):
        headers = {name: headers[name] for name in _HARMLESS if name in headers}
    return Outgoing(request.method, str(url), headers)


def _read(response: "httpx.Response", options: HttpOptions) -> Reply:
    import httpx

    body, problem = bytearray(), None
    deadline = time.monotonic() + options.timeout.total_seconds()
    try:
        for chunk in response.iter_bytes():
            body += chunk
            if len(body) > options.max_response_bytes:
                problem = f"is larger than maxResponseBytes, {options.max_response_bytes}"
                break
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("it took longer than the timeout")
    except httpx.HTTPError as error:
        if options.reads:
            raise
        problem = f"broke off: {error}"
    headers = {name: value for name, value in response.headers.items() if name != "set-cookie"}
    return Reply(response.status_code, headers, bytes(body), response.encoding or "utf-8", problem)
