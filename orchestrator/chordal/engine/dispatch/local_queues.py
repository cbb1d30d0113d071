"""Keeps the workers that a local command starts, its crew, to that command's run.

A crew consumes queues of its own, such as `default~@5f3a` for `default`, and only its own processes offer
work there. Every other process offers on the shared queues. `sweeping/rerouting.py` moves offers between
the two. A fleet has no crews.
"""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from chordal_shared.ledger.followed_runs import FollowedRun as FollowedRun
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import WorkerInfo
from chordal_shared.ledger.write import Write
from chordal_shared.model.offers import Offer

_MARK = "~@"


def crew_queue(queue: str, crew: str | None) -> str:
    """The crew's own queue that stands for a shared one. With no crew, the shared one."""
    whole, tilde, step = shared_queue(queue).partition("~")
    return f"{whole}{_MARK}{crew}{tilde}{step}" if crew else whole + tilde + step


def shared_queue(queue: str) -> str:
    whole, mark, rest = queue.partition(_MARK)
    return whole + "".join(rest.partition("~")[1:]) if mark else queue


def crew_of(queue: str) -> str | None:
    return queue.partition(_MARK)[2].partition("~")[0] or None


def move(offer: Offer, crew: str | None) -> None:
    """Puts the offer, and the body of its chord, on the queues of a crew, or on the shared ones."""
    offer.line = offer.line._replace(queue=crew_queue(offer.line.queue, crew))
    if chord := offer.chord:
        offer.chord = replace(chord, line=chord.line._replace(queue=crew_queue(chord.line.queue, crew)))


def assignments(ledger: Ledger) -> dict[str, FollowedRun]:
    """By crew."""
    flat = ledger.connection.call("HGETALL", ledger.keys.crews)
    return {
        crew: msgspec.json.decode(text, type=FollowedRun)
        for crew, text in zip(flat[::2], flat[1::2], strict=True)
    }


def dismiss(ledger: Ledger, *crews: str) -> None:
    if crews:
        ledger.connection.call("HDEL", ledger.keys.crews, *crews)


def serving(ledger: Ledger, workers: Sequence[WorkerInfo], run_id: str | None) -> list[WorkerInfo]:
    """Those of the workers that would serve the run, with their queues under the shared names."""
    if not any(crew_of(worker.queues[0]) for worker in workers):
        return list(workers)
    own = {None, *(crew for crew, assigned in assignments(ledger).items() if assigned.run == run_id)}
    return [
        replace(worker, queues=tuple(map(shared_queue, worker.queues)))
        for worker in workers
        if crew_of(worker.queues[0]) in own
    ]


class Membership:
    """The crew that this process belongs to, if any. Its workers start before their run has an id."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.crew = ledger.settings.crew
        self._assignment: FollowedRun | None = None
        self._expected: FollowedRun | None = None

    @property
    def run(self) -> str | None:
        """The run that the crew's workers serve."""
        if self.crew and self._assignment is None:
            self._assignment = assignments(self._ledger).get(self.crew)
        return self._assignment.run if self._assignment and self._assignment.has_workers else None

    def expect(self, assignment: FollowedRun) -> None:
        """The run that this process creates next is the crew's."""
        self._expected = assignment

    def assign(self, write: Write, run_id: str) -> None:
        """Gives the crew the run that it expects. A new run gets it in the write that creates it."""
        if self.crew and self._expected:
            self._assignment = replace(self._expected, run=run_id)
            write.set_fields(write.keys.crews, {self.crew: msgspec.json.encode(self._assignment).decode()})

    def route(self, run_id: str, offers: Sequence[Offer]) -> None:
        if self.crew and run_id == self.run:
            for offer in offers:
                move(offer, self.crew)
