"""Checks that references between nodes resolve, and that ports and joins are fed as they need."""

import re
from collections import Counter
from collections.abc import Sequence

from chordal.language.document.elements import EdgeElement, Element, NodeElement, PortElement
from chordal.language.findings import Findings, quote
from chordal.language.validation.index import Index
from chordal_shared.model.plan import FORWARD

_TYPE_PARTS = re.compile(r"[<>,]|[^<>,]+")
Feeds = dict[tuple[str, str], EdgeElement]
"""The data edge into each input, by node and port."""


def check_wiring(index: Index, report: Findings) -> list[EdgeElement]:
    """Checks the edges, inputs and joins. Returns the edges whose two ends exist."""
    document, nodes = index.document, index.nodes
    if document.entry is not None:
        _check_name(document.entry, "the entry", document, index, report)
    edges = []
    fed: Feeds = {}
    for edge in document.edges:
        if edge.source in nodes and edge.target in nodes:
            edges.append(edge)
        else:
            _check_name(edge.source, f"{edge.label}: from", edge, index, report)
            _check_name(edge.target, f"{edge.label}: to", edge, index, report)
        if edge.type == "data":
            _check_data_edge(edge, fed, index, report)
        elif edge.from_port or edge.to_port:
            message = (
                f'{edge.label} is a {edge.type} edge, so its ports carry nothing; is type="data" missing?'
            )
            report.warn("CH-2102", edge.at, message)
    _check_redundancy(edges, fed, report)
    incoming = Counter(edge.target for edge in document.edges if edge.type in FORWARD)
    for node in nodes.values():
        for port in node.inputs:
            _check_input(node, port, fed.get((node.id, port.name)), report)
        if node.quorum is not None or node.join_policy == "quorum":
            _check_quorum(node, incoming[node.id], report)
        for case in node.cases.in_order() if node.cases else ():
            _check_name(case.to, f"decision '{node.id}': the target", case, index, report)
        if node.loop and node.loop.body:
            _check_name(node.loop.body.ref, f"loop '{node.id}': the body", node.loop.body, index, report)
    return edges


def _check_name(name: str, subject: str, element: Element, index: Index, report: Findings) -> None:
    if name and name not in index.nodes:
        report.error("HX-2001", element.at, f"{subject} {quote(name)} is not a node", name, index.nodes)


def _check_data_edge(edge: EdgeElement, fed: Feeds, index: Index, report: Findings) -> None:
    if not (edge.from_port and edge.to_port):
        missing = ["fromPort"] * (not edge.from_port) + ["toPort"] * (not edge.to_port)
        report.error("HX-2301", edge.at, f"{edge.label} carries data, so it needs {' and '.join(missing)}")
    produced = index.outputs.get((edge.source, edge.from_port or ""))
    consumed = index.inputs.get((edge.target, edge.to_port or ""))
    if not produced and edge.from_port and (source := index.nodes.get(edge.source)):
        message = f"{edge.label}: fromPort '{edge.from_port}' is not an output of '{edge.source}'"
        report.error("HX-2302", edge.at, message, edge.from_port, _names(source.outputs))
    if not consumed and edge.to_port and (target := index.nodes.get(edge.target)):
        message = f"{edge.label}: toPort '{edge.to_port}' is not an input of '{edge.target}'"
        report.error("HX-2303", edge.at, message, edge.to_port, _names(target.inputs))
    if consumed and (first := fed.setdefault((edge.target, consumed.name), edge)) is not edge:
        message = f"{edge.label}: input '{consumed.name}' of '{edge.target}' is already fed by {first.label}"
        report.error("HX-2304", edge.at, message, consumed.name)
    if not (produced and consumed):
        return
    if produced.type and consumed.type and not accepts(consumed.type, produced.type):
        message = (
            f"{edge.label}: output '{produced.name}' is {quote(produced.type)}, "
            f"but input '{consumed.name}' takes {quote(consumed.type)}"
        )
        report.error("HX-3201", edge.at, message, produced.type)
    if index.nodes[edge.source].may_be_skipped and index.feeds_required_input(edge):
        message = (
            f"{edge.label}: if '{edge.source}' is skipped, the required input '{consumed.name}' has no value "
            "and its node fails; give the input a default"
        )
        report.warn("HX-4101", edge.at, message, consumed.name)


def _names(ports: Sequence[PortElement]) -> list[str]:
    return [port.name for port in ports[:1000]]


def accepts(wanted: str, given: str) -> bool:
    """Whether one type takes another: `json` takes any, and `number` takes `integer`, at any depth."""
    if wanted == given:
        return True
    parts = _TYPE_PARTS.findall(given)[::-1]
    for part in _TYPE_PARTS.findall(wanted):
        if not parts:
            return False
        if part == "json":
            depth = 0
            while parts and (depth or parts[-1] not in ",>"):
                depth += {"<": 1, ">": -1}.get(parts.pop(), 0)
        elif (other := parts.pop()) != part and (part, other) != ("number", "integer"):
            return False
    return not parts


def _check_redundancy(edges: list[EdgeElement], fed: Feeds, report: Findings) -> None:
    carrying = {(edge.source, edge.target) for edge in fed.values()}
    for edge in edges if carrying else ():
        if edge.type == "control" and not edge.condition and (edge.source, edge.target) in carrying:
            message = f"{edge.label} repeats the order that a data edge between the same nodes already gives"
            report.warn("CH-2107", edge.at, message)


def _check_input(node: NodeElement, port: PortElement, edge: EdgeElement | None, report: Findings) -> None:
    if edge and port.value:
        message = f"node '{node.id}': input '{port.name}' has a value and is also fed by {edge.label}"
        report.error("HX-2102", port.at, message, port.name)
    elif port.required and not edge and not port.value and port.name:
        message = f"node '{node.id}': the required input '{port.name}' has no data edge and no value"
        if port.default:
            report.warn("CH-2108", port.at, f"{message}, so it always takes its default", port.name)
        else:
            report.error("HX-2101", port.at, message, port.name)


def _check_quorum(node: NodeElement, incoming: int, report: Findings) -> None:
    if node.quorum is None:
        report.error("HX-2401", node.at, f"node '{node.id}' has joinPolicy=\"quorum\", so it needs 'quorum'")
    elif node.quorum > incoming:
        message = (
            f"node '{node.id}': quorum {node.quorum} can never be met by "
            f"{incoming} incoming control, data and dependency edges"
        )
        report.error("HX-2402", node.at, message, str(node.quorum))
    elif node.join_policy != "quorum":
        message = f"node '{node.id}': quorum has no effect without joinPolicy=\"quorum\""
        report.warn("CH-2102", node.at, message, str(node.quorum))
