"""The manual's examples, taken from its pages and run as a reader would."""

import ast
import re
import shlex
import subprocess
import sys

import pytest

from chordal.language.validation.validator import validate_documents
from support.cli import chordal
from support.fleet import Fleet
from support.servers import ROOT, wait_until

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
BANK = "def charge(amount, reference): return f'r-{amount}'\ndef find(reference): return None\n"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def follow(block, **where):
    """Runs each command of a block. A comment may say how it exits."""
    for line in block.splitlines():
        expect = int(said[1]) if (said := re.search(r"# exits (\d)", line)) else 0
        result = chordal(*shlex.split(line, comments=True)[1:], expect=expect, **where)
    return result.out


def test_the_tutorial(tmp_path):
    page = "docs/tutorial.md"
    (document,), (step, probe) = blocks(page, "xml"), blocks(page, "python")
    run_locally, submit, see_held, settle, verify = blocks(page, "sh")
    (tmp_path / "invites.hxml").write_text(document)
    (tmp_path / "steps.py").write_text(step)
    outbox = tmp_path / "outbox.txt"
    assert "sent to south" in follow(run_locally, cwd=tmp_path)

    def kill_one_of_two(command, invitations):
        doomed, spared = fleet.start_workers(2, DAWDLE="4")
        follow(command, fleet=fleet)
        wait_until(lambda: outbox.read_text().count("\n") == invitations, "both to be sent")
        doomed.process.kill()
        return spared

    with Fleet(tmp_path, steps=["steps"], store=str(tmp_path / "store")) as fleet:
        spared = kill_one_of_two(submit, 4)
        (key,) = re.findall(r"\b[0-9a-f]{32}\b", follow(see_held, fleet=fleet))
        assert key in outbox.read_text()
        assert "found in the outbox" in follow(settle, fleet=fleet)
        follow(verify, fleet=fleet)
        spared.terminate()
        (tmp_path / "steps.py").write_text(step + probe)
        kill_one_of_two(submit.replace("party", "encore"), 6)
        assert fleet.client.run("encore").wait(60).outputs == {"receipts": ["sent to east", "sent to west"]}
    assert outbox.read_text().count("\n") == 6


@pytest.mark.parametrize(
    ("page", "module", "printed"),
    [("README.md", "billing", "{'receipt': 'r-500'}"), ("docs/from-celery.md", "squares", "{'total': 14}")],
)
def test_a_program_prints_what_its_page_leads_one_to_expect(tmp_path, page, module, printed):
    (tmp_path / f"{module}.py").write_text(*blocks(page, "python"))
    (tmp_path / "bank.py").write_text(BANK)
    with Fleet(tmp_path, steps=[module]) as fleet:
        fleet.start_worker()
        command = [sys.executable, f"{module}.py"]
        assert (
            subprocess.check_output(command, cwd=tmp_path, env=fleet.environment(), text=True)
            == printed + "\n"
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_s_documents_are_valid_its_imports_exist_and_its_links_lead_somewhere(page):
    for document in blocks(page, "xml"):
        if "<harness" in document and "</harness>" in document:
            assert [f for f in validate_documents({"page": document.encode()}) if f.severity == "error"] == []
    for program in blocks(page, "python"):
        for statement in ast.parse(program).body:
            if isinstance(statement, ast.ImportFrom) and statement.module.startswith("chordal"):
                module = __import__(statement.module, fromlist=[name.name for name in statement.names])
                assert all(hasattr(module, name.name) for name in statement.names)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
