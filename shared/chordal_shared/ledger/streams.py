"""The record of operators' actions, and the streams that relays pass on to a webhook or a trace collector."""

from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

from chordal_shared.ledger.connection import pairs, stream_time
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write

RelayName = Literal["webhook", "traces"]
_KEPT_ACTIONS, _KEPT_ENTRIES = 100_000, 10_000
_PAGE = 500
_ASIDE = "-aside"


def add_action(write: Write, text: str) -> None:
    write.command("XADD", write.keys.actions, "MAXLEN", "~", _KEPT_ACTIONS, "*", "action", text)


def actions(ledger: Ledger) -> Iterator[tuple[float, str]]:
    """The time and the text of each, newest first."""
    newest = "+"
    while entries := ledger.connection.call("XREVRANGE", ledger.keys.actions, newest, "-", "COUNT", _PAGE):
        yield from ((stream_time(entry_id), text) for entry_id, (_, text) in entries)
        newest = "(" + entries[-1][0]


def add_notice(write: Write, kind: str, run_id: str, operation: str = "", *, workflow: str = "") -> None:
    """Queues a notice for the webhook. `workflow` is for a run that never came to exist."""
    notice = ("kind", kind, "run", run_id, "workflow", workflow, "operation", operation)
    write.command("XADD", write.keys.notices, "MAXLEN", "~", _KEPT_ENTRIES, "*", *notice)


def add_untraced(write: Write, run_id: str) -> None:
    """Queues an ended run for the trace collector."""
    write.command("XADD", write.keys.untraced, "MAXLEN", "~", _KEPT_ENTRIES, "*", "run", run_id)


class StreamEntry(NamedTuple):
    id: str
    """The id that it first had. It keeps that when it is set aside."""
    fields: dict[str, str]
    position: str = ""
    """Its id in the stream that it is in now."""

    @property
    def time(self) -> float:
        return stream_time(self.id)


class RelayStream:
    """One of a relay's two streams: the main one, or that of the entries which were set aside."""

    def __init__(self, ledger: Ledger, relay: RelayName, *, is_aside: bool) -> None:
        main = ledger.keys.notices if relay == "webhook" else ledger.keys.untraced
        suffix = _ASIDE if is_aside else ""
        self.is_aside, self._connection = is_aside, ledger.connection
        self.key, self._aside, self._turn = main + suffix, main + _ASIDE, ledger.keys.relaying(relay + suffix)

    def take_turn(self, seconds: float) -> bool:
        """Keeps other senders off the stream for that long. False if one of them has the turn."""
        return bool(self._connection.call("SET", self._turn, 1, "NX", "PX", int(seconds * 1000)))

    def end_turn(self, after: float) -> None:
        self._connection.call("PEXPIRE", self._turn, int(after * 1000))

    def oldest(self) -> StreamEntry | None:
        for position, flat in self._connection.call("XRANGE", self.key, "-", "+", "COUNT", 1):
            fields = dict(pairs(flat))
            return StreamEntry(fields.pop("first", position), fields, position)
        return None

    def remove(self, entry: StreamEntry) -> None:
        self._connection.call("XDEL", self.key, entry.position)

    def set_aside(self, entry: StreamEntry) -> None:
        """Moves the entry to the end of the stream of those set aside."""
        flat = chain.from_iterable({**entry.fields, "first": entry.id}.items())
        add = ("XADD", self._aside, "MAXLEN", "~", _KEPT_ENTRIES, "*", *flat)
        self._connection.batch([add, ("XDEL", self.key, entry.position)])


def waiting(ledger: Ledger, relay: RelayName) -> list[RelayStream]:
    """Those of the relay's streams that have entries."""
    both = [RelayStream(ledger, relay, is_aside=is_aside) for is_aside in (False, True)]
    lengths = ledger.connection.batch([("XLEN", stream.key) for stream in both])
    return [stream for stream, length in zip(both, lengths, strict=True) if length]
