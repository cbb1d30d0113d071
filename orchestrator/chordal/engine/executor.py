"""The loop of a slot, as a state machine: events in, instructions out.

An executor decides what its slot does next, and makes the slot's ledger writes through its `Assignment`. It
calls no step, never sleeps, starts no thread, sends no signal, and reads only the clock that it is given.
All of that is left to whoever drives it:

    executor.message_received(message)
    while executor.state is not State.IDLE:
        match executor.advance():
            case RunningAttempt() as attempt:
                executor.attempt_ended(attempt, perform(attempt))
            case WaitForOffer(queue):
                executor.wait_ended(woken=wait_for_wake_up(queue))

A worker drives it from `chordal_workers.executor.slot`. The crash kit and the seeded interleavings drive the
same class on a virtual clock, and can freeze or kill a slot between any two events.

States
------
IDLE        It is in no Celery task.
COMMITTING  It has reports, tickets or follow-ups. One write commits and claims.
STARTING    It has claims that it has not started.
RUNNING     A step is running, with any calls that it has opened.
EMPTY       It holds nothing. It may go on to the pool that its message was for.
WAITING     It is its queue's idle waiter: the next write to fill the pool wakes it, with no message.

| State      | Event            | Leads to                         |
|------------|------------------|----------------------------------|
| IDLE       | message_received | COMMITTING, EMPTY, IDLE          |
| COMMITTING | advance          | RUNNING, COMMITTING, EMPTY       |
| STARTING   | advance          | RUNNING                          |
| RUNNING    | attempt_ended    | STARTING, COMMITTING, RUNNING    |
| RUNNING    | call_requested   | RUNNING                          |
| RUNNING    | about_to_commit  | RUNNING                          |
| RUNNING    | batch_overran    | RUNNING                          |
| RUNNING    | step_checked     | RUNNING                          |
| EMPTY      | advance          | COMMITTING, EMPTY, WAITING, IDLE |
| WAITING    | wait_ended       | COMMITTING, EMPTY, IDLE          |

`batch_overran` and `step_checked` are how time reaches it; `chordal.engine.watchdog` sends them. They do
nothing if their step has ended meanwhile.

Rules for drivers
-----------------
- Send one event at a time. A driver with several threads holds a lock for each event, never during a step.
- An event that raises `Unavailable` has lost nothing. Send it again.
- Losing the lease is no state. The write that finds it out drops the assignment, and its reports are kept
  as late ones.

Rules for changing it
---------------------
- What belongs to an attempt (its deadline, its cancellation, its caller and its open call) is in its
  `RunningAttempt`, and every event about an attempt names it. Nothing means "the current step".
- What belongs to a run is in the `Assignment`.
- A slot runs one step at a time only because RUNNING has no `advance`.

Two budgets
-----------
A batch has `BATCH_SECONDS`. After that, the steps that it has not started go back for others to claim. A
Celery task has `QUANTUM`, in which it goes on to the quick steps that it makes ready and to further offers in
its pool. A member of a chord goes on to nothing, as the chord's body is waiting for it.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from chordal.engine.assignment import Assignment, TaskMessage
from chordal.engine.dispatch.offers import BATCH_SECONDS
from chordal.engine.engine import Engine
from chordal.rules.attempts.calls import Request
from chordal.rules.attempts.claims import Catalog, Claim
from chordal.rules.operations.endings import may_halt
from chordal_shared.errors import StepError, Unavailable
from chordal_shared.ledger.queues import has_messages
from chordal_shared.model.attempt import Report
from chordal_shared.model.offers import Offer, QueueLane

P = ParamSpec("P")
T = TypeVar("T")
QUANTUM = 0.25
_MOST_QUANTA = 4
"""A task takes further quanta while no message waits, but not so many that a drain or Flower has to wait."""
_PROBE_SECONDS = (5.0, 60.0)
"""The least and the most time that a probe is given, whatever its `patience`."""


class State(Enum):
    IDLE = auto()
    COMMITTING = auto()
    STARTING = auto()
    RUNNING = auto()
    EMPTY = auto()
    WAITING = auto()


class Send(Protocol):
    """How a driver gives its executor an event, which is one of the executor's methods."""

    def __call__(self, event: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


@dataclass(slots=True, eq=False)
class RunningAttempt:
    """A step, a probe or a call that has started. As an instruction: perform it, then send `attempt_ended`.

    Times are on the executor's clock. A call goes by the deadline and the cancellation of its `step`.
    """

    claim: Claim
    started: float
    deadline: float = math.inf
    caller: "RunningAttempt | None" = None
    open_call: "RunningAttempt | None" = None
    cancelled: bool = False
    ended: bool = False
    checked: float = 0.0
    """For how long it had run when its run was last asked whether it still wants it."""

    @property
    def step(self) -> "RunningAttempt":
        return self.caller.step if self.caller else self

    @property
    def chain(self) -> list[Claim]:
        """The claims from its step down to its own."""
        return [*self.caller.chain, self.claim] if self.caller else [self.claim]

    @property
    def may_interrupt(self) -> bool:
        """Whether it, and each call that is open under it, can safely be stopped half-way."""
        invocation, inner = self.claim.invocation, self.open_call
        is_safe = invocation.probing or invocation.contract.idempotent
        return is_safe and (inner is None or inner.may_interrupt)


class WaitForOffer(NamedTuple):
    """An instruction: wait briefly for the queue's wake-up, then send `wait_ended`."""

    queue: str


@dataclass(slots=True)
class _CeleryTask:
    pool: QueueLane | None = None
    is_chord_member: bool = False
    until: float = math.inf
    """When its quantum ends. Unless it is for a pool, the first begins once its own steps have run."""
    quanta: int = 1


class Executor:
    """See the module's docstring. `queues` are those that the slot's worker takes messages from."""

    def __init__(
        self, engine: Engine, catalog: Catalog, clock: Callable[[], float], queues: tuple[str, ...] = ()
    ) -> None:
        self.assignment = Assignment(engine, engine.actor, catalog, queues)
        self.clock = clock
        self.state = State.IDLE
        self.draining = False
        """Set it, at any time, to have the executor take on no further work."""
        self.steps: dict[RunningAttempt, None] = {}
        """The running steps and probes, as an ordered set. Their calls hang from them."""
        self.unstarted: deque[Claim] = deque()
        self.reports: list[tuple[Claim, Report]] = []
        self.batch_started = 0.0
        self._batch: Offer | None = None
        self._task = _CeleryTask()

    def message_received(self, message: TaskMessage) -> bool:
        """Begins a Celery task. False if another copy of the message has taken its offer."""
        assert self.state is State.IDLE
        assignment = self.assignment
        assignment.task_id, assignment.sent_own_tasks = message.id, False
        if not (assignment.take(message) or message.pooled or assignment.last_reply.is_first_copy):
            return False
        self._task = _CeleryTask(is_chord_member=bool(assignment.offer and assignment.offer.chord))
        if message.pooled:
            self._task.pool, self._task.until = message.queue_lane, self.clock() + QUANTUM
        self.state = State.COMMITTING if assignment.has_work else State.EMPTY
        return True

    def advance(self) -> RunningAttempt | WaitForOffer | None:
        """Makes at most one write, and returns the instruction that follows from it, if any does."""
        if self.state is State.EMPTY:
            return self._go_on_to_pool()
        if self.state is State.COMMITTING and not self._claim_next():
            self.state = State.COMMITTING if self.assignment.has_work else State.EMPTY
            return None
        claim, now = self.unstarted.popleft(), self.clock()
        step = RunningAttempt(claim, now, now + _time_allowed(claim))
        self.assignment.running.append(claim)
        self.steps[step] = None
        self.state = State.RUNNING
        return step

    def attempt_ended(self, attempt: RunningAttempt, report: Report) -> None:
        """A step's report waits for the next write. A call's is committed before its caller goes on."""
        self._forget(attempt)
        if attempt.caller:
            attempt.caller.open_call = None
            if not attempt.step.claim.invocation.probing:
                self.assignment.commit_and_claim([(attempt.claim, report)])
            return
        del self.steps[attempt]
        self.reports.append((attempt.claim, report))
        now = self.clock()
        if self.unstarted and (now - self.batch_started > BATCH_SECONDS or _may_halt(attempt.claim, report)):
            self._unclaim()
        if self.unstarted:
            self.state = State.STARTING
        else:
            self.state, self._task.until = State.COMMITTING, min(self._task.until, now + QUANTUM)

    def call_requested(self, caller: RunningAttempt, request: Request) -> RunningAttempt | dict[str, Any]:
        """Answers a `ctx.call` with the attempt to perform, or with the outputs that are on record.

        Raises what the caller is to see if the call must not be made. A caller opens one call at a time.
        """
        if caller.ended:
            raise StepError(f"call {request.name!r} was not made: its step has already ended", code="CH-4112")
        self._forget(caller.open_call)
        self.batch_overran(caller.step)
        answer = self.assignment.open_call(caller.chain, request)
        if not isinstance(answer, Claim):
            return answer
        self.assignment.running.append(answer)
        caller.open_call = RunningAttempt(answer, self.clock(), caller=caller)
        return caller.open_call

    def about_to_commit(self, attempt: RunningAttempt) -> None:
        """Records that the attempt's effect may come next. Raises `StepError` if it must not."""
        if attempt.ended:
            raise StepError("it stopped short of its effect: its step has already ended", code="CH-4112")
        self.assignment.about_to_commit(attempt.claim)

    def batch_overran(self, step: RunningAttempt) -> None:
        """While the step runs on, commits what came before it and offers what was to come after it."""
        assignment = self.assignment
        others = self.reports or self.unstarted or assignment.tickets or assignment.follow_ups
        if not step.ended and (others or step.claim.batched):
            self.give_back()
            while assignment.follow_ups:
                self.give_back()

    def step_checked(self, step: RunningAttempt, *, has_lease: bool, wanted: bool) -> None:
        """Takes word of whether the slot still holds the step, and whether its run still wants it."""
        now, invocation = self.clock(), step.claim.invocation
        step.checked, step.cancelled = now - step.started, step.cancelled or not wanted
        # A guarded step goes on, since what it reports late may settle its effect.
        if not has_lease and (invocation.probing or not invocation.contract.guarded):
            step.deadline = min(step.deadline, now)

    def give_back(self) -> None:
        """Commits the reports and offers all that has not started. A failing slot does this last."""
        self._unclaim()
        self._commit(give_back=True)

    def wait_ended(self, *, woken: bool) -> None:
        """Asks the pool even if it was not woken: a wake-up replaces a message, and may have come late."""
        assert self.state is State.WAITING
        self._take_pooled(may_wait=woken and self._next_pool(self.clock()) is not None)

    def _claim_next(self) -> bool:
        assignment, now = self.assignment, self.clock()
        if assignment.offer is not self._batch or not assignment.tickets:
            self._batch, self.batch_started = assignment.offer, now
        keep = self._may_go_on(now)
        overran = bool(self.reports) and now - self.batch_started > BATCH_SECONDS
        pool = self._task.pool if keep and not assignment.sent_own_tasks else None
        self.unstarted.extend(self._commit(keep=keep, give_back=overran, pool=pool))
        return bool(self.unstarted)

    def _commit(self, *, give_back: bool, keep: bool = False, pool: QueueLane | None = None) -> list[Claim]:
        reports, self.reports = self.reports, []
        try:
            return self.assignment.commit_and_claim(reports, keep=keep, give_back=give_back, pool=pool)
        except Unavailable:
            self.reports = reports
            raise

    def _forget(self, attempt: RunningAttempt | None) -> None:
        """Ends it, with any call under it that an error kept from being reported."""
        while attempt and not attempt.ended:
            attempt.ended = True
            self.assignment.running.remove(attempt.claim)
            attempt = attempt.open_call

    def _unclaim(self) -> None:
        self.assignment.unclaim(self.unstarted)
        self.unstarted.clear()

    def _may_go_on(self, now: float) -> bool:
        """Whether the Celery task may take on more than it came for."""
        task = self._task
        if now >= task.until and task.quanta < _MOST_QUANTA:
            if self.assignment.queues and has_messages(self.assignment.engine.ledger, self.assignment.queues):
                task.quanta = _MOST_QUANTA
            else:
                task.quanta, task.until = task.quanta + 1, now + QUANTUM
        return now < task.until and not (task.is_chord_member or self.draining)

    def _next_pool(self, now: float) -> QueueLane | None:
        pool = self._task.pool
        return pool if pool and self._may_go_on(now) and not self.assignment.sent_own_tasks else None

    def _go_on_to_pool(self) -> WaitForOffer | None:
        pool, reply = self._task.pool, self.assignment.last_reply
        if pool and reply.is_idle_waiter:
            self.state = State.WAITING
            return WaitForOffer(pool.queue)
        if not reply.asked_pool and self._next_pool(self.clock()):
            self._take_pooled(may_wait=True)
        else:
            self.state = State.IDLE
        return None

    def _take_pooled(self, *, may_wait: bool) -> None:
        assert self._task.pool is not None
        if self.assignment.take_pooled(self._task.pool, may_wait=may_wait):
            self.state = State.COMMITTING
        else:
            self.state = State.EMPTY if self.assignment.last_reply.is_idle_waiter else State.IDLE


def _may_halt(claim: Claim, report: Report) -> bool:
    """Whether the report may stop the run, after which nothing more may start."""
    if report.ending in ("declined", "raised") and report.failure:
        return may_halt(claim.ref, claim.invocation.attempt, report.failure)
    return report.ending != "returned"


def _time_allowed(claim: Claim) -> float:
    if claim.invocation.probing:
        least, most = _PROBE_SECONDS
        return min(max(claim.invocation.contract.patience, least), most)
    return timeout.seconds if (timeout := claim.ref.node.timeout) else math.inf
