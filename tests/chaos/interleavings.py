"""Seeded interleavings of claim, commit, expiry, probe and resolve, on the real ledger with a virtual clock.

`make interleavings` runs 100,000. `ARGS="--first SEED --count 1"` runs one again.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from unittest.mock import patch
from uuid import UUID

import redis

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from chaos.remote import SETTLE, WINDOW, Remote
from chordal import Refused, StepError, Workflow
from chordal.engine.documents import Documents
from chordal.engine.durations import StepDurations
from chordal.engine.executor import Executor, RunningAttempt, State, WaitForOffer
from chordal.engine.questions import CallEnded, OpenCall
from chordal.engine.watchdog import Watchdog
from chordal.maintenance.sweeper import Sweeper
from chordal.rules import actions
from chordal.rules.attempts.calls import Request
from chordal.rules.attempts.claims import StepTerms
from chordal.rules.effects import reconciliation
from chordal.testing.virtual import VirtualFleet
from chordal_shared.errors import Failure
from chordal_shared.ledger.connection import Connection
from chordal_shared.ledger.offers import decode_offer
from chordal_shared.ledger.slots import declare_gone
from chordal_shared.model.attempt import Contract, Report
from chordal_shared.model.lifecycle import ENDED, SUCCEEDED
from chordal_shared.model.requests import Traits
from chordal_shared.settings import Settings
from support.servers import RedisServer

SETTINGS = Settings(url="redis://virtual", lease=2.0, async_slots=3)
RUN = "run"
PROBED = {"probe": True, "patience": 5.0}
CONTRACTS = {
    "settle": Contract(False, settle=SETTLE, **PROBED),
    "fences": Contract(False, fences=True, **PROBED),
    "no probe": Contract(False),
    "window": Contract(False, WINDOW),
    "window and settle": Contract(False, WINDOW, settle=SETTLE, **PROBED),
    "idempotent with settle": Contract(True, settle=SETTLE, **PROBED),
    "idempotent in a window": Contract(True, WINDOW, settle=SETTLE, **PROBED),
}
SHAPES = ("one", "one", "timeout", "two", "call", "batch", "many", "many", "gather")
ENDINGS = ("returned", "declined", "raised", "interrupted")
BOOM = Failure("CH-4002", "no answer", "transient")


@cache
def prepared(shape, idempotent):
    flow = Workflow("payments")
    options = {"timeout": 3} if shape == "timeout" else {}
    if idempotent or shape in ("call", "gather"):
        options["retry"] = 2
    impl = {"call": "caller", "gather": "gatherer"}.get(shape, "pay")
    names = {"two": "ab", "gather": "ab", "many": "abcde"}.get(shape, "a")
    payments = [flow.task(name, impl, **options) for name in names]
    if shape in ("two", "many"):
        flow.task("join", "plain", after=payments)
    if shape == "batch":
        for name in "xyz":
            flow.task(name, "plain")
    return Documents(SETTINGS).prepare(flow)


class RacingLink(Connection):
    """Lets others act between a rule's reads and its write, and sometimes loses the write's reply."""

    story = None

    def run(self, script, keys, *args, **options):
        story = self.story
        if story and story.faulty:
            while story.dice.random() < 0.25:
                story.move()
            if story.dice.random() < 0.05:
                super().run(script, keys, *args, **options)
        return super().run(script, keys, *args, **options)


class FixedDurations(StepDurations):
    def __init__(self, seconds):
        self._seconds = seconds

    def seconds(self, node):
        return self._seconds

    def share(self, write):
        pass


class Slot:
    """Drives the real executor and watchdog. Its threads yield wherever a slot could freeze or die."""

    def __init__(self, story):
        self.story, self.name = story, f"host:{next(story.serial)}"
        self.executor = Executor(story.engine(self.name), story, lambda: story.fleet.now, ("default",))
        self.watchdog = Watchdog(self.executor, self._send)
        self.threads = [self._live()]
        self._committer = self._commit()
        # A witness sees every living slot.
        story.link.call("SET", story.keys.alive(self.name), 1)

    @property
    def idle(self):
        return not self.executor.is_busy

    def move(self):
        """Lets one of its threads, or of its overlapping steps, go on a little."""
        executor = self.executor
        has_news = executor.overlapping or executor.calls.any_wait or executor.state is State.OVERLAPPING
        is_needed = has_news or (executor.holdings.due and executor.state in (State.IDLE, State.RUNNING))
        thread = self.story.dice.choice([*self.threads, *[self._committer] * bool(is_needed)])
        if next(thread, self) is self:
            self.threads.remove(thread)

    def _send(self, event, *args, **options):
        before = self.executor.state
        result = event(*args, **options)
        self.threads += map(self._perform_step, self.executor.launched)
        self.executor.launched.clear()
        self._check_capacity()
        self.story.transitions[f"{before.name} {event.__name__} -> {self.executor.state.name}"] += 1
        return result

    def _check_capacity(self):
        executor = self.executor
        steps = [*executor.overlapping, *filter(None, [executor.blocking])]
        assert len(executor.overlapping) == executor.capacity.overlapping <= SETTINGS.async_slots
        attempts = [*steps, *(call for step in steps for call in step.open_calls)]
        guarantees = [attempt.claim.invocation.contract.guarantee for attempt in attempts]
        assert guarantees.count("at-most-once") <= 1, "a process has two at-most-once intents open"
        self.story.transitions[f"{len(steps)} steps in a process"] += 1

    def _live(self):
        story, executor = self.story, self.executor
        while True:
            while not (message := story.next_message()):
                yield
            self._send(executor.message_received, message)
            while executor.state is not State.IDLE:
                yield
                match self._send(executor.advance):
                    case RunningAttempt() as step:
                        yield from self._perform_step(step)
                    case WaitForOffer(queue):
                        yield
                        story.link.call("LPOP", story.keys.wake_up(queue))
                        story.link.call("DEL", story.keys.idle_waiter(queue))  # It would have expired.
                        self._send(executor.wait, 0)

    def _commit(self):
        while True:
            self._send(self.executor.carry_on)
            yield

    def _perform_step(self, step):
        report = yield from self._perform(step)
        self._send(self.executor.attempt_ended, step, report)

    def _perform(self, attempt):
        call = attempt.claim.invocation
        yield
        if call.probing:
            return self._probe(call)
        if call.node.impl == "caller":
            return (yield from self._call_through(attempt, ["pay"]))
        if call.node.impl == "gatherer":
            return (yield from self._call_through(attempt, ["pay", "again", "pay"]))
        return self._pay(attempt) if call.node.impl == "pay" else Report("returned")

    def _call_through(self, caller, names):
        """Makes the calls at once, and ends as the worst of them does."""
        calls, reports = [self._call(caller, name) for name in names], []
        while calls:
            try:
                yield next(call := self.story.dice.choice(calls))
            except StopIteration as end:
                calls.remove(call)
                reports.append(end.value)
        return max(reports, key=lambda report: ENDINGS.index(report.ending))

    def _call(self, caller, name):
        request = OpenCall(caller.chain, Request(name, "pay", {}, {}))
        answer = yield from self._ask(self.executor.asked, caller, request)
        if isinstance(answer, Exception):
            return Report("declined" if isinstance(answer, StepError) else "raised", failure=BOOM)
        if not isinstance(answer, RunningAttempt):
            return Report("returned")
        report = yield from self._perform(answer)
        yield
        yield from self._ask(self.executor.call_ended, answer, report, CallEnded())
        return Report("returned") if report.ending == "unusable" else report

    def _ask(self, event, *arguments):
        self._send(event, *arguments)
        if not self.story.overlaps:
            self._send(self.executor.carry_on)
        while not arguments[-1].is_answered:
            yield
        return arguments[-1].answer

    def _pay(self, attempt):
        story, call = self.story, attempt.claim.invocation
        fate = story.fate(returned=4, late=3, dropped=2, declined=1, unusable=1)
        # A window promises nothing to a request that is held up for most of it.
        is_held_up = call.contract.dedup_window and story.fleet.now > attempt.started + WINDOW / 4
        if fate == "declined" or is_held_up:
            return Report("declined", failure=BOOM)
        if fate == "late":
            story.remote.send_late(call.operation, call.fence, story.dice.uniform(0, SETTLE))
        if fate in ("late", "dropped"):
            return Report("interrupted" if self.watchdog.overdue() else "raised", failure=BOOM)
        if not story.remote.land(call.operation, call.fence):
            return Report("declined", failure=BOOM)
        return Report(fate, failure=BOOM if fate == "unusable" else None)

    def _probe(self, call):
        if self.story.fate(answers=6, fails=1) == "fails":
            return Report("indeterminate")
        if call.contract.fences:
            self.story.remote.bar(call.operation, call.fence)
        return Report("committed" if self.story.remote.count(call.operation) else "absent")


class Story:
    """One seed's run. It is also the slots' catalog."""

    def __init__(self, link, seed):
        self.link, self.dice, self.serial, self.faulty = link, random.Random(seed), count(), False
        link.story, self.transitions = self, Counter()
        link.call("FLUSHDB")
        self.kind, self.shape = self.dice.choice(list(CONTRACTS)), self.dice.choice(SHAPES)
        self.contract, self._durations = CONTRACTS[self.kind], FixedDurations(self.dice.choice([1e-4, None]))
        self.overlaps = self.dice.random() < 0.5
        self.fleet = VirtualFleet(SETTINGS, link)
        self.keys = self.fleet.ledger.keys
        self.remote = Remote(lambda: self.fleet.now, self.contract.dedup_window)
        self.slots = [Slot(self) for _ in range(3)]
        self.sweepers = [self.fleet.sweeper, Sweeper(self.engine("other sweeper"))]
        self.people = [self.fleet.client.engine, self.engine("other person")]
        for engine in (self.fleet.client.engine, self.fleet.sweeper.engine):
            self._inform(engine)
        self.dead, self.acting, self.given_up = [], [], set()
        self.run = self.fleet.submit(prepared(self.shape, self.contract.idempotent), RUN)

    def engine(self, actor):
        return self._inform(self.fleet.engine(actor))

    def _inform(self, engine):
        engine.durations = self._durations
        engine.traits.of = self._traits
        return engine

    def _traits(self, node):
        terms = self.terms(node)
        return Traits(overlaps=terms.overlaps and terms.contract.guarantee != "at-most-once")

    def terms(self, node):
        overlaps = self.overlaps and node.impl != "plain"
        return StepTerms(self.contract if node.impl == "pay" else Contract(), None, overlaps, overlaps)

    def target(self, call):
        return None

    def fate(self, **weights):
        return (
            self.dice.choices(list(weights), list(weights.values()))[0]
            if self.faulty
            else next(iter(weights))
        )

    def next_message(self):
        messages = self.fleet.messages
        if not messages:
            return None
        messages.rotate(self.dice.randrange(len(messages)))
        fate = self.fate(delivered=10, doubled=2, dropped=1)
        message = messages[0] if fate == "doubled" else messages.popleft()
        return None if fate == "dropped" else message

    def play(self):
        self.faulty = True
        for _ in range(self.dice.randrange(10, 60)):
            self.move()
        self.faulty = False
        self._calm_down()
        return self._check()

    def move(self):
        self.fleet.now += 0.002
        move = self.fate(
            step=30, watch=4, wait=4, sweep=4, expire=2, kill=1.5, witness=2, resolve=2, cancel=0.15
        )
        cast = {
            "sweep": self.sweepers,
            "expire": self.sweepers,
            "resolve": self.people,
            "cancel": self.people,
        }
        free = [actor for actor in cast.get(move, self.slots) if actor not in self.acting]
        busy = [slot for slot in free if move in ("step", "watch", "kill") and not slot.idle]
        if free:
            self.acting.append(self.dice.choice(free + busy))
            getattr(self, "_" + move)(self.acting[-1])
            self.acting.pop()

    def _step(self, slot):
        for _ in range(self.dice.randint(1, 4) if self.overlaps else 1):
            slot.move()

    def _watch(self, slot):
        self.fleet.now += self.dice.choice([0.03, 0.15])
        slot.watchdog.time_passed()

    def _wait(self, _):
        self.fleet.now += self.dice.choice([0.1, 0.3, SETTLE, SETTLE * 3, WINDOW / 3])

    def _sweep(self, sweeper):
        sweeper.fire_timers()
        sweeper.recover_leases(trust_silence=True)

    def _expire(self, sweeper):
        self.fleet.now += SETTINGS.lease
        self._sweep(sweeper)

    def _kill(self, slot):
        self.link.call("DEL", self.keys.alive(slot.name))
        self.dead.append(slot.name)
        self.slots[self.slots.index(slot)] = Slot(self)

    def _witness(self, _):
        dead, self.dead = self.dead, []
        declare_gone(self.engine("witness").ledger, dead) if dead else None

    def _cancel(self, person):
        with suppress(Refused):
            person.apply_rule(RUN, lambda tx: actions.cancel(tx, "person", None, compensate=False))

    def _resolve(self, person):
        for entry in self.link.call("ZRANGE", self.keys.index("effects"), 0, -1):
            gives_up = self.fate(looks=8, gives_up=1) == "gives_up"
            with suppress(Refused):
                person.apply_rule(RUN, partial(self._resolution, entry.partition("\n")[2], gives_up))

    def _resolution(self, operation, gives_up, tx):
        """The person looks at the remote system and tells the truth, but knows nothing of the workers."""
        attempt = tx.read(operation).effect.attempt
        if gives_up:
            self.given_up.add(operation)
        elif not self.remote.count(operation) and self.remote.is_awaiting(operation):
            return
        resolution = "failed" if gives_up else "committed" if self.remote.count(operation) else "absent"
        actions.resolve(tx, operation, resolution, {}, attempt=attempt, by="person", reason="looked")

    def _calm_down(self):
        self._witness(None)
        for _ in range(60):
            self._sweep(self.fleet.sweeper)
            self._send_again()
            while self.fleet.messages or not all(slot.idle for slot in self.slots):
                for slot in self.slots:
                    slot.move()
                self.fleet.now += 0.001
            outcome = self.run.summary().outcome
            if outcome in ENDED:
                return
            self._resolve_what_no_probe_can()
            self.fleet.now += 4.0
        raise AssertionError(f"the run is still {outcome}")

    def _send_again(self):
        offers = [decode_offer(text) for text in self.link.call("HVALS", self.keys.offers)]
        offers.sort(key=lambda offer: offer.tickets)
        wakes = [(offer.queue_lane, "wake") for offer in offers if offer.pooled]
        self.fleet.send([offer for offer in offers if not offer.pooled], wakes, None)

    def _resolve_what_no_probe_can(self):
        for operation, op in self.run.read(lambda view: sorted(view.operations(), key=lambda pair: pair[0])):
            held = reconciliation.is_unsettled(op) and op.effect.held
            if held and (not self.contract.probe or op.effect.status == "committed"):
                self.people[0].apply_rule(RUN, partial(self._resolution, operation, False))

    def _check(self):
        self.fleet.now += SETTLE
        operations = self.run.read(lambda view: dict(view.operations()))
        for operation in {*self.remote.operations, *(name for name, op in operations.items() if op.effect)}:
            op, paid = operations[operation], self.remote.count(operation)
            assert paid <= 1, f"{operation} took effect {paid} times"
            assert op.state != SUCCEEDED or paid, f"{operation} succeeded with no effect"
            excused = operation in self.given_up
            assert op.state == SUCCEEDED or not paid or excused, f"{operation} took effect, but is {op.state}"
        progress = self.run.summary().progress
        assert not (progress.ready or progress.running or progress.waiting or progress.held), progress
        unsettled = self.link.call("ZRANGE", self.keys.index("effects"), 0, -1)
        conflicts = self.link.call("HKEYS", self.keys.conflicts)
        events = self.run.trace()
        assert "CH-4166" not in str(events), "a rule raised an error"
        assert not unsettled and (self.given_up or not conflicts), (unsettled, conflicts)
        assert not self.link.call("ZCARD", self.keys.leases), "a slot still has an assignment"
        ends = Counter(event["operation"] for event in events if event.get("to") in (SUCCEEDED, "FAILED"))
        assert max(ends.values(), default=0) <= 1, f"an operation ended twice: {ends}"
        return events


def what_happened(event):
    name = event.get("event") or event["to"]
    detail = event.get("verdict") or event.get("resolution") or event.get("ending")
    return " ".join(filter(None, (name, detail, event.get("final") and "final")))


def play(link, seed):
    ids = count()  # A pool gives out the offers of one write in the order of their ids.
    with patch("uuid.uuid4", lambda: UUID(int=next(ids) << 96)):
        story = Story(link, seed)
        try:
            return story.play(), story
        except Exception as error:
            story.faulty = False
            error.add_note(f"seed {seed}: {story.kind}, {story.shape}")
            error.add_note("\n".join(map(str, story.run.trace())))
            raise


@patch("chordal_shared.ledger.offers.IDLE_WAIT_SECONDS", 3600)  # Redis would count them on its own clock.
def explore(url, seeds):
    """Returns how often each thing happened, and a digest of each seed's history."""
    link = RacingLink(redis.ConnectionPool.from_url(url, protocol=2, decode_responses=True), url, patience=5)
    seen, histories = Counter(), []
    for seed in seeds:
        events, story = play(link, seed)
        seen += story.transitions
        seen.update(map(what_happened, events))
        history = [(what_happened(event), event.get("operation"), event["worker"]) for event in events]
        histories.append(hashlib.sha256(repr((story.kind, history)).encode()).digest()[:8])
    link.close()
    return seen, histories


def explore_on_own_server(seeds):
    with RedisServer(appendonly="no") as server:
        return explore(server.url, seeds)


def stop_servers_on_sigterm():
    """That is how the pool ends its other processes when one has found a fault."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    seen, histories = Counter(), []
    with multiprocessing.Pool(options.processes, stop_servers_on_sigterm) as pool:
        batches = [seeds[start : start + 2500] for start in range(0, len(seeds), 2500)]
        results = pool.imap(explore_on_own_server, batches)
        try:
            for batch_seen, batch_histories in results:
                seen += batch_seen
                histories += batch_histories
                print(f"{len(histories):,} interleavings hold", flush=True)
        finally:
            pool.close()
    print(f"The invariants held in all {len(histories):,}, with {len(set(histories)):,} distinct histories.")
    print("\n".join(f"{times:>10,}  {what}" for what, times in sorted(seen.items())))


if __name__ == "__main__":
    main()
