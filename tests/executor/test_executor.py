"""The executor and its watchdog, given events by hand on a virtual clock."""

import operator

import pytest

from chordal import StepError, Workflow
from chordal.engine.executor import Executor, State
from chordal.engine.questions import AboutToCommit, CallEnded, OpenCall
from chordal.engine.watchdog import Watchdog
from chordal.rules.attempts.calls import Request
from chordal.rules.attempts.claims import StepTerms
from chordal.testing.virtual import VirtualFleet
from chordal_shared.errors import Unavailable
from chordal_shared.model.attempt import Contract, Report
from chordal_shared.settings import Settings

RETURNED = Report("returned")
PAYMENT = Request("payment", "pay", {}, {})


class OneSlot(VirtualFleet):
    """Every step is measured to be quick, and only `pay` has an effect."""

    def __init__(self, flow):
        super().__init__(Settings(url="redis://virtual"))
        self.executor = Executor(self.engine("host:1"), self, lambda: self.now)
        self.watchdog = Watchdog(self.executor, operator.call)
        self.run = self.submit(self.client.documents.prepare(flow), "run")
        self.executor.message_received(self.messages.popleft())

    def engine(self, actor):
        engine = super().engine(actor)
        engine.durations.seconds = lambda node: 1e-4
        return engine

    def terms(self, node):
        return StepTerms(Contract(idempotent=node.impl != "pay"), None)

    def target(self, call):
        return None

    def wait(self, seconds):
        self.now += seconds
        self.watchdog.time_passed()

    def ask(self, attempt, question):
        self.executor.asked(attempt, question)
        self.executor.carry_on()
        if isinstance(question.answer, Exception):
            raise question.answer
        return question.answer

    def finish(self):
        """Returns the operations that it ran before its Celery task ended."""
        ran = []
        while self.executor.state is not State.IDLE:
            if step := self.executor.advance():
                ran.append(step.claim.ref.id)
                self.executor.attempt_ended(step, RETURNED)
        return ran


def steps(names, *, chained=False, **options):
    flow, last = Workflow("steps"), []
    for name in names.split():
        last = [flow.task(name, name, after=last if chained else [], **options)]
    return flow


def test_a_chain_of_quick_steps_stays_on_its_slot():
    slot = OneSlot(steps("a b c", chained=True))
    assert (slot.finish(), slot.run.summary().outcome) == (["a", "b", "c"], "succeeded")


def test_a_draining_slot_commits_its_step_and_offers_the_next():
    slot = OneSlot(steps("a b c", chained=True))
    slot.executor.draining = True
    assert (slot.finish(), slot.run.summary().progress.ready) == (["a"], 1)


def test_a_slow_step_gives_back_the_rest_of_its_batch_while_it_runs():
    slot = OneSlot(steps("a b c d"))
    slot.executor.attempt_ended(slot.executor.advance(), RETURNED)
    slot.executor.advance()
    slot.wait(0.03)
    assert len(slot.executor.unstarted) == 2
    slot.wait(0.03)
    progress = slot.run.summary().progress
    assert (progress.total, progress.running, progress.ready) == (4, 1, 2)
    assert not slot.executor.unstarted and slot.messages


def test_a_step_is_overdue_after_its_timeout_but_not_while_its_call_has_an_effect():
    slot = OneSlot(steps("a", timeout=1))
    step = slot.executor.advance()
    assert slot.watchdog.overdue() == []
    call = slot.ask(step, OpenCall(step.chain, PAYMENT))
    slot.now += 1.5
    assert (call.step, slot.watchdog.overdue()) == (step, [])
    slot.executor.call_ended(call, RETURNED, CallEnded())
    assert slot.watchdog.overdue() == [step]


def test_a_cancellation_reaches_the_running_step():
    slot = OneSlot(steps("pay"))
    step = slot.executor.advance()
    slot.wait(0.2)
    assert not step.cancelled
    slot.run.cancel()
    slot.wait(0.2)
    assert step.cancelled and slot.watchdog.overdue() == []


@pytest.mark.parametrize(("name", "interrupted"), [("a", True), ("pay", False)])
def test_a_step_that_lost_its_lease_is_interrupted_unless_it_has_an_effect(name, interrupted):
    slot = OneSlot(steps(name))
    step = slot.executor.advance()
    slot.outwait_leases()
    slot.wait(0.1)
    slot.wait(0.1)
    assert slot.watchdog.overdue() == [step] * interrupted


def test_an_attempt_that_has_ended_cannot_act_in_the_name_of_the_next():
    slot = OneSlot(steps("a b", chained=True))
    slot.executor.attempt_ended(first := slot.executor.advance(), RETURNED)
    second = slot.executor.advance()
    with pytest.raises(StepError, match="already ended"):
        slot.ask(first, OpenCall(first.chain, PAYMENT))
    with pytest.raises(StepError, match="already ended"):
        slot.ask(first, AboutToCommit(first.claim))
    assert list(second.assignment.claims) == [second.claim]


def test_a_report_outlasts_a_write_that_has_to_wait(monkeypatch):
    def unavailable(changes):
        return [Unavailable("the store is away")] * len(changes)

    slot = OneSlot(steps("a b", chained=True))
    slot.executor.attempt_ended(slot.executor.advance(), RETURNED)
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(slot.executor.engine, "transact_many", unavailable)
        slot.executor.advance()
    assert (slot.finish(), slot.run.summary().outcome) == (["b"], "succeeded")
