"""What an operation can see: other nodes' outputs, loop variables, and its own inputs."""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from chordal.language.expressions.evaluation import evaluate, holds
from chordal.rules.artifacts import resolve_addresses
from chordal.rules.graph_index import OperationRef, Scope
from chordal.rules.transaction import Transaction
from chordal_shared import values
from chordal_shared.errors import Fault
from chordal_shared.model import events
from chordal_shared.model.lifecycle import FAILED
from chordal_shared.model.operation_id import iteration_prefix
from chordal_shared.model.plan import Link, Loop, Node, Port, Route
from chordal_shared.model.records import Operation

_NOTHING: Any = object()


def loop_of(scope: Scope) -> tuple[OperationRef, Loop]:
    """The operation and the settings of the loop that an iteration belongs to."""
    owner = scope.owner
    assert owner is not None and owner.node.loop is not None
    return owner, owner.node.loop


def loop_with_body(ref: OperationRef) -> Loop | None:
    """The loop whose iteration this operation is the body of, if it is one."""
    loop = loop_of(ref.scope)[1] if ref.scope.kind == "iteration" else None
    return loop if loop and loop.body == ref.node.id else None


def index_of(tx: Transaction, iteration: Scope) -> int:
    """Where an iteration's item stands in its loop's list."""
    if isinstance(iteration.label, int):
        return iteration.label
    body = tx.peek(iteration.prefix + loop_of(iteration)[1].body, Operation)
    return body.index if body else 0


class Reader:
    """Gives an expression its values. `loop` is for a loop's own condition, which sees its iterations."""

    __slots__ = ("_loop", "_scope", "_tx")

    def __init__(self, tx: Transaction, scope: Scope, loop: OperationRef | None = None) -> None:
        self._tx, self._scope, self._loop = tx, scope, loop

    def output(self, node: str, port: str) -> Any:
        stored = output_of(self.record(node), port)
        return None if stored is None else self._tx.value(stored)

    def variable(self, name: str) -> Any:
        scope = self._scope
        while scope.kind != "graph" and scope.owner:
            if scope.kind == "iteration":
                loop = loop_of(scope)[1]
                if name == loop.var and loop.kind == "forEach":
                    body = self._tx.peek(scope.prefix + loop.body, Operation)
                    return self._tx.value(body.item) if body else None
                if name == loop.var == values.PREVIOUS:
                    return self._previous_outputs(scope, loop)
                if name in (loop.var, loop.index_var):
                    return index_of(self._tx, scope)
            scope = scope.owner.scope
        return None

    def _previous_outputs(self, iteration: Scope, loop: Loop) -> dict[str, Any] | None:
        index = index_of(self._tx, iteration)
        before = (
            self._tx.peek_settled(iteration_prefix(iteration.attempt_id, index - 1) + loop.body)
            if index
            else None
        )
        outputs = before.outputs if before else None
        return {name: self._tx.value(stored) for name, stored in outputs.items()} if outputs else None

    def record(self, node_id: str) -> Operation | None:
        """The settled operation that stands for a node here."""
        scope = self._scope
        node = scope.nodes[node_id]
        if self._loop and self._loop.node.id in loops_round(scope, node):
            return _last_success_in(self._tx, self._tx.read(self._loop.id), node_id)
        while scope.kind != "graph" and scope.owner:
            owner = scope.owner
            if scope.kind == "undo" and owner.node.id == node_id:
                action = self._tx.peek_settled(owner.id)
                # The result of one that lost a race is still needed to undo it.
                return replace(action, lost_race=False) if action and action.lost_race else action
            if scope.kind == "iteration" and owner.node.id in node.owners:
                return self._tx.peek_settled(scope.prefix + node_id)
            if node.owners and owner.node.id in loops_round(scope, node):
                inner = owner.id if scope.kind == "undo" else scope.prefix + loop_of(scope)[1].body
                return _last_success_in(self._tx, self._tx.peek_settled(inner), node_id)
            scope = owner.scope
        own = self._tx.peek_settled(scope.prefix + node_id) if node.flows or not node.owners else None
        return own or last_success(self._tx, scope, node)


def loops_round(scope: Scope, node: Node) -> list[str]:
    """The loops that run a node, directly or through other loops, latest first."""
    loops = list(reversed(node.owners))
    for loop in loops:
        loops.extend(owner for owner in reversed(scope.nodes[loop].owners) if owner not in loops)
    return loops


def last_success(tx: Transaction, home: Scope, member: Node) -> Operation | None:
    """The last successful operation of a loop's member, seen from outside its loops."""
    for loop in tx.peek_all_settled([home.prefix + loop for loop in loops_round(home, member)]):
        if last := _last_success_in(tx, loop, member.id):
            return last
    return None


def _last_success_in(tx: Transaction, loop: Operation | None, member: str) -> Operation | None:
    last = (loop.last_successes or {}).get(member) if loop else None
    return tx.peek_settled(last) if last else None


def output_of(op: Operation | None, port: str | None) -> Raw | None:
    return op.outputs.get(port or "") if op and op.outputs and not op.lost_race else None


def is_taken(tx: Transaction, source: OperationRef, route: Route) -> bool:
    """Whether a route's condition holds. Raises `Fault` if it cannot be evaluated."""
    return route.condition is None or holds(route.condition, Reader(tx, source.scope))


def sources_of(tx: Transaction, scope: Scope, links: Sequence[Link]) -> list[Operation | None]:
    """Each link's source, if it has settled."""
    if scope.kind != "graph":
        reader = Reader(tx, scope)
        return [reader.record(link.source) for link in links]
    if len(links) == 1:
        return [tx.peek_settled(scope.prefix + links[0].source)]
    return tx.peek_all_settled([scope.prefix + link.source for link in links])


def resolve_inputs(tx: Transaction, ref: OperationRef, op: Operation) -> dict[str, Any]:
    """The values of an operation's inputs. Raises `Fault` if a required one has none."""
    node = ref.node
    if not node.inputs and not node.addresses:
        return {}
    inputs, reader, delivered = {}, Reader(tx, ref.scope), _delivered(tx, ref, op.undelivered)
    for port in node.inputs:
        if (stored := delivered.get(port.name)) is not None:
            inputs[port.name] = tx.value(stored)
            continue
        value = None if port.value is None else evaluate(port.value, reader)
        if value is not None or (value := _value_when_unfed(tx, ref, port, reader)) is not _NOTHING:
            inputs[port.name] = value
    return inputs | resolve_addresses(node, reader) if node.addresses else inputs


def store_all(tx: Transaction, ports: dict[str, Any]) -> dict[str, Raw]:
    """The values as a record holds them."""
    try:
        texts = {name: values.encode_as(value, None, place=repr(name)) for name, value in ports.items()}
    except values.BadValue as error:
        # Each loop wraps its items' outputs in an array, so values that were allowed can grow too deep.
        raise Fault("CH-4167", str(error)) from None
    return {name: tx.store(text) for name, text in texts.items()}


def _delivered(
    tx: Transaction, ref: OperationRef, undelivered: tuple[str, ...]
) -> dict[str | None, Raw | None]:
    """What the data edges have brought, by port. A loop's iterations share it, if it is from outside."""
    scope, links, delivered = ref.scope, [], {}
    key = (ref.node.id, scope.attempt_id, undelivered) if scope.kind == "iteration" else None
    if tx.last_delivery and tx.last_delivery[0] == key:
        return tx.last_delivery[1]
    for link in ref.node.links:
        if link.kind == "data" and link.to_port not in undelivered:
            links.append(link)
    for link, source in zip(links, sources_of(tx, scope, links), strict=True):
        delivered[link.to_port] = output_of(source, link.from_port)
        if key and (source is None or scope.nodes[link.source].owners):
            key = None
    if key:
        tx.last_delivery = key, delivered
    return delivered


def _value_when_unfed(tx: Transaction, ref: OperationRef, port: Port, reader: Reader) -> Any:
    if port.default is not None:
        return evaluate(port.default, reader)
    if not port.required:
        return _handled_failure(tx, ref, reader) if port.type == values.FAILURE_TYPE else _NOTHING
    if port.value is not None:
        cause = f"{port.value.source} is null"
        if tx.run.head.simulated:
            message = f"input {port.name!r}: {cause}; a real run fails with HX-4101"
            tx.record(ref.id, events.WarningEvent(message))
            return None
    else:
        feeds = (link for link in ref.node.links if link.kind == "data" and link.to_port == port.name)
        link = next(feeds, None)
        cause = f"{link.source!r} gave no output {link.from_port!r}" if link else "nothing feeds it"
    raise Fault("HX-4101", f"required input {port.name!r} has no value and no default: {cause}")


def _handled_failure(tx: Transaction, ref: OperationRef, reader: Reader) -> Any:
    """The failure that has led to a handler. Of several, it is the first in the document."""
    sources = [link.source for link in ref.node.links if link.kind == "error"]
    if ref.scope.kind == "iteration":
        sources = [
            node.id for node in ref.scope.nodes.values() if ref.node.id in (r.target for r in node.handlers)
        ]
    failures = (op.failure for op in map(reader.record, sources) if op and op.state == FAILED)
    return next((failure.as_value() for failure in failures if failure), _NOTHING)


def items_of(tx: Transaction, ref: OperationRef, op: Operation) -> list[Any]:
    """The items of a `forEach`. They are cached by digest, since the write that read them may be rejected."""
    if op.items_digest is None:
        return _evaluate_items(tx, ref)
    return tx.run.remember("items " + op.items_digest, lambda: _evaluate_items(tx, ref))


def _evaluate_items(tx: Transaction, ref: OperationRef) -> list[Any]:
    over = ref.node.loop.over if ref.node.loop else None
    assert over is not None
    items = evaluate(over, Reader(tx, ref.scope))
    if not isinstance(items, list | tuple):
        raise Fault(
            "HX-4106", f"over={over.source} must be an array, and is {values.encode(items).decode():.80}"
        )
    return list(items) if isinstance(items, tuple) else items
