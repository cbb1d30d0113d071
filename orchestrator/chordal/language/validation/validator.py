"""Validates documents offline: no subworkflow or artifact is opened."""

from collections.abc import Mapping

from chordal.language.document.limits import DEFAULT_LIMITS, DocumentLimits
from chordal.language.document.locations import canonical, resolve
from chordal.language.document.model import Subworkflow, TagIndex
from chordal.language.findings import Finding, Findings, quote
from chordal.language.validation.analysis import Check, analyse, collector_paused
from chordal.language.validation.graphs import components, cycle_through


def validate_documents(
    files: Mapping[str, bytes], limits: DocumentLimits = DEFAULT_LIMITS, check: Check | None = None
) -> list[Finding]:
    """`files` maps each path or URL to its bytes. Recursion is looked for among these files alone."""
    reports = {name: Findings(name, source) for name, source in files.items()}
    calls: list[tuple[str, str, str, TagIndex]] = []
    names = {canonical(name): name for name in files}
    with collector_paused():
        for name, source in files.items():
            for call in _subworkflows(source, name, reports[name], limits, check):
                if (callee := names.get(canonical(resolve(call.href, name)))) is not None:
                    calls.append((name, callee, call.href, call.at))
        _check_recursion(calls, reports)
        return [finding for report in reports.values() for finding in report.findings()]


def _subworkflows(
    source: bytes, name: str, report: Findings, limits: DocumentLimits, check: Check | None
) -> list[Subworkflow]:
    analysis = analyse(source, name, report, limits, check)
    return (
        [node.subworkflow for node in analysis.index.document.nodes if node.subworkflow] if analysis else []
    )


def _check_recursion(calls: list[tuple[str, str, str, TagIndex]], reports: Mapping[str, Findings]) -> None:
    successors: dict[str, list[str]] = {name: [] for name in reports}
    for caller, callee in dict.fromkeys(call[:2] for call in calls):
        successors[caller].append(callee)
    component = components(successors)
    for caller, callee, href, at in calls:
        if component[caller] == component[callee]:
            report_recursion(reports[caller], at, href, cycle_through(successors, component, caller, callee))


def report_recursion(report: Findings, at: TagIndex, href: str, cycle: str) -> None:
    report.error("HX-3002", at, f"the subworkflow {quote(href)} leads back to this document: {cycle}", href)
