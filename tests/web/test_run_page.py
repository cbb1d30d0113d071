"""Work that is finished on a run's page, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from chordal import Workflow
from chordal.evidence.sealing import seal
from support import watched
from support.cli import chordal
from support.servers import wait_until

ANA, BO = ("ana", "pass:wörd"), ("bo", "other")
ROWS = [{"name": f"seller {n}", "amount": -1 if n in (7, 31) else 100 - n} for n in range(60)]


@pytest.fixture
def page(visit, site):
    return visit(ANA, base_url=site.url)


def checking(fleet, run_id, mended, rows=ROWS, **options):
    flow = watched.checking(len(rows), mended, **options)
    run = fleet.client.submit(flow, {"rows": rows}, run_id)
    run.wait(60)
    return run


def keys(page):
    return page.locator(".items-view td.id a")


def saved(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value


def test_a_held_payment_shows_its_name_its_inputs_whom_it_pays_and_when_it_was_sent(page, fleet, run_id):
    flow = Workflow("payout")
    inputs = {"seller": watched.MARKUP, "amount": 2**62 + 1}
    label = {"name": "Pay the seller", "description": "Sends <b>real</b> money."}
    flow.task(
        "pay",
        "watched.transfer",
        inputs=inputs,
        idempotent=False,
        resources={"bank": flow.resource("bank", "service")},
        **label,
    )
    run = fleet.client.submit(flow, run_id=run_id)
    run.wait(30)
    (sent,) = [event["time"] for event in run.trace() if event.get("to") == "RUNNING"]
    for _ in ("live", "sealed"):
        page.goto(f"/runs/{run_id}?operation=pay")
        panel = page.locator(".operation")
        expect(panel.locator(".step-label")).to_have_text("Pay the sellerSends <b>real</b> money.")
        expect(panel.locator(".value")).to_have_text([json.dumps(watched.MARKUP), str(2**62 + 1)])
        expect(panel.locator("dt:text-is('Target') + dd")).to_have_text("bank")
        when = page.evaluate("at => new Date(at * 1000).toLocaleTimeString()", sent)
        expect(panel.locator("dt:text-is('Sent') + dd")).to_contain_text(when)
        expect(panel).to_contain_text("the bank did not answer")
        if not run.summary().result:
            run.resolve("pay", "failed", reason="gave up")
            run.wait(30)
            seal(fleet.client.engine, run_id)


def test_items_are_searched_filtered_sorted_and_saved_live_or_sealed(page, fleet, run_id, tmp_path):
    checking(fleet, run_id, tmp_path / "never")
    printed = chordal("items", run_id, "each", "--csv", fleet=fleet).out
    for _ in ("live", "sealed"):
        page.goto(f"/runs/{run_id}?tab=items")
        expect(keys(page)).to_have_count(25)
        whole = saved(page, page.get_by_role("button", name="Download this list"))
        assert (whole.suggested_filename, whole.path().read_text()) == (f"{run_id}-each.csv", printed)
        page.get_by_role("button", name="failed", exact=True).click()
        expect(keys(page)).to_have_text(["seller 7", "seller 31"])
        page.get_by_role("button", name="Index").click()
        expect(keys(page)).to_have_text(["seller 31", "seller 7"])
        page.get_by_label("Select each[=seller 7]/check").check()
        chosen = saved(page, page.get_by_role("button", name="Download as CSV")).path().read_text()
        assert chosen.splitlines()[1:] == [line for line in printed.splitlines() if "seller 7" in line]
        page.get_by_role("button", name="all", exact=True).click()
        for text, found in {"OVERDRAWN 31": ["seller 31"], "198": ["seller 1"], "attempt": []}.items():
            page.get_by_label("Find an item").fill(text)
            expect(keys(page)).to_have_text(found)
        seal(fleet.client.engine, run_id)
    page.get_by_label("Find an item").fill("overdrawn 7")
    expect(keys(page)).to_have_text(["seller 7"])
    keys(page).click()
    expect(page.locator(".operation .value").first).to_have_text('{"name":"seller 7","amount":-1}')
    expect(page.locator(".operation .failure p")).to_have_text("seller 7 is overdrawn")
    expect(page.locator(".operation")).to_be_in_viewport()

    fleet.client.run(run_id).erase("asked to")
    page.goto(f"/runs/{run_id}?tab=items&items.state=FAILED")
    expect(keys(page)).to_have_text(["seller 31", "seller 7"])
    page.get_by_role("button", name="Download this list").click()
    expect(page.get_by_role("dialog")).to_contain_text("have been erased")


def test_the_held_items_of_a_loop_are_settled_together(page, fleet, run_id):
    run = fleet.client.submit(watched.paying((13, 1, 13, 13)), run_id=run_id)
    run.wait(30)
    page.goto(f"/runs/{run_id}?tab=items&items.state=HELD")
    expect(keys(page)).to_have_text(["0", "2", "3"])
    page.get_by_label("Select every item").check()
    page.get_by_role("button", name="Resolve…").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("It happened").check()
    for box in dialog.get_by_label("paid").all():
        box.fill("13")
    dialog.get_by_label("Reason").fill("on the statement")
    dialog.locator("button.main").click()
    expect(dialog.get_by_role("status")).to_contain_text("3 done")
    assert run.wait(30).outputs == {"paid": [13, 1, 13, 13]}


def test_a_failed_run_is_carried_on_after_its_forecast_and_only_once(visit, site, fleet, run_id, tmp_path):
    run = checking(fleet, run_id, tmp_path / "mended", ROWS[:8], on_item_failure="fail")
    (tmp_path / "mended.ok").touch()
    ana, bo = (visit(login, base_url=site.url) for login in (ANA, BO))
    for each in (ana, bo):
        each.goto(f"/runs/{run_id}")
        each.get_by_role("button", name="Resume").click()
        expect(each.locator(".forecast")).to_contain_text(
            re.compile(r"will run.*seller 7.*will be reused", re.S)
        )
    assert site.get(f"/api/v1/runs/{run_id}/family")["members"][-1]["run"] == run_id
    ana.get_by_label("Reason").fill("the account is open again")
    ana.get_by_role("button", name="Start the new run").dblclick()
    expect(ana.locator(".told")).to_contain_text(re.compile(f"by ana.*resume of {run_id}"))
    expect(ana.locator("h1 .pill")).to_have_text("succeeded")
    child = ana.locator("h1 > span").first.inner_text()

    bo.get_by_role("button", name="Start the new run").click()
    expect(bo.get_by_role("dialog")).to_contain_text(f"the latest run of this family is '{child}'")
    fork = run.fork()
    fork.wait(30)
    ana.locator(".told").get_by_role("link", name=run_id, exact=True).click()
    expect(ana.locator(".told")).to_contain_text(f"carried on by {fork.id} (succeeded)")
    expect(ana.locator(".family li")).to_contain_text([run_id, f"{child}resume of", f"{fork.id}fork of"])


def test_chosen_items_run_again_with_those_that_failed(page, fleet, run_id, tmp_path):
    checking(fleet, run_id, tmp_path / "mended", ROWS[:8])
    (tmp_path / "mended.ok").touch()
    page.goto(f"/runs/{run_id}?tab=items")
    page.get_by_label("Select each[=seller 2]/check").check()
    page.get_by_role("button", name="Run again…").click()
    expect(page.locator(".forecast .RUNNING li")).to_contain_text(["seller 2", "seller 7"])
    page.get_by_role("button", name="Start the new run").click()
    expect(page.locator(".told")).to_contain_text("resume of")
    child = fleet.client.run(page.locator("h1 > span").first.inner_text())
    assert child.wait(30).outcome == "succeeded"
    assert sorted(log.text.strip() for log in child.logs()) == ["checking seller 2", "checking seller 7"]


def test_a_run_paused_by_its_budget_says_so_and_goes_on_when_it_is_raised(visit, site, fleet, run_id):
    flow = Workflow("charging")
    flow.for_each("each", list(range(5)), flow.task("charge", "watched.charge"), max_iterations=5)
    run = fleet.client.submit(flow, run_id=run_id, budget="1")
    page = visit(ANA, base_url=site.url)
    page.goto(f"/runs/{run_id}")
    expect(page.locator("h1 .pill")).to_have_text(["paused", "budget spent"])
    expect(page.locator(".told")).to_contain_text("spent 1.2 of 1")
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)
    page.get_by_role("button", name="Raise the budget").click()
    page.get_by_label("cost").fill("lots")
    page.get_by_role("button", name="Set the budget").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("lots")
    run.set_budget("1.1")
    page.get_by_label("cost").fill("5")
    page.get_by_role("button", name="Set the budget").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(
        "has changed, and is now cost 1.1"
    )
    page.keyboard.press("Escape")
    expect(page.locator(".told")).to_contain_text("spent 1.2 of 1.1")
    page.get_by_role("button", name="Raise the budget").click()
    page.get_by_label("cost").fill("5")
    page.keyboard.press("Enter")
    expect(page.locator("h1 .pill")).to_have_text(["succeeded"])
    expect(page.locator(".told")).to_contain_text("spent 2 of 5")
    assert [event["by"] for event in run.trace() if event.get("event") == "budget"][-1] == "ana"


def test_a_running_step_s_log_is_followed_without_losing_the_reader_s_place(page, fleet, run_id, tmp_path):
    flow = Workflow("talking")
    flow.task("talk", "watched.talk", inputs={"script": str(tmp_path)})
    run = fleet.client.submit(flow, run_id=run_id)
    page.goto(f"/runs/{run_id}?tab=logs&operation=talk")
    log, stream = page.locator(".operation .log"), page.locator(".log-stream")
    from_end = "box => box.scrollHeight - box.scrollTop - box.clientHeight"

    def say(turn, lines):
        (tmp_path / "draft").write_text("\n".join(f"line {turn}.{n} 🙂" for n in range(lines)))
        (tmp_path / "draft").rename(tmp_path / str(turn))
        for each in (log, stream):
            expect(each).to_contain_text(f"line {turn}.{lines - 1} 🙂")

    try:
        say(0, 100)
        assert max(each.evaluate(from_end) for each in (log, stream)) < 2
        log.evaluate("box => getSelection().setBaseAndExtent(box.firstChild, 0, box.firstChild, 8)")
        log.evaluate("box => box.scrollTop = 40")
        say(1, 8000)  # The log that is kept loses its middle.
        say(2, 1)
    finally:
        (tmp_path / "end").touch()
    run.wait(30)
    expect(page.locator(".operation h2 .pill")).to_have_text("succeeded")
    assert (log.evaluate("box => box.scrollTop"), page.evaluate("String(getSelection())")) == (40, "line 0.0")
    assert stream.evaluate(from_end) < 2
    for each in (log, stream.locator(".log")):
        lines = re.findall(r"^line (\d)\.(\d+) 🙂$", each.text_content(), re.M)
        numbers = [(int(turn), int(number)) for turn, number in lines]
        assert (numbers == sorted(set(numbers)), numbers[0], numbers[-2:]) == (
            True,
            (0, 0),
            [(1, 7999), (2, 0)],
        )


def test_many_logs_come_latest_first_and_can_be_searched(page, fleet, run_id, tmp_path):
    rows = [{"name": f"n{n}", "amount": n} for n in range(150)]
    checking(fleet, run_id, tmp_path, rows)
    page.goto(f"/runs/{run_id}?tab=logs")
    earlier, logs = page.get_by_role("button", name="Show earlier logs"), page.locator(".log-stream .log")
    expect(earlier).to_be_attached()
    while count := earlier.count() and logs.count():
        earlier.click()
        wait_until(lambda: logs.count() > count)
    assert logs.all_text_contents() == [log.text for log in fleet.client.run(run_id).logs()]
    page.get_by_label("Search the logs").fill("CHECKING n149")
    expect(logs).to_have_text(["checking n149"])


def test_a_list_that_shrinks_moves_no_form_under_the_pointer(page, fleet, run_id):
    run = fleet.client.submit(watched.paying((13, 13, 13)), run_id=run_id)
    run.wait(30)
    page.goto(f"/runs/{run_id}?tab=items&items.state=HELD")
    expect(keys(page)).to_have_count(3)
    button = page.locator(".entry").first.get_by_role("button", name="Resolve")
    button.hover()
    before = button.bounding_box()
    run.resolve("each[2]/pay", "committed", {"paid": 13}, reason="a colleague has looked")
    expect(keys(page)).to_have_count(2)
    assert button.bounding_box() == before


def test_an_item_that_is_held_deep_inside_is_listed_as_held(site, fleet, run_id):
    flow = Workflow("outer")
    flow.for_each("batches", [0, 1], flow.subworkflow("child", "child"), max_iterations=2, max_concurrency=2)
    children = {"child": watched.paying().to_bytes().decode()}
    site.post("/api/v1/runs", run_id=run_id, document=flow.to_bytes().decode(), subworkflows=children)
    run = fleet.client.run(run_id)
    wait_until(lambda: run.summary().progress.held == 2)
    run.resolve("batches[0]/child/each[1]/pay", "committed", {"paid": 13}, reason="seen")
    (row,) = site.get(f"/api/v1/runs/{run_id}/members", of="batches", state="HELD")["operations"]
    assert (row["index"], row["attended"], row["effect"]["attempt"]) == (1, "batches[1]/child/each[1]/pay", 1)


@pytest.mark.long
def test_a_failed_item_is_found_and_its_run_resumed_by_keyboard_alone(page, fleet, run_id, tmp_path):
    def press(name):
        for _ in range(80):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab does not reach {name!r}")

    checking(fleet, run_id, tmp_path / "mended", ROWS[:8])
    page.goto(f"/runs/{run_id}")
    expect(page.locator(".view-bar")).to_be_visible()
    press("Items")
    expect(keys(page)).to_have_count(8)
    press("failed")
    expect(keys(page)).to_have_count(1)
    press("seller 7")
    expect(page.locator(".operation")).to_be_focused()
    press("Resume")
    expect(page.locator(".forecast")).to_contain_text("1 will run")
    press("Start the new run")
    expect(page.locator(".told")).to_contain_text("resume of")
