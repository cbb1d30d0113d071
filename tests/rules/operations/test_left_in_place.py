"""A run is `compensated` only if nothing that a compensator covers is still in place."""

import pytest

from chordal.rules.operations import left_in_place
from chordal.testing import Fail, Ok
from support.documents import edge, guard, node
from support.simulated import HOUR, Ran, begin, chain, ran, repeat, retry, subworkflow, tasks, undoable


def booking(folder, *parts):
    """`flight`, which can be undone, and then the subworkflow `book`, whose node has a compensator."""
    book = subworkflow(folder, "book", *parts, node("confirm"), chain("hotel confirm"))
    return (
        undoable("flight"),
        book,
        node("unbook"),
        edge("book", "unbook", "compensation"),
        chain("flight book"),
    )


def left(run):
    return [error["operation"] for error in run.result.errors if error["code"] == "CH-4104"]


@pytest.mark.parametrize("idempotent", ["true", "false"])
def test_a_subworkflow_that_pays_and_then_fails_leaves_the_run_failed(tmp_path, idempotent):
    parts = booking(tmp_path, node("hotel", idempotent=idempotent))
    run = ran(parts, script={"confirm": Fail()}, folder=tmp_path)
    assert (run.outcome, run["flight"], left(run)) == ("failed", "COMPENSATED", ["book/hotel"])


def test_a_subworkflow_that_pays_and_is_then_stopped_leaves_the_clean_up_incomplete(tmp_path):
    parts = booking(tmp_path, node("hotel", idempotent="false"))
    simulation = begin(parts, script={"hotel": Ok(after=2 * HOUR)}, folder=tmp_path)
    simulation.advance(HOUR)
    simulation.run.cancel(compensate=True)
    run = Ran(simulation)
    assert (run.outcome, left(run)) == ("failed", ["book/hotel"])
    assert run.run.status().cancellation.cleanup.outcome == "incomplete"


@pytest.mark.parametrize(("hotel", "fails"), [(node("hotel"), "hotel"), (undoable("hotel"), "confirm")])
def test_a_subworkflow_that_left_nothing_does_not_spoil_the_outcome(tmp_path, hotel, fails):
    run = ran(booking(tmp_path, hotel), script={fails: Fail()}, folder=tmp_path)
    assert (run.outcome, left(run)) == ("compensated", [])


def test_a_handled_failure_still_counts_when_the_run_is_undone_later(tmp_path):
    parts = booking(tmp_path, node("hotel")), node("handler"), chain("book handler", "error")
    run = ran(parts, script={"confirm": Fail(), "handler": Fail()}, folder=tmp_path)
    assert (run.outcome, left(run)) == ("failed", ["book/hotel"])


@pytest.mark.parametrize(("bad", "outcome"), [(0, "compensated"), (2, "failed"), (600, "failed")])
def test_a_loop_that_fails_leaves_the_items_that_only_its_own_compensator_covers(bad, outcome):
    each = repeat("each", "pay", kind="times", count=bad + 1, most=1000)
    parts = (
        undoable("first"),
        each,
        tasks("pay undo"),
        chain("each undo", "compensation"),
        chain("first each"),
    )
    run = ran(parts, script={"pay": lambda ctx: Fail() if ctx.iteration == bad else Ok()})
    status = run.run.status()
    assert (run.outcome, len(status.errors) + status.more_errors) == (outcome, bad + 2)
    assert left(run)[:2] == [f"each[{index}]/pay" for index in range(min(bad, 2))]


def test_a_slot_that_has_not_seen_a_node_undone_still_finds_what_its_compensator_missed(
    tmp_path, monkeypatch
):
    check, runs = left_in_place.check, set()

    def check_in_another_slot(tx, done):
        if tx.run.id not in runs:
            runs.add(tx.run.id)
            tx.run.learn(["book"], [tx.run.fetch(["book"])[0].replace("COMPENSATED", "SUCCEEDED")])
        return check(tx, done)

    monkeypatch.setattr(left_in_place, "check", check_in_another_slot)
    race = node("hare"), node("tortoise", idempotent="false"), node("won", type="barrier", joinPolicy="any")
    book = subworkflow(tmp_path, "book", race, chain("hare won"), chain("tortoise won"))
    parts = (
        undoable("first"),
        book,
        tasks("unbook bad"),
        chain("book unbook", "compensation"),
        chain("first book bad"),
    )
    run = ran(parts, script={"hare": Ok(after=1), "tortoise": Ok(after=9), "bad": Fail()}, folder=tmp_path)
    assert (run.outcome, left(run)) == ("failed", ["book/tortoise"])


def test_a_compensator_whose_guard_is_false_leaves_the_run_failed_though_others_ran():
    parts = undoable("a"), tasks("b bad"), node("undo", guard("false")), chain("b undo", "compensation")
    assert ran(parts, chain("a b bad"), script={"bad": Fail()}).outcome == "failed"


@pytest.mark.parametrize(("second_round", "failed_items"), [([Ok(), Ok()], 0), ([Ok(), Fail()], 1)])
def test_only_the_last_attempt_of_a_loop_has_failed_items(second_round, failed_items):
    each = repeat("each", "pay", retry(), kind="times", count=2, onItemFailure="continue")
    answers = iter([Fail(), Fail(), *second_round])
    run = ran(each, node("pay"), script={"pay": lambda: next(answers)})
    assert (run.outcome, run.run.summary().result.failed_items) == ("succeeded", failed_items)
