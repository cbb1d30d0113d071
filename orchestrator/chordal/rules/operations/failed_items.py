"""Counts the iterations that failed without failing their loop, so that a success cannot hide them."""

from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import loop_with_body
from chordal.rules.transaction import Transaction
from chordal_shared.model.fields import FAILED_ITEMS, FAILED_ITEMS_WITHIN


def count_if_item(tx: Transaction, ref: OperationRef) -> None:
    """Counts a failed operation, if it is the body of a loop that tolerates failures."""
    if (loop := loop_with_body(ref)) and loop.on_item_failure != "fail":
        _add(tx, ref, 1)


def forget_within(tx: Transaction, container: OperationRef) -> None:
    """Takes back the failed items of a loop or subworkflow that is about to be tried again."""
    if count := tx.peek_count(FAILED_ITEMS_WITHIN + container.id):
        tx.add(FAILED_ITEMS_WITHIN + container.id, -count)
        _add(tx, container, -count)


def _add(tx: Transaction, ref: OperationRef, amount: int) -> None:
    tx.add(FAILED_ITEMS, amount)
    for container in ref.outwards()[1:]:
        if container.node.retry:
            tx.add(FAILED_ITEMS_WITHIN + container.id, amount)
