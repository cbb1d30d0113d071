"""Runs every rule over one document, and keeps what the planner needs of the answers."""

import contextlib
import gc
from collections.abc import Callable, Iterator

import msgspec

from chordal.language.document.limits import DocumentLimits
from chordal.language.document.reader import read_document
from chordal.language.findings import Findings, Stopped
from chordal.language.validation.declarations import check_declarations
from chordal.language.validation.expressions import Formulas
from chordal.language.validation.extensions import check_extensions
from chordal.language.validation.flow import Flow
from chordal.language.validation.graphs import reachable
from chordal.language.validation.index import Index
from chordal.language.validation.pitfalls import Pitfalls
from chordal.language.validation.roles import check_roles
from chordal.language.validation.timing import Timing
from chordal.language.validation.usage import Usage
from chordal.language.validation.wiring import check_wiring


class Analysis(msgspec.Struct, frozen=True):
    index: Index
    flow: Flow
    formulas: Formulas
    timing: Timing


Check = Callable[[Analysis, Findings], None]
"""A caller's own rule, applied after the others if they have found no error."""


def analyse(
    source: bytes, location: str | None, report: Findings, limits: DocumentLimits, check: Check | None = None
) -> Analysis | None:
    """None if analysis had to stop. Otherwise the result is sound only if the report has no errors."""
    try:
        index = Index(read_document(source, report, limits), report)
        check_declarations(index, report)
        check_extensions(index, report)
        edges = check_wiring(index, report)
        flow = Flow(index, edges, report, limits)
        check_roles(index, edges, flow, report)
    except Stopped:
        return None
    formulas = Formulas(index, flow, location, report, limits)
    Pitfalls(index, formulas, report).check()
    Usage(index, flow, formulas, report).check()
    check_retries(index, flow, {name for name in flow.owners if not index.nodes[name].idempotent}, report)
    analysis = Analysis(index, flow, formulas, Timing(flow, formulas.reads, report))
    if check and not report.has_errors:
        check(analysis, report)
    return analysis


def check_retries(index: Index, flow: Flow, unrepeatable: set[str], report: Findings) -> set[str]:
    """Adds the loops that hold a node which must not run twice, and warns of the retries that this voids."""
    holders = reachable(flow.owners, unrepeatable)
    for name in holders:
        if (node := index.nodes[name]).retry and node.idempotent:
            message = f"{node.type} '{name}' holds a node that is not idempotent, so it is never retried"
            report.warn("CH-2104", node.retry.at, message)
    return holders


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A large document makes millions of objects and no garbage; scanning them doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
