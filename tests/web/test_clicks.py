"""A click does what the person saw, whatever their colleagues do meanwhile."""

import pytest
from playwright.sync_api import expect

from chordal import Expr, Workflow
from chordal.authoring.builder import Port, Retry
from support import watched
from support.servers import wait_until


@pytest.fixture
def ana(visit, site):
    return visit(("ana", "pass:wörd"), base_url=site.url, viewport={"width": 1280, "height": 1400})


@pytest.fixture
def bo(visit, site):
    return visit(("bo", "other"), base_url=site.url)


def ask(fleet, run_id, count, **outputs):
    """A run with that many questions, `q00` and so on, which are all open."""
    flow = Workflow("asking")
    root = flow.parallel("root")
    for index in range(count):
        flow.human(
            f"q{index:02}", outputs=outputs or {"note": Port(type="string", required=False)}, after=root
        )
    run = fleet.client.submit(flow, run_id=run_id)
    wait_until(lambda: len(fleet.client.inbox(run_id)) == count, "the questions")
    return run


def card(page, operation):
    return page.locator("article", has=page.get_by_role("link", name=operation, exact=True))


def decisions(run):
    return {event["operation"]: event["by"] for event in run.trace() if event.get("event") == "decision"}


def places(page):
    return [each.bounding_box() for each in page.locator("article").all()]


@pytest.mark.parametrize("address", ["/inbox?run={}", "/runs/{}"])
def test_no_card_slides_under_the_pointer(ana, bo, fleet, run_id, address):
    run = ask(fleet, run_id, 3)
    ana.goto(address.format(run_id))
    bo.goto(f"/inbox?run={run_id}")
    expect(ana.locator("article")).to_have_count(3)
    before, button = places(ana), card(ana, "q01").get_by_role("button").bounding_box()

    card(bo, "q00").get_by_role("button").click()
    expect(card(ana, "q00").get_by_role("status")).to_contain_text("bo answered")
    ana.mouse.dblclick(button["x"] + 9, button["y"] + 9)
    expect(card(ana, "q01").get_by_role("status")).to_contain_text("Your answer is recorded")
    ana.mouse.click(button["x"] + 9, button["y"] + 9)
    assert places(ana) == before
    assert decisions(run) == {"q00": "bo", "q01": "ana"}

    bo.get_by_role("button", name="Clear answered").click()
    expect(card(bo, "q00")).to_have_count(0)
    run.cancel()
    expect(card(ana, "q02").get_by_role("status")).to_contain_text("Nobody answered")


def test_a_second_click_confirms_nothing_that_the_first_uncovered(ana, fleet, run_id):
    run = ask(fleet, run_id, 2)
    ana.goto(f"/inbox?run={run_id}")
    card(ana, "q00").get_by_role("button").hover()
    under_the_pointer = card(ana, "q00").get_by_role("button").bounding_box()
    ana.mouse.down()
    ana.mouse.up()
    expect(card(ana, "q00").get_by_role("status")).to_contain_text("Your answer is recorded")
    ana.get_by_role("button", name="Clear answered").press("Enter")
    assert card(ana, "q01").get_by_role("button").bounding_box() == under_the_pointer
    ana.evaluate("addEventListener('submit', () => (window.submitted = true))")
    ana.mouse.down(click_count=2)
    ana.mouse.up(click_count=2)
    assert (ana.evaluate("window.submitted"), decisions(run)) == (None, {"q00": "ana"})
    run.cancel()


def test_after_signing_out_the_token_decides_nothing(visit, open_site, fleet, run_id):
    run, page = ask(fleet, run_id, 1), visit(base_url=open_site.url)
    page.goto(open_site.link)
    page.wait_for_url("**/runs")
    page.goto(f"/inbox?run={run_id}")
    page.get_by_label("note").fill("pay")
    page.context.new_page().goto("/logout")
    page.get_by_role("button", name="Decide").click()
    expect(card(page, "q00").get_by_role("alert")).to_contain_text("this needs the token")
    assert decisions(run) == {}
    run.cancel()


def test_resume_is_refused_once_a_colleague_has_cancelled(ana, bo, site, fleet, run_id):
    run = fleet.client.submit(watched.waiting(), run_id=run_id)
    assert site.post(f"/api/v1/runs/{run_id}/resume", 409, only_if_paused=True)["error"]["code"] == "CH-1614"
    run.pause()
    for page, action in [(ana, "Resume"), (bo, "Cancel")]:
        page.goto(f"/runs/{run_id}")
        page.get_by_role("button", name=action).click()
    bo.get_by_role("button", name="Cancel the run").click()
    assert wait_until(lambda: run.summary().outcome == "cancelled")
    runs = site.get("/api/v1/runs")

    ana.get_by_role("button", name="Resume the run").click()
    expect(ana.get_by_role("dialog").get_by_role("alert")).to_contain_text("cancelled")
    assert [each["run"] for each in site.get("/api/v1/runs")["runs"]] == [
        each["run"] for each in runs["runs"]
    ]


def test_of_two_who_answer_one_card_each_learns_whose_answer_counted(ana, bo, fleet, run_id):
    run = ask(fleet, run_id, 1)
    for page, note in [(ana, "pay"), (bo, "do not pay")]:
        page.goto(f"/inbox?run={run_id}")
        page.get_by_label("note").fill(note)
    bo.route("**/api/v1/inbox*", lambda route: route.abort())  # So that he has not heard when he clicks.
    ana.get_by_role("button", name="Decide").click()
    expect(ana.get_by_role("status")).to_contain_text("Your answer is recorded. ana answered")
    bo.get_by_role("button", name="Decide").click()
    expect(card(bo, "q00").get_by_role("alert")).not_to_be_empty()
    bo.unroute("**/api/v1/inbox*")

    expect(bo.get_by_role("status")).to_contain_text("Your answer was not recorded. ana answered")
    with bo.expect_response("**/api/v1/inbox*"):
        expect(bo.get_by_label("note")).to_have_value("do not pay")
    expect(bo.get_by_role("status")).to_contain_text('note = "pay"')
    assert decisions(run) == {"q00": "ana"}


def test_typed_text_stays_when_its_card_moves_to_an_earlier_page(ana, bo, fleet, run_id):
    run = ask(fleet, run_id, 27)
    ana.goto(f"/inbox?run={run_id}")
    ana.get_by_role("button", name="Next").click()
    card(ana, "q25").get_by_label("note").fill("half a thought")
    bo.goto(f"/inbox?run={run_id}")
    with ana.expect_response("**/answer?operation=q25"):
        card(bo, "q00").get_by_role("button").click()
    expect(card(ana, "q25").get_by_label("note")).to_be_focused()
    card(ana, "q25").get_by_role("button").click()
    expect(card(ana, "q25").get_by_role("status")).to_contain_text("half a thought")
    run.cancel()


def test_typed_text_stays_when_an_effect_turns_held(ana, fleet, run_id, tmp_path):
    flow = Workflow("doubting")
    flow.task("send", "watched.doubt", inputs={"until": str(tmp_path / "go")}, idempotent=False)
    run = fleet.client.submit(flow, run_id=run_id)
    ana.goto(f"/effects?run={run_id}")
    expect(ana.locator("article .pill")).to_have_text("unknown")
    ana.get_by_label("Reason").fill("asked the bank")
    before = places(ana)
    (tmp_path / "go").touch()
    expect(ana.locator("article .pill")).to_have_text("held")
    expect(ana.get_by_label("Reason")).to_have_value("asked the bank")
    assert places(ana) == before
    run.resolve("send", "committed", reason="done")
    expect(ana.get_by_role("status")).to_contain_text("It happened (done)")


def test_values_arrive_and_are_shown_as_they_were_meant(ana, fleet, run_id):
    flow, ports = Workflow("typing"), {"data": None, "plain": None, "lines": "string"}
    asked = flow.human("ask", outputs=ports, after=flow.task("noted", "watched.note"))
    flow.sink("end", inputs={name: asked[name] for name in ports})
    run = fleet.client.submit(flow, run_id=run_id)
    ana.goto(f"/runs/{run_id}?operation=noted")
    expect(ana.locator(".operation")).to_contain_text(f"account: {2**62 + 1}")
    ana.get_by_label("Read as JSON").first.check()
    for name, text in {"data": "{a", "plain": '{"a": 1}', "lines": "one\ntwo"}.items():
        ana.get_by_role("textbox", name=name).fill(text)
    ana.get_by_role("button", name="Decide").click()
    expect(card(ana, "ask").get_by_role("alert")).to_contain_text("output 'data'")
    ana.get_by_role("textbox", name="data").fill(f'{{"a": {2**62 + 1}}}')
    ana.get_by_role("button", name="Decide").click()
    wait_until(lambda: run.summary().outcome == "succeeded")
    assert run.wait(30).outputs == {"data": {"a": 2**62 + 1}, "plain": '{"a": 1}', "lines": "one\ntwo"}


def held_items(fleet, run_id, amounts, retry=None, **options):
    flow = Workflow("paying")
    body = flow.task(
        "pay",
        "watched.pay",
        inputs={"amount": Expr("item")},
        outputs=["paid"],
        idempotent=False,
        safe_retry=retry,
    )
    flow.for_each("each", amounts, body, max_iterations=9, max_concurrency=9, **options)
    run = fleet.client.submit(flow, run_id=run_id)
    assert run.wait(30).outcome == "held"
    return run


def test_giving_up_on_an_item_says_that_the_run_will_fail(ana, fleet, run_id):
    run = held_items(fleet, run_id, [13, 13], Retry(2, backoff="none"))
    ana.goto(f"/effects?run={run_id}")
    first, second = card(ana, "each[0]/pay"), card(ana, "each[1]/pay")
    second.get_by_label("It did not happen").check()
    expect(second.locator(".follows")).to_contain_text("It is sent again if")
    first.get_by_label("Give up").check()
    expect(first.locator(".follows")).to_contain_text("The whole run fails")
    for entry in (first, second):
        entry.get_by_label("Reason").fill("looked")
        entry.get_by_role("button", name="Resolve").click()
        expect(entry.get_by_role("status")).to_contain_text("Your answer is recorded")
        expect(second.locator(".follows")).to_contain_text("It is not sent again")
    assert wait_until(lambda: run.summary().outcome == "failed")


@pytest.mark.parametrize(
    ("options", "resolution", "said", "outcome"),
    [
        ({}, "absent", "no retry policy, so the step fails. The loop 'each' fails", "failed"),
        ({"max_failures": 1}, "failed", "goes on with its other items, unless more than 1", "succeeded"),
        ({"on_item_failure": "continue"}, "failed", "unless they all fail", "succeeded"),
        ({"on_item_failure": "break"}, "failed", "ends early", "succeeded"),
    ],
)
def test_what_is_said_to_follow_does_follow(site, fleet, run_id, options, resolution, said, outcome):
    run = held_items(fleet, run_id, [1, 13], **options)
    follows = site.get(f"/api/v1/runs/{run_id}/consequences", operation="each[1]/pay")[resolution]
    assert (said in follows, "whole run fails" in follows) == (True, outcome == "failed"), follows
    run.resolve("each[1]/pay", resolution, reason="looked")
    assert run.wait(30).outcome == outcome
