"""Builds the fields that a resume or a fork starts with."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from msgspec.structs import replace

from chordal.history.view import RunView
from chordal.reuse.effect_items import KeyLists, effect_items
from chordal.reuse.prior_results import reachable
from chordal.rules.actions import event_ports
from chordal.rules.digests import duplicate_digests
from chordal.rules.graph_index import OperationRef, Program
from chordal.rules.operations import left_in_place
from chordal_shared.errors import Refused
from chordal_shared.model import fields
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.operation_id import is_call, is_named_by, stable_id, step_of
from chordal_shared.model.plan import Node
from chordal_shared.model.prior_results import PriorResult
from chordal_shared.model.records import Signal
from chordal_shared.suggestions import did_you_mean


class SourceRun:
    """What is needed of the run that was named, which need not be its family's latest."""

    def __init__(self, view: RunView) -> None:
        self.program = view.program
        self.succeeded = {stable_id(name) for name, op in view.operations() if op.state == SUCCEEDED}
        events = {node.wait.event for node in _nodes_of(self.program) if node.wait and node.wait.event}
        signals = ((event, view.get(fields.SIGNAL + event, Signal)) for event in events)
        self.signals = {event: view.values(signal.outputs) for event, signal in signals if signal}

    def locate_effect(self, operation: str) -> OperationRef | None:
        """None unless it made the effect, or took it over."""
        has_it = operation in self.succeeded or step_of(operation) in self.succeeded
        return reachable(self.program, operation) if has_it else None

    def signals_for(self, program: Program, rerun: Collection[str]) -> dict[str, dict[str, Any]]:
        """The signals whose events the new plan waits for in the same way."""
        waits = [(node.wait.event, node.id) for node in _nodes_of(program) if node.wait]
        events = {event for event, _ in waits} - {event for event, node in waits if node in rerun}
        return {
            event: outputs
            for event, outputs in self.signals.items()
            if event in events and event_ports(program.plan, event) == event_ports(self.program.plan, event)
        }


def _nodes_of(program: Program) -> list[Node]:
    return [node for graph in program.plan.graphs for node in graph.nodes.values()]


def forget_results(priors: dict[str, PriorResult], program: Program, rerun: Collection[str]) -> None:
    """Drops the results of the nodes and operations in `rerun`. Effects are never forgotten."""
    nodes = {node.id for node in _nodes_of(program)}
    for name in rerun:
        if name not in nodes and reachable(program, name) is None:
            raise Refused(f"there is no node {name!r} to run again{did_you_mean(name, nodes)}")
        named = {operation: prior for operation, prior in priors.items() if is_named_by(operation, name)}
        if named and all(prior.effect for prior in named.values()):
            raise Refused(f"{name!r} has had its effect, so it cannot run again", code="CH-1043")
        for operation, prior in named.items():
            # A later member may need the answers to a step's calls again.
            results, may_renew = prior.successes if is_call(operation) else (), prior.key_use is not None
            priors[operation] = replace(
                prior, successes=results, failure=None, may_renew=may_renew, rerun=True
            )


def renamed_effects(
    priors: Mapping[str, PriorResult], before: Program, program: Program, *, is_typed: bool
) -> dict[str, str]:
    """Effects that have lost their place in the plan while their step has gained one, with the refusal.

    In a typed workflow, renaming a function renames both its step and its node. So there, a new step that is
    like one that has gone is taken for it.
    """
    known = {(node.id, node.impl) for node in _nodes_of(before)}
    ids = {(node.id, node.impl) for node in _nodes_of(program)}
    newcomers = {impl: node for node, impl in sorted(ids - known, key=str)}
    earlier_steps, steps = {impl for _, impl in known}, {impl for _, impl in ids}
    new_steps = [
        node for node in _nodes_of(program) if is_typed and node.impl and node.impl not in earlier_steps
    ]
    refusals = {}
    for operation, prior in priors.items():
        effect = prior.effect
        if effect and (was := reachable(before, operation)) and not reachable(program, operation):
            other = was.node.id if (was.node.id, effect.impl) in ids else newcomers.get(effect.impl)
            if other is not None:
                refusals[operation] = (
                    f"it had its effect in run {effect.run!r} and has no place in the new document, where "
                    f"{other!r} calls the same step and could repeat it; keep the ids of its node and loops"
                )
            elif effect.impl not in steps and (heir := _most_alike(was, new_steps)):
                refusals[operation] = (
                    f"it had its effect in run {effect.run!r}, its step {effect.impl!r} is gone, and the new "
                    f"step {heir.impl!r} could be the same one under another name; keep the old function's "
                    "name and its call, whose effect will not be made again"
                )
    return refusals


def _most_alike(was: OperationRef, nodes: list[Node]) -> Node | None:
    """A node that takes the same types as the operation's step, or else that is not idempotent either."""
    old = next((around.node for around in was.outwards() if around.node.impl), was.node)
    types = [port.type for port in old.inputs]
    alike = [node for node in nodes if [port.type for port in node.inputs] == types]
    return next(iter(alike or (node for node in nodes if not (node.idempotent or old.idempotent))), None)


def fields_for(
    priors: Mapping[str, PriorResult], source: SourceRun, program: Program, lists: KeyLists
) -> dict[str, object]:
    """The prior results, and the indexes of their effects that the rules need."""
    effects = {operation: prior.effect for operation, prior in priors.items() if prior.effect}
    indexes = defaultdict(list)
    for operation, effect in effects.items():
        for digest in duplicate_digests(operation, effect.step, effect.inputs, effect.items):
            indexes[fields.DUPLICATES + digest].append(operation)
        if is_call(operation):
            indexes[fields.PRIOR_CALLS + step_of(operation)].append(operation)
    return {
        **{fields.PRIOR_RESULT + name: prior for name, prior in priors.items()},
        **{field: tuple(operations) for field, operations in indexes.items()},
        **effect_items(priors, source.locate_effect, program, lists),
        **_to_be_undone(priors, program),
    }


def _to_be_undone(priors: Mapping[str, PriorResult], program: Program) -> dict[str, object]:
    """Lists the effects that a compensator covers. For one that has lost its place, the old plan counts."""
    operations = [
        name
        for name, prior in priors.items()
        if (effect := prior.effect or prior.applied)
        and (left_in_place.covers_of(at) if (at := reachable(program, name)) else effect.covered)
    ]
    listed = fields.COVERED_EARLIER
    items = {fields.item_field(listed, position): name for position, name in enumerate(operations, 1)}
    return {listed: len(operations), **items}
