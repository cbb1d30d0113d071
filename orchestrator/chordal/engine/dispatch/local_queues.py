"""Keeps the local workers that a command starts to that command's run.

They consume queues of their own, such as `default~@5f3a` for `default`, where `5f3a` is the command's id (its
`crew` setting). Only the command's own processes offer work there. Every other process offers on the shared
queues, and `maintenance/rerouting.py` moves offers between the two. A fleet has only shared queues.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from chordal_shared.ledger import followed_runs
from chordal_shared.ledger.followed_runs import FollowedRun
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.workers import WorkerInfo
from chordal_shared.ledger.write import Write
from chordal_shared.model.offers import Offer, QueueLane

_MARK = "~@"


def command_queue(queue: str, command: str | None) -> str:
    """The command's own queue that stands for a shared one. With no command, the shared one."""
    whole, tilde, step = shared_queue(queue).partition("~")
    return f"{whole}{_MARK}{command}{tilde}{step}" if command else whole + tilde + step


def shared_queue(queue: str) -> str:
    whole, mark, rest = queue.partition(_MARK)
    return whole + "".join(rest.partition("~")[1:]) if mark else queue


def command_of(queue: str) -> str | None:
    return queue.partition(_MARK)[2].partition("~")[0] or None


def move(offer: Offer, command: str | None) -> None:
    """Puts the offer, and the body of its chord, on the queues of a command, or on the shared ones."""
    offer.queue_lane = _moved(offer.queue_lane, command)
    if chord := offer.chord:
        offer.chord = replace(chord, queue_lane=_moved(chord.queue_lane, command))


def _moved(queue_lane: QueueLane, command: str | None) -> QueueLane:
    return queue_lane._replace(queue=command_queue(queue_lane.queue, command))


def serving(ledger: Ledger, workers: Sequence[WorkerInfo], run_id: str | None) -> list[WorkerInfo]:
    """Those of the workers that would serve the run, with their queues under the shared names."""
    if not any(command_of(worker.queues[0]) for worker in workers):
        return list(workers)
    commands = followed_runs.by_command(ledger)
    own = {None, *(command for command, followed in commands.items() if followed.run == run_id)}
    return [
        replace(worker, queues=tuple(map(shared_queue, worker.queues)))
        for worker in workers
        if command_of(worker.queues[0]) in own
    ]


class LocalRouting:
    """Sends a command's run to its local workers, which start before the run has an id."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.command = ledger.settings.crew
        self._followed: FollowedRun | None = None
        self._expected: FollowedRun | None = None

    @property
    def run(self) -> str | None:
        """The run that the local workers serve."""
        if self.command and self._followed is None:
            self._followed = followed_runs.by_command(self._ledger).get(self.command)
        return self._followed.run if self._followed and self._followed.has_workers else None

    def expect(self, followed: FollowedRun) -> None:
        """Notes that the command will follow the run that this process creates next."""
        self._expected = followed

    def assign(self, write: Write, run_id: str) -> None:
        """Records the run that the command expects. For a new run, this is the write that creates it."""
        if self.command and self._expected:
            self._followed = replace(self._expected, run=run_id)
            followed_runs.update(write, self.command, self._followed)

    def route(self, run_id: str, offers: Sequence[Offer]) -> None:
        if self.command and run_id == self.run:
            for offer in offers:
                move(offer, self.command)
