"""Deferred tasks: the work that one rule leaves for another.

A rule hands a task to its `Transaction`, to be done in this write, in a later one (a follow-up), or after a
delay (a timer). `chordal.rules.runner` pairs each class with the rule that does it, and passes the fields as
that rule's arguments. `done` is always a cursor: how many of a long list earlier batches have dealt with.

The ledger stores a task as `[run, name, arguments]`, and finds a timer to cancel by that very text. So a
stored name never changes, and neither does the order or the number of a task's fields.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
from msgspec.structs import astuple

FLEET = ""
"""The run id of the tasks that belong to no run."""
_encode = msgspec.json.Encoder().encode


class DeferredTask(msgspec.Struct, frozen=True, gc=False):
    name: ClassVar[str]

    def stored(self) -> tuple[str, tuple[Any, ...]]:
        """Its stored name and its arguments."""
        return self.name, astuple(self)

    def text(self, run_id: str) -> str:
        """Its entry in the ledger's timers."""
        return _encode((run_id, *self.stored())).decode()


class OpenGraph(DeferredTask, frozen=True):
    name = "open"
    prefix: str
    done: int


class NotifyTargets(DeferredTask, frozen=True):
    name = "notify"
    operation: str


class NotifyMoreTargets(NotifyTargets, frozen=True):
    done: int


class EvaluateJoin(DeferredTask, frozen=True):
    name = "judge"
    operation: str


class CloseGraph(DeferredTask, frozen=True):
    name = "close"
    prefix: str


class AdvanceLoop(DeferredTask, frozen=True):
    name = "tend"
    operation: str


class AdvanceIteration(DeferredTask, frozen=True):
    name = "iterated"
    operation: str


class RetryOperation(DeferredTask, frozen=True):
    name = "retry"
    operation: str
    fence: int


class TimeOutAttempt(DeferredTask, frozen=True):
    name = "timeout"
    operation: str
    attempt: int


class RecheckEffect(DeferredTask, frozen=True):
    name = "follow-up"
    operation: str
    fence: int


class NotifyCaller(DeferredTask, frozen=True):
    name = "called"
    operation: str


class StopChildren(DeferredTask, frozen=True):
    name = "stop"
    container: str
    done: int


class CancelLosers(DeferredTask, frozen=True):
    name = "outrun"
    join: str
    done: int


class AdvanceCompensation(DeferredTask, frozen=True):
    name = "unwind"
    prefix: str


class AdvanceWaveMember(DeferredTask, frozen=True):
    name = "unwind-one"
    operation: str


class RecordCompensator(DeferredTask, frozen=True):
    name = "undone"
    operation: str


class EndTimedWait(DeferredTask, frozen=True):
    name = "elapse"
    operation: str
    fence: int


class WakeWaiters(DeferredTask, frozen=True):
    name = "wake"
    topic: str
    done: int


class RecheckWait(DeferredTask, frozen=True):
    name = "rouse"
    operation: str


class Escalate(DeferredTask, frozen=True):
    name = "escalate"
    operation: str
    attempt: int
    position: int


class EndReplay(DeferredTask, frozen=True):
    name = "end-replay"


class AcceptPermit(DeferredTask, frozen=True):
    name = "permitted"
    operation: str
    permit: str
    urgent: bool


class FreeHeldPermits(DeferredTask, frozen=True):
    name = "free-permits"
    operation: str
    permit: str


class ForfeitPermits(DeferredTask, frozen=True):
    name = "forfeit"
    operation: str
    permit: str


class GrantPermits(DeferredTask, frozen=True):
    name = "admit"
    allowance: str


class CountStart(DeferredTask, frozen=True):
    name = "count-start"
    permit: str


class ReturnPermits(DeferredTask, frozen=True):
    name = "release"
    permits: Sequence[str]
    started: bool


class ReturnTimedPermits(ReturnPermits, frozen=True):
    seconds: float | None


class AbandonRun(DeferredTask, frozen=True):
    name = "abandon"


class UnknownTask(DeferredTask, frozen=True):
    """A stored task that fits no class here. A later version may have written it."""

    name = ""
    stored_name: str
    arguments: tuple[Any, ...]

    def stored(self) -> tuple[str, tuple[Any, ...]]:
        return self.stored_name, self.arguments


_CLASSES = {
    (kind.name, len(kind.__struct_fields__)): kind
    for base in DeferredTask.__subclasses__()
    for kind in (base, *base.__subclasses__())
    if kind.name
}


def task_from(name: str, arguments: Sequence[Any]) -> DeferredTask:
    """The task that has this stored name and these arguments."""
    kind = _CLASSES.get((name, len(arguments)))
    return kind(*arguments) if kind else UnknownTask(name, tuple(arguments))


class DeferredEntry(NamedTuple):
    """A task as the ledger holds it. `text` is its member in the timers."""

    run: str
    task: DeferredTask
    text: str

    @classmethod
    def parse(cls, text: str) -> "DeferredEntry":
        run, name, arguments = msgspec.json.decode(text[: text.rindex("]") + 1])
        return cls(run, task_from(name, arguments), text)

    @property
    def is_follow_up(self) -> bool:
        """A follow-up is due at once and ends in a serial number; a timer does not."""
        return not self.text.endswith("]")
