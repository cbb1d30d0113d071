"""A loop's items that the cache answers for are settled with no offer, and read like any others."""

import json
import random
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from chordal import Context, File, list_files, step, workflow
from chordal.evidence.sealing import sealed_bundle
from chordal.reuse.replay import Replay
from chordal.rules.graph import cached_items
from chordal_shared.cache.cache import ENTRIES
from chordal_shared.store.files import file_path
from chordal_workers.attempt.slot_cache import SlotCache
from support.pipelines import CALLS, NAMES, Pipeline, count, shout, strip
from support.typed import Stage

FIRST = f"{NAMES[0]}.txt"


@workflow(cache=True)
def prepare(text: File) -> File:
    return shout(strip(text))


@step
def total(texts: list[File]) -> str:
    CALLS.append("total")
    return "|".join(text.read_text() for text in texts)


@workflow
def pipeline(folder: str) -> str:
    return total(prepare.map(list_files("*.txt", under=folder), key="name"))


@step(cache=True)
def double(ctx: Context, number: int) -> int:
    CALLS.append(number)
    ctx.note(seen=number)
    return 2 * number


@workflow(cache=True)
def tangle(number: int, extra: int = 1) -> int:
    return double(double(number) + double(extra))


@workflow
def doubling(numbers: list[int]) -> list[int]:
    return double.map(numbers)


@workflow
def tangling(numbers: list[int]) -> list[int]:
    return tangle.map(numbers)


@pytest.fixture
def line(tmp_path):
    return Pipeline(tmp_path)


@pytest.fixture
def stage(tmp_path):
    """Its clock is virtual, so that no join waits for a timer."""
    stage = Stage(store=str(tmp_path / "store"))
    stage.client.engine.store.join()
    return stage


def run_on(line):
    run = line.run(pipeline, folder=str(line.data))
    assert run.summary().outcome == "succeeded"
    return run


def offered(run):
    """The nodes of items that went to a worker."""
    names = (event["operation"] for event in run.trace() if event.get("event") == "facts")
    return sorted(name for name in names if "]/" in name)


def records(run):
    return run.read(lambda view: dict(view.operations()))


def whole(run):
    """The items that have one record."""
    return sorted(name for name, op in records(run).items() if op.cached_operations)


def manifest(line, run):
    return sealed_bundle(line.client.engine, run.id).manifest


def test_a_rerun_offers_only_what_has_changed(line):
    first = run_on(line)
    line.write({FIRST: "other"})

    second = run_on(line)

    assert [f"strip {FIRST}", f"shout {FIRST}", "total"] == CALLS
    assert second.result(0) == first.result(0).replace(NAMES[0].upper(), "OTHER")
    assert len(whole(second)) == len(NAMES) - 1
    assert len(offered(second)) == 2
    assert second.status().progress == first.status().progress


def test_its_operations_read_as_they_would_if_each_had_gone_to_a_worker(line, monkeypatch):
    first, quick = run_on(line), run_on(line)
    monkeypatch.setattr(SlotCache, "code_digest", lambda *_: None)
    slow = run_on(line)
    assert (len(whole(quick)), whole(slow)) == (len(NAMES), [])

    for is_sealed in (False, True):
        if is_sealed:
            assert manifest(line, quick).fingerprints == manifest(line, slow).fingerprints
            assert manifest(line, quick).refers_to == (first.id,)
        found = records(quick)
        for name in whole(quick):
            found[name] = replace(found[name], cached_operations=(), reused=None, cached_by=None)
        assert found == records(slow)
        subject = whole(quick)[0] + "/shout"
        one, other = quick.explain(subject), slow.explain(subject)
        assert one.cache == {"result": "hit", "key": other.cache["key"]}
        assert replace(one, run="", cache=None, attempts=[]) == replace(
            other, run="", cache=None, attempts=[]
        )
        assert quick.explain("result").source_files == slow.explain("result").source_files != []

    assert line.client.diff(first.id, quick.id).same
    assert quick.verify().intact


def test_diff_names_the_steps_of_a_changed_item_whichever_run_reused_it(line):
    run_on(line)
    before = run_on(line)
    line.write({FIRST: "other"})

    difference = line.client.diff(before.id, run_on(line).id)

    inside = {one.node: one.differs for one in difference.operations if one.iteration}
    assert {one.iteration for one in difference.operations} == {(), (FIRST,)}
    assert inside["strip"] == inside["shout"] == ["inputs", "cache key", "outputs"]


@pytest.mark.parametrize("damage", ["entries", "file", "file's end"])
def test_what_is_damaged_or_gone_is_made_again(line, damage):
    first = run_on(line)
    if damage == "entries":
        for path in (line.store / ENTRIES).rglob("*.json"):
            path.write_bytes(path.read_bytes().replace(b"a 1.txt", b"a 9.txt"))
    else:
        made = records(first)[f"prepare-each[={FIRST}]/prepare"].outputs["return"]
        (path := line.store / file_path(json.loads(bytes(made))["digest"])).unlink()
        if damage == "file's end":
            path.write_text("A")

    second = run_on(line)

    assert f"shout {FIRST}" in CALLS
    assert [call for call in CALLS if FIRST not in call] == ["total"]
    assert second.result(0) == first.result(0)


@step(cache=True)
def pass_on(text: File) -> File:
    CALLS.append("pass_on")
    return text


@step(cache=True)
def index(text: File) -> File:
    CALLS.append("index")
    (path := text.path.with_suffix(".idx")).write_text("0")
    return File(path)


@step(cache=True)
def sample_of(text: File) -> str:
    CALLS.append("sample_of")
    return Path(text.place).parent.name


@step(cache=True)
def echo(text: File) -> str:
    CALLS.append("echo")
    return f"read {text}"


@step(cache=True)
def length(text: File) -> int:
    CALLS.append("length")
    return len(text.path.read_text())


@workflow
def locating(folder: str) -> dict:
    texts = list_files("*/reads.txt", under=folder)
    return {one.__name__: one.map(texts) for one in (pass_on, index, sample_of, echo, length)}


@pytest.mark.parametrize("in_bulk", [True, False])
def test_a_result_that_shows_where_a_file_lies_is_not_given_for_its_copy(line, in_bulk, monkeypatch):
    if not in_bulk:
        monkeypatch.setattr(SlotCache, "code_digest", lambda *_: None)
    for sample in ("kidney", "liver"):
        (line.data / sample).mkdir()
        line.write({f"{sample}/reads.txt": "alike"})
        second = line.run(locating, folder=str(line.data))
    assert sorted(CALLS) == ["echo", "index", "pass_on", "sample_of"]

    third = line.run(locating, folder=str(line.data))

    assert CALLS == []
    assert (
        any(event.get("event") == "offered" and "]/" in event["operation"] for event in third.trace())
        != in_bulk
    )
    for found in (second.result(0), third.result(0)):
        paths = [
            *(one.place for one in (*found["pass_on"], *found["index"])),
            *found["echo"],
        ]
        assert [*(Path(path).parent.name for path in paths), *found["sample_of"]] == ["kidney", "liver"] * 4


def test_no_cache_and_rerun_pass_it_by(line):
    first = run_on(line)
    CALLS.clear()
    line.stage.work(line.client.submit(pipeline, {"folder": str(line.data)}, no_cache=True))
    assert len(CALLS) == 2 * len(NAMES) + 1

    line.fork(first, rerun=[f"prepare-each[={FIRST}]/prepare/shout"])

    assert [f"shout {FIRST}"] == CALLS


def test_a_fork_settles_items_and_redoes_only_what_a_change_reaches(line):
    run_on(line)
    unchanged = line.fork(run_on(line))
    assert (CALLS, len(whole(unchanged))) == ([], len(NAMES))
    line.write({FIRST: "other"})

    changed = line.fork(unchanged)

    assert [f"strip {FIRST}", f"shout {FIRST}", "total"] == CALLS
    assert changed.result(0).startswith("OTHER|")
    assert changed.verify().intact


@workflow
def counting(folder: str) -> str:
    return tell(measure.map(list_files("*.txt", under=folder), key="name"))


@workflow(cache=True)
def measure(text: File) -> int:
    return count(strip(text))


@step
def tell(counts: list[int]) -> str:
    CALLS.append("tell")
    return "told"


def test_in_a_fork_a_new_result_from_the_cache_makes_later_steps_run(line):
    first = line.run(counting, folder=str(line.data))
    line.write({FIRST: "b 9"})  # As long as it was, so `tell` gets the same.
    line.run(counting, folder=str(line.data))

    fork = line.fork(first)

    assert (CALLS, len(whole(fork))) == (["tell"], len(NAMES))


def test_a_replay_runs_its_steps_and_an_erased_run_verifies(line):
    run_on(line)
    second = run_on(line)
    replay = Replay(line.client.engine, second.id)
    CALLS.clear()
    line.stage.work(line.client.run(replay.submit(line.client.admission, "tester", None)))
    assert len(CALLS) == 2 * len(NAMES) + 1

    second.erase("asked")

    assert second.verify().intact
    (archive,) = line.store.glob(f"runs/{second.id}.*")
    assert b'"name":"a 1.txt"' not in zipfile.ZipFile(archive).read("records.jsonl")


def test_verify_looks_for_the_files_between_an_item_s_steps(line):
    line.write({FIRST: " padded "})
    run_on(line)
    second = run_on(line)
    manifest(line, second)

    between = records(second)[f"prepare-each[={FIRST}]/prepare/strip"].outputs["return"]
    (line.store / file_path(json.loads(bytes(between))["digest"])).unlink()

    assert not second.verify().intact


@pytest.mark.parametrize("flow", [doubling, tangling])
def test_a_loop_that_a_client_starts_leaves_most_items_to_a_slot(stage, flow, monkeypatch):
    monkeypatch.setattr(cached_items, "FEW", 2)
    numbers = list(range(10, 20))
    first = stage.submit(flow, numbers=numbers)
    CALLS.clear()

    second = stage.submit(flow, numbers=numbers)

    assert (CALLS, second.result(0)) == ([], first.result(0))
    starts = Counter(e.write for e in second.read(lambda view: list(view.events())) if e.event == "reused")
    assert max(starts.values()) >= 8
    notes = [event["seen"] for event in second.trace() if event.get("event") == "facts"]
    assert set(numbers) <= set(notes)
    assert second.verify().intact


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_old_and_new_items_gives_what_a_fresh_run_would(stage, seed, monkeypatch):
    monkeypatch.setattr(cached_items, "_AT_ONCE", 3)
    chance = random.Random(seed)
    width = (1, 4, 100)[seed]

    @step
    def listed(numbers: list[int]) -> list[int]:
        return numbers

    @workflow
    def mixing(numbers: list[int]) -> list[int]:
        return tangle.map(listed(numbers), concurrency=width)

    for _ in range(3):
        numbers = chance.choices(range(8), k=6)
        run = stage.submit(mixing, numbers=numbers)
        assert run.result(0) == [4 * number + 4 for number in numbers]
        assert run.verify().intact


def test_a_slot_answers_only_for_steps_that_it_could_run(line):
    line.stage.serve(doubling)
    graph = line.client.documents.prepare(doubling).plan.graphs[0]
    node, ledger = graph.nodes["double"], line.client.engine.ledger
    cache = SlotCache(ledger, line.stage.registry, ["default"])

    assert cache.code_digest(node, graph) == double.code_digest
    for other in ({"queue": "gpu"}, {"impl": "unknown"}, {"idempotent": False}):
        assert cache.code_digest(replace(node, **other), graph) is None


def test_data_in_the_shape_of_a_file_gets_no_hit(line):
    first = run_on(line)
    graph = first.read(lambda view: view.program.plan.graphs[1])
    text = json.loads(bytes(records(first)[f"prepare-each[={FIRST}]/prepare"].item))
    cache = SlotCache(line.client.engine.ledger, line.stage.registry, ())

    real, forged = cache.find(graph.nodes["strip"], graph, [{"text": text}, {"text": text | {"$file": "0"}}])

    assert (real.run, forged) == (first.id, None)
