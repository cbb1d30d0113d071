import pytest

from chordal import Security, Workflow
from chordal.language.planning.planner import plan_document
from chordal_shared.policy import Policy, Principal, check_node

CLERK = Security(principal="clerk")


def plan_of(flow):
    return plan_document(flow.to_bytes()).plan


def refusal(graph, node, *principals):
    policy = Policy(principals=dict.fromkeys(principals, Principal()))
    failure = check_node(graph.nodes[node], graph, policy)
    return failure and failure.code


def child_of(plan, node):
    return plan.graphs[plan.graphs[0].nodes[node].subworkflow.graph]


@pytest.fixture
def child(tmp_path):
    flow = Workflow("child")
    flow.task("work", "x")
    flow.task("own", "x", security=Security(principal="auditor"))
    (tmp_path / "child.hxml").write_bytes(flow.to_bytes())
    return str(tmp_path / "child.hxml")


def test_a_loops_security_reaches_nested_bodies_and_their_handlers():
    flow = Workflow("loops", security=Security(principal="anyone"))
    work = flow.task("work", "x")
    work.on_error(flow.task("alert", "x"))
    flow.repeat("outer", 2, flow.repeat("inner", 2, work), security=CLERK)
    graph = plan_of(flow).graphs[0]
    assert [refusal(graph, node, "anyone") for node in ("work", "alert")] == ["HX-4201", "HX-4201"]
    assert refusal(graph, "work", "clerk") is None


def test_a_body_whose_loops_disagree_runs_as_neither():
    flow = Workflow("shared")
    work = flow.task("work", "x")
    flow.repeat("one", 2, work, security=CLERK)
    flow.repeat("two", 2, work, security=Security(principal="auditor"))
    assert refusal(plan_of(flow).graphs[0], "work", "clerk", "auditor") == "HX-4201"


def test_a_child_takes_the_security_of_each_node_that_calls_it(child):
    flow = Workflow("parent")
    flow.subworkflow("plain", child)
    flow.subworkflow("clerical", child, security=CLERK)
    flow.subworkflow("confined", child, security=Security(isolation="vm"))
    plan = plan_of(flow)
    codes = [refusal(child_of(plan, node), "work") for node in ("plain", "clerical", "confined")]
    assert codes == [None, "HX-4201", "HX-4201"]
    assert refusal(child_of(plan, "clerical"), "own", "auditor") is None
    assert refusal(child_of(plan, "confined"), "own", "auditor") == "HX-4201"


def test_a_child_takes_the_security_of_its_callers_document(child):
    flow = Workflow("parent", security=Security(permissions=[("write", "ledger")]))
    flow.subworkflow("call", child)
    assert refusal(child_of(plan_of(flow), "call"), "work") == "HX-4202"
