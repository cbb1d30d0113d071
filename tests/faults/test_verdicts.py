import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from chordal import Refused, Workflow
from support.faults import ended, events, verdicts
from support.servers import wait_until


@pytest.mark.parametrize("fault", ["die", "raise"])
def test_committed_succeeds_with_the_probes_outputs_and_is_not_sent_again(shared, fault):
    run = shared.pay("patient", after=fault)
    assert ended(run).outputs == {"receipt": shared.bank.payments[-1]["receipt"]}
    assert (verdicts(run), shared.bank.paid(run)) == (["committed"], ["pay"])


def test_a_lost_step_runs_again_under_its_key_only_when_the_time_to_settle_has_passed(shared):
    run = shared.pay("patient", before="die")
    assert (ended(run).outcome, shared.bank.paid(run)) == ("succeeded", ["pay"])
    first, second = shared.bank.asked(run, "start")
    assert first["key"] == second["key"] and first["fence"] < second["fence"]
    assert shared.bank.asked(run, "find")[-1]["sent"] >= first["received"] + shared.bank.settle
    assert verdicts(run)[-1] == "absent final"


def test_a_step_that_raised_and_is_finally_absent_keeps_its_failure(shared):
    status = ended(run := shared.pay("patient", before="raise"))
    assert (status.outcome, shared.bank.paid(run), verdicts(run)[-1]) == ("failed", [], "absent final")
    assert "no answer" in status.errors[0]["message"]


def test_a_step_error_needs_no_probe(shared):
    assert (ended(run := shared.pay("patient", before="decline")).outcome, verdicts(run)) == ("failed", [])


def test_conflicting_holds_the_run_at_once(shared):
    run = shared.pay("patient", after="gate")
    shared.bank.verdicts[run.id].append("conflicting")
    os.kill(*shared.at_gate(run), signal.SIGKILL)
    assert (run.wait(30).outcome, verdicts(run)) == ("held", ["conflicting"])
    run.resolve("pay", "failed", reason="not ours")
    assert (ended(run).outcome, shared.bank.paid(run)) == ("failed", ["pay"])


def test_a_probe_that_cannot_tell_fails_or_dies_is_asked_again_even_once_the_run_is_held(shared):
    run = shared.pay("settled", after="gate")
    script = shared.bank.verdicts[run.id]
    script.extend(["raises a KeyError", "die", *["indeterminate"] * 50])
    os.kill(*shared.at_gate(run), signal.SIGKILL)
    assert run.wait(30).outcome == "held"
    script.clear()
    assert (ended(run).outcome, shared.bank.paid(run)) == ("succeeded", ["pay"])
    assert set(verdicts(run)) == {"indeterminate", "committed"}


@pytest.mark.parametrize(("impl", "asked"), [("blind", set()), ("groundless", {"absent"})])
def test_without_grounds_only_a_person_can_call_an_effect_absent(shared, impl, asked):
    run = shared.pay(impl, before="die")
    assert (run.wait(30).outcome, set(verdicts(run)), shared.bank.paid(run)) == ("held", asked, [])
    run.resolve("pay", "absent", reason="not in the books")
    assert (ended(run).outcome, shared.bank.paid(run)) == ("succeeded", ["pay"])


@pytest.mark.parametrize("faults", [{"after": "die"}, {"after": "raise"}, {"before": "die"}])
def test_within_a_dedup_window_the_request_is_sent_again(shared, faults):
    run = shared.pay("windowed", **faults)
    assert (ended(run).outcome, shared.bank.paid(run)) == ("succeeded", ["pay"])
    assert len(shared.bank.asked(run, "start")) == 2


def test_resends_are_few_and_then_the_run_is_held(shared):
    run = shared.pay("windowed", after="raise", always=True)
    assert (run.wait(30).outcome, len(shared.bank.asked(run, "pay"))) == ("held", 4)


def test_past_half_its_window_even_an_idempotent_step_is_not_sent_again(shared):
    run = shared.pay("brief window", after="gate")
    (slot,), ledger = shared.at_gate(run), shared.client.engine.ledger
    half_gone = ledger.now() + 0.5
    wait_until(lambda: ledger.now() > half_gone)
    os.kill(slot, signal.SIGKILL)
    assert (run.wait(30).outcome, len(shared.bank.asked(run, "pay"))) == ("held", 1)


def test_a_non_idempotent_step_is_not_interrupted_by_its_timeout_and_its_receipt_counts(shared):
    run = shared.pay("settled", {"timeout": 0.2}, before="gate")
    assert (run.wait(30).outcome, set(verdicts(run))) == ("held", {"absent"})
    with pytest.raises(Refused, match="is alive"):
        run.resolve("pay", "absent", reason="not in the books")
    shared.bank.open_gate(run)
    assert (ended(run).outcome, shared.bank.paid(run)) == ("succeeded", ["pay"])


def test_a_step_that_timed_out_died_and_is_finally_absent_fails_by_its_timeout(shared):
    run = shared.pay("patient", {"timeout": 0.2}, before="gate")
    wait_until(lambda: verdicts(run), "a verdict")
    os.kill(*shared.at_gate(run), signal.SIGKILL)
    assert ([error["code"] for error in ended(run).errors], shared.bank.paid(run)) == (["HX-4108"], [])


@pytest.mark.parametrize("fault", ["gate", "gate with the GIL"])
def test_an_idempotent_step_is_stopped_by_its_timeout(shared, fault):
    run = shared.pay("plain", {"timeout": 0.2}, before=fault)
    assert [error["code"] for error in ended(run).errors] == ["HX-4108"]
    wait_until(lambda: not shared.call("ZCARD", shared.keys.leases), "the slot to be free")


@pytest.mark.parametrize("result", ["too large", "not storable"])
def test_an_effect_whose_result_cannot_be_kept_is_not_repeated(shared, result):
    run = shared.pay("settled", result=result)
    assert run.wait(30).outcome == "held"
    with pytest.raises(Refused, match="its effect exists"):
        run.resolve("pay", "absent", reason="try again")
    run.resolve("pay", "committed", {"receipt": "by hand"}, reason="in the books")
    assert (ended(run).outputs, shared.bank.paid(run)) == ({"receipt": "by hand"}, ["pay"])


def test_of_several_people_who_resolve_at_once_one_is_heard(shared):
    run = shared.pay("blind", after="raise")
    assert run.wait(30).outcome == "held"

    def resolve(number):
        with suppress(Refused):
            run.resolve("pay", "committed", {"receipt": str(number)}, reason="in the books")
            return str(number)

    with ThreadPoolExecutor(6) as pool:
        (heard,) = filter(None, pool.map(resolve, range(6)))
    assert (ended(run).outputs, len(events(run, "resolution"))) == ({"receipt": heard}, 1)


def test_a_probe_that_a_person_overtook_changes_nothing(shared):
    flow = Workflow("race")
    config = {"after": "raise", "gated_probe": True}
    flow.wait("linger", event="go", after=flow.task("pay", "patient", outputs=["receipt"], config=config))
    run = shared.client.submit(flow)
    shared.at_gate(run)
    run.resolve("pay", "committed", {"receipt": "by hand"}, reason="in the books")
    shared.bank.open_gate(run)
    wait_until(lambda: events(run, "late"), "the probe's report")
    run.signal("go")
    assert (ended(run).errors, verdicts(run), len(events(run, "settled"))) == ([], [], 1)


@pytest.mark.parametrize(
    ("when", "state", "paid"), [("after", "SUCCEEDED", ["pay"]), ("before", "CANCELLED", [])]
)
def test_cancellation_waits_until_an_unknown_effect_is_settled(shared, when, state, paid):
    run = shared.pay("patient", **{when: "die", "gated_probe": True})
    shared.at_gate(run)
    run.cancel()
    assert (run.status().outcome, run.status().nodes["pay"]) == ("running", "RUNNING")
    shared.bank.open_gate(run)
    status = ended(run)
    assert (status.outcome, status.nodes["pay"], shared.bank.paid(run)) == ("cancelled", state, paid)


def test_a_siblings_failure_waits_for_an_unknown_effect_and_then_undoes_it(shared):
    flow = Workflow("siblings")
    flow.task("pay", "blind", config={"after": "raise"}).undone_by(flow.task("refund", "blind"))
    flow.task("sibling", "plain", config={"before": "decline"}, after=flow.wait("later", event="go"))
    run = shared.client.submit(flow)
    wait_until(lambda: events(run, "held"), "the hold")
    run.signal("go")
    status = run.wait(30)
    assert (status.outcome, status.nodes["sibling"], shared.bank.paid(run)) == ("held", "FAILED", ["pay"])
    run.resolve("pay", "committed", reason="in the books")
    assert (ended(run).outcome, shared.bank.paid(run)) == ("compensated", ["pay", "pay:undo/refund"])


@pytest.mark.parametrize(
    "faults", [{"between": "die"}, {"before": "die"}, {"after": "die"}, {"after": "raise"}], ids=str
)
def test_a_step_that_crashes_among_its_calls_repeats_none_of_them(shared, faults):
    run = shared.pay("caller", **faults)
    assert ended(run).outputs == {"receipt": shared.bank.payments[-1]["receipt"]}
    assert shared.bank.paid(run) == ["pay:call/first", "pay:call/second"]
