"""Runs a rule against the ledger until it commits."""

import getpass
import logging
import os
import socket
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from chordal.engine.blobs import Blobs, Lost
from chordal.engine.commit import add_to_write
from chordal.engine.dispatch.local_queues import Membership, shared_queue
from chordal.engine.dispatch.offers import MOST_IN_A_SLICE, lower
from chordal.engine.durations import StepDurations
from chordal.engine.latency import Latencies
from chordal.engine.plans import Plans
from chordal.engine.snapshot import RunSnapshot
from chordal.rules.containment import failure_of, put_off, stop_run
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal_shared.errors import ChordalError, Failure, Fault, Unavailable
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import DeferredTaskGone, Rejected, Reply, Restored, RunGone, Stale, Write
from chordal_shared.model.offers import DeferredTask, Line, Offer
from chordal_shared.settings import BadSetting
from chordal_shared.store.fleet import FleetStore

log = logging.getLogger("chordal.engine")

T = TypeVar("T")
Rule = Callable[[Transaction, Write], T]
_REMEMBERED_RUNS = 64
_FLEET_CHORES = 16
_MOST_ARGUMENTS = 4000


class Publisher(Protocol):
    """Sends offers on their way. It never raises: the ledger has them, and a sweeper sends them again."""

    def send(self, offers: Sequence[Offer], wakes: Sequence[tuple[Line, str]], about: Offer | None) -> None:
        """`about` is a pooled offer that the wakes may be named after."""


class CommitResult(Generic[T]):
    __slots__ = ("chores", "offers", "reply", "result", "tx")

    def __init__(self, result: T, tx: Transaction, reply: Reply, offers: list[Offer]) -> None:
        self.result, self.tx, self.reply, self.offers = result, tx, reply, offers
        self.chores = [DeferredTask.parse(entry) for entry in reply.chores]


def whoami() -> str:
    with suppress(KeyError, OSError):
        user = os.fsencode(getpass.getuser()).decode(errors="backslashreplace")
        return f"{user}@{socket.gethostname()}"
    return socket.gethostname()


class Engine:
    """`actor` is the name under which its writes appear in each run's log."""

    def __init__(self, ledger: Ledger, publisher: Publisher, actor: str) -> None:
        self.ledger, self.publisher, self.actor = ledger, publisher, actor
        self.store = FleetStore(ledger)
        self.plans = Plans(ledger)
        self.blobs = Blobs(ledger, self.store)
        self.durations = StepDurations(ledger)
        self.latencies = Latencies()
        self.membership = Membership(ledger)
        self._runs: OrderedDict[str, RunSnapshot] = OrderedDict()
        self._lock = threading.Lock()

    def new_snapshot(self, run_id: str) -> RunSnapshot:
        return RunSnapshot(run_id, self.ledger, self.plans, self.blobs)

    def memory(self, run_id: str) -> RunSnapshot:
        with self._lock:
            run = self._runs.get(run_id)
            if run is None or run.epoch != self.ledger.epoch:
                run = self._runs[run_id] = self.new_snapshot(run_id)
                if len(self._runs) > _REMEMBERED_RUNS:
                    self._runs.popitem(last=False)
            self._runs.move_to_end(run_id)
            return run

    def transact(
        self,
        run: RunSnapshot,
        rule: Rule[T],
        *,
        chores: Sequence[DeferredTask] = (),
        chorded: str | None = None,
        task: str | None = None,
        most_in_a_slice: int = MOST_IN_A_SLICE,
    ) -> CommitResult[T]:
        """Applies `rule`, and does `chores`, in one write. The caller sees to the chores that come of it.

        Raises the `Rejected` of a guard that trying again cannot satisfy, and `Unavailable` for what may
        pass. A chore or a claim that raises anything else is replaced, as `rules.containment` describes.
        """
        failed: list[tuple[tuple[Any, ...], Failure]] = []
        is_afresh = False
        with run.lock:
            while True:
                run.trim()
                tx, write = Transaction(run, chorded), self.ledger.write()
                tx.failed_parts = failed
                try:
                    for chore in chores:
                        write.do_chore(chore, run.id)
                        # Arrivals at one count each leave the same chore, and once is enough.
                        if (chore.name, tuple(chore.args)) not in tx.agenda:
                            tx.then(chore.name, *chore.args)
                    result = rule(tx, write)
                    work_through(tx)
                    offers = self._offer(tx, write, most_in_a_slice) if tx.ready else []
                    texts = add_to_write(tx, write, self.actor, task)
                    self.durations.share(write)
                    sharing = self.latencies.share(write)
                    reply = self.ledger.apply(write, epoch=run.epoch)
                    if sharing:
                        self.latencies.shared()
                    break
                except Stale:
                    run.has_changed(tx.reads)
                except DeferredTaskGone as gone:
                    chores = [chore for chore in chores if chore.entry != gone.args[0]]
                except (Rejected, Unavailable):
                    raise
                except Exception as error:
                    # A rule can be misled into any error by an out-of-date snapshot, or a chore already done.
                    undone = self._still_to_do(chores)
                    if run.has_changed(tx.reads) or len(undone) < len(chores):
                        chores = undone
                    elif isinstance(error, OSError | BadSetting):
                        raise Unavailable(f"this process cannot work on run {run.id!r}: {error}") from None
                    elif tx.part is None and isinstance(error, ChordalError | Fault):
                        raise
                    elif not is_afresh:
                        run.forget()
                        is_afresh = True
                    elif tx.part is None or tx.enter(*tx.part):
                        raise
                    else:
                        log.error("run %r: %r failed", run.id, tx.part, exc_info=not isinstance(error, Lost))
                        failed.append((tx.part, failure_of(error)))
            run.texts.update(texts)
            run.records.update(tx.writes)
            for field, count in reply.counts:
                run.texts[field] = str(count)
        self.send(reply, offers)
        return CommitResult(result, tx, reply, offers)

    def act(self, run_id: str, rule: Callable[[Transaction], T], *, seconds: float = 0.25) -> T:
        """Applies a rule on fresh state, then works on what follows for a while."""
        return self.act_and_write(run_id, lambda tx, _: rule(tx), seconds=seconds)

    def act_and_write(self, run_id: str, rule: Rule[T], *, seconds: float = 0.25) -> T:
        while True:
            with suppress(Restored):
                done = self.transact(self.new_snapshot(run_id), rule)
                self.pursue(done.chores, seconds=seconds)
                return done.result

    def pursue(self, chores: Iterable[DeferredTask], *, seconds: float | None = None) -> None:
        """Does chores and those that come of them. After `seconds`, the rest are left to the sweepers.

        It never raises. A chore that cannot be done now is in the ledger, and falls due again.
        """
        deadline = None if seconds is None else time.monotonic() + seconds
        waiting = deque(_by_run(chores))
        while waiting and (deadline is None or time.monotonic() < deadline):
            waiting.extend(_by_run(self._do(waiting.popleft())))
        if waiting:
            due_now = [part for batch in waiting for chore in batch for part in (0, chore.entry)]
            with suppress(Unavailable):
                for first in range(0, len(due_now), _MOST_ARGUMENTS):
                    some = due_now[first : first + _MOST_ARGUMENTS]
                    self.ledger.connection.call_even_if_full("ZADD", self.ledger.keys.timers, "XX", *some)

    def send(self, reply: Reply, offers: Sequence[Offer] = (), about: Offer | None = None) -> None:
        if offers or reply.wakes:
            wakes = [(Line.named(line), message_id) for line, message_id in reply.wakes]
            about = next((offer for offer in offers if offer.pooled), about)
            self.publisher.send([offer for offer in offers if not offer.pooled], wakes, about)

    def _offer(self, tx: Transaction, write: Write, most_in_a_slice: int) -> list[Offer]:
        offers = lower(tx, self.durations, most_in_a_slice)
        self.membership.route(tx.run.id, offers)
        for offer in offers:
            write.offer(offer)
            chord = offer.chord.id if offer.chord else None
            size = len(offer.tickets) if offer.pooled else None
            tx.note(
                offer.tickets[0][0],
                "offered",
                offer=offer.id,
                queue=shared_queue(offer.line.queue),
                slice=size,
                chord=chord,
            )
        for line in {offer.line for offer in offers}:
            write.wake(line)
        return offers

    def _still_to_do(self, chores: Sequence[DeferredTask]) -> list[DeferredTask]:
        timers, link = self.ledger.keys.timers, self.ledger.connection
        due = link.call("ZMSCORE", timers, *(chore.entry for chore in chores)) if chores else []
        return [chore for chore, when in zip(chores, due, strict=True) if when is not None]

    def _do(self, chores: list[DeferredTask], rule: Rule[None] | None = None) -> list[DeferredTask]:
        run_id = chores[0].run
        try:
            return self.transact(self.memory(run_id), rule or _nothing, chores=chores).chores
        except RunGone:
            with suppress(Unavailable):
                self.ledger.connection.call(
                    "ZREM", self.ledger.keys.timers, *(chore.entry for chore in chores)
                )
        except Restored:
            pass  # Those that the ledger still has will fall due.
        except Unavailable as error:
            log.warning("run %r must wait: %s", run_id, error)
        except Exception as error:
            if len(chores) > 1:
                return [following for chore in chores for following in self._do([chore])]
            log.exception("run %r: %s failed", run_id, chores[0].entry)
            if rule is None:
                return self._do(chores, partial(_stop_instead, chores[0], failure_of(error)))
        return []


def _stop_instead(chore: DeferredTask, failure: Failure, tx: Transaction, write: Write) -> None:
    tx.agenda.clear()
    if not tx.run.id or stop_run(tx, "", failure):
        put_off(tx, chore.name, tuple(chore.args))


def _nothing(tx: Transaction, write: Write) -> None:
    return None


def _by_run(chores: Iterable[DeferredTask]) -> list[list[DeferredTask]]:
    batches = defaultdict(list)
    for chore in chores:
        batches[chore.run].append(chore)
    # The fleet's records are contended, and a long write would keep losing to short ones.
    fleet = batches.pop("", [])
    few = [fleet[first : first + _FLEET_CHORES] for first in range(0, len(fleet), _FLEET_CHORES)]
    return [*batches.values(), *few]
