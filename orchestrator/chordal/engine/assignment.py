"""One offer that a slot has claimed, and what goes into each write that the slot makes for it.

`holdings` gathers those writes into one round trip, and `executor` decides when that is made.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from chordal.engine.capacity import Capacity, Need, need_of
from chordal.engine.change import Change, CommitResult
from chordal.engine.dispatch.offers import MOST_IN_A_BATCH, has_room
from chordal.engine.engine import Engine
from chordal.engine.keeping import keep_overlapping, keep_quick
from chordal.engine.plans import OtherPlanFormat
from chordal.engine.questions import AskedInWrite, Question
from chordal.engine.recovery import (
    recover_assignment,
    report_after_sealing,
    return_assignment,
    salvage_assignment,
    smaller_batch,
)
from chordal.rules import containment
from chordal.rules.attempts import claims
from chordal.rules.attempts.claims import Catalog, Claim
from chordal.rules.attempts.reports import MOST_IN_A_COMMIT, conclude
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import assignments
from chordal_shared.ledger.write import AssignmentChanged, Restored, RunGone, Write
from chordal_shared.model.attempt import Report
from chordal_shared.model.deferred import AdvanceLoop, DeferredEntry, EvaluateJoin
from chordal_shared.model.fields import PAUSE
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import OVERLAPPING, Offer, QueueLane, Ticket

Join = EvaluateJoin | AdvanceLoop
"""What the body of a chord does."""
_IN_A_BATCH = Need(overlaps=False, may_share=True)


class TaskMessage(NamedTuple):
    """A Celery message. It points at the offer `id`, at a queue lane's pool, or at a run's `join`."""

    id: str
    queue_lane: QueueLane
    pooled: bool = False
    run: str = ""
    join: Join | None = None


class Turn(msgspec.Struct, gc=False):
    """The terms of one round trip, which its writes share, and what their rules have come to so far."""

    may_claim: bool = True
    keep: bool = False
    """Whether the steps that become ready may stay on this slot."""
    most_kept: int = 0
    """How many of them, if they overlap."""
    is_crowded: bool = False
    """Whether several assignments may add plain steps to the batch."""
    has_tickets: bool = False
    has_offered: bool = False


class Assignment:
    """What a slot holds of one offer: its tickets, its claims, and what waits to be written for them."""

    def __init__(
        self, engine: Engine, catalog: Catalog, capacity: Capacity, offer: Offer, name: str | None
    ) -> None:
        self.engine, self.catalog, self.capacity = engine, catalog, capacity
        self.offer, self.run = offer, engine.cached_snapshot(offer.run)
        self.name = name
        """Its name in the ledger, while that has it. A chord's body has one only if it has a step to run."""
        self.join: Join | None = None
        self.task_id: str | None = None
        """The Celery task that the run's log names for its writes."""
        self.tickets: deque[Ticket] = deque(offer.tickets)
        self.claims: dict[Claim, Ticket] = {}
        """Those whose steps or calls have not ended, each with the ticket that it is recorded by."""
        self.blocking: Claim | None = None
        """The one whose step is in the main thread."""
        self.reports: list[tuple[Claim, Report]] = []
        self.questions: list[Question] = []
        self.follow_ups: list[DeferredEntry] = []
        self.absorbed: list[tuple[str, Offer]] = []
        """Further assignments whose tickets it has taken over. Its next write ends them."""
        self.is_just_read = False
        """Whether its run was read whole when it was taken, and no turn has passed since."""
        self.is_urgent = False
        """Whether its next write cannot wait for a plain step to end."""
        self.blocked_by: Need | None = None
        """What its first ticket needs, if the process had no room for that."""
        self.give_back_at = math.inf
        self.not_before = 0.0
        self._is_unsorted = offer.must_be_sorted
        # Those of the write that is being made.
        self._claimed: list[Claim] = []
        self._next_name: str | None = None
        self._asked: AskedInWrite = {}
        self._put_off: list[DeferredEntry] = []

    @property
    def has_news(self) -> bool:
        """Whether it has something to write, apart from claims."""
        is_spent = self.name is not None and not (self.claims or self.tickets)
        return bool(self.reports or self.follow_ups or self.questions or self.join or is_spent)

    def change(
        self, turn: Turn, give_back: bool, then: Callable[[Write], None] | None
    ) -> Change[deque[Ticket]]:
        """Commits the reports, answers the questions, does the follow-ups and claims the next steps.

        `give_back` offers all that has not been claimed instead. `then` adds to the write, after all that.
        """
        rule = partial(self._rule, turn, give_back, then)
        # Slots contend for a loop's cursor, so its window is topped up once a batch, not once a step.
        puts_off = self.tickets and self.reports and not give_back and _only_loops(self.follow_ups)
        self._put_off, deferred = (self.follow_ups, []) if puts_off else ([], self.follow_ups)
        # An overlapping member's Celery task may go on to other work, so nothing is left to its chord's body.
        chord = self.offer.chord if self.name and self.offer.kind != OVERLAPPING else None
        most = smaller_batch(self.tickets) if give_back and self.capacity.plain else MOST_IN_A_BATCH
        change = Change(self.run, rule, deferred, chord.counter if chord else None, self.task_id, most)
        change.is_just_read, self.is_just_read = self.is_just_read, False
        return change

    def committed(self, done: CommitResult[deque[Ticket]]) -> list[Claim]:
        """Takes in what its write came to, and returns the claims of the steps to start."""
        claimed, self._claimed, self.tickets = self._claimed, [], done.result
        self._hold(claimed)
        self.follow_ups = self._put_off + done.follow_ups
        if self.questions:
            self._note_answers()
        if self.blocking:
            self.blocking.batched = False
        self.name, self.join, self.absorbed, self._is_unsorted = self._next_name, None, [], False
        self._forget_reports()
        return claimed

    def failed(self, error: Exception) -> bool:
        """Leaves its work to others. True if its reports are still to be written, as late ones.

        Raises `Unavailable`, with nothing lost, if the same write is to be tried again.
        """
        self.capacity.withdraw(self._claimed)
        self._claimed = []
        engine, names = self.engine, [name for name, _ in self.absorbed] + [self.name or ""]
        if isinstance(error, Unavailable) and not isinstance(error, OtherPlanFormat):
            raise error
        if isinstance(error, AssignmentChanged | Restored):
            if self.absorbed:
                recover_assignment(engine, engine.actor, names, only_if_lapsed=False)
            self.lose()
            return True
        if isinstance(error, RunGone):
            report_after_sealing(engine, self.run.id, self.reports)
            engine.run_deferred(self.follow_ups)
            recover_assignment(engine, engine.actor, names, only_if_lapsed=False)
        elif isinstance(error, OtherPlanFormat):
            return_assignment(engine, engine.actor, names)
        else:
            salvage_assignment(engine, names, self.run.id, self.reports, error)
        self.follow_ups, self.join = [], None  # The ledger has the follow-ups.
        self.lose()
        self._forget_reports()
        return False

    def take_foreign_follow_ups(self) -> list[DeferredEntry]:
        """Removes and returns the follow-ups that belong to other runs, or to the fleet."""
        foreign = [entry for entry in self.follow_ups if entry.run != self.run.id]
        self.follow_ups = [entry for entry in self.follow_ups if entry.run == self.run.id]
        return foreign

    def lose(self) -> None:
        """Goes on without its lease. Its running steps can still report."""
        self.name, self.tickets, self.absorbed, self.blocked_by = None, deque(), [], None
        self.run = self.engine.cached_snapshot(self.run.id)
        self._refuse_questions()

    def unclaim(self, batched: Sequence[Claim]) -> None:
        """Turns batched claims that have not started, and so were never written, back into tickets."""
        self.capacity.withdraw(batched)
        tickets = [self.claims.pop(claim) for claim in reversed(batched)]
        if self.name:
            self.tickets.extendleft(tickets)

    def _hold(self, claimed: Iterable[Claim]) -> None:
        for claim in claimed:
            self.claims[claim] = _ticket_of(claim)

    def _rule(
        self, turn: Turn, give_back: bool, then: Callable[[Write], None] | None, tx: Transaction, write: Write
    ) -> deque[Ticket]:
        tickets = self._fill(tx, write, turn, give_back)
        turn.has_tickets = turn.has_tickets or bool(tickets)
        turn.has_offered = turn.has_offered or bool(tx.ready) or tx.is_partial
        if then:
            then(write)
        return tickets

    def _fill(self, tx: Transaction, write: Write, turn: Turn, give_back: bool) -> deque[Ticket]:
        """Returns the tickets that are left. It may be applied again, so it first undoes its last try."""
        slot, name = self.engine.actor, self.name
        if self._claimed:
            self.capacity.withdraw(self._claimed)
        self._claimed, self._next_name = [], None
        if len(self.reports) + len(self.tickets) > 1:
            self.run.fill_in([claim.ref.id for claim, _ in self.reports] + [one[0] for one in self.tickets])
        for claim, report in self.reports:
            conclude(tx, claim, report, slot, has_lease=name is not None)
        if name is None and not self.join:
            self._refuse_questions()
            return deque()
        if self.join:
            _do_join(tx, self.join)
        if self.blocking:
            self._record_as_only_plain_step(tx, self.blocking)
        calls = self._answer_questions(tx) if self.questions else []
        tickets, changed = self._select_next(tx, turn, give_back)
        if name:
            assignments.require(write, slot, name)
        new = calls + self._claimed
        if new or self.claims or tickets or self._awaits_next_window(tx, turn):
            changed = changed or bool(calls or (self.offer.kind == OVERLAPPING and self.reports))
            self._next_name = self._record(write, new, tickets) if changed or self.absorbed else name
        elif name:
            assignments.release(write, slot, name, self.offer)
        for other, offer in self.absorbed:
            assignments.require(write, slot, other)
            assignments.release(write, slot, other, offer)
        return tickets

    def _answer_questions(self, tx: Transaction) -> list[Claim]:
        """Returns the claims of the calls that are to be made."""
        work_through(tx)
        self._asked = {}
        for place, question in enumerate(self.questions):
            if failure := tx.enter("question", place):
                question.refuse(failure.message, failure.code)
            else:
                question.apply(tx, self.engine.actor, self.catalog, self._asked)
            tx.leave()
        return [question.answer for question in self.questions if isinstance(question.answer, Claim)]

    def _refuse_questions(self) -> None:
        self._asked = {}
        for question in self.questions:
            question.refuse("the worker lost its lease")

    def _note_answers(self) -> None:
        self._hold(question.answer for question in self.questions if isinstance(question.answer, Claim))
        for (caller, name), asked in self._asked.items():
            caller.asked = caller.asked or {}
            caller.asked[name] = asked

    def _forget_reports(self) -> None:
        if self.capacity.intents:
            self.capacity.intents.difference_update(claim for claim, _ in self.reports)
        self.reports, self.is_urgent = [], False

    def _select_next(self, tx: Transaction, turn: Turn, give_back: bool) -> tuple[deque[Ticket], bool]:
        """Makes the new claims. Returns the tickets left, and whether the record of them must change."""
        tickets, changed, unsorted = self.tickets.copy(), give_back, self._is_unsorted
        if give_back or unsorted:
            _offer_again(tx, tickets)
        work_through(tx)
        if give_back or not turn.may_claim:
            return tickets, changed or unsorted
        self.blocked_by = None
        while True:
            if tx.ready and not tx.is_partial and (turn.keep or unsorted or self.join):
                before = len(tickets)
                if self.offer.kind == OVERLAPPING:
                    keep_overlapping(self.engine, tx, self.offer, tickets, self._most_kept(turn, tickets))
                else:
                    keep_quick(
                        self.engine, tx, self.offer, tickets, self.join.operation if self.join else None
                    )
                is_whole = unsorted and not tx.ready and len(tickets) == len(self.tickets) and not tx.writes
                changed = changed or (not is_whole and (unsorted or len(tickets) > before))
            if not tickets:
                return tickets, changed
            self._claim(tx, tickets, turn)
            if tx.pending:
                work_through(tx)
            if self._claimed or self.blocked_by:
                return tickets, changed

    def _most_kept(self, turn: Turn, tickets: Sequence[Ticket]) -> int:
        free = min(self.capacity.room, 2 * MOST_IN_A_BATCH - len(self.claims)) - len(tickets)
        return min(turn.most_kept, free)

    def _claim(self, tx: Transaction, tickets: deque[Ticket], turn: Turn) -> None:
        """Claims overlapping steps while there is room, or else a plain one and those of its batch."""
        capacity, catalog = self.capacity, self.catalog
        while tickets:
            # A batch that is fresh from the pool needs no write to start, if all its claims are batched.
            joins_batch = capacity.plain or (self._is_unsorted and not tx.writes)
            if joins_batch and capacity.admits(_IN_A_BATCH) and self._claim_batch(tx, tickets):
                return
            need = need_of(tx, tickets[0], catalog)
            if need and not capacity.admits(need, self.reports):
                self.blocked_by = need
                return
            if need and need.may_share and capacity.plain:
                self.blocked_by = replace(need, may_share=False)
                return
            if need and self.offer.kind != OVERLAPPING and self._is_too_heavy(tx, tickets[0]):
                _offer_again(tx, deque([tickets.popleft()]))
                return
            claim = containment.claim(tx, tickets.popleft(), self.engine.actor, catalog)
            if claim is None:
                return
            need = need or Need(overlaps=False)  # Its step could not be loaded a moment ago.
            claim.overlaps = need.overlaps
            self._claimed.append(claim)
            is_alone = need.company == 1 if need.overlaps else not capacity.overlapping
            try:
                if need.may_share and (self._claim_batch(tx, tickets) or turn.is_crowded):
                    is_alone = False
            finally:
                capacity.add(claim, need, is_alone=is_alone)
            if not claim.invocation.probing:
                tx.edit(claim.ref.id).loss_excused = not is_alone
            if tx.pending or not need.overlaps:
                return

    def _is_too_heavy(self, tx: Transaction, ticket: Ticket) -> bool:
        """Whether its step requests more than was set aside, as whoever offered it may not have known."""
        op = None if ticket[0] in tx.writes else tx.read(ticket[0])  # One that was kept has been looked at.
        return op is not None and not has_room(self.engine.traits, self.offer, tx.locate(ticket[0]), op)

    def _claim_batch(self, tx: Transaction, tickets: deque[Ticket]) -> bool:
        """Makes batched claims of the plain steps that come next. False if there is none."""
        before = len(self._claimed)
        if tickets and not tx.read_field(PAUSE, bool):
            while tickets and len(self._claimed) < MOST_IN_A_COMMIT:
                if (batched := containment.claim_in_batch(tx, tickets[0], self.catalog)) is None:
                    break
                self._claimed.append(batched)
                self.capacity.plain += 1
                tickets.popleft()
        return len(self._claimed) > before

    def _record_as_only_plain_step(self, tx: Transaction, claim: Claim) -> None:
        """Gives a step of a batch that has turned out slow a claim of its own, so that its loss counts."""
        op, slot = tx.read(claim.ref.id), self.engine.actor
        has_company = self.capacity.held > 1
        if op and claim.batched and op.state == READY and op.fence + 1 == claim.invocation.fence:
            claims.record_claim(tx, op := tx.edit(claim.ref.id), claim, slot)
            op.loss_excused = has_company
        elif op and op.loss_excused and op.holder == slot and not (has_company or claim.invocation.probing):
            tx.edit(claim.ref.id).loss_excused = False

    def _awaits_next_window(self, tx: Transaction, turn: Turn) -> bool:
        """Whether this write is sure to leave a follow-up, whose overlapping steps could stay here."""
        if not (turn.keep and self.name and self.reports and self.offer.kind == OVERLAPPING):
            return False
        return any(0 < arrival.threshold <= arrival.amount for arrival in tx.arrivals.values())

    def _record(self, write: Write, new: list[Claim], tickets: deque[Ticket]) -> str:
        offer = replace(
            self.offer, tickets=[*self.claims.values(), *map(_ticket_of, new), *tickets], chord=None
        )
        if self.name:
            assignments.hold(write, self.engine.actor, self.name, offer)
            return self.name
        offer.group = self.offer.group = self.run.head.group or self.run.head.workflow
        return assignments.begin(write, self.engine.actor, offer)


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
