import os
import signal
import time
from functools import partial

import pytest

from support.cli import chordal
from support.faults import LEASE, ended, events, frozen, payments, verdicts
from support.servers import wait_until


def paid_once_each(fleet, run, count):
    assert ended(run).outputs["failed"] == []
    return fleet.bank.paid(run) == sorted(f"each[{index}]/pay" for index in range(count))


def lasting(seconds):
    """A fault's own length. No condition marks its end."""
    time.sleep(seconds)


@pytest.mark.long
def test_a_run_goes_on_after_redis_is_killed_again_and_again(shared):
    run = shared.client.submit(payments("patient", 8), {"items": list(range(300))})
    for paid in (30, 130, 230):
        wait_until(lambda paid=paid: len(shared.bank.paid(run)) >= paid, "payments")
        shared.restart_redis()
    assert paid_once_each(shared, run, 300)


def test_redis_killed_in_the_middle_of_a_sweep_loses_nothing_and_repeats_nothing(shared):
    run = shared.pay("patient", after="gate")
    (slot,) = shared.at_gate(run)
    shared.proxy.doomed.append(b'\\"lost\\"')
    os.kill(slot, signal.SIGKILL)
    wait_until(lambda: not shared.proxy.doomed, "the sweeper's write")
    shared.restart_redis()
    assert (ended(run).outcome, len(events(run, "lost")), shared.bank.paid(run)) == ("succeeded", 1, ["pay"])


@pytest.mark.parametrize("outage", ["killed", "frozen", "full", "stalled"])
def test_an_outage_is_not_taken_for_lost_workers_and_a_result_in_hand_is_committed(shared, outage):
    finishing, running = shared.pay("blind", before="gate"), shared.pay("blind", before="gate")
    timed = shared.pay("plain", {"timeout": 2}, before="gate")
    for run in (finishing, running, timed):
        shared.at_gate(run)

    def meanwhile():
        shared.bank.open_gate(finishing)
        shared.bank.open_gate(timed)
        lasting(2.2 * LEASE)

    if outage == "killed":
        shared.redis.kill()
        meanwhile()
        shared.redis.start()
    elif outage == "stalled":
        shared.proxy.stall()
        meanwhile()
        shared.proxy.heal()
    else:
        with frozen(shared.redis.process.pid) if outage == "frozen" else shared.redis_full():
            meanwhile()
    assert ended(finishing).outcome == ended(timed).outcome == "succeeded"
    lasting(LEASE)
    shared.bank.open_gate(running)
    assert (ended(running).outcome, events(running, "lost"), events(finishing, "lost")) == (
        "succeeded",
        [],
        [],
    )
    assert ended(shared.pay("blind")).outcome == "succeeded"


@pytest.mark.parametrize("write", [b'"take"', b"READY>RUNNING", b"RUNNING>SUCCEEDED"])
def test_a_write_whose_reply_is_lost_takes_place_once(shared, write):
    shared.proxy.doomed += [write] * 2
    run = shared.pay("blind")
    assert ended(run).outcome == "succeeded"
    wait_until(lambda: not shared.proxy.doomed, "both replies to be lost")
    moves = [event["to"] for event in run.trace() if event.get("node") == "pay" and "to" in event]
    assert (moves, shared.bank.paid(run), events(run, "late")) == (
        ["READY", "RUNNING", "SUCCEEDED"],
        ["pay"],
        [],
    )


def test_workers_carry_on_when_their_links_are_reset(shared):
    run = shared.client.submit(payments("patient", 8), {"items": list(range(200))})
    for paid in (20, 80, 140):
        wait_until(lambda paid=paid: len(shared.bank.paid(run)) >= paid, "payments")
        shared.proxy.reset()
    assert paid_once_each(shared, run, 200)


def test_an_idle_worker_whose_links_stall_silently_finds_its_way_back(shared):
    assert ended(shared.pay("blind")).outcome == "succeeded"
    shared.proxy.stall()
    shared.proxy.heal()
    assert ended(shared.pay("blind")).outcome == "succeeded"


def test_messages_that_are_dropped_doubled_or_redelivered_while_the_step_runs_change_nothing(fleet):
    dropped, doubled = fleet.pay("blind"), fleet.pay("blind", before="gate")
    (line,) = [name for name in fleet.message_lists() if fleet.call("EXISTS", name)]
    message, _ = fleet.call("LRANGE", line, 0, -1)
    fleet.call("LSET", line, 1, message)
    fleet.start_worker(slots=3)
    fleet.at_gate(doubled)
    fleet.call("LPUSH", line, message, message)
    wait_until(lambda: not fleet.call("EXISTS", line), "the copies to be delivered")
    assert ended(dropped).outcome == "succeeded"
    fleet.bank.open_gate(doubled)
    assert ended(doubled).outcome == "succeeded"
    assert [len(fleet.bank.asked(run, "start")) for run in (dropped, doubled)] == [1, 1]


def test_a_long_backlog_is_not_taken_for_lost_messages(fleet):
    fleet.start_worker()
    blocker = fleet.pay("blind", before="gate")
    fleet.at_gate(blocker)
    runs = [fleet.pay("blind") for _ in range(20)]
    lasting(2.5 * LEASE)
    assert sum(fleet.call("LLEN", name) for name in fleet.message_lists()) == 20
    fleet.bank.open_gate(blocker)
    assert {ended(run).outcome for run in runs} == {"succeeded"}


def test_after_a_restore_the_store_gives_it_away_and_nothing_is_sent_before_it_is_probed(fleet, tmp_path):
    forgotten = {impl: fleet.pay(impl) for impl in ("settled", "fenced", "blind", "windowed", "caller")}
    unsent = {impl: fleet.pay(impl) for impl in ("settled", "fenced", "caller")}
    fleet.back_up()
    for run in unsent.values():
        run.pause()
    unknown = partial(fleet.client.submit, payments("fenced", 1), {"items": [0]}, "after-the-backup")
    unknown()
    worker = fleet.start_worker(slots=2)
    assert ended(unknown()).outcome == "succeeded"
    before = {impl: (ended(run).outputs, fleet.bank.paid(run)) for impl, run in forgotten.items()}
    assert worker.terminate() == 0
    wait_until(lambda: not list(tmp_path.glob("witness/*/*:*")), "the keeper to finish")
    fleet.restore()

    fleet.start_worker(slots=2, CHORDAL_WITNESS=str(tmp_path / "new host"))
    for impl in ("settled", "fenced", "caller"):
        assert (ended(forgotten[impl]).outputs, set(verdicts(forgotten[impl]))) == (
            before[impl][0],
            {"committed"},
        )
    held = [forgotten["blind"], forgotten["windowed"], unsent["settled"], unsent["caller"]]
    assert [run.wait(30).outcome for run in held] == ["held"] * 4
    assert (ended(unsent["fenced"]).outcome, verdicts(unsent["fenced"])) == ("succeeded", ["absent final"])
    assert (ended(again := unknown()).outcome, fleet.bank.paid(again)) == ("succeeded", ["each[0]/pay"])
    chordal("attest", "--restore", "--reason", "the old workers are stopped", fleet=fleet, expect=0)
    assert [(ended(run).outcome, len(fleet.bank.paid(run))) for run in unsent.values()] == [
        ("succeeded", count) for count in (1, 1, 2)
    ]
    for impl, run in forgotten.items():
        assert len(fleet.bank.asked(run, "pay")) == len(before[impl][1])
    assert ended(fleet.pay("blind")).outcome == "succeeded"


def test_a_slot_that_has_been_idle_since_before_the_backup_sends_nothing_after_a_restore(tmp_path, fleet):
    idle = fleet.start_worker(CHORDAL_SWEEP="false")
    assert ended(fleet.pay("blind")).outcome == "succeeded"
    with frozen(-idle.process.pid):
        fleet.proxy.reset()
        # Or the frozen worker's last poll would take the message, and leave none for the backup.
        wait_until(lambda: "blocked_clients:0" in fleet.call("INFO", "clients") and not fleet.proxy.links)
        run = fleet.pay("windowed")
        assert fleet.call("EXISTS", *fleet.message_lists())
        fleet.back_up()
        busy = fleet.start_worker(CHORDAL_SEAL_AFTER="3600")
        assert ended(run).outcome == "succeeded"
        busy.kill()
        fleet.restore()
        # Its keeper stays frozen, or that would be the first to notice.
        for process in (idle.process.pid, *(slot.pid for slot in idle.slots())):
            os.kill(process, signal.SIGCONT)
        wait_until(lambda: events(run, "unknown") or run.summary().result, "the slot to take the message")
    fleet.start_worker()
    assert (run.wait(30).outcome, len(fleet.bank.asked(run, "pay"))) == ("held", 1)


def test_a_message_in_hand_when_redis_dies_is_sent_again_and_leaves_no_file_behind(fleet, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    worker = fleet.start_worker(TMPDIR=str(scratch))
    assert ended(fleet.pay("blind")).outcome == "succeeded"
    lasting(LEASE)
    with frozen(worker.slots()[0].pid):
        run = fleet.pay("blind")
        wait_until(lambda: not fleet.call("EXISTS", *fleet.message_lists()), "the message to be delivered")
        lasting(0.2)
        fleet.redis.kill()
        wait_until(lambda: "Cannot connect" in worker.log.read_text(), "the worker to try again")
        fleet.redis.start()
    assert (ended(run).outcome, fleet.bank.paid(run), list(scratch.iterdir())) == ("succeeded", ["pay"], [])
