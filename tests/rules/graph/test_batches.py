"""Work that is too large for one write."""

import pytest

from chordal.rules.graph import joins
from chordal.testing import Fail, Ok
from chordal.testing.simulation.simulation import ScriptedEngine
from chordal_shared.model.plan import MOST_IN_A_WRITE
from support.documents import data, edge, gives, node, takes
from support.simulated import (
    Ran,
    begin,
    chain,
    ran,
    repeat,
    tasks,
    timeout,
    wait,
)

MANY = 4 * MOST_IN_A_WRITE + 100
NAMES = " ".join(f"n{i}" for i in range(MANY))


@pytest.fixture(autouse=True)
def bounded_writes(monkeypatch):
    """No write grows with the run, and a wide join is not read over and over."""
    sizes, links_read = [], []
    transact, resolve_edges = ScriptedEngine.transact, joins.resolve_edges

    def measured(*arguments, **options):
        done = transact(*arguments, **options)
        sizes.append(len(done.tx.writes))
        return done

    monkeypatch.setattr(ScriptedEngine, "transact", measured)
    monkeypatch.setattr(joins, "resolve_edges", lambda *a: links_read.append(len(a[2])) or resolve_edges(*a))
    yield
    assert max(sizes) <= 5 * MOST_IN_A_WRITE + 10
    assert sum(links_read) <= 12 * MANY


def fan(source=None, target=None, type="control", **attributes):
    return [edge(source or name, target or name, type, **attributes) for name in NAMES.split()]


def test_a_wide_fan_meets_at_its_join():
    run = ran(tasks(f"first {NAMES}", type="parallel"), node("join"), fan(source="first"), fan(target="join"))
    assert set(run.result.nodes.values()) == {"SUCCEEDED"}


@pytest.mark.parametrize(("test", "state"), [("true", "SUCCEEDED"), ("false", "PENDING")])
def test_a_long_chain_of_control_nodes_is_run_or_found_unreachable(test, state):
    names = " ".join(f"n{i}" for i in range(3 * MANY))
    run = ran(
        node("a"), tasks(names, type="barrier"), edge("a", "n0", condition=f"${{{test}}}"), chain(names)
    )
    assert run[names.split()[-1]] == state


def test_thousands_of_waits_are_cancelled():
    simulation = begin([wait(name, duration="P1D") for name in NAMES.split()])
    simulation.run.cancel()
    assert set(Ran(simulation).result.nodes.values()) == {"CANCELLED"}


def test_thousands_of_iterations_hear_one_event():
    each = repeat("each", "w", kind="times", count=MANY, most=MANY, maxConcurrency=MANY)
    assert (
        ran(each, wait("w", event="go"), events={"go": Ok(after=1)}).run.summary().progress.done == MANY + 2
    )


def test_thousands_of_iterations_are_stopped_by_a_timeout():
    each = repeat("each", "ask", timeout(), kind="times", count=MANY, most=MANY, maxConcurrency=MANY)
    run = ran(each, node("ask", type="human"))
    assert (run["each ask"], run.seconds) == ("FAILED CANCELLED", 10)


def test_thousands_of_losers_are_cancelled_and_the_join_does_not_wait_for_them():
    losers = [wait(name, duration="P1D") for name in NAMES.split()]
    run = ran(losers, node("a"), node("join", joinPolicy="any"), fan(target="join"), chain("a join"))
    assert (run[f"n0 n{MANY - 1} join"], run.seconds) == ("CANCELLED CANCELLED SUCCEEDED", 0)


def test_a_wide_any_join_is_not_evaluated_again_for_each_edge_that_is_refused():
    waits = [wait(name, duration=f"PT{i % 300 + 1}S") for i, name in enumerate(NAMES.split())]
    run = ran(waits, node("join", joinPolicy="any"), fan(target="join", condition="${false}"))
    assert run["join"] == "PENDING"


def test_a_wide_quorum_opens_at_its_count():
    waits = [wait(name, duration=f"PT{i // 100 + 1}S") for i, name in enumerate(NAMES.split())]
    assert ran(waits, node("join", joinPolicy="quorum", quorum=700), fan(target="join")).times("join") == [7]


def test_a_handler_of_thousands_starts_once_it_has_a_failure_and_its_input():
    run = ran(
        [[wait(name, duration="P1D") for name in NAMES.split()], fan(target="h", type="error")],
        [node("bad"), node("slow", gives()), node("h", takes()), chain("bad h", "error"), data("slow", "h")],
        script={"bad": Fail(), "slow": Ok(after=5)},
    )
    assert run.times("h") == [5]


def test_thousands_of_iterations_are_undone_from_the_last():
    run = ran(
        [repeat("each", "body", kind="times", count=MANY, most=MANY), tasks("body undo", type="barrier")],
        [node("bad"), chain("each bad"), chain("body undo", "compensation")],
        script="bad fail",
    )
    undone = [event["operation"] for event in run.run.trace() if event.get("to") == "COMPENSATED"]
    assert undone == [f"each[{index}]/body" for index in reversed(range(MANY))]
