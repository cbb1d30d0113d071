"""What a backlog of steps that block for a few milliseconds costs, on a virtual clock."""

from collections import Counter

from chordal import Workflow, step
from chordal.engine.durations import StepDurations
from chordal.engine.traits import describe_steps
from chordal.testing.virtual import VirtualFleet
from chordal.testing.virtual_slot import VirtualSlot
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import Registry


def test_short_blocking_steps_of_a_wide_loop_share_messages_and_writes(monkeypatch):
    monkeypatch.setattr(StepDurations, "seconds", lambda *_: 0.01)
    fleet, ran, messages = VirtualFleet(Settings()), Counter(), 0

    @step("brief")
    def brief(ctx):
        fleet.now += 0.01
        ran[ctx.iteration] += 1

    flow, registry = Workflow("wide"), Registry([brief])
    flow.repeat("each", 120, flow.task("body", "brief"), max_concurrency=100)
    describe_steps(fleet.ledger, registry)
    slot = VirtualSlot(fleet.engine("w:1"), registry)
    run = fleet.submit(fleet.client.documents.prepare(flow), "wide")
    while fleet.messages:
        messages += 1
        if slot.executor.message_received(fleet.messages.popleft()):
            slot.work()
    assert (run.status().outcome, ran) == ("succeeded", Counter(range(120)))
    writes = int(fleet.ledger.connection.call("HGET", fleet.ledger.keys.fleet, "writes"))
    assert messages < 20 and writes < 200
