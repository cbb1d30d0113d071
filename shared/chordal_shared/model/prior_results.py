"""What a resume, a fork or a replay is told of earlier runs. It is in the run's hash from the start."""

from typing import Literal

from msgspec import Raw

from chordal_shared.errors import Failure
from chordal_shared.model.attempt import Contract
from chordal_shared.model.records import Record

PAST = "@past:"
PASSED_OVER = "@passed-over:"
"""Marks an operation that a branch, a condition or a race left out."""
STRAYED = "@strayed:"
"""Marks a step whose calls have had other answers than those that led to its effects."""
RECORDED = "@recorded:"
SOURCE_HALT = "@source-halt"


class Success(Record, frozen=True):
    """What a step without an effect, a person or a wait gave for one request."""

    run: str
    question: str
    """The digest of what was asked."""
    outputs: dict[str, Raw] | None = None
    cached_by: str | None = None


class PriorEffect(Record, frozen=True):
    """An effect that exists, or that may."""

    run: str
    step: str
    inputs: str | None
    impl: str
    """For a sub-call, that of the step that made it."""
    items: tuple[str, ...] = ()
    """The digest of the item of each `forEach` round it, innermost first."""
    outputs: dict[str, Raw] | None = None
    contract: Contract | None = None
    target: str | None = None
    doubt: Literal["failed", "unusable", "late", "partly undone"] | None = None
    covered: bool = False
    """Whether a compensator covered it in that run's plan."""


class NamedFile(Record, frozen=True):
    target: str
    """Its path, under a name that erasing a run's values covers."""
    used: float
    """When the last step to name it ended."""


class PriorResult(Record, frozen=True):
    """All that a family knows of one operation. Each member hands it on to the next."""

    generation: int = 0
    fence: int = 0
    undone: int = 0
    """How often it was compensated."""
    used: bool = False
    """Whether the key of this generation may have reached a remote system."""
    tried: str | None = None
    """The digest of the last request that was sent and had no effect."""
    keyed: tuple[str, str] | None = None
    """The run in which a step with no guarded effect asked for this generation's key, and its request."""
    may_renew: bool = False
    """An operator has allowed this member a new key for another request."""
    renewed: int = 0
    effect: PriorEffect | None = None
    applied: PriorEffect | None = None
    """What a step that may simply be run again has perhaps left behind, if it is guarded or covered."""
    successes: tuple[Success, ...] = ()
    """The latest first. For an idempotent call, in the order that they were given."""
    unanswered: tuple[str, ...] = ()
    """For an idempotent call, the requests that failed."""
    files: tuple[NamedFile, ...] = ()
    """The files that the result depends on."""
    changed: NamedFile | None = None
    """One of them that has changed since, which is why this member has no result."""
    rerun: bool = False
    """An operator has asked this member to run it again."""
    failure: tuple[str, Failure] | None = None
    """The run that it failed in and why, if that must stand because a handler's effect took its place."""


class Guarded(Record, frozen=True):
    """The items of one `forEach` that have had an effect, and the nodes that had them."""

    items: dict[int, str]
    nodes: tuple[str, ...]


class Recorded(Record, frozen=True):
    """How an operation ended in the run that is being replayed. One that lost a race counts as cancelled."""

    state: str
    generation: int = 0
    again: bool = False
    """Its step is to be run again. The rest is then only for a step that makes a call through an adapter."""
    outputs: dict[str, Raw] | None = None
    failure: Failure | None = None
    request: str | None = None
    """For a sub-call, the digest of what was asked."""


def twins_field(likeness: str) -> str:
    """Lists the operations whose effects look alike."""
    return "@twins:" + likeness


def calls_field(step: str) -> str:
    """Lists the calls of a step whose effects exist, or may."""
    return "@calls:" + step


def guarded_field(loop: str) -> str:
    return "@guarded:" + loop
