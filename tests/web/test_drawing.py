import random

import msgspec
import pytest

from chordal import Workflow
from chordal.authoring.builder import Expr
from chordal.language.planning.planner import plan_document
from chordal.web.drawing import DrawnNode, DrawnPlan
from chordal_shared.model.plan import Node


def shape_of(flow):
    plan = plan_document(flow.to_bytes()).plan
    return msgspec.json.decode(msgspec.json.encode(plan), type=DrawnPlan).graph_at("")


@pytest.mark.parametrize("seed", range(12))
def test_any_graph_folds_into_few_boxes_that_hold_each_node_once(seed):
    chance, flow = random.Random(seed), Workflow("random")
    size, kinds, reach = chance.randint(81, 400), chance.choice([1, 3, 50]), chance.choice([1, 10, 400])
    for index in range(size):
        earlier = {f"n{chance.randrange(max(index - reach, 0), index)}" for _ in range(2) if index}
        flow.task(f"n{index}", f"step{chance.randrange(kinds)}", after=sorted(earlier))
    shape = shape_of(flow)
    assert sorted(name for names in shape.boxes.values() for name in names) == sorted(shape.nodes)
    order = list(shape.boxes)
    assert len(order) <= 96
    assert all(order.index(edge["from"]) < order.index(edge["to"]) for edge in shape.drawing["edges"])


def test_a_long_chain_is_one_box():
    flow = Workflow("chain")
    for index in range(500):
        flow.task(f"n{index}", "add", after=[f"n{index - 1}"] if index else [])
    assert shape_of(flow).drawing["boxes"] == [{"id": "*0", "type": "group", "size": 500, "kind": "add"}]


def test_a_loop_holds_its_body_and_takes_over_its_edges():
    flow = Workflow("loops")
    rate = flow.task("rate", "a", outputs=["r"])
    flow.task("pay", "b", inputs={"r": rate["r"]}).on_error(flow.task("tell", "c")).undone_by(
        flow.task("undo", "d")
    )
    flow.repeat("outer", 2, flow.repeat("inner", 2, "pay"))
    drawing = shape_of(flow).drawing
    assert {box["id"]: box["body"] and box["body"]["id"] for box in drawing["boxes"]} == {
        "rate": None, "tell": None, "undo": None, "outer": "inner"
    }  # fmt: skip
    edges = {(edge["from"], edge["to"], edge["kind"]) for edge in drawing["edges"]}
    assert edges == {("rate", "outer", "data"), ("outer", "tell", "error"), ("outer", "undo", "undo")}


def test_a_sketch_has_only_fields_that_a_node_has():
    assert set(DrawnNode.__struct_fields__) <= set(Node.__struct_fields__)


def test_a_node_that_only_an_expression_reads_is_still_joined_up():
    flow = Workflow("reads")
    flow.source("start", outputs={"n": "integer"})
    flow.task("use", "a", inputs={"n": Expr("start.n")})
    assert shape_of(flow).drawing["edges"] == [{"from": "start", "to": "use", "kind": "reads"}]
