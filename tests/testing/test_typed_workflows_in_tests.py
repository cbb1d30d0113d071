"""Simulation and the crash kit on typed workflows, and an agent that is killed at every point."""

from dataclasses import dataclass
from decimal import Decimal
from itertools import count

import pytest

from chordal import Absent, Committed, Context, Item, approval, step, workflow
from chordal.testing import Fail, Ok, crash_test, simulate
from chordal.testing.simulation.answers import BadScenario
from support.typed import Stage

paid = []


@dataclass
class Debt:
    seller: str
    amount: Decimal


@step
def owed(day: int) -> list[Debt]:
    raise NotImplementedError


@step(idempotent=False, retry=2)
def pay(ctx: Context, debt: Debt) -> Decimal:
    paid.append(ctx.idempotency_key)
    return debt.amount


@pay.probe(settle=1)
def find(ctx: Context, debt: Debt):
    return Committed(debt.amount) if ctx.idempotency_key in paid else Absent()


@step
def total(results: list[Item[Debt, Decimal]]) -> Decimal:
    return sum(item.value for item in results if item.value)


@workflow
def with_fee(debt: Debt) -> Decimal:
    return pay(debt) * Decimal("1.1")


@workflow
def payouts(day: int) -> Decimal:
    debts = owed(day)
    approval("Pay?", debts)
    return total(with_fee.try_map(debts, key="seller"))


DEBTS = [Debt("ann", Decimal(1)), Debt("bo", Decimal(2))]


def test_with_no_scenario_values_of_the_right_types_are_made_up():
    paid.clear()
    assert simulate(payouts).result() == Decimal(1)
    assert (simulate(payouts, {total: total}).result(), paid) == (Decimal("2.2"), [])


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (lambda debt: debt.amount, "3.3"),
        (lambda ctx, d: d.amount * ctx.attempt, "3.3"),
        (Decimal(5), "11.0"),
        ([Fail("rate_limit"), Ok(Decimal(2), after=60)], "4.4"),
        (Fail("not_found"), "0"),
    ],
)
def test_a_step_is_replaced_by_a_function_or_a_value(script, expected):
    for target in (pay, "pay"):
        assert simulate(
            payouts, {owed: DEBTS, target: script, "total": total}, {"day": 1}
        ).result() == Decimal(expected)


def test_a_script_of_the_wrong_type_is_refused():
    with pytest.raises(BadScenario, match="'owed'"):
        simulate(payouts, {owed: lambda day: "nothing"})


def test_the_crash_kit_crashes_every_step_of_a_workflow():
    report = crash_test(payouts, {"day": 1}, count=lambda: len(paid), replace={owed: lambda day: DEBTS[:1]})
    assert (report.problems, report.held, {finding.effects for finding in report.findings}) == ({}, [], {1})
    assert {finding.outputs["result"] for finding in report.findings} == {"1.1"}
    assert len(report.findings) == 11


def test_the_crash_kit_finds_an_effect_that_a_workflow_repeats():
    @step
    def careless() -> None:
        paid.append("again")

    assert set(crash_test(workflow(lambda: careless()), count=lambda: len(paid)).problems.values()) == {
        "repeated"
    }
    assert crash_test(pay, {"debt": DEBTS[0]}, count=lambda: len(paid)).problems == {}


asked = []


@step
def ask_model(history: list[Decimal]) -> Debt | None:
    asked.append(len(history))
    return Debt("ann", Decimal(len(asked))) if len(history) < 2 else None


@step
def agent(ctx: Context) -> list[Decimal]:
    history = []
    while (debt := ctx.call(ask_model, history)) is not None:
        history.append(ctx.call(pay, debt))
    return history


@pytest.mark.long
def test_an_agent_killed_at_each_point_repeats_no_finished_call_and_no_tool():
    for point in count():
        for log in (paid, asked):
            log.clear()
        stage, moments = Stage(ask_model, pay), count()
        stage.serve(agent)
        run, slot = stage.client.submit(agent), stage.slot()
        assert slot.claim()
        slot.perform(lambda: next(moments) >= point)  # noqa: B023
        seen, recorded = len(asked), {e["operation"] for e in run.trace() if e.get("to") == "SUCCEEDED"}
        stage.fleet.bury(slot.name)
        assert len(stage.work(run).result(0)) == len(paid) == len(set(paid)) == 2, point
        # Only an answer that was never recorded, and so never seen by the agent, is asked for again.
        answered = sum("ask_model" in operation for operation in recorded)
        assert set(asked[seen:]) <= set(range(answered, 3)) and len(asked) <= 4, point
        if next(moments) <= point:
            break
    assert point > 20
