"""Tornado's side of the pages, the API and the metrics."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from tornado.ioloop import IOLoop
from tornado.web import HTTPError, StaticFileHandler

from chordal.language.findings import InvalidDocument
from chordal.maintenance.monitoring.metrics import registry_for
from chordal.web import downloads
from chordal.web.access import Denied
from chordal.web.api import ENDPOINTS
from chordal.web.credentials import SIGNATURE
from chordal.web.endpoints import ApiRequest, BadFields, BadRequest, Endpoint
from chordal.web.flower_internals import FlowerHandler
from chordal.web.roles import Role
from chordal_shared import identities, values
from chordal_shared.errors import ChordalError, NotFound, Refused, Unavailable

STATIC = Path(__file__).with_name("static")
_SHEETS = ["chordal.css", *sorted(f"styles/{sheet.name}" for sheet in STATIC.glob("styles/*.css"))]
_SCRIPTS = sorted(script.name for script in STATIC.glob("*.js"))
_VERSION = identities.digest(b"".join((STATIC / name).read_bytes() for name in (*_SHEETS, *_SCRIPTS)))[-12:]
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_STATUSES = ((Denied, 403), (NotFound, 404), (Unavailable, 503), (InvalidDocument, 422), (Refused, 409))
# Two, so that one large run holds up no small one. More would only compete for the interpreter.
_SLOW_THREADS = ThreadPoolExecutor(2, "slow")


class EmptyPage(FlowerHandler):
    """Serves the HTML of every page of ours, which a script then fills from the API."""

    def get(self, tab: str) -> None:
        self.set_header("Content-Security-Policy", _POLICY)
        endpoints, role = (
            (each for methods in ENDPOINTS.values() for each in methods.values()),
            self.request.user.role,
        )
        allowed = [each.function.__name__ for each in endpoints if Role.VIEWER < each.role <= role]
        self.set_header("Cache-Control", "no-store")
        self.render(
            "chordal.html", tab=tab, allowed=allowed, sheets=_SHEETS, scripts=_SCRIPTS, version=_VERSION
        )


class Assets(StaticFileHandler):
    """A page asks for its files under their digest, so that a browser need not ask about each one again."""

    def set_extra_headers(self, path: str) -> None:
        is_current = f"/chordal/{_VERSION}/" in self.request.path
        self.set_header("Cache-Control", "private, max-age=86400, immutable" if is_current else "no-cache")


class Metrics(FlowerHandler):
    async def get(self) -> None:
        registry = registry_for(self.application.client.engine.ledger)
        ours = await IOLoop.current().run_in_executor(None, generate_latest, registry)
        self.application.drop_series_of_departed_workers()
        self.set_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
        self.write(generate_latest() + ours)


class Api(FlowerHandler):
    """Serves one path of the API: reads the parameters, calls the endpoint, and writes JSON or a download."""

    def initialize(self, methods: dict[str, Endpoint]) -> None:
        self._methods = methods

    def set_default_headers(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.set_header("Cache-Control", "no-store")
        self.set_header("Content-Security-Policy", "default-src 'none'")

    async def get(self, run_id: str = "") -> None:
        if self.request.method not in self._methods:
            raise HTTPError(405 if self._methods else 404)
        query = {name: self.get_query_argument(name, strip=False) for name in self.request.query_arguments}
        # A browser would tidy away a run called `..`, so the query can name it too.
        run_id = query.pop("id", run_id) if run_id else ""
        endpoint, is_check = self._methods[self.request.method], False
        if endpoint.is_download:
            query.pop(SIGNATURE, None)
            # A browser does not say why a download has failed, so a page asks first.
            is_check = query.pop("check", None) == "true"
        try:
            threads = _SLOW_THREADS if endpoint.is_slow else None
            answer = await IOLoop.current().run_in_executor(threads, self._answer, endpoint, run_id, query)
            if isinstance(answer, bytes):
                self.write(answer)
            elif is_check:
                self.write({"name": answer.file_name})
            else:
                await downloads.send(self, answer)
        except ChordalError as error:
            self.set_status(next((status for kind, status in _STATUSES if isinstance(error, kind)), 400))
            self.write(_problem(error))

    post = get

    def write_error(self, status_code: int, **details: Any) -> None:
        self.finish({"error": {"code": "CH-1608", "message": self._reason}})

    def _answer(self, endpoint: Endpoint, run_id: str, query: dict[str, str]) -> bytes | downloads.Download:
        client = copy.copy(self.application.client)
        client.by = self.request.user.name
        arguments = endpoint.arguments(self._given(query), is_text=self.request.method == "GET")
        run_id, prefix = run_id and identities.check_run_id(run_id), self.application.access.prefix
        answer = endpoint.function(ApiRequest(client, run_id, self.request.user.role, prefix), **arguments)
        return answer if isinstance(answer, downloads.Download) else msgspec.json.encode(answer)

    def _given(self, query: dict[str, str]) -> object:
        """A GET's query, or a POST's body. Raises `BadRequest`."""
        if twice := [name for name, all_given in self.request.query_arguments.items() if all_given[1:]]:
            raise BadRequest(f"{twice[0]!r} is given twice")
        if self.request.method == "GET":
            return query
        if query:
            raise BadRequest(f"{min(query)!r} belongs in the body, not the query")
        try:
            given = msgspec.json.decode(self.request.body or b"{}")
            values.read_json(self.request.body or b"{}")  # msgspec keeps the last of two equal keys.
        except values.BadValue as error:
            raise BadRequest(f"it {error.problem}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadRequest(error) from None
        return given


def _problem(error: ChordalError) -> bytes:
    findings = {"findings": error.findings} if isinstance(error, InvalidDocument) else {}
    fields = {"fields": error.fields} if isinstance(error, BadFields) else {}
    return msgspec.json.encode(
        {"error": {"code": error.code, "message": error.message, **findings, **fields}}
    )
