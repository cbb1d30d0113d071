"""Ways in which a typed workflow could pay twice, and does not."""

import asyncio

import pytest

from chordal import Absent, Committed, Context, Refused, StepError, step, workflow
from support.typed import Stage

paid = []


@pytest.fixture(autouse=True)
def forget():
    paid.clear()


@step(idempotent=False)
def pay(seller: str) -> str:
    paid.append(seller)
    return f"r-{seller}"


@step(idempotent=False)
async def pay_by_key(ctx: Context, seller: str) -> str:
    paid.append(ctx.idempotency_key)
    return f"r-{seller}"


@step
def tell(seller: str) -> None:
    raise StepError("the mail server is busy", error_class="unavailable")


def fail_once(ctx):
    if ctx.attempt == 1:
        raise ConnectionError


@step(retry=2)
def plainly(ctx: Context) -> list[str]:
    receipts = [pay("ann"), *pay.map(["bo"]), *pay_by_key.map(["cy", "di"])]
    fail_once(ctx)
    return receipts


@step(retry=2)
async def awaiting(ctx: Context) -> list[str]:
    receipts = [pay("ann"), await pay_by_key(ctx, "bo")]
    receipts += await asyncio.gather(pay_by_key("cy"), pay_by_key("di"))
    fail_once(ctx)
    return receipts


@pytest.mark.parametrize("caller", [plainly, awaiting])
def test_a_retried_step_does_not_repeat_the_payments_that_it_calls_as_functions(caller):
    assert Stage(pay, pay_by_key).submit(caller).result(0) == ["r-ann", "r-bo", "r-cy", "r-di"]
    assert len(set(paid)) == len(paid) == 4


def test_a_payment_may_hand_its_own_context_on():
    @step(idempotent=False)
    async def delegate(ctx: Context) -> str:
        await pay_by_key(ctx, "ann")
        return ctx.idempotency_key

    assert [Stage().submit(delegate).result(0)] == paid


def paying_and_telling():
    @step(idempotent=False, retry=3)
    def pay_and_tell(ctx: Context, seller: str) -> None:
        paid.append(seller)
        ctx.call(tell, seller)

    return pay_and_tell


def test_a_payment_that_lets_a_calls_error_through_is_repeated_by_no_retry_or_resume():
    stage = Stage(tell)
    run = stage.submit(paying_and_telling(), seller="ann")
    assert run.status().outcome == "failed"
    assert stage.work(run.resume()).status().outcome == "held"
    assert paid == ["ann"]


def test_such_a_payment_is_looked_up_if_it_has_a_probe():
    payment = paying_and_telling()
    payment.probe(settle=1)(lambda seller: Committed(None) if seller in paid else Absent())
    assert Stage(tell).submit(payment, seller="ann").status().outcome == "succeeded"
    assert paid == ["ann"]


def payouts_by(*steps):
    @workflow
    def payouts(sellers: list[str]) -> None:
        for each in steps:
            each.try_map(sellers, key=".")

    return payouts


@step(idempotent=False)
def transfer(to: str, fee: int = 0) -> str:
    paid.append(to)
    return to


@pytest.mark.parametrize("edited", [(transfer,), (transfer.options(id="pay"),), (pay.options(id="send"),)])
def test_a_fork_does_not_pay_again_after_a_rename(edited):
    run = Stage().submit(payouts_by(pay), sellers=["ann"])
    with pytest.raises(Refused, match="in conflict"):
        run.fork(payouts_by(*edited), {"sellers": ["ann"]})


def test_a_fork_may_add_a_step_beside_the_old_one():
    stage, edited = Stage(transfer), payouts_by(pay, transfer)
    run = stage.submit(payouts_by(pay), sellers=["ann"])
    assert stage.work(run.fork(edited, {"sellers": ["ann"]})).status().outcome == "succeeded"
    assert paid == ["ann", "ann"]
