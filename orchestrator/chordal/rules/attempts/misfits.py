"""Passes a step on when a worker's copy of it does not fit the node, as happens in a rolling deploy."""

from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import MISFIT_CODES
from chordal.rules.transaction import Transaction
from chordal_shared.model.records import Ending, Operation


def choose_version(tx: Transaction, ref: OperationRef, op: Operation, ending: Ending, slot: str) -> None:
    """If the attempt failed for not fitting, names a live version that has not been tried, or else none."""
    assert ending.failure is not None
    if ending.failure.code not in MISFIT_CODES:
        return
    op.version = None
    if MISFIT_CODES[ending.failure.code] != ending.kind or op.sub_call or op.lost_race:
        return
    versions = tx.run.versions(ref.node.queue, ref.node.impl or "")
    if own := versions.get(slot.rpartition(":")[0]):
        tried = {*op.misfits, own}
        op.version = min(set(versions.values()) - tried, default=None)
        op.misfits = tuple(sorted(tried)) if op.version else op.misfits
