"""What one slot has in hand, and the writes that it makes. It runs no steps and knows nothing of Celery."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from chordal.engine.dispatch.local_queues import shared_queue
from chordal.engine.dispatch.offers import MOST_IN_A_SLICE, SLICE_SECONDS, quick_seconds
from chordal.engine.engine import CommitResult, Engine, Rule, T
from chordal.engine.plans import OtherPlanFormat
from chordal.engine.recovery import decode_offer, recover_assignment, return_hand, salvage_hand
from chordal.rules import containment
from chordal.rules.attempts import calls, claims, late_reports
from chordal.rules.attempts import reports as attempts
from chordal.rules.attempts.claims import Asked, Catalog, Claim
from chordal.rules.effects import reconciliation
from chordal.rules.operations.halts import halt_over
from chordal.rules.operations.routing import queue_of
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal_shared.errors import StepError, Unavailable
from chordal_shared.ledger.write import AssignmentChanged, Reply, Restored, RunGone, Write
from chordal_shared.model.attempt import Report
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import DeferredTask, Line, Offer, Ticket
from chordal_shared.model.records import PAUSE

Reports = Sequence[tuple[Claim, Report]]
_SHARES_GIVEN_BACK = 4


class Turn(NamedTuple):
    """What a write does besides committing reports."""

    keep: bool = False
    """Take on quick steps that become ready."""
    give_back: bool = False
    """Offer all that has not been started, and claim nothing."""
    then_pool: Line | None = None
    """If the hand empties, take the next offer from this pool, or linger for one."""


class Assignment:
    """Not safe for threads. `running` holds the claims whose steps have been called and have not returned."""

    def __init__(self, engine: Engine, slot: str, catalog: Catalog, queues: tuple[str, ...] = ()) -> None:
        self.engine, self.slot, self.catalog, self.queues = engine, slot, catalog, queues
        self.task: str | None = None
        self.offer: Offer | None = None
        self.tickets: deque[Ticket] = deque()
        self.chores: list[DeferredTask] = []
        self.running: list[Claim] = []
        self.lingering = False
        self.asked_pool = False
        """Whether the last write looked for more in the pool."""
        self.sent_singles = False
        self._run = engine.new_snapshot("")
        self._leased = False
        self._unsorted = False
        self._body: tuple[str, str] | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.offer or self.chores)

    @property
    def epoch(self) -> int:
        """The ledger's epoch when the last claim was made."""
        return self._run.epoch

    def take(self, offer_id: str, line: Line) -> bool:
        write = self.engine.ledger.write()
        write.take(offer_id, line, self.slot)
        return self._take(write)

    def take_pooled(self, line: Line, wake_id: str | None = None, *, linger: bool = False) -> bool:
        write = self.engine.ledger.write()
        if wake_id:
            write.received(write.keys.wakes(line), wake_id, line)
        self._ask_pool(write, line, linger=linger)
        return self._take(write)

    def take_join(self, run_id: str, chore: str, join: str, line: Line) -> None:
        """As the body of a chord. The hand is written only if the join has a step to run."""
        self.offer, self._leased, self._body = Offer(self.task or "", run_id, line, []), False, (chore, join)
        self._run = self.engine.memory(run_id)

    def turn(self, reports: Reports, turn: Turn) -> list[Claim]:
        """One write: commits the reports, does the chores, and claims the next steps to run."""
        while True:
            try:
                return self._turn(reports, turn)
            except (AssignmentChanged, Restored):
                if self._body and not self._leased:
                    recover_assignment(self.engine, self.slot, only_if_lapsed=False)
                else:
                    self._drop()
                self._run = self.engine.memory(self._run.id)
            except RunGone:
                self._after_sealing(reports)
                return []
            except OtherPlanFormat:
                return_hand(self.engine, self.slot)
                break
            except Unavailable:
                raise
            except Exception as error:
                salvage_hand(self.engine, self.slot, self._run.id, reports, error)
                break
        self.chores = []  # The ledger has them.
        self._drop()
        return []

    def open_call(
        self, name: str, impl: str, config: dict[str, str], inputs: dict[str, Any]
    ) -> Claim | dict[str, Any]:
        """For the innermost running step. Raises what the step is to see if the call must not be made."""
        request = calls.Request(name, impl, config, inputs)

        def rule(tx: Transaction, write: Write) -> tuple[calls.Answer, Asked | None]:
            answer, asked = calls.open_call(tx, self.running, request, self.slot, self.catalog)
            if isinstance(answer, Claim):
                self._hold(write, [*self.running, answer], self.tickets)
            return answer, asked

        answer, asked = self._for_running_step(rule, f"call {name!r} was not made")
        if asked is not None:
            caller = self.running[-1]
            caller.asked = caller.asked or {}
            caller.asked[name] = asked
        if isinstance(answer, Exception):
            raise answer
        return answer

    def about_to_commit(self) -> None:
        """For the innermost running step. Raises `StepError` if it must not go on."""
        call, refusal = self.running[-1].call, "it stopped short of its effect"
        if not self._for_running_step(
            lambda tx, _: reconciliation.about_to_commit(tx, call.operation, call.fence, self.slot), refusal
        ):
            raise StepError(f"{refusal}: this attempt has been given up", code="CH-4112")

    def _for_running_step(self, rule: Rule[T], refusal: str) -> T:
        def leased(tx: Transaction, write: Write) -> T:
            write.require_assignment(self.slot, True)
            return rule(tx, write)

        try:
            if self.offer is None:
                raise AssignmentChanged
            return self._transact(leased).result
        except (AssignmentChanged, Restored, RunGone):
            raise StepError(f"{refusal}: the worker lost its lease", code="CH-4112") from None

    def has_messages_waiting(self) -> bool:
        ledger = self.engine.ledger
        return bool(ledger.connection.call("EXISTS", *ledger.keys.all_messages(self.queues)))

    def is_wanted(self, claim: Claim) -> tuple[bool, bool]:
        """Whether this slot still holds the operation, and whether its run wants it. Safe for threads."""
        run = self.engine.new_snapshot(claim.call.run_id)
        run.refresh([claim.at.id, *filter(None, (at.frame.halt_field for at in claim.at.outwards()))])
        tx = Transaction(run)
        op = tx.read(claim.at.id)
        held = op is not None and op.holder == self.slot and op.fence == claim.call.fence
        return held, held and op is not None and not op.withheld and not halt_over(tx, claim.at)

    def _take(self, write: Write) -> bool:
        write.require_assignment(self.slot, False)
        while True:
            try:
                reply = self.engine.ledger.apply_anyway(write)
                break
            except AssignmentChanged:
                recover_assignment(self.engine, self.slot, only_if_lapsed=False)
        self._receive(reply)
        self.engine.send(reply, about=self.offer)
        return self.offer is not None

    def _ask_pool(self, write: Write, line: Line, *, linger: bool) -> None:
        write.take_pooled(line, self.slot)
        if linger:
            write.linger(line, self.queues)
        write.wake(line)

    def _receive(self, reply: Reply) -> None:
        self.lingering, self.asked_pool = reply.linger, reply.asked_pool
        if reply.taken is not None:
            self.offer = offer = decode_offer(reply.taken)
            self.tickets, self._leased, self._unsorted = deque(offer.tickets), True, offer.pooled
            if self.chores:
                self.engine.pursue(self.chores)
                self.chores = []
            self._run = self.engine.memory(offer.run)
            self._run.look_ahead([operation for operation, _ in offer.tickets])

    def _drop(self) -> None:
        self.offer, self._leased, self._body = None, False, None
        self.tickets = deque()

    def _transact(self, rule: Rule[T], most_in_a_slice: int = MOST_IN_A_SLICE) -> CommitResult[T]:
        chord = self.offer.chord if self.offer else None
        done = self.engine.transact(
            self._run,
            rule,
            chores=self.chores,
            chorded=chord.counter if chord else None,
            task=self.task,
            most_in_a_slice=most_in_a_slice,
        )
        self.chores = done.chores
        if done.chores:
            self.chores = [chore for chore in done.chores if chore.run == self._run.id]
            self.engine.pursue(chore for chore in done.chores if chore.run != self._run.id)
        return done

    def _turn(self, reports: Reports, turn: Turn) -> list[Claim]:
        def rule(tx: Transaction, write: Write) -> tuple[list[Claim], deque[Ticket], bool]:
            for claim, report in reports:
                attempts.conclude(tx, claim, report, self.slot, has_lease=self._leased)
            if self.offer is None:
                return [], deque(), False
            if self._body:
                tx.then(*self._body)
                work_through(tx)
                # A body that came early must leave the timer, which the last member may be setting now.
                if self._body[1] in tx.writes:
                    tx.after(None, *self._body)
            self._record_running_rider(tx)
            claimed, tickets, rearranged = self._arrange(tx, turn)
            holds = bool(claimed or tickets or self.running)
            if self._leased or holds:
                write.require_assignment(self.slot, self._leased)
            if holds and rearranged:
                self._hold(write, [*self.running, *claimed], tickets)
            elif self._leased and not holds:
                write.release(self.slot, self.offer.line.queue)
                # Chores and messages of its own come first, so that other slots are not kept waiting.
                if turn.then_pool and not (tx.ready or tx.crowded):
                    self._ask_pool(write, turn.then_pool, linger=True)
            return claimed, tickets, holds

        share = max(len(self.tickets) // _SHARES_GIVEN_BACK, 1) if turn.give_back and self.running else None
        # Slots contend for a loop's cursor, so its window is topped up once a slice, not once a step.
        put_off = self.chores if self.tickets and not turn.give_back and _only_top_ups(self.chores) else []
        self.chores = [] if put_off else self.chores
        try:
            done = self._transact(rule, share or MOST_IN_A_SLICE)
        finally:
            self.chores = put_off + self.chores
        claimed, self.tickets, self._leased = done.result
        self._unsorted, self._body = False, None
        self.sent_singles = self.sent_singles or any(not offer.pooled for offer in done.offers)
        if self.running:
            self.running[0].batched = False
        if not self._leased:
            self.offer = None
        self._receive(done.reply)
        return claimed

    def _arrange(self, tx: Transaction, turn: Turn) -> tuple[list[Claim], deque[Ticket], bool]:
        tickets, rearranged = self.tickets.copy(), False
        if turn.give_back or self._unsorted:
            rearranged = turn.give_back
            self._put_back(tx, tickets)
        work_through(tx)
        while not self.running and not turn.give_back:
            if tx.ready and (turn.keep or self._unsorted or self._body):
                before = len(tickets)
                self._keep(tx, tickets)
                whole = (
                    self._unsorted and not tx.ready and len(tickets) == len(self.tickets) and not tx.writes
                )
                rearranged = rearranged or (not whole and (self._unsorted or len(tickets) > before))
            if not tickets:
                break
            claimed = self._claim(tx, tickets)
            work_through(tx)
            if claimed:
                return claimed, tickets, rearranged
        return [], tickets, rearranged

    def _put_back(self, tx: Transaction, tickets: deque[Ticket]) -> None:
        while tickets:
            operation, fence = tickets.popleft()
            op = tx.read(operation)
            if op and claims.is_claimable(op, fence):
                tx.offer(tx.place(operation), op)

    def _keep(self, tx: Transaction, tickets: deque[Ticket]) -> None:
        assert self.offer is not None
        if tx.crowded:
            return
        left, spent, queue = [], 0.0, shared_queue(self.offer.line.queue)
        for at, op in tx.ready:
            seconds = (
                0.0 if self._body and at.id == self._body[1] else quick_seconds(self.engine.durations, at, op)
            )
            fits = len(tickets) < MOST_IN_A_SLICE and spent < SLICE_SECONDS
            if seconds is not None and fits and queue_of(at, op) == queue:
                tickets.append((at.id, op.fence))
                spent += seconds
            else:
                left.append((at, op))
        tx.ready = left

    def _claim(self, tx: Transaction, tickets: deque[Ticket]) -> list[Claim]:
        first = containment.claim(tx, tickets.popleft(), self.slot, self.catalog)
        if first is None:
            return []
        claimed, op = [first], tx.edit(first.at.id)
        if (
            tickets
            and claims.may_share_commit(first.at, op, first.call.contract)
            and not tx.read_field(PAUSE, bool)
        ):
            while tickets and len(claimed) < attempts.MOST_IN_A_COMMIT:
                if (batched_claim := containment.claim_in_batch(tx, tickets[0], self.catalog)) is None:
                    break
                claimed.append(batched_claim)
                tickets.popleft()
            op.accompanied = len(claimed) > 1
        return claimed

    def _record_running_rider(self, tx: Transaction) -> None:
        """A step that turned out slow gets a record of its own, as the only one running."""
        if not self.running:
            return
        claim = self.running[0]
        op = tx.read(claim.at.id)
        if op and claim.batched and op.state == READY and op.fence + 1 == claim.call.fence:
            claims.record_claim(tx, tx.edit(claim.at.id), claim, self.slot)
        elif op and op.accompanied and op.holder == self.slot:
            tx.edit(claim.at.id).accompanied = False

    def _hold(self, write: Write, claimed: list[Claim], tickets: deque[Ticket]) -> None:
        assert self.offer is not None
        held = [(claim.at.id, claim.call.fence - 1) for claim in claimed]
        offer = msgspec.structs.replace(self.offer, tickets=[*held, *tickets], chord=None)
        write.hold(self.slot, offer, first=not self._leased)

    def _after_sealing(self, reports: Reports) -> None:
        self.engine.ledger.connection.call("UNLINK", self.engine.ledger.keys.blobs(self._run.id))
        for claim, report in reports:
            if claim.call.contract.guarded:
                weigh = late_reports.weigh_report_after_sealing
                self.engine.act("", lambda tx: weigh(tx, claim, report.ending, self.slot))  # noqa: B023
        self.engine.pursue(self.chores)
        self.chores = []
        recover_assignment(self.engine, self.slot, only_if_lapsed=False)
        self._drop()


def _only_top_ups(chores: list[DeferredTask]) -> bool:
    return bool(chores) and all(chore.name == "tend" for chore in chores)
