"""Commands that only read do not load what writing or running needs."""

import os
import subprocess
import sys

from chordal import Workflow
from support.fleet import Fleet


def imported_by(*arguments, settings=None):
    command = [sys.executable, "-X", "importtime", "-m", "chordal", *map(str, arguments)]
    environment = os.environ | (settings.to_environment() if settings else {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_validate_and_status_import_only_what_they_use(tmp_path):
    flow = Workflow("nothing")
    flow.source("start", outputs={})
    flow.save(tmp_path / "flow.hxml")
    unneeded = {"celery", "pydantic", "chordal.rules.runner", "chordal_shared.steps.registry"}
    assert imported_by("validate", tmp_path / "flow.hxml") & {*unneeded, "redis", "lxml"} == {"lxml"}
    with Fleet(tmp_path, durability="relaxed") as fleet:
        run = fleet.client.submit(flow)
        loaded = imported_by("status", run.id, settings=fleet.settings)
    also = {
        "lxml",
        "chordal.rules.actions",
        "chordal.evidence.sealing",
        "chordal.maintenance.schedules.manager",
    }
    assert loaded & {*unneeded, *also, "redis"} == {"redis"}
