"""Works out, from a loop's items, what its iterations are called and in what order they may start.

A *sequence* is the items that share a value of `orderedBy`, in the order of the list. One runs at a time, and
sequences are started in the order of their first items. Without `orderedBy`, each item is a sequence.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import msgspec

from chordal.language.expressions.evaluation import evaluate
from chordal.language.expressions.operations import as_text, describe, is_number
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import items_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.files.item_keys import keys_by_file
from chordal_shared.model.operation_id import Label, key_label
from chordal_shared.model.plan import Expression, Loop
from chordal_shared.model.records import Operation

Key = str | int | float
_EVERY_INDEX = range(2**62)


class Iterations:
    """The iterations of a loop. An item's label stands for its key, or else its index, in operation ids."""

    def __init__(self, keys: Sequence[Key] | None = None, sequences: list[list[int]] | None = None) -> None:
        self.keys: Sequence[Key] = _EVERY_INDEX if keys is None else keys
        self.labels: Sequence[Label] = _EVERY_INDEX if keys is None else _labels(keys)
        self.sequence_count = None if sequences is None else len(sequences)
        """None if each item is a sequence."""
        self._order: Sequence[int] = _EVERY_INDEX
        self._starts: Sequence[int] = _EVERY_INDEX
        self._following: dict[int, int] = {}
        if sequences is not None:
            self._order = list(chain.from_iterable(sequences))
            self._starts = [0, *accumulate(map(len, sequences))]
            self._following = {one: other for indexes in sequences for one, other in pairwise(indexes)}

    @cached_property
    def index_of_key(self) -> dict[Label, int]:
        """By label. Empty if the items have no keys."""
        return {} if self.labels is _EVERY_INDEX else {label: i for i, label in enumerate(self.labels)}

    def first_of(self, sequence: int) -> int:
        return self._order[self._starts[sequence]]

    def after(self, index: int) -> int | None:
        """The next item of its sequence."""
        return self._following.get(index)

    def count_in(self, sequences: int) -> int:
        """How many items the first so many sequences have."""
        return self._starts[sequences]

    def by_sequence(self, start: int, stop: int) -> Sequence[int]:
        """Some of the indexes, when they are listed sequence after sequence."""
        return self._order[start:stop]


_BY_POSITION = Iterations()


def has_keys(ref: OperationRef, op: Operation) -> bool:
    """Whether the items of a loop that has read its list have keys."""
    return op.keyed_by_file or (ref.node.loop is not None and ref.node.loop.key is not None)


def iterations_of(tx: Transaction, ref: OperationRef, op: Operation) -> Iterations:
    """A process works them out once for each loop. Raises `Fault` if a key is missing or repeated."""
    loop = ref.node.loop
    assert loop is not None
    if loop.key is None and loop.ordered_by is None and not op.keyed_by_file:
        return _BY_POSITION
    name = f"iterations {ref.id} {op.items_digest}"
    return tx.run.remember(name, lambda: _arrange(loop, op, items_of(tx, ref, op)))


def key_of(loop: Loop, index: int, item: Any) -> Key:
    """The key that the loop names, or else the index. Raises `Fault` if it cannot serve."""
    if loop.key is None:
        return index
    key = _value_for(loop.key, index, item)
    if (isinstance(key, str) and key.strip()) or is_number(key):
        usable: Key = key
        return usable
    found = "missing" if key is None else "blank" if isinstance(key, str) else describe(key)
    shown = msgspec.json.encode(item).decode()
    raise Fault(
        "CH-4360",
        f"the key {loop.key.source!r} of item {index} is {found}, and must be text or a number: {shown:.200}",
    )


def label_of(loop: Loop, index: int, item: Any) -> Label:
    return index if loop.key is None else key_label(as_text(key_of(loop, index, item)))


def sequence_of(ordered_by: Expression, index: int, item: Any) -> Label | None:
    """What the items of one sequence have in common."""
    value = _value_for(ordered_by, index, item)
    return None if value is None else key_label(as_text(value))


def _arrange(loop: Loop, op: Operation, items: list[Any]) -> Iterations:
    keys: Sequence[Key] | None = keys_by_file(items) if op.keyed_by_file else None
    if loop.key is not None:
        keys = [key_of(loop, index, item) for index, item in enumerate(items)]
    return Iterations(keys, None if loop.ordered_by is None else _sequences(loop.ordered_by, items))


def _labels(keys: Sequence[Key]) -> list[Label]:
    indexes: dict[Label, int] = {}
    for index, key in enumerate(keys):
        if (first := indexes.setdefault(key_label(as_text(key)), index)) != index:
            raise Fault(
                "CH-4361", f"items {first} and {index}, counting from 0, have the same key, {key!r:.200}"
            )
    return list(indexes)


def _sequences(ordered_by: Expression, items: list[Any]) -> list[list[int]]:
    sequences: dict[Label | None, list[int]] = {}
    for index, item in enumerate(items):
        sequences.setdefault(sequence_of(ordered_by, index, item), []).append(index)
    tree = ordered_by.tree
    is_unknown_field = list(sequences) == [None] and tree[0] == "key"
    if is_unknown_field and not any(isinstance(item, dict) and tree[2] in item for item in items):
        raise Fault(
            "CH-4363", f"the items are to be ordered by {tree[2]!r}, and none has a field of that name"
        )
    return list(sequences.values())


class _ItemAlone(msgspec.Struct, gc=False):
    """The bindings of an expression that, as validation has made sure, reads nothing but the item."""

    item: Any

    def output(self, node: str, port: str) -> None:
        return None

    def variable(self, name: str) -> Any:
        return self.item


def _value_for(expression: Expression, index: int, item: Any) -> Any:
    try:
        return evaluate(expression, _ItemAlone(item))
    except Fault as fault:
        raise Fault(fault.failure.code, f"item {index}: {fault.failure.message}") from None
