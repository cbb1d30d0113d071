"""Small runs that are sealed together share a pack, and keep all that an archive of their own would give."""

import os
import random
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest

from chordal import Client, NotFound, Refused, Workflow
from chordal.evidence import packing
from chordal.evidence.packing import pack_runs
from chordal.evidence.reinstate import reinstate_runs
from chordal.evidence.sealing import any_bundle, seal_all
from chordal.history.sealed.pack import Pack
from chordal.history.sealed.summary import summary_of
from chordal.language.document.signing import generate_key
from chordal.maintenance.sealer import Sealer
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import ended, summaries
from chordal_shared.settings import Settings
from support.evidence import evidence_fleet, finished, finished_story, keys_of, large_values, readings

COUNT = 40


def start(folder, **settings):
    return evidence_fleet(folder, durability="relaxed", **settings)


@pytest.fixture
def fleet(tmp_path):
    """With no worker: `echo` has no step."""
    with start(tmp_path) as fleet:
        fleet.client.engine.store.join()
        yield fleet


def echo():
    flow = Workflow("echo")
    flow.sink("end", inputs={"text": flow.source("start", outputs={"text": "string"})["text"]})
    return flow


def echoed(fleet, prefix="r", text="secret", count=COUNT):
    inputs = [{"text": f"{text}-{prefix}{n}-"} for n in range(count)]
    return fleet.client.submit_many(echo(), inputs, [f"{prefix}{n}" for n in range(count)])


def packed(fleet, *args, **options):
    runs = echoed(fleet, *args, **options)
    assert pack_runs(fleet.client.engine, [run.id for run in runs]) == []
    return runs


def files(fleet, folder):
    return sorted((fleet.folder / "store" / folder).glob("*"))


def stored_text(fleet):
    archives = map(zipfile.ZipFile, (fleet.folder / "store").rglob("*.zip"))
    return b"".join(archive.read(name) for archive in archives for name in archive.namelist())


def contents(bundle):
    return {name: bundle.read(name) for name in bundle.names()}


def test_a_packed_run_reads_verifies_and_goes_on_as_any_other(tmp_path):
    with start(tmp_path) as fleet:
        fleet.start_worker()
        client, engine = fleet.client, fleet.client.engine
        runs = [finished_story(fleet, "story/ü #1")]
        runs += [finished(fleet, large_values(), {"times": times}) for times in (5_000, 200_000)]
        before = [readings(run) for run in runs]
        engine.store._store, store = None, engine.store.open
        engine.store.open = lambda: None
        alone = [contents(any_bundle(engine, run.id)) for run in runs]
        engine.store.open = store
        echoed(fleet)
        assert seal_all(engine) == COUNT + 3
        assert (len(files(fleet, "packs")), files(fleet, "runs"), keys_of(fleet, runs[1].id)) == (1, [], [])
        assert [readings(run) for run in runs] == before
        assert [contents(any_bundle(engine, run.id)) for run in runs] == alone
        for number, run in enumerate(runs):
            run.export(folder := tmp_path / f"bundle-{number}")
            assert run.verify().intact and client.verify(folder).intact
        fork = runs[1].fork(inputs={"times": 2})
        assert fork.wait(60).outputs["length"] == 6 and client.diff(runs[1].id, fork.id).operations
        assert runs[0].explain("receipt")
        echoed(fleet, "later")
        seal_all(engine)
        assert len(client.gc(0, keep_last=3).removed) == 2 * COUNT - 3 and len(files(fleet, "packs")) == 2
        assert runs[2].status().outputs["length"] == 600_000 and runs[2].verify().intact
        client.gc(0)
        assert [path for path in (tmp_path / "store" / "blobs").rglob("*") if path.is_file()] == []


def test_a_busy_fleet_does_not_hold_back_a_pack(tmp_path):
    with start(tmp_path, seal_after=0) as fleet:
        (engine := fleet.client.engine).store.join()
        echoed(fleet)
        Sealer(engine).seal_due()
        assert (ended.count(engine.ledger), len(files(fleet, "packs"))) == (0, 1)


@pytest.mark.parametrize(("seal_after", "count", "left"), [(None, 500, 0), (None, 100, 100), (3, 500, 500)])
def test_a_heavy_load_is_sealed_sooner_unless_the_delay_is_set(
    tmp_path, monkeypatch, seal_after, count, left
):
    with start(tmp_path, seal_after=seal_after) as fleet:
        (engine := fleet.client.engine).store.join()
        began = engine.ledger.now()
        echoed(fleet, count=count)
        for run_id in ended.latest(engine.ledger, count):
            engine.ledger.connection.call("ZADD", engine.ledger.keys.ended, int(began * 1000), run_id)
        monkeypatch.setattr(engine.ledger, "now", lambda: began + 1)
        Sealer(engine).seal_due()
        assert ended.count(engine.ledger) == left


def test_gc_frees_the_space_of_each_run_that_it_removes(fleet):
    old, new = packed(fleet, "old"), packed(fleet, "new")
    new[3].promote("text", fleet.folder / "promoted")
    assert len(fleet.client.gc(0, dry_run=True).removed) == 2 * COUNT - 1 and len(files(fleet, "packs")) == 2
    done = fleet.client.gc(0)
    assert (len(done.removed), list(done.kept), done.notes) == (2 * COUNT - 1, ["new3"], [])
    assert len(files(fleet, "packs")) == 1 and b"secret-new4-" not in stored_text(fleet)
    assert new[3].verify().intact and old[0].status().evidence == "removed"
    assert fleet.client.gc(0).removed == []


def test_erasing_leaves_the_values_in_no_pack_even_a_spare_one(fleet):
    runs = packed(fleet)
    shutil.copy(files(fleet, "packs")[0], fleet.folder / "store" / "packs" / "spare.zip")
    assert runs[7].erase(dry_run=True).erased.values and b"secret-r7-" in stored_text(fleet)
    assert runs[7].status().outputs == {"text": "secret-r7-"}
    assert runs[7].erase("asked to").notes == []
    assert b"secret-r7-" not in stored_text(fleet) and len(files(fleet, "packs")) == 1
    assert runs[7].verify().erased and "secret" not in str(runs[7].status().outputs)
    assert all(run.verify().intact for run in (runs[6], runs[7], runs[-1]))


def test_a_rewrite_that_loses_a_race_brings_back_no_erased_value(fleet, monkeypatch):
    runs, copy_without, rivals = packed(fleet), Pack.copy_without, [lambda: runs[2].erase()]

    def overtaken(self, *arguments):
        if rivals:
            rivals.pop()()
        copy_without(self, *arguments)

    monkeypatch.setattr(Pack, "copy_without", overtaken)
    runs[1].erase()
    text = stored_text(fleet)
    assert [f"secret-r{n}-".encode() in text for n in range(4)] == [True, False, False, True]


def test_runs_that_change_or_are_sealed_meanwhile_lose_nothing(fleet, monkeypatch):
    runs, engine, write_pack = echoed(fleet), fleet.client.engine, packing.write_pack
    ledger = engine.ledger

    def overtaken(*arguments):
        monkeypatch.undo()
        runs[0].erase()
        ledger.connection.call("RPUSH", ledger.keys.log("r1"), '[1,"late",null,[]]')
        write_pack(*arguments)

    monkeypatch.setattr(packing, "write_pack", overtaken)
    assert pack_runs(engine, [run.id for run in runs]) == ["r1"]
    assert b"secret-r0-" not in stored_text(fleet) and keys_of(fleet, "r1")
    assert fleet.client.gc().removed == []
    assert "r1" not in Pack(engine.store.open(), f"packs/{summary_of(ledger, 'r2').pack}.zip")
    assert all(run.verify().intact for run in runs[:3])


def test_a_sealer_that_dies_before_the_drop_loses_nothing(fleet, monkeypatch):
    def away(*_):
        raise Unavailable("Redis is away")

    runs = echoed(fleet)
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(summaries, "replace_runs", away)
        seal_all(fleet.client.engine)
    assert keys_of(fleet, "r0") and fleet.client.gc().notes == []
    assert len(files(fleet, "packs")) == 1 and runs[0].verify().intact


KILLED_IN_MID_PACK = """
import os
from chordal import Client
from chordal.evidence import packing, sealing

def write_pack(file, *arguments, write=packing.write_pack):
    write(file, *arguments)
    file.truncate(file.tell() - 50)
    os.kill(os.getpid(), 9)

vars(os).pop("O_TMPFILE", None)  # As on NFS or macOS, where a file has a name while it is written.
packing.write_pack = write_pack
sealing.seal_all(Client().engine)
"""


def test_a_sealer_that_is_killed_in_mid_pack_loses_nothing_and_its_file_is_accounted_for(fleet):
    runs = echoed(fleet)
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_MID_PACK], env=fleet.environment())
    (unfinished,) = files(fleet, "packs")
    assert killed.returncode == -signal.SIGKILL and keys_of(fleet, "r0")
    assert seal_all(fleet.client.engine) == COUNT and all(run.verify().intact for run in runs[::13])
    (note,) = runs[0].erase().notes
    assert unfinished.name in note and fleet.client.gc().notes == []
    os.utime(unfinished, (0, 0))
    assert runs[1].erase().notes == [] and not unfinished.exists()


def test_a_packed_run_is_exported_with_a_signature(fleet, tmp_path):
    run, own, other = packed(fleet)[3], generate_key(), generate_key()
    for name, key in {"own.key": own.private, "own.pub": own.public, "other.pub": other.public}.items():
        (tmp_path / name).write_bytes(key)
    run.export(folder := tmp_path / "signed bundle", sign=tmp_path / "own.key")
    assert fleet.client.verify(folder, [tmp_path / "own.pub"]).intact
    assert not fleet.client.verify(folder, [tmp_path / "other.pub"]).intact
    exported = b"".join(path.read_bytes() for path in folder.iterdir())
    assert b"secret-r3-" in exported and b"secret-r4-" not in exported


@pytest.mark.parametrize("text", ['{"workflow": 7}', "{", b"\xff", '1,"x":2'])
def test_a_damaged_run_stays_out_of_the_pack(fleet, text):
    runs, ledger, problems = echoed(fleet), fleet.client.engine.ledger, []
    ledger.connection.call("HSET", ledger.keys.run("r5"), "@head", text)
    assert seal_all(fleet.client.engine, report=problems.append) == COUNT - 1
    assert "'r5' cannot be read" in problems[0] and keys_of(fleet, "r5") and runs[6].verify().intact


def test_damage_to_a_pack_is_found_and_keeps_gc_from_guessing(fleet):
    runs, (path,) = packed(fleet), files(fleet, "packs")
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text.replace(b"secret-r0-", b"forged-r0-"))
    assert "does not match its digest" in runs[0].verify().problems[0].message
    assert runs[-1].verify().intact
    whole, chooser = path.read_bytes(), random.Random(3)
    for _ in range(10):
        path.write_bytes(whole[: chooser.randrange(len(whole) - 30)])
        assert not runs[-1].verify().intact
    assert "cannot be read" in fleet.client.gc(0).notes[0] and path.exists()


def test_a_packed_run_is_verified_with_no_redis(fleet):
    packed(fleet)
    offline = Client(settings=Settings(url=f"unix://{fleet.folder}/none", store=fleet.settings.store))
    assert offline.verify("r9").intact
    with pytest.raises(NotFound):
        offline.verify("never")


def forget_ledger(folder):
    for forgotten in ("redis", "store/owners", "store/marks"):
        shutil.rmtree(folder / forgotten, ignore_errors=True)


def test_a_restored_ledger_finds_packed_runs_before_it_starts_one_again(tmp_path):
    with start(tmp_path) as fleet:
        fleet.client.engine.store.join()
        packed(fleet)[1].erase()
    forget_ledger(tmp_path)
    with start(tmp_path) as fleet:
        client = fleet.client
        client.engine.store.join()
        client.engine.ledger.begin_epoch()
        with pytest.raises(Refused, match="'r2' already exists"):
            client.submit(echo(), {"text": "other"}, "r2")
        assert len(client.runs(outcome="succeeded", limit=None)) == COUNT and not reinstate_runs(
            client.engine
        )
        assert client.run("r0").verify().intact and client.run("r1").verify().erased


def test_another_ledgers_run_of_the_same_id_is_kept(tmp_path):
    for text in ("first", "second"):
        with start(tmp_path) as fleet:
            fleet.client.engine.store.join()
            runs = packed(fleet, text=text)
            assert runs[0].status().outputs == {"text": f"{text}-r0-"}
            if text == "second":
                assert "of another run with this id" in runs[0].erase().notes[0]
                assert len(fleet.client.gc(0).removed) == COUNT
                assert b"first-r0-" in stored_text(fleet) and b"second-" not in stored_text(fleet)
        forget_ledger(tmp_path)
