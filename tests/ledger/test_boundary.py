"""Only the ledger knows Redis's commands and the names of its keys."""

import ast
import re
from pathlib import Path

import chordal
import chordal_shared.ledger
import chordal_workers

LEDGER = Path(chordal_shared.ledger.__file__).parent
PACKAGES = [LEDGER.parent, Path(chordal.__file__).parent, Path(chordal_workers.__file__).parent]
ATTRIBUTES = (
    r"ledger\.(keys|fields)$|write\.keys$"
    r"|ledger\.connection\.(?!(address|patience|failed_at|after_failure|close|shortage|may_fail_over"
    r"|provisional|confirm(ed|ing|s_reads)?|waiting_for_replicas)\b)"
    r"|write\.(commands?|guards|key|set_fields|schedule|take_due|require_\w+)$"
)
PATTERNS = {
    ast.Attribute: ATTRIBUTES,
    ast.Import: r"^import (hi)?redis\b",
    ast.ImportFrom: r"^from (redis|chordal_shared\.ledger\S* import .*\b(Keys|Script))\b",
}


def raw_uses(source):
    for node in ast.walk(ast.parse(source)):
        pattern = PATTERNS.get(type(node))
        if pattern and re.search(pattern, text := ast.unparse(node)):
            yield text


def test_no_module_outside_the_ledger_speaks_redis():
    paths = [path for package in PACKAGES for path in package.rglob("*.py") if LEDGER not in path.parents]
    assert paths
    assert [(path.name, use) for path in paths for use in raw_uses(path.read_text())] == []


def test_each_kind_of_raw_use_is_recognised():
    uses = [
        "import redis",
        "from chordal_shared.ledger.keys import Keys",
        "self._ledger.keys",
        "engine.ledger.connection.call",
        "write.command",
    ]
    assert [use for line in uses for use in raw_uses(line)] == uses
