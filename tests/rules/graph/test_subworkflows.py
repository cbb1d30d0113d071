"""Subworkflows: their ports, failures and compensation."""

import pytest

from chordal.testing import Fail, Ok, Silence
from support.documents import gives, node, tag
from support.simulated import (
    chain,
    ran,
    reads,
    repeat,
    retry,
    subworkflow,
    tasks,
    timeout,
    undoable,
)

DOUBLER = [node("in", gives("n"), type="source"), node("out", reads(v="in.n * 2"), type="sink")]


def test_ports_map_by_name(tmp_path):
    child = subworkflow(tmp_path, "child", DOUBLER, children=[reads(n="21"), gives()])
    assert ran(child, node("end", reads(v="child.v"), type="sink"), folder=tmp_path).outputs == {"v": 42}


@pytest.mark.parametrize("ports", [[reads(m="1"), gives()], [gives()], [reads(n="1"), gives("w")]])
def test_an_unknown_or_missing_name_fails_the_node(tmp_path, ports):
    assert ran(subworkflow(tmp_path, "child", DOUBLER, children=ports), folder=tmp_path).codes == ["HX-4101"]


def test_a_child_that_cannot_be_loaded_fails_its_node(tmp_path):
    child = node("child", tag("subworkflow", href="missing.hxml"), type="subworkflow")
    assert ran(child, folder=tmp_path).codes == ["HX-4109"]


def test_a_subworkflow_may_be_a_body_and_hold_a_loop(tmp_path):
    inside = (
        [node("in", gives("row"), type="source"), repeat("cells", "cell", gives(), over="in.row")],
        [node("cell", reads(x="item"), gives()), node("out", reads(v="cells.v"), type="sink")],
    )
    run = ran(
        repeat("rows", "child", gives(), over=[[1, 2], [3]], maxConcurrency=2),
        subworkflow(tmp_path, "child", inside, children=[reads(row="item"), gives()]),
        node("end", reads(v="rows.v"), type="sink"),
        script={"cell": lambda ctx, x: {"v": [x, *ctx.iteration_path]}},
        folder=tmp_path,
    )
    assert run.outputs == {"v": [[[1, 0, 0], [2, 0, 1]], [[3, 1, 0]]]}


def booking(folder, *children):
    return subworkflow(
        folder, "child", undoable("book"), node("confirm"), chain("book confirm"), children=children
    )


def test_a_failing_child_undoes_itself_before_its_parent_does(tmp_path):
    run = ran(undoable("a"), booking(tmp_path), chain("a child"), script="confirm fail", folder=tmp_path)
    assert run.called[3:] == ["child/book:undo/undo_book", "a:undo/undo_a"]
    assert (run.outcome, run["child"]) == ("compensated", "FAILED")


def test_a_parent_that_fails_later_undoes_the_child(tmp_path):
    run = ran(booking(tmp_path), node("bad"), chain("child bad"), script="bad fail", folder=tmp_path)
    assert (run.called[3:], run["child"]) == (["child/book:undo/undo_book"], "COMPENSATED")


def test_the_nodes_own_compensator_is_used_instead_of_the_childs(tmp_path):
    parts = booking(tmp_path), tasks("bad undo"), chain("child bad"), chain("child undo", "compensation")
    assert ran(parts, script="bad fail", folder=tmp_path).called[3:] == ["child:undo/undo"]


def test_a_child_that_is_cut_short_is_undone_by_its_parent(tmp_path):
    run = ran(
        booking(tmp_path), node("bad"), script={"confirm": Silence(), "bad": Fail(after=1)}, folder=tmp_path
    )
    assert (run.outcome, run["child"], run.called[-1]) == (
        "compensated",
        "CANCELLED",
        "child/book:undo/undo_book",
    )


def test_a_child_that_times_out_undoes_itself_and_is_retried(tmp_path):
    answers = [Silence(), Ok()]
    run = ran(
        booking(tmp_path, retry(), timeout()), script={"confirm": lambda: answers.pop(0)}, folder=tmp_path
    )
    assert (run.outcome, run.times("book"), run.times("undo_book")) == ("succeeded", [0, 11], [10])


@pytest.mark.parametrize("policy", [retry(), timeout(action="skip")])
def test_a_child_that_could_not_undo_itself_is_neither_retried_nor_skipped(tmp_path, policy):
    script = {"confirm": Fail(after=60), "undo_book": Fail()}
    run = ran(booking(tmp_path, policy), script=script, folder=tmp_path)
    assert (run.outcome, run["child"], run.times("book")) == ("failed", "FAILED", [0])


@pytest.mark.parametrize("cut_short", [0, 1])
def test_a_child_that_succeeded_in_one_attempt_of_a_loop_is_not_undone_from_inside_too(tmp_path, cut_short):
    child = subworkflow(tmp_path, "child", undoable("book"), node("confirm"), chain("book confirm"))
    each = repeat("each", "child", retry(2), timeout(), kind="times", count=2)
    answers = [Ok(), Silence()]
    answers.insert(2 * cut_short, Silence())
    parts = each, child, node("unbook"), chain("child unbook", "compensation")
    run = ran(parts, script={"confirm": lambda: answers.pop(0)}, folder=tmp_path)
    undone = [name for name in run.called if ":undo" in name and "[0]" in name]
    assert undone == [f"each{'' if cut_short else '#2'}[0]/child:undo/unbook"]
    assert [e for e in run.result.errors if e["code"] == "CH-4104" and "[0]" in e["operation"]] == []
    assert run.run.continuation("resume").forecast.keep == []
    assert not any("book" in one.operation for one in run.run.continuation("resume").forecast.reuse)


def test_a_child_cancelled_between_attempts_is_not_undone_a_second_time(tmp_path):
    inner = subworkflow(tmp_path, "inner", undoable("book"))
    middle = inner, tasks("confirm undo"), chain("inner confirm"), chain("inner undo", "compensation")
    child = subworkflow(tmp_path, "child", middle, children=[retry(initialDelay="PT1H")])
    run = ran(child, node("bad"), script={"confirm": Fail(), "bad": Fail(after=60)}, folder=tmp_path)
    assert [operation for operation in run.called if ":undo" in operation] == ["child/inner:undo/undo"]
