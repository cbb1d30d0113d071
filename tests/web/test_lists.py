"""Finding runs, questions and effects, and acting on many of them, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from chordal import Escalation, Expr, Workflow
from chordal.rules import actions
from chordal_shared.errors import Refused
from chordal_shared.model.records import Conflict
from support import watched
from support.cli import chordal
from support.flower import flower
from support.servers import wait_until


@pytest.fixture
def ana(visit, site):
    return visit(("ana", "pass:wörd"), base_url=site.url, viewport={"width": 1366, "height": 900})


@pytest.fixture(autouse=True)
def leave_nothing_waiting(fleet, run_id):
    yield
    client = fleet.client
    if unfinished := client.runs(search=run_id, outcome=["running", "paused", "held"]):
        client.select(*(one.run for one in unfinished)).cancel()
    client.resolve(client.effects(search=run_id), "failed", reason="tidying")


def claims(fleet, run_id, payees, **terms):
    flow, size = Workflow("claims"), len(payees)
    about = {"name": "Approve the claim", "description": "Check the receipts first."}
    body = flow.approval("review", inputs={"payee": Expr("item")}, **about, **terms)
    flow.for_each("each", payees, body, max_iterations=size, max_concurrency=size)
    run = fleet.client.submit(flow, run_id=run_id)
    wait_until(lambda: len(fleet.client.inbox(run_id)) == size, "the questions")
    return run


def payouts(fleet, run_id, size):
    """Every payment is held."""
    flow = Workflow("payouts")
    body = flow.task(
        "pay",
        "watched.pay_to",
        inputs={"payee": Expr("item")},
        outputs={"receipt": "string"},
        idempotent=False,
        name="Pay a supplier",
        description="By bank transfer.",
    )
    payees = [f"supplier-{n:02}" for n in range(size)]
    each = flow.for_each("each", payees, body, max_iterations=size, max_concurrency=size, outputs=["receipt"])
    flow.sink("end", inputs={"receipts": each["receipt"]})
    run = fleet.client.submit(flow, run_id=run_id)
    wait_until(lambda: len(fleet.client.effects(run_id, state="held")) == size, "the effects")
    return run


def row(page, text):
    return page.locator("tbody tr", has=page.get_by_role("link", name=text, exact=True))


def places(page):
    return page.locator("tbody td").evaluate_all(
        "all => all.map(one => one.getBoundingClientRect().toJSON())"
    )


def act(page, label):
    page.get_by_role("button", name=f"{label}…").click()
    return page.get_by_role("dialog")


@pytest.mark.long
def test_one_of_150_questions_is_found_by_its_payee_and_says_what_it_is(ana, fleet, run_id):
    payees = [f"payee {n}" for n in range(149)] + [f"Zoë {watched.MARKUP}"]
    claims(fleet, run_id, payees, approvers=["ana"], deadline=3600, escalations=Escalation(600, "cfo"))
    ana.goto(f"/inbox?run={run_id}")
    expect(ana.locator("footer.pages")).to_contain_text("25 of 150")
    ana.get_by_role("searchbox").fill("ZOË")
    expect(card := ana.locator("article")).to_have_count(1)
    for shown in (payees[-1], "Approve the claim", "Check the receipts", "ana, but not tester", "to cfo"):
        expect(card).to_contain_text(shown)

    card.get_by_label("Yes").check()
    ana.get_by_role("searchbox").fill("nobody")
    expect(ana.get_by_text("No question matches.")).to_be_visible()
    ana.get_by_role("searchbox").fill("zoë")
    expect(card.get_by_label("Yes")).to_be_checked()
    ana.reload()
    expect(card).to_have_count(1)
    (found,) = chordal("inbox", run_id, "--search", "zoë", "--json", fleet=fleet).json
    assert (found["operation"], found["name"]) == ("each[149]/review", "Approve the claim")


def test_an_effect_says_whom_it_pays_and_when_it_was_sent(ana, fleet, run_id):
    payouts(fleet, run_id, 3)
    ana.goto(f"/effects?run={run_id}&search=supplier-01")
    expect(card := ana.locator("article")).to_have_count(1)
    for shown in ("each[1]/pay", "Pay a supplier", "By bank transfer.", "supplier-01"):
        expect(card).to_contain_text(shown)
    expect(card.locator("dt:text-is('Sent') + dd")).to_have_text(re.compile(r"\d:\d\d:\d\d"))
    (effect,) = fleet.client.effects(run_id, search="supplier-01 bank")
    assert fleet.client.effects(search=effect.key)[0].operation == effect.operation == "each[1]/pay"
    chordal("resolve", run_id, "--all", "--search", "supplier-01", "--failed", "--reason", "no", fleet=fleet)
    assert [one.operation for one in fleet.client.effects(run_id)] == ["each[0]/pay", "each[2]/pay"]


@pytest.mark.long
def test_40_effects_are_settled_together_and_each_keeps_its_answer(ana, fleet, run_id):
    run = payouts(fleet, run_id, 40)
    ana.goto(f"/effects?run={run_id}&sort=operation")
    ana.get_by_role("link", name="Table").click()
    expect(ana.locator("tbody tr")).to_have_count(40)
    ana.get_by_label("Select every effect").check()
    dialog = act(ana, "Resolve")
    dialog.get_by_label("Give up").check()
    expect(dialog.locator(".follows")).to_contain_text(re.compile("40 effects: .*The whole run fails"))
    dialog.get_by_label("It happened").check()
    expect(dialog.locator(".follows")).to_contain_text("40 effects: The step succeeds")
    dialog.get_by_label("Reason").fill("on the statement")
    dialog.locator("li", has_text="supplier-02").get_by_label("receipt").fill("own")
    ana.keyboard.press("Escape")
    act(ana, "Resolve")
    run.resolve("each[1]/pay", "committed", {"receipt": "first"}, reason="quicker")
    dialog.get_by_role("button", name="Resolve 40 effects").dblclick()
    expect(dialog.get_by_role("status")).to_have_text("1 done, 39 refused")
    expect(dialog.locator("li").first).to_contain_text("output 'receipt' (string) is missing")
    dialog.get_by_label("receipt").first.fill("batch")
    dialog.get_by_role("button", name="Try 39 again").click()

    expect(dialog.get_by_role("status")).to_have_text("39 done, 1 refused")
    dialog.get_by_role("button", name="Close").click()
    expect(row(ana, "each[1]/pay")).to_contain_text(re.compile("Refused.*tester answered"))
    expect(ana.locator("tbody .answer.SUCCEEDED")).to_have_count(39)
    assert run.wait(30).outputs == {"receipts": ["batch", "first", "own", *["batch"] * 37]}
    ana.get_by_role("button", name="39 done, 1 refused").click()
    expect(dialog.locator("li", has_text="supplier-01")).to_contain_text("tester settled it")


def test_only_the_conflicts_among_the_ticked_effects_are_acknowledged(ana, fleet, run_id):
    payouts(fleet, run_id, 2)
    late = Conflict(run_id, "each[0]/pay", 1, "key", "a frozen slot")
    fleet.client.engine.apply_rule("", lambda tx: tx.outbox.conflicts.append(late))
    ana.goto(f"/effects?as=table&run={run_id}")
    expect(ana.locator("tbody tr")).to_have_count(3)
    ana.get_by_label("Select every effect").check()
    dialog = act(ana, "Acknowledge")
    dialog.get_by_label("Reason").fill("refunded")
    dialog.get_by_role("button", name="Acknowledge 1 effect").click()
    expect(dialog.get_by_role("status")).to_have_text("1 done, 2 left out")
    assert [one.status for one in fleet.client.effects(run_id)] == ["unknown", "unknown"]


def test_many_are_answered_by_keyboard_and_approvers_hold_row_by_row(ana, fleet, run_id):
    mine = claims(fleet, f"{run_id}-a", ["x", "y", "z"], approvers="ana")
    claims(fleet, f"{run_id}-b", ["w"], approvers="bo")
    ana.goto(f"/inbox?as=table&sort=run&search={run_id}")
    expect(ana.locator("tbody tr")).to_have_count(4)
    for index in (0, 2, 3):
        ana.locator("tbody input").nth(index).press("Space")
    ana.get_by_role("button", name="Answer…").press("Enter")
    expect(ana.get_by_role("dialog").locator("li").last).to_contain_text("Left out. This waits for bo")
    for key in ("Space", "Enter"):
        ana.keyboard.press(key)
    expect(ana.get_by_role("status")).to_have_text("2 done, 1 left out")
    ana.keyboard.press("Escape")
    expect(ana.get_by_role("button", name="2 done, 1 left out")).to_be_focused()
    decided = {(e["operation"], e["by"]) for e in mine.trace() if e.get("event") == "decision"}
    assert decided == {("each[0]/review", "ana"), ("each[2]/review", "ana")}
    ana.get_by_role("button", name="that I may answer").click()
    expect(ana.locator("tbody tr")).to_have_count(1)


def test_of_two_who_answer_one_row_the_later_is_told_who_answered_what(ana, visit, site, fleet, run_id):
    claims(fleet, run_id, ["x", "y"])
    bo = visit(("bo", "other"), base_url=site.url)
    for page, answer in ((ana, "Yes"), (bo, "No")):
        page.goto(f"/inbox?as=table&run={run_id}&sort=operation")
        page.locator("tbody input").first.check()
        act(page, "Answer").get_by_label(answer, exact=True).check()
    for page, told in ((ana, "Answered: approved = true"), (bo, "Refused.*ana answered .*approved = true")):
        page.get_by_role("button", name="Answer 1 question").dblclick()
        expect(page.get_by_role("dialog").locator("li")).to_contain_text(re.compile(told))
        page.keyboard.press("Escape")
        expect(row(page, "each[0]/review").locator(".answer")).to_contain_text(re.compile(told))
    assert [one.operation for one in fleet.client.inbox(run_id)] == ["each[1]/review"]


def test_runs_stay_in_place_and_only_those_ticked_are_cancelled_as_they_were_seen(ana, fleet, run_id):
    runs = [fleet.client.submit(watched.waiting(), run_id=f"{run_id}-{n}") for n in range(4)]
    ana.goto(f"/runs?search={run_id}&outcome=running&sort=-run")
    expect(ana.locator("tbody tr")).to_have_count(4)
    ana.get_by_label(f"Select {runs[3].id}").check()
    ana.get_by_label(f"Select {runs[1].id}").click(modifiers=["Shift"])
    before = places(ana)
    runs.append(fleet.client.submit(watched.waiting(), run_id=f"{run_id}-4"))
    runs[2].pause()
    expect(row(ana, runs[2].id)).to_contain_text("paused")
    expect(ana.get_by_role("button", name="Show 1 new run")).to_be_visible()
    assert places(ana) == [pytest.approx(place, abs=1) for place in before]

    dialog = act(ana, "Cancel")
    expect(dialog).to_contain_text("Nothing is undone.")
    dialog.get_by_role("button", name="Cancel 3 runs").click()
    expect(dialog.get_by_role("status")).to_have_text("2 done, 1 refused")
    dialog.get_by_role("button", name="Close").click()
    expect(row(ana, runs[2].id)).to_contain_text("is now paused, not running")
    expect(row(ana, runs[1].id)).to_contain_text("cancelled")
    assert [run.summary().outcome for run in runs] == [
        "running",
        "cancelled",
        "paused",
        "cancelled",
        "running",
    ]


@pytest.mark.parametrize("action", ["cancel", "pause"])
def test_a_colleague_s_pause_between_the_check_and_the_write_is_noticed(fleet, run_id, monkeypatch, action):
    run, rule = fleet.client.submit(watched.waiting(), run_id=run_id), getattr(actions, action)

    def overtaken(*arguments, **options):
        monkeypatch.setattr(actions, action, rule)
        run.pause("the colleague's")
        rule(*arguments, **options)

    monkeypatch.setattr(actions, action, overtaken)
    with pytest.raises(Refused, match="is now paused, not running"):
        getattr(run, action)("too late", only_if="running")
    assert [event["reason"] for event in run.trace() if event.get("reason")] == ["the colleague's"]
    run.cancel(only_if="paused")


@pytest.mark.long
def test_a_bulk_pause_is_stopped_half_way_and_then_finished(ana, fleet, run_id):
    runs = [fleet.client.submit(watched.waiting(), run_id=f"{run_id}-{n}") for n in range(3)]
    ana.goto(f"/runs?search={run_id}&sort=run")
    expect(ana.locator("tbody tr")).to_contain_text([re.compile(r"\d of \d nodes?")] * 3)
    ana.get_by_label("Select every run").check()
    dialog, held = act(ana, "Pause"), []
    ana.route(f"**/{runs[0].id}/pause", lambda request: held.append(request))
    with ana.expect_request("**/pause"):
        dialog.get_by_role("button", name="Pause 3 runs").click()
    dialog.get_by_role("button", name="Stop").click()
    held[0].continue_()
    expect(dialog.get_by_role("status")).to_have_text("1 done, 2 left out")
    assert [run.summary().outcome for run in runs] == ["paused", "running", "running"]
    dialog.get_by_role("button", name="Try 2 again").click()
    expect(dialog.get_by_role("status")).to_have_text("3 done")
    assert {run.summary().outcome for run in runs} == {"paused"}


def test_what_was_typed_outlasts_unticking_a_row_and_reaches_no_other_rows(ana, fleet, run_id):
    payouts(fleet, run_id, 3)
    ana.goto(f"/effects?as=table&run={run_id}&sort=operation")
    ticks = ana.locator("tbody input")
    for index in (0, 1):
        ticks.nth(index).check()
    dialog = act(ana, "Resolve")
    dialog.get_by_label("It happened").check()
    dialog.get_by_label("Reason").fill("on the statement")
    dialog.locator("li", has_text="supplier-01").get_by_label("receipt").fill("R-1")
    ana.keyboard.press("Escape")
    ticks.first.uncheck()
    expect(act(ana, "Resolve").get_by_label("Reason")).to_have_value("on the statement")
    expect(dialog.locator("li").get_by_label("receipt")).to_have_value("R-1")
    expect(dialog.locator(".follows")).to_contain_text("1 effect: The step succeeds")
    ana.keyboard.press("Escape")
    ticks.nth(1).uncheck()
    ticks.nth(2).check()
    expect(act(ana, "Resolve").get_by_label("Reason")).to_have_value("")
    expect(dialog.get_by_label("It happened")).not_to_be_checked()


@pytest.mark.long
def test_a_viewer_has_nothing_to_tick_and_sees_the_counts_on_flower_s_own_tabs(visit, fleet, run_id):
    payouts(fleet, run_id, 1)
    claims(fleet, f"{run_id}-q", ["x"])
    with flower(fleet=fleet, login=("vi", "one"), env={"CHORDAL_FLOWER_ROLES": "vi:viewer"}) as site:
        page = visit(("vi", "one"), base_url=site.url)
        for tab in ("runs", "effects", "inbox"):
            page.goto(f"/{tab}?as=table&search={run_id}")
            expect(page.locator("tbody tr").first).to_be_visible()
            assert page.locator("input[type=checkbox], .bulk").count() == 0
        page.goto("/tasks")
        expect(page.locator("#tab-inbox .count")).to_have_text(str(site.get("/api/v1/session")["questions"]))
        page.goto("about:blank")


def test_a_new_search_unticks_what_it_hides(ana, fleet, run_id):
    for name in "ab":
        fleet.client.submit(watched.waiting(), run_id=f"{run_id}-{name}")
    ana.goto(f"/runs?search={run_id}")
    ana.get_by_label(f"Select {run_id}-a").check()
    ana.get_by_role("button", name="Submitted").click()
    expect(ana.locator("tbody tr").first).to_contain_text(f"{run_id}-a")
    expect(ana.get_by_text("1 selected")).to_be_visible()
    ana.get_by_role("searchbox").fill(f"{run_id}-b")
    expect(ana.get_by_role("button", name="Pause…")).to_be_disabled()


def test_failed_runs_are_resumed_together_unless_a_colleague_was_first(ana, fleet, run_id):
    runs = [fleet.client.submit(watched.failing(), run_id=f"{run_id}-{name}") for name in "ab"]
    fleet.client.wait_many(runs, 30)
    ana.goto(f"/runs?search={run_id}&sort=run")
    expect(ana.locator("tbody tr")).to_have_count(2)
    ana.get_by_label("Select every run").check()
    dialog = act(ana, "Resume")
    expect(dialog).to_contain_text("2 runs: A new run carries it on. Its steps: 1 reused, 1 run")
    runs[1].resume().wait(30)
    dialog.get_by_role("button", name="Resume 2 runs").click()
    expect(dialog.get_by_role("status")).to_have_text("1 done, 1 refused")
    expect(dialog.locator("li").first).to_contain_text("Carried on as")


def test_a_browser_keeps_only_the_scripts_of_the_version_that_it_asked_for(site):
    current = re.search(r'src="(/chordal/\w+/main.js)"', site.http.get("/runs").text)[1]
    assert "immutable" in site.http.get(current).headers["Cache-Control"]
    assert site.http.get(f"/chordal/{'0' * 12}/main.js").headers["Cache-Control"] == "no-cache"
