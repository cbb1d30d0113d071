"""The records of a run, as the ledger and a bundle keep them.

A stored value is JSON text, or `{"$blob": DIGEST}` where the text is too large to keep in place.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Raw, field

from chordal_shared.errors import QUOTES_VALUES, Failure
from chordal_shared.model.effect import Effect
from chordal_shared.model.events import Given
from chordal_shared.model.lifecycle import PENDING, SETTLED, SUCCEEDED, UNREACHED
from chordal_shared.model.operation_id import is_in_loop

BLOB_MARK = b'{"$blob"'
CACHED_MARK = '"cached_operations"'
"""The text of a record that has `cached_operations` holds this."""
NO_VALUE = Raw()


def blob_digest(stored: Raw) -> str | None:
    """The digest that a stored value refers to, or None if the value is in place."""
    text = bytes(stored)
    return msgspec.json.decode(text)["$blob"] if text.startswith(BLOB_MARK) else None


class Record(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The base of stored records. They hold no reference cycles, so the collector need not walk them."""


class SubCall(Record, frozen=True):
    """A call that a step made through an adapter, frozen so that a probe can ask about it."""

    caller: str
    impl: str
    config: Annotated[dict[str, str], QUOTES_VALUES]
    inputs: dict[str, Raw]
    occasion: str = ""
    """Names the try of the step that made it. An attempt that replaces a lost one is the same try."""
    after: tuple[str, ...] = ()
    """The calls that its caller had seen fail, and for which it may be standing in."""


class Ending(Record, frozen=True):
    """How an attempt or a probe ended. A record keeps it while the effects of its sub-calls are unknown.

    `kind` is what the slot reported: an `attempt.AttemptEnding`, or a probe's `attempt.Verdict`. With no
    report it is `lost`, if the worker was, or `overdue`, if the attempt may be running past its timeout.
    """

    kind: str
    outputs: dict[str, Raw] | None = None
    failure: Failure | None = None


class Asking(Record, frozen=True):
    """Since when a question waits, who may answer it, and until when. With no `approvers`, anybody may."""

    approvers: tuple[str, ...] = ()
    escalations: tuple[tuple[float, tuple[str, ...]], ...] = ()
    """Further approvers, with the time from which they may."""
    deadline: float | None = None
    since: float | None = None


class CachedOperation(Record, frozen=True):
    """An operation of a subworkflow that the cache answered for whole. Only a step has the last four."""

    node: str
    outputs: dict[str, Raw] | None = None
    received: dict[str, Raw] | None = None
    inputs_digest: str | None = None
    code_digest: str | None = None
    cached_by: str | None = None
    cache_key: str | None = None

    def as_operation(self) -> "Operation":
        """The record that it would have had of its own."""
        return Operation(
            SUCCEEDED,
            attempt=1,
            fence=1,
            received=self.received,
            outputs=self.outputs,
            inputs_digest=self.inputs_digest,
            code_digest=self.code_digest,
            reused="cache" if self.cached_by else None,
            cached_by=self.cached_by,
        )


Waiting = Literal["timer", "event", "condition", "person", "children", "calls", "limit", "step", "resume"]


class Operation(msgspec.Struct, omit_defaults=True, gc=False):
    """The state of one node at one iteration path.

    Every step copies and encodes this record, so it is flat, and a field is stored only if it is set. The
    copy is shallow: a rule replaces a dict or a tuple, and never changes one in place.
    """

    # Progress.
    state: str = PENDING
    attempt: int = 0
    fence: int = 0
    """Rises with every claim. Offers and timers name it, so stale ones do nothing."""
    holder: str | None = None
    """The slot that has claimed it."""
    waiting: Waiting | None = None

    # Values.
    item: Raw = NO_VALUE
    """For the body of a `forEach`: its item."""
    index: int = 0
    """For the body of a `forEach` whose items have keys: where its item stands in the list."""
    undelivered: tuple[str, ...] = ()
    """Inputs whose data edge had brought nothing when the node started."""
    received: dict[str, Raw] | None = None
    """The inputs of a sink, a human node or a subworkflow."""
    outputs: dict[str, Raw] | None = None
    failure: Failure | None = None
    inputs_digest: str | None = None
    code_digest: str | None = None

    # Its effect, and its idempotency key.
    effect: Effect | None = None
    epoch: int = 0
    """Compared with the ledger's, which rises at a restore, to tell whether an attempt may be forgotten."""
    generation: int = 0
    """Rises when a resume or a fork gives it a new idempotency key."""
    used_key: bool = field(default=False, name="keyed")
    """Its step has no guarded effect but asked for its key, which a remote system may now remember."""

    # Reuse.
    reused: str | None = None
    """`resume`, `fork`, `cache` or `replay`, if its result was taken from an earlier run."""
    cached_by: str | None = None
    """The run that put its result in the cache."""
    cached_operations: tuple[CachedOperation, ...] = ()
    """For a loop's item whose steps were all in the cache: its operations, which have no records."""

    # Attempts.
    excused_attempts: int = field(default=0, name="excused")
    """How many do not count against `maxAttempts`."""
    losses: int = 0
    """How many lost their worker and may have been the cause."""
    loss_excused: bool = field(default=False, name="accompanied")
    """Losing this attempt does not add to `losses`: it had company in its process, or no worker ran it."""
    runs_alone: bool = field(default=False, name="alone")
    """It is kept out of batched claims, so that another crash can be traced to it."""
    company: int = 0
    """Since it lost its worker among others: the most steps that its process may hold, itself included."""
    maybe_applied: bool = False
    """An attempt that did not succeed may have had an effect."""
    lost_race: bool = field(default=False, name="withheld")
    """An `any` join started without it, so no other node sees its result."""
    permits: tuple[str, ...] = ()
    """The fields of the permits that it holds or waits for."""
    missing_step: str | None = field(default=None, name="needs")
    """A step that some worker lacked. From then on it is offered only to workers that have it."""
    misfits: tuple[str, ...] = ()
    """The versions of its step that did not fit the node."""
    version: str | None = None
    """The version of its step that it was passed on to."""

    # Decisions, loops and compensators.
    chosen: str | None = None
    """For a decision: the target that it chose."""
    item_count: int | None = field(default=None, name="length")
    """For a loop: how many iterations it has, if that is known from the start."""
    items_digest: str | None = None
    keyed_by_file: bool = False
    """For a `forEach` that names no key: each item holds a file, which gives it one."""
    last_successes: dict[str, str] | None = field(default=None, name="last")
    """For a loop: each member's last successful operation."""
    unsuccessful: dict[str, str] | None = field(default=None, name="tried")
    """For a loop: FAILED or CANCELLED, for each member that has had such an operation."""
    shown_state: str | None = field(default=None, name="shown")
    """For a body or compensator: the state that stands for the operations it had elsewhere."""
    compensated_graph: str | None = field(default=None, name="unwinder")
    """For a compensator: the walk that started it, which is a graph's prefix or a member of a wave."""

    # Calls.
    sub_call: SubCall | None = None
    """For a call: its request."""
    failed_as: Literal["declined", "raised"] | None = field(default=None, name="answered")
    """For a call that failed while its step was there to see it: how."""
    made_calls: bool = False
    committed_call: bool = False
    """A call that it made, directly or through another, has had its effect."""
    open_calls: tuple[str, ...] = ()
    """Its calls that have not settled."""
    doubted_call: str | None = None
    """The latest call of this attempt whose effect became unknown."""
    ending: Ending | None = None

    failed_calls: tuple[str, ...] = ()
    """The calls that this attempt has seen fail, with no effect since."""
    failure_stands: bool = False
    """For a call: its caller went on to have an effect after it failed, so it is not made again."""

    # Approvals, limits and charges.
    asking: Asking | None = None
    """For an approval that waits for its answer."""
    in_batch: bool = False
    """It has permits and a batched claim, so it may be running although it is ready."""
    usage: dict[str, int] | None = None
    """What this attempt and its calls have charged, in the units of its weighted limits."""
    cut_short: str | None = None
    """Why this attempt was refused a call that a later one may make. It runs again whatever it reports."""
    reserves_intent: bool = False
    """It counts as its process's at-most-once intent, since it makes such a call and cannot wait to."""

    @property
    def visible_state(self) -> str:
        return self.shown_state or (PENDING if self.state == UNREACHED else self.state)

    @property
    def tally(self) -> str | None:
        """Which of the run's tallies counts it."""
        state = self.state
        if state in SETTLED:
            return None if self.sub_call else "failed" if state == "FAILED" else "done"
        if self.effect and self.effect.held:
            return "held"
        if self.waiting:
            return None if self.waiting in ("children", "calls", "condition") else "waiting"
        return "ready" if state == "READY" else "running" if state == "RUNNING" else "waiting"


class Halt(Record, frozen=True):
    """Why a graph or loop starts nothing more. `item` is an iteration's failure; `outrun`, a lost race."""

    kind: Literal["failed", "item", "timeout", "cancelled", "outrun", "conflict"]
    failure: Failure | None = None
    operation: str | None = None
    by: Given = None
    reason: Given = None
    compensate: Given = False


class Lineage(Record, frozen=True):
    """Where a run comes from."""

    kind: Literal["resume", "fork", "replay"]
    source: str
    family: tuple[str, ...] = ()
    """The earlier runs that share its keys, from the first. Empty for a replay."""
    forked: bool = False
    """Whether it or any of those is a fork."""
    reason: Given = None


class Head(Record, frozen=True):
    """What a run was submitted with. It never changes."""

    workflow: str
    plan: str
    """The key of the stored plan and its documents."""
    identity: str
    """Digest of the plan's fingerprint and the inputs; a repeated submission must match it."""
    first_run: str
    """The run id that idempotency keys are derived from."""
    inputs: dict[str, Raw] = {}
    epoch: int = 0
    by: Given = None
    simulated: bool = False
    lineage: Lineage | None = None
    key_scope: str = ""
    """Digest of the first run's workflow id and inputs. Empty in a family whose keys have none."""
    no_cache: bool | tuple[str, ...] = False
    """The nodes and operations that run whatever the cache holds, or True for all."""
    group: str = ""
    """Whose share of the fleet it uses. Empty if Chordal 0.1.0 began it."""
    earlier_submitters: tuple[str, ...] = ()
    """Who submitted the earlier members of its family."""


class Signal(Record, frozen=True):
    """What was sent with an event that `wait` nodes listen for."""

    outputs: dict[str, Raw]


class RunResult(Record, frozen=True):
    """How a run ended."""

    outcome: str
    outputs: dict[str, Raw] = {}
    failed_items: int = 0


EvidenceState = Literal["finalized", "verified", "removed"]


class Sealed(Record, frozen=True, array_like=True):
    """All that Redis keeps of a sealed run. It is kept for ever, and names would double its size."""

    identity: str
    workflow: str
    outcome: str
    evidence: EvidenceState = "finalized"
    failed_items: int = 0
    by: Given = None
    ended: float | None = None
    refers: bool = False
    """Whether it took anything from another run. Unknown if there is no `ended`."""
    pack: str | None = None
    """The name of the pack that holds it, unless it has an archive of its own."""


def is_repeated_error(code: str, operation: str) -> bool:
    """Whether an error only says that an item, or a part of one, failed with an error that lies inside it."""
    return code == "CH-4110" and is_in_loop(operation)


class Error(Record, frozen=True):
    """One entry in a run's list of errors."""

    operation: str
    node: str
    attempt: int
    failure: Failure


class Conflict(Record, frozen=True):
    """A receipt that arrived after its effect had been settled another way."""

    run: str
    operation: str
    attempt: int
    key: str
    holder: str
    outputs: dict[str, Raw] | None = None
    acknowledged: str | None = None
    """Who took it off the operators' queue, and why."""
