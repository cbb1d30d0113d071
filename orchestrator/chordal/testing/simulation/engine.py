"""The engine of a simulation, whose scripts take the place of slots."""

from collections.abc import Callable
from typing import Any

from chordal.engine.engine import CommitResult, Rule, T
from chordal.engine.snapshot import RunSnapshot
from chordal.rules.graph_index import OperationRef
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal.testing.virtual import VirtualEngine, VirtualFleet
from chordal_shared.ledger.write import Write
from chordal_shared.model.records import Operation

ACTOR = "simulation"


class ScriptedEngine(VirtualEngine):
    """Makes no offers. It tells `on_ready` of each operation that waits for a step, a person or an event."""

    def __init__(self, fleet: VirtualFleet, on_ready: Callable[[OperationRef, Operation], None]) -> None:
        super().__init__(fleet.ledger, fleet, ACTOR)
        self._on_ready = on_ready

    def transact(self, run: RunSnapshot, rule: Rule[T], **options: Any) -> CommitResult[T]:
        ready: list[tuple[OperationRef, Operation]] = []

        def without_offers(tx: Transaction, write: Write) -> T:
            result = rule(tx, write)
            work_through(tx)
            ready[:], tx.ready = tx.ready, []
            return result

        done = super().transact(run, without_offers, **options)
        for ref, op in ready:
            self._on_ready(ref, op)
        for operation in done.tx.tallies_before:
            if (op := done.tx.writes[operation]).waiting in ("person", "event"):
                self._on_ready(done.tx.locate(operation), op)
        return done

    def apply(self, run_id: str, rule: Callable[[Transaction], T]) -> T:
        done = self.transact(self.cached_snapshot(run_id), lambda tx, _: rule(tx))
        self.run_deferred(done.follow_ups)
        return done.result
