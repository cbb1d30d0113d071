"""All the assignments of one slot: taking them, and making their writes in one round trip."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat

from chordal.engine.assignment import Assignment, TaskMessage, Turn
from chordal.engine.capacity import Capacity
from chordal.engine.dispatch.offers import BATCH_SECONDS, MOST_IN_A_BATCH
from chordal.engine.engine import Engine
from chordal.engine.questions import Question
from chordal.engine.recovery import recover_assignment
from chordal.engine.snapshot import look_ahead
from chordal.rules.attempts.claims import Catalog, Claim
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import assignments, offers
from chordal_shared.ledger.write import AssignmentChanged, Reply, Restored, Write
from chordal_shared.model.cache_hits import CacheFinder
from chordal_shared.model.deferred import DeferredEntry
from chordal_shared.model.offers import OVERLAPPING, Offer, QueueLane
from chordal_shared.model.requests import Request

log = logging.getLogger("chordal.worker")

_MOST_BATCHES = 64
_MOST_TAKEN = 2 * MOST_IN_A_BATCH
"""Of overlapping steps in one turn. More would wait here, while another slot could have started them."""
_TRY_AGAIN_AFTER = 1.0
_PATIENCE = (1.0, 60.0)
"""The least and the most time for which a step that needs fewer neighbours waits for them to end."""


class Holdings:
    """`queues` are those whose messages come before waiting for the pool. A slot with none never waits."""

    def __init__(
        self, engine: Engine, catalog: Catalog, clock: Callable[[], float], queues: tuple[str, ...] = ()
    ) -> None:
        self.engine, self.catalog, self.queues = engine, catalog, queues
        self.capacity = Capacity(engine.ledger.settings.async_slots)
        self.resources: Request | None = None
        """All that the slot's worker has for heavy steps. None sets no bound."""
        self.cache: CacheFinder | None = None
        """Lets the rules look in the cache, for the runs of which the slot is given some work."""
        self.task_id: str | None = None
        self.last_reply = Reply()
        """The reply to the write that would have asked the pool."""
        self.sent_own_tasks = False
        """Whether a write has offered steps in Celery tasks of their own, which need a free slot."""
        self.due: dict[Assignment, None] = {}
        """Those that have tickets or something to write, as an ordered set."""
        self.claimed: list[tuple[Assignment, Claim]] = []
        """The steps that writes have claimed, for the executor to take from here and start."""
        self.answered: list[tuple[Assignment, Question]] = []
        self._clock, self._lanes = clock, offers.lanes_of(queues)
        self._all: dict[Assignment, None] = {}
        self._overlapping: dict[str, Assignment] = {}
        """Each run's latest assignment of overlapping steps."""
        self._epoch = engine.ledger.epoch
        self._patience = _PATIENCE[0]

    def __contains__(self, assignment: Assignment) -> bool:
        return assignment in self._all

    def take(self, message: TaskMessage) -> list[Assignment] | None:
        """Takes what the message brings. None if another copy of it has been here first."""
        self.task_id, self.sent_own_tasks, self.last_reply = message.id, False, Reply()
        if message.join:
            body = self._add(Offer(message.id, message.run, message.queue_lane, []), None)
            body.join = message.join
            return [body]
        taken = self._take(message.queue_lane, message.pooled, message)
        return taken if taken or message.pooled or self.last_reply.is_first_copy else None

    def take_pooled(self, queue_lane: QueueLane, *, may_wait: bool, seconds: float = 0.0) -> None:
        """It first waits up to `seconds` to be woken. If the pool is empty, `may_wait` asks to wait next."""
        self._take(queue_lane, may_wait, None, seconds)

    def ready(self) -> list[Assignment]:
        """The assignments whose write would get somewhere now. One that was kept waiting comes first."""
        now, found, has_plain = self._clock(), [], False
        for assignment in self.due:
            need = assignment.blocked_by
            if assignment.not_before > now:
                continue
            if need is None or assignment.has_news or self._gives_back(assignment, now):
                found.append(assignment)
            elif (need.overlaps or not has_plain) and self.capacity.admits(need):
                found.insert(0, assignment)
                has_plain = has_plain or not need.overlaps
        return found

    def urgent(self) -> list[Assignment]:
        """Those that cannot wait for a plain step to end."""
        now = self._clock()
        return [it for it in self.due if it.not_before <= now and (it.is_urgent or it.not_before)]

    def write(
        self,
        writing: Sequence[Assignment],
        turn: Turn,
        *,
        give_back: bool = False,
        pool: Sequence[QueueLane] | None = None,
    ) -> None:
        """Makes the assignments' writes. With `pool`, they also take more work if they leave room for it.

        `pool` has the lane to ask if the slot is then empty, if any. Raises `Unavailable` if the slot can
        do nothing until something is back. Otherwise only the assignments that need it wait.
        """
        self._notice_restore()
        now, last = self._clock(), writing[-1]
        if len(self.due) > 1:
            self._prepare_to_share(writing, turn)

        changes, ask_pool = [], None if pool is None else partial(self._ask_pool, turn, pool)
        for each in writing:
            if not each.tickets:
                each.give_back_at = math.inf
            gives_back = give_back or now > each.give_back_at
            changes.append(each.change(turn, gives_back, ask_pool if each is last else None))
        outcomes = self.engine.transact_many(changes)
        self.last_reply, now, waiting = Reply(), self._clock(), []
        elsewhere: list[DeferredEntry] = []
        for each, outcome in zip(writing, outcomes, strict=True):
            if isinstance(outcome, Exception):
                try:
                    if each.failed(outcome):
                        continue
                except Unavailable as error:
                    waiting.append((each, error))
                    continue
            else:
                self.claimed += zip(repeat(each), each.committed(outcome))
                if outcome.follow_ups:
                    elsewhere += each.take_foreign_follow_ups()
                if outcome.offers and not all(offer.pooled for offer in outcome.offers):
                    self.sent_own_tasks = True
            self._after_write(each, now)
        if not isinstance(outcome, Exception):
            self._receive(outcome.reply, None)
        if elsewhere:
            self.engine.run_deferred(elsewhere)
        if len(waiting) == len(self._all) == len(writing) and not self.capacity.overlapping:
            raise waiting[0][1]
        for each, reason in waiting:
            log.warning("run %r must wait: %s", each.run.id, reason)
            each.not_before = now + _TRY_AGAIN_AFTER

    def _prepare_to_share(self, writing: Sequence[Assignment], turn: Turn) -> None:
        turn.is_crowded = sum(each.offer.kind != OVERLAPPING for each in writing) > 1
        turn.has_tickets = len(writing) < len(self.due)
        if any(each.blocked_by and each.blocked_by.company for each in self.due):
            turn.keep = False
        # Two writes that both topped up a loop's window would conflict.
        first: dict[str, Assignment] = {}
        for each in writing:
            if each.follow_ups and (other := first.setdefault(each.run.id, each)) is not each:
                other.follow_ups, each.follow_ups = other.follow_ups + each.follow_ups, []

    def _after_write(self, assignment: Assignment, now: float) -> None:
        if assignment.questions:
            self.answered += [(assignment, question) for question in assignment.questions]
            assignment.questions = []
        assignment.not_before = 0.0
        if assignment.give_back_at == math.inf:
            wait = self._patience if self._needs_fewer_neighbours(assignment) else BATCH_SECONDS
            assignment.give_back_at = now + wait
        if assignment.tickets or assignment.has_news:
            return
        self.due.pop(assignment, None)
        if not assignment.claims:
            self._all.pop(assignment, None)
            if self._overlapping.get(assignment.run.id) is assignment:
                del self._overlapping[assignment.run.id]
            if not self._all:
                self._patience = _PATIENCE[0]

    def _needs_fewer_neighbours(self, assignment: Assignment) -> bool:
        """Whether the slot would take its next step again at once, and still have too many beside it."""
        need = assignment.blocked_by
        return need is not None and 0 < need.company <= self.capacity.held and self.capacity.has_company_for()

    def _gives_back(self, assignment: Assignment, now: float) -> bool:
        if now <= assignment.give_back_at:
            return False
        if self._needs_fewer_neighbours(assignment):
            self._patience = min(2 * self._patience, _PATIENCE[1])
            # With a backlog no slot is idle, and this one would only fill up again.
            if offers.any_waiting(self.engine.ledger, [assignment.offer.queue_lane]):
                assignment.give_back_at = now + self._patience
                return False
            assignment.blocked_by = None
        return True

    def _room(self, *, busy: bool, has_intent: bool) -> offers.Room:
        capacity = self.capacity
        may_block = not has_intent and capacity.has_company_for()
        overlapping = min(capacity.room, _MOST_TAKEN)
        return offers.Room(may_block, overlapping, _MOST_BATCHES, busy, self.resources)

    def _ask_pool(self, turn: Turn, own_lane: Sequence[QueueLane], write: Write) -> None:
        capacity, slot = self.capacity, self.engine.actor
        if capacity.plain or turn.has_tickets:
            return
        if capacity.overlapping:
            room = self._room(busy=True, has_intent=bool(capacity.intents))
            if room.overlapping and (lanes := self._lanes or own_lane):
                offers.take(write, slot, room, lanes)
        # Its own follow-ups and messages come first, so that other slots are not kept waiting.
        elif own_lane and not (turn.has_offered or self.sent_own_tasks):
            offers.take(
                write, slot, self._room(busy=False, has_intent=False), own_lane, waits_for=self.queues
            )

    def _take(
        self, queue_lane: QueueLane, may_wait: bool, message: TaskMessage | None, seconds: float = 0.0
    ) -> list[Assignment]:
        engine, slot = self.engine, self.engine.actor
        message_id, pooled = (message.id, message.pooled) if message else (None, True)
        while True:
            self._notice_restore()
            write, room = (
                engine.ledger.write(),
                self._room(busy=False, has_intent=bool(self.capacity.intents)),
            )
            waits_for = self.queues if may_wait and not self._all else ()
            offers.take(write, slot, room, [queue_lane], message_id, pooled, waits_for)
            write.epoch = self._epoch
            if seconds:
                offers.after_wake_up(write, queue_lane.queue, seconds)
            if not self._all:
                assignments.require_none(write, slot)
            try:
                reply = engine.ledger.apply(write)
                break
            except AssignmentChanged:
                recover_assignment(engine, slot, only_if_lapsed=False)
            except Restored:
                continue
        taken = self._receive(reply, message_id)
        engine.send(reply, about=taken[0].offer if taken else None)
        return taken

    def _receive(self, reply: Reply, message_id: str | None) -> list[Assignment]:
        self.last_reply = reply
        if not reply.taken:
            return []
        taken = [
            self._absorb(offer, name) or self._add(offer, name)
            for name, offer in offers.taken(reply, message_id)
        ]
        wanted = [(each.run, [ticket[0] for ticket in each.tickets]) for each in dict.fromkeys(taken)]
        whole = look_ahead(self.engine.ledger, wanted)
        for each in taken:
            each.is_just_read = each.run in whole
        return taken

    def _add(self, offer: Offer, name: str | None) -> Assignment:
        assignment = Assignment(self.engine, self.catalog, self.capacity, offer, name)
        assignment.task_id, assignment.run.cache = self.task_id, self.cache
        self._all[assignment] = self.due[assignment] = None
        if offer.kind == OVERLAPPING:
            self._overlapping[offer.run] = assignment
        return assignment

    def _absorb(self, offer: Offer, name: str) -> Assignment | None:
        """Adds overlapping steps to an assignment of their run, since each assignment costs a write."""
        other = self._overlapping.get(offer.run) if offer.kind == OVERLAPPING and not offer.chord else None
        if other is None or other.name is None or other.offer.queue_lane != offer.queue_lane:
            return None
        if len(other.claims) + len(other.tickets) + len(offer.tickets) > MOST_IN_A_BATCH:
            return None
        if not other.tickets:
            other.give_back_at = math.inf
        other.tickets += offer.tickets
        other.absorbed.append((name, offer))
        self.due[other] = None
        return other

    def _notice_restore(self) -> None:
        """Gives up all that it holds, and all that a restored ledger may believe it to hold."""
        engine = self.engine
        if (epoch := engine.ledger.epoch) != self._epoch:
            recover_assignment(engine, engine.actor, only_if_lapsed=False)
            for assignment in self._all:
                assignment.lose()
            self._epoch = epoch
