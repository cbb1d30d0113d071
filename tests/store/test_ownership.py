"""Whose a store is, what it remembers of a ledger, and whether it can be used at all."""

import errno
import os
import shutil

import pytest

from chordal import Refused, Unavailable, Workflow
from chordal.evidence.reinstate import reinstate_runs
from chordal.history.sealed.bundle import archive_path
from chordal.testing.virtual import VirtualFleet
from chordal_shared.settings import Settings
from chordal_shared.store.fleet import FleetStore, ForeignStore, try_writing
from chordal_shared.store.store import Store
from support.cli import chordal
from support.faults import PayingFleet, ended, payments

STEPS = """
from chordal import step

@step("pay", idempotent=False)
def pay():
    print("paid", file=open("payments", "a"))
"""


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def fleet_on(store, namespace="default"):
    return VirtualFleet(Settings(url="redis://virtual", store=str(store), namespace=namespace))


def joined(store, namespace="default"):
    (fleet := fleet_on(store, namespace)).client.engine.store.join()
    return fleet


def marks(store):
    return sorted(path.name for path in store.glob("marks/*"))


def asking():
    flow = Workflow("asking")
    flow.human("ask")
    return flow


def project(folder):
    folder.mkdir()
    (folder / "steps.py").write_text(STEPS)
    flow = Workflow("payment")
    flow.task("pay", "pay")
    flow.save(folder / "flow.hxml")
    return folder


def pay(folder, run_id, **options):
    return chordal("run", "flow.hxml", "--steps", "steps", "-c", 1, "--id", run_id, cwd=folder, **options)


def test_a_store_takes_one_fleet_for_each_namespace(store):
    production = joined(store)
    joined(store, "staging"), joined(store, "Staging")
    production.client.engine.store.join()
    second = fleet_on(store)
    for action in (second.client.engine.store.join, lambda: second.client.submit(asking())):
        with pytest.raises(ForeignStore, match="chordal adopt"):
            action()
    assert second.client.runs() == []


def test_a_store_with_no_owner_on_record_goes_to_the_fleet_that_has_used_it(store):
    old = joined(store)
    shutil.rmtree(store / "owners")
    Store(str(store)).write(f"marks/{old.ledger.fleet_id}", b"0")
    with pytest.raises(ForeignStore, match=old.ledger.fleet_id):
        joined(store)
    assert FleetStore(old.ledger).open()
    old.client.engine.store.join()
    joined(store, "other")
    with pytest.raises(ForeignStore):
        joined(store)


def test_adoption_shuts_the_old_ledger_out_and_counts_as_a_restore(store):
    old, new = joined(store), fleet_on(store)
    old.client.engine.store.leave_mark()
    assert new.client.engine.store.adopt() == [old.ledger.fleet_id]
    assert (new.ledger.epoch, marks(store)) == (1, [])
    with pytest.raises(ForeignStore):
        old.client.engine.store.reopen()
    assert (new.client.engine.store.adopt(), new.ledger.epoch) == ([], 1)


def test_a_fleet_that_shared_a_store_moves_to_a_copy_with_no_doubt_cast_on_its_effects(store, tmp_path):
    staging = joined(store)
    fleet_on(store).client.engine.store.adopt()
    shutil.copytree(store, tmp_path / "copy")
    staging.ledger.settings = Settings(url="redis://virtual", store=str(tmp_path / "copy"))
    assert FleetStore(staging.ledger).adopt()
    assert FleetStore(staging.ledger).reopen() and staging.ledger.epoch == 0


def test_a_mistyped_store_is_not_adopted(store):
    with pytest.raises(Refused, match="nothing to adopt"):
        fleet_on(store).client.engine.store.adopt()
    assert not store.exists()


@pytest.mark.long
def test_two_projects_cannot_share_a_store_until_one_adopts_it_with_its_runs(store, tmp_path):
    production, staging = project(tmp_path / "production"), project(tmp_path / "staging")
    env = {"CHORDAL_STORE": str(store)}
    pay(production, "january", env=env, expect=0)
    assert "CH-1066" in pay(staging, "january", env=env, expect=2).err
    assert "another fleet" in chordal("doctor", cwd=staging, env=env, expect=1).out
    adopted = chordal("adopt", "--reason", "the disk died", "--json", cwd=staging, env=env, expect=0).json
    assert (adopted["runs"], adopted["awaits_attestation"]) == (1, True)
    assert "january" in chordal("runs", cwd=staging, env=env, expect=0).out
    pay(staging, "january", env=env, expect=0)
    assert not (staging / "payments").exists()


@pytest.mark.long
def test_local_mode_takes_up_its_own_store_when_its_redis_data_has_been_deleted(tmp_path):
    pay(folder := project(tmp_path / "project"), "january", expect=0)
    shutil.rmtree(folder / ".chordal" / "redis")
    for run_id in ("january", "february"):
        pay(folder, run_id, expect=0)
    assert (folder / "payments").read_text().split() == ["paid", "paid"]


def test_a_finished_run_that_a_restore_has_forgotten_is_not_run_again(tmp_path, store):
    with PayingFleet(tmp_path, store=str(store)) as fleet:
        worker = fleet.start_worker()
        fleet.back_up()
        runs = [fleet.client.submit(payments("blind", 1), {"items": [0]}, name) for name in ("one", "two")]
        assert all(ended(run) and run.verify().intact for run in runs)
        assert worker.terminate() == 0
        fleet.restore()
        with pytest.raises(Refused, match="other inputs"):
            fleet.client.submit(payments("blind", 1), {"items": [0, 1]}, "one")
        fleet.client.attest(restore=True, reason="the old workers are stopped")
        assert fleet.call("TTL", fleet.keys.gone("restore-1")) == -1
        assert [(run.run, run.outcome) for run in fleet.client.runs()] == [
            ("two", "succeeded"),
            ("one", "succeeded"),
        ]
        assert fleet.client.submit(payments("blind", 1), {"items": [0]}, "two").verify().intact


def test_a_mark_follows_an_effect_or_an_action_at_once_and_other_writes_in_a_minute(store):
    fleet = joined(store)
    link, keys, seen = fleet.ledger.connection, fleet.ledger.keys, []

    def is_marked(seconds=1):
        fleet.now += seconds
        link.call("DEL", keys.marking)
        fleet.client.engine.store.keep_mark()
        seen.extend(new := set(marks(store)) - set(seen))
        return bool(new)

    run = fleet.client.submit(asking())
    assert is_marked()
    fleet.client.submit(asking())
    assert [is_marked(), is_marked(60), is_marked(60)] == [False, True, False]
    run.pause()
    assert [is_marked(), is_marked()] == [True, False]
    fleet.client.submit(asking())
    link.call("HINCRBY", keys.fleet, "effect-writes", 1)
    assert is_marked()
    assert len(marks(store)) == 2


@pytest.mark.parametrize("name", ["{fleet}", "{fleet}.500"])
def test_a_mark_beyond_the_ledger_shows_a_restore(store, name):
    fleet = joined(store)
    Store(str(store)).write("marks/" + name.format(fleet=fleet.ledger.fleet_id), b"500")
    fleet.client.engine.store.check_mark()
    assert fleet.ledger.epoch == 1


@pytest.mark.parametrize(
    ("call", "number", "reason"),
    [("link", errno.EOPNOTSUPP, "no hard links"), ("fsync", errno.ENOSPC, "space")],
)
def test_a_store_that_cannot_be_used_is_found_out_by_a_trial(store, monkeypatch, call, number, reason):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    store.mkdir()
    monkeypatch.setattr(os, call, refuse)
    for action in (lambda: try_writing(Store(str(store))), lambda: joined(store)):
        with pytest.raises(Unavailable, match=reason):
            action()
    assert list(store.iterdir()) == []


def test_a_family_that_only_the_store_remembers_is_carried_on_from_its_last_member(store):
    old, new = joined(store), fleet_on(store)
    old.ledger.begin_epoch()
    first = old.client.submit(asking(), run_id="first")
    first.cancel()
    (second := first.resume(run_id="second")).cancel()
    assert first.verify().intact and second.verify().intact
    Store(str(store)).write(archive_path("default", "damaged"), b"junk")
    new.client.engine.store.adopt()
    assert reinstate_runs(new.client.engine) == 2
    head = new.client.run("first").resume().read(lambda view: view.head)
    assert (head.lineage.family, head.epoch < new.ledger.epoch) == (("first", "second"), True)
    with pytest.raises(Refused, match="cannot be read"):
        new.client.submit(asking(), run_id="damaged")
