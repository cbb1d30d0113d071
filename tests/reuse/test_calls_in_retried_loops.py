"""A call's id leaves out the attempts of retried loops, so each finds the calls of those before it."""

from itertools import count

import pytest

from chordal import StepError, Workflow, step
from chordal.authoring.builder import Expr
from chordal.authoring.parts import Retry
from chordal.testing.virtual import VirtualFleet
from chordal.testing.virtual_slot import VirtualSlot
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import Registry


class RetriedLoop(VirtualFleet):
    """Runs `body(loop, ctx, to)` for three payees, in a loop that is tried twice."""

    def __init__(self, body, refuses_once):
        super().__init__(Settings(url="redis://virtual"))
        self.paid, answers = [], count()
        self.pay = step("pay", idempotent=False)(lambda to: self.paid.append(to))
        self.model = step("model")(lambda prompt: {"id": next(answers)})

        @step("settle")
        def settle(ctx, to):
            if to in refuses_once:
                refuses_once.remove(to)
                raise StepError("closed")
            body(self, ctx, to)

        flow = Workflow("retried")
        node = flow.task("settle", "settle", inputs={"to": Expr("item")})
        flow.for_each("each", ["ann", "bo", "cy"], node, max_iterations=3, retry=Retry(2, "none"))
        self._slot = VirtualSlot(self.engine("host:0"), Registry([self.pay, self.model, settle]))
        self.run = self.submit(self.client.documents.prepare(flow), "run")

    def outcome_of(self, run):
        while self.messages or self.skip_to_next_timer():
            if self.messages:
                self._slot.executor.message_received(self.messages.popleft())
                self._slot.work()
        return run.status().outcome


def test_a_call_first_made_in_a_second_attempt_is_no_conflict():
    loop = RetriedLoop(lambda loop, ctx, to: ctx.call(loop.pay, "pay", {"to": to}), ["ann", "cy"])
    assert loop.outcome_of(loop.run) == "failed"
    assert (loop.outcome_of(loop.run.resume()), loop.paid) == ("succeeded", ["ann", "bo", "cy"])


def test_a_step_that_had_no_effect_asks_afresh_in_the_next_attempt():
    seen = []
    loop = RetriedLoop(lambda loop, ctx, to: seen.append(ctx.call(loop.model, "ask", {"prompt": to})), ["bo"])
    assert (loop.outcome_of(loop.run), [answer["id"] for answer in seen]) == ("succeeded", [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("changes", "outcome", "paid"), [(False, "succeeded", ["ann", "bo", "cy"]), (True, "failed", ["ann"])]
)
def test_an_answer_that_led_to_an_effect_is_never_replaced_in_the_next_attempt(changes, outcome, paid):
    clock = count()

    def body(loop, ctx, to):
        answer = ctx.call(loop.model, "ask", {"prompt": next(clock) if changes else to})
        ctx.call(loop.pay, f"tool-{answer['id']}", {"to": to})

    loop = RetriedLoop(body, ["bo"])
    assert (loop.outcome_of(loop.run), loop.paid) == (outcome, paid)
