"""Steps that are safe to repeat only under one key, also in the attempts of a retried subworkflow."""

from itertools import product

import pytest

from chordal import Refused, Workflow
from chordal.authoring.builder import Retry
from support.reuse import ended, reused

KEYED = ["pay.keyed", "pay.keyed.through"]


def pay(book, flow, impl, amount=1, **options):
    inputs = {"book": book.path, "to": "ann", "amount": amount}
    return flow.task("pay", impl, inputs=inputs, outputs=["receipt"], **options)


def order(book, impl):
    flow = Workflow("order")
    paid = pay(book, flow, impl, flow.source("start", outputs={"amount": "integer"})["amount"])
    flow.sink("end", inputs={"receipt": paid["receipt"]})
    return flow


def script(book, **faults):
    for name, text in faults.items():
        (book.folder / f"script-{name}").write_text(text)


def amounts(book):
    return [payment["amount"] for payment in book.entries("payment")]


def retried(book, impl, undone=None):
    """Two attempts of check, pay and ship. `undone` is what has a compensator: `pay` or `child`."""
    child, flow = Workflow("child"), Workflow("parent")
    check = child.task("check", "flaky", inputs={"book": book.path, "name": "check"})
    paid = pay(book, child, impl, after=check)
    child.task("ship", "flaky", inputs={"book": book.path, "name": "ship"}, after=paid)
    refund = {"id": "refund", "impl": "refund", "inputs": {"book": book.path, "to": "ann"}}
    if undone == "pay":
        paid.undone_by(child.task(**refund))
    (book.folder / "child.hxml").write_bytes(child.to_bytes())
    whole = flow.subworkflow("child", str(book.folder / "child.hxml"), retry=Retry(2, "none"))
    if undone == "child":
        whole.undone_by(flow.task(**refund))
    return flow


@pytest.mark.parametrize("fault", ["none", "silent"])
@pytest.mark.parametrize("impl", KEYED)
def test_another_request_under_a_used_key_is_a_conflict(client, book, impl, fault):
    script(book, ann=fault)
    first = client.submit(order(book, impl), {"amount": 1})
    first.wait(60)

    with pytest.raises(Refused, match="--rerun pay") as refusal:
        first.fork(inputs={"amount": 2})

    assert refusal.value.code == "CH-1042"
    assert ended(first.fork(), "succeeded").outputs == {"receipt": "ann got 1"}
    assert amounts(book) == [1]


@pytest.mark.parametrize("impl", KEYED)
def test_rerun_gives_a_new_key_only_to_a_new_request(client, book, impl):
    first = client.submit(order(book, impl), {"amount": 1})
    ended(first, "succeeded")

    for amount in (1, 2, 2, 3, 3):
        fork = first.fork(inputs={"amount": amount}, rerun=["pay"])
        assert ended(fork, "succeeded").outputs == {"receipt": f"ann got {amount}"}

    assert amounts(book) == [1, 2, 3]
    with pytest.raises(Refused, match="--rerun pay"):
        first.fork(inputs={"amount": 4})


def test_a_request_that_was_declined_may_be_changed(client, book):
    script(book, ann="decline")
    first = client.submit(order(book, "pay.keyed"), {"amount": 1})
    ended(first, "failed")

    assert ended(first.fork(inputs={"amount": 2}), "succeeded").outputs == {"receipt": "ann got 2"}


@pytest.mark.parametrize(
    ("impl", "faults"),
    [
        *product(["pay.keyed", "pay.windowed"], ["none none", "none decline", "decline none"]),
        ("pay.keyed", "decline silent"),
        ("pay.keyed", "silent decline"),
    ],
)
def test_an_effect_of_either_attempt_is_not_repeated_under_a_new_key(client, book, impl, faults):
    script(book, ann=faults, ship="fail fail")
    first = client.submit(retried(book, impl))
    ended(first, "failed")
    script(book, ann="", ship="")

    ended(first.resume(), "succeeded")

    assert amounts(book) == [1]


@pytest.mark.parametrize("failing", ["check", "ship"])
@pytest.mark.parametrize("undone", [None, "child"])
def test_a_later_attempt_inherits_an_effect_that_still_stands(client, book, undone, failing):
    script(book, ship="fail fail")
    first = client.submit(retried(book, "pay.windowed", undone))
    ended(first, "failed")
    sent = book.entries("request")
    script(book, **{failing: "fail"})

    second = first.resume(rerun=["check"])

    ended(second, "succeeded")
    assert "child#2/pay" in reused(second)
    assert book.entries("request") == sent


def test_an_effect_undone_in_one_attempt_and_declined_in_the_next_is_made_again(client, book):
    script(book, ann="none decline", ship="fail")
    first = client.submit(retried(book, "pay.windowed", "pay"))
    assert first.wait(60).outcome != "succeeded"
    assert len(book.entries("refund")) == 1

    ended(first.resume(), "succeeded")

    assert amounts(book) == [1, 1]
