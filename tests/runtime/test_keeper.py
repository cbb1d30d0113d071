"""A worker and its keeper, as they start and end."""

import signal
import sys

import psutil
import pytest

from chordal import Workflow
from support.faults import keeper_of
from support.fleet import Fleet
from support.servers import wait_until

STEPS = """
import os, time
import psutil
from chordal import step

@step("work")
def work():
    pass

(keeper,) = psutil.Process().children()
while keeper.name() != "chordal-keeper":
    time.sleep(0.001)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its keeper")


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path, [tmp_path / "steps.py"]) as fleet:
        yield fleet


def start_worker(fleet, on_import):
    (fleet.folder / "steps.py").write_text(STEPS + on_import)
    return fleet.start_worker(wait=False)


def test_a_worker_takes_no_step_until_its_keeper_is_up(fleet):
    worker = start_worker(fleet, "keeper.suspend()")
    wait_until(fleet.client.workers, "the worker to join")
    flow = Workflow("w")
    flow.task("work", "work")
    run = fleet.client.submit(flow)
    wait_until(worker.slots, "the slots to start")
    with pytest.raises(TimeoutError):
        run.wait(0.5)
    assert run.status().nodes == {"work": "READY"} and "is ready" not in fleet.logs()
    keeper_of(worker).send_signal(signal.SIGCONT)
    assert run.wait(30).outcome == "succeeded" and "is ready" in fleet.logs()


def test_a_worker_whose_keepers_cannot_start_says_so_and_ends(fleet):
    worker = start_worker(fleet, "os.environ['PYTHONHOME'] = '/nowhere'\nkeeper.kill()")
    assert worker.process.wait(60) == 2
    assert "keepers keep dying" in fleet.logs()
    assert "is ready" not in fleet.logs()


def test_a_keeper_does_not_wait_for_a_process_that_importing_the_steps_has_forked(fleet):
    worker = start_worker(fleet, "if not os.fork():\n    time.sleep(60)\n    os._exit(0)")
    fleet.wait_for(worker)
    keeper = keeper_of(worker)
    assert worker.terminate() == 0

    def has_ended():
        try:
            return keeper.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the keeper to end")
