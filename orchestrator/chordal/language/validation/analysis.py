"""Runs every rule over one document, and keeps what the planner needs of the answers."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import msgspec

from chordal.language.document.limits import DocumentLimits
from chordal.language.document.reader import read_document
from chordal.language.findings import AnalysisStopped, Findings
from chordal.language.validation.control_flow import ControlFlow
from chordal.language.validation.declarations import check_declarations
from chordal.language.validation.dependencies import ReadDependencies
from chordal.language.validation.expressions import ExpressionCompiler
from chordal.language.validation.extensions import check_extensions
from chordal.language.validation.formulas import check_formulas
from chordal.language.validation.graphs import reachable
from chordal.language.validation.index import Index
from chordal.language.validation.output_warnings import OutputWarnings
from chordal.language.validation.roles import check_roles
from chordal.language.validation.text_warnings import TextWarnings
from chordal.language.validation.wiring import check_wiring


class Analysis(msgspec.Struct, frozen=True):
    """What the stages of validation have worked out about one document."""

    index: Index
    flow: ControlFlow
    expressions: ExpressionCompiler
    dependencies: ReadDependencies


Check = Callable[[Analysis, Findings], None]
"""A caller's own rule, applied after the others if they have found no error."""


def analyse(
    source: bytes, location: str | None, report: Findings, limits: DocumentLimits, check: Check | None = None
) -> Analysis | None:
    """Applies every rule, and returns None if it had to stop. A result is sound only with no errors."""
    try:
        index = Index(read_document(source, report, limits), report)
        check_declarations(index, report)
        check_extensions(index, report)
        check_formulas(index, report)
        edges = check_wiring(index, report)
        flow = ControlFlow(index, edges, report, limits)
        check_roles(index, edges, flow, report)
    except AnalysisStopped:
        return None
    expressions = ExpressionCompiler(index, flow, location, report, limits)
    TextWarnings(index, expressions, report).check()
    OutputWarnings(index, flow, expressions, report).check()
    check_retries(index, flow, {name for name in flow.owners if not index.nodes[name].idempotent}, report)
    analysis = Analysis(index, flow, expressions, ReadDependencies(flow, expressions.reads, report))
    if check and not report.has_errors:
        check(analysis, report)
    return analysis


def check_retries(index: Index, flow: ControlFlow, unrepeatable: set[str], report: Findings) -> set[str]:
    """Warns of loops whose `<retry>` is void. Returns `unrepeatable` with the loops that hold them."""
    holders = reachable(flow.owners, unrepeatable)
    for name in holders:
        if (retry := (node := index.nodes[name]).retry_policy) and node.idempotent:
            message = f"{node.type} '{name}' holds a node that is not idempotent, so it is never retried"
            report.warn("CH-2104", retry.at, message)
    return holders


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, whose scans of a large document's objects double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
