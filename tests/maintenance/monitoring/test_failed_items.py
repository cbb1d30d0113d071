"""A run that succeeds with failed items says so wherever it is shown."""

import json

import pytest
from playwright.sync_api import expect

from chordal import Expr, Workflow
from chordal.evidence.sealing import seal
from support import watched
from support.browser import chromium
from support.cli import chordal
from support.fleet import Fleet
from support.flower import flower
from support.receiver import Receiver
from support.servers import wait_until


def with_failed_items():
    flow = Workflow("payouts")
    flow.task("pay", "watched.pay", inputs={"amount": Expr("item")}, outputs=["paid"])
    each = flow.for_each("each", [13, 1, 13], "pay", max_iterations=3, on_item_failure="continue")
    flow.wait("gate", event="go", after=each)
    return flow


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """It has such a run in each place, and a run with no loop."""
    folder = tmp_path_factory.mktemp("items")
    settings = {"store": str(folder / "store"), "seal_after": 3600, "lease": 20}
    with Receiver() as hook, Fleet(folder, [watched.STEPS], webhook=hook.url, **settings) as fleet:
        fleet.hook = hook
        fleet.start_worker()
        fleet.client.submit(watched.retrying(), run_id="plain").wait(30)
        for name in ("sealed", "ended"):
            (run := fleet.client.submit(with_failed_items(), run_id=name)).signal("go")
            run.wait(30)
        live = fleet.client.submit(with_failed_items(), run_id="live")
        wait_until(lambda: live.status().nodes["gate"] == "RUNNING", "the gate")
        seal(fleet.client.engine, "sealed")
        yield fleet


@pytest.fixture(scope="module")
def site(fleet):
    with flower(fleet=fleet) as site:
        yield site


def test_the_client_counts_them_and_filters_by_them(fleet):
    assert [(one.run, one.outcome, one.failed_items) for one in fleet.client.runs(failed_items=True)] == [
        ("live", "running", 2),
        ("ended", "succeeded", 2),
        ("sealed", "succeeded", 2),
    ]
    runs = [fleet.client.run(name) for name in ("live", "ended", "sealed", "plain")]
    assert [(run.status().failed_items, run.summary().failed_items) for run in runs] == [(2, 2)] * 3 + [
        (0, 0)
    ]


def test_commands_count_them_and_keep_the_outcome_and_exit_status(fleet):
    assert "run sealed: succeeded, 2 items failed" in chordal("wait", "sealed", fleet=fleet, expect=0).out
    listed = chordal("runs", "--failed-items", "--outcome", "succeeded", fleet=fleet, expect=0).out
    assert listed.count("succeeded, 2 items failed") == 2 and "plain" not in listed


def test_the_webhook_and_the_metrics_count_those_of_ended_runs(fleet, site):
    wait_until(lambda: len(fleet.hook.taken) == 2, "the notices")
    notices = [json.loads(body) for body in fleet.hook.taken]
    assert [(one["event"], one["run"], one["failed_items"]) for one in notices] == [
        ("failed_items", "sealed", 2),
        ("failed_items", "ended", 2),
    ]
    assert notices[0]["text"] == "Run sealed ended with 2 of its items failed."
    assert "chordal_failed_items_total 4.0" in site.http.get("/metrics").text


def test_the_pages_count_them_and_filter_by_them(site):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(site.link)
        page.goto(site.url + "/runs")
        expect(page.locator("tbody tr")).to_have_count(4, timeout=30_000)
        page.get_by_role("button", name="with failed items").click()
        expect(page.locator("tbody tr")).to_contain_text(["2 items failed"] * 3, timeout=30_000)
        expect(page.locator("tbody tr")).to_have_count(3, timeout=30_000)
        page.get_by_role("link", name="sealed").click()
        expect(page.locator("h1")).to_contain_text("2 items failed", timeout=30_000)
