import io
import zipfile

import pytest

from chordal import File
from chordal.evidence.sealing import seal
from support import watched
from support.fleet import Fleet
from support.flower import flower
from support.nginx import nginx
from support.remotes import bucket


@pytest.fixture
def store(monkeypatch):
    with bucket(monkeypatch) as server:
        yield f"s3://{server.bucket}/flower"


@pytest.mark.long
def test_a_sealed_run_is_read_from_s3(store, tmp_path):
    with Fleet(tmp_path, [watched.STEPS], store=store, seal_after=3600, lease=10) as fleet:
        fleet.start_worker()
        fleet.client.submit(watched.echoing(), {"text": "hi"}, "sealed").wait(60)
        seal(fleet.client.engine, "sealed")
        (tmp_path / "in.txt").write_text("text")
        report = watched.reporting(tmp_path / "summary.txt")
        fleet.client.submit(report, {"source": File(tmp_path / "in.txt")}, "files").wait(60)
        seal(fleet.client.engine, "files")
        with fleet.redis.client() as redis:
            assert not redis.exists(fleet.client.engine.ledger.keys.log("sealed"))
        with (
            flower("--url-prefix=ops/chordal", fleet=fleet, login=("ana", "x")) as site,
            nginx(tmp_path, [site.port]) as proxy,
            proxy.client(auth=("ana", "x")) as http,
        ):

            def read(what, **query):
                return http.get(f"/api/v1/runs/sealed{what}", params=query).raise_for_status()

            assert read("").json()["outputs"] == {"text": "hi"}
            assert read("/overview").json()["evidence"] == "finalized"
            assert read("/states").json()["echo"]["state"] == "SUCCEEDED"
            assert "echoing hi" in read("/logs").text
            assert "echoing hi" in read("/operation", operation="echo").text
            assert all("echo" in read(what).text for what in ("/graph", "/timeline", "/trace"))
            (large,) = http.get("/api/v1/runs/files/files", params={"search": "large"}).json()["files"]
            query = {field: large[field] for field in ("name", "digest", "operation")}
            content = http.get("/api/v1/runs/files/file", params=query).content
            assert content == b"text".ljust(large["size"])
            archive = zipfile.ZipFile(io.BytesIO(http.get("/api/v1/runs/files/export").content))
            assert content in map(archive.read, archive.namelist())
