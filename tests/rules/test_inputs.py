"""What expressions and inputs see at run time."""

import pytest

from chordal.testing import Ok
from support.documents import config, data, decision, edge, gives, guard, node, tag, takes
from support.simulated import (
    chain,
    ran,
    reads,
    repeat,
    tasks,
)


def test_literals_and_config_have_their_types():
    ports = tag("input", name="n", type="integer", value="5"), tag("input", name="text", value="5")
    run = ran(node("a", tag("inputs", *ports), config(limit="5"), guard("config.limit > 1")))
    assert run.inputs("a") == [{"n": 5, "text": "5"}]


def test_null_in_mixed_text_fails_the_node():
    run = ran(node("a", gives()), node("b", takes(value="got ${a.v}")), script="a ok v=null")
    assert run.codes == ["HX-4106"]


@pytest.mark.parametrize(
    "a",
    [
        [node("a", gives(), guard("false"))],
        [node("a", gives(), guard("1")), node("h"), chain("a h", "error")],
        [node("a", gives()), node("first"), edge("first", "a", condition="${false}")],
    ],
    ids=["skipped", "failed", "unreached"],
)
def test_the_output_of_a_node_that_did_not_succeed_is_null(a):
    assert ran(a, node("b", reads(x="a.v ?? 'none'"))).inputs("b") == [{"x": "none"}]


@pytest.mark.parametrize(
    "reader",
    [
        [node("b", guard("slow.v == 1"))],
        [tasks("a b"), edge("a", "b", condition="${slow.v == 1}")],
        [tasks("b c"), decision("d", "b", "c", "slow.v == 1")],
        [node("b", reads(x="slow.v + 1")), repeat("each", "b", over=[1])],
    ],
    ids=["guard", "edge", "case", "body"],
)
def test_an_expression_waits_for_the_node_that_it_reads(reader):
    assert ran(reader, node("slow", gives()), script={"slow": Ok({"v": 1}, after=60)}).times("b") == [60]


def test_a_null_value_takes_the_default_but_a_null_on_an_edge_is_a_value():
    ports = tag("input", name="x", default="d"), tag("input", name="y", value="${a.v}", default="d")
    run = ran(node("a", gives()), node("b", tag("inputs", *ports)), data("a", "b"), script="a ok v=null")
    assert run.inputs("b") == [{"x": None, "y": "d"}]


def test_an_edges_condition_sees_the_config_of_its_source():
    parts = (
        node("a", config(go="true")),
        node("b", config(go="false")),
        edge("a", "b", condition="${config.go}"),
    )
    assert ran(parts)["b"] == "SUCCEEDED"


def test_a_large_value_reaches_its_consumer_and_a_loop():
    items = ["x" * 9000, "y" * 9000]
    parts = node("a", gives()), repeat("each", "b", over="a.v"), node("b", reads(x="item"))
    assert ran(parts, script={"a": {"v": items}}).inputs("b") == [{"x": item} for item in items]
