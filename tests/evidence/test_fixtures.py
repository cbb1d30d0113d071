"""What earlier versions wrote must go on opening. `make_fixtures.py` made these."""

import base64
import re
import shutil
import zipfile
from pathlib import Path

import pytest

from chordal import Client
from chordal.history import event_log
from chordal.history.sealed.view import BundleView
from chordal.history.status import read_status
from chordal_shared.settings import Settings
from support.evidence import evidence_fleet, read_lines

FIXTURES = Path(__file__).with_name("fixtures")
OUTPUTS = {"sum": 9, "receipt": "paid-40", "length": 6300}


def restore(link, key, type, value):
    if type == "stream":
        link.batch([("XADD", key, entry, *fields) for entry, fields in value])
        return
    parts = [base64.b64decode(part["base64"]) if isinstance(part, dict) else part for part in value]
    command = {"hash": "HSET", "list": "RPUSH", "set": "SADD", "zset": "ZADD"}[type]
    link.call(command, key, *(parts[::-1] if type == "zset" else parts))


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("bundle-*")), ids=lambda folder: folder.name)
def test_a_kept_bundle_verifies_and_reads(folder):
    found = Client(settings=Settings()).verify(folder / "bundle", [folder / "fixture.pub"])
    assert (found.problems, found.signed_by) == ([], "fixture")
    view = BundleView.of_folder(folder / "bundle")
    assert read_status(view).outputs == OUTPUTS
    assert view.values(dict(view.operations())["make"].outputs) == {"text": "né " * 2100}
    assert [event["operation"] for event in event_log.events(view) if event.get("to") == "RETRYING"] == [
        "each[1]/add"
    ]


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("ledger-*")), ids=lambda folder: folder.name)
def test_a_kept_ledger_opens_and_its_live_run_goes_on(folder, tmp_path):
    shutil.copytree(folder / "store", tmp_path / "store")
    with evidence_fleet(tmp_path) as fleet:
        link = fleet.client.engine.ledger.connection
        link.call("FLUSHALL")
        for line in read_lines(folder / "keys.jsonl"):
            restore(link, **line)
        fleet.client.close()
        statuses = [fleet.client.run(listed.run).status() for listed in fleet.client.runs()]
        assert {status.run: status.evidence for status in statuses} == {
            "sealed": "finalized",
            "ended": "completed",
            "waiting": "executing",
        }
        fleet.start_worker()
        fleet.client.run("waiting").signal("go")
        for run in map(fleet.client.run, ("sealed", "ended", "waiting")):
            assert run.wait(60).outputs == OUTPUTS
            assert run.verify().problems == []


def test_the_fixtures_name_no_machine():
    texts = [path.read_bytes() for path in FIXTURES.rglob("*.json*")]
    for path in FIXTURES.rglob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            texts += map(archive.read, archive.namelist())
    assert len(texts) > 10
    assert not re.search(rb'[" ]/\w+/|\w@\w|127\.0\.0\.1', b"\n".join(texts))
