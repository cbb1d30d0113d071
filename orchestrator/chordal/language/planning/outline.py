"""What a plan will do, for a person to check before it runs."""

import msgspec

from chordal.language.expressions.formulas import formula_of
from chordal.language.planning.chords import PlannedChord, planned_chords
from chordal.language.planning.terms import terms_of
from chordal_shared.errors import ChordalError, Refused, StepError
from chordal_shared.model.attempt import Contract
from chordal_shared.model.plan import Graph, Node, Plan
from chordal_shared.steps.registry import Registry, check_builtin
from chordal_shared.steps.retries import check_retry


class PlannedOperation(msgspec.Struct, frozen=True, omit_defaults=True):
    """One node of the outline. Unless its code was `inspected`, the guarantee is the document's."""

    workflow: str
    node: str
    type: str
    after: list[str]
    loops: tuple[str, ...] = ()
    impl: str | None = None
    queue: str | None = None
    guarantee: str | None = None
    idempotent: bool | None = None
    probe: bool | None = None
    inspected: bool | None = None
    effects: tuple[str, ...] | None = None
    terms: tuple[str, ...] = ()
    """Its retry policy, limits and approvers, in words."""


class Outline(msgspec.Struct, frozen=True):
    workflow: str
    fingerprints: dict[str, str]
    operations: list[PlannedOperation]
    chords: list[PlannedChord]
    warnings: list[str]
    evidence: str = "planned"


def outline(plan: Plan, registry: Registry) -> Outline:
    operations = [_operation(graph, node, registry) for graph in plan.graphs for node in graph.nodes.values()]
    return Outline(
        workflow=plan.graphs[0].id,
        fingerprints={"graph": plan.graph_fingerprint, "plan": plan.fingerprint},
        operations=operations,
        chords=[chord for graph in plan.graphs for chord in planned_chords(graph)],
        warnings=list(filter(None, map(_warning, operations))),
    )


def width(plan: Plan) -> int:
    """About how many steps may be ready together."""
    fans = [len(graph.roots) for graph in plan.graphs]
    nodes = [node for graph in plan.graphs for node in graph.nodes.values()]
    more = (node.loop.max_concurrency - 1 for node in nodes if node.loop)
    return max(fans) + sum(more) + sum(max(len(node.targets) - 1, 0) for node in nodes)


def _operation(graph: Graph, node: Node, registry: Registry) -> PlannedOperation:
    after = list(dict.fromkeys(link.source for link in node.links))
    planned = PlannedOperation(
        graph.id,
        node.id,
        "formula" if formula_of(node) else node.type,
        after,
        node.owners,
        terms=terms_of(node),
    )
    if node.impl is None:
        return planned
    check_builtin(node)
    step = registry.get(node.impl)
    try:
        contract = (step.contract_for(node.config) if step else Contract()).under(node)
    except (StepError, ChordalError) as error:
        raise Refused(f"node {node.id!r}: {error.message}", code=error.code) from None
    if node.type == "human":
        contract = Contract().under(node)
    check_retry(node, step_is_idempotent=contract.idempotent)
    return msgspec.structs.replace(
        planned,
        impl=node.impl,
        queue=node.queue,
        guarantee=contract.guarantee,
        idempotent=contract.idempotent,
        probe=contract.probe,
        inspected=step is not None,
        effects=node.effects,
    )


def _warning(operation: PlannedOperation) -> str | None:
    name = repr(operation.node)
    if operation.impl is None and operation.type in ("task", "transform"):
        return f"{name} has no impl, so it can be simulated but not run"
    if operation.idempotent is False and not operation.probe and operation.type != "human":
        lack = "has no probe" if operation.inspected else "has no probe that is known without --steps"
        return f"{name} is not idempotent and {lack}: an unknown effect will hold the run for a person"
    return None
