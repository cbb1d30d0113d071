"""A step that is not idempotent is tried again only after an attempt that provably did nothing."""

import pytest

from chordal import Refused, Retry, Workflow
from chordal.language.findings import InvalidDocument
from chordal.language.planning.planner import plan_document
from chordal.testing.simulation import Fail, Ok, simulate
from chordal_shared.errors import Failure
from chordal_shared.model.attempt import Contract, Report
from chordal_shared.steps.retries import LASTING_ERRORS
from support.stage import Stage, call, end, given_up

BLIND = Contract(idempotent=False)
FENCES = Contract(idempotent=False, probe=True, fences=True)
NO_GROUNDS = Contract(idempotent=False, probe=True, patience=1.0)
WINDOW = Contract(idempotent=False, dedup_window=100.0)
THRICE = Retry(3, "none")


def payment(**options):
    flow = Workflow("payment")
    flow.task("pay", "pay", idempotent=False, **options)
    return flow


def test_a_declined_attempt_is_retried_under_its_key_until_the_attempts_run_out():
    stage, seeds = Stage(BLIND, safe_retry=THRICE), []
    while attempt := stage.claim():
        seeds.append(call(attempt).key_seed)
        end(attempt, "declined")
    assert (len(seeds), len(set(seeds)), stage.outcome) == (3, 1, "failed")


@pytest.mark.parametrize("ending", ["raised", "unusable", "interrupted"])
def test_any_other_ending_is_held(ending):
    stage = Stage(BLIND, safe_retry=THRICE)
    failure = Failure("CH-4002", "who knows", "transient")
    (attempt := stage.claim()).commit_and_claim([(attempt.running.pop(), Report(ending, failure=failure))])
    assert (stage.claim(), stage.outcome) == (None, "held")


def test_only_a_final_absent_leads_to_a_retry():
    end((stage := Stage(FENCES, safe_retry=THRICE)).claim(), "raised")
    end(stage.claim(), "absent")
    assert not call(stage.claim()).probing
    end((stage := Stage(NO_GROUNDS, safe_retry=THRICE)).claim(), "raised")
    for _ in range(8):
        probe = stage.claim()
        assert call(probe).probing
        end(probe, "absent")
    assert stage.outcome == "held"


def test_a_declined_resend_says_nothing_of_the_attempt_before():
    given_up(stage := Stage(WINDOW, safe_retry=Retry(20, "none")))
    resends = 0
    while attempt := stage.claim():
        end(attempt, "declined")
        resends += 1
    assert (resends, stage.outcome) == (3, "held")


def test_the_dedup_window_runs_from_a_request_that_was_turned_down():
    end((stage := Stage(WINDOW, safe_retry=Retry(3, "fixed", 60, jitter=False))).claim(), "declined")
    end(stage.claim(), "raised")
    assert (stage.claim(), stage.outcome) == (None, "held")


def test_a_restore_during_the_backoff_puts_the_effect_in_doubt():
    end((stage := Stage(BLIND, safe_retry=Retry(3, "fixed", 5))).claim(), "declined")
    stage.restore()
    assert (stage.claim(), stage.outcome) == (None, "held")


@pytest.mark.parametrize(("kind", "outcome"), [("rate_limit", "succeeded"), ("not_found", "failed")])
def test_an_error_class_can_be_excepted(kind, outcome):
    flow = payment(safe_retry=Retry(3, except_on=LASTING_ERRORS))
    assert simulate(flow, {"pay": [Fail(kind), Ok()]}).outcome == outcome


def test_it_waits_for_as_long_as_the_remote_asks():
    stage = Stage(BLIND, safe_retry=THRICE)
    began, failure = stage.now, Failure("CH-4001", "429", "rate_limit", retry_after=30)
    (attempt := stage.claim()).commit_and_claim(
        [(attempt.running.pop(), Report("declined", failure=failure))]
    )
    assert stage.claim() and stage.now - began >= 29.99


def test_it_does_not_make_a_retried_loop_safe():
    flow = Workflow("payments")
    flow.repeat("each", 2, flow.task("pay", "pay", safe_retry=THRICE), retry=THRICE)
    stage = Stage(BLIND, flow)
    assert (stage.claim(), stage.codes[0]) == (None, "HX-3301")


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(InvalidDocument, match=r"HX-3301.*safe_retry"):
        plan_document(payment(retry=3).to_bytes())
    with pytest.raises(InvalidDocument, match="CH-2135"):
        plan_document(payment(safe_retry=Retry(3, on=["a"], except_on=["a"])).to_bytes())
    with pytest.raises(Refused, match="safe_retry"):
        payment(retry=Retry(3, except_on=["a"]))
