from collections import Counter

import pytest

from chordal import Workflow
from support.operating import OperatedFleet, loop, succeeded
from support.servers import wait_until


@pytest.fixture
def fleet(tmp_path):
    with OperatedFleet(tmp_path) as fleet:
        yield fleet


def writes(fleet):
    ledger = fleet.client.engine.ledger
    return int(ledger.connection.call("HGET", ledger.keys.fleet, "writes"))


def ran_once_each(fleet, run, count):
    return Counter(entry["iteration"] for entry in fleet.records("start", run)) == Counter(range(count))


@pytest.mark.parametrize(("count", "seconds"), [(1500, 0), (40, 0.01)], ids=["quick", "slow"])
def test_old_workers_leave_a_new_step_to_the_new_worker(fleet, count, seconds):
    fleet.start_worker(3, wait=False)
    new = fleet.start_worker(RELEASE="new")
    fleet.wait_for(fleet.workers[0])
    run = fleet.client.submit(loop(count, "ops.new", seconds))
    succeeded(run)
    assert ran_once_each(fleet, run, count)
    assert {entry["worker"] for entry in fleet.records("start")} == {new.process.pid}


@pytest.mark.long
def test_steps_that_no_worker_has_lie_still_and_count_as_load_until_one_arrives(fleet):
    run = fleet.client.submit(loop(150, "ops.new"))
    fleet.start_worker(2)
    ledger = fleet.client.engine.ledger
    last_change = [writes(fleet), ledger.now()]

    def is_still():
        if writes(fleet) > last_change[0] + 12:  # Sweepers check the waiting line now and then.
            last_change[:] = writes(fleet), ledger.now()
        return ledger.now() > last_change[1] + 1.5

    wait_until(is_still, "the old worker to leave the steps alone", timeout=90)
    assert fleet.load() == 150
    fleet.start_worker(RELEASE="new")
    succeeded(run)
    assert ran_once_each(fleet, run, 150)
    wait_until(lambda: fleet.load() == 0, "the load to return to zero")


def test_a_waiting_run_finishes_on_the_plan_it_began_with(fleet, tmp_path):
    def deploy(node):
        flow = Workflow("order")
        flow.task(node, "ops.work", after=flow.wait("approval", event="approved"))
        (tmp_path / "order.hxml").write_bytes(flow.to_bytes())
        return fleet.start_worker(), fleet.client.submit(tmp_path / "order.hxml")

    old, begun = deploy("first-edition")
    _, later = deploy("second-edition")
    assert old.terminate() == 0
    for run, node in ((begun, "first-edition"), (later, "second-edition")):
        run.signal("approved")
        succeeded(run)
        assert [entry["node"] for entry in fleet.records("start", run)] == [node]


@pytest.mark.long
def test_workers_are_added_and_drained_in_mid_run_with_nothing_failed_or_repeated(fleet):
    worker = fleet.start_worker(2)
    flow = Workflow("endless")
    for name, seconds in (("slow", "0.05"), ("quick", "0")):
        body = flow.task(name, "ops.work", config={"seconds": seconds}, idempotent=False)
        flow.repeat(f"each-{name}", 20_000, body, max_concurrency=4)
    run = fleet.client.submit(flow)
    for _ in range(3):
        successor = fleet.start_worker(2)
        pid = successor.process.pid
        wait_until(lambda: pid in {e["worker"] for e in fleet.records("start")}, "a share of work")  # noqa: B023
        assert worker.terminate() == 0
        worker = successor
    run.cancel()
    status = run.wait(timeout=60)
    assert (status.outcome, status.errors) == ("cancelled", [])
    starts, ends = (Counter((e["node"], e["iteration"]) for e in fleet.records(w)) for w in ("start", "end"))
    assert starts == ends
    assert set(starts.values()) == {1}


def test_old_workers_leave_a_new_step_s_probe_to_the_new_worker(fleet):
    fleet.start_worker(3, wait=False)
    new = fleet.start_worker(RELEASE="new")
    fleet.wait_for(fleet.workers[0])
    run = fleet.client.submit(loop(12, "ops.new-payment"))
    succeeded(run)
    assert ran_once_each(fleet, run, 12)
    assert {entry["worker"] for entry in fleet.records("probe")} == {new.process.pid}
    wait_until(lambda: fleet.load() == 0, "the load to return to zero")
