import hashlib
import json

import pytest
from msgspec.structs import replace

from chordal import Client, Workflow
from chordal.history.sealed.bundle import archive_path
from chordal_shared.errors import NotFound, Refused
from support.cli import chordal
from support.evidence import finished, large_values, sums


def digest(path):
    return "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()


def recorded(run, folder):
    return [(one.decision, one.status) for one in run.export(folder).promotions]


def test_an_output_is_copied_and_the_promotion_recorded(fleet, tmp_path):
    run, target = finished(fleet, large_values(), {"times": 100_000}), tmp_path / "new földer" / "text.json"
    done = chordal("promote", run.id, "text", target, "--json", "--by", "ops", fleet=fleet, expect=0).json
    assert json.loads(target.read_bytes()) == "né " * 100_000
    assert done["source_digest"] == done["destination_digest"] == digest(target)
    assert (done["destination"], done["decision"], done["by"]) == (str(target), "allowed", "ops")
    raw = run.promote("text", tmp_path / "text.txt", raw=True)
    assert (tmp_path / "text.txt").read_text() == "né " * 100_000
    assert raw.source_digest != raw.destination_digest == digest(tmp_path / "text.txt")
    assert recorded(run, tmp_path / "bundle") == [("allowed", "promoted")] * 2
    assert fleet.client.verify(tmp_path / "bundle").intact


def test_something_else_at_the_destination_is_replaced_only_on_request(fleet, tmp_path):
    run, target = finished(fleet, sums(), {"items": [1]}), tmp_path / "sum.json"
    target.write_text("precious")
    target.chmod(0o640)
    with pytest.raises(Refused, match="holds something else"):
        run.promote("sum", target)
    assert target.read_text() == "precious"
    run.promote("sum", target, overwrite=True)
    run.promote("sum", target)
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("2", 0o640)
    assert [status for _, status in recorded(run, tmp_path / "bundle")] == ["failed", "promoted", "promoted"]


def test_an_artifact_is_promoted_only_while_it_is_what_the_run_wrote(fleet, tmp_path):
    flow, report = Workflow("reporting"), tmp_path / "report.txt"
    flow.artifact("report", "document", uri=str(report))
    flow.task("write", "t.write", inputs={"text": "all is well"}, artifacts={"report": "out"})
    run, out = finished(fleet, flow), tmp_path / "out"
    assert run.promote("report", out / "first.txt").destination_digest == digest(report)
    report.write_text("changed since")
    with pytest.raises(Refused, match="has changed since the run"):
        run.promote("report", out / "second.txt")
    assert [path.name for path in out.iterdir()] == ["first.txt"]
    assert run.verify().intact
    with pytest.raises(NotFound, match="it has: report"):
        run.promote("other", out / "third.txt")


def test_the_policy_decides_and_a_denial_is_recorded(fleet, tmp_path):
    (tmp_path / "policy.toml").write_text(f"promotions = [{json.dumps(str(tmp_path / 'ok' / '*'))}]")
    with Client(settings=replace(fleet.settings, policy=str(tmp_path / "policy.toml"))) as client:
        run = client.run(finished(fleet, sums(), {"items": [1]}).id)
        with pytest.raises(Refused, match="policy does not allow"):
            run.promote("sum", tmp_path / "ok" / ".." / "sum.json")
        run.promote("sum", tmp_path / "ok" / "sum.json")
        assert recorded(run, tmp_path / "bundle") == [("denied", "denied"), ("allowed", "promoted")]
    assert not (tmp_path / "sum.json").exists()


def test_only_a_verified_success_is_promoted_and_never_over_the_evidence(fleet, tmp_path):
    flow = Workflow("failing")
    flow.task("broken", "t.refuse")
    with pytest.raises(Refused, match="outcome is failed"):
        finished(fleet, flow, outcome="failed").promote("sum", tmp_path / "sum")
    run = finished(fleet, large_values(), {"times": 80_000})
    with pytest.raises(Refused, match="inside the store"):
        run.promote("length", fleet.folder / "store" / archive_path("default", run.id), overwrite=True)
    next((fleet.folder / "store" / "blobs").rglob(run.explain("text").digest[7:])).unlink()
    with pytest.raises(Refused, match="does not verify"):
        run.promote("length", tmp_path / "length")
    assert list(tmp_path.iterdir()) == []
