"""Findings as text for people, as JSON for programs, and as SARIF 2.1.0 for code review."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from chordal.language.codes import TITLES
from chordal.language.document.locations import is_url
from chordal.language.findings import DocumentFinding, errors_in


def as_text(findings: Sequence[DocumentFinding]) -> str:
    """A line for each finding, then a count."""
    errors = len(errors_in(findings))
    counts = [_counted(errors, "error"), _counted(len(findings) - errors, "warning")]
    summary = ", ".join(["invalid" if errors else "valid", *filter(None, counts)])
    return "\n".join([*map(str, findings), summary])


def as_json(findings: Sequence[DocumentFinding]) -> str:
    valid = not errors_in(findings)
    evidence = "declared" if valid else "rejected"
    report = {"valid": valid, "evidence": evidence, "findings": msgspec.to_builtins(findings)}
    return json.dumps(report, indent=2)


def as_sarif(findings: Sequence[DocumentFinding]) -> str:
    codes = sorted({finding.code for finding in findings})
    rules = [{"id": code, "shortDescription": {"text": TITLES[code]}} for code in codes]
    run = {
        "tool": {"driver": {"name": "chordal", "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": [_sarif_result(finding, codes.index(finding.code)) for finding in findings],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}" if count else ""


def _sarif_result(finding: DocumentFinding, rule: int) -> dict[str, Any]:
    region = {"startLine": finding.line, "startColumn": finding.column}
    location = {"artifactLocation": {"uri": _uri(finding.file)}, "region": region}
    return {
        "ruleId": finding.code,
        "ruleIndex": rule,
        "level": finding.severity,
        # SARIF reads single braces as placeholders.
        "message": {"text": finding.explanation.replace("{", "{{").replace("}", "}}")},
        "locations": [{"physicalLocation": location}],
    }


def _uri(file: str) -> str:
    if is_url(file):
        return file
    return Path(file).as_uri() if os.path.isabs(file) else quote(os.fsencode(file))
