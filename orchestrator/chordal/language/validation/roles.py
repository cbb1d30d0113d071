"""Keeps loop bodies and compensators out of the forward flow, and points out edges that surprise."""

from chordal.language.document.elements import EdgeElement
from chordal.language.findings import Findings
from chordal.language.validation.control_flow import ControlFlow
from chordal.language.validation.index import Index
from chordal_shared.model.plan import FORWARD


def check_roles(index: Index, edges: list[EdgeElement], flow: ControlFlow, report: Findings) -> None:
    _check_starts(index, flow, report)
    _check_compensates(index, flow, report)
    for edge in edges:
        chosen = edge.source in flow.chosen_by.get(edge.target, ())
        if edge.target in flow.compensators:
            _check_into_compensator(edge, flow, report)
        if edge.source in flow.not_top_level and edge.source not in flow.owners:
            message = f"{edge.label} is never followed: '{edge.source}' runs only to undo another node"
            report.warn("CH-2111", edge.at, message)
        elif edge.type == "control" and index.nodes[edge.source].cases and not chosen:
            message = f"{edge.label} is followed whichever case the decision '{edge.source}' chooses"
            report.warn("CH-2112", edge.at, message, edge.target)


def _check_starts(index: Index, flow: ControlFlow, report: Findings) -> None:
    entry, at = index.document.entry, index.document.at
    if entry in flow.loops_of_body:
        report.error("HX-3004", at, f"the entry '{entry}' is a loop's body; name the loop instead", entry)
    elif entry in flow.compensators:
        report.error("HX-2005", at, f"the entry '{entry}' is the target of a compensation edge", entry)
    for body in flow.loops_of_body:
        for case in flow.chosen_by.get(body, {}).values():
            message = f"decision '{case.source}': '{body}' is a loop's body, so point the case at the loop"
            report.error("HX-3004", case.at, message, body)


def _check_compensates(index: Index, flow: ControlFlow, report: Findings) -> None:
    for edges in flow.compensations.values():
        for edge in edges:
            declared = index.nodes[edge.target].compensates
            if declared in index.nodes and declared != edge.source:
                message = f"{edge.label} undoes '{edge.source}', but '{edge.target}' compensates '{declared}'"
                report.error("HX-2004", edge.at, message, declared)
            if edge.source == edge.target:
                report.error("HX-2005", edge.at, f"{edge.label}: a node cannot undo itself", edge.target)
    for name, node in index.nodes.items():
        if not node.compensates:
            continue
        if node.compensates not in index.nodes:
            message = f"node '{name}' compensates '{node.compensates}', which is not a node"
            report.error("HX-2004", node.at, message, node.compensates, index.nodes)
        elif name not in flow.compensators:
            message = f"node '{name}' undoes nothing without a compensation edge from '{node.compensates}'"
            report.warn("CH-2113", node.at, message, node.compensates)


def _check_into_compensator(edge: EdgeElement, flow: ControlFlow, report: Findings) -> None:
    own_loop = edge.target in flow.loops_of_body and edge.source in flow.loops_around_body(edge.target)
    if edge.type not in FORWARD or own_loop:
        return
    if edge.type != "dependency":
        advice = '; read values with value="${node.port}"' if edge.type == "data" else ""
        message = (
            f"{edge.label}: '{edge.target}' is a compensator, so no {edge.type} edge may lead to it{advice}"
        )
        report.error("HX-2005", edge.at, message, edge.target)
    elif edge.target in flow.not_top_level:
        report.warn("CH-2111", edge.at, f"{edge.label} has no effect on the compensator '{edge.target}'")
