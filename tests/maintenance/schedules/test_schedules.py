import json
import random
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

import pytest

from chordal import NotFound, Refused, ScheduledTime, Workflow
from chordal.engine.admission import Admission
from chordal.maintenance.schedules.watch import ScheduleWatch
from chordal_shared.ledger.workers import WorkerInfo, announce, withdraw
from chordal_shared.policy import load_policy
from support.operating import OperatedFleet, single, succeeded
from support.servers import wait_until

MIDNIGHT = datetime.fromisoformat("2030-06-01T00:00+00:00").timestamp()
HOUR = 3600


def echo(**ports):
    flow = Workflow("echo")
    start = flow.source("start", outputs=ports or {"day": "date"})
    flow.sink("end", inputs={name: start[name] for name in ports or ["day"]})
    return flow


def waiting():
    flow = Workflow("waiting")
    flow.wait("hold", event="go")
    return flow


class Bench:
    """A real ledger, whose clock the test sets and whose sweeps it makes."""

    def __init__(self, fleet):
        self.client, self.ledger, self.now = fleet.client, fleet.client.engine.ledger, MIDNIGHT + 1
        self.ledger._clock = lambda: self.now
        self.watch = ScheduleWatch(self.client.engine)

    def sweep(self, hours):
        self.now = MIDNIGHT + hours * HOUR
        while self.watch.fire_schedules() == 0:
            pass

    def runs(self):
        return [listed.run for listed in reversed(self.client.runs(limit=None))]

    def firings(self):
        (schedule,) = self.client.schedules()
        return [((firing.time - MIDNIGHT) / HOUR, firing.outcome) for firing in schedule.firings]

    def notices(self):
        return [
            fields[1]
            for _, fields in self.ledger.connection.call("XRANGE", self.ledger.keys.notices, "-", "+")
        ]

    def plans(self):
        return self.ledger.connection.call("KEYS", self.ledger.keys.plan("*"))


@pytest.fixture
def fleet(tmp_path):
    with OperatedFleet(tmp_path, store=str(tmp_path / "store"), seal_after=0) as fleet:
        yield fleet


@pytest.fixture
def bench(fleet):
    return Bench(fleet)


def test_inputs_get_the_scheduled_time_in_the_schedule_s_zone(bench):
    flow = echo(day="date", at="string", second="integer", month="string", note="string")
    inputs = {name: ScheduledTime() for name in ("day", "at", "second")}
    inputs.update(month=ScheduledTime("%Y-%m"), note="{as} %given")
    bench.client.add_schedule("late", flow, "0 23 * * *", zone="America/New_York", inputs=inputs)
    bench.sweep(2.9)
    assert bench.runs() == []
    bench.sweep(3.5)
    assert bench.runs() == ["late-20300601T030000Z"]
    outputs = bench.client.run(bench.runs()[0]).status().outputs
    assert {name: str(value) for name, value in outputs.items()} == {
        "day": "2030-05-31",
        "at": "2030-05-31T23:00:00-04:00",
        "second": str(int(MIDNIGHT + 3 * HOUR)),
        "month": "2030-05",
        "note": "{as} %given",
    }


@pytest.mark.parametrize(
    ("missed", "expected"),
    [
        ("latest", [(1, "missed"), (3, "started"), (4, "started")]),
        ("skip", [(1, "missed"), (4, "started")]),
        ("all", [(1, "started"), (2, "started"), (3, "started"), (4, "started")]),
    ],
)
def test_times_that_went_by_are_made_up_as_the_policy_says(bench, missed, expected):
    bench.client.add_schedule("hourly", echo(), "@hourly", inputs={"day": ScheduledTime()}, missed=missed)
    bench.sweep(3.5)
    bench.sweep(4.001)
    assert bench.firings() == expected
    assert len(bench.runs()) == sum(outcome == "started" for _, outcome in expected)
    assert bench.notices() == ["schedule-missed"] * (missed != "all")


@pytest.mark.parametrize(
    ("overlap", "while_going", "afterwards"),
    [("wait", [], [(2, "started")]), ("skip", [(2, "skipped")], []), ("allow", [(2, "started")], [])],
)
def test_a_run_that_has_not_ended_is_treated_as_the_policy_says(bench, overlap, while_going, afterwards):
    bench.client.add_schedule("hourly", waiting(), "@hourly", overlap=overlap)
    bench.sweep(1)
    bench.sweep(2)
    assert bench.firings() == [(1, "started"), *while_going]
    assert ("has not ended" in (bench.client.schedules()[0].problem or "")) == (overlap == "wait")
    bench.client.run(bench.runs()[0]).signal("go")
    bench.sweep(2.5)
    assert bench.firings() == [(1, "started"), *while_going, *afterwards]


def test_a_refused_firing_is_shown_announced_once_and_started_when_it_can_be(bench):
    bench.client.add_schedule("hourly", single("ops.new"), "@hourly")
    bench.now = MIDNIGHT + 5 * HOUR
    announce(
        bench.ledger, WorkerInfo("old:1", ("default",), 1, (), (), load_policy(bench.client.settings), False)
    )
    bench.sweep(1)
    bench.sweep(1.1)
    assert "CH-4101" in bench.client.schedules()[0].problem
    assert (bench.runs(), bench.notices()) == ([], ["schedule-refused"])
    withdraw(bench.ledger, "old:1")
    bench.sweep(1.2)
    assert (bench.firings(), bench.client.schedules()[0].problem) == ([(1, "started")], None)


def test_an_id_that_another_run_has_taken_is_reported_and_passed(bench):
    bench.client.add_schedule("hourly", waiting(), "@hourly")
    bench.client.submit(single(), run_id="hourly-20300601T010000Z")
    bench.sweep(1)
    bench.sweep(2)
    assert bench.firings() == [(1, "refused"), (2, "started")]


def test_times_that_pass_while_paused_are_not_made_up(bench):
    bench.client.add_schedule("hourly", waiting(), "@hourly", missed="all")
    bench.client.pause_schedule("hourly")
    bench.sweep(3.5)
    bench.client.resume_schedule("hourly")
    bench.sweep(4)
    assert bench.firings() == [(4, "started")]
    assert [each["action"] for each in bench.client.history()] == [
        f"schedule {v}" for v in ("resume", "pause", "add")
    ]


def test_other_terms_need_replace_and_no_plan_is_left_behind(bench):
    add = bench.client.add_schedule
    assert add("hourly", waiting(), "@hourly") == add("hourly", waiting(), "@hourly")
    with pytest.raises(Refused, match="exists with other terms"):
        add("hourly", single(), "@hourly")
    bench.now += 1.5 * HOUR
    replaced = add("hourly", single(), "@hourly", replace=True)
    assert (replaced.next, bench.plans()) == (MIDNIGHT + HOUR, [bench.ledger.keys.plan(replaced.terms.plan)])
    add("twin", single(), "@daily")
    bench.client.remove_schedule("hourly")
    assert len(bench.plans()) == 1
    bench.client.remove_schedule("twin")
    assert bench.plans() == bench.ledger.connection.call("KEYS", "*schedules*") == []
    with pytest.raises(NotFound):
        bench.client.remove_schedule("twin")


@pytest.mark.parametrize(
    ("terms", "complaint"),
    [
        ({"name": "two words"}, "schedule name"),
        ({"inputs": {}}, "input 'day' .* is missing"),
        ({"inputs": {"day": ScheduledTime("%H")}}, "input 'day'"),
        ({"inputs": {"dy": ScheduledTime()}}, "did you mean 'day'"),
        ({"inputs": {"day": ScheduledTime("\udcff")}}, "printable"),
        ({"overlap": "cancel"}, "overlap is 'cancel'"),
        ({"overlap": "skip", "missed": "all"}, "would drop"),
    ],
)
def test_bad_terms_are_refused_when_the_schedule_is_added(bench, terms, complaint):
    with pytest.raises(Refused, match=complaint):
        good = {"name": "daily", "document": echo(), "cron": "@daily", "inputs": {"day": ScheduledTime()}}
        bench.client.add_schedule(**good | terms)
    assert bench.client.schedules() == bench.plans() == []


class Died(BaseException):
    pass


def test_each_time_is_one_run_wherever_a_sweeper_dies_or_another_cuts_in(bench, monkeypatch):
    bench.client.add_schedule("hourly", waiting(), "@hourly", overlap="allow", missed="all")
    chance, exchange, rival = (
        random.Random(6),
        bench.ledger.connection._exchange,
        ScheduleWatch(bench.client.engine),
    )
    inside = []

    def unreliable(*arguments):
        reply = exchange(*arguments)
        if not inside and (dice := chance.random()) < 0.16:
            if dice < 0.08:
                raise Died
            inside.append(True)
            bench.now += bench.ledger.settings.lease
            rival.fire_schedules()
            inside.clear()
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(bench.ledger.connection, "_exchange", unreliable)
        for quarter in range(160):
            with suppress(Died):
                bench.sweep(quarter / 4)
    bench.sweep(40)
    assert sorted(bench.runs()) == [f"hourly-2030060{1 + h // 24}T{h % 24:02}0000Z" for h in range(1, 41)]
    assert bench.firings() == [(hour, "started") for hour in range(21, 41)]
    assert bench.ledger.connection.call("HGET", bench.plans()[0], "runs") == "41"


def test_a_schedule_that_is_removed_as_it_fires_leaves_no_plan_behind(bench, monkeypatch):
    bench.client.add_schedule("hourly", waiting(), "0 * * * *", zone="UTC")
    monkeypatch.setattr(Admission, "check", lambda *_: bench.client.remove_schedule("hourly"))
    bench.sweep(1)
    assert (bench.client.schedules(), bench.runs(), bench.plans()) == ([], [], [])


@pytest.mark.long
def test_a_schedule_outlives_its_file_its_sealed_runs_and_a_killed_sweeper(fleet):
    flow = Workflow("tick")
    start = flow.source("start", outputs={"second": "integer"})
    flow.task("work", "ops.work", inputs={"key": start["second"]})
    (file := fleet.folder / "tick.hxml").write_bytes(flow.to_bytes())
    workers = [fleet.start_worker(wait=False), fleet.start_reconciler(), fleet.start_reconciler()]
    terms = "--cron", "* * * * * *", "--time-input", "second", "--missed", "all", "--zone", "Asia/Tokyo"
    added = fleet.chordal("schedule", "add", "tick", file, *terms)
    assert (added.returncode, added.stdout[-7:]) == (0, "+09:00\n"), added.stderr
    file.unlink()
    wait_until(lambda: len(fleet.records("end")) >= 2, "two runs", timeout=60)
    workers[1].kill()
    wait_until(lambda: len(fleet.records("end")) >= 4, "two more runs", timeout=60)
    assert fleet.chordal("schedule", "pause", "tick").returncode == 0
    (listed,) = json.loads(fleet.chordal("schedule", "list", "--json").stdout)
    succeeded(*(fleet.client.run(firing["run"]) for firing in listed["firings"]))
    seconds = [entry["key"] for entry in fleet.records("end")]
    assert {later - earlier for earlier, later in pairwise(seconds)} == {1}
    assert listed["last_run"] in fleet.chordal("schedule", "list", "tick").stdout

    ledger = fleet.client.engine.ledger
    plan = ledger.keys.plan(listed["terms"]["plan"])
    wait_until(
        lambda: ledger.connection.call("HGET", plan, "runs") == "1", "the runs to be sealed", timeout=60
    )
    fleet.client.resume_schedule("tick")
    wait_until(lambda: len(fleet.records("end")) > len(seconds), "a run after the pause", timeout=60)
    assert fleet.chordal("schedule", "remove", "tick").returncode == 0
    wait_until(lambda: not ledger.connection.call("EXISTS", plan), "the plan to be dropped", timeout=60)


def add_daily(bench, cron="0 6 * * *", **terms):
    return bench.client.add_schedule("daily", echo(), cron, inputs={"day": ScheduledTime()}, **terms)


def days_run(bench):
    return [int(str(bench.client.run(run).status().outputs["day"])[-2:]) for run in bench.runs()]


def test_a_schedule_with_a_time_input_makes_up_every_day(bench):
    assert add_daily(bench).terms.missed == "all"
    bench.sweep(3 * 24)
    assert days_run(bench) == [1, 2, 3]
    assert bench.client.add_schedule("plain", single(), "@daily").terms.missed == "latest"
    assert add_daily(bench, overlap="skip", replace=True).terms.missed == "latest"


def test_a_stored_schedule_keeps_its_rule_for_missed_times(bench):
    stored = add_daily(bench, missed="latest")
    assert add_daily(bench) == stored
    assert add_daily(bench, "0 7 * * *", replace=True).terms.missed == "latest"
    assert add_daily(bench, missed="all", replace=True).terms.missed == "all"


@pytest.mark.parametrize("swept", [True, False])
@pytest.mark.parametrize(("old", "new"), [(6, 18), (18, 6), (6, 8), (20, 18)])
def test_moving_a_daily_run_neither_repeats_a_day_nor_drops_one(bench, old, new, swept):
    add_daily(bench, f"0 {old} * * *")
    bench.sweep(36 if swept else 1)
    bench.now = MIDNIGHT + 36 * HOUR
    add_daily(bench, f"0 {new} * * *", replace=True)
    bench.sweep(3 * 24)
    assert days_run(bench) == [1, 2, 3]


def test_a_pause_keeps_the_days_that_were_due_and_reports_those_that_it_leaves_out(bench):
    add_daily(bench)
    bench.now = MIDNIGHT + 2 * 24 * HOUR
    bench.client.pause_schedule("daily")
    bench.sweep(4 * 24)
    bench.client.resume_schedule("daily")
    bench.sweep(5 * 24)
    assert (days_run(bench), bench.notices()) == ([1, 2, 5], ["schedule-missed"])


def test_a_time_that_the_clocks_skip_into_the_next_day_keeps_its_day(bench):
    bench.now = datetime.fromisoformat("2031-03-28T12:00+00:00").timestamp()
    add_daily(bench, "30 23 * * *", zone="America/Nuuk")
    bench.sweep((bench.now - MIDNIGHT) / HOUR + 3 * 24)
    assert days_run(bench) == [28, 29, 30]


@pytest.mark.parametrize("pattern", ["today", "YYYY-MM", "%Y-%Q", "%Y%", "%%Y"])
def test_a_time_format_that_would_not_give_the_time_is_refused(bench, pattern):
    with pytest.raises(Refused, match="strftime"):
        bench.client.add_schedule("s", echo(day="string"), "@daily", inputs={"day": ScheduledTime(pattern)})
