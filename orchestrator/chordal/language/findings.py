"""Validation's errors and warnings, and the report that collects them."""

import codecs
import contextlib
from collections.abc import Collection, Sequence
from typing import Literal, NoReturn
from xml.parsers import expat

import msgspec
from msgspec.structs import replace

from chordal.language.credentials import mask
from chordal_shared.errors import Refused
from chordal_shared.suggestions import closest

Severity = Literal["error", "warning"]
Where = int | tuple[int, int]
"""An element's `TagIndex`, or a line and column."""

_LISTED_ERRORS = 20
_SHOWN_CHARACTERS = 120
# Names compared for suggestions in one document. Many mistakes among many names would be quadratic.
_SUGGESTION_BUDGET = 50_000


class DocumentFinding(msgspec.Struct, frozen=True):
    """One error or warning. `stopped` marks the one after which the rest of the document went unchecked."""

    code: str
    severity: Severity
    file: str
    line: int
    column: int
    message: str
    value: str | None = None
    suggestion: str | None = None
    stopped: bool = False

    @property
    def explanation(self) -> str:
        hint = f" (did you mean '{self.suggestion}'?)" if self.suggestion else ""
        return self.message + hint + " (analysis stopped here, so there may be more)" * self.stopped

    def __str__(self) -> str:
        return f"{self.code}  {self.file}:{self.line}:{self.column}  {self.severity}: {self.explanation}"


def errors_in(findings: Sequence[DocumentFinding]) -> list[DocumentFinding]:
    return [finding for finding in findings if finding.severity == "error"]


class InvalidDocument(Refused):
    """The document has errors. `code` is that of the first; `findings` has the warnings too."""

    def __init__(self, findings: Sequence[DocumentFinding]) -> None:
        self.errors = errors = errors_in(findings)
        lines = [f"{errors[0].file} is not a valid workflow:", *map(str, errors[:_LISTED_ERRORS])]
        if len(errors) > _LISTED_ERRORS:
            lines.append(f"and {len(errors) - _LISTED_ERRORS:,} more; `chordal validate` lists them all")
        super().__init__("\n".join(lines), code=errors[0].code)
        self.findings = tuple(findings)


class AnalysisStopped(Exception):
    """Analysis cannot go on. The report says why."""


def _shorten(text: str) -> str:
    shown = mask(text[: 4 * _SHOWN_CHARACTERS])
    return shown if len(shown) <= _SHOWN_CHARACTERS else shown[:_SHOWN_CHARACTERS] + "..."


def quote(text: str) -> str:
    """A document's text, made safe and short enough for a message."""
    return repr(_shorten(text))


def _printable(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Findings:
    """The findings of one document. A finding that is made twice is kept once."""

    def __init__(self, file: str, source: bytes) -> None:
        self.file = mask(file)
        self.has_errors = False
        self._source = source
        self._found: dict[tuple[Where, str, str], DocumentFinding] = {}
        self._budget = _SUGGESTION_BUDGET

    def error(
        self, code: str, at: Where, message: str, value: str | None = None, choices: Collection[str] = ()
    ) -> None:
        """Reports an error about `value`, and suggests the closest of `choices` in its place."""
        self.has_errors = True
        self._add(code, "error", at, message, value, self._closest(value, choices))

    def warn(
        self, code: str, at: Where, message: str, value: str | None = None, choices: Collection[str] = ()
    ) -> None:
        self._add(code, "warning", at, message, value, self._closest(value, choices))

    def stop(self, code: str, at: Where, message: str) -> NoReturn:
        self.error(code, at, message)
        self._found[at, code, message] = replace(self._found[at, code, message], stopped=True)
        raise AnalysisStopped

    def stop_too_deep(self, at: Where, subject: str, limit: int) -> NoReturn:
        message = f"{subject} nested more than {limit} deep; CHORDAL_MAX_DEPTH raises the limit"
        self.stop("CH-2003", at, message)

    def findings(self) -> list[DocumentFinding]:
        """The findings with their lines and columns, in the order of the document."""
        positions = _locate(self._source, {at for at, _, _ in self._found if isinstance(at, int)})
        placed = []
        for (at, _, _), finding in self._found.items():
            line, column = positions.get(at, (1, 1)) if isinstance(at, int) else at
            placed.append(replace(finding, line=line, column=column))
        return sorted(placed, key=lambda finding: (finding.line, finding.column))

    def _add(
        self, code: str, severity: Severity, at: Where, message: str, value: str | None, meant: str | None
    ) -> None:
        shown, value = _printable(mask(message)), value and _shorten(value)
        self._found[at, code, message] = DocumentFinding(code, severity, self.file, 0, 0, shown, value, meant)

    def _closest(self, value: str | None, choices: Collection[str]) -> str | None:
        if not (value and choices) or self._budget <= 0 or len(value) > 255:
            return None
        self._budget -= len(choices)
        wanted = value.lower()
        spellings = {choice.lower(): choice for choice in choices if choice != value}
        if len(spellings) > 2_000:
            # Among this many, only names that keep one half of the value are worth comparing.
            head, tail = wanted[: len(wanted) // 2], wanted[len(wanted) // 2 :]
            near = [name for name in spellings if name.startswith(head) or name.endswith(tail)]
            spellings = {name: spellings[name] for name in near[:2_000]}
        close = closest(wanted, spellings, cutoff=0.7)
        return None if close is None else spellings[close]


class _AllFound(Exception):
    pass


def _locate(source: bytes, tags: Collection[int]) -> dict[int, tuple[int, int]]:
    """The line and column, both from 1, of the `<` that opens each element.

    lxml knows no column, and gives the line where a start tag ends, so expat is asked.
    """
    found: dict[int, tuple[int, int]] = {}
    parser = expat.ParserCreate("utf-8")
    count = -1

    def start(tag: str, attributes: object) -> None:
        nonlocal count
        count += 1
        if count in tags:
            found[count] = (parser.CurrentLineNumber, parser.CurrentColumnNumber + 1)
            if len(found) == len(tags):
                raise _AllFound

    parser.ordered_attributes = True
    parser.StartElementHandler = start
    if tags:
        with contextlib.suppress(_AllFound, expat.ExpatError):
            parser.Parse(source.removeprefix(codecs.BOM_UTF8), True)
    return found
