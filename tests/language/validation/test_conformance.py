import copy
import re

import pytest
from lxml import etree

from chordal.language.codes import TITLES
from chordal.language.planning.planner import plan_document
from support.documents import NAMESPACE, cases, check_plan, findings
from support.servers import ROOT, reference_folder


def error_codes(source):
    return {found.code for found in findings(source) if found.severity == "error"}


@pytest.mark.parametrize("case", cases("validation"), ids=lambda case: case["name"])
def test_a_validation_case_gives_its_verdict_and_codes(case):
    source = case["xml"].encode()
    assert bool(error_codes(source)) == bool(case["exit"])
    assert set(case["codes"]) <= {found.code for found in findings(source)}


def test_every_execution_case_can_be_planned():
    for case in cases("execution"):
        check_plan(plan_document(case["xml"].encode()).plan)


def test_the_official_examples_and_the_real_graphs_can_be_planned():
    files = [
        *reference_folder("harnessxml").glob("examples/*.hxml"),
        *reference_folder("workflows").glob("*.hxml"),
    ]
    assert len(files) == 10
    for file in files:
        planned = plan_document(file.read_bytes(), location=str(file))
        check_plan(planned.plan)
        assert "HX-3005" not in {found.code for found in planned.warnings}


def test_the_official_invalid_fixtures_give_their_codes():
    files = list(reference_folder("harnessxml").glob("invalid/*.hxml"))
    assert files
    for file in files:
        assert file.with_suffix(".expected").read_text().strip() in error_codes(file.read_bytes())


def mutations(root):
    """One change at a time, to the first element of each kind and to each of its attributes."""
    done = set()
    for position, element in enumerate(root.iter(etree.Element)):
        changes = [
            ("remove", lambda it: it.getparent().remove(it)),
            ("double", lambda it: it.addnext(copy.deepcopy(it))),
            ("to front", lambda it: it.getparent().insert(0, it)),
            ("empty", lambda it: it.__delitem__(slice(None))),
            ("text", lambda it: setattr(it, "text", "words")),
            ("child", lambda it: etree.SubElement(it, f"{{{NAMESPACE}}}description")),
        ][3 * (position == 0) :]
        for name in element.attrib:
            changes.append((name, lambda it, name=name: it.attrib.pop(name)))
            for text in ("", "0", " 1 ", "+02", "1001", "-1", "1.5", "a b", "P1W", "PT", "P1DT", "PT1.5S"):
                changes.append((f"{name}={text}", lambda it, name=name, text=text: it.set(name, text)))
        for label, change in changes:
            if (element.tag, label) not in done:
                done.add((element.tag, label))
                changed = copy.deepcopy(root)
                change(list(changed.iter(etree.Element))[position])
                yield f"{etree.QName(element).localname} {label}", changed


@pytest.mark.long
@pytest.mark.parametrize("example", ["invoice-approval", "config-rollout"])
def test_our_structure_table_agrees_with_the_official_schema(example):
    folder = reference_folder("harnessxml")
    schema = etree.XMLSchema(file=str(folder / "harnessxml-1.0.xsd"))
    disagreements = []
    for label, root in mutations(etree.parse(folder / "examples" / f"{example}.hxml").getroot()):
        codes = error_codes(etree.tostring(root))
        structural = codes & {"HX-1001", "HX-1002", "HX-1003", "HX-1006", "HX-1102"}
        if structural if schema.validate(root) else not codes:
            disagreements.append(label)
    assert disagreements == []


def test_every_code_that_validation_uses_has_a_title_and_is_documented():
    language = ROOT / "orchestrator" / "chordal" / "language"
    files = [ROOT / "shared" / "chordal_shared" / "steps" / "retries.py", language / "findings.py"]
    files.append(language.parent / "authoring" / "typed" / "refusals.py")
    for part in ("document", "validation", "planning"):
        files += (language / part).glob("*.py")
    text = "".join(file.read_text() for file in files if file.name != "signing.py")
    assert set(re.findall(r'"((?:HX|CH)-\d{4})"', text)) == set(TITLES)
    documented = (ROOT / "docs" / "reference" / "validation.md").read_text()
    assert [code for code in TITLES if f"| {code} |" not in documented] == []
