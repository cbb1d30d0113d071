"""Gives an operation a result from an earlier run, marked as such."""

from chordal.rules.digests import is_meant
from chordal.rules.graph_index import OperationRef, stable_id
from chordal.rules.operations.endings import begin_attempt
from chordal.rules.operations.halts import halt
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.records import Halt, Head, Lineage, Operation

CONFLICT = "CH-4120"
DIVERGED = "CH-4121"


def lineage_of(tx: Transaction) -> Lineage:
    lineage = tx.run.head.lineage
    assert lineage is not None
    return lineage


def begin_reuse(tx: Transaction, at: OperationRef, op: Operation, source: str) -> None:
    """The attempt stands for the earlier run's. No worker has any part in it."""
    begin_attempt(tx, at, op)
    mark_reused(tx, at, op, lineage_of(tx).kind, source)


def mark_reused(tx: Transaction, at: OperationRef, op: Operation, kind: str, source: str) -> None:
    op.reused, op.cached_by = kind, source if kind == "cache" else None
    tx.note(at.id, "reused", op.attempt, kind=kind, source=source)


def passes_cache_by(head: Head, operation: str) -> bool:
    if isinstance(head.no_cache, bool):
        return head.no_cache
    return any(is_meant(name, stable_id(operation)) for name in head.no_cache)


def stop_run(tx: Transaction, at: OperationRef, failure: Failure) -> Fault:
    """Nothing more starts: a handler could repeat the effect by other means, and none is to be undone."""
    halt(tx, None, "", Halt("conflict", failure, at.id))
    return Fault(failure.code, failure.message)
