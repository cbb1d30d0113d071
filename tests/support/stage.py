"""A run on a virtual fleet, whose attempts a test claims and ends by hand."""

from itertools import count

from chordal import Workflow
from chordal.rules import actions
from chordal.rules.attempts.calls import Request
from chordal.rules.attempts.claims import StepTerms
from chordal.testing.virtual import VirtualFleet
from chordal_shared.errors import Failure
from chordal_shared.model.attempt import Contract, Report
from chordal_shared.settings import Settings
from support.by_hand import SlotByHand


class Stage(VirtualFleet):
    """A run whose step `pay` has this contract. Each claim goes to a slot of its own."""

    def __init__(self, contract, flow=None, inputs=None, **node):
        super().__init__(Settings(url="redis://virtual", lease=2.0))
        self._contract, self._slots = contract, count()
        if flow is None:
            flow = Workflow("payment")
            flow.task("pay", node.pop("impl", "pay"), **node)
        self.run = self.submit(self.client.documents.prepare(flow), "run", inputs)

    def terms(self, node):
        return StepTerms(self._contract if node.impl == "pay" else Contract(), None)

    def target(self, call):
        return None

    def claim(self):
        while self.messages or self.skip_to_next_timer():
            slot = f"host:{next(self._slots)}"
            assignment = SlotByHand(self.engine(slot), self)
            if self.messages and assignment.take(self.messages.popleft()):
                assignment.running = assignment.commit_and_claim()
                if assignment.running:
                    return assignment
        return None

    def resolve(self, resolution, operation="pay"):
        options = {"attempt": None, "by": "tester", "reason": "looked"}
        self.client.engine.apply_rule(
            "run", lambda tx: actions.resolve(tx, operation, resolution, {}, **options)
        )

    def restore(self):
        self.ledger.recall(10**6)

    @property
    def outcome(self):
        return self.run.summary().outcome

    @property
    def codes(self):
        return [error["code"] for error in self.run.status().errors]


def end(assignment, ending):
    failure = Failure("CH-4002", "no answer", "transient") if ending in ("raised", "declined") else None
    assignment.commit_and_claim([(assignment.running.pop(), Report(ending, failure=failure))])
    while assignment.follow_ups:
        assignment.commit_and_claim()


def call(assignment):
    return assignment.running[-1].invocation


def open_call(assignment):
    assignment.running.append(assignment.open_call(assignment.running, Request("payment", "pay", {}, {})))


def given_up(stage):
    """Its first attempt, whose slot has gone silent."""
    assignment = stage.claim()
    stage.outwait_leases()
    return assignment
