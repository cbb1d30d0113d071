"""The handlers that sign people in and out, and the one that answers a request that was denied."""

import logging
import re
import secrets
from typing import Any

from tornado.web import HTTPError, stream_request_body

from chordal.web.access import Denied, check_origin, is_from_browser
from chordal.web.flower_internals import FlowerHandler, OAuthFlow, oauth_provider
from chordal.web.sessions import SIGNED_OUT
from chordal_shared.errors import ChordalError

log = logging.getLogger(__name__)
_POLICY = "default-src 'none'; img-src data:; base-uri 'none'; form-action 'self'"
_NEXT_COOKIE = "chordal-next"


class _SignInPage(FlowerHandler):
    """Shows the ways to sign in. The page loads nothing, since all else needs a login."""

    def show(self, status: int, message: str = "", after: str = "", *, offers_sign_in: bool = True) -> None:
        nonce = secrets.token_hex(16)
        self.set_header("Content-Security-Policy", f"{_POLICY}; style-src 'nonce-{nonce}'")
        self.set_header("Cache-Control", "no-store")
        self.set_status(status)
        access = self.application.access
        self.render(
            "chordal-sign-in.html",
            nonce=nonce,
            message=message,
            name=self.get_body_argument("username", ""),
            after=self.own_page(after),
            takes_password=offers_sign_in and bool(access.logins) and not access.proxy,
            oauth=offers_sign_in and access.oauth,
        )

    def deny(self, denied: Denied) -> None:
        if denied.status == 401:
            challenge = self.application.access.challenge(self.request, self.application.sessions)
            self.set_header("WWW-Authenticate", challenge)
        if not is_from_browser(self.request):
            self.set_status(denied.status)
            self.finish({"error": {"code": denied.code, "message": denied.message}})
        elif denied.code == "CH-1601" and not self.application.access.token:
            self.show(401, after=self.request.uri)
        else:
            self.show(denied.status, f"{denied.code}: {denied.message}", offers_sign_in=False)

    def own_page(self, address: str) -> str:
        """The address if it is a page of this Flower, and otherwise the list of runs."""
        prefix = self.application.access.prefix
        is_own = re.fullmatch(re.escape(prefix) + r"/(?![/\\]|log(in|out)\b)[!-~]*", address)
        return address if is_own else f"{prefix}/runs"

    async def sign_in(self, user: str, secret: str, after: str) -> None:
        await self.replace_session(await self.application.sessions.start(user, secret))
        self.redirect(self.own_page(after), status=303)

    async def replace_session(self, cookie: str) -> None:
        access, sessions = self.application.access, self.application.sessions
        if earlier := sessions.cookie_of(self.request):
            await sessions.end(earlier)
        self.add_header("Set-Cookie", access.cookie(self.request, sessions.cookie_name, cookie))

    def write_error(self, status_code: int, **details: Any) -> None:
        error = details["exc_info"][1] if "exc_info" in details else None
        if isinstance(error, Denied):
            self.deny(error)
        elif isinstance(error, ChordalError):
            self.show(503, f"That could not be done, so try again: {error.message}")
        elif isinstance(error, HTTPError) and status_code < 500:
            self.show(status_code, self._reason)
        else:
            self.show(403, "Signing in did not succeed. Try again.")

    def log_exception(self, kind: Any, error: Any, traceback: Any) -> None:
        """Leaves out the request, whose address may hold an OAuth code."""
        log.warning("%s failed: %s: %s", self.request.path, kind.__name__, error)


@stream_request_body
class Denial(_SignInPage):
    """Answers a request that was denied, and keeps none of its body."""

    def initialize(self, denied: Denied) -> None:
        self._denied = denied

    def data_received(self, chunk: bytes) -> None:
        return None

    def get(self) -> None:
        self.deny(self._denied)

    head = post = put = patch = delete = options = get


class SignIn(_SignInPage):
    def get(self) -> None:
        access, after = self.application.access, self.get_query_argument("next", "")
        if access.token or access.proxy:
            self.redirect(self.own_page(after))
        else:
            self.show(200, after=after)

    async def post(self) -> None:
        access = self.application.access
        user, after = self.get_body_argument("username", ""), self.get_body_argument("next", "")
        password = self.get_body_argument("password", "", strip=False)
        if not access.proxy and await access.logins.has(user, password):
            await self.sign_in(user, password, after)
        else:
            self.set_header("WWW-Authenticate", "Cookie")
            self.show(401, "The name or the password is wrong.", after)


class SignOut(_SignInPage):
    async def get(self) -> None:
        access, request = self.application.access, self.request
        check_origin(request)
        if access.proxy:
            self.show(200, "You are still signed in. Sign out at the sign-on proxy that signed you in.")
        elif access.token:
            self.add_header(
                "Set-Cookie", access.cookie(request, access.token.cookie_name(request), SIGNED_OUT)
            )
            self.set_header("Clear-Site-Data", '"storage"')
            self.show(200, "You are signed out. To come back, open the link that `chordal flower` printed.")
        elif is_from_browser(request) or self.application.sessions.cookie_of(request):
            await self.replace_session(SIGNED_OUT)
            self.show(200, "You are signed out.")
        else:
            self.deny(
                Denied(401, "CH-1601", "there is no session to end: a script sends its login each time")
            )

    post = get


class _OAuthSignIn(OAuthFlow, SignIn):
    """Sends the browser to the provider, which sends it back here."""

    async def get(self) -> None:  # type: ignore[override]
        if "error" in self.request.query_arguments:
            self.show(403, "The provider did not sign you in.")
            return
        if "code" not in self.request.query_arguments:
            self.set_signed_cookie(_NEXT_COOKIE, self.get_query_argument("next", ""), 1, httponly=True)
        if email := await self.ask_provider():
            after = (self.get_signed_cookie(_NEXT_COOKIE) or b"").decode()
            await self.sign_in(email, self.application.access.oauth.secret, after)

    def write_error(self, status_code: int, **details: Any) -> None:
        if status_code == 403:
            self.show(403, "That account may not use this Flower, or the provider would not say whose it is.")
        else:
            super().write_error(status_code, **details)


def oauth_sign_in(provider: str) -> type[FlowerHandler]:
    return type("OAuthSignIn", (_OAuthSignIn, oauth_provider(provider)), {})
