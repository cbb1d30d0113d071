"""An attempt that a slot has started, and the calls that are open under it."""

import math

import msgspec

from chordal.engine.assignment import Assignment
from chordal.rules.attempts.claims import Claim

_PROBE_SECONDS = (5.0, 60.0)
"""The least and the most time that a probe is given, whatever its `patience`."""


class RunningAttempt(msgspec.Struct, eq=False):
    """A step, a probe or a call that has started. As an instruction: perform it, and report its end.

    Times are on the executor's clock. A call goes by the deadline and the cancellation of its `step`.
    """

    claim: Claim
    assignment: Assignment
    started: float
    deadline: float = math.inf
    caller: "RunningAttempt | None" = None
    open_calls: "tuple[RunningAttempt, ...]" = ()
    cancelled: bool = False
    has_report: bool = False
    """Its driver sets this at once, as the event that ends it may have to wait for Redis."""
    ended: bool = False
    checked: float = 0.0
    """For how long it had run when its run was last asked whether it still wants it."""

    @property
    def step(self) -> "RunningAttempt":
        return self.caller.step if self.caller else self

    @property
    def chain(self) -> list[Claim]:
        """The claims from its step down to its own."""
        return [*self.caller.chain, self.claim] if self.caller else [self.claim]

    @property
    def may_interrupt(self) -> bool:
        """Whether it still runs, and it and each call that is open under it can safely be stopped."""
        invocation = self.claim.invocation
        is_safe = invocation.probing or invocation.contract.idempotent
        return is_safe and not self.has_report and all(call.may_interrupt for call in self.open_calls)


def time_allowed(claim: Claim) -> float:
    if claim.invocation.probing:
        least, most = _PROBE_SECONDS
        return min(max(claim.invocation.contract.patience, least), most)
    return timeout.seconds if (timeout := claim.ref.node.timeout) else math.inf
