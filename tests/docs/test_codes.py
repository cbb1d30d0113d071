import re
from collections import Counter, defaultdict
from pathlib import Path

import chordal

ROOT = Path(__file__).parents[2]
CODE = r"(?:HX|CH)-\d{4}"
VALIDATION = {"language", "authoring"}

# A code that turns up in a second folder has usually been taken twice. These mean the same in each.
SHARED = {
    "CH-1004": {"engine", "ledger"},
    "CH-1006": {"engine", "rules", "testing"},
    "CH-1007": {"engine", "maintenance", "reuse"},
    "CH-1013": {"runtime", "store"},
    "CH-1020": {"client", "reuse", "rules"},
    "CH-1021": {"cli", "client", "history", "rules"},
    "CH-1022": {"client", "rules"},
    "CH-1606": {"maintenance", "web"},
    "CH-4002": {"attempt", "steps"},
    "CH-4003": {"attempt", "rules"},
    "CH-4004": {"attempt", "rules"},
    "CH-4005": {"attempt", "rules"},
    "CH-4006": {"attempt", "rules"},
    "CH-4008": {"attempt", "rules"},
    "CH-4101": {"engine", "rules"},
    "CH-4104": {"history", "rules"},
    "CH-4108": {"history", "rules"},
    "CH-4110": {"model", "reuse", "rules"},
    "CH-4111": {"history", "rules"},
    "CH-4112": {"engine", "rules"},
    "CH-4113": {"attempt", "rules"},
    "CH-5003": {"history", "maintenance"},
}


def folders_by_code():
    found = defaultdict(set)
    for top in ("shared", "orchestrator", "workers"):
        for file in (ROOT / top).rglob("*.py"):
            folder = file.relative_to(ROOT).parts[2]
            for code in re.findall(f'"({CODE})"', file.read_text()):
                found[code].add("validation" if folder in VALIDATION else folder)
    return found


def listed_in(page):
    return re.findall(rf"^\| ({CODE}) \|", (ROOT / "docs" / "reference" / page).read_text(), re.MULTILINE)


def test_the_reference_lists_exactly_the_codes_in_the_source():
    assert {*listed_in("errors.md"), *listed_in("validation.md")} == set(folders_by_code())


def test_every_runtime_code_of_the_specification_is_listed():
    codes = [*range(4101, 4111), 4201, 4202]
    assert [code for code in listed_in("errors.md") if code.startswith("HX")] == [f"HX-{n}" for n in codes]


def test_no_code_of_our_own_has_two_meanings():
    rows = Counter(code for code in listed_in("errors.md") + listed_in("validation.md") if "CH" in code)
    assert [code for code, count in rows.items() if count > 1] == []
    taken_twice = {
        code: folders
        for code, folders in folders_by_code().items()
        if code.startswith("CH") and len(folders) > 1 and not folders <= SHARED.get(code, set())
    }
    assert taken_twice == {}


def test_what_the_docs_import_from_chordal_is_there():
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])
    imported = {
        name for names in re.findall(r"from chordal import ([\w, ]+)", pages) for name in names.split(", ")
    }
    wanted = imported | {"Expr", "Port", "Retry", "Limit", "Environment", "Security"}
    assert wanted <= set(chordal.__all__)
    assert [getattr(chordal, name).__name__ for name in chordal.__all__] == chordal.__all__
