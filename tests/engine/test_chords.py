import base64
import json

import pytest

from chordal import Workflow
from chordal_shared.model.offers import QueueLane
from support.recording import RecordingFleet, fan_as_loop, fan_of_nodes
from support.servers import wait_until

WIDTH = 4
TOTAL = WIDTH * (WIDTH + 1) // 2
EVERY_STEP = [*(f"b{i}" for i in range(WIDTH)), "join"]


def broker_list(fleet):
    return fleet.client.engine.ledger.keys.messages(QueueLane("default", 1))


def waiting_messages(fleet):
    return fleet.redis.client().lrange(broker_list(fleet), 0, -1)


def parts_of(text):
    message = json.loads(text)
    args, kwargs, canvas = json.loads(base64.b64decode(message["body"]))
    return message["headers"], args, kwargs, canvas["chord"]


def task_that_started(run, operation):
    (task,) = [e["task"] for e in run.trace() if e.get("operation") == operation and e.get("to") == "RUNNING"]
    return task


def test_a_fan_out_travels_as_a_chord_whose_body_runs_the_join(tmp_path):
    with RecordingFleet(tmp_path, sweep=False) as fleet:
        run = fleet.client.submit(fan_of_nodes(WIDTH, seconds=0.05))
        members = [parts_of(text) for text in waiting_messages(fleet)]
        assert sorted(headers["group_index"] for headers, *_ in members) == list(range(WIDTH))
        assert len({headers["group"] for headers, *_ in members}) == 1
        assert {headers["shadow"] for headers, *_ in members} == {f"fan.b{i}" for i in range(WIDTH)}
        (body_id,) = {body["options"]["task_id"] for *_, body in members}
        fleet.start_worker(slots=2)
        assert run.wait(60).outputs == {"result": TOTAL}
        assert task_that_started(run, "join") == body_id
        assert fleet.operations_called(run) == EVERY_STEP


def test_branches_into_a_barrier_and_a_loop_s_iterations_are_chords_too(tmp_path):
    flow = Workflow("barrier")
    split = flow.parallel("split", after=flow.task("first", "slow", config={"seconds": 0.05}, outputs=["y"]))
    branches = [
        flow.task(f"b{i}", "slow", after=split, config={"seconds": 0.05}, outputs=["y"]) for i in range(3)
    ]
    flow.barrier("meet", after=branches)
    with RecordingFleet(tmp_path, sweep=False) as fleet:
        fleet.start_worker()
        run = fleet.client.submit(flow)
        assert run.wait(60).outcome == "succeeded"
        assert task_that_started(run, "meet").endswith("-join")
        run = fleet.client.submit(fan_as_loop("slow", 3, seconds=0.05), {"items": [0, 1, 2]})
        assert run.wait(60).outputs == {"result": 6}
        (ended,) = [e for e in run.trace() if e.get("operation") == "each" and e.get("to") == "SUCCEEDED"]
        assert ended["task"].endswith("-join")


def test_a_message_carries_no_user_data(tmp_path):
    with RecordingFleet(tmp_path) as fleet:
        fleet.client.submit(fan_as_loop("slow", 2, note="marmalade"), {"items": [918273645, 918273646]})
        texts = [repr(parts_of(text)) for text in waiting_messages(fleet)]
        assert len(texts) == 2
        assert not any("91827364" in text or "marmalade" in text for text in texts)


def test_the_join_runs_once_when_the_chord_s_keys_are_deleted_halfway(tmp_path):
    flow = Workflow("fan")
    gated = [{"gate": "open"} if i else {} for i in range(WIDTH)]
    branches = [
        flow.task(f"b{i}", "slow", inputs={"x": i}, outputs=["y"], config=c) for i, c in enumerate(gated)
    ]
    join = flow.task("join", "gather", inputs={b.id: b["y"] for b in branches}, outputs=["y"])
    flow.sink("end", inputs={"result": join["y"]})
    with RecordingFleet(tmp_path) as fleet:
        run, redis = fleet.client.submit(flow), fleet.redis.client()
        fleet.start_worker(slots=2)
        wait_until(lambda: redis.keys("*celery-taskset-meta*.j"), "a member to be counted")
        assert redis.delete(*redis.keys("*celery-taskset-meta*")) >= 2
        (tmp_path / "open").touch()
        assert run.wait(60).outputs == {"result": TOTAL}
        assert fleet.operations_called(run) == EVERY_STEP


@pytest.mark.parametrize("fault", ["drop one", "drop all", "double", "reverse"])
def test_the_join_runs_once_whatever_becomes_of_the_messages(tmp_path, fault):
    with RecordingFleet(tmp_path) as fleet:
        run, redis = fleet.client.submit(fan_of_nodes(WIDTH, seconds=0.05)), fleet.redis.client()
        sent = waiting_messages(fleet)
        redis.delete(broker_list(fleet))
        for text in {"drop one": sent[1:], "drop all": [], "double": sent * 2, "reverse": sent[::-1]}[fault]:
            redis.rpush(broker_list(fleet), text)
        fleet.start_worker(slots=2)
        assert run.wait(60).outputs == {"result": TOTAL}
        assert fleet.operations_called(run) == EVERY_STEP


def test_a_body_that_comes_early_and_twice_changes_nothing(tmp_path):
    with RecordingFleet(tmp_path, sweep=False) as fleet:
        run = fleet.client.submit(fan_of_nodes(WIDTH, gate="open"))
        body = fleet.client.engine.publisher.app.signature(parts_of(waiting_messages(fleet)[0])[3])
        fleet.start_worker(slots=WIDTH + 1)
        body.delay()
        wait_until(lambda: not waiting_messages(fleet), "the early body to be taken")
        assert run.status().nodes["join"] == "PENDING"
        (tmp_path / "open").touch()
        assert run.wait(60).outputs == {"result": TOTAL}
        body.delay()
        wait_until(lambda: not waiting_messages(fleet), "the late body to be taken")
        assert fleet.workers[0].terminate() == 0
        assert fleet.operations_called(run) == EVERY_STEP
