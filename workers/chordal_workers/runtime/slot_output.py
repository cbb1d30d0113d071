"""The keeper's side of its slots' output. It passes running attempts' logs on to the ledger.

It also sees a slot die. It then saves what the slot's attempts had written, and kills their processes.
"""

import logging
import os
import selectors
import socket
import sys
import threading
import time
from contextlib import nullcontext, suppress
from functools import partial

import msgspec

from chordal.witness.attempt_marks import POOLED, kill_marked
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import live_logs
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.logs import Log
from chordal_shared.model.operation_id import node_of
from chordal_workers.attempt.log_table import CapturedLog, LogTable
from chordal_workers.attempt.pipes import OutputPipe, PipeNotice, receive_notice
from chordal_workers.attempt.redaction import Secrets

log = logging.getLogger("chordal.worker")

_PUBLISH_EVERY = 0.25
_KEPT_AFTER_END = 2.0
"""An attempt's report has been committed by then, unless its slot has died."""
Changes = dict[tuple[str, str], bytes]


class _Copy(msgspec.Struct):
    """What the ledger has of one log."""

    run_id: str = ""
    size: int = 0
    ended_at: float | None = None


class _WatchedSlot:
    def __init__(self, name: str, table: LogTable) -> None:
        self.name, self.table = name, table
        self.is_dead = self.had_children = False
        self.pipes: dict[int, OutputPipe] = {}
        """By inode, since a slot may hand one over twice."""
        self.notices: dict[OutputPipe, PipeNotice] = {}
        self._copies: dict[tuple[int, int], _Copy] = {}
        self._secrets, self._secrets_version = Secrets(), 0

    @property
    def secrets(self) -> Secrets:
        if (version := self.table.secrets_version) != self._secrets_version:
            secrets = Secrets()
            for value in self.table.read_secrets():
                secrets.add("", value)
            self._secrets, self._secrets_version = secrets, version
        return self._secrets

    def pass_on(self, text: str) -> None:
        with suppress(OSError):
            print(self.secrets.mask(text), end="", file=sys.stderr, flush=True)

    def kill_children(self) -> None:
        """Kills its pools, and what its running attempts had started, unless that is unsafe to stop."""
        running = {notice.mark: notice.may_stop for pipe, notice in self.notices.items() if pipe.log}
        if self.had_children:
            kill_marked(lambda mark: running.get(mark & ~POOLED, bool(mark & POOLED)), self.name)

    def changes(self, now: float) -> Changes:
        """A log is left out until its second look, so that a quick step costs the ledger nothing."""
        self.table.note_read()
        changes: Changes = {}
        rows = {(row.index, use): row for row in self.table.rows() if (use := row.generation) % 2}
        for place, row in rows.items():
            if place not in self._copies and not self.is_dead:
                self._copies[place] = _Copy()
            elif (copy := self._copies.setdefault(place, _Copy())).size != row.size:
                changes |= self._grown(row, place, copy, now)
        for place in self._copies.keys() - rows.keys():
            copy = self._copies[place]
            copy.ended_at = copy.ended_at or time.monotonic()
            if not copy.run_id or self.is_dead:
                del self._copies[place]
            elif time.monotonic() > copy.ended_at + _KEPT_AFTER_END:
                changes[self._copies.pop(place).run_id, self._name_of(place)] = b""
        return changes

    def _grown(self, row: CapturedLog, place: tuple[int, int], copy: _Copy, now: float) -> Changes:
        size, label, kept = row.size, row.label(), row.copy()
        if label is None or row.generation != place[1]:
            return {}
        copy.run_id, copy.size = label.run_id, size
        text = kept.text(self.secrets, finished=False)
        entry = Log(node_of(label.operation), label.operation, label.attempt, now, text)
        return {(label.run_id, self._name_of(place)): msgspec.json.encode(entry)} if text else {}

    def _name_of(self, place: tuple[int, int]) -> str:
        return f"{self.name} {place[0]} {place[1]}"


class SlotOutput:
    """One thread empties the slots' pipes, and never waits for Redis. `publish` is a periodic task."""

    def __init__(self, ledger: Ledger, link: socket.socket) -> None:
        self._ledger, self._link = ledger, link
        self._slots: dict[str, _WatchedSlot] = {}
        self._unpublished: Changes = {}
        self._publishing, self._handling = threading.Lock(), threading.Lock()
        self._selector = selectors.DefaultSelector()
        link.setblocking(False)
        self._selector.register(link, selectors.EVENT_READ, self._receive)

    def start(self) -> None:
        threading.Thread(target=self._watch, name="slot-output", daemon=True).start()

    def stop(self) -> None:
        """Deals with the slots that have died with the worker."""
        for _ in range(2):  # A notice comes first, and then the events of its pipes.
            self._handle_events()
        self.publish()

    def publish(self) -> float:
        with self._publishing:
            for slot in list(self._slots.values()):
                is_finished = slot.is_dead and not slot.pipes
                self._unpublished |= slot.changes(time.time())
                if is_finished:
                    os.close(self._slots.pop(slot.name).table.fd)
            live_logs.put(self._ledger, self._unpublished)
            self._unpublished = {}
        return _PUBLISH_EVERY

    def _watch(self) -> None:
        while True:
            try:
                self._selector.select()
                self._handle_events()
            except Exception:
                log.exception("the output of a slot could not be read")
                time.sleep(1.0)

    def _handle_events(self) -> None:
        with self._handling:
            for key, _ in self._selector.select(0):
                key.data()

    def _receive(self) -> None:
        with suppress(BlockingIOError):
            while True:
                notice, fds = receive_notice(self._link)
                slot = self._slots.get(notice.slot)
                if isinstance(notice, PipeNotice):
                    if slot and os.fstat(fds[0]).st_ino not in slot.pipes:
                        self._watch_pipe(slot, fds.pop(), notice)
                elif slot is None:
                    slot = self._slots[notice.slot] = _WatchedSlot(notice.slot, LogTable(fds.pop(0)))
                    self._watch_pipe(slot, fds.pop(0))
                    life = fds.pop()
                    self._selector.register(life, selectors.EVENT_READ, partial(self._died, slot, life))
                # Closing any descriptor of a table would drop a lock that is held on it.
                with slot.table.lock if slot else nullcontext():
                    for fd in fds:
                        os.close(fd)

    def _watch_pipe(self, slot: _WatchedSlot, fd: int, notice: PipeNotice | None = None) -> None:
        if notice is None:
            pipe = OutputPipe(fd, slot.table, slot.pass_on)
        else:
            pipe = OutputPipe(fd, slot.table, slot.pass_on, slot.table.rows()[notice.row], notice.generation)
            slot.notices = {other: kept for other, kept in slot.notices.items() if other.log} | {pipe: notice}
            slot.had_children = True
        slot.pipes[inode := os.fstat(fd).st_ino] = pipe
        self._selector.register(fd, selectors.EVENT_READ, partial(self._pump, slot, inode))

    def _pump(self, slot: _WatchedSlot, inode: int) -> None:
        (pipe := slot.pipes[inode]).pump()
        if pipe.at_end:
            self._selector.unregister(pipe.fd)
            os.close(slot.pipes.pop(inode).fd)

    def _died(self, slot: _WatchedSlot, life: int) -> None:
        self._receive()
        self._selector.unregister(life)
        os.close(life)
        for pipe in slot.pipes.values():
            pipe.pump()
        slot.kill_children()
        slot.is_dead = True
        threading.Thread(target=self._publish_at_once, daemon=True).start()

    def _publish_at_once(self) -> None:
        """The slot's run may end, and be sealed, within moments."""
        with suppress(Unavailable):
            self.publish()
