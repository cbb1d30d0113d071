import json
import runpy
import shutil
from pathlib import Path

import pytest

from chordal import Workflow
from support.cli import chordal
from support.reuse import STEPS, payees

PIPELINE = Path(__file__).parents[2] / "examples" / "pipeline"


def names(found):
    return [each["operation"] for each in found]


@pytest.mark.long
def test_the_pipeline_runs_only_the_files_that_changed(tmp_path):
    shutil.copytree(PIPELINE, tmp_path, dirs_exist_ok=True)
    corpus = runpy.run_path(str(PIPELINE / "corpus.py"))
    corpus["write"](tmp_path / "texts", 32)

    def run(run_id):
        """The report, and the cached steps that had to run."""
        given = ("pipeline.py:pipeline", "--input=folder=texts", "-c2", f"--id={run_id}")
        chordal("run", *given, cwd=tmp_path, expect=0)
        chordal("promote", run_id, "result", f"{run_id}.json", cwd=tmp_path, expect=0)
        trace = chordal("trace", run_id, "--json", cwd=tmp_path, expect=0).json
        missed = {event["operation"] for event in trace if event.get("cache") == "miss"}
        return json.loads((tmp_path / f"{run_id}.json").read_bytes()), missed

    def words(sample):
        return sum(len(path.read_bytes().split()) for path in tmp_path.glob(f"texts/{sample}_*"))

    assert run("before")[0] == {name: words(name) for name in ("Zoë Müller 0", "Київ north 1")}
    (tmp_path / "texts" / "Київ north 1_01.txt").write_bytes("\ufeff一\r\n二\r\n".encode())
    (tmp_path / "texts" / "-new 'one'_1.txt").write_text("a b c")
    report, missed = run("after")
    assert report == {name: words(name) for name in ("-new 'one'", "Zoë Müller 0", "Київ north 1")}
    assert len(missed) == 2 * 3 + 2 + 1 and not any("Zo" in operation for operation in missed)


@pytest.mark.long
def test_resume_fork_and_replay_in_local_mode(tmp_path, book):
    def command(*arguments, expect=0):
        return chordal(*arguments, f"--steps={STEPS}", "-c1", cwd=tmp_path, expect=expect)

    def listing(*given):
        return "--input=payees=" + json.dumps(payees(*given)["payees"])

    (tmp_path / "payouts.hxml").write_bytes(book.payouts().to_bytes())
    book.set("closed-bo")
    command("run", "payouts.hxml", listing("ann", "bo"), "--id=day", expect=1)
    book.set()

    assert names(command("resume", "day", "--dry-run", "--json").json["run"]) == ["each[1]/pay"]
    resumed = command("resume", "day", "--json").json
    assert (resumed["outcome"], resumed["lineage"]["source"]) == ("succeeded", "day")
    refused = command("fork", "day", listing("bo", "ann"), expect=1)
    assert "CH-1042" in refused.err and "each[0]/pay" in refused.err
    forked = command("fork", "day", "payouts.hxml", listing("ann", "bo", "cy"), "--id=more")
    assert "1 will run:\n  each[2]/pay" in forked.err and "a fork of day" in forked.out
    assert "replay of more: match" in command("replay", "more").out
    assert book.paid() == ["ann", "bo", "cy"]


@pytest.mark.long
def test_an_edited_prompt_is_a_miss_and_no_cache_runs_the_step(tmp_path):
    ask = "@step('ask')\ndef ask():\n    from prompts import TEXT\n    return {'v': TEXT}"
    (tmp_path / "steps.py").write_text(f"from chordal import step\n{ask}")
    flow = Workflow("asks")
    flow.sink("end", inputs={"v": flow.task("ask", "ask", outputs=["v"], cache=True)["v"]})
    flow.save(tmp_path / "asks.hxml")

    def run(*more):
        return chordal("run", "asks.hxml", "--steps=steps.py", "-c1", "--json", *more, cwd=tmp_path).json

    (tmp_path / "prompts.py").write_text("TEXT = 'one'")
    run()
    assert [len(run("--dry-run", *more)["reuse"]) for more in ([], ["--no-cache"])] == [1, 0]
    (tmp_path / "prompts.py").write_text("TEXT = 'another'")
    assert run()["outputs"] == {"v": "another"}
