"""What people give a run means the same through the client, the command line and the JSON API."""

from pathlib import Path

import pytest

from chordal import Port, Refused, Workflow
from support.cli import chordal
from support.fleet import Fleet
from support.flower import flower
from support.servers import wait_until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("given"), [Path(__file__).with_name("given_steps.py")]) as fleet:
        fleet.start_worker()
        yield fleet


@pytest.fixture(scope="module")
def site(fleet):
    with flower(fleet=fleet) as site:
        yield site


def ending_with(flow, node, *names):
    flow.sink("end", inputs={name: node[name] for name in names})
    return flow


@pytest.mark.parametrize("action", ["decide", "signal", "resolve"])
def test_an_output_left_blank_takes_its_default_and_null_is_no_answer(fleet, action):
    flow, ports = Workflow("w"), {"n": "integer", "limit": Port(type="integer", default=5)}
    node = {
        "decide": lambda: flow.human("a", outputs=ports),
        "signal": lambda: flow.wait("a", event="a", outputs=ports),
        "resolve": lambda: flow.task("a", "given.lost", outputs=ports),
    }[action]()
    run = fleet.client.submit(ending_with(flow, node, "n", "limit"))
    wait_until(lambda: action == "signal" or fleet.client.inbox(run.id) or run.summary().outcome == "held")

    def answer(outputs):
        if action == "resolve":
            return run.resolve("a", "committed", outputs, reason="seen")
        return getattr(run, action)("a", outputs)

    with pytest.raises(Refused, match="'n' is required, so it cannot be null"):
        answer({"n": None})
    with pytest.raises(Refused, match="leave it out to take its default"):
        answer({"n": 1, "limit": None})
    answer({"n": 1})
    assert run.wait(30).outputs == {"n": 1, "limit": 5}


def test_a_signal_must_suit_every_wait_for_it(fleet):
    flow = Workflow("w")
    first = flow.wait("a", event="go", outputs={"n": "integer"})
    second = flow.wait("b", event="go", outputs={"n": Port(type="json", default=2)})
    flow.sink("end", inputs={"a": first["n"], "b": second["n"]})
    run = fleet.client.submit(flow)
    for outputs, words in (({}, "is missing"), ({"n": "x"}, "not an integer")):
        with pytest.raises(Refused, match=words):
            run.signal("go", outputs)


def test_a_typed_output_of_a_call_is_the_same_on_the_command_line_and_in_the_api(fleet, site):
    flow = Workflow("w")
    ending_with(flow, flow.task("a", "given.caller", outputs=["answer"]), "answer")
    first, second = runs = [fleet.client.submit(flow) for _ in range(2)]
    assert [run.wait(30).outcome for run in runs] == ["held", "held"]
    call = "a:call/send"
    chordal(
        "resolve", first.id, call, "--committed", "--output=rows=[1,2]", "--reason=r", fleet=fleet, expect=0
    )
    answer = {"operation": call, "resolution": "committed", "reason": "r", "texts": {"rows": "[1,2]"}}
    site.post(f"/api/v1/runs/{second.id}/resolve", **answer)
    assert [run.wait(30).outputs for run in runs] == [{"answer": {"rows": [1, 2]}}] * 2


def test_a_value_that_is_given_twice_is_refused_everywhere(fleet, site):
    flow = Workflow("w")
    ending_with(flow, flow.source("start", outputs={"x": "json"}), "x").save(fleet.folder / "w.hxml")
    twice, document = '{"a":1,"a":2}', flow.to_bytes().decode()
    assert "'a' appears twice" in chordal("run", "w.hxml", f"--input=x={twice}", fleet=fleet, expect=1).err
    body = f'{{"document": "", "inputs": {{"x": {twice}}}}}'
    replies = [
        site.http.post("/api/v1/runs", content=body, headers={"Content-Type": "application/json"}).json(),
        site.http.get("/api/v1/runs?limit=1&limit=2").json(),
        site.post("/api/v1/runs", 409, document=document, texts={"x": twice}),
        site.post("/api/v1/runs", 409, document=document, texts={"x": "1"}, inputs={"x": 2}),
    ]
    assert [reply for reply in replies if "twice" not in reply["error"]["message"]] == []
    started = site.post("/api/v1/runs", document=document, texts={"x": "[1]"})
    assert fleet.client.run(started["run"]).wait(30).outputs == {"x": [1]}


def test_a_submission_tells_of_an_invalid_subworkflow(fleet, site, caplog):
    (flow := Workflow("w")).subworkflow("inner", "child.hxml")
    reply = site.post("/api/v1/runs", document=flow.to_bytes().decode(), subworkflows={"child.hxml": "<x/>"})
    assert ["HX-4109" in warning and "invalid" in warning for warning in reply["warnings"]] == [True]
    fleet.client.submit(flow)
    assert "HX-4109" in caplog.text


@pytest.mark.parametrize("as_url", [False, True])
def test_each_item_is_written_to_its_own_address(fleet, tmp_path, as_url):
    flow, names = Workflow("w"), ["a", "b c%41?#", "日本", 7]
    out = flow.artifact("o", "dataset", uri=f"{tmp_path.as_uri() if as_url else tmp_path}/${{item}}.txt")
    flow.for_each("each", names, flow.task("a", "given.write", artifacts={out: "out"}), max_iterations=9)
    assert fleet.client.submit(flow).wait(30).outcome == "succeeded"
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {f"{name}.txt": str(index) for index, name in enumerate(names)}
