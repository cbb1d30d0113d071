"""`chordal backup` and `chordal restore`, on real servers."""

import os
import shutil

import pytest

from chordal import Client, Workflow
from chordal.client.backup import back_up, restore
from chordal.maintenance.monitoring.server_metrics import of_workers
from chordal_shared.errors import ChordalError
from chordal_shared.ledger import snapshots
from chordal_shared.ledger.ledger import Ledger
from support import watched
from support.cli import chordal
from support.fleet import Fleet
from support.replicated import RedisCluster, WatchedRedis
from support.servers import RedisServer, require, wait_until


def asking_then_paying():
    flow = Workflow("asking")
    go = flow.wait("go", event="go")
    flow.task(
        "pay", "watched.pay", inputs={"amount": 5}, outputs={"paid": "integer"}, idempotent=False, after=go
    )
    return flow


def asking():
    flow = Workflow("asking")
    flow.human("ask", after=flow.source("start"))
    return flow


def sealed(run):
    run.wait(30)
    wait_until(lambda: run.status().evidence == "finalized", "sealing")
    return run


def test_a_fleet_comes_back_on_a_new_redis_and_a_new_store_and_repeats_no_effect(tmp_path):
    backups, text = tmp_path / "my backups", "ж" * 20_000
    with Fleet(tmp_path / "old", [watched.STEPS], store=str(tmp_path / "store"), seal_after=0) as fleet:
        fleet.start_worker()
        sealed(fleet.client.submit(watched.echoing(), {"text": text}, "done"))
        live = fleet.client.submit(asking_then_paying(), run_id="live")
        fleet.client.add_schedule("nightly", watched.retrying(), "0 3 1 1 *")
        first = chordal("backup", backups, "--json", fleet=fleet, expect=0).json
        second = back_up(fleet.client.engine, str(backups), keep=1)
        assert second.removed == [first["name"]] and second.copied < first["copied"]
        live.signal("go")
        assert live.wait(30).outcome == "succeeded"
        assert "has workers" in chordal("restore", backups, "--reason=x", fleet=fleet, expect=1).err
    shutil.rmtree(tmp_path / "store")

    with Fleet(tmp_path / "new", [watched.STEPS], store=str(tmp_path / "new store")) as fleet:
        report = chordal("restore", backups, "--reason=fire", "--json", fleet=fleet, expect=0).json
        assert (report["backup"], report["files"]) == (second.name, second.files)
        client = fleet.client
        assert client.run("done").status().outputs == {"text": text}
        assert client.run("done").verify().problems == []
        assert {listed.run for listed in client.runs()} == {"done", "live"}
        assert [schedule.name for schedule in client.schedules()] == ["nightly"]
        assert client.history()[0]["reason"] == "fire"
        fleet.start_worker()
        client.run("live").signal("go")
        assert client.run("live").wait(30).outcome == "held"


def test_a_ledger_goes_from_sentinels_to_a_cluster_and_on_to_local_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"] + os.pathsep + os.path.dirname(require("valkey-server")))
    backups, store = tmp_path / "backups", str(tmp_path / "store")
    with Fleet(tmp_path / "watched", redis=WatchedRedis(tmp_path / "watched"), store=store) as fleet:
        fleet.client.engine.store.join()
        fleet.client.submit(asking(), run_id="first")
        back_up(fleet.client.engine, str(backups))
    with Fleet(tmp_path / "cluster", redis=RedisCluster(tmp_path / "cluster"), store=store) as fleet:
        restore(fleet.settings, str(backups), None, replace=False)
        fleet.client.run("first").decide("ask")
        fleet.client.submit(asking(), run_id="second")
        back_up(fleet.client.engine, str(backups))
    chordal("restore", backups, "--reason=to look at it", cwd=tmp_path, expect=0)
    listed = chordal("runs", "--json", cwd=tmp_path, expect=0).json
    assert {run["run"]: run["outcome"] for run in listed} == {"first": "succeeded", "second": "running"}
    chordal("backup", backups, cwd=tmp_path, expect=0)


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.client.submit(asking_then_paying(), run_id="early")
        back_up(fleet.client.engine, str(tmp_path / "backups"))
        fleet.client.submit(asking_then_paying(), run_id="late")
        yield fleet


def run_ids(settings):
    with Client(settings=settings) as client:
        return {listed.run for listed in client.runs()}


def test_a_restore_replaces_one_namespace_only_when_told_and_can_be_repeated(fleet, monkeypatch):
    redis, (snapshot,) = fleet.redis.client(), fleet.folder.glob("backups/ledger/*.rdb")
    redis.set("chordal:other:fleet", "kept")
    with pytest.raises(ChordalError, match="--replace"):
        restore(fleet.settings, str(snapshot), None, replace=False)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(snapshots, "_commands_to_copy", lambda *_: 1 / 0)
        restore(fleet.settings, str(snapshot), None, replace=True)
    with pytest.raises(ChordalError, match="restore has not finished"):
        Ledger.open(fleet.settings)
    restore(fleet.settings, str(snapshot), None, replace=False)
    assert run_ids(fleet.settings) == {"early"}
    assert redis.get("chordal:other:fleet") == b"kept"
    assert Ledger.open(fleet.settings).epoch > 0


def test_a_damaged_or_missing_backup_changes_nothing(fleet):
    (snapshot,) = fleet.folder.glob("backups/ledger/*.rdb")
    snapshot.write_bytes(snapshot.read_bytes()[:-40])
    for source, name, cause in [
        ("backups", None, "damaged"),
        ("backups", "x", "called 'x'"),
        ("no", None, "no backup"),
    ]:
        with pytest.raises(ChordalError, match=cause):
            restore(fleet.settings, str(fleet.folder / source), name, replace=True)
    assert run_ids(fleet.settings) == {"early", "late"}


def test_an_empty_ledger_cannot_push_out_the_backups_of_the_lost_one(fleet):
    with (
        RedisServer() as server,
        Client(server.url) as client,
        pytest.raises(ChordalError, match="another ledger"),
    ):
        back_up(client.engine, str(fleet.folder / "backups"), keep=1)


def test_a_user_that_may_not_sync_is_told_what_to_grant(fleet):
    fleet.redis.client().execute_command("ACL SETUSER default -sync")
    with pytest.raises(ChordalError, match=r"\+sync"):
        back_up(fleet.client.engine, str(fleet.folder / "backups"))
    assert len(list(fleet.folder.glob("backups/ledger/*"))) == 2


def test_liveness_fails_for_a_missing_worker_but_not_while_redis_is_away(fleet):
    chordal("health", "--liveness", fleet=fleet, expect=1)
    fleet.redis.kill()
    assert "cannot use Redis" in chordal("health", "--liveness", fleet=fleet, expect=0).out
    chordal("health", fleet=fleet, expect=1)


def test_a_worker_that_waits_for_redis_is_alive_and_then_reports_its_memory(fleet):
    fleet.redis.kill()
    worker = fleet.start_worker(wait=False)
    wait_until(lambda: "cannot use Redis" in worker.log.read_text(), "the worker to say why it waits", 60)
    chordal("health", "--liveness", fleet=fleet, expect=0)
    fleet.redis.start()
    fleet.wait_for(worker)
    (sample,) = wait_until(lambda: next(of_workers(fleet.client.engine.ledger)).samples, "a report of memory")
    assert f":{worker.process.pid}-" in sample.labels["worker"]
    assert sample.value > 10_000_000
