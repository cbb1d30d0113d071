"""Validates documents offline: no subworkflow or artifact is opened."""

from collections.abc import Mapping

from chordal.language.document.elements import SubworkflowElement
from chordal.language.document.limits import DEFAULT_LIMITS, DocumentLimits
from chordal.language.document.locations import canonical, resolve
from chordal.language.findings import DocumentFinding, Findings, quote
from chordal.language.validation.analysis import Check, analyse, collector_paused
from chordal.language.validation.graphs import components, cycle_through


def validate_documents(
    files: Mapping[str, bytes], limits: DocumentLimits = DEFAULT_LIMITS, check: Check | None = None
) -> list[DocumentFinding]:
    """The findings of each file, given by its path or URL. Recursion is looked for among these alone."""
    reports = {name: Findings(name, source) for name, source in files.items()}
    names = {canonical(name): name for name in files}
    uses: list[tuple[str, str, SubworkflowElement]] = []
    with collector_paused():
        for name, source in files.items():
            analysis = analyse(source, name, reports[name], limits, check)
            for node in analysis.index.document.nodes if analysis else ():
                if (use := node.subworkflow) and (child := canonical(resolve(use.href, name))) in names:
                    uses.append((name, names[child], use))
            del analysis  # Before the next is made, and before the collector is back to scan it.
        children: dict[str, list[str]] = {name: [] for name in files}
        for parent, child in dict.fromkeys(each[:2] for each in uses):
            children[parent].append(child)
        component = components(children)
        for parent, child, use in uses:
            if component[parent] == component[child]:
                report_recursion(reports[parent], use, cycle_through(children, component, parent, child))
        return [finding for report in reports.values() for finding in report.findings()]


def report_recursion(report: Findings, use: SubworkflowElement, cycle: str) -> None:
    message = f"the subworkflow {quote(use.href)} leads back to this document: {cycle}"
    report.error("HX-3002", use.at, message, use.href)
