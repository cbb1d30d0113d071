"""What serves every run reports one that cannot be read, and goes on."""

import json

import pytest
from prometheus_client import generate_latest

from chordal import ChordalError, Workflow
from chordal.evidence.sealing import seal, seal_all
from chordal.history.sealed.bundle import archive_path
from chordal.maintenance.monitoring.metrics import registry_for
from chordal_shared.store.store import Store
from support.cli import chordal
from support.evidence import evidence_fleet


@pytest.fixture
def fleet(tmp_path):
    """With no worker: these workflows have no step."""
    with evidence_fleet(tmp_path) as fleet:
        fleet.client.engine.store.join()
        fleet.ledger = fleet.client.engine.ledger
        yield fleet


def asking(fleet, run_id, shown="this"):
    flow = Workflow("asking")
    start = flow.source("start", outputs={"shown": "string"})
    flow.human("ask", inputs={"shown": start["shown"]}, outputs={"text": "string"})
    return fleet.client.submit(flow, {"shown": shown}, run_id)


def ended(fleet, run_id, shown="this"):
    (run := asking(fleet, run_id, shown)).cancel()
    assert run.summary().outcome == "cancelled"
    return run


def damage(fleet, run_id, how):
    keys = fleet.ledger.keys
    commands = {
        "head": ("HSET", keys.run(run_id), "@head", '{"workflow": 7}'),
        "bytes": ("HSET", keys.run(run_id), "@head", b"\xff"),
        "count": ("HSET", keys.run(run_id), "=done", "many"),
        "record": ("HSET", keys.run(run_id), "ask", '{"state": []}'),
        "log": ("LSET", keys.log(run_id), 0, "[1, "),
        "type": ("SET", keys.run(run_id), "text"),
        "summary": ("HSET", keys.sealed, run_id, "[]"),
        "plan": ("HDEL", keys.plan(fleet.client.engine.new_snapshot(run_id).head.plan), "plan"),
    }
    fleet.ledger.connection.call(*commands[how])


@pytest.mark.parametrize("how", ["head", "bytes", "count", "type", "summary"])
def test_a_listing_names_it_among_the_others(fleet, how, caplog):
    for name in ("older", "bad", "newer"):
        asking(fleet, name)
    damage(fleet, "bad", how)
    assert [(one.run, one.outcome) for one in fleet.client.runs()] == [
        ("newer", "running"),
        ("bad", "unreadable"),
        ("older", "running"),
    ]
    assert "'bad' cannot be read" in fleet.client.runs(outcome="unreadable")[0].problem
    caplog.clear()
    assert [acted.run for acted in fleet.client.select(all=True).cancel()] == ["newer", "older"]
    assert "'bad' cannot be read" in caplog.text


def test_commands_say_so_without_a_traceback(fleet):
    asking(fleet, "bad"), asking(fleet, "good")
    damage(fleet, "bad", "head")
    listed, shown = chordal("runs", fleet=fleet, expect=0), chordal("status", "bad", fleet=fleet, expect=1)
    assert "good" in listed.out and "'bad' cannot be read" in listed.err
    assert "CH-5075" in shown.err and "Traceback" not in shown.err


@pytest.mark.parametrize("how", ["head", "record", "type"])
def test_the_queues_metrics_and_bulk_actions_serve_the_others(fleet, how, caplog):
    asking(fleet, "bad"), asking(fleet, "good")
    fleet.ledger.connection.call("ZADD", fleet.ledger.keys.index("effects"), 0, "bad\nask")
    damage(fleet, "bad", how)
    assert ([question.run for question in fleet.client.inbox()], fleet.client.effects()) == (["good"], [])
    assert "'bad' cannot be read" in caplog.text
    assert b"chordal_ledger_up 1.0" in generate_latest(registry_for(fleet.ledger))
    fleet.client.select("bad", "good").cancel()
    assert fleet.client.run("good").summary().outcome == "cancelled"


def test_a_question_whose_value_is_lost_hides_no_other(fleet, caplog):
    asking(fleet, "bad", "x" * 300_000), asking(fleet, "good")
    Store(fleet.settings.store).delete("blobs")
    with type(fleet.client)(settings=fleet.settings) as client:
        assert [question.run for question in client.inbox()] == ["good"]
    assert "run 'bad'" in caplog.text


@pytest.mark.parametrize("how", ["head", "bytes", "record"])
def test_gc_seals_and_removes_the_others_but_keeps_what_it_refers_to(fleet, how):
    source, _ = ended(fleet, "source", "x" * 300_000), ended(fleet, "unrelated")
    source.resume(run_id="bad").cancel()
    damage(fleet, "bad", how)
    done = fleet.client.gc(0)
    assert (done.removed, list(done.kept), done.values) == (["unrelated"], ["source"], 0)
    assert "'bad' cannot be read" in done.notes[0]
    assert source.verify().intact


def test_gc_keeps_everything_that_a_run_with_a_damaged_log_may_refer_to(fleet):
    ended(fleet, "source"), asking(fleet, "bad")
    damage(fleet, "bad", "log")
    assert fleet.client.gc(0).kept == {"source": "run 'bad' cannot be read, and may refer to it"}


def test_gc_keeps_what_a_damaged_bundle_may_refer_to(fleet):
    def damage_bundle(run):
        seal(fleet.client.engine, run.id)
        (fleet.folder / "store" / archive_path("default", run.id)).write_bytes(b"damaged")

    ended(fleet, "unrelated")
    damage_bundle(ended(fleet, "alone"))
    done = fleet.client.gc(0)
    assert done.removed == ["unrelated"] and "cannot be read" in done.notes[0]
    (heir := ended(fleet, "source").resume(run_id="heir")).cancel()
    damage_bundle(heir)
    done = fleet.client.gc(0)
    assert (done.removed, list(done.kept)) == ([], ["source"])


def test_gc_goes_on_past_a_damaged_summary_or_promotion(fleet):
    for name in ("summary", "promotion", "good"):
        seal(fleet.client.engine, ended(fleet, name).id)
    fleet.ledger.connection.call("HSET", fleet.ledger.keys.sealed, "summary", "[]")
    folder = archive_path("default", "promotion").replace("runs/", "promotions/").removesuffix(".zip")
    Store(fleet.settings.store).write(f"{folder}/1.json", json.dumps({"run": 1}).encode())
    done = fleet.client.gc(0)
    assert (done.removed, list(done.kept), len(done.notes)) == (["good"], ["promotion"], 2)


def test_a_run_with_no_plan_is_passed_over_and_refused_clearly(fleet):
    flow = Workflow("other")
    flow.wait("gate", event="go")
    fleet.client.submit(flow, run_id="good").cancel()
    bad, problems = ended(fleet, "bad"), []
    damage(fleet, "bad", "plan")
    assert seal_all(fleet.client.engine, report=problems.append) == 1
    assert problems == ["run 'bad' cannot be read: its plan is missing from Redis"]
    with pytest.raises(ChordalError, match="its plan is missing"):
        bad.verify()


def test_gc_goes_on_past_a_bundle_that_the_store_will_not_give(fleet):
    for name in ("looped", "good"):
        seal(fleet.client.engine, ended(fleet, name).id)
    (path := fleet.folder / "store" / archive_path("default", "looped")).unlink()
    path.symlink_to(path)
    done = fleet.client.gc(0)
    assert done.removed == ["good"] and path.name in done.notes[0]
