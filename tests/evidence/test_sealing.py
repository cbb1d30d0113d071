import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from chordal.evidence import sealing
from chordal.evidence.sealing import seal, seal_all
from chordal.history.live import LiveView
from chordal.history.sealed.bundle import archive_path
from chordal.maintenance.sealer import Sealer
from chordal_shared.errors import Refused, Unavailable
from chordal_shared.ledger.ended import backlog
from chordal_shared.model.events import LateEvent
from support.evidence import (
    SECRET,
    evidence_fleet,
    finished,
    keys_of,
    large_values,
    readings,
    story,
    sums,
    wait_until_sealed,
)
from support.servers import wait_until

KILLED_SEALER = """
import os, signal, sys
from chordal import Client
from chordal.evidence import sealing, writer
owner = {"_drop": sealing, "write": writer.BundleWriter, "finish": writer.BundleWriter}[sys.argv[2]]
setattr(owner, sys.argv[2], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
sealing.seal(Client().engine, sys.argv[1])
"""


def test_a_sealed_id_gives_the_same_run_or_is_refused(fleet):
    run = finished(fleet, sums(), {"items": [1, 2]}, "again")
    seal(fleet.client.engine, run.id)
    assert fleet.client.submit(sums(), {"items": [1, 2]}, "again").wait(0).outputs == {"sum": 5}
    with pytest.raises(Refused, match="other inputs"):
        fleet.client.submit(sums(), {"items": [1]}, "again")
    with pytest.raises(Refused, match="has ended"):
        run.cancel()


def test_a_run_that_has_not_ended_is_not_sealed(fleet):
    run = fleet.client.submit(story(), {"secret": SECRET, "amount": 1})
    assert not seal(fleet.client.engine, run.id)
    assert run.status().evidence == "executing"
    run.cancel()
    assert run.wait(30).evidence == "partial"


def test_a_plan_leaves_with_its_last_run(fleet):
    engine = fleet.client.engine
    runs = [finished(fleet, sums(77), {"items": [n]}) for n in range(2)]
    plan = engine.ledger.keys.plan(LiveView(engine, runs[0].id).head.plan)
    for run, left in zip(runs, (1, 0), strict=True):
        assert seal(engine, run.id) and seal(engine, run.id)
        assert engine.ledger.connection.call("EXISTS", plan) == left
    assert finished(fleet, sums(77), {"items": [3]}).status().outputs == {"sum": 80}


def test_a_report_that_arrives_during_sealing_is_kept(fleet, monkeypatch):
    run, engine, drop = finished(fleet, sums(), {"items": [1]}), fleet.client.engine, sealing._drop

    def late_report_first(*arguments):
        monkeypatch.setattr(sealing, "_drop", drop)
        engine.apply_rule(run.id, lambda tx: tx.record("total", LateEvent("returned"), 1))
        return drop(*arguments)

    monkeypatch.setattr(sealing, "_drop", late_report_first)
    assert seal(engine, run.id)
    assert run.trace()[-1]["event"] == "late"


def test_sealers_that_race_agree(fleet):
    for _ in range(5):
        run = finished(fleet, sums(), {"items": [1, 2, 3]})
        before = readings(run)
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(seal, [fleet.client.engine] * 4, [run.id] * 4))
        assert readings(run) == before


@pytest.mark.parametrize("moment", ["write", "finish", "_drop"])
def test_a_killed_sealer_loses_nothing(fleet, moment):
    run = finished(fleet, sums(), {"items": [1, 2]})
    before = readings(run)
    killed = subprocess.run([sys.executable, "-c", KILLED_SEALER, run.id, moment], env=fleet.environment())
    assert killed.returncode == -signal.SIGKILL
    assert keys_of(fleet, run.id)
    seal_all(fleet.client.engine)
    assert keys_of(fleet, run.id) == []
    assert readings(run) == before


def test_a_full_disk_loses_nothing(fleet, monkeypatch):
    run = finished(fleet, sums(), {"items": [1, 2]})
    before = readings(run)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="No space left"):
        patch.setattr(os, "fsync", full)
        seal(fleet.client.engine, run.id)
    assert keys_of(fleet, run.id)
    assert seal(fleet.client.engine, run.id)
    assert readings(run) == before


def test_the_folder_that_a_lost_volume_leaves_is_not_taken_for_the_store(fleet):
    store, away = fleet.folder / "store", fleet.folder / "unmounted"
    store.rename(away)
    try:
        run = finished(fleet, large_values(), {"times": 123_456})
        with pytest.raises(Unavailable, match="not the store"):
            seal(fleet.client.engine, run.id)
    finally:
        store.mkdir(exist_ok=True)
        for entry in away.iterdir():
            if entry.name != "marks":
                entry.rename(store / entry.name)
    assert run.verify().intact
    assert run.status().outputs["text"] == "né " * 123_456


def test_one_run_that_cannot_be_sealed_holds_up_no_other(fleet):
    engine = fleet.client.engine
    seal_all(engine)
    stuck, other = (finished(fleet, sums(), {"items": [1]}, run_id) for run_id in ("a-stuck", "b-other"))
    (blocked := fleet.folder / "store" / archive_path("default", stuck.id)).mkdir(parents=True)
    engine.ledger.connection.call("ZADD", engine.ledger.keys.ended, 0, stuck.id, 0, other.id)
    sealer = Sealer(engine)
    wait_until(lambda: sealer.seal_due() and not keys_of(fleet, other.id), "the other run")
    assert keys_of(fleet, stuck.id)
    blocked.rmdir()
    assert stuck.verify().intact


def test_sealing_waits_for_a_busy_fleet_but_not_for_ever(fleet):
    engine, sealer = fleet.client.engine, Sealer(fleet.client.engine)
    link, keys = engine.ledger.connection, engine.ledger.keys
    seal_all(engine)
    run = finished(fleet, sums(), {"items": [1]})
    link.call("ZADD", keys.ended, 0, run.id)
    for is_long_ago in (False, True):
        if is_long_ago:
            link.batch(
                [("DEL", keys.completion(run.id)), ("XADD", keys.completion(run.id), "1-0", "ended", 1)]
            )
        link.call("HINCRBY", keys.fleet, "writes", 100_000)
        sealer.seal_due()
        assert bool(keys_of(fleet, run.id)) != is_long_ago


def test_a_full_redis_is_relieved_without_waiting(fleet):
    engine, link = fleet.client.engine, fleet.client.engine.ledger.connection
    seal_all(engine)
    run = finished(fleet, sums(), {"items": [1, 2]})
    link.call("CONFIG", "SET", "maxmemory", 1)
    try:
        Sealer(engine).seal_due()
        wait_until_sealed(fleet, run.id)
    finally:
        link.call("CONFIG", "SET", "maxmemory", 0)
    assert run.status().outputs == {"sum": 5}


def test_workers_seal_small_and_large_runs_once_the_store_is_back(tmp_path):
    with evidence_fleet(tmp_path, seal_after=0) as fleet:
        worker = fleet.start_worker()
        (tmp_path / "store" / "runs").write_text("in the way")
        runs = [finished(fleet, sums(), {"items": [1] * count}) for count in (2, 2500)]
        wait_until(lambda: "stays in Redis" in worker.log.read_text(), "sealing to fail")
        waiting = backlog(fleet.client.engine.ledger)
        assert waiting.runs == 2 and waiting.seconds > 0
        (tmp_path / "store" / "runs").unlink()
        for run in runs:
            wait_until_sealed(fleet, run.id)
        assert [run.status().outputs["sum"] for run in runs] == [4, 5000]
        assert backlog(fleet.client.engine.ledger) == (0, 0.0)


def test_with_no_store_nothing_is_deleted(tmp_path):
    with evidence_fleet(tmp_path, store=None, seal_after=0) as fleet:
        fleet.start_worker()
        run = finished(fleet, sums(), {"items": [1]})
        Sealer(fleet.client.engine).seal_due()
        assert not seal(fleet.client.engine, run.id)
        assert keys_of(fleet, run.id)
        assert run.export(tmp_path / "bundle").outcome == "succeeded"
        assert run.verify().intact


def test_a_lost_ledger_does_not_overwrite_an_earlier_run_of_the_same_id(tmp_path):
    for items in ([1], [2]):
        with evidence_fleet(tmp_path) as fleet:
            fleet.start_worker()
            seal(fleet.client.engine, finished(fleet, sums(), {"items": items}, "same").id)
            assert fleet.client.run("same").status().outputs == {"sum": items[0] + 1}
        for forgotten in ("redis", "store/owners", "store/marks"):
            shutil.rmtree(tmp_path / forgotten, ignore_errors=True)
    assert len(list((tmp_path / "store" / "superseded").iterdir())) == 1
