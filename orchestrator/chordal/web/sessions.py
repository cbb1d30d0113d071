"""Starts, finds and ends sessions.

The browser's cookie is random, and the ledger knows only its digest. The ledger also holds a proof, made of
the cookie and the secret that let the person in. So a changed password ends the sessions that it started.
"""

import asyncio
import hashlib
import hmac
import secrets
from collections.abc import Callable, Iterable

from tornado.httputil import HTTPServerRequest

from chordal.web.credentials import read_cookie
from chordal_shared.ledger import sessions
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.settings import mask_url

SIGNED_OUT = "signed-out"
"""What the cookie holds after signing out."""
_LIFETIME = 12 * 3600


class Sessions:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Named after the fleet, so that its Flowers share the cookie and another fleet's on that host do not.
        fleet = f"{mask_url(str(ledger.settings.url))} {ledger.settings.namespace}"
        self.cookie_name = f"chordal-session-{_digest(fleet)[:8]}"

    def cookie_of(self, request: HTTPServerRequest) -> str | None:
        return read_cookie(request, self.cookie_name)

    async def start(self, user: str, secret: str) -> str:
        """Returns the cookie's value."""
        cookie = secrets.token_urlsafe(32)
        session = sessions.Session(user, _proof(cookie, user, secret))
        await asyncio.to_thread(sessions.put, self._ledger, _digest(cookie), session, _LIFETIME)
        return cookie

    async def user_of(self, cookie: str, secrets_of: Callable[[str], Iterable[str]]) -> str | None:
        """`secrets_of` gives the secrets that would let a user in now."""
        session = await asyncio.to_thread(sessions.read, self._ledger, _digest(cookie))
        if session is None:
            return None
        proofs = (_proof(cookie, session.user, secret) for secret in secrets_of(session.user))
        if any(hmac.compare_digest(proof, session.proof) for proof in proofs):
            return session.user
        await self.end(cookie)
        return None

    async def end(self, cookie: str) -> None:
        await asyncio.to_thread(sessions.remove, self._ledger, _digest(cookie))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _proof(cookie: str, user: str, secret: str) -> str:
    return hmac.new(cookie.encode(), f"{user}\0{secret}".encode(), "sha256").hexdigest()
