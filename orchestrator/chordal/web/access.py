"""Decides who may ask for what. Every request passes here before its handler runs, Flower's own included."""

import ipaddress
import re
from collections.abc import Sequence
from typing import NamedTuple

from tornado.httputil import HTTPServerRequest, split_host_and_port

from chordal.engine.engine import whoami
from chordal.web.credentials import BadOption, Logins, OAuth, SignOnProxy, Token
from chordal.web.flower_internals import allows_email, is_email_pattern
from chordal.web.roles import Role, Roles
from chordal.web.sessions import Sessions
from chordal_shared.errors import ChordalError
from chordal_shared.settings import Settings

API = "/api/v1"
HEALTH_CHECK = "/healthcheck"
METRICS = "/metrics"
_LONGEST_COOKIE_AGE = 400 * 86_400


class Denied(ChordalError):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code=code)
        self.status = status


class User(NamedTuple):
    """Who sent a request. The name is empty if the request needed none."""

    name: str
    role: Role


NOBODY = User("", Role.ANYONE)


class Access:
    """Admits a request by who sent it. With no way to sign in, it admits only the holder of `token`."""

    def __init__(
        self,
        settings: Settings,
        address: str,
        hosts: Sequence[str] = (),
        prefix: str = "",
        proxy: SignOnProxy | None = None,
        oauth: OAuth | None = None,
    ) -> None:
        self.logins, self.proxy, self.oauth = Logins(settings.flower_auth), proxy, oauth
        self.token = None if self.logins or proxy or oauth else Token()
        self.prefix = _checked_prefix(prefix)
        self._roles = Roles(settings.flower_roles)
        self._hosts = {split_host_and_port(host.lower())[0] for host in hosts}
        self._checks_host = is_loopback(address) or bool(hosts)
        if self.token and (hosts or not is_loopback(address)):
            raise ChordalError(
                f"{hosts[0] if hosts else address!r} can be reached from other machines, so it needs a "
                "login: set CHORDAL_FLOWER_AUTH=USER:PASSWORD",
                code="CH-1600",
            )
        if proxy and oauth:
            raise BadOption("--user-header takes names from the proxy alone, so it cannot go with --oauth")
        if oauth and not is_email_pattern(oauth.emails):
            raise BadOption(
                f"FLOWER_AUTH={oauth.emails!r} must be addresses between '|', or one like .*@example.com"
            )

    async def admit(
        self, request: HTTPServerRequest, path: str, needed: Role | None, sessions: Sessions
    ) -> User:
        """Raises `Denied`. `path` has no prefix, and `needed` is None for what nobody may do."""
        if path != HEALTH_CHECK:
            self._check_host(request.host_name)
        user = NOBODY if needed is Role.ANYONE else await self._identify(request, path, needed, sessions)
        is_change = request.method not in ("GET", "HEAD")
        if is_change:
            check_origin(request)
        if needed is None:
            raise Denied(403, "CH-1604", f"Flower's own API is read-only; runs are controlled through {API}")
        if user.role < needed:
            has = f"{user.name} has the role {user.role.word}"
            raise Denied(403, "CH-1610", f"this needs the role {needed.word}, and {has}")
        if is_change and path.startswith(API + "/"):
            _check_json(request)
        return user

    def challenge(self, request: HTTPServerRequest, sessions: Sessions) -> str:
        """The `WWW-Authenticate` header. `Basic` makes a browser ask for a password, and send it for good."""
        if self.token:
            return "Bearer"
        takes_login = self.logins and sessions.cookie_of(request) is None
        signs_in_elsewhere = (self.oauth or self.proxy) and is_from_browser(request)
        return (
            'Basic realm="Chordal", charset="UTF-8"' if takes_login and not signs_in_elsewhere else "Cookie"
        )

    def cookie(self, request: HTTPServerRequest, name: str, value: str) -> str:
        """A `Set-Cookie` header. A session's cookie outlives the session: see `_signed_in`."""
        said = (request.headers.get(header, "") for header in ("X-Forwarded-Proto", "Origin"))
        secure = "; Secure" if any(text.lower().startswith("https") for text in said) else ""
        age = "" if self.token else f"; Max-Age={_LONGEST_COOKIE_AGE}"
        return f"{name}={value}; Path={self.prefix or '/'}; HttpOnly; SameSite=Lax{age}{secure}"

    async def _identify(
        self, request: HTTPServerRequest, path: str, needed: Role | None, sessions: Sessions
    ) -> User:
        if self.token:
            return self._token_holder(self.token, request, path, needed)
        if self.proxy:
            return await self._named_by(self.proxy, request, path)
        if name := await self._signed_in(request, sessions):
            return User(name, self._roles.of(name))
        raise Denied(401, "CH-1601", "a login is needed")

    def _token_holder(self, token: Token, request: HTTPServerRequest, path: str, needed: Role | None) -> User:
        is_page = needed is Role.VIEWER and not path.startswith(API + "/")
        is_download = request.method == "GET" and token.has_signed(request)
        if token.is_sent(request) or ((is_page or is_download) and token.opens_pages(request)):
            return User(whoami(), Role.ADMIN)
        if path == METRICS:
            return User("", Role.VIEWER)
        raise Denied(
            401,
            "CH-1601",
            "this needs the token: open the link that `chordal flower` printed, "
            "or send the token as `Authorization: Bearer TOKEN`",
        )

    async def _named_by(self, proxy: SignOnProxy, request: HTTPServerRequest, path: str) -> User:
        if name := proxy.user_of(request):
            return User(name, self._roles.of(name))
        if path == METRICS and await self.logins.user_of(request):
            return User("", Role.VIEWER)
        if proxy.is_sender(request):
            raise Denied(401, "CH-1612", f"the sign-on proxy must send one name in {proxy.header}")
        raise Denied(401, "CH-1612", f"this came from {request.remote_ip}, which is not the sign-on proxy")

    async def _signed_in(self, request: HTTPServerRequest, sessions: Sessions) -> str | None:
        """A browser cannot be made to forget a login, so once it has our cookie, only that counts."""
        cookie = sessions.cookie_of(request)
        if cookie is None:
            return await self.logins.user_of(request)
        return await sessions.user_of(cookie, self._secrets_of)

    def _secrets_of(self, user: str) -> list[str]:
        of_oauth = [self.oauth.secret] if self.oauth and allows_email(self.oauth.emails, user) else []
        return self.logins.passwords_of(user) + of_oauth

    def _check_host(self, name: str) -> None:
        if self._checks_host and name not in self._hosts and not is_loopback(name):
            raise Denied(403, "CH-1602", f"the host name {name!r} is not served; see --allow-host")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name == "localhost"


def is_from_browser(request: HTTPServerRequest) -> bool:
    """Whether a browser is opening a page."""
    return "text/html" in request.headers.get("Accept", "")


def check_origin(request: HTTPServerRequest) -> None:
    """Raises `Denied` if another site caused the request. An address that a person typed has no site."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    is_own = site == "same-origin" or (site == "none" and request.method == "GET")
    foreign = not is_own if site else origin and origin.partition("://")[2] != request.host
    if foreign:
        raise Denied(403, "CH-1603", "requests from other sites are refused")


def _check_json(request: HTTPServerRequest) -> None:
    # A form on another site cannot send this type, and a script there may not.
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise Denied(415, "CH-1605", "the request needs `Content-Type: application/json`")


def _checked_prefix(given: str) -> str:
    """Gives `/ops/chordal`, with or without the slashes at its ends, or nothing for the root."""
    prefix = f"/{given.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/(?!\.+(/|$))[\w.~-]+)*", prefix, re.ASCII):
        raise BadOption(
            f"--url-prefix {given!r} is not a path such as ops/chordal, "
            "of letters, digits, '_', '.', '~' or '-'"
        )
    return prefix
