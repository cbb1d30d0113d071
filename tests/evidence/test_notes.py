"""A step's notes and a client's words are kept, and are never taken for Chordal's own."""

import pytest
from msgspec.structs import replace

from chordal import Client, Context, Refused, Workflow
from chordal.engine.submission import create_run
from chordal.evidence.sealing import LiveSource, seal
from chordal.history.live import LiveView
from chordal.history.sealed.format import ValueLine
from chordal.rules import actions
from chordal_shared.model.events import FactsEvent
from chordal_shared.model.records import Head
from evidence import odd_steps
from support.cli import chordal
from support.evidence import NEVER, finished, read_lines
from support.fleet import Fleet

CLASHING = {
    "artifacts": ["report.pdf"],
    "environment": {"stage": "prod"},
    "cache": 1,
    "event": "ended",
    "to": "ana",
    "error": "none",
    "item": {"$blob": 5},
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    with Fleet(
        folder, [odd_steps.__file__], store=str(folder / "store"), seal_after=NEVER, lease=20
    ) as fleet:
        fleet.start_worker()
        yield fleet


def noting(report=None, **options):
    flow = Workflow("noting")
    start = flow.source("start", outputs={"facts": "json"})
    artifacts = {flow.artifact("report", "document", uri=str(report)): "out"} if report else {}
    flow.task("note", "odd.note", inputs={"facts": start["facts"]}, artifacts=artifacts, **options)
    return flow


def waiting():
    flow = Workflow("waiting")
    flow.wait("gate", event="go")
    return flow


def facts_event(run):
    return next(event for event in run.trace() if event.get("event") == "facts")


def test_notes_under_our_names_are_kept_apart(fleet, tmp_path):
    notes = {**CLASHING, "environment": "prod", "cache": "hit", "tokens": 5}
    run = finished(fleet, noting(tmp_path / "report"), {"facts": notes})
    assert run.verify().problems == []
    event, explained = facts_event(run), run.explain("note")
    assert (event["notes"], event["tokens"], event["operation"]) == (notes, 5, "note")
    assert (explained.environment, explained.cache) == (None, None)
    assert [one["id"] for one in explained.artifacts] == ["report"]
    assert "notes.to=" in chordal("trace", run.id, fleet=fleet, expect=0).out
    run.promote("report", tmp_path / "promoted")
    run.erase()
    run.export(tmp_path / "erased")
    assert all("prod" not in str(line) for line in read_lines(tmp_path / "erased" / "events.jsonl"))


def test_a_cached_result_brings_its_notes(fleet):
    runs = [finished(fleet, noting(cache=True), {"facts": {"cache_key": "mine"}}) for _ in range(2)]
    assert [(event["cache"], event["notes"]) for event in map(facts_event, runs)] == [
        ("miss", {"cache_key": "mine"}),
        ("hit", {"cache_key": "mine"}),
    ]


def test_a_note_past_the_limit_is_named_and_fails_nothing(fleet):
    notes = facts_event(finished(fleet, noting(), {"facts": {"big": "x" * 2**20, "small": 1}}))["notes"]
    assert notes == {"small": 1, "[left out]": "past the limit of 1,048,576 bytes: big"}


def test_a_note_is_fixed_when_it_is_taken():
    ctx, rows = Context(), [1]
    ctx.note(rows=rows, self=True)
    rows.append(object())
    ctx.facts["rows"].append(object())
    assert ctx.facts == {"rows": [1], "self": True}


@pytest.mark.parametrize("given", [1042, {"team": "ops"}, b"ops", "\ud800", "x" * 100_001], ids=type)
def test_a_name_or_reason_that_is_not_text_is_refused(fleet, given):
    with pytest.raises(Refused, match="`by`"):
        Client(settings=fleet.settings, by=given)
    run = fleet.client.submit(waiting())
    before = run.trace()
    for action in (run.cancel, run.pause, run.resume, run.erase, lambda why: run.fork(reason=why)):
        with pytest.raises(Refused, match="the reason"):
            action(given)
    with pytest.raises(Refused, match="True or False"):
        run.cancel(compensate=given)
    assert run.trace() == before
    run.cancel()


def assert_opens_whole(client, run, folder):
    listed, trace = next(one for one in client.runs() if one.run == run.id), run.trace()
    assert listed.problem is None
    assert run.verify().problems == []
    assert run.trace() == trace
    run.export(folder)
    assert client.diff(folder, run.id).same
    run.erase()
    assert run.verify().problems == []


def test_notes_that_the_ledger_holds_beside_our_facts_do_no_harm(fleet, tmp_path):
    run = fleet.client.submit(waiting())
    fleet.client.engine.apply_rule(run.id, lambda tx: tx.record("gate", FactsEvent(CLASHING, tokens=5), 1))
    run.signal("go")
    run.wait(30)
    event = facts_event(run)
    assert (event["tokens"], event["notes"]["to"], event["notes"]["artifacts"]) == (5, "ana", ["report.pdf"])
    assert (run.explain("gate").artifacts, run.explain("gate").environment) == ([], None)
    assert_opens_whole(fleet.client, run, tmp_path / "bundle")


def test_names_and_reasons_that_the_ledger_holds_unchecked_do_no_harm(fleet, tmp_path):
    with Client(settings=fleet.settings) as careless:
        careless.engine.actor, prepared = 1042, careless.documents.prepare(waiting())
        head = Head("waiting", prepared.packed.key, "identity", "careless")
        create_run(careless.engine, "careless", prepared, {}, replace(head, by=1042))
        careless.engine.apply_rule(
            "careless", lambda tx: actions.cancel(tx, 1042, {"ticket": 7}, compensate=1)
        )
    run = fleet.client.run("careless")
    assert run.wait(30).cancellation.reason == {"ticket": 7}
    assert LiveView(fleet.client.engine, run.id).head.by == 1042
    assert "Cancelled by 1042" in chordal("status", run.id, fleet=fleet, expect=0).out
    assert_opens_whole(fleet.client, run, tmp_path / "bundle")


@pytest.mark.parametrize("digest", [odd_steps.DIGEST, "../x"])
def test_a_bundle_that_took_a_note_for_a_large_value_does_no_harm(fleet, tmp_path, monkeypatch, digest):
    (run := fleet.client.submit(waiting())).cancel()
    run.wait(30)
    with monkeypatch.context() as patched:
        patched.setattr(LiveSource, "values", lambda *_: [ValueLine(digest)])
        seal(fleet.client.engine, run.id)
    assert run.verify().problems == []
    run.export(tmp_path / "bundle")
    assert fleet.client.verify(tmp_path / "bundle").intact
    assert run.id in fleet.client.gc(0).removed
