"""A run is read only from the bundle that this ledger sealed it into, and is erased wherever that went."""

import errno
import os
import shutil

import pytest

from chordal import ChordalError, Workflow
from chordal.evidence.sealing import seal
from chordal.history.sealed.bundle import Bundle, archive_path
from chordal_shared.store.store import Store
from support.evidence import SECRET, evidence_fleet, keys_of

PATH = archive_path("default", "r")


@pytest.fixture
def fleet(tmp_path):
    with evidence_fleet(tmp_path / "production") as fleet:
        fleet.client.engine.store.join()
        yield fleet


def echoed(fleet, text):
    flow = Workflow("echo")
    flow.sink("end", inputs={"text": flow.source("start", outputs={"text": "string"})["text"]})
    run = fleet.client.submit(flow, {"text": text}, "r")
    assert run.summary().outcome == "succeeded"
    return run


@pytest.fixture
def foreign(tmp_path):
    """The bundle of another fleet's run, with the same id, workflow and outcome."""
    with evidence_fleet(tmp_path / "staging") as other:
        other.client.engine.store.join()
        seal(other.client.engine, echoed(other, "staging").id)
    return other.folder / "store" / PATH


@pytest.mark.parametrize("short_summary", [False, True])
def test_another_fleets_bundle_is_not_shown_carried_on_or_removed(fleet, foreign, short_summary, tmp_path):
    run, ledger = echoed(fleet, "production"), fleet.client.engine.ledger
    seal(fleet.client.engine, run.id)
    if short_summary:
        whole = ledger.connection.call("HGET", ledger.keys.sealed, "r")
        ledger.connection.call("HSET", ledger.keys.sealed, "r", ",".join(whole.split(",")[:3]) + "]")
    shutil.copy(foreign, fleet.folder / "store" / PATH)
    for action in (run.status, run.trace, run.fork, run.erase, lambda: run.export(tmp_path / "out")):
        with pytest.raises(ChordalError, match="is not this ledger's run 'r'") as raised:
            action()
        assert raised.value.code == "CH-5076"
    assert "not this ledger's" in run.verify().problems[0].message
    assert fleet.client.gc(0).removed == []
    assert (fleet.folder / "store" / PATH).read_bytes() == foreign.read_bytes()


def test_a_bundle_that_another_fleet_moved_aside_is_found(fleet, foreign):
    run, store = echoed(fleet, "production"), fleet.folder / "store"
    seal(fleet.client.engine, run.id)
    (store / "superseded").mkdir()
    (store / PATH).rename(store / "superseded" / f"1.000-{PATH.removeprefix('runs/')}")
    shutil.copy(foreign, store / PATH)
    assert run.status().outputs == {"text": "production"}
    assert run.verify().intact
    assert run.erase().erased.values > 0
    assert run.verify().erased and (store / PATH).read_bytes() == foreign.read_bytes()
    (store / PATH).unlink()
    assert run.status().outcome == "succeeded"
    assert (fleet.client.gc(0).removed, list((store / "superseded").glob("*"))) == (["r"], [])


def test_a_sealed_run_lists_who_submitted_it(fleet):
    seal(fleet.client.engine, echoed(fleet, "text").id)
    assert [(listed.sealed, listed.by) for listed in fleet.client.runs()] == [(True, "tester")]


def test_a_run_is_exported_while_the_store_is_full(fleet, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = echoed(fleet, "x" * 300_000)
    monkeypatch.setattr("chordal_shared.store.folder.sync_file", full)
    run.export(tmp_path / "out")
    assert fleet.client.verify(tmp_path / "out").intact
    assert keys_of(fleet, "r")


def test_erasure_reaches_the_files_of_redis_and_an_earlier_ending(fleet):
    def in_redis_files():
        return any(SECRET.encode() in path.read_bytes() for path in (fleet.folder / "redis").rglob("*.aof"))

    run, store = echoed(fleet, SECRET), Store(fleet.settings.store)
    seal(fleet.client.engine, run.id)
    store.write(earlier := f"superseded/1.000-{PATH.removeprefix('runs/')}", store.read(PATH))
    assert in_redis_files()
    assert run.erase().notes == []
    assert not in_redis_files()
    assert SECRET.encode() not in Bundle.in_store(store, earlier).read("records.jsonl")
