"""Valid documents that would not do what their authors meant."""

import pytest

from chordal.language.planning.planner import plan_document
from support.documents import config, data, decision, document, edge, gives, guard, node, tag, takes, warnings
from support.simulated import outputs, reads, repeat, retry, wait

ASK = node("ask", gives(type="boolean"), type="human")
FETCH = node("fetch", outputs("rows", "other"))


def test_a_yes_or_no_that_nothing_reads_is_warned_of():
    assert warnings(ASK, node("pay"), edge("ask", "pay")) == ["CH-2116"]
    assert warnings(ASK, repeat("each", "ask", outputs("v"), over="[1]")) == ["CH-2116"]
    assert warnings(node("ask", gives(), type="human")) == ["CH-2124"]
    assert warnings(wait("ask", gives(type="boolean"), event="go")) == ["CH-2124"]


def test_an_edge_that_overrules_a_no_is_warned_of():
    approved = ASK, node("pay"), edge("ask", "pay", condition="${ask.v}")
    assert warnings(*approved, edge("ask", "pay")) == ["CH-2116"]
    assert warnings(*approved, node("check"), edge("check", "pay")) == ["CH-2116"]
    assert warnings(*approved, node("check"), edge("check", "pay", "dependency")) == []
    assert warnings(*approved, decision("route", "ask", "small"), node("small"), edge("small", "pay")) == []


def test_a_node_on_the_way_to_the_question_overrules_it_even_in_a_branch():
    approved = ASK, node("pay"), edge("ask", "pay", condition="${ask.v}")
    check = decision("route", "check", "other"), node("other"), node("check"), edge("check", "pay")
    assert warnings(*approved, *check, edge("check", "ask")) == ["CH-2116"]
    assert warnings(*approved, *check, edge("check", "ask", "error")) == []


def test_a_no_is_not_overruled_where_a_guard_reads_it_or_no_work_follows():
    edges = node("check"), edge("check", "pay"), edge("ask", "pay", condition="${ask.v}")
    assert warnings(ASK, node("pay", guard("ask.v")), *edges) == []
    assert warnings(ASK, node("pay", guard("1 < 2")), *edges) == ["CH-2116"]
    assert warnings(ASK, node("pay", type="sink"), *edges) == []
    assert warnings(ASK, node("pay", type="sink", impl="x"), *edges) == ["CH-2116"]


@pytest.mark.parametrize(
    "parts",
    [
        [node("pay"), edge("ask", "pay", condition="${ask.v}")],
        [node("pay", guard("not not ask.v"))],
        [node("pay", takes()), data("ask", "pay")],
        [repeat("each", "ask", outputs("v"), over="[1]"), node("pay", reads(x="each.v"))],
        [repeat("each", "ask", outputs("results"), over="[1]"), node("pay", reads(x="each.results"))],
    ],
)
def test_an_answer_may_be_read_in_any_way(parts):
    assert warnings(ASK, *parts) == []


def paired(report, *body, over="fetch.rows", more=(), **options):
    each = repeat("each", "pay", outputs("v", "failed", "results"), over=over, **options)
    return warnings(FETCH, each, node("pay", gives(), *body), node("report", report), *more)


BOTH, GO_ON = reads(rows="fetch.rows", paid="each.v"), {"onItemFailure": "continue"}
WITH_FAILED = reads(rows="fetch.rows", paid="each.v", failed="each.failed")


@pytest.mark.parametrize(
    "found",
    [
        lambda: paired(BOTH, **GO_ON),
        lambda: paired(BOTH, over="fetch.rows.today ?? []", **GO_ON),
        lambda: paired(BOTH, onItemFailure="break", maxConcurrency=2),
        lambda: paired(BOTH, guard("item > 0")),
        lambda: paired(WITH_FAILED, guard("item > 0"), **GO_ON),
        lambda: paired(reads(both="[fetch.rows, each.v]"), **GO_ON),
        lambda: paired(reads(rows="[1, -2]", paid="each.v"), over="[1, -2]", **GO_ON),
        lambda: paired(
            reads(i="index", paid="each.v"), more=[repeat("again", "report", over="fetch.rows")], **GO_ON
        ),
        lambda: paired(
            reads(a="each.v", b="again.v"),
            more=[repeat("again", "note", gives(), over="fetch.rows"), node("note", gives())],
            **GO_ON,
        ),
    ],
)
def test_an_array_with_gaps_beside_the_loops_items_is_warned_of(found):
    assert found() == ["CH-2117"]


def test_arrays_that_line_up_or_are_not_paired_pass():
    assert paired(BOTH) == paired(BOTH, onItemFailure="break") == paired(WITH_FAILED, **GO_ON) == []
    for report in (
        reads(rows="fetch.other", paid="each.v"),
        reads(rows="len(fetch.rows)", paid="each.v"),
        reads(rows="fetch.rows", failed="each.failed", all="each.results"),
    ):
        assert paired(report, **GO_ON) == []


@pytest.mark.parametrize(
    ("body", "codes"),
    [
        (node("a", config(path="out/${item}.txt")), ["CH-2118"]),
        (node("a", config(path="${len(fetch.rows)}")), ["CH-2118"]),
        (node("a", config(command="sh -c 'echo ${HOME}'")), []),
        (node("a", takes(default="${item}", required="false")), ["CH-2118"]),
        (wait("a", event="paid-${item}"), ["CH-2118"]),
        (node("a", tag("subworkflow", href="${item}.hxml"), type="subworkflow"), ["CH-2118"]),
        (node("a", takes(value="item")), ["CH-2123"]),
        (node("a", takes(value="fetch.rows")), ["CH-2123"]),
        (node("a", takes(value="5", type="int")), ["CH-2120"]),
        (node("a", takes(value="${item}", type="int")), []),
        (node("a", retry(retryOn="timeout,unavailable")), ["CH-2102"]),
        (wait("a", gives(type="string"), duration="PT1S"), ["CH-2102"]),
    ],
)
def test_text_that_is_not_read_as_it_looks_is_warned_of(body, codes):
    assert warnings(FETCH, repeat("each", "a", over="[1]"), body) == codes


@pytest.mark.parametrize(
    ("giver", "test", "codes"),
    [
        (ASK, "ask.v != 'false'", ["CH-2119"]),
        (ASK, "true and 0 == ask.v", ["CH-2119"]),
        (ASK, "ask.v != null and ask.v != false", []),
        (node("ask", gives(type="string")), "ask.v in ['1', 2]", ["CH-2119"]),
        (node("ask", gives(type="integer")), "ask.v == 1.0", []),
        (node("ask", gives(), type="human"), "ask.v != false", ["CH-2119"]),
        (node("ask", gives(), type="source"), "ask.v == 1", ["CH-2124"]),
    ],
)
def test_a_comparison_that_can_never_be_equal_is_warned_of(giver, test, codes):
    assert warnings(giver, node("pay", guard(test))) == codes


def test_a_variable_that_hides_a_node_is_warned_of():
    parts = node("index", gives()), repeat("each", "a", over="[1]"), node("a", reads(x="index.v"))
    assert warnings(*parts) == ["CH-2121"]


def test_a_loop_that_writes_to_one_address_is_warned_of():
    body = node("a", tag("artifactRef", ref="o", direction="out"), impl="x")
    before = tag("artifacts", tag("artifact", id="o", type="log", uri="x.txt"))
    assert warnings(repeat("each", "a", over="[1]"), body, before=before) == ["CH-2122"]


def test_a_subworkflow_cannot_make_its_steps_non_idempotent(tmp_path):
    (tmp_path / "child.hxml").write_bytes(document(node("pay")))
    call = node("call", tag("subworkflow", href="child.hxml"), type="subworkflow", idempotent="false")
    planned = plan_document(document(call), location=str(tmp_path / "main.hxml"))
    assert [finding.code for finding in planned.warnings] == ["CH-2102"]
