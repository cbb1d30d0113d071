"""What a resume, a fork or a replay is told of earlier runs. `chordal.reuse` explains how it is used."""

from typing import Literal

from msgspec import Raw, field

from chordal_shared.errors import Failure, FreeText
from chordal_shared.model.attempt import Contract
from chordal_shared.model.operation_id import Label
from chordal_shared.model.records import Record

FileUse = Literal["none", "makes", "takes", "both", "only"]
"""Whether a step's outputs hold files, or its inputs, or both. With `only`, its inputs hold nothing else."""


class Success(Record, frozen=True):
    """What a step without an effect, a person or a wait gave for one request."""

    run: str
    fingerprint: str = field(name="question")
    """The digest of all that must be the same for it to be taken over."""
    outputs: dict[str, Raw] | None = None
    cached_by: str | None = None
    file_use: FileUse = "none"


class PriorEffect(Record, frozen=True):
    """An effect that exists, or that may."""

    run: str
    step: str
    """Its `step_digest`."""
    inputs: str | None
    impl: str
    """For a call, that of the step that made it."""
    items: tuple[str, ...] = ()
    """The digest of the item of each `forEach` round it, innermost first."""
    outputs: dict[str, Raw] | None = None
    contract: Contract | None = None
    target: FreeText | None = None
    doubt: Literal["failed", "unusable", "late", "partly undone"] | None = None
    covered: bool = False
    """Whether a compensator covered it in that run's plan."""


class NamedFile(Record, frozen=True):
    """A path that a result depends on and has no digest of, and when the last step to name it ended."""

    path: FreeText = field(name="target")
    last_used: float = field(name="used")
    is_listed: bool = False
    """It is a folder in which the step found files."""


class PriorResult(Record, frozen=True):
    """All that a family knows of one operation. Each member hands it on to the next."""

    generation: int = 0
    fence: int = 0
    times_undone: int = field(default=0, name="undone")
    key_sent: bool = field(default=False, name="used")
    """Whether the key of this generation may have reached a remote system."""
    last_request: str | None = field(default=None, name="tried")
    """The digest of the last request that was sent and had no effect."""
    key_use: tuple[str, str] | None = field(default=None, name="keyed")
    """The run in which a step with no guarded effect asked for this generation's key, and its request."""
    may_renew: bool = False
    """An operator has allowed this member a new key for another request."""
    times_renewed: int = field(default=0, name="renewed")
    effect: PriorEffect | None = None
    applied: PriorEffect | None = None
    """What a step that may simply be run again has perhaps left behind, if it is guarded or covered."""
    successes: tuple[Success, ...] = ()
    """The latest first. For an idempotent call, in the order that they were given."""
    failed_requests: tuple[str, ...] = field(default=(), name="unanswered")
    """For an idempotent call, the requests that failed."""
    made_files: tuple[str, str] | None = None
    """If its last outputs held files: the run since which they have been the same, and their digest."""
    files: tuple[NamedFile, ...] = ()
    changed: NamedFile | None = None
    """A file that has changed since, which is why this member has no result."""
    rerun: bool = False
    """An operator has asked this member to run it again."""
    failure: tuple[str, Failure] | None = None
    """The run that it failed in and why, if that must stand because a handler's effect took its place."""


class EffectItems(Record, frozen=True):
    """The items of one `forEach` that have had an effect, and the nodes that had them."""

    items: dict[int, str]
    """The digest of each, by its index. Empty if the loop has or had keys."""
    nodes: tuple[str, ...]
    keys: tuple[Label, ...] = ()
    """The label of each, if the loop has or had keys."""
    other_keys: tuple[Label, ...] = ()
    """The labels that have stood in one list with all of those, and so name other items."""


class Recorded(Record, frozen=True):
    """How an operation ended in the run that is being replayed. One that lost a race counts as cancelled."""

    state: str
    generation: int = 0
    again: bool = False
    """Its step is to be run again. The rest is then only for a step that makes a call through an adapter."""
    outputs: dict[str, Raw] | None = None
    failure: Failure | None = None
    request: str | None = None
    """For a call, the digest of what was asked."""
