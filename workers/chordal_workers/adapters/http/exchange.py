"""Sends one request, with no retry of its own, and reads a bounded reply."""

import time
from typing import TYPE_CHECKING, NamedTuple

from chordal_shared.errors import EffectUnknown
from chordal_shared.steps.context import Context
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import nothing_done
from chordal_workers.adapters.http.options import HttpOptions
from chordal_workers.adapters.http.requests import HttpRequest
from chordal_workers.adapters.http_client import NotSent, credential_header, send

if TYPE_CHECKING:
    import httpx

MAX_REDIRECTS = 5
_HARMLESS = ("accept", "accept-encoding", "user-agent")


class HttpReply(NamedTuple):
    """A reply. If its body is not whole, `problem` says why; the status still tells what happened."""

    status: int
    headers: dict[str, str]
    body: bytes
    charset: str
    problem: str | None = None


def exchange(
    ctx: Context, request: HttpRequest, resource: ResolvedResource, options: HttpOptions, *, follow: bool
) -> HttpReply:
    import httpx

    headers = {"accept-encoding": "identity", **request.headers, **credential_header(resource)}
    timeout = options.timeout.total_seconds()
    is_read = options.reads or request.method == "GET"  # As a look-up is.
    may_resend = is_read or (ctx.may_resend and not options.contract.guarded)
    hop, redirects_left = request._replace(headers=headers), MAX_REDIRECTS if follow else 0
    try:
        while True:
            with send(ctx, resource, *hop, timeout=timeout, may_resend=may_resend) as response:
                if not redirects_left or (onward := _redirected(hop, response)) is None:
                    return _read(response, options)
            hop, redirects_left = onward, redirects_left - 1
    except NotSent as error:
        raise nothing_done(f"{request} was not sent: {error}", "unavailable") from None
    except httpx.HTTPError as error:
        error_class = "timeout" if isinstance(error, httpx.TimeoutException) else "transient"
        message = f"{request} got no answer: {error}"
        if options.reads:
            raise nothing_done(message, error_class) from None
        raise EffectUnknown(message, error_class=error_class) from None


def _redirected(request: HttpRequest, response: "httpx.Response") -> HttpRequest | None:
    """The next request, if any. Off the origin, it carries no credential and no header of the document."""
    import httpx

    if not response.has_redirect_location:
        return None
    try:
        url = (last := response.request.url).join(response.headers["location"])
    except (httpx.InvalidURL, ValueError):
        return None
    if url.scheme not in (last.scheme, "https") or not url.host:
        return None
    headers = request.headers
    if (url.scheme, url.netloc) != (last.scheme, last.netloc):
        headers = {name: headers[name] for name in _HARMLESS if name in headers}
    return HttpRequest(request.method, str(url), headers)


def _read(response: "httpx.Response", options: HttpOptions) -> HttpReply:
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
    return HttpReply(response.status_code, headers, bytes(body), response.encoding or "utf-8", problem)
