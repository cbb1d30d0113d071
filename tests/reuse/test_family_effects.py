"""What is said of a run's effects counts those of its whole family."""

import pytest

from chordal import Refused, Workflow
from chordal.authoring.builder import Expr
from chordal.evidence.sealing import seal
from chordal.reuse import continuation
from support.cli import chordal
from support.fleet import Fleet
from support.reuse import STEPS, ended, operations, payees
from support.servers import wait_until


def refund(book, flow, name="refund"):
    return flow.task(name, "refund", inputs={"book": book.path, "to": name})


def asking(book, impl="pay"):
    """A fork with another `note` asks a person again, before it gets to the payment."""
    flow = Workflow("order")
    ask = flow.human("ask", inputs={"note": flow.source("start", outputs=["note"])["note"]})
    pay = flow.task("pay", impl, inputs={"book": book.path, "to": "ann"}, after=ask)
    pay.undone_by(refund(book, flow))
    return flow


def at_the_question(client, run):
    wait_until(lambda: client.inbox(run.id), "the question")
    return run


@pytest.mark.parametrize(("impl", "named"), [("pay", "pay"), ("pay.then.fail", "pay:call/pay")])
def test_a_fork_cancelled_before_an_inherited_payment_names_it(client, book, impl, named):
    first = at_the_question(client, client.submit(asking(book, impl), {"note": "a"}))
    first.decide("ask")
    ended(first, "succeeded")
    plain = at_the_question(client, first.fork(inputs={"note": "b"}))
    plain.cancel()
    record = ended(plain, "cancelled").cancellation
    assert named in record.committed and not record.safe_to_rerun

    undoing = at_the_question(client, first.fork(inputs={"note": "b"}))
    undoing.cancel(compensate=True)

    status = ended(undoing, "failed")
    assert (status.cancellation.cleanup.outcome, book.entries("refund")) == ("incomplete", [])
    assert named in status.cancellation.cleanup.left
    assert ("CH-4104", named) in [(error["code"], error["operation"]) for error in status.errors]
    seal(client.engine, undoing.id)
    assert not undoing.verify().problems and undoing.status().cancellation == status.cancellation


def test_a_cancellation_cannot_be_turned_into_one_that_compensates(client, book):
    flow = Workflow("order")
    book.pay(flow, "pay", "ann").undone_by(refund(book, flow))
    book.set("silent-ann")
    run = client.submit(flow)
    ended(run, "held")
    run.cancel()

    with pytest.raises(Refused, match="with nothing undone"):
        run.cancel(compensate=True)


def test_an_inherited_unknown_effect_counts(client, book):
    book.set("silent-ann")
    first = at_the_question(client, client.submit(asking(book), {"note": "a"}))
    first.decide("ask")
    ended(first, "held")
    first.resolve("pay", "failed", reason="nobody knows")
    ended(first, "failed")
    fork = at_the_question(client, first.fork(inputs={"note": "b"}))

    fork.cancel(compensate=True)

    record = ended(fork, "failed").cancellation
    assert (record.unknown, record.cleanup.left, record.safe_to_rerun) == (["pay"], ["pay"], False)


def test_inherited_calls_count_until_their_step_is_undone(client, book):
    flow = Workflow("calls")
    both = flow.task("all", "pay.all", inputs={"book": book.path, "payees": ["ann"]})
    both.undone_by(refund(book, flow))
    flow.human("ask", after=both)
    first = at_the_question(client, client.submit(flow))
    first.cancel()
    ended(first, "cancelled")
    second = at_the_question(client, first.resume())
    second.cancel()
    assert not ended(second, "cancelled").cancellation.safe_to_rerun

    third = at_the_question(client, first.resume())
    third.cancel(compensate=True)

    record = ended(third, "cancelled").cancellation
    assert (record.cleanup.outcome, record.committed, record.safe_to_rerun) == ("complete", [], True)


def test_a_run_is_not_safe_to_run_again_once_a_later_member_has_paid(client, book):
    first = at_the_question(client, client.submit(asking(book), {"note": "a"}))
    first.cancel()
    assert ended(first, "cancelled").cancellation.safe_to_rerun

    second = at_the_question(client, first.resume())
    assert not first.status().cancellation.safe_to_rerun
    second.decide("ask")
    ended(second, "succeeded")

    record = first.status().cancellation
    assert not record.safe_to_rerun and second.id in record.why and "'pay'" in record.why


def test_a_fork_that_fails_before_an_inherited_payment_is_not_compensated(client, book):
    flow = Workflow("trip")
    note = flow.source("start", outputs=["note"])["note"]
    flight = book.pay(flow, "flight", "airline").undone_by(refund(book, flow, "unflight"))
    check = book.echo(flow, "check", note, after=flight)
    book.pay(flow, "hotel", "hotel", after=check).undone_by(refund(book, flow, "unhotel"))
    first = client.submit(flow, {"note": "a"})
    ended(first, "succeeded")
    book.set("closed-check")

    cleanup = ended(first.fork(inputs={"note": "b"}), "failed").cleanup

    assert (cleanup.outcome, cleanup.undone, cleanup.left) == ("incomplete", ["flight"], ["hotel"])


def test_a_payment_of_a_failed_item_is_not_taken_as_undone_with_its_loop(client, book):
    flow = Workflow("batch")
    body = flow.task("pay", "pay.then.fail", inputs={"book": book.path, "to": Expr("item")})
    each = flow.for_each("each", ["ann", "bo"], body, max_iterations=2, on_item_failure="continue")
    book.echo(flow, "ship", after=each.undone_by(refund(book, flow)))
    book.set("closed-after-bo", "closed-ship")
    first = client.submit(flow)
    assert ended(first, "failed").cleanup.left == ["each[1]/pay"]
    book.set()

    ended(first.resume(), "held")

    assert book.paid() == ["ann", "ann", "bo"]


@pytest.mark.parametrize("has_own", [False, True])
def test_a_payment_that_lost_a_race_is_not_taken_as_undone_with_its_subworkflow(client, book, has_own):
    child, flow = Workflow("child"), Workflow("parent")
    for name, until in (("ann", "bo"), ("bo", "first")):
        paid = child.task(name, "pay.slowly", inputs={"book": book.path, "to": name, "until": until})
        if has_own:
            paid.undone_by(refund(book, child, f"un{name}"))
    book.echo(child, "first", after=["ann", "bo"], join="any")
    child.save(book.folder / "child.hxml")
    both = flow.subworkflow("child", str(book.folder / "child.hxml")).undone_by(refund(book, flow))
    book.echo(flow, "ship", after=both)
    book.set("closed-ship")
    first = client.submit(flow)
    assert ended(first, "failed").cleanup.left == ["child/bo"]
    book.set()

    assert operations(first.continuation("resume").forecast.hold) == ["child/bo"]


def test_a_forecast_counts_the_payments_behind_a_step_that_has_to_run(fleet, client, book):
    flow = Workflow("payouts")
    owed = book.echo(flow, "owed", flow.source("start", outputs={"payees": "array"})["payees"])
    flow.for_each("each", owed["value"], book.pay(flow, "pay", Expr("item.to")), max_iterations=9)
    first = client.submit(flow, payees("ann", "bo"))
    ended(first, "succeeded")

    forecast = first.continuation("fork", rerun=["owed"]).forecast
    said = chordal("fork", first.id, "--rerun=owed", "--dry-run", fleet=fleet, expect=0).out

    assert (sorted(operations(forecast.keep)), forecast.leave) == (["each[0]/pay", "each[1]/pay"], [])
    assert said.startswith("2 effects made earlier will not be repeated.\n1 will run:")


def test_resuming_a_held_run_says_that_it_is_held(fleet, client, book):
    flow = Workflow("order")
    book.pay(flow, "pay", "ann")
    book.set("silent-ann")
    run = client.submit(flow)
    ended(run, "held")

    said = chordal("resume", run.id, fleet=fleet, expect=1)

    assert "resumed" not in said.out and "CH-1029" in said.err and "chordal effects" in said.err


def test_a_run_that_is_collected_while_it_is_resumed_is_refused(tmp_path, book, monkeypatch):
    """The collection falls before each read of the run in turn."""
    book.set("closed-ann")
    read = continuation.read_source
    with Fleet(tmp_path / "fleet", steps=[STEPS], store=str(tmp_path / "store")) as fleet:
        fleet.start_worker()
        for turn in range(6):
            run, reads = fleet.client.submit(book.payouts(), payees("ann")), iter(range(turn, -99, -1))
            ended(run, "failed")

            def racing(engine, source, reader, reads=reads):
                if next(reads) == 0:
                    seal(engine, source)
                    wait_until(lambda: fleet.client.gc(older_than=0, keep_last=0).removed, "its removal")
                return read(engine, source, reader)

            monkeypatch.setattr(continuation, "read_source", racing)
            with pytest.raises(Refused, match="its evidence was removed") as refusal:
                run.resume()
            assert refusal.value.code == "CH-1040"
