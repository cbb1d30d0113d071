"""A fleet with no processes, whose messages, slots and clock move only when they are told to."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import fakeredis

from chordal.client.client import Client
from chordal.client.run import Run
from chordal.engine.assignment import TaskMessage
from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine
from chordal.engine.submission import checked_inputs, create_run
from chordal.evidence.reinstate import reinstate_if_stored
from chordal.maintenance.sweeper import Sweeper
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.slots import declare_gone
from chordal_shared.model.deferred import DeferredEntry
from chordal_shared.model.offers import Offer, QueueLane
from chordal_shared.model.records import Head
from chordal_shared.settings import Settings

START = 1_000_000_000
"""Where the clock stands at first, in seconds since 1970."""


def connect_to_memory() -> Connection:
    server = fakeredis.FakeRedis(server=fakeredis.FakeServer(), protocol=2, decode_responses=True)
    return Connection(server.connection_pool, "memory", patience=0)


class VirtualEngine(Engine):
    """Does deferred tasks to the end, so that a result never depends on the machine's speed."""

    def run_deferred(self, entries: Iterable[DeferredEntry], *, seconds: float | None = None) -> None:
        super().run_deferred(entries)


class VirtualFleet:
    """The real rules and the real ledger, in memory unless `connection` leads to a server.

    The simulation, the crash kit and the seeded interleavings all run on it. `now` is its clock.
    """

    def __init__(self, settings: Settings, connection: Connection | None = None, by: str = "tester") -> None:
        self.settings = settings
        self.now = float(START)
        self.messages: deque[TaskMessage] = deque()
        self._connection = connection or connect_to_memory()
        self.client = Client(settings=settings, by=by)
        self.client.engine = self.engine(by)
        self.client.engine.reinstate = reinstate_if_stored
        self.ledger = self.client.engine.ledger
        self.sweeper = Sweeper(self.engine("sweeper"))

    def engine(self, actor: str) -> Engine:
        """Makes an engine for one of the processes that a real fleet would have."""
        return VirtualEngine(Ledger(self._connection, self.settings, lambda: self.now), self, actor)

    def send(
        self, offers: Sequence[Offer], wakes: Sequence[tuple[QueueLane, str]], about: Offer | None
    ) -> None:
        self.messages.extend(TaskMessage(offer.id, offer.queue_lane) for offer in offers)
        self.messages.extend(TaskMessage(wake_id, queue_lane, pooled=True) for queue_lane, wake_id in wakes)

    def submit(self, prepared: Prepared, run_id: str, inputs: Mapping[str, Any] | None = None) -> Run:
        head = Head(prepared.plan.graphs[0].id, prepared.packed.key, "", run_id)
        create_run(
            self.client.engine, run_id, prepared, checked_inputs(prepared, inputs, self.client.files), head
        )
        return Run(self.client, run_id)

    def bury(self, slot: str) -> None:
        """Recovers what the slot held, as when its death is witnessed."""
        declare_gone(self.ledger, [slot])
        self.sweeper.recover_leases(trust_silence=False)

    def outwait_leases(self) -> None:
        self.now += self.settings.lease + 1
        self.sweeper.recover_leases(trust_silence=True)

    def skip_to_next_timer(self) -> bool:
        """Moves the clock on to the next timer and fires it. False if there is none."""
        wait = self.sweeper.fire_timers()
        if wait:
            self.now += wait + 0.001
            self.sweeper.fire_timers()
        return wait is not None
