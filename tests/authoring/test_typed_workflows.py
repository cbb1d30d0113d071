"""Typed workflows on the virtual fleet, with their real steps."""

import asyncio
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from chordal import (
    Context,
    Failure,
    Item,
    Limit,
    Refused,
    Resource,
    RunFailed,
    StepError,
    approval,
    ask,
    choose,
    either,
    length,
    otherwise,
    parallel,
    sleep,
    step,
    wait_for,
    when,
    workflow,
)
from chordal.client.client import Client
from support.typed import Stage, result_of

DAY = date(2027, 1, 2)
done = []


@pytest.fixture(autouse=True)
def forget():
    done.clear()


class Payout(BaseModel):
    seller: str
    account: int
    amount: Decimal


@dataclass
class Receipt:
    seller: str
    amount: Decimal


@step
def load(day: date) -> list[Payout]:
    amounts = {"ann": "0.10", "bo": "-1", "cy": f"0.{day.day}0"}
    return [Payout(seller=name, account=1, amount=Decimal(amount)) for name, amount in amounts.items()]


@step(idempotent=False, retry=3)
def pay(ctx: Context, payout: Payout) -> Receipt:
    done.append((payout.seller, ctx.attempt))
    if payout.amount < 0:
        raise StepError("not positive", error_class="invalid_input")
    if payout.seller == "cy" and ctx.attempt == 1 and not ctx.run_id.startswith("direct"):
        raise StepError("slow down", error_class="rate_limit")
    return Receipt(payout.seller, payout.amount)


@step
def total(results: list[Item[Payout, Receipt]]) -> Decimal:
    return sum(item.value.amount for item in results if item.value)


@workflow
def payouts(day: date) -> Decimal:
    rows = load(day)
    approval("Pay these sellers?", rows)
    return total(pay.try_map(rows, key="seller", ordered_by="account", concurrency=20, max_failures="50%"))


@step
def double(n: int) -> int:
    if n == 13:
        raise StepError("unlucky", error_class="not_found")
    return 2 * n


@step
def note(what: str) -> None:
    done.append(what)


def waits_of(flow):
    """What each node has to wait for, directly or not."""
    found = {}
    nodes = Stage().client.documents.prepare(flow).plan.graphs[0].nodes

    def before(name):
        if name not in found:
            direct = {link.source for link in nodes[name].links} | set(nodes[name].awaits)
            found[name] = direct.union(*map(before, direct))
        return found[name]

    return {name: before(name) - {"inputs"} for name in nodes}


def approve(stage, run, approved=True):
    other = Client(settings=stage.client.settings, by="ana")
    other.engine = stage.client.engine
    other.run(run.id).decide("approval", {"approved": approved})
    return stage.work(run)


def test_payouts_wait_for_approval_and_give_an_exact_total():
    stage = Stage()
    run = stage.submit(payouts, day=DAY)
    assert (done, [question.node for question in stage.client.inbox()]) == ([], ["approval"])
    assert repr(approve(stage, run).result(0)) == "Decimal('0.30')"
    assert done == [("ann", 1), ("bo", 1), ("cy", 1), ("cy", 2)]
    assert [(item.key, item.error.error_class) for item in run.items("pay") if item.error] == [
        ("bo", "invalid_input")
    ]
    assert run.items("pay")[0] == Item("ann", load(DAY)[0], Receipt("ann", Decimal("0.10")))
    assert stage.client.run(run.id).result(0) == Decimal("0.30")

    done.clear()
    again = stage.work(run.fork(payouts, {"day": DAY}))
    assert (again.result(0), done) == (Decimal("0.30"), [("bo", 1)])


def test_a_refusal_stops_the_run():
    stage = Stage()
    with pytest.raises(RunFailed, match="approval") as raised:
        approve(stage, stage.submit(payouts, day=DAY), False).result(0)
    assert (raised.value.status.outcome, done) == ("failed", [])


def test_plain_python_never_passes_an_approval():
    with pytest.raises(Refused, match="only a run"):
        payouts(DAY)
    assert done == []


def test_the_body_runs_once_and_nodes_are_named_after_their_steps():
    @workflow
    def twice(n: int) -> int:
        done.append("body")
        return double.options(id="last")(double(double(n)))

    assert [result_of(twice, n=n) for n in (1, 2)] == [8, 16]
    assert (done, list(waits_of(twice))) == (["body"], ["inputs", "double", "double-2", "last", "outputs"])


def test_written_order_is_kept_only_around_effects():
    @workflow
    def flow(n: int) -> int:
        a, b = double(n), double(1)
        note("first")
        c = double(2)
        with parallel():
            note("left")
            note("right")
        double(3)
        return a + b + c

    waits = waits_of(flow)
    assert (waits["double-2"], waits["note"]) == (set(), {"double", "double-2"})
    assert waits["note-2"] == waits["note-3"] == {"double", "double-2", "note", "double-3"}
    assert waits["double-4"] >= {"note-2", "note-3"}


def test_many_parallel_effects_need_few_edges():
    @workflow
    def flow() -> None:
        for _ in range(2):
            with parallel():
                for n in range(30):
                    note(str(n))

    assert flow.to_bytes().count(b"<edge ") == 60
    assert (result_of(flow), len(done)) == (None, 60)


@workflow
def branching(n: int) -> int:
    note("before")
    with when(n > 5):
        big = double(n)
        with when(big > 20):
            note("huge")
        note("big")
    with otherwise():
        note("small")
        small = double(-n) + 1
    note("after")
    return either(big, small) + choose(n == 0, 100, 0)


@pytest.mark.parametrize(
    ("n", "expected", "notes"), [(0, 101, ["small"]), (6, 12, ["big"]), (11, 22, ["huge", "big"])]
)
def test_branches_run_as_plain_python_would(n, expected, notes):
    assert (result_of(branching, n=n), branching(n)) == (expected, expected)
    assert done == ["before", *notes, "after"] * 2


@workflow
def quadruple(n: int, times: int = 2) -> int:
    return double(n) * times


def test_workflows_are_called_mapped_and_repeated_with_no_file():
    @workflow
    def outer(numbers: list[int]):
        tried = quadruple.try_map([13, numbers[0]])
        return {
            "one": quadruple(length(numbers)),
            "each": quadruple.map(numbers, times=3),
            "tried": [tried[0].error.error_class, tried[1].value],
            "fixed": double.repeat(1, times=3),
            "until": quadruple.repeat(numbers[-1], times=9, until=lambda n: n > 100),
        }

    expected = {"one": 8, "each": [6, 12], "tried": ["not_found", 4], "fixed": 8, "until": 128}
    assert result_of(outer, numbers=[1, 2]) == outer([1, 2]) == expected


def test_map_fails_with_its_item_and_try_map_never_does():
    mapped = workflow(lambda: double.map([1, 13]))
    with pytest.raises(RunFailed, match="unlucky"):
        result_of(mapped)
    (item,) = result_of(workflow(lambda: double.try_map([13], key=".")))
    assert (item.key, item.item, item.value, item.error.message) == (13, 13, None, "unlucky")
    assert result_of(workflow(lambda: [double.map([]), note.map(["ab"])])) == [[], [None]]


def test_a_loop_that_never_meets_its_test_fails():
    with pytest.raises(RunFailed, match="HX-4104"):
        result_of(workflow(lambda: double.repeat(1, times=2, until=lambda n: n < 0)))


@step
def fall_back(n: int, error: Failure) -> int:
    done.append(f"{error.code} {error.error_class} {error.message}")
    return -n


@pytest.mark.parametrize(("n", "expected", "told"), [(1, 4, []), (13, -26, ["CH-4001 not_found unlucky"])])
def test_a_handler_is_told_the_error_and_its_result_stands_in(n, expected, told):
    @workflow
    def flow(n: int) -> int:
        return double(double.options(on_error=fall_back)(n))

    assert (result_of(flow, n=n), flow(n), done) == (expected, expected, told * 2)


def test_compensators_get_the_arguments_and_the_result_latest_first():
    @step
    def halve(result: int, n: int) -> None:
        done.append((n, result))

    @workflow
    def flow() -> None:
        undoable = double.options(undo=halve)
        undoable.map([undoable(1), 3])
        double(13)

    assert Stage().submit(flow).status().outcome == "compensated"
    with pytest.raises(StepError):
        flow()
    assert done == [(3, 6), (2, 4), (1, 2)] * 2


def test_waits_signals_and_questions():
    @workflow
    def flow() -> Decimal:
        sleep(timedelta(days=2))
        paid = wait_for("paid", Receipt)
        return paid.amount * ask("How many?", int, paid)

    stage = Stage()
    run = stage.submit(flow)
    assert run.status().nodes["sleep"] == "SUCCEEDED"
    run.signal("paid", {"seller": "ann", "amount": Decimal("1.10")})
    (question,) = stage.client.inbox()
    assert question.inputs == {"question": "How many?", "shown": {"seller": "ann", "amount": "1.10"}}
    run.decide("ask", {"value": 3})
    assert stage.work(run).result(0) == Decimal("3.30")


def test_options_reach_the_node():
    limit = Limit("bank", concurrency=2, key=lambda payout: payout.account)

    @step(queue="bank", timeout=5, resources={"bank": Resource("acme", uri="https://bank.example")})
    def send(ctx: Context, payout: Payout) -> str:
        return ctx.resource("bank").uri + ctx.config["path"]

    @workflow("renamed", priority="high")
    def flow(day: date) -> list[str]:
        return send.options(timeout=9, limits=[limit], config={"path": "/pay"}).map(load(day))

    graph = Stage().client.documents.prepare(flow).plan.graphs[0]
    node = graph.nodes["send"]
    assert (graph.id, node.queue, node.priority, node.timeout.seconds) == ("renamed", "bank", "high", 9)
    assert node.limits[0].key.source == "${item.account}"
    assert result_of(flow, day=DAY) == ["https://bank.example/pay"] * 3


def test_a_step_is_an_ordinary_function_and_can_be_submitted_alone():
    payout = load(DAY)[0]
    assert pay(payout) == pay(Context(), payout) == result_of(pay, payout=payout)
    assert pay.name == "test_typed_workflows.pay"


def test_named_and_async_steps_give_their_whole_result():
    @step("typed.named")
    async def named(n: int) -> dict[str, int]:
        await asyncio.sleep(0)
        return {"n": n}

    flow = workflow(lambda: double(named(4)["n"]))
    assert result_of(flow) == flow() == 8


def test_inputs_are_checked_against_their_annotations():
    stage = Stage()
    with pytest.raises(Refused, match=r"input 'payout'\['amount'\]: 'lots'"):
        stage.client.submit(pay, {"payout": {"seller": "ann", "account": 1, "amount": "lots"}})
    with pytest.raises(Refused, match="did you mean 'day'"):
        stage.client.submit(payouts, {"dya": DAY})
