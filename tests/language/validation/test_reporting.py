import codecs
import json

import pytest

from chordal.language.document.limits import DocumentLimits
from chordal.language.findings import InvalidDocument
from chordal.language.planning.planner import plan_document
from chordal.language.validation.output import as_json, as_sarif, as_text
from chordal.language.validation.validator import validate_documents
from support.documents import NAMESPACE, document, edge, findings, gives, guard, loop, node, tag, takes

FAULTY = f"""<harness xmlns="{NAMESPACE}" id="w" specVersion="1.0">
  <nodes><!-- <node> 梱包 --><node
      id="weigh" type="tsak"
      idempotant="true">
      <outputs><output name="grams"/></outputs>
    </node>
    <node id="ship" type="task"><guard when="${{weigh.gram > lenn('')}}"/></node>
  </nodes>
  <edges><edge from="weigh" to="shpi"/></edges>
</harness>""".encode()


def summary(source, **limits):
    found = validate_documents({"w.hxml": source}, DocumentLimits(**limits))
    return [(each.code, each.line, each.column, each.stopped) for each in found]


@pytest.mark.parametrize(
    "saved",
    [FAULTY, codecs.BOM_UTF8 + FAULTY, FAULTY.replace(b"\n", b"\r\n"), FAULTY.replace(b"\n", b"\r")],
    ids=["plain", "bom", "crlf", "cr"],
)
def test_one_pass_finds_every_mistake_with_its_place_value_and_suggestion(saved):
    assert [(it.code, it.line, it.column, it.value, it.suggestion) for it in findings(saved)] == [
        ("HX-1003", 2, 28, "tsak", "task"),
        ("HX-1003", 2, 28, "idempotant", "idempotent"),
        ("HX-3103", 7, 33, "weigh.gram", "weigh.grams"),
        ("HX-3105", 7, 33, "lenn", "len"),
        ("HX-2001", 9, 10, "shpi", "ship"),
    ]


def test_lines_stay_exact_past_65535():
    source = document(node("a"), node("a")).replace(b"\n", b"\n" * 40_000)
    assert summary(source) == [("HX-1101", 80_001, 1, False)]


def test_each_format_carries_the_same_findings():
    found = validate_documents({"my flows/w.hxml": FAULTY})
    lines = as_text(found).splitlines()
    assert lines[-2].startswith("HX-2001  my flows/w.hxml:9:10") and lines[-2].endswith(
        "(did you mean 'ship'?)"
    )
    assert (lines[-1], as_text([])) == ("invalid, 5 errors", "valid")
    report = json.loads(as_json(found))
    assert (report["valid"], report["findings"][-1]["value"]) == (False, "shpi")
    run = json.loads(as_sarif(found))["runs"][0]
    assert [run["tool"]["driver"]["rules"][it["ruleIndex"]]["id"] for it in run["results"]] == [
        it.code for it in found
    ]
    assert run["results"][-1]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20flows/w.hxml"},
        "region": {"startLine": 9, "startColumn": 10},
    }


def test_planning_an_invalid_document_lists_its_errors():
    with pytest.raises(InvalidDocument, match=r"HX-2001  w\.hxml:9:10") as raised:
        plan_document(FAULTY, location="w.hxml")
    assert (len(raised.value.findings), raised.value.exit_status) == (5, 1)


@pytest.mark.parametrize(
    ("source", "code", "line"),
    [
        (b"", "HX-1001", 1),
        (b"{}", "HX-1001", 1),
        (b'<harness id="w"/>', "HX-1001", 1),
        (b'<harness xmlns="https://harnessxml.com/spec/2.0"/>', "HX-1002", 1),
        (document(node("a"))[:-30], "HX-1001", 2),
        (document(node("a", "<v:x/>")), "HX-1001", 2),
        (document(node("a", "&nbsp;")), "HX-1001", 2),
        (document(node("a")) + b"text", "HX-1001", 2),
        (document(node("a", name="é")).decode().encode("latin-1"), "HX-1005", 2),
        (document(node("a")).decode().encode("utf-16"), "HX-1005", 1),
        (document(node("a")).decode().encode("utf-16-be"), "HX-1005", 1),
        (b'<!-- <x> -->\n<!DOCTYPE harness [<!ENTITY a "b">]>' + document(node("a")), "HX-1001", 2),
    ],
    ids=range(12),
)
def test_a_document_that_cannot_be_read_says_that_analysis_stopped(source, code, line):
    [stop] = [found for found in findings(source) if found.stopped]
    assert (stop.code, stop.line) == (code, line)
    assert "analysis stopped" in str(stop)


def test_another_declared_encoding_is_refused():
    declaration = b'<?xml version="1.0" encoding="ISO-8859-1"?>'
    assert summary(declaration + document(node("a"))) == [("HX-1005", 1, 1, False)]


def test_escapes_in_attributes_are_read_once():
    source = document(node("a", takes(value="a & b < c &amp; &#38;")))
    assert plan_document(source).plan.graphs[0].nodes["a"].inputs[0].value.tree[1] == "a & b < c &amp; &#38;"


def test_each_limit_refuses_and_can_be_raised():
    nodes = document(node("a"), node("b"), node("c"))
    assert summary(nodes, max_document_bytes=len(nodes) - 1) == [("CH-2001", 1, 1, True)]
    assert summary(nodes, max_nodes=2) == [("CH-2002", 4, 1, True)]
    assert summary(nodes, max_nodes=3, max_document_bytes=len(nodes)) == []
    elements = tag("extension", '<x xmlns="urn:v">' * 70 + "</x>" * 70, namespace="urn:v")
    for deep, code in (
        (document(node("a", elements)), "CH-2003"),
        (document(*[loop(f"l{n}", f"l{n + 1}") for n in range(70)], node("l70")), "CH-2003"),
        (document(node("a", guard("not " * 70 + "true"))), "HX-3101"),
    ):
        assert [found[0] for found in summary(deep)] == [code]
        assert summary(deep, max_depth=80) == []


@pytest.mark.long
@pytest.mark.parametrize(
    "piece", ["${", "${'", "$$", "${'\\", "a.", "sk-", "://a:", "-----BEGIN ", "P1", "<"]
)
def test_long_repetitive_text_gives_short_findings(piece):
    text = piece * 200_000
    source = document(node("a", takes(value=text, type=text), guard(text), tag("timeout", duration=text)))
    found = findings(source)
    assert found and max(len(str(each)) for each in found) < 700


def test_a_documents_text_cannot_add_lines_or_escapes_to_a_report():
    [found] = findings(document(node("a", type="x\ny\u009b")))
    assert str(found).isprintable()


def test_thousands_of_mistakes_are_all_reported():
    size = 5000
    parts = [node(f"node_{n}", gives()) for n in range(size)] + [
        edge(f"node_{n}", f"nod_{n}") for n in range(size)
    ]
    found = findings(document(*parts))
    assert len(found) == size and found[0].suggestion == "node_0"


def test_recursion_is_found_among_the_files_given_and_none_is_opened():
    def calling(href):
        return document(node("call", tag("subworkflow", href=href), type="subworkflow"))

    files = {"a.hxml": calling("sub/b.hxml"), "sub/b.hxml": calling("../a.hxml"), "c.hxml": calling("a.hxml")}
    assert [(it.code, it.file) for it in validate_documents(files)] == [
        ("HX-3002", "a.hxml"),
        ("HX-3002", "sub/b.hxml"),
    ]
    assert validate_documents({"a.hxml": files["a.hxml"]}) == []


def test_a_flood_of_structural_faults_is_cut_short(monkeypatch):
    monkeypatch.setattr("chordal.language.document.reader._MAX_FAULTS", 10)
    assert [found.stopped for found in findings(document(node("a", "<x/>" * 1000)))] == [False] * 10 + [True]
