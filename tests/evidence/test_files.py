"""`diff`, `explain`, `verify`, `export`, `promote` and `gc` on runs whose values are files."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from chordal import Context, File, Folder, Refused, approval, step, workflow
from chordal.evidence import retention
from chordal.evidence.packing import FEWEST_IN_A_PACK, pack_runs
from chordal.history.files import changes_between
from chordal_shared.errors import ChordalError
from chordal_shared.files.reference import FileRef
from chordal_shared.store.backups import Backups
from chordal_shared.store.files import FILES, file_path
from chordal_shared.store.store import Store
from support.cli import chordal
from support.pipelines import NAMES, Pipeline, count, find, pipeline, shout, written
from support.remotes import bucket


@pytest.fixture
def line(tmp_path):
    return Pipeline(tmp_path)


@pytest.fixture
def first(line):
    return line.run(pipeline, folder=line.data)


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def stored(line):
    return set(tree(line.store / FILES).values())


def make_old(line):
    for path in (line.store / FILES).rglob("*"):
        os.utime(path, (time.time() - 7200,) * 2)


@step
def site(ctx: Context, text: File) -> Folder:
    (ctx.folder / "site" / "empty").mkdir(parents=True)
    (ctx.folder / "site" / "index.txt").write_text(text.read_text() + "!")
    (ctx.folder / "site" / "nothing").touch()
    (ctx.folder / "site" / "latest").symlink_to("index.txt")
    return Folder(ctx.folder / "site")


@workflow
def building(text: File) -> Folder:
    return site(text)


@step
def sizes(ctx: Context, folder: Folder) -> Folder:
    for file in folder.files():
        written(ctx, file.name, f"{file.name} {file.size}")
    return Folder(ctx.folder, "sizes")


@workflow
def sizing(folder: Folder) -> Folder:
    return sizes(folder)


@workflow
def shouting(text: File) -> File:
    return shout(text)


def test_diff_matches_items_by_key_and_names_the_files(line, first):
    line.write({"b 1.txt": "other", "a 0.txt": "new"})
    (line.data / "标本 2.txt").rename(line.data / "标本 3.txt")
    found = line.client.diff(first.id, line.fork(first).id)
    sources = {(one.change, Path(one.name).name) for one in found.source_files}
    assert sources == {
        ("changed", "data"),
        ("changed", "b 1.txt"),
        ("added", "a 0.txt"),
        ("renamed", "标本 3.txt"),
    }
    items = {op.iteration[0]: op for op in found.operations if op.node == "strip"}
    assert sorted(items) == ["a 0.txt", "b 1.txt", "标本 2.txt", "标本 3.txt"]
    changed = items["b 1.txt"]
    assert [str(one) for one in changed.input_files] == [f"{line.data}/b 1.txt has changed"]
    assert [str(one) for one in changed.output_files] == ["b 1.txt has changed"]


def test_diff_and_the_dry_run_name_what_has_changed_inside_a_folder(line, tmp_path):
    first = line.run(sizing, folder=line.data)
    make_old(line)
    line.client.gc()
    line.write({"a 1.txt": "other", "a 0.txt": "new"})
    (line.data / "b 1.txt").unlink()
    inside = ["a 1.txt has changed", "a 0.txt has been added", "b 1.txt has been removed"]
    outside = [f"{line.data}/{change}" for change in inside]
    assert first.continuation("fork").forecast.run[0].why == ", ".join(outside)
    second = line.fork(first)
    found = line.client.diff(first.id, second.id)
    assert list(map(str, found.source_files)) == [f"{line.data} has changed", *outside]
    assert list(map(str, found.output_files)) == ["sizes has changed", *(f"sizes/{one}" for one in inside)]
    first.export(tmp_path / "a")
    second.export(tmp_path / "b")
    assert line.client.diff(tmp_path / "a", tmp_path / "b").output_files == found.output_files


def test_a_fork_equals_a_fresh_run(line, first):
    line.write({"b 1.txt": "other"})
    assert line.client.diff(line.fork(first).id, line.run(pipeline, folder=line.data).id).same


def test_files_of_one_name_are_told_apart_by_their_places():
    old = [FileRef("", "reads", 1, digest, f"/{digest}/reads") for digest in "abc"]
    new = [old[2], FileRef("", "reads", 1, "x", "/b/reads"), FileRef("", "reads", 1, "a", "/moved/reads")]
    assert list(map(str, changes_between(old, new))) == ["/b/reads has changed"]


def test_files_of_a_common_name_in_other_folders_are_not_taken_for_one():
    kept, gone, come = (FileRef("", "r.txt", 1, f"sha256:{each}", f"/d/{each}/r.txt") for each in "abc")
    changes = changes_between([kept, gone], [kept, come])
    assert sorted(map(str, changes)) == ["/d/b/r.txt has been removed", "/d/c/r.txt has been added"]


def test_explain_traces_a_file_to_its_own_sources(line, first):
    found = first.explain(first.result(0)[1].digest)
    assert (found.node, [file.name for file in found.files]) == ("merge", ["merged.txt"])
    assert (
        sorted(file.name for file in found.made_from if file.place is None)
        == ["b 1.txt"] * 2 + ["b 2.txt"] * 2
    )
    assert [file.place for file in found.source_files] == [f"{line.data}/b {part}.txt" for part in (1, 2)]
    assert len(first.explain("result").source_files) == len(NAMES)
    with pytest.raises(Refused, match="has 3 files called 'merged"):
        first.explain("merged.txt")


@step
def report(ctx: Context, counts: list[int]) -> File:
    return written(ctx, "report.txt", str(sum(counts)))


@workflow
def reporting(texts: list[File]) -> File:
    return report(count.map(texts, key="name"))


def test_explain_follows_files_through_plain_values(line):
    run = line.run(reporting, texts=sorted(line.data.iterdir()))
    assert sorted(file.name for file in run.explain("report.txt").source_files) == [f"{n}.txt" for n in NAMES]


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("A 1\nA 3")])
def test_verify_export_and_promote_find_a_stored_file_that_is_not_right(line, first, tmp_path, spoil):
    assert first.verify().intact
    spoil(line.store / (path := file_path(first.result(0)[0].digest)))
    (problem,) = first.verify().problems
    assert problem.file == path
    assert "'merged.txt'" in problem.message
    with pytest.raises(Refused, match="does not verify"):
        first.promote("result", tmp_path / "out")
    with pytest.raises(ChordalError, match=r"merged\.txt"):
        first.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_user_s_file_that_has_changed_since_is_only_noted(line):
    run = line.run(shouting, text=line.data / "a 1.txt")
    line.write({"a 1.txt": "other"})
    found = run.verify()
    assert (found.intact, found.files) == (True, 1)
    assert "a 1.txt has changed" in found.notes[0]


def test_an_export_carries_the_stored_files_and_is_checked_alone(line, tmp_path):
    line.run(building, text=line.data / "a 1.txt").export(folder := tmp_path / "bundle")
    found = line.client.verify(folder)
    assert (found.intact, found.files, found.notes) == (True, 1, [])
    (page,) = (path for path in (folder / "files").iterdir() if path.read_text() == "a 1!")
    page.write_text("a 2!")
    assert [problem.file for problem in line.client.verify(folder).problems] == [f"files/{page.name}"]
    page.unlink()
    assert "is missing" in line.client.verify(folder).problems[0].message


def test_the_commands_print_files(line, first, tmp_path):
    line.write({"b 1.txt": "other"})
    first.export(tmp_path / "a")
    line.fork(first).export(tmp_path / "b")
    assert (
        f"input {line.data}/b 1.txt has changed; output b 1.txt"
        in chordal("diff", "a", "b", cwd=tmp_path).out
    )
    assert f"Sources:\n  {line.data}/a 1.txt" in chordal("explain", "b", "result", cwd=tmp_path).out


def test_one_file_is_promoted_to_a_path_or_into_a_folder(line, tmp_path):
    run = line.run(shouting, text=line.data / "a 1.txt")
    assert run.promote("result", tmp_path / "out" / "x").destination_digest == run.result(0).digest
    run.promote("result", tmp_path / "out")
    run.promote("result", f"{tmp_path}/out/new/")
    assert tree(tmp_path / "out") == dict.fromkeys(["x", "a 1.txt", "new/a 1.txt"], "A 1")
    with pytest.raises(Refused, match="give --overwrite"):
        run.promote("result", line.data)


def test_a_folder_is_promoted_whole(line, tmp_path):
    run = line.run(building, text=line.data / "a 1.txt")
    assert run.promote("result", out := tmp_path / "out").destination_digest == Folder(out).digest
    assert Folder(out).digest == run.result(0).digest
    assert run.promote("result", out).status == "promoted"


def test_a_loop_s_files_keep_their_names_or_get_their_items_keys(first, tmp_path):
    assert first.promote("shout", tmp_path / "each").files == len(NAMES)
    assert tree(tmp_path / "each") == {f"{name}.txt": name.upper() for name in NAMES}
    first.promote("result", tmp_path / "merged")
    assert tree(tmp_path / "merged") == {
        f"{s}/merged.txt": f"{s} 1\n{s} 2".upper() for s in ("a", "b", "标本")
    }


@step
def constant(ctx: Context, row: dict) -> File:
    return written(ctx, "same.txt", "same")


@workflow
def keyed(rows: list[dict]) -> list[File]:
    return constant.map(rows, key="id")


@pytest.mark.parametrize(
    ("keys", "folders"),
    [(["..", "../../x", "/etc"], ["%2E.", "..%2F..%2Fx", "%2Fetc"]), (["a", "A"], ["0-a", "1-A"])],
)
def test_no_key_leads_out_of_the_destination_or_onto_another(line, tmp_path, keys, folders):
    line.run(keyed, rows=[{"id": key} for key in keys]).promote("result", tmp_path / "out")
    assert tree(tmp_path / "out") == {f"{folder}/same.txt": "same" for folder in folders}


@pytest.mark.parametrize("url", [False, True])
def test_overwriting_replaces_an_earlier_promotion_and_spares_other_files(line, first, tmp_path, url):
    out, shared = tmp_path / "out", tmp_path / "shared"
    shared.mkdir()
    (shared / "mine.txt").write_text("mine")
    places = [f"local://{place}" if url else place for place in (out, shared)]
    for place in places:
        first.promote("shout", place)
    line.write({"a 1.txt": "other"})
    (line.data / "a 2.txt").unlink()
    second, before = line.fork(first), tree(out)
    for place in places:
        with pytest.raises(Refused, match="give --overwrite"):
            second.promote("shout", place)
        assert before.items() <= tree(shared).items() and tree(out) == before
    for place in places:
        second.promote("shout", place, overwrite=True)
    assert tree(out) == {f"{name}.txt": name.upper() for name in NAMES[2:]} | {"a 1.txt": "OTHER"}
    assert tree(shared) == tree(out) | {"mine.txt": "mine", "a 2.txt": "A 2"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out", "shared", "store"]


def test_a_link_in_the_destination_is_not_followed(first, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out" / "b").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(Refused, match="symbolic link"):
        first.promote("result", tmp_path / "out", overwrite=True)
    assert tree(tmp_path / "out") == tree(tmp_path / "elsewhere") == {}


def test_gc_frees_the_files_of_removed_runs_and_no_others(line, first):
    before = tree(line.data)
    line.run(building, text=line.data / "b 1.txt")
    kept = line.run(shouting, text=line.data / "a 1.txt")
    kept.promote("result", line.data.parent / "published")
    make_old(line)
    assert line.client.gc().files == 0
    everything = stored(line)
    assert line.client.gc(0, dry_run=True).files == len(everything) - 1
    assert stored(line) == everything
    line.client.gc(0)
    assert (stored(line), tree(line.data), kept.verify().intact) == ({"A 1"}, before, True)


def test_gc_keeps_the_files_of_packed_runs_and_a_user_s_own_in_the_store(line):
    line.write({f"{number}.txt": f"text {number}" for number in range(FEWEST_IN_A_PACK)})
    runs = [line.run(shouting, text=line.data / f"{number}.txt") for number in range(FEWEST_IN_A_PACK)]
    assert pack_runs(line.client.engine, [run.id for run in runs]) == []
    own = [line.store / name for name in (f"{FILES}/mine", "blobs/mine.png", ".partial-results.csv")]
    for path in own:
        path.write_text("mine")
        os.utime(path, (0, 0))
    make_old(line)
    assert line.client.gc().files == 0
    assert line.client.gc(0, keep_last=1).files == FEWEST_IN_A_PACK - 1
    assert stored(line) == {"mine", runs[-1].result(0).read_text()}
    assert all(path.exists() for path in own)


@pytest.mark.long
def test_promote_export_and_gc_on_a_bucket(tmp_path, monkeypatch):
    with bucket(monkeypatch) as server:
        line, out = Pipeline(tmp_path, "s3://reports/store"), Store("s3://reports/out")
        store, mine = Store(line.store), Store("s3://reports/store-mine")
        mine.write("b.txt", b"mine")
        first, theirs = line.run(pipeline, folder=line.data), line.run(caching, text=f"{mine.url}/b.txt")
        first.promote("shout", out.url)
        line.write({"a 1.txt": "other"})
        (line.data / "a 2.txt").unlink()
        second = line.fork(first)
        second.promote("shout", out.url, overwrite=True)
        expected = {f"{name}.txt": name.upper() for name in NAMES[2:]} | {"a 1.txt": "OTHER"}
        assert {name: out.read(name).decode() for name in out.list()} == expected
        second.promote("shout", tmp_path / "out")
        assert tree(tmp_path / "out") == expected
        assert f"{line.data}/a 2.txt has been removed" in map(
            str, line.client.diff(first.id, second.id).source_files
        )

        built = line.run(building, text=line.data / "b 1.txt")
        built.export(tmp_path / "bundle")
        assert line.client.verify(tmp_path / "bundle").intact
        for key in (f"store/{FILES}/00/killed", "store-mine/large"):
            begun = server.client.create_multipart_upload(Bucket="reports", Key=key)
            server.client.upload_part(
                Bucket="reports", Key=key, UploadId=begun["UploadId"], PartNumber=1, Body=b"x"
            )
        assert store.uploads(FILES)[0].last_written() > time.time() - 60
        monkeypatch.setattr(retention, "GRACE", 0)
        done = line.client.gc(0)
        assert (done.removed, done.files, done.leftovers, done.notes) == ([built.id], 3, 1, [])
        assert all(run.verify().intact for run in (first, second, theirs))
        assert line.client.gc(0, cache_older_than=0).files == 1
        assert (mine.read("b.txt"), len(out.list())) == (b"mine", len(expected))
        uploads = server.client.list_multipart_uploads(Bucket="reports")["Uploads"]
        assert [upload["Key"] for upload in uploads] == ["store-mine/large"]


@workflow
def waiting(folder: Folder) -> list[File]:
    shouted = shout.map(find(folder), key="name")
    approval("Are they right?", shouted)
    return shouted


def test_gc_keeps_what_a_live_run_has_and_what_is_about_to_be_committed(line, tmp_path):
    line.write({f"{number}.txt": f"text {number}" for number in range(50)})
    line.run(waiting, folder=line.data)
    files = line.client.files.workspace.store
    for name in ("abandoned", "uncommitted"):
        make_old(line)
        (tmp_path / name).write_text(name)
        files.put(str(tmp_path / name), name, folder=False)
    everything = stored(line)
    assert line.client.gc(0).files == 1
    assert stored(line) == everything - {"abandoned"}


def test_gc_keeps_a_schedule_s_file(line):
    made = line.run(shouting, text=line.data / "a 1.txt").result(0)
    line.client.add_schedule("daily", shouting, "0 0 * * *", inputs={"text": made})
    make_old(line)
    assert len(line.client.gc(0).removed) == 1
    assert stored(line) == {"A 1"}


@step(cache=True)
def cached(ctx: Context, text: File) -> File:
    return written(ctx, "cached", text.read_text() * 2)


@workflow
def caching(text: File) -> File:
    return cached(text)


def test_gc_keeps_a_cached_file_until_its_entry_goes(line):
    line.run(caching, text=line.data / "a 1.txt")
    make_old(line)
    assert line.client.gc(0).files == 0
    assert line.client.gc(0, cache_older_than=0).files == 1


def test_erasing_removes_a_run_s_files_unless_another_has_them(line):
    run = line.run(building, text=line.data / "a 1.txt")
    assert run.erase().files == 3
    assert (stored(line), run.verify().intact) == (set(), True)
    one, _ = (line.run(shouting, text=line.data / "a 1.txt") for _ in range(2))
    assert "1 stored files stay" in one.erase().notes[0]
    assert stored(line) == {"A 1"}


def test_a_backup_copies_each_stored_file_once_and_restores_it(line, tmp_path):
    run = line.run(building, text=line.data / "a 1.txt")
    assert run.verify().intact
    store, backups = Store(str(line.store)), Backups(str(tmp_path / "backups"))
    known, _ = backups.add_files(store, {})
    make_old(line)
    assert backups.add_files(store, known) == (known, 0)
    shutil.rmtree(line.store)
    backups.restore_files(known, store)
    found = run.verify()
    assert (found.intact, found.files) == (True, 1)


@step
def echo(value: dict) -> dict:
    return value


@workflow
def echoing(value: dict) -> dict:
    return echo(value)


def test_data_that_only_looks_like_a_file_is_not_followed(line, first, tmp_path):
    real = first.result(0)[0].to_json()
    run = line.run(echoing, value=real | {"name": "../forged", "folder": True})
    assert run.verify().intact
    run.export(tmp_path / "bundle")
    assert not (tmp_path / "bundle" / "files").exists()
    run.promote("result", tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["name"] == "../forged"
    assert line.client.gc().notes == []
