import random

import msgspec
import pytest

from chordal import Workflow
from chordal.authoring.builder import Expr
from chordal.language.planning.planner import plan_document
from chordal.web.drawing import DrawnLink, DrawnNode, DrawnPlan
from chordal.web.graph_page import place
from chordal_shared.errors import NotFound
from chordal_shared.model.plan import Link, Node


def plan_of(flow):
    return msgspec.json.decode(msgspec.json.encode(plan_document(flow.to_bytes()).plan), type=DrawnPlan)


def edges_of(flow):
    graph = plan_of(flow).graph_at("")
    names = [node.id for node in graph.boxes]
    return {
        (names[source], names[target], kind)
        for kind, ends in graph.edges().items()
        for source, target in zip(ends[::2], ends[1::2], strict=True)
    }


def nested_loops():
    flow = Workflow("loops")
    rate = flow.task("rate", "a", outputs=["r"])
    flow.task("pay", "b", inputs={"r": rate["r"]}).on_error(flow.task("tell", "c")).undone_by(
        flow.task("undo", "d")
    )
    flow.repeat("outer", 2, flow.repeat("inner", 2, "pay"))
    return flow


@pytest.mark.parametrize("seed", range(6))
def test_any_graph_is_drawn_with_just_the_edges_that_it_has(seed):
    chance, flow, edges = random.Random(seed), Workflow("random"), set()
    reach = chance.choice([1, 10, 400])
    for index in range(chance.randint(81, 400)):
        earlier = {f"n{chance.randrange(max(index - reach, 0), index)}" for _ in range(2) if index}
        flow.task(f"n{index}", "add", after=sorted(earlier))
        edges |= {(source, f"n{index}", "control") for source in earlier}
    assert edges_of(flow) == edges


def test_a_loop_holds_its_body_and_takes_over_its_edges():
    assert {node.id for node in plan_of(nested_loops()).graph_at("").boxes} == {
        "rate",
        "tell",
        "undo",
        "outer",
    }
    assert edges_of(nested_loops()) == {
        ("rate", "outer", "data"), ("outer", "tell", "error"), ("outer", "undo", "undo")
    }  # fmt: skip


@pytest.mark.parametrize(
    ("operation", "node"),
    [
        ("rate", "rate"),
        ("rate:call/poll+2", "rate"),
        ("outer#2[1]/inner[=a%2Fb]/pay", "outer"),
        ("outer[1]/inner[0]/pay:undo/undo", "outer"),
        ("rate:undo/undo", "undo"),
    ],
)
def test_an_operation_is_placed_in_the_box_that_shows_it(operation, node):
    assert place(plan_of(nested_loops()), operation) == {"within": "", "node": node}


@pytest.mark.parametrize("operation", ["none", "rate/pay", "outer[x]/pay", "/", "outer[0]/", ":call/"])
def test_what_is_no_operation_has_no_place(operation):
    with pytest.raises(NotFound):
        place(plan_of(nested_loops()), operation)


def test_a_sketch_has_only_fields_that_a_node_has():
    assert set(DrawnNode.__struct_fields__) <= set(Node.__struct_fields__)
    assert set(DrawnLink.__struct_fields__) <= set(Link.__struct_fields__)


def test_a_node_that_only_an_expression_reads_is_still_joined_up():
    flow = Workflow("reads")
    flow.source("start", outputs={"n": "integer"})
    flow.task("use", "a", inputs={"n": Expr("start.n")})
    assert edges_of(flow) == {("start", "use", "reads")}
