"""The record of an external effect, and the table of how it may change.

An effect is what a step does to a remote system, such as a payment. A step is *guarded* if it is not
idempotent, or has a probe or a dedup window. Before a guarded step is called, the ledger records its intent.
From then on the effect is always in one of the states below, and changes only by a row of `TRANSITIONS`.

The promise that no effect is repeated can be read off the table:

- The rules start a new attempt only after ABSENT, and only four events lead there. Each is the word of
  somebody who can know: the attempt itself, a probe that has grounds, the step's author, or a person.
- Silence (NO_ANSWER) leads only to UNKNOWN. There the one thing that may be sent again is a RESEND, which
  the remote system has promised to ignore if it has seen the key.
- Whatever cannot be found out ends in HELD, where it waits for a person.

`rules.effects` decides which event has happened, and what to do next. The diagram in the manual is drawn
from this table by `tests/docs/test_effect_diagram.py`.
"""

from enum import Enum
from typing import Any, Literal

import msgspec

from chordal_shared.errors import Failure, FreeText
from chordal_shared.model.attempt import Contract


class EffectState(Enum):
    """Where an effect stands. Each value says what is known."""

    INTENDED = "the request may be on its way"
    UNKNOWN = "nobody knows, and a probe or a resend is finding out"
    HELD = "nobody knows, and a person has been asked"
    UNUSABLE = "it happened, and a person must supply its result"
    COMMITTED = "it happened"
    ABSENT = "it did not happen, so the step may run again"
    GIVEN_UP = "nobody knows, and nothing more is sent"


class EffectEvent(Enum):
    """What can be learnt of an effect, or done about it. These are not the events of a run's log."""

    RETURNED = "the step returns"
    DECLINED = "the only request is declined with StepError"
    CALL_FAILED = "the step lets a call's StepError through, and has no probe or dedup window"
    BAD_RESULT = "the result cannot be used"
    NO_ANSWER = "crash, timeout, exception or restore"
    RESEND = "resend within the dedup window"
    FOUND = "the probe says Committed"
    PROVEN_ABSENT = "the probe says Absent, with grounds"
    HARMLESS = "the probe says Absent, and a repeat is harmless"
    CANNOT_TELL = "no probe, a conflict, or patience is over"
    ATTESTED = "a person attests that the worker is gone"
    RESOLVED_COMMITTED = "resolve --committed"
    RESOLVED_ABSENT = "resolve --absent"
    RESOLVED_FAILED = "resolve --failed, which fails the step"


_State, _Event = EffectState, EffectEvent

_IN_DOUBT = {
    _Event.RETURNED: _State.COMMITTED,
    _Event.FOUND: _State.COMMITTED,
    _Event.RESOLVED_COMMITTED: _State.COMMITTED,
    _Event.DECLINED: _State.ABSENT,
    _Event.PROVEN_ABSENT: _State.ABSENT,
    _Event.HARMLESS: _State.ABSENT,
    _Event.RESOLVED_ABSENT: _State.ABSENT,
    _Event.RESOLVED_FAILED: _State.GIVEN_UP,
    _Event.BAD_RESULT: _State.UNUSABLE,
    _Event.CANNOT_TELL: _State.HELD,
    _Event.RESEND: _State.UNKNOWN,
    _Event.ATTESTED: _State.UNKNOWN,
}

TRANSITIONS: dict[EffectState, dict[EffectEvent, EffectState]] = {
    _State.INTENDED: {
        _Event.RETURNED: _State.COMMITTED,
        _Event.DECLINED: _State.ABSENT,
        _Event.CALL_FAILED: _State.GIVEN_UP,
        _Event.BAD_RESULT: _State.UNUSABLE,
        _Event.NO_ANSWER: _State.UNKNOWN,
    },
    _State.UNKNOWN: {**_IN_DOUBT, _Event.NO_ANSWER: _State.UNKNOWN},
    # A hold can end by itself: a late receipt is still taken, and a probe that ran out of patience goes on
    # asking. One that said Conflicting does not.
    _State.HELD: {**_IN_DOUBT, _Event.NO_ANSWER: _State.HELD},
    _State.UNUSABLE: {
        _Event.RETURNED: _State.COMMITTED,
        _Event.FOUND: _State.COMMITTED,
        _Event.RESOLVED_COMMITTED: _State.COMMITTED,
        _Event.RESOLVED_FAILED: _State.COMMITTED,  # The step fails, but its effect is known to exist.
        _Event.CANNOT_TELL: _State.UNUSABLE,
    },
    _State.COMMITTED: {},
    _State.ABSENT: {},
    _State.GIVEN_UP: {},
}

Status = Literal["intended", "unknown", "committed", "absent", "failed"]
_STORED_AS: dict[EffectState, Status] = {
    _State.INTENDED: "intended",
    _State.UNKNOWN: "unknown",
    _State.HELD: "unknown",
    _State.UNUSABLE: "committed",
    _State.COMMITTED: "committed",
    _State.ABSENT: "absent",
    _State.GIVEN_UP: "failed",
}
_STATES = {
    status: state for state, status in _STORED_AS.items() if state not in (_State.HELD, _State.UNUSABLE)
}


class Effect(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The intent of a guarded attempt, and what has been learnt about it since."""

    contract: Contract
    status: Status = "intended"
    """How `state` is stored, together with `held` and `since`."""
    attempt: int = 0
    """The latest attempt in doubt, or the one that a settlement names."""
    target: FreeText | None = None
    """What the step acts on, for the person who may have to look it up."""
    first_sent: float | None = None
    """When the dedup window began. It is kept for as long as the remote may know the key."""
    declined_at: float | None = None
    """For an absent effect: its `first_sent`. A remote may date a key from a request that it turned down."""
    in_doubt: int = 0
    """How many attempts may have sent the request. Only resends make it more than one."""
    senders: tuple[tuple[int, str], ...] = ()
    """The attempts not known to be over, each with its slot."""
    over_at: float = 0.0
    """When the latest finished sender was over. `settle` counts from here."""
    since: float | None = None
    """When it became unknown. None before that, and once it is settled."""
    cause: Failure | None = None
    """Why the effect is unknown. None if the worker was lost."""
    next: Literal["ask", "resend"] | None = None
    """What the next slot to claim the operation is to do."""
    asks: int = 0
    resends: int = 0
    not_before: float = 0.0
    """Until when the remote has asked not to be sent the request again."""
    grounded: bool = False
    """Whether the grounds for a final Absent held when the current probe started."""
    unproven: bool = False
    """An attempt was taken for absent only because a repeat would do no harm. Its request may yet land."""
    preparing: bool = False
    """No attempt in doubt has said that it is about to commit."""
    attested_at: float = 0.0
    verdicts: tuple[str, ...] = ()
    held: FreeText | None = None
    """Why a person has been asked."""
    settled_by: Any = None
    """Text, except where ledger 1 took another value as a person's name."""

    @property
    def state(self) -> EffectState:
        if self.since is None:
            return _STATES[self.status]
        return _State.UNUSABLE if self.status == "committed" else _State.HELD if self.held else _State.UNKNOWN

    @property
    def is_proven_absent(self) -> bool:
        """Whether no attempt took effect or still can, so that the operation may have a new key."""
        on_trust = self.settled_by == "probe" and self.contract.idempotent and not self.grounded
        return self.status == "absent" and not (self.unproven or on_trust)

    def after(self, event: EffectEvent, **changes: Any) -> "Effect":
        """The record after an event, with these other fields changed. Raises if the table has no such row."""
        state = TRANSITIONS[self.state].get(event)
        if state is None:
            raise ValueError(f"an effect that is {self.state.name} cannot take the event {event.name}")
        status = _STORED_AS[state]
        if TRANSITIONS[state]:
            held = None if state is _State.UNKNOWN else self.held
            return msgspec.structs.replace(self, **{"status": status, "held": held, **changes})
        # A settled effect keeps only what the evidence and a later attempt under its key need.
        if state is _State.ABSENT:
            kept = {"grounded": self.grounded, "unproven": self.unproven, "declined_at": self.first_sent}
            changes = {**kept, **changes}
        elif self.first_sent is not None:
            changes = {"first_sent": self.first_sent, "over_at": self.over_at, **changes}
        return Effect(self.contract, status, self.attempt, self.target, verdicts=self.verdicts, **changes)
