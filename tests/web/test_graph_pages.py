"""A run's graph, in Chromium."""

import random
import re
from itertools import pairwise

import pytest
from lxml import etree
from playwright.sync_api import expect

from chordal import Workflow
from support import drawn_steps, watched
from support.servers import reference_folder

LOGIN = ("ana", "pass:wörd")
ODD_KEY = "bo/1#2 [x]"


@pytest.fixture
def page(visit, site):
    return visit(LOGIN, base_url=site.url)


@pytest.fixture
def real_graph(fleet, run_id):
    """Submits one of the real graphs to a queue that nobody serves, and gives its edges."""

    def submit(name):
        text = (reference_folder("workflows") / f"{name}.hxml").read_text()
        document = etree.fromstring(text.encode())
        flow = Workflow(name)
        for node in document.iter("{*}node"):
            flow.task(node.get("id"), "watched.echo", queue="unmanned")
        edges = [(edge.get("from"), edge.get("to")) for edge in document.iter("{*}edge")]
        for source, target in edges:
            flow.edge(source, target)
        fleet.client.submit(flow, run_id=run_id).cancel()
        return edges

    return submit


@pytest.fixture(scope="module")
def failed_chain(fleet):
    flow = Workflow("chain")
    for index in range(1000):
        step = "watched.refuse" if index == 230 else "watched.echo"
        flow.task(f"n{index}", step, inputs={"text": "no"}, after=[f"n{index - 1}"] if index else [])
    run = fleet.client.submit(flow)
    assert run.wait(60).outcome == "failed"
    return run.id


@pytest.fixture(scope="module")
def nested(fleet):
    run = fleet.client.submit(drawn_steps.month_end, {"names": ["ann", ODD_KEY]})
    assert run.wait(60).outcome == "failed"
    return run.id


def box(page, node):
    return page.locator(f"[data-node='{node}']")


def names(page):
    return set(page.locator(".box").evaluate_all("boxes => boxes.map(box => box.dataset.node)"))


def settled(page, action):
    """Does something that moves the graph, and gives where the address then says that it is."""
    before = page.url
    action()
    page.wait_for_url(lambda url: url != before and "at=" in url)
    return [float(part) for part in re.search(r"at=([^&]+)", page.url)[1].split("_")]


LARGE = [pytest.param(name, marks=pytest.mark.long) for name in ("rnaseq", "epigenomics", "genome1000")]


@pytest.mark.parametrize("name", ["viralrecon", *LARGE])
def test_a_real_graph_opens_with_nodes_whose_names_can_be_read(page, real_graph, run_id, name):
    edges = real_graph(name)
    page.goto(f"/runs/{run_id}")
    expect(page.locator(".neighbours")).to_contain_text(f"nodes and {len(edges):,} edges")
    first = page.locator(".box b").first
    expect(first).to_have_text(re.compile(r"t\d+"))
    assert len(names(page)) > 100
    assert first.bounding_box()["height"] >= 12
    if name == "viralrecon":
        page.locator(".drawn").get_by_role("button", name="Fit").click()
        drawn = (
            "() => [...document.querySelectorAll('.edge')].map(e => e.getAttribute('d')).join().split('M')"
        )
        page.wait_for_function(f"() => ({drawn})().length == {len(edges) + 1}")


def test_any_node_of_montage_is_reached_with_its_neighbours_in_three_actions(page, real_graph, run_id):
    edges = real_graph("montage")
    sources = [source for source, _ in edges]
    busiest = max({target for _, target in edges}, key=[target for _, target in edges].count)
    page.goto(f"/runs/{run_id}")
    expect(page.locator(".box").first).to_be_visible()
    for node in ["t1", "t1737", busiest, *random.Random(1).sample(sources, 2)]:
        page.get_by_label("Find a node").click(click_count=3)
        page.keyboard.type(node)
        page.keyboard.press("Enter")
        expect(box(page, node)).to_have_attribute("aria-pressed", "true")
        expect(box(page, node)).to_be_in_viewport(ratio=0.99)
        expect(page.locator(".operation h2")).to_contain_text(node)
        neighbours = {a if b == node else b for a, b in edges if node in (a, b)}
        if node == busiest:
            expect(page.locator(".neighbours")).to_contain_text(f"Comes after {len(neighbours) - 1}")
        else:
            expect(page.locator(".box.near")).to_have_count(len(neighbours))
            assert neighbours <= names(page)
    page.go_back()
    expect(page.locator(".neighbours")).to_contain_text("1,738 nodes")


@pytest.mark.long
def test_a_long_chain_that_failed_opens_with_the_failed_node_in_sight(visit, site, failed_chain):
    for width in (1366, 390):
        page = visit(LOGIN, base_url=site.url, viewport={"width": width, "height": 800})
        page.goto(f"/runs/{failed_chain}")
        expect(box(page, "n230")).to_contain_class("FAILED")
        expect(box(page, "n230")).to_be_in_viewport(ratio=0.99)
        assert len(names(page)) < 300


def test_a_failed_run_opens_on_what_stopped_it_and_not_on_a_handled_error(page, fleet, run_id):
    flow = Workflow("twice")
    handler = flow.task("handle", "watched.echo")
    flow.task("handled", "watched.refuse", inputs={"text": "no"}).on_error(handler)
    flow.task("fatal", "watched.refuse", inputs={"text": "no"}, after=handler)
    assert fleet.client.submit(flow, run_id=run_id).wait(30).outcome == "failed"
    page.goto(f"/runs/{run_id}")
    expect(box(page, "fatal")).to_contain_class("FAILED chosen")


@pytest.mark.long
def test_the_mouse_moves_the_graph_and_a_link_shows_the_same_view(page, visit, failed_chain):
    page.goto(f"/runs/{failed_chain}")
    start = box(page, "n229").bounding_box()

    def drag():
        page.mouse.move(start["x"] + 9, start["y"] + 9)
        page.mouse.down()
        page.mouse.move(start["x"] + 109, start["y"] + 39, steps=3)
        page.mouse.up()

    *_, scale = settled(page, drag)
    moved = box(page, "n229").bounding_box()
    assert (moved["x"], moved["y"]) == pytest.approx((start["x"] + 100, start["y"] + 30), abs=1)
    expect(box(page, "n230")).to_have_attribute("aria-pressed", "true")
    assert settled(page, lambda: page.mouse.wheel(0, -100))[2] > scale
    box(page, "n229").click()
    expect(box(page, "n229")).to_have_attribute("aria-pressed", "true")
    seen = box(page, "n229").bounding_box()
    assert seen["x"] == pytest.approx(moved["x"], abs=6)
    (colleague := visit(LOGIN)).goto(page.url)
    expect(box(colleague, "n229")).to_have_attribute("aria-pressed", "true")
    assert box(colleague, "n229").bounding_box() == pytest.approx(seen, abs=2)


@pytest.mark.long
def test_two_fingers_zoom_the_graph_and_one_moves_it(visit, site, failed_chain):
    page = visit(LOGIN, base_url=site.url, has_touch=True, viewport={"width": 390, "height": 800})
    page.goto(f"/runs/{failed_chain}")
    y, device = box(page, "n230").bounding_box()["y"], page.context.new_cdp_session(page)

    def touch(*moments):
        for kind, fingers in zip(["Start", "Move", "Move", "End"], [*moments, []], strict=True):
            points = [{"x": x, "y": y, "id": finger} for finger, x in enumerate(fingers)]
            device.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})

    x, _, scale = settled(page, lambda: touch([150], [180], [250]))
    assert settled(page, lambda: touch([150], [180], [250]))[0] == pytest.approx(x - 100 / scale, abs=2)
    assert settled(page, lambda: touch([150, 230], [130, 250], [110, 270]))[2] == pytest.approx(
        2 * scale, 0.02
    )


def test_the_keyboard_alone_moves_the_graph_and_follows_its_edges(page, failed_chain):
    page.goto(f"/runs/{failed_chain}")
    expect(box(page, "n230")).to_be_visible()
    page.locator(".drawn").get_by_role("button", name="Fit").focus()
    page.keyboard.press("Tab")
    x, _, scale = settled(page, lambda: page.keyboard.press("-"))
    assert settled(page, lambda: page.keyboard.press("ArrowRight"))[0] > x
    assert settled(page, lambda: page.keyboard.press("+"))[2] > scale
    page.keyboard.press("Tab")
    expect(box(page, "n230")).to_be_focused()
    for _ in range(12):
        page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page.locator(".operation h2")).to_contain_text("n218")
    expect(box(page, "n218")).to_be_focused()
    expect(box(page, "n218")).to_be_in_viewport(ratio=0.99)


@pytest.mark.long
def test_a_link_to_a_node_in_a_subworkflow_shows_it_and_back_goes_one_level_up(page, visit, nested):
    page.goto(f"/runs/{nested}?operation=inputs")
    box(page, "outputs").click()
    box(page, "bill_all").dblclick()
    expect(page.locator(".trail")).to_have_text("month_endbill_all")
    box(page, "inputs").click()
    box(page, "bill-each").click()
    expect(box(page, "bill-each")).to_have_attribute("aria-pressed", "true")
    (colleague := visit(LOGIN)).goto(page.url)
    expect(colleague.locator(".trail")).to_have_text("month_endbill_all")
    expect(box(colleague, "bill-each")).to_have_attribute("aria-pressed", "true")
    page.go_back()
    expect(page.locator(".trail")).to_have_text("month_end")
    expect(box(page, "bill_all")).to_have_attribute("aria-pressed", "true")
    page.go_forward()
    expect(box(page, "bill-each")).to_have_attribute("aria-pressed", "true")


@pytest.mark.long
def test_a_run_that_failed_in_a_keyed_item_opens_in_that_item(page, nested):
    page.goto(f"/runs/{nested}")
    expect(box(page, "charge")).to_contain_class("FAILED chosen")
    expect(page.locator(".trail > *")).to_have_text(["month_end", "bill_all", f"bill-each [{ODD_KEY}] bill"])
    page.locator(".trail").get_by_role("button", name="bill_all").click()
    expect(box(page, "bill-each")).to_contain_class("FAILED chosen")


def test_a_search_finds_nodes_by_state_and_inside_subworkflows(page, nested):
    page.goto(f"/runs/{nested}?operation=inputs&find=failed")
    expect(page.locator(".box.found")).to_have_text([re.compile("bill_all")])
    page.get_by_label("Find a node").fill("CHARGE")
    page.get_by_role("option", name="holds charge").click()
    expect(box(page, "bill-each")).to_contain_class("found")
    page.get_by_label("Find a node").fill(watched.MARKUP)
    expect(page.locator(".find")).to_contain_text("None found")


@pytest.mark.long
def test_an_address_that_names_nothing_still_opens(page, nested):
    page.goto(f"/runs/{nested}?operation=none&at=1_x&near=true")
    expect(box(page, "bill_all")).to_be_in_viewport()
    page.goto(f"/runs/{nested}?within=none/")
    page.get_by_role("button", name="Show the run's graph").click()
    expect(box(page, "bill_all")).to_be_in_viewport()


def test_no_box_covers_another_and_no_edge_passes_through_one(page):
    """For random graphs, wide and long ones among them."""
    page.goto("/runs")
    for seed in range(12):
        chance = random.Random(seed)
        size, reach = chance.choice([2, 30, 300]), chance.choice([1, 4, 300])
        ends = {(chance.randrange(max(n - reach, 0), n), n) for n in range(1, size) for _ in range(seed % 3)}
        edges = [
            {"from": a, "to": b} for a, b in sorted(ends | ({(size - 1, 0)} if seed % 4 == 0 else set()))
        ]
        boxes, runs = page.evaluate(
            """async ([heights, edges]) => {
              const { boxes, runsOf } = (await import("/chordal/layout.js")).layOut(heights, edges, 100);
              const runs = edges.flatMap(({ from, to }) => runsOf(boxes[from], boxes[to]).runs.slice(1, -1));
              return [boxes.map(({ x, y, height }) => [x, y - height / 2, y + height / 2]), runs];
            }""",
            [[chance.choice([62, 104]) for _ in range(size)], edges],
        )
        boxes.sort()
        assert all(a[0] + 100 < b[0] or a[2] < b[1] for a, b in pairwise(boxes))
        for left, right, y in set(map(tuple, runs)):
            assert not any(left <= x < right and top <= y <= bottom for x, top, bottom in boxes)


@pytest.mark.long
def test_one_of_ten_thousand_nodes_is_found(page, fleet, run_id):
    assert fleet.client.submit(watched.wide(10_000), run_id=run_id).wait(170).outcome == "failed"
    page.goto(f"/runs/{run_id}")
    expect(box(page, "last")).to_be_in_viewport()
    page.get_by_label("Find a node").fill("n7777")
    page.keyboard.press("Enter")
    expect(page.locator(".box")).to_have_count(3)
    assert names(page) == {"root", "n7777", "last"}
