import json
from datetime import date, datetime

import pytest

from chordal import NotFound, Refused, ScheduledTime, Workflow
from chordal.client.backfill import Backfill
from chordal.maintenance.schedules.backfill import times_between
from chordal.maintenance.schedules.timetable import Timetable
from chordal.testing.virtual import VirtualFleet
from chordal_shared.settings import Settings
from support.operating import OperatedFleet

NEVER = float("inf")


def daily(*, waits=False):
    flow = Workflow("daily")
    flow.sink("end", inputs={"day": flow.source("start", outputs={"day": "date"})["day"]})
    if waits:
        flow.wait("hold", event="go")
    return flow


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with OperatedFleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


def add(client, name, cron="30 2 * * *", **options):
    inputs = {"day": ScheduledTime()}
    client.add_schedule(name, daily(**options), cron, zone="Europe/Paris", inputs=inputs, replace=True)


@pytest.mark.parametrize(
    ("cron", "zone", "start", "end", "count"),
    [
        ("0 * * * *", "Europe/Paris", "2025-03-30", "2025-03-30", 23),
        ("0 * * * *", "Europe/Paris", date(2025, 10, 26), date(2025, 10, 26), 25),
        ("30 2 * * *", "Europe/Paris", "2025-10-26", "2025-10-26", 1),
        ("0 * * * *", "Europe/Paris", "2025-10-26T02:00", "2025-10-26 02:00", 2),
        ("0 * * * *", "Asia/Tokyo", "2025-01-01T00:00Z", datetime(2025, 1, 1, 11), 3),
        ("30 23 * * *", "America/Nuuk", "2025-03-29", "2025-03-29", 1),
        ("30 23 * * *", "America/Nuuk", "2025-03-30", "2025-03-30", 1),
        ("0 0 * * *", "America/Santiago", "2025-09-07", "2025-09-07", 1),
    ],
)
def test_a_span_is_in_the_schedule_s_zone_and_includes_both_ends(cron, zone, start, end, count):
    assert len(times_between(Timetable(cron, zone), start, end, NEVER)) == count


@pytest.mark.parametrize(
    ("start", "end"), [("01/02/2025", "2025-03-01"), ("2025-03-02", "2025-03-01"), (5, 6)]
)
def test_a_span_that_cannot_be_meant_is_refused(start, end):
    with pytest.raises(Refused) as refusal:
        times_between(Timetable("@daily", "UTC"), start, end, NEVER)
    assert refusal.value.code == "CH-1230"


def test_each_day_gets_one_run_whatever_becomes_of_the_schedule(fleet):
    client = fleet.client
    add(client, "days")
    span = ("schedule", "backfill", "days", "--from", "2025-03-29", "--to", "2025-03-31")
    assert "3 times: 3 would start" in fleet.chordal(*span, "--dry-run").stdout
    assert client.runs(search="days") == []
    done = fleet.chordal(*span, "--max-active", 2, "--json")
    ids = ["days-20250329T013000Z", "days-20250330T010000Z", "days-20250331T003000Z"]
    assert (done.returncode, [run["run"] for run in json.loads(done.stdout)]) == (0, ids)
    assert [client.run(run).status().outputs["day"].day for run in ids] == [29, 30, 31]
    assert client.history()[0]["action"] == "schedule backfill"
    add(client, "days", "0 18 * * *")
    again = client.backfill_schedule("days", "2025-03-30", "2025-04-01")
    assert [(run.run, run.existed) for run in again] == [
        (ids[1], True),
        (ids[2], True),
        ("days-20250401T160000Z", False),
    ]
    add(client, "days", "0 18 * * *", waits=True)
    assert client.backfill_schedule("days", "2025-04-01", "2025-04-01")[0].outcome == "succeeded"
    assert client.backfill_schedule("days", "2999-01-01", "2999-02-01") == []
    with pytest.raises(NotFound):
        client.backfill_schedule("none", "2025-04-01", "2025-04-01")


def test_runs_left_by_an_interrupted_backfill_keep_their_places(fleet):
    client = fleet.client
    add(client, "slow", waits=True)

    def going():
        return sorted(listed.run for listed in client.runs(outcome="running", search="slow"))

    def interrupt(_):
        raise KeyboardInterrupt

    def end_the_oldest(run):
        most.append(len(going()))
        if going() and run.outcome == "running":
            client.run(going()[0]).signal("go")
        if run.outcome == "running" and run is work.runs[-1]:
            for rest in going():
                client.run(rest).signal("go")

    with pytest.raises(KeyboardInterrupt):
        Backfill(client, "slow", "2025-01-01", "2025-01-05", 2).carry_out(interrupt)
    most, work = [], Backfill(client, "slow", "2025-01-01", "2025-01-05", 3)
    work.carry_out(end_the_oldest)
    assert max(most) == 3
    assert [(run.existed, run.outcome) for run in work.runs] == [(n < 2, "succeeded") for n in range(5)]


def test_a_schedule_that_names_a_file_can_be_backfilled(tmp_path):
    flow, rows = Workflow("reading"), tmp_path / "rows.csv"
    flow.sink("end", inputs={"rows": flow.source("start", outputs={"rows": "file"})["rows"]})
    rows.write_text("a")
    client = VirtualFleet(Settings(store=str(tmp_path / "store"))).client
    client.add_schedule("reading", flow, "0 0 * * *", inputs={"rows": rows})
    runs = client.backfill_schedule("reading", "2001-01-01", "2001-01-02", max_active=2)
    assert [run.outcome for run in runs] == ["succeeded"] * 2
