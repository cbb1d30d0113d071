"""The transaction: what one application of the rules has read, and all that it wants written.

A rule is a function that takes a `Transaction`. It changes nothing else, and learns of the world only
through the transaction's snapshot. So the same rules serve a fleet, a simulation and a dry run.

No lock is taken. The snapshot is what this process last saw of the run, and may be out of date. The engine
sends the fields that a rule read together with its writes, and Redis applies all of the writes, or none if
one of those fields has changed. The engine then refreshes the snapshot and applies the rule again, to a new
transaction. A rule may therefore run many times for one commit, and may see a state that no longer holds.

A read's name says whether the commit checks it:

    read, read_field, has_none_of, edit, create...   checked: the write fails if the field has changed
    peek, peek_settled, peek_count, peek_items...    not checked: for what cannot change, or is only a hint
    guess                                            as last seen; the rule requires what it depends on

Every checked read is a chance of conflict, and branches that end together would all conflict over their
join. So a rule never reads and rewrites a count that branches share. `arrive` has Redis add to the count, and
Redis records the task that follows once the count is high enough. `append` adds to a list in the same way.

A rule never calls the next along the graph, so nothing recurses and no write grows with the run. It leaves
a deferred task, which `runner` does:

    do_in_this_write     atomic with this rule if there is room, and otherwise in a later write
    do_in_later_write    in a write of its own, which sees all that was committed up to this one
    set_timer            in a write of its own, after a delay, unless `cancel_timer` comes first

A task that is put off is recorded in the same write as its cause, so a crash cannot lose it. The run may
have moved on by the time that it is done, so a timer names the fence or attempt that it was set for.
"""

from collections import Counter, deque
from collections.abc import Callable, Mapping, MutableSet, Sequence
from decimal import Decimal
from functools import cache
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Raw

from chordal.rules.graph_index import OperationRef, Program
from chordal_shared import identities
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.cache_hits import CacheFinder
from chordal_shared.model.deferred import DeferredTask
from chordal_shared.model.events import Event, FactsEvent, MoveEvent, RecordedEvent
from chordal_shared.model.fields import SHARED_MARK, item_field
from chordal_shared.model.lifecycle import MOVE_NAMES, RUNNING, SETTLED
from chordal_shared.model.permits import AllowanceChange
from chordal_shared.model.records import BLOB_MARK, Conflict, Head, Operation, blob_digest
from chordal_shared.settings import Settings

T = TypeVar("T")

INLINE_BYTES = 8 * 1024
_MOST_KEPT_FROM_A_PEEK = 64

_decode_operation = msgspec.json.Decoder(Operation).decode
_decode_value = msgspec.json.Decoder().decode
_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


class Snapshot(Protocol):
    """A run as last seen. It may be out of date, which the commit finds out.

    `texts` has each known field's text, empty if it is absent; `records` has those already decoded.
    `chordal_shared.model.fields` lists the fields, some of which belong to the fleet.
    """

    id: str
    epoch: int
    settings: Settings
    texts: dict[str, str]
    records: dict[str, Any]
    cache: CacheFinder | None

    @property
    def head(self) -> Head: ...
    @property
    def program(self) -> Program: ...
    @property
    def refusal(self) -> Fault | None: ...
    def fetch(self, fields: Sequence[str]) -> list[str]: ...
    def refresh(self, fields: Sequence[str]) -> None: ...
    def blob(self, digest: str) -> bytes: ...
    def remember(self, key: str, compute: Callable[[], T]) -> T: ...
    def now(self) -> float: ...
    def clock_began(self) -> float:
        """When the primary last changed, or zero. An earlier time may have been read from another clock."""

    def gone_at(self, slot: str) -> float | None: ...
    def seen_alive(self, slot: str) -> bool: ...
    def has_assignments(self) -> bool: ...
    def versions(self, queue: str, step: str) -> dict[str, str]: ...


class Arrival(msgspec.Struct, gc=False):
    """An addition to a shared count, and the task that follows once the count reaches `threshold`."""

    task: DeferredTask | None = None
    amount: int = 0
    threshold: int = 0


class Outbox(msgspec.Struct):
    """What a transaction wants beside its records. Most want none of it, so it is made on demand."""

    timers: dict[str, float | None] = {}
    """A task's text to its delay, or to None to cancel the timer."""
    later_tasks: list[tuple[str, DeferredTask]] = []
    appends: list[tuple[str, object]] = []
    indexes: dict[tuple[str, str], bool] = {}
    suspects: list[str] = []
    conflicts: list[Conflict] = []
    metrics: Counter[str] = msgspec.field(default_factory=Counter)
    notices: list[tuple[str, str]] = []
    ended: bool = False
    allowances: dict[str, AllowanceChange] = {}
    charges: dict[str, Decimal] = {}
    most_spent: dict[str, Decimal] = {}
    """What the run's sum of each unit must be below, before these charges."""
    guessed: set[str] = set()


class Transaction(msgspec.Struct, eq=False):
    """Collects the reads and writes of the rules for one commit."""

    run: Snapshot
    chorded: str | None = None
    """The count whose task is left to the body of a chord."""
    failed_parts: Sequence[tuple[tuple[Any, ...], Failure]] = ()
    """The parts that raised when this transaction was last tried."""
    blobs_tried: Mapping[str, Fault | None] = {}
    """The large values that the engine met then, with the fault of any that it refused."""

    reads: dict[str, str] = {}
    """The text that each checked field must still have at the commit."""
    writes: dict[str, Any] = {}
    tallies_before: dict[str, str | None] = {}
    pending: deque[DeferredTask] = msgspec.field(default_factory=deque)
    events: list[RecordedEvent] = []
    arrivals: dict[str, Arrival] = {}
    ready: list[tuple[OperationRef, Operation]] = []
    seconds: dict[str, float] = {}
    """How long each reported step ran, until `move` logs it."""
    blobs: dict[str, bytes] = {}
    """The large values that its records refer to, by digest. The engine stores them before it commits."""
    work: int = 0
    """Roughly how many operations it has touched."""
    claimed_bytes: int = 0
    """The size of the inputs that its claims have copied."""
    last_delivery: tuple[object, dict[str | None, Raw | None]] | None = None
    """For `rules.inputs`: what the edges into a loop's body brought to the last iteration that asked."""
    added_operations: int = 0
    is_partial: bool = False
    """Whether this is one batch of a larger piece of work."""
    touches_shared: bool = False
    used_outbox: Outbox | None = None
    part: tuple[Any, ...] | None = None
    """The deferred task or the claim that is being worked on, which is blamed if an error is raised."""
    _absent: MutableSet[tuple[str, ...]] = set()

    def enter(self, *part: Any) -> Failure | None:
        """Begins a part, and returns its failure if it is known to raise. `leave` ends it."""
        self.part = part
        if not self.failed_parts:
            return None
        return next((failure for failed, failure in self.failed_parts if failed == part), None)

    def leave(self) -> None:
        self.part = None

    @property
    def outbox(self) -> Outbox:
        if self.used_outbox is None:
            self.used_outbox = Outbox()
        return self.used_outbox

    def locate(self, operation: str) -> OperationRef:
        return self.run.program.locate(operation)

    def read_field(self, field: str, kind: type[T]) -> T | None:
        """A checked read. A field of the run that the snapshot lacks is taken to be absent, with no fetch."""
        if field in self.writes:
            written: T | None = self.writes[field]
            return written
        run = self.run
        if field not in self.reads:
            if field[0] == SHARED_MARK:
                run.refresh((field,))
                self.touches_shared = True
            self.reads[field] = run.texts.get(field, "")
        text = run.texts.get(field)
        return run.records.get(field) or self._decoded(field, text, kind) if text else None

    def has_none_of(self, fields: tuple[str, ...]) -> bool:
        """Whether all these fields of the run are absent, which is a checked read if they are."""
        if fields not in self._absent:
            for field in fields:
                if field in self.writes or self.run.texts.get(field):
                    return False
                self.reads.setdefault(field, "")
            self._absent.add(fields)
        return True

    def peek(self, field: str, kind: type[T]) -> T | None:
        """An unchecked read, for what never changes once written or is only a hint."""
        if field in self.writes:
            written: T | None = self.writes[field]
            return written
        run = self.run
        known: T | None = run.records.get(field)
        if known is not None:
            return known
        if not run.texts.get(field):
            run.refresh((field,))
        return self._decoded(field, text, kind) if (text := run.texts[field]) else None

    def guess(self, field: str, kind: type[T]) -> T | None:
        """A field that Redis changes, as last seen. It is fetched only if the write turns out `Misjudged`."""
        self.outbox.guessed.add(field)
        text = self.run.texts.get(field)
        return self._decoded(field, text, kind) if text else None

    def set(self, field: str, value: object) -> None:
        """Writes a field. None removes it."""
        self.writes[field] = value
        self._absent.clear()
        self.touches_shared = self.touches_shared or field[0] == SHARED_MARK

    def read(self, operation: str) -> Operation | None:
        """A checked read of an operation's record, which the caller must not change."""
        op: Operation | None = self.writes.get(operation)
        if op is None:
            run = self.run
            if operation not in run.texts:
                run.refresh((operation,))
            self.reads.setdefault(operation, text := run.texts[operation])
            if text and (op := run.records.get(operation)) is None:
                op = run.records[operation] = _decode_operation(text)
        return op

    def edit(self, operation: str) -> Operation:
        """A checked read of an operation's record, as a copy that is written at the commit."""
        op: Operation | None = self.writes.get(operation)
        if op is None:
            current = self.read(operation)
            if current is None:
                raise LookupError(f"run {self.run.id!r} has no operation {operation!r}")
            op = self.writes[operation] = current.__copy__()  # type: ignore[attr-defined]
            self.tallies_before[operation] = current.tally
            self.work += 1
        return op

    def create(self, operation: str) -> Operation:
        """A new record for an operation. The commit checks that it has none yet."""
        op = self.writes[operation] = Operation()
        self.reads[operation] = ""
        self.tallies_before[operation] = None
        self.work += 1
        return op

    def peek_all_settled(self, operations: Sequence[str]) -> list[Operation | None]:
        """Each operation's record if it is settled by now. That cannot be undone, so it is not checked.

        A record that says SUCCEEDED may have become COMPENSATED. Use `read` where that matters.
        """
        run, writes = self.run, self.writes
        found: list[Operation | None] = []
        unseen: dict[int, str] = {}
        for operation in operations:
            op = self._settled(operation) if operation in run.texts or operation in writes else None
            if op is None and operation not in writes:
                unseen[len(found)] = operation
            found.append(op)
        if unseen:
            keeps = len(unseen) <= _MOST_KEPT_FROM_A_PEEK
            for (place, operation), text in zip(unseen.items(), run.fetch([*unseen.values()]), strict=True):
                if text and (op := _decode_operation(text)).state in SETTLED:
                    found[place] = op
                    if keeps and operation not in self.reads:
                        run.texts[operation], run.records[operation] = text, op
        return found

    def peek_settled(self, operation: str) -> Operation | None:
        op: Operation | None = self.writes.get(operation) or self.run.records.get(operation)
        return op if op is not None and op.state in SETTLED else self.peek_all_settled((operation,))[0]

    def peek_items(self, list_field: str, start: int, stop: int) -> list[str]:
        """The items of a list of strings, from `start` up to but not including `stop`, counted from 0."""
        fields = [item_field(list_field, position + 1) for position in range(start, stop)]
        self.preload(fields)
        return [self.peek(field, str) or "" for field in fields]

    def preload(self, fields: Sequence[str]) -> None:
        """Fetches in one go what the rule is about to read one by one."""
        self.run.refresh([field for field in fields if field not in self.reads])

    def read_fields(self, fields: Sequence[str]) -> None:
        """Reads several of the fleet's fields in one go, as `read_field` would one by one."""
        self.preload(fields)
        self.touches_shared = True
        for field in fields:
            self.reads.setdefault(field, self.run.texts[field])

    def move(self, ref: OperationRef, op: Operation, state: str, detail: MoveEvent | None = None) -> None:
        """Changes the operation's state, and records that in the run's log."""
        # A sub-call is no node: it may be sent again after it has failed.
        name = f"call-{state.lower()}" if op.sub_call else MOVE_NAMES[op.state, state]
        if self.seconds and op.state == RUNNING and (seconds := self.seconds.pop(ref.id, None)) is not None:
            detail = detail or MoveEvent()
            detail.seconds = seconds
        op.state = state
        self.events.append((ref.id, name, op.attempt, detail) if detail else (ref.id, name, op.attempt))

    def record(self, operation: str, event: Event | FactsEvent, attempt: int = 0) -> None:
        """Adds an event to the run's log. `operation` is empty for the run itself."""
        self.events.append((operation, event.NAME, attempt, event))

    def offer(self, ref: OperationRef, op: Operation) -> None:
        """Offers the operation to the workers, once the write has committed."""
        self.ready.append((ref, op))

    def do_in_this_write(self, task: DeferredTask) -> None:
        """Does the task before this write commits. If the write is full by then, it goes to a later one."""
        self.pending.append(task)

    def do_in_later_write(self, task: DeferredTask, run: str | None = None) -> None:
        """Does the task in a write of its own, which sees this one and all that came before it."""
        self.outbox.later_tasks.append((self.run.id if run is None else run, task))

    def set_timer(self, seconds: float, task: DeferredTask, run: str | None = None) -> None:
        """Does the task after a delay. A timer that is already set for an equal task is moved."""
        self.outbox.timers[task.text(self.run.id if run is None else run)] = seconds

    def cancel_timer(self, task: DeferredTask, run: str | None = None) -> None:
        self.outbox.timers[task.text(self.run.id if run is None else run)] = None

    def arrive(self, counter: str, threshold: int, total: int, task: DeferredTask) -> None:
        """Adds one to a shared count that cannot pass `total`. The task follows once it is at `threshold`."""
        arrival = self.arrivals.get(counter)
        if arrival is None:
            arrival = self.arrivals[counter] = Arrival(task)
        arrival.amount += 1
        if int(self.run.texts.get(counter) or 0) + arrival.amount == total and counter != self.chorded:
            # Counts only rise, so this is the last arrival, whatever has happened since they were seen.
            arrival.threshold = 0
            self.pending.append(task)
        elif not 0 < arrival.threshold <= threshold:
            arrival.threshold = threshold

    def add(self, counter: str, amount: int) -> None:
        """Changes a shared count that nothing waits for."""
        self.arrivals.setdefault(counter, Arrival()).amount += amount

    def peek_count(self, counter: str, at_most: int | None = None) -> int:
        """A shared count, or a list's length, as it is now."""
        if at_most is None or self._known_count(counter) < at_most:
            self.run.refresh((counter,))
        return self._known_count(counter)

    def append(self, list_field: str, item: object) -> None:
        """Adds an item to a list, without conflict. It can be read from the next write on."""
        self.outbox.appends.append((list_field, item))

    def index(self, name: str, operation: str, *, present: bool) -> None:
        """Lists the operation in one of the fleet's indexes, such as the inbox, or takes it out."""
        self.outbox.indexes[name, operation] = present

    def store(self, text: bytes) -> Raw:
        """A value as a record holds it: in place, or by digest. Raises `Fault` if it cannot be stored."""
        if len(text) <= INLINE_BYTES and not text.startswith(BLOB_MARK):
            return Raw(text)
        digest = identities.digest(text)
        if fault := self.blobs_tried.get(digest):
            raise fault
        self.blobs[digest] = text
        return Raw(msgspec.json.encode({"$blob": digest}))

    def text(self, stored: Raw) -> bytes:
        """The JSON text of a stored value."""
        if not (text := bytes(stored)).startswith(BLOB_MARK) or (digest := blob_digest(stored)) is None:
            return text
        return self.blobs.get(digest) or self.run.blob(digest)

    def value(self, stored: Raw) -> Any:
        """A stored value, decoded. Large ones are shared between callers, who must not change them."""
        value = _decode_value(stored)
        if type(value) is not dict or (digest := blob_digest(stored)) is None:
            return value
        return self.run.remember(digest, lambda: _decode_value(self.text(stored)))

    def _known_count(self, counter: str) -> int:
        arrival = self.arrivals.get(counter)
        return int(self.run.texts.get(counter) or 0) + (arrival.amount if arrival else 0)

    def _settled(self, operation: str) -> Operation | None:
        op: Operation | None = self.writes.get(operation)
        if op is None and (text := self.run.texts.get(operation)):
            op = self.run.records.get(operation) or self._decoded(operation, text, Operation)
        return op if op is not None and op.state in SETTLED else None

    def _decoded(self, field: str, text: str, kind: type[T]) -> T:
        record: T | None = self.run.records.get(field)
        if record is None:
            record = self.run.records[field] = _decoder(kind).decode(text)
        return record
