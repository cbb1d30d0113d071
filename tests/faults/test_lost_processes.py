import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from chordal import Refused
from support.cli import chordal
from support.faults import LEASE, ended, events, frozen, keeper_of, name_of, outlast, payments, verdicts
from support.servers import require, wait_until

# libfaketime 0.9.10 garbles the absolute deadline that Python's own sleep uses.
RELATIVE_SLEEP = "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds)\n"


def start_with_clock_shifted(fleet, shift):
    """libfaketime moves the time of day for the worker and all its children, in C as in Python."""
    (site := fleet.folder / shift).mkdir()
    (site / "sitecustomize.py").write_text(RELATIVE_SLEEP)
    show = [require("faketime"), "-m", "-f", shift, "printenv", "LD_PRELOAD"]
    library = subprocess.check_output(show, text=True).strip()
    shifting = {"LD_PRELOAD": library, "FAKETIME": shift, "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    pid = fleet.start_worker(wait=False, PYTHONPATH=str(site), **shifting).process.pid
    for left_by_a_kill in (f"faketime_shm_{pid}", f"sem.faketime_sem_{pid}"):
        fleet.callback(Path("/dev/shm", left_by_a_kill).unlink, missing_ok=True)


def test_with_every_worker_killed_new_ones_settle_all_that_was_in_flight(fleet):
    workers = fleet.start_workers(2, slots=2)
    runs = [fleet.pay("patient", **{when: "gate"}) for when in ("before", "after") * 2]
    for run in runs:
        fleet.at_gate(run)
    waiting = fleet.client.submit(payments("patient", 4), {"items": list(range(20))})
    for worker in workers:
        worker.kill()
    fleet.start_worker(slots=2)
    assert [(ended(run).outcome, fleet.bank.paid(run)) for run in runs] == [("succeeded", ["pay"])] * 4
    assert [verdicts(run)[-1] for run in runs] == ["absent final", "committed"] * 2
    assert ended(waiting).outputs["failed"] == []
    assert len(fleet.bank.paid(waiting)) == len(set(fleet.bank.paid(waiting))) == 20


def test_a_killed_workers_idempotent_step_runs_elsewhere_once_its_lease_lapses(
    fleet, tmp_path, record_property
):
    for host in "ab":
        fleet.start_worker(wait=False, CHORDAL_WITNESS=str(tmp_path / host))
    for worker in fleet.workers:
        fleet.wait_for(worker)
    run = fleet.pay("plain", before="gate")
    fleet.worker_of(*fleet.at_gate(run)).kill()
    (slot, lapses), killed_at = fleet.call("ZRANGE", fleet.keys.leases, 0, 0, "WITHSCORES"), time.time()
    assert ended(run).outcome == "succeeded"
    (lost,) = events(run, "lost")
    assert lost["slot"] == slot and float(lapses) / 1000 <= min(killed_at + LEASE, lost["time"])
    record_property("seconds past the lease", events(run, "ended")[0]["time"] - killed_at - LEASE)


@pytest.mark.parametrize("whole_group", [False, True])
def test_sigterm_drains_without_interrupting_a_step(fleet, whole_group):
    worker = fleet.start_worker()
    run = fleet.pay("blind", before="gate")
    fleet.at_gate(run)
    worker.signal_group(signal.SIGTERM) if whole_group else worker.process.terminate()
    outlast(fleet, LEASE * 1.5)
    fleet.bank.open_gate(run)
    assert worker.process.wait(30) == 0
    assert (run.status().outcome, events(run, "lost"), fleet.bank.paid(run)) == ("succeeded", [], ["pay"])


@pytest.mark.parametrize("restart_redis", [False, True])
def test_a_worker_frozen_just_before_its_call_is_never_taken_for_dead(fleet, restart_redis):
    fleet.start_workers(2)
    run = fleet.pay("settled", before="gate")
    with frozen(-os.getpgid(*fleet.at_gate(run))):
        fleet.bank.open_gate(run)
        if restart_redis:
            fleet.restart_redis()
        assert (run.wait(30).outcome, set(verdicts(run)), fleet.bank.paid(run)) == ("held", {"absent"}, [])
        with pytest.raises(Refused, match="is alive"):
            run.resolve("pay", "absent", reason="not in the books")
    assert (ended(run).outcome, fleet.bank.paid(run)) == ("succeeded", ["pay"])
    assert (len(fleet.bank.asked(run, "start")), fleet.client.effects()) == (1, [])


def test_a_fence_lets_a_step_run_again_and_bars_the_frozen_one(shared):
    run = shared.pay("fenced", before="gate")
    with frozen(*shared.at_gate(run)):
        shared.bank.open_gate(run)
        assert (ended(run).outcome, verdicts(run)) == ("succeeded", ["absent final"])
    wait_until(lambda: events(run, "late"), "the frozen slot's report")
    assert (len(shared.bank.asked(run, "pay")), shared.bank.paid(run)) == (2, ["pay"])
    assert shared.client.effects(run.id) == []


def test_a_step_frozen_between_its_calls_can_make_no_more(shared):
    run = shared.pay("caller", between="gate")
    with frozen(*shared.at_gate(run)):
        shared.bank.open_gate(run)
        assert ended(run).outcome == "succeeded"
    wait_until(lambda: events(run, "late"), "the frozen slot's report")
    assert shared.bank.paid(run) == ["pay:call/first", "pay:call/second"]


def test_a_vanished_hosts_effects_are_held_until_one_command_attests_that_it_is_gone(fleet, tmp_path):
    vanishing = fleet.start_worker(slots=2, CHORDAL_WITNESS=str(tmp_path / "elsewhere"))
    runs = [fleet.pay("settled", before="gate") for _ in range(2)]
    for run in runs:
        fleet.at_gate(run)
    vanishing.kill()
    fleet.start_worker()
    assert [(run.wait(30).outcome, fleet.bank.paid(run)) for run in runs] == [("held", [])] * 2
    chordal("attest", name_of(vanishing), "--reason", "the machine burnt down", fleet=fleet, expect=0)
    assert [(run.wait(30).outcome, fleet.bank.paid(run)) for run in runs] == [("succeeded", ["pay"])] * 2


@pytest.mark.parametrize(("when", "conflicts"), [("before", 1), ("after", 0)])
def test_after_a_run_has_left_redis_a_second_receipt_is_a_conflict_and_an_awaited_one_is_not(
    fleet, tmp_path, when, conflicts
):
    unseen = fleet.start_worker(CHORDAL_WITNESS=str(tmp_path / "elsewhere"))
    run = fleet.pay("settled", **{when: "gate"})
    fleet.at_gate(run)
    with frozen(-unseen.process.pid):
        fleet.bank.open_gate(run)
        fleet.start_worker()
        if conflicts:
            assert run.wait(30).outcome == "held"
            fleet.client.attest(name_of(unseen), reason="wrongly believed dead")
        assert ended(run).outcome == "succeeded"
        wait_until(lambda: not fleet.call("EXISTS", fleet.keys.run(run.id)), "the run to be sealed")
    assert unseen.terminate() == 0
    assert [effect.status for effect in fleet.client.effects()] == ["conflict"] * conflicts
    assert fleet.bank.paid(run) == ["pay"] * (1 + conflicts)
    assert not fleet.call("EXISTS", fleet.keys.run(run.id), fleet.keys.log(run.id), fleet.keys.shared)


def test_an_attempt_is_not_over_while_a_child_outlives_its_slot(shared):
    run = shared.pay("by a child")
    os.kill(*shared.at_gate(run), signal.SIGKILL)
    assert (run.wait(30).outcome, set(verdicts(run))) == ("held", {"absent"})
    shared.bank.open_gate(run)
    assert (ended(run).outcome, shared.bank.paid(run)) == ("succeeded", ["pay"])


def test_a_killed_keeper_is_replaced_and_the_step_that_it_kept_is_not_repeated(shared):
    run = shared.pay("patient", before="gate")
    shared.at_gate(run)
    keeper = keeper_of(shared.workers[0])
    keeper.kill()
    wait_until(lambda: keeper_of(shared.workers[0]) != keeper, "a new keeper")
    outlast(shared, LEASE)
    shared.bank.open_gate(run)
    assert (ended(run).outcome, len(shared.bank.asked(run, "start"))) == ("succeeded", 1)
    assert ended(shared.pay("patient", after="die")).outcome == "succeeded"


def test_a_step_much_longer_than_the_lease_keeps_it_even_while_it_holds_the_gil(shared):
    runs = [shared.pay("blind", before=fault) for fault in ("gate", "gate with the GIL")]
    for run in runs:
        shared.at_gate(run)
    outlast(shared, 3 * LEASE)
    for run in runs:
        shared.bank.open_gate(run)
        assert (ended(run).outcome, events(run, "lost"), shared.bank.paid(run)) == ("succeeded", [], ["pay"])


def quick_loop(fleet, items):
    """Its step has been measured to be quick, so its iterations share slices."""
    flow = payments("plain", 1000)
    assert ended(fleet.client.submit(flow, {"items": ["none"] * 300})).outcome == "succeeded"
    return fleet.client.submit(flow, {"items": items})


@pytest.mark.parametrize("fault", ["gate", "gate with the GIL"])
def test_what_waits_behind_a_slow_step_in_a_slice_goes_to_other_slots(shared, fault):
    run = quick_loop(shared, ["none"] * 3 + [fault] + ["counted"] * 100)
    shared.at_gate(run)
    wait_until(lambda: len(shared.bank.asked(run, "start")) >= 101, "the rest of the slice")
    shared.bank.open_gate(run)
    assert ended(run).outputs["failed"] == []
    assert (len(shared.bank.asked(run, "start")), events(run, "lost")) == (101, [])
    assert max(event.get("slice", 0) for event in events(run, "offered")) > 4


def test_a_step_that_always_kills_its_process_stops_at_the_limit_and_nobody_else_is_blamed(shared):
    other = shared.pay("blind", before="gate")
    shared.at_gate(other)
    run = quick_loop(shared, ["none"] * 20 + ["die"] + ["none"] * 20)
    status = ended(run)
    assert status.outputs["failed"] == [20]
    assert [(error["code"], error["operation"]) for error in status.errors] == [("CH-4102", "each[20]/pay")]
    assert len(shared.bank.asked(run, "start")) <= shared.settings.max_losses + 1
    shared.bank.open_gate(other)
    assert (ended(other).outcome, events(other, "lost")) == ("succeeded", [])


def test_a_payment_that_always_kills_its_process_stops_at_the_limit(shared):
    run = shared.pay("fenced", before="die", always=True)
    assert ([error["code"] for error in ended(run).errors], verdicts(run)) == (
        ["CH-4102"],
        ["absent final"] * 3,
    )


@pytest.mark.long
def test_workers_whose_clocks_are_an_hour_apart_recover_a_lease_once_and_not_early(fleet):
    for shift in ("-1h", "+0", "+1h"):
        start_with_clock_shifted(fleet, shift)
    runs = [fleet.pay("patient", before="gate") for _ in range(3)]
    slots = [slot for run in runs for slot in fleet.at_gate(run)]
    gates = [fleet.bank.asked(run, "gate")[0] for run in runs]
    assert sorted(round((gate["clock"] - time.time()) / 3600) for gate in gates) == [-1, 0, 1]
    outlast(fleet, 2 * LEASE)
    assert [events(run, "lost") for run in runs] == [[]] * 3
    killed_at = time.monotonic()
    for slot in slots:
        os.kill(slot, signal.SIGKILL)
    for run in runs:
        assert (ended(run).outcome, len(events(run, "lost")), fleet.bank.paid(run)) == (
            "succeeded",
            1,
            ["pay"],
        )
        assert fleet.bank.asked(run, "pay")[0]["received"] > killed_at + 0.5
