"""Flower's provider for Okta, against a mock of Okta, with two Flowers behind nginx."""

import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from playwright.sync_api import expect

from chordal.web.sign_in import oauth_sign_in
from support.flower import flower
from support.nginx import nginx
from support.servers import HttpServer, free_port


class Okta(BaseHTTPRequestHandler):
    """Signs in whoever the server's `email` is. The code and the access token are that address."""

    def do_GET(self):
        address = urlsplit(self.path)
        if address.path == "/v1/authorize":
            asked = dict(parse_qsl(address.query))
            back = urlencode({"code": self.server.email, "state": asked["state"]})
            self.answer(302, {}, Location=f"{asked['redirect_uri']}?{back}")
        else:
            self.answer(200, {"email": self.headers.get("Authorization", "")[7:], "email_verified": True})

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        is_right = form["client_secret"] == "hush" and "@" in form["code"]
        self.answer(200 if is_right else 400, {"access_token": form["code"]})

    def answer(self, status, body, **headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def okta():
    with HttpServer(("127.0.0.1", 0), Okta) as server:
        yield server


@pytest.fixture(scope="module")
def team(fleet, okta, tmp_path_factory):
    port, options = free_port(), ("--oauth=okta", "--url-prefix=ops/chordal")
    env = {
        "CHORDAL_FLOWER_AUTH": "prometheus:scrape",
        "CHORDAL_FLOWER_ROLES": "ana@example.com:operator",
        "FLOWER_AUTH": ".*@example.com",
        "FLOWER_OAUTH2_KEY": "chordal",
        "FLOWER_OAUTH2_SECRET": "hush",
        "FLOWER_OAUTH2_REDIRECT_URI": f"https://127.0.0.1:{port}/ops/chordal/login",
        "FLOWER_OAUTH2_OKTA_BASE_URL": f"http://127.0.0.1:{okta.server_port}",
    }
    with (
        flower(*options, fleet=fleet, env=env) as first,
        flower(*options, fleet=fleet, env=env) as second,
        nginx(tmp_path_factory.mktemp("nginx"), [first.port, second.port], port=port) as proxy,
    ):
        yield proxy


def test_a_person_signs_in_with_the_provider_and_out_again(team, okta, visit):
    okta.email, page = "ana@example.com", visit()
    page.goto(f"{team.url}/inbox?run=")
    page.get_by_role("link", name="Sign in with Okta").click()
    expect(page).to_have_url(f"{team.url}/inbox?run=")
    expect(page.locator("#signed-in")).to_have_text("ana@example.com · operator")
    page.get_by_role("link", name="Sign out").click()
    expect(page.get_by_role("alert")).to_have_text("You are signed out.")
    assert page.goto(f"{team.url}/runs").status == 401


@pytest.mark.parametrize(
    ("email", "role"),
    [("bo@example.com", "viewer"), ("ana@other.test", None), ("a code that is refused", None)],
)
def test_only_an_allowed_address_gets_a_session(team, okta, email, role):
    okta.email = email
    with team.client(follow_redirects=True) as http:
        assert http.get("/login").status_code == (200 if role else 403)
        assert http.get("/api/v1/session").json().get("role") == role


@pytest.mark.parametrize("query", ["code=ana@example.com&state=guess", "error=access_denied"])
def test_a_return_that_this_browser_did_not_ask_for_or_that_was_refused_gives_no_session(team, query):
    with team.client() as http:
        assert http.get(f"/login?{query}").status_code == 403
        assert http.get("/api/v1/session").status_code == 401


def test_a_login_still_serves_prometheus(team):
    with team.client(auth=("prometheus", "scrape")) as http:
        assert http.get("/metrics").status_code == 200
        assert http.post("/api/v1/runs", json={}).status_code == 403


@pytest.mark.parametrize("provider", ["github", "gitlab", "google", "okta"])
def test_each_provider_is_flower_s_own(provider):
    assert any(provider in base.__name__.lower() for base in oauth_sign_in(provider).__mro__)
