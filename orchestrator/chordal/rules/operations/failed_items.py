"""Counts the iterations that failed without failing their loop, so that a success cannot hide them."""

from chordal.rules.graph_index import OperationRef
from chordal.rules.transaction import Transaction
from chordal_shared.model.records import FAILED_ITEMS


def count_if_item(tx: Transaction, at: OperationRef) -> None:
    """For an operation that has failed."""
    loop = at.frame.owner.node.loop if at.frame.kind == "iteration" and at.frame.owner else None
    if loop is not None and loop.body == at.node.id and loop.on_item_failure != "fail":
        _add(tx, at, 1)


def forget_within(tx: Transaction, container: OperationRef) -> None:
    """For a loop or subworkflow that is about to be tried again."""
    if count := tx.count(_counter(container)):
        tx.add(_counter(container), -count)
        _add(tx, container, -count)


def _add(tx: Transaction, at: OperationRef, amount: int) -> None:
    tx.add(FAILED_ITEMS, amount)
    for container in at.outwards()[1:]:
        if container.node.retry:
            tx.add(_counter(container), amount)


def _counter(container: OperationRef) -> str:
    return "@failed-items:" + container.id
