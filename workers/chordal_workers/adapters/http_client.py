"""What the HTTP adapter and the inference backend share: sending, credentials and `Retry-After`."""

import base64
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING, Any

from chordal_shared.proxies import proxy_for
from chordal_shared.steps.resources import ResolvedResource
from chordal_workers.adapters.errors import bad_input
from chordal_workers.adapters.tls import verifying_context

if TYPE_CHECKING:
    import httpx

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
LONGEST_RETRY_AFTER = 86_400.0


class NotSent(Exception):
    """The request failed before its first byte was written."""


@contextmanager
def send(
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes | None,
    *,
    ca_file: str | None,
    timeout: "float | httpx.Timeout",
) -> Iterator["httpx.Response"]:
    """Send one request, and yield the response with its body unread. Nothing is retried or followed."""
    import httpx

    context, begun = verifying_context(ca_file), False

    def trace(event: str, details: Mapping[str, Any]) -> None:
        nonlocal begun
        if event.endswith(".send_request_headers.started") and details["request"].method != b"CONNECT":
            begun = True

    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise bad_input(f"{url!r:.200} is not a URL: {error}") from None
    with ExitStack() as cleanup:
        try:
            # A new connection each time: on a reused one, an unread request looks like a lost reply.
            client = httpx.Client(verify=context, timeout=timeout, proxy=proxy_for(url), trust_env=False)
        except (ValueError, ImportError, httpx.InvalidURL):
            # Without the error's text, which may quote the proxy's password.
            raise NotSent(
                "the proxy in the worker's HTTP_PROXY, HTTPS_PROXY or ALL_PROXY is not an http or https URL "
                "(a SOCKS proxy needs the package socksio)"
            ) from None
        cleanup.enter_context(client)
        try:
            stream = client.stream(
                method, address, headers=headers, content=body, extensions={"trace": trace}
            )
            response = cleanup.enter_context(stream)
        except (httpx.HTTPError, ValueError) as error:
            if begun:
                raise
            raise NotSent(str(error)) from None
        yield response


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
