"""Particular interleavings of two writers."""

import pytest

from chordal.rules.attempts import claims
from chordal.rules.attempts import reports as attempts
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal.testing.simulation import Ok
from chordal.testing.simulation.stubs import OpenCatalog
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.attempt import Report
from chordal_shared.model.deferred import CloseGraph, DeferredEntry
from chordal_shared.settings import Settings
from support.by_hand import SlotByHand
from support.documents import document, gives, node
from support.interleaving import Crowd, body_of
from support.lifecycle import assert_sound
from support.servers import RedisServer
from support.simulated import chain, reads, repeat, subworkflow, tasks


@pytest.fixture
def crowd():
    with RedisServer(appendonly="no") as server:
        settings = Settings(url=server.url, durability="relaxed")
        yield Crowd(0, Ledger.open(settings).connection, settings, lambda *_: Ok({}))


def claimed_by(crowd, assignment):
    assignment.take(crowd.messages.pop(0))
    return [(claim, Report("returned")) for claim in assignment.commit_and_claim()]


def test_a_join_opens_though_its_last_member_commits_while_an_early_chord_body_is_looking(crowd):
    run = crowd.client.submit(document(*tasks("a b join", impl="x"), *chain("a join"), *chain("b join")))
    first, last, body = (SlotByHand(executor.engine, OpenCatalog()) for executor in crowd.executors)
    first.commit_and_claim(claimed_by(crowd, first))
    reports, (_, chord) = claimed_by(crowd, last), crowd.bodies.popitem()
    ledger = body.engine.ledger

    def apply_after_the_member(writes):
        del ledger.apply_many
        last.commit_and_claim(reports)
        return ledger.apply_many(writes)

    ledger.apply_many = apply_after_the_member
    body.take(body_of(run, chord))
    body.commit_and_claim()
    crowd.play(run)
    assert_sound(run)


def test_a_deferred_task_that_somebody_else_has_done_is_dropped(crowd, tmp_path):
    (tmp_path / "w.hxml").write_bytes(document(subworkflow(tmp_path, "child", node("a", impl="x"))))
    run = crowd.client.submit(tmp_path / "w.hxml")
    crowd.play(run)
    crowd.sweeper.run_deferred([DeferredEntry.parse(CloseGraph("child/").text(run.id) + "7")])
    assert_sound(run)


def test_a_loop_forgets_the_items_of_a_write_that_was_never_committed(crowd):
    parts = (
        node("a", gives(), impl="x"),
        repeat("each", "b", over="a.v"),
        node("b", reads(x="item"), impl="x"),
    )
    run = crowd.client.submit(document(*parts))
    crowd.executors[1:] = []
    tx = Transaction(crowd.executors[0].engine.cached_snapshot(run.id))
    claim = claims.claim(tx, ("a", 0), "w:0", OpenCatalog())
    attempts.conclude(tx, claim, Report("returned", {"v": b'["lost"]'}), "w:0", has_lease=True)
    work_through(tx)
    crowd.answer = lambda *_: Ok({"v": ["kept"]})
    crowd.play(run)
    assert crowd.calls[-1].inputs == {"x": "kept"}
