"""The calls that concern one run. Modules that few callers need are imported on first use."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from chordal.client import results
from chordal.client.session import Session
from chordal.client.status import read_progress, require_outcome, status_at_rest, status_of
from chordal.client.watching import POLL_SECONDS, timeout_error
from chordal.engine.arguments import (
    checked_budget,
    checked_flag,
    checked_outputs,
    checked_text,
    optional_reason,
    require_reason,
)
from chordal.engine.documents import Document, Prepared
from chordal.history import audit, conflicts, event_log
from chordal.history.logs import LogFollower, read_logs
from chordal.history.runs import read_run
from chordal.history.status import SUMMARY_FIELDS, Status, Summary, summarize
from chordal.history.view import RunView
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.amounts import Budget
from chordal_shared.durations import checked_timeout
from chordal_shared.errors import NotFound, Refused
from chordal_shared.ledger.write import RunGone, Write
from chordal_shared.model.events import EventLine
from chordal_shared.model.fields import PAUSE, SIGNAL, is_operation
from chordal_shared.model.logs import Log
from chordal_shared.model.operation_id import spelling_hint
from chordal_shared.model.records import Operation
from chordal_shared.values import describe

if TYPE_CHECKING:
    from chordal.authoring.typed.compiled import Compiled
    from chordal.client.evidence import StrPath
    from chordal.client.items import Items
    from chordal.evidence.explain import Explanation
    from chordal.evidence.retention import Collected
    from chordal.evidence.verify import Verification
    from chordal.history.sealed.format import Manifest, Promotion
    from chordal.history.worklists import Iteration
    from chordal.reuse.continuation import Continuation
    from chordal.reuse.forecast import Forecast
    from chordal.rules.actions import Resolution

T = TypeVar("T")
_SURELY_LIVE = 0.01
"""For this long a new run is taken not to be sealed. Waiting for one that is takes `POLL_SECONDS` more."""


class Run:
    """One run, live or sealed. It holds only the id: every call reads the run as it is then."""

    def __init__(
        self, session: Session, run_id: str, types: "Compiled | None" = None, *, is_new: bool = False
    ) -> None:
        self.id, self._types = run_id, types
        self._is_live_until = time.monotonic() + _SURELY_LIVE if is_new else 0.0
        self._session, self._engine = session, session.engine

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def read(self, reader: Callable[[RunView], T]) -> T:
        """Calls the reader on the run's records, wherever they are kept."""
        return read_run(self._engine, self.id, reader)

    def summary(self) -> Summary:
        """The outcome and the counts, at a cost that does not grow with the run."""
        return read_progress(self._engine, self.id, lambda: self.read(_summary))

    def status(self) -> Status:
        """The outcome, each node's state, the outputs and the errors."""
        status = status_of(self._engine, self.id)
        if status.outcome in ("running", "paused"):
            status.waiting_for = self.waiting_for(status)
        return status

    def waiting_for(self, known: Summary | Status | None = None) -> list[str]:
        """What keeps the run from moving: a worker, a step, a person, an event, a timer or a limit."""
        from chordal.history.waiting import waiting_for

        known = known or self.summary()
        connection = self._engine.ledger.connection
        read = partial(waiting_for, self._engine, self.id, known.progress, paused=known.outcome == "paused")
        try:
            reasons = connection.confirmed(read, only_if=lambda _: False)
        except RunGone:
            return []
        return [f"a replica: {shortage}", *reasons] if (shortage := connection.shortage()) else reasons

    def poll(self) -> Status | None:
        """The status if the run has ended or is held, and otherwise None."""
        return status_at_rest(self._engine, self.id)

    def wait(self, timeout: float | None = None) -> Status:
        """Waits until the run ends or is held. A `TimeoutError` leaves the run going."""
        deadline = (now := time.monotonic()) + checked_timeout(timeout)
        status = None if now < self._is_live_until < deadline else self.poll()
        while status is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise self.timeout_error(timeout)
            status = status_at_rest(self._engine, self.id, min(left, POLL_SECONDS))
        return status

    def result(self, timeout: float | None = None) -> Any:
        """Waits, and gives what the workflow returned. Raises `RunFailed` unless the run succeeded."""
        return self._result_in(self.wait(timeout))

    def _result_in(self, status: Status) -> Any:
        def result() -> Any:
            return results.result_of(
                status, lambda: self._types.returns if self._types else self.read(results.result_type)
            )

        return results.with_files(self._session.files, status.outputs, result)

    def _outputs(self, given: object) -> dict[str, Any]:
        return self._session.files.in_outputs(checked_outputs(given))

    def timeout_error(self, timeout: float | None) -> TimeoutError:
        return timeout_error([self.id], timeout)

    def trace(self) -> list[dict[str, Any]]:
        """Every event of the run, in order."""
        return self.read(lambda view: list(event_log.events(view)))

    def follow(self) -> Iterator[dict[str, Any]]:
        """Yields the trace as it is written, until the run ends or is held."""
        start = 0
        while True:
            is_last = self.summary().is_at_rest
            for line in self.read(partial(_events_from, start)):
                start = line.write + 1
                yield event_log.describe(line)
            if is_last:
                return
            time.sleep(POLL_SECONDS)

    def logs(self, node: str | None = None) -> list[Log]:
        """Returns what each attempt has printed and logged. `node` is a node's id or an operation's."""
        self.require_node(node)
        return [log for log in self.read(read_logs) if node in (None, log.node, log.operation)]

    def follow_logs(self, node: str | None = None) -> Iterator[Log]:
        """Yields each addition to the logs as it is written, until the run ends or is held."""
        self.require_node(node)
        follower = LogFollower()
        while True:
            is_last = self.summary().is_at_rest
            yield from (
                log for log in self.read(follower.additions) if node in (None, log.node, log.operation)
            )
            if is_last:
                return
            time.sleep(POLL_SECONDS)

    def items(self, node: str, *, failed: bool = False) -> "Items":
        """The items of a loop, which is named by its id or its body's. The run may still be going.

        With `failed`, only those that have an error: they failed, or the loop ended without them.
        """
        from chordal.client.items import Items

        name, failed = checked_text(node, "the node"), checked_flag(failed, "`failed`")
        types = self._types or results.defined_types(self.read(lambda view: view.head.workflow))
        typed = partial(results.typed_item, self._session.files, types, name)
        return Items(self._engine, self.id, name, failed, typed)

    def require_node(self, name: str | None) -> None:
        """Raises `NotFound` for a name that fits no node, which as a filter would quietly match nothing."""
        if name is None:
            return
        if (hint := spelling_hint(name)) or not self.read(lambda view: view.program.knows(name)):
            raise NotFound(f"run {self.id!r} has no node or operation {name!r}{hint}")

    def export(
        self, folder: "StrPath", *, sign: "StrPath | None" = None, key_id: str | None = None
    ) -> "Manifest":
        """Writes the finished run's bundle to a new or empty folder. `sign` is a private key's file."""
        from chordal.client.evidence import export_run

        return export_run(self._session, self.id, folder, sign, key_id)

    def verify(self) -> "Verification":
        """Checks the finished run's bundle in the store, and looks for conflicts reported since."""
        from chordal.client.evidence import verify_run

        return verify_run(self._session, self.id)

    def explain(self, subject: str, *, is_output: bool = False) -> "Explanation":
        """Says why a node or an operation ran or did not, or where one of the run's outputs came from."""
        from chordal.evidence.explain import explain

        namespace = self._session.settings.namespace
        return self.read(lambda view: explain(view, subject, namespace, is_output=is_output))

    def promote(
        self, output: str, destination: "StrPath", *, overwrite: bool = False, raw: bool = False
    ) -> "Promotion":
        """Verifies the run, then copies an output or an artifact to a file or URL, atomically."""
        from chordal.client.evidence import promote_output

        return promote_output(self._session, self.id, output, destination, overwrite=overwrite, raw=raw)

    def erase(self, reason: str | None = None, *, dry_run: bool = False) -> "Collected":
        """Replaces the finished run's values with their digests, for good."""
        from chordal.evidence.retention import Collector

        return Collector(self._engine, self._session.by, dry_run=dry_run).erase(self.id, reason)

    def cancel(
        self, reason: str | None = None, *, compensate: bool = False, only_if: str | None = None
    ) -> None:
        """Stops what can be stopped safely, and waits for the rest. Nothing is undone unless asked.

        With `only_if`, it is refused unless that is the run's outcome now.
        """
        from chordal.rules import actions

        reason, compensate = optional_reason(reason), checked_flag(compensate, "`compensate`")
        self._act(lambda tx: actions.cancel(tx, self._session.by, reason, compensate=compensate), only_if)

    def pause(self, reason: str | None = None, *, only_if: str | None = None) -> None:
        """Starts no further step. Those that are running finish. `only_if` is as for `cancel`."""
        from chordal.rules import actions

        self._act(lambda tx: actions.pause(tx, self._session.by, optional_reason(reason)), only_if)

    def set_budget(
        self, budget: Budget | None, reason: str | None = None, *, only_if: Budget | None = None
    ) -> None:
        """Changes what the run may spend in all, of the units given. None removes its budget.

        A run that was paused for its budget goes on if it now has room. With `only_if`, it is refused
        unless that is the run's budget now.
        """
        from chordal.rules import actions

        changes = None if budget is None else checked_budget(budget)
        seen, by = None if only_if is None else checked_budget(only_if), self._session.by
        self._act(lambda tx: actions.set_budget(tx, changes, by, optional_reason(reason), only_if=seen))

    def unpause(self, reason: str | None = None) -> bool:
        """Lets a paused run go on. False if it was not paused."""
        from chordal.rules import actions

        def rule(tx: Transaction) -> bool:
            was_paused = bool(tx.read_field(PAUSE, bool))
            actions.resume(tx, self._session.by, optional_reason(reason))
            return was_paused

        return self._act(rule)

    def resume(
        self,
        reason: str | None = None,
        *,
        run_id: str | None = None,
        rerun: Collection[str] = (),
        no_cache: bool = False,
    ) -> "Run":
        """Returns the run that goes on: this one if it has not ended, and otherwise a new one.

        The new one takes over all that succeeded, but for the nodes in `rerun`, and repeats no effect.
        """
        if run_id is None and not (rerun or no_cache) and self.summary().result is None:
            self.unpause(reason)
            return self
        return self.continuation("resume", rerun=rerun, reason=reason, no_cache=no_cache).start(run_id)

    def fork(
        self,
        document: Document | None = None,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        rerun: Collection[str] = (),
        reason: str | None = None,
        no_cache: bool = False,
    ) -> "Run":
        """Carries an ended run on as `resume` does, with a new document or `inputs` laid over its own."""
        return self.continuation("fork", document, inputs, rerun, reason, no_cache=no_cache).start(run_id)

    def continuation(
        self,
        kind: Literal["resume", "fork"],
        document: Document | Prepared | None = None,
        inputs: Mapping[str, Any] | None = None,
        rerun: Collection[str] = (),
        reason: str | None = None,
        steps: Sequence[str] = (),
        *,
        no_cache: bool = False,
    ) -> "NextRun":
        """Works out a resume or a fork, and does not start it. With `steps`, its forecast uses the cache."""
        from chordal.reuse.cache_reader import CacheReader
        from chordal.reuse.continuation import Continuation

        session = self._session
        continuation = Continuation(
            self._engine,
            self.id,
            kind,
            by=session.by,
            cache=CacheReader(session.settings, steps, lambda: self._engine) if steps else None,
            reason=optional_reason(reason),
            no_cache=checked_flag(no_cache, "`no_cache`"),
            prepared=None if document is None else session.documents.prepare(document),
            inputs=inputs,
            rerun=rerun,
        )
        return NextRun(session, continuation, continuation.prepared.types if document else self._types)

    def signal(self, event: str, outputs: Mapping[str, Any] | None = None) -> bool:
        """Sends an event. False if it had been signalled already, in which case the first signal stands."""
        from chordal.rules import actions

        event, given = checked_text(event, "the event"), self._outputs(outputs)
        try:
            return self._act(lambda tx: actions.signal(tx, event, given, self._session.by))
        except Refused as refusal:
            if refusal.code == "CH-1020" and self.read(lambda view: view.fields([SIGNAL + event])[0]):
                return False  # The run has been sealed since.
            raise

    def decide(
        self,
        node: str,
        outputs: Mapping[str, Any] | None = None,
        *,
        shown: str | None = None,
        iteration: "Iteration" = None,
    ) -> str:
        """Answers a human node, and returns the operation. `shown` must be the digest of its inputs.

        A node's id will do for an operation's if only one of its iterations waits.
        """
        from chordal.rules import actions

        operation = self.find_question(checked_text(node, "the node"), iteration)
        given, (by, *aliases) = self._outputs(outputs), self._session.names
        self._act(lambda tx: actions.decide(tx, operation, given, by, shown, *aliases))
        return operation

    def resolve(
        self,
        operation: str,
        resolution: "Resolution",
        outputs: Mapping[str, Any] | None = None,
        *,
        reason: str,
        attempt: int | None = None,
        iteration: "Iteration" = None,
    ) -> str:
        """Settles an unknown effect as `committed`, `absent` or `failed`, and returns the operation.

        A node's id will do for an operation's if only one of its iterations is unsettled.
        """
        from chordal.rules import actions
        from chordal.witness.deaths import Witness

        if resolution not in ("committed", "absent", "failed"):
            raise Refused(f"an effect is resolved as committed, absent or failed, not {describe(resolution)}")
        reason, given = require_reason(reason), self._outputs(outputs)
        if resolution == "absent":
            Witness(self._engine.ledger).report()
        operation = self.find_effect(checked_text(operation, "the operation"), iteration)
        by = self._session.by

        def rule(tx: Transaction) -> None:
            nonlocal attempt
            op = actions.find(tx, operation)[1]
            # If the rule is applied again, it must not fall on a later attempt than the one first seen.
            attempt = attempt or (op.effect.attempt if op and op.effect else None)
            actions.resolve(tx, operation, resolution, given, attempt=attempt, by=by, reason=reason)

        self._act(rule)
        return operation

    def acknowledge(
        self, operation: str, *, reason: str, attempt: int | None = None, iteration: "Iteration" = None
    ) -> str:
        """Takes a conflict off the list of unsettled effects. It stays on record, and in the run's errors."""
        from chordal.history import worklists

        reason = require_reason(reason)
        ledger = self._engine.ledger
        candidates = (c for c in worklists.conflicts(ledger, self.id) if attempt in (None, c.attempt))
        found = worklists.the_one(candidates, operation, iteration, "open conflict")
        if found is None:
            raise Refused(f"{operation!r} has no open conflict in run {self.id!r}", code="CH-1021")
        conflicts.acknowledge(ledger, self.id, found.operation, found.attempt, self._session.by, reason)
        return found.operation

    def find_question(self, name: str, iteration: "Iteration" = None) -> str:
        """Returns the operation that `decide` would take `name` for."""
        from chordal.history import worklists

        if self._is_exact(name, iteration):
            return name
        waiting = worklists.questions(self._engine, self.id, with_inputs=False)
        found = worklists.the_one(waiting, name, iteration, "open question")
        return found.operation if found else name

    def find_effect(self, name: str, iteration: "Iteration" = None) -> str:
        """Returns the operation that `resolve` would take `name` for."""
        from chordal.history import worklists

        if self._is_exact(name, iteration):
            return name
        unknown = (e for e in worklists.unsettled_effects(self._engine, self.id) if e.status != "conflict")
        found = worklists.the_one(unknown, name, iteration, "unsettled effect")
        return found.operation if found else name

    def _is_exact(self, name: str, iteration: "Iteration") -> bool:
        """Whether the name needs no search, which would make settling a whole loop take quadratic time."""
        from chordal.rules.effects.reconciliation import is_unsettled

        if iteration is not None or not name or not is_operation(name):
            return False
        op = self.read(lambda view: view.get(name, Operation))
        return op is not None and (is_unsettled(op) or op.waiting == "person")

    def _act(self, rule: Callable[[Transaction], T], only_if: str | None = None) -> T:
        """Applies a rule, and adds it to the operators' history in the same write."""

        def recorded(tx: Transaction, write: Write) -> T:
            if only_if is not None:
                require_outcome(tx, checked_text(only_if, "`only_if`"))
            result = rule(tx)
            audit.record_actions(tx, write)
            return result

        try:
            return self._engine.apply_with_write(self.id, recorded)
        except RunGone:
            raise Refused(f"run {self.id!r} has ended: {self.summary().outcome}", code="CH-1020") from None


class NextRun:
    """A resume or a fork that has been worked out but not started."""

    def __init__(self, session: Session, continuation: "Continuation", types: "Compiled | None") -> None:
        self._session, self.continuation, self._types = session, continuation, types

    @property
    def forecast(self) -> "Forecast":
        """What it would run and reuse, and why."""
        return self.continuation.forecast

    def start(self, run_id: str | None = None) -> Run:
        return Run(self._session, self.continuation.submit(self._session.admission, run_id), self._types)


def ids_of(runs: Iterable[object]) -> list[str]:
    """The id of each run, which is given as itself or by its id."""
    if isinstance(runs, str) or not isinstance(runs, Iterable):
        raise Refused(f"expected a list of runs or of their ids, and got {describe(runs)}")
    return [identities.check_run_id(getattr(run, "id", run)) for run in runs]  # type: ignore[arg-type]


def _summary(view: RunView) -> Summary:
    return summarize(view.fields(SUMMARY_FIELDS))


def _events_from(start: int, view: RunView) -> list[EventLine]:
    return list(view.events(start))
