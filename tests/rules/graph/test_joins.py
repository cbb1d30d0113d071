"""When a join opens, and what it stops."""

import pytest

from chordal.testing import Fail, Ok, Silence
from support.documents import data, edge, gives, guard, node, takes
from support.simulated import (
    HOUR,
    chain,
    ran,
    reads,
    repeat,
    retry,
    tasks,
)

NEVER = {"condition": "${false}"}
ANY = {"joinPolicy": "any"}


def test_data_alone_does_not_start_a_node_whose_control_path_was_refused():
    run = ran(
        [node("invoice", gives()), node("review", gives("approved"), type="human"), node("pay", takes())],
        [data("invoice", "pay"), edge("review", "pay", condition="${review.approved}")],
        script={"review": {"approved": False}},
    )
    assert (run.outcome, run["pay"]) == ("succeeded", "PENDING")


def test_all_means_everything_that_could_arrive():
    assert ran(tasks("a b join"), chain("a join"), edge("b", "join", **NEVER))["join"] == "SUCCEEDED"


def test_a_handled_failure_keeps_an_all_join_shut():
    run = ran(tasks("a b h join"), chain("a join"), chain("b join"), chain("a h", "error"), script="a fail")
    assert (run.outcome, run["join"]) == ("succeeded", "PENDING")


def test_a_handled_failure_is_only_negative_if_its_handler_also_leads_to_the_join():
    run = ran(tasks("a h join"), chain("a join"), chain("h join"), chain("a h", "error"), script="a fail")
    assert run.called == ["a", "h", "join"]


def test_a_failed_source_counts_for_nothing_in_a_quorum():
    join = node("join", joinPolicy="quorum", quorum=2)
    run = ran(tasks("a b h"), join, chain("a join"), chain("b join"), chain("a h", "error"), script="a fail")
    assert run["join"] == "PENDING"


@pytest.mark.parametrize(
    "dead",
    [
        [node("dead", **ANY), edge("a", "dead", **NEVER), edge("b", "dead", **NEVER)],
        [node("dead", joinPolicy="quorum", quorum=2), edge("a", "dead"), edge("b", "dead", **NEVER)],
        [node("dead"), edge("a", "dead", "error")],
        [node("dead"), repeat("each", "dead", over=[1]), edge("a", "each", **NEVER)],
        [tasks("dead gone"), edge("a", "gone", **NEVER), edge("gone", "dead", "dependency")],
    ],
    ids=["any", "quorum", "handler", "body", "dependency"],
)
def test_unreachability_spreads_so_that_a_later_join_opens(dead):
    run = ran(tasks("a b join"), dead, chain("dead join"), chain("b join"))
    assert run["dead join"] == "PENDING SUCCEEDED"


@pytest.mark.parametrize(
    ("port", "received", "codes"),
    [({"default": "d"}, [{"x": "d"}], []), ({"required": "false"}, [{}], []), ({}, [], ["HX-4101"])],
)
def test_a_skipped_producer_satisfies_its_edge_and_gives_no_value(port, received, codes):
    run = ran(node("a", gives(), guard("false")), node("b", takes(**port)), data("a", "b"))
    assert (run.inputs("b"), run.codes) == (received, codes)


@pytest.mark.parametrize(
    ("port", "received"), [({"default": "d"}, [{"x": "d"}]), ({"required": "false"}, [{}]), ({}, [])]
)
def test_a_data_edge_whose_condition_is_false_delivers_nothing(port, received):
    run = ran(node("a", gives()), node("c"), node("b", takes(**port)), data("a", "b", **NEVER), chain("c b"))
    assert (run.inputs("b"), run.outcome) == (received, "succeeded")


def test_an_any_join_waits_for_a_required_value_and_does_not_cancel_its_producer():
    run = ran(
        [node("quick"), node("slow", gives()), node("join", takes(), **ANY)],
        [chain("quick join"), data("slow", "join")],
        script={"slow": Ok({"v": 1}, after=HOUR)},
    )
    assert (run.inputs("join"), run.times("join")) == ([{"x": 1}], [HOUR])


def race(*parts, join=ANY, **script):
    script = {"winner": Ok(after=5), **script}
    return ran(node("winner"), node("join", **join), chain("winner join"), *parts, script=script)


def test_any_cancels_running_retrying_and_waiting_losers_and_leaves_their_successors_pending():
    run = race(
        [tasks("running next"), node("retrying", retry(initialDelay="PT1H")), node("person", type="human")],
        [chain("running next join"), chain("retrying join"), chain("person join")],
        running=Silence(),
        retrying=Fail(),
    )
    assert run["running retrying person next"] == "CANCELLED CANCELLED CANCELLED PENDING"
    assert (run.outcome, run.seconds) == ("succeeded", 5)


def test_a_join_inside_a_losing_branch_does_not_open_on_the_half_that_had_arrived():
    run = race(tasks("early late inner"), chain("early inner join"), chain("late inner"), late=Silence())
    assert run["early late inner"] == "SUCCEEDED CANCELLED PENDING"


def test_any_leaves_a_branch_alone_if_it_also_leads_elsewhere():
    run = race(tasks("slow other"), chain("slow join"), chain("slow other"), slow=Ok(after=60))
    assert run["slow other"] == "SUCCEEDED SUCCEEDED"


def test_any_stops_a_losing_loop():
    run = race(repeat("each", "body", over=[1, 2, 3]), node("body"), chain("each join"), body=Ok(after=3))
    assert (run["each"], run.times("body")) == ("CANCELLED", [0, 3])


def test_a_quorum_cancels_nothing():
    two = {"joinPolicy": "quorum", "quorum": 2}
    run = race(tasks("b slow"), chain("b join"), chain("slow join"), join=two, slow=Ok(after=60))
    assert (run["slow"], run.times("join")) == ("SUCCEEDED", [5])


@pytest.mark.parametrize(
    ("answer", "state"), [(Ok({"v": 1}, after=60), "SUCCEEDED"), (Fail(after=60), "FAILED")]
)
def test_a_loser_that_may_not_be_interrupted_keeps_its_true_state_and_its_outputs_are_withheld(answer, state):
    run = race(
        [node("pay", gives(), idempotent="false"), node("after", reads(paid="pay.v ?? 'unknown'"))],
        [chain("pay join"), chain("join after")],
        pay=answer,
    )
    assert (run.outcome, run["pay"], run.inputs("after")) == ("succeeded", state, [{"paid": "unknown"}])


def test_a_loser_that_succeeded_is_compensated_with_its_outputs():
    run = race(
        [node("pay", gives(), idempotent="false"), node("refund", reads(receipt="pay.v")), node("after")],
        [chain("pay join after"), edge("pay", "refund", "compensation", condition="${pay.v == 7}")],
        pay=Ok({"v": 7}, after=60),
        after=Fail(),
    )
    assert (run.outcome, run["pay"], run.inputs("refund")) == ("compensated", "COMPENSATED", [{"receipt": 7}])


def test_a_failure_in_a_branch_that_lost_is_still_handled():
    run = race([tasks("b kept h"), chain("b kept"), chain("b h", "error"), chain("h join")], b=Fail(after=60))
    assert (run.outcome, run["h"]) == ("succeeded", "SUCCEEDED")
