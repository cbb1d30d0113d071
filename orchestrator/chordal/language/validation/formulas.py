"""Checks the formulas of the transforms that the rules work out themselves."""

from chordal.language.expressions import formulas
from chordal.language.findings import Findings, quote
from chordal.language.validation.index import Index


def check_formulas(index: Index, report: Findings) -> None:
    for node in index.document.nodes:
        for given in node.config if node.type == "transform" and not node.impl else ():
            try:
                if given.name == formulas.FORMULA:
                    formulas.check(given.value, {port.name for port in node.inputs})
            except formulas.BadFormula as problem:
                message = f"node '{node.id}': in the formula {quote(given.value)}, {problem}"
                report.error("CH-2140", given.at, message, given.value)
