"""Compiles a document, and the subworkflows that it names, into one immutable plan."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from chordal.language.document.elements import SubworkflowElement
from chordal.language.document.limits import DEFAULT_LIMITS, DocumentLimits
from chordal.language.document.locations import canonical, resolve
from chordal.language.findings import AnalysisStopped, DocumentFinding, Findings, InvalidDocument, quote
from chordal.language.planning.fingerprint import graph_fingerprint
from chordal.language.planning.graph import GraphWriter
from chordal.language.planning.security import securities
from chordal.language.planning.subworkflows import CannotLoad, check_digest, fetch
from chordal.language.validation.analysis import Analysis, Check, analyse, check_retries, collector_paused
from chordal.language.validation.validator import report_recursion
from chordal_shared.identities import digest
from chordal_shared.model.plan import PLAN_FORMAT, Graph, Plan, Security, Subworkflow

Fetch = Callable[[str, str | None, int], bytes]
"""Reads a subworkflow, as `subworkflows.fetch` does."""


class Planned(msgspec.Struct, frozen=True):
    """A plan with its sources and warnings. `documents[i]` is the source of `plan.graphs[i]`."""

    plan: Plan
    documents: tuple[bytes, ...]
    warnings: tuple[DocumentFinding, ...]


def plan_document(
    source: bytes,
    *,
    location: str | None = None,
    limits: DocumentLimits = DEFAULT_LIMITS,
    fetch: Fetch = fetch,
    check: Check | None = None,
) -> Planned:
    """Plans the document at the path or URL `location`, or raises `InvalidDocument`.

    `check` is applied to this document, and not to its subworkflows.
    """
    planner = _Planner(limits, fetch)
    with collector_paused():
        root = planner.compile(source, location, None, check)
        if isinstance(root, InvalidDocument):
            raise root
        graphs = tuple(planner.graphs[index] for index in range(len(planner.documents)))
        fingerprint = digest(msgspec.json.encode((PLAN_FORMAT, root.fingerprint, graphs)))
    warnings = {str(warning): warning for warning in planner.warnings}.values()
    plan = Plan(PLAN_FORMAT, graphs, root.fingerprint, fingerprint)
    return Planned(plan, tuple(planner.documents), tuple(warnings))


class _Compiled(NamedTuple):
    graph: int
    fingerprint: str
    repeatable: bool
    height: int
    """How many levels of subworkflows lie below it."""


class _Planner:
    """Each child is read once, and compiled once for each security that it runs under."""

    def __init__(self, limits: DocumentLimits, fetch: Fetch) -> None:
        self.limits, self._fetch = limits, fetch
        self.graphs: dict[int, Graph] = {}
        self.documents: list[bytes] = []
        self.warnings: list[DocumentFinding] = []
        self._ancestors: list[str] = []
        self._sources: dict[str, bytes] = {}
        self._children: dict[tuple[str, Security | None], _Compiled | InvalidDocument] = {}

    def compile(
        self, source: bytes, location: str | None, caller: Security | None, check: Check | None = None
    ) -> _Compiled | InvalidDocument:
        """Adds a document's graph to the plan. Returns the refusal instead if it is invalid."""
        report = Findings(location or "<document>", source)
        analysis = analyse(source, location, report, self.limits, check)
        if analysis is None or report.has_errors:
            return InvalidDocument(report.findings())
        number = len(self.documents)
        self.documents.append(source)
        nodes = analysis.index.nodes
        security = securities(analysis, caller)
        pinned, children = self._pin_all(analysis, security, location, report)
        for name, child in children.items():
            if child.repeatable and not nodes[name].idempotent:
                message = (
                    f"node '{name}' is not idempotent, but that does not keep its subworkflow's steps from "
                    'running twice; put idempotent="false" on those that must not'
                )
                report.warn("CH-2102", nodes[name].at, message)
        unrepeatable = {name for name, node in nodes.items() if not node.idempotent}
        unrepeatable.update(name for name, child in children.items() if not child.repeatable)
        unrepeatable = check_retries(analysis.index, analysis.flow, unrepeatable, report)
        self.graphs[number] = GraphWriter(analysis, pinned, unrepeatable, security).write(location)
        self.warnings += report.findings()
        pins = [f"{name} {child.fingerprint}" for name, child in children.items()]
        height = max((child.height + 1 for child in children.values()), default=0)
        return _Compiled(number, graph_fingerprint(analysis.index.document, pins), not unrepeatable, height)

    def _pin_all(
        self, analysis: Analysis, security: dict[str, Security], location: str | None, report: Findings
    ) -> tuple[dict[str, Subworkflow], dict[str, _Compiled]]:
        pinned, children = {}, {}
        self._ancestors.append(canonical(location) if location else "<document>")
        for name, node in analysis.index.nodes.items():
            if not (use := node.subworkflow):
                continue
            try:
                children[name] = self._pin(use, security.get(name), location, report)
                pinned[name] = Subworkflow(use.href, children[name].graph)
            except CannotLoad as reason:
                problem = f"the subworkflow {quote(use.href)} cannot be used: {reason}"
                report.warn("HX-4109", use.at, f"node '{name}' will fail: {problem}", use.href)
                pinned[name] = Subworkflow(use.href, problem=problem)
            except AnalysisStopped:
                raise InvalidDocument(report.findings()) from None
        self._ancestors.pop()
        return pinned, children

    def _pin(
        self, use: SubworkflowElement, caller: Security | None, parent: str | None, report: Findings
    ) -> _Compiled:
        location = resolve(use.href, parent)
        identity = canonical(location)
        if identity in self._ancestors:
            cycle = [*self._ancestors[self._ancestors.index(identity) :], identity]
            report_recursion(report, use, " -> ".join(cycle))
            raise AnalysisStopped
        known = self._children.get((location, caller))
        height = known.height if isinstance(known, _Compiled) else 0
        if len(self._ancestors) + height > self.limits.max_depth:
            report.stop_too_deep(use.at, "subworkflows are", self.limits.max_depth)
        if location not in self._sources:
            self._sources[location] = self._fetch(location, parent, self.limits.max_document_bytes)
        if use.digest is not None:
            check_digest(self._sources[location], use.digest)
        if known is None:
            known = self._children[location, caller] = self.compile(self._sources[location], location, caller)
        if isinstance(known, InvalidDocument):
            first = known.errors[0]
            raise CannotLoad(f"it is invalid at line {first.line}: {first.code} {first.explanation}")
        return known
