"""The numbers of queues and workers, on a virtual fleet that no keeper looks after."""

import pytest

from chordal import Workflow
from chordal.history.activity import queue_activity
from chordal.history.backlog import backlogs
from chordal.maintenance.monitoring.metrics import registry_for
from chordal_shared.ledger import ended_steps, queues
from chordal_shared.model.attempt import Contract
from support.stage import Stage, end


def payments(count):
    flow = Workflow("payments")
    flow.repeat("each", count, flow.task("pay", "pay"), max_concurrency=count)
    return flow


def default_queue(stage):
    (queue,) = queue_activity(stage.ledger)
    return queue


def test_the_steps_of_a_lost_worker_do_not_count_as_running():
    stage = Stage(Contract(), payments(3))
    stage.claim()
    assert (default_queue(stage).waiting, default_queue(stage).running) == (2, 1)
    stage.now += stage.settings.lease + 1
    queue = default_queue(stage)
    assert (queue.running, queue.lost, backlogs(stage.ledger)["default"].busy) == (0, 1, 0)
    assert [(run.run, run.waiting, run.running, run.lost) for run in queue.groups[0].runs] == [
        ("run", 2, 0, 1)
    ]
    assert registry_for(stage.ledger).get_sample_value("chordal_queue_steps_lost", {"queue": "default"}) == 1
    assert any("whose worker was lost" in reason for reason in stage.run.waiting_for())
    stage.outwait_leases()
    assert (default_queue(stage).waiting, default_queue(stage).lost) == (3, 0)


def test_the_whole_batch_of_a_lost_slot_is_counted():
    stage = Stage(Contract(), flow := payments(6))
    stage.run.cancel()
    engine = stage.client.engine
    engine.durations.observe(stage.run.read(lambda view: view.program.root.nodes["pay"]), 1e-5)
    stage.client.submit(flow, run_id="quick")
    stage.claim()
    stage.now += stage.settings.lease + 1
    queue = default_queue(stage)
    assert queue.lost > 1
    assert (queue.waiting + queue.lost, queue.running) == (6, 0)


@pytest.mark.parametrize("count", [1, 20, 700])
def test_a_pause_takes_a_run_s_steps_out_of_their_queue_until_it_is_resumed(count):
    stage = Stage(Contract(), payments(count))
    stage.run.pause()
    progress = stage.run.summary().progress
    assert (default_queue(stage).waiting, queues.load(stage.ledger, "default")) == (0, 0)
    assert (progress.ready, progress.waiting) == (0, count)
    stage.run.resume()
    assert (default_queue(stage).waiting, stage.run.summary().progress.ready) == (count, count)


def test_a_step_that_is_running_at_a_pause_ends_and_the_others_run_once_afterwards():
    stage = Stage(Contract(), payments(4))
    running = stage.claim()
    stage.run.pause()
    assert (default_queue(stage).waiting, default_queue(stage).running) == (0, 1)
    end(running, "returned")
    assert stage.claim() is None
    stage.run.resume()
    for _ in range(3):
        end(stage.claim(), "returned")
    assert (stage.claim(), stage.outcome) == (None, "succeeded")


def test_the_rate_is_that_of_the_last_minute():
    stage = Stage(Contract(), payments(1))
    for count in (5, 7):
        ended_steps.add(write := stage.ledger.write(), "host:1", "default", "succeeded", count)
        stage.ledger.apply(write)
        stage.now += 40
    assert (default_queue(stage).ended_last_minute, default_queue(stage).oldest_wait) == (7, 80)
    assert ended_steps.of_workers(stage.ledger, ["host:1"])[0]["succeeded"] == 12
