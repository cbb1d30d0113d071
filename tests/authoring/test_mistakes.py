"""What the builder would otherwise take for something else."""

import json

import pytest

from chordal import Expr, Limit, Port, Refused, Retry, Security, Workflow
from chordal.engine.documents import Documents
from chordal.language.planning.planner import plan_document
from chordal.language.validation import analysis
from chordal_shared.settings import Settings


def refusal(mistake):
    flow = Workflow("w")
    a = flow.task("a", "x", outputs={"ok": "boolean", "name": "string", "rows": "array<json>"})
    with pytest.raises(Refused) as raised:
        mistake(flow, a)
        flow.to_bytes()
    return raised.value.message


def looped(flow, a, **options):
    return flow.for_each("each", a["rows"], flow.task("b", "x", **options), max_iterations=9)


@pytest.mark.parametrize("value", [True, False, 1, 0])
@pytest.mark.parametrize(
    "use",
    [
        lambda flow, a, value: flow.task("b", "x", when=value),
        lambda flow, a, value: flow.task("b", "x", inputs={"x": Port(a["ok"], when=value)}),
        lambda flow, a, value: flow.edge(a, "b", when=value),
        lambda flow, a, value: a.on_error("b", when=value),
        lambda flow, a, value: a.undone_by("b", when=value),
        lambda flow, a, value: flow.decision("b", {value: a}),
        lambda flow, a, value: flow.wait("b", until=value),
        lambda flow, a, value: flow.repeat_while("b", value, a, max_iterations=2),
        lambda flow, a, value: flow.repeat_until("b", value, a, max_iterations=2),
    ],
)
def test_a_bool_or_a_number_is_no_condition(use, value):
    assert f"needs a condition, not {value}" in refusal(lambda flow, a: use(flow, a, value))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda flow, a: flow.task("b", "x", timeout=True), "node 'b': timeout must be seconds"),
        (lambda flow, a: flow.task("b", "x", timeout="30s"), "got '30s'"),
        (lambda flow, a: flow.wait("b", -1), "not negative"),
        (lambda flow, a: flow.task("b", "x", retry=True), "a number of attempts"),
        (lambda flow, a: flow.task("b", "x", retry=Retry(2, on=[TimeoutError])), "an error class's name"),
        (lambda flow, a: flow.task("b", "x", retry=Retry(2, on="timeout, unavailable")), "with spaces"),
        (lambda flow, a: flow.task("b", "x", limits=[Limit("l", 1, key=True)]), "a limit's key"),
        (lambda flow, a: flow.task("b", "x", security=Security(permissions=("rw", "db"))), "a pair"),
        (lambda flow, a: flow.task("b", "x", inputs=["x"]), "inputs must be a dict"),
        (lambda flow, a: flow.task("b", "x", after=a["ok"]), "after must be a node"),
        (lambda flow, a: a >> a["ok"], "must be a node"),
        (lambda flow, a: flow.for_each("b", {"x": 1}, a, max_iterations=2), "over must be"),
        (lambda flow, a: flow.task("b", "x", config={"url": None}), "the text 'null'"),
        (lambda flow, a: flow.task("b", "x", config={"to": a["name"]}), "only fixed text"),
        (
            lambda flow, a: flow.task("b", "x", config={"to": f"{a['name']}.txt"}),
            "'a.name.txt' reads a value",
        ),
        (lambda flow, a: flow.task("b", "x", config={"to": json.dumps([f"{a['name']}"])}), "only fixed text"),
        (lambda flow, a: flow.task("b", "x", config={"to": "${a.name}"}), "CH-2118"),
        (lambda flow, a: flow.task("b", "x", inputs={"x": "Dear ${a.name}"}), "wrap it in Expr"),
        (lambda flow, a: looped(flow, a, inputs={"x": {"id": "${item.id}"}}), "wrap it in Expr"),
        (lambda flow, a: flow.task("b", "x", inputs={"x": Port(a["name"], default=None)}), "required=False"),
        (lambda flow, a: flow.task("b", "x", inputs={"x": Port(5, type="count")}), "would read 5 as text"),
        (lambda flow, a: flow.task("b", "x", inputs={"x": Port(1, required="false")}), "True or False"),
        (lambda flow, a: flow.task("b", "x", outputs={"x": Port("boolean")}), "Port(type=...)"),
        (lambda flow, a: flow.task("b", "x", outputs={"x": {"type": "json"}}), "a type's name"),
        (lambda flow, a: flow.source("b", outputs={"dry": "bool"}), "write 'boolean'"),
        (lambda flow, a: flow.task("b", "x", when=a["ok"] != "false"), "never equals 'false'"),
        (lambda flow, a: flow.decision("b", {a["name"] == "x": "c", a["name"] == "x": "d"}), "twice"),
        (lambda flow, a: flow.inference("b", model="m", resources={"model": "n"}), "two models"),
        (lambda flow, a: Workflow("v").task("b", "x", after=a), "another workflow"),
        (lambda flow, a: Workflow("v").task("b", "x", inputs={"x": a["ok"]}), "another workflow"),
        (lambda flow, a: flow.barrier("b", timeout=5), "has no effect"),
        (lambda flow, a: flow.sink("b", artifacts={"o": "out"}), "calls no step"),
        (lambda flow, a: flow.sink("b", outputs=["x"]), "always null"),
        (lambda flow, a: flow.repeat("b", 2, a, inputs={"rate": 5}), "would reach no step"),
        (lambda flow, a: flow.subworkflow("b", "c.hxml", config={"rate": 5}), "does not pass it"),
        (lambda flow, a: flow.repeat("b", 2, a, idempotent=False), "on the body"),
        (lambda flow, a: flow.repeat("b", 2, a, outputs=["names"]), "never has a value"),
        (lambda flow, a: flow.human("b", outputs={"ok": "boolean"}) >> a, "nothing reads b.ok"),
    ],
)
def test_a_mistake_is_refused_with_what_to_write(mistake, words):
    assert words in refusal(mistake)


def test_a_node_may_not_pair_a_loops_items_with_an_array_that_has_gaps():
    def build(flow, a, output="receipt"):
        pay = flow.task("pay", "x", outputs=["receipt"])
        each = flow.for_each(
            "each", a["rows"], pay, max_iterations=9, on_item_failure="continue", outputs=output
        )
        flow.task("report", "x", inputs={"rows": a["rows"], "paid": each[output]})

    assert "declare the output 'results'" in refusal(build)
    build(flow := Workflow("w"), flow.task("a", "x", outputs="rows"), "results")
    assert plan_document(flow.to_bytes()).warnings == ()


def test_one_thing_will_do_for_a_list_and_none_for_an_option():
    flow = Workflow("w")
    a = flow.task("first", "x", outputs="total", limits=Limit("bank", 1), after=None, when=None, inputs=None)
    b = flow.task("b", "x", after="first", description=f"Shows {a['total']}")
    nodes = plan_document(flow.to_bytes()).plan.graphs[0].nodes
    assert (nodes["first"].limits[0].name, nodes[b.id].links[0].source) == ("bank", "first")
    assert b"Shows first.total" in flow.to_bytes()


def test_a_loop_over_a_tuple_keeps_its_strings():
    flow = Workflow("w")
    flow.for_each("each", ("a\nb",), flow.task("a", "x"), max_iterations=1)
    assert plan_document(flow.to_bytes()).plan.graphs[0].nodes["each"].loop.over.tree[1:] == [
        ["const", "a\nb"]
    ]


def test_an_f_string_may_name_an_artifact(tmp_path):
    flow = Workflow("w")
    out = flow.artifact("o", "dataset", uri=tmp_path / f"{Expr('item')['id']}.txt")
    flow.for_each("each", [], flow.task("a", "x", artifacts={out: "out"}), max_iterations=1)
    assert plan_document(flow.to_bytes()).plan.graphs[0].nodes["a"].addresses["o"].tree[1:] == [
        ["const", f"{tmp_path}/"],
        ["key", ["var", "item"], "id"],
        ["const", ".txt"],
    ]


def test_an_output_may_be_wrapped_in_expr_and_a_person_may_read_an_artifact():
    flow = Workflow("w")
    name = flow.task("a", "x", outputs=["name"])["name"]
    report = flow.artifact("report", "document", uri="report.pdf")
    flow.human("read", inputs={"name": Expr(name)}, artifacts={report: "in"}, after="a")
    assert b'value="${a.name}"' in flow.to_bytes()
    with pytest.raises(Refused, match="calls no step"):
        flow.human("write", artifacts={report: "out"})


@pytest.mark.parametrize(
    "use",
    [
        lambda flow, path: Documents(Settings()).prepare(flow),
        lambda flow, path: flow.save(path),
        lambda flow, path: flow.to_bytes(),
    ],
)
def test_each_use_refuses_mistakes_and_reads_the_document_once(use, tmp_path, monkeypatch):
    reads, read = [], analysis.read_document
    monkeypatch.setattr(analysis, "read_document", lambda *given: reads.append(1) or read(*given))
    flow = Workflow("w")
    a = flow.task("a", "x", outputs=["rows"])
    use(flow, tmp_path / "good.hxml")
    assert len(reads) == 1
    looped(flow, a, inputs={"row": "${item}"})
    with pytest.raises(Refused, match=r"CH-2118  Workflow\('w'\)"):
        use(flow, tmp_path / "bad.hxml")
    assert not (tmp_path / "bad.hxml").exists()


def test_a_workflow_is_refused_though_its_document_was_taken_as_xml():
    flow, documents = Workflow("w"), Documents(Settings())
    flow.human("review", outputs={"approved": "boolean"}) >> flow.task("pay", "x")
    assert "CH-2116" in documents.prepare(flow.draft().source).warnings[0]
    with pytest.raises(Refused, match="CH-2116"):
        documents.prepare(flow)
