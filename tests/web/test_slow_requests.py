"""Slow receivers and slow answers use up nothing for good, and hold up no other request."""

import asyncio
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application

from chordal.web import downloads
from chordal.web.api import ENDPOINTS
from chordal.web.downloads import MOST_AT_ONCE, Download
from chordal.web.handlers import Api

MEGABYTE = bytes(1_000_000)


class OpenApi(Api):
    def prepare(self):
        self.request.user = SimpleNamespace(name="ana", role=None)


@asynccontextmanager
async def serving(**functions):
    """Serves each function in place of the run's endpoint of that name. Yields what sends a request."""
    routes = []
    for name, function in functions.items():
        (endpoint,) = ENDPOINTS[f"/runs/ID/{name}"].values()
        routes.append((f"/{name}", OpenApi, {"methods": {"GET": endpoint._replace(function=function)}}))
    app, (listener,), writers = Application(routes), bind_sockets(0, "127.0.0.1"), []
    app.client, app.access = SimpleNamespace(), SimpleNamespace(prefix="")
    (server := HTTPServer(app)).add_socket(listener)

    async def ask(name):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(f"GET /{name} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
        return reader

    try:
        async with asyncio.timeout(60):
            yield ask
    finally:
        for writer in writers:
            writer.close()
        server.stop()
        await server.close_all_connections()


async def status(reader):
    return int((await reader.readline()).split()[1])


def endless(out):
    while True:
        out.write(MEGABYTE)


def test_one_download_too_many_is_refused_and_other_requests_are_answered():
    async def main():
        async with serving(export=lambda _: Download("a", endless), overview=lambda _: {}) as ask:
            assert {await status(await ask("export")) for _ in range(MOST_AT_ONCE)} == {200}
            refused = await ask("export")
            assert (await status(refused), b"CH-5057" in await refused.read()) == (503, True)
            assert await status(await ask("overview")) == 200

    asyncio.run(main())


@pytest.mark.parametrize("write", [endless, lambda out: out.write(MEGABYTE * 20)], ids=["midway", "at last"])
def test_a_receiver_that_takes_nothing_is_dropped_and_makes_room(monkeypatch, write):
    monkeypatch.setattr(downloads, "_PATIENCE", 0.2)
    monkeypatch.setattr(downloads, "_SEATS", threading.Semaphore(1))

    async def main():
        async with serving(export=lambda _: Download("a", write)) as ask:
            assert await status(stalled := await ask("export")) == 200
            while await status(await ask("export")) == 503:
                await asyncio.sleep(0.05)
            assert not (await stalled.read()).endswith(b"0\r\n\r\n")

    asyncio.run(main())


def test_forecasts_hold_up_no_other_request():
    done = threading.Event()

    async def main():
        async with serving(forecast=lambda _, rerun: done.wait(90), overview=lambda _: {}) as ask:
            forecasts = [await ask("forecast") for _ in range(40)]
            try:
                assert await status(await ask("overview")) == 200
            finally:
                done.set()
            assert {await status(each) for each in forecasts} == {200}

    asyncio.run(main())
