import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from chordal import Workflow
from chordal.evidence.sealing import seal
from chordal_shared.model.records import Conflict
from support import watched
from support.servers import wait_until


@pytest.fixture
def page(visit, site):
    return visit(("ana", "pass:wörd"), base_url=site.url)


def box(page, node):
    return page.locator(f"[data-node='{node}']")


def test_a_run_is_found_by_id_and_shows_its_failed_node(page, fleet, run_id):
    fleet.client.submit(watched.failing(), run_id=run_id).wait(30)
    fleet.client.submit(watched.retrying()).wait(30)
    page.goto("/workers")
    page.get_by_role("link", name="Runs").click()
    page.get_by_label("Find a run").fill(run_id)
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name=run_id).click()
    for node, state in {"first": "SUCCEEDED", "refuse": "FAILED", "end": "PENDING"}.items():
        expect(box(page, node)).to_contain_class(state)
    expect(page.locator(".operation")).to_contain_text(
        re.compile("Attempt 1.*about to refuse.*CH-4001", re.S)
    )
    page.get_by_role("link", name="Timeline").click()
    page.locator(".bar.SUCCEEDED").first.dispatch_event("click")
    expect(page.locator(".operation h2")).to_contain_text("first")


def test_a_held_effect_is_resolved_with_its_form(page, fleet, run_id):
    run = fleet.client.submit(watched.paying(), run_id=run_id)
    assert run.wait(30).outcome == "held"
    page.goto("/effects")
    entry = page.locator(".entry", has_text=run_id)
    expect(entry).to_contain_text("the bank did not answer")
    entry.get_by_label("It happened").check()
    entry.get_by_label("paid").fill("thirteen")
    entry.get_by_label("Reason").fill("on the statement")
    entry.get_by_role("button", name="Resolve").click()
    expect(entry.get_by_role("alert")).to_contain_text("thirteen")
    entry.get_by_label("paid").fill("13")
    entry.get_by_role("button", name="Resolve").click()
    expect(entry).to_have_count(0)
    assert run.wait(30).outputs == {"paid": [1, 13, 2]}
    (event,) = [event for event in run.trace() if event.get("event") == "resolution"]
    assert (event["by"], event["reason"]) == ("ana", "on the statement")


def test_a_review_is_answered_in_a_form_that_a_refresh_leaves_alone(page, fleet, run_id):
    run = fleet.client.submit(watched.reviewing(watched.MARKUP), run_id=run_id)
    page.goto("/inbox")
    entry = page.locator(".entry", has_text=run_id)
    expect(entry.locator(".value")).to_have_text([watched.MARKUP, str(2**60 + 1)])
    entry.get_by_label("limit").fill(str(2**60 + 3))
    fleet.client.submit(watched.reviewing(), run_id=run_id[::-1])
    expect(page.locator(".entry", has_text=run_id[::-1])).to_be_visible()
    entry.get_by_label("No", exact=True).check()
    entry.get_by_role("button", name="Decide").click()
    assert run.wait(30).outputs == {"approved": False, "limit": 2**60 + 3}


def test_the_graph_follows_a_run_as_it_goes(page, fleet, run_id, tmp_path):
    fleet.client.submit(watched.blocking(tmp_path / "go"), run_id=run_id)
    page.goto(f"/runs/{run_id}")
    expect(box(page, "block")).to_contain_class("RUNNING")
    (tmp_path / "go").touch()
    expect(box(page, "block")).to_contain_class("SUCCEEDED")
    expect(page.locator("h1 .pill")).to_have_text("succeeded")


@pytest.mark.long
def test_a_loop_inside_a_subworkflow_opens_down_to_an_iteration(page, site, fleet, run_id):
    (parent := Workflow("parent")).subworkflow("child", "child")
    documents = {
        "document": parent.to_bytes().decode(),
        "subworkflows": {"child": watched.paying().to_bytes().decode()},
    }
    site.post("/api/v1/runs", run_id=run_id, **documents)
    fleet.client.run(run_id).wait(30)
    page.goto(f"/runs/{run_id}")
    box(page, "child").click()
    page.get_by_role("link", name="Open the subworkflow").click()
    expect(box(page, "each")).to_contain_text("1 held")
    box(page, "each").click()
    page.get_by_role("link", name="Held items").click()
    page.locator(".items-view td.id a").click()
    expect(page.locator(".operation h2")).to_have_text("child/each[1]/payheld")


def test_markup_in_a_run_id_an_output_or_an_error_is_text(page, fleet, run_id):
    ids = [run_id + watched.MARKUP, watched.MARKUP + run_id]
    page.goto("/tasks")
    fleet.client.submit(watched.echoing(), {"text": watched.MARKUP}, ids[0]).wait(30)
    fleet.client.submit(watched.failing(watched.MARKUP), run_id=ids[1]).wait(30)
    page.goto(f"/runs?search={run_id}")
    expect(page.locator("td.id")).to_have_text(ids[::-1])
    page.get_by_role("link", name=ids[0]).click()
    expect(page.locator("h1 > span").first).to_have_text(ids[0])
    expect(page.locator(".panel", has_text="Outputs").locator(".value")).to_contain_text(
        "<script>window.ran=1</script>"
    )
    page.goto(f"/runs/{quote(ids[1], safe='')}")
    expect(page.locator(".operation .failure p")).to_have_text(watched.MARKUP)
    expect(page.locator("main img, main script")).to_have_count(0)
    page.goto("/tasks")
    expect(page.locator("#tasks-table")).to_contain_text("<img src=x")
    page.locator("#tasks-table tr", has_text="FAILED").first.get_by_role("link").first.click()
    expect(page.locator("main")).to_contain_text("<img src=x")
    expect(page.locator("main img")).to_have_count(0)


@pytest.mark.long
def test_a_run_named_with_dots_opens(page, fleet):
    fleet.client.submit(watched.retrying(), run_id="..").wait(30)
    page.goto("/runs?search=..")
    page.get_by_role("link", name="..", exact=True).click()
    box(page, "flaky").click()
    expect(page.locator(".operation h3")).to_have_text(["Attempt 2", "Attempt 1"])


def test_with_no_login_only_the_printed_link_lets_a_page_look_or_act(page, open_site, fleet, run_id):
    run = fleet.client.submit(watched.waiting(), run_id=run_id)

    page.goto(f"{open_site.url}/runs/{run_id}")
    expect(page.locator("body")).to_contain_text("needs the token")
    page.goto(open_site.link)
    expect(page).to_have_url(f"{open_site.url}/runs")
    page.goto(f"{open_site.url}/tasks")
    expect(page.locator("#tasks-table")).to_be_visible()
    page.goto(f"{open_site.url}/runs/{run_id}")
    page.get_by_role("button", name="Pause").click()
    page.get_by_role("button", name="Pause the run").click()
    wait_until(lambda: run.summary().outcome == "paused")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    page.get_by_role("link", name="Sign out").click()
    expect(page.get_by_role("alert")).to_contain_text("You are signed out")
    assert page.evaluate("localStorage.length") == 0
    assert page.goto(f"{open_site.url}/runs").status == 401


def test_a_sealed_run_shows_its_loop_its_attempts_and_its_timeline(page, fleet, run_id):
    assert fleet.client.submit(watched.paying((1, 2, 3)), run_id=run_id).wait(30).outcome == "succeeded"
    seal(fleet.client.engine, run_id)
    page.goto(f"/runs/{run_id}")
    expect(page.locator(".told")).to_contain_text(re.compile("by tester.*evidence finalized"))
    box(page, "each").click()
    page.get_by_role("link", name="All items").click()
    page.locator(".items-view").get_by_role("link", name="2", exact=True).click()
    expect(page.locator(".operation")).to_contain_text(re.compile(r"each\[2\]/pay.*Attempt 1", re.S))
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".bar.SUCCEEDED").first).to_be_attached()


def test_a_conflict_is_acknowledged_with_its_form(page, fleet, run_id):
    run = fleet.client.submit(watched.probed(), run_id=run_id)
    run.wait(30)
    seal(fleet.client.engine, run_id)
    late = Conflict(run_id, "send", 1, "key", "a frozen slot")
    fleet.client.engine.apply_rule("", lambda tx: tx.outbox.conflicts.append(late))
    page.goto("/effects")
    entry = page.locator(".entry", has_text=run_id)
    entry.get_by_label("Reason").fill("refunded")
    entry.get_by_role("button", name="Acknowledge").click()
    expect(entry).to_have_count(0)
    assert "acknowledged by ana: refunded" in run.status().errors[-1]["message"]


def test_a_run_says_which_queue_it_waits_on(page, fleet, run_id):
    run = fleet.client.submit(watched.blocking("never", queue="unmanned"), run_id=run_id)
    page.goto(f"/runs/{run_id}")
    expect(page.locator(".notice.WAITING")).to_contain_text("unmanned")
    run.cancel()
    expect(page.locator(".run-progress")).to_contain_text("Cancelled by tester")
