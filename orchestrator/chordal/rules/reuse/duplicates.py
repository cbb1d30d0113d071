"""Notices an effect that is about to be made again under another name or at another place in a loop.

Keys follow positions, so the remote system would take it for a new one.
"""

from functools import partial

from chordal.rules.digests import digest_of, duplicate_digests, item_bodies, request_digest
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import items_of
from chordal.rules.reuse.results import CONFLICT, lineage_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.fields import DUPLICATES, EFFECT_ITEMS, PRIOR_RESULT
from chordal_shared.model.operation_id import is_call, stable_id, step_of
from chordal_shared.model.prior_results import EffectItems, PriorResult
from chordal_shared.model.records import Operation

_ADVICE = "keep each item at its position and each node under its id, and add new items at the end"


def item_digests(tx: Transaction, ref: OperationRef) -> tuple[str, ...]:
    """The digest of the item of each `forEach` round an operation, innermost first."""
    bodies = (tx.peek(body.id, Operation) for body in item_bodies(ref))
    return tuple(digest_of(tx.value(body.item)) if body and body.item else "" for body in bodies)


def check_not_moved(tx: Transaction, ref: OperationRef, prior: PriorResult, step: str, inputs: str) -> None:
    """Raises `Fault` if an operation with no effect on record could repeat another's."""
    alike, items = [], item_digests(tx, ref)
    # What was already tried in this very place has not been moved here.
    if prior.last_request != request_digest(step, inputs):
        alike = duplicate_digests(stable_id(ref.id), step, inputs, items)
    for digest in alike:
        if duplicates := tx.peek(DUPLICATES + digest, tuple[str, ...]):
            tx.run.remember(f"duplicates {digest} {items}", partial(_check_duplicates, tx, ref, duplicates))
    for body in item_bodies(ref):
        loop = body.scope.owner
        assert loop is not None
        earlier = tx.peek(EFFECT_ITEMS + stable_id(loop.id), EffectItems)
        if earlier and (ref.node.id in earlier.nodes or ref.scope.kind == "call" or not ref.node.idempotent):
            tx.run.remember(f"items {loop.id}", partial(_check_items, tx, loop, earlier))


def _check_duplicates(tx: Transaction, ref: OperationRef, duplicates: tuple[str, ...]) -> None:
    for duplicate in duplicates:
        prior = tx.peek(PRIOR_RESULT + duplicate, PriorResult)
        assert prior is not None and prior.effect is not None
        if duplicate != stable_id(ref.id) and not _keeps_its_place(tx, ref, duplicate, prior.effect.items):
            raise Fault(
                CONFLICT, f"run {prior.effect.run!r} already made this effect, as {duplicate}; {_ADVICE}"
            )


def _keeps_its_place(tx: Transaction, ref: OperationRef, duplicate: str, items: tuple[str, ...]) -> bool:
    """Whether the run accounts for the earlier effect, so that this one is a second that is really wanted."""
    if (earlier := tx.run.program.find(duplicate)) is None:
        return False
    own, whole = tx.peek_settled(duplicate), tx.peek_settled(step_of(duplicate))
    if own or whole:
        return any(op and (op.reused or op.effect) for op in (own, whole))
    if is_call(duplicate) and step_of(duplicate) == step_of(stable_id(ref.id)):
        return False
    # It has not been reached yet, so only its items can speak for it.
    for body, item in zip(item_bodies(earlier), items, strict=False):
        loop = body.scope.owner
        record = tx.peek(loop.id, Operation) if loop else None
        if loop and record and record.item_count is not None:
            now = items_of(tx, loop, record)[body.scope.index : body.scope.index + 1]
            if not now or digest_of(now[0]) != item:
                return False
    in_same_loop = bool(items) and earlier.scope.attempt_id == ref.scope.attempt_id
    return (in_same_loop and items == item_digests(tx, ref)) or not lineage_of(tx).forked


def _check_items(tx: Transaction, loop: OperationRef, earlier: EffectItems) -> None:
    record = tx.peek(loop.id, Operation)
    assert record is not None
    items = items_of(tx, loop, record)
    for index, digest in earlier.items.items():
        if index >= len(items) or digest_of(items[index]) != digest:
            fate = "is gone" if index >= len(items) else "has changed"
            raise Fault(CONFLICT, f"item {index} of {loop.id} has had its effect, and {fate}; {_ADVICE}")
