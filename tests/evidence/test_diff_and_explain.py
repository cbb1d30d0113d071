import pytest

from chordal import Workflow
from chordal.authoring.builder import Environment, Expr
from chordal_shared.errors import NotFound
from support.cli import chordal
from support.evidence import SECRET, evidence_fleet, finished, finished_story, story, sums
from support.servers import wait_until


def differences(found):
    return {one.operation: one.differs for one in found.operations}


def cached_sums(name):
    flow = Workflow(name)
    start = flow.source("start", outputs={"items": "array<integer>"})
    flow.task("add", "t.add", inputs={"x": Expr("item"), "y": 100}, outputs={"sum": "integer"}, cache=True)
    flow.for_each("each", start["items"], "add", max_iterations=99)
    return flow


def test_formatting_and_comments_make_no_difference(fleet):
    source = sums().to_bytes()
    reworded = source.replace(b"<nodes>", b"<nodes><!-- a remark -->").replace(b"  ", b"\t")
    found = fleet.client.diff(*(finished(fleet, one, {"items": [1, 2]}).id for one in (source, reworded)))
    assert (found.same, found.first, found.operations) == (True, None, [])


def test_a_changed_document_differs_first_in_its_graph(fleet):
    found = fleet.client.diff(*(finished(fleet, sums(addend), {"items": [1]}).id for addend in (1, 2)))
    assert (found.first, found.nodes, found.inputs, found.outputs) == (
        "graph",
        {"add": ["inputs"]},
        [],
        ["sum"],
    )


def test_changed_items_are_named_exactly(fleet, tmp_path):
    items = list(range(300))
    first = finished(fleet, sums(), {"items": items})
    items[7], items[250] = items[250], items[7]
    finished(fleet, sums(), {"items": items}).export(tmp_path / "second")
    found = fleet.client.diff(first.id, tmp_path / "second")
    assert (found.first, found.inputs, found.outputs) == ("execution", ["items"], [])
    assert differences(found) == {
        "start": ["outputs"],
        "each[7]/add": ["inputs", "outputs"],
        "each[250]/add": ["inputs", "outputs"],
        "each": ["outputs"],
        "total": ["inputs"],
    }
    assert [(one.iteration, one.item) for one in found.operations[:2]] == [((7,), 250), ((250,), 7)]
    shown = chordal("diff", first.id, tmp_path / "second", "--exit-code", fleet=fleet, expect=1).out
    assert "execution fingerprint" in shown and "each[250]/add" in shown


def test_environment_and_artifact_are_identities_of_their_own(tmp_path):
    flow, file = Workflow("ambient"), tmp_path / "undeclared.txt"
    declared = Environment(variables=["EVIDENCE_REGION"])
    flow.task(
        "read", "t.variable", config={"file": str(file)}, outputs={"text": "string"}, environment=declared
    )
    with evidence_fleet(tmp_path) as fleet:
        worker = fleet.start_worker(EVIDENCE_REGION="north")
        for run_id in ("one", "two"):
            file.write_text(run_id)
            finished(fleet, flow, run_id=run_id)
        worker.terminate()
        fleet.start_worker(EVIDENCE_REGION="south")
        finished(fleet, flow, run_id="three")
        assert fleet.client.diff("one", "two").first == "artifact"
        assert fleet.client.diff("two", "three").first == "environment"


def test_a_cache_hit_is_no_difference_and_a_miss_says_what_changed(fleet):
    first, second = (
        finished(fleet, cached_sums("cached"), {"items": items}) for items in ([1, 2, 3], [1, 9, 3])
    )
    assert differences(fleet.client.diff(first.id, second.id)) == {
        "start": ["outputs"],
        "each[1]/add": ["inputs", "cache key", "outputs"],
    }
    hit, miss, loop = map(second.explain, ("each[0]/add", "each[1]/add", "each"))
    assert (hit.cache["result"], hit.reused) == ("hit", {"kind": "cache", "source": first.id})
    assert "missed the cache" in miss.why[-1] and "inputs" in miss.why[-1]
    assert loop.items.counts == {"taken from cache": 2, "succeeded": 1}
    assert list(loop.items.notable) == ["each[1]/add"]
    assert second.verify().problems == []


def test_an_output_is_walked_back_to_its_graph(fleet, tmp_path):
    run = finished_story(fleet)
    manifest, found = run.export(tmp_path / "bundle"), run.explain("text")
    assert (found.output, found.digest, found.operation) == ("text", manifest.outputs["text"], "fetch")
    assert [one.ending for one in found.attempts] == ["RETRYING", "SUCCEEDED"]
    assert (found.plan, found.graph) == (manifest.fingerprints["plan"], manifest.fingerprints["graph"])
    assert found.execution in (tmp_path / "bundle" / "lineage.jsonl").read_text()
    assert [one.operation for one in found.upstream] == ["start"]
    shown = chordal("explain", tmp_path / "bundle", "receipt", "--json", cwd=tmp_path, expect=0).json
    assert (shown["operation"], shown["effect"]["settled_by"]) == ("pay", "probe")


def test_it_says_why_a_node_ran_was_skipped_or_was_never_reached(fleet):
    run = finished_story(fleet)
    assert "route chose pay" in run.explain("pay").why[0]
    assert run.explain("audit").why == ["it was skipped: its guard ${start.amount > 1000} was false"]
    assert run.explain("apologise").why == [
        "it was never reached: decline was never reached",
        "decline was never reached: route chose pay",
    ]
    with pytest.raises(NotFound, match="did you mean 'approve'"):
        run.explain("aprove")


def test_it_explains_false_conditions_failures_and_halts(fleet):
    flow = Workflow("ways")
    first = flow.task("first", "t.add", inputs={"x": 1, "y": 1}, outputs={"sum": "integer"})
    flow.edge(first, flow.task("picky", "t.nothing"), when="first.sum > 5")
    first.on_error(flow.task("handler", "t.nothing"))
    flow.task("after", "t.nothing", after=flow.task("broken", "t.refuse", after=first))
    run = finished(fleet, flow, outcome="failed")
    assert "the condition ${first.sum > 5} was false" in run.explain("picky").why[0]
    assert "no failure to handle" in run.explain("handler").why[0]
    assert run.explain("broken").why[-1] == "it failed: CH-4001 no"
    assert run.explain("after").why == ["it was never reached: broken failed"]


def test_it_explains_a_live_run_and_a_cancelled_one(fleet):
    run = fleet.client.submit(story(), {"secret": SECRET, "amount": 1})
    wait_until(lambda: fleet.client.inbox(run.id), "the question", timeout=60)
    assert run.explain("route").why == ["it has not started: it waits for approve"]
    run.cancel("wrong day")
    run.wait(30)
    assert run.explain("approve").why == ["it was cancelled: tester cancelled the run (wrong day)"]
