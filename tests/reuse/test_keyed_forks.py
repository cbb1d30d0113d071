import pytest

from chordal import Expr, Refused, Workflow
from support.reuse import ended, operations, payees
from support.servers import wait_until


def keyed(book, **options):
    return book.payouts(key="to", max_failures="100%", **options)


def half_paid(client, book, flow=None):
    """All but `bad` have been paid."""
    book.set("closed-bad")
    run = client.submit(flow or keyed(book), payees("ann", "bad", "cy", cy=3))
    ended(run, "succeeded")
    book.set()
    return run


def test_a_fork_pays_exactly_the_unpaid_wherever_they_stand(client, book):
    first = half_paid(client, book, keyed(book, ordered_by="amount"))
    changed = payees("di", "cy", "bad", "ann", cy=3, bad=2)

    forecast = first.continuation("fork", inputs=changed).forecast
    assert operations(forecast.reuse) == ["each[=cy]/pay", "each[=ann]/pay"]
    assert operations(forecast.run) == ["each[=di]/pay", "each[=bad]/pay"]

    fork = first.fork(inputs=changed)
    ended(fork, "succeeded")
    assert book.paid() == ["ann", "bad", "cy", "di"]
    differences = client.diff(first.id, fork.id).operations
    assert [(one.iteration, one.differs[0]) for one in differences if one.node == "pay"] == [
        (("bad",), "state"),
        (("di",), "presence"),
    ]


UNSAFE = {
    "mended": (payees("ann", "bad", "cy", cy=4), "inputs have changed"),
    "given another key": (payees("ann", "bad", "Cy", cy=3), "'cy' of each has had its effect and is gone"),
    "given another key and mended": (payees("ann", "bad", "Cy", Cy=9), "the new item 'Cy'"),
    "given the key of an unpaid item": (payees("ann", "bad", bad=3), r"as each\[=cy\]/pay"),
}


@pytest.mark.parametrize("change", UNSAFE)
def test_a_paid_item_that_is_changed_is_refused_beforehand(client, book, change):
    first = half_paid(client, book)
    with pytest.raises(Refused, match=UNSAFE[change][1]):
        first.fork(inputs=UNSAFE[change][0])
    assert book.paid() == ["ann", "cy"]


def test_paid_items_may_be_left_out_until_a_new_key_comes(client, book):
    first = half_paid(client, book)
    only_mended = payees("bad", bad=2)
    left = first.continuation("fork", inputs=only_mended).forecast.leave
    assert sorted(operations(left)) == ["each[=ann]/pay", "each[=cy]/pay"]
    fork = first.fork(inputs=only_mended)
    ended(fork, "succeeded")

    with pytest.raises(Refused, match="'ann' of each has had its effect and is gone"):
        fork.fork(inputs=payees("bad", "Ann", bad=2, Ann=5))
    ended(fork.fork(inputs=payees("ann", "bad", "cy", "di", bad=2, cy=3)), "succeeded")
    assert book.paid() == ["ann", "bad", "cy", "di"]


@pytest.mark.parametrize("has_keys_first", [True, False])
def test_a_fork_cannot_give_a_loop_keys_or_take_them_away(client, book, has_keys_first):
    flows = [keyed(book), book.payouts(on_item_failure="continue")][:: 1 if has_keys_first else -1]
    first = half_paid(client, book, flows[0])
    with pytest.raises(Refused, match="cannot give a loop keys, or take them away"):
        first.fork(flows[1], payees("ann", "bad", "cy", ann=7, bad=8, cy=9))


def test_a_new_key_is_still_refused_after_a_member_that_it_stopped(client, book):
    flow = Workflow("payouts")
    owed = book.echo(flow, "owed", flow.source("start", outputs={"payees": "array"})["payees"])
    pay = book.pay(flow, "pay", Expr("item.to"), amount=Expr("item.amount"))
    flow.for_each("each", owed["value"], pay, max_iterations=9, key="to", max_failures=1)
    run = half_paid(client, book, flow)

    run = run.fork(inputs=payees("Cy", "ann", "bad", Cy=9))
    assert ended(run, "failed").errors[0]["code"] == "CH-4120"
    with pytest.raises(Refused, match="the new item 'Cy'"):
        run.resume()
    assert book.paid() == ["ann", "cy"]


def test_keys_follow_items_through_nested_loops_and_a_subworkflow(client, book, tmp_path):
    child = Workflow("seller")
    seller = child.source("start", outputs={"seller": "json"})["seller"]
    first = book.pay(child, "deposit", seller["name"] + "/deposit")
    pay = book.pay(child, "pay", Expr("item"))
    child.for_each("lines", seller["lines"], pay, max_iterations=9, key=Expr("item"), after=first)
    child.save(tmp_path / "seller.hxml")
    flow = Workflow("sellers")
    body = flow.subworkflow("one", "seller.hxml", inputs={"seller": Expr("item")})
    sellers = flow.source("start", outputs={"sellers": "array"})["sellers"]
    flow.for_each("each", sellers, body, max_iterations=9, key="name", max_failures=1, max_concurrency=2)
    flow.save(tmp_path / "sellers.hxml")

    def given(**lines):
        return {"sellers": [{"name": name, "lines": list(text)} for name, text in lines.items()]}

    book.set("closed-y")
    run = client.submit(tmp_path / "sellers.hxml", given(ann="ab", bo="xy"))
    ended(run, "succeeded")
    fork = run.fork(inputs=given(cy="c", bo="zx", ann="ba"))
    ended(fork, "succeeded")

    assert book.paid() == ["a", "ann/deposit", "b", "bo/deposit", "c", "cy/deposit", "x", "z"]


def test_a_held_item_keeps_only_its_own_sequence_waiting_and_is_found_by_its_key(client, book):
    book.set("silent-a#1")
    given = payees("a#1", "b1", "a2", "b2", b1=2, b2=2)
    run = client.submit(keyed(book, ordered_by="amount", max_concurrency=2), given)
    ended(run, "held")
    wait_until(
        lambda: [item.state for item in run.items("pay")] == ["HELD", "SUCCEEDED", "PENDING", "SUCCEEDED"]
    )
    (effect,) = client.effects(run.id)
    assert (effect.operation, effect.iteration) == ("each[=a%231]/pay", ("a#1",))
    assert run.explain(effect.operation).why == ["it started because the loop each reached item 'a#1'"]

    run.resolve("pay", "committed", {"receipt": "seen"}, reason="looked", iteration="a#1")
    ended(run, "succeeded")
    assert book.entries("payment")[-1]["to"] == "a2"
    assert run.explain("each").items.counts == {"succeeded": 4}
    assert client.replay(run.id).verdict == "match"
