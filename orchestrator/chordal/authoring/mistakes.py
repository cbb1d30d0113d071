"""Refuses a workflow built in Python for what would be a warning in XML, where it is surely a mistake."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from chordal.language.document.limits import DocumentLimits
from chordal.language.findings import Findings, InvalidDocument, errors_in, quote
from chordal.language.planning.planner import Planned, plan_document
from chordal.language.planning.subworkflows import fetch
from chordal.language.validation.analysis import Analysis, analyse, collector_paused
from chordal.language.validation.text_warnings import TextWarnings
from chordal.language.validation.validator import validate_documents

REFUSED_WARNINGS = ("CH-2102", "CH-2103", "CH-2116", "CH-2117", "CH-2118", "CH-2119", "CH-2120", "CH-2121")
_ANY_SIZE = DocumentLimits(max_document_bytes=sys.maxsize, max_nodes=sys.maxsize)


class Draft(NamedTuple):
    """A built workflow's document, not yet checked, so that whoever has to analyse it does so only once."""

    name: str
    source: bytes
    escaped: tuple[tuple[str, str, str], ...]
    """The node, port and text of each literal that holds `${`."""
    children: tuple[tuple[str, bytes], ...] = ()
    """The file name and the document of each subworkflow that has no file."""
    types: Any = None
    """The `Compiled` of a typed workflow, which is built on this module."""

    def draft(self) -> "Draft":
        return self

    def validate(self, name: str | None = None) -> None:
        """Raises `InvalidDocument` for a mistake or an error."""
        findings = validate_documents({name or self.name: self.source}, _ANY_SIZE, self.refuse_mistakes)
        if errors_in(findings):
            raise InvalidDocument(findings)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Writes the document, and beside it those of `children`. Returns their paths."""
        files = {Path(path): self.source} | {
            Path(path).with_name(name): source for name, source in self.children
        }
        for file, source in files.items():
            file.write_bytes(source)
        return list(files)

    def plan(self, limits: DocumentLimits) -> Planned:
        children = dict(self.children)

        def read(location: str, parent: str | None, max_bytes: int) -> bytes:
            return children.get(os.path.basename(location)) or fetch(location, parent, max_bytes)

        return plan_document(self.source, limits=limits, fetch=read, check=self.refuse_mistakes)

    def check(self) -> None:
        """Raises `InvalidDocument` for a mistake. Errors are left to validation."""
        with collector_paused():
            analyse(self.source, None, Findings(self.name, self.source), _ANY_SIZE, self.refuse_mistakes)

    def refuse_mistakes(self, analysis: Analysis, report: Findings) -> None:
        """As `check`, for a document that has just been analysed."""
        warnings = TextWarnings(analysis.index, analysis.expressions, report)
        for node, port, text in self.escaped:
            if found := warnings.name_in(text, analysis.expressions.variables.get(node, ())):
                message = (
                    f"node '{node}', input '{port}': a plain string is not an expression, so {quote(found)} "
                    "stays mere text; wrap it in Expr(...), where $${ is a literal ${"
                )
                report.warn("CH-2118", analysis.index.inputs[node, port].at, message, found)
        if mistakes := [finding for finding in report.findings() if finding.code in REFUSED_WARNINGS]:
            raise InvalidDocument([replace(each, severity="error", file=self.name) for each in mistakes])
