import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from chordal import Workflow
from chordal.history.sealed.bundle import archive_path
from chordal_shared.errors import NotFound, Refused
from chordal_shared.store.store import Store
from support.cli import chordal
from support.evidence import SECRET, finished, finished_story, large_values, sums
from support.servers import wait_until


@pytest.fixture
def store(fleet):
    """Empty of all that an earlier test left."""
    folder = fleet.folder / "store"
    Store(str(folder)).delete("promotions")
    age_files(folder)
    fleet.client.gc(0, cache_older_than=0)
    return folder


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and "marks" not in path.parts)


def age_files(folder):
    for path in files(folder):
        os.utime(path, (1, 1))


def cached(times):
    flow = Workflow("cached")
    made = flow.task(
        "make", "t.repeat", inputs={"text": "ab", "times": times}, outputs={"text": "string"}, cache=True
    )
    flow.sink("end", inputs={"text": made["text"]})
    return flow


def test_retention_removes_old_runs_and_their_values_but_not_their_ids(fleet, store):
    old = finished(fleet, large_values(), {"times": 100_000}, "old")
    new = finished(fleet, large_values(), {"times": 100_001}, "new")
    assert fleet.client.gc().removed == []
    before = files(store)
    foreseen = chordal(
        "gc", "--older-than", "0", "--keep-last", "1", "--dry-run", "--json", fleet=fleet, expect=0
    ).json
    assert (foreseen["removed"], foreseen["values"], files(store)) == (["old"], 1, before)
    done = fleet.client.gc(0, keep_last=1)
    assert (done.removed, done.values, len(files(store))) == (["old"], 1, len(before) - 2)
    assert new.verify().intact
    again = fleet.client.submit(large_values(), {"times": 100_000}, "old").wait(0)
    assert (again.outcome, again.evidence) == ("succeeded", "removed")
    with pytest.raises(Refused, match="already exists"):
        fleet.client.submit(large_values(), {"times": 1}, "old")
    with pytest.raises(NotFound, match="removed its evidence"):
        old.trace()


def test_a_value_stays_while_a_live_or_retained_run_has_it(fleet, store):
    flow = large_values()
    flow.wait("gate", event="go", after="make")
    flow.edge("gate", "measure")
    live = fleet.client.submit(flow, {"times": 100_000})
    wait_until(lambda: live.status().nodes["gate"] == "RUNNING", "the gate", timeout=60)
    twin = finished(fleet, large_values(), {"times": 100_000})
    age_files(store)
    done = fleet.client.gc(0)
    assert (done.removed, done.values) == ([twin.id], 0)
    live.signal("go")
    assert live.wait(60).outputs["length"] == 300_000
    assert fleet.client.gc(3600).values == 0
    assert live.verify().intact


def test_gc_beside_busy_runs_breaks_none(fleet, store):
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(lambda: [finished(fleet, cached(150_000 + n % 2)) for n in range(12)])
        while not work.done():
            fleet.client.gc(0, keep_last=3)
    assert all(run.verify().intact for run in work.result()[-3:])


def test_what_a_promotion_or_the_cache_refers_to_is_kept(fleet, store, tmp_path):
    promoted, maker, user = (
        finished(fleet, sums(), {"items": [1]}),
        finished(fleet, cached(3)),
        finished(fleet, cached(3)),
    )
    promoted.promote("sum", tmp_path / "sum.json")
    assert fleet.client.gc(0, dry_run=True).kept == {
        promoted.id: "an output of it was promoted",
        maker.id: "a cache entry came from it",
    }
    done = fleet.client.gc(0, keep_last=1, cache_older_than=0)
    assert (done.removed, done.cache_entries) == ([], 1)
    assert done.kept == {maker.id: f"run {user.id!r}, which is kept, refers to it"}
    assert fleet.client.gc(0).removed == [maker.id, user.id]


def test_the_source_of_a_live_runs_cached_result_is_kept(fleet, store):
    maker, flow = finished(fleet, cached(5)), cached(5)
    flow.wait("gate", event="go", after="make")
    live = fleet.client.submit(flow)
    wait_until(lambda: live.status().nodes["gate"] == "RUNNING", "the gate", timeout=60)
    done = fleet.client.gc(0, cache_older_than=0)
    live.signal("go")
    assert live.wait(60).outcome == "succeeded"
    assert done.kept == {maker.id: f"the live run {live.id!r} took a result from it"}


def test_a_value_that_only_a_live_runs_events_name_is_kept(fleet, store):
    flow = Workflow("asks")
    ask = flow.human("ask", outputs={"text": "string"})
    flow.wait("gate", event="go", after=ask)
    live, ledger = fleet.client.submit(flow), fleet.client.engine.ledger
    digest = Store(str(store)).put_blob(b'"late"')
    late = [0, "slot", None, [["ask", "late", 1, {"outputs": {"text": {"$blob": digest}}}]]]
    ledger.connection.call("RPUSH", ledger.keys.log(live.id), json.dumps(late))
    age_files(store)
    removed = fleet.client.gc(0).values
    live.cancel()
    live.wait(60)
    assert removed == 0


def test_a_family_is_kept_or_removed_whole(fleet, store):
    flow = Workflow("family")
    flow.task("broken", "t.refuse", after=flow.wait("gate", event="go"))
    first = fleet.client.submit(flow)
    first.cancel()
    first.wait(30)
    second = first.resume()
    assert second.status().evidence == "resumed"
    assert fleet.client.gc(0).kept == {first.id: f"the live run {second.id!r} comes from it"}
    second.signal("go")
    assert second.wait(60).outcome == "failed"
    assert second.verify().problems == []
    assert list(fleet.client.gc(0, keep_last=1).kept) == [first.id]
    assert fleet.client.gc(0).removed == [first.id, second.id]


def test_strays_go_only_when_old_and_when_nothing_unseen_could_use_them(fleet, store):
    Store(str(store)).put_blob(b'"stray"')
    (store / "blobs" / ".partial-killed").write_text("half")
    done = fleet.client.gc(0)
    assert (done.values, done.leftovers) == (0, 0)
    age_files(store)
    for obstacle in (store / "marks" / "another-fleet", store / "runs" / "damaged.zip"):
        obstacle.parent.mkdir(exist_ok=True)
        obstacle.write_text("1")
        done = fleet.client.gc(0)
        assert done.values == 0 and obstacle.name in done.notes[0]
        obstacle.unlink()
    assert fleet.client.gc(0).values == 1
    assert files(store / "blobs") == []


def test_gc_makes_room_in_a_store_that_takes_no_more(fleet, store):
    old = finished(fleet, sums(), {"items": [1]})
    old.verify()
    stuck = finished(fleet, sums(), {"items": [1]})
    (blocked := store / archive_path("default", stuck.id)).mkdir()
    done = fleet.client.gc(0)
    blocked.rmdir()
    assert done.removed == [old.id] and "stay in Redis" in done.notes[0]


def test_an_erased_run_still_verifies_and_says_so(fleet, store, tmp_path):
    run = finished_story(fleet)
    run.export(tmp_path / "before")
    assert run.erase(dry_run=True).erased.values > 0
    assert run.verify().erased is None
    chordal("gc", "--erase", run.id, "--reason", "on request", "--by", "ops", fleet=fleet, expect=0)
    with zipfile.ZipFile(store / archive_path("default", run.id)) as archive:
        left = b"".join(map(archive.read, archive.namelist())).decode().lower()
    assert SECRET.lower() not in left and "paid-40" not in left
    run.export(tmp_path / "after")
    found = fleet.client.verify(tmp_path / "after")
    assert (found.problems, found.erased.by, found.erased.reason) == ([], "ops", "on request")
    assert run.erase().erased == found.erased
    assert fleet.client.diff(tmp_path / "before", run.id).same
    assert fleet.client.history(run.id)[0]["action"] == "erase"
    with pytest.raises(Refused, match="erased"):
        run.promote("text", tmp_path / "text")


def test_erasure_reaches_large_values_and_the_cache(fleet, store):
    run = finished(fleet, cached(200_000))
    done = run.erase()
    assert (done.values, done.cache_entries, done.notes) == (1, 1, [])
    assert not any(b"abababab" in path.read_bytes() for path in files(store))
    assert run.verify().intact


def test_erasure_leaves_a_value_that_another_run_has(fleet, store):
    first, second = (finished(fleet, large_values(), {"times": 100_000}) for _ in range(2))
    assert "stay for now" in first.erase().notes[0]
    assert second.verify().intact
