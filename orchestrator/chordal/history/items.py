"""Reads the items of a loop, and what has become of each, a page at a time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw

from chordal.engine.engine import Engine
from chordal.history.runs import read_run
from chordal.history.unreadable import reading_run
from chordal.history.view import RunView
from chordal.history.view_snapshot import transaction_over
from chordal.rules.graph.loops import NOT_FINISHED, members_of
from chordal.rules.graph_index import OperationRef, Program, Scope
from chordal.rules.inputs import Reader, items_of, output_of
from chordal.rules.iterations import Iterations, Key, has_keys, iterations_of, key_of, label_of
from chordal_shared.errors import Fault, NotFound, Refused
from chordal_shared.ledger.write import RunGone
from chordal_shared.model.fields import ITERATIONS_STARTED
from chordal_shared.model.lifecycle import PENDING, SETTLED, SUCCESSFUL
from chordal_shared.model.operation_id import iteration_prefix, subworkflow_prefix
from chordal_shared.model.plan import Node
from chordal_shared.model.records import Operation
from chordal_shared.steps.items import returned
from chordal_shared.suggestions import did_you_mean

_FIRST_PAGE, _LIVE_PAGE = 128, 2048
_SEALED_PAGE = 32_768
"""Keys are scattered over a bundle, so each page reads most of its records."""
_decode_operation = msgspec.json.Decoder(Operation).decode
_decode_value = msgspec.json.Decoder().decode


class ItemRecord(msgspec.Struct, frozen=True, gc=False):
    """An item as it stands. `error` is as in a loop's `results`, and `value` holds the body's outputs."""

    index: int
    key: Key | None
    """Its index, if the loop gives it no key. None if the key was refused."""
    state: str
    operation: str
    item: Any
    value: Any
    error: dict[str, Any] | None

    def as_shown(self) -> "ItemRecord":
        """With what a function returned as the value, in place of its one port."""
        return msgspec.structs.replace(self, value=returned(self.value))


class LoopItems:
    """The items of the latest attempt of one loop's operation. There are none until it has read its list."""

    def __init__(self, view: RunView, ref: OperationRef) -> None:
        assert ref.node.loop is not None
        self._view, self._ref, self._loop = view, ref, ref.node.loop
        self._op = view.get(ref.id, Operation) or Operation()
        self.attempt_id = ref.attempt_id(self._op)
        self.digest = self._op.items_digest
        self._started = view.get(ITERATIONS_STARTED + self.attempt_id, int) or 0

    def __len__(self) -> int:
        return self._op.item_count or self._started

    @property
    def has_keys(self) -> bool:
        return has_keys(self._ref, self._op)

    def prefix(self, index: int) -> str:
        """What the ids of an iteration's operations begin with."""
        return self._named(index, self._item(index) if self._loop.key else None)[1]

    def records(self, start: int, *, only_failed: bool) -> Iterator[ItemRecord]:
        size, largest = _FIRST_PAGE, self._largest_page
        while start < len(self):
            yield from self._page(range(start, min(start + size, len(self))), only_failed)
            start, size = start + size, min(2 * size, largest)

    def records_at(self, indexes: Sequence[int]) -> Iterator[ItemRecord]:
        size = self._largest_page
        for first in range(0, len(indexes), size):
            yield from self._page(indexes[first : first + size], only_failed=False)

    def entry(self, index: int) -> tuple[Key | None, str, Any]:
        """An item's key, the id of its body's operation, and the item itself."""
        key, prefix = self._named(index, item := self._item(index))
        return key, prefix + self._loop.body, item

    @property
    def _largest_page(self) -> int:
        return _SEALED_PAGE if self._view.evidence else _LIVE_PAGE

    def _page(self, indexes: Sequence[int], only_failed: bool) -> Iterator[ItemRecord]:
        entries = list(map(self.entry, indexes))
        texts = self._view.fields([operation for _, operation, _ in entries])
        for index, (key, operation, item), text in zip(indexes, entries, texts, strict=True):
            body = _decode_operation(text) if text else None
            if (error := self.error(body)) or not only_failed:
                value = self._view.values(body.outputs) if body and body.outputs else None
                yield ItemRecord(index, key, _state(body), operation, item, value, error)

    def error(self, body: Operation | None) -> dict[str, Any] | None:
        """Why it was not done. One that may still be has no error."""
        if body is None:
            if self._op.state not in SETTLED:
                return None
            return ((None if self._started else self._op.failure) or NOT_FINISHED).as_value()
        if body.state not in SETTLED or body.state in SUCCESSFUL or body.outputs:
            return None
        return (body.failure or NOT_FINISHED).as_value()

    def _named(self, index: int, item: Any) -> tuple[Key | None, str]:
        if self._op.keyed_by_file:
            return self._by_file.keys[index], iteration_prefix(self.attempt_id, self._by_file.labels[index])
        try:
            key, label = key_of(self._loop, index, item), label_of(self._loop, index, item)
        except Fault:
            return None, iteration_prefix(self.attempt_id, index)
        return key, iteration_prefix(self.attempt_id, label)

    @cached_property
    def _by_file(self) -> Iterations:
        return iterations_of(transaction_over(self._view), self._ref, self._op)

    def _item(self, index: int) -> Any:
        item = self._list[index]
        return _decode_value(item) if type(item) is Raw else item

    @cached_property
    def _list(self) -> Sequence[Any]:
        """A list that is a node's output is only split up, since decoded it would be many times the size."""
        if self._loop.over is None:
            return range(len(self))
        tx, tree = transaction_over(self._view), self._loop.over.tree
        if tree[0] == "out" and (stored := output_of(Reader(tx, self._ref.scope).record(tree[1]), tree[2])):
            return msgspec.json.decode(tx.text(stored), type=list[Raw])
        return items_of(tx, self._ref, self._op)


def _state(body: Operation | None) -> str:
    if body is None:
        return PENDING
    return "HELD" if body.tally == "held" else body.visible_state


def loops_named(view: RunView, name: str) -> Iterator[LoopItems]:
    """Each use of the loops that have this id, or a body of this id. An operation's id names just one."""
    program = view.program
    if view.evidence == "removed":
        view.all_fields()  # Says so.
    require_items(view)
    loops = [node for graph in program.plan.graphs for node in graph.nodes.values() if node.loop]
    if any(_is_named(node, name) for node in loops):
        return _Search(view, name).in_graph(program.root)
    if (ref := program.find(name)) and ref.node.loop:
        return iter([LoopItems(view, ref)])
    names = [each for node in loops if node.loop for each in (node.id, node.loop.body)]
    hint = did_you_mean(name, names) or (f"; it has {', '.join(names[::2][:10])}" if names else "")
    raise NotFound(f"run {view.id!r} has no loop, or body of a loop, called {name!r}{hint}", code="CH-1170")


def require_items(view: RunView) -> None:
    if view.erased:
        message = f"the values of run {view.id!r} have been erased, and its items with them"
        raise Refused(message, code="CH-1171")


def _is_named(node: Node, name: str) -> bool:
    return node.loop is not None and name in (node.id, node.loop.body)


class _Search:
    """Walks down to the loops of one name, through only the loops and subworkflows that lead to one."""

    def __init__(self, view: RunView, name: str) -> None:
        self._view, self._name = view, name
        self._program: Program = view.program

    def in_graph(self, scope: Scope) -> Iterator[LoopItems]:
        for node in scope.nodes.values():
            if node.flows and self._leads_there(node, scope.nodes):
                yield from self._in_node(scope.ref(node.id))

    def _in_node(self, ref: OperationRef) -> Iterator[LoopItems]:
        node, nodes = ref.node, ref.scope.nodes
        if _is_named(node, self._name):
            yield LoopItems(self._view, ref)
        elif node.loop:
            members = [name for name in members_of(nodes, node.loop) if self._leads_there(nodes[name], nodes)]
            outer = LoopItems(self._view, ref)
            for scope in (self._program.scope(outer.prefix(index)) for index in range(len(outer))):
                for member in members:
                    yield from self._in_node(scope.ref(member))
        elif op := self._view.get(ref.id, Operation):
            yield from self.in_graph(self._program.scope(subworkflow_prefix(ref.attempt_id(op))))

    def _leads_there(self, node: Node, nodes: dict[str, Node]) -> bool:
        if node.loop:
            members = members_of(nodes, node.loop)
            return _is_named(node, self._name) or any(self._leads_there(nodes[one], nodes) for one in members)
        if node.subworkflow is None or node.subworkflow.graph is None:
            return False
        inner = self._program.plan.graphs[node.subworkflow.graph].nodes
        return any(self._leads_there(one, inner) for one in inner.values() if one.flows)


def read_items(
    engine: Engine, run_id: str, name: str, start: int = 0, *, only_failed: bool = False
) -> Iterator[tuple[int, ItemRecord]]:
    """Yields the items from position `start` on, each with its position. It goes on if the run is sealed."""
    while True:
        loops = read_run(engine, run_id, lambda view: loops_named(view, name))
        with suppress(RunGone), reading_run(run_id):
            passed = 0
            for loop in loops:
                for record in loop.records(max(start - passed, 0), only_failed=only_failed):
                    start = passed + record.index + 1
                    yield start - 1, record
                passed += len(loop)
            return
