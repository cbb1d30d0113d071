"""A run reads the same whether it is live or sealed."""

import random

import pytest

from chordal import NotFound
from chordal.evidence.sealing import seal, sealed_bundle
from chordal.history.attempts import attempt_spans
from chordal.history.live import LiveView
from chordal.history.runs import read_run
from chordal.history.sealed.view import BundleView
from support.evidence import finished, finished_story, keys_of, large_values, readings, sums


def test_a_sealed_run_leaves_redis_and_reads_the_same(fleet):
    run = finished_story(fleet, "story/ünï 1")
    before = readings(run)
    assert run.status().evidence == "completed"
    assert seal(fleet.client.engine, run.id)
    assert keys_of(fleet, run.id) == []
    assert readings(run) == before == readings(fleet.client.run(run.id))
    assert run.wait(0).evidence == "finalized"
    assert [(listed.outcome, listed.sealed) for listed in fleet.client.runs(workflow="story")] == [
        ("succeeded", True)
    ]


def test_every_field_of_a_sealed_run_is_found_by_name(fleet):
    run = finished(fleet, sums(), {"items": list(range(1500))})
    fields = dict(LiveView(fleet.client.engine, run.id).all_fields())
    seal(fleet.client.engine, run.id)
    view = BundleView(sealed_bundle(fleet.client.engine, run.id))
    assert dict(view.all_fields()) == fields
    names = [*fields, "", "!", "each[7]/", "zzz", "é"]
    random.Random(5).shuffle(names)
    assert view.fields(names) == [fields.get(name) for name in names]
    assert [view.fields([name])[0] for name in names] == [fields.get(name) for name in names]


@pytest.mark.parametrize("times", [5_000, 200_000])
def test_large_values_outlive_redis(fleet, times):
    run = finished(fleet, large_values(), {"times": times})
    seal(fleet.client.engine, run.id)
    assert run.status().outputs == {"text": "né " * times, "length": 3 * times}


def test_a_run_that_is_sealed_in_mid_read_is_read_again(fleet):
    run = finished(fleet, large_values(), {"times": 5_000})

    def reader(view):
        stored = dict(view.operations())["make"].outputs["text"]
        seal(fleet.client.engine, run.id)
        return view.value(stored)

    assert run.read(reader) == "né " * 5_000


def test_a_view_gives_the_same_answers_once_its_run_is_sealed(fleet):
    def answers(view):
        own = [event for event in view.events(mentioning="fetch") if event.operation == "fetch"]
        return view.plan_text(), view.documents(), list(view.events(3)), own, list(attempt_spans(view))

    run, engine = finished_story(fleet), fleet.client.engine
    live, times = read_run(engine, run.id, answers), read_run(engine, run.id, lambda view: view.times())
    seal(engine, run.id)
    assert read_run(engine, run.id, answers) == live
    assert read_run(engine, run.id, lambda view: view.times()) == pytest.approx(times, abs=1)
    assert [span.state for span in live[-1] if span.operation == "fetch"] == ["RETRYING", "SUCCEEDED"]


def test_a_removed_run_has_only_its_outcome(fleet):
    run, engine = finished(fleet, sums(), {"items": [1]}), fleet.client.engine
    fleet.client.gc(0)
    assert (run.status().outcome, run.status().evidence) == ("succeeded", "removed")
    for reader in (lambda view: list(view.events()), lambda view: view.documents()):
        with pytest.raises(NotFound, match="removed its evidence"):
            read_run(engine, run.id, reader)
