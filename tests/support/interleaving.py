"""Several executors on one ledger, taking turns at random, also between one another's reads and writes."""

import operator
import random

from chordal import Client, Refused
from chordal.engine.assignment import Join, TaskMessage
from chordal.engine.engine import Engine
from chordal.engine.executor import Executor, RunningAttempt, State
from chordal.engine.recovery import recover_assignment
from chordal.engine.watchdog import Watchdog
from chordal.rules import actions
from chordal.rules.operations.endings import fail_attempt
from chordal.testing.simulation import Ok
from chordal.testing.simulation.stubs import OpenCatalog, report_of
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.model.deferred import DeferredEntry, task_from
from chordal_shared.model.lifecycle import ENDED

MOST_MOVES = 20_000


def body_of(run, chord):
    return TaskMessage(chord.id, chord.queue_lane, run=run.id, join=task_from(chord.task_name, [chord.join]))


class MeddledLedger(Ledger):
    def __init__(self, crowd, link):
        self.crowd = crowd
        super().__init__(link, crowd.settings, lambda: crowd.now)

    def apply_many(self, writes):
        self.crowd.meddle()
        return super().apply_many(writes)

    def fields(self, key, names, **options):
        self.crowd.meddle()
        return super().fields(key, names, **options)


class Crowd:
    """`answer(operation, attempt, inputs)` stands for steps and people. It is its own messenger."""

    def __init__(self, seed, link, settings, answer, slots=3):
        self.rng, self.link, self.settings, self.answer = random.Random(seed), link, settings, answer
        self.now, self.busy, self.playing = 1e9, set(), False
        self.messages, self.bodies, self.calls, self.extras = [], {}, [], []
        self.batched = set()
        self.executors = [self._executor(f"w:{number}") for number in range(slots)]
        self.sweeper = self._engine("sweeper")
        self.client = Client(settings=settings, by="tester")
        self.client.engine = self._engine("client")

    def _engine(self, name):
        return Engine(MeddledLedger(self, self.link), self, name)

    def _executor(self, slot):
        return Executor(self._engine(slot), OpenCatalog(), lambda: self.now)

    def send(self, offers, wakes, about):
        self.messages += [TaskMessage(offer.id, offer.queue_lane) for offer in offers]
        self.messages += [TaskMessage(wake, line, pooled=True) for line, wake in wakes]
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
        idle = [executor for executor in self.executors if executor.engine.actor not in self.busy]
        lost = self.rng.choice(idle) if idle else None
        reports = [claim for each in lost.holdings.due for claim, _ in each.reports] if lost else []
        if lost and not any(claim.invocation.contract.guarded for claim in reports):
            self.executors[self.executors.index(lost)] = self._executor(lost.engine.actor + "+")
            recover_assignment(self.client.engine, lost.engine.actor, only_if_lapsed=False)

    def _move(self):
        moves = [
            (executor.engine.actor, self._work, executor)
            for executor in self.executors
            if executor.state is not State.IDLE or self.messages or self.bodies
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

    def _work(self, executor):
        rng = self.rng
        if executor.state is not State.IDLE:
            self._advance(executor)
            while executor.state is State.STARTING:
                self._advance(executor)
        elif self.messages and (not self.bodies or rng.random() < 0.9):
            executor.message_received(self.messages.pop(rng.randrange(len(self.messages))))
        else:
            executor.message_received(body_of(self.run, self.bodies.pop(rng.choice(list(self.bodies)))))

    def _advance(self, executor):
        if not isinstance(step := executor.advance(), RunningAttempt):
            return
        at, call = step.claim.ref, step.claim.invocation
        self.calls.append(call)
        if step.claim.batched:
            self.batched.add(at.id)
        if self.rng.random() < 0.1:
            self.now += 0.06
            Watchdog(executor, operator.call).time_passed()
        answer = Ok({}) if at.node.type == "human" else self.answer(at.id, call.attempt, call.inputs)
        executor.attempt_ended(step, report_of(answer, at, {}))
        executor.engine.durations.observe(at.node, 1.0 if at.node.type == "inference" else 1e-4)

    def _sweep(self, due):
        entries = [
            DeferredEntry.parse(entry) for entry in self.rng.sample(due, self.rng.randint(1, len(due)))
        ]
        try_once = self.rng.random() < 0.5
        # With no time at all, what follows is left in the ledger for a later pass.
        self.sweeper.run_deferred(self.sweeper._do(entries), seconds=0 if try_once else None)

    def _decide(self, operation):
        def rule(tx):
            at, op = tx.locate(operation), tx.read(operation)
            if op.waiting == "person":
                inputs = {name: tx.value(value) for name, value in (op.received or {}).items()}
                answer = self.answer(operation, op.attempt, inputs)
                if failure := report_of(answer, at, {}).failure:
                    fail_attempt(tx, at, tx.edit(operation), failure)
                else:
                    actions.decide(tx, operation, answer.outputs, "tester", None)

        self.client.engine.apply_rule(self.run.id, rule, seconds=self.rng.choice([0, 60]))

    def _do_extra(self, _):
        try:
            self.extras.pop(0)()
        except Refused as refusal:
            assert refusal.code == "CH-1020" or "already stopping" in refusal.message

    def _skip_to_next_timer(self):
        first = self.link.call("ZRANGE", self.sweeper.ledger.keys.timers, 0, 0, "WITHSCORES")
        if first:
            self.now = max(self.now, float(first[1]) / 1000 + 0.001)
            entry = DeferredEntry.parse(first[0])
            may_outlast_the_run = isinstance(entry.task, Join) or entry.is_follow_up
            assert may_outlast_the_run or self.run.summary().outcome not in ENDED, entry
        return bool(first)
