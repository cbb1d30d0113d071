"""Resume and fork redo exactly what a change to a file reaches."""

import os
import shutil
import time
from pathlib import Path

import pytest

from chordal import Context, File, Refused, StepError, step, workflow
from chordal.cli.forecast_report import describe_forecast
from chordal_shared.store.files import file_path
from support.pipelines import CALLS, Pipeline, count, group, merge, merged, pipeline, shout, strip, written
from support.servers import wait_until


@pytest.fixture
def line(tmp_path):
    return Pipeline(tmp_path)


def operations(entries):
    return sorted(entry.operation.partition("=")[2].partition("]")[0] or entry.node for entry in entries)


def test_with_nothing_changed_nothing_runs_even_if_the_files_were_touched(line):
    first = line.run(pipeline, folder=line.data)
    for path in line.data.iterdir():
        path.write_bytes(path.read_bytes())
    forecast = first.continuation("fork").forecast
    assert (forecast.run, forecast.follow, forecast.drop) == ([], [], [])
    assert line.fork(first).result(0) == first.result(0)
    assert CALLS == []


def test_only_changed_and_new_files_run_with_the_merges_that_they_reach(line):
    first = line.run(pipeline, folder=line.data)
    line.write({"b 1.txt": "other", "a 0.txt": "new"})
    second = line.fork(first)
    expected = [f"{stage} {name}" for stage in ("strip", "shout") for name in ("a 0.txt", "b 1.txt")]
    assert sorted(CALLS) == sorted([*expected, "find", "group", "merge a", "merge b"])
    assert second.result(0) == line.run(pipeline, folder=line.data).result(0)
    line.fork(second)
    assert CALLS == []


@workflow
def given_and_merged(texts: list[File]) -> list[File]:
    return merged.map(group(shout.map(strip.map(texts))), key="name")


def test_the_dry_run_names_the_later_steps_that_a_change_reaches(line):
    first = line.run(given_and_merged, texts=sorted(line.data.iterdir()))
    line.write({"b 1.txt": "other"})
    forecast = first.continuation("fork").forecast
    assert [entry.operation for entry in (*forecast.run, *forecast.follow) if "[" in entry.operation] == [
        "strip-each[=b 1.txt]/strip",
        "shout-each[=b 1.txt]/shout",
        "merged-each[=b]/merged/merge",
    ]


@step
def load(day: int) -> list[str]:
    return ["good", "bad"]


@step
def check(row: str) -> None:
    if row == "bad":
        raise StepError("it is bad")


@workflow
def checking(day: int) -> None:
    check.try_map(load(day), key=".")


def test_the_forecast_says_when_a_list_with_failed_items_is_not_loaded_again(line):
    first = line.run(checking, day=1)
    assert "add --rerun load" in describe_forecast(first.continuation("resume").forecast)
    assert first.continuation("fork", rerun=["load"]).forecast.unread == []


def test_a_step_that_gives_the_same_content_stops_the_change(line):
    first = line.run(pipeline, folder=line.data)
    line.write({"b 1.txt": "  b 1\n"})
    line.fork(first)
    assert CALLS == ["find", "strip b 1.txt"]


@workflow
def given(texts: list[File]) -> list[int]:
    return count.map(shout.map(texts))


def test_the_dry_run_names_each_changed_added_renamed_and_removed_file(line):
    first = line.run(given, texts=sorted(line.data.iterdir()))
    line.write({"a 1.txt": "other", "a 0.txt": "new"})
    (line.data / "b 1.txt").rename(line.data / "b 9.txt")
    (line.data / "标本 1.txt").unlink()
    forecast = first.continuation("fork", inputs={"texts": sorted(line.data.iterdir())}).forecast
    assert operations(forecast.run) == ["a 0.txt", "a 1.txt", "b 9.txt"]
    assert operations(forecast.drop) == ["b 1.txt", "标本 1.txt"]
    assert forecast.run[1].why == f"{line.data}/a 1.txt has changed"
    assert len(forecast.reuse) == 3


def test_a_run_s_input_is_read_again_and_one_that_has_gone_is_refused(line):
    first = line.run(given, texts=sorted(line.data.iterdir()))
    line.write({"a 1.txt": "longer than it was"})
    assert line.fork(first).result(0)[0] == 18
    assert CALLS == ["shout a 1.txt", "count a 1.txt"]
    (line.data / "a 2.txt").unlink()
    with pytest.raises(Refused, match=r"input 'texts'.*a 2\.txt: it does not exist"):
        first.fork()


def test_files_that_have_only_moved_are_not_done_again(line, tmp_path):
    first = line.run(given, texts=sorted(line.data.iterdir()))
    moved = Path(shutil.move(line.data, tmp_path / "moved"))
    line.fork(first, texts=sorted(moved.iterdir()))
    assert CALLS == []


def test_a_resume_runs_the_mended_item_and_no_other(line):
    line.write({"b 2.txt": "bad"})
    first = line.run(pipeline, folder=line.data)
    assert first.status().outcome == "failed"
    line.write({"b 2.txt": "good"})
    done = {call for call in CALLS if call.startswith("strip") and call != "strip b 2.txt"}
    CALLS.clear()
    assert line.stage.work(first.resume()).status().outcome == "succeeded"
    assert "strip b 2.txt" in CALLS
    assert done.isdisjoint(CALLS)


def test_a_stored_file_that_has_gone_is_made_again_and_nothing_after_it(line):
    first = line.run(given, texts=sorted(line.data.iterdir()))
    (line.store / file_path(first.items("shout")[0].value.digest)).unlink()
    (entry,) = first.continuation("fork").forecast.run
    assert entry.why == "its output a 1.txt has gone from the store"
    line.fork(first)
    assert CALLS == ["shout a 1.txt"]


@step
def save(text: File, to: str) -> File:
    CALLS.append("save")
    return File(shutil.copy(text, to))


@workflow
def saving(text: File, to: str) -> int:
    return count(save(text, to + "/saved"))


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("edited")])
def test_an_outside_output_that_is_deleted_or_edited_is_made_again(line, tmp_path, spoil):
    first = line.run(saving, text=line.data / "a 1.txt", to=str(tmp_path))
    spoil(tmp_path / "saved")
    line.fork(first)
    assert CALLS == ["save"]
    assert (tmp_path / "saved").read_text() == "a 1"


@step
def find_in(folder: str) -> list[File]:
    CALLS.append("find")
    return [File(path) for path in sorted(Path(folder).iterdir())]


@workflow
def found(folder: str) -> list[int]:
    return count.map(find_in(folder))


def test_a_step_that_found_files_looks_again_when_their_folder_changes(line):
    run = line.run(found, folder=str(line.data))
    run = line.fork(line.fork(run))
    assert CALLS == []
    ended = time.time()
    wait_until(
        lambda: (
            line.write({"a 0.txt": "new"}) or os.utime(line.data) or line.data.stat().st_ctime > ended + 0.01
        )
    )
    line.fork(run)
    assert CALLS == ["find", "count a 0.txt"]


@step
def index(text: File, path: str) -> str:
    CALLS.append("index")
    shutil.copy(text, path)
    return path


@step
def look_up(ctx: Context, text: File, path: str) -> File:
    CALLS.append("look_up")
    return written(ctx, "found", text.read_text() + Path(path).read_text())


@workflow
def indexed(reference: File, text: File, path: str) -> File:
    return look_up(text, index(reference, path))


def test_a_path_beside_a_file_is_still_not_trusted(line, tmp_path):
    inputs = {
        "reference": line.data / "a 1.txt",
        "text": line.data / "b 1.txt",
        "path": str(tmp_path / "index"),
    }
    first = line.run(indexed, **inputs)
    line.write({"a 1.txt": "other"})
    assert line.fork(first).result(0).read_text() == "b 1other"


@step
def prepare() -> str:
    CALLS.append("prepare")
    return "table"


@workflow
def prepared(text: File) -> File:
    return merge(prepare(), [strip(text)])


def test_a_step_that_takes_more_than_files_follows_a_plain_step_that_ran_again(line):
    first = line.run(prepared, text=line.data / "a 1.txt")
    line.fork(first, rerun=["prepare"])
    assert CALLS == ["prepare", "merge table"]
    line.fork(first, rerun=["strip"])
    assert CALLS == ["strip a 1.txt"]
