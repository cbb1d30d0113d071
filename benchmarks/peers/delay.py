"""Forwards a loopback port to another, with each request delayed: `python delay.py PORT TARGET MILLISECONDS`.

Replies pass at once, so a round trip takes that much longer. Requests overlap, as they do on a real network.
"""

import asyncio
import sys
from collections import deque

import uvloop
from common import HOST


class Replies(asyncio.Protocol):
    def __init__(self, caller):
        self.data_received, self._caller = caller.write, caller

    def connection_lost(self, _):
        self._caller.close()


class Requests(asyncio.Protocol):
    def __init__(self, target, seconds):
        self._target, self._seconds, self._queued = target, seconds, deque()
        self._loop = asyncio.get_running_loop()

    def connection_made(self, caller):
        async def connect():
            self._server, _ = await self._loop.create_connection(lambda: Replies(caller), HOST, self._target)

        self._server, self._connecting = None, self._loop.create_task(connect())
        self._connecting.add_done_callback(lambda done: done.exception() and caller.close())

    def data_received(self, data):
        self._queued.append(data)
        self._loop.call_later(self._seconds, self._forward)

    def connection_lost(self, _):
        self.data_received(None)

    def _forward(self):
        if not self._connecting.done():
            self._connecting.add_done_callback(lambda _: self._forward())
        elif self._server and not self._server.is_closing():
            data = self._queued.popleft()
            self._server.close() if data is None else self._server.write(data)


async def serve(port, target, milliseconds):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Requests(target, milliseconds / 1000), HOST, port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
