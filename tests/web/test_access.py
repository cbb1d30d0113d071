from concurrent.futures import ThreadPoolExecutor
from itertools import product

import httpx
import pytest
from flower.urls import handlers

from chordal.web.access import Access
from chordal.web.credentials import WRONG_LOGIN_SECONDS, OAuth, SignOnProxy
from chordal.web.roles import Role, Roles
from chordal_shared.errors import ChordalError
from chordal_shared.settings import Settings
from support import watched
from support.cli import chordal
from support.flower import flower

PAGES = ["/", "/runs", "/runs/x", "/effects", "/inbox", "/tasks", "/broker", "/metrics", "/chordal/main.js"]
READS = ["/api/v1/runs", "/api/v1/effects", "/api/tasks", "/api/workers", "/api/queues/length"]


def stranger(site, method, path, **options):
    return httpx.request(method, site.url + path, trust_env=False, **options)


def test_a_login_covers_everything_but_the_health_check(site):
    with httpx.Client(base_url=site.url, trust_env=False) as http:
        for path in [*PAGES, *READS]:
            assert site.http.get(path).status_code == 200, path
        tries = list(product([*PAGES, *READS], (None, ("ana", "other"), ("anä", ""))))
        with ThreadPoolExecutor(len(tries)) as pool:  # A wrong login is refused slowly.
            for reply in pool.map(lambda one: http.get(one[0], auth=one[1]), tries):
                assert (reply.status_code, reply.headers["WWW-Authenticate"][:5]) == (401, "Basic"), reply.url
        assert http.get("/healthcheck").text == "OK"
        assert http.get("/api/v1/session", auth=("bo", "other")).json()["user"] == "bo"


def test_with_no_login_looking_takes_the_token(open_site):
    for path in {*PAGES, *READS} - {"/metrics"}:
        assert open_site.http.get(path).status_code == 200, path
        for guess in ("", "?token=", "?token=gu%C3%A9ss"):
            assert stranger(open_site, "GET", path + guess).status_code == 401, path
    assert stranger(open_site, "POST", "/tasks/datatable").status_code == 401
    assert {stranger(open_site, "GET", path).status_code for path in ("/healthcheck", "/metrics")} == {200}


def test_the_link_gives_a_cookie_that_opens_pages_and_no_run_s_values(open_site):
    with httpx.Client(base_url=open_site.url, trust_env=False) as browser:
        assert "HttpOnly" in browser.get(open_site.link).headers["Set-Cookie"]
        assert {browser.get(path).status_code for path in PAGES} == {200}
        assert browser.get("/api/v1/runs").status_code == 401
        assert browser.post("/api/v1/runs", json={}).status_code == 401


def test_with_no_login_acting_takes_the_token(open_site, fleet, run_id):
    run = fleet.client.submit(watched.waiting(), run_id=run_id)
    for headers in ({}, {"Authorization": "Bearer guess"}, {"Authorization": "Bearer"}):
        for path in ("/api/v1/runs", f"/api/v1/runs/{run_id}/cancel"):
            assert stranger(open_site, "POST", path, json={}, headers=headers).status_code == 401
    assert run.summary().outcome == "running"
    open_site.post(f"/api/v1/runs/{run_id}/cancel")
    assert run.wait(30).outcome == "cancelled"


@pytest.mark.parametrize(
    "arguments", [["--address", "0.0.0.0"], ["--address", ""], ["--allow-host", "ops.test"]]
)
def test_leaving_loopback_without_a_login_is_refused(arguments, tmp_path):
    result = chordal("flower", "--port=0", *arguments, cwd=tmp_path, expect=2)
    assert "CHORDAL_FLOWER_AUTH" in result.err
    assert not (tmp_path / ".chordal").exists()


def test_a_malformed_login_is_refused_without_being_shown(tmp_path):
    result = chordal("flower", cwd=tmp_path, env={"CHORDAL_FLOWER_AUTH": "ana:hid,den"}, expect=2)
    assert "login 2 is not USER:PASSWORD" in result.err
    assert "hid" not in result.err


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Roles(["ana:admin", "bo:hidden"]),
            "entry 2, for 'bo', is not USER:ROLE. The roles are viewer",
        ),
        (lambda: Roles(["ana"]), "entry 1"),
        (lambda: Roles(["ana:anyone"]), "entry 1"),
        (lambda: Roles(["ana:admin", "Ana:viewer"]), "two roles"),
        (lambda: SignOnProxy("X-User", []), "go together"),
        (lambda: SignOnProxy(None, ["10.0.0.7"]), "go together"),
        (lambda: SignOnProxy("X-User:", ["10.0.0.7"]), "not a header's name"),
        (lambda: SignOnProxy("X-User", ["proxy"]), "'proxy' is not an IP address"),
        (lambda: SignOnProxy("X-User", ["0.0.0.0/0"]), "anybody"),
        (lambda: Access(Settings(), "localhost", prefix="a/../b"), "--url-prefix 'a/../b'"),
        (lambda: Access(Settings(), "localhost", prefix="https://a.test/b"), "--url-prefix"),
        (lambda: Access(Settings(), "localhost", oauth=OAuth("okta", ".*", "", "", "")), "FLOWER_AUTH"),
        (lambda: OAuth.from_environment("okta"), "FLOWER_OAUTH2_REDIRECT_URI, FLOWER_OAUTH2_OKTA_BASE_URL"),
    ],
)
def test_a_way_of_sharing_that_cannot_work_is_refused(make, message):
    with pytest.raises(ChordalError, match=message) as caught:
        make()
    assert "hidden" not in str(caught.value)


def test_a_role_is_for_a_whole_name():
    assert Roles([]).of("ana") is Role.ADMIN
    assert [Roles(["ana:admin"]).of(name) for name in ("ANA", "ana@other.test")] == [Role.ADMIN, Role.VIEWER]


def test_a_port_in_use_is_named(site, fleet):
    port = site.http.base_url.port
    assert f"port {port}" in chordal("flower", "--port", port, fleet=fleet, expect=2).err


@pytest.mark.parametrize("path", ["/runs", "/tasks", "/metrics", "/api/v1/runs"])
def test_a_foreign_host_name_is_refused(open_site, path):
    for host, status in [
        ("other.test", 403),
        ("127.0.0.1.other.test", 403),
        ("localhost:1", 200),
        ("[::1]", 200),
    ]:
        assert open_site.http.get(path, headers={"Host": host}).status_code == status


def test_a_proxy_s_name_is_served_once_allowed(fleet):
    with flower("--allow-host", "Ops.test", fleet=fleet, login=("a", "b")) as site:
        assert site.http.get("/runs", headers={"Host": "ops.test:8443"}).status_code == 200
        assert site.http.get("/runs", headers={"Host": "other.test"}).status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_a_request_from_another_site_changes_nothing(site, fleet, run_id, headers, status):
    run = fleet.client.submit(watched.waiting(), run_id=run_id)
    assert site.http.post(f"/api/v1/runs/{run_id}/pause", json={}, headers=headers).status_code == status
    assert site.http.get(f"/api/v1/runs/{run_id}/pause").status_code == 405
    assert run.summary().outcome == "running"


def test_flower_s_own_api_can_send_no_task_and_steer_no_worker(site):
    routes = [route for route in handlers if isinstance(route, tuple) and route[0].startswith("/api/")]
    paths = [
        pattern.replace("(.+)", "chordal.run") for pattern, handler, *_ in routes if "post" in vars(handler)
    ]
    assert "/api/task/send-task/chordal.run" in paths
    assert {site.http.post(path, json={}).status_code for path in paths} == {403}


def test_no_page_can_be_framed_and_ours_run_only_their_own_scripts(site):
    assert {site.http.get(path).headers["X-Frame-Options"] for path in PAGES} == {"DENY"}
    policy = site.http.get("/runs").headers["Content-Security-Policy"]
    assert "default-src 'none'; script-src 'self';" in policy
    assert "unsafe" not in policy


def test_a_wrong_password_is_refused_slowly_and_the_form_keeps_the_name(site):
    name = 'ana"><b>'
    by_form = stranger(site, "POST", "/login", data={"username": name, "password": "mistyped"})
    by_header = stranger(site, "GET", "/api/v1/session", auth=("ana", "mistyped"))
    for reply in (by_form, by_header):
        assert reply.status_code == 401
        assert reply.elapsed.total_seconds() >= WRONG_LOGIN_SECONDS
    assert 'value="ana&quot;&gt;&lt;b&gt;"' in by_form.text
    assert "mistyped" not in by_form.text
    assert site.get("/api/v1/session")["user"] == "ana"
