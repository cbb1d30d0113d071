"""Listings merge the ledger's lists, and read only those that a filter allows."""

import random

import pytest

from chordal import NotFound, Workflow
from chordal.history.listing import list_runs
from chordal.maintenance.sorter import Sorter
from chordal.testing.virtual import VirtualFleet
from chordal_shared.ledger import lists
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.lists import RunList
from chordal_shared.settings import Settings
from support.fleet import Fleet


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("listing"), durability="relaxed") as fleet:
        yield fleet.client.engine.ledger.connection


@pytest.fixture
def fleet(server):
    server.call("FLUSHALL")
    return VirtualFleet(Settings(url="redis://unused"), server)


def flow(name, *, waits):
    made = Workflow(name)
    made.wait("gate", event="go") if waits else made.source("start", outputs={})
    return made


def submit(fleet, name, ids, outcome):
    runs = fleet.client.submit_many(flow(name, waits=outcome != "succeeded"), [None] * len(ids), ids)
    if outcome == "cancelled":
        fleet.client.select(*ids).cancel()
    return runs


def unsort(fleet, run_ids):
    """Leaves the runs as an earlier ledger had them."""
    ledger, call = fleet.ledger, fleet.ledger.connection.call
    for listed in fleet.client.runs(limit=None):
        if listed.run in run_ids:
            call("ZREM", ledger.keys.listed(listed.place.name), listed.run)
            call("ZADD", ledger.keys.unsorted, round(listed.submitted * 1000), listed.run)


@pytest.mark.parametrize("seed", range(2))
def test_every_filter_and_page_agrees_with_what_was_submitted(fleet, seed, monkeypatch):
    monkeypatch.setattr(lists, "_OPENED_AT_ONCE", 3)
    chooser, known, client = random.Random(seed), [], fleet.client
    for step in range(40):
        fleet.now += chooser.choice([0, 1])
        name, outcome = f"w{chooser.randrange(5)}", chooser.choice(["succeeded", "running", "cancelled"])
        count = chooser.choice([1, 3] if outcome == "cancelled" else [1, 3, 70])
        submit(fleet, name, ids := [f"É{chooser.random():.8f}-{step}" for _ in range(count)], outcome)
        known += [(fleet.now, run, name, outcome) for run in ids]
    known.sort(reverse=True)
    unsort(fleet, {run for _, run, _, _ in known[-100::2]})
    for is_sorted in (False, True):
        for outcome, workflow, search in [
            ((), None, ""),
            ("running", None, ""),
            ("cancelled", "w1", ""),
            ((), None, "é0.1"),
        ]:
            paged = []
            options = {"outcome": outcome, "workflow": workflow, "search": search, "limit": 97}
            while page := client.runs(**options, before=paged[-1] if paged else None):
                paged += [listed.run for listed in page]
            assert paged == [
                run
                for _, run, name, its in known
                if outcome in ((), its) and workflow in (None, name) and search in run.lower()
            ]
        assert [listed.run for listed in client.runs(limit=None)] == [run for _, run, _, _ in known]
        left = lists.unsorted(fleet.ledger, 0, 1000)
        assert not is_sorted or {client.run(run).summary().outcome for run in left} <= {"running"}
        Sorter(fleet.ledger).sort_runs()
    with pytest.raises(NotFound):
        client.runs(before="nothing")


def test_a_filter_reads_none_of_the_runs_that_it_rules_out(fleet, monkeypatch):
    submit(fleet, "rare", ["first"], "succeeded"), submit(fleet, "common", ["second"], "cancelled")
    submit(fleet, "common", ["third"], "running")
    lists.end(write := fleet.ledger.write(), "nothing", RunList("common", "failed"))
    fleet.ledger.apply(write)
    fleet.now += 1
    submit(fleet, "common", [f"bulk-{n}" for n in range(300)], "succeeded")
    replies, batch = [], Connection.batch
    monkeypatch.setattr(
        Connection, "batch", lambda *args, **options: replies.append(batch(*args, **options)) or replies[-1]
    )
    filters = [{"workflow": "rare"}, {"outcome": "cancelled"}, {"outcome": "running"}, {"failed_items": True}]
    assert [[one.run for one in fleet.client.runs(**f)] for f in filters] == [
        ["first"],
        ["second"],
        ["third"],
        [],
    ]
    assert "bulk" not in str(replies)


def test_a_run_that_ends_during_a_listing_is_listed_once(fleet):
    for step in range(6):
        fleet.now += 1
        submit(fleet, "slow", [f"{step}-{n:03}" for n in range(100)], "running")
    listing = list_runs(fleet.ledger)
    seen = [next(listing).run]
    fleet.client.select("0-000", "2-050", "3-044", "5-000").cancel()
    seen += [listed.run for listed in listing]
    assert seen == [f"{step}-{n:03}" for step in range(6) for n in range(100)][::-1]
