"""Undoing what a failed run had done."""

import pytest

from chordal.testing import Fail, Ok, Silence, Timeout
from support.documents import edge, gives, guard, node
from support.simulated import (
    DAY,
    HOUR,
    Ran,
    begin,
    chain,
    ran,
    reads,
    repeat,
    retry,
    tasks,
    timeout,
    undoable,
    wait,
)


def saga(*parts, **script):
    """`pay` succeeds, and then `bad` fails."""
    return ran(node("pay", gives()), node("bad"), chain("pay bad"), *parts, script={"bad": Fail(), **script})


def undoes(target, source="pay", **attributes):
    return edge(source, target, "compensation", **attributes)


def test_the_conformance_trace_collapses_a_compensator_and_the_log_does_not():
    run = saga(node("undo"), undoes("undo"))
    assert run.result.trace[-2:] == [
        {"node": "undo", "from": "PENDING", "to": "SUCCEEDED", "attempt": 1},
        {"node": "pay", "from": "SUCCEEDED", "to": "COMPENSATED", "attempt": 0},
    ]
    logged = [event["to"] for event in run.run.trace() if event.get("node") == "undo" and "to" in event]
    assert logged == ["READY", "RUNNING", "SUCCEEDED"]


def test_a_compensator_has_its_inputs_retries_and_timeout():
    undo = node("undo", reads(receipt="pay.v"), retry(), timeout())
    run = saga(undo, undoes("undo"), pay={"v": 7}, undo=[Silence(), Fail(), Ok()])
    assert (run.outcome, run.inputs("undo"), run.times("undo")) == (
        "compensated",
        [{"receipt": 7}] * 3,
        [0, 11, 13],
    )


def test_a_false_guard_leaves_the_action_in_place_and_is_reported():
    run = saga(node("undo", guard("false")), undoes("undo"))
    assert (run.outcome, run["pay undo"], run.codes[-1]) == ("failed", "SUCCEEDED SKIPPED", "CH-4108")


def test_a_compensator_that_is_skipped_on_its_timeout_has_not_undone_anything():
    run = saga(node("undo", timeout(action="skip")), undoes("undo"), undo=Timeout())
    assert (run.outcome, run["pay"], run.codes[-1]) == ("failed", "SUCCEEDED", "HX-4110")


def test_every_compensation_edge_whose_condition_holds_is_taken_in_document_order():
    run = saga(tasks("u1 u2 u3"), undoes("u3"), undoes("u2", condition="${false}"), undoes("u1"))
    assert (run.called[2:], run["pay"]) == (["pay:undo/u3", "pay:undo/u1"], "COMPENSATED")


def test_an_action_is_compensated_only_if_all_its_compensators_succeed():
    run = saga(tasks("u1 u2"), undoes("u1"), undoes("u2"), u1=Fail())
    assert (run.outcome, run["pay u1 u2"]) == ("failed", "SUCCEEDED FAILED SUCCEEDED")


def test_a_shared_compensator_runs_once_for_each_action_the_last_to_finish_first():
    run = saga(tasks("slow undo"), chain("slow bad"), undoes("undo"), undoes("undo", "slow"), pay=Ok(after=9))
    assert run.called[3:] == ["pay:undo/undo", "slow:undo/undo"]


def test_an_error_edge_does_not_hide_a_failed_compensation():
    run = saga(tasks("undo h"), undoes("undo"), chain("undo h", "error"), undo=Fail())
    assert (run.outcome, run["pay undo h"], run.codes[-1]) == (
        "failed",
        "SUCCEEDED FAILED PENDING",
        "HX-4110",
    )


def test_the_node_that_failed_is_not_compensated():
    assert saga(node("undo"), undoes("undo", "bad"))["undo"] == "PENDING"


def test_a_forward_edge_from_a_compensator_is_never_followed():
    assert saga(tasks("undo next"), undoes("undo"), chain("undo next"))["undo next"] == "SUCCEEDED PENDING"


def test_compensation_waits_for_an_attempt_that_may_not_be_interrupted_and_undoes_it():
    run = saga(undoable("wire", idempotent="false"), bad=Fail(after=1), wire=Ok(after=HOUR))
    assert (run["wire"], run.times("undo_wire")) == ("COMPENSATED", [HOUR])


def iterations(**script):
    return saga(
        [repeat("each", "body", over=["a", "b", "c"], maxConcurrency=3, onItemFailure="continue")],
        [node("body", gives()), node("undo", reads(item="item", v="body.v")), undoes("undo", "body")],
        chain("each bad"),
        body=lambda ctx: [Ok({"v": 0}, after=9), Fail(), Ok({"v": 2}, after=1)][ctx.iteration],
        **script,
    )


def test_each_successful_iteration_is_undone_with_its_own_values_the_last_to_finish_first():
    run = iterations()
    assert (run.inputs("undo"), run["body"]) == (
        [{"item": "a", "v": 0}, {"item": "c", "v": 2}],
        "COMPENSATED",
    )


@pytest.mark.parametrize("left", ["a", "c"])
def test_a_body_is_not_shown_as_compensated_if_one_iteration_was_left_in_place(left):
    run = iterations(undo=lambda item: Fail() if item == left else Ok())
    assert (run.outcome, run["body undo"]) == ("failed", "SUCCEEDED FAILED")


def test_a_compensator_may_be_a_loop():
    run = saga(
        repeat("undo", "one", over="pay.v"), node("one", reads(x="item")), undoes("undo"), pay={"v": [4, 5]}
    )
    assert (run.outcome, run.inputs("one")) == ("compensated", [{"x": 4}, {"x": 5}])


def test_a_compensator_may_be_a_person():
    parts = tasks("pay bad"), node("undo", type="human"), chain("pay bad"), undoes("undo")
    simulation = begin(parts, script="bad fail")
    assert simulation.advance(3 * DAY).outcome == "running"
    simulation.run.decide("pay:undo/undo")
    assert Ran(simulation).outcome == "compensated"


@pytest.mark.parametrize(("compensate", "state"), [(False, "SUCCEEDED"), (True, "COMPENSATED")])
def test_cancelling_compensates_only_if_asked(compensate, state):
    simulation = begin(undoable("pay"), wait("pause", duration="P1D"), chain("pay pause"))
    simulation.advance(HOUR)
    simulation.run.cancel(compensate=compensate)
    run = Ran(simulation)
    assert (run.outcome, run["pay"]) == ("cancelled", state)
