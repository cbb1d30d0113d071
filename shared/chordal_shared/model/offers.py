"""Offers of work, and the queue lanes that they wait in."""

from typing import NamedTuple
from urllib.parse import quote

import msgspec

from chordal_shared.model.requests import NO_REQUEST, Request

Ticket = tuple[str, int]
"""An operation and the fence that it had when it was offered."""

LANES = ("high", "normal", "bulk", "huge", "low")
"""Nothing is put in `bulk` or `huge`, but what Chordal 0.1.0 left there is served."""
PRIORITIES = {name: LANES.index(name) for name in ("high", "normal", "low")}

# The kinds of offer. That of a heavy step is its request, as text.
BLOCKING = "b"
"""Its steps occupy a slot's main thread, one at a time."""
OVERLAPPING = "o"
"""Its steps mostly wait, and a slot runs them beside others."""
UNKNOWN = "u"
"""No worker has yet said what its step is like."""


def queue_for_step(queue: str, step: str, version: str | None = None) -> str:
    """The part of a queue that only workers with the step serve, or only those with one version of it."""
    return f"{queue}~{quote(step, safe='')}" + (f"={version}" if version else "")


def without_version(queue: str) -> str:
    return queue.partition("=")[0]


def whole_queue(queue: str) -> str:
    return queue.partition("~")[0]


class QueueLane(NamedTuple):
    """One priority lane of a queue. Workers take lanes as `LANES` lists them."""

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
    group: str = ""
    """Whose share of the fleet it uses. Empty in an offer that Chordal 0.1.0 made."""
    kind: str = BLOCKING
    cost: int = 0
    """For a batch of quick steps: about how many microseconds they take."""
    is_sorted: bool = False
    """For a pooled offer: its steps are known to be slow, so they are run as they are."""
    is_begun: bool = False
    """Its steps go on with items of a loop that have had a step, so they come before their run's others."""

    @property
    def must_be_sorted(self) -> bool:
        """Whether the slot that takes it is to sort its steps again, by what is known of them by then."""
        return self.pooled and not self.is_sorted and self.kind != OVERLAPPING

    @property
    def request(self) -> Request:
        """What a worker sets aside for it."""
        return NO_REQUEST if len(self.kind) == 1 else Request.of_kind(self.kind)

    def weigh(self, more: int) -> None:
        """Makes it count as `more` further members of its queue's load. The ledger reads that from the id."""
        if more > 0:
            self.id += f"+{more}"
