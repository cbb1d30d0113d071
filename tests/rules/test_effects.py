"""Orders of events that real processes reach only by luck, played out on a virtual clock."""

import pytest

from chordal import Refused, StepError, Workflow
from chordal.authoring.parts import Retry
from chordal.engine.recovery import recover_assignment
from chordal.engine.snapshot import RunSnapshot
from chordal.rules.attempts.calls import Request
from chordal_shared.errors import Failure
from chordal_shared.model.attempt import Contract, Report
from support.stage import Stage, call, end, given_up, open_call

BLIND = Contract(idempotent=False)
SETTLES = Contract(idempotent=False, probe=True, settle=1.0)
FENCES = Contract(idempotent=False, probe=True, fences=True)
WINDOW = Contract(idempotent=False, dedup_window=100.0)
IDEMPOTENT_IN_WINDOW = Contract(dedup_window=100.0, probe=True, settle=1.0)


def test_grounds_that_arise_while_the_probe_runs_do_not_make_its_absent_final():
    silent = given_up(stage := Stage(SETTLES))
    probe = stage.claim()
    stage.bury(silent.slot)
    stage.now += 5
    end(probe, "absent")
    again = stage.claim()
    assert call(again).probing
    end(again, "absent")
    assert not call(stage.claim()).probing


def test_two_sweepers_on_one_lapsed_lease_count_one_loss(monkeypatch):
    silent = (stage := Stage(SETTLES)).claim()
    stage.now += 3
    slow = stage.engine("slow sweeper")
    apply_many = slow.ledger.apply_many

    def overtaken(writes):
        stage.sweeper.recover_leases(trust_silence=True)
        return apply_many(writes)

    monkeypatch.setattr(slow.ledger, "apply_many", overtaken)
    recover_assignment(slow, silent.slot)
    assert [event["worker"] for event in stage.run.trace() if event.get("event") == "lost"] == ["sweeper"]
    assert len(stage.messages) == 1


def test_a_given_up_attempt_that_the_fence_refused_does_not_fail_the_step():
    silent = given_up(stage := Stage(FENCES))
    probe = stage.claim()
    end(silent, "declined")
    end(probe, "absent")
    end(stage.claim(), "returned")
    assert (stage.outcome, stage.codes) == ("succeeded", [])


def test_a_late_receipt_forestalls_an_attempt_that_has_not_been_sent():
    silent = given_up(stage := Stage(BLIND))
    stage.resolve("absent")
    end(silent, "returned")
    assert (stage.claim(), stage.outcome, stage.client.effects()) == (None, "succeeded", [])


def test_a_late_receipt_after_another_attempt_was_sent_is_a_conflict():
    silent = given_up(stage := Stage(BLIND))
    stage.resolve("absent")
    second = stage.claim()
    end(silent, "returned")
    end(second, "returned")
    assert (stage.codes, [effect.status for effect in stage.client.effects()]) == (["CH-4111"], ["conflict"])


def test_a_slow_probe_that_finds_the_next_attempts_work_is_no_conflict():
    given_up(stage := Stage(FENCES))
    slow = given_up(stage)
    end(stage.claim(), "absent")
    end(stage.claim(), "returned")
    end(slow, "committed")
    assert (stage.outcome, stage.codes, stage.client.effects()) == ("succeeded", [], [])


def test_a_resolution_for_an_earlier_attempt_is_refused():
    given_up(stage := Stage(BLIND))
    stage.resolve("absent")
    given_up(stage)
    with pytest.raises(Refused, match="attempt 2, not 1"):
        stage.run.resolve("pay", "committed", reason="looked long ago", attempt=1)


@pytest.mark.parametrize(("delay", "codes"), [(10, []), (200, ["CH-4111"])])
def test_a_second_receipt_is_a_conflict_only_past_the_dedup_window(delay, codes):
    silent = given_up(stage := Stage(WINDOW))
    end(stage.claim(), "returned")
    stage.now += delay
    end(silent, "returned")
    assert stage.codes == codes


def test_an_overdue_attempt_holds_up_a_resend_only_until_it_ends():
    overdue = (stage := Stage(WINDOW, timeout=1)).claim()
    stage.skip_to_next_timer()
    assert (len(stage.client.effects()), list(stage.messages), stage.outcome) == (1, [], "running")
    end(overdue, "raised")
    end(stage.claim(), "returned")
    assert stage.outcome == "succeeded"


@pytest.mark.parametrize("window", [None, 100.0])
def test_an_idempotent_step_with_settle_is_not_sent_again_while_its_request_can_land(window):
    stage = Stage(Contract(True, window, probe=True, settle=60.0), retry=Retry(2, "none"))
    end(stage.claim(), "raised")
    sent_at = stage.now
    while call(assignment := stage.claim()).probing or (window and stage.now < sent_at + window / 2):
        end(assignment, "absent" if call(assignment).probing else "declined")
    assert stage.now >= sent_at + 60


def test_absent_is_never_final_for_an_idempotent_step_that_has_only_a_window():
    stage = Stage(Contract(True, 100.0, probe=True, patience=200.0))
    while stage.outcome == "running":
        end(assignment := stage.claim(), "absent" if call(assignment).probing else "raised")
    assert stage.outcome == "held"


@pytest.mark.parametrize(("settle", "has_new_key"), [(None, False), (1.0, True)])
def test_only_a_proven_absence_gives_a_resume_a_new_key(settle, has_new_key):
    stage = Stage(Contract(probe=True, settle=settle), retry=Retry(2, "none"))
    first = call(assignment := stage.claim()).key_seed
    end(assignment, "raised")
    while assignment := stage.claim():
        end(assignment, "absent" if call(assignment).probing else "declined")
    stage.run.resume()
    assert (call(stage.claim()).key_seed != first) == has_new_key


def test_an_unusable_result_holds_an_idempotent_step_that_declares_settle():
    stage = Stage(Contract(probe=True, settle=1.0))
    answer(stage.claim(), "unusable", code="CH-4003")
    assert stage.outcome == "held"


@pytest.mark.parametrize("marks", [False, True])
def test_a_probe_is_told_whether_the_attempt_was_about_to_commit(marks):
    silent = (stage := Stage(FENCES)).claim()
    if marks:
        silent.about_to_commit(silent.running[0])
    stage.outwait_leases()
    assert call(stage.claim()).reached_commit == marks
    with pytest.raises(StepError, match="stopped short"):
        silent.about_to_commit(silent.running[0])


def retried_loop(backoff):
    flow = Workflow("rounds")
    retry = Retry(2, "fixed", backoff, jitter=False)
    flow.repeat("each", 2, flow.task("pay", "pay"), retry=retry)
    return flow


def test_a_retried_loop_carries_on_the_fences_of_its_keys():
    stage = Stage(Contract(probe=True, fences=True), retried_loop(1))
    end(stage.claim(), "raised")
    barring = call(probe := stage.claim())
    end(probe, "absent")
    again = call(stage.claim())
    assert again.key_seed == barring.key_seed and again.fence > barring.fence


@pytest.mark.parametrize("contract", [Contract(dedup_window=100.0), Contract(probe=True, settle=1.0)])
def test_a_retried_loop_does_not_send_a_committed_effect_again(contract):
    stage = Stage(contract, retried_loop(60))
    end(stage.claim(), "returned")
    end(stage.claim(), "declined")
    assignment = stage.claim()
    assert call(assignment).operation == "each#2[1]/pay"
    end(assignment, "returned")
    assert stage.outcome == "succeeded"


def test_a_retried_loop_does_not_send_an_effect_that_was_given_up():
    stage = Stage(Contract(probe=True, settle=1.0), retried_loop(1))
    given_up(stage)
    stage.resolve("failed", "each[0]/pay")
    assert (stage.claim(), stage.outcome) == (None, "failed")


def test_a_late_receipt_of_a_sub_call_is_given_to_the_callers_next_attempt():
    open_call(silent := (stage := Stage(BLIND, impl="caller")).claim())
    stage.outwait_leases()
    stage.resolve("absent", "pay:call/payment")
    end(silent, "returned")
    again = stage.claim()
    assert again.open_call(again.running, Request("payment", "pay", {}, {})) == {}


def test_a_step_that_fails_after_a_committed_call_is_listed_as_not_undone():
    flow = Workflow("payment")
    flow.task("pay", "caller").undone_by(flow.task("refund", "plain"))
    open_call(assignment := (stage := Stage(BLIND, flow)).claim())
    end(assignment, "returned")
    end(assignment, "declined")
    assert "CH-4104" in stage.codes


def test_a_sender_that_reports_while_its_calls_are_unsettled_counts_as_over():
    open_call(silent := (stage := Stage(SETTLES)).claim())
    stage.outwait_leases()
    probe = stage.claim()
    caller = silent.running.pop(0)
    silent.commit_and_claim([(caller, Report("raised", failure=Failure("CH-4002", "no answer")))])
    end(probe, "committed")
    assert [(effect.operation, effect.senders) for effect in stage.client.effects()] == [("pay", ())]


def test_after_a_restore_an_attempts_word_that_it_did_nothing_settles_nothing():
    assignment = (stage := Stage(FENCES)).claim()
    stage.restore()
    end(assignment, "declined")  # A later attempt, which the ledger has forgotten, may have fenced it off.
    end(stage.claim(), "committed")
    assert stage.outcome == "succeeded"


@pytest.mark.parametrize("attested", [False, True])
def test_until_a_restore_is_attested_a_chosen_run_id_may_be_one_that_was_forgotten(attested):
    flow = Workflow("payment")
    flow.task("pay", "pay")
    end((stage := Stage(FENCES, flow)).claim(), "returned")
    stage.restore()
    if attested:
        stage.bury("restore-1")
    stage.submit(stage.client.documents.prepare(flow), "payday")
    assert call(stage.claim()).probing != attested


def answer(assignment, ending, code="CH-4009", retry_after=None):
    failure = Failure(code, "the remote answered", "transient", retry_after=retry_after)
    assignment.commit_and_claim([(assignment.running.pop(), Report(ending, failure=failure))])


@pytest.mark.parametrize("ending", ["raised", "declined"])
def test_a_resend_waits_as_long_as_the_remote_asked(ending):
    stage = Stage(WINDOW)
    end(stage.claim(), "raised")
    answer(stage.claim(), ending, retry_after=20)
    asked_at = stage.now
    end(stage.claim(), "returned")
    assert (stage.outcome, round(stage.now - asked_at)) == ("succeeded", 20)


def test_a_run_is_held_if_the_remote_asks_for_longer_than_the_window_allows():
    stage = Stage(WINDOW)
    answer(stage.claim(), "raised", retry_after=60)
    assert (stage.claim(), stage.outcome) == (None, "held")


@pytest.mark.parametrize("contract", [WINDOW, SETTLES, IDEMPOTENT_IN_WINDOW])
@pytest.mark.parametrize("late", [False, True])
def test_a_key_that_the_remote_knows_for_another_request_is_neither_resent_nor_looked_up(contract, late):
    stage = Stage(contract)
    assignment = stage.claim()
    if late:
        stage.outwait_leases()
    answer(assignment, "raised", code="CH-4252")
    assert (stage.claim(), stage.outcome, stage.codes) == (None, "held", ["CH-4252"])
    assert [effect.verdicts for effect in stage.client.effects()] == [("conflicting",)]


def test_an_earlier_senders_end_does_not_resend_a_conflicting_key():
    stage = Stage(WINDOW)
    frozen = stage.claim()
    stage.outwait_leases()
    answer(stage.claim(), "raised", code="CH-4252")
    end(frozen, "raised")
    assert (stage.claim(), stage.outcome) == (None, "held")


def test_a_late_receipt_within_the_window_is_a_conflict_if_the_step_has_failed():
    stage = Stage(WINDOW)
    frozen = stage.claim()
    stage.outwait_leases()
    stage.resolve("failed")
    end(frozen, "returned")
    assert [effect.status for effect in stage.client.effects()] == ["conflict"]


def test_a_cancelled_loops_body_is_cancelled_and_the_iteration_that_took_effect_is_named():
    flow = Workflow("payments")
    flow.repeat("each", 3, flow.task("pay", "pay"))
    stage = Stage(BLIND, flow)
    end(stage.claim(), "returned")
    stage.run.cancel()
    status = stage.run.status()
    assert status.nodes == {"each": "CANCELLED", "pay": "CANCELLED"}
    assert status.cancellation.committed == ["each[0]/pay"]


@pytest.mark.parametrize(("resolution", "conflicts"), [("failed", ["conflict"]), ("committed", [])])
def test_a_late_receipt_within_the_window_is_kept_after_sealing_unless_it_is_on_record(resolution, conflicts):
    frozen = given_up(stage := Stage(WINDOW))
    stage.resolve(resolution)
    stage.ledger.connection.call("UNLINK", stage.ledger.keys.run("run"))  # As sealing does.
    end(frozen, "returned")
    assert [effect.status for effect in stage.client.effects()] == conflicts


def test_a_run_that_stops_after_a_restore_does_not_say_that_all_was_undone():
    flow = Workflow("payment")
    flow.task("pay", "pay", after=flow.task("first", "plain").undone_by(flow.task("undo", "plain")))
    end((stage := Stage(FENCES, flow)).claim(), "returned")
    stage.restore()
    stage.run.cancel(compensate=True)
    end(stage.claim(), "returned")
    assert (stage.outcome, stage.codes) == ("failed", ["CH-4116"])


def test_settle_starts_again_when_a_new_primary_s_clock_may_be_ahead(monkeypatch):
    stage = Stage(Contract(probe=True, settle=60.0, patience=300.0), retry=Retry(2, "none"))
    end(stage.claim(), "raised")
    stage.now = promoted = stage.now + 3600
    monkeypatch.setattr(RunSnapshot, "clock_began", lambda _: promoted)
    while call(assignment := stage.claim()).probing:
        assert stage.outcome == "running"
        end(assignment, "absent")
    assert stage.now >= promoted + 60
