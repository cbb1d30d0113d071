"""The scenario format, its Python form, and the defaults."""

from datetime import date, timedelta

import pytest
from pydantic import BaseModel

from chordal import ChordalError, Context, StepError, step
from chordal.testing import Fail, Ok, Silence, Simulation, simulate
from support.documents import data, decision, document, gives, node, ours, tag, takes
from support.simulated import DAY, chain, ran, reads, repeat, retry, subworkflow, tasks, wait


def given(script, *children):
    """What `a` gives as `v`."""
    end = node("end", tag("inputs", tag("input", name="v", value="${a.v}", required="false")), type="sink")
    return ran(node("a", *(children or [gives()])), end, script=script).outputs.get("v")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("true", True),
        ("True", "True"),
        ("007", 7),
        ("1e3", 1000.0),
        ("-.5", -0.5),
        ("1_000", "1_000"),
        ("٣", "٣"),
        ("[]", []),
        ("[1,x,false,[2]]", [1, "x", False, [2]]),
        ("[[1,2]]", ["[1", "2]"]),
        ("", ""),
        ('"q"', '"q"'),
        ("a=b", "a=b"),
        ("red#dish", "red"),
    ],
)
def test_a_value_is_read_by_the_first_rule_that_fits(text, value):
    found = given(f"a ok v={text}")
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("kind", "value"),
    [("array<string>", [1, 2]), ("integer", 1), ("boolean", True), ("json", {}), ("map<string,json>", "a.v")],
)
def test_an_unscripted_output_has_the_default_of_its_type(kind, value):
    assert given(None, gives(type=kind)) == value


def test_ok_gives_the_other_outputs_no_default():
    assert given("a ok other=1") is None


def test_an_attempt_wins_over_its_node_and_the_last_line_wins():
    assert given("a@2 ok v=1\na fail\n\n  # a ok v=9\na@2 ok v=2", gives(), retry()) == 2


def test_attempts_start_again_in_each_iteration():
    run = ran(repeat("each", "a", over=[1, 2]), node("a", retry()), script="a@1 fail")
    assert [attempt.attempt for attempt in run.attempts] == [1, 2, 1, 2]


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_file_may_have_a_byte_order_mark_and_any_line_ends(tmp_path, encode):
    (tmp_path / "a scenario.txt").write_bytes(encode("a ok v=größe\n"))
    assert given(tmp_path / "a scenario.txt") == "größe"


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("\nalpah ok", r"scenario:2: there is no node 'alpah' \(did you mean 'alpha'\?\)"),
        ("alpha", "ok, fail or timeout"),
        ("alpha pass", "'pass'"),
        ("alpha@x ok", "must be a number"),
        ("alpha@0 ok", "counted from 1"),
        ("alpha ok v", "PORT=VALUE"),
        ("alpha ok v=nan", "JSON"),
        ("alpha ok v=" + "[" * 5000 + "]" * 5000, "nested"),
        ("alpha ok".encode("utf-16"), "not UTF-8"),
        (__file__, "pathlib.Path"),
        ({"alpha": 5}, "not a mapping"),
        ({"alpha": []}, "needs one"),
        ({"alpha": {"w": 1}}, "no output 'w'"),
        ({"alpha": {"v": "one"}}, "output 'v'"),
        ({"alpha": Ok(after=-1)}, "duration"),
        ({"alpha": lambda x: None}, "parameter 'x'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_scenario_that_is_wrong_is_refused_with_the_cause(scenario, message):
    with pytest.raises(ChordalError, match=message) as raised:
        simulate(document(node("alpha", gives(type="integer"))), scenario)
    assert raised.value.exit_status == 2


def test_a_script_for_a_control_node_has_no_effect_and_a_note_says_so():
    result = simulate(document(decision("d", "a", "b"), *tasks("a b")), "d fail")
    assert (result.outcome, "'d' has no effect" in result.notes[0]) == ("succeeded", True)


def test_a_control_node_is_scripted_if_it_is_a_body():
    assert ran(repeat("each", "w", over=[1]), wait("w", duration="P1D"), script="w fail").outcome == "failed"


@pytest.mark.parametrize("kind", ["source", "sink", "human", "transform"])
def test_any_working_node_can_be_made_to_fail(kind):
    assert ran(node("a", type=kind), script="a fail unavailable").result.errors[0]["class"] == "unavailable"


def test_a_timeout_on_a_node_that_has_none_fails_it():
    assert ran(node("a"), script="a timeout").codes == ["HX-4108"]


def test_a_scripted_subworkflow_is_not_opened():
    child = node("child", gives(), tag("subworkflow", href="missing.hxml"), type="subworkflow")
    assert ran(child, node("b", takes()), data("child", "b"), script="child ok v=3").inputs("b") == [{"x": 3}]


def test_a_name_means_the_top_workflows_node_and_an_operation_reaches_inside(tmp_path):
    parts = node("a"), subworkflow(tmp_path, "child", node("a")), chain("child a")
    assert ran(parts, script="a fail", folder=tmp_path)["child a"] == "SUCCEEDED FAILED"
    assert ran(parts, script="child/a fail", folder=tmp_path)["child a"] == "FAILED PENDING"


def test_steps_take_their_turns_in_document_order():
    assert ran(tasks("z late a"), chain("z late")).called == ["z", "late", "a"]


def test_people_and_events_answer_at_once_by_default():
    parts = node("a", gives("approved", type="boolean"), type="human"), wait("w", gives(), event="e")
    result = simulate(document(*parts, node("end", reads(ok="a.approved", v="w.v"), type="sink")))
    assert (result.outputs, result.seconds) == ({"ok": True, "v": "w.v"}, 0)


def test_a_run_that_nothing_can_move_is_returned_as_it_stands():
    result = simulate(document(node("a", type="human")), {"a": Silence()})
    assert (result.outcome, result.nodes) == ("running", {"a": "RUNNING"})


def test_a_real_step_can_stand_in_for_itself():
    class Answer(BaseModel):
        v: str

    @step("weekday")
    async def weekday(ctx: Context, x: date):
        if ctx.attempt == 1:
            raise StepError("busy", error_class="transient")
        return Answer(v=f"{x:%A}")

    assert given({"a": weekday}, takes(type="date", value="2027-01-02"), gives(), retry()) == "Saturday"


def test_a_functions_own_exception_reaches_the_test():
    with pytest.raises(ZeroDivisionError):
        simulate(document(node("a")), {"a": lambda: 1 / 0})


def test_time_moves_only_as_far_as_it_is_told():
    simulation = Simulation(document(node("a", type="human")), {"a": Fail(after=timedelta(days=3))})
    assert simulation.advance(timedelta(days=2)).outcome == "running"
    assert (simulation.advance(DAY).outcome, simulation.result().seconds) == ("failed", 3 * DAY)


@pytest.mark.parametrize(
    ("setting", "times"),
    [('<c:limit name="bank" concurrency="2"/>', [0, 0, 60, 60]), ("<c:cache/>", [0, 0, 0, 0])],
)
def test_a_limit_holds_on_the_virtual_clock_and_no_cache_is_used(setting, times):
    parts = repeat("each", "a", over=[1, 2, 3, 4], maxConcurrency=4), node("a", ours(setting), impl="a")
    simulation = Simulation(document(*parts), {"a": Ok(after=60)})
    assert simulation.finish().outcome == "succeeded"
    assert [round(attempt.at) for attempt in simulation.attempts] == times
