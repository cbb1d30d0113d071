"""A call's id leaves out the rounds of retried loops, and a resume must still know its item."""

from chordal import StepError, Workflow, step
from chordal.document.builder import Expr
from chordal.document.parts import Retry
from chordal.testing.virtual import VirtualFleet
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import Registry
from chordal_workers.slot.stepwise import StepwiseSlot


def test_a_call_first_made_in_a_second_round_is_no_conflict():
    paid, refusals = [], ["ann", "cy"]

    @step("pay", idempotent=False)
    def pay(to):
        paid.append(to)

    @step("settle")
    def settle(ctx, to):
        if to in refusals:
            refusals.remove(to)
            raise StepError("closed")
        ctx.call(pay, "pay", {"to": to})

    fleet, flow = VirtualFleet(Settings(url="redis://virtual")), Workflow("rounds")
    body = flow.task("settle", "settle", inputs={"to": Expr("item")})
    flow.for_each("each", ["ann", "bo", "cy"], body, max_iterations=3, retry=Retry(2, "none"))
    slot = StepwiseSlot(fleet.engine("host:0"), Registry([pay, settle], allow=("*",)))

    def outcome_of(run):
        while fleet.messages or fleet.skip_to_next_timer():
            if fleet.messages:
                fleet.messages.popleft().deliver(slot.hand)
                slot.work()
        return run.status().outcome

    first = fleet.submit(fleet.client.documents.prepare(flow), "run")
    assert outcome_of(first) == "failed"
    assert (outcome_of(first.resume()), paid) == ("succeeded", ["ann", "bo", "cy"])
