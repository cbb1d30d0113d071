"""Runs the example with which each how-to guide opens, as a reader would.

The example is all that comes before the guide's first section. A listing that starts with a file name in a
comment is saved under that name, the `sh` blocks are run, and each line of a `text` block must be in what
they print. A command is expected to succeed, unless a comment says `# exits N`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import chordal
from support.fleet import Fleet
from support.manual import blocks
from support.servers import ROOT

PAGES = [*sorted(ROOT.glob("docs/how-to/*.md")), ROOT / "docs/from-celery.md"]
GUIDES = {page.stem: page.read_text().split("\n## ")[0] for page in PAGES}

# These need a provider, a container engine or a cluster, or start a server that runs until it is stopped.
NOT_RUN = {
    "ask-a-model",
    "back-up-and-restore",
    "deploy-on-kubernetes",
    "deploy-with-compose",
    "monitor-a-fleet",
    "replicate-redis",
    "scale-out",
    "set-up-redis",
    "share-flower",
    "upgrade",
    "use-a-cluster",
    "watch-runs",
}
# These tell the reader to keep workers going, with this module of steps.
WITH_WORKERS = {"from-celery": "squares", "run-from-python": "flows", "run-many-small-runs": "flows"}
# Each example takes seconds, so `make test-long` has the other guides.
ALWAYS_RUN = {
    "ask-a-person",
    "loop-over-items",
    "read-and-write-files",
    "rerun-a-pipeline",
    "resume-or-fork",
    "settle-a-held-run",
    "verify-a-run",
    "write-a-probe",
    "write-a-step",
    "write-a-workflow",
}


def save_listings(example, folder):
    for listing in blocks(example, "(?:python|xml|toml)"):
        if named := re.match(r"(?:#|<!--) (\w+\.\w+)\b", listing):
            (folder / named[1]).write_text(listing)


def run_commands(example, folder, settings):
    script = "".join(blocks(example, "sh"))
    assert script
    script = re.sub(r"(?m)^(.*?) +# exits (\d).*", r"status=0; \1 || status=$?; test $status = \2", script)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CHORDAL_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env=environment | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    promised = "".join(blocks(example, "text")).splitlines()
    assert [line for line in promised if line not in done.stdout] == [], done.stdout


@pytest.mark.parametrize(
    "guide",
    [
        pytest.param(guide, marks=() if guide in ALWAYS_RUN else pytest.mark.long)
        for guide in sorted(GUIDES.keys() - NOT_RUN - WITH_WORKERS.keys())
    ],
)
def test_an_example_works_in_local_mode(tmp_path, guide):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    save_listings(GUIDES[guide], tmp_path)
    run_commands(GUIDES[guide], tmp_path, {})


@pytest.mark.long
@pytest.mark.parametrize("guide", WITH_WORKERS)
def test_an_example_works_beside_a_worker(tmp_path, guide):
    chordal("init", cwd=tmp_path, expect=0)
    save_listings(GUIDES[guide], tmp_path)
    with Fleet(tmp_path, steps=[WITH_WORKERS[guide]]) as fleet:
        fleet.start_worker()
        run_commands(GUIDES[guide], tmp_path, fleet.settings.to_environment())


def test_every_guide_opens_with_an_example():
    assert GUIDES.keys() >= NOT_RUN | ALWAYS_RUN
    assert [guide for guide, example in GUIDES.items() if "```" not in example] == []
