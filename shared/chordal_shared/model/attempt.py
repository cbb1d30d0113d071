"""What the rules hand to a worker for one attempt, and what the worker hands back."""

from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

import msgspec

from chordal_shared.errors import Failure
from chordal_shared.model.operation_id import iteration_of
from chordal_shared.model.plan import Graph, Node


class Contract(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """What a step promises about its effect. It is recorded with the intent; recovery reads the record."""

    idempotent: bool = True
    dedup_window: float | None = None
    probe: bool = False
    fences: bool = False
    settle: float | None = None
    patience: float = 300.0
    transactional: bool = False
    """The effect and its receipt share a transaction."""

    @cached_property
    def guarded(self) -> bool:
        """Whether an unknown effect must be reconciled before anything is sent again."""
        return not self.idempotent or self.probe or self.dedup_window is not None

    @property
    def repeatable(self) -> bool:
        """Whether a repeat is harmless at any time. A window, `settle` or `fences` says that it is not."""
        return self.idempotent and self.dedup_window is None and self.settle is None and not self.fences

    @property
    def guarantee(self) -> str:
        if self.transactional:
            return "exactly-once"
        if self.probe:
            return "reconciled"
        if self.dedup_window is not None:
            return "idempotent-within-window"
        return "at-least-once" if self.idempotent else "at-most-once"

    def under(self, node: Node) -> "Contract":
        """The stricter of this contract and the document."""
        if node.idempotent or not self.idempotent:
            return self
        return msgspec.structs.replace(self, idempotent=False)


class Invocation(msgspec.Struct, gc=False):
    """One attempt to make, or to ask the probe about. `inputs` are JSON values."""

    run_id: str
    operation: str
    node: Node
    graph: Graph
    attempt: int
    fence: int
    key_seed: str
    """What the idempotency key is derived from; see `identities.idempotency_key`."""
    inputs: dict[str, Any]
    contract: Contract
    probing: bool = False
    reached_commit: bool = True
    """For a probe: False if no attempt in doubt called `about_to_commit`, and none still can."""
    no_cache: bool = False
    """The step runs whatever the cache holds, and its result replaces the entry."""
    shares_key: bool = False
    """For a `ctx.call`: its caller has already made another request under this name, and so this key."""
    is_flat: bool = False
    """True only if no input is a list or a map, so that none can be a file."""

    @property
    def iteration(self) -> tuple[int | str, ...]:
        """The index, or the key as text, of each iteration round it."""
        return iteration_of(self.operation)


AttemptEnding = Literal[
    "returned",  # The effect is committed, and `outputs` are good.
    "unusable",  # The effect is committed, but its result cannot be used.
    "declined",  # Nothing was done: StepError, or a check failed before the step.
    "raised",  # The effect is unknown.
    "interrupted",  # Stopped by its timeout or a cancellation. The effect is unknown.
]
Verdict = Literal["committed", "absent", "conflicting", "indeterminate"]


class Report(msgspec.Struct, gc=False):
    """How a call ended, with credentials already removed. `outputs` holds each value as JSON text.

    A probe that fails gives `indeterminate`. A verdict's detail is in `facts["detail"]`.
    """

    ending: AttemptEnding | Verdict
    outputs: dict[str, bytes] | None = None
    failure: Failure | None = None
    log: str = ""
    facts: dict[str, Any] | None = None
    """For the evidence: the answering model, artifact digests, an effect's target."""
    seconds: float = 0.0
    keyed: bool = False
    """Whether a step with no guarded effect asked for its idempotency key."""
    cached_by: str | None = None
    """The run whose result this is, if it came from the cache and the step was not called."""
    charges: dict[str, Decimal] | None = None
