"""The fields that a resume or a fork starts with."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from chordal.history.view import RunView
from chordal.reuse.prior_results import place_in
from chordal.rules.actions import event_ports
from chordal.rules.digests import is_meant, item_places, likenesses
from chordal.rules.graph_index import CALL, Program, stable_id
from chordal.rules.operations import left_in_place
from chordal.rules.waits import Signal, signal_field
from chordal_shared.errors import Refused
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.plan import Node
from chordal_shared.model.prior_results import (
    PAST,
    Guarded,
    PriorEffect,
    PriorResult,
    calls_field,
    guarded_field,
    twins_field,
)
from chordal_shared.model.records import item_field
from chordal_shared.suggestions import did_you_mean


class Source:
    """What is needed of the run that was named, which need not be its family's latest."""

    def __init__(self, view: RunView) -> None:
        self.program = view.program
        self.succeeded = {stable_id(name) for name, op in view.operations() if op.state == SUCCEEDED}
        self.signals = {
            event: view.values(signal.outputs)
            for event in {node.wait.event for node in nodes_of(self.program) if node.wait and node.wait.event}
            if (signal := view.get(signal_field(event), Signal))
        }

    def has(self, operation: str) -> bool:
        """Whether it made the effect, or took it over."""
        return operation in self.succeeded or operation.partition(CALL)[0] in self.succeeded

    def signals_for(self, program: Program, rerun: Collection[str]) -> dict[str, dict[str, Any]]:
        """Those whose events the new plan waits for in the same way."""
        waits = [(node.wait.event, node.id) for node in nodes_of(program) if node.wait]
        events = {event for event, _ in waits} - {event for event, node in waits if node in rerun}
        return {
            event: outputs
            for event, outputs in self.signals.items()
            if event in events and event_ports(program.plan, event) == event_ports(self.program.plan, event)
        }


def nodes_of(program: Program) -> list[Node]:
    return [node for graph in program.plan.graphs for node in graph.nodes.values()]


def forget_results(pasts: dict[str, PriorResult], program: Program, rerun: Collection[str]) -> None:
    """`rerun` holds ids of nodes or operations. Effects are never forgotten."""
    nodes = {node.id for node in nodes_of(program)}
    for name in rerun:
        if name not in nodes and place_in(program, name) is None:
            raise Refused(f"there is no node {name!r} to run again{did_you_mean(name, nodes)}")
        named = {operation: past for operation, past in pasts.items() if is_meant(name, operation)}
        if named and all(past.effect for past in named.values()):
            raise Refused(f"{name!r} has had its effect, so it cannot run again", code="CH-1043")
        for operation, past in named.items():
            # A later member may need the answers to a step's calls again.
            results, may_renew = past.successes if CALL in operation else (), past.keyed is not None
            pasts[operation] = replace(past, successes=results, failure=None, may_renew=may_renew, rerun=True)


def renamed(pasts: Mapping[str, PriorResult], before: Program, program: Program) -> dict[str, str]:
    """Effects that have lost their place in the plan while their step has gained one, with the refusal."""
    known = {(node.id, node.impl) for node in nodes_of(before)}
    ids = {(node.id, node.impl) for node in nodes_of(program)}
    newcomers = {impl: node for node, impl in sorted(ids - known, key=str)}
    refusals = {}
    for operation, past in pasts.items():
        effect = past.effect
        if effect and (was := place_in(before, operation)) and not place_in(program, operation):
            heir = was.node.id if (was.node.id, effect.impl) in ids else newcomers.get(effect.impl)
            if heir is not None:
                refusals[operation] = (
                    f"it had its effect in run {effect.run!r} and has no place in the new document, where "
                    f"{heir!r} calls the same step and could repeat it; keep the ids of its node and loops"
                )
    return refusals


def fields_for(pasts: Mapping[str, PriorResult], source: Source, program: Program) -> dict[str, object]:
    effects = {operation: past.effect for operation, past in pasts.items() if past.effect}
    lists = defaultdict(list)
    for operation, effect in effects.items():
        for likeness in likenesses(operation, effect.step, effect.inputs, effect.items):
            lists[twins_field(likeness)].append(operation)
        if CALL in operation:
            lists[calls_field(operation.partition(CALL)[0])].append(operation)
    return {
        **{PAST + name: past for name, past in pasts.items()},
        **{field: tuple(operations) for field, operations in lists.items()},
        **_guarded_loops(effects, source),
        **_to_be_undone(pasts, program),
    }


def _to_be_undone(pasts: Mapping[str, PriorResult], program: Program) -> dict[str, object]:
    """Lists the effects that a compensator covers. For one that has lost its place, the old plan counts."""
    operations = [
        name
        for name, past in pasts.items()
        if (effect := past.effect or past.applied)
        and (left_in_place.covers_of(at) if (at := place_in(program, name)) else effect.covered)
    ]
    items = {
        item_field(left_in_place.INHERITED, position): name for position, name in enumerate(operations, 1)
    }
    return {left_in_place.INHERITED: len(operations), **items}


def _guarded_loops(effects: Mapping[str, PriorEffect], source: Source) -> dict[str, Guarded]:
    items: dict[str, dict[int, str]] = defaultdict(dict)
    nodes = defaultdict(set)
    for operation, effect in effects.items():
        if effect.doubt is None and source.has(operation) and (at := place_in(source.program, operation)):
            for body, item in zip(item_places(at), effect.items, strict=False):
                items[body.frame.stem][body.frame.index] = item
                nodes[body.frame.stem].add(at.node.id)
    return {guarded_field(loop): Guarded(items[loop], tuple(sorted(nodes[loop]))) for loop in items}
