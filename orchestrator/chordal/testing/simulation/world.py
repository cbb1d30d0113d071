"""An engine on a Redis in memory, whose clock moves only when it is told to."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import fakeredis

from chordal.engine.engine import CommitResult, Engine, Rule, T
from chordal.engine.snapshot import RunSnapshot
from chordal.rules.graph_index import OperationRef
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Write
from chordal_shared.model.offers import DeferredTask, Line, Offer
from chordal_shared.model.records import Operation
from chordal_shared.settings import Settings

ACTOR = "simulation"
START = 1_000_000_000
"""Where the clock stands at first, in seconds since 1970."""
_TIMERS_AT_ONCE = 200


def link_to_memory() -> Connection:
    server = fakeredis.FakeRedis(server=fakeredis.FakeServer(), protocol=2, decode_responses=True)
    return Connection(server.connection_pool, "memory", patience=0)


class _NoMessages:
    def send(self, offers: Sequence[Offer], wakes: Sequence[tuple[Line, str]], about: Offer | None) -> None:
        return None


class World(Engine):
    """Makes no offers. It tells `on_turn` of each operation that waits for a step, a person or an event."""

    def __init__(self, settings: Settings, on_turn: Callable[[OperationRef, Operation], None]) -> None:
        self.elapsed = 0
        """Milliseconds of virtual time."""
        self._on_turn = on_turn
        ledger = Ledger(link_to_memory(), settings, self._now)
        super().__init__(ledger, _NoMessages(), ACTOR)

    def transact(self, run: RunSnapshot, rule: Rule[T], **options: Any) -> CommitResult[T]:
        ready: list[tuple[OperationRef, Operation]] = []

        def without_offers(tx: Transaction, write: Write) -> T:
            result = rule(tx, write)
            work_through(tx)
            ready[:], tx.ready = tx.ready, []
            return result

        done = super().transact(run, without_offers, **options)
        for at, op in ready:
            self._on_turn(at, op)
        for operation in done.tx.tallies_before:
            if (op := done.tx.writes[operation]).waiting in ("person", "event"):
                self._on_turn(done.tx.place(operation), op)
        return done

    def pursue(self, chores: Iterable[DeferredTask], *, seconds: float | None = None) -> None:
        """To the end, however long it takes, so that a result never depends on the machine's speed."""
        super().pursue(chores)

    def apply(self, run_id: str, rule: Callable[[Transaction], T]) -> T:
        done = self.transact(self.memory(run_id), lambda tx, _: rule(tx))
        self.pursue(done.chores)
        return done.result

    def next_timer(self) -> int | None:
        first = self.ledger.connection.call("ZRANGE", self.ledger.keys.timers, 0, 0, "WITHSCORES")
        return int(float(first[1])) - START * 1000 if first else None

    def fire_timers(self) -> None:
        now, timers = START * 1000 + self.elapsed, self.ledger.keys.timers
        due = self.ledger.connection.call("ZRANGEBYSCORE", timers, "-inf", now, "LIMIT", 0, _TIMERS_AT_ONCE)
        self.pursue(map(DeferredTask.parse, due))

    def _now(self) -> float:
        # The half keeps rounding from losing a millisecond.
        return START + (self.elapsed + 0.5) / 1000
