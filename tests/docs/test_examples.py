"""The quick start and the README's example, run as a reader would, and the listings of every page."""

import ast
import re
import shlex
import subprocess
import sys

import pytest

from chordal.language.validation.validator import validate_documents
from support.cli import chordal
from support.fleet import Fleet
from support.manual import PAGES, blocks, name_of
from support.servers import ROOT, wait_until

BANK = "def charge(amount, reference): return f'r-{amount}'\ndef find(reference): return None\n"


def follow(block, **where):
    """Runs each command of a block. A comment may say how it exits."""
    for line in block.splitlines():
        expect = int(said[1]) if (said := re.search(r"# exits (\d)", line)) else 0
        result = chordal(*shlex.split(line, comments=True)[1:], expect=expect, **where)
    return result.out


def test_the_quick_start(tmp_path):
    page = (ROOT / "docs/quickstart.md").read_text()
    step, probe = blocks(page, "python")
    run_locally, submit, see_held, settle, verify = blocks(page, "sh")
    (tmp_path / "party.py").write_text(step)
    outbox = tmp_path / "outbox.txt"
    assert "sent to south" in follow(run_locally, cwd=tmp_path)

    def kill_one_of_two(command, invitations):
        doomed, spared = fleet.start_workers(2, DELAY="4")
        follow(command, fleet=fleet)
        wait_until(lambda: outbox.read_text().count("\n") == invitations, "both to be sent")
        doomed.process.kill()
        return spared

    with Fleet(tmp_path, steps=["party"], store=str(tmp_path / "store")) as fleet:
        spared = kill_one_of_two(submit, 4)
        (key,) = re.findall(r"\b[0-9a-f]{32}\b", follow(see_held, fleet=fleet))
        assert key in outbox.read_text()
        assert "found in the outbox" in follow(settle, fleet=fleet)
        follow(verify, fleet=fleet)
        spared.terminate()
        (tmp_path / "party.py").write_text(step + probe)
        kill_one_of_two(submit.replace("--id party", "--id encore"), 6)
        assert fleet.client.run("encore").result(60) == ["sent to east", "sent to west"]
    assert outbox.read_text().count("\n") == 6


def test_the_readme_s_program_prints_its_receipt(tmp_path):
    (tmp_path / "billing.py").write_text(*blocks((ROOT / "README.md").read_text(), "python"))
    (tmp_path / "bank.py").write_text(BANK)
    with Fleet(tmp_path, steps=["billing"]) as fleet:
        fleet.start_worker()
        command = [sys.executable, "billing.py"]
        printed = subprocess.check_output(command, cwd=tmp_path, env=fleet.environment(), text=True)
    assert printed == "r-5.00\n"


def test_the_payouts_example_s_document_is_what_it_compiles_to():
    printed = chordal("compile", "payouts.py:payouts", cwd=ROOT / "examples/payouts", expect=0).out
    assert printed == (ROOT / "examples/payouts/payouts.hxml").read_text()


def test_the_chord_is_no_longer_than_celery_s():
    ours, theirs = blocks((ROOT / "docs/from-celery.md").read_text(), "python")[:2]
    assert len(ours.splitlines()) <= len(theirs.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_s_documents_are_valid_and_its_imports_exist(page):
    text = page.read_text()
    for document in blocks(text, "xml"):
        if "<harness" in document and "</harness>" in document:
            assert [f for f in validate_documents({"page": document.encode()}) if f.severity == "error"] == []
    for program in blocks(text, "python"):
        for statement in ast.parse(program).body:
            if isinstance(statement, ast.ImportFrom) and statement.module.startswith("chordal"):
                module = __import__(statement.module, fromlist=[name.name for name in statement.names])
                assert all(hasattr(module, name.name) for name in statement.names)
