"""A fleet with no processes, whose messages, slots and clock move only when they are told to."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from chordal.client.client import Client
from chordal.client.run import Run
from chordal.engine.assignment import Assignment
from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine
from chordal.engine.submission import checked_inputs, create_run
from chordal.maintenance.sweeper import Sweeper
from chordal.testing.simulation.world import START, link_to_memory
from chordal.witness.deaths import declare_gone
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.offers import DeferredTask, Line, Offer
from chordal_shared.model.records import Head
from chordal_shared.settings import Settings


class Message(NamedTuple):
    id: str
    line: Line
    pooled: bool

    def deliver(self, assignment: Assignment) -> bool:
        """Whether the hand got any work."""
        return (
            assignment.take_pooled(self.line, self.id) if self.pooled else assignment.take(self.id, self.line)
        )


class _ThoroughEngine(Engine):
    def pursue(self, chores: Iterable[DeferredTask], *, seconds: float | None = None) -> None:
        """To the end, so that a result never depends on the machine's speed."""
        super().pursue(chores)


class VirtualFleet:
    """The real rules and the real ledger, in memory unless `link` leads to a server."""

    def __init__(self, settings: Settings, link: Connection | None = None) -> None:
        self.settings = settings
        self.now = float(START)
        self.messages: deque[Message] = deque()
        self._link = link or link_to_memory()
        self.client = Client(settings=settings, by="tester")
        self.client.engine = self.engine("tester")
        self.ledger = self.client.engine.ledger
        self.sweeper = Sweeper(self.engine("sweeper"))

    def engine(self, actor: str) -> Engine:
        """One for each process that a real fleet would have."""
        return _ThoroughEngine(Ledger(self._link, self.settings, lambda: self.now), self, actor)

    def send(self, offers: Sequence[Offer], wakes: Sequence[tuple[Line, str]], about: Offer | None) -> None:
        self.messages.extend(Message(offer.id, offer.line, False) for offer in offers)
        self.messages.extend(Message(message_id, line, True) for line, message_id in wakes)

    def submit(self, prepared: Prepared, run_id: str, inputs: Mapping[str, Any] | None = None) -> Run:
        head = Head(prepared.plan.graphs[0].id, prepared.packed.key, "", run_id)
        create_run(self.client.engine, run_id, prepared, checked_inputs(prepared, inputs), head)
        return Run(self.client, run_id)

    def bury(self, slot: str) -> None:
        """As when a slot's death is witnessed."""
        declare_gone(self.ledger, [slot])
        self.sweeper.recover_leases(trust_silence=False)

    def outwait_leases(self) -> None:
        self.now += self.settings.lease + 1
        self.sweeper.recover_leases(trust_silence=True)

    def skip_to_next_timer(self) -> bool:
        """False if there is none."""
        wait = self.sweeper.fire_timers()
        if wait:
            self.now += wait + 0.001
            self.sweeper.fire_timers()
        return wait is not None
