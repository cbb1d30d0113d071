import pytest
from prometheus_client import REGISTRY

from chordal.engine.dispatch.task_summary import TaskSummary
from chordal.web.flower_internals import TaskStates
from chordal_shared.model.attempt import Contract, Invocation, Report
from chordal_shared.model.plan import Graph, Node
from support import watched
from support.flower import flower
from support.servers import wait_until


def tasks_of(site, search):
    return list(site.get("/api/tasks", search=search).values())


@pytest.fixture
def listening(site):
    wait_until(lambda: site.get("/api/workers"), "Flower to hear of a worker")
    return site


def test_a_task_is_named_found_by_run_and_says_what_it_carried(listening, fleet, run_id):
    fleet.client.submit(watched.echoing(), {"text": "private"}, run_id).wait(30)
    (task,) = wait_until(lambda: tasks_of(listening, f"result:{run_id}"))
    assert (task["state"], task["result"]) == ("SUCCESS", f"1 step: 1 succeeded | run: {run_id}")
    assert task["name"] == "echoing.echo"
    assert tasks_of(listening, "private") == []


@pytest.mark.parametrize(
    ("flow", "mark"), [(watched.failing(), "FAILED refuse CH-4001"), (watched.paying(), "HELD each[1]/pay")]
)
def test_a_failed_or_held_step_is_a_failure_there(listening, fleet, run_id, flow, mark):
    fleet.client.submit(flow, run_id=run_id).wait(30)
    (task,) = wait_until(lambda: tasks_of(listening, f"{run_id} state:FAILURE"))
    assert task["exception"].startswith(mark)


def test_a_task_that_carried_many_runs_names_them_all():
    carried, node = TaskSummary(), Node("a", "task")
    for number in range(300):
        call = Invocation(f"run-{number}", "a", node, Graph("g", {}, ()), 1, 1, "", {}, Contract())
        carried.add(call, Report("declined" if number == 7 else "returned"))
    trouble, steps, runs = str(carried).split(" | ")
    assert (trouble, steps) == ("FAILED a in run-7", "300 steps: 299 succeeded, 1 failed")
    assert runs.split()[1:] == [f"run-{number}" for number in range(300)]


def test_a_queue_with_no_worker_shows_its_depth_and_a_departed_worker_goes(
    listening, fleet, run_id, tmp_path
):
    def depth():
        queues = {queue["name"]: queue for queue in listening.get("/api/queues/length")["active_queues"]}
        return [queues[run_id][name] for name in ("messages_ready", "messages_unacknowledged", "consumers")]

    def workers():
        return len(listening.get("/workers", json=1)["data"]), len(listening.get("/api/workers"))

    runs = [fleet.client.submit(watched.blocking(tmp_path / "go", queue=run_id)) for _ in range(3)]
    assert depth() == [3, 0, 0]
    worker = fleet.start_worker(queues=[run_id])
    wait_until(lambda: depth() == [2, 1, 1] and workers() == (2, 2), "the new worker")
    assert run_id in listening.http.get("/broker").text
    (tmp_path / "go").touch()
    assert {run.wait(30).outcome for run in runs} == {"succeeded"}
    worker.kill()
    wait_until(lambda: workers() == (1, 1), "the worker to go")


def test_no_page_shows_the_redis_password_or_a_credential(listening, fleet, run_id):
    fleet.client.submit(watched.leaking(), run_id=run_id).wait(30)
    (task,) = wait_until(lambda: tasks_of(listening, f"{run_id} state:FAILURE"))
    ours = [
        f"/api/v1/runs/{run_id}{rest}" for rest in ("", "/overview", "/logs", "/operation?operation=leak")
    ]
    flowers = [
        "/",
        "/broker",
        "/metrics",
        "/api/workers",
        f"/worker/{task['worker']}",
        f"/task/{task['uuid']}",
    ]
    text = "".join(listening.http.get(path).raise_for_status().text for path in ours + flowers)
    assert "ValueError: refused" in text
    assert fleet.credential not in text
    assert fleet.settings.redis_password not in text


def test_flower_s_own_series_do_not_grow_with_the_number_of_nodes():
    states = TaskStates(max_tasks_in_memory=10)
    for number in range(500):
        event = {"type": "task-received", "uuid": str(number), "name": f"flow.n{number}", "hostname": "many"}
        states.event({**event, "timestamp": 1.0, "local_received": 1.0, "clock": number})
    labels = {"worker": "many", "type": "task-received", "task": "other"}
    assert REGISTRY.get_sample_value("flower_events_total", labels) == 300


def test_in_local_mode_it_uses_the_local_server(tmp_path):
    with flower(cwd=tmp_path) as site:
        run = site.post("/api/v1/runs", document=watched.waiting().to_bytes().decode())["run"]
        assert [listed["run"] for listed in site.get("/api/v1/runs")["runs"]] == [run]
    assert (tmp_path / ".chordal" / "redis").is_dir()
