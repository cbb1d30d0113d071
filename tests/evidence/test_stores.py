"""Large values and bundles in S3, and sealing in local mode."""

import json
import os
import subprocess
import sys

import pytest

from chordal import Workflow
from support.cli import chordal
from support.evidence import STEPS, evidence_fleet, finished, keys_of, large_values, sums, wait_until_sealed
from support.proxy import Proxy
from support.remotes import s3_server
from support.servers import wait_until


@pytest.fixture(scope="module")
def server():
    with s3_server() as server:
        yield server


def credentials(server, port):
    access, secret = server.credential.split(":")
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": access,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
    }


class Outage(Proxy):
    """While `down`, it hangs up on every caller."""

    down = False

    def verify_request(self, request, address):
        return not self.down


@pytest.mark.long
def test_a_cached_result_is_kept_in_s3_and_checked(server, tmp_path):
    flow, aws = Workflow("cached"), credentials(server, server.port)
    made = flow.task(
        "make", "t.repeat", inputs={"text": "ab", "times": 200_000}, outputs=["text"], cache=True
    )
    flow.task("measure", "t.measure", inputs={"text": made["text"]}, outputs=["length"])
    with evidence_fleet(tmp_path, store="s3://reports/cached") as fleet:
        fleet.start_worker(**aws)
        (tmp_path / "cached.hxml").write_bytes(flow.to_bytes())

        def explained(run_id):
            chordal("run", "cached.hxml", "--id", run_id, fleet=fleet, env=aws, expect=0)
            return chordal("explain", run_id, "make", fleet=fleet, env=aws, expect=0).out

        assert "missed the cache" in explained("first")
        assert "first" in explained("second")
        (entry,) = server.client.list_objects_v2(Bucket="reports", Prefix="cached/cache/entries")["Contents"]
        text = server.client.get_object(Bucket="reports", Key=entry["Key"])["Body"].read()
        server.client.put_object(Bucket="reports", Key=entry["Key"], Body=text.replace(b"abab", b"abba", 1))
        assert "its entry is damaged" in explained("third")


@pytest.mark.long
def test_sealing_completes_after_an_outage_of_s3(server, tmp_path):
    with (
        Outage(server.port) as link,
        evidence_fleet(tmp_path, store="s3://reports/out", seal_after=0) as fleet,
    ):
        worker = fleet.start_worker(**credentials(server, link.server_address[1]))
        link.down = True
        link.reset()
        run = finished(fleet, sums(), {"items": [1, 2]})
        wait_until(
            lambda: "s3://reports/out" in worker.log.read_text(), "the outage to be noticed", timeout=60
        )
        assert keys_of(fleet, run.id)
        link.down = False
        wait_until_sealed(fleet, run.id)
        chordal("verify", run.id, fleet=fleet, env=credentials(server, server.port), expect=0)


@pytest.mark.long
def test_values_and_bundles_pass_through_s3(server, tmp_path):
    with evidence_fleet(tmp_path, store="s3://reports/fleet", seal_after=0) as fleet:
        aws = credentials(server, server.port)

        def command(*arguments):
            return chordal(*arguments, "--json", fleet=fleet, env=aws, expect=0).json

        def stored(prefix):
            return server.client.list_objects_v2(Bucket="reports", Prefix=prefix).get("Contents", [])

        fleet.start_workers(2, **aws)
        (tmp_path / "large.hxml").write_bytes(large_values().to_bytes())
        status = command("run", "large.hxml", "--input", "times=5000000", "--id", "big")
        assert status["outputs"]["length"] == 15_000_000
        assert [found["Size"] for found in stored("fleet/blobs/")] == [20_000_002]
        wait_until_sealed(fleet, "big")
        command("export", "big", "bundle")
        assert fleet.client.verify(tmp_path / "bundle").intact
        assert command("gc", "--older-than", "0")["removed"] == ["big"]
        assert stored("fleet/blobs/") == stored("fleet/runs/") == []


PACKING = """
from chordal import Client, Workflow
from chordal.evidence.sealing import seal_all
flow = Workflow("echo")
flow.sink("end", inputs={"n": flow.source("start", outputs={"n": "integer"})["n"]})
client = Client()
client.engine.store.join()
runs, store = client.submit_many(flow, [{"n": n} for n in range(40)]), client.engine.store.open()
assert seal_all(client.engine) == 40 and len(store.list("packs")) == 1
assert [status.outputs["n"] for status in client.wait_many(runs)] == list(range(40))
assert runs[0].erase().erased and runs[0].verify().intact and runs[1].verify().intact
assert len(client.gc(0).removed) == 40 and store.list("packs") == store.list("runs") == []
"""


def test_packs_pass_through_s3(server, tmp_path):
    with evidence_fleet(tmp_path, store="s3://reports/packed") as fleet:
        environment = os.environ | fleet.settings.to_environment() | credentials(server, server.port)
        subprocess.run([sys.executable, "-c", PACKING], env=environment, check=True)


def test_a_value_past_the_limit_of_redis_passes_through_a_folder(fleet):
    run = finished(fleet, large_values(), {"times": 5_000_000})
    assert run.status().outputs["length"] == 15_000_000
    assert (
        int(fleet.client.engine.ledger.connection.call("HLEN", fleet.client.engine.ledger.keys.blobs(run.id)))
        == 0
    )


def test_a_local_run_is_sealed_before_the_command_exits(tmp_path):
    (tmp_path / "sums.hxml").write_bytes(sums().to_bytes())
    arguments = "run", "sums.hxml", "--steps", STEPS, "--input", f"items={json.dumps([1, 2])}", "--id", "x"
    assert chordal(*arguments, "--json", cwd=tmp_path, expect=0).json["evidence"] == "finalized"
    assert len(list((tmp_path / ".chordal" / "store" / "runs").iterdir())) == 1
    chordal("verify", "x", cwd=tmp_path, expect=0)
    status = chordal("status", "x", "--json", cwd=tmp_path, expect=0).json
    assert (status["outputs"], status["evidence"]) == ({"sum": 5}, "verified")
