import random
from decimal import Decimal

import pytest

from chordal import Context, Limit, Refused, Retry, StepError, Workflow
from chordal.rules.limits import budgets
from chordal.testing.simulation import Fail, Ok, Simulation


def shopping(count, width=1, **options):
    flow = Workflow("shopping")
    flow.repeat("each", count, flow.task("buy", "any.step", **options), max_concurrency=width)
    return flow


def test_a_spent_budget_pauses_the_run_until_it_is_raised():
    simulation = Simulation(shopping(10), {"buy": Ok(charges=0.1)}, budget="0.3")
    run = simulation.run
    assert (simulation.finish().outcome, len(simulation.attempts)) == ("paused", 3)
    assert run.status().spent == run.status().budget == {"cost": Decimal("0.3")}
    assert run.waiting_for()[0].startswith("a larger budget, as it has spent 0.3 of its budget of 0.3")
    with pytest.raises(Refused, match="chordal budget simulation AMOUNT"):
        run.resume()
    run.set_budget("0.2")
    assert simulation.finish().outcome == "paused"
    run.set_budget("0.55")
    assert (simulation.finish().outcome, len(simulation.attempts)) == ("paused", 6)
    run.set_budget(None)
    assert (simulation.finish().outcome, run.status().to_json()["spent"]) == ("succeeded", {"cost": "1"})


def test_only_the_steps_in_flight_overshoot():
    simulation = Simulation(
        shopping(40, 4), {"buy": Ok(charges={"tokens": 10}, after=1)}, budget={"tokens": 45}
    )
    assert simulation.finish().outcome == "paused"
    assert 50 <= simulation.run.status().spent["tokens"] <= 50 + 3 * 10


def test_a_failed_attempt_is_charged_and_its_retry_waits():
    def buy(ctx):
        ctx.charge(5)
        raise StepError("no")

    simulation = Simulation(shopping(1, retry=Retry(9, "none")), {"buy": buy}, budget=10)
    assert (simulation.finish().outcome, len(simulation.attempts)) == ("paused", 2)


def test_a_larger_budget_does_not_undo_a_person_s_pause():
    simulation = Simulation(shopping(3), {"buy": Ok(charges=1)}, budget=1)
    simulation.finish()
    simulation.run.pause()
    simulation.run.set_budget(100)
    assert simulation.finish().outcome == "paused"
    simulation.run.resume()
    assert simulation.finish().outcome == "succeeded"


def test_a_cancelled_run_is_undone_whatever_that_costs():
    flow = shopping(5)
    flow.edge("buy", flow.task("refund", "any.step"), "compensation")
    simulation = Simulation(flow, {"buy": Ok(charges=1), "refund": Ok(charges=1)}, budget=2)
    simulation.finish()
    simulation.run.cancel(compensate=True)
    assert (simulation.finish().outcome, simulation.run.status().spent) == ("cancelled", {"cost": 4})


def charge_and_fail(ctx):
    ctx.charge(5)
    raise StepError("no")


def failing_when_spent(answers):
    flow = Workflow("booking")
    book = flow.task("book", "any.step")
    flow.edge(book, flow.task("refund", "any.step"), "compensation")
    flow.task("buy", "any.step", after=book)
    flow.task("check", "any.step", after=book)
    return Simulation(flow, answers, budget=3)


FAILS_LATER = {"buy": Ok(charges=5, after=1), "check": Fail(after=4)}


@pytest.mark.parametrize("answers", [{"buy": charge_and_fail}, FAILS_LATER])
def test_a_run_that_fails_with_its_budget_spent_is_undone(answers):
    assert failing_when_spent(answers).finish().outcome == "compensated"


def test_a_failure_does_not_undo_a_person_s_pause():
    simulation = failing_when_spent(FAILS_LATER)
    simulation.advance(2)
    simulation.run.pause()
    assert simulation.finish().outcome == "paused"
    assert simulation.run.waiting_for()[0].startswith("someone to resume it")
    simulation.run.resume()
    assert simulation.finish().outcome == "compensated"


def test_a_resume_carries_on_with_the_budget_and_what_was_spent():
    simulation = Simulation(shopping(5), {"buy": Ok(charges=1)}, budget=2)
    simulation.finish()
    simulation.run.cancel()
    status = simulation.run.resume().status()
    assert (status.outcome, status.budget, status.spent) == ("paused", {"cost": 2}, {"cost": 2})


@pytest.mark.parametrize("seed", range(3))
def test_writers_that_know_nothing_of_each_other_add_exactly_and_pause_at_the_budget(seed):
    chance = random.Random(seed)
    charges = [Decimal(chance.randrange(10**22)).scaleb(-12) for _ in range(20)]
    simulation = Simulation(shopping(1), budget=sum(charges[:15]))
    engine, run = simulation._engine, simulation.run
    writers = [engine.new_snapshot(run.id) for _ in range(4)]
    for made, amount in enumerate(charges, 1):
        engine.transact(chance.choice(writers), lambda tx, _: budgets.charge(tx, "each", 1, {"cost": amount}))  # noqa: B023
        status = run.status()
        assert (status.spent["cost"], status.outcome == "paused") == (sum(charges[:made]), made >= 15)


@pytest.mark.parametrize("amount", [-1, float("nan"), "lots", True, None, 1e13, "1e999999999"])
def test_what_is_no_amount_is_refused(amount):
    with pytest.raises(ValueError, match="an amount is a number"):
        Context().charge(amount)
    with pytest.raises(Refused, match="budget"):
        Simulation(shopping(1), budget={"cost": amount})


def starts(weight, answer):
    limit = Limit("model", rate=1000, per=60, weight=weight)
    simulation = Simulation(shopping(12, 12, limits=[limit]), {"buy": answer})
    assert simulation.finish().outcome == "succeeded"
    return [int(attempt.at // 60) for attempt in simulation.attempts]


@pytest.mark.parametrize("seconds", [0.1, 2])
def test_an_estimate_is_corrected_by_what_the_step_charges(seconds):
    assert starts(250, Ok(after=seconds)) == [0] * 4 + [1] * 4 + [2] * 4
    assert starts(250, Ok(after=seconds, charges={"tokens": 50})) == [0] * 12
    assert starts(500, Ok(after=seconds, charges={"tokens": 2000}))[:5] == [0, 0, 1, 1, 2]
    assert starts(250, Ok(after=seconds, charges=50)) == [0] * 4 + [1] * 4 + [2] * 4


def test_a_heavy_step_is_not_passed_over_by_light_ones():
    assert starts("(index % 2) * 800 + 100", Ok())[:6] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("weight", ["index + 1001", "'many'", "index - 1"])
def test_a_weight_that_can_never_fit_fails_its_step(weight):
    result = Simulation(shopping(1, limits=[Limit("model", rate=1000, weight=weight)])).finish()
    assert result.errors[0]["code"] == "CH-4342"


def test_a_simulated_retry_after_holds_back_all_who_share_the_rate():
    flow = shopping(2, limits=[Limit("api", rate=100)], idempotent=False, safe_retry=Retry(2, "none"))
    assert Simulation(flow, {"buy": [Fail("rate_limit", retry_after=7), Ok()]}).finish().seconds >= 14
