"""Flower's OAuth providers, each against a mock. Okta's has two Flowers behind nginx."""

import json
import ssl
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from support.flower import flower
from support.nginx import nginx
from support.remotes import certificate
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


class Provider(Okta):
    """GitHub, GitLab or Google. It describes the server's `account`, and its GitLab `groups`."""

    def do_GET(self):
        if "/authorize" in self.path:
            asked = dict(parse_qsl(urlsplit(self.path).query))
            self.answer(302, {}, Location=f"/login?{urlencode({'code': 'a@code', 'state': asked['state']})}")
        elif not self.headers["Authorization"].endswith(" a@code"):
            self.answer(401, {})
        else:
            self.answer(200, self.server.groups if "/groups" in self.path else self.server.account)


# Google's addresses cannot be set, so this sends them to the mock as Python starts.
TO_THE_MOCK = """
from tornado.auth import GoogleOAuth2Mixin
from tornado.httpclient import AsyncHTTPClient

fetch = AsyncHTTPClient.fetch
AsyncHTTPClient.fetch = lambda self, url, **more: fetch(self, "https://{0}/" + url.split("/", 3)[3], **more)
GoogleOAuth2Mixin._OAUTH_AUTHORIZE_URL = "https://{0}/authorize"
"""
ANA, OTHER = "ana@example.com", "ana@other.test"


def addresses(*listed):
    return [
        {"email": email, "verified": is_verified, "primary": not n}
        for n, (email, is_verified) in enumerate(listed)
    ]


ACCOUNTS = {
    "github": [
        (addresses((ANA, True), ("old@example.com", True)), ANA),
        (addresses((OTHER, True), (ANA, True)), ANA),
        (addresses((ANA, False), (OTHER, True)), None),
    ],
    "gitlab": [
        ({"email": ANA, "confirmed_at": "2020-01-01T00:00:00Z"}, ANA),
        ({"email": ANA, "confirmed_at": None}, None),
        ({"email": OTHER, "confirmed_at": "2020-01-01T00:00:00Z"}, None),
    ],
    "google": [
        ({"email": ANA, "verified_email": True}, ANA),
        ({"email": ANA, "verified_email": False}, None),
        ({"email": OTHER, "verified_email": True}, None),
    ],
}


@pytest.mark.parametrize("provider", ACCOUNTS)
def test_a_provider_signs_in_only_an_allowed_address_that_it_has_verified(provider, fleet, tmp_path):
    server, tls = HttpServer(("127.0.0.1", 0), Provider), certificate(tmp_path)
    server.socket = tls.context.wrap_socket(server.socket, server_side=True)
    server.groups, mock = [{"id": 1, "full_path": "ops"}], f"127.0.0.1:{server.server_port}"
    env = {
        "CHORDAL_FLOWER_ROLES": f"{ANA}:operator",
        "FLOWER_AUTH": ".*@example.com",
        "FLOWER_OAUTH2_KEY": "chordal",
        "FLOWER_OAUTH2_SECRET": "hush",
        "FLOWER_OAUTH2_REDIRECT_URI": "http://127.0.0.1/login",
        f"FLOWER_{provider.upper()}_OAUTH_DOMAIN": mock,
        "FLOWER_GITLAB_AUTH_ALLOWED_GROUPS": "ops",
        "SSL_CERT_FILE": str(tls.ca_file),
    }
    if provider == "google":
        (tmp_path / "sitecustomize.py").write_text(TO_THE_MOCK.format(mock))
        env["PYTHONPATH"] = str(tmp_path)

    def signed_in_as(account):
        server.account, trusted = account, ssl.create_default_context(cafile=tls.ca_file)
        with httpx.Client(base_url=site.url, verify=trusted, trust_env=False) as http:
            there = http.get("/login").headers["Location"]
            assert there.startswith(f"https://{mock}/")
            reply = http.get(http.get(there).headers["Location"])
            session = http.get("/api/v1/session").json()
        assert (reply.status_code, session.get("role")) in [(303, "operator"), (403, None)]
        return session.get("user")

    with server, flower(f"--oauth={provider}", fleet=fleet, env=env) as site:
        for account, user in ACCOUNTS[provider]:
            assert signed_in_as(account) == user, account
        if provider == "gitlab":
            server.groups = [{"id": 2, "full_path": "sales"}]
            assert signed_in_as(ACCOUNTS[provider][0][0]) is None
