import random
from contextlib import suppress
from itertools import permutations

import pytest

from chordal import Refused, Workflow
from chordal.authoring.builder import Expr
from chordal.evidence.sealing import seal
from support.reuse import ended, operations, payees, reused
from support.servers import wait_until


def half_paid(client, book, flow=None):
    """All but `bad` have been paid."""
    book.set("closed-bad")
    run = client.submit(flow or book.payouts(on_item_failure="continue"), payees("ann", "bad", "cy"))
    ended(run, "succeeded")
    return run


def listed_by_a_step(book, indexed=False):
    """Its items are not known until a step has run."""
    flow = Workflow("payouts")
    start = flow.source("start", outputs={"payees": "array"})
    owed = book.echo(flow, "owed", start["payees"])
    inputs = {"book": book.path, "to": Expr("item.to"), "amount": Expr("item.amount")}
    inputs.update({"index": Expr("index")} if indexed else {})
    pay = flow.task("pay", "pay", inputs=inputs, outputs=["receipt"])
    flow.for_each("each", owed["value"], pay, max_iterations=9, on_item_failure="continue")
    return flow


def test_a_fork_mends_an_item_and_adds_another(client, book):
    first = half_paid(client, book)
    mended = payees("ann", "bo", "cy", "di")

    forecast = first.continuation("fork", inputs=mended).forecast
    assert operations(forecast.reuse) == ["each[0]/pay", "each[2]/pay"]
    assert [(each.operation, each.item["to"]) for each in forecast.run] == [
        ("each[1]/pay", "bo"),
        ("each[3]/pay", "di"),
    ]
    assert book.paid() == ["ann", "cy"]

    fork = first.fork(inputs=mended)
    ended(fork, "succeeded")
    assert book.paid() == ["ann", "bo", "cy", "di"]
    assert set(reused(fork).values()) == {("fork", first.id)}


CHANGES = {
    "another amount": payees("ann", "bo", "cy", cy=2),
    "reordered": payees("cy", "bo", "ann"),
    "inserted": payees("al", "ann", "bo", "cy"),
    "removed": payees("ann", "cy"),
    "removed and changed": payees("ann", "cy", cy=2),
    "moved and changed": payees("ann", "cy", "di", cy=2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changing_or_moving_what_was_paid_is_refused_beforehand(client, book, change):
    first = half_paid(client, book)

    with pytest.raises(Refused, match=r"each\[\d\]/pay") as refusal:
        first.fork(inputs=CHANGES[change])

    assert refusal.value.code == "CH-1042"
    assert book.paid() == ["ann", "cy"]


@pytest.mark.parametrize("change", CHANGES)
def test_a_conflict_that_cannot_be_forecast_stops_the_run(client, book, change):
    first = half_paid(client, book, listed_by_a_step(book, indexed=True))

    status = ended(first.fork(inputs=CHANGES[change]), "failed")

    assert status.errors[0]["code"] == "CH-4120"
    assert book.paid() == ["ann", "cy"]
    ended(first.fork(inputs=payees("ann", "bo", "cy")), "succeeded")
    assert book.paid() == ["ann", "bo", "cy"]


def test_an_item_that_another_fork_paid_is_not_paid_at_a_new_position(client, book):
    first = half_paid(client, book, book.payouts(indexed=True, on_item_failure="continue"))
    ended(first.fork(inputs=payees("ann", "bad", "cy", "di")), "succeeded")

    with pytest.raises(Refused, match=r"already made this effect, as each\[3\]/pay"):
        first.fork(inputs=payees("ann", "di", "cy"))


def test_an_effect_that_the_fork_will_not_reach_is_shown(client, book):
    first = half_paid(client, book)

    forecast = first.continuation("fork", inputs=payees("ann")).forecast

    assert (operations(forecast.reuse), operations(forecast.leave)) == (["each[0]/pay"], ["each[2]/pay"])


def test_a_payee_that_moves_to_an_earlier_node_is_noticed(client, book):
    flow = Workflow("payouts")
    owed = book.echo(flow, "owed", flow.source("start", outputs=["names"])["names"])
    one = book.pay(flow, "one", Expr("owed.value.one"), after=owed, when="owed.value.one != 'nobody'")
    book.pay(flow, "two", Expr("owed.value.two"), after=one)
    first = client.submit(flow, {"names": {"one": "nobody", "two": "cy"}})
    ended(first, "succeeded")

    status = ended(first.fork(inputs={"names": {"one": "cy", "two": "di"}}), "failed")

    assert (status.errors[0]["operation"], book.paid()) == ("one", ["cy"])


def test_two_equal_items_are_two_payments(client, book):
    book.set("closed-bo")
    first = client.submit(book.payouts(), payees("ann", "bo", "ann"))
    ended(first, "failed")

    ended(first.fork(inputs=payees("ann", "cy", "ann")), "succeeded")

    assert book.paid() == ["ann", "ann", "cy"]


@pytest.mark.parametrize("names", [{"body": "send"}, {"loop": "every"}])
def test_renaming_a_node_that_has_paid_is_refused(client, book, names):
    first = half_paid(client, book)

    with pytest.raises(Refused, match="keep the ids"):
        first.fork(book.payouts(**names), payees("ann", "cy", ann=2, cy=2))


def test_a_conflict_starts_no_handler_and_undoes_nothing(client, book):
    flow = Workflow("order")
    start = flow.source("start", outputs={"amount": "integer"})
    deposit = book.pay(flow, "deposit", "bo")
    deposit.undone_by(flow.task("refund", "refund", inputs={"book": book.path, "to": "bo"}))
    price = book.echo(flow, "price", start["amount"])
    pay = book.pay(flow, "pay", "ann", amount=price["value"], after=deposit)
    pay.on_error(flow.task("cheque", "cheque", inputs={"book": book.path, "to": "ann"}))
    first = client.submit(flow, {"amount": 1})
    ended(first, "succeeded")

    ended(first.fork(inputs={"amount": 2}), "failed")

    assert (book.paid(), book.entries("cheque"), book.entries("refund")) == (["ann", "bo"], [], [])


def test_changed_config_of_a_committed_effect_is_a_conflict(client, book):
    def order(currency):
        flow = Workflow("order")
        book.pay(flow, "pay", "ann", config={"currency": currency})
        return flow

    first = client.submit(order("EUR"))
    ended(first, "succeeded")

    with pytest.raises(Refused, match="step or config has changed"):
        first.fork(order("USD"))


def test_a_fork_runs_what_changed_and_what_follows_it(client, book):
    flow = Workflow("build")
    start = flow.source("start", outputs={"a": "integer", "b": "integer"})
    write = book.echo(flow, "write", start["a"])
    flow.barrier("written", after=write) >> book.echo(flow, "process")
    book.echo(flow, "other", start["b"])
    first = client.submit(flow, {"a": 1, "b": 1})
    ended(first, "succeeded")

    ended(first.fork(inputs={"a": 2}), "succeeded")
    assert book.calls()[3:] == ["write", "process"]

    ended(first.fork(), "succeeded")
    assert book.calls()[5:] == ["write", "process"]


def test_a_person_is_asked_again_only_if_what_is_shown_has_changed(client, book):
    flow = Workflow("asks")
    start = flow.source("start", outputs={"amount": "integer", "note": "string"})
    flow.human("approve", inputs={"amount": start["amount"]})
    first = client.submit(flow, {"amount": 1, "note": "a"})
    wait_until(lambda: client.inbox(first.id), "the question")
    first.decide("approve")
    ended(first, "succeeded")

    ended(first.fork(inputs={"note": "b"}), "succeeded")

    assert operations(first.continuation("fork", inputs={"amount": 2}).forecast.wait) == ["approve"]


def test_an_effect_that_a_fork_never_reached_is_not_forgotten(client, book):
    flow = Workflow("order")
    start = flow.source("start", outputs={"note": "string"})
    book.echo(flow, "check", start["note"]) >> book.pay(flow, "pay", "ann")
    first = client.submit(flow, {"note": "a"})
    ended(first, "succeeded")
    book.set("closed-check")
    second = first.fork(inputs={"note": "b"})
    ended(second, "failed")
    book.set()

    ended(second.resume(), "succeeded")

    assert book.paid() == ["ann"]


@pytest.mark.parametrize("order", [*permutations(["resume", "fork", "fork again", "replay"])], ids=", ".join)
def test_resuming_forking_twice_and_replaying_in_any_order_pays_nobody_twice(client, book, order):
    names = ["ann", "bo", "cy", "di"]
    book.set("closed-cy")
    first = client.submit(book.payouts(), payees(*names))
    ended(first, "failed")
    book.set()
    actions = {
        "resume": first.resume,
        "fork": lambda: first.fork(inputs=payees(*names, "ed")),
        "fork again": lambda: first.fork(inputs=payees(*names, "ed", "flo")),
    }

    for action in order:
        if action == "replay":
            assert client.replay(first.id, timeout=60).verdict == "match"
        else:
            ended(actions[action](), "succeeded")

    assert book.paid() == [*names, "ed", "flo"]


@pytest.mark.parametrize("seed", range(8))
def test_no_series_of_edits_to_the_list_pays_anybody_twice(client, book, seed):
    chance, names = random.Random(seed), list("abcdefgh")
    flow = chance.choice([listed_by_a_step(book, indexed=True), book.payouts(max_concurrency=3)])
    lists = [names[:4]]
    book.set("closed-c")
    family = [client.submit(flow, payees(*lists[0]))]
    for _ in range(8):
        family[-1].wait(60)
        if chance.random() < 0.3:
            seal(client.engine, family[-1].id)
        book.set(*(f"closed-{name}" for name in chance.sample(names, 2)))
        member = chance.randrange(len(family))
        edited = lists[member].copy()
        if chance.random() < 0.4 and len(edited) > 1:
            edited.pop(chance.randrange(len(edited)))
        if chance.random() < 0.6 and (unlisted := sorted(set(names) - set(edited))):
            edited.insert(
                chance.choice([len(edited), chance.randrange(len(edited))]), chance.choice(unlisted)
            )
        with suppress(Refused):
            family.append(family[member].fork(inputs=payees(*edited)))
            lists.append(edited)
    family[-1].wait(60)

    assert len(family) > 1
    assert book.paid() == sorted(set(book.paid()))
