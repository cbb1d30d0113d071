import runpy
from pathlib import Path

import pytest

from chordal import Workflow, step
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import load_steps
from support.fleet import Fleet

TASKS = Path(__file__).with_name("celery_app.py")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("celery"), steps=[TASKS]) as fleet:
        fleet.start_worker(slots=1)
        yield fleet.client


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


def call(client, name, **inputs):
    flow = Workflow("one")
    node = flow.task("task", name, inputs=inputs, outputs={"answer": None})
    flow.sink("end", inputs={"answer": node["answer"]})
    return client.submit(flow).wait(60)


def test_tasks_are_served_under_their_own_names(client):
    assert call(client, "celery_app.add", x=2).outputs == {"answer": 3}
    described = call(client, "celery_app.describe", names=["a", "b"])
    assert described.outputs == {"answer": {"count": 2, "app": "shop"}}


def test_only_a_task_that_is_acknowledged_late_is_taken_to_be_idempotent():
    unsafe = load_steps([str(TASKS)], Settings()).non_idempotent()
    assert ("celery_app.add" in unsafe, "celery_app.describe" in unsafe) == (True, False)
    add = runpy.run_path(str(TASKS), run_name="other")["add"]
    assert step(add) is step(add)
    assert (step(add)(2, 3), add(2, 3)) == (5, 5)
    assert not step(idempotent=True)(add).is_never_idempotent


def test_a_task_that_asks_is_retried_up_to_its_own_limit(client, journal):
    assert len(call(client, "shop.charge", journal=str(journal), refusals=2).outputs["answer"]) == 32
    assert journal.read_text().split("\n") == [
        "try 0",
        "on_retry",
        "try 1",
        "on_retry",
        "try 2",
        "on_success",
        "",
    ]

    status = call(client, "shop.charge", journal=str(journal), refusals=3)
    assert (status.outcome, status.errors[0]["code"], status.errors[0]["attempt"]) == ("failed", "CH-4365", 3)
    assert "ConnectionRefusedError: busy" in status.errors[0]["message"]


@pytest.mark.parametrize(("error", "outcome", "tries"), [("key", "succeeded", 3), ("other", "held", 1)])
def test_only_the_exceptions_that_a_task_lists_are_retried(client, journal, error, outcome, tries):
    assert call(client, "celery_app.look_up", journal=str(journal), error=error).outcome == outcome
    assert journal.read_text().count("try") == tries


def test_a_retry_with_other_arguments_is_refused(client):
    assert "other arguments" in call(client, "celery_app.count_down", n=3).errors[0]["message"]
