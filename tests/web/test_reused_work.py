"""Work that a run took from the cache or from an earlier run is never shown as its own."""

import pytest
from playwright.sync_api import expect

from support import watched
from support.fleet import Fleet
from support.flower import flower
from support.texts import STEPS, shouting


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """A Flower whose run `after` has two items from the cache, and one whose file has changed."""
    folder = tmp_path_factory.mktemp("reused")
    (texts := folder / "my texts").mkdir()
    with Fleet(folder, [STEPS], store=str(folder / "store"), seal_after=3600, lease=30) as fleet:
        fleet.start_worker(CHORDAL_ALLOW="chordal.list_files")
        for run, changed in (("before", "abc"), ("after", "c")):
            for name in changed:
                (texts / f"{name}.txt").write_text(f"{name} {run}")
            assert fleet.client.submit(shouting, {"folder": str(texts)}, run).wait(60).errors == []
        with flower(fleet=fleet, login=("ana", "x")) as site:
            yield site


@pytest.mark.long
def test_a_payment_that_a_resume_took_over_says_which_run_made_it(visit, site, fleet, run_id):
    first = fleet.client.submit(watched.paying((1, 13)), run_id=run_id)
    first.wait(30)
    first.resolve("each[1]/pay", "failed", reason="gave up")
    first.wait(30)
    resumed = first.resume()
    resumed.wait(30)
    page = visit(("ana", "pass:wörd"), base_url=site.url)
    page.goto(f"/runs/{resumed.id}?tab=items&operation=each[0]/pay")
    expect(page.locator(".items-view tbody tr").first).to_contain_text("reused")
    panel = page.locator(".operation")
    expect(panel).to_contain_text(f"{run_id}. It did not run here.")
    expect(panel.locator(".events b")).to_have_text(["reused", "succeeded"])
    panel.get_by_role("link", name=run_id).click()
    expect(page.locator("h1 > span").first).to_have_text(run_id)
    expect(panel.locator(".events li").first).to_contain_text("running on")
    resumed.cancel()


@pytest.mark.long
def test_cached_items_are_marked_and_a_forecast_allows_for_the_cache(visit, pipeline):
    page = visit(("ana", "x"), base_url=pipeline.url)
    page.goto("/runs/after?tab=items&operation=prepare-each[=a.txt]/prepare/shout")
    expect(page.locator(".items-view tbody tr", has_text="cached").locator(".id")).to_have_text(
        ["a.txt", "b.txt"]
    )
    expect(page.locator(".operation")).to_contain_text("the cache, made by before")
    page.locator(".items-view tbody tr", has_text="b.txt").get_by_role("checkbox").check()
    page.locator(".items-view").get_by_role("button", name="Run again…").click()
    expect(page.locator(".forecast .RUNNING")).to_contain_text(
        "3 will run at most, as the cache may have 2 of them"
    )
    expect(page.locator(".forecast .RUNNING li").first).to_contain_text("b.txt")


def test_a_file_is_listed_once_and_only_its_maker_is_said_to_have_made_it(pipeline):
    for run in ("before", "after"):
        files = pipeline.get(f"/api/v1/runs/{run}/files", search="a.")["files"]
        assert [(file["name"], file["use"], file["operation"]) for file in files] == [
            ("a.loud", "output", "prepare-each[=a.txt]/prepare/shout"),
            ("a.txt", "input", "list_files"),
        ]
    assert {
        file["use"] for file in pipeline.get("/api/v1/runs/after/files", operation="ordered")["files"]
    } == {"read"}


def test_a_loop_s_box_has_room_for_its_name(visit, pipeline):
    page = visit(("ana", "x"), base_url=pipeline.url)
    page.goto("/runs/after")
    expect(line := page.locator("[data-node=prepare-each] .line")).to_contain_text("succeeded")
    assert line.locator("b").evaluate("name => name.scrollWidth <= name.clientWidth")
