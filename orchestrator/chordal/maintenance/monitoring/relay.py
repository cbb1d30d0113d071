"""Passes the entries of a ledger stream to an outside service: at least once, one sender at a time."""

import logging
import time
from abc import ABC, abstractmethod
from itertools import chain
from typing import NamedTuple

from chordal_shared.errors import ChordalError
from chordal_shared.ledger.ledger import Ledger

log = logging.getLogger("chordal.relay")

GIVE_UP_AFTER = 86_400.0
_POLL = 0.25
_LONGEST_TURN = 1.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_ASIDE = "-aside"
_MOST_ASIDE = 10_000
_BUSY = (429, 502, 503, 504)
_REFUSES_THIS_BODY = (400, 413, 422)


class Entry(NamedTuple):
    """`id` is the one that it first had in the stream."""

    id: str
    fields: dict[str, str]

    @property
    def time(self) -> float:
        return int(self.id.partition("-")[0]) / 1000


class TryLater(Exception):
    """The service takes nothing just now. The message is logged, so it must not hold the URL."""


class NotTaken(Exception):
    """This entry did not go, for a reason that may be its own and may pass."""


class Undeliverable(Exception):
    """The service will never take this entry, though it may take the next."""


def refusal(status: int) -> Exception:
    """What an HTTP status other than success means for the entry."""
    kind = TryLater if status in _BUSY else Undeliverable if status in _REFUSES_THIS_BODY else NotTaken
    return kind(f"it answered {status}")


class Relay(ABC):
    """An entry is kept until the service has taken it.

    Entries go in order. One that is not taken twice is set aside in a second stream, whose entries take
    turns, so that it holds up no other.
    """

    def __init__(self, ledger: Ledger, name: str, stream: str) -> None:
        self._ledger, self._name = ledger, name
        self._stream, self._aside = stream, stream + _ASIDE
        self._turns = {stream: ledger.keys.relaying(name), self._aside: ledger.keys.relaying(name + _ASIDE)}
        self._not_taken: str | None = None
        self.timeout = min(max(ledger.settings.lease, 3.0), 10.0)

    @abstractmethod
    def deliver(self, entry: Entry) -> None: ...

    def pass_on(self) -> float:
        """A duty of `Service`."""
        return min(map(self._take_turn, self._waiting()), default=_POLL)

    def finish(self, deadline: float) -> bool:
        """For a process that is about to stop the last sender. False if entries are left."""
        while self._waiting():
            if time.monotonic() > deadline:
                return False
            if self.pass_on():
                time.sleep(_POLL / 10)
        return True

    def _waiting(self) -> list[str]:
        lengths = self._ledger.connection.batch([("XLEN", stream) for stream in self._turns])
        return [stream for stream, length in zip(self._turns, lengths, strict=True) if length]

    def _take_turn(self, stream: str) -> float:
        link, started, held_for = self._ledger.connection, time.monotonic(), 3 * self.timeout
        if not link.call("SET", self._turns[stream], 1, "NX", "PX", int(held_for * 1000)):
            return _POLL
        pause = 0.0
        while not pause and time.monotonic() - started < _LONGEST_TURN:
            if not (oldest := link.call("XRANGE", stream, "-", "+", "COUNT", 1)):
                break
            pause = self._attempt(stream, *oldest[0])
        if time.monotonic() - started < held_for - 1:
            # The turn stays taken during a pause, so that the whole fleet backs off together.
            link.call("PEXPIRE", self._turns[stream], int(pause * 1000))
        return _POLL if pause else 0.0

    def _attempt(self, stream: str, position: str, flat: list[str]) -> float:
        """Returns the seconds to wait before the stream's next attempt."""
        fields = dict(zip(flat[::2], flat[1::2], strict=True))
        entry = Entry(fields.pop("first", position), fields)
        link, age, about = self._ledger.connection, self._ledger.now() - entry.time, {"run": fields["run"]}
        try:
            if age > GIVE_UP_AFTER:
                raise Undeliverable("it is more than a day old")
            self.deliver(entry)
        except Undeliverable as reason:
            log.error("%s: gave up on run %r: %s", self._name, about["run"], reason, extra=about)
            link.call("HINCRBY", self._ledger.keys.metrics, f"dropped:{self._name}", 1)
        except Exception as error:
            pause = min(max(age / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            # Another library's message may hold the URL.
            why = error if isinstance(error, TryLater | NotTaken | ChordalError) else type(error).__name__
            log.warning("%s: %s; trying again for run %r", self._name, why, about["run"], extra=about)
            if isinstance(error, TryLater):
                return pause
            if stream == self._stream and self._not_taken != position:
                self._not_taken = position
                return _SHORTEST_PAUSE
            self._set_aside(stream, position, entry)
            return pause if stream == self._aside else 0.0
        link.call("XDEL", stream, position)
        return 0.0

    def _set_aside(self, stream: str, position: str, entry: Entry) -> None:
        flat = chain.from_iterable({**entry.fields, "first": entry.id}.items())
        last = ("XADD", self._aside, "MAXLEN", "~", _MOST_ASIDE, "*", *flat)
        self._ledger.connection.batch([last, ("XDEL", stream, position)])
