"""Metrics, logs, the webhook and traces, from one real fleet."""

import json
import re
import secrets
import subprocess

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from support import watched
from support.cli import started
from support.fleet import Fleet
from support.flower import flower
from support.receiver import Receiver
from support.servers import ROOT, free_port, require, wait_until

ALERTS = ROOT / "examples" / "monitoring" / "alerts.yml"
CREDENTIAL = secrets.token_hex(8)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Receiver() as hook, Receiver() as collector:
        settings = {"webhook": hook.url + "/hidden", "otlp_endpoint": collector.url, "log_format": "json"}
        with Fleet(tmp_path_factory.mktemp("reporting"), [watched.STEPS], lease=10, **settings) as fleet:
            fleet.hook, fleet.collector = hook, collector
            fleet.start_workers(2, BANK_KEY=CREDENTIAL)
            for name in ("retrying", "failing", "paying", "probed", "leaking"):
                fleet.client.submit(getattr(watched, name)(), run_id=name).wait(30)
            yield fleet


@pytest.fixture(scope="module")
def site(fleet):
    with flower(fleet=fleet) as site:
        yield site


def samples(text):
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(s.name, *s.labels.values()): s.value for s in found if s.name.startswith("chordal_")}


def scrape(site):
    return samples(site.http.get("/metrics").text)


def logged(fleet):
    return [json.loads(line) for worker in fleet.workers for line in worker.log.read_text().splitlines()]


def test_the_metrics_count_what_happened(site, fleet, tmp_path):
    for _ in range(2):
        fleet.client.submit(watched.blocking(tmp_path, queue="idle"))
    wait_until(
        lambda: scrape(site).get(("chordal_step_seconds_count", "watched.pay")) == 3, "the last timings"
    )
    found = scrape(site)
    expected = {
        ("chordal_ledger_up",): 1,
        ("chordal_queue_backlog", "idle"): 2,
        ("chordal_queue_slots", "idle"): 0,
        ("chordal_queue_backlog", "default"): 0,
        ("chordal_queue_slots", "default"): 2,
        ("chordal_effects_held",): 1,
        ("chordal_retries_total",): 1,
        ("chordal_verdicts_total", "committed"): 1,
        ("chordal_runs_total", "failed"): 2,
        ("chordal_runs_total", "cancelled"): 0,
    }
    assert {name: found[name] for name in expected} == expected
    assert found["chordal_queue_backlog_age_seconds", "idle"] > 0
    assert found["chordal_sealing_lag_seconds",] > 0


def test_a_running_step_is_counted_and_more_runs_add_no_series(site, fleet, tmp_path):
    run = fleet.client.submit(watched.blocking(tmp_path / "go"))
    wait_until(lambda: scrape(site)["chordal_queue_running", "default"] == 1)
    (tmp_path / "go").touch()
    run.wait(30)
    steps = ("block", "echo", "flaky", "leak", "pay", "refuse", "send")
    wait_until(
        lambda: {("chordal_step_seconds_count", f"watched.{step}") for step in steps} <= scrape(site).keys()
    )
    echoes = scrape(site)["chordal_step_seconds_count", "watched.echo"]
    fleet.client.submit(watched.echoing(), {"text": "the first of its workflow"}).wait(30)
    wait_until(lambda: scrape(site)["chordal_step_seconds_count", "watched.echo"] == echoes + 1)
    before, timed = scrape(site), ("chordal_step_seconds_count", "watched.echo")
    for run in [fleet.client.submit(watched.echoing(), {"text": str(number)}) for number in range(40)]:
        run.wait(30)
    wait_until(lambda: scrape(site)[timed] == before[timed] + 40, "each step to be timed once")
    assert scrape(site).keys() == before.keys()


def test_the_reconciler_serves_them_too(fleet):
    port = free_port()
    with started("reconciler", "--metrics-port", port, fleet=fleet) as process:
        assert "is ready" in process.stderr.readline()
        text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    assert samples(text)["chordal_effects_held",] == 1


def test_the_alerts_and_the_manual_name_real_metrics(site):
    served = set(re.findall(r"# TYPE (chordal_\w+)", site.http.get("/metrics").text))
    manual = (ROOT / "docs" / "reference" / "monitoring.md").read_text()
    named = set(re.findall(r"chordal_\w+", ALERTS.read_text() + manual))
    # A single server has none of replication's.
    assert {name for name in named if not name.startswith(("chordal_replica", "chordal_sentinels"))} == served


def test_prometheus_accepts_the_metrics_and_the_alerts(site):
    promtool = require("promtool")
    ours = "".join(line for line in site.http.get("/metrics").text.splitlines(True) if "chordal_" in line)
    subprocess.run([promtool, "check", "metrics"], input=ours, text=True, check=True)
    subprocess.run([promtool, "check", "rules", ALERTS], check=True)


def test_json_logs_carry_run_node_and_attempt(fleet):
    own = [line for line in logged(fleet) if line.get("run") == "retrying"]
    told = sorted((line["attempt"], line["node"], line["logger"], line.get("ending", "")) for line in own)
    assert told == [
        (1, "flaky", "chordal.attempt", "declined"),
        (1, "flaky", "some.library", ""),
        (2, "flaky", "chordal.attempt", "returned"),
        (2, "flaky", "some.library", ""),
    ]
    assert [line["error"]["class"] for line in own if "error" in line] == ["transient"]


def test_the_webhook_is_told_once_of_each_run_that_is_held_or_fails(fleet):
    wait_until(lambda: len(fleet.hook.taken) >= 3)
    told = [(body["event"], body["run"], body["operation"]) for body in map(json.loads, fleet.hook.taken)]
    assert told == [
        ("failed", "failing", "refuse"),
        ("held", "paying", "each[1]/pay"),
        ("failed", "leaking", "leak"),
    ]


def spans_of(fleet, run_id):
    requests = map(ExportTraceServiceRequest.FromString, fleet.collector.taken)
    spans = (
        span for request in requests for part in request.resource_spans for span in part.scope_spans[0].spans
    )
    return [span for span in spans if any(each.value.string_value == run_id for each in span.attributes[:1])]


def test_a_run_becomes_one_trace_with_a_span_for_each_attempt(fleet):
    fleet.client.submit(watched.paying((1, 2)), run_id="traced").wait(30)
    spans = wait_until(lambda: spans_of(fleet, "traced"))
    names = {span.span_id: span.name for span in spans}
    tree = sorted((span.name, names.get(span.parent_span_id, "")) for span in spans)
    assert tree == [("each", "paying"), ("end", "paying"), ("pay", "each"), ("pay", "each"), ("paying", "")]
    assert len({span.trace_id for span in spans}) == 1
    assert all(span.start_time_unix_nano <= span.end_time_unix_nano for span in spans)
    statuses = [(span.name, span.status.message) for span in spans_of(fleet, "retrying")]
    assert statuses == [("retrying", ""), ("flaky", "CH-4001"), ("flaky", "")]


def test_a_credential_reaches_none_of_them(fleet, site):
    wait_until(lambda: spans_of(fleet, "leaking"))
    sent = b"".join(fleet.hook.taken + fleet.collector.taken).decode("latin-1")
    text = json.dumps(logged(fleet)) + sent + site.http.get("/metrics").text
    assert "ValueError: refused" in text
    assert CREDENTIAL not in text
