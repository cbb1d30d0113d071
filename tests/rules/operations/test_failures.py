"""Handled and unhandled failures, retries and timeouts."""

import itertools

import pytest

from chordal.testing import Fail, Ok, Silence
from support.documents import data, edge, gives, guard, node, takes
from support.simulated import (
    HOUR,
    Ran,
    begin,
    chain,
    ran,
    retry,
    tasks,
    timeout,
    undoable,
)


def test_an_unhandled_failure_starts_nothing_cancels_what_is_safe_and_awaits_the_rest():
    run = ran(
        [tasks("bad running dependent later"), node("pay", idempotent="false")],
        [
            node("retrying", retry(initialDelay="PT1H")),
            chain("bad dependent", "dependency"),
            chain("pay later"),
        ],
        script={"bad": Fail(after=1), "running": Silence(), "pay": Ok(after=60), "retrying": Fail()},
    )
    assert run["running retrying pay dependent later"] == "CANCELLED CANCELLED SUCCEEDED PENDING PENDING"
    assert (run.outcome, run.seconds) == ("failed", 60)


def test_a_ready_node_is_cancelled_by_an_earlier_failure():
    run = ran(tasks("bad next"), script="bad fail")
    assert (run.called, run.path("next")) == (["bad"], "READY CANCELLED")


def test_a_run_whose_failure_was_handled_succeeds_and_lists_it():
    run = ran(tasks("a h"), chain("a h", "error"), script="a fail not_found gone for good")
    error = run.result.errors[0]
    assert (run.outcome, error["node"], error["class"]) == ("succeeded", "a", "not_found")
    assert error["message"] == "gone for good"


def test_a_failure_with_nothing_to_undo_is_failed_and_not_compensated():
    assert ran(undoable("a"), script="a fail").outcome == "failed"


@pytest.mark.parametrize(("script", "times"), [({}, []), ({"a": Fail()}, [60])])
def test_a_handler_with_a_data_edge_needs_an_error_and_then_waits_for_its_input(script, times):
    run = ran(
        [node("a"), node("slow", gives()), node("h", takes()), chain("a h", "error"), data("slow", "h")],
        script={"slow": Ok(after=60), **script},
    )
    assert (run.outcome, run.times("h")) == ("succeeded", times)


@pytest.mark.parametrize("script", ["", "a fail", "b ok v=0\na fail"])
def test_a_handler_with_a_control_edge_starts_once_by_either_route(script):
    control = edge("b", "h", condition="${b.v != 0}")
    run = ran(tasks("a h"), node("b", gives()), chain("a h", "error"), control, script=script)
    assert (run.outcome, run.called.count("h")) == ("succeeded", 1)


def test_a_failure_is_unhandled_if_its_handler_can_never_get_its_input():
    run = ran(
        [node("a"), node("b", gives()), node("h", takes())],
        [chain("a h", "error"), data("b", "h", condition="${false}")],
        script="a fail",
    )
    assert (run.outcome, run["h"]) == ("failed", "PENDING")


@pytest.mark.parametrize("target", ["a", "b"])
def test_an_error_edge_that_points_backwards_handles_nothing(target):
    run = ran(tasks("a b"), chain("a b"), edge("b", target, "error"), entry="a", script="b fail")
    assert (run.outcome, run.called) == ("failed", ["a", "b"])


@pytest.mark.parametrize(("second", "outcome"), [("true", "succeeded"), ("false", "failed")])
def test_the_conditions_of_error_edges_decide_whether_a_failure_is_handled(second, outcome):
    edges = (
        edge("a", "h1", "error", condition="${false}"),
        edge("a", "h2", "error", condition=f"${{{second}}}"),
    )
    run = ran(tasks("a h1 h2"), edges, script="a fail")
    assert (run.outcome, run["h1"]) == (outcome, "PENDING")


def test_a_shared_handler_runs_on_the_first_failure_and_covers_the_later_one():
    script = {"a": Fail(after=1), "b": Fail(after=60)}
    run = ran(tasks("a b h"), chain("a h", "error"), chain("b h", "error"), script=script)
    assert (run.outcome, run.times("h"), len(run.codes)) == ("succeeded", [1], 2)


@pytest.mark.parametrize(("test", "code"), [("a.v > 1", "HX-4106"), ("a.v", "HX-4107")])
def test_a_bad_edge_condition_fails_its_target_whose_error_edges_apply(test, code):
    run = ran(
        [node("a", gives()), node("b", retry()), node("h")],
        [edge("a", "b", condition=f"${{{test}}}"), chain("b h", "error")],
    )
    assert (run.called, run.codes, run.path("b")) == (["a", "h"], [code], "READY RUNNING FAILED")


def test_a_structural_error_is_of_class_internal_and_is_not_retried():
    run = ran(node("a", gives()), node("b", takes(), retry()), data("a", "b"), script="a ok")
    assert (run.codes, run.result.errors[0]["class"]) == (["HX-4101"], "internal")
    assert run.path("b") == "READY RUNNING FAILED"


@pytest.mark.parametrize(
    ("policy", "times"),
    [
        ({"backoff": "none"}, [0, 0, 0, 0]),
        ({"backoff": "fixed"}, [0, 1, 2, 3]),
        ({"backoff": "linear"}, [0, 2, 6, 12]),
        ({}, [0, 1, 3, 7]),
        ({"maxDelay": "PT3S", "multiplier": 10}, [0, 1, 4, 7]),
    ],
)
def test_backoff_follows_the_formula(policy, times):
    assert ran(node("a", retry(4, **policy)), script="a fail").times("a") == times


def test_jitter_stays_within_the_clamped_delay():
    times = ran(node("a", retry(30, jitter="true", maxDelay="PT5S")), script="a fail").times("a")
    delays = {round(later - earlier, 3) for earlier, later in itertools.pairwise(times)}
    assert len(delays) > 20 and max(delays) <= 5


@pytest.mark.long
def test_a_thousand_attempts_do_not_overflow_the_delay():
    run = ran(node("a", retry(1000, multiplier=1000, maxDelay="PT1M")), script="a fail\na@1000 ok")
    assert (run.outcome, run.seconds) == ("succeeded", 1 + 998 * 60)


@pytest.mark.parametrize("idempotent", ["true", "false"])
def test_retry_on_timeout_gives_no_second_attempt_without_a_retry_policy(idempotent):
    run = ran(node("a", timeout(action="retry"), idempotent=idempotent), script="a timeout")
    assert (run.called, run.codes, run.seconds) == (["a"], ["HX-4108"], 10)


@pytest.mark.parametrize(
    ("action", "retry_on", "attempts"),
    [("fail", "timeout", 3), ("fail", "transient", 1), ("retry", "transient", 3)],
)
def test_a_timeout_is_retried_as_its_class_and_action_allow(action, retry_on, attempts):
    run = ran(node("a", retry(retryOn=retry_on), timeout(action=action)), script={"a": Silence()})
    assert (len(run.called), run.codes) == (attempts, ["HX-4108"])


def test_an_attempt_that_is_a_little_overdue_returns_without_holding_the_run():
    simulation = begin(node("pay", timeout("PT5S"), idempotent="false"), script={"pay": Ok(after=9)})
    assert simulation.advance(7).outcome == "running"
    run = Ran(simulation)
    events = [event.get("event") for event in run.run.trace()]
    assert (run.outcome, "late" in events, "held" in events) == ("succeeded", True, False)


def test_an_overdue_attempt_that_may_not_be_interrupted_holds_the_run_and_then_succeeds_late():
    simulation = begin(node("pay", timeout(), idempotent="false"), script={"pay": Ok(after=HOUR)})
    assert simulation.advance(60).outcome == "held"
    run = Ran(simulation)
    assert (run.outcome, run.called) == ("succeeded", ["pay"])
    assert any(event.get("event") == "late" for event in run.run.trace())


@pytest.mark.parametrize("idempotent", ["true", "false"])
def test_skip_on_timeout_goes_from_running_to_skipped_and_the_run_goes_on(idempotent):
    run = ran(
        node("a", timeout(action="skip"), idempotent=idempotent), node("b"), chain("a b"), script="a timeout"
    )
    assert (run.path("a"), run["b"], run.codes) == ("READY RUNNING SKIPPED", "SUCCEEDED", [])


def test_a_transform_has_one_attempt_unless_it_has_a_retry_policy():
    assert ran(node("a", type="transform"), script="a@1 fail").outcome == "failed"


def test_a_guard_that_raises_fails_its_node_by_way_of_running_without_calling_it():
    run = ran(node("a", guard("1 / 0 > 1")))
    assert (run.path("a"), run.called, run.codes) == ("READY RUNNING FAILED", [], ["HX-4106"])


def test_an_excluded_class_goes_straight_to_failed():
    run = ran(node("a", retry(retryOn="transient")), script="a fail invalid_input")
    assert run.path("a") == "READY RUNNING FAILED"
