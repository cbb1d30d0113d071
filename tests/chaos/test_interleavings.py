from chaos.interleavings import explore, explore_on_own_server
from chordal.engine import executor
from support.servers import RedisServer


def documented_transitions():
    rows = [line.split("|")[1:4] for line in executor.__doc__.splitlines() if line.startswith("| ")][1:]
    return {
        f"{state.strip()} {event.strip()} -> {following.strip()}"
        for state, event, leads_to in rows
        for following in leads_to.split(",")
    }


def test_no_interleaving_repeats_or_forgets_an_effect():
    seen, histories = explore_on_own_server(range(400))
    reached = ["lost", "held", "late returned", "late raised", "verdict committed", "verdict absent"]
    reached += ["verdict absent final", "resolution committed", "resolution absent", "resolution failed"]
    assert [what for what in reached if not seen[what]] == []
    assert len(set(histories)) > 300
    assert seen["3 steps in a process"]
    changes = {what for what in seen if " -> " in what and what.split()[0] != what.split()[-1]}
    assert changes <= documented_transitions()
    # These take a drain, or a broker with messages in it.
    rare = {
        "STARTING attempt_ended -> COMMITTING",
        "COMMITTING advance -> IDLE",
        "OVERLAPPING carry_on -> IDLE",
    }
    assert documented_transitions() - set(seen) <= rare


def test_a_seed_always_gives_the_same_history():
    with RedisServer(appendonly="no") as server:
        assert explore(server.url, range(20)) == explore(server.url, range(20))
