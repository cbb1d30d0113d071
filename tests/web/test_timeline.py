"""A run's timeline, as the server works it out and as Chromium shows it."""

import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from chordal import Workflow
from chordal.evidence.sealing import seal
from support import drawn_steps, watched
from support.servers import wait_until

SLOW = 2717


@pytest.fixture
def page(visit, site):
    return visit(("ana", "pass:wörd"), base_url=site.url)


@pytest.fixture(scope="module")
def many_items(fleet):
    """4,000 items, of which one is slow. The step after them fails."""
    seconds = [1.0 if index == SLOW else 0 for index in range(4000)]
    run = fleet.client.submit(drawn_steps.naps, {"seconds": seconds, "refuse": True})
    assert run.wait(90).outcome == "failed"
    return run


def read(site, run, what, **query):
    return site.get(f"/api/v1/runs/{run.id}/{what}", **query)


def path_of(site, run):
    return [row["operation"] for row in read(site, run, "attempts", critical=True, sort="start")["rows"]]


def test_the_longest_of_4000_items_heads_the_list_and_its_bar_opens_it(page, many_items):
    page.goto(f"/runs/{many_items.id}?tab=timeline")
    expect(page.locator(".attempt-times tbody tr").first).to_contain_text(f"[{SLOW}]")
    bars = page.locator(".slots:not(.path) .bar")
    widths = bars.evaluate_all("bars => bars.map(bar => bar.offsetWidth)")
    assert len(widths) < 1000
    bars.nth(widths.index(max(widths))).click()
    expect(page.locator(".operation h2")).to_contain_text(str(SLOW))
    expect(page.locator(".slots:not(.path) .bar.chosen")).to_have_text(f"nap [{SLOW}]")


@pytest.mark.long
def test_zooming_parts_merged_bars_and_has_an_address(page, visit, many_items):
    page.goto(f"/runs/{many_items.id}?tab=timeline")
    page.locator(".slots:not(.path) .bar.merged").first.dispatch_event("click")
    expect(page).to_have_url(re.compile("span="))
    expect(page.locator(".bar.merged")).to_have_count(0)
    page.get_by_role("button", name=f"Zoom to nap-each[{SLOW}]").click()
    long_bar = page.locator(".slots:not(.path) .bar", has_text=str(SLOW))
    expect(long_bar).to_have_attribute("style", re.compile(r"width: (8[23]|9\d|100)"))
    before = page.url
    page.locator(".timeline").press("+")
    page.wait_for_url(lambda url: url != before)
    (colleague := visit(("bo", "other"))).goto(page.url)
    expect(colleague.locator(".ticks")).to_have_text(page.locator(".ticks").text_content())
    page.locator(".timeline").press("0")
    expect(page).not_to_have_url(re.compile("span="))


def test_a_resumed_run_draws_only_the_work_that_it_did(page, site, many_items):
    resumed = many_items.resume(rerun=["finish"])
    resumed.wait(90)
    page.goto(f"/runs/{resumed.id}?tab=timeline")
    expect(page.locator(".timeline-notes")).to_contain_text("4,000 results came from earlier runs")
    expect(page.locator(".slots:not(.path) .bar")).to_have_count(1)
    expect(page.locator(".attempt-times td.id")).to_have_text(["finish"])
    workers = {track["worker"] for track in read(site, many_items, "timeline")["tracks"]}
    assert set(page.locator(".tracks .worker").all_text_contents()) <= workers


def test_every_attempt_is_in_one_bar_and_on_one_page(site, many_items):
    tracks = read(site, many_items, "timeline")["tracks"]
    assert sum(bar["count"] for track in tracks for bar in track["bars"]) == 4001
    pages = [read(site, many_items, "attempts", start=start, limit=1000) for start in range(0, 5000, 1000)]
    assert [page["next"] for page in pages] == [1000, 2000, 3000, 4000, None]
    assert len({row["operation"] for page in pages for row in page["rows"]}) == 4001
    assert read(site, many_items, "attempts", search="NAP [27]")["total"] == 1


def test_the_critical_path_follows_what_ended_last_through_a_wait(site, fleet):
    flow = Workflow("diamond")
    for name, after in {"first": [], "quick": ["first"], "slow": ["gate"], "last": ["quick", "slow"]}.items():
        flow.task(name, "watched.echo", after=after)
    flow.wait("gate", event="go", after=["first"])
    run = fleet.client.submit(flow)
    wait_until(lambda: read(site, run, "states")["quick"]["state"] == "SUCCEEDED")
    assert path_of(site, run) == ["first", "gate"]
    run.signal("go")
    assert run.wait(30).outcome == "succeeded"
    assert path_of(site, run) == ["first", "gate", "slow", "last"]
    found = read(site, run, "timeline")
    assert found["path"]["waits"] > 0
    assert {bar["state"] for bar in found["path"]["bars"]} == {"SUCCEEDED"}
    assert sum(found["path"][share] for share in ("work", "waits", "gaps")) == pytest.approx(found["length"])
    assert "gate" not in [bar["operation"] for track in found["tracks"] for bar in track["bars"]]


def test_the_critical_path_passes_through_subworkflows_and_items_that_took_turns(site, fleet):
    run = fleet.client.submit(drawn_steps.month_end, {"names": ["ann", "cy"]})
    assert run.wait(30).outcome == "succeeded"
    assert sorted(path_of(site, run)) == [
        f"bill_all/bill-each[={name}]/bill/{step}" for name in ("ann", "cy") for step in ("charge", "look_up")
    ]


def test_steps_that_overlap_in_a_slot_get_tracks_of_their_own(site, fleet):
    run = fleet.client.submit(drawn_steps.dozes, {"numbers": list(range(30))})
    assert run.wait(30).outcome == "succeeded"
    found, overview = read(site, run, "timeline"), read(site, run, "overview")
    assert found["length"] <= overview["ended"] - overview["submitted"] + 0.01
    assert len(found["tracks"]) > 2
    for track in found["tracks"]:
        assert all(a["end"] < b["start"] + 0.06 for a, b in pairwise(track["bars"]))


def test_a_run_is_drawn_the_same_once_it_is_sealed(site, open_site, fleet):
    """The second Flower has not read it before."""
    run = fleet.client.submit(watched.wide(300))
    assert run.wait(60).outcome == "failed"
    live = {what: read(site, run, what) for what in ("graph", "states", "timeline", "attempts")}
    assert len(live["graph"]["nodes"]) == len(live["states"]) == 301
    seal(fleet.client.engine, run.id)
    assert {what: read(open_site, run, what) for what in live} == live
