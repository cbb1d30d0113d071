import os
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from chordal import Context, File, Folder, Refused, RunFailed, command, list_files, workflow
from chordal_shared.errors import ChordalError
from chordal_shared.model.records import Operation
from chordal_shared.steps.definition import BadStep
from chordal_shared.steps.registry import Registry
from chordal_workers.backends import processes
from support.performing import outputs_of, perform
from support.remotes import s3_server
from support.typed import Stage

TEXT = {"stdout": "string"}
NAMES = ["-rf", "a b.txt", 'it\'s "$(touch made)" > x', "line\nbreak.txt", "{out} [1].txt", "名前.txt"]


class ShellStage(Stage):
    def serve(self, flow):
        self.registry = Registry(allow=["*"])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in [1]").mkdir()
    for name in NAMES:
        Path("in [1]", name).write_text("b\na\nb\n")

    def run(flow, **inputs):
        return ShellStage(store=str(tmp_path / "store")).submit(flow, **inputs).result(0)

    return run


def shell(line, inputs=None, config=None, **options):
    return perform("chordal.shell", inputs, config={"command": line, **(config or {})}, **options)


@command("sort < {text} | uniq > {out}", out="{text.stem}.sorted", cpus=1)
def distinct(text: File) -> File: ...


@command("cat {parts} | head -n {most}")
def joined(parts: list[File], most: int = 100) -> File: ...


def test_files_with_any_name_go_through_commands(run):
    @workflow
    def flow(folder: str) -> tuple[list[File], File]:
        each = distinct.map(list_files("*", under=folder), key="name")
        return each, joined(each)

    each, whole = run(flow, folder="in [1]")
    assert [file.name for file in each] == [f"{os.path.splitext(name)[0]}.sorted" for name in NAMES]
    assert whole.read_text() == "a\nb\n" * len(NAMES)
    assert sorted(os.listdir()) == ["in [1]", "store"]


def test_an_empty_list_gives_no_argument_and_no_input(run):
    @workflow
    def flow() -> File:
        return joined(list_files("*.none"))

    assert run(flow).read_bytes() == b""


@command("gzip -k {text}")
def packed_beside(text: File) -> File: ...


@command("sed /./d {text}")
def emptied(text: File) -> File: ...


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_command_that_writes_beside_its_input_gives_no_empty_result(run, is_stored):
    @workflow
    def flow(text: File) -> File:
        return packed_beside(distinct(text) if is_stored else text)

    with pytest.raises(RunFailed, match=r"CH-4400.*printed nothing for \{out\}, and wrote 'a b\.\w+\.gz'"):
        run(flow, text=File("in [1]/a b.txt"))


@pytest.mark.parametrize(("line", "deed"), [("sed -i s/a/aa/ {text}", "changed"), ("gzip {text}", "removed")])
def test_a_command_that_works_in_place_gives_no_empty_result(run, line, deed):
    @command(line, name=f"in_place_{deed}")
    def in_place(text: File) -> File: ...

    @workflow
    def flow(text: File) -> File:
        return in_place(distinct(text))

    with pytest.raises(RunFailed, match=f"CH-4400.*printed nothing.*{deed} 'a b.sorted'"):
        run(flow, text=File("in [1]/a b.txt"))


@command("cat {text}", out="all.txt", cache=True)
def named(text: File) -> File: ...


def test_a_file_with_the_name_of_a_command_s_output_is_no_reason_to_run_it_again(run, tmp_path):
    @workflow
    def flow(text: File) -> File:
        return named(text)

    stage, text = ShellStage(store=str(tmp_path / "store")), File("in [1]/a b.txt")
    stage.submit(flow, text=text).result(0).copy_to("all.txt")
    assert stage.submit(flow, text=text).read(lambda view: view.get("named", Operation)).reused == "cache"


def test_a_command_may_print_nothing_beside_older_files_of_a_like_name(run):
    @workflow
    def flow(text: File) -> File:
        return emptied(text)

    Path("in [1]/a b.txt.gz").touch()
    assert run(flow, text=File("in [1]/a b.txt")).read_bytes() == b""


@dataclass
class Indexed:
    data: File
    index: File


def test_a_command_returns_folders_lists_models_and_numbers(run):
    @command("split -l 2 {text} {out}/part-")
    def as_folder(text: File) -> Folder: ...

    @command("split -l 2 {text} {out}/part-")
    def as_list(text: File) -> list[File]: ...

    @command("cp {text} {out.data} && wc -l < {text} > {out.index}", out={"data": "{text.name}"})
    def indexed(text: File) -> Indexed: ...

    @command("grep -c z {text}", ok=[1])
    def matches(text: File) -> int: ...

    @command("echo {text.name}")
    def say(text: File) -> None: ...

    @workflow
    def flow(text: File) -> tuple[Folder, list[File], Indexed, int]:
        say.map([text])
        return as_folder(text), as_list(text), indexed(text), matches(text)

    folder, parts, both, count = run(flow, text=File("in [1]/a b.txt"))
    assert (folder.name, sorted(os.listdir(folder))) == ("a b", ["part-aa", "part-ab"])
    assert [part.read_text() for part in parts] == ["b\na\n", "b\n"]
    assert (both.data.name, both.index.name, int(both.index.read_text()), count) == (
        "a b.txt",
        "a b.index",
        3,
        0,
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cat {text} | false | cat > {out}", "'false' exited with status 1"),
        ("false && cp {text} {out}", "'false' exited"),
        ("true {text} {out}", "did not make the file"),
        ("echo {out} > {text}", "must begin with an output"),
        ("cat {text} > {text.name}", "must begin with an output"),
        ("cat {text.nmae} > {out}", "a file has name"),
        ("cat {txet} > {out}", "there are {out}, {text}"),
        ("sh -c 'cat {text} > {out}'", "would become code"),
        ("cat {text} > {out} || true", "cannot hold"),
        ("cat {text} > {out} |", "lacks a program"),
        ("cat {text} >", "no file after"),
    ],
)
def test_a_command_that_goes_wrong_says_how(run, line, words):
    @command(line)
    def broken(text: File) -> File: ...

    with pytest.raises((RunFailed, Refused)) as error:
        run(broken, text=File("in [1]/a b.txt"))
    assert words in str(error.value) and Path("in [1]/a b.txt").read_text() == "b\na\nb\n"


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("yes | head -n 1", "y\n"),
        ("echo '|' \\> \"&&\" >chr1 {x}", "| > && >chr1 |\n"),
        ("sh -c 'echo e >&2' 2>&1 | tr e E && echo no >/dev/null && echo {x}", "E\n|\n"),
        ("printf %s. n={list} {list}", "n=1.n=a b.1.a b."),
    ],
)
def test_only_the_command_s_own_operators_count(line, printed):
    assert outputs_of(shell(line, {"x": "|", "list": [1, "a b"]}, outputs=TEXT)) == {"stdout": printed}


def test_a_pipeline_that_has_begun_is_never_said_to_have_done_nothing():
    assert shell("true | ./no-such-program").ending == "raised"
    assert shell("true && false", config={"exit.1": "declined not_found"}).ending == "raised"
    assert shell("echo {x}", {"x": ["a", "-n"]}).ending == "declined"


def test_a_supervisor_is_used_again_and_replaced_when_it_has_gone():
    def supervisor():
        return int(outputs_of(shell("sh -c 'echo $PPID'", outputs=TEXT))["stdout"])

    processes._Supervisor.dismiss_idle()
    first = supervisor()
    descriptors = psutil.Process(first).num_fds()
    assert supervisor() == first and psutil.Process(first).num_fds() <= descriptors + 1
    os.kill(first, signal.SIGKILL)
    assert supervisor() != first
    assert "was killed" in shell("sh -c 'kill -9 $PPID'").failure.message


def test_a_command_has_no_body_and_runs_only_in_a_workflow():
    def with_body() -> None:
        print("never")

    def with_context(ctx: Context) -> None: ...

    for function in (with_body, with_context):
        with pytest.raises(BadStep):
            command("true")(function)
    with pytest.raises(Refused):
        distinct(File("a"))


def test_a_listing_has_each_file_once_and_no_hidden_one(tmp_path):
    for name in ("b.txt", "a/z.txt", "a/.hidden.txt", "folder.txt/c.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert [file.place for file in list_files(f"{tmp_path}/**/*.txt")] == [
        str(tmp_path / name) for name in ("a/z.txt", "b.txt")
    ]


def test_braces_in_a_pattern_are_alternatives(tmp_path):
    (folder := tmp_path / "{a,b}").mkdir()
    for name in ("s_R1.fq", "s_R2.fq", "s_R3.fq"):
        (folder / name).touch()
    assert [file.name for file in list_files("*_R{2,1,1}.fq", under=str(folder))] == ["s_R1.fq", "s_R2.fq"]


@pytest.mark.parametrize(
    "line", ["sort {text} > s.txt", "sort -o s.txt {text}", "sort --output=s.txt {text}"]
)
def test_a_command_that_would_leave_its_file_empty_is_refused(run, line):
    @command(line, out="s.txt")
    def misled(text: File) -> File: ...

    with pytest.raises(ChordalError, match=r"write \{out\} in place of"):
        run(misled, text=__file__)


@pytest.mark.parametrize("pattern", ["missing/*.txt", "", "ftp://localhost/*"])
def test_a_listing_that_cannot_be_meant_fails(run, pattern):
    with pytest.raises(RunFailed, match="CH-4401"):
        run(list_files, pattern=pattern)


def test_the_policy_decides_where_a_listing_may_look(tmp_path):
    (tmp_path / "policy.toml").write_text('[effects]\nallow = ["files"]\n')
    settings = {"policy": str(tmp_path / "policy.toml"), "store": str(tmp_path / "store")}

    def listing(pattern):
        options = {"outputs": {"found": "array<file>"}, "effects": ("files",), "settings": settings}
        return perform("chordal.list_files", {"pattern": pattern}, **options)

    assert [file["name"] for file in outputs_of(listing(f"{tmp_path}/*.toml"))["found"]] == ["policy.toml"]
    assert listing("s3://reports/*").failure.code == "CH-4201"


@pytest.mark.long
def test_a_bucket_is_listed_as_a_folder_is(monkeypatch):
    import fsspec.config

    with s3_server() as s3:
        key, _, secret = s3.credential.partition(":")
        monkeypatch.setitem(
            fsspec.config.conf, "s3", {"key": key, "secret": secret, "endpoint_url": s3.endpoint}
        )
        for name in ("in [1]/b 名.txt", "in [1]/a/z.txt", "in [1]/.hidden.txt", "in [1]/c.csv"):
            s3.client.put_object(Bucket=s3.bucket, Key=name, Body=b"text")
        under = f"s3://{s3.bucket}/in [1]"
        assert [file.place for file in list_files("**/*.txt", under)] == [
            f"{under}/a/z.txt",
            f"{under}/b 名.txt",
        ]
        assert [file.size for file in list_files("*.csv", under)] == [4]
