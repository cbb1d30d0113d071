"""Many steps in a process, on real workers."""

import secrets
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from chordal import Expr, Retry, Workflow
from support.faults import ended, events
from support.fleet import Fleet
from support.servers import wait_until


class WaitingFleet(Fleet):
    def __init__(self, folder, **settings):
        super().__init__(folder, steps=[Path(__file__).with_name("steps_that_wait.py")], **settings)
        self.new_gate()

    def new_gate(self):
        self.gate = secrets.token_hex(4)

    def open_gate(self):
        (self.folder / self.gate).touch()

    def one(self, impl, gate=None, config=(), **options):
        flow = Workflow("one")
        flow.task("step", impl, config={"gate": gate or self.gate, **dict(config)}, **options)
        return flow

    def loop(self, impl, items, width=None):
        flow = Workflow("many")
        start = flow.source("start", outputs={"items": "array<json>"})
        body = flow.task("step", impl, inputs={"item": Expr("item")}, config={"gate": self.gate})
        options = {"max_concurrency": width or len(items), "on_item_failure": "continue"}
        each = flow.for_each(
            "each", start["items"], body, max_iterations=10**6, outputs=["failed"], **options
        )
        flow.sink("end", inputs={"failed": each["failed"]})
        return self.client.submit(flow, {"items": items})

    def noted(self, what, *runs):
        ids = {run.id for run in runs}
        return [note for note in self.written("notes") if note["what"] == what and note["run"] in ids]

    def wait_for_notes(self, count, what, *runs):
        wait_until(lambda: len(self.noted(what, *runs)) >= count, f"{count} notes of {what}")


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    with WaitingFleet(tmp_path_factory.mktemp("fleet"), async_slots=120) as fleet:
        fleet.start_worker()
        yield fleet


@pytest.fixture
def shared(one_process):
    one_process.new_gate()
    yield one_process
    one_process.open_gate()


@pytest.mark.parametrize("impl", ["wait", "wait in a thread"])
def test_a_process_holds_as_many_steps_as_it_has_async_slots(shared, impl):
    run = shared.loop(impl, [0] * 150)
    shared.wait_for_notes(120, "start", run)
    progress = run.summary().progress
    assert (progress.running, progress.ready) == (120, 30)
    shared.open_gate()
    assert (ended(run).outputs["failed"], len(shared.noted("start", run))) == ([], 150)


def test_the_steps_of_separate_runs_overlap_and_each_has_its_own_log(shared):
    runs = [shared.client.submit(shared.one("wait")) for _ in range(30)]
    runs += [loop := shared.loop("wait", [0] * 3), *shared.client.submit_many(shared.one("wait"), [{}] * 60)]
    shared.wait_for_notes(93, "start", *runs)
    shared.open_gate()
    assert {ended(run).outcome for run in runs} == {"succeeded"}
    logs = {event["operation"]: event["text"] for event in events(loop, "log")}
    assert logs == {f"each[{n}]/step": f"printed by each[{n}]/step\n" for n in range(3)}


def test_a_timeout_and_a_cancellation_each_stop_only_their_own_step(shared):
    innocent, cancelled = (shared.client.submit(shared.one("wait")) for _ in range(2))
    late = shared.client.submit(shared.one("wait", timeout=0.3))
    shared.wait_for_notes(3, "start", innocent, cancelled, late)
    cancelled.cancel()
    shared.wait_for_notes(2, "cancelled", cancelled, late)
    assert [error["code"] for error in ended(late).errors] == ["HX-4108"]
    shared.open_gate()
    assert (ended(innocent).outcome, len(shared.noted("start", innocent))) == ("succeeded", 1)


def test_a_plain_step_runs_beside_waiting_ones_and_does_not_hold_up_their_commits(shared):
    waiting = shared.loop("wait", [0] * 5)
    shared.wait_for_notes(5, "start", waiting)
    blocking = shared.client.submit(shared.one("block", "plain gate"))
    shared.wait_for_notes(1, "start", blocking)
    shared.open_gate()
    assert (ended(waiting).outcome, blocking.summary().outcome) == ("succeeded", "running")
    (shared.folder / "plain gate").touch()
    assert ended(blocking).outcome == "succeeded"


def test_a_step_that_blocks_the_loop_is_named_and_costs_no_lease(shared):
    waiting = shared.client.submit(shared.one("wait"))
    shared.wait_for_notes(1, "start", waiting)
    blocking, log = shared.client.submit(shared.one("block the loop")), shared.workers[0].log
    wait_until(lambda: "CH-4300 step 'block the loop'" in log.read_text(), "the step to be named")
    named_at = time.monotonic()
    wait_until(lambda: time.monotonic() > named_at + 1.25 * shared.settings.lease, "a lease to pass")
    shared.open_gate()
    assert [(ended(run).outcome, events(run, "lost")) for run in (waiting, blocking)] == [
        ("succeeded", [])
    ] * 2
    assert "steps_that_wait.py:" in events(blocking, "log")[0]["text"]


def test_at_most_once_steps_take_turns_in_a_process(shared):
    run = shared.loop("pay blindly", [0] * 12)
    assert ended(run).outputs["failed"] == []
    assert [note["what"] for note in shared.written("notes") if note["run"] == run.id] == [
        "start",
        "end",
    ] * 12


def test_awaited_calls_overlap_and_a_later_attempt_gets_their_results_in_any_order(shared):
    run = shared.client.submit(shared.one("agent", retry=Retry(2, "none")))
    shared.wait_for_notes(5, "pay", run)
    shared.open_gate()
    assert ended(run).outcome == "succeeded"
    notes = [note["what"] for note in shared.written("notes") if note["run"] == run.id]
    assert notes == ["double"] * 5 + ["pay"] * 5 + ["start", "end"] * 5


def test_tasks_that_make_their_calls_in_another_order_in_a_retry_pay_each_once(shared):
    run = shared.client.submit(shared.one("pay in tasks", retry=Retry(2, "none")))
    assert ended(run).outcome == "succeeded"
    assert [len(shared.noted(f"paid {seller}", run)) for seller in range(4)] == [1] * 4


def test_a_call_that_is_asked_for_again_after_its_wait_was_cancelled_is_the_same_call(shared):
    (shared.folder / "notes").touch()
    run = shared.client.submit(shared.one("pay impatiently"))
    assert (ended(run).outcome, len(shared.noted("paid 7", run))) == ("succeeded", 1)


def test_a_call_that_blocks_the_loop_opens_no_second_intent_and_is_made_later(shared):
    paying = shared.client.submit(shared.one("pay slowly"))
    shared.wait_for_notes(1, "start", paying)
    calling = shared.client.submit(shared.one("call without awaiting"))
    wait_until(lambda: any(event.get("excused") for event in calling.trace()), "the step to be cut short")
    assert ended(shared.loop("wait", [0.01] * 3)).outcome == "succeeded"
    assert shared.noted("pay", calling) == []
    shared.open_gate()
    assert [ended(run).outcome for run in (paying, calling)] == ["succeeded"] * 2
    assert len(shared.noted("pay", calling)) == 1


def test_nor_does_one_that_is_made_by_a_call(shared):
    paying = shared.client.submit(shared.one("pay slowly"))
    shared.wait_for_notes(1, "start", paying)
    run = shared.client.submit(shared.one("call through another"))
    wait_until(lambda: shared.noted("pay", run) or "await it" in str(run.trace()), "the call's refusal")
    assert shared.noted("pay", run) == []
    shared.open_gate()
    assert [ended(each).outcome for each in (paying, run)] == ["succeeded"] * 2
    assert ["in its place" in note["operation"] for note in shared.noted("pay", run)] == [False]


def test_one_from_a_step_whose_own_effect_is_made_is_never_left_out(shared):
    paying = shared.client.submit(shared.one("pay slowly"))
    shared.wait_for_notes(1, "start", paying)
    run = shared.client.submit(shared.one("call with a probe"))
    shared.wait_for_notes(1, "pay", run)
    shared.open_gate()
    assert [ended(each).outcome for each in (paying, run)] == ["succeeded"] * 2
    assert [len(shared.noted(what, run)) for what in ("start", "pay")] == [1, 1]


@pytest.mark.parametrize("then", ["", "needs the loop"])
def test_a_step_with_an_intent_blocks_the_loop_for_a_plain_step_unless_that_needs_it(shared, then):
    told = shared.folder / secrets.token_hex(4)
    calling = shared.client.submit(shared.one("call once told", told.name))
    shared.wait_for_notes(1, "start", calling)
    paying = shared.client.submit(shared.one("pay in the main thread", config={"then": then}))
    shared.wait_for_notes(1, "start", paying)
    told.touch()
    time.sleep(0.6)
    assert shared.noted("pay", calling) == []
    shared.open_gate()
    assert [ended(run).outcome for run in (paying, calling)] == ["succeeded"] * 2
    assert len(shared.noted("pay", calling)) == 1
    assert len(shared.noted("start", calling)) == 1


def test_a_call_that_blocks_the_loop_under_a_plain_step_does_not_wait_for_a_call_on_that_loop(shared):
    run = shared.client.submit(shared.one("call two from plain code"))
    assert ended(run).outcome == "succeeded"
    assert [len(shared.noted(what, run)) for what in ("start", "pay")] == [1, 1]


def test_a_call_that_is_cancelled_while_it_waits_its_turn_is_not_made(shared):
    paying = shared.client.submit(shared.one("pay slowly"))
    shared.wait_for_notes(1, "start", paying)
    assert ended(impatient := shared.client.submit(shared.one("give up a call"))).outcome == "succeeded"
    shared.open_gate()
    assert (ended(paying).outcome, shared.noted("pay", impatient)) == ("succeeded", [])


def test_a_task_with_a_context_of_its_own_outlasts_the_step_that_starts_it(shared):
    assert ended(shared.client.submit(shared.one("start tasks"))).outcome == "succeeded"
    shared.open_gate()
    (error,) = ended(run := shared.client.submit(shared.one("await tasks"))).errors
    assert len(shared.noted("awaited", run)) == 1
    assert "when the step that started it ends" in error["message"]


@pytest.mark.parametrize("impls", [["wait"], ["wait", "block"]])
def test_steps_that_end_while_redis_is_away_are_not_killed_at_their_timeouts(tmp_path, impls):
    with WaitingFleet(tmp_path) as fleet:
        (slot,), runs = fleet.start_worker().slots(), []
        for impl in impls:
            runs.append(fleet.client.submit(fleet.one(impl, timeout=2.5)))
            fleet.wait_for_notes(len(runs), "start", *runs)
        killed_by = time.monotonic() + 2.5 + 1.6
        fleet.redis.kill()
        wait_until(lambda: "Redis" in fleet.logs(), "the worker to miss Redis")
        fleet.open_gate()
        wait_until(lambda: time.monotonic() > killed_by, "the timeouts to pass")
        fleet.redis.start()
        assert {ended(run).outcome for run in runs} == {"succeeded"}
        assert [note["pid"] for note in fleet.noted("start", *runs)] == [slot.pid] * len(impls)


def test_idle_processes_get_work_first_and_a_drain_waits_for_every_step(tmp_path):
    with WaitingFleet(tmp_path) as fleet:
        worker, runs = fleet.start_worker(slots=2), []
        for count in range(1, 11):
            runs.append(fleet.client.submit(fleet.one("wait")))
            fleet.wait_for_notes(count, "start", *runs)
        assert len({note["pid"] for note in fleet.noted("start", *runs[:2])}) == 2
        worker.process.send_signal(signal.SIGTERM)
        with pytest.raises(Exception, match="timed out"):
            worker.process.wait(0.5)
        fleet.open_gate()
        assert worker.process.wait(30) == 0
        assert {run.summary().outcome for run in runs} == {"succeeded"}


def test_payments_in_flight_at_a_crash_are_all_found_by_their_probes(tmp_path):
    with WaitingFleet(tmp_path, async_slots=200) as fleet:
        worker, run = fleet.start_worker(), fleet.loop("pay", list(range(200)))
        fleet.wait_for_notes(200, "pay", run)
        worker.slots()[0].kill()
        assert (ended(run).outputs["failed"], len(fleet.noted("pay", run))) == ([], 200)


@pytest.mark.long
def test_killing_a_worker_four_times_under_500_steps_fails_none(tmp_path):
    with WaitingFleet(tmp_path, async_slots=500) as fleet:
        run = fleet.loop("wait", [2.0] * 2000, width=500)
        for _ in range(4):
            worker, before = fleet.start_worker(), len(fleet.noted("start", run))
            fleet.wait_for_notes(before + 30, "start", run)
            worker.kill()
        fleet.start_worker()
        assert run.wait(120).outputs["failed"] == []


@pytest.mark.long
def test_one_step_among_500_that_kills_its_process_is_the_only_one_to_fail(tmp_path):
    with WaitingFleet(tmp_path, async_slots=500) as fleet:
        fleet.start_worker()
        run = fleet.loop("wait", [0.5] * 333 + ["die"] + [0.5] * 166)
        assert run.wait(120).outputs["failed"] == [333]
        starts = Counter(note["operation"] for note in fleet.noted("start", run))
        assert starts.total() < 3 * 500 and starts["each[333]/step"] <= 13
