"""Timeouts, cancellation, compensation and waiting, with real processes and signals."""

import os
from pathlib import Path

import psutil
import pytest

from support.documents import config, document, edge, gives, node
from support.fleet import Fleet
from support.lifecycle import assert_legal
from support.servers import wait_until
from support.simulated import chain, flat, retry, timeout, wait

STEPS = [Path(__file__).with_name("stubborn_steps.py")]
WAITING_RUNS = int(os.environ.get("WAITING_RUNS", 200))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), steps=STEPS) as fleet:
        fleet.start_worker(slots=2)
        yield fleet


def lines(fleet, run=None, what="began"):
    written = fleet.written("steps.jsonl")
    return [line for line in written if line["what"] == what and (run is None or line["run"] == run.id)]


def wait_until_stopped(fleet, run):
    pid = lines(fleet, run)[0]["pid"]
    wait_until(
        lambda: any(line["pid"] == pid for line in lines(fleet, run, "left")) or not psutil.pid_exists(pid),
        "the step to stop",
    )


@pytest.mark.parametrize("how", ["sleeps", "spins", "holds_the_gil", "swallows"])
def test_a_timeout_really_stops_an_idempotent_step(fleet, how):
    run = fleet.client.submit(document(node("a", config(how=how), timeout("PT0.5S"), impl="stall")))
    status = run.wait(60)
    assert (status.outcome, [error["code"] for error in status.errors]) == ("failed", ["HX-4108"])
    wait_until_stopped(fleet, run)
    assert len(lines(fleet, run)) == 1


def test_a_step_that_had_to_be_killed_is_retried_by_its_policy(fleet):
    policies = retry(2, backoff="none"), timeout("PT1S")
    run = fleet.client.submit(document(node("a", config(how="holds_the_gil"), *policies, impl="stall")))
    assert run.wait(60).outcome == "succeeded"
    assert [event["errorClass"] for event in run.trace() if event.get("to") == "RETRYING"] == ["timeout"]


@pytest.mark.parametrize("how", ["sleeps", "holds_the_gil"])
def test_cancelling_reaches_a_running_step(fleet, how):
    run = fleet.client.submit(document(node("a", config(how=how), impl="stall")))
    wait_until(lambda: lines(fleet, run), "the step to begin")
    run.cancel()
    status = run.wait(60)
    assert (status.outcome, status.nodes) == ("cancelled", {"a": "CANCELLED"})
    wait_until_stopped(fleet, run)


def test_a_step_that_may_not_be_interrupted_is_told_of_the_cancellation_and_keeps_its_result(fleet):
    run = fleet.client.submit(document(node("a", config(how="watches"), impl="stall", idempotent="false")))
    wait_until(lambda: lines(fleet, run), "the step to begin")
    run.cancel()
    status = run.wait(60)
    assert (status.outcome, status.nodes) == ("cancelled", {"a": "SUCCEEDED"})


def test_compensation_carries_on_in_order_after_its_worker_and_redis_are_killed(tmp_path):
    parts = [[node(name, impl="do"), edge(name, f"undo_{name}", "compensation")] for name in "abc"]
    parts += [node("undo_a", impl="do"), node("undo_b", config(how="sleeps"), impl="stall")]
    parts += [node("undo_c", impl="do"), node("bad", impl="refuse"), chain("a b c bad")]
    with Fleet(tmp_path, steps=STEPS) as fleet:
        worker = fleet.start_worker()
        run = fleet.client.submit(document(*flat(parts)))
        wait_until(lambda: len(lines(fleet, run)) == 5, "the second compensator to begin")
        worker.kill()
        fleet.redis.kill()
        fleet.redis.start()
        fleet.start_worker()
        assert run.wait(60).outcome == "compensated"
        calls = lines(fleet, run)
        assert [call["node"] for call in calls] == ["a", "b", "c", "undo_c", "undo_b", "undo_b", "undo_a"]
        assert calls[4]["key"] == calls[5]["key"]
        assert_legal(run)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_waiting_runs_hold_no_slot_and_outlive_redis_and_every_worker(tmp_path):
    """WAITING_RUNS=10000 is the full size."""
    then = node("next", impl="do"), edge("w", "next")
    sleeping = document(wait("w", duration=f"PT{6 + WAITING_RUNS // 150}S"), *then)
    asking = document(node("w", gives("approved", type="boolean"), type="human"), *then)
    with Fleet(tmp_path, steps=STEPS) as fleet:
        client, workers = fleet.client, fleet.start_workers(2)
        people = [client.submit(asking) for _ in range(WAITING_RUNS // 2)]
        timers = [client.submit(sleeping) for _ in range(WAITING_RUNS // 2)]
        both_slots = document(*(node(name, config(how="watches"), impl="stall") for name in "ab"))
        other = client.submit(both_slots)
        wait_until(lambda: len(lines(fleet, other)) == 2, "both slots to take other work")
        other.cancel()
        assert len(client.inbox()) == len(people)

        for worker in workers:
            worker.kill()
        assert timers[-1].status().nodes["w"] == "RUNNING"
        fleet.redis.kill()
        fleet.redis.start()
        fleet.start_workers(2)
        for run in people:
            run.decide("w", {"approved": True})

        assert {run.wait(900).outcome for run in people + timers} == {"succeeded"}
        called = [line["run"] for line in lines(fleet) if line["node"] == "next"]
        assert set(called) == {run.id for run in people + timers}
