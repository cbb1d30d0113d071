"""A run's files and its export, from its page and through the API."""

import io
import stat
import zipfile
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from chordal import File, Workflow
from chordal.evidence.sealing import seal
from chordal.web.downloads import MOST_AT_ONCE
from chordal_shared.store.files import file_path
from support import watched
from support.cli import chordal
from support.flower import flower
from support.watched_steps import LARGE


@pytest.fixture
def run(fleet, run_id, tmp_path):
    (tmp_path / "private.txt").write_text(run_id)
    flow = watched.reporting(tmp_path / "summary.txt")
    run = fleet.client.submit(flow, {"source": File(tmp_path / "private.txt")}, run_id)
    assert run.wait(30).errors == []
    return run


def listed(site, run):
    return {file["name"]: file for file in site.get(f"/api/v1/runs/{run.id}/files")["files"]}


def fetch(http, run_id, file, **changes):
    query = {field: file[field] for field in ("name", "digest", "operation")}
    return http.get(f"/api/v1/runs/{run_id}/file", params=query | changes)


def test_files_are_saved_and_never_shown_with_a_login_or_the_token(visit, site, open_site, run, tmp_path):
    for page, start in [(visit(("ana", "pass:wörd")), f"{site.url}/runs"), (visit(), open_site.link)]:
        page.goto(start)
        page.goto(f"{start.partition('/runs')[0]}/runs/{run.id}?tab=files")
        names = page.locator(".files-view td.id")
        expect(names).to_contain_text(["large.bin", "private.txt", "résumé 1.html", "site/", "summary.txt"])
        expect(names.get_by_role("button")).to_have_text(["large.bin", "résumé 1.html", "site/"])
        with page.expect_download() as download:
            page.get_by_role("button", name="Download résumé 1.html").click()
        assert download.value.suggested_filename == "résumé 1.html"
        assert download.value.path().read_text() == f"<script>window.ran=1</script>{run.id}"

    # Other servers on the host are sent the cookie, so it must not be enough, and nor must the address.
    signed, cookies = download.value.url, {one["name"]: one["value"] for one in page.context.cookies()}
    tried = [
        (signed, cookies),
        (signed, {}),
        (signed.replace("name=", "name=x"), cookies),
        (signed.rpartition("&")[0], cookies),
    ]
    assert [httpx.get(url, cookies=sent, trust_env=False).status_code for url, sent in tried] == [
        200,
        401,
        401,
        401,
    ]

    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path / "saved")
    run.export(tmp_path / "exported")
    saved, exported = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for folder in (tmp_path / "saved", tmp_path / "exported")
    )
    assert saved == exported
    chordal("verify", tmp_path / "saved", expect=0)


def test_a_file_and_a_folder_come_whole_live_or_sealed(site, fleet, run):
    for _ in ("live", "sealed"):
        files = listed(site, run)
        uses = {"large.bin": "made", "private.txt": "input", "résumé 1.html": "output"}
        assert {name: file["use"] for name, file in files.items()} == {
            **uses,
            "site": "made",
            "summary": "made",
        }
        assert fetch(site.http, run.id, files["large.bin"]).content == run.id.encode().ljust(LARGE)
        headers = fetch(site.http, run.id, files["résumé 1.html"]).headers
        assert headers["Content-Disposition"] == "attachment; filename*=UTF-8''r%C3%A9sum%C3%A9%201.html"
        assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == (
            "application/octet-stream",
            "nosniff",
        )
        assert "sandbox" in headers["Content-Security-Policy"]
        archive = zipfile.ZipFile(io.BytesIO(fetch(site.http, run.id, files["site"]).content))
        assert {
            entry.filename: (stat.filemode(entry.external_attr >> 16)[:4], archive.read(entry))
            for entry in archive.infolist()
        } == {
            "site/empty/": ("drwx", b""),
            "site/link": ("lrwx", b"run.sh"),
            "site/run.sh": ("-rwx", b"true"),
        }
        seal(fleet.client.engine, run.id)


def test_only_what_the_run_refers_to_in_the_store_can_be_had(site, fleet, run):
    files = listed(site, run)
    large = files["large.bin"]
    flow = Workflow("posing")
    posed = {"$file": "0" * 32, "name": "large.bin", "size": LARGE, "digest": large["digest"]}
    flow.sink("end", inputs={"data": flow.source("start", outputs={"data": "json"})["data"]})
    other = fleet.client.submit(flow, {"data": posed})
    other.wait(30)
    assert listed(site, other) == {}
    refused = [
        fetch(site.http, run.id, files["private.txt"]),
        fetch(site.http, run.id, files["private.txt"], operation="report"),
        fetch(site.http, run.id, files["summary"]),
        fetch(site.http, run.id, large, operation="end"),
        fetch(site.http, run.id, large, digest="../file-key"),
        fetch(site.http, other.id, large, operation=""),
        fetch(site.http, other.id, large, operation="end"),
    ]
    assert {(reply.status_code, reply.json()["error"]["code"]) for reply in refused} == {(404, "CH-5056")}
    run.erase("asked to")
    assert (listed(site, run), fetch(site.http, run.id, large).status_code) == ({}, 404)


def test_a_damaged_file_never_arrives_whole(site, fleet, run):
    files, store = listed(site, run), Path(fleet.client.engine.store.open().url)
    for name in ("large.bin", "résumé 1.html"):
        (path := store / file_path(files[name]["digest"])).chmod(0o644)
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert "has changed" in fetch(site.http, run.id, files["résumé 1.html"]).json()["error"]["message"]
    with pytest.raises(httpx.RemoteProtocolError):
        fetch(site.http, run.id, files["large.bin"])
    path.unlink()
    assert (
        "no longer in the store"
        in fetch(site.http, run.id, files["résumé 1.html"]).json()["error"]["message"]
    )


def test_receivers_that_leave_early_do_not_use_up_the_downloads(site, run):
    large = listed(site, run)["large.bin"]
    query = {field: large[field] for field in ("name", "digest", "operation")}
    for _ in range(MOST_AT_ONCE + 2):
        with site.http.stream("GET", f"/api/v1/runs/{run.id}/file", params=query) as reply:
            assert reply.status_code == 200
    assert len(fetch(site.http, run.id, large).content) == LARGE


def test_a_run_that_has_not_ended_has_no_export(site, fleet, run_id):
    fleet.client.submit(watched.waiting(), run_id=run_id)
    assert site.http.get(f"/api/v1/runs/{run_id}/export").json()["error"]["code"] == "CH-5004"


@pytest.mark.long
def test_a_viewer_sees_the_files_and_is_offered_neither_them_nor_the_export(visit, fleet, run):
    env = {"CHORDAL_FLOWER_ROLES": "ana:admin"}
    with flower("--url-prefix=ops", fleet=fleet, login=("vi", "x"), env=env) as site:
        page = visit(("vi", "x"))
        page.goto(f"{site.url}/ops/runs/{run.id}?tab=files&operation=report")
        expect(page.locator(".files-view td.id")).to_have_count(5)
        expect(page.locator(".operation")).to_contain_text("large.bin made")
        expect(page.locator(".operation .value").first).to_have_text('"(file private.txt)"')
        expect(
            page.get_by_role("button", name="Download").or_(page.locator(".heading button"))
        ).to_have_count(0)
        page.goto("about:blank")
