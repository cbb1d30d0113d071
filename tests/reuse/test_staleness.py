"""Equal values prove nothing about files, so what follows a step that ran again runs again too."""

from pathlib import Path

import pytest

from chordal import Workflow
from chordal.authoring.builder import Expr
from support.reuse import ended, reused


def derive(book, flow, name, reads, target, after=(), **inputs):
    given = {"book": book.path, "folder": book.path, "name": name, "reads": reads, "target": target}
    return flow.task(name, "files.derive", inputs=given | inputs, outputs=["value"], after=list(after))


def with_knob():
    flow = Workflow("knob")
    return flow, flow.source("start", outputs={"knob": "integer"})["knob"]


def test_a_report_is_made_again_when_a_merge_rewrites_the_same_path(client, book):
    flow = Workflow("report")
    inputs = {"book": book.path, "folder": book.path, "name": "parse", "reads": [], "target": "part"}
    parse = flow.task("parse", "files.item", inputs=inputs | {"item": Expr("item")}, outputs=["value"])
    each = flow.for_each(
        "each", ["a", "b", "c"], parse, max_iterations=3, on_item_failure="continue", outputs=["value"]
    )
    merge = derive(book, flow, "merge", each["value"], "merged")
    derive(book, flow, "report", ["merged"], "report", signal=merge["value"])
    book.set("closed-parse-b")
    first = client.submit(flow)
    ended(first, "succeeded")
    book.set()

    ended(first.resume(), "succeeded")

    assert book.calls()[5:] == ["parse-b", "merge", "report"]


def test_a_literal_that_looks_like_a_read_hides_no_dependency(client, book):
    flow, knob = with_knob()
    prepare = derive(book, flow, "prepare", [], "prepare.csv", knob=knob)
    derive(book, flow, "use", ["prepare.csv"], "used", after=[prepare])
    first = client.submit(flow, {"knob": 1})
    ended(first, "succeeded")

    ended(first.fork(inputs={"knob": 2}), "succeeded")
    ended(first.fork(inputs={"knob": 1}), "succeeded")

    assert book.calls() == ["prepare", "use"] * 3


def test_an_effect_after_a_step_that_ran_again_is_not_repeated(client, book):
    flow, knob = with_knob()
    paid = book.pay(flow, "pay", "ann", after=derive(book, flow, "prepare", [], "out", knob=knob))
    book.echo(flow, "report", after=paid)
    first = client.submit(flow, {"knob": 1})
    ended(first, "succeeded")

    ended(first.fork(inputs={"knob": 2}), "succeeded")

    assert (book.calls(), book.paid()) == (["prepare", "report"] * 2, ["ann"])


def test_a_fork_back_from_a_conflict_has_the_values_that_the_effect_was_made_from(client, book):
    flow, knob = with_knob()
    drawn = flow.task(
        "draw", "draw", inputs={"book": book.path, "name": "draw", "size": knob}, outputs=["value"]
    )
    book.pay(flow, "pay", drawn["value"])
    first = client.submit(flow, {"knob": 4})
    ended(first, "succeeded")
    assert ended(first.fork(inputs={"knob": 5}), "failed").errors[0]["code"] == "CH-4120"

    ended(first.fork(inputs={"knob": 4}), "succeeded")

    assert len(book.paid()) == 1


def test_a_step_runs_again_when_a_file_that_it_was_given_has_changed(client, book, tmp_path):
    (data := tmp_path / "dàta set.csv").write_text("one")
    flow = Workflow("edited")
    book.echo(flow, "report", after=derive(book, flow, "load", [], "out", outside=str(data)))
    book.echo(flow, "other")
    first = client.submit(flow)
    ended(first, "succeeded")
    ended(first.fork(), "succeeded")
    assert len(book.calls()) == 3

    data.write_text("two")

    assert first.continuation("fork").forecast.run[0].why == f"the file {data} has changed"
    ended(first.fork(), "succeeded")
    assert book.calls()[3:] == ["load", "report"]


def test_a_file_that_changes_while_a_fork_inherits_its_step_is_noticed_by_the_next(client, book, tmp_path):
    (data := tmp_path / "data.csv").write_text("one")
    flow = Workflow("edited-meanwhile")
    derive(book, flow, "load", [], "out", outside=str(data))
    first = client.submit(flow)
    ended(first, "succeeded")
    ended(first.fork(), "succeeded")
    planned = first.continuation("fork")

    data.write_text("two")
    ended(planned.start(None), "succeeded")
    ended(first.fork(), "succeeded")

    assert book.calls() == ["load", "load"]


def test_erasing_a_fork_removes_the_paths_that_it_inherited(client, book, tmp_path):
    (data := tmp_path / "patient-ann.csv").touch()
    flow = Workflow("private")
    derive(book, flow, "load", [], "out", outside=flow.source("start", outputs=["path"])["path"])
    first = client.submit(flow, {"path": str(data)})
    ended(first, "succeeded")
    ended(fork := first.fork(), "succeeded")

    fork.erase()

    assert data.name not in fork.read(lambda view: str(list(view.all_fields())))


@pytest.mark.parametrize("change", ["nothing", "source", "target", "gone"])
def test_a_cached_node_is_taken_over_only_if_its_files_are_as_they_were(client, book, tmp_path, change):
    source, target = tmp_path / "source", tmp_path / "target"
    source.write_text("one")
    flow = Workflow("cached")
    inputs = {"book": f"at {book.path}", "name": "copy", "source": str(source), "target": str(target)}
    book.echo(flow, "report", after=flow.task("copy", "files.derive.named", inputs=inputs, cache=True))
    first = client.submit(flow)
    ended(first, "succeeded")
    if change == "gone":
        target.unlink()
    elif change != "nothing":
        Path(tmp_path, change).write_text("two")

    for _ in range(2):
        ended(first.fork(), "succeeded")

    assert book.calls() == ["copy", "report"] * (1 if change == "nothing" else 2)


def test_a_result_that_a_fork_stopped_short_of_is_kept(client, book):
    flow = Workflow("items")
    start = flow.source("start", outputs={"items": "array"})
    body = book.echo(flow, "item", Expr("item + 1"))
    flow.for_each("each", start["items"], body, max_iterations=3)
    first = client.submit(flow, {"items": [1, 2, 3]})
    ended(first, "succeeded")
    ended(first.fork(inputs={"items": [1, None, 3]}), "failed")

    last = first.fork(inputs={"items": [1, 5, 3]})

    ended(last, "succeeded")
    assert sorted(reused(last)) == ["each[0]/item", "each[2]/item"]


def agent(book):
    flow = Workflow("support")
    ticket = flow.source("start", outputs={"ticket": "string"})["ticket"]
    flow.task("agent", "agent", inputs={"book": book.path, "ticket": ticket}, outputs=["value"])
    return flow


def test_an_agent_that_runs_again_gets_the_answers_that_led_to_its_effect(client, book):
    book.set("closed-agent")
    first = client.submit(agent(book), {"ticket": "ticket"})
    ended(first, "failed")
    ended(first.resume(), "failed")
    book.set()

    ended(first.resume(), "succeeded")

    assert (book.paid(), book.calls()) == (["ann"], ["ticket", "reply", "reply", "reply"])


@pytest.mark.parametrize("change", [{"inputs": {"ticket": "another"}}, {"rerun": ["agent"]}])
def test_an_agent_with_new_answers_cannot_make_its_effect_under_a_new_name(client, book, change):
    first = client.submit(agent(book), {"ticket": "ticket"})
    ended(first, "succeeded")

    assert ended(first.fork(**change), "failed").errors[0]["code"] == "CH-4120"

    ended(first.fork(), "succeeded")
    assert book.paid() == ["ann"]
