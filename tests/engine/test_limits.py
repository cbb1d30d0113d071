import time

import pytest

from chordal import Workflow
from chordal.authoring.builder import Expr, Limit, Retry
from support.operating import OperatedFleet, loop, most_at_once, most_within, single, succeeded
from support.servers import wait_until

ONE = [Limit("one", concurrency=1)]


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    with OperatedFleet(tmp_path_factory.mktemp("limits")) as fleet:
        fleet.start_workers(2, slots=3)
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    yield shared_fleet
    shared_fleet.wait_until_no_limit_is_remembered()


@pytest.mark.long
def test_five_at_once_and_fifty_a_second_hold_across_four_workers_with_kills(tmp_path):
    limits = [Limit("bank", concurrency=5, rate=50)]
    with OperatedFleet(tmp_path, max_losses=10) as fleet:
        workers = fleet.start_workers(4, slots=3)
        runs = [fleet.client.submit(loop(100, seconds=seconds, limits=limits)) for seconds in (0.01, 0.08)]
        killed = {}
        for progress in (30, 90):
            wait_until(lambda: len(fleet.records("start")) > progress, "progress", timeout=60)  # noqa: B023
            latest = [e["worker"] for e in fleet.records("start") if e["worker"] not in killed][-1]
            next(worker for worker in workers if worker.process.pid == latest).signal_group(9)
            killed[latest] = time.time()
            workers.append(fleet.start_worker(3, wait=False))
        succeeded(*runs)
        starts, ends = fleet.records("start"), fleet.records("end")
        fleet.wait_until_no_limit_is_remembered()

    def attempt(entry):
        return entry["run"], entry["iteration"], entry["attempt"]

    ended = set(map(attempt, ends))
    cut_short = [{"at": killed[e["worker"]]} for e in starts if attempt(e) not in ended]
    assert len({each[:2] for each in ended}) == 200
    assert 2 <= most_at_once(starts, ends + cut_short) <= 5
    assert most_within(starts, 1.0) <= 50


def test_a_rate_is_reached_and_not_passed(fleet):
    run = fleet.client.submit(loop(25, limits=[Limit("rate", rate=10, per=1)]))
    succeeded(run)
    assert most_within(fleet.records("start", run), 1.0) == 10


def test_a_long_step_counts_against_a_rate_only_when_it_starts(fleet):
    run = fleet.client.submit(loop(3, "ops.gate", limits=[Limit("rate", rate=1, per=0.2)]))
    fleet.wait_for_starts(run, 3)
    fleet.open_gate(run)
    succeeded(run)
    assert most_within(fleet.records("start", run), 0.2) == 1


def test_each_account_has_one_payment_at_a_time_within_the_bank_s_limit(fleet):
    flow = Workflow("pay")
    limits = [Limit("bank", concurrency=3), Limit("account", concurrency=1, key="item")]
    pay = flow.task(
        "pay", "ops.work", inputs={"key": Expr("item")}, config={"seconds": "0.05"}, limits=limits
    )
    flow.for_each("each", list("aaaabcdb" * 2), pay, max_iterations=16, max_concurrency=16)
    runs = [fleet.client.submit(flow) for _ in range(2)]
    succeeded(*runs)
    starts, ends = ([e for run in runs for e in fleet.records(what, run)] for what in ("start", "end"))
    assert 2 <= most_at_once(starts, ends) <= 3
    for key in "abcd":
        assert most_at_once(*([e for e in each if e["key"] == key] for each in (starts, ends))) == 1


def test_waiters_hold_no_slot_and_add_nothing_to_the_load(fleet):
    run = fleet.client.submit(loop(30, "ops.gate", limits=ONE))
    fleet.wait_for_starts(run)
    succeeded(fleet.client.submit(single()))
    wait_until(lambda: fleet.load() == 1, "only the running step to count")
    fleet.open_gate(run)
    succeeded(run)
    assert [entry["iteration"] for entry in fleet.records("start", run)] == list(range(30))


def test_retry_after_holds_back_all_who_share_the_rate(fleet):
    limits = [Limit("polite", concurrency=1, rate=100)]
    run = fleet.client.submit(loop(4, "ops.throttled", limits=limits, retry=Retry(2, "none")))
    succeeded(run)
    refused, following, *_ = fleet.records("start", run)
    assert following["at"] - refused["at"] >= 1.0


def test_a_cancelled_step_keeps_its_permit_until_it_has_stopped(fleet):
    holder = fleet.client.submit(loop(200, "ops.gate", limits=ONE))
    fleet.wait_for_starts(holder)
    waiter = fleet.client.submit(single(limits=ONE))
    holder.cancel()
    succeeded(waiter)
    (stopped,) = fleet.records("end", holder)
    assert stopped["at"] <= fleet.records("start", waiter)[0]["at"]


def test_a_held_effect_and_a_question_give_their_permits_back(fleet):
    held = fleet.client.submit(single("ops.doubtful", limits=ONE))
    assert held.wait(timeout=30).outcome == "held"
    flow = Workflow("ask")
    flow.human("review", "ops.work", limits=ONE)
    fleet.wait_for_starts(fleet.client.submit(flow))
    succeeded(fleet.client.submit(single(limits=ONE)))


def test_a_held_step_keeps_its_permit_while_its_attempt_is_still_running(fleet):
    held = fleet.client.submit(single("ops.overdue", limits=ONE, timeout=0.3))
    assert held.wait(timeout=30).outcome == "held"
    waiter = fleet.client.submit(single(limits=ONE))
    with pytest.raises(TimeoutError):
        waiter.wait(timeout=0.7)
    fleet.open_gate(held)
    succeeded(waiter)


def test_a_paused_run_does_not_keep_others_waiting(fleet):
    paused = fleet.client.submit(loop(20, "ops.gate", limits=ONE))
    fleet.wait_for_starts(paused)
    paused.pause()
    fleet.open_gate(paused)
    succeeded(fleet.client.submit(single(limits=ONE)))
    assert len(fleet.records("start", paused)) == 1
    paused.resume()
    succeeded(paused)
    assert most_at_once(fleet.records("start", paused), fleet.records("end", paused)) == 1


def test_a_resend_counts_against_the_rate(fleet):
    run = fleet.client.submit(single("ops.resent", limits=[Limit("sends", concurrency=1, rate=1)]))
    succeeded(run)
    first, second = fleet.records("start", run)
    assert second["at"] - first["at"] >= 1.0


def test_a_permit_that_no_worker_comes_for_is_passed_on(fleet):
    stranded = fleet.client.submit(single(limits=ONE, queue="unserved"))
    holder = fleet.client.submit(single("ops.gate", limits=ONE))
    fleet.wait_for_starts(holder)
    fleet.start_worker(queues=["unserved"])
    wait_until(lambda: fleet.load("unserved") == 0, "the step to be claimed")
    assert not fleet.records("start", stranded)
    fleet.open_gate(holder)
    succeeded(holder, stranded)


def test_a_key_that_cannot_be_evaluated_fails_its_step(fleet):
    flow = Workflow("bad")
    limits = [Limit("account", concurrency=1, key="item + 1")]
    flow.for_each("each", ["text"], flow.task("pay", "ops.work", limits=limits), max_iterations=1)
    status = fleet.client.submit(flow).wait(timeout=30)
    assert (status.outcome, status.errors[0]["node"]) == ("failed", "pay")


def test_a_step_whose_call_is_held_gives_its_permit_back_and_takes_one_to_go_on(fleet):
    held = fleet.client.submit(single("ops.calling", limits=ONE))
    assert held.wait(timeout=30).outcome == "held"
    holder = fleet.client.submit(single("ops.gate", limits=ONE))
    fleet.wait_for_starts(holder)
    held.resolve("only", "committed", reason="seen")
    wait_until(lambda: any("limit" in reason for reason in held.waiting_for()), "the step to wait its turn")
    fleet.open_gate(holder)
    succeeded(holder, held)
