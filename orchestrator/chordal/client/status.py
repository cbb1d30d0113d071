"""Completes a run's status with what lies outside its own records: held effects, conflicts and family."""

from itertools import islice

from msgspec.structs import replace

from chordal.engine.engine import Engine
from chordal.history import conflicts, worklists
from chordal.history.status import MOST_ERRORS, Status, describe_error
from chordal_shared.errors import Failure
from chordal_shared.model.operation_id import node_of
from chordal_shared.model.records import Conflict, Error


def complete_status(engine: Engine, status: Status) -> None:
    if status.progress.held:
        unsettled = worklists.unsettled_effects(engine, status.run)
        held = (effect for effect in unsettled if effect.held and effect.status != "conflict")
        status.errors += [describe_error(_as_error(effect)) for effect in islice(held, MOST_ERRORS)]
    risk = None
    if found := conflicts.conflicts_of(engine.ledger, status.run):
        _add_conflicts(status, found)
        first = min(conflict.operation for conflict in found)
        risk = f"a new run could repeat the effect of {first!r}, which is in conflict"
    elif status.cancellation and status.cancellation.safe_to_rerun:
        from chordal.reuse.family import risk_in_family

        risk = risk_in_family(engine, status.run)
    if status.cancellation and risk:
        status.cancellation = replace(status.cancellation, safe_to_rerun=False, why=risk)


def _add_conflicts(status: Status, found: list[Conflict]) -> None:
    """Replaces the conflicts in the run's own errors, which lack any that came after sealing."""
    operations = {conflict.operation for conflict in found}
    status.errors = [
        *(e for e in status.errors if e["code"] != conflicts.CONFLICT or e["operation"] not in operations),
        *(describe_error(conflicts.as_error(c, node_of(c.operation))) for c in found),
    ]


def _as_error(effect: worklists.UnsettledEffect) -> Error:
    cause = effect.cause or Failure("CH-4100", "its worker was lost")
    failure = Failure(cause.code, f"{cause.message}. Held: {effect.held}", cause.error_class, cause.traceback)
    return Error(effect.operation, effect.node, effect.attempt, failure)
