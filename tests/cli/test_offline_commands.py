import json
import random
import re
import stat
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from chordal import Refused, Workflow
from chordal.cli import main
from chordal.cli.output import escape_controls
from chordal.cli.table import COMMANDS
from chordal.cli.values import read_json_object
from support.cli import chordal
from support.shop import STEPS, one, paying, paying_each, saved

DOCS = Path(__file__).parents[2] / "docs" / "reference"


def invalid(folder):
    flow = Workflow("invalid")
    flow.edge(flow.task("first", "x"), "frist")
    return saved(flow, folder)


def test_validate_exits_by_what_it_found(tmp_path):
    good, bad = saved(one("x"), tmp_path), invalid(tmp_path)
    chordal("validate", good, cwd=tmp_path, expect=0)
    assert re.search(
        r"^HX-\d{4}  invalid.hxml:\d+:\d+ ",
        chordal("validate", good, bad.name, cwd=tmp_path, expect=1).out,
        re.M,
    )
    assert not chordal("validate", bad, "--json", cwd=tmp_path, expect=1).json["valid"]
    assert chordal("validate", bad, "--sarif", cwd=tmp_path, expect=1).json["runs"][0]["results"]
    assert "cannot read nothing.hxml" in chordal("validate", "nothing.hxml", cwd=tmp_path, expect=2).err
    assert chordal("plan", bad, "--json", cwd=tmp_path, expect=1).json["findings"]


def test_validate_loads_no_server_library(tmp_path):
    loaded = chordal(
        "validate", saved(one("x"), tmp_path), cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"}
    ).err
    assert "lxml" in loaded and not re.search(r"\| +(redis|celery|rich|pydantic|fsspec)$", loaded, re.M)


def test_a_plan_names_each_guarantee_and_points_out_a_missing_probe(tmp_path):
    flow = Workflow("mixed")
    steps = [flow.task(name, f"shop.{name}") for name in ("echo", "pay", "probed_pay", "elsewhere")]
    steps >> flow.barrier("join")
    file = saved(flow, tmp_path)
    plan = chordal("plan", file, "--steps", STEPS, "--json", cwd=tmp_path, expect=0).json
    assert [(op["guarantee"], op["inspected"]) for op in plan["operations"][:4]] == [
        ("at-least-once", True),
        ("at-most-once", True),
        ("reconciled", True),
        ("at-least-once", False),
    ]
    assert [warning.split()[0] for warning in plan["warnings"]] == ["'pay'"]
    assert plan["chords"] == [{"workflow": "mixed", "header": [step.id for step in steps], "body": "join"}]
    assert plan["fingerprints"]["graph"] != plan["fingerprints"]["plan"]
    assert (
        "iterations of pay -> loop"
        in chordal("plan", saved(paying_each("x", ".", 3), tmp_path), cwd=tmp_path).out
    )
    assert chordal("plan", file, "--mermaid", cwd=tmp_path).out.startswith("flowchart")
    assert chordal("plan", file, "--format", "dot", cwd=tmp_path).out.startswith("digraph")


def test_a_signature_holds_until_the_document_changes(tmp_path):
    file, trusting = saved(paying("shop.pay", "."), tmp_path), {"CHORDAL_TRUSTED_KEYS": "release.pub"}
    chordal("keygen", "release", cwd=tmp_path, expect=0)
    assert stat.S_IMODE((tmp_path / "release.key").stat().st_mode) == 0o600
    chordal("keygen", "release", cwd=tmp_path, expect=1)
    chordal("sign", file, "--key", "release.key", cwd=tmp_path, expect=0)
    assert (
        chordal("sign", file, "--check", "--json", cwd=tmp_path, env=trusting, expect=0).json["key_id"]
        == "release"
    )
    file.write_text(file.read_text().replace("shop.pay", "shop.rob"))
    assert "does not match" in chordal("sign", file, "--check", cwd=tmp_path, env=trusting, expect=1).err


def test_config_shows_origins_and_masks_secrets(tmp_path):
    (tmp_path / "chordal.toml").write_text("lease = 3\n")
    result = chordal(
        "config", "--json", "--namespace=mine", cwd=tmp_path, env={"CHORDAL_URL": "redis://:swordfish@db"}
    )
    assert [result.json[name]["origin"] for name in ("lease", "url", "namespace")] == [
        "chordal.toml",
        "CHORDAL_URL",
        "flag",
    ]
    assert "swordfish" not in result.out


def test_the_docs_give_every_command_and_backend_its_stability():
    table = chordal("version", "--json", expect=0).json
    documented = re.findall(r"^\| `([\w.]+)[^`]*` \| (\w+) \|", (DOCS / "cli.md").read_text(), re.M)
    levels = ("stable", "experimental", "simulated", "internal", "unreleased")
    assert {name: level for name, level in documented if level in levels} == table["commands"] | table[
        "backends"
    ]
    built_in = {
        point.name for point in entry_points(group="chordal.steps") if point.name.startswith("chordal.")
    }
    assert set(table["backends"]) == {"python", *built_in}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as exit:
        main([name, "--help"])
    assert exit.value.code == 0 and f"Usage: chordal {name}" in capsys.readouterr().out


def test_a_plug_in_adds_a_command_and_cannot_replace_one(tmp_path):
    (tmp_path / "extra.py").write_text("import click\nhello = click.command('hello')(lambda: print('hi'))\n")
    (info := tmp_path / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[chordal.commands]\nhello = extra:hello\nversion = extra:hello\nbad = gone:x\n"
    )
    installed = {"PYTHONPATH": str(tmp_path)}
    assert chordal("hello", env=installed, expect=0).out == "hi\n"
    assert chordal("version", env=installed, expect=0).out.startswith("chordal ")
    assert "hello" in chordal("--help", env=installed, expect=0).out
    assert "gone:x cannot be loaded" in chordal("bad", env=installed, expect=2).err


def test_the_shell_completes_commands():
    assert "_CHORDAL_COMPLETE" in chordal("completion", "zsh", expect=0).out
    asking = {"_CHORDAL_COMPLETE": "bash_complete", "COMP_WORDS": "chordal val", "COMP_CWORD": "1"}
    assert chordal(env=asking, expect=0).out == "plain,validate\n"


def test_a_new_projects_own_tests_pass(tmp_path):
    chordal("init", cwd=tmp_path, expect=0)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_an_inputs_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "in.json").write_text('{\r\n"name": "Zoë"}\r\n', encoding=encoding)
    assert read_json_object(str(tmp_path / "in.json")) == {"name": "Zoë"}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"name": "Zoë"}'.encode("cp1252"), "not UTF-8"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b'{"a": 1,}', "line 1"),
        (b"[1]", "must hold a JSON object"),
        (b"[" * 100_000, "cannot be read as JSON"),
    ],
    ids=range(5),
)
def test_a_doubtful_inputs_file_is_refused_with_its_cause(tmp_path, content, said):
    (tmp_path / "in.json").write_bytes(content)
    with pytest.raises(Refused, match=said):
        read_json_object(str(tmp_path / "in.json"))


def test_no_text_reaches_a_terminal_with_a_control_character():
    chooser = random.Random(1)
    for _ in range(200):
        text = "".join(chr(chooser.randrange(0xA0)) for _ in range(50))
        assert escape_controls(text).replace("\n", "").replace("\t", "").isprintable()
        assert json.loads(escape_controls(json.dumps(text))) == text
