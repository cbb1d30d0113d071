"""Writes one valid document as a `Graph` of the plan."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from chordal.language.document import model
from chordal.language.document.locations import resolve
from chordal.language.planning.joins import find_bypasses, find_losers
from chordal.language.planning.settings import node_settings
from chordal.language.validation.analysis import Analysis
from chordal.language.validation.declarations import as_mapping
from chordal.language.validation.index import our_extension
from chordal_shared.model import plan


def build_graph(
    analysis: Analysis,
    location: str | None,
    calls: Mapping[str, plan.Subworkflow],
    unrepeatable: set[str],
    security: Mapping[str, plan.Security],
) -> plan.Graph:
    """`calls` has each subworkflow node's child; `unrepeatable`, the nodes that must never run twice."""
    index = analysis.index
    nodes = _NodeWriter(analysis, calls, unrepeatable, security).write_all()
    sources = [node for node in index.nodes.values() if node.type == "source" and not node.impl]
    sinks = [node for node in index.nodes.values() if node.type == "sink"]
    return plan.Graph(
        id=index.document.id,
        nodes=nodes,
        roots=tuple(name for name, node in nodes.items() if not node.sources),
        inputs=_boundary([(node.id, port.name) for node in sources for port in node.outputs]),
        outputs=_boundary([(node.id, port.name) for node in sinks for port in node.inputs]),
        resources={name: _resource(resource) for name, resource in index.resources.items()},
        artifacts={name: _artifact(artifact, location) for name, artifact in index.artifacts.items()},
    )


class _NodeWriter:
    def __init__(
        self,
        analysis: Analysis,
        calls: Mapping[str, plan.Subworkflow],
        unrepeatable: set[str],
        security: Mapping[str, plan.Security],
    ) -> None:
        self.index, self.flow = analysis.index, analysis.flow
        self.formulas, self.timing = analysis.formulas, analysis.timing
        self.calls = calls
        self.unrepeatable = unrepeatable
        self.bypasses = find_bypasses(self.flow)
        self.losers = find_losers(analysis)
        self.defaults = our_extension(self.index.document.extensions)
        self.security = security
        self.targets: dict[str, list[str]] = defaultdict(list)
        self.watchers: dict[str, list[str]] = defaultdict(list)
        for name, watched in self.timing.watches.items():
            for other in watched:
                self.watchers[other].append(name)

    def write_all(self) -> dict[str, plan.Node]:
        ways_in = [self._ways_in(node) for node in self.index.nodes.values()]
        return {
            node.id: self._node(node, *ways)
            for node, ways in zip(self.index.nodes.values(), ways_in, strict=True)
        }

    def _ways_in(self, node: model.Node) -> tuple[tuple[plan.Link, ...], tuple[str, ...], int]:
        name, flow = node.id, self.flow
        links = [self._link(edge, edge.type, name) for edge in flow.incoming.get(name, ())]
        if name in flow.choosers and name not in flow.entries:
            links += [plan.Link("case", decision) for decision in flow.choosers[name]]
        if name in flow.invariants:
            links += [
                self._link(edge, "invariant", name) for edge in flow.invariants[name] if edge.type == "data"
            ]
        sources = {link.source for link in links}
        awaits: tuple[str, ...] = ()
        if read := self.timing.awaits.get(name):
            waits_for_all = (
                node.join_policy == "all" and name not in flow.handling and name not in flow.choosers
            )
            awaits = tuple([other for other in read if not (waits_for_all and other in sources)])
        sources.update(awaits, flow.owners.get(name, ()), *[link.awaits for link in links if link.awaits])
        for source in sources:
            self.targets[source].append(name)
        return tuple(links), awaits, len(sources)

    def _link(self, edge: model.Edge, kind: Any, target: str) -> plan.Link:
        bypassed = kind not in ("error", "dependency") and (edge.source, target) in self.bypasses
        condition = _compiled(edge.condition)
        awaits = tuple(self.timing.link_awaits.get(edge.at, ())) if condition and kind != "invariant" else ()
        if edge.type != "data":
            return plan.Link(kind, edge.source, condition, awaits, bypassed=bypassed)
        required = self.index.feeds_required_input(edge)
        if kind == "invariant":
            required = required and target in self.flow.loops_around_body(edge.target)
        return plan.Link(
            kind, edge.source, condition, awaits, edge.from_port, edge.to_port, required, bypassed
        )

    def _node(
        self, node: model.Node, links: tuple[plan.Link, ...], awaits: tuple[str, ...], sources: int
    ) -> plan.Node:
        name, flow = node.id, self.flow
        return plan.Node(
            id=name,
            type=node.type,
            impl=node.step,
            idempotent=node.idempotent,
            inputs=_ports(node.inputs) if node.inputs else (),
            outputs=_ports(node.outputs) if node.outputs else (),
            guard=_compiled(node.guard.when) if node.guard else None,
            flows=name not in flow.idle,
            entry=name in flow.entries,
            quorum=None if node.join_policy == "all" else 1 if node.join_policy == "any" else node.quorum,
            links=links,
            awaits=awaits,
            owners=flow.owners.get(name, ()),
            sources=sources,
            targets=tuple(self.targets.get(name, ())),
            watchers=tuple(self.watchers.get(name, ())),
            losers=self.losers.get(name, ()),
            subworkflow=self.calls.get(name),
            security=self.security.get(name),
            **self._rarer_parts(node),
        )

    def _rarer_parts(self, node: model.Node) -> dict[str, Any]:
        name, flow = node.id, self.flow
        parts: dict[str, Any] = {}
        if node.config:
            parts["config"] = as_mapping(node.config)
        if node.retry and name not in self.unrepeatable:
            parts["retry"] = _retry(node.retry)
        if node.timeout:
            parts["timeout"] = plan.Timeout(node.timeout.duration, node.timeout.on_timeout)
        if node.cases:
            parts["cases"] = tuple(
                plan.Route(case.to, _compiled(case.when)) for case in node.cases.in_order()
            )
        if name in flow.handlers:
            parts["handlers"] = _routes(flow.handlers[name])
        if name in flow.compensations:
            parts["compensators"] = _routes(flow.compensations[name])
        if node.loop:
            parts["loop"] = _loop(node.loop)
        if wait := node.wait:
            watches = tuple(self.timing.watches.get(name, ()))
            parts["wait"] = plan.Wait(wait.duration, wait.event, _compiled(wait.until), watches)
        if node.resource_refs:
            parts["resources"] = tuple((use.role or use.ref, use.ref) for use in node.resource_refs)
        if node.artifact_refs:
            parts["artifacts"] = tuple((use.ref, use.direction) for use in node.artifact_refs)
            parts["addresses"] = self.formulas.addresses.get(name, {})
        if (self.defaults or node.extensions) and node.step:
            parts |= node_settings(node, self.defaults, self.formulas.limit_keys)
        return parts


def _compiled(formula: model.Formula | None) -> plan.Expression | None:
    return formula.compiled if formula else None


def _ports(ports: Sequence[model.Port]) -> tuple[plan.Port, ...]:
    return tuple(
        [
            plan.Port(
                port.name,
                port.type,
                port.required,
                port.value.compiled if port.value else None,
                port.default.compiled if port.default else None,
                " ".join(port.description.text.split()) if port.description else None,
            )
            for port in ports
        ]
    )


def _routes(edges: Iterable[model.Edge]) -> tuple[plan.Route, ...]:
    return tuple(plan.Route(edge.target, _compiled(edge.condition)) for edge in edges)


def _retry(retry: model.Retry) -> plan.Retry:
    return plan.Retry(**{name: getattr(retry, name) for name in plan.Retry.__struct_fields__})


def _loop(loop: model.Loop) -> plan.Loop:
    assert loop.body
    conditional = loop.kind in ("while", "until")
    return plan.Loop(
        kind=loop.kind,
        body=loop.body.ref,
        max_iterations=loop.max_iterations,
        over=_compiled(loop.over) if loop.kind == "forEach" else None,
        condition=_compiled(loop.condition) if conditional else None,
        count=loop.count if loop.kind == "times" else None,
        var=loop.var,
        index_var=loop.index_var,
        max_concurrency=1 if conditional else loop.max_concurrency,
        on_item_failure=loop.on_item_failure,
    )


def _boundary(ports: list[tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """A port goes by its own name, or by `node.port` where that name would be ambiguous."""
    uses = Counter(name for node, port in ports for name in (port, f"{node}.{port}"))
    return {port if uses[port] == 1 else f"{node}.{port}": (node, port) for node, port in ports}


def _resource(resource: model.Resource) -> plan.Resource:
    credential = resource.credential
    return plan.Resource(
        id=resource.id,
        type=resource.type,
        name=resource.name,
        provider=resource.provider,
        uri=resource.uri,
        properties=as_mapping(resource.properties),
        credential_ref=credential.ref if credential else None,
        credential_store=credential.store if credential else None,
    )


def _artifact(artifact: model.Artifact, location: str | None) -> plan.Artifact:
    return plan.Artifact(
        id=artifact.id,
        type=artifact.type,
        name=artifact.name,
        uri=resolve(artifact.uri, location) if artifact.uri else None,
        media_type=artifact.media_type,
        digest=artifact.digest,
        classification=artifact.classification,
        properties=as_mapping(artifact.properties),
    )
