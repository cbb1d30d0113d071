"""Leads what Python code prints and logs to its attempt, and keeps credentials out of the worker's output."""

import codecs
import io
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from chordal_shared.steps.context import STEP_LOGGER
from chordal_shared.steps.tracebacks import user_traceback
from chordal_workers.attempt.current import Attempt, current_attempt, running_steps
from chordal_workers.attempt.output import Output
from chordal_workers.attempt.redaction import SECRETS

_LIBRARY_LOGGERS = ("celery", "kombu", "billiard")
_WORKER_LOGGERS = {*_LIBRARY_LOGGERS, "chordal", "chordal_shared", "chordal_workers"}
_SPARE_ROWS = 256


class _Stream(io.TextIOBase):
    """Stands in for stdout or stderr. What belongs to no attempt reaches the real one, masked."""

    encoding = "utf-8"
    errors = "replace"
    mode = "w"
    line_buffering = True

    def __init__(self, descriptor: int, name: str) -> None:
        self.real: Any = None
        self.name, self.buffer = name, _Bytes(self)
        self._descriptor = descriptor
        self.unfinished_line = b""

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self.write_bytes(text.encode(errors="backslashreplace"))
        return len(text)

    def write_bytes(self, data: bytes) -> None:
        if CAPTURE.is_forked:
            # `print` writes a line in pieces, which must not mix with those of a sibling.
            self.unfinished_line += data
            if b"\n" in data or len(self.unfinished_line) > io.DEFAULT_BUFFER_SIZE:
                self.flush()
        elif not ((attempt := current_attempt()) and CAPTURE.output.write(attempt, data)):
            self.pass_on(self.buffer.decoder.decode(data))

    def flush(self) -> None:
        if data := self.unfinished_line:
            self.unfinished_line = b""
            with open(self._descriptor, "wb", closefd=False) as pipe:
                pipe.write(data)

    def pass_on(self, text: str) -> None:
        if self.real is not None:
            with suppress(OSError, ValueError):
                self.real.write(SECRETS.mask(text))
                self.real.flush()

    def fileno(self) -> int:
        return self._descriptor

    def writable(self) -> bool:
        return True

    def detach(self) -> Any:
        return self.buffer

    def close(self) -> None:
        """Does nothing, as the next attempt needs the stream."""

    def reconfigure(self, **options: Any) -> None:
        """Does nothing: the stream is always unbuffered UTF-8."""


class _Bytes(io.RawIOBase):
    def __init__(self, stream: _Stream) -> None:
        self._stream = stream
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: Any) -> int:
        self._stream.write_bytes(bytes(data))
        return len(data)

    def flush(self) -> None:
        self._stream.flush()

    def fileno(self) -> int:
        return self._stream.fileno()

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Does nothing, as the next attempt needs the stream."""


class _Handler(logging.Handler):
    def createLock(self) -> None:
        self.lock = None  # An interruption could leave it held.

    def handle(self, record: logging.LogRecord) -> bool:
        if not _is_the_steps(record) or _is_printed(record):
            return False
        if record.name == STEP_LOGGER or CAPTURE.is_forked or current_attempt():
            source = "" if record.name == STEP_LOGGER else f" {record.name}"
            _stderr.write(f"{record.levelname}{source}: {_full_text(record)}\n")
        return True


def _is_the_steps(record: logging.LogRecord) -> bool:
    return record.name == STEP_LOGGER or record.name.partition(".")[0] not in _WORKER_LOGGERS


def _is_printed(record: logging.LogRecord) -> bool:
    """Whether a handler of the user's writes the record to a stream that is captured."""
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        if any(_prints(handler) and record.levelno >= handler.level for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


def _prints(handler: logging.Handler) -> bool:
    return isinstance(getattr(handler, "stream", None), _Stream)


class Capture:
    """A worker keeps the streams for life. Any other process has them back whenever no step is running."""

    def __init__(self) -> None:
        self._for_life = False
        self._switching = threading.RLock()
        self._displaced: list[Any] = []
        self.is_forked = False

    @cached_property
    def output(self) -> Output:
        return Output(_SPARE_ROWS, _stderr.pass_on)

    @contextmanager
    def importing_steps(self) -> Iterator[None]:
        """Takes the streams for life, so that handlers made in the block write to the right attempt.

        The worker's own handlers stand aside meanwhile, or `logging.basicConfig` would do nothing.
        """
        root, own = logging.root, list(logging.root.handlers)
        self._for_life = True
        for stream, original in ((_stdout, sys.stdout), (_stderr, sys.stderr)):
            original.flush()
            stream.real = open(os.dup(stream.fileno()), "w", errors="backslashreplace")  # noqa: SIM115
        for handler in own:
            root.removeHandler(handler)
            if isinstance(handler, logging.StreamHandler):
                handler.setStream(_stderr.real)
        sys.stdout, sys.stderr = _stdout, _stderr
        try:
            yield
        finally:
            for handler in filter(_prints, root.handlers):
                handler.addFilter(_is_the_steps)
            for handler in own:
                root.addHandler(handler)
            for name in _LIBRARY_LOGGERS:
                logging.getLogger(name).setLevel(logging.getLogger(name).level or logging.WARNING)
            _step_logger.disabled = False
            # One that the steps put in our place would close its descriptor if it were collected.
            self._displaced += [sys.stdout, sys.stderr]

    def serve_slot(self, slot: str, link: socket.socket, attempts: int) -> None:
        """Also captures the descriptors, and shows the keeper the logs of about that many attempts."""
        self.output = Output(4 * attempts + _SPARE_ROWS, _stderr.pass_on)
        self.output.serve_slot(slot, link)

    def begin(self, attempt: Attempt) -> None:
        """Call it for a step or a probe, and not for a call."""
        with self._switching:
            if not running_steps:
                if sys.stdout is not _stdout or sys.stderr is not _stderr:
                    self._take_streams()
                if _handler not in logging.root.handlers:
                    logging.root.addHandler(_handler)
            self.output.begin(attempt)

    def end(self, attempt: Attempt) -> str:
        """Marks any attempt as over, and returns its log."""
        text = self.output.end(attempt)
        if not self._for_life:
            with self._switching:
                if not running_steps:
                    logging.root.removeHandler(_handler)
                    # A thread that a step left behind can still print, so masking stays once it is needed.
                    if not SECRETS.known:
                        sys.stdout, sys.stderr = _stdout.real, _stderr.real
        return text

    def continue_in_fork(self, pipe: int | None) -> None:
        """Has a forked child write to the pipe, and let go of the worker's own output."""
        if pipe is not None:
            for descriptor in self.output.captured():
                os.dup2(pipe, descriptor)
            os.close(pipe)
        if self._for_life:
            with open(os.devnull, "wb") as nowhere:
                for stream in (_stdout, _stderr):
                    os.dup2(nowhere.fileno(), stream.real.fileno(), inheritable=False)
        _stdout.unfinished_line = _stderr.unfinished_line = b""
        self.is_forked = self._for_life or pipe is not None
        if self._for_life:
            self.output.leave_in_fork()

    def _take_streams(self) -> None:
        for stream, found in ((_stdout, sys.stdout), (_stderr, sys.stderr)):
            if not (self._for_life or found is stream):
                stream.real = found
        sys.stdout, sys.stderr = _stdout, _stderr


CAPTURE = Capture()
_stdout, _stderr, _handler = _Stream(1, "<stdout>"), _Stream(2, "<stderr>"), _Handler()
_step_logger = logging.getLogger(STEP_LOGGER)
_step_logger.setLevel(logging.DEBUG)
_step_logger.propagate = False
_step_logger.addHandler(_handler)


def mask_log_records() -> None:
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
