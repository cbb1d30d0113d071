"""Passes the entries of a ledger stream to an outside service: at least once, one sender at a time."""

import logging
import time
from abc import ABC, abstractmethod

from chordal_shared.errors import ChordalError
from chordal_shared.ledger import metrics, streams
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.streams import RelayName, RelayStream, StreamEntry

log = logging.getLogger("chordal.relay")

GIVE_UP_AFTER = 86_400.0
_POLL = 0.25
_LONGEST_TURN = 1.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
_BUSY = (429, 502, 503, 504)
_REFUSES_THIS_BODY = (400, 413, 422)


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
    """Sends a stream's entries to a service in order, and keeps each until the service has taken it.

    An entry that is not taken twice is set aside in a second stream, whose entries take turns, so that it
    holds up no other.
    """

    def __init__(self, ledger: Ledger, name: RelayName) -> None:
        self._ledger, self._name = ledger, name
        self._not_taken: str | None = None
        self.timeout = min(max(ledger.settings.lease, 3.0), 10.0)

    @abstractmethod
    def deliver(self, entry: StreamEntry) -> None:
        """Sends one entry. Raises one of this module's exceptions if the service did not take it."""

    def run_once(self) -> float:
        """Sends for about a second at most, and returns how long to wait before the next call."""
        waiting = streams.waiting(self._ledger, self._name)
        with self._ledger.connection.confirming():
            return min(map(self._take_turn, waiting), default=_POLL)

    def finish(self, deadline: float) -> bool:
        """Sends until no entry is left. False if the deadline came first."""
        while streams.waiting(self._ledger, self._name):
            if time.monotonic() > deadline:
                return False
            if self.run_once():
                time.sleep(_POLL / 10)
        return True

    def _take_turn(self, stream: RelayStream) -> float:
        started, held_for = time.monotonic(), 3 * self.timeout
        if not stream.take_turn(held_for):
            return _POLL
        pause = 0.0
        while not pause and time.monotonic() - started < _LONGEST_TURN and (entry := stream.oldest()):
            pause = self._send(stream, entry)
        if time.monotonic() - started < held_for - 1:
            # The turn stays taken during a pause, so that the whole fleet backs off together.
            stream.end_turn(after=pause)
        return _POLL if pause else 0.0

    def _send(self, stream: RelayStream, entry: StreamEntry) -> float:
        """Tries to deliver an entry, and returns the seconds to wait before the stream's next."""
        age, about = self._ledger.now() - entry.time, {"run": entry.fields["run"]}
        try:
            if age > GIVE_UP_AFTER:
                raise Undeliverable("it is more than a day old")
            self.deliver(entry)
        except Undeliverable as reason:
            log.error("%s: gave up on run %r: %s", self._name, about["run"], reason, extra=about)
            metrics.increment(self._ledger, f"dropped:{self._name}")
        except Exception as error:
            pause = min(max(age / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            # Another library's message may hold the URL.
            why = error if isinstance(error, TryLater | NotTaken | ChordalError) else type(error).__name__
            log.warning("%s: %s; trying again for run %r", self._name, why, about["run"], extra=about)
            if isinstance(error, TryLater):
                return pause
            if not stream.is_aside and self._not_taken != entry.position:
                self._not_taken = entry.position
                return _SHORTEST_PAUSE
            stream.set_aside(entry)
            return pause if stream.is_aside else 0.0
        stream.remove(entry)
        return 0.0
