"""The pipes by which the output of child processes and C libraries reaches a log.

A slot and its keeper both empty them, so that no writer waits for a step that holds the GIL, and nothing
is lost with the slot. The slot hands each pipe to the keeper over a socket, with a `Notice`.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

import msgspec

from chordal_workers.attempt.log_table import CapturedLog, LogTable

_CAPACITY = 1 << 16


class SlotNotice(msgspec.Struct, tag=True):
    """Comes with the slot's log table, its standard pipe, and a pipe that ends when it dies."""

    slot: str


class PipeNotice(msgspec.Struct, tag=True):
    """Comes with the pipe of one attempt's child processes."""

    slot: str
    row: int
    generation: int
    mark: int
    may_stop: bool


Notice = SlotNotice | PipeNotice


def send_notice(link: socket.socket, notice: Notice, fds: list[int]) -> bool:
    """False if there is no room for it, as when the keeper is away."""
    with suppress(OSError):
        return bool(socket.send_fds(link, [msgspec.json.encode(notice)], fds))
    return False


def receive_notice(link: socket.socket) -> tuple[Notice, list[int]]:
    text, fds, _, _ = socket.recv_fds(link, 4096, 3)
    for fd in fds:
        os.set_inheritable(fd, False)
    return msgspec.json.decode(text, type=Notice), fds


class OutputPipe:
    """The reading end of a pipe. With no `row`, it is the standard pipe, whose log the table names.

    What belongs to no running attempt goes to `stray`.
    """

    def __init__(
        self,
        fd: int,
        table: LogTable,
        stray: Callable[[str], None],
        row: CapturedLog | None = None,
        generation: int = 0,
    ) -> None:
        os.set_blocking(fd, False)
        self.fd, self._table, self._stray, self._row, self._generation = fd, table, stray, row, generation
        self.at_end = False

    @property
    def log(self) -> CapturedLog | None:
        if self._row is None:
            return self._table.standard_row
        return self._row if self._row.generation == self._generation else None

    def pump(self) -> None:
        if stray := self._table.exclusively(self.read):
            self._stray(stray.decode(errors="replace"))

    def read(self) -> bytes:
        """Moves what is waiting to the log, or else returns it. Call it while the table is locked."""
        if self.at_end:
            return b""
        try:
            data = os.read(self.fd, _CAPACITY)
        except BlockingIOError:
            return b""
        self.at_end = not data
        if (log := self.log) is None:
            return data
        log.write_bytes(data)
        return b""
