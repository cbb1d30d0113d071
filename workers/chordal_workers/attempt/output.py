"""Gives each attempt a log, and leads descriptors 1 and 2 of the process and of its children there.

What is written to the process's own descriptors cannot be told apart. It goes to a step's log only while
that step runs alone, and otherwise to the worker's output. Each attempt's children have a pipe to themselves.
"""

import ctypes
import os
import select
import selectors
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from chordal_workers.attempt.current import Attempt, run_for, running_steps
from chordal_workers.attempt.log_table import CapturedLog, LogTable
from chordal_workers.attempt.pipes import OutputPipe, PipeNotice, SlotNotice, send_notice
from chordal_workers.attempt.redaction import SECRETS

_KEEPER_AWAY_AFTER = 3.0
_UNBUFFERED = 2


class _ChildPipe(NamedTuple):
    pipe: OutputPipe
    writing_end: int


class Output:
    """The logs of one process's attempts. `stray` takes the output that belongs to none."""

    def __init__(self, rows: int, stray: Callable[[str], None]) -> None:
        self._table, self._stray = LogTable.create(rows), stray
        self._lock = self._table.lock
        self._logs: dict[Attempt, CapturedLog] = {}
        self._child_pipes: dict[Attempt, _ChildPipe] = {}
        self._notices: dict[OutputPipe, PipeNotice] = {}
        self._unsent: set[OutputPipe] = set()
        self._lone_row = self._table.take_row()
        """For a step that begins while no other is running."""
        self._standard: OutputPipe | None = None
        self._alone: Attempt | None = None
        self._link: socket.socket | None = None
        self._slot = ""

    def serve_slot(self, slot: str, link: socket.socket) -> None:
        """Takes over descriptors 1 and 2 for good, and shows the logs to the keeper at the end of `link`."""
        self._slot, self._link = slot, link
        reading_end, writing_end = os.pipe()
        for descriptor in (1, 2):
            os.dup2(writing_end, descriptor)
        self._standard_stat = os.fstat(writing_end)
        os.close(writing_end)
        _stop_buffering()
        self._standard = OutputPipe(reading_end, self._table, self._stray)
        self._table.standard_row = self._lone_row
        self._standard_poll = select.poll()
        self._standard_poll.register(reading_end, select.POLLIN)
        self._life, self._alive = os.pipe()
        SECRETS.share_with(self._table.share_secrets)
        self._table.note_read()
        self._tell_keeper()
        self._selector.register(reading_end, selectors.EVENT_READ, self._standard)

    def leave_in_fork(self) -> None:
        """Keeps a forked child from passing for the slot."""
        if self._link is not None:
            self._link = None
            os.close(self._alive)

    def captured(self) -> list[int]:
        """Those of descriptors 1 and 2 that a step has not led elsewhere."""
        if self._standard is None:
            return [1, 2]
        found = []
        for descriptor in (1, 2):
            with suppress(OSError):
                found += [descriptor] * os.path.samestat(os.fstat(descriptor), self._standard_stat)
        return found

    def begin(self, attempt: Attempt) -> None:
        """Notes that a step or a probe has begun."""
        with self._lock:
            if self._standard and not running_steps:
                # The usual case, made quick: the standard row is still the last lone step's, and is closed.
                call = attempt.invocation
                self._lone_row.open((call.run_id, call.operation, call.attempt))
                self._alone, self._logs[attempt], running_steps[attempt] = attempt, self._lone_row, None
                return
            running_steps[attempt] = None
            if self._standard and len(running_steps) == 2:
                self._hand_over(self._standard)

    def end(self, attempt: Attempt) -> str:
        """Marks any attempt as over, and returns its log."""
        with self._lock:
            attempt.over = True
            if attempt in running_steps:
                del running_steps[attempt]
                if self._standard and not running_steps and self._close_if_silent(attempt):
                    return ""
                if self._standard and len(running_steps) <= 1:
                    self._hand_over(self._standard)
            if (log := self._logs.pop(attempt, None)) is None:
                return ""
            if child := self._child_pipes.pop(attempt, None):
                os.close(child.writing_end)
                child.pipe.pump()
            copy = log.copy() if log.size else None
            if child:
                self._table.exclusively(log.close)
            else:
                log.close()
            if log is not self._lone_row:
                self._table.free_row(log)
        return copy.text(SECRETS) if copy else ""

    def write(self, attempt: Attempt, data: bytes) -> bool:
        """Adds to the attempt's log, after what its pipes hold. False if it is over."""
        with self._lock:
            if attempt.over:
                return False
            log, child = self._log_of(attempt), self._child_pipes.get(attempt)
            standard = self._standard if attempt is self._alone and log.index >= 0 else None
            if not (child or standard):
                log.write_bytes(data)
                return True

            def write_in_order() -> None:
                for pipe in (child and child.pipe, standard):
                    if pipe:
                        pipe.read()
                log.write_bytes(data)

            self._table.exclusively(write_in_order)
            return True

    def open_for_child(self, attempt: Attempt, mark: int) -> int | None:
        """A new descriptor for a child's output, which the caller closes. None if the attempt is over."""
        with self._lock:
            if attempt.over:
                return None
            if attempt not in self._child_pipes:
                log, (reading_end, writing_end) = self._log_of(attempt), os.pipe()
                pipe = OutputPipe(reading_end, self._table, self._stray, log, log.generation)
                self._child_pipes[attempt] = _ChildPipe(pipe, writing_end)
                if self._link and log.index >= 0:
                    self._notices[pipe] = PipeNotice(
                        self._slot, log.index, log.generation, mark, attempt.may_stop
                    )
                    self._send(pipe)
                self._selector.register(reading_end, selectors.EVENT_READ, pipe)
            return os.dup(self._child_pipes[attempt].writing_end)

    def _log_of(self, attempt: Attempt) -> CapturedLog:
        if (log := self._logs.get(attempt)) is None:
            invocation = attempt.invocation
            log = self._logs[attempt] = self._table.take_row()
            log.open((invocation.run_id, invocation.operation, invocation.attempt))
        return log

    def _close_if_silent(self, attempt: Attempt) -> bool:
        row = self._lone_row
        if self._has_unread() or self._logs[attempt] is not row or attempt.has_children or row.size:
            return False
        row.close()
        del self._logs[attempt]
        self._alone = None
        return True

    def _has_unread(self) -> bool:
        # The table is locked if the keeper has emptied the pipe, and has yet to write what it read.
        return bool(self._standard_poll.poll(0)) or self._table.is_locked

    def _hand_over(self, standard: OutputPipe) -> None:
        if self._has_unread():
            standard.pump()
        self._alone = alone = next(iter(running_steps)) if len(running_steps) == 1 else None
        self._table.standard_row = self._log_of(alone) if alone else None if running_steps else self._lone_row

    @cached_property
    def _selector(self) -> selectors.BaseSelector:
        selector = selectors.DefaultSelector()
        run_for(None, threading.Thread(target=self._pump, args=(selector,), name="output", daemon=True).start)
        return selector

    def _pump(self, selector: selectors.BaseSelector) -> None:
        while True:
            for key, _ in selector.select(1.0):
                key.data.pump()
                if key.data.at_end:
                    with self._lock:
                        selector.unregister(key.fd)
                        self._notices.pop(key.data, None)
                        self._unsent.discard(key.data)
                        os.close(key.fd)
            with self._lock:
                if self._link and self._table.seconds_unread > _KEEPER_AWAY_AFTER:
                    self._table.note_read()
                    self._tell_keeper()
                for pipe in list(self._unsent):
                    self._send(pipe)

    def _tell_keeper(self) -> None:
        assert self._link and self._standard
        send_notice(self._link, SlotNotice(self._slot), [self._table.fd, self._standard.fd, self._life])
        self._unsent.update(self._notices)

    def _send(self, pipe: OutputPipe) -> None:
        if self._link and send_notice(self._link, self._notices[pipe], [pipe.fd]):
            self._unsent.discard(pipe)
        else:
            self._unsent.add(pipe)


def _stop_buffering() -> None:
    """A buffer would keep output from the log, lose it in a kill, or carry it into the next attempt."""
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    for stream in (sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, ValueError):
            stream.reconfigure(line_buffering=True, write_through=True)  # type: ignore[union-attr]
    c_library = ctypes.CDLL(None)
    stdout = ctypes.c_void_p.in_dll(c_library, "__stdoutp" if sys.platform == "darwin" else "stdout")
    c_library.setvbuf(stdout, None, _UNBUFFERED, ctypes.c_size_t(0))
