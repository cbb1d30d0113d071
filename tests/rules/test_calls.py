"""What a step gets from `ctx.call` when it is run again, and what becomes of its calls when the run stops."""

from itertools import count

import pytest

from chordal import StepError, Workflow, step
from chordal.authoring.parts import Retry
from chordal.testing.virtual import VirtualFleet
from chordal.testing.virtual_slot import VirtualSlot
from chordal_shared.settings import Settings
from chordal_shared.steps.registry import Registry


class Agent(VirtualFleet):
    """Runs `body(agent, ctx)` as the step `agent`. The model never gives the same answer twice."""

    def __init__(self, body, *, undone=False, **node):
        super().__init__(Settings(url="redis://virtual"))
        self.asked, self.paid, self.refusals, self._slots = [], [], [], count()

        @step("model")
        def model(ctx, prompt=None):
            self.asked.append(ctx.key_for("ask"))
            if self.refusals:
                raise self.refusals.pop()
            return {"id": len(self.asked)}

        @step("pay", idempotent=False)
        def pay(what):
            self.paid.append(what)

        @step("card", idempotent=False)
        def card(ctx):
            ctx.charge(1)
            if self.refusals:
                raise self.refusals.pop()
            self.paid.append("card")

        self.card = card

        @step("charge")
        def charge(ctx, what):
            self.paid.append(ctx.idempotency_key)

        @step("order")
        def order(ctx, what):
            ctx.call(charge, "charge", {"what": what})

        self.model, self.pay, self.charge, self.order = model, pay, charge, order
        others = [step("agent")(lambda ctx: body(self, ctx)), step("undo")(self.paid.clear)]
        self._registry = Registry([model, card, pay, charge, order, *others], allow=("*",))
        flow = Workflow("agent")
        agent = flow.task("agent", "agent", **node)
        if undone:
            agent.undone_by(flow.task("undo", "undo"))
        self.run = self.submit(self.client.documents.prepare(flow), "run")

    def ask(self, ctx, name="ask", **inputs):
        return ctx.call(self.model, name, inputs)["id"]

    def slot(self):
        while not self.messages:
            if not self.skip_to_next_timer():
                return None
        slot = VirtualSlot(self.engine(f"host:{next(self._slots)}"), self._registry)
        slot.executor.message_received(self.messages.popleft())
        return slot

    def crash(self):
        """The step runs to its end, and its worker dies before saying so."""
        (slot := self.slot()).claim()
        slot.perform()
        self.bury(slot.name)

    def finish(self):
        while slot := self.slot():
            slot.work()
        return self.run.status()


def refund_as_told(agent, ctx):
    ctx.call(agent.pay, f"tool-{agent.ask(ctx)}", {"what": "refund"})


def test_after_a_crash_a_finished_call_gives_its_recorded_result():
    (agent := Agent(refund_as_told)).crash()
    assert (agent.finish().outcome, len(agent.asked), agent.paid) == ("succeeded", 1, ["refund"])


def test_after_a_failure_a_finished_call_gives_its_recorded_result():
    def body(agent, ctx):
        refund_as_told(agent, ctx)
        if ctx.attempt == 1:
            raise TimeoutError

    agent = Agent(body, retry=2)
    assert (agent.finish().outcome, len(agent.asked), agent.paid) == ("succeeded", 1, ["refund"])


def test_an_idempotent_call_may_be_made_again_and_again_under_one_name_and_key():
    seen = []
    (agent := Agent(lambda agent, ctx: seen.extend(agent.ask(ctx) for _ in range(3)))).crash()
    assert (agent.finish().outcome, seen, len(set(agent.asked))) == ("succeeded", [1, 2, 3] * 2, 1)


@pytest.mark.parametrize("error", [StepError("busy"), ConnectionError("no answer")])
def test_after_a_crash_a_call_that_had_failed_fails_again_so_that_the_step_takes_the_same_path(error):
    def body(agent, ctx):
        try:
            answer = agent.ask(ctx)
        except Exception:
            answer = agent.ask(ctx, "ask another")
        ctx.call(agent.pay, f"tool-{answer}", {"what": "refund"})

    (agent := Agent(body)).refusals.append(error)
    agent.crash()
    assert (agent.finish().outcome, len(agent.asked), agent.paid) == ("succeeded", 2, ["refund"])


@pytest.mark.parametrize("order", ["abc", "cba", "bac", "bca"])
@pytest.mark.parametrize("refusals", [0, 1])
def test_calls_of_one_name_get_their_own_results_in_whatever_order_threads_ask(order, refusals):
    def body(agent, ctx):
        for ticket in "abc" if ctx.attempt == 1 else order:
            try:
                answer = agent.ask(ctx, prompt=ticket)
            except StepError as error:
                answer = error.message
            ctx.call(agent.pay, f"tool-{answer}", {"what": ticket})

    (agent := Agent(body)).refusals.extend([StepError("busy")] * refusals)
    agent.crash()
    assert (agent.finish().outcome, len(agent.asked), agent.paid) == ("succeeded", 3, list("abc"))


@pytest.mark.parametrize("called", ["charge", "order"])
@pytest.mark.parametrize(("orders", "codes", "sent"), [("ab", ["CH-4113"], 1), ("aa", [], 2)])
def test_two_requests_are_never_sent_under_one_key(called, orders, codes, sent):
    def body(agent, ctx):
        for what in orders:
            ctx.call(getattr(agent, called), "each", {"what": what})

    errors = (agent := Agent(body, retry=Retry(2, "none"))).finish().to_json()["errors"]
    assert ([error["code"] for error in errors], len(agent.paid)) == (codes, sent)


def test_a_request_that_changes_between_attempts_keeps_its_key():
    (agent := Agent(lambda agent, ctx: ctx.call(agent.charge, "pay", {"what": ctx.attempt}))).crash()
    assert (agent.finish().outcome, len(agent.paid), len(set(agent.paid))) == ("succeeded", 2, 1)


def test_a_retry_makes_a_failed_call_again():
    (agent := Agent(refund_as_told, retry=Retry(2, "none"))).refusals.append(StepError("busy"))
    assert (agent.finish().outcome, len(agent.asked), agent.paid) == ("succeeded", 2, ["refund"])


@pytest.mark.parametrize(("pays", "outcome", "asks"), [(False, "succeeded", 2), (True, "failed", 1)])
def test_a_changed_request_is_made_anew_unless_the_step_has_had_an_effect(pays, outcome, asks):
    def body(agent, ctx):
        answer = agent.ask(ctx, prompt=f"attempt {ctx.attempt}")
        if pays:
            ctx.call(agent.pay, f"tool-{answer}", {"what": "refund"})

    (agent := Agent(body)).crash()
    assert (agent.finish().outcome, len(agent.asked), len(agent.paid)) == (outcome, asks, pays)


def test_a_call_that_was_lost_with_its_worker_is_made_again():
    (slot := (agent := Agent(refund_as_told)).slot()).claim()
    slot.perform(dies_when=lambda: bool(agent.asked))
    agent.bury(slot.name)
    assert (agent.finish().outcome, len(agent.asked), agent.paid) == ("succeeded", 2, ["refund"])


def pay_twice_and_be_cancelled(compensate):
    def body(agent, ctx):
        ctx.call(agent.pay, "first", {"what": "deposit"})
        if ctx.attempt == 1:
            agent.run.cancel(compensate=compensate)
        ctx.call(agent.pay, "second", {"what": "balance"})

    return Agent(body, undone=True)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_step_with_a_committed_call_is_left_to_finish_and_is_undone(crashes):
    agent = pay_twice_and_be_cancelled(compensate=True)
    if crashes:
        agent.crash()
    status = agent.finish()
    assert (status.outcome, status.nodes["agent"], agent.paid) == ("cancelled", "COMPENSATED", [])


def test_a_cancellation_that_undoes_nothing_stops_a_step_between_its_calls():
    status = (agent := pay_twice_and_be_cancelled(compensate=False)).finish()
    assert (status.outcome, agent.paid) == ("cancelled", ["deposit"])
    assert status.cancellation.committed == ["agent:call/first"]


def card_or_cheque(agent, ctx):
    for _ in range(2):
        try:
            return ctx.call(agent.card, "card", {})
        except StepError:
            pass
    return ctx.call(agent.pay, "cheque", {"what": "cheque"})


def test_a_call_that_another_effect_stood_in_for_is_not_made_again():
    bodies = count()

    def body(agent, ctx):
        card_or_cheque(agent, ctx)
        if next(bodies) < 5:
            raise StepError("a later failure")

    agent = Agent(body, retry=Retry(2, "none"))
    agent.refusals += [StepError("declined")] * 2
    for _ in range(2):
        assert (agent.finish().outcome, agent.paid) == ("failed", ["cheque"])
        agent.run = agent.run.resume()
    assert (agent.finish().outcome, agent.paid) == ("succeeded", ["cheque"])
    assert agent.run.verify().problems == []


def test_calls_that_all_failed_are_all_made_again():
    def body(agent, ctx):
        errors = []
        for name in "ab":
            try:
                ctx.call(agent.card, name, {})
            except StepError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    agent = Agent(body, retry=Retry(2, "none"))
    agent.refusals += [StepError("busy")] * 2
    assert (agent.finish().outcome, agent.paid) == ("succeeded", ["card", "card"])


@pytest.mark.parametrize(("is_own_error", "outcome"), [(False, "failed"), (True, "succeeded")])
def test_a_call_s_error_is_no_proof_that_its_caller_did_nothing(is_own_error, outcome):
    def body(agent, ctx):
        try:
            agent.ask(ctx)
        except StepError as error:
            raise (StepError("I did nothing") if is_own_error else error) from None

    agent = Agent(body, idempotent=False, safe_retry=Retry(2, "none"))
    agent.refusals.append(StepError("busy"))
    assert agent.finish().outcome == outcome


def test_a_step_whose_calls_spend_the_budget_goes_on_from_them_once_it_is_raised():
    def body(agent, ctx):
        for number in range(5):
            try:
                ctx.call(agent.card, f"card-{number}", {})
            except StepError:
                ctx.call(agent.pay, f"cheque-{number}", {"what": "cheque"})

    agent = Agent(body)
    agent.run.set_budget(2)
    assert (agent.finish().outcome, agent.paid) == ("paused", ["card"] * 2)
    agent.run.set_budget(100)
    status = agent.finish()
    assert (status.outcome, agent.paid, status.spent, status.errors) == (
        "succeeded",
        ["card"] * 5,
        {"cost": 5},
        [],
    )
    assert agent.run.verify().problems == []


@pytest.mark.parametrize(
    ("orders", "outcome", "paid"),
    [
        (("abc", "cab"), "succeeded", "abc"),
        (("aab", "baad"), "succeeded", "aabd"),
        (("a", "ba"), "failed", "a"),
    ],
)
@pytest.mark.parametrize("resumes", [False, True])
def test_calls_with_no_name_are_known_by_their_requests_in_any_order(orders, outcome, paid, resumes):
    left = list(orders)

    def body(agent, ctx):
        refusals = []
        for what in left.pop(0):
            try:
                ctx.call(agent.pay, what)
            except StepError as error:
                refusals.append(error)
        if left or refusals:
            raise (refusals or [TimeoutError])[0]

    agent = Agent(body, retry=1 if resumes else 2)
    if resumes:
        assert agent.finish().outcome == "failed"
        agent.run = agent.run.resume()
    assert (agent.finish().outcome, "".join(agent.paid)) == (outcome, paid)
