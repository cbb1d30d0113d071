"""The real Flower on our Celery app, behind our own checks, with our pages added."""

import asyncio
import logging
import re
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast
from urllib.parse import unquote_to_bytes

from tornado.http1connection import HTTP1Connection
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPConnection, HTTPHeaders, HTTPMessageDelegate, HTTPServerRequest
from tornado.ioloop import PeriodicCallback
from tornado.netutil import bind_sockets
from tornado.web import RedirectHandler

from chordal.client.client import Client
from chordal.engine.dispatch.app import make_app
from chordal.web.access import HEALTH_CHECK, NOBODY, Access, Denied
from chordal.web.flower_internals import ReadOnlyFlower
from chordal.web.roles import Role
from chordal.web.routes import routes
from chordal.web.sessions import Sessions
from chordal.web.sign_in import Denial
from chordal.web.submissions import SentDocuments
from chordal_shared.errors import ChordalError, Unavailable
from chordal_shared.ledger.workers import live_workers

_PATIENCE = 3.0
"""Seconds to wait for Redis: less than a scrape's timeout, so that Prometheus learns of an outage."""
_FOLLOW_WORKERS_MS = 1000
_LARGEST_OPEN_BODY = 64 * 1024
"""Bytes that are taken from somebody who has not signed in."""


class WebApp(ReadOnlyFlower):
    """Flower with our routes. `Access` admits each request before its body is read."""

    def __init__(self, client: Client, access: Access) -> None:
        ledger = client.engine.ledger
        self.client, self.access, self.sessions = client, access, Sessions(ledger)
        ledger.connection.patience = _PATIENCE
        client.documents = SentDocuments(client.settings)
        client.files.may_name = False
        super().__init__(make_app(ledger.settings), access.prefix, access.oauth)
        self._routes = [(re.compile(route.pattern), route) for route in routes(access)]
        self.add_transform(partial(_SecurityHeaders, access))

    async def give_up_on_lost_workers(self) -> None:
        """Silence alone proves nothing, since it may be Flower that is out of touch."""
        if silent := self.silent_with_tasks():
            with suppress(Unavailable):
                live = await asyncio.to_thread(live_workers, self.client.engine.ledger)
                self.give_up_on(silent - {worker.celery_name for worker in live})

    def start_request(self, server_conn: object, request_conn: HTTPConnection) -> HTTPMessageDelegate:
        return _Admission(self, server_conn, request_conn)

    async def route(self, request: HTTPServerRequest) -> Any:
        """Gives what will take the request's body and answer it."""
        prefix = self.access.prefix
        vars(request)["user"] = NOBODY
        if request.path == prefix:
            return self.get_handler_delegate(
                request, RedirectHandler, {"url": f"{prefix}/", "permanent": False}
            )
        try:
            path = _within(prefix, request.path)
            match, route = next((m, route) for regex, route in self._routes if (m := regex.fullmatch(path)))
            needed = route.role_for(request.method)
            vars(request)["user"] = await self.access.admit(request, path, needed, self.sessions)
        except ChordalError as error:
            denied = error if isinstance(error, Denied) else Denied(503, error.code, error.message)
            return self.get_handler_delegate(request, Denial, {"denied": denied})
        if needed is Role.ANYONE:
            cast(HTTP1Connection, request.connection).set_max_body_size(_LARGEST_OPEN_BODY)
        groups = [unquote_to_bytes(group) for group in match.groups()]
        return self.get_handler_delegate(request, route.handler, route.arguments, groups)


def _within(prefix: str, path: str) -> str:
    """The path without the prefix. A probe need not know that, so the health check is at the root too."""
    if path.startswith(prefix + "/"):
        return path.removeprefix(prefix)
    if path == HEALTH_CHECK:
        return path
    raise Denied(404, "CH-1613", f"Flower is under {prefix}/, and a proxy must pass that part of the path on")


class _Admission(HTTPMessageDelegate):
    """Routes one request. Tornado's own router cannot wait, and a session has to be read from Redis."""

    def __init__(self, app: WebApp, server_connection: object, connection: HTTPConnection) -> None:
        self._app, self._server_connection, self._connection = app, server_connection, connection
        self._next = HTTPMessageDelegate()

    async def headers_received(self, start_line: Any, headers: HTTPHeaders) -> None:
        request = HTTPServerRequest(
            connection=self._connection,
            server_connection=self._server_connection,
            start_line=start_line,
            headers=headers,
        )
        self._next = await self._app.route(request)
        if prepared := self._next.headers_received(start_line, headers):
            await prepared

    def data_received(self, chunk: bytes) -> Awaitable[None] | None:
        return self._next.data_received(chunk)

    def finish(self) -> None:
        self._next.finish()

    def on_connection_close(self) -> None:
        self._next.on_connection_close()


class _SecurityHeaders:
    """Adds the security headers to every response, Flower's own included, and the cookie to the link's."""

    def __init__(self, access: Access, request: HTTPServerRequest) -> None:
        token, self._cookie = access.token, ""
        if token and token.is_in_link(request):
            self._cookie = access.cookie(request, token.cookie_name(request), token.cookie)

    def transform_first_chunk(self, status: int, headers: Any, chunk: bytes, finishing: bool) -> Any:
        headers["X-Frame-Options"] = "DENY"
        headers["Referrer-Policy"] = "same-origin"
        headers["X-Content-Type-Options"] = "nosniff"
        if self._cookie:
            headers.add("Set-Cookie", self._cookie)
        return status, headers, chunk

    def transform_chunk(self, chunk: bytes, finishing: bool) -> bytes:
        return chunk


def serve(client: Client, access: Access, address: str, port: int, announce: Callable[[str], None]) -> None:
    """Serves until SIGTERM or SIGINT. `announce` is given the link to open."""
    try:
        sockets = bind_sockets(port, address.strip("[]"))
    except OSError as error:
        raise ChordalError(
            f"cannot listen on {address} port {port}: {error.strerror}. Choose another with --port.",
            code="CH-1606",
        ) from None
    # The first has every URL, the token's included; the second warns whenever a worker is busy or absent.
    logging.getLogger("tornado.access").disabled = True
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)

    async def run() -> None:
        app, stopping = WebApp(client, access), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        server = HTTPServer(app, max_body_size=2 * client.settings.max_document_bytes)
        server.add_sockets(sockets)
        app.start_events()
        jobs = app.follow_workers, app.give_up_on_lost_workers
        timers = [PeriodicCallback(job, _FOLLOW_WORKERS_MS) for job in jobs]
        for timer in timers:
            timer.start()
        announce(_link(sockets[0], access))
        await stopping.wait()
        server.stop()
        for timer in timers:
            timer.stop()
        logging.getLogger("flower.events").disabled = True  # Local mode's Redis may stop first.

    asyncio.run(run())


def _link(listener: socket.socket, access: Access) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    query = f"?token={access.token.text}" if access.token else ""
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{access.prefix}/runs{query}"
