"""`chordal backup` and `chordal restore`, on real servers."""

import shutil

import pytest

from chordal import Client, Workflow
from chordal.client.backup import back_up, restore
from chordal_shared.errors import ChordalError
from chordal_shared.ledger import snapshots
from chordal_shared.ledger.ledger import Ledger
from support import watched
from support.cli import chordal
from support.fleet import Fleet
from support.servers import RedisServer, wait_until


def asking_then_paying():
    flow = Workflow("asking")
    go = flow.wait("go", event="go")
    flow.task(
        "pay", "watched.pay", inputs={"amount": 5}, outputs={"paid": "integer"}, idempotent=False, after=go
    )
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
