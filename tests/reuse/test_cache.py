import json
from pathlib import Path

import pytest

from chordal import Workflow
from chordal.authoring.builder import Environment, Port
from support.fleet import Fleet
from support.remotes import http_server
from support.reuse import STEPS, ended, reused


def cached(book, impl="cached.echo", config=(), flow=None, **options):
    flow = flow or Workflow(f"cached-{book.folder.parent.name}")
    config = {"book": f"at {book.path}", **dict(config)}
    node = flow.task("work", impl, config=config, outputs=["value"], **{"cache": True, **options})
    return flow, node


def facts(client, flow):
    """Runs the workflow."""
    run = client.submit(flow)
    ended(run, "succeeded")
    return next((event for event in run.trace() if event.get("event") == "facts"), {})


def test_a_second_run_takes_the_result_and_is_marked(client, book):
    flow, work = cached(book, inputs={"value": [1, 2]})
    flow.sink("end", inputs={"value": work["value"]})
    first = client.submit(flow)
    ended(first, "succeeded")

    second = client.submit(flow)

    assert ended(second, "succeeded").outputs == {"value": [1, 2]}
    assert (book.calls(), reused(first), reused(second)) == (["work"], {}, {"work": ("cache", first.id)})
    assert client.replay(second.id, timeout=60).executed == 1
    assert book.calls() == ["work", "work"]


def test_nothing_is_cached_unless_the_node_asks(client, book):
    for _ in range(2):
        facts(client, cached(book, cache=False)[0])

    assert book.calls() == ["work", "work"]


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("inputs", {"inputs": {"value": 2}}),
        ("config", {"config": {"level": "9"}}),
        ("environment", {"environment": Environment(packages=["msgspec"])}),
    ],
)
def test_a_change_is_a_miss_that_names_the_part(client, book, part, change):
    before = facts(client, cached(book, inputs={"value": 1})[0])

    after = facts(client, cached(book, **{"inputs": {"value": 1}, **change})[0])

    assert (after["cache"], after["cache_reason"]) == ("miss", f"{part} changed")
    assert [
        name for name, digest in after["cache_parts"].items() if before["cache_parts"][name] != digest
    ] == [part]


def test_changed_code_and_changed_variables_are_misses(client, book, tmp_path, monkeypatch):
    flow = cached(book, "cached.zone", environment=Environment(variables=["REUSE_ZONE"]))[0]
    noted = facts(client, flow)
    assert noted["environment"] == noted["cache_parts"]["environment"]
    assert "north" not in json.dumps(noted)

    monkeypatch.setenv("REUSE_ZONE", "north")
    assert len(client.dry_run(flow, steps=[str(STEPS)]).reuse) == 1
    edited = tmp_path / "edited_steps.py"
    edited.write_text(STEPS.read_text() + "\nLIMIT = 2\n")
    assert client.dry_run(flow, steps=[str(edited)]).run[0].why == "cache miss: code changed"
    monkeypatch.setenv("REUSE_ZONE", "south")
    assert client.dry_run(flow, steps=[str(STEPS)]).run[0].why == "cache miss: environment changed"


def test_the_environment_is_recorded_without_the_cache(client, book):
    flow = cached(book, cache=False, environment=Environment(variables=["REUSE_ZONE"]))[0]

    assert facts(client, flow)["environment"].startswith("sha256:")


@pytest.mark.parametrize("way", ["file", "nested", "folder", "config", "artifact", "folder artifact"])
def test_the_content_of_what_is_named_counts(client, book, tmp_path, way):
    data = tmp_path / "dàta set" / "a b.txt"
    data.parent.mkdir()
    flow = Workflow(f"named-{tmp_path.name}")
    if way.endswith("artifact"):
        uri = str(data if way == "artifact" else data.parent)
        cached(book, flow=flow, artifacts={flow.artifact("data", "dataset", uri=uri): "in"})
    elif way == "config":
        cached(book, flow=flow, config={"script": str(data)})
    else:
        value = {"file": str(data), "nested": [[str(data)]], "folder": str(data.parent)}[way]
        cached(book, flow=flow, inputs={"value": value})
    outcomes = []

    for text in ("one", "one", "two", "one"):
        data.write_text(text)
        outcomes.append(facts(client, flow)["cache"])

    assert outcomes == ["miss", "hit", "miss", "hit"]


def test_a_listing_depends_only_on_names(client, book, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    flow = cached(book, inputs={"value": Port(str(folder), type="listing")})[0]
    outcomes = []

    for name, text in (("a", "one"), ("a", "two"), ("b", "one")):
        (folder / name).write_text(text)
        outcomes.append(facts(client, flow)["cache"])

    assert outcomes == ["miss", "hit", "miss"]


def test_a_file_that_the_step_wrote_must_still_be_there(client, book, tmp_path):
    source, target = tmp_path / "in.txt", tmp_path / "out.txt"
    source.write_text("one")
    flow = cached(book, "cached.copy", inputs={"source": str(source), "target": str(target)})[0]
    assert [facts(client, flow)["cache"] for _ in range(2)] == ["miss", "hit"]

    target.unlink()

    assert facts(client, flow)["cache"] == "miss"
    assert target.read_text() == "one"


def test_a_result_is_not_kept_if_its_file_changed_meanwhile(client, book, tmp_path):
    (source := tmp_path / "in.txt").write_text("one")

    noted = facts(client, cached(book, "cached.overtaken", inputs={"source": str(source)})[0])

    assert noted["cache_not_kept"] == f"files ({source}) changed while the step ran"


@pytest.mark.parametrize("damage", [lambda text: text.replace(b"4242", b"4243"), lambda text: text[:-9]])
def test_a_damaged_entry_is_a_miss_and_is_replaced(client, fleet, book, damage):
    flow = cached(book, inputs={"value": 4242})[0]
    key = facts(client, flow)["cache_key"].removeprefix("sha256:")
    entry = Path(fleet.settings.store, "cache/entries", key[:2], f"{key}.json")
    entry.write_bytes(damage(entry.read_bytes()))

    assert facts(client, flow)["cache_reason"] == "its entry is damaged"
    assert facts(client, flow)["cache"] == "hit"


def test_a_step_that_asks_for_its_position_is_cached_by_it(client, book):
    flow, work = cached(book, "cached.position")
    flow.sink("end", inputs={"all": flow.repeat("each", 3, work, outputs=["value"])["value"]})

    outputs = [ended(client.submit(flow), "succeeded").outputs for _ in range(2)]

    assert (outputs, len(book.calls())) == ([{"all": [0, 1, 2]}] * 2, 3)


def test_a_step_with_an_effect_is_never_cached(client, book):
    for _ in range(2):
        assert facts(client, cached(book, "cached.guarded")[0])["cache"] == "off"
        facts(client, cached(book, "cached.caller")[0])

    assert (book.calls(), book.paid()) == (["work", "work"], ["ann", "ann"])


def test_with_no_store_the_step_runs_and_says_why(tmp_path, book):
    with Fleet(tmp_path / "fleet", steps=[STEPS]) as fleet:
        fleet.start_worker()
        noted = [facts(fleet.client, cached(book)[0]) for _ in range(2)]

    assert (len(book.calls()), noted[1]["cache_reason"]) == (2, "the fleet has no store to keep a cache in")


def test_two_nodes_do_not_share_a_result(client):
    flow = Workflow("alike")
    one = flow.task("one", "cached.node", outputs=["value"], cache=True)
    two = flow.task("two", "cached.node", outputs=["value"], cache=True, after=one)
    flow.sink("end", inputs={"one": one["value"], "two": two["value"]})

    assert ended(client.submit(flow), "succeeded").outputs == {"one": "one", "two": "two"}


@pytest.mark.parametrize("way", ["input", "resource"])
def test_a_file_named_by_a_uri_counts(client, book, tmp_path, way):
    data, flow = tmp_path / "the data", Workflow(f"uri-{way}")
    if way == "input":
        cached(book, flow=flow, inputs={"value": data.as_uri()})
    else:
        cached(book, flow=flow, resources={"data": flow.resource("data", "service", uri=data.as_uri())})
    data.write_text("one")
    assert [facts(client, flow)["cache"] for _ in range(2)] == ["miss", "hit"]

    data.write_text("two")

    assert facts(client, flow)["cache_reason"].startswith("files")


def test_a_commands_script_counts_and_a_put_is_never_left_out(tmp_path):
    script, flow = tmp_path / "my script.sh", Workflow("builds")
    built = flow.task(
        "build", "chordal.shell", config={"command": f"sh '{script}'"}, outputs=["stdout"], cache=True
    )
    flow.sink("end", inputs={"text": built["stdout"]})
    with (
        http_server(lambda request: 200) as server,
        Fleet(tmp_path, store=str(tmp_path / "store"), allow=("*",)) as fleet,
    ):
        site = {"site": flow.resource("site", "service", uri=server.url)}
        flow.task("put", "chordal.http", config={"method": "PUT", "path": "/a"}, resources=site, cache=True)
        fleet.start_worker()
        for word in ("one", "two"):
            script.write_text(f"echo {word}")
            assert ended(fleet.client.submit(flow), "succeeded").outputs["text"].strip() == word
    assert len(server.requests) == 2


def test_rerun_and_no_cache_run_the_step_and_replace_its_entry(client, book):
    flow = cached(book, inputs={"value": "refreshed"})[0]
    first = client.submit(flow)
    ended(first, "succeeded")

    ended(first.fork(rerun=["work"]), "succeeded")
    ended(first.resume(no_cache=True), "succeeded")
    ended(forced := client.submit(flow, no_cache=True), "succeeded")
    ended(last := client.submit(flow), "succeeded")

    assert (book.calls(), reused(last)) == (["work"] * 4, {"work": ("cache", forced.id)})


def test_a_step_that_overwrites_its_own_output_runs_once_for_each_change(client, book, tmp_path):
    source, target = tmp_path / "in.txt", tmp_path / "out.txt"
    flow = cached(book, "cached.copy", inputs={"source": str(source), "target": str(target)})[0]

    for text in ("one", "two", "three"):
        source.write_text(text)
        assert [facts(client, flow)["cache"] for _ in range(2)] == ["miss", "hit"]
        assert target.read_text() == text
