"""A pipeline on two workers that share only a store: change 12 files, add one at the front and mend 5."""

import os
import random

import pytest

from chordal_shared.model.operation_id import iteration_of, node_of
from chordal_shared.store.store import Store
from support.cli import chordal
from support.fleet import Fleet
from support.remotes import bucket
from support.sample_steps import samples
from support.servers import ROOT

STEPS = ROOT / "tests/support/sample_steps.py"


def steps_that_ran(run):
    operations = run.read(lambda view: dict(view.operations()))
    ran = (name for name, op in operations.items() if op.inputs_digest and not op.reused)
    return {(node_of(name), *iteration_of(name)) for name in ran}


def rerun(tmp_path, place, count, patience):
    data, chance = Store(f"{place}/data"), random.Random(0)
    names = [f"проба {number // 3:04}_{number % 3}.txt" for number in range(count)]
    chosen = chance.sample(names, 17)
    changed, mended, added = chosen[:12], chosen[12:], "a new one_0.txt"
    for name in names:
        data.write(name, b"bad" if name in mended else f"the text of {name}".encode())
    with Fleet(
        tmp_path / "fleet", [STEPS], store=f"{place}/store", lease=20, allow=("chordal.list_files",)
    ) as fleet:
        for host in ("one", "two"):
            (tmp_path / host).mkdir()
            fleet.start_worker(2, TMPDIR=str(tmp_path / host))
        first = fleet.client.submit(samples, {"folder": data.url}, run_id="first")
        assert first.wait(patience).outcome == "succeeded"
        assert sorted(item.key for item in first.items("prepare-each", failed=True)) == sorted(mended)

        touched = {*changed, *mended, added}
        for name in touched:
            data.write(name, f"a new text of {name}".encode())
        forecast = chordal("fork", "first", "--dry-run", "--json", fleet=fleet, expect=0).json
        assert sorted(iteration_of(entry["operation"])[0] for entry in forecast["run"]) == sorted(touched)
        reached = {(entry["node"], *iteration_of(entry["operation"])) for entry in forecast["follow"]}
        assert {("merge", name.partition("_")[0]) for name in changed} == {
            one for one in reached if one[0] == "merge"
        }

        second = first.fork(run_id="second")
        result = second.result(patience)
        assert steps_that_ran(second) == {
            *((node, name) for node in ("check", "shout", "mirror") for name in touched),
            *(("merge", name.partition("_")[0]) for name in touched),
            *((node,) for node in ("list_files", "by_sample", "report")),
        }
        found = fleet.client.diff("first", "second")
        assert {change.name for change in found.source_files} == {f"{data.url}/{name}" for name in touched}
        assert {op.iteration[0] for op in found.operations if op.node == "check"} == touched
        assert {op.iteration[0] for op in found.operations if op.node == "merge"} == {
            name.partition("_")[0] for name in touched
        }
        assert second.verify().intact

        fresh = fleet.client.submit(samples, {"folder": data.url}, run_id="fresh")
        assert fresh.result(patience) == result
        assert fleet.client.diff("second", "fresh").same


def test_a_few_files_in_a_folder(tmp_path):
    rerun(tmp_path, tmp_path, 30, 120)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_3000_files_in_a_bucket(tmp_path, monkeypatch):
    """PIPELINE_FILES sets how many."""
    with bucket(monkeypatch):
        rerun(tmp_path, "s3://reports", int(os.environ.get("PIPELINE_FILES", 3000)), 1500)
