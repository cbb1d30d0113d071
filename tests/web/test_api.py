import subprocess
from urllib.parse import quote

import pytest

from chordal import Port, Workflow
from chordal.web.api import ENDPOINTS
from support import watched
from support.fleet import Fleet
from support.flower import flower
from support.servers import ROOT, wait_until


def at(run_id, rest=""):
    return f"/api/v1/runs/{quote(run_id, safe='')}{rest}"


def submit(site, flow, run_id, expect=200, **more):
    return site.post("/api/v1/runs", expect, document=flow.to_bytes().decode(), run_id=run_id, **more)


def actors(run):
    return {event["event"]: event["by"] for event in run.trace() if "by" in event}


def test_a_service_submits_and_reads_a_run(site, fleet, run_id):
    run_id += " /?#%é" + watched.MARKUP
    for _ in range(2):
        assert submit(site, watched.echoing(), run_id, inputs={"text": "hi"})["run"] == run_id
    run = fleet.client.run(run_id)
    assert run.wait(30).outputs == {"text": "hi"}
    assert site.get(at(run_id)) == run.status().to_json()
    assert actors(run) == {"submitted": "ana"}
    assert "echoing hi" in site.get(at(run_id, "/logs"), node="echo")["logs"][0]["text"]
    first = site.get(at(run_id, "/trace"), limit=2)
    assert first["events"] + site.get(at(run_id, "/trace"), start=first["next"])["events"] == run.trace()
    assert submit(site, watched.echoing(), run_id, 409, inputs={"text": "no"})["error"]["code"] == "CH-1007"


def test_each_action_is_recorded_under_the_user_who_took_it(site, fleet, run_id):
    run = fleet.client.submit(watched.waiting(), run_id=run_id)
    assert site.post(at(run_id, "/pause"), reason="lunch")["outcome"] == "paused"
    assert site.http.post(at(run_id, "/resume"), json={}, auth=("bo", "other")).status_code == 200
    assert site.post(at(run_id, "/signal"), event="go", outputs={"n": 4})["first"]
    assert run.wait(30).outputs == {"n": 4}
    assert actors(run) == {"submitted": "tester", "pause": "ana", "resume": "bo", "signal": "ana"}
    assert site.post(at(run_id, "/cancel"), 409)["error"]["code"] == "CH-1020"


def test_a_budget_is_given_raised_and_removed(site, fleet, run_id):
    def budget():
        return site.get(at(run_id)).get("budget")

    assert submit(site, watched.waiting(), run_id, 409, budget={"cost": "lots"})["error"]["code"] == "CH-1143"
    assert submit(site, watched.waiting(), run_id, budget={"cost": "0", "tokens": "9"})["outcome"] == "paused"
    assert site.post(at(run_id, "/resume"), 409)["error"]["code"] == "CH-1142"
    site.post(at(run_id, "/budget"), 400, reason="none is given")
    assert site.post(at(run_id, "/budget"), budget={"cost": "2.50"})["outcome"] == "running"
    assert budget() == {"cost": "2.5", "tokens": "9"}
    site.post(at(run_id, "/budget"), budget=None)
    assert budget() is None and actors(fleet.client.run(run_id))["budget"] == "ana"
    site.post(at(run_id, "/cancel"))


def test_a_decision_on_something_else_than_was_shown_is_refused(site, fleet, run_id):
    run = fleet.client.submit(watched.reviewing(), run_id=run_id)
    (question,) = wait_until(lambda: site.get("/api/v1/inbox", run=run_id)["questions"])
    answer = {"operation": "review", "outputs": {"approved": True, "limit": 3}}
    site.post(at(run_id, "/decide"), 409, **answer, shown="sha256:other")
    site.post(at(run_id, "/decide"), **answer, shown=question["shown"])
    assert run.wait(30).outputs == {"approved": True, "limit": 3}


def test_a_resolution_for_another_attempt_is_refused(site, fleet, run_id):
    run = fleet.client.submit(watched.paying(), run_id=run_id)
    assert run.wait(30).outcome == "held"
    answer = {"operation": "pay", "resolution": "committed", "outputs": {"paid": 13}, "reason": "seen"}
    site.post(at(run_id, "/resolve"), 409, **answer, attempt=2)
    assert site.post(at(run_id, "/resolve"), **answer, attempt=1)["operation"] == "each[1]/pay"
    assert run.wait(30).outputs == {"paid": [1, 13, 2]}


def test_a_subworkflow_comes_with_the_request_and_never_from_the_server(site, fleet, run_id):
    child = watched.retrying().to_bytes().decode()
    (fleet.folder / "child.hxml").write_text(child)
    own = fleet.folder / "child.hxml"
    for href in ("child.hxml", str(own), own.as_uri(), f"../{own}", f"{site.url}/healthcheck"):
        (parent := Workflow("parent")).subworkflow("inner", href)
        assert submit(site, parent, run_id, 409)["error"]["code"] == "CH-1607"
    assert site.post("/api/v1/runs", 422, document=str(own))["error"]["findings"]
    (parent := Workflow("parent")).subworkflow("inner", "parts/child.hxml")
    submit(site, parent, run_id, subworkflows={"./parts/child.hxml": child})
    assert fleet.client.run(run_id).wait(30).outcome == "succeeded"
    assert site.get(at(run_id, "/operation"), operation="inner")["within"] == "inner/"
    assert site.get(at(run_id, "/states"), within="inner/") == {"flaky": {"state": "SUCCEEDED", "attempt": 2}}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/runs", b"{", 400, "truncated"),
        ("/runs", b'{"document": "\xff"}', 400, "cannot be read"),
        ("/runs", b'{"document": 1}', 400, "$.document"),
        ("/runs", b'{"document": "", "input": {}}', 400, "unknown field `input`"),
        ("/runs", b'{"inputs": {"a": ' + b"[" * 100_000, 400, "cannot be read"),
        ("/runs", b'{"document": "<harness"}', 422, "not a valid workflow"),
        ("/runs/none/cancel", b"{}", 404, "no run 'none'"),
        ("/runs/none/resolve", b'{"operation": "a", "resolution": "maybe", "reason": "r"}', 400, "maybe"),
        ("/runs?limit=0", None, 400, "limit"),
        ("/runs?outcome=fine", None, 409, "no outcome 'fine'"),
        ("/runs/none/graph", None, 404, "no run 'none'"),
        ("/runs/%00", None, 409, "control characters"),
        ("/runs/%FF", None, 400, "Bad Request"),
        ("/nothing", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_a_json_error_that_names_the_cause(site, path, body, status, words):
    headers = {"Content-Type": "application/json"}
    reply = site.http.request("POST" if body else "GET", "/api/v1" + path, content=body, headers=headers)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), reply.text


def test_runs_are_filtered_and_paged(site, fleet, run_id):
    ids = [f"{run_id}-{number}" for number in range(5)]
    for number, each in enumerate(ids):
        fleet.client.submit(watched.failing() if number == 1 else watched.retrying(), run_id=each).wait(30)
    first = site.get("/api/v1/runs", search=run_id.upper(), limit=3)
    rest = site.get("/api/v1/runs", search=run_id, before=first["next"])
    assert ([run["run"] for run in first["runs"] + rest["runs"]], rest["next"]) == (ids[::-1], None)
    for wanted in ({"outcome": "failed,held"}, {"workflow": "failing"}):
        assert [run["run"] for run in site.get("/api/v1/runs", search=run_id, **wanted)["runs"]] == [ids[1]]


def test_a_loop_s_iterations_are_found_by_state(site, fleet, run_id):
    amounts = [13 if index in (4, 30, 31) else 1 for index in range(40)]
    assert fleet.client.submit(watched.paying(amounts), run_id=run_id).wait(60).outcome == "held"
    assert site.get(at(run_id, "/states"))["each"]["counts"] == {"SUCCEEDED": 37, "HELD": 3}
    page = site.get(at(run_id, "/members"), of="each", state="HELD", limit=2)
    assert ([op["operation"] for op in page["operations"]], page["next"]) == (
        ["each[4]/pay", "each[30]/pay"],
        31,
    )
    for name in ("@head", "each[x]", "a/b", "*9", "each/pay"):
        assert site.http.get(at(run_id, "/operation"), params={"operation": name}).status_code == 404
        assert site.http.get(at(run_id, "/members"), params={"of": name}).status_code == 404


def test_with_redis_down_it_says_so_and_then_carries_on(tmp_path):
    with Fleet(tmp_path) as fleet, flower(fleet=fleet, stderr=subprocess.DEVNULL) as site:
        fleet.redis.kill()
        assert site.http.get("/api/v1/runs").json()["error"]["code"] == "CH-1003"
        fleet.redis.start()
        assert site.get("/api/v1/runs")["runs"] == []


def test_every_endpoint_is_documented():
    page = (ROOT / "docs" / "reference" / "api.md").read_text()
    named = [f"`{method} {path}`" for path, methods in ENDPOINTS.items() for method in methods]
    assert [name for name in named if name not in page] == []


def test_an_action_s_argument_in_the_query_is_refused_and_not_dropped(site, fleet, run_id):
    run = fleet.client.submit(watched.waiting(), run_id=run_id)
    assert "'compensate'" in site.post(at(run_id, "/cancel?compensate=true"), 400)["error"]["message"]
    assert run.summary().outcome == "running"


@pytest.mark.parametrize("queue", ["effects", "inbox"])
def test_a_mistyped_run_does_not_look_like_an_empty_queue(site, queue):
    assert site.http.get(f"/api/v1/{queue}", params={"run": "mistyped"}).status_code == 404


def test_a_caller_cannot_name_or_forge_a_file(site, fleet, run_id, tmp_path):
    flow = Workflow("passing")
    given = flow.source(
        "given", outputs={"text": Port(type="file", default=str(path := tmp_path / "private"))}
    )
    flow.sink("out", inputs={"text": given["text"]})
    path.write_text("private")
    real = fleet.client.submit(flow).wait(30).outputs["text"]
    forged = real | {"name": "other"}
    for more in (
        {},
        {"inputs": {"text": str(path)}},
        {"texts": {"text": str(path)}},
        {"inputs": {"text": forged}},
    ):
        assert submit(site, flow, run_id, 409, **more)["error"]["code"] == "CH-1210"
    submit(site, flow, run_id, inputs={"text": real})
    assert fleet.client.run(run_id).result(30)["text"].read_text() == "private"
