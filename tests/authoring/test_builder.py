import re
from datetime import date, timedelta
from typing import get_args

import pytest
from lxml import etree

from chordal.authoring.builder import Environment, Expr, Limit, Port, Retry, Security, Workflow
from chordal.language.expressions.evaluation import evaluate
from chordal.language.planning.planner import plan_document
from chordal_shared.errors import Refused
from chordal_shared.model import plan
from chordal_shared.steps.definition import step
from support.documents import check_plan, links
from support.servers import ROOT, reference_folder


def everything():
    flow = Workflow("all", queue="etl", security=Security(classification="internal"))
    model = flow.resource("brain", "model", properties={"model": "small"}, credential="KEY", store="env")
    rates = flow.artifact("rates", "config", uri="s3://bucket/rates.json")
    start = flow.source("start", outputs={"rows": "array<json>"})
    pay = flow.task(
        "pay",
        "bank.pay",
        inputs={"row": Expr("row"), "note": Port(default="none", required=False, description="Why")},
        outputs=["receipt"],
        idempotent=False,
        timeout=timedelta(minutes=2),
        limits=[Limit("bank", rate=5, per=60, key="row.bank")],
        effects=["network", "service:bank"],
        environment=Environment(variables=["TZ"], packages=["httpx"]),
        security=Security(principal="payer", permissions=[("execute", "bank")]),
    )
    pay.on_error(flow.task("alert", "ops.alert")).undone_by(flow.task("refund", "bank.refund"))
    each = flow.for_each("each", start["rows"], pay, var="row", max_iterations=9, max_concurrency=3)
    score = flow.inference(
        "score", model=model, outputs={"p": "number"}, artifacts={rates: "in"}, retry=Retry(3, "fixed", 1e-5)
    )
    poll = flow.transform("poll", "poll", outputs={"done": "boolean"}, config={"n": 1}, cache=True, retry=2)
    loops = [
        flow.repeat("thrice", 3, poll),
        flow.repeat_while("while", f"{poll['done']} != true", poll, max_iterations=5),
        flow.repeat_until("until", poll["done"], poll, max_iterations=5),
    ]
    gate = each >> flow.parallel("fan") >> [score, *loops] >> flow.barrier("gate", join=2)
    flow.decision("route", {f"{score['p']} > 0.5": "ask"}, otherwise="child", after=gate)
    ask, child = flow.human("ask", outputs={"ok": "boolean"}), flow.subworkflow("child", "child.hxml")
    flow.edge(ask, flow.wait("nap", 1.5), when=ask["ok"])
    flow.edge(child, flow.wait("signal", event="go"), "dependency")
    flow.sink("end", inputs={"p": score["p"]}, after=["nap", "signal"], join="any")
    return flow


def test_the_builder_writes_every_node_and_edge_type():
    flow = everything()
    planned = plan_document(flow.to_bytes())
    check_plan(planned.plan)
    nodes = planned.plan.graphs[0].nodes
    assert [found.code for found in planned.warnings] == ["HX-4109"]
    assert {each.type for each in nodes.values()} == set(get_args(plan.NodeType))
    assert [links(nodes[name]) for name in ("each", "signal")] == [
        [("control", "start")],
        [("dependency", "child")],
    ]
    assert (nodes["pay"].handlers, nodes["pay"].compensators) == (
        (plan.Route("alert"),),
        (plan.Route("refund"),),
    )
    assert (nodes["pay"].timeout.seconds, nodes["pay"].queue, nodes["pay"].idempotent) == (120, "etl", False)
    assert (nodes["gate"].quorum, nodes["gate"].sources, nodes["score"].retry.initial_delay) == (2, 4, 1e-5)
    assert flow.to_bytes() == flow.to_bytes()


def test_what_the_builder_writes_satisfies_the_official_schema():
    schema = etree.XMLSchema(file=str(reference_folder("harnessxml") / "harnessxml-1.0.xsd"))
    assert schema.validate(etree.fromstring(everything().to_bytes())), schema.error_log


@pytest.mark.parametrize(
    "value", ["5", "", "${x} $${y} <&\"'\n\t", 5, 1e-9, False, None, [1, "${a}"], {"a": {}}]
)
def test_a_python_value_reaches_its_port_unchanged(value):
    flow = Workflow("w")
    flow.task("a", "x", inputs={"given": value, "fallback": Port(default=value)})
    given, fallback = plan_document(flow.to_bytes()).plan.graphs[0].nodes["a"].inputs
    assert repr(evaluate(given.value, None)) == repr(evaluate(fallback.default, None)) == repr(value)


def test_dates_bytes_lists_and_steps_are_written_as_documents_spell_them():
    flow = Workflow("w")
    items = ["it's \\ }", 1e-7, -2, [None, True]]
    body = flow.task(
        "a", step("builder.nothing")(lambda: None), inputs={"day": date(2027, 1, 2), "raw": b"hi"}
    )
    flow.for_each("each", items, body, max_iterations=5)
    nodes = plan_document(flow.to_bytes()).plan.graphs[0].nodes
    assert [(port.type, port.value.tree[1]) for port in nodes["a"].inputs] == [
        ("date", "2027-01-02"),
        ("binary", "aGk="),
    ]
    assert (nodes["a"].impl, evaluate(nodes["each"].loop.over, None)) == ("builder.nothing", items)


def test_a_loop_with_a_conditional_way_in_gets_no_second_one():
    flow = Workflow("w")
    rows = flow.task("fetch", "x", outputs=["rows"])["rows"]
    flow.edge(
        flow.task("check", "x"),
        flow.for_each("each", rows, flow.task("a", "x"), max_iterations=5),
        when="false",
    )
    assert links(plan_document(flow.to_bytes()).plan.graphs[0].nodes["each"]) == [("control", "check")]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda flow: flow.task("a", "x", retries=3), "no option 'retries'"),
        (lambda flow: flow.task("a", "x")["total"], "no output 'total'"),
        (lambda flow: [flow.task("a", "x"), flow.task("a", "y")], "already has a node"),
        (lambda flow: flow.task("a", print), "not a step"),
        (lambda flow: flow.task("a", "x", config={"k": "\0"}), "XML cannot hold"),
        (lambda flow: flow.task("a", "x", inputs={"k": {1, 2}}), "JSON cannot hold"),
        (lambda flow: flow.task("a", "x", effects=["disk"]), "'disk'"),
    ],
)
def test_a_mistake_in_building_is_named(mistake, message):
    with pytest.raises(Refused, match=message):
        mistake(Workflow("w"))


def test_the_guides_workflow_is_the_same_in_xml_and_in_python():
    guide = (ROOT / "docs" / "how-to" / "write-a-workflow.md").read_text()
    written = plan_document(re.search(r"```xml\n(.*?)```", guide, re.DOTALL)[1].encode())
    scope = {"__name__": "payouts"}
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], scope)
    assert written.warnings == ()
    assert plan_document(scope["payouts"].to_bytes()).plan.graph_fingerprint == written.plan.graph_fingerprint


def test_only_a_valid_workflow_is_saved(tmp_path):
    flow, path = Workflow("saved"), tmp_path / "flow.hxml"
    flow.task("second", "any.step", after="first")
    with pytest.raises(Refused, match="'first'"):
        flow.save(path)
    assert not path.exists()
    flow.task("first", "any.step")
    flow.save(path)
    assert path.read_bytes() == flow.to_bytes()
