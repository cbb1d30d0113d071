"""The Schedules tab, and the form that starts a schedule's workflow."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from playwright.sync_api import expect
from pydantic import Field

from chordal import File, ScheduledTime, Workflow, list_files, workflow
from chordal.authoring.builder import Port
from chordal.maintenance.schedules.firing import prepared_for
from chordal.testing.virtual import VirtualFleet
from chordal.web.roles import Role
from chordal.web.start_form import StartForm
from chordal_shared.files.reference import refs_in
from chordal_shared.settings import Settings
from support import watched
from support.flower import flower
from support.servers import wait_until

YEARLY = "30 6 1 1 *"
LONG = 2**62 + 1


@dataclasses.dataclass
class Payout:
    seller: str
    amount: Decimal
    urgent: bool = True


@workflow
def payouts(
    day: date,
    payout: Payout,
    limit: Annotated[Decimal, Field(le=1000, description="The most to pay.")] = Decimal("10.00"),
    region: Literal["eu", "us"] = "eu",
    dry: bool = False,
) -> tuple[date, Payout, Decimal, str, bool]:
    """Pays.

    Args:
        region: Where the sellers are.
    """
    return day, payout, limit, region, dry


def passing_on(**ports):
    flow = Workflow("passing")
    start = flow.source("start", outputs=ports)
    flow.sink("end", inputs={name: start[name] for name in ports})
    return flow


@pytest.fixture(scope="module")
def team(fleet):
    env = {"CHORDAL_FLOWER_AUTH": "vi:x,op:x,ad:x", "CHORDAL_FLOWER_ROLES": "op:operator,ad:admin"}
    with flower(fleet=fleet, login=("op", "x"), env=env) as site:
        yield site


@pytest.fixture
def person(visit, team):
    return lambda user: visit((user, "x"), base_url=team.url)


@pytest.fixture
def name(fleet, run_id):
    yield run_id
    for schedule in fleet.client.schedules():
        fleet.client.remove_schedule(schedule.name)


def schedule_of(fleet, name):
    return next((each for each in fleet.client.schedules() if each.name == name), None)


def runs_of(fleet, name):
    return fleet.client.runs(search=f"{name}-")


def only_run(fleet, name):
    (listed,) = runs_of(fleet, name)
    return listed, fleet.client.run(listed.run).wait(30).outputs


def start(team, name, status=200, user="op", key="k", **body):
    body = {"name": name, "key": key, **body}
    reply = team.http.post("/api/v1/schedules/start", json=body, auth=(user, "x"))
    assert reply.status_code == status, reply.text
    return reply.json()


def test_the_tab_shows_times_in_words_and_recent_runs_and_offers_what_the_role_allows(person, fleet, name):
    fleet.client.add_schedule(name, watched.failing(), "* * * * * *", zone="Europe/Paris")
    wait_until(lambda: any(run.outcome == "failed" for run in runs_of(fleet, name)), "a run")
    fleet.client.add_schedule(name, watched.failing(), YEARLY, zone="Europe/Paris", replace=True)
    page = person("vi")
    page.goto("/runs")
    page.get_by_role("link", name="Schedules").click()
    expect(page.get_by_role("row", name=name)).to_contain_text("At 06:30 on January 1")
    expect(page.get_by_role("checkbox")).to_have_count(0)
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator(".coming .line")).to_contain_text(["06:30"] * 5)
    expect(page.get_by_role("row", name=runs_of(fleet, name)[-1].run)).to_contain_text("failed")
    expect(page.locator(".heading .action")).to_have_count(0)
    page.go_back()
    expect(page.get_by_role("heading", name="Schedules", exact=True)).to_be_visible()
    page = person("op")
    page.goto(f"/schedules?schedule={name}")
    expect(page.locator(".heading .action")).to_have_text(["Start a run", "Backfill", "Pause"])


def test_a_change_is_refused_once_a_colleague_has_changed_the_schedule(person, fleet, name):
    fleet.client.add_schedule(name, watched.waiting(), YEARLY)
    op, ad = person("op"), person("ad")
    op.goto(f"/schedules?search={name}")
    op.get_by_label(f"Select {name}").check()
    op.get_by_role("button", name="Pause…").click()
    op.get_by_role("button", name="Pause 1 schedule").click()
    expect(op.get_by_role("dialog")).to_contain_text("Paused.")

    op.goto(f"/schedules?schedule={name}")
    expect(op.locator(".standing")).to_contain_text("paused by op")
    op.get_by_role("button", name="Resume").click()
    ad.goto(f"/schedules?schedule={name}")
    ad.get_by_role("button", name="Change times").click()
    ad.get_by_label("Cron expression").fill("61 * * * *")
    expect(ad.get_by_role("dialog")).to_contain_text("bad minute")
    ad.get_by_label("Cron expression").fill("0 9 1 2 *")
    expect(ad.get_by_role("dialog")).to_contain_text("At 09:00 on February 1")
    ad.get_by_role("button", name="Change the times").click()
    expect(ad.locator(".standing")).to_contain_text("Its times are changed.")

    op.get_by_role("button", name="Resume the schedule").click()
    expect(op.get_by_role("dialog").get_by_role("alert")).to_contain_text("has changed since it was shown")
    assert (schedule_of(fleet, name).paused, schedule_of(fleet, name).terms.cron) == (True, "0 9 1 2 *")
    expect(ad.locator(".told")).to_contain_text("February")
    ad.get_by_role("button", name="Remove").click()
    ad.get_by_role("button", name="Remove the schedule").click()
    expect(op.locator(".standing")).to_contain_text("has been removed")


def test_a_typed_workflow_starts_once_from_its_form_which_keeps_what_was_typed(person, fleet, name):
    inputs = {"day": ScheduledTime(), "payout": Payout(watched.MARKUP, Decimal(1))}
    fleet.client.add_schedule(name, payouts, YEARLY, inputs=inputs, group="finance")
    page = person("op")
    page.goto(f"/schedules?schedule={name}&open=start")
    day, payout, limit = (page.get_by_role("textbox", name=each) for each in ("day", "payout", "limit"))
    assert abs((date.fromisoformat(day.input_value()) - datetime.now(UTC).date()).days) <= 1
    assert json.loads(payout.input_value())["seller"] == watched.MARKUP
    expect(limit).to_have_value("10.00")
    expect(limit).to_have_accessible_description("The most to pay.")
    expect(page.get_by_label("region")).to_have_accessible_description("Where the sellers are.")

    day.fill("31/01/2030")
    payout.fill('{"seller": "zoë"}')
    limit.fill("1000.01")
    page.get_by_label("region").select_option("us")
    page.get_by_label("Yes").check()
    page.get_by_role("button", name="Start the run").click()
    expect(day).to_be_focused()
    for control, said in [(day, "is not a date"), (payout, "Field required"), (limit, "less than or equal")]:
        expect(page.locator(".field", has=control).locator(".problem")).to_contain_text(said)
    page.get_by_role("link", name="Back to the schedule").click()
    page.go_back()
    expect(limit).to_have_value("1000.01")
    assert runs_of(fleet, name) == []

    day.fill("2030-01-31")
    payout.fill('{"seller": "zoë", "amount": "12345678901234567890.10"}')
    limit.fill("")
    page.get_by_role("button", name="Start the run").dblclick()
    expect(page.locator(".start").get_by_role("status")).to_contain_text(f"Started {name}-manual-")
    listed, outputs = only_run(fleet, name)
    paid = {"seller": "zoë", "amount": "12345678901234567890.10", "urgent": True}
    assert (listed.by, outputs["result"]) == ("op", ["2030-01-31", paid, "10.00", "us", True])
    page.get_by_role("link", name="Back to the schedule").click()
    expect(page.get_by_role("row", name=listed.run)).to_contain_text("started by op")


def test_a_document_s_form_survives_a_changed_schedule_and_a_lost_answer(person, fleet, name):
    ports = {"kept": "string", "lines": "string", "data": None, "account": "integer"}
    flow = passing_on(**ports, note=Port(type="string", default="hello", description="Goes on the slip."))
    inputs = {"kept": "a\r\nb", "lines": "", "data": "text", "account": LONG}
    fleet.client.add_schedule(name, flow, YEARLY, inputs=inputs)
    page = person("op")
    page.goto(f"/schedules?schedule={name}&open=start")
    expect(page.get_by_label("account")).to_have_value(str(LONG))
    expect(page.get_by_label("note")).to_have_accessible_description("Goes on the slip.")
    for port, text in {"lines": " one\ntwo", "data": f'{{"a": {LONG}}}', "note": ""}.items():
        page.get_by_role("textbox", name=port).fill(text)
    page.get_by_label("Read as JSON").check()
    button, status = page.get_by_role("button", name="Start the run"), page.locator(".start .said")

    fleet.client.add_schedule(name, flow, YEARLY, inputs=inputs | {"account": LONG + 2}, replace=True)
    button.click()
    expect(status).to_contain_text("has changed since it was shown")
    expect(page.get_by_label("account")).to_have_value(str(LONG + 2))

    page.route("**/schedules/start", lambda route: (route.fetch(), route.abort()), times=1)
    button.click()
    expect(status).to_contain_text("No answer came")
    button.click()
    expect(status).to_contain_text("An earlier click had started")
    wanted = {"kept": "a\r\nb", "lines": " one\ntwo", "data": {"a": LONG}, "account": LONG + 2, "note": ""}
    assert only_run(fleet, name)[1] == wanted


def test_requests_at_once_with_one_key_start_one_run_which_its_starter_may_not_approve(team, fleet, name):
    flow = Workflow("asking")
    flow.approval("review")
    fleet.client.add_schedule(name, flow, YEARLY)
    with ThreadPoolExecutor(4) as threads:
        (run,) = {answer["run"] for answer in threads.map(lambda _: start(team, name), range(4))}
    assert [started for _, started in schedule_of(fleet, name).by_hand] == [run]
    assert [each["action"] for each in fleet.client.history(run)] == ["schedule start"]
    wait_until(lambda: fleet.client.inbox(run))
    refusal = team.post(f"/api/v1/runs/{run}/decide", 409, operation="review", outputs={"approved": True})
    assert refusal["error"]["code"] == "CH-1140"
    fleet.client.run(run).cancel()


def test_no_input_lets_an_operator_choose_a_file(team, fleet, name, tmp_path):
    ours, other = tmp_path / "rows.csv", tmp_path / "other.txt"
    ours.write_text("old")
    other.write_text("not for them")
    flow = passing_on(rows="file", anything="json", where="Path")
    fleet.client.add_schedule(name, flow, YEARLY, inputs={"rows": File(ours), "anything": 1, "where": "out"})
    fields = team.get("/api/v1/schedules/start", name=name)["fields"]
    assert [(each["text"], bool(each["fixed"])) for each in fields] == [
        (str(ours), True),
        ("1", False),
        ("out", True),
    ]

    for port in ("rows", "where"):
        assert start(team, name, 403, texts={port: str(other)})["error"]["code"] == "CH-1610"
    assert (
        "reads no file" in start(team, name, 409, "ad", texts={"rows": str(other)})["error"]["fields"]["rows"]
    )
    made_up = json.dumps(File(other).to_json())
    assert "anything" in start(team, name, 409, texts={"anything": made_up})["error"]["fields"]

    ours.write_text("as it is now")
    start(team, name)
    (read,) = refs_in(only_run(fleet, name)[1])
    assert (read.place, read.size) == (str(ours), len("as it is now"))


def test_an_input_that_reaches_a_listing_or_has_checks_in_code_is_for_admins():
    @workflow
    def inner(folder: str) -> list[File]:
        return list_files("*.csv", under=folder)

    @workflow
    def listing(region: Literal["eu", "us"], pattern: str, folders: list[str], note: str, out: Path) -> str:
        list_files("/data/" + region + "/" + pattern)
        inner.map(folders)
        return note

    client = VirtualFleet(Settings()).client
    inputs = {"region": "eu", "pattern": "*", "folders": [], "note": "", "out": Path("out")}
    terms = client.add_schedule("listing", listing, YEARLY, inputs=inputs).terms
    for role, fixed in [(Role.OPERATOR, {"pattern", "folders", "out"}), (Role.ADMIN, set())]:
        form = StartForm(terms, prepared_for(client.engine, terms.plan), role, 0)
        assert {field.name for field in form.fields() if field.fixed} == fixed


def test_a_backfill_starts_the_times_that_were_listed_and_no_more_at_once_than_asked(
    person, team, fleet, name
):
    flow = passing_on(day="date")
    flow.wait("hold", event="go")
    fleet.client.add_schedule(name, flow, YEARLY, inputs={"day": ScheduledTime()})
    page = person("op")
    page.goto(f"/schedules?schedule={name}&open=backfill")
    page.get_by_label("From").fill("2021-01-01")
    page.get_by_role("textbox", name="To").fill("2023-12-31")
    page.get_by_label("Runs at once").fill("2")
    page.get_by_role("button", name="List the times").click()
    status = page.locator(".backfill .said")
    expect(status).to_contain_text("3 runs will start")
    assert runs_of(fleet, name) == []
    page.get_by_role("button", name="Start the runs").dblclick()
    with page.expect_response("**/schedules/backfill"):
        expect(status).to_contain_text("2 running, 1 not started")
    for year in (2021, 2022, 2023):
        run = f"{name}-{year}0101T063000Z"
        expect(page.get_by_role("link", name=run)).to_be_visible()
        fleet.client.run(run).signal("go")
    expect(status).to_contain_text("3 times: 3 succeeded. The backfill is complete.")
