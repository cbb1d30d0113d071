"""A TCP proxy in front of a test's own server, which loses replies, resets links and stalls them.

Those faults are for clients. The link of a replica or a Sentinel can be held up instead.
"""

import re
import select
import socket
import socketserver
import struct
import time
from contextlib import suppress

from support.servers import TcpServer

SENTINELS = "sentinels"
_INTRODUCTION = re.compile(rb"listening-port\r\n\$\d+\r\n(\d+)|SETNAME\r\n\$\d+\r\nsentinel-")
_SAID_BY_THEN = 4


class Proxy(TcpServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Link)
        self.upstream = ("127.0.0.1", port)
        self.url = f"redis://127.0.0.1:{self.server_address[1]}/0"
        self.links = set()
        self.doomed = []
        """For each text here, the next request that holds it is carried out, but its reply is lost."""
        self.stalling = False
        self.held = set()
        """The peers that are sent nothing for now: `SENTINELS`, or a replica by its announced port."""

    def server_close(self):
        self.reset(everyone=True)
        super().server_close()

    def reset(self, everyone=False):
        for link in [link for link in list(self.links) if everyone or not link.peer]:
            link.fate = "reset"
            with suppress(OSError):
                link.request.shutdown(socket.SHUT_RD)

    def stall(self):
        """Every link goes silent for good, and so does each new one until `heal`."""
        self.stalling = True
        for link in [link for link in list(self.links) if not link.peer]:
            link.fate = "stall"

    def heal(self):
        self.stalling = False

    def shutdown_request(self, request):
        request.close()


class _Link(socketserver.BaseRequestHandler):
    def handle(self):
        self.fate = "stall" if self.server.stalling else None
        self.peer, self._requests = None, 0
        self.server.links.add(self)
        with suppress(OSError), socket.create_connection(self.server.upstream) as upstream:
            for end in (self.request, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._carry(upstream)
        with suppress(OSError):
            while self.fate == "stall" and self.request.recv(65536):
                pass
            if self.fate == "reset":
                self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.server.links.discard(self)

    def _carry(self, upstream):
        while True:
            for end in select.select([self.request, upstream], [], [])[0]:
                data = end.recv(65536)
                if end is self.request and self._requests < _SAID_BY_THEN:
                    self._requests += 1
                    if found := _INTRODUCTION.search(data):
                        self.peer = int(found[1]) if found[1] else SENTINELS
                while self.peer in self.server.held and not self.fate:
                    time.sleep(0.01)
                if not data or self.fate:
                    return
                (upstream if end is self.request else self.request).sendall(data)
                if end is self.request and self._is_doomed(data):
                    upstream.recv(65536)
                    return

    def _is_doomed(self, data):
        for text in list(self.server.doomed):
            if text in data:
                with suppress(ValueError):
                    self.server.doomed.remove(text)
                    return True
        return False
