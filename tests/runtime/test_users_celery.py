"""A user's own Celery app and Chordal's, in one process."""

import json
from pathlib import Path

import pytest

from chordal import Workflow
from support.cli import chordal
from support.fleet import Fleet
from support.flower import flower
from support.servers import RedisServer, wait_until

STEPS = Path(__file__).with_name("steps_with_an_app.py")


@pytest.fixture
def theirs():
    with RedisServer() as server:
        yield server


def one_step(impl, *outputs):
    flow = Workflow("w")
    node = flow.task("t", impl, outputs=list(outputs))
    flow.sink("end", inputs={name: node[name] for name in outputs}, after=node)
    return flow


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_task_that_a_step_sends_reaches_the_users_broker(tmp_path, theirs, start_method):
    variables = {"CELERY_BROKER_URL": theirs.url, "CELERY_LOG_LEVEL": "INFO", "CELERY_LOG_REDIRECT": "1"}
    with Fleet(tmp_path, steps=[STEPS], start_method=start_method) as fleet:
        fleet.start_worker(**variables)
        seen = fleet.client.submit(one_step("send", "seen")).wait(60).outputs["seen"]
        (registered,) = (
            fleet.client.engine.publisher.app.control.inspect(timeout=30, limit=1).registered().values()
        )
    assert seen == {"app": "theirs", "in a task": False, "variables": variables}
    assert registered == ["chordal.drain", "chordal.join", "chordal.run"]
    with theirs.client() as broker:
        headers = [json.loads(message)["headers"] for message in reversed(broker.lrange("celery", 0, -1))]
    assert [(sent["argsrepr"], sent["parent_id"]) for sent in headers] == [
        (repr((how,)), None) for how in ("shared", "own", "in a thread")
    ]


@pytest.mark.long
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_no_celery_variable_reaches_a_worker_a_client_or_flower(tmp_path, theirs, start_method):
    (tmp_path / "steps.py").write_text("from chordal import step\n@step('work')\ndef work(): pass\n")
    (tmp_path / "forbidden.py").write_text("open(__file__ + '.imported', 'w').close()\nraise RuntimeError\n")
    variables = {
        **{f"CELERY_{name}": theirs.url for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL")},
        **{f"CELERY_{name}": "forbidden:Part" for name in ("LOADER", "CUSTOM_WORKER_POOL")},
        "CELERY_RESULT_BACKEND": theirs.url,
        "CELERY_CONFIG_MODULE": "forbidden",
        "CELERY_WORKER_REVOKES_MAX": "many",
        "PYTHONPATH": str(tmp_path),
    }
    flow = Workflow("joined")
    flow.sink("end", after=[flow.task(name, "work") for name in "ab"])
    flow.save(tmp_path / "flow.hxml")
    with theirs.client() as broker, Fleet(tmp_path, steps=["steps"], start_method=start_method) as fleet:
        connections = broker.info("stats")["total_connections_received"]
        worker = fleet.start_worker(wait=False, **variables)
        with flower(fleet=fleet, env=variables) as site:
            fleet.wait_for(worker)
            wait_until(lambda: site.get("/api/workers"), "Flower to hear of the worker")
            chordal("run", "flow.hxml", fleet=fleet, env=variables, expect=0)
            task, *_ = wait_until(lambda: site.get("/api/tasks").values(), "Flower to hear of a task")
            for page in ("/", "/tasks", "/broker", f"/task/{task['uuid']}", f"/worker/{task['worker']}"):
                site.http.get(page).raise_for_status()
        assert broker.info("stats")["total_connections_received"] == connections
    assert not (tmp_path / "forbidden.py.imported").exists()
