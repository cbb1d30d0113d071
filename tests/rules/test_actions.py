"""Pausing, resuming and cancelling, whatever a node is doing."""

import pytest

from chordal import Refused
from chordal.testing import Fail, Ok
from support.documents import node
from support.simulated import (
    DAY,
    HOUR,
    Ran,
    begin,
    chain,
    ran,
    repeat,
    retry,
    states,
    tasks,
    timeout,
    undoable,
    wait,
)

DOING = {
    "running": ([node("x")], {"x": Ok(after=HOUR)}),
    "retrying": ([node("x", retry(initialDelay="PT1H"))], {"x": [Fail(), Ok()]}),
    "sleeping": ([wait("x", timeout("P1D"), duration="PT1H")], {}),
    "listening": ([wait("x", timeout("PT1H", "skip"), event="e")], {}),
    "watching": ([wait("x", timeout("PT1H", "skip"), until="${false}")], {}),
    "asking": ([node("x", timeout("P1D"), type="human")], {"x": Ok(after=HOUR)}),
    "looping": ([repeat("x", "body", over=[1, 2]), node("body")], {"body": Ok(after=HOUR / 2)}),
}


@pytest.fixture(params=DOING)
def simulation(request):
    parts, script = DOING[request.param]
    simulation = begin(parts, node("next"), chain("x next"), script=script)
    simulation.advance(60)
    return simulation


def test_cancel_stops_it_at_once(simulation):
    simulation.run.cancel()
    run = Ran(simulation)
    assert (run.outcome, run["x next"], run.seconds) == ("cancelled", "CANCELLED CANCELLED", 60)


def test_pause_starts_no_step_until_resume(simulation):
    simulation.run.pause()
    called = len(simulation.attempts)
    assert (simulation.advance(2 * DAY).outcome, len(simulation.attempts)) == ("paused", called)
    simulation.run.resume()
    run = Ran(simulation)
    assert (run.outcome, run.called.count("next")) == ("succeeded", 1)


def test_a_paused_run_can_be_cancelled(simulation):
    simulation.run.pause()
    simulation.advance(2 * DAY)
    simulation.run.cancel()
    run = Ran(simulation)
    assert (run.outcome, run["next"]) == ("cancelled", "CANCELLED")


def test_cancel_before_anything_has_started_calls_nothing():
    simulation = begin(tasks("a b"), chain("a b"))
    simulation.run.cancel()
    assert Ran(simulation).called == []


def test_cancel_awaits_an_attempt_that_may_not_be_interrupted():
    simulation = begin(node("pay", idempotent="false"), script={"pay": Ok(after=HOUR)})
    simulation.advance(60)
    simulation.run.cancel()
    assert simulation.advance(60).outcome == "running"
    run = Ran(simulation)
    assert (run.outcome, run["pay"]) == ("cancelled", "SUCCEEDED")


def test_pause_holds_back_compensation_too():
    simulation = begin(undoable("a"), node("bad"), chain("a bad"), script={"bad": Fail(after=60)})
    simulation.advance(1)
    simulation.run.pause()
    assert states(simulation.advance(DAY), "a bad") == "SUCCEEDED FAILED"
    simulation.run.resume()
    assert Ran(simulation).outcome == "compensated"


def test_a_run_that_has_ended_cannot_be_paused_or_cancelled():
    run = ran(node("a")).run
    for action in (run.pause, run.cancel):
        with pytest.raises(Refused, match="has ended"):
            action()
