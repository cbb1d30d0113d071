"""Applies a rule to the ledger until it commits, and then does the work that the rule has deferred.

No lock is taken in Redis. `Engine.transact` goes round this loop:

1. The rule runs on a new `Transaction` over the run's snapshot, which may be out of date. So do the deferred
   tasks that were passed in, and those that they and the rule queue.
2. The transaction's large values are stored, each once however often the loop goes round.
3. The operations that have become ready are turned into offers.
4. All of it becomes one `Write`, which holds only if every field that was read is still as it was read.
5. Once Redis has applied the write, the snapshot learns what was written, and the offers' messages are sent.

`transact_many` takes the changes of many runs round together, so that their writes share a round trip.

What happens after a failure depends on its cause:

    a field has changed             refresh the snapshot, and go round again
    a deferred task has been done   go round again without it
    any other guard fails           raise its `Rejected`, for the caller to deal with
    Redis or the store is away      raise `Unavailable`
    the rule raises                 an old snapshot may have misled it, so go round again on fresh state;
                                    if it still raises, `rules.containment` replaces the part that did

Nothing after the write has to succeed. Offers and deferred tasks are in the ledger by then, so if this
process dies, a sweeper sends the messages and does the tasks.
"""

import getpass
import logging
import os
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Protocol

from chordal.engine.blobs import Blobs
from chordal.engine.change import Change, CommitResult, Rule, T
from chordal.engine.commit import add_offers, add_to_write, store_blobs
from chordal.engine.dispatch.local_queues import LocalRouting
from chordal.engine.dispatch.offers import MOST_IN_A_BATCH, make_offers
from chordal.engine.durations import StepDurations
from chordal.engine.latency import Latencies
from chordal.engine.plans import Plans
from chordal.engine.snapshot import RunSnapshot
from chordal.engine.traits import StepTraits
from chordal.engine.withdrawal import has_stopped, rules_that_park, withdraw_settled
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Unavailable
from chordal_shared.ledger import timers
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import Reply, Restored, RunGone, Write
from chordal_shared.model.deferred import FLEET, DeferredEntry
from chordal_shared.model.fields import PAUSE
from chordal_shared.model.offers import Offer, QueueLane
from chordal_shared.store.fleet import FleetStore

__all__ = ["Change", "CommitResult", "Engine", "Publisher", "Rule", "T", "whoami"]

log = logging.getLogger("chordal.engine")

_REMEMBERED_RUNS = 64
_FLEET_TASKS_IN_A_WRITE = 16
_lock_of, _write_of = attrgetter("run.lock"), attrgetter("write")


class Publisher(Protocol):
    """Sends offers on their way. It never raises: the ledger has them, and a sweeper sends them again."""

    def send(
        self, offers: Sequence[Offer], wakes: Sequence[tuple[QueueLane, str]], about: Offer | None
    ) -> None:
        """`about` is a pooled offer that the wakes may be named after."""


def whoami() -> str:
    with suppress(KeyError, OSError):
        user = os.fsencode(getpass.getuser()).decode(errors="backslashreplace")
        return f"{user}@{socket.gethostname()}"
    return socket.gethostname()


class Engine:
    """One process's way to change runs. Its writes appear in their logs under the name `actor`."""

    def __init__(self, ledger: Ledger, publisher: Publisher, actor: str) -> None:
        self.ledger, self.publisher, self.actor = ledger, publisher, actor
        self.store = FleetStore(ledger)
        self.plans = Plans(ledger)
        self.blobs = Blobs(ledger, self.store)
        self.durations = StepDurations(ledger)
        self.traits = StepTraits(ledger)
        self.latencies = Latencies(actor)
        self.local_routing = LocalRouting(ledger)
        self.reinstate: Callable[[Engine, str], bool] | None = None
        """Looks in the store for a run that the ledger has forgotten. Whoever submits runs must set it."""
        self._snapshots = lru_cache(_REMEMBERED_RUNS)(lambda run_id, epoch: self.new_snapshot(run_id))

    @cached_property
    def _work_through(self) -> Callable[[Transaction], None]:
        """The rules are imported for the first write, which a command that only reads never makes."""
        from chordal.rules.runner import work_through

        return work_through

    def new_snapshot(self, run_id: str) -> RunSnapshot:
        return RunSnapshot(run_id, self.ledger, self.plans, self.blobs)

    def cached_snapshot(self, run_id: str) -> RunSnapshot:
        """The run as this process last saw it in the present epoch."""
        return self._snapshots(run_id, self.ledger.epoch)

    def transact(
        self,
        run: RunSnapshot,
        rule: Rule[T],
        *,
        deferred: Sequence[DeferredEntry] = (),
        chorded: str | None = None,
        task: str | None = None,
        most_in_a_batch: int = MOST_IN_A_BATCH,
    ) -> CommitResult[T]:
        """Applies `rule` and does the `deferred` tasks, in one write. The caller does the follow-ups."""
        (outcome,) = self.transact_many((Change(run, rule, deferred, chorded, task, most_in_a_batch),))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def transact_many(self, changes: Sequence[Change[T]]) -> list[CommitResult[T] | Exception]:
        """Makes changes to many runs, whose writes share a round trip. Each commits or fails by itself.

        It never raises: for each change it returns the result, or what `transact` would have raised.
        """
        outcomes: dict[Change[T], CommitResult[T] | Exception] = {}
        # Every thread takes the snapshots' locks in the same order.
        locks = sorted(map(_lock_of, changes), key=id)
        for lock in locks:
            lock.acquire()
        try:
            self._try_once(changes, outcomes)
            while len(outcomes) < len(changes):
                self._try_once([change for change in changes if change not in outcomes], outcomes)
        finally:
            for lock in locks:
                lock.release()
        for change, outcome in outcomes.items():
            if not isinstance(outcome, Exception):
                if outcome.offers or outcome.reply.wakes:
                    self.send(outcome.reply, outcome.offers)
                if change.deferred and has_stopped(change.run, change.deferred, outcome.follow_ups):
                    self._withdraw_offers(change.run.id)
        return list(map(outcomes.__getitem__, changes))

    def _withdraw_offers(self, run_id: str) -> None:
        try:
            withdraw_settled(self.ledger, self.new_snapshot(run_id))
        except Exception as error:
            log.info("the cancelled offers of run %r are left for slots to drop: %r", run_id, error)

    def _try_once(
        self, changes: Sequence[Change[T]], outcomes: dict[Change[T], CommitResult[T] | Exception]
    ) -> None:
        """Notes the outcome of each change that need not go round again."""
        errors: list[tuple[Change[T], Exception]] = []
        prepared = []
        for change in changes:
            try:
                if not self._prepare(change):
                    continue
                if change.is_just_read and change.only_checks_its_run:
                    outcomes[change] = change.committed(Reply())
                else:
                    prepared.append(change)
            except Exception as error:
                errors.append((change, error))
        if prepared:
            self.durations.share(prepared[0].write)
            self.traits.share(prepared[0].write)
            sharing = self.latencies.share(prepared[0].write)
            replies = self.ledger.apply_many(list(map(_write_of, prepared)))
            if sharing and isinstance(replies[0], Reply):
                self.latencies.shared()
            for change, reply in zip(prepared, replies, strict=True):
                if isinstance(reply, Reply):
                    outcomes[change] = change.committed(reply)
                else:
                    errors.append((change, reply))
        for change, failure in errors:
            try:
                change.get_ready_to_repeat(failure, self.ledger)
            except Exception as error:
                outcomes[change] = error

    def _prepare(self, change: Change[T]) -> bool:
        """Applies the rule and builds the write. False if a large value was refused."""
        tx, write = change.begin(self.ledger)
        change.result = change.rule(tx, write)
        if tx.pending:
            self._work_through(tx)
        if tx.blobs and not store_blobs(tx, self.blobs.put, change.blobs_tried):
            return False
        change.offers = []
        if tx.ready:
            offers = change.offers = make_offers(tx, self.durations, self.traits, change.most_in_a_batch)
            self.local_routing.route(tx.run.id, offers)
            add_offers(tx, write, offers)
        change.texts = add_to_write(tx, write, self.actor, change.task)
        return True

    def apply_rule(self, run_id: str, rule: Callable[[Transaction], T], *, seconds: float = 0.25) -> T:
        """Applies a rule to fresh state, then does its follow-ups for up to `seconds`."""
        return self.apply_with_write(run_id, lambda tx, _: rule(tx), seconds=seconds)

    def apply_with_write(self, run_id: str, rule: Rule[T], *, seconds: float = 0.25) -> T:
        """As `apply_rule`, for a rule that also adds to the write."""
        while True:
            with suppress(Restored):
                done = self.transact(self.new_snapshot(run_id), rule)
                self.run_deferred(done.follow_ups, seconds=seconds)
                if done.tx.writes.get(PAUSE):
                    self._park_offers(run_id)
                return done.result

    def _park_offers(self, run_id: str) -> None:
        try:
            for rule in rules_that_park(self.ledger, self.new_snapshot(run_id)):
                self.apply_with_write(run_id, rule)
        except Exception as error:
            log.info("the offers of paused run %r are left for slots to set aside: %r", run_id, error)

    def run_deferred(self, entries: Iterable[DeferredEntry], *, seconds: float | None = None) -> None:
        """Does deferred tasks and their follow-ups. After `seconds`, the rest are left to the sweepers.

        It never raises. A task that cannot be done now is in the ledger, and falls due again.
        """
        deadline = None if seconds is None else time.monotonic() + seconds
        waiting = deque(_by_run(entries))
        while waiting and (deadline is None or time.monotonic() < deadline):
            waiting.extend(_by_run(self._do(waiting.popleft())))
        if waiting:
            with suppress(Unavailable):
                timers.make_due(self.ledger, [entry.text for batch in waiting for entry in batch])

    def send(self, reply: Reply, offers: Sequence[Offer] = (), about: Offer | None = None) -> None:
        """Publishes the messages that an applied write calls for."""
        if offers or reply.wakes:
            wakes = [(QueueLane.named(queue_lane), message_id) for queue_lane, message_id in reply.wakes]
            about = next((offer for offer in offers if offer.pooled), about)
            self.publisher.send([offer for offer in offers if not offer.pooled], wakes, about)

    def _do(self, entries: list[DeferredEntry], rule: Rule[None] | None = None) -> list[DeferredEntry]:
        """Does tasks of one run in one write, and returns their follow-ups."""
        from chordal.rules.containment import failure_of

        run_id = entries[0].run
        try:
            run = self.cached_snapshot(run_id)
            return self.transact(run, rule or (lambda *_: None), deferred=entries).follow_ups
        except RunGone:
            with suppress(Unavailable):
                timers.discard(self.ledger, [entry.text for entry in entries])
        except Restored:
            pass  # Those that the ledger still has will fall due.
        except Unavailable as error:
            log.warning("run %r must wait: %s", run_id, error)
        except Exception as error:
            if len(entries) > 1:
                return [follow_up for entry in entries for follow_up in self._do([entry])]
            log.exception("run %r: %s failed", run_id, entries[0].text)
            if rule is None:
                return self._do(entries, partial(_stop_instead, entries[0], failure_of(error)))
        return []


def _stop_instead(entry: DeferredEntry, failure: Failure, tx: Transaction, write: Write) -> None:
    from chordal.rules.containment import put_off, stop_run

    tx.pending.clear()
    if tx.run.id == FLEET or stop_run(tx, "", failure):
        put_off(tx, entry.task)


def _by_run(entries: Iterable[DeferredEntry]) -> list[list[DeferredEntry]]:
    batches = defaultdict(list)
    for entry in entries:
        batches[entry.run].append(entry)
    # The fleet's records are contended, and a long write would keep losing to short ones.
    fleet, size = batches.pop(FLEET, []), _FLEET_TASKS_IN_A_WRITE
    return [*batches.values(), *(fleet[first : first + size] for first in range(0, len(fleet), size))]
