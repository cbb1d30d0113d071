"""The ways in which a request shows who sent it: a login, the token, a sign-on proxy or an OAuth provider."""

import asyncio
import base64
import hmac
import ipaddress
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from tornado.httputil import HTTPServerRequest, parse_cookie, split_host_and_port

from chordal_shared.errors import ChordalError
from chordal_shared.settings import BadSetting

SIGNATURE = "signature"
WRONG_LOGIN_SECONDS = 0.5


class BadOption(ChordalError):
    """An option of `chordal flower` cannot be used as it was given."""

    code = "CH-1611"


class Logins:
    """The users and passwords of `CHORDAL_FLOWER_AUTH`. A user may have several passwords."""

    def __init__(self, text: str | None) -> None:
        self._logins: list[tuple[str, str]] = []
        for position, login in enumerate(text.split(",") if text else (), 1):
            user, _, password = login.strip().partition(":")
            if not user or not password:
                raise BadSetting(
                    f"CHORDAL_FLOWER_AUTH: login {position} is not USER:PASSWORD. "
                    "Commas separate logins, so a password cannot hold one."
                )
            self._logins.append((user, password))

    def __bool__(self) -> bool:
        return bool(self._logins)

    def passwords_of(self, user: str) -> list[str]:
        return [password for name, password in self._logins if name == user]

    async def has(self, user: str, password: str) -> bool:
        """Is slow to say no. Nothing is counted or queued, so a guess cannot keep anybody else out."""
        if any(_same(f"{user}:{password}", ":".join(login)) and user == login[0] for login in self._logins):
            return True
        await asyncio.sleep(WRONG_LOGIN_SECONDS)
        return False

    async def user_of(self, request: HTTPServerRequest) -> str | None:
        """The user whose login was sent by Basic authentication."""
        try:
            user, _, password = base64.b64decode(_authorization(request, "basic")).decode().partition(":")
        except ValueError:
            return None
        return user if user and await self.has(user, password) else None


class Token:
    """What stands in for a login if there is none. It is new at each start.

    A browser cannot add the token to a request for a page, so opening the link gives it a cookie. Servers on
    this host's other ports are sent that too, so it opens only pages, which hold no run's values.
    """

    def __init__(self) -> None:
        self.text, self.cookie = secrets.token_urlsafe(24), secrets.token_urlsafe(24)

    @staticmethod
    def cookie_name(request: HTTPServerRequest) -> str:
        """Names the cookie after the port, so that two Flowers on one host keep theirs apart."""
        return f"chordal-{split_host_and_port(request.host)[1] or 80}"

    def is_sent(self, request: HTTPServerRequest) -> bool:
        return _same(_authorization(request, "bearer"), self.text)

    def is_in_link(self, request: HTTPServerRequest) -> bool:
        return hmac.compare_digest(request.query_arguments.get("token", [b""])[-1], self.text.encode())

    def has_signed(self, request: HTTPServerRequest) -> bool:
        """Whether the address ends in its own HMAC. A browser cannot add the token to a download either."""
        found = re.fullmatch(rf"(.*)[?&]{SIGNATURE}=([0-9a-f]+)", request.uri or "")
        return bool(
            found and _same(found[2], hmac.digest(self.text.encode(), found[1].encode(), "sha256").hex())
        )

    def opens_pages(self, request: HTTPServerRequest) -> bool:
        cookie = read_cookie(request, self.cookie_name(request))
        return self.is_in_link(request) or _same(cookie or "", self.cookie)


class SignOnProxy:
    """A proxy that signs people in, and passes on their name in a header."""

    def __init__(self, header: str | None, addresses: Sequence[str]) -> None:
        if not header or not addresses:
            raise BadOption(
                "--user-header NAME and --trust-proxy ADDRESS go together, "
                "since the header is believed only when it comes from the proxy"
            )
        if not re.fullmatch(r"[\w-]+", header, re.ASCII):
            raise BadOption(f"--user-header {header!r} is not a header's name, such as X-Forwarded-User")
        self.header = header
        self._networks = [_network(part.strip()) for address in addresses for part in address.split(",")]

    def is_sender(self, request: HTTPServerRequest) -> bool:
        """Goes by the connection alone. Anybody can write `X-Forwarded-For`."""
        sender = ipaddress.ip_address(str(request.remote_ip))
        return any(sender in network for network in self._networks)

    def user_of(self, request: HTTPServerRequest) -> str | None:
        """None if the header is there twice, as it is when a proxy adds its own to the caller's."""
        names = request.headers.get_list(self.header)
        if len(names) != 1 or not self.is_sender(request):
            return None
        try:
            return names[0].encode("latin-1").decode().strip() or None
        except UnicodeError:
            return names[0].strip()


@dataclass(frozen=True)
class OAuth:
    """One of Flower's OAuth providers, set up by Flower's own variables."""

    provider: str
    emails: str
    """Who may sign in: addresses between `|`, or one pattern such as `.*@example.com`."""
    key: str
    secret: str = field(repr=False)
    redirect_uri: str

    @classmethod
    def from_environment(cls, provider: str) -> "OAuth":
        names = ["FLOWER_AUTH", "FLOWER_OAUTH2_KEY", "FLOWER_OAUTH2_SECRET", "FLOWER_OAUTH2_REDIRECT_URI"]
        needed = [*names, "FLOWER_OAUTH2_OKTA_BASE_URL"] if provider == "okta" else names
        if missing := [name for name in needed if not os.environ.get(name, "").strip()]:
            raise BadOption(f"--oauth {provider} needs these variables: {', '.join(missing)}")
        return cls(provider, *(os.environ[name].strip() for name in names))


def read_cookie(request: HTTPServerRequest, name: str) -> str | None:
    return parse_cookie("; ".join(request.headers.get_list("Cookie"))).get(name)


def _authorization(request: HTTPServerRequest, scheme: str) -> str:
    sent, _, credentials = request.headers.get("Authorization", "").partition(" ")
    return credentials if sent.lower() == scheme else ""


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _network(address: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        network = ipaddress.ip_network(address.strip("[]"), strict=False)
    except ValueError:
        raise BadOption(
            f"--trust-proxy {address!r} is not an IP address or a network, such as 10.0.0.7 or 10.0.0.0/24"
        ) from None
    if network.prefixlen == 0:
        raise BadOption(f"--trust-proxy {address} would let anybody give any name. Give the proxy's address.")
    return network
