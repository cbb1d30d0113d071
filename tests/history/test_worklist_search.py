"""The one search and sort of runs, questions and effects, as the client gives it."""

import random

import pytest

from chordal import Expr, Refused, Workflow
from chordal.history.worklist_search import Filter, find_questions
from chordal.testing.virtual import VirtualFleet
from chordal_shared.ledger import indexes, lists
from chordal_shared.settings import Settings


@pytest.fixture
def fleet():
    return VirtualFleet(Settings(), by="sam")


def claims(workflow="claims", **terms):
    flow = Workflow(workflow)
    claim = flow.source("claim", outputs={"payee": "json"})
    flow.approval("review", inputs={"payee": claim["payee"]}, **terms)
    return flow


def runs_of(found):
    return [one.run for one in found]


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ("  MÜLLER ", ["a"]),
        ("mu\u0308ller strasse", ["a"]),
        ('"bo" c:\\temp', ["b"]),
        (str(2**62 + 1), ["c"]),
        ("travel", ["a", "b"]),
        ("receipts müller", ["a"]),
        ("cfo@example", ["c"]),
        ("invoices", ["c"]),
        ("müller invoices", []),
        (".*", []),
        ("", ["a", "b", "c"]),
    ],
)
def test_a_question_is_found_by_every_word_that_its_card_shows(fleet, search, expected):
    travel = claims(name="Travel", description="Check the receipts.")
    fleet.client.submit(travel, {"payee": {"name": "Müller", "street": "Straße 1"}}, "a")
    fleet.client.submit(travel, {"payee": 'said "Bo"\nin C:\\temp'}, "b")
    fleet.client.submit(claims("invoices", approvers="cfo@example.com"), {"payee": 2**62 + 1}, "c")
    assert runs_of(fleet.client.inbox(search=search)) == expected


def test_a_question_has_its_name_if_its_document_was_saved_on_windows(fleet):
    text = claims(name="Prüfung").to_bytes().decode().replace("\n", "\r\n")
    fleet.client.submit(text.encode("utf-8-sig"), {"payee": 1})
    assert [one.name for one in fleet.client.inbox(search="prüfung")] == ["Prüfung"]


def test_questions_are_filtered_and_sorted(fleet):
    client = fleet.client
    for run, flow in [
        ("r10", claims("b", deadline=500, approvers="ana")),
        ("r9", claims("a")),
        ("R2", claims("c", deadline=100, approvers="bo")),
    ]:
        fleet.now += 1
        client.submit(flow, {"payee": 1}, run)
    orders = {sort: runs_of(client.inbox(sort=sort)) for sort in ("-since", "run", "deadline", "-deadline")}
    assert orders == {
        "-since": ["R2", "r9", "r10"],
        "run": ["R2", "r9", "r10"],
        "deadline": ["R2", "r10", "r9"],
        "-deadline": ["r10", "R2", "r9"],
    }
    assert runs_of(client.inbox(approver="ana", sort="workflow")) == ["r9", "r10"]
    assert runs_of(client.inbox(workflow="c", node="review")) == ["R2"]
    assert client.inbox(node="claim") == client.inbox(approver="sam") == []


@pytest.mark.parametrize("wanted", [Filter(), Filter("loop"), Filter(sort="-operation"), Filter(search="7")])
def test_pages_of_questions_add_up_to_the_whole(fleet, wanted, monkeypatch):
    monkeypatch.setattr(indexes, "_PAGE", 7)
    flow = Workflow("many")
    body = flow.human("ask", inputs={"n": Expr("item")})
    flow.for_each("each", list(range(30)), body, max_iterations=30, max_concurrency=30)
    fleet.client.submit(flow, run_id="loop"), fleet.client.submit(claims(), {"payee": 7}, "one")
    whole, paged, start = find_questions(fleet.client.engine, wanted).entries, [], 0
    while start is not None:
        entries, start, total = find_questions(fleet.client.engine, wanted, start=start, limit=3)
        paged += entries
        assert total == len(whole)
    assert paged == whole
    assert len(whole) == (4 if wanted.search else 30 if wanted.run else 31)


def test_sorted_pages_of_runs_add_up_to_the_whole(fleet, monkeypatch):
    monkeypatch.setattr(lists, "_LARGEST_PAGE", 2)
    chooser, known, client = random.Random(1), [], fleet.client
    for step in range(20):
        fleet.now += chooser.choice([0, 0, 1])
        run, workflow = f"{chooser.choice('aBc')}{step}", chooser.choice(["X", "y"])
        client.submit(claims(workflow), {"payee": 1}, run)
        known.append((fleet.now, run, workflow))
    client.select(*(run for _, run, _ in known[::3])).cancel()
    for sort, expected in {
        "submitted": sorted(known),
        "-run": sorted(known, key=lambda row: row[1].lower(), reverse=True),
        "workflow": sorted(known, key=lambda row: (row[2], -row[0], row[1])),
    }.items():
        paged = []
        while page := client.runs(sort=sort, limit=6, before=paged[-1] if paged else None):
            paged += runs_of(page)
        assert paged == [run for _, run, _ in expected]
    assert set(runs_of(client.runs(search="x  b"))) == {r for _, r, w in known if w == "X" and r[0] == "B"}


@pytest.mark.parametrize(
    ("listing", "options", "said"),
    [
        ("runs", {"sort": "newest"}, "submitted, run, workflow"),
        ("inbox", {"sort": "target"}, "deadline"),
        ("effects", {"state": "HELD"}, "held, unknown, conflict"),
        ("inbox", {"search": 5}, "not 5"),
        ("runs", {"search": " ".join(map(str, range(21)))}, "up to 20 words"),
    ],
)
def test_a_mistaken_search_is_refused_with_the_choices(fleet, listing, options, said):
    with pytest.raises(Refused, match=said) as refused:
        getattr(fleet.client, listing)(**options)
    assert refused.value.code == "CH-5045"
