"""One run, to follow or to steer."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from msgspec.structs import replace

from chordal.engine.arguments import (
    checked_flag,
    checked_outputs,
    checked_text,
    optional_reason,
    require_reason,
)
from chordal.engine.sources import Document
from chordal.history import audit, conflicts, event_log, worklists
from chordal.history.commands import follow_or_cancel
from chordal.history.live import LiveView
from chordal.history.status import (
    MOST_ERRORS,
    SUMMARY_FIELDS,
    Status,
    Summary,
    describe_error,
    read_status,
    summarize,
)
from chordal.history.unreadable import reading_run
from chordal.history.view import RunView
from chordal.history.waiting import waiting_for
from chordal.history.worklists import Iteration
from chordal.rules import actions
from chordal.rules.actions import Resolution
from chordal.rules.effects.reconciliation import is_unsettled
from chordal.rules.transaction import Transaction
from chordal.rules.waits import signal_field
from chordal.witness.deaths import Witness
from chordal_shared.durations import checked_timeout
from chordal_shared.errors import Failure, NotFound, Refused
from chordal_shared.ledger.write import RunGone, Write
from chordal_shared.model.records import PAUSE, Conflict, Error, Operation, is_operation
from chordal_shared.values import describe

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.client.evidence import Place
    from chordal.engine.documents import Prepared
    from chordal.evidence.explain import Explanation
    from chordal.evidence.retention import Collected
    from chordal.evidence.verify import Verification
    from chordal.history.sealed.format import Manifest, Promotion
    from chordal.reuse.family import Continuation

T = TypeVar("T")
LOOK_EVERY = 0.2


class Run:
    def __init__(self, client: "Client", run_id: str) -> None:
        self.id = run_id
        self._client = client
        self._view: RunView = LiveView(client.engine, run_id)

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def read(self, reader: Callable[[RunView], T]) -> T:
        with reading_run(self.id):
            try:
                return reader(self._view)
            except RunGone:
                from chordal.history.sealed.lookup import sealed_view

            # Found afresh each time, since verifying, erasing and removing all change a sealed run.
            return reader(sealed_view(self._client.engine, self.id))

    def summary(self) -> Summary:
        """The outcome and the counts, at a cost that does not grow with the run."""
        return self.read(lambda view: summarize(view.fields(SUMMARY_FIELDS)))

    def status(self) -> Status:
        status, engine = self.read(read_status), self._client.engine
        if status.progress.held:
            held = (
                e for e in worklists.unsettled_effects(engine, self.id) if e.held and e.status != "conflict"
            )
            status.errors += [describe_error(_as_error(effect)) for effect in islice(held, MOST_ERRORS)]
        if found := conflicts.conflicts_of(engine.ledger, self.id):
            _add_conflicts(status, found)
        if status.cancellation and status.cancellation.safe_to_rerun:
            from chordal.reuse.family import risk_in_family

            if why := risk_in_family(self._client, self):
                status.cancellation = replace(status.cancellation, safe_to_rerun=False, why=why)
        if status.outcome in ("running", "paused"):
            status.waiting_for = self.waiting_for(status)
        return status

    def waiting_for(self, known: Summary | Status | None = None) -> list[str]:
        """What keeps the run from moving: a worker, a step, a person, an event, a timer or a limit."""
        known = known or self.summary()
        try:
            return waiting_for(self._client.engine, self.id, known.progress, paused=known.outcome == "paused")
        except RunGone:
            return []

    def poll(self) -> Status | None:
        """The status if the run has ended or is held, and otherwise None."""
        if self.summary().is_at_rest and (status := self.status()).outcome not in ("running", "paused"):
            return status
        return None

    def wait(self, timeout: float | None = None) -> Status:
        """Returns when the run ends or is held. Raises `TimeoutError`, and leaves the run going."""
        deadline = time.monotonic() + checked_timeout(timeout)
        ledger = self._client.engine.ledger
        while (status := self.poll()) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise self.still_going(timeout)
            block = max(int(min(left, LOOK_EVERY) * 1000), 1)
            if ledger.connection.call("XREAD", "BLOCK", block, "STREAMS", ledger.keys.completion(self.id), 0):
                return self.status()
        return status

    def still_going(self, timeout: float | None) -> TimeoutError:
        return TimeoutError(
            f"run {self.id!r} has not ended after {timeout:g} s, and is still going. "
            + follow_or_cancel(self.id)
        )

    def trace(self) -> list[dict[str, Any]]:
        """Every event of the run, in order."""
        return self.read(lambda view: list(event_log.events(view)))

    def follow(self) -> Iterator[dict[str, Any]]:
        """The trace, as it is written, until the run ends or is held."""
        seen = 0
        while True:
            last = self.summary().is_at_rest
            entries = self.read(partial(_entries_from, seen))
            seen += len(entries)
            for entry in entries:
                yield from event_log.events_of(entry)
            if last:
                return
            time.sleep(LOOK_EVERY)

    def logs(self, node: str | None = None) -> list[event_log.Log]:
        """What each attempt printed and logged. `node` is a node's id or an operation's."""
        self.require_node(node)
        return self.read(
            lambda view: [log for log in event_log.logs(view) if node in (None, log.node, log.operation)]
        )

    def require_node(self, name: str | None) -> None:
        """Raises `NotFound` for a name that fits no node, which as a filter would quietly match nothing."""
        if name is not None and not self.read(lambda view: view.program.knows(name)):
            raise NotFound(f"run {self.id!r} has no node or operation {name!r}")

    def export(
        self, folder: "Place", *, sign: "Place | None" = None, key_id: str | None = None
    ) -> "Manifest":
        """Writes the finished run's bundle to a new or empty folder. `sign` is a private key's file."""
        from chordal.client.evidence import export_run

        return export_run(self._client, self.id, folder, sign, key_id)

    def verify(self) -> "Verification":
        """Checks the finished run's bundle in the store, and looks for conflicts reported since."""
        from chordal.client.evidence import verify_run

        return verify_run(self._client, self.id)

    def explain(self, subject: str, *, is_output: bool = False) -> "Explanation":
        """`subject` is a node, a loop's item such as `each[3]/pay`, or one of the run's outputs."""
        from chordal.evidence.explain import explain

        namespace = self._client.settings.namespace
        return self.read(lambda view: explain(view, subject, namespace, is_output=is_output))

    def promote(
        self, output: str, destination: "Place", *, overwrite: bool = False, raw: bool = False
    ) -> "Promotion":
        """Verifies the run, then copies an output or an artifact to a file or URL, atomically."""
        from chordal.client.evidence import promote_output

        return promote_output(self._client, self.id, output, destination, overwrite=overwrite, raw=raw)

    def erase(self, reason: str | None = None, *, dry_run: bool = False) -> "Collected":
        """Replaces the finished run's values with their digests, for good."""
        from chordal.evidence.retention import Collector

        return Collector(self._client.engine, self._client.by, dry_run=dry_run).erase(self.id, reason)

    def cancel(self, reason: str | None = None, *, compensate: bool = False) -> None:
        """Stops what can be stopped safely, and waits for the rest. Nothing is undone unless asked."""
        reason, compensate = optional_reason(reason), checked_flag(compensate, "`compensate`")
        self._act(lambda tx: actions.cancel(tx, self._client.by, reason, compensate=compensate))

    def pause(self, reason: str | None = None) -> None:
        """No further step starts. Those that are running finish."""
        self._act(lambda tx: actions.pause(tx, self._client.by, optional_reason(reason)))

    def unpause(self, reason: str | None = None) -> bool:
        """False if it was not paused."""

        def rule(tx: Transaction) -> bool:
            was_paused = bool(tx.read_field(PAUSE, bool))
            actions.resume(tx, self._client.by, optional_reason(reason))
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
        """As `resume` of an ended run, with a changed document or with `inputs` laid over its own."""
        return self.continuation("fork", document, inputs, rerun, reason, no_cache=no_cache).start(run_id)

    def continuation(
        self,
        kind: Literal["resume", "fork"],
        document: "Document | Prepared | None" = None,
        inputs: Mapping[str, Any] | None = None,
        rerun: Collection[str] = (),
        reason: str | None = None,
        steps: Sequence[str] = (),
        *,
        no_cache: bool = False,
    ) -> "Continuation":
        """Not yet started: its `forecast` says what would run. With `steps`, that looks in the cache too."""
        from chordal.reuse.cache_reader import CacheReader
        from chordal.reuse.family import Continuation

        cache = CacheReader(self._client, steps) if steps else None
        return Continuation(
            self._client,
            self.id,
            kind,
            document=document,
            inputs=inputs,
            rerun=rerun,
            reason=optional_reason(reason),
            cache=cache,
            no_cache=checked_flag(no_cache, "`no_cache`"),
        )

    def signal(self, event: str, outputs: Mapping[str, Any] | None = None) -> bool:
        """False if the event had already been signalled, in which case the first signal stands."""
        event = checked_text(event, "the event")
        try:
            return self._act(lambda tx: actions.signal(tx, event, checked_outputs(outputs), self._client.by))
        except Refused as refusal:
            if refusal.code == "CH-1020" and self.read(lambda view: view.fields([signal_field(event)])[0]):
                return False  # The run has been sealed since.
            raise

    def decide(
        self,
        node: str,
        outputs: Mapping[str, Any] | None = None,
        *,
        shown: str | None = None,
        iteration: Iteration = None,
    ) -> str:
        """Answers a human node, and returns the operation. `shown` must be the digest of its inputs.

        A node's id will do for an operation's if only one of its iterations waits.
        """
        operation = self.find_question(checked_text(node, "the node"), iteration)
        self._act(lambda tx: actions.decide(tx, operation, checked_outputs(outputs), self._client.by, shown))
        return operation

    def resolve(
        self,
        operation: str,
        resolution: Resolution,
        outputs: Mapping[str, Any] | None = None,
        *,
        reason: str,
        attempt: int | None = None,
        iteration: Iteration = None,
    ) -> str:
        """Settles an unknown effect as `committed`, `absent` or `failed`, and returns the operation.

        A node's id will do for an operation's if only one of its iterations is unsettled.
        """
        if resolution not in ("committed", "absent", "failed"):
            raise Refused(f"an effect is resolved as committed, absent or failed, not {describe(resolution)}")
        reason, given = require_reason(reason), checked_outputs(outputs)
        if resolution == "absent":
            Witness(self._client.engine.ledger).testify()
        operation = self.find_effect(checked_text(operation, "the operation"), iteration)
        by, named = self._client.by, [attempt]

        def rule(tx: Transaction) -> None:
            op = actions.find(tx, operation)[1]
            # If the rule is applied again, it must not fall on a later attempt than the one first seen.
            named[0] = named[0] or (op.effect.attempt if op and op.effect else None)
            actions.resolve(tx, operation, resolution, given, attempt=named[0], by=by, reason=reason)

        self._act(rule)
        return operation

    def acknowledge(
        self, operation: str, *, reason: str, attempt: int | None = None, iteration: Iteration = None
    ) -> str:
        """Takes a conflict off the operators' queue. It stays on record, and in the run's errors."""
        reason = require_reason(reason)
        ledger = self._client.engine.ledger
        candidates = (
            found for found in worklists.conflicts(ledger, self.id) if attempt in (None, found.attempt)
        )
        found = worklists.the_one(candidates, operation, iteration, "open conflict")
        if found is None:
            raise Refused(f"{operation!r} has no open conflict in run {self.id!r}", code="CH-1021")
        conflicts.acknowledge(ledger, self.id, found.operation, found.attempt, self._client.by, reason)
        return found.operation

    def find_question(self, name: str, iteration: Iteration = None) -> str:
        """The operation that `decide` would take `name` for."""
        waiting = worklists.questions(self._client.engine, self.id, with_inputs=False)
        found = (
            worklists.the_one(waiting, name, iteration, "open question")
            if self._is_vague(name, iteration)
            else None
        )
        return found.operation if found else name

    def find_effect(self, name: str, iteration: Iteration = None) -> str:
        """The operation that `resolve` would take `name` for."""
        if not self._is_vague(name, iteration):
            return name
        unsettled = worklists.unsettled_effects(self._client.engine, self.id)
        unknown = (effect for effect in unsettled if effect.status != "conflict")
        found = worklists.the_one(unknown, name, iteration, "unsettled effect")
        return found.operation if found else name

    def _is_vague(self, name: str, iteration: Iteration) -> bool:
        """An exact name needs no search, which would make settling a whole loop take quadratic time."""
        if iteration is not None or not name or not is_operation(name):
            return True
        op = self.read(lambda view: view.get(name, Operation))
        return op is None or not (is_unsettled(op) or op.waiting == "person")

    def _act(self, rule: Callable[[Transaction], T]) -> T:
        def recorded(tx: Transaction, write: Write) -> T:
            result = rule(tx)
            audit.record_actions(tx, write)
            return result

        try:
            return self._client.engine.act_and_write(self.id, recorded)
        except RunGone:
            raise Refused(f"run {self.id!r} has ended: {self.summary().outcome}", code="CH-1020") from None


def _entries_from(start: int, view: RunView) -> list[str]:
    return list(view.log(start))


def _add_conflicts(status: Status, found: list[Conflict]) -> None:
    """They take the place of those in the run's own list, which lacks any that came after sealing."""
    operations = {conflict.operation for conflict in found}
    status.errors = [
        *(e for e in status.errors if e["code"] != conflicts.CONFLICT or e["operation"] not in operations),
        *(describe_error(conflicts.as_error(c, event_log.node_of(c.operation))) for c in found),
    ]
    if status.cancellation:
        why = f"a new run could repeat the effect of {min(operations)!r}, which is in conflict"
        status.cancellation = replace(status.cancellation, safe_to_rerun=False, why=why)


def _as_error(effect: worklists.UnsettledEffect) -> Error:
    cause = effect.cause or Failure("CH-4100", "its worker was lost")
    failure = Failure(cause.code, f"{cause.message}. Held: {effect.held}", cause.error_class, cause.traceback)
    return Error(effect.operation, effect.node, effect.attempt, failure)
