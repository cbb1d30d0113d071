import pytest

from chordal import Unavailable, Workflow
from support.operating import OperatedFleet, loop, single, succeeded
from support.servers import wait_until


@pytest.fixture
def fleet(tmp_path):
    with OperatedFleet(tmp_path) as fleet:
        yield fleet


def nested_loops(size):
    flow = Workflow("nested")
    inner = flow.repeat("inner", size, flow.task("body", "ops.work"), max_concurrency=size)
    flow.repeat("outer", size, inner, max_concurrency=size)
    return flow


def one_at_a_time(count):
    chain, repeated, previous = Workflow("chain"), Workflow("repeated"), []
    for number in range(count):
        previous = chain.task(f"n{number}", "ops.nothing", after=previous)
    repeated.repeat("each", count, repeated.task("body", "ops.nothing"))
    return chain, repeated


def test_a_node_runs_only_on_its_queue_s_workers_however_quick_it_is(fleet):
    general, special = fleet.start_worker(wait=False), fleet.start_worker(queues=["gpu"])
    flow, previous = Workflow("routed"), None
    for number in range(20):
        queue = "gpu" if number % 4 > 1 else "default"
        previous = flow.task(f"{queue}{number}", "ops.work", queue=queue, after=previous or [])
    succeeded(fleet.client.submit(flow))
    ran = {(entry["node"].rstrip("0123456789"), entry["worker"]) for entry in fleet.records("start")}
    assert ran == {("default", general.process.pid), ("gpu", special.process.pid)}


def test_waiting_steps_run_in_order_of_priority(fleet):
    levels = ("low", "normal", "high")
    runs = [fleet.client.submit(single(priority=level), run_id=level) for level in levels]
    fleet.start_worker()
    succeeded(*runs)
    assert [entry["run"] for entry in fleet.records("start")] == ["high", "normal", "low"]


@pytest.mark.parametrize(
    "huge",
    [loop(20_000, seconds=0.001), loop(3000, seconds=0.02), nested_loops(60)],
    ids=["quick", "slow", "nested"],
)
def test_a_huge_run_does_not_starve_a_small_one(fleet, huge):
    fleet.start_worker(2)
    large = fleet.client.submit(huge)
    fleet.wait_for_starts(large, 70)
    succeeded(*map(fleet.client.submit, (loop(3), *one_at_a_time(70))))
    assert large.status().outcome == "running"
    assert len(fleet.records("start", large)) < 2500


@pytest.mark.parametrize("seconds", [0.001, 0.02], ids=["quick", "slow"])
def test_a_loop_of_hundreds_does_not_wait_for_a_huge_one(fleet, seconds):
    large = fleet.client.submit(loop(6000, seconds=seconds))
    modest = fleet.client.submit(loop(200))
    fleet.start_worker(4)
    succeeded(modest)
    last = fleet.records("start", modest)[-1]["at"]
    assert sum(entry["at"] < last for entry in fleet.records("start", large)) < 1500


def test_new_runs_are_refused_before_redis_fills_and_those_admitted_finish(tmp_path):
    with OperatedFleet(tmp_path, redis={"maxmemory": "8mb"}) as fleet:
        flow, runs = Workflow("heavy"), []
        flow.task("work", "ops.work", after=flow.source("start", outputs={"text": "string"}))
        with pytest.raises(Unavailable, match="New runs are refused above 80%") as refusal:
            while True:
                runs.append(fleet.client.submit(flow, {"text": f"{len(runs)}" + "x" * 100_000}))
        assert refusal.value.code == "CH-1005"
        fleet.start_worker()
        succeeded(*runs)
        assert "errorstat_OOM" not in fleet.redis.client().info("errorstats")


def test_the_load_rises_when_a_timer_falls_due_and_stays_up_while_a_long_step_runs(fleet):
    flow = Workflow("later")
    flow.task("long", "ops.gate", after=flow.wait("pause", 0.3))
    run = fleet.client.submit(flow)
    assert fleet.load() == 0
    fleet.start_reconciler()
    wait_until(lambda: fleet.load() == 1, "the timer to raise the load", timeout=60)
    fleet.start_worker(wait=False)
    seen = set()

    def has_outlasted_a_lease():
        seen.add(fleet.load())
        starts = fleet.records("start")
        return starts and fleet.client.engine.ledger.now() > starts[0]["at"] + 1.25 * fleet.settings.lease

    wait_until(has_outlasted_a_lease, "the step to run for a while", timeout=60)
    assert seen == {1}
    fleet.open_gate(run)
    succeeded(run)
    wait_until(lambda: fleet.load() == 0, "the load to return to zero")


def test_the_load_counts_each_step_of_a_backlog_and_returns_to_zero(fleet):
    run = fleet.client.submit(loop(400, "ops.gate"))
    assert fleet.load() == 400
    worker = fleet.start_worker(2)
    fleet.wait_for_starts(run, 2)
    assert fleet.load() == 400
    worker.kill()
    fleet.open_gate(run)
    fleet.start_worker(2)
    succeeded(run)
    wait_until(lambda: fleet.load() == 0, "the load to return to zero")


def test_with_no_maxmemory_the_limit_is_the_host_s_memory_and_doctor_says_so(fleet):
    host = fleet.redis.client().info("memory")["total_system_memory"]
    with pytest.raises(Unavailable, match=f"of its {host >> 20} MB"):
        fleet.client.admission.check(fleet.client.documents.prepare(single()), host)
    assert "maxmemory is not set" in fleet.chordal("doctor").stdout


@pytest.mark.long
@pytest.mark.parametrize("given", ["", "a, b", "a|1", "default~step", "é"])
def test_a_worker_refuses_a_queue_that_no_node_could_name(fleet, given):
    refused = fleet.chordal("worker", "-Q", given)
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert f"-Q {given.split(',')[-1]!r}" in refused.stderr
