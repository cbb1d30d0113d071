"""Sends what is too large to hold. A download is always saved by a browser, and never shown as a page."""

import asyncio
import io
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import IO, Any, NamedTuple, cast
from urllib.parse import quote

from tornado.iostream import StreamClosedError
from tornado.web import RequestHandler

from chordal_shared.errors import ChordalError, Unavailable

log = logging.getLogger(__name__)

MOST_AT_ONCE = 16
_CHUNK = 256 * 1024
_PATIENCE = 120.0
"""Seconds for which a receiver may take nothing."""
_UNFIT = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]')
# Threads of their own, so that slow receivers hold up no other request.
_THREADS, _SEATS = ThreadPoolExecutor(MOST_AT_ONCE, "download"), threading.Semaphore(MOST_AT_ONCE)


class Download(NamedTuple):
    """What an endpoint returns in place of JSON. `write` is called later, on another thread."""

    name: str
    write: Callable[[IO[bytes]], object]
    size: int | None = None
    media_type: str = "application/octet-stream"

    @property
    def file_name(self) -> str:
        return _UNFIT.sub("_", self.name)


class _Gone(Exception):
    """The receiver has left, or takes nothing."""


class _Outlet(io.RawIOBase):
    """Blocks until the receiver has taken what was written.

    The last write is always held back, so a download that fails at its very end does not arrive whole.
    """

    def __init__(self, handler: RequestHandler, download: Download) -> None:
        self._handler, self._download, self._loop = handler, download, asyncio.get_running_loop()
        self.held, self.has_begun, self._is_gone = bytearray(), False, False

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self._is_gone:
            raise _Gone
        if len(self.held) >= _CHUNK and len(data):
            try:
                asyncio.run_coroutine_threadsafe(self.pass_on(), self._loop).result(_PATIENCE)
            except (StreamClosedError, TimeoutError, CancelledError, RuntimeError):
                self._is_gone = True
                raise _Gone from None
        self.held += data
        return len(data)

    async def pass_on(self) -> None:
        handler, download = self._handler, self._download
        if not self.has_begun:
            self.has_begun = True
            handler.set_header("Content-Type", download.media_type)
            handler.set_header(
                "Content-Disposition", f"attachment; filename*=UTF-8''{quote(download.file_name)}"
            )
            handler.set_header("Content-Security-Policy", "default-src 'none'; sandbox")
            handler.set_header("X-Accel-Buffering", "no")
            if download.size is not None:
                handler.set_header("Content-Length", download.size)
        handler.write(bytes(self.held))
        self.held.clear()
        await asyncio.wait_for(handler.flush(), _PATIENCE)


async def send(handler: RequestHandler, download: Download) -> None:
    """Raises `ChordalError` if nothing has been sent yet. After that, a failure breaks the connection."""
    if not _SEATS.acquire(blocking=False):
        raise Unavailable(f"{MOST_AT_ONCE} downloads are under way; try again later", code="CH-5057")
    outlet = _Outlet(handler, download)
    try:
        await asyncio.get_running_loop().run_in_executor(_THREADS, download.write, cast(IO[bytes], outlet))
        await outlet.pass_on()
    except (_Gone, StreamClosedError, TimeoutError):
        _break_off(handler)
    except ChordalError as error:
        if not outlet.has_begun:
            raise
        log.warning("the download of %r was broken off: %s", download.name, error)
        _break_off(handler)
    except Exception:
        if outlet.has_begun:
            _break_off(handler)
        raise
    finally:
        _SEATS.release()


def _break_off(handler: RequestHandler) -> None:
    """Finishing would tell the receiver that it has all."""
    handler.detach().close()
