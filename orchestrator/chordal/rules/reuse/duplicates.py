"""Notices an effect that is about to be made again under another name or at another place in a loop.

Idempotency keys follow an item's key, or else its position, so the remote system would take it for a new one.
"""

from functools import partial
from typing import Any

from chordal.language.expressions.operations import as_text
from chordal.rules.digests import digest_of, duplicate_digests, item_bodies, request_digest
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import items_of
from chordal.rules.iterations import has_keys, iterations_of
from chordal.rules.reuse.results import CONFLICT, lineage_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.files.reference import as_ref
from chordal_shared.model.fields import DUPLICATES, EFFECT_ITEMS, PRIOR_RESULT
from chordal_shared.model.operation_id import Label, index_or_key, is_call, key_label, stable_id, step_of
from chordal_shared.model.prior_results import EffectItems, PriorResult
from chordal_shared.model.records import Operation

_ADVICE = "keep each item at its position and each node under its id, and add new items at the end"
_ADVICE_FOR_KEYS = "keep each item that has had its effect in the list, as it was; it will not have it again"
_ADVICE_FOR_KIND = "a fork cannot give a loop keys, or take them away"


def item_digests(tx: Transaction, ref: OperationRef) -> tuple[str, ...]:
    """The digest of the item of each `forEach` round an operation, innermost first."""
    bodies = ((body.scope.label, tx.peek(body.id, Operation)) for body in item_bodies(ref))
    return tuple(
        _item_digest(tx.value(body.item), label, depth) if body and body.item else ""
        for depth, (label, body) in enumerate(bodies)
    )


def _item_digest(item: Any, label: Label, depth: int) -> str:
    """The innermost item's key is left out, so that the item is known again under another."""
    if not depth and isinstance(label, str) and isinstance(item, dict) and not as_ref(item):
        item = {
            name: value
            for name, value in item.items()
            if not isinstance(value, str | int | float) or key_label(as_text(value)) != label
        }
    return digest_of(item)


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
    advice = _ADVICE_FOR_KEYS if ref.scope.is_keyed else _ADVICE
    tx.preload([PRIOR_RESULT + duplicate for duplicate in duplicates])
    for duplicate in duplicates:
        prior = tx.peek(PRIOR_RESULT + duplicate, PriorResult)
        assert prior is not None and prior.effect is not None
        if duplicate != stable_id(ref.id) and not _keeps_its_place(tx, ref, duplicate, prior.effect.items):
            raise Fault(
                CONFLICT, f"run {prior.effect.run!r} already made this effect, as {duplicate}; {advice}"
            )


def _keeps_its_place(tx: Transaction, ref: OperationRef, duplicate: str, items: tuple[str, ...]) -> bool:
    """Whether the run accounts for the earlier effect, so that this one is a second that is really wanted."""
    if (earlier := tx.run.program.find(duplicate)) is None:
        return False
    if _differ_by_key(earlier, ref) and _items_stand(tx, earlier, items):
        return True
    own, whole = tx.peek_settled(duplicate), tx.peek_settled(step_of(duplicate))
    if own or whole:
        return any(op and (op.reused or op.effect) for op in (own, whole))
    if is_call(duplicate) and step_of(duplicate) == step_of(stable_id(ref.id)):
        return False
    # It has not been reached yet, so only its items can speak for it.
    if _items_stand(tx, earlier, items) is False:
        return False
    in_same_loop = bool(items) and earlier.scope.attempt_id == ref.scope.attempt_id
    return (in_same_loop and items == item_digests(tx, ref)) or not lineage_of(tx).forked


def _differ_by_key(one: OperationRef, other: OperationRef) -> bool:
    """Whether they lie in two items of one loop that gives its items keys."""
    for a, b in zip(reversed(one.outwards()), reversed(other.outwards()), strict=False):
        if stable_id(a.id) != stable_id(b.id):
            return isinstance(a.scope.label, str) and a.scope.label != b.scope.label
    return False


def _items_stand(tx: Transaction, earlier: OperationRef, digests: tuple[str, ...]) -> bool | None:
    """Whether the items round an earlier effect are as they were. None if a loop has yet to read its list."""
    verdict: bool | None = True
    for depth, (body, digest) in enumerate(zip(item_bodies(earlier), digests, strict=False)):
        loop, label = body.scope.owner, body.scope.label
        record = tx.peek(loop.id, Operation) if loop else None
        if loop is None or record is None or record.item_count is None:
            verdict = None
            continue
        index = _index_of(tx, loop, record, label)
        if index is None or _item_digest(items_of(tx, loop, record)[index], label, depth) != digest:
            return False
    return verdict


def _index_of(tx: Transaction, loop: OperationRef, record: Operation, label: Label) -> int | None:
    """Where the item with this label stands now, if it is in the list."""
    if has_keys(loop, record):
        return iterations_of(tx, loop, record).index_of_key.get(label)
    return label if isinstance(label, int) and label < (record.item_count or 0) else None


def _check_keys(tx: Transaction, loop: OperationRef, record: Operation, earlier: EffectItems) -> None:
    """Refuses a list that has lost an item with an effect and gained a new one, which may be the same."""
    gone = next((label for label in earlier.keys if _index_of(tx, loop, record, label) is None), None)
    if gone is None:
        return
    known = {*earlier.keys, *earlier.other_keys}
    for label in iterations_of(tx, loop, record).labels[: record.item_count]:
        if label not in known:
            is_same_kind = isinstance(gone, str) and has_keys(loop, record)
            advice = _ADVICE_FOR_KEYS if is_same_kind else _ADVICE_FOR_KIND
            raise Fault(
                CONFLICT,
                f"item {index_or_key(gone)!r} of {loop.id} has had its effect and is gone, and the new item "
                f"{index_or_key(label)!r} could be the same one under another key; {advice}",
            )


def _check_items(tx: Transaction, loop: OperationRef, earlier: EffectItems) -> None:
    record = tx.peek(loop.id, Operation)
    assert record is not None
    if record.keyed_by_file and not earlier.keys:
        problem = f"items of {loop.id} have had their effects, and now all hold files, which give them keys"
        raise Fault(CONFLICT, f"{problem}; {_ADVICE_FOR_KIND}")
    _check_keys(tx, loop, record, earlier)
    items = items_of(tx, loop, record)
    for index, digest in earlier.items.items():
        if index >= len(items) or digest_of(items[index]) != digest:
            fate = "is gone" if index >= len(items) else "has changed"
            raise Fault(CONFLICT, f"item {index} of {loop.id} has had its effect, and {fate}; {_ADVICE}")
