"""The triage and saga examples, run as their READMEs say."""

import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from support.cli import chordal, finished, started
from support.servers import ROOT, wait_until

ITEMS = 'items=["lamp", "chair"]'


def copy_of(name, tmp_path):
    return shutil.copytree(
        ROOT / "examples" / name, tmp_path / name, ignore=shutil.ignore_patterns(".*", "*.db")
    )


@pytest.fixture
def triage(tmp_path):
    folder = copy_of("triage", tmp_path)
    with subprocess.Popen(
        [sys.executable, "model.py", "0"], cwd=folder, stdout=subprocess.PIPE, text=True
    ) as model:
        try:
            document = folder / "triage.hxml"
            address = model.stdout.readline().strip()
            document.write_text(document.read_text().replace("http://127.0.0.1:8642/v1", address))
            yield folder
        finally:
            model.kill()


@pytest.mark.parametrize("name", ["triage", "saga"])
def test_an_example_has_no_findings(name):
    assert "warning" not in chordal("validate", ROOT / "examples" / name / f"{name}.hxml", expect=0).out


@pytest.mark.long
def test_an_unclear_ticket_waits_for_a_person_while_a_clear_one_goes_through(triage):
    run = ("run", "triage.hxml", "--json", "--input")
    with started(
        *run, "text=My parcel never came but I was charged", "--id", "unclear", cwd=triage
    ) as unclear:
        wait_until(lambda: "unclear" in chordal("inbox", cwd=triage).out, "the question", timeout=90)
        clear = chordal(*run, "text=I was charged twice and want a refund", cwd=triage, expect=0)
        assert clear.json["outputs"] == {"team": "billing", "reviewed": False}
        chordal("decide", "unclear", "review", "--output", "team=delivery", cwd=triage, expect=0)
        assert finished(unclear).json["outputs"] == {"team": "delivery", "reviewed": True}


def test_a_review_that_nobody_answers_times_out_after_three_days():
    arguments = "simulate", "triage.hxml", "--scenario", "nobody-answers.txt", "--json"
    shown = chordal(*arguments, cwd=ROOT / "examples" / "triage", expect=1).json
    assert (shown["errors"][0]["code"], shown["seconds"] // 86_400) == ("HX-4108", 3)


@pytest.mark.parametrize(
    ("country", "outcome", "ending"),
    [
        ("NL", "succeeded", [("ship", "NL")]),
        ("AQ", "compensated", [("refund", "2400"), ("release", "chair"), ("release", "lamp")]),
    ],
)
def test_an_order_is_shipped_or_undone_in_reverse(tmp_path, country, outcome, ending):
    folder = copy_of("saga", tmp_path)
    inputs = "--input", ITEMS, "--input", f"country={country}"
    assert (
        chordal("run", "saga.hxml", "--steps", "steps.py", *inputs, "--json", cwd=folder).json["outcome"]
        == outcome
    )
    with closing(sqlite3.connect(folder / "shop.db")) as shop:
        rows = shop.execute("SELECT key, action, subject FROM journal ORDER BY rowid").fetchall()
    subjects = {key: subject for key, _, subject in rows}
    done = [(action, subjects.get(subject, subject)) for _, action, subject in rows]
    assert done == [("reserve", "lamp"), ("reserve", "chair"), ("charge", "2400"), *ending]


def test_a_refund_that_fails_does_not_stop_the_releases():
    arguments = "simulate", "saga.hxml", "--scenario", "refund-fails.txt", "--json"
    shown = chordal(*arguments, cwd=ROOT / "examples" / "saga", expect=1).json
    assert (shown["outcome"], shown["errors"][-1]["code"]) == ("failed", "HX-4110")
    assert (shown["nodes"]["charge"], shown["nodes"]["reserve"]) == ("SUCCEEDED", "COMPENSATED")


def test_the_tests_in_the_manual_pass(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for code in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "how-to" / "test-a-workflow.md").read_text(), re.DOTALL
    ):
        exec(code, names)
    tests = [test for name, test in names.items() if name.startswith("test_")]
    assert [test() for test in tests] == [None] * 4
