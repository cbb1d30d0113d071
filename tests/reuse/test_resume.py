from concurrent.futures import ThreadPoolExecutor

import pytest

from chordal import Refused, Workflow
from chordal.authoring.builder import Expr
from chordal.evidence.sealing import seal
from chordal_shared.model.records import Conflict
from support.reuse import ended, operations, payees, reused
from support.servers import wait_until


def pay_then_ship(book, impl="pay", undo=False):
    flow = Workflow("order")
    pay = book.pay(flow, "pay", "ann", impl)
    book.echo(flow, "ship", pay["receipt"])
    if undo:
        pay.undone_by(flow.task("refund", "refund", inputs={"book": book.path, "to": "ann"}))
    return flow


@pytest.mark.parametrize("sealed", [False, True])
def test_a_failed_run_goes_on_from_where_it_stopped(client, book, sealed):
    book.set("closed-cy")
    first = client.submit(book.payouts(), payees("ann", "bo", "cy", "di"))
    ended(first, "failed")
    if sealed:
        seal(client.engine, first.id)
    book.set()

    second = first.resume()

    assert len(ended(second, "succeeded").outputs["receipts"]) == 4
    assert book.paid() == ["ann", "bo", "cy", "di"]
    assert reused(second) == {"each[0]/pay": ("resume", first.id), "each[1]/pay": ("resume", first.id)}
    assert first.status().outcome == "failed"


def test_only_the_failed_items_of_a_loop_run_again(client, book):
    book.set("closed-bo", "closed-di")
    flow = book.payouts(on_item_failure="continue", max_concurrency=5)
    first = client.submit(flow, payees("ann", "bo", "cy", "di", "ed"))
    assert len(ended(first, "succeeded").outputs["receipts"]) == 3
    book.set()

    forecast = first.continuation("resume").forecast
    assert operations(forecast.run) == ["each[1]/pay", "each[3]/pay"]
    assert operations(forecast.follow) == ["report"]

    assert len(ended(first.resume(), "succeeded").outputs["receipts"]) == 5
    assert book.paid() == ["ann", "bo", "cy", "di", "ed"]


def test_a_declined_request_gets_a_new_key_and_a_higher_fence(client, book):
    book.set("closed-ann")
    run = client.submit(pay_then_ship(book))
    for _ in range(2):
        ended(run, "failed")
        run = run.resume()
    ended(run, "failed")

    requests = book.entries("request")
    assert len({request["key"] for request in requests}) == 3
    assert [request["fence"] for request in requests] == [1, 2, 3]


def test_a_compensated_effect_runs_again_under_a_new_key_and_can_be_undone_again(client, book):
    book.set("closed-ship")
    first = client.submit(pay_then_ship(book, undo=True))
    ended(first, "compensated")
    ended(first.resume(), "compensated")
    book.set()
    ended(first.resume(), "succeeded")

    assert len({payment["key"] for payment in book.entries("payment")}) == 3
    assert len({refund["key"] for refund in book.entries("refund")}) == 2


def test_an_inherited_effect_can_still_be_compensated(client, book):
    book.set("closed-ship", "closed-refunds")
    first = client.submit(pay_then_ship(book, undo=True))
    ended(first, "failed")
    book.set("closed-ship")

    ended(first.resume(), "compensated")

    assert (book.paid(), len(book.entries("refund"))) == (["ann"], 1)


def test_an_effect_that_may_have_been_undone_is_held_for_a_person(client, book):
    book.set("closed-ship", "silent-refunds")
    first = client.submit(pay_then_ship(book, undo=True))
    ended(first, "failed")
    book.set()

    second = first.resume()
    ended(second, "held")
    assert [effect.key for effect in client.effects(second.id)] == [book.entries("payment")[0]["key"]]
    second.resolve("pay", "absent", reason="the refund went through")

    ended(second, "succeeded")
    assert len({payment["key"] for payment in book.entries("payment")}) == 2


def test_what_a_compensated_loop_did_runs_again(client, book):
    flow = Workflow("batch")
    each = flow.for_each("each", ["ann", "bo"], book.pay(flow, "pay", Expr("item")), max_iterations=2)
    each.undone_by(flow.task("refund", "refund", inputs={"book": book.path, "to": "all"}))
    book.echo(flow, "ship", after=each)
    book.set("closed-ship")
    first = client.submit(flow)
    ended(first, "compensated")
    book.set()

    ended(first.resume(), "succeeded")

    assert len({payment["key"] for payment in book.entries("payment")}) == 4


def test_a_step_after_one_that_was_redone_is_not_inherited(client, book):
    flow = Workflow("machine")
    create = book.echo(flow, "create", "vm-1")
    create.undone_by(flow.task("destroy", "refund", inputs={"book": book.path, "to": "vm-1"}))
    book.echo(flow, "boot", after=book.echo(flow, "configure", create["value"]))
    book.set("closed-boot")
    first = client.submit(flow)
    ended(first, "compensated")
    book.set()

    ended(first.resume(), "succeeded")

    assert book.calls() == ["create", "configure", "create", "configure", "boot"]


@pytest.mark.parametrize(("switch", "resolution"), [("silent-ann", "committed"), ("lost-ann", "absent")])
def test_an_effect_resolved_as_failed_is_not_blindly_sent_again(client, book, switch, resolution):
    book.set(switch)
    first = client.submit(pay_then_ship(book))
    ended(first, "held")
    first.resolve("pay", "failed", reason="nobody knows")
    ended(first, "failed")
    book.set()

    assert operations(first.continuation("resume").forecast.hold) == ["pay"]
    second = first.resume()
    ended(second, "held")
    second.resolve("pay", resolution, {"receipt": "r"} if resolution == "committed" else {}, reason="asked")

    ended(second, "succeeded")
    assert book.paid() == ["ann"]
    assert len({request["key"] for request in book.entries("request")}) == 1


def test_a_probe_settles_an_inherited_doubt(client, book):
    book.set("silent-ann", "closed-enquiries")
    first = client.submit(pay_then_ship(book, "pay.probed"))
    ended(first, "held")
    first.resolve("pay", "failed", reason="the bank is not answering")
    ended(first, "failed")
    book.set()

    ended(first.resume(), "succeeded")

    assert book.paid() == ["ann"]


def test_an_effect_whose_receipt_came_after_the_run_ended_is_held(client, book):
    book.set("closed-ann")
    first = client.submit(pay_then_ship(book))
    ended(first, "failed")
    late = Conflict(first.id, "pay", 1, book.entries("request")[0]["key"], "a frozen slot")
    client.engine.apply_rule("", lambda tx: tx.outbox.conflicts.append(late))
    book.set()

    ended(first.resume(), "held")

    assert book.paid() == []


def test_committed_sub_calls_are_answered_from_the_record(client, book):
    flow = Workflow("calls")
    flow.task(
        "all", "pay.all", inputs={"book": book.path, "payees": ["ann", "bo", "cy"]}, outputs=["receipts"]
    )
    book.set("closed-bo")
    first = client.submit(flow)
    ended(first, "failed")
    book.set("closed-cy")
    ended(first.resume(), "failed")
    book.set()

    last = first.resume()

    ended(last, "succeeded")
    assert book.paid() == ["ann", "bo", "cy"]
    assert reused(last)["all:call/ann"] == ("resume", first.id)
    assert len({request["key"] for request in book.entries("request")}) == 5


def test_the_sub_calls_of_a_compensated_step_are_made_again(client, book):
    flow = Workflow("calls")
    both = flow.task("all", "pay.all", inputs={"book": book.path, "payees": ["ann"]}, outputs=["receipts"])
    both.undone_by(flow.task("refund", "refund", inputs={"book": book.path, "to": "all"}))
    book.echo(flow, "ship", after=both)
    book.set("closed-ship", "closed-refunds")
    first = client.submit(flow)
    ended(first, "failed")
    book.set("closed-ship")
    ended(first.resume(), "compensated")
    book.set()

    ended(first.resume(), "succeeded")

    assert len({payment["key"] for payment in book.entries("payment")}) == len(book.paid()) == 2


def test_a_sub_call_in_doubt_holds_its_step(client, book):
    flow = Workflow("calls")
    flow.task("all", "pay.all", inputs={"book": book.path, "payees": ["ann", "bo"]}, outputs=["receipts"])
    book.set("silent-ann")
    first = client.submit(flow)
    ended(first, "held")
    first.resolve("all:call/ann", "failed", reason="nobody knows")
    ended(first, "failed")
    book.set()

    second = first.resume()
    ended(second, "held")
    second.resolve("all:call/ann", "committed", {"receipt": "r"}, reason="asked")

    ended(second, "succeeded")
    assert book.paid() == ["ann", "bo"]


def test_a_failure_stands_if_a_handlers_effect_took_its_place(client, book):
    flow = Workflow("fallback")
    cheque = flow.task("cheque", "cheque", inputs={"book": book.path, "to": "ann"})
    book.pay(flow, "pay", "ann").on_error(cheque)
    book.echo(flow, "ship", after=cheque)
    book.set("closed-ann", "closed-ship")
    first = client.submit(flow)
    ended(first, "failed")
    book.set()

    ended(first.resume(), "succeeded")
    assert (book.paid(), len(book.entries("cheque"))) == ([], 1)

    ended(first.resume(rerun=["pay"]), "succeeded")
    assert book.paid() == ["ann"]


def test_a_cancelled_run_keeps_its_decisions_signals_and_waits(client, book):
    flow = Workflow("asks")
    approve = flow.human("approve", inputs={"amount": 5}, outputs={"ok": "boolean"})
    flow.wait("cool", 0.01) >> approve >> flow.wait("go", event="go") >> flow.human("confirm")
    flow.wait("later", event="later", after="confirm", when=approve["ok"])
    first = client.submit(flow)
    wait_until(lambda: client.inbox(first.id), "the question")
    first.decide("approve", {"ok": True})
    first.signal("go")
    first.signal("later")
    wait_until(lambda: client.inbox(first.id), "the second question")
    first.cancel()
    ended(first, "cancelled")

    second = first.resume()

    wait_until(lambda: client.inbox(second.id), "the second question")
    second.decide("confirm")
    ended(second, "succeeded")
    assert sorted(reused(second)) == ["approve", "cool", "go"]


def test_large_values_are_inherited_from_a_sealed_run(client, book):
    flow = Workflow("large")
    drawn = {
        name: flow.task(
            name, "draw", inputs={"book": book.path, "name": name, "size": size}, outputs=["value"]
        )
        for name, size in (("medium", 20_000), ("huge", 300_000))
    }
    gate = book.echo(flow, "gate", after=list(drawn.values()))
    flow.sink("end", inputs={name: node["value"] for name, node in drawn.items()}, after=gate)
    book.set("closed-gate")
    run = client.submit(flow)
    for switches in (["closed-gate"], []):
        ended(run, "failed")
        seal(client.engine, run.id)
        book.set(*switches)
        run = run.resume()

    outputs = ended(run, "succeeded").outputs
    assert (len(outputs["medium"]), len(outputs["huge"])) == (40_000, 600_000)
    assert sorted(book.calls()) == ["gate", "huge", "medium"]


def test_a_subworkflows_effects_are_inherited(client, book, tmp_path):
    (tmp_path / "child.hxml").write_bytes(pay_then_ship(book).to_bytes())
    flow = Workflow("parent")
    flow.subworkflow("child", str(tmp_path / "child.hxml"))
    book.set("closed-ship")
    first = client.submit(flow)
    ended(first, "failed")
    book.set()

    second = first.resume()

    ended(second, "succeeded")
    assert (book.paid(), list(reused(second))) == (["ann"], ["child/pay"])


def test_a_family_has_one_live_run(client, book):
    flow = Workflow("slow")
    book.echo(flow, "gate") >> flow.human("approve") >> book.pay(flow, "pay", "ann")
    book.set("closed-gate")
    first = client.submit(flow)
    ended(first, "failed")
    book.set()
    racers = [first.continuation("resume") for _ in range(6)]
    for racer in racers:
        racer.continuation.check()

    with ThreadPoolExecutor(6) as pool:
        results = [pool.submit(racer.start) for racer in racers]

    assert sorted(getattr(result.exception(), "code", "") for result in results) == ["", *["CH-1041"] * 5]
    with pytest.raises(Refused, match="has not ended"):
        first.fork()
    assert not client.engine.ledger.connection.call("KEYS", client.engine.ledger.keys.staged("*"))


def test_resuming_again_under_one_id_gives_the_same_run(client, book):
    book.set("closed-ann")
    first = client.submit(pay_then_ship(book))
    ended(first, "failed")
    name = f"{first.id}-again"

    ended(first.resume(run_id=name), "failed")
    ended(first.resume(run_id=name), "failed")

    assert len(book.entries("request")) == 2
    with pytest.raises(Refused, match="is not a resume"):
        first.resume(run_id=first.id)


def test_a_run_with_no_failure_is_not_resumed(client, book):
    run = client.submit(pay_then_ship(book))
    ended(run, "succeeded")

    with pytest.raises(Refused, match="nothing in it failed"):
        run.resume()
    with pytest.raises(Refused, match="has had its effect"):
        run.resume(rerun=["pay"])
    with pytest.raises(Refused, match="did you mean 'ship'"):
        run.resume(rerun=["shipp"])


def test_a_loop_wider_than_one_write_is_inherited(client, book):
    flow = Workflow("wide")
    body = book.echo(flow, "item", Expr("index"))
    book.echo(flow, "gate", after=flow.repeat("each", 1300, body, max_concurrency=700))
    book.set("closed-gate")
    first = client.submit(flow)
    ended(first, "failed")
    book.set()

    second = first.resume()

    ended(second, "succeeded")
    assert (len(reused(second)), len(book.calls())) == (1300, 1301)
