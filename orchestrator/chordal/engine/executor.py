"""The loop of a slot, as a state machine: events in, instructions out.

An executor decides what its slot does next, and makes the slot's ledger writes through its `Holdings`. It
calls no step, never sleeps, starts no thread, sends no signal, and reads only the clock that it is given.
All of that is left to whoever drives it. The main thread runs the plain steps, one at a time:

    executor.message_received(message)
    while executor.state is not State.IDLE:
        match executor.advance():
            case RunningAttempt() as attempt:
                executor.attempt_ended(attempt, perform(attempt))
            case WaitForOffer():
                executor.wait(IDLE_WAIT_SECONDS)
            case WaitForSteps():
                wait_until(lambda: executor.state is not State.OVERLAPPING)

Steps that overlap go on in any state. After each event, the driver starts those in `launched`, and wakes
whoever asked the questions in `calls.answered`. It sends `carry_on` whenever such a step has ended or asked
something, and every few milliseconds besides. A *turn* is one round trip, with a write for each assignment
that has anything to commit, answer or claim.

A worker drives it from `chordal_workers.executor.slot`. The crash kit and the seeded interleavings drive the
same class on a virtual clock, and can freeze or kill a slot between any two events.

States
------
IDLE         It is in no Celery task. It claims only what it already holds, and no plain step.
COMMITTING   It has something to write: `advance` makes a turn.
STARTING     It has claims of plain steps that it has not started.
RUNNING      A plain step is running. What overlaps it is committed, but nothing new is claimed.
OVERLAPPING  The main thread has nothing to do, and `carry_on` makes the turns.
EMPTY        It holds nothing. It may go on to the pool that its message was for.
WAITING      It is its queue's idle waiter: the next write to fill the pool wakes it, with no message.

| State       | Event            | Leads to                                      |
|-------------|------------------|-----------------------------------------------|
| IDLE        | message_received | COMMITTING, EMPTY, IDLE                       |
| COMMITTING  | advance          | RUNNING, COMMITTING, OVERLAPPING, EMPTY, IDLE |
| STARTING    | advance          | RUNNING                                       |
| STARTING    | attempt_ended    | COMMITTING                                    |
| RUNNING     | attempt_ended    | STARTING, COMMITTING                          |
| OVERLAPPING | carry_on         | STARTING, COMMITTING, EMPTY, IDLE             |
| EMPTY       | advance          | COMMITTING, EMPTY, WAITING, IDLE              |
| WAITING     | wait             | COMMITTING, IDLE                              |

No other event changes the state. `batch_overran` and `step_checked` are how time reaches it, and
`chordal.engine.watchdog` sends them.

Rules for drivers
-----------------
- Send one event at a time. A driver with several threads holds a lock for each event, never during a step.
- An event that raises `Unavailable` has lost nothing. Send it again.
- Losing the lease is no state. The write that finds it out drops the assignment, and its reports are kept
  as late ones.

Rules for changing it
---------------------
- What belongs to an attempt (its deadline, its cancellation, its caller and its open calls) is in its
  `RunningAttempt`, and every event about an attempt names it.
- What belongs to an offer is in its `Assignment`, and what may be held together is up to `Capacity`.

Two budgets
-----------
A batch has `BATCH_SECONDS`. After that, the steps that it has not started go back for others to claim. A
Celery task has `QUANTUM`, in which it goes on to the steps that it makes ready and to further offers in the
pool. A blocking member of a chord goes on to nothing, as the chord's body is waiting for it.

A task stays open while its steps wait, so that Celery gives messages to idle processes first. If messages
are left in the broker, it ends early to make way for the next, and its steps carry on.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, ParamSpec, Protocol, TypeVar

from chordal.engine.assignment import Assignment, TaskMessage, Turn
from chordal.engine.dispatch.offers import BATCH_SECONDS
from chordal.engine.engine import Engine
from chordal.engine.holdings import Holdings
from chordal.engine.open_calls import OpenCalls
from chordal.engine.questions import OpenCall, Question
from chordal.engine.running import RunningAttempt, time_allowed
from chordal.rules.attempts.claims import Catalog, Claim
from chordal.rules.operations.endings import may_halt
from chordal_shared.ledger.queues import has_messages
from chordal_shared.model.attempt import Report
from chordal_shared.model.offers import OVERLAPPING, QueueLane

__all__ = ["QUANTUM", "Executor", "P", "RunningAttempt", "Send", "State", "T", "WaitForOffer", "WaitForSteps"]

P = ParamSpec("P")
T = TypeVar("T")
QUANTUM = 0.25
_MOST_QUANTA = 4
"""A task takes further quanta while no message waits, but not so many that a drain or Flower has to wait."""
_LOOK_WITH_ROOM, _LOOK_WHEN_FULL = 0.02, 1.0
"""How often a task whose steps all wait looks for messages."""


class State(Enum):
    IDLE = auto()
    COMMITTING = auto()
    STARTING = auto()
    RUNNING = auto()
    OVERLAPPING = auto()
    EMPTY = auto()
    WAITING = auto()


class Send(Protocol):
    """How a driver gives its executor an event, which is one of the executor's methods."""

    def __call__(self, event: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


class WaitForOffer(NamedTuple):
    """An instruction: send `wait`, for the queue's wake-up."""

    queue: str


class WaitForSteps:
    """An instruction: wait until some other event has led to another state."""


@dataclass(slots=True)
class _CeleryTask:
    pool: QueueLane | None = None
    member: Assignment | None = None
    """Its own offer, if that is a member of a chord."""
    until: float = math.inf
    """When its quantum ends. Unless it is for a pool, the first begins once one of its steps has run."""
    quanta: int = 1
    looked_at: float = -math.inf
    """When it last saw that it need not make way for a message."""


class Executor:
    """See the module's docstring. `queues` are those that the slot's worker takes messages from."""

    def __init__(
        self, engine: Engine, catalog: Catalog, clock: Callable[[], float], queues: tuple[str, ...] = ()
    ) -> None:
        self.engine, self.clock = engine, clock
        self.holdings = Holdings(engine, catalog, clock, queues)
        self.capacity = self.holdings.capacity
        self.calls = OpenCalls(self.holdings, clock)
        self.state = State.IDLE
        self.draining = False
        """Set it, at any time, to have the executor take on no further work."""
        self.blocking: RunningAttempt | None = None
        """The plain step or probe that is running."""
        self.overlapping: dict[RunningAttempt, None] = {}
        """The other running steps and probes, as an ordered set. Their calls hang from them."""
        self.timed: dict[RunningAttempt, None] = {}
        """Those of either kind that have a deadline."""
        self.launched: list[RunningAttempt] = []
        self.unstarted: deque[tuple[Assignment, Claim]] = deque()
        self.batch_started = 0.0
        self._task = _CeleryTask()
        self._ended = self._ended_before = 0
        """How many overlapping steps ended since the last turn, and in the time before it."""

    @property
    def is_busy(self) -> bool:
        return self.state is not State.IDLE or bool(self.overlapping or self.holdings.due)

    def message_received(self, message: TaskMessage) -> bool:
        """Begins a Celery task. False if another copy of the message has taken its offer."""
        assert self.state is State.IDLE
        if (taken := self.holdings.take(message)) is None:
            return False
        now = self.clock()
        self._task = task = _CeleryTask(member=next((it for it in taken if it.offer.chord), None))
        if message.pooled:
            task.pool, task.until = message.queue_lane, now + QUANTUM
        # Messages that come in a burst are first left to idle processes.
        if not self.overlapping or (message.pooled and not taken):
            task.looked_at = now
        self.capacity.may_block = True
        self.state = State.COMMITTING if self.holdings.due or self.overlapping else State.EMPTY
        return True

    def advance(self) -> RunningAttempt | WaitForOffer | WaitForSteps | None:
        """Makes at most one turn, and returns the instruction that follows from it, if any does."""
        if self.state is State.COMMITTING:
            self._take_turn()
        elif self.state is State.EMPTY:
            return self._go_on_to_pool()
        if self.state is not State.STARTING:
            return WaitForSteps() if self.state is State.OVERLAPPING else None
        assignment, claim = self.unstarted.popleft()
        assignment.blocking, self.state = claim, State.RUNNING
        self.blocking = self._start(assignment, claim, self.clock())
        return self.blocking

    def carry_on(self) -> bool:
        """Makes the turn that the main thread is not there to make. True if another is due at once."""
        if self.calls.any_wait:
            self.calls.start_waiting()
        if self.state in (State.IDLE, State.OVERLAPPING):
            self._take_turn()
            return self.state in (State.IDLE, State.OVERLAPPING) and bool(self.holdings.ready())
        if self.state is State.RUNNING and (urgent := self.holdings.urgent()):
            self._write(urgent, Turn(may_claim=False))
            return bool(self.holdings.urgent())
        return False

    def attempt_ended(self, step: RunningAttempt, report: Report) -> None:
        """The step's report waits for the next turn."""
        assignment, claim = step.assignment, step.claim
        if step.open_calls:
            self.calls.forget_calls_of(step)
        step.ended = True
        if step.deadline < math.inf:
            del self.timed[step]
        self.capacity.remove(claim)
        del assignment.claims[claim]
        assignment.reports.append((claim, report))
        self.holdings.due[assignment] = None
        if self.draining:
            self._unclaim()
            for each in self.holdings.due:
                each.give_back_at = -math.inf
        if claim.overlaps:
            del self.overlapping[step]
            assignment.is_urgent = True
            self._ended += 1
            if self.state is State.STARTING and not self.unstarted:
                self.state = State.COMMITTING
            return
        self.blocking = assignment.blocking = None
        now = self.clock()
        if self.unstarted and now - self.batch_started > BATCH_SECONDS:
            self._unclaim()
        elif self.unstarted and (report.ending != "returned" or report.charges) and _may_halt(claim, report):
            self._unclaim(assignment.run.id)
        if self.unstarted:
            self.state = State.STARTING
        else:
            self.state, self._task.until = State.COMMITTING, min(self._task.until, now + QUANTUM)

    def asked(self, attempt: RunningAttempt, question: Question) -> None:
        """Takes an attempt's question, which a later turn answers."""
        if isinstance(question, OpenCall):
            self.batch_overran(attempt.step)
        self.calls.ask(attempt, question)

    def call_ended(self, call: RunningAttempt, report: Report, question: Question) -> None:
        """Answers the question once the call's report has been written."""
        self.calls.end(call, report, question)

    def batch_overran(self, step: RunningAttempt) -> None:
        """While a plain step runs on, commits what came before it and offers what was to come after it."""
        if step is self.blocking and (self.unstarted or self.holdings.due or step.claim.batched):
            self.holdings.due[step.assignment] = None
            self.give_back()

    def step_checked(self, step: RunningAttempt, *, has_lease: bool, wanted: bool) -> None:
        """Takes word of whether the slot still holds the step, and whether its run still wants it."""
        now, invocation = self.clock(), step.claim.invocation
        step.checked, step.cancelled = now - step.started, step.cancelled or not wanted
        # A guarded step goes on, since what it reports late may settle its effect.
        if not (has_lease or step.ended) and (invocation.probing or not invocation.contract.guarded):
            step.deadline, self.timed[step] = min(step.deadline, now), None

    def give_back(self) -> None:
        """Commits the reports and offers all that has not started. A failing slot does this last."""
        self._unclaim()
        while due := [each for each in self.holdings.due if each.not_before <= self.clock()]:
            self._write(due, Turn(may_claim=False), give_back=True)

    def wait(self, seconds: float) -> None:
        """Waits in Redis for that long at most, and then asks the pool even if it was not woken.

        A wake-up replaces a message, and may have come late.
        """
        assert self.state is State.WAITING
        self._take_pooled(may_wait=False, seconds=seconds)

    def _take_turn(self) -> None:
        holdings, task = self.holdings, self._task
        if ready := holdings.ready():
            now, is_in_task = self.clock(), self.state is not State.IDLE
            if self._ended or self.overlapping:
                task.until = min(task.until, now + QUANTUM)
            turn = Turn(keep=is_in_task and self._may_go_on(now), most_kept=self._ended + self._ended_before)
            self._write(ready, turn, pool=([task.pool] if task.pool else []) if turn.keep else None)
            self._ended, self._ended_before = 0, self._ended
        if self.state is State.IDLE:
            return
        if self.unstarted:
            self.state = State.STARTING
        elif not (self.overlapping or holdings.due):
            self.state = State.EMPTY
        elif holdings.ready():
            if not self.overlapping:
                self.state = State.COMMITTING
        elif self._makes_way():
            self._end_task()
        else:
            self.state = State.OVERLAPPING

    def _write(
        self,
        writing: list[Assignment],
        turn: Turn,
        give_back: bool = False,
        pool: list[QueueLane] | None = None,
    ) -> None:
        holdings = self.holdings
        holdings.write(writing, turn, give_back=give_back, pool=pool)
        if holdings.claimed:
            claimed, holdings.claimed, now = holdings.claimed, [], self.clock()
            self.batch_started = now
            for pair in claimed:
                if pair[1].overlaps:
                    self.launched.append(step := self._start(*pair, now))
                    self.overlapping[step] = None
                elif pair[1].batched:
                    self.unstarted.append(pair)
                else:
                    self.unstarted.appendleft(pair)  # A claim that is on record cannot be given back.
        if holdings.answered:
            self.calls.take_answers()
        if self.calls.any_wait or self.capacity.calls_wait:
            self.calls.start_waiting()

    def _start(self, assignment: Assignment, claim: Claim, now: float) -> RunningAttempt:
        step = RunningAttempt(claim, assignment, now)
        if claim.ref.node.timeout or claim.invocation.probing:
            step.deadline, self.timed[step] = now + time_allowed(claim), None
        return step

    def _unclaim(self, run_id: str | None = None) -> None:
        """Makes tickets again of the batched claims that have not started: all, or those of one run."""
        returned: dict[Assignment, list[Claim]] = {}
        unstarted, self.unstarted = self.unstarted, deque()
        for assignment, claim in unstarted:
            if claim.batched and run_id in (None, assignment.run.id):
                returned.setdefault(assignment, []).append(claim)
            else:
                self.unstarted.append((assignment, claim))
        for assignment, claims in returned.items():
            assignment.unclaim(claims)
            self.holdings.due[assignment] = None

    def _may_go_on(self, now: float) -> bool:
        """Whether the Celery task may take on more than it came for."""
        task = self._task
        if now >= task.until and task.quanta < _MOST_QUANTA:
            if self._has_messages():
                task.quanta, task.looked_at = _MOST_QUANTA, -math.inf
            else:
                task.quanta, task.until = task.quanta + 1, now + QUANTUM
        if (member := task.member) and (member.offer.kind != OVERLAPPING or member not in self.holdings):
            return False
        return now < task.until and not (self.draining or self.calls.blocks_loop)

    def _makes_way(self) -> bool:
        """Whether the Celery task is to end while steps still wait."""
        task, now = self._task, self.clock()
        if self.draining or self.calls.blocks_loop or self.holdings.due:
            return False
        if task.member and task.member not in self.holdings:
            return True
        if now < task.looked_at + (_LOOK_WITH_ROOM if self.capacity.room else _LOOK_WHEN_FULL):
            return False
        task.looked_at = now
        return self._has_messages()

    def _has_messages(self) -> bool:
        return bool(queues := self.holdings.queues) and has_messages(self.engine.ledger, queues)

    def _end_task(self) -> None:
        if self._task.member:
            self._task.member.offer.chord = None  # The chord's body will have come too early.
        self.state, self.capacity.may_block = State.IDLE, False

    def _next_pool(self, now: float) -> QueueLane | None:
        pool = self._task.pool
        return pool if pool and self._may_go_on(now) and not self.holdings.sent_own_tasks else None

    def _go_on_to_pool(self) -> WaitForOffer | None:
        pool, reply = self._task.pool, self.holdings.last_reply
        if pool and reply.is_idle_waiter:
            self.state = State.WAITING
            return WaitForOffer(pool.queue)
        if not reply.asked_pool and self._next_pool(self.clock()):
            self._take_pooled(may_wait=True)
        else:
            self._end_task()
        return None

    def _take_pooled(self, *, may_wait: bool, seconds: float = 0.0) -> None:
        assert self._task.pool is not None
        self.holdings.take_pooled(self._task.pool, may_wait=may_wait, seconds=seconds)
        if self.holdings.due or self.holdings.last_reply.is_idle_waiter:
            self.state = State.COMMITTING if self.holdings.due else State.EMPTY
        else:
            self._end_task()


def _may_halt(claim: Claim, report: Report) -> bool:
    """Whether a report that is not a plain success may stop the run, after which nothing more may start."""
    if report.charges:
        return True  # They may use up the run's budget.
    if report.ending in ("declined", "raised") and report.failure:
        return may_halt(claim.ref, claim.invocation.attempt, report.failure)
    return True
