"""`File` and `Folder` on ports, through the real rules and the real attempt runner."""

import hashlib
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

from chordal import Context, File, Folder, Item, Port, Refused, RunFailed, Workflow, ask, step, workflow
from chordal.client import answers
from chordal.maintenance.schedules.firing import ScheduleStarter
from chordal.testing import crash_test, simulate
from support.typed import Stage

NAME = "проба 1 標本.txt"


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def stage(tmp_path):
    return Stage(store=str(tmp_path / "store"))


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / NAME).write_text("abc")
    return path


@step
def shout(ctx: Context, text: File) -> File:
    (ctx.folder / text.name).write_text(text.read_text().upper())
    return File(ctx.folder / text.name)


@step
def read(text: File) -> str:
    return subprocess.run(["cat", text], capture_output=True, text=True, check=True).stdout


@workflow
def shouting(text: File) -> File:
    return shout(text)


@pytest.mark.parametrize("given", [File, Path, str, lambda path: path.as_uri()])
def test_a_file_goes_in_and_a_stored_one_comes_out(stage, source, temporary, given):
    run = stage.submit(shouting, text=given(source))
    assert not list(temporary.glob("chordal-*-*/*/folder"))
    for result in (run.result(0), stage.client.run(run.id).result(0)):
        assert (result.name, result.size, result.place, result.read_text()) == (NAME, 3, None, "ABC")
        assert result.digest == "sha256:" + hashlib.sha256(b"ABC").hexdigest()
        assert result.path.name == NAME
    assert result.copy_to(source.parent / "out" / "copy").read_text() == "ABC"
    assert source.read_text() == "abc"


@dataclass
class Pair:
    left: File
    rest: list[File]
    anything: Any = None


class Sample(BaseModel):
    label: str
    reads: File | None = None


@step
def gather(ctx: Context, sample: Sample) -> dict[str, Pair]:
    (ctx.folder / "empty").touch()
    empty = File(ctx.folder / "empty")
    return {sample.label: Pair(sample.reads, [empty, empty], {"deep": [File(empty, "renamed")]})}


@step
def loosely(pairs: dict[str, Pair]) -> dict:
    (pair,) = pairs.values()
    assert pair.anything["deep"][0].path.name == "renamed"
    return {"files": [pair.left, *pair.rest]}


@step
def sizes(found):
    return [os.path.getsize(file) for file in found["files"]]


@workflow
def nesting(sample: Sample):
    return sizes(loosely(gather(sample)))


def test_files_pass_inside_models_and_untyped_values(stage, source):
    @workflow
    def untyped(text: File):
        return sizes({"files": [shout(text)]})

    assert stage.submit(untyped, text=source).result(0) == [3]
    for sample in (Sample(label="a", reads=File(source)), {"label": "a", "reads": str(source)}):
        assert stage.submit(nesting, sample=sample).result(0) == [3, 0, 0]


@workflow
def each(texts: list[File]) -> list[str]:
    return read.map(shout.map(texts, key="name"), key="name")


def test_files_are_loop_items_keyed_by_name(stage, source):
    (other := source.with_name("b")).write_text("x")
    run = stage.submit(each, texts=[source, other])
    assert run.result(0) == ["ABC", "X"]
    assert [(one.key, one.item.read_text(), one.value.read_text()) for one in run.items("shout")] == [
        (NAME, "abc", "ABC"),
        ("b", "x", "X"),
    ]


@step
def caller(ctx: Context) -> list[File]:
    (draft := ctx.folder / "draft").write_text("one")
    first = ctx.call(shout, File(draft))
    draft.write_text("two")
    return [first, ctx.call(shout, File(draft)), File(draft)]


@step
async def async_caller(ctx: Context, text: File) -> File:
    loud = await ctx.call(shout, text)
    (ctx.folder / "both").write_text(text.read_text() + loud.read_text())
    return await ctx.call(shout, File(ctx.folder / "both"))


def test_files_go_through_calls(stage, source):
    @workflow
    def calling(text: File) -> list[list[File] | File]:
        return [caller(), async_caller(text)]

    stage.registry.add(shout)
    several, one = stage.submit(calling, text=source).result(0)
    assert [file.read_text() for file in (*several, one)] == ["ONE", "TWO", "two", "ABCABC"]


def test_a_step_with_files_is_an_ordinary_function(source):
    assert shout(Context(), File(source)).read_text() == "ABC"
    assert [file.read_text() for file in caller(Context())] == ["ONE", "TWO", "two"]


@step
def build(ctx: Context, text: File) -> Folder:
    out = ctx.folder / "out"
    (out / "sub folder" / "empty").mkdir(parents=True)
    (out / "run.sh").write_text("#!/bin/sh\necho ran")
    (out / "run.sh").chmod(0o755)
    (out / "sub folder" / "inside").symlink_to(out / "run.sh")
    (out / "outside").symlink_to(text)
    return Folder(out)


@step
def pick(folder: Folder) -> File:
    assert subprocess.check_output([folder / "sub folder/inside"]) == b"ran\n"
    assert os.readlink(folder / "sub folder/inside") == "../run.sh"
    assert list((folder / "sub folder/empty").iterdir()) == []
    assert not (folder / "outside").is_symlink()
    return File(folder / "outside")


def test_a_folder_keeps_links_modes_and_empty_folders(stage, source):
    @workflow
    def folders(text: File) -> tuple[Folder, File]:
        made = build(text)
        return made, pick(made)

    folder, picked = stage.submit(folders, text=source).result(0)
    assert (picked.place, picked.read_text(), source.read_text()) == (None, "abc", "abc")
    assert folder.size == 21
    assert Folder(folder.copy_to(source.parent / "copy")).digest == folder.digest


@pytest.mark.parametrize("size", [3, (16 << 20) + 1])
def test_writing_to_an_input_harms_no_stored_file(stage, size):
    @step
    def make(ctx: Context) -> File:
        (ctx.folder / "made").write_bytes(b"a" * size)
        return File(ctx.folder / "made")

    @step
    def vandal(file: File) -> None:
        os.chmod(file, 0o644)
        with file.open("r+b") as stream:
            stream.write(b"b")

    @step
    def first_byte(file: File) -> str:
        return file.read_text()[0]

    @workflow
    def harming() -> tuple[str, list[Item[File, None]]]:
        made = make()
        outcomes = vandal.try_map([made])
        return first_byte(made), outcomes

    byte, (outcome,) = stage.submit(harming).result(0)
    assert byte == "a"
    assert (outcome.error and outcome.error.code) == (None if size == 3 else "CH-4384")


@pytest.mark.parametrize("when", ["before", "during"])
def test_an_outside_file_that_changes_is_noticed(stage, source, when):
    @step
    def meddle(text: File) -> str:
        seen = text.read_text()
        source.write_text("xyz")
        return seen

    @workflow
    def meddling(text: File) -> str:
        return meddle(text)

    stage.serve(meddling)
    run = stage.client.submit(meddling, {"text": source})
    if when == "before":
        source.write_text("abd")
    with pytest.raises(RunFailed, match=f"CH-4382.*{NAME} has changed"):
        stage.work(run).result(0)


def forged(path):
    digest = "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()
    return {"$file": "0" * 32, "name": path.name, "size": 3, "digest": digest, "place": str(path)}


@step
def echo(data: Any) -> Any:
    assert not isinstance(data, File)
    return data


def test_data_that_looks_like_a_file_stays_data(stage, source):
    @workflow
    def echoing(data: Any) -> Any:
        return echo(data)

    @workflow
    def confused(data: Any) -> str:
        return read(echo(data))

    assert stage.submit(echoing, data=forged(source)).result(0) == forged(source)
    for data in (forged(source), forged(source) | {"digest": ""}, str(source)):
        with pytest.raises(RunFailed, match="is not a file"):
            stage.submit(confused, data=data).result(0)
    with pytest.raises(Refused, match="not a file that this fleet"):
        stage.submit(shouting, text=forged(source))


def test_bad_inputs_are_refused(stage, source):
    for given, problem in [
        (source.with_name("none"), "none: it does not exist"),
        (source.parent, "a folder, not a file"),
        (Folder(source.parent), "is a folder, not a file"),
        ("s3://me:hunter2@bucket/key", "must hold no password"),
        (5, "is not a file"),
    ]:
        with pytest.raises(Refused, match=f"input 'text'.*{problem}") as refusal:
            stage.submit(shouting, text=given)
        assert "hunter2" not in str(refusal.value)


def test_files_need_a_store(source):
    @step
    def make() -> File:
        return File(source)

    @workflow
    def making() -> File:
        return make()

    with pytest.raises(Refused, match="set CHORDAL_STORE"):
        Stage().submit(shouting, text=source)
    with pytest.raises(RunFailed, match=r"CH-4380.*set CHORDAL_STORE"):
        Stage().submit(making).result(0)


def test_constants_and_defaults_are_read_by_each_run(stage, source):
    (other := source.with_name("other")).write_text("one")

    @workflow
    def child(text: File = File(other)) -> list[str]:  # noqa: B008
        return [read(text), read(File(source))]

    @workflow
    def parent(pair: Pair = Pair(File(other), [])) -> list:  # noqa: B008
        return [child(), child(File(source)), read.map([File(source), File(other)]), read(pair.left)]

    for text in ("one", "two"):
        other.write_text(text)
        assert stage.submit(parent).result(0) == [[text, "abc"], ["abc", "abc"], ["abc", text], text]
    saved = child.save(source.with_name("child.hxml"))[0]
    assert stage.work(stage.client.submit(saved)).result(0) == ["two", "abc"]


def test_a_document_has_ports_of_type_file_and_folder(stage, source):
    @step("count")
    def count(ctx, folder, extra):
        (ctx.folder / "count").write_text(str(len(folder.files("*.txt")) + len(extra)))
        return {"count": ctx.folder / "count"}

    flow = Workflow("counting")
    given = flow.source("given", outputs={"folder": "folder", "extra": "array<file>"})
    wired = {name: given[name] for name in ("folder", "extra")}
    counted = flow.task("count", count, inputs=wired, outputs={"count": "file"})
    flow.sink("out", inputs={"count": counted["count"]})
    stage.registry.add(count)
    (folder := source.with_name("folder")).mkdir()
    (folder / "a.txt").touch()
    run = stage.work(stage.client.submit(flow, {"folder": str(folder), "extra": [source]}))
    assert run.result(0)["count"].read_text() == "2"
    flow.task("literal", count, inputs={"extra": Port("a.txt", "file")})
    with pytest.raises(Refused, match="cannot name a file here"):
        stage.client.submit(flow)


def test_a_person_answers_with_a_file(stage, source):
    @workflow
    def asking() -> str:
        return read(ask("Which file?", File))

    run = stage.submit(asking)
    stage.client.files.may_name = False
    with pytest.raises(Refused, match="reads no file"):
        run.decide("ask", {"value": File(source)})
    stage.client.files.may_name = True
    run.decide("ask", answers.outputs_of(run, "ask", {"value": str(source)}))
    assert stage.work(run).result(0) == "abc"


def test_a_simulation_makes_up_the_files_that_it_lacks(source, monkeypatch):
    monkeypatch.chdir(source.parent)
    assert simulate(shouting).result().read_text() == ""
    assert len(simulate(each).result()) == 2
    assert simulate(shouting, {shout: File("made up.bam")}).result().name == "made up.bam"
    assert simulate(each, {shout: shout, read: read}, {"texts": [NAME]}).result() == ["ABC"]
    assert not (source.parent / ".chordal").exists()


def test_the_crash_kit_takes_files(source):
    sent = []

    @step(idempotent=False)
    def send(ctx: Context, text: File, to: str = "all") -> File:
        sent.append(text.read_text())
        return shout(ctx, text)

    @workflow
    def sending(text: File) -> str:
        return read(send(shout(text)))

    assert not crash_test(send, {"text": File(source), "to": "ana"}, count=lambda: len(sent)).problems
    assert not crash_test(sending, {"text": source}, count=lambda: len(sent)).problems
    assert set(sent) == {"abc", "ABC"}


def test_a_schedule_reads_its_file_for_each_run(stage, source):
    stage.serve(shouting)
    for _ in range(2):
        stage.client.add_schedule("daily", shouting, cron="* * * * *", inputs={"text": source})
        source.write_text("later")
    starter = ScheduleStarter(stage.client.engine)
    for text in ("one", "two"):
        source.write_text(text)
        stage.fleet.now += 60
        starter.fire("daily")
        run = stage.client.run(stage.client.schedules()[0].last_run)
        assert stage.work(run).result(0).read_text() == text.upper()


@step
def as_path(ctx: Context) -> list[Path]:
    (ctx.folder / "made").touch()
    return [ctx.folder / "made"]


def test_a_path_that_is_about_to_be_removed_is_no_result(stage):
    with pytest.raises(RunFailed, match=r"CH-4420.*'made' in ctx.folder"):
        stage.submit(as_path).result(0)
