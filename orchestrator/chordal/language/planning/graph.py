"""Writes one valid document as a `Graph` of the plan."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from chordal.language.document import elements
from chordal.language.document.elements import EdgeElement, ExpressionText, NodeElement
from chordal.language.document.locations import resolve
from chordal.language.planning.joins import find_bypasses, find_losers
from chordal.language.validation.analysis import Analysis
from chordal.language.validation.declarations import as_mapping
from chordal.language.validation.extensions import items_in, limits_of, may_be_cached
from chordal.language.validation.index import our_extension
from chordal_shared.amounts import TOKENS
from chordal_shared.model import plan

T = TypeVar("T", bound=plan.Model)


class GraphWriter:
    """Writes a graph, given each node's pinned subworkflow and security, and the nodes never to run twice."""

    def __init__(
        self,
        analysis: Analysis,
        subworkflows: Mapping[str, plan.Subworkflow],
        unrepeatable: set[str],
        security: Mapping[str, plan.Security],
    ) -> None:
        self.analysis, self.index, self.flow = analysis, analysis.index, analysis.flow
        self.expressions, self.dependencies = analysis.expressions, analysis.dependencies
        self.subworkflows, self.unrepeatable, self.security = subworkflows, unrepeatable, security
        self.bypasses = find_bypasses(self.flow)
        self.losers = find_losers(analysis)
        self.targets: dict[str, list[str]] = defaultdict(list)
        self.watchers: dict[str, list[str]] = defaultdict(list)
        for name, watched in self.dependencies.watches.items():
            for other in watched:
                self.watchers[other].append(name)

    def write(self, location: str | None) -> plan.Graph:
        index, written = self.index, self.index.nodes.values()
        ways_in = [self._ways_in(node) for node in written]  # First, since this fills `targets`.
        nodes = {node.id: self._node(node, *ways) for node, ways in zip(written, ways_in, strict=True)}
        sources = [node for node in written if node.type == "source" and not node.impl]
        sinks = [node for node in written if node.type == "sink"]
        return plan.Graph(
            id=index.document.id,
            nodes=nodes,
            roots=tuple(name for name, node in nodes.items() if not node.sources),
            inputs=_boundary([(node.id, port.name) for node in sources for port in node.outputs]),
            outputs=_boundary([(node.id, port.name) for node in sinks for port in node.inputs]),
            resources={name: _resource(resource) for name, resource in index.resources.items()},
            artifacts={name: _artifact(artifact, location) for name, artifact in index.artifacts.items()},
        )

    def _ways_in(self, node: NodeElement) -> tuple[tuple[plan.Link, ...], tuple[str, ...], int]:
        """The node's links, the other nodes that it awaits, and how many nodes it waits for in all."""
        name, flow = node.id, self.flow
        links = [self._link(edge, edge.type, name) for edge in flow.incoming.get(name, ())]
        if name in flow.chosen_by and name not in flow.entries:
            links += [plan.Link("case", decision) for decision in flow.chosen_by[name]]
        if invariants := flow.invariants.get(name):
            links += [self._link(edge, "invariant", name) for edge in invariants if edge.type == "data"]
        sources = {link.source for link in links}
        awaits: tuple[str, ...] = ()
        if read := self.dependencies.awaits.get(name):
            joins_all = node.join_policy == "all" and name not in flow.handling and name not in flow.chosen_by
            awaits = tuple([other for other in read if not (joins_all and other in sources)])
        sources.update(awaits, flow.owners.get(name, ()), *[link.awaits for link in links if link.awaits])
        for source in sources:
            self.targets[source].append(name)
        return tuple(links), awaits, len(sources)

    def _link(self, edge: EdgeElement, kind: Any, target: str) -> plan.Link:
        bypassed = kind not in ("error", "dependency") and (edge.source, target) in self.bypasses
        condition = _compiled(edge.condition)
        waits = self.dependencies.link_awaits.get(edge.at, ()) if condition and kind != "invariant" else ()
        required = self.index.feeds_required_input(edge)
        if kind == "invariant":
            required = required and target in self.flow.loops_around_body(edge.target)
        ports = (edge.from_port, edge.to_port) if edge.type == "data" else (None, None)
        return plan.Link(kind, edge.source, condition, tuple(waits), *ports, required, bypassed)

    def _node(
        self, node: NodeElement, links: tuple[plan.Link, ...], awaits: tuple[str, ...], sources: int
    ) -> plan.Node:
        name, flow = node.id, self.flow
        return plan.Node(
            id=name,
            type=node.type,
            impl=node.step,
            idempotent=node.idempotent,
            inputs=tuple(map(_port, node.inputs)) if node.inputs else (),
            outputs=tuple(map(_port, node.outputs)) if node.outputs else (),
            guard=_compiled(node.guard.when) if node.guard else None,
            flows=name not in flow.not_top_level,
            entry=name in flow.entries,
            quorum=None if node.join_policy == "all" else 1 if node.join_policy == "any" else node.quorum,
            links=links,
            awaits=awaits,
            owners=flow.owners.get(name, ()),
            sources=sources,
            targets=tuple(self.targets.get(name, ())),
            watchers=tuple(self.watchers.get(name, ())),
            losers=self.losers.get(name, ()),
            subworkflow=self.subworkflows.get(name),
            security=self.security.get(name),
            **self._rarer_parts(node),
        )

    def _rarer_parts(self, node: NodeElement) -> dict[str, Any]:
        name, flow = node.id, self.flow
        parts: dict[str, Any] = {}
        if node.config:
            parts["config"] = as_mapping(node.config)
        if retry := node.retry or (node.extensions and node.retry_policy):
            is_safe = node.retry is None and node.type not in elements.CONTROL_TYPES
            if is_safe or name not in self.unrepeatable:
                except_on = getattr(retry, "except_on", None) or ()
                parts["retry"] = _copy(plan.Retry, retry, except_on=except_on, safe=is_safe)
        if node.extensions and (approval := node.approval):
            parts["approval"] = _approval(approval)
        if node.timeout:
            parts["timeout"] = plan.Timeout(node.timeout.duration, node.timeout.on_timeout)
        if node.cases:
            parts["cases"] = tuple(plan.Route(c.to, _compiled(c.when)) for c in node.cases.in_order())
        if name in flow.handlers:
            parts["handlers"] = _routes(flow.handlers[name])
        if name in flow.compensations:
            parts["compensators"] = _routes(flow.compensations[name])
        if node.loop:
            parts["loop"] = _loop(node.loop, items_in(node.extensions))
        if wait := node.wait:
            watches = tuple(self.dependencies.watches.get(name, ()))
            parts["wait"] = plan.Wait(wait.duration, wait.event, _compiled(wait.until), watches)
        if node.resource_refs:
            parts["resources"] = tuple((use.role or use.ref, use.ref) for use in node.resource_refs)
        if node.artifact_refs:
            parts["artifacts"] = tuple((use.ref, use.direction) for use in node.artifact_refs)
            parts["addresses"] = self.expressions.addresses.get(name, {})
        if (self.index.defaults or node.extensions) and node.step:
            parts |= _settings(node, self.analysis)
        return parts


def _settings(node: NodeElement, analysis: Analysis) -> dict[str, Any]:
    """The fields of a plan's node that come from its extension, laid over the document's."""
    own, defaults = our_extension(node.extensions), analysis.index.defaults
    keys, weights = analysis.expressions.limit_keys, analysis.expressions.limit_weights

    def nearest(name: str) -> Any:
        return getattr(own, name, None) or getattr(defaults, name, None)

    settings: dict[str, Any] = {}
    if queue := nearest("queue"):
        settings["queue"] = queue.name
    if priority := nearest("priority"):
        settings["priority"] = priority.level
    for request in filter(None, (getattr(holder, "request", None) for holder in (defaults, own))):
        given = {"millicpus": request.cpus, "memory": request.memory}
        settings |= {name: amount for name, amount in given.items() if amount}
    if cache := nearest("cache"):
        settings["cache"] = cache.enabled and may_be_cached(node)
    if effects := nearest("effects"):
        kinds = [kind for kind in ("files", "network") if getattr(effects, kind)]
        settings["effects"] = (*kinds, *sorted({f"service:{service.name}" for service in effects.services}))
    if environment := nearest("environment"):
        settings["environment"] = plan.Environment(
            variables=tuple(sorted({variable.name for variable in environment.variables})),
            packages=tuple(sorted({package.name for package in environment.packages})),
            image=environment.image,
        )
    settings["limits"] = tuple(
        _copy(
            plan.Limit,
            limit,
            key=keys.get((node.id, limit.name)),
            per=limit.per or 1.0,
            weight=weights.get((node.id, limit.name)),
            unit=limit.unit or TOKENS,
        )
        for limit in limits_of(node, defaults)
    )
    return settings


def _compiled(attribute: ExpressionText | None) -> plan.Expression | None:
    return attribute.compiled if attribute else None


def _port(port: elements.PortElement) -> plan.Port:
    value, default = _compiled(port.value), _compiled(port.default)
    description = " ".join(port.description.text.split()) if port.description else None
    return plan.Port(port.name, port.type, port.required, value, default, description)


def _routes(edges: Iterable[EdgeElement]) -> tuple[plan.Route, ...]:
    return tuple(plan.Route(edge.target, _compiled(edge.condition)) for edge in edges)


def _copy(kind: type[T], element: elements.Element, **given: Any) -> T:
    """A part of the plan. Each field that is not given is the element's field of the same name."""
    return kind(**{name: getattr(element, name) for name in kind.__struct_fields__ - given.keys()}, **given)


def _loop(loop: elements.LoopElement, items: elements.ItemsElement | None) -> plan.Loop:
    assert loop.body
    conditional = loop.kind in ("while", "until")
    return _copy(
        plan.Loop,
        loop,
        body=loop.body.ref,
        over=_compiled(loop.over) if loop.kind == "forEach" else None,
        condition=_compiled(loop.condition) if conditional else None,
        count=loop.count if loop.kind == "times" else None,
        max_concurrency=1 if conditional else loop.max_concurrency,
        key=_compiled(items.key) if items else None,
        ordered_by=_compiled(items.ordered_by) if items else None,
        max_failures=items.max_failures if items else None,
    )


def _approval(approval: elements.ApprovalElement) -> plan.Approval:
    def names(approvers: Iterable[elements.ApproverElement]) -> tuple[plan.Expression, ...]:
        return tuple(filter(None, (_compiled(approver.name) for approver in approvers)))

    escalations = tuple(plan.Escalation(each.after, names(each.approvers)) for each in approval.escalations)
    return _copy(plan.Approval, approval, approvers=names(approval.approvers), escalations=escalations)


def _boundary(ports: list[tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """A port goes by its own name, or by `node.port` where that name would be ambiguous."""
    uses = Counter(name for node, port in ports for name in (port, f"{node}.{port}"))
    return {port if uses[port] == 1 else f"{node}.{port}": (node, port) for node, port in ports}


def _resource(resource: elements.ResourceElement) -> plan.Resource:
    ref, store = (resource.credential.ref, resource.credential.store) if resource.credential else (None, None)
    properties = as_mapping(resource.properties)
    return _copy(plan.Resource, resource, properties=properties, credential_ref=ref, credential_store=store)


def _artifact(artifact: elements.ArtifactElement, location: str | None) -> plan.Artifact:
    uri = resolve(artifact.uri, location) if artifact.uri else None
    return _copy(plan.Artifact, artifact, uri=uri, properties=as_mapping(artifact.properties))
