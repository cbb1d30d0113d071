"""Shared memory that holds the logs of a slot's running attempts, where its keeper can read them.

The keeper can read them while a step holds the GIL, and after the slot has been killed. The memory has no
name, since what it holds is not yet masked. It begins with a header, has one row for each log, and ends with
the slot's credentials.
"""

import fcntl
import json
import mmap
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import msgspec

from chordal_shared.model.logs import LOG_LIMIT, shortened
from chordal_workers.attempt.redaction import SECRETS, Secrets

T = TypeVar("T")
_HALF = LOG_LIMIT // 2
_PART = 4 * _HALF + 3_072
_CONTINUATIONS = bytes(range(0x80, 0xC0))

# The words of a row, which are followed by its label, its head and a ring that holds its tail.
_GENERATION, _BEGUN, _WRITTEN, _CHARACTERS, _LABEL_SIZE = range(5)
_LABEL_AT, _HEAD_AT = 64, 16_384
_RING_AT = _HEAD_AT + _PART
_ROW = _RING_AT + _PART
# The words of the table's header.
_ROWS, _ROWS_USED, _LOCKED, _STANDARD_ROW, _SECRETS_SIZE, _SECRETS_VERSION, _READ_AT = range(7)
_HEADER = 4_096


class Label(NamedTuple):
    """Whose log a row holds."""

    run_id: str
    operation: str
    attempt: int


class CapturedLog:
    """The first and the last of what an attempt wrote. It has one writer at a time, and any readers."""

    def __init__(self, memory: memoryview | None = None, index: int = -1) -> None:
        self._memory = memory or memoryview(bytearray(_ROW))
        self._words = self._memory[:_LABEL_AT].cast("q")
        self.index = index
        """Its row, or -1 if it is in private memory."""

    @property
    def generation(self) -> int:
        """Rises when the row is opened and when it is closed, so it is odd while the row is in use."""
        return self._words[_GENERATION]

    @property
    def size(self) -> int:
        return self._words[_WRITTEN]

    def open(self, label: tuple[str, str, int]) -> None:
        words, text = self._words, msgspec.json.encode(label)[: _HEAD_AT - _LABEL_AT]
        self._memory[_LABEL_AT : _LABEL_AT + len(text)] = text
        words[_LABEL_SIZE] = len(text)
        words[_BEGUN] = words[_WRITTEN] = words[_CHARACTERS] = 0
        words[_GENERATION] += 1

    def close(self) -> None:
        self._words[_GENERATION] += 1

    def label(self) -> Label | None:
        try:
            return msgspec.json.decode(self._memory[_LABEL_AT:][: self._words[_LABEL_SIZE]], type=Label)
        except ValueError:
            return None

    def write(self, text: str) -> None:
        self.write_bytes(text.encode(errors="backslashreplace"))

    def write_bytes(self, data: bytes) -> None:
        words, memory = self._words, self._memory
        start, characters = words[_WRITTEN], len(data if data.isascii() else _leading_bytes(data))
        words[_BEGUN] = end = start + len(data)
        if start < _PART:
            memory[_HEAD_AT + start : _HEAD_AT + min(end, _PART)] = data[: _PART - start]
        if end > _PART:
            last = data[-min(end - _PART, _PART) :]
            at = (end - len(last)) % _PART
            before_turn, after_turn = last[: _PART - at], last[_PART - at :]
            memory[_RING_AT + at : _RING_AT + at + len(before_turn)] = before_turn
            memory[_RING_AT : _RING_AT + len(after_turn)] = after_turn
        words[_CHARACTERS] += characters
        words[_WRITTEN] = end

    def text(self) -> str:
        """What is kept of it, with credentials masked."""
        return self.copy().text(SECRETS) if self._words[_WRITTEN] else ""

    def copy(self) -> "LogCopy":
        words, memory = self._words, self._memory
        written, characters = words[_WRITTEN], words[_CHARACTERS]
        head, tail = bytes(memory[_HEAD_AT : _HEAD_AT + min(written, _PART)]), b""
        if written > _PART:
            ring, turn = bytes(memory[_RING_AT:]), written % _PART
            # A write that has begun meanwhile has spoilt the oldest bytes.
            spoilt = max(2 * _PART - written, words[_BEGUN] - written, 0)
            tail = (ring[turn:] + ring[:turn])[spoilt:]
        if len(head) + len(tail) == written:
            return LogCopy((head + tail).decode(errors="replace"), None, characters)
        return LogCopy(head.decode(errors="replace"), tail.decode(errors="replace"), characters)


class LogCopy(NamedTuple):
    """A log as it was at one moment, not yet masked. It has no `tail` if it is whole."""

    head: str
    tail: str | None
    characters: int

    def text(self, secrets: Secrets, *, finished: bool = True) -> str:
        """Unless it is `finished`, it stops short of what may turn out to be a credential."""
        head, tail = self.head, self.tail
        last = head if tail is None else tail
        masked = secrets.mask(last) if finished else secrets.mask_unfinished(last)
        if tail is None:
            return shortened(masked[:_HALF], masked[_HALF:][-_HALF:], len(masked))
        # Either edge of the gap may hold a piece of a credential, too little of it to recognise.
        margin, head = secrets.longest, secrets.mask(head)
        head = head[: max(0, len(head) - margin)][:_HALF]
        return shortened(head, masked[margin:][-_HALF:], self.characters + len(masked) - len(last))


def _leading_bytes(data: bytes) -> bytes:
    return data.translate(None, _CONTINUATIONS)


class LogTable:
    """The slot takes and frees rows. It and its keeper may each write to them, by `exclusively`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._size = _HEADER + _ROW * memoryview(os.pread(fd, 8, 0)).cast("q")[_ROWS]
        self._memory = memoryview(mmap.mmap(fd, self._size))
        self._words = self._memory[:_HEADER].cast("q")
        self._rows: list[CapturedLog] = []
        self._free: list[CapturedLog] = []
        self.lock = threading.RLock()
        """Keeps this process's other threads out."""

    @classmethod
    def create(cls, rows: int) -> "LogTable":
        fd = anonymous_file("chordal-logs")
        os.ftruncate(fd, _HEADER + _ROW * rows)  # Only the pages that are written to take up memory.
        os.pwrite(fd, rows.to_bytes(8, sys.byteorder), 0)
        return cls(fd)

    def rows(self) -> list[CapturedLog]:
        """Those that have ever been used."""
        for index in range(len(self._rows), self._words[_ROWS_USED]):
            self._rows.append(CapturedLog(self._memory[_HEADER + _ROW * index :][:_ROW], index))
        return self._rows

    def take_row(self) -> CapturedLog:
        """A row that is not in use, or private memory if there is none."""
        if self._free:
            return self._free.pop()
        if self._words[_ROWS_USED] == self._words[_ROWS]:
            return CapturedLog()
        self._words[_ROWS_USED] += 1
        return self.rows()[-1]

    def free_row(self, row: CapturedLog) -> None:
        if row.index >= 0:
            self._free.append(row)

    @property
    def standard_row(self) -> CapturedLog | None:
        """The log that gets what is written to the slot's descriptors 1 and 2, if it is open."""
        row = self.rows()[number - 1] if (number := self._words[_STANDARD_ROW]) else None
        return row if row and row.generation % 2 else None

    @standard_row.setter
    def standard_row(self, row: CapturedLog | None) -> None:
        self._words[_STANDARD_ROW] = row.index + 1 if row else 0

    @property
    def is_locked(self) -> bool:
        return bool(self._words[_LOCKED])

    def exclusively(self, action: Callable[[], T]) -> T:
        with self.lock:
            try:
                fcntl.lockf(self.fd, fcntl.LOCK_EX)
                self._words[_LOCKED] = 1
                return action()
            finally:
                self._words[_LOCKED] = 0
                fcntl.lockf(self.fd, fcntl.LOCK_UN)

    @property
    def secrets_version(self) -> int:
        return self._words[_SECRETS_VERSION]

    def share_secrets(self, values: list[str]) -> None:
        def write() -> None:
            text = json.dumps(values).encode()
            self._words[_SECRETS_SIZE] = os.pwrite(self.fd, text, self._size)
            self._words[_SECRETS_VERSION] += 1

        self.exclusively(write)

    def read_secrets(self) -> list[str]:
        text = self.exclusively(lambda: os.pread(self.fd, self._words[_SECRETS_SIZE], self._size))
        return list(json.loads(text or b"[]"))

    def note_read(self) -> None:
        """Shows the slot that a keeper has this table."""
        self._words[_READ_AT] = int(time.monotonic())

    @property
    def seconds_unread(self) -> float:
        return time.monotonic() - self._words[_READ_AT]


def anonymous_file(name: str) -> int:
    """Opens a file that has no name, and that a full disk cannot touch where the system allows."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    fd, path = tempfile.mkstemp()
    os.unlink(path)
    return fd
