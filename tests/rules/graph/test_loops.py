"""Loops of all four kinds."""

import pytest

from chordal import StepError
from chordal.testing import Fail, Ok
from support.documents import data, gives, guard, node, takes
from support.simulated import (
    DAY,
    chain,
    outputs,
    ran,
    reads,
    repeat,
    retry,
    tasks,
    timeout,
    wait,
)


def doubling(item):
    if item < 0:
        raise StepError("negative", error_class="invalid_input")
    return Ok({"v": item * 2}, after=10 - item)


def over(items, *parts, **attributes):
    """Doubles each item, the larger ones sooner. A negative one fails."""
    each = repeat("each", "body", outputs("v", "failed"), over=items, **attributes)
    return ran(each, node("body", reads(item="item"), gives()), *parts, script={"body": doubling})


def result(**expressions):
    return node("end", reads(**expressions), type="sink")


def test_a_loops_outputs_are_in_index_order_and_name_the_failed_indexes():
    end = result(v="each.v", failed="each.failed", last="body.v")
    run = over([1, -1, 3, -1], end, maxConcurrency=4, onItemFailure="continue")
    assert run.outputs == {"v": [2, 6], "failed": [1, 3], "last": 6}


def test_an_output_that_the_body_does_not_have_is_unavailable():
    run = ran(repeat("each", "body", gives(), over=[1]), node("body"), node("b", takes()), data("each", "b"))
    assert run.codes == ["HX-4101"]


@pytest.mark.parametrize(("kind", "test"), [("while", "(body.v ?? 0) < 2"), ("until", "body.v >= 2")])
def test_a_condition_reads_the_latest_success_and_iterations_run_in_sequence(kind, test):
    each = repeat("each", "body", kind=kind, while_=f"${{{test}}}", maxConcurrency=5, most=3)
    script = {"body": lambda i: Ok({"v": i}, after=1)}
    run = ran(each, node("body", reads(i="item"), gives()), script=script)
    assert (run.outcome, run.times("body")) == ("succeeded", [0, 1, 2])


def test_an_inner_loops_condition_does_not_see_the_last_run_of_that_loop():
    inner = repeat("inner", "body", kind="while", while_="${body.v == null}")
    run = ran(repeat("outer", "inner", over=[1, 2]), inner, node("body", gives()))
    assert run.called == ["outer[0]/inner[0]/body", "outer[1]/inner[0]/body"]


def test_an_edge_from_a_body_resolves_once_when_the_loop_ends():
    run = over([1, 2], node("next", takes()), data("body", "next"), maxConcurrency=2)
    assert (run.inputs("next"), run.times("next")) == ([{"x": 4}], [9])


@pytest.mark.parametrize("loop", [{"over": []}, {"kind": "while", "while_": "${false}"}])
def test_a_loop_with_no_iterations_succeeds_and_the_edges_of_its_body_are_negative(loop):
    run = ran(
        repeat("each", "body", onItemFailure="continue", **loop), tasks("body next"), chain("body next")
    )
    assert run["each body next"] == "SUCCEEDED PENDING PENDING"


@pytest.mark.parametrize("value", ["null", "7", "text"])
def test_over_must_be_an_array(value):
    run = ran(node("a", gives()), repeat("each", "body", over="a.v"), node("body"), script=f"a ok v={value}")
    assert run.codes == ["HX-4106"]


def test_too_many_items_fail_before_any_iteration_whatever_the_policy():
    run = over([1, 2, 3], most=2, onItemFailure="continue")
    assert (run.codes, run.called) == (["HX-4104"], [])


def test_nested_loops_see_outer_variables_shadow_them_and_nest_their_outputs():
    run = ran(
        repeat("outer", "inner", gives(), over=[[1, 2], [3]], var="row"),
        repeat("inner", "body", gives(), over="row"),
        node("body", reads(x="item * 100 + len(row) * 10 + index"), gives()),
        result(v="outer.v", last="body.v"),
        script={"body": lambda x: {"v": x}},
    )
    assert run.outputs == {"v": [[120, 221], [310]], "last": 310}


def test_a_skipped_iteration_is_a_success():
    run = ran(repeat("each", "body", over=[1, 2], onItemFailure="continue"), node("body", guard("false")))
    assert (run["each body"], run.called) == ("SUCCEEDED SKIPPED", [])


def test_a_wait_as_a_body_waits_each_time():
    assert ran(repeat("each", "nap", kind="times", count=3), wait("nap", duration="P1D")).seconds == 3 * DAY


@pytest.mark.parametrize("policy", ["break", "continue"])
def test_a_failed_last_iteration_does_not_fail_the_run(policy):
    assert over([1, -1], onItemFailure=policy).outcome == "succeeded"


def test_a_body_that_only_failed_is_shown_so_though_its_loop_succeeded():
    assert over([-1], onItemFailure="break")["each body"] == "SUCCEEDED FAILED"


def test_a_failed_loop_takes_the_class_of_its_iteration_and_may_be_handled():
    run = over([-1], node("h"), chain("each h", "error"))
    assert (run.outcome, run["each body h"]) == ("succeeded", "FAILED FAILED SUCCEEDED")
    assert [error["class"] for error in run.result.errors] == ["invalid_input"] * 2


@pytest.mark.parametrize(
    ("policy", "handled", "state"), [("continue", [1, 3], "SUCCEEDED"), ("fail", [1], "FAILED")]
)
def test_a_bodys_handler_runs_for_each_failed_iteration_which_still_counts(policy, handled, state):
    run = over([1, -1, 2, -1], node("h", reads(i="index")), chain("body h", "error"), onItemFailure=policy)
    assert ([given["i"] for given in run.inputs("h")], run["each"]) == (handled, state)


def test_a_handler_that_fails_fails_the_loop():
    parts = (
        repeat("each", "body", over=[1, 2], onItemFailure="continue"),
        tasks("body h"),
        chain("body h", "error"),
    )
    run = ran(parts, script="body fail\nh fail")
    assert (run["each h"], len(run.called)) == ("FAILED FAILED", 2)


def test_a_control_edge_from_a_loop_to_its_body_is_ignored():
    assert len(over([1, 2], chain("each body")).called) == 2


def test_no_more_iterations_run_at_once_than_allowed():
    assert over([9, 5, 9, 9], maxConcurrency=2).times("body") == [0, 0, 1, 2]


@pytest.mark.parametrize(("idempotent", "seconds"), [("true", 1), ("false", 60)])
def test_a_loop_that_stops_cancels_or_awaits_the_iterations_in_flight(idempotent, seconds):
    run = ran(
        [repeat("each", "body", over=[1, 2, 3], maxConcurrency=2), node("body", idempotent=idempotent)],
        [node("h"), chain("each h", "error")],
        script={"each[0]/body": Ok(after=60), "each[1]/body": Fail(after=1)},
    )
    assert (run.times("body"), run.times("h")) == ([0, 0], [seconds])


@pytest.mark.parametrize(("action", "state"), [("fail", "FAILED"), ("skip", "SKIPPED")])
def test_a_timeout_bounds_the_whole_loop(action, state):
    each = repeat("each", "body", timeout(action=action), over=[1, 2, 3, 4])
    run = ran(each, node("body"), script={"body": Ok(after=4)})
    assert (run["each"], run.times("body")) == (state, [0, 4, 8])


def test_a_loops_timeout_ends_a_handler_that_outlasts_the_failure_that_stopped_it():
    parts = repeat("each", "body", timeout(), over=[1]), node("body"), node("h", type="human")
    run = ran(parts, chain("body h", "error"), script="body fail")
    assert (run["each h"], run.seconds) == ("FAILED CANCELLED", 10)


@pytest.mark.parametrize(("idempotent", "outcome"), [("true", "succeeded"), ("false", "failed")])
def test_a_retry_repeats_a_loop_with_the_same_keys_only_if_its_body_is_idempotent(idempotent, outcome):
    keys = []

    def second_fails_once(ctx):
        keys.append(ctx.idempotency_key)
        return Fail() if len(keys) == 2 else Ok()

    parts = repeat("each", "body", retry(), over=[1, 2]), node("body", idempotent=idempotent)
    assert ran(parts, script={"body": second_fails_once}).outcome == outcome
    assert keys == keys[:2] * (2 if idempotent == "true" else 1) and keys[0] != keys[1]
