"""Two Flowers behind nginx, with TLS, at a sub-path."""

import re
from types import SimpleNamespace

import pytest
from flower.urls import handlers
from playwright.sync_api import expect

from chordal import Workflow
from chordal.web.access import Access
from chordal.web.endpoints import ENDPOINTS
from chordal.web.roles import Role
from chordal.web.routes import routes
from chordal_shared.settings import Settings
from support import watched
from support.flower import flower
from support.nginx import nginx
from support.servers import wait_until

PREFIX = ("--url-prefix", "ops/chordal")
PASSWORDS = {"vi": "one", "ap": "two", "op": "pass:wörd", "ad": "four", "guest": "five"}
ROLES = "vi:viewer, AP:approver,op:Operator,ad:admin"
RANKS = {"guest": Role.VIEWER, "vi": Role.VIEWER, "ap": Role.APPROVER, "op": Role.OPERATOR, "ad": Role.ADMIN}
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
OF_DOWNLOADS = {"/runs/ID/file": Role.APPROVER, "/runs/ID/export": Role.OPERATOR}
OF_ADMINS = {"/schedules/remove", "/schedules/times"}
OPEN = {"/login", "/logout", "/healthcheck"}
BROWSER = {"Accept": "text/html"}


def settings(**passwords):
    logins = ",".join(map(":".join, (PASSWORDS | passwords).items()))
    return {"CHORDAL_FLOWER_AUTH": logins, "CHORDAL_FLOWER_ROLES": ROLES}


@pytest.fixture(scope="module")
def team(fleet, tmp_path_factory):
    with (
        flower(*PREFIX, fleet=fleet, env=settings()) as first,
        flower("--url-prefix=/ops/chordal/", fleet=fleet, env=settings()) as second,
        nginx(tmp_path_factory.mktemp("nginx"), [first.port, second.port]) as proxy,
    ):
        yield SimpleNamespace(**vars(proxy), first=first)


def sign_in(http, user, **more):
    return http.post("/login", data={"username": user, "password": PASSWORDS[user], **more})


def users_seen(http, **options):
    """As each of the two Flowers sees it."""
    return {http.get("/api/v1/session", **options).json().get("user") for _ in range(2)}


def asking(*approvers):
    flow = Workflow("asking")
    flow.approval("review", approvers=approvers)
    return flow


def question_in(fleet, flow, run_id):
    run = fleet.client.submit(flow, run_id=run_id)
    wait_until(lambda: fleet.client.inbox(run_id), "the question")
    return run


def deciders(run):
    return [event["by"] for event in run.trace() if event.get("event") == "decision"]


def test_a_session_holds_on_every_flower_until_signing_out(team, fleet):
    with team.client() as http, team.client() as elsewhere:
        refused = sign_in(http, "op", password="four")
        assert (refused.status_code, users_seen(http)) == (401, {None})
        reply = sign_in(http, "op", next="/ops/chordal/inbox?run=a")
        assert reply.headers["Location"] == "/ops/chordal/inbox?run=a"
        assert {"Secure", "HttpOnly", "Path=/ops/chordal"} <= set(reply.headers["Set-Cookie"].split("; "))
        sign_in(elsewhere, "op")
        assert users_seen(http) == {"op"}

        name, value = reply.headers["Set-Cookie"].partition(";")[0].split("=")
        with fleet.redis.client() as redis:
            keys = redis.keys("*:session:*")
            stored = b"".join([*keys, *redis.mget(keys)]).decode()
            assert all(0 < redis.ttl(key) <= 12 * 3600 for key in keys)
        assert value not in stored
        assert PASSWORDS["op"] not in stored

        assert http.get("/logout", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert "You are signed out" in http.get("/logout").text
        assert users_seen(http) == users_seen(http, headers={"Cookie": f"{name}={value}"}) == {None}
        assert users_seen(elsewhere) == {"op"}


@pytest.mark.parametrize(
    "after", ["//other.test", "https://other.test", "/other", "/ops/chordal/logout", "\n"]
)
def test_signing_in_leads_only_to_a_page_of_ours(team, after):
    with team.client() as http:
        assert sign_in(http, "vi", next=after).headers["Location"] == "/ops/chordal/runs"


def test_another_site_cannot_sign_somebody_in(team):
    with team.client(headers={"Origin": "https://other.test"}) as http:
        assert (sign_in(http, "vi").status_code, dict(http.cookies)) == (403, {})


def test_a_changed_password_ends_that_user_s_sessions_alone(team, fleet, tmp_path):
    with team.client() as changed, team.client() as kept:
        sign_in(changed, "op")
        sign_in(kept, "ad")
        with (
            flower(*PREFIX, fleet=fleet, env=settings(op="new")) as restarted,
            nginx(tmp_path, [restarted.port]) as proxy,
            proxy.client() as http,
        ):
            for cookies, user in [(changed.cookies, None), (kept.cookies, "ad")]:
                http.cookies = cookies
                assert users_seen(http) == {user}
            assert sign_in(http, "op").status_code == 401
            assert sign_in(http, "op", password="new").status_code == 303
        assert users_seen(changed) == {None}, "putting the old password back must not revive it"


def example_of(pattern):
    """A path that a route's pattern matches."""
    path = re.sub(r"\((?:\?:)?(\w+)[\w|]*\)\??", r"\1", pattern.removesuffix("$").removesuffix("/?"))
    path = re.sub(r"\(?(\[\^/\]|(?<!\\)\.)[*+]\)?", "x", path).replace("\\", "")
    assert re.fullmatch(pattern, path), f"teach example_of to read {pattern}"
    return "/" + path.lstrip("/")


def requests_and_roles():
    """Each method of each route, ours and Flower's, with the least role for it. None is for nobody."""
    ours = routes(Access(Settings(), "127.0.0.1"))
    flowers = [route[0] if isinstance(route, tuple) else route.regex.pattern for route in handlers]
    for path in sorted({*map(example_of, [*(route.pattern for route in ours), *flowers])} - OPEN):
        serving = next(route for route in ours if re.fullmatch(route.pattern, path))
        yield from ((method, path, serving.role_for(method)) for method in METHODS)


def test_each_route_asks_for_the_role_that_its_kind_of_action_needs():
    for path, methods in ENDPOINTS.items():
        for method, one in methods.items():
            fields = one.model.model_fields
            if method == "GET":
                least = OF_DOWNLOADS.get(path, Role.VIEWER)
            elif not {"document", "subworkflows"}.isdisjoint(fields) or path in OF_ADMINS:
                least = Role.ADMIN
            else:
                least = Role.APPROVER if "decide" in path else Role.OPERATOR
            assert one.role == least, (method, path)
    others = [request for request in requests_and_roles() if not request[1].startswith("/api/v1/")]
    assert {role for method, _, role in others if method == "GET"} == {Role.VIEWER}
    assert {(method, path) for method, path, role in others if method != "GET" and role is not None} == {
        ("POST", "/tasks/datatable")  # Flower's table of tasks reads by POST.
    }


@pytest.mark.parametrize(
    ("user", "by_session"), [*((user, True) for user in RANKS), ("ap", False), (None, False)]
)
def test_every_role_against_every_action(team, user, by_session):
    login = (user, PASSWORDS[user]) if user and not by_session else None
    tried = set()
    with team.client(auth=login) as http:
        if by_session:
            sign_in(http, user)
        for method, path, needed in requests_and_roles():
            if method not in ("GET", "POST") and user not in (None, "vi"):
                continue
            reply = http.request(method, path, json=None if method == "GET" else {})
            if user is None:
                assert reply.status_code == 401, (method, path)
            elif needed is None or RANKS[user] < needed:
                code = "CH-1604" if needed is None else "CH-1610"
                assert (reply.status_code, reply.json()["error"]["code"]) == (403, code), (method, path)
            else:
                assert reply.status_code not in (401, 403, 500), (method, path, reply.text)
            tried.add(path)
    assert {"/metrics", "/api/v1/runs/x/cancel", "/api/worker/shutdown/x", "/api/task/send-task/x"} < tried


def test_a_forbidden_action_changes_nothing(team, fleet, run_id):
    run = fleet.client.submit(watched.waiting(), run_id=run_id)
    for user, outcome in [("ap", "running"), ("op", "paused")]:
        with team.client(auth=(user, PASSWORDS[user])) as http:
            http.post(f"/api/v1/runs/{run_id}/pause", json={})
        assert run.summary().outcome == outcome


def test_approvers_are_checked_against_the_name_that_signed_in(team, fleet, run_id):
    run = question_in(fleet, asking("vi", "ap"), run_id)
    answer = {"operation": "review", "outputs": {"approved": True}}
    for user, status in [("vi", 403), ("ad", 409), ("ap", 200)]:
        with team.client() as http:
            sign_in(http, user)
            (question,) = http.get("/api/v1/inbox", params={"run": run_id}).json()["questions"]
            assert question["may_answer"] == (status == 200)
            assert http.post(f"/api/v1/runs/{run_id}/decide", json=answer).status_code == status
    assert deciders(run) == ["ap"]


def test_everything_is_under_the_prefix(team):
    with team.client(auth=("vi", "one"), follow_redirects=True) as http:
        assert str(http.get(team.url).url) == f"{team.url}/"
        assert http.get("/api/v1/openapi.json").json()["servers"] == [{"url": "/ops/chordal/api/v1"}]
        for page in ("/", "/runs", "/runs/x", "/schedules", "/tasks", "/broker", "/login", "/none"):
            links = re.findall(r'(?:href|src|action)="(/[^"]*)"', http.get(page).text)
            assert {link[:13] for link in links} == {"/ops/chordal/"}, page
    assert team.first.link.endswith("/ops/chordal/runs")
    for path, status in {
        "/runs": 404,
        "/ops/chordalx/runs": 404,
        "/api/v1/runs": 404,
        "/healthcheck": 200,
    }.items():
        assert team.first.http.get(path, auth=("ad", "four")).status_code == status


def test_a_person_signs_in_looks_round_and_sees_only_what_their_role_allows(team, visit, fleet, run_id):
    question_in(fleet, asking("ap"), run_id)
    page, missed = visit(), []
    page.on("response", lambda reply: reply.status >= 400 and missed.append(reply.url))
    page.goto(f"{team.url}/login?next=/ops/chordal/runs/{run_id}")
    for user, role, buttons, told in [
        ("vi", "viewer", [], "Your role, viewer, cannot decide"),
        ("op", "operator", ["Pause", "Cancel"], "This waits for ap."),
        ("ap", "approver", ["Decide"], "approved"),
    ]:
        page.get_by_label("Name").fill(user)
        page.get_by_label("Password").fill(PASSWORDS[user])
        page.keyboard.press("Enter")
        if user != "vi":
            page.get_by_role("link", name=run_id).click()
        expect(page.locator(".entry")).to_contain_text(told)
        expect(page.locator("main button.action")).to_have_text(buttons)
        if user == "vi":
            page.get_by_role("link", name="asking").click()
            expect(page).to_have_url(f"{team.url}/runs?workflow=asking")
            with page.expect_response(f"{team.url}/tasks/datatable*"):
                page.get_by_role("link", name="Tasks").click()
        expect(page.locator("#signed-in")).to_have_text(f"{user} · {role}")
        assert missed == [] or user != "vi"
        page.get_by_role("link", name="Sign out").click()


def test_after_signing_out_a_decision_needs_a_login_though_the_browser_remembers_one(
    team, visit, fleet, run_id
):
    run = question_in(fleet, asking("ap", "op"), run_id)
    page = visit(("op", PASSWORDS["op"]))
    page.goto(f"{team.url}/inbox?run={run_id}")
    page.get_by_label("Yes").check()

    other_tab = page.context.new_page()
    other_tab.goto(f"{team.url}/logout")
    expect(other_tab.get_by_role("alert")).to_have_text("You are signed out.")
    page.get_by_role("button", name="Decide").click()
    expect(page.locator(".entry").get_by_role("alert")).to_contain_text("a login is needed")
    expect(page.locator("#trouble").get_by_role("link", name="Sign in")).to_be_visible()
    assert deciders(run) == []

    page.reload()
    page.get_by_label("Name").fill("ap")
    page.get_by_label("Password").fill(PASSWORDS["ap"])
    page.get_by_role("button", name="Sign in").click()
    page.get_by_label("Yes").check()
    page.get_by_role("button", name="Decide").click()
    run.wait(30)
    assert deciders(run) == ["ap"]


def test_a_name_is_taken_from_the_sign_on_proxy_and_from_nowhere_else(fleet, tmp_path, run_id):
    (tmp_path / "users").write_text("ap:{PLAIN}x\nzoë:{PLAIN}x\nap@other.test:{PLAIN}x\n")
    signing_on = """auth_basic team; auth_basic_user_file users; proxy_bind 127.0.0.2;
                    proxy_set_header X-User $remote_user;"""
    options = (*PREFIX, "--user-header", "X-User", "--trust-proxy", "127.0.0.2")
    run = question_in(fleet, asking("ap"), run_id)
    decide = f"/api/v1/runs/{run_id}/decide"
    answer = {"operation": "review", "outputs": {"approved": True}}
    roles = {"CHORDAL_FLOWER_ROLES": f"{ROLES},ap@other.test:approver"}
    claims = {"X-User": "ap", "X-Forwarded-For": "127.0.0.2", "X-Real-Ip": "127.0.0.2"}
    with (
        flower(*options, fleet=fleet, env=settings() | roles) as site,
        nginx(tmp_path, [site.port], signing_on) as proxy,
    ):
        for login in (None, ("ap", "two")):
            reply = site.http.post(f"/ops/chordal{decide}", json=answer, headers=claims, auth=login)
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "CH-1612")
        form = {"username": "ap", "password": "two"}
        assert site.http.post("/ops/chordal/login", data=form).status_code == 401
        assert site.http.get("/ops/chordal/metrics").status_code == 401
        assert site.http.get("/ops/chordal/metrics", auth=("vi", "one")).status_code == 200

        with proxy.client(auth=("zoë", "x"), headers=claims) as http:
            assert users_seen(http) == {"zoë"}
            assert http.post(decide, json=answer).status_code == 403
            assert "Sign out" not in http.get("/runs").text
            assert "still signed in" in http.get("/logout", headers=BROWSER).text
        with proxy.client(auth=("ap@other.test", "x")) as http:
            assert http.post(decide, json=answer).json()["error"]["code"] == "CH-1140"
        with proxy.client(auth=("ap", "x")) as http:
            assert http.post(decide, json=answer).status_code == 200
    assert deciders(run) == ["ap"]
