"""A slot whose writes a test makes one at a time, with no executor."""

from chordal.engine.assignment import Turn
from chordal.engine.holdings import Holdings
from chordal.engine.questions import AboutToCommit, OpenCall


class SlotByHand:
    """It holds one assignment. `running` is for the test to keep its claims in."""

    def __init__(self, engine, catalog):
        self.engine, self.slot, self.running = engine, engine.actor, []
        self._holdings = Holdings(engine, catalog, lambda: 0.0)

    @property
    def has_work(self):
        return bool(self._holdings.due)

    @property
    def follow_ups(self):
        return self._assignment.follow_ups

    def take(self, message):
        if taken := self._holdings.take(message):
            (self._assignment,) = taken
        return bool(taken)

    def commit_and_claim(self, reports=()):
        assignment, holdings = self._assignment, self._holdings
        for claim, report in reports:
            if claim in assignment.claims:
                del assignment.claims[claim]
                assignment.reports.append((claim, report))
                if claim.ref.scope.kind != "call":
                    holdings.capacity.remove(claim)
        self._write()
        claimed, holdings.claimed = holdings.claimed, []
        return [claim for _, claim in claimed]

    def open_call(self, chain, request):
        return self._ask(OpenCall(chain, request))

    def about_to_commit(self, claim):
        self._ask(AboutToCommit(claim))

    def _ask(self, question):
        self._assignment.questions.append(question)
        self._write()
        if isinstance(question.answer, Exception):
            raise question.answer
        return question.answer

    def _write(self):
        assignment = self._assignment
        while True:
            self._holdings.due[assignment] = None
            self._holdings.write([assignment], Turn())
            if not (assignment.reports or assignment.questions):
                return
