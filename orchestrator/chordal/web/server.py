"""The real Flower on our Celery app, behind our own checks, with our pages added."""

import asyncio
import base64
import logging
import secrets
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPServerRequest
from tornado.ioloop import PeriodicCallback
from tornado.netutil import bind_sockets
from tornado.web import RequestHandler, stream_request_body

from chordal.client.client import Client
from chordal.engine.dispatch.app import make_app
from chordal.web.access import Access, Denied
from chordal.web.flower_internals import ReadOnlyFlower
from chordal.web.handlers import ROUTES
from chordal.web.submissions import SentDocuments
from chordal_shared.errors import ChordalError

_PATIENCE = 3.0
"""Seconds to wait for Redis: less than a scrape's timeout, so that Prometheus learns of an outage."""
_FOLLOW_WORKERS_MS = 1000


@stream_request_body
class _DenialHandler(RequestHandler):
    """Answers a request that was denied, and keeps none of its body."""

    def initialize(self, denied: Denied, challenge: str) -> None:
        self._denied, self._challenge = denied, challenge

    def check_xsrf_cookie(self) -> None:
        return None

    def data_received(self, chunk: bytes) -> None:
        return None

    def get(self) -> None:
        self.set_status(self._denied.status)
        if self._denied.status == 401:
            self.set_header("WWW-Authenticate", self._challenge)
        self.finish({"error": {"code": self._denied.code, "message": self._denied.message}})

    head = post = put = patch = delete = options = get


class WebApp(ReadOnlyFlower):
    """Flower with our routes added. `Access` admits each request before it is routed."""

    def __init__(self, client: Client, access: Access) -> None:
        self.client, self.access = client, access
        client.engine.ledger.connection.patience = _PATIENCE
        client.documents = SentDocuments(client.settings)
        client.files.may_name = False
        # Flower is given a login of its own, which a request gets only once it has been admitted.
        login = f"chordal:{secrets.token_hex(16)}"
        self._admitted = "Basic " + base64.b64encode(login.encode()).decode()
        super().__init__(make_app(client.engine.ledger.settings), login)
        self.add_handlers(r".*", ROUTES)
        self.add_transform(partial(_SecurityHeaders, access))

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> Any:
        try:
            user = self.access.admit(request)
        except Denied as denied:
            challenge = "Bearer" if self.access.token else 'Basic realm="Chordal", charset="UTF-8"'
            arguments = {"denied": denied, "challenge": challenge}
            return self.get_handler_delegate(request, _DenialHandler, arguments)
        vars(request)["user"] = user
        request.headers["Authorization"] = self._admitted
        return super().find_handler(request, **kwargs)


class _SecurityHeaders:
    """Adds the security headers and the cookie to every response, Flower's own included."""

    def __init__(self, access: Access, request: HTTPServerRequest) -> None:
        self._cookie = access.cookie_for(request)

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
        PeriodicCallback(app.follow_workers, _FOLLOW_WORKERS_MS).start()
        announce(_link(sockets[0], access.token))
        await stopping.wait()
        server.stop()
        logging.getLogger("flower.events").disabled = True  # Local mode's Redis may stop first.

    asyncio.run(run())


def _link(listener: socket.socket, token: str | None) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/runs" + (f"?token={token}" if token else "")
