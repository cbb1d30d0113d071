"""The numbers on the pages and in the metrics, compared with what steps really did."""

import re
from collections import Counter
from pathlib import Path

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from chordal.web.flower_internals import TaskStates
from support import counted_steps as flows
from support.cli import chordal
from support.fleet import Fleet
from support.flower import flower
from support.servers import wait_until

LOGIN = ("ana", "password")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """With one worker of two slots."""
    folder = tmp_path_factory.mktemp("numbers")
    with Fleet(folder, ["support.counted_steps"], lease=4, store=str(folder / "store")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def site(fleet):
    with flower(fleet=fleet, login=LOGIN) as site:
        start_worker(fleet, site)
        yield site


@pytest.fixture
def page(visit, site):
    return visit(LOGIN, base_url=site.url)


@pytest.fixture(autouse=True)
def free_the_slots(fleet):
    """So that a test that fails holds up no other."""
    yield
    for listed in fleet.client.runs(outcome="running"):
        (fleet.folder / f"open-{listed.run}").touch()


def start_worker(fleet, site):
    worker = fleet.start_worker(2, PYTHONPATH=str(Path(__file__).parents[1]))
    mark = f"chordal-{worker.process.pid}-"
    wait_until(
        lambda: any(name.startswith(mark) for name in site.get("/api/workers")), "Flower to hear of it"
    )


def the_worker(site):
    (worker,) = site.get("/api/v1/workers")["workers"]
    return worker


def really(fleet, run=None):
    return Counter(what for run_id, what in fleet.written("done.jsonl") if run is None or run_id == run.id)


def wait_for_waits(fleet, run, count):
    wait_until(lambda: really(fleet, run)["waits"] >= count, f"{count} steps to wait")


def let_go(fleet, run):
    (fleet.folder / f"open-{run.id}").touch()
    return run.wait(60)


def metric(site, name, **labels):
    families = text_string_to_metric_families(site.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())


def expect_queue(page, site, queue, waiting, running):
    cells = page.locator(f"#queue-table tr[id='{queue}'] td")
    expect(cells.nth(1)).to_have_text(f"{waiting:,}")
    expect(cells.nth(2)).to_have_text(f"{running:,}")
    lengths = {one["name"]: one for one in site.get("/api/queues/length")["active_queues"]}[queue]
    assert (lengths["messages"], lengths["messages_unacknowledged"]) == (waiting, running)
    measured = [metric(site, f"chordal_queue_steps_{what}", queue=queue) for what in ("waiting", "running")]
    assert measured == [waiting, running]


def share_of_bar(page, state):
    return float(
        page.locator(f".run-progress .meter .{state}").evaluate("part => parseFloat(part.style.width)")
    )


def tasks(site, search):
    return list(site.get("/api/tasks", search=search).values())


def test_the_workers_tab_and_the_metrics_count_each_step_that_a_task_carried(page, site, fleet):
    run = fleet.client.submit(flows.items, {"numbers": list(range(100)), "bad": [3, 4], "free": 100})
    run.wait(60)
    done = really(fleet)
    assert done == {"succeeded": 296, "failed": 2}
    page.goto("/workers")
    cells = page.locator("#worker-table tbody td")
    expect(cells).to_have_text([re.compile("default"), "Idle", "0 of 2", "0", "298", "296", "2", "0", "0"])
    for outcome, count in done.items():
        assert metric(site, "chordal_queue_steps_ended_total", queue="default", outcome=outcome) == count
    assert site.get("/api/v1/queues")["queues"][0]["ended_last_minute"] == 298

    def carried():
        return sum(
            int(re.search(r"(\d+) steps?:", task["result"])[1]) for task in tasks(site, f"result:{run.id}")
        )

    wait_until(lambda: carried() == 298, "the tasks' results to add up")


def test_the_broker_tab_follows_steps_that_are_queued_paused_resumed_and_cancelled(page, site, fleet, run_id):
    run = fleet.client.submit(flows.unserved, {"numbers": list(range(300))}, run_id, group="team-a")
    page.goto("/broker")
    expect_queue(page, site, "unserved", 300, 0)
    expect(page.locator("#unserved")).to_contain_text("no worker")
    users = page.get_by_label("Who is using unserved").locator("tbody tr")
    expect(users).to_have_text([re.compile(rf"{name}\s+300\s*0") for name in ("team-a", run_id)])
    run.pause()
    expect_queue(page, site, "unserved", 0, 0)
    run.resume()
    expect_queue(page, site, "unserved", 300, 0)
    run.cancel()
    expect_queue(page, site, "unserved", 0, 0)
    expect(users).to_have_count(0)


def test_a_process_that_holds_many_steps_counts_each_once(page, site, fleet, run_id):
    run = fleet.client.submit(flows.conversations, {"numbers": list(range(60))}, run_id)
    wait_for_waits(fleet, run, 60)
    page.goto("/broker")
    expect_queue(page, site, "default", 0, 60)
    expect(page.get_by_label("The workers of default")).to_contain_text(
        f"60 \N{MULTIPLICATION SIGN} converse in {run_id}"
    )
    page.get_by_role("link", name=the_worker(site)["worker"]).click()
    expect(page.locator("#doing-table td")).to_have_text(["converse", run_id, "default", "60"])
    let_go(fleet, run)
    expect(page.locator("#doing-table td")).to_have_text(["Idle"])


def test_a_worker_s_page_shows_its_tasks_of_now_and_not_of_the_last_visit(page, site, fleet, run_id):
    run = fleet.client.submit(flows.gates, {"numbers": [0], "free": 0}, run_id)
    wait_for_waits(fleet, run, 1)
    page.goto("/broker")
    page.get_by_role("link", name=the_worker(site)["worker"]).click()
    active = page.locator("table", has_text="Active tasks").locator("tbody tr")
    expect(active.first).to_be_attached()
    let_go(fleet, run)
    wait_until(lambda: not tasks(site, "state:STARTED"), "its tasks to end")
    page.reload()
    assert active.count() == 0


def test_a_cancelled_step_is_no_failure(site, fleet, run_id):
    before = the_worker(site)["ended"]
    run = fleet.client.submit(flows.gates, {"numbers": [0, 1], "free": 0}, run_id)
    wait_for_waits(fleet, run, 2)
    assert {one["node"]: one["steps"] for one in the_worker(site)["doing"]} == {"gate": 2}
    run.cancel()
    wait_until(
        lambda: the_worker(site)["ended"]["cancelled"] == before["cancelled"] + 2, "both to be counted"
    )
    found = wait_until(lambda: len(ended := tasks(site, f"result:{run_id}")) == 2 and ended)
    # A task also reports the overlapping steps that ended after its slot's last task.
    assert [(task["state"], "1 cancelled |" in task["result"]) for task in found] == [("SUCCESS", True)] * 2
    assert the_worker(site)["ended"]["failed"] == before["failed"]


def test_a_loop_cancelled_after_111_of_2000_items_says_so_while_it_waits_and_afterwards(page, fleet, run_id):
    run = fleet.client.submit(flows.payments, {"numbers": list(range(2000)), "free": 110}, run_id)
    wait_for_waits(fleet, run, 1)
    run.cancel("the <b>wrong</b> file")
    page.goto(f"/runs?search={run_id}")
    expect(page.locator("tr", has_text=run_id)).to_contain_text("cancelling")
    expect(page.locator("tr", has_text=run_id)).to_contain_text("110 of 2,000 items")
    page.get_by_role("link", name=run_id).click()
    progress = page.get_by_label("Progress")
    expect(page.locator("h1 .pill")).to_have_text(["cancelling"])
    expect(progress).to_contain_text(re.compile("Waiting for 1 step to finish. Being cancelled by tester"))
    assert f"run {run_id}: cancelling" in chordal("status", run_id, fleet=fleet).out
    status = let_go(fleet, run)
    assert (really(fleet, run)["succeeded"], status.loops[0].done, status.nodes["pay"]) == (
        111,
        111,
        "CANCELLED",
    )
    for _ in ("as it ends", "on a later visit"):
        expect(progress).to_contain_text(re.compile("111 of 2,000 items done.*1,889 not started"))
        expect(progress).to_contain_text(
            re.compile(r"Cancelled by tester, .*\d:\d\d.*: the <b>wrong</b> file")
        )
        assert share_of_bar(page, "SUCCEEDED") == pytest.approx(5.55)
        page.reload()


@pytest.mark.parametrize("size", [300, pytest.param(3000, marks=pytest.mark.long)])
def test_progress_counts_items_of_three_steps_with_the_time_left(page, fleet, run_id, size):
    inputs = {"numbers": list(range(size)), "bad": [1, 2, 3, 4, 5], "free": size * 18 // 100}
    run = fleet.client.submit(flows.items, inputs, run_id)
    wait_for_waits(fleet, run, 2)
    page.goto(f"/runs/{run_id}")
    progress = page.get_by_label("Progress")
    wait_until(lambda: run.status().loops[0].done == inputs["free"], "the items that passed to be committed")
    expect(progress).to_contain_text(re.compile(rf"{inputs['free']} of {size:,} items done.*about .* left"))
    assert share_of_bar(page, "SUCCEEDED") == pytest.approx(18)
    let_go(fleet, run)
    assert really(fleet, run)["failed"] == 5
    expect(progress).to_contain_text(
        re.compile(rf"{size - 5:,} of {size:,} items done in item-each5 failed$")
    )
    assert len(page.request.get(f"/api/v1/runs/{run_id}/overview").json()["errors"]) == 5


def test_a_killed_worker_s_steps_are_lost_and_its_tasks_end(page, site, fleet, run_id):
    run = fleet.client.submit(flows.gates, {"numbers": list(range(5)), "free": 0}, run_id)
    wait_for_waits(fleet, run, 2)
    name = the_worker(site)["worker"]
    started = wait_until(lambda: len(found := tasks(site, "state:STARTED")) == 2 and found)
    (counts,) = site.get("/workers", json=1)["data"]
    assert counts["task-received"] == counts["task-succeeded"] + counts["task-failed"] + 2
    wait_until(
        lambda: site.get("/api/v1/queues")["queues"][0]["waiting"] == 3, "the batches to be given back"
    )
    fleet.workers[-1].kill()
    page.goto("/broker")
    expect(page.locator("#default")).to_contain_text("2 lost")
    expect_queue(page, site, "default", 3, 0)
    page.goto("/tasks?state=FAILURE")
    for task in started:
        expect(page.locator("tr", has_text=task["uuid"])).to_contain_text("LOST with its worker")
    assert tasks(site, "state:STARTED") == []
    page.goto(f"/worker/{name}")
    expect(page.locator("main")).to_contain_text("This worker is not up")
    start_worker(fleet, site)
    assert let_go(fleet, run).outcome == "succeeded"
    page.goto("/workers")
    expect(page.locator("#worker-table tbody td").nth(4)).to_have_text(str(really(fleet, run)["succeeded"]))
    assert metric(site, "chordal_losses_total") == 2


def heard(states, kind, at, **fields):
    states.event(
        {"type": kind, "hostname": "w", "timestamp": at, "local_received": at, "clock": at, **fields}
    )


def counted(states):
    return [states.counter["w"][f"task-{what}"] for what in ("received", "succeeded", "failed")]


def test_each_task_counts_once_whichever_of_its_events_are_heard():
    states = TaskStates(max_tasks_in_memory=10)
    heard(states, "task-succeeded", 1, uuid="begun-before", result="'1 step'", runtime=1)
    heard(states, "task-started", 2, uuid="suspended")
    states.fail_tasks_of({"w"})
    assert counted(states) == [2, 1, 1]
    heard(states, "worker-heartbeat", 3, active=1)
    assert (states.tasks["suspended"].state, counted(states)) == ("STARTED", [2, 1, 0])
    states.fail_tasks_of({"w"})
    heard(states, "task-succeeded", 3, uuid="suspended", result="'1 step'", runtime=1)
    heard(states, "task-received", 4, uuid="suspended")
    heard(states, "task-succeeded", 4, uuid="suspended", result="'0 steps'", runtime=0)
    task = states.tasks["suspended"]
    assert (counted(states), task.state, task.result, task.exception) == (
        [2, 2, 0],
        "SUCCESS",
        "1 step",
        None,
    )


def test_a_task_whose_end_was_missed_does_not_stay_started():
    states = TaskStates(max_tasks_in_memory=10)
    heard(states, "task-started", 1, uuid="missed")
    heard(states, "worker-heartbeat", 2, active=0)
    heard(states, "worker-heartbeat", 20, active=1)
    assert states.tasks["missed"].state == "STARTED"
    heard(states, "worker-heartbeat", 22, active=0)
    assert (states.tasks["missed"].state, counted(states)) == ("ENDED", [0, 0, 0])
