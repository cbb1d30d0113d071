"""Fair shares, heavy steps and mixed versions, on real workers."""

import time
from pathlib import Path

import pytest

from chordal import Refused, Workflow
from chordal.history.backlog import backlogs, users_of
from support.operating import OperatedFleet, loop, most_at_once, single, succeeded
from support.servers import wait_until

STEPS = Path(__file__).with_name("sharing_steps.py")


def start_worker(fleet, slots, **environment):
    environment["PYTHONPATH"] = str(STEPS.parents[1])
    return fleet.start_worker(slots, steps=["support.operating_steps", STEPS], **environment)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A worker with four slots and three CPUs."""
    with OperatedFleet(tmp_path_factory.mktemp("sharing")) as fleet:
        start_worker(fleet, 4, CHORDAL_CPUS="3", CHORDAL_MEMORY="1G")
        yield fleet


def cancelled(*runs):
    for run in runs:
        run.cancel()
    assert {run.wait(60).outcome for run in runs} == {"cancelled"}


def paying(**inputs):
    return loop(12, "share.pay", inputs=inputs)


def test_a_group_gets_half_of_the_slots_however_many_runs_the_other_has(fleet):
    crowd = [fleet.client.submit(loop(30, seconds=0.05), group="crowd") for _ in range(8)]
    fleet.wait_for_starts(crowd[0])
    succeeded(alone := fleet.client.submit(loop(20, seconds=0.05), group="alone"))
    first, *_, last = (entry["at"] for entry in fleet.records("start", alone))
    assert 8 <= sum(first < e["at"] < last for e in fleet.records("start") if e["run"] != alone.id) <= 32
    for run in crowd:
        run.cancel()
    fleet.client.wait_many(crowd, 60)


def test_a_waiting_run_is_told_who_has_the_slots_and_cancelling_empties_the_load(fleet):
    ledger = fleet.client.engine.ledger
    blocker = fleet.client.submit(loop(4, "ops.gate"), run_id="blocker", group="team-a")
    fleet.wait_for_starts(blocker, 4)
    mate = fleet.client.submit(loop(700, "ops.gate"), run_id="mate", group="team-b")
    waiter = fleet.client.submit(loop(5, "ops.gate"), run_id="waiter", group="team-b")
    assert waiter.status().waiting_for == [
        "a slot on queue 'default', which it shares with group 'team-a'; run 'mate' of its own group 'team-b'"
    ]
    backlog, users = backlogs(ledger)["default"], users_of(ledger, "default")
    assert (backlog.waiting, backlog.running, backlog.busy, fleet.load()) == (705, 4, 4, 709)
    assert [(user.group, user.slots, [(run.run, run.waiting) for run in user.runs]) for user in users] == [
        ("team-a", 4, [("blocker", 0)]),
        ("team-b", 0, [("mate", 700), ("waiter", 5)]),
    ]
    cancelled(mate, waiter)
    wait_until(lambda: fleet.load() == 4, "the cancelled steps to leave the load")
    assert backlogs(ledger)["default"].messages == 0
    fleet.open_gate(blocker)
    succeeded(blocker)
    resumed = waiter.resume()
    assert resumed.status().group == "team-b"
    cancelled(resumed)


@pytest.mark.parametrize("group", ["", "a\nb", 7, "x" * 201])
def test_a_group_that_is_no_name_is_refused(fleet, group):
    with pytest.raises(Refused, match="group") as refusal:
        fleet.client.submit(single(), group=group)
    assert refusal.value.code == "CH-1110"


def test_heavy_steps_fit_the_worker_and_a_large_one_gets_its_turn(fleet):
    small = fleet.client.submit(loop(400, "share.one", 0.05))
    fleet.wait_for_starts(small, 6)
    succeeded(large := fleet.client.submit(loop(2, "share.three", 0.05)))
    cancelled(small)
    starts, ends = ([*fleet.records(w, small), *fleet.records(w, large) * 3] for w in ("start", "end"))
    ended = {(entry["run"], entry["iteration"]) for entry in ends}
    assert most_at_once([e for e in starts if (e["run"], e["iteration"]) in ended], ends) == 3
    assert len(fleet.records("start", small)) < 400


def test_a_node_s_request_takes_the_place_of_its_step_s(fleet):
    succeeded(run := fleet.client.submit(loop(6, "share.one", 0.1, memory="500M", cpus=0.5)))
    assert most_at_once(fleet.records("start", run), fleet.records("end", run)) == 2


def test_a_request_that_no_worker_meets_says_so_until_a_larger_worker_comes(fleet):
    run = fleet.client.submit(single("share.one", cpus=8))
    lack = "a worker on queue 'default' with 8 CPUs, which none has (the largest has 3 CPUs and 1 GB)"
    assert run.status().waiting_for == [f"{lack}, for step 'share.one'"]
    doctor = fleet.chordal("doctor")
    assert doctor.returncode == 1 and lack in doctor.stdout
    larger = start_worker(fleet, 1, CHORDAL_CPUS="8")
    succeeded(run)
    assert larger.terminate() == 0


def test_a_step_that_does_not_fit_is_passed_on_and_fails_only_if_it_fits_nowhere(fleet):
    flow = paying(amount=1, currency="EUR")
    assert fleet.client.submit(flow).wait(60).errors[0]["code"] == "CH-4004"
    new = start_worker(fleet, 1, RELEASE="new")
    runs = [fleet.client.submit(each) for each in (flow, paying(amount=1))]
    succeeded(*runs)
    for run, is_new in zip(runs, (True, False), strict=True):
        starts = fleet.records("start", run)
        assert sorted(entry["iteration"] for entry in starts) == list(range(12))
        assert {entry["worker"] == new.process.pid for entry in starts} == {is_new}
    assert fleet.client.submit(paying(price=1)).wait(60).errors[0]["code"] == "CH-4004"
    assert new.terminate() == 0
    wait_until(lambda: fleet.load() == 0, "the load to return to zero")


def test_status_shows_a_run_whose_steps_came_from_two_versions_of_a_file(fleet, tmp_path):
    flow, file = Workflow("edited"), tmp_path / "edited.py"
    first = flow.task("first", "edited.first", queue="edited")
    flow.task("last", "edited.last", queue="edited", after=flow.wait("pause", event="go", after=first))
    source = "from chordal import step\nfor name in ('first', 'last'): step('edited.' + name)(lambda: None)\n"
    file.write_text(source)
    old, run = fleet.start_worker(queues=["edited"], steps=[file]), fleet.client.submit(flow)
    wait_until(lambda: run.status().nodes["first"] == "SUCCEEDED")
    assert (old.terminate(), run.status().mixed_code) == (0, {})
    file.write_text(f"{source}# Edited.\n")
    new = fleet.start_worker(queues=["edited"], steps=[file])
    run.signal("go")
    succeeded(run)
    assert [len(digests) for digests in run.status().mixed_code.values()] == [2, 2]
    assert "mixed code versions" in fleet.chordal("status", run.id).stdout
    assert new.terminate() == 0


@pytest.mark.parametrize(("count", "members"), [(40, 8), (1100, 5)])
def test_overlapping_steps_travel_as_one_chord_of_a_few_members(fleet, count, members):
    succeeded(run := fleet.client.submit(loop(count, "share.wait", 0.05)))
    in_chords = [event for event in run.trace() if event.get("event") == "offered" and event.get("chord")]
    assert (len(in_chords), len({event["chord"] for event in in_chords})) == (members, 1)
    assert sum(event["slice"] for event in in_chords) == count
    wait_until(lambda: fleet.load() == 0, "the load to return to zero")


@pytest.mark.long
@pytest.mark.parametrize(
    ("step", "seconds", "window"),
    [
        ("ops.work", 0.002, 50_000),
        ("ops.work", 0.02, 50_000),
        ("ops.work", 0.02, 100),
        ("share.wait", 0.5, 50_000),
        ("share.wait", 0.5, 1000),
    ],
)
def test_a_run_of_700_steps_beside_one_of_50_000_gets_half_of_the_slots(tmp_path, step, seconds, window):
    """It counts the huge run's steps meanwhile, which does not depend on the machine's speed."""
    (tmp_path / "alone").mkdir()
    with OperatedFleet(tmp_path / "alone", lease=15) as fleet:
        start_worker(fleet, 2, CHORDAL_ASYNC_SLOTS="25")
        succeeded(fleet.client.submit(loop(20, step, seconds)))
        began = time.time()
        succeeded(modest := fleet.client.submit(loop(700, step, seconds)))
        alone = fleet.records("end", modest)[-1]["at"] - began
    huge = Workflow("huge")
    huge.repeat("each", 50_000, huge.task("body", step, config={"seconds": seconds}), max_concurrency=window)
    with OperatedFleet(tmp_path, lease=15) as fleet:
        start_worker(fleet, 4, CHORDAL_ASYNC_SLOTS="25")
        huge = fleet.client.submit(huge)
        fleet.wait_for_starts(huge, 200)
        wait_until(lambda: huge.summary().progress.ready > window * 0.7, "the loop's window to fill", 60)
        began = time.time()
        succeeded(modest := fleet.client.submit(loop(700, step, seconds)))
        ended = fleet.records("end", modest)[-1]["at"]
        beside = sum(began < entry["at"] < ended for entry in fleet.records("start", huge))
        print(f"{ended - began:.2f} s beside {beside} of the other's, and {alone:.2f} s on half the slots")
        assert 700 / 2 < beside < 700 * 2
