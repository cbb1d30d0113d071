"""Reads what a run's graph shows: its boxes and edges, their states, and where an operation is drawn."""

from collections.abc import Iterator
from typing import Any

from chordal.history.labels import labels_in
from chordal.history.view import RunView
from chordal.web.drawing import DrawnGraph, DrawnNode, DrawnPlan, describe, drawn_plan
from chordal.web.run_page import iterations, read_states
from chordal_shared.model.lifecycle import PENDING
from chordal_shared.model.operation_id import (
    attempt_id,
    index_or_key,
    node_of,
    scopes_of,
    split_id,
    step_of,
    subworkflow_prefix,
    undo_prefix,
)

_MOST_NAMED = 20_000


def drawing(view: RunView, within: str) -> dict[str, Any]:
    """The graph of the operations with this prefix.

    A large graph has few sorts of node, so each box names one of `sorts` by its position.
    """
    graph = (plan := drawn_plan(view)).graph_at(within)
    positions, sorts, sort_of = dict[object, int](), list[dict[str, Any]](), []
    for node in graph.boxes:
        key = node.id if node.loop else (node.type, node.impl, node.subworkflow)
        if key not in positions:
            positions[key] = len(sorts)
            sorts.append(_sort_of(plan, graph, node))
        sort_of.append(positions[key])
    return {
        "workflow": graph.id,
        "trail": _trail(within),
        "nodes": [node.id for node in graph.boxes],
        "names": _names(view, plan, graph),
        "sort_of": sort_of,
        "sorts": sorts,
        "edges": graph.edges(),
    }


def states(view: RunView, within: str) -> dict[str, Any]:
    """For each box its state. A loop's also counts its items, and a subworkflow's has its graph's prefix."""
    boxes, found = drawn_plan(view).graph_at(within).boxes, dict[str, Any]()
    for node, op in zip(boxes, read_states(view, [within + node.id for node in boxes]), strict=True):
        found[node.id] = {"state": op.display_state, "attempt": op.attempt}
        if node.loop:
            found[node.id].update(iterations(view, within + node.id, node.loop, op))
        elif node.subworkflow and node.subworkflow.graph is not None:
            found[node.id]["within"] = subworkflow_prefix(attempt_id(within + node.id, op.attempt))
    # A compensator runs as an operation of the node that it undoes.
    compensators = {
        undo_prefix(within + node.id) + route.target: route.target
        for node in boxes
        for route in node.compensators
    }
    for (name, box), op in zip(compensators.items(), read_states(view, list(compensators)), strict=True):
        if op.state != PENDING and box in found:
            found[box] = {"state": op.display_state, "attempt": op.attempt, "operation": name}
    return found


def place(plan: DrawnPlan, operation: str) -> dict[str, str]:
    """The prefix of the graph that shows an operation, and its box there. An item is in its loop's box."""
    plan.node(step := step_of(operation))
    within, loop = "", None
    for scope in scopes_of(step):
        if scope.kind == "graph":
            within, loop = subworkflow_prefix(scope.attempt_id), None
        elif scope.kind == "iteration":
            loop = loop or scope.owner
    graph = plan.graph_at(within)
    name = node_of(loop) if loop and node_of(loop) in graph.nodes else node_of(step)
    return {"within": within, "node": graph.box_of(name)}


def _names(view: RunView, plan: DrawnPlan, graph: DrawnGraph) -> dict[str, str]:
    """The names that nodes have beside their ids. It takes parsing the documents to find them."""
    if sum(len(each.nodes) for each in plan.graphs) > _MOST_NAMED:
        return {}
    position = next(at for at, each in enumerate(plan.graphs) if each is graph)
    return {node: label.name for node, label in labels_in(view, position).items() if label.name}


def _trail(within: str) -> list[dict[str, str]]:
    """The subworkflows round a graph, outermost first, each named with the items that it runs for."""
    trail, items = [], []
    for scope in scopes_of(within):
        name = split_id(scope.owner)[1]
        if scope.kind == "iteration":
            items.append(f"{name} [{index_or_key(scope.iteration)}]")
        elif scope.kind == "graph":
            trail.append({"operation": scope.owner, "label": " ".join([*items, name])})
            items = []
    return trail


def _sort_of(plan: DrawnPlan, graph: DrawnGraph, node: DrawnNode) -> dict[str, Any]:
    """`holds` names the nodes inside a loop or a subworkflow, at any depth, so that a search finds them."""
    kind = describe(node)["kind"]
    if (child := _child_of(plan, node)) is not None:
        kind = child.id
    holds = dict.fromkeys(_held(plan, graph, node, set()))
    return {"type": node.type, "kind": kind, "body": node.loop and node.loop.body, "holds": list(holds)}


def _held(plan: DrawnPlan, graph: DrawnGraph, node: DrawnNode, seen: set[int]) -> Iterator[str]:
    bodies = graph.bodies(node)
    yield from (body.id for body in bodies)
    child = _child_of(plan, bodies[-1] if bodies else node)
    if child is not None and id(child) not in seen:
        seen.add(id(child))
        for inner in child.boxes:
            yield inner.id
            yield from _held(plan, child, inner, seen)


def _child_of(plan: DrawnPlan, node: DrawnNode) -> DrawnGraph | None:
    child = node.subworkflow
    return None if child is None or child.graph is None else plan.graphs[child.graph]
