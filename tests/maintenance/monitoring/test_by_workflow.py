import json
import re
import subprocess

from chordal import Workflow
from chordal.maintenance.monitoring.metrics import registry_for
from chordal.testing.virtual import VirtualFleet
from chordal_shared.ledger.connection import Connection
from chordal_shared.settings import Settings
from support.servers import ROOT, RedisServer, require


def waiting(name):
    flow = Workflow(name)
    flow.wait("go", event="go")
    return flow


def test_runs_are_counted_and_timed_by_workflow_under_a_bounded_number_of_labels(monkeypatch):
    monkeypatch.setattr("chordal_shared.ledger.metrics._MOST_WORKFLOWS", 2)
    with RedisServer() as server:
        pool = server.client(protocol=2, decode_responses=True).connection_pool
        fleet = VirtualFleet(Settings(), Connection(pool, "test", patience=0))
        for name, seconds in [("a", 1), ("b", 30), ("c", 1), ("a", 5), ("d", 1)]:
            run = fleet.client.submit(waiting(name))
            fleet.now += seconds
            run.signal("go")
        fleet.client.add_schedule("hourly", waiting("a"), "0 * * * *")
        due = fleet.client.schedules()[0].next
        fleet.now = due + 7
        value = registry_for(fleet.ledger).get_sample_value

        counted = {
            name: value("chordal_workflow_runs_total", {"workflow": name, "outcome": "succeeded"})
            for name in ("a", "b", "c", "(other)")
        }
        assert counted == {"a": 2, "b": 1, "c": None, "(other)": 2}
        assert value("chordal_runs_total", {"outcome": "succeeded"}) == 5
        assert value("chordal_run_seconds_sum", {"workflow": "a"}) == 6
        buckets = [
            value("chordal_run_seconds_bucket", {"workflow": "a", "le": le}) for le in ("0.4", "1.6", "6.4")
        ]
        assert buckets == [0, 1, 2]
        labels = {"schedule": "hourly", "workflow": "a"}
        assert value("chordal_schedule_lag_seconds", labels) == 7
        assert value("chordal_schedule_next_timestamp_seconds", labels) == due


def test_the_dashboard_asks_valid_questions_about_metrics_that_are_documented(tmp_path):
    panels = json.loads((ROOT / "examples/monitoring/grafana.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]
    ]
    rules = [{"record": f"q{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    subprocess.run([require("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True)
    documented = re.findall(r"`(chordal_\w+)`", (ROOT / "docs/reference/monitoring.md").read_text())
    assert {name.removesuffix("_bucket") for name in re.findall(r"chordal_\w+", str(queries))} <= set(
        documented
    )
