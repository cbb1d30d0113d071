"""A loop's items are undone as widely as they ran."""

import random

import pytest

from chordal import Expr, Workflow
from chordal.testing.simulation import Fail, Ok, Simulation


def saga(items, **loop):
    flow = Workflow("saga")
    book = flow.task("book", "any.step").undone_by(flow.task("unbook", "any.step"))
    pay = flow.task("pay", "any.step")
    pay.undone_by(flow.task("refund", "any.step", inputs={"item": Expr("item")}))
    each = flow.for_each("each", items, pay, max_iterations=len(items), after=book, **loop)
    flow.task("bad", "any.step", after=each)
    return flow


def undo(flow, refund=Ok(after=1)):  # noqa: B008
    simulation = Simulation(flow, {"bad": Fail(), "pay": Ok(after=1), "refund": refund})
    result = simulation.finish()
    starts = {"refund": [], "unbook": []}
    for attempt in simulation.attempts:
        starts.get(attempt.operation.rpartition("/")[2], []).append(attempt)
    return result, starts["refund"], starts["unbook"]


@pytest.mark.parametrize(("width", "waves"), [(1, 12), (5, 3), (50, 1)])
def test_refunds_are_as_wide_as_the_loop_and_end_before_an_earlier_node_is_undone(width, waves):
    result, refunds, (unbook,) = undo(saga(range(12), max_concurrency=width))
    assert (result.outcome, sorted(each.inputs["item"] for each in refunds)) == ("compensated", [*range(12)])
    assert len({each.at for each in refunds}) == waves
    assert unbook.at == pytest.approx(refunds[-1].at + 1)


@pytest.mark.parametrize("seed", range(4))
def test_ordered_items_are_undone_one_at_a_time_in_reverse(seed):
    chance = random.Random(seed)
    items = chance.sample(range(100), 14)
    _, refunds, _ = undo(saga(items, max_concurrency=8, ordered_by=Expr("item % 3")))
    for account in range(3):
        own = [each for each in refunds if each.inputs["item"] % 3 == account]
        assert [each.inputs["item"] for each in own] == [item for item in items[::-1] if item % 3 == account]
        assert len({each.at for each in own}) == len(own)
    assert len({each.at for each in refunds}) < 14


def test_one_refund_that_fails_spoils_the_outcome_and_stops_no_other():
    result, refunds, unbooked = undo(
        saga(range(6), max_concurrency=6), lambda item: Fail() if item == 3 else {}
    )
    assert (result.outcome, len(refunds), len(unbooked)) == ("failed", 6, 1)
    assert [error["code"] for error in result.errors].count("HX-4110") == 1


def test_subworkflows_are_undone_side_by_side_and_each_in_its_own_order(tmp_path):
    child = Workflow("child")
    first = child.task("hold", "any.step").undone_by(child.task("release", "any.step"))
    child.task("pay", "any.step", after=first).undone_by(child.task("refund", "any.step"))
    child.save(tmp_path / "child.hxml")
    flow = Workflow("parent")
    each = flow.repeat("each", 4, flow.subworkflow("order", str(tmp_path / "child.hxml")), max_concurrency=4)
    flow.task("bad", "any.step", after=each)
    simulation = Simulation(flow, {"bad": Fail(), "refund": Ok(after=1)})
    assert simulation.finish().outcome == "compensated"
    undone = [(each.at, each.operation.rpartition("/")[2]) for each in simulation.attempts[-8:]]
    assert undone == [(0, "refund")] * 4 + [(1, "release")] * 4
