"""Offers of work, and the queue lanes that they wait in."""

from typing import NamedTuple
from urllib.parse import quote

import msgspec

Ticket = tuple[str, int]
"""An operation and the fence that it had when it was offered."""

LANES = ("high", "normal", "bulk", "huge", "low")


def queue_for_step(queue: str, step: str) -> str:
    """The part of a queue that only workers with the step serve."""
    return f"{queue}~{quote(step, safe='')}"


def whole_queue(queue: str) -> str:
    return queue.partition("~")[0]


class QueueLane(NamedTuple):
    """One priority lane of a queue, in order of arrival. Workers take lanes as `LANES` lists them."""

    queue: str
    lane: int

    @property
    def name(self) -> str:
        return f"{self.queue}|{self.lane}"

    @classmethod
    def named(cls, name: str) -> "QueueLane":
        queue, _, lane = name.partition("|")
        return cls(queue, int(lane))


class Chord(msgspec.Struct, frozen=True, gc=False):
    """The chord that an offer is a member of. Its body does a deferred task for the operation `join`."""

    id: str
    size: int
    join: str
    task_name: str = msgspec.field(name="chore")
    counter: str
    queue_lane: QueueLane = msgspec.field(name="line")
    label: str


class Offer(msgspec.Struct, omit_defaults=True, gc=False):
    """Operations that wait for a slot; once claimed, that slot's assignment.

    An offer has a Celery message of its own, whose task id is `id`, unless it is `pooled`. Then it
    waits in the ledger, and one message wakes a slot for as many as it can take.
    """

    id: str
    run: str
    queue_lane: QueueLane = msgspec.field(name="line")
    tickets: list[Ticket]
    label: str = ""
    pooled: bool = False
    chord: Chord | None = None
    index: int = 0

    def weigh(self, more: int) -> None:
        """Makes it count as `more` further members of its queue's load. The ledger reads that from the id."""
        if more > 0:
            self.id += f"+{more}"

    @property
    def load_members(self) -> list[str]:
        more = int(self.id.partition("+")[2] or 0)
        return [self.id, *(f"{self.id[:12]}{number}" for number in range(1, more + 1))]
