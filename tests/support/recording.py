"""A fleet whose steps write down each call, and workflows made of those steps."""

from pathlib import Path

from chordal import Workflow
from chordal.authoring.builder import Expr
from support.fleet import Fleet

STEPS = Path(__file__).parents[1] / "engine" / "steps_that_record.py"


class RecordingFleet(Fleet):
    def __init__(self, folder, **settings):
        super().__init__(folder, steps=[STEPS], **settings)

    def calls(self, run):
        return [call for call in self.written("calls.jsonl") if call["run"] == run.id]

    def operations_called(self, run):
        return sorted(call["operation"] for call in self.calls(run))


def fan_of_nodes(width, impl="slow", **config):
    """Its result is 1 + 2 + ... + width."""
    flow = Workflow("fan")
    branches = [flow.task(f"b{i}", impl, inputs={"x": i}, outputs=["y"], config=config) for i in range(width)]
    join = flow.task("join", "gather", inputs={b.id: b["y"] for b in branches}, outputs=["y"])
    flow.sink("end", inputs={"result": join["y"]})
    return flow


def fan_as_loop(impl, concurrency, **config):
    """Takes `items`, and sums what the step makes of each."""
    flow = Workflow("loop")
    start = flow.source("start", outputs={"items": "array<integer>"})
    body = flow.task("body", impl, inputs={"x": Expr("item")}, outputs=["y"], config=config)
    each = flow.for_each(
        "each", start["items"], body, max_iterations=10**6, max_concurrency=concurrency, outputs=["y"]
    )
    join = flow.task("join", "gather", inputs={"values": each["y"]}, outputs=["y"])
    flow.sink("end", inputs={"result": join["y"]})
    return flow
