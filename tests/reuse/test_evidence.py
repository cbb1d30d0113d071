import pytest

from chordal import Refused, Workflow
from chordal.authoring.builder import Expr
from chordal.evidence.sealing import seal
from support.fleet import Fleet
from support.reuse import STEPS, ended, payees


def test_each_kind_of_reuse_verifies_and_names_the_keys_that_were_sent(client, book, tmp_path):
    book.set("closed-bo")
    first = client.submit(book.payouts(), payees("ann", "bo"))
    ended(first, "failed")
    book.set()
    resumed = first.resume()
    assert ended(resumed, "succeeded").lineage.source == first.id
    fork = resumed.fork()
    assert ended(fork, "succeeded").reused == {"report": "fork"}
    replays = [client.run(client.replay(run.id, timeout=60).run) for run in (first, fork)]

    assert [run.verify().problems for run in (first, resumed, fork, *replays)] == [[]] * 5
    fork.export(tmp_path / "fork")
    effects = (tmp_path / "fork" / "effects.jsonl").read_text()
    assert [payment["key"] in effects for payment in book.entries("payment")] == [True, True]


def test_erasing_a_run_erases_what_it_inherited_and_ends_its_family(client, book, tmp_path):
    flow = Workflow("private")
    start = flow.source("start", outputs={"name": "string"})
    book.pay(flow, "pay", book.echo(flow, "look-up", start["name"])["value"])
    first = client.submit(flow, {"name": "Wilhelmina"})
    ended(first, "succeeded")
    fork = first.fork()
    ended(fork, "succeeded")

    fork.erase()

    fork.export(tmp_path / "erased")
    assert not [path for path in (tmp_path / "erased").iterdir() if b"Wilhelmina" in path.read_bytes()]
    with pytest.raises(Refused, match="values were erased"):
        first.fork()


def test_clean_up_keeps_the_large_values_that_a_family_may_still_need(tmp_path, book):
    flow = Workflow("large")
    start = flow.source("start", outputs={"size": "integer"})
    inputs = {"book": book.path, "name": "draw", "size": start["size"]}
    drawn = flow.task("draw", "draw", inputs=inputs, outputs=["value"])
    book.pay(flow, "pay", "ann", amount=Expr("len(draw.value)"), after=drawn)
    flow.sink("end", inputs={"value": drawn["value"]})
    with Fleet(tmp_path / "fleet", steps=[STEPS], store=str(tmp_path / "store")) as fleet:
        fleet.start_worker()
        first = fleet.client.submit(flow, {"size": 200_000})
        outputs = ended(first, "succeeded").outputs
        fork = first.fork(inputs={"size": 1})
        ended(fork, "failed")
        seal(fleet.client.engine, fork.id)
        first.erase()
        fleet.client.gc(older_than=0, keep_last=1)

        assert ended(fork.fork(inputs={"size": 200_000}), "succeeded").outputs == outputs


def test_after_a_restore_a_resume_asks_before_it_sends(tmp_path, book):
    """The ledger may have forgotten a member of the family, and what that one paid."""
    book.set("closed-ann")
    with Fleet(tmp_path / "fleet", steps=[STEPS]) as fleet:
        fleet.start_worker()
        first = fleet.client.submit(book.payouts(), payees("ann"))
        ended(first, "failed")
        book.set()
        ledger = fleet.client.engine.ledger
        ledger.recall(ledger.seen + 1_000_000)

        ended(first.resume(), "held")

    assert book.paid() == []
