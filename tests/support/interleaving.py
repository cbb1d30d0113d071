"""Several slots on one ledger, taking turns at random, also between one another's reads and writes."""

import random

from chordal import Client, Refused
from chordal.engine.assignment import Assignment, Turn
from chordal.engine.engine import Engine
from chordal.engine.recovery import recover_assignment
from chordal.rules import actions
from chordal.rules.operations.endings import fail_attempt
from chordal.testing.simulation import Ok
from chordal.testing.simulation.stubs import AnyStep, report_of
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.lifecycle import ENDED
from chordal_shared.model.offers import DeferredTask

MOST_MOVES = 20_000


class MeddledLedger(Ledger):
    def __init__(self, crowd, link):
        self.crowd = crowd
        super().__init__(link, crowd.settings, lambda: crowd.now)

    def apply(self, write, **options):
        self.crowd.meddle()
        return super().apply(write, **options)

    def fields(self, key, names):
        self.crowd.meddle()
        return super().fields(key, names)


class Crowd:
    """`answer(operation, attempt, inputs)` stands for steps and people. It is its own messenger."""

    def __init__(self, seed, link, settings, answer, slots=3):
        self.rng, self.link, self.settings, self.answer = random.Random(seed), link, settings, answer
        self.now, self.busy, self.playing = 1e9, set(), False
        self.messages, self.bodies, self.calls, self.extras = [], {}, [], []
        self.riders = set()
        self.assignments = [
            Assignment(self._engine(f"slot{i}"), f"w:{i}", AnyStep(), ("default",)) for i in range(slots)
        ]
        self.reports = {assignment.slot: [] for assignment in self.assignments}
        self.sweeper = self._engine("sweeper")
        self.client = Client(settings=settings, by="tester")
        self.client.engine = self._engine("client")

    def _engine(self, name):
        return Engine(MeddledLedger(self, self.link), self, name)

    def send(self, offers, wakes, about):
        self.messages += [(offer.id, offer.line, False) for offer in offers]
        self.messages += [(wake, line, True) for line, wake in wakes]
        self.bodies.update({offer.chord.id: offer.chord for offer in offers if offer.chord})

    def play(self, run):
        """Until nothing can move."""
        self.run, self.playing = run, True
        for _ in range(MOST_MOVES):
            if not self._move() and not self._skip_to_next_timer():
                self.playing = False
                return
        raise AssertionError("the run goes on for ever")

    def meddle(self):
        if self.playing and 0 < len(self.busy) < 3 and self.rng.random() < 0.25:
            self._move()

    def lose_a_slot(self):
        idle = [assignment for assignment in self.assignments if assignment.slot not in self.busy]
        lost = self.rng.choice(idle) if idle else None
        if lost and not any(claim.call.contract.guarded for claim, _ in self.reports[lost.slot]):
            self.assignments[self.assignments.index(lost)] = Assignment(
                self._engine("new"), lost.slot + "+", AnyStep()
            )
            self.reports[lost.slot + "+"] = []
            recover_assignment(self.client.engine, lost.slot, only_if_lapsed=False)

    def _move(self):
        moves = [
            (assignment.slot, self._work, assignment)
            for assignment in self.assignments
            if self._has_work(assignment)
        ]
        if self.rng.random() < 0.15:
            self.now += self.rng.choice([0.1, 1.0, 2.5])
        if due := self.link.call("ZRANGEBYSCORE", self.sweeper.ledger.keys.timers, "-inf", self.now * 1000):
            moves.append(("sweeper", self._sweep, due))
        if asked := self.link.call("ZRANGE", self.sweeper.ledger.keys.index("inbox"), 0, -1):
            moves.append(("client", self._decide, self.rng.choice(asked).partition("\n")[2]))
        if self.extras and (not moves or self.rng.random() < 0.1):
            moves = [("client", self._do_extra, None)]
        moves = [move for move in moves if move[0] not in self.busy]
        if moves:
            actor, move, subject = self.rng.choice(moves)
            self.busy.add(actor)
            move(subject)
            self.busy.remove(actor)
        return bool(moves)

    def _has_work(self, assignment):
        return assignment.has_work or self.reports[assignment.slot] or self.messages or self.bodies

    def _work(self, assignment):
        rng = self.rng
        reports, self.reports[assignment.slot] = self.reports[assignment.slot], []
        if reports or assignment.has_work:
            turn = Turn(keep=rng.random() < 0.6, give_back=bool(reports) and rng.random() < 0.15)
            self._perform(assignment, assignment.turn(reports, turn))
        elif self.messages and (not self.bodies or rng.random() < 0.9):
            message, line, pooled = self.messages.pop(rng.randrange(len(self.messages)))
            (assignment.take_pooled(line, message) if pooled else assignment.take(message, line))
        else:
            chord = self.bodies.pop(rng.choice(list(self.bodies)))
            assignment.take_join(self.run.id, chord.chore, chord.join, chord.line)

    def _perform(self, assignment, claims):
        for position, claim in enumerate(claims):
            at, call = claim.at, claim.call
            self.calls.append(call)
            if claim.batched:
                self.riders.add(at.id)
            answer = Ok({}) if at.node.type == "human" else self.answer(at.id, call.attempt, call.inputs)
            report = report_of(answer, at, {})
            self.reports[assignment.slot].append((claim, report))
            assignment.engine.durations.observe(at.node, 1.0 if at.node.type == "inference" else 1e-4)
            if report.ending != "returned":
                rest = reversed(claims[position + 1 :])
                assignment.tickets.extendleft((claim.at.id, claim.call.fence - 1) for claim in rest)
                return

    def _sweep(self, due):
        chores = [DeferredTask.parse(entry) for entry in self.rng.sample(due, self.rng.randint(1, len(due)))]
        try_once = self.rng.random() < 0.5
        # With no time at all, what follows is left in the ledger for a later pass.
        self.sweeper.pursue(self.sweeper._do(chores), seconds=0 if try_once else None)

    def _decide(self, operation):
        def rule(tx):
            at, op = tx.place(operation), tx.read(operation)
            if op.waiting == "person":
                inputs = {name: tx.value(value) for name, value in (op.received or {}).items()}
                answer = self.answer(operation, op.attempt, inputs)
                if failure := report_of(answer, at, {}).failure:
                    fail_attempt(tx, at, tx.edit(operation), failure)
                else:
                    actions.decide(tx, operation, answer.outputs, "tester", None)

        self.client.engine.act(self.run.id, rule, seconds=self.rng.choice([0, 60]))

    def _do_extra(self, _):
        try:
            self.extras.pop(0)()
        except Refused as refusal:
            assert refusal.code == "CH-1020" or "already stopping" in refusal.message

    def _skip_to_next_timer(self):
        first = self.link.call("ZRANGE", self.sweeper.ledger.keys.timers, 0, 0, "WITHSCORES")
        if first:
            self.now = max(self.now, float(first[1]) / 1000 + 0.001)
            chore = DeferredTask.parse(first[0])
            stands_in_for_a_chord = chore.name in ("judge", "tend")
            assert stands_in_for_a_chord or chore.is_follow_up or self.run.summary().outcome not in ENDED, (
                chore
            )
        return bool(first)
