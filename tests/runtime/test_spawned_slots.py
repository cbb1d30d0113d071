"""Slots that start as fresh interpreters, as they do on macOS."""

import json
import os
import signal
import subprocess
import sys

import pytest

from chordal import Workflow
from support.cli import chordal, started
from support.faults import PayingFleet, ended, events
from support.fleet import Fleet
from support.servers import ROOT, wait_until

STEPS = """
import logging, os
from chordal import step
IMPORTED_BY = os.getpid()
os.chdir("/")

@step("look")
def look():
    logging.getLogger("theirs").warning("from a step")
    return {"seen": [IMPORTED_BY == os.getpid(), os.environ["CHORDAL_NAMESPACE"]]}
"""


def looking():
    flow = Workflow("w")
    flow.sink("end", inputs={"seen": flow.task("look", "look", outputs=["seen"])["seen"]})
    return flow


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with PayingFleet(tmp_path_factory.mktemp("fleet"), start_method="spawn") as fleet:
        fleet.start_worker()
        yield fleet


def test_a_spawned_slot_has_the_commands_settings_and_logging_and_none_of_the_projects_namesakes(tmp_path):
    (tmp_path / "steps.py").write_text(STEPS)
    for name in ("celery", "billiard", "signal"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('not the library')")
    with Fleet(tmp_path, namespace="flagged") as fleet:
        flags = f"--url={fleet.settings.url}", "--namespace=flagged", "--steps=steps.py", "-c1"
        environment = {"CHORDAL_START_METHOD": "spawn", "CHORDAL_LOG_FORMAT": "json"}
        with started("worker", *flags, cwd=tmp_path, env=environment | {"CHORDAL_WITNESS": "w"}) as worker:
            assert fleet.client.submit(looking()).wait(60).outputs == {"seen": [True, "flagged"]}
            worker.terminate()
            lines = [json.loads(line) for line in worker.communicate(timeout=30)[1].splitlines()]
    (attempt,) = (line for line in lines if "ending" in line)
    assert (worker.returncode, attempt["log"].count("from a step")) == (0, 1)


@pytest.mark.long
@pytest.mark.parametrize(
    "as_on_macos",
    [
        "import billiard.context as c; c._default_context._default_context = c.SpawnContext()",
        "import billiard; billiard.set_start_method('spawn')",
    ],
    ids=["default", "set"],
)
def test_spawn_is_used_where_it_is_billiards_method(tmp_path, as_on_macos):
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "sitecustomize.py").write_text(as_on_macos)
    looking().save(tmp_path / "flow.hxml")
    arguments = "run", "flow.hxml", "--steps=steps", "-c1", "--json"
    result = chordal(*arguments, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}, expect=0)
    assert result.json["outputs"] == {"seen": [True, "default"]}


def test_a_spawned_slots_death_is_witnessed_and_it_is_replaced(fleet):
    run = fleet.pay("patient", before="die")
    assert (ended(run).outcome, fleet.bank.paid(run), len(events(run, "lost"))) == ("succeeded", ["pay"], 1)


def test_a_spawned_slots_step_is_stopped_at_its_timeout(fleet):
    run = fleet.pay("plain", {"timeout": 0.3}, before="gate")
    assert (ended(run).outcome, events(run, "lost")) == ("failed", [])
    fleet.bank.open_gate(run)


def test_sigterm_to_the_group_lets_a_spawned_slot_finish(fleet):
    run = fleet.pay("blind", before="gate")
    worker = fleet.worker_of(*fleet.at_gate(run))
    worker.signal_group(signal.SIGTERM)
    fleet.bank.open_gate(run)
    assert (worker.process.wait(30), run.status().outcome, events(run, "lost")) == (0, "succeeded", [])


def test_a_worker_stops_and_says_why_when_a_new_slot_cannot_import_the_steps(tmp_path):
    once = "import os\nos.close(os.open('imported', os.O_CREAT | os.O_EXCL))\n"
    (tmp_path / "steps.py").write_text(once)
    with Fleet(tmp_path, steps=["steps"], start_method="spawn") as fleet:
        worker = fleet.start_worker(wait=False)
        wait_until(lambda: worker.process.poll() is not None, "the worker to stop", 60)
    assert worker.process.returncode == 2
    assert all(words in worker.log.read_text() for words in ("FileExistsError", "slots keep dying"))


def test_a_command_fails_when_its_slots_die_as_they_start(tmp_path):
    (tmp_path / "steps.py").write_text(STEPS)
    crash = "import os, sys, time\nif '--billiard-fork' in sys.orig_argv: time.sleep(1), os._exit(9)\n"
    (tmp_path / "sitecustomize.py").write_text(crash)
    looking().save(tmp_path / "flow.hxml")
    environment = {"PYTHONPATH": str(tmp_path), "CHORDAL_START_METHOD": "spawn"}
    result = chordal("run", "flow.hxml", "--steps=steps", "-c1", cwd=tmp_path, env=environment)
    assert "CH-1014" in result.err


@pytest.mark.long
def test_the_demo_passes_with_spawned_slots(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path), "CHORDAL_START_METHOD": "spawn"}
    demo = [sys.executable, ROOT / "examples/payouts/demo.py"]
    done = subprocess.run(demo, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "slots are started by spawn" in done.stdout
    assert list(tmp_path.iterdir()) == []
