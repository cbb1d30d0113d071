"""Keeps an effect from being undone twice when a retried loop has run its subworkflow more than once.

The attempts share their keys, and so their effects. If the subworkflow has a compensator and succeeded in one
attempt, that compensator undoes them. An attempt that was cut short must not be undone from the inside too.
"""

from chordal.rules.graph_index import OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared.model.fields import LATEST_COVER
from chordal_shared.model.lifecycle import CANCELLED, COMPENSATED, SUCCEEDED
from chordal_shared.model.operation_id import stable_id, subworkflow_prefix
from chordal_shared.model.records import Operation


def note_ending(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Call it for an operation that joins an undo list."""
    if not _may_repeat(ref):
        return
    if op.state == SUCCEEDED:
        tx.set(LATEST_COVER + stable_id(ref.id), ref.id)
    elif (other := success_of(tx, ref)) and (record := tx.read(other)) and record.state == COMPENSATED:
        tx.set(LATEST_COVER + stable_id(ref.id), None)  # This attempt has done the work anew.


def success_of(tx: Transaction, ref: OperationRef) -> str | None:
    """For a subworkflow that was cut short: the attempt whose compensator is to undo its effects."""
    return tx.read_field(LATEST_COVER + stable_id(ref.id), str) if _may_repeat(ref) else None


def is_undone(tx: Transaction, step: OperationRef, cover: OperationRef, state: str) -> bool:
    """Whether the step also succeeded in an attempt of `cover` that has been compensated."""
    other = success_of(tx, cover) if state == CANCELLED else None
    if other is None or (record := tx.read(other)) is None or record.state != COMPENSATED:
        return False
    inside = step.id.removeprefix(cover.id).partition("/")[2]
    same = tx.peek_settled(subworkflow_prefix(tx.locate(other).attempt_id(record)) + inside)
    return same is not None and same.state == SUCCEEDED


def _may_repeat(ref: OperationRef) -> bool:
    node = ref.node
    return bool(node.subworkflow and node.compensators) and any(one.node.retry for one in ref.outwards()[1:])
