"""Limits on a virtual clock, where every start and end has an exact time."""

import json
import random
from collections import defaultdict
from functools import partial

import pytest

from chordal import Workflow
from chordal.authoring.builder import Limit, Retry
from chordal.rules.allowances import release_permits, return_permits
from chordal.rules.attempts import claims, reports
from chordal.testing.simulation import Fail, Ok, Simulation
from chordal.testing.simulation.stubs import OpenCatalog
from chordal.testing.virtual import VirtualFleet
from chordal_shared.ledger import permits, timers
from chordal_shared.model.attempt import Report
from chordal_shared.model.fields import permit_field
from chordal_shared.settings import Settings
from support.operating import most_at_once, most_within


def loops(**bodies):
    """Each keyword names a body, and gives its count and options."""
    flow = Workflow("limited")
    start = flow.parallel("start")
    for name, (count, options) in bodies.items():
        body = flow.task(name, "any.step", **options)
        flow.repeat(f"each-{name}", count, body, max_concurrency=count, after=start)
    return flow


def order(simulation):
    return [attempt.operation.rpartition("/")[2] for attempt in simulation.attempts]


def remembered(simulation):
    fleet = simulation._fleet
    for _ in range(100):
        fleet.skip_to_next_timer()
    return fleet.ledger.connection.call("HKEYS", fleet.ledger.keys.shared), timers.next_due(fleet.ledger)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_limits_is_kept_and_leaves_nothing_behind(seed):
    chance = random.Random(seed)
    limits = [
        Limit("narrow", concurrency=chance.randint(1, 3)),
        Limit("paced", rate=chance.randint(1, 4), per=chance.choice([0.1, 1, 60])),
        Limit("both", concurrency=2, rate=3, per=2, key="index > 3"),
    ]
    seconds = {name: chance.choice([0.01, 0.3, 5]) for name in "abc"}
    used = {name: chance.sample(limits, chance.randint(1, 3)) for name in seconds}
    levels = ["high", "normal", "low"]
    options = {n: {"limits": used[n], "priority": chance.choice(levels), "retry": Retry(2)} for n in seconds}
    script = {name: Ok(after=length) for name, length in seconds.items()}
    script["a"] = [Fail("transient", after=seconds["a"]), script["a"]]
    simulation = Simulation(loops(**{name: (7, options[name]) for name in seconds}), script)
    if cancelled := seed % 3 == 0:
        simulation.advance(0.05)
        simulation.run.cancel()
    assert simulation.finish().outcome == ("cancelled" if cancelled else "succeeded")
    assert cancelled or len(simulation.attempts) == 28

    sharing = defaultdict(list)
    for attempt, name in zip(simulation.attempts, order(simulation), strict=True):
        index = int(attempt.operation.partition("[")[2][0])
        for limit in used[name]:
            sharing[limit, limit.key and index > 3].append((attempt.at, attempt.at + seconds[name] - 1e-6))
    for (limit, _), spans in sharing.items():
        starts, ends = ([{"at": span[side]} for span in spans] for side in (0, 1))
        assert limit.concurrency is None or most_at_once(starts, ends) <= limit.concurrency
        assert limit.rate is None or most_within(starts, limit.per) <= limit.rate
    assert remembered(simulation) == ([], None)


def test_a_limited_loop_gets_close_to_its_limit():
    for limit, least in ((Limit("five", concurrency=5), 2.0), (Limit("twenty", rate=20), 4.0)):
        result = Simulation(loops(a=(100, {"limits": [limit]})), {"a": Ok(after=0.1)}).finish()
        assert least <= result.seconds <= least * 1.15


def test_high_priority_gets_most_ready_and_low_priority_still_gets_some():
    one = [Limit("one", concurrency=1)]
    flow = loops(low=(10, {"limits": one, "priority": "low"}), high=(40, {"limits": one, "priority": "high"}))
    simulation = Simulation(flow, {"low": Ok(after=1), "high": Ok(after=1)})
    simulation.finish()
    assert 3 <= order(simulation)[:32].count("low") <= 5


def test_a_small_piece_of_work_does_not_wait_for_all_of_a_large_loop():
    one = [Limit("one", concurrency=1)]
    flow = loops(bulk=(150, {"limits": one}))
    flow.task("small", "any.step", limits=one, after=flow.wait("later", 100.5, after="start"))
    simulation = Simulation(flow, {"bulk": Ok(after=1)})
    simulation.finish()
    assert order(simulation).index("small") <= 102


def test_a_step_with_two_busy_limits_is_not_passed_over():
    left, right = Limit("left", concurrency=1), Limit("right", concurrency=1)
    flow = loops(both=(1, {"limits": [right, left]}), a=(30, {"limits": [left]}), b=(1, {"limits": [right]}))
    flow.repeat("again", 30, flow.task("c", "any.step", limits=[right]), max_concurrency=2, after="start")
    simulation = Simulation(flow, {"a": Ok(after=1), "b": Ok(after=1), "c": Ok(after=1.3)})
    simulation.finish()
    assert next(attempt.at for attempt in simulation.attempts if attempt.operation.endswith("both")) < 5


def test_a_start_that_was_held_up_counts_from_when_it_really_was():
    simulation = Simulation(loops(a=(2, {"limits": [Limit("slow", rate=1)]})))
    engine, run_id = simulation._engine, simulation.run.id
    _, _, at, op = simulation._ready.pop()
    claim = engine.apply(run_id, lambda tx: claims.claim(tx, (at.id, op.fence), "slot", OpenCatalog()))
    simulation.advance(0.9)
    report = Report("returned", seconds=0.1)
    engine.apply(run_id, lambda tx: reports.conclude(tx, claim, report, "slot", has_lease=True))
    simulation.finish()
    assert simulation.attempts[0].at == pytest.approx(1.8, abs=0.01)


@pytest.mark.parametrize("key", [None, "index"], ids=["waiters", "keys"])
def test_a_step_s_cost_does_not_grow_with_the_number_of_waiters_or_keys(key):
    def bytes_for_each_step(count):
        limits = [Limit("wide", concurrency=count // 10, rate=count, per=0.5, key=key)]
        simulation = Simulation(loops(a=(count, {"limits": limits})), {"a": Ok(after=0.01)})
        link, sizes = simulation._engine.ledger.connection, []
        exchange = link._exchange
        link._exchange = lambda commands, *options: (
            sizes.append(len(str(commands))) or exchange(commands, *options)
        )
        simulation.advance(60)
        assert len(simulation.attempts) == count
        return sum(sizes) / count

    assert bytes_for_each_step(120) < 1.2 * bytes_for_each_step(20)


@pytest.mark.parametrize("key", [None, "index"])
def test_a_limit_with_room_adds_no_round_trip(key):
    def round_trips(limits):
        simulation = Simulation(loops(a=(20, {"limits": limits, "idempotent": False})), {"a": Ok(after=0.01)})
        link, trips = simulation._engine.ledger.connection, []
        exchange = link._exchange
        link._exchange = lambda commands, *options: trips.append(commands) or exchange(commands, *options)
        assert simulation.finish().outcome == "succeeded"
        return len(trips)

    assert round_trips([Limit("wide", concurrency=20, rate=1000, key=key)]) <= round_trips([]) + 1


def queued_runs(*sizes):
    fleet = VirtualFleet(Settings())
    one = {"limits": [Limit("one", concurrency=1)]}
    return fleet, [fleet.client.submit(loops(a=(n, one)), run_id=f"r{i}") for i, n in enumerate(sizes)]


def test_a_waiter_is_told_who_holds_the_limit():
    _, (_, small) = queued_runs(3, 1)
    expected = (
        "room for 'a' under limit 'one' of 1 at once: it is held by each-a[0]/a in run r0; 3 steps wait"
    )
    assert small.waiting_for() == [expected]


def test_runs_take_turns_under_a_limit():
    def give_back(operation, tx):
        release_permits(tx, tx.locate(operation), tx.edit(operation))

    fleet, _ = queued_runs(30, 3)
    turns = []
    for _ in range(6):
        (name,) = permits.waited_for(fleet.ledger)
        ((run, operation),) = permits.holders(fleet.ledger, name, 9)
        turns.append(run)
        fleet.client.engine.apply_rule(run, partial(give_back, operation))
    assert turns == ["r0", "r0", "r1", "r0", "r1", "r0"]


def test_a_permit_that_a_worker_of_ledger_1_gave_back_is_not_said_to_be_held():
    ledger = queued_runs(3, 3)[0].ledger
    (name,) = permits.waited_for(ledger)
    ledger.connection.call("ZADD", ledger.keys.permits, 0, "h" + permit_field(name, "earlier", "a", 0, 0))
    assert [run for run, _ in permits.holders(ledger, name, 1)] == ["r0"]


def test_waiters_in_the_lists_of_ledger_1_are_served_in_their_order():
    fleet, name = VirtualFleet(Settings()), "!limit:old"
    fields = {name: {"held": 1, "served": [0, 1, 0, 0, 0], "turn": 14}, f"{name}|1": 4}
    for position, run in enumerate("azyb", 1):
        permit = {"run": run, "operation": "pay", "terms": {"name": "bank", "concurrency": 1}}
        field = permit_field(name, run, "pay", 0, 0)
        if run != "y":  # It was withdrawn.
            fields[field] = permit | ({"stage": "granted"} if run == "a" else {})
        if run != "a":
            fields[f"{name}|1:{position}"] = field
    call = fleet.ledger.connection.call
    call("HSET", fleet.ledger.keys.shared, *(part for f, v in fields.items() for part in (f, json.dumps(v))))
    following = []
    for run in "azb":
        give_back = partial(return_permits, permits=[permit_field(name, run, "pay", 0, 0)], started=True)
        fleet.client.engine.apply_rule("", give_back)
        following += [holder for holder, _ in permits.holders(fleet.ledger, name, 9)]
    assert following == ["z", "b"]
    assert not call("EXISTS", fleet.ledger.keys.shared, fleet.ledger.keys.permits)
