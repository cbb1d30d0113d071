"""The offer that a slot has claimed, and the writes that the slot makes for it.

`chordal.engine.executor` decides when each write is made. This module decides what goes into it.
"""

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec.structs import replace

from chordal.engine.dispatch.local_queues import shared_queue
from chordal.engine.dispatch.offers import BATCH_SECONDS, MOST_IN_A_BATCH, quick_seconds
from chordal.engine.engine import CommitResult, Engine, Rule, T
from chordal.engine.plans import OtherPlanFormat
from chordal.engine.recovery import (
    Reports,
    recover_assignment,
    return_assignment,
    salvage_assignment,
    smaller_batch,
)
from chordal.rules import containment
from chordal.rules.attempts import calls, claims, late_reports
from chordal.rules.attempts.claims import Asked, Catalog, Claim
from chordal.rules.attempts.reports import MOST_IN_A_COMMIT, conclude
from chordal.rules.effects import senders
from chordal.rules.operations.routing import queue_of
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal_shared.errors import StepError, Unavailable
from chordal_shared.ledger import assignments, blobs, offers
from chordal_shared.ledger.write import AssignmentChanged, Reply, Restored, RunGone, Write
from chordal_shared.model.deferred import FLEET, AdvanceLoop, DeferredEntry, EvaluateJoin
from chordal_shared.model.fields import PAUSE
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Offer, QueueLane, Ticket

Join = EvaluateJoin | AdvanceLoop
"""What the body of a chord does."""
_ROOM = offers.Room(overlapping=1)


class TaskMessage(NamedTuple):
    """A Celery message. It points at the offer `id`, at a queue lane's pool, or at a run's `join`."""

    id: str
    queue_lane: QueueLane
    pooled: bool = False
    run: str = ""
    join: Join | None = None


class _Kind(Enum):
    NOTHING = auto()
    JOIN = auto()
    """The body of a chord. It is recorded and leased only if the join has a step to run."""
    POOLED = auto()
    """A leased offer, fresh from the pool. The next write sorts its steps again into quick and slow."""
    LEASED = auto()


class Assignment:
    """What a slot holds of one run: an offer, the tickets left in it, and the follow-ups of its last write.

    `queues` are those whose messages come before waiting for the pool. A slot with none never waits.
    """

    def __init__(self, engine: Engine, slot: str, catalog: Catalog, queues: tuple[str, ...] = ()) -> None:
        self.engine, self.slot, self.catalog, self.queues = engine, slot, catalog, queues
        self.task_id: str | None = None
        """The Celery task that the run's log names for these writes."""
        self.offer: Offer | None = None
        self.name = ""
        self.tickets: deque[Ticket] = deque()
        self.follow_ups: list[DeferredEntry] = []
        self.running: list[Claim] = []
        """The claims whose steps or calls have begun and have not ended."""
        self.last_reply = Reply()
        self.sent_own_tasks = False
        """Whether a write has offered steps in Celery tasks of their own, which need a free slot."""
        self._kind = _Kind.NOTHING
        self._join: Join | None = None
        self._run = engine.new_snapshot("")

    @property
    def has_work(self) -> bool:
        return bool(self.offer or self.follow_ups)

    @property
    def epoch(self) -> int:
        """The ledger's epoch when the last claim was made."""
        return self._run.epoch

    def take(self, message: TaskMessage) -> bool:
        """Takes what the message points at. False if that is gone."""
        if message.join:
            self.offer = Offer(message.id, message.run, message.queue_lane, [])
            self._kind, self._join = _Kind.JOIN, message.join
            self._run = self.engine.cached_snapshot(message.run)
            return True
        write = self.engine.ledger.write()
        if message.pooled:
            self._ask_pool(write, message.queue_lane, may_wait=True, wake_id=message.id)
        else:
            offers.take(write, self.slot, _ROOM, [message.queue_lane], message.id, pooled=False)
        return self._take(write)

    def take_pooled(self, queue_lane: QueueLane, *, may_wait: bool) -> bool:
        """Takes the pool's first offer. If there is none, `may_wait` asks to be the queue's idle waiter."""
        self._ask_pool(write := self.engine.ledger.write(), queue_lane, may_wait=may_wait)
        return self._take(write)

    def commit_and_claim(
        self,
        reports: Reports = (),
        *,
        keep: bool = False,
        give_back: bool = False,
        pool: QueueLane | None = None,
    ) -> list[Claim]:
        """Commits the reports, does the follow-ups and claims the next steps, all in one write.

        `keep` takes on the quick steps that become ready. `give_back` offers all that has not started, and
        claims nothing. If nothing is left, the write takes the next offer from `pool`.
        Raises only `Unavailable`: after any other error, what the slot held is left to others.
        """
        while True:
            try:
                return self._commit_and_claim(reports, keep, give_back, pool)
            except (AssignmentChanged, Restored):
                if self._kind is _Kind.JOIN:
                    recover_assignment(self.engine, self.slot, only_if_lapsed=False)
                else:
                    self._drop()
                self._run = self.engine.cached_snapshot(self._run.id)
            except RunGone:
                self._report_after_sealing(reports)
                break
            except OtherPlanFormat:
                return_assignment(self.engine, self.slot)
                break
            except Unavailable:
                raise
            except Exception as error:
                salvage_assignment(self.engine, self.slot, self._run.id, reports, error)
                break
        self.follow_ups = []  # The ledger has them.
        self._drop()
        return []

    def unclaim(self, batched: Sequence[Claim]) -> None:
        """Turns batched claims that have not started, and so were never written, back into tickets."""
        self.tickets.extendleft(map(_ticket_of, reversed(batched)))

    def open_call(self, chain: list[Claim], request: calls.Request) -> Claim | dict[str, Any]:
        """Claims a `ctx.call`, or returns its recorded outputs. `chain` leads from the step to the caller.

        Raises what the caller is to see if the call must not be made.
        """

        def rule(tx: Transaction, write: Write) -> tuple[calls.Answer, Asked | None]:
            before = (chain[-1].asked or {}).get(request.name, Asked())
            answer, asked = calls.open_call(tx, chain, request, before, self.slot, self.catalog)
            if isinstance(answer, Claim):
                self._record(write, [*self.running, answer], self.tickets)
            return answer, asked

        answer, asked = self._under_lease(rule, f"call {request.name!r} was not made")
        if asked is not None:
            caller = chain[-1]
            caller.asked = caller.asked or {}
            caller.asked[request.name] = asked
        if isinstance(answer, Exception):
            raise answer
        return answer

    def about_to_commit(self, claim: Claim) -> None:
        """Records that the attempt's effect may come next. Raises `StepError` if it must not."""
        invocation, refusal = claim.invocation, "it stopped short of its effect"
        if not self._under_lease(
            lambda tx, _: senders.about_to_commit(tx, invocation.operation, invocation.fence, self.slot),
            refusal,
        ):
            raise StepError(f"{refusal}: this attempt has been given up", code="CH-4112")

    def _under_lease(self, rule: Rule[T], refusal: str) -> T:
        def leased(tx: Transaction, write: Write) -> T:
            assignments.require(write, self.slot, self.name)
            return rule(tx, write)

        try:
            if self.offer is None:
                raise AssignmentChanged
            return self._transact(leased).result
        except (AssignmentChanged, Restored, RunGone):
            raise StepError(f"{refusal}: the worker lost its lease", code="CH-4112") from None

    def _take(self, write: Write) -> bool:
        assignments.require_none(write, self.slot)
        while True:
            try:
                reply = self.engine.ledger.apply_anyway(write)
                break
            except AssignmentChanged:
                recover_assignment(self.engine, self.slot, only_if_lapsed=False)
        self._receive(reply)
        self.engine.send(reply, about=self.offer)
        return self.offer is not None

    def _ask_pool(
        self, write: Write, queue_lane: QueueLane, *, may_wait: bool, wake_id: str | None = None
    ) -> None:
        offers.take(write, self.slot, _ROOM, [queue_lane], wake_id, waits_for=self.queues if may_wait else ())

    def _receive(self, reply: Reply) -> None:
        self.last_reply = reply
        for self.name, offer in offers.taken(reply, self.task_id):  # noqa: B020
            self.offer, self.tickets = offer, deque(offer.tickets)
            self._kind = _Kind.POOLED if offer.must_be_sorted else _Kind.LEASED
            if self.follow_ups:
                self.engine.run_deferred(self.follow_ups)
                self.follow_ups = []
            self._run = self.engine.cached_snapshot(offer.run)
            self._run.look_ahead([operation for operation, _ in offer.tickets])

    def _drop(self) -> None:
        self.offer, self.tickets, self._kind, self._join = None, deque(), _Kind.NOTHING, None

    def _transact(self, rule: Rule[T], most_in_a_batch: int = MOST_IN_A_BATCH) -> CommitResult[T]:
        chord = self.offer.chord if self.offer else None
        done = self.engine.transact(
            self._run,
            rule,
            deferred=self.follow_ups,
            chorded=chord.counter if chord else None,
            task=self.task_id,
            most_in_a_batch=most_in_a_batch,
        )
        self.follow_ups = done.follow_ups
        if done.follow_ups:
            self.follow_ups = [entry for entry in done.follow_ups if entry.run == self._run.id]
            self.engine.run_deferred(entry for entry in done.follow_ups if entry.run != self._run.id)
        return done

    def _commit_and_claim(
        self, reports: Reports, keep: bool, give_back: bool, pool: QueueLane | None
    ) -> list[Claim]:
        leased = self.offer is not None and self._join is None

        def rule(tx: Transaction, write: Write) -> tuple[list[Claim], deque[Ticket]]:
            for claim, report in reports:
                conclude(tx, claim, report, self.slot, has_lease=leased)
            if self.offer is None:
                return [], deque()
            if self._join:
                _do_join(tx, self._join)
            for claim in self.running:
                self._record_as_only_one_running(tx, claim)
            claimed, tickets, changed = self._select_next(tx, keep, give_back)
            holds = bool(claimed or tickets or self.running)
            if leased:
                assignments.require(write, self.slot, self.name)
            elif holds:
                assignments.require_none(write, self.slot)
            if holds and changed:
                self._record(write, [*self.running, *claimed], tickets)
            elif leased and not holds:
                assignments.release(write, self.slot, self.name, self.offer)
                # Its own follow-ups and messages come first, so that other slots are not kept waiting.
                if pool and not (tx.ready or tx.is_partial):
                    self._ask_pool(write, pool, may_wait=True)
            return claimed, tickets

        most = smaller_batch(self.tickets) if give_back and self.running else MOST_IN_A_BATCH
        # Slots contend for a loop's cursor, so its window is topped up once a batch, not once a step.
        put_off = self.follow_ups if self.tickets and not give_back and _only_loops(self.follow_ups) else []
        self.follow_ups = [] if put_off else self.follow_ups
        try:
            done = self._transact(rule, most)
        finally:
            self.follow_ups = put_off + self.follow_ups
        claimed, self.tickets = done.result
        if self.offer and (claimed or self.tickets or self.running):
            self._kind, self._join = _Kind.LEASED, None
        else:
            self._drop()
        if done.offers and not all(offer.pooled for offer in done.offers):
            self.sent_own_tasks = True
        for claim in self.running:
            claim.batched = False
        self._receive(done.reply)
        return claimed

    def _select_next(
        self, tx: Transaction, keep: bool, give_back: bool
    ) -> tuple[list[Claim], deque[Ticket], bool]:
        """Returns the new claims, the tickets left, and whether the ledger's record of them must change."""
        tickets, changed, fresh = self.tickets.copy(), give_back, self._kind is _Kind.POOLED
        if give_back or fresh:
            _offer_again(tx, tickets)
        work_through(tx)
        while not self.running and not give_back:
            if tx.ready and (keep or fresh or self._join):
                before = len(tickets)
                self._keep_quick_steps(tx, tickets)
                kept_whole = fresh and not tx.ready and len(tickets) == len(self.tickets) and not tx.writes
                changed = changed or (not kept_whole and (fresh or len(tickets) > before))
            if not tickets:
                break
            claimed = self._claim(tx, tickets)
            work_through(tx)
            if claimed:
                return claimed, tickets, changed
        return [], tickets, changed

    def _keep_quick_steps(self, tx: Transaction, tickets: deque[Ticket]) -> None:
        """Moves a batch's worth of this queue's quick steps from `tx.ready` to `tickets`."""
        assert self.offer is not None
        if tx.is_partial:
            return
        left, spent, queue = [], 0.0, shared_queue(self.offer.queue_lane.queue)
        for ref, op in tx.ready:
            is_the_join = self._join and ref.id == self._join.operation
            seconds = 0.0 if is_the_join else quick_seconds(self.engine.durations, ref, op)
            fits = len(tickets) < MOST_IN_A_BATCH and spent < BATCH_SECONDS
            if seconds is not None and fits and queue_of(ref, op) == queue:
                tickets.append((ref.id, op.fence))
                spent += seconds
            else:
                left.append((ref, op))
        tx.ready = left

    def _claim(self, tx: Transaction, tickets: deque[Ticket]) -> list[Claim]:
        """Claims the first ticket, and after it those that may be committed in the same write."""
        first = containment.claim(tx, tickets.popleft(), self.slot, self.catalog)
        if first is None:
            return []
        claimed, op = [first], tx.edit(first.ref.id)
        if (
            tickets
            and claims.may_share_commit(first.ref, op, first.invocation.contract)
            and not tx.read_field(PAUSE, bool)
        ):
            while tickets and len(claimed) < MOST_IN_A_COMMIT:
                if (batched := containment.claim_in_batch(tx, tickets[0], self.catalog)) is None:
                    break
                claimed.append(batched)
                tickets.popleft()
            op.loss_excused = len(claimed) > 1
        return claimed

    def _record_as_only_one_running(self, tx: Transaction, claim: Claim) -> None:
        """Gives a step of a batch that has turned out slow a claim of its own, so that its loss counts."""
        op = tx.read(claim.ref.id)
        if op and claim.batched and op.state == READY and op.fence + 1 == claim.invocation.fence:
            claims.record_claim(tx, tx.edit(claim.ref.id), claim, self.slot)
        elif op and op.loss_excused and op.holder == self.slot:
            tx.edit(claim.ref.id).loss_excused = False

    def _record(self, write: Write, claimed: list[Claim], tickets: deque[Ticket]) -> None:
        assert self.offer is not None
        offer = replace(self.offer, tickets=[*map(_ticket_of, claimed), *tickets], chord=None)
        if self._join is None:
            assignments.hold(write, self.slot, self.name, offer)
        else:
            offer.group = self.offer.group = self._run.head.group or self._run.head.workflow
            self.name = assignments.begin(write, self.slot, offer)

    def _report_after_sealing(self, reports: Reports) -> None:
        blobs.discard(self.engine.ledger, self._run.id)
        for claim, report in reports:
            if claim.invocation.contract.guarded:
                record = late_reports.apply_report_after_sealing
                self.engine.apply_rule(FLEET, lambda tx: record(tx, claim, report.ending, self.slot))  # noqa: B023
        self.engine.run_deferred(self.follow_ups)
        self.follow_ups = []
        recover_assignment(self.engine, self.slot, only_if_lapsed=False)


def _ticket_of(claim: Claim) -> Ticket:
    return claim.ref.id, claim.invocation.fence - 1


def _do_join(tx: Transaction, join: Join) -> None:
    tx.do_in_this_write(join)
    work_through(tx)
    # A body that came early must leave the timer, which the last member may be setting now.
    if join.operation in tx.writes:
        tx.cancel_timer(join)


def _offer_again(tx: Transaction, tickets: deque[Ticket]) -> None:
    while tickets:
        operation, fence = tickets.popleft()
        op = tx.read(operation)
        if op and claims.is_claimable(op, fence):
            tx.offer(tx.locate(operation), op)


def _only_loops(follow_ups: list[DeferredEntry]) -> bool:
    return bool(follow_ups) and all(isinstance(entry.task, AdvanceLoop) for entry in follow_ups)
