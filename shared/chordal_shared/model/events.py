"""The events of a run's log: a class for each kind, and the one encoder and decoder of a log entry.

Every write that changes a run appends one entry to its log:

    [milliseconds, actor, Celery task id, [[operation, name, attempt, detail], ...]]

The operation is empty for an event of the run itself. The name is a move such as `READY>RUNNING` or
`call-running`, or else the `NAME` of a class below. The detail is that class's fields as a JSON object, in
the order that they are declared and without those that are None. A move with nothing to add has no detail.

Readers get each event as an `EventLine`, whose `decode` gives its class. Logs outlive the version that wrote
them, so a reader passes over a name or a field that it does not know, and reads a field that is missing, or
of another type, as None.

To add an event:

1. Subclass `Event` directly, above `EVENT_TYPES`, and give it a `NAME` with no `>` or `call-` in it. Call no
   field `attempt`, `time`, `worker`, `task`, `node` or `operation`: a trace uses those names. Type a user's
   value as `Raw` and text that may quote one as `FreeText`: sealing then keeps the value, and erasing
   removes both.
2. Record it in a rule: `tx.record(operation, YourEvent(...), attempt)`.
3. Describe it in `docs/reference/bundle-format.md`. Traces and bundles show it already, and so does the
   run's page if it has an attempt.
4. If it is an operator's action, list it in `chordal.history.audit` too.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar, get_args

import msgspec
from msgspec import Raw

from chordal_shared.errors import QUOTES_VALUES, Failure, FreeText

Given: TypeAlias = Any
"""What a client gave for the record. It is checked before it is written, but ledger 1 may hold any JSON."""


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """What an event says beside its operation and its attempt."""

    NAME: ClassVar[str]


class MoveEvent(Event):
    """An operation changed its state. The event's name says from which to which."""

    seconds: float | None = None
    """How long the step itself ran."""
    routed: str | None = None
    """The node that a decision chose."""
    error: Failure | None = None
    excused: str | None = None
    """Why the attempt does not count against `maxAttempts`."""
    interrupted: str | None = None
    """The slot that was still running the step when it was cancelled."""
    delay: float | None = None
    """Seconds until the next attempt."""


# The run's own course.


class SubmittedEvent(Event):
    """The run was submitted. It is the first event of every log."""

    NAME = "submitted"
    by: Given = None


class LineageEvent(Event):
    """The run is a `resume`, `fork` or `replay` of the run `source`."""

    NAME = "lineage"
    kind: str
    source: str
    reason: Given = None


class HaltedEvent(Event):
    """The run, a loop or a subworkflow starts nothing more. `by` is the operation that caused it."""

    NAME = "halted"
    kind: str
    by: str | None = None


class AbandonedEvent(Event):
    """The rules cannot go on with the run, and will end it."""

    NAME = "abandoned"
    error: Failure


class EndedEvent(Event):
    """The run has its outcome."""

    NAME = "ended"
    outcome: str


# Attempts.


class OfferedEvent(Event):
    """An offer was published. A batch is recorded on its first operation, with its size."""

    NAME = "offered"
    offer: str
    queue: str
    batch: int | None = msgspec.field(default=None, name="slice")
    chord: str | None = None


class LogEvent(Event):
    """What an attempt or a probe printed and logged."""

    NAME = "log"
    text: FreeText


class LostEvent(Event):
    """The slot that held the operation was lost. `started` is `perhaps` if it may not have begun the step."""

    NAME = "lost"
    slot: str
    started: str | None = None


class LateEvent(Event):
    """An attempt reported after it had been given up."""

    NAME = "late"
    ending: str
    slot: str | None = None
    error: Failure | None = None
    outputs: dict[str, Raw] | None = None


class ReusedEvent(Event):
    """The result was made in the run `source`. `kind` is `resume`, `fork`, `cache` or `replay`."""

    NAME = "reused"
    kind: str
    source: str | None = None


class WarningEvent(Event):
    """A simulation went on where a real run would have failed."""

    NAME = "warning"
    message: FreeText


class ChargedEvent(Event):
    """What an attempt, a call or a probe charged, as a decimal for each unit."""

    NAME = "charged"
    amounts: dict[str, str]


# Effects.


class UnknownEvent(Event):
    """An attempt may or may not have had its effect."""

    NAME = "unknown"
    error: Failure | None = None
    why: FreeText | None = None


class VerdictEvent(Event):
    """What a probe found. `final` is true if an absent effect can no longer land, and is otherwise None."""

    NAME = "verdict"
    verdict: str
    final: bool | None = None
    detail: Annotated[Any, QUOTES_VALUES] = None


class HeldEvent(Event):
    """An effect waits for a person."""

    NAME = "held"
    why: FreeText


class SettledEvent(Event):
    """An effect is no longer in doubt. `by` is `probe`, a person, or whatever else showed its status."""

    NAME = "settled"
    status: str
    by: Given = None


class ConflictEvent(Event):
    """A second receipt arrived for the idempotency key."""

    NAME = "conflict"
    key: str
    slot: str


# Approvals.


class AskedEvent(Event):
    """An approval was put to these people, or to anybody. `deadline` is in seconds since 1970."""

    NAME = "asked"
    approvers: Sequence[str] | None = None
    deadline: float | None = None


class EscalatedEvent(Event):
    """An approval was still open after one of its delays, and these people may now answer it too."""

    NAME = "escalated"
    approvers: Sequence[str] | None = None


# What people did.


class BudgetEvent(Event):
    """Somebody changed the run's budget to this."""

    NAME = "budget"
    budget: dict[str, str]
    by: Given = None
    reason: Given = None


class CancelEvent(Event):
    """Somebody cancelled the run. `compensate` is true, or else None."""

    NAME = "cancel"
    by: Given = None
    reason: Given = None
    compensate: Given = None


class PauseEvent(Event):
    """Somebody paused the run."""

    NAME = "pause"
    by: Given = None
    reason: Given = None


class ResumeEvent(Event):
    """Somebody let a paused run go on."""

    NAME = "resume"
    by: Given = None
    reason: Given = None


class SignalEvent(Event):
    """Somebody sent the event `name`, which `wait` nodes listen for."""

    NAME = "signal"
    name: str
    by: Given = None
    outputs: dict[str, Raw] | None = None


class DecisionEvent(Event):
    """Somebody answered a `human` node. `shown` is the digest of the inputs that they saw."""

    NAME = "decision"
    by: Given = None
    shown: str | None = None
    outputs: dict[str, Raw] | None = None


class ResolutionEvent(Event):
    """Somebody said what became of an effect: `committed`, `absent` or `failed`."""

    NAME = "resolution"
    resolution: str
    by: Given = None
    reason: Given = None


class AttestationEvent(Event):
    """Somebody vouched that the slots which could still send a request are gone."""

    NAME = "attestation"
    slots: Sequence[str]
    by: Given = None
    reason: Given = None


class FactsEvent(dict[str, Any]):
    """What an attempt left for the evidence. Steps choose some of its names: `model.facts` reads it."""

    NAME: ClassVar[str] = "facts"

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> "FactsEvent":
        return cls({name: fact for name, fact in facts.items() if fact is not None})


RecordedEvent: TypeAlias = tuple[str, str, int] | tuple[str, str, int, Event | FactsEvent]
"""An event on its way into the log: operation, name, attempt and detail. A tuple is the cheapest to make."""


E = TypeVar("E", bound=msgspec.Struct)
EVENT_TYPES = {kind.NAME: kind for kind in Event.__subclasses__() if kind is not MoveEvent}
_NO_DETAIL = Raw()  # One object, since a default is left out of the JSON only if it is the same one.


class EventLine(msgspec.Struct, omit_defaults=True, gc=False):
    """An event as readers get it, and as a bundle keeps it. Its detail stays JSON text until it is needed."""

    write: int
    """The number of its log entry, from 0."""
    time: int
    """In milliseconds since 1970, by Redis's clock."""
    worker: str
    task: str | None
    operation: str
    event: str
    attempt: int
    detail: Raw = _NO_DETAIL

    @property
    def is_move(self) -> bool:
        return ">" in self.event or self.event.startswith("call-")

    @property
    def details(self) -> dict[str, Any]:
        """The detail as plain JSON, to show or to copy."""
        return msgspec.json.decode(self.detail, type=dict) if self.detail else {}

    def decode(self, kind: type[E]) -> E:
        """Returns the detail as `kind`, which must be the class that the event's name stands for."""
        try:
            event: E = _decoder(kind).decode(self.detail or b"{}")
        except msgspec.ValidationError:
            return _decode_what_fits(kind, self.detail)
        return event


class _StoredEvent(msgspec.Struct, array_like=True, gc=False):
    operation: str
    name: str
    attempt: int
    detail: Raw = _NO_DETAIL


_encode = msgspec.json.Encoder().encode
_decode_entry = msgspec.json.Decoder(tuple[int, Given, str | None, list[_StoredEvent]]).decode
_decoder = cache(msgspec.json.Decoder)


def encode_entry(actor: str, task: str | None, events: Sequence[RecordedEvent]) -> str:
    """Returns a log entry without its opening `[time,`, which Redis adds when it applies the write."""
    return _encode((actor, task, events))[1:].decode()


def decode_entries(entries: Iterable[tuple[int, str | bytes]]) -> list[EventLine]:
    """Returns the events of log entries, each of which is given with its number."""
    return [
        EventLine(write, time, str(actor), task, one.operation, one.name, one.attempt, one.detail)
        for write, entry in entries
        for time, actor, task, events in (_decode_entry(entry),)
        for one in events
    ]


def _decode_what_fits(kind: type[E], text: Raw) -> E:
    parts: dict[str, Raw] = {}
    with suppress(msgspec.DecodeError):
        parts = msgspec.json.decode(text, type=dict[str, Raw])
    found: dict[str, Any] = {}
    for field in msgspec.structs.fields(kind):
        part = parts.get(field.encode_name)
        found[field.name] = None if field.required else field.default
        if part and Failure in (field.type, *get_args(field.type)):
            found[field.name] = _decode_what_fits(Failure, part)
        elif part:
            with suppress(msgspec.ValidationError):
                found[field.name] = msgspec.json.decode(part, type=field.type)
    return kind(**found)
