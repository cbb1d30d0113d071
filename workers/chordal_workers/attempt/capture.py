"""Collects what a step prints and logs, and keeps credentials out of the worker's own output."""

import codecs
import functools
import io
import logging
import os
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from typing import Any

from chordal_shared.steps.context import STEP_LOGGER
from chordal_shared.steps.tracebacks import user_traceback
from chordal_workers.attempt.redaction import SECRETS

LOG_LIMIT = 64_000
_HALF = LOG_LIMIT // 2
_WORKER_LOGGERS = {"celery", "kombu", "billiard", "chordal", "chordal_shared", "chordal_workers"}


class CapturedLog:
    """The first and last of what an attempt wrote."""

    is_open = False
    _head = ""
    _tail: deque[str] | None = None
    _tail_size = 0
    _dropped = 0

    def write(self, text: str) -> None:
        if not text:
            return
        if self._tail is None:
            room = _HALF + SECRETS.longest - len(self._head)
            self._head += text[:room]
            if len(text) <= room:
                return
            self._tail, text = deque(), text[room:]
        keep = _HALF + SECRETS.longest
        self._dropped += max(0, len(text) - keep)
        self._tail.append(text[-keep:])
        self._tail_size += min(len(text), keep)
        while self._tail_size - len(self._tail[0]) >= keep:
            size = len(self._tail.popleft())
            self._tail_size -= size
            self._dropped += size

    def text(self) -> str:
        if not self._head:
            return ""
        tail = "".join(list(self._tail or ()))
        if not self._dropped:
            return SECRETS.clean(self._head + tail, LOG_LIMIT)
        # Either edge of the gap may hold a piece of a credential, too little of it to recognise.
        margin = SECRETS.longest
        head, tail = SECRETS.mask(self._head), SECRETS.mask(tail)[margin:][-_HALF:]
        head = head[: max(0, len(head) - margin)][:_HALF]
        gap = len(self._head) + self._dropped + self._tail_size - len(head) - len(tail)
        return SECRETS.clean(f"{head}\n[{gap} characters left out]\n{tail}", 2 * LOG_LIMIT)


_logs: list[CapturedLog] = []
"""Those of the running attempts, oldest first."""
_own_log: ContextVar[CapturedLog | None] = ContextVar("log", default=None)


def _current_log() -> CapturedLog | None:
    """The log of the attempt that is writing. A thread that a step has started gets the newest."""
    log = _own_log.get()
    return log if log is not None and log.is_open else next(iter(_logs[-1:]), None)


class _Stream(io.TextIOBase):
    """Stands in for stdout or stderr. Whoever keeps it after the attempt reaches the real one, masked."""

    encoding = "utf-8"
    errors = "replace"

    def __init__(self, descriptor: int) -> None:
        self.real: Any = None
        self.buffer = _Bytes(self)
        self._descriptor = descriptor

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if log := _current_log():
            log.write(text)
        elif self.real is not None:
            self.real.write(SECRETS.mask(text))
        return len(text)

    def flush(self) -> None:
        if not _logs and self.real is not None:
            with suppress(OSError, ValueError):
                self.real.flush()

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Does nothing, as the next attempt needs the stream."""

    def reconfigure(self, **options: Any) -> None:
        """Does nothing: the stream is always unbuffered UTF-8."""


class _Bytes(io.RawIOBase):
    def __init__(self, stream: _Stream) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: Any) -> int:
        self._stream.write(self._decoder.decode(bytes(data)))
        return len(data)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Does nothing, as the next attempt needs the stream."""


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name != STEP_LOGGER and record.name.partition(".")[0] in _WORKER_LOGGERS:
            return
        source = "" if record.name == STEP_LOGGER else f" {record.name}"
        _stderr.write(f"{record.levelname}{source}: {_full_text(record)}\n")


_stdout, _stderr, _handler = _Stream(1), _Stream(2), _Handler()
_step_logger = logging.getLogger(STEP_LOGGER)
_step_logger.setLevel(logging.DEBUG)
_step_logger.propagate = False
_step_logger.addHandler(_handler)


def begin(log: CapturedLog) -> Token[CapturedLog | None]:
    """Sends what this thread prints and logs to `log`, until `end` is called with the token."""
    if not _logs:
        if sys.stdout is not _stdout:
            _stdout.real, sys.stdout = sys.stdout, _stdout
        if sys.stderr is not _stderr:
            _stderr.real, sys.stderr = sys.stderr, _stderr
        logging.root.addHandler(_handler)
    _logs.append(log)
    log.is_open = True
    return _own_log.set(log)


def end(log: CapturedLog, token: Token[CapturedLog | None]) -> None:
    _own_log.reset(token)
    log.is_open = False
    _logs.remove(log)
    if not _logs:
        logging.root.removeHandler(_handler)
        # A thread that a step left behind can still print, so the masking stays once there is a secret.
        sys.stdout, sys.stderr = (_stdout, _stderr) if SECRETS.known else (_stdout.real, _stderr.real)


@contextmanager
def descriptors(log: CapturedLog) -> Iterator[None]:
    """Also captures what child processes and C libraries write to descriptors 1 and 2."""
    _mask_log_records()
    _flush_real_streams()
    with tempfile.TemporaryFile() as spool:
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            for descriptor in saved:
                os.dup2(spool.fileno(), descriptor)
            yield
        finally:
            _flush_real_streams()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
            spool.seek(0)
            for text in codecs.iterdecode(iter(lambda: spool.read(1 << 20), b""), "utf-8", "replace"):
                log.write(text)


def _flush_real_streams() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with suppress(OSError, ValueError):
                stream.flush()
    _c_library().fflush(None)


@functools.cache
def _c_library() -> Any:
    import ctypes

    return ctypes.CDLL(None)


def _mask_log_records() -> None:
    """Masks each record as it is made, since a handler may send it anywhere."""
    make = logging.getLogRecordFactory()
    if getattr(make, "masks_credentials", False):
        return

    def make_masked(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        text = _full_text(record)
        if (masked := SECRETS.mask(text)) != text:
            record.msg, record.args, record.exc_info, record.stack_info = masked, (), None, None
        return record

    make_masked.masks_credentials = True  # type: ignore[attr-defined]
    logging.setLogRecordFactory(make_masked)


def _full_text(record: logging.LogRecord) -> str:
    try:
        message = record.getMessage()
    except (TypeError, ValueError, KeyError):
        message = f"{record.msg} {record.args}"
    error = record.exc_info[1] if record.exc_info else None
    trace = None if error is None else user_traceback(error)
    return "\n".join(filter(None, (message, trace, record.stack_info)))
