"""Reads statuses, with what lies outside a run's own records: held effects, conflicts and family."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from chordal.engine.engine import Engine
from chordal.history import conflicts
from chordal.history.mixed_code import mixed_code
from chordal.history.runs import glance_at, read_run
from chordal.history.status import (
    MOST_ERRORS,
    SUMMARY_FIELDS,
    Status,
    Summary,
    describe_error,
    read_status,
    summarize,
)
from chordal.history.view import RunView
from chordal.rules.transaction import Transaction
from chordal_shared.errors import ChordalError, Failure, Refused, Unavailable
from chordal_shared.ledger import summaries
from chordal_shared.ledger.connection import NoReplica
from chordal_shared.ledger.glances import Glance
from chordal_shared.model.fields import HALT, PAUSE, RESULT
from chordal_shared.model.lifecycle import ENDED
from chordal_shared.model.operation_id import node_of
from chordal_shared.model.records import Conflict, Error
from chordal_shared.store.store import Corrupt, Missing

if TYPE_CHECKING:
    from chordal.history import worklists

Standing = TypeVar("Standing", Status, Summary)
_READ_AT_ONCE = 100
_WAIT_FOR_A_REPLICA = 5.0
"""One follows a new primary in less than this."""


def status_of(engine: Engine, run_id: str) -> Status:
    def read_whole(view: RunView) -> Status:
        status = read_status(view)
        if status.progress.total > 1 and status.evidence != "removed":
            status.mixed_code = mixed_code(engine.ledger, view, is_going=status.outcome not in ENDED)
        return status

    def read() -> Status:
        (glance,) = glance_at(engine, [run_id])
        return _completed(engine, read_run(engine, run_id, read_whole, glance), glance)

    return read_progress(engine, run_id, read)


def status_at_rest(engine: Engine, run_id: str, wait: float = 0.0) -> Status | None:
    """The status if the run has ended or is held. It waits up to `wait` seconds for it to end."""
    return engine.ledger.connection.confirmed(
        lambda: _if_at_rest(engine, run_id, *glance_at(engine, [run_id], wait)), only_if=bool
    )


def read_progress(engine: Engine, run_id: str, read: Callable[[], Standing]) -> Standing:
    """Reads how a run stands. While no replica confirms, it gives all but an outcome that could be lost."""
    ledger, connection = engine.ledger, engine.ledger.connection
    if not connection.may_fail_over:
        return read()
    with suppress(NoReplica), connection.waiting_for_replicas(0):
        return connection.confirmed(read)

    def could_be_lost(found: Standing) -> bool:
        # A run is sealed only once its end has been confirmed.
        return found.outcome not in ("running", "paused") and not summaries.exists(ledger, run_id)

    try:
        with connection.waiting_for_replicas(_WAIT_FOR_A_REPLICA):
            return connection.confirmed(read, could_be_lost)
    except NoReplica as error:
        raise NoReplica(f"the outcome of run {run_id!r} cannot be confirmed: {error.message}") from None


def require_outcome(tx: Transaction, seen: str) -> None:
    """Raises `Refused` unless the run has this outcome and is not being cancelled.

    The write is tried again if the run is paused, resumed, cancelled or ended first. The counts that tell
    `held` from `running` are only read, since a busy run changes them at every step.
    """
    tx.run.refresh(SUMMARY_FIELDS)
    for field in (RESULT, PAUSE, HALT):
        tx.reads[field] = tx.run.texts[field]
    now = summarize([tx.run.texts[field] or None for field in SUMMARY_FIELDS])
    if (state := "cancelling" if now.cancelling else now.outcome) != seen:
        message = f"run {tx.run.id!r} is now {state}, not {seen:.20}, so nothing was changed"
        raise Refused(message, code="CH-5046")


def statuses_at_rest(engine: Engine, run_ids: Sequence[str]) -> Iterator[Status | ChordalError | None]:
    """As `status_at_rest` for each run. An error that is one run's alone is yielded, and not raised."""
    for first in range(0, len(run_ids), _READ_AT_ONCE):
        batch = run_ids[first : first + _READ_AT_ONCE]
        for run_id, glance in zip(batch, glance_at(engine, batch), strict=True):
            try:
                yield _if_at_rest(engine, run_id, glance)
            except ChordalError as error:
                if isinstance(error, Unavailable) and not isinstance(error, Missing | Corrupt):
                    raise
                yield error


def _if_at_rest(engine: Engine, run_id: str, glance: Glance) -> Status | None:
    status = read_run(engine, run_id, _read_if_at_rest, glance)
    return (
        _completed(engine, status, glance) if status and status.outcome not in ("running", "paused") else None
    )


def _read_if_at_rest(view: RunView) -> Status | None:
    texts = view.stored_fields(SUMMARY_FIELDS)
    has_result = texts[SUMMARY_FIELDS.index(RESULT)]
    return read_status(view) if has_result or summarize(texts).is_at_rest else None


def _completed(engine: Engine, status: Status, glance: Glance) -> Status:
    if status.progress.held:
        from chordal.history import worklists

        unsettled = worklists.unsettled_effects(engine, status.run)
        held = (effect for effect in unsettled if effect.held and effect.status != "conflict")
        status.errors += [describe_error(_as_error(effect)) for effect in islice(held, MOST_ERRORS)]
    risk = None
    if glance.may_have_conflicts and (found := conflicts.conflicts_of(engine.ledger, status.run)):
        _add_conflicts(status, found)
        first = min(conflict.operation for conflict in found)
        risk = f"a new run could repeat the effect of {first!r}, which is in conflict"
    elif status.cancellation and status.cancellation.safe_to_rerun:
        from chordal.reuse.family import risk_in_family

        risk = risk_in_family(engine, status.run)
    if status.cancellation and risk:
        status.cancellation = replace(status.cancellation, safe_to_rerun=False, why=risk)
    return status


def _add_conflicts(status: Status, found: list[Conflict]) -> None:
    """Replaces the conflicts in the run's own errors, which lack any that came after sealing."""
    operations = {conflict.operation for conflict in found}
    status.errors = [
        *(e for e in status.errors if e["code"] != conflicts.CONFLICT or e["operation"] not in operations),
        *(describe_error(conflicts.as_error(c, node_of(c.operation))) for c in found),
    ]


def _as_error(effect: "worklists.UnsettledEffect") -> Error:
    cause = effect.cause or Failure("CH-4100", "its worker was lost")
    failure = Failure(cause.code, f"{cause.message}. Held: {effect.held}", cause.error_class, cause.traceback)
    return Error(effect.operation, effect.node, effect.attempt, failure)
