"""What holds for every run that has ended, whatever its graph."""

from collections import defaultdict

from chordal_shared.model.deferred import DeferredEntry
from chordal_shared.model.fields import tally_field
from chordal_shared.model.lifecycle import ENDED, LEGAL_MOVES, SETTLED


def moves_by_operation(run):
    moves = defaultdict(list)
    for event in run.trace():
        if "to" in event:
            moves[event["operation"]].append((event["from"], event["to"]))
    return moves


def assert_legal(run):
    """Each operation's moves are legal, and form one path from PENDING to an end."""
    for operation, moves in moves_by_operation(run).items():
        state = "PENDING"
        for old, new in moves:
            assert old == state and new in LEGAL_MOVES[old], (operation, moves)
            state = new
        assert state in SETTLED, (operation, moves)


def assert_sound(run):
    """The run has ended by legal moves, and left no count, timer or question behind."""
    summary = run.summary()
    assert summary.outcome in ENDED
    assert_legal(run)
    assert [error for error in run.status().errors if error["code"] == "CH-4166"] == []
    progress, ledger = summary.progress, run._session.engine.ledger
    assert (progress.ready, progress.running, progress.waiting, progress.held) == (0, 0, 0, 0)
    assert progress.done + progress.failed == progress.total
    assert run.read(lambda view: view.fields([tally_field("chores")])) in ([None], ["0"])
    timers = map(DeferredEntry.parse, ledger.connection.call("ZRANGE", ledger.keys.timers, 0, -1))
    assert [timer for timer in timers if timer.run == run.id] == []
    assert run._session.inbox(run.id) == []


def assert_matches_case(case, status, moves):
    assert status.outcome == case["outcome"]
    assert {node: status.nodes[node] for node in case["states"]} == case["states"]
    assert set(case["codes"]) <= {error["code"] for error in status.errors}
    if "compensation_order" in case:
        undone = [move["node"] for move in moves if move.get("to") == "COMPENSATED"]
        assert undone == case["compensation_order"]
