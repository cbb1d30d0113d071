"""Gives an operation a result from an earlier run, marked as such."""

from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import begin_attempt
from chordal.rules.operations.halts import halt
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.events import ReusedEvent
from chordal_shared.model.operation_id import is_named_by, stable_id
from chordal_shared.model.records import Halt, Head, Lineage, Operation

CONFLICT = "CH-4120"


def lineage_of(tx: Transaction) -> Lineage:
    lineage = tx.run.head.lineage
    assert lineage is not None
    return lineage


def begin_reuse(tx: Transaction, ref: OperationRef, op: Operation, source: str) -> None:
    """Begins an attempt that stands for the one in run `source`. No worker has any part in it."""
    begin_attempt(tx, ref, op)
    mark_reused(tx, ref, op, lineage_of(tx).kind, source)


def mark_reused(tx: Transaction, ref: OperationRef, op: Operation, kind: str, source: str) -> None:
    op.reused, op.cached_by = kind, source if kind == "cache" else None
    tx.record(ref.id, ReusedEvent(kind, source), op.attempt)


def passes_cache_by(head: Head, operation: str) -> bool:
    """Whether the run was asked to run this operation whatever the cache holds."""
    if isinstance(head.no_cache, bool):
        return head.no_cache
    return any(is_named_by(stable_id(operation), name) for name in head.no_cache)


def halt_in_conflict(tx: Transaction, ref: OperationRef, failure: Failure) -> Fault:
    """Stops the run with no handler or compensator: a handler could repeat the effect by other means."""
    halt(tx, None, "", Halt("conflict", failure, ref.id))
    return Fault(failure.code, failure.message)
