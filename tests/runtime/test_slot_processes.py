"""The process round a step: its children, its log, its threads and its memory."""

import os
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from chordal import Workflow
from chordal.evidence.sealing import seal
from chordal.witness.processes import start_of
from support.fleet import Fleet
from support.servers import wait_until

STEPS = Path(__file__).with_name("steps_that_misbehave.py")
SECRET = "open sesame, please"


def one_step(impl, outputs=(), flow=None, **options):
    flow = flow or Workflow("w")
    node = flow.task("t", impl, outputs=list(outputs), **options)
    flow.sink("end", inputs={port: node[port] for port in outputs}, after=node)
    return flow


def text_of(run):
    return "".join(log.text for log in run.logs())


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with Fleet(folder, [STEPS], store=str(folder / "store"), seal_after=600) as fleet:
        fleet.start_worker(BANK_KEY=SECRET)
        yield fleet


def test_a_step_may_use_pools_of_processes(fleet):
    run = fleet.client.submit(one_step("pools", ["v"]))
    assert run.wait(60).outputs == {"v": [1, 4, 9, 16]}
    assert text_of(run).count("squaring") == 3


def test_all_output_is_seen_while_the_step_runs_and_survives_its_death(fleet, tmp_path):
    flow = Workflow("w")
    bank = flow.resource("bank", "service", credential="BANK_KEY")
    run = fleet.client.submit(
        one_step("talk", flow=flow, inputs={"path": f"{tmp_path}/go"}, resources={"bank": bank})
    )
    live = "print ***\nbasic root\nown handler\nchild ***\nreopened\nsystem\nprintf ***\n"
    following = run.follow_logs()
    followed = next(following).text
    wait_until(lambda: text_of(run) == live, "the log of a step that holds the GIL")
    (tmp_path / "go").touch()
    assert run.wait(60).outcome == "succeeded"
    whole = [(1, live + "*** last words\n"), (2, "second attempt\n")]
    assert [(log.attempt, log.text) for log in run.logs()] == whole
    rest = sorted(following, key=lambda log: log.attempt)
    assert followed + "".join(log.text for log in rest) == "".join(text for _, text in whole)
    assert seal(fleet.client.engine, run.id) and [(log.attempt, log.text) for log in run.logs()] == whole
    assert SECRET[:8] not in fleet.logs()


def test_steps_that_overlap_keep_their_own_output(fleet):
    flow, words = Workflow("w"), [f"w{number}" for number in range(12)]
    flow.sink("end", after=[flow.task(word, "chatter", inputs={"word": word}) for word in words])
    run = fleet.client.submit(flow)
    assert run.wait(60).outcome == "succeeded"
    expected = {word: f"{word} print\n{word} thread\n{word} child\n" for word in words}
    assert {log.node: log.text for log in run.logs()} == expected


def test_a_child_that_is_left_behind_does_not_write_in_the_next_attempts_log(fleet, tmp_path):
    flow, inputs = Workflow("w"), {"path": f"{tmp_path}/go"}
    run = fleet.client.submit(
        one_step("listen", flow=flow, inputs=inputs, after=flow.task("a", "leave", inputs=inputs))
    )
    assert (run.wait(60).outcome, text_of(run)) == ("succeeded", "own words\n")
    wait_until(lambda: "late\n" in fleet.logs(), "the child's words in the worker's output")


def test_a_childs_output_still_goes_where_the_step_sends_it(fleet, tmp_path):
    run = fleet.client.submit(one_step("redirect", ["v"], inputs={"path": f"{tmp_path}/out"}))
    assert (run.wait(60).outputs, text_of(run)) == ({"v": ["filed\n", "typed"]}, "")


@pytest.mark.parametrize("ending", ["timeout", "cancel", "kill"])
def test_an_idempotent_attempts_processes_and_files_go_with_it(fleet, tmp_path, ending):
    flow, note = Workflow("w"), tmp_path / "note"
    options = {"inputs": {"path": str(note), "die": ending == "kill"}}
    options |= {"artifacts": {flow.artifact("data", "dataset", uri=STEPS): "in"}}
    run = fleet.client.submit(
        one_step("breed", flow=flow, timeout=3 if ending == "timeout" else None, **options)
    )
    *pids, copy = wait_until(lambda: note.exists() and note.read_text().split(), "the step's children")
    if ending == "cancel":
        run.cancel()
    wait_until(lambda: not any(start_of(int(pid)) for pid in pids), "the children to be killed")
    wait_until(lambda: not Path(copy).exists(), "the artifact's copy to be removed")


def test_a_child_that_is_left_behind_keeps_no_part_of_a_worker_going(tmp_path):
    with Fleet(tmp_path, [STEPS]) as fleet:
        worker = fleet.start_worker()
        child = fleet.client.submit(one_step("fork_and_leave", ["v"])).wait(60).outputs["v"]
        try:
            parts = psutil.Process(worker.process.pid).children()
            assert worker.terminate() == 0
            wait_until(lambda: not any(start_of(part.pid) for part in parts), "the keeper to end")
            assert start_of(child)
        finally:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize(
    ("at_import", "is_shared"),
    [("pool.submit(int).result()", False), ("pool = futures.ProcessPoolExecutor(1)", False), ("", True)],
)
def test_what_is_imported_is_shared_unless_a_fork_would_break_it(tmp_path, at_import, is_shared):
    (tmp_path / "steps.py").write_text(
        "import os\nfrom concurrent import futures\nfrom chordal import step\n"
        f"importer, pool = os.getpid(), futures.ThreadPoolExecutor(1)\n{at_import}\n"
        "step('ask')(lambda: {'v': [pool.submit(abs, -1).result(), importer != os.getpid()]})\n"
    )
    with Fleet(tmp_path, ["steps.py"]) as fleet:
        fleet.start_worker()
        assert fleet.client.submit(one_step("ask", ["v"])).wait(60).outputs == {"v": [1, is_shared]}


@pytest.mark.parametrize(
    ("bound", "megabytes"), [({"max_tasks_per_child": 3}, 0), ({"max_memory_per_child": "160M"}, 40)]
)
def test_a_slot_is_replaced_between_steps_at_its_bound(tmp_path, bound, megabytes):
    flow = Workflow("w")
    leak = flow.task("leak", "leak", inputs={"megabytes": megabytes}, outputs=["v"])
    flow.sink("end", inputs={"v": flow.repeat("each", 9, leak, outputs=["v"], max_concurrency=9)["v"]})
    with Fleet(tmp_path, [STEPS], **bound) as fleet:
        fleet.start_worker()
        status = (run := fleet.client.submit(flow)).wait(60)
        assert max(Counter(status.outputs["v"]).values()) in (2, 3)
        assert {event["attempt"] for event in run.trace() if event.get("node") == "leak"} <= {0, 1, None}
        assert "is being replaced" in fleet.logs() and "ERROR" not in fleet.logs()
