"""Finds what a compensator was meant to undo and did not, so that the outcome never says `compensated`.

A compensator covers its node, and all that is inside it if that is a loop or a subworkflow. It runs only if
the node succeeded. Whatever took effect under a node that did not succeed is therefore still in place.
"""

from collections.abc import Mapping

from chordal.rules.graph_index import OperationRef
from chordal.rules.operations import repeated_covers
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure
from chordal_shared.model.fields import COVERED, ERRORS, NOT_UNDONE
from chordal_shared.model.lifecycle import COMPENSATED, SUCCEEDED
from chordal_shared.model.plan import MOST_IN_A_WRITE
from chordal_shared.model.records import Error, Operation


def note_ending(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Lists a step that has ended, if it may turn out to be covered and not undone."""
    # A success that only its own compensator covers is accounted for when that runs.
    if not (ref.scope.is_covered if op.state == SUCCEEDED else op.maybe_applied):
        return
    if may_have_effect(ref, op) and (covers := covers_of(ref)):
        tx.append(COVERED, ref.id)
        if covers[0].id == ref.id and op.state != SUCCEEDED:
            fate = (
                "after a call of its own had its effect" if op.committed_call else "with its effect unknown"
            )
            _report(tx, ref, op, f"{ref.id} ended {fate}, so it was possibly applied, and it was not undone")


def check(tx: Transaction, done: int) -> int | None:
    """Looks at the next batch, once all compensators have run. Returns how far it got, or None at the end."""
    length = tx.peek_count(COVERED)
    operations = tx.peek_items(COVERED, done, min(length, done + MOST_IN_A_WRITE))
    for operation, op in zip(operations, tx.peek_all_settled(operations), strict=True):
        ref = tx.locate(operation)
        if op is not None and (why := _why_left(tx, ref, op)):
            tx.set(NOT_UNDONE, True)
            if not ref.node.compensators or op.state == SUCCEEDED:
                _report(tx, ref, op, f"{operation} was not undone: {why}")
    return done + MOST_IN_A_WRITE if done + MOST_IN_A_WRITE < length else None


def _why_left(tx: Transaction, ref: OperationRef, op: Operation) -> str | None:
    records = {outer.id: tx.peek_settled(outer.id) or Operation() for outer in ref.outwards()}
    covers = {outer.id: outer for outer in covers_of(ref)}
    # Another slot may have compensated a success since this one saw it, so those reads are checked.
    records |= {cover: tx.read(cover) or Operation() for cover in covers if records[cover].state == SUCCEEDED}
    if any(records[cover].state == COMPENSATED for cover in covers):
        hidden = hidden_by(ref, records) if op.effect or op.committed_call else None
        return hidden and f"{hidden} failed or lost a race, so the compensator round it never saw its result"
    if any(repeated_covers.is_undone(tx, ref, covers[cover], records[cover].state) for cover in covers):
        return None
    unfinished = next((cover for cover in covers if records[cover].state != SUCCEEDED), None)
    return unfinished and f"only the compensator of {unfinished} covers it, and {unfinished} did not succeed"


def hidden_by(ref: OperationRef, records: Mapping[str, Operation]) -> str | None:
    """What failed or lost a race between an operation and the compensated one round it, if anything."""
    failed = None
    for outer in ref.outwards():
        record, owner = records[outer.id], outer.scope.owner
        if record.state == COMPENSATED:
            break
        if owner and outer.scope.attempt_id != owner.attempt_id(records[owner.id]):
            failed = None  # A later attempt of its loop or subworkflow has taken it up.
        elif record.state != SUCCEEDED or record.lost_race:
            failed = failed or outer.id
    return failed


def covers_of(ref: OperationRef) -> list[OperationRef]:
    """The operation and those round it, where they have a compensator. Nothing covers a compensator."""
    refs = ref.outwards()
    if any(outer.scope.kind == "undo" for outer in refs):
        return []
    return [outer for outer in refs if outer.node.compensators]


def may_have_effect(ref: OperationRef, op: Operation) -> bool:
    node = ref.node
    may_touch = node.type == "task" and node.effects != ()
    return node.impl is not None and bool(node.compensators or op.effect or op.committed_call or may_touch)


def _report(tx: Transaction, ref: OperationRef, op: Operation, message: str) -> None:
    tx.append(ERRORS, Error(ref.id, ref.node.id, op.attempt, Failure("CH-4104", message)))
