"""Decides who may ask for what. Every request passes here before it is routed, Flower's own included."""

import base64
import hmac
import ipaddress
import secrets
from collections.abc import Sequence

from tornado.httputil import HTTPServerRequest, parse_cookie, split_host_and_port

from chordal.engine.engine import whoami
from chordal_shared.errors import ChordalError
from chordal_shared.settings import BadSetting

API = "/api/v1"
_OPEN_PATH = "/healthcheck"
_OPEN_WITH_NO_LOGIN = "/metrics"
_READING_METHODS = ("GET", "HEAD")
_READING_POST = "/tasks/datatable"


class Denied(ChordalError):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message, code=code)
        self.status = status


class Access:
    """Admits a request by its login. If no login is set, it admits only the holder of `token`.

    A browser cannot add the token to a request for a page, so opening the link gives it a cookie. Servers on
    this host's other ports are sent that too, so it opens only pages, which hold no run's values.
    """

    def __init__(self, logins: str | None, address: str, hosts: Sequence[str] = ()) -> None:
        self._logins = _parse_logins(logins)
        self._hosts = {split_host_and_port(host.lower())[0] for host in hosts}
        self._checks_host = is_loopback(address) or bool(hosts)
        if not self._logins and (hosts or not is_loopback(address)):
            raise ChordalError(
                f"{hosts[0] if hosts else address!r} can be reached from other machines, so it needs a "
                "login: set CHORDAL_FLOWER_AUTH=USER:PASSWORD",
                code="CH-1600",
            )
        self.token = None if self._logins else secrets.token_urlsafe(24)
        self._cookie = secrets.token_urlsafe(24)

    def admit(self, request: HTTPServerRequest) -> str | None:
        """Returns the user's name, or None for a request that may only read. Raises `Denied`."""
        if request.path == _OPEN_PATH and request.method in _READING_METHODS:
            return None
        self._check_host(request.host_name)
        user = self._user(request.headers.get("Authorization", ""))
        if user is None and self._logins:
            raise Denied(401, "CH-1601", "a login is needed")
        if user is None and not self._may_read(request):
            raise Denied(
                401,
                "CH-1601",
                "this needs the token: open the link that `chordal flower` printed, "
                "or send the token as `Authorization: Bearer TOKEN`",
            )
        if request.method not in _READING_METHODS:
            _check_origin(request)
            if request.path != _READING_POST:
                _check_action(request)
        return user

    def cookie_for(self, request: HTTPServerRequest) -> str | None:
        """The `Set-Cookie` header for a request that opens the link."""
        if not self._is_link(request):
            return None
        return f"{_cookie_name(request)}={self._cookie}; Path=/; HttpOnly; SameSite=Lax"

    def _may_read(self, request: HTTPServerRequest) -> bool:
        if request.method not in _READING_METHODS and request.path != _READING_POST:
            return False
        cookie = parse_cookie(request.headers.get("Cookie", "")).get(_cookie_name(request), "")
        has_cookie = hmac.compare_digest(cookie.encode(), self._cookie.encode())
        is_page = not request.path.startswith(API + "/")
        return request.path == _OPEN_WITH_NO_LOGIN or (is_page and (has_cookie or self._is_link(request)))

    def _is_link(self, request: HTTPServerRequest) -> bool:
        given = request.query_arguments.get("token", [b""])[-1]
        return self.token is not None and hmac.compare_digest(given, self.token.encode())

    def _check_host(self, name: str) -> None:
        if self._checks_host and name not in self._hosts and not is_loopback(name):
            raise Denied(403, "CH-1602", f"the host name {name!r} is not served; see --allow-host")

    def _user(self, authorization: str) -> str | None:
        scheme, _, given = authorization.partition(" ")
        if self.token:
            holds_token = hmac.compare_digest(given.encode(), self.token.encode())
            return whoami() if holds_token and scheme.lower() == "bearer" else None
        matches = [user for user, login in self._logins if hmac.compare_digest(given.encode(), login)]
        return matches[0] if matches and scheme.lower() == "basic" else None


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return name == "localhost"


def _parse_logins(text: str | None) -> list[tuple[str, bytes]]:
    """Each user's name, with the credentials that Basic authentication sends for them."""
    logins = []
    for position, login in enumerate(text.split(",") if text else (), 1):
        user, _, password = login.strip().partition(":")
        if not user or not password:
            raise BadSetting(
                f"CHORDAL_FLOWER_AUTH: login {position} is not USER:PASSWORD. "
                "Commas separate logins, so a password cannot hold one."
            )
        logins.append((user, base64.b64encode(login.strip().encode())))
    return logins


def _cookie_name(request: HTTPServerRequest) -> str:
    """Names the cookie after the port, so that two Flowers on one host keep theirs apart."""
    return f"chordal-{split_host_and_port(request.host)[1] or 80}"


def _check_origin(request: HTTPServerRequest) -> None:
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    foreign = site != "same-origin" if site else origin and origin.partition("://")[2] != request.host
    if foreign:
        raise Denied(403, "CH-1603", "requests from other sites are refused")


def _check_action(request: HTTPServerRequest) -> None:
    if not request.path.startswith(API + "/"):
        raise Denied(403, "CH-1604", f"Flower's own API is read-only; runs are controlled through {API}")
    # A form on another site cannot send this type, and a script there may not.
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise Denied(415, "CH-1605", "the request needs `Content-Type: application/json`")
