from collections import Counter

import pytest

from chordal import Expr, Retry, Workflow
from support.recording import RecordingFleet, fan_as_loop
from support.servers import wait_until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with RecordingFleet(tmp_path_factory.mktemp("fleet"), lease=10.0) as fleet:
        fleet.start_workers(2)
        yield fleet


def tasks_by_operation(run):
    return {e["operation"]: e["task"] for e in run.trace() if e.get("to") == "RUNNING" and e["task"]}


@pytest.mark.long
def test_a_line_of_five_thousand_steps_runs_in_few_tasks(fleet):
    flow = Workflow("line")
    last = flow.task("n0", "add", inputs={"x": 0}, outputs=["y"])
    for i in range(1, 5000):
        last = flow.task(f"n{i}", "add", inputs={"x": last["y"]}, outputs=["y"])
    flow.sink("end", inputs={"result": last["y"]})
    run = fleet.client.submit(flow)
    assert run.wait(150).outputs == {"result": 5000}
    assert len(set(tasks_by_operation(run).values())) < 1000


@pytest.mark.long
def test_two_hundred_layers_of_ten_run_in_order(fleet):
    flow, layer = Workflow("layers"), []
    for depth in range(200):
        layer = [flow.task(f"n{depth}_{i}", "quick", after=layer, outputs=["y"]) for i in range(10)]
    run = fleet.client.submit(flow)
    assert set(run.wait(150).nodes.values()) == {"SUCCEEDED"}
    depths = [int(call["operation"][1:].split("_")[0]) for call in fleet.calls(run)]
    assert depths == [depth for depth in range(200) for _ in range(10)]


@pytest.mark.parametrize(
    ("count", "concurrency"),
    [(0, 1), (1, 1), (300, 1), (2000, 7), (3000, 1000), pytest.param(50_000, 50_000, marks=pytest.mark.long)],
)
def test_a_loop_visits_every_item_once(fleet, count, concurrency):
    status = fleet.client.submit(fan_as_loop("add", concurrency), {"items": list(range(count))}).wait(170)
    assert status.outputs == {"result": count * (count + 1) // 2}
    assert status.progress.done == status.progress.total == count + 5


def test_a_slow_step_gets_a_task_of_its_own(fleet):
    flow, last = Workflow("slow"), []
    for i in range(4):
        last = flow.task(f"n{i}", "slow", after=last, config={"seconds": 0.05}, outputs=["y"])
    run = fleet.client.submit(flow)
    assert run.wait(60).outcome == "succeeded"
    assert len(set(tasks_by_operation(run).values())) == 4


def test_a_node_does_not_wait_for_a_level_that_it_does_not_depend_on(fleet):
    flow = Workflow("levels")
    stuck = flow.task("stuck", "slow", config={"gate": "levels.gate"}, outputs=["y"])
    first = flow.task("first", "slow", outputs=["y"])
    flow.barrier("meet", after=[stuck, flow.task("second", "slow", after=first, outputs=["y"])])
    run = fleet.client.submit(flow)
    wait_until(lambda: run.status().nodes["second"] == "SUCCEEDED", "the free branch to finish")
    assert run.status().nodes["meet"] == "PENDING"
    (fleet.folder / "levels.gate").touch()
    assert run.wait(60).outcome == "succeeded"


def test_a_step_that_turns_out_slow_holds_up_none_of_its_slice(fleet):
    flow = fan_as_loop("usually_quick", 1000)
    assert fleet.client.submit(flow, {"items": list(range(200))}).wait(60).outcome == "succeeded"
    items = [1] * 5 + [-1] + [1] * 194
    run = fleet.client.submit(flow, {"items": items})
    wait_until(lambda: run.summary().progress.done == 1 + 199, "all but the slow step to be committed")
    (fleet.folder / f"{run.id}.gate").touch()
    assert run.wait(60).outputs == {"result": 198}
    assert set(Counter(fleet.operations_called(run)).values()) == {1}


def test_a_worker_started_in_the_middle_of_a_run_takes_its_share(tmp_path):
    with RecordingFleet(tmp_path, lease=10.0) as fleet:
        fleet.start_worker()
        run = fleet.client.submit(
            fan_as_loop("slow", 100, seconds=0.05, gate="open"), {"items": list(range(40))}
        )
        wait_until(lambda: run.summary().progress.running, "the first step to start")
        newcomer = fleet.start_worker()
        (tmp_path / "open").touch()
        assert run.wait(60).outputs == {"result": 820}
        workers = Counter(call["worker"] for call in fleet.calls(run))
        assert workers.total() == 41
        assert workers[newcomer.process.pid] >= 10


def test_a_worker_told_to_stop_finishes_its_step_and_takes_no_more(tmp_path):
    with RecordingFleet(tmp_path, lease=10.0) as fleet:
        worker = fleet.start_worker(slots=2)
        run = fleet.client.submit(
            fan_as_loop("slow", 10, seconds=0.3, gate="open"), {"items": list(range(6))}
        )
        wait_until(lambda: run.summary().progress.running == 2, "both slots to be busy")
        worker.process.terminate()
        (tmp_path / "open").touch()
        assert worker.process.wait(30) == 0
        assert (run.summary().progress.ready, len(fleet.calls(run))) == (4, 2)
        fleet.start_worker(slots=4)
        assert run.wait(60).outputs == {"result": 21}
        assert len(fleet.calls(run)) == 7


def test_a_slice_carries_on_past_a_failure_that_is_retried_and_stops_at_one_that_is_not(tmp_path):
    def run_over(items, **options):
        flow = Workflow("picky")
        body = flow.task("body", "picky", inputs={"x": Expr("item")}, outputs=["y"], **options)
        flow.for_each("each", items, body, max_iterations=100, max_concurrency=100)
        run = fleet.client.submit(flow)
        return run.wait(60).outcome, [call["operation"] for call in fleet.calls(run)]

    with RecordingFleet(tmp_path, lease=10.0) as fleet:
        fleet.start_worker()
        outcome, calls = run_over(list(range(40)), retry=Retry(2, "none"))
        assert (outcome, Counter(calls)) == ("succeeded", {f"each[{i}]/body": 1 + i % 2 for i in range(40)})
        outcome, calls = run_over([0, 2, -1, 4, 6, 8])
        assert (outcome, calls[-1]) == ("failed", "each[2]/body")


def test_a_worker_drains_though_celery_still_counts_a_task_that_has_ended(tmp_path):
    flow = Workflow("stray")
    flow.task("only", "lose_the_result")
    with RecordingFleet(tmp_path) as fleet:
        worker = fleet.start_worker()
        assert fleet.client.submit(flow).wait(60).outcome == "succeeded"
        assert worker.terminate() == 0
