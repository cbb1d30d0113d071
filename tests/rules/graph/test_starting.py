"""What starts a node, and what a run takes and gives."""

import pytest

from chordal import Refused
from chordal.testing import Ok
from support.documents import data, decision, edge, gives, guard, node, tag, takes
from support.simulated import (
    begin,
    chain,
    ran,
    reads,
    repeat,
    tasks,
)


def test_a_case_target_is_never_a_start():
    run = ran(tasks("yes no"), decision("d", "yes", "no"))
    assert (run.called, run["no"]) == (["yes"], "PENDING")


def test_a_body_runs_only_in_its_loop_even_if_it_comes_first():
    assert ran(node("body"), repeat("each", "body", over=[1, 2])).called == ["each[0]/body", "each[1]/body"]


def test_a_loop_waits_for_a_late_value_that_its_innermost_body_takes():
    run = ran(
        repeat("outer", "inner", over=[1]),
        repeat("inner", "body", over=[1, 2]),
        node("body", takes()),
        node("slow", gives()),
        data("slow", "body"),
        script={"slow": Ok({"v": 5}, after=60)},
    )
    assert (run.inputs("body"), run.times("body")) == ([{"x": 5}] * 2, [60, 60])


def test_a_loop_whose_body_can_never_get_a_required_value_is_unreachable():
    run = ran(
        [decision("d", "yes", "no"), node("yes"), node("no", gives())],
        [repeat("each", "body", over=[1]), node("body", takes()), data("no", "body")],
    )
    assert (run.outcome, run["each body"]) == ("succeeded", "PENDING PENDING")


def test_compensates_with_no_edge_neither_starts_nor_undoes():
    run = ran(tasks("a b"), node("undo", compensates="a"), chain("a b"), script="b fail")
    assert (run.outcome, run["a undo"]) == ("failed", "SUCCEEDED PENDING")


def test_an_entry_starts_at_once_and_its_predecessors_never_do():
    run = ran(tasks("a b c"), chain("a b c"), entry="b")
    assert run["a b c"] == "PENDING SUCCEEDED SUCCEEDED"


def test_a_join_does_not_wait_for_a_root_that_is_not_the_entry():
    run = ran(tasks("a stray join"), chain("a join"), chain("stray join"), entry="a")
    assert run["stray join"] == "PENDING SUCCEEDED"


def test_a_satisfied_edge_does_not_start_a_target_that_was_not_chosen():
    run = ran(tasks("a yes no"), decision("d", "yes", "no"), chain("a yes"), chain("a no"))
    assert run["yes no"] == "SUCCEEDED PENDING"


def test_a_chosen_target_whose_edges_are_all_negative_is_not_reached():
    run = ran(tasks("a yes no"), decision("d", "yes", "no"), edge("a", "yes", condition="${false}"))
    assert (run.outcome, run["yes no"]) == ("succeeded", "PENDING PENDING")


def test_an_edge_from_a_decision_is_followed_unless_it_leads_to_a_rejected_target():
    run = ran(
        tasks("yes no other"), decision("d", "yes", "no"), [edge("d", to) for to in ("yes", "no", "other")]
    )
    assert run["yes no other"] == "SUCCEEDED PENDING SUCCEEDED"


@pytest.mark.parametrize("how", ["skipped", "failed", "unreached"])
def test_a_decision_that_does_not_succeed_chooses_nothing_but_another_still_may(how):
    test = "${1 / 0 > 1}" if how == "failed" else "${true}"
    cases = tag("cases", tag("case", when=test, to="x"), tag("otherwise", to="y"))
    run = ran(
        [
            tasks("a x y z join handler"),
            node("d", guard(str(how != "skipped").lower()), cases, type="decision"),
        ],
        [edge("a", "d", condition=f"${{{str(how != 'unreached').lower()}}}"), edge("d", "handler", "error")],
        [decision("other", "y", "z"), chain("x join"), chain("y join")],
    )
    assert run["x y join"] == "PENDING SUCCEEDED SUCCEEDED"


def test_inputs_enter_by_sources_and_outputs_leave_by_sinks():
    run = ran(
        tasks("left right", gives(), type="source"),
        node("end", reads(sum="left.v + right.v"), type="sink"),
        inputs={"left.v": 2, "right.v": 3},
    )
    assert run.outputs == {"sum": 5}


def test_an_unknown_input_is_refused_before_the_run_starts():
    with pytest.raises(Refused, match="did you mean 'value'"):
        begin(node("start", gives("value"), type="source"), inputs={"vaule": 1})
