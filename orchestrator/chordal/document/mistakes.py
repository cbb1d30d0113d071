"""Refuses a workflow built in Python for what would be a warning in XML, where it is surely a mistake."""

import functools
import sys

from msgspec.structs import replace

from chordal.document.limits import DocumentLimits
from chordal.validation.analysis import analyse, collector_paused
from chordal.validation.findings import InvalidDocument, Report, quote
from chordal.validation.pitfalls import Pitfalls

REFUSED_WARNINGS = ("CH-2102", "CH-2103", "CH-2116", "CH-2117", "CH-2118", "CH-2119", "CH-2120", "CH-2121")
_ANY_SIZE = DocumentLimits(max_document_bytes=sys.maxsize, max_nodes=sys.maxsize)


@functools.lru_cache(maxsize=16)
def refuse_mistakes(name: str, document: bytes, escaped: tuple[tuple[str, str, str], ...]) -> None:
    """`escaped` has the node, port and text of each literal that holds `${`. Errors are left to validation.

    Remembered, because a service may submit one workflow many times a second.
    """
    report = Report(name, document)
    with collector_paused():
        analysis = analyse(document, None, report, _ANY_SIZE)
    if analysis is None or report.has_errors:
        return
    pitfalls = Pitfalls(analysis.index, analysis.formulas, report)
    for node, port, text in escaped:
        if found := pitfalls.name_in(text, analysis.formulas.variables.get(node, ())):
            message = (
                f"node '{node}', input '{port}': a plain string is not an expression, so {quote(found)} "
                "stays mere text; wrap it in Expr(...), where $${ is a literal ${"
            )
            report.warn("CH-2118", analysis.index.inputs[node, port].at, message, found)
    if mistakes := [finding for finding in report.findings() if finding.code in REFUSED_WARNINGS]:
        raise InvalidDocument([replace(finding, severity="error") for finding in mistakes])
