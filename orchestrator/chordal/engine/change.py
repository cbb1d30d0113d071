"""One change to a run on its way to the ledger. `engine` describes the loop that it goes round."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from chordal.engine.blobs import Lost
from chordal.engine.dispatch.offers import MOST_IN_A_BATCH
from chordal.engine.snapshot import RunSnapshot
from chordal.rules.transaction import Transaction
from chordal_shared.errors import ChordalError, Failure, Fault, Unavailable
from chordal_shared.ledger import timers
from chordal_shared.ledger.ledger import Ledger
from chordal_shared.ledger.write import (
    DeferredTaskGone,
    Misjudged,
    PrimaryChanged,
    Rejected,
    Reply,
    Stale,
    Write,
)
from chordal_shared.model.deferred import DeferredEntry
from chordal_shared.model.offers import Offer
from chordal_shared.settings import BadSetting

log = logging.getLogger("chordal.engine")

T = TypeVar("T")
Rule = Callable[[Transaction, Write], T]


class CommitResult(Generic[T]):
    """What the rule returned, and what came of its write. `follow_ups` are still to be done."""

    __slots__ = ("follow_ups", "offers", "reply", "result", "tx")

    def __init__(self, result: T, tx: Transaction, reply: Reply, offers: list[Offer]) -> None:
        self.result, self.tx, self.reply, self.offers = result, tx, reply, offers
        self.follow_ups = list(map(DeferredEntry.parse, reply.follow_ups))


class Change(Generic[T]):
    """A rule to apply to a run, and the `deferred` tasks to do in the same write. It is used once.

    `chorded` is the count whose task is left to a chord's body, and `task` is the Celery task at work.
    """

    # Those of the latest try.
    tx: Transaction
    write: Write
    result: T
    offers: list[Offer]
    texts: dict[str, str]

    def __init__(
        self,
        run: RunSnapshot,
        rule: Rule[T],
        deferred: Sequence[DeferredEntry] = (),
        chorded: str | None = None,
        task: str | None = None,
        most_in_a_batch: int = MOST_IN_A_BATCH,
    ) -> None:
        self.run, self.rule, self.deferred = run, rule, deferred
        self.chorded, self.task, self.most_in_a_batch = chorded, task, most_in_a_batch
        self.is_just_read = False
        """Set it if the snapshot is whole and new. A write that would only check it is then left out."""
        self.blobs_tried: dict[str, Fault | None] = {}
        self._failed_parts: list[tuple[tuple[Any, ...], Failure]] = []
        self._is_afresh = False

    def begin(self, ledger: Ledger) -> tuple[Transaction, Write]:
        """Starts a try, with the deferred tasks queued."""
        run = self.run
        run.trim()
        self.tx = tx = Transaction(run, self.chorded, self._failed_parts, self.blobs_tried)
        self.write = write = ledger.write()
        write.epoch, write.term = run.epoch, run.term
        for entry in self.deferred:
            timers.finish(write, entry, run.id)
            # Arrivals at one count each leave the same task, and once is enough.
            if entry.task not in tx.pending:
                tx.do_in_this_write(entry.task)
        return tx, write

    @property
    def only_checks_its_run(self) -> bool:
        tx = self.tx
        return not (self.write.changes_anything or tx.touches_shared or tx.used_outbox)

    def committed(self, reply: Reply) -> CommitResult[T]:
        """Has the snapshot learn what was written."""
        run = self.run
        run.texts.update(self.texts)
        run.records.update(self.tx.writes)
        for field, count in reply.counts:
            run.texts[field] = str(count)
        for field, text in reply.learnt:
            run.texts[field] = text
            run.records.pop(field, None)
        return CommitResult(self.result, self.tx, reply, self.offers)

    def get_ready_to_repeat(self, error: Exception, ledger: Ledger) -> None:
        """Changes what made the last try fail. Raises if another try would do no better."""
        from chordal.rules.containment import failure_of

        run, tx, deferred, self.is_just_read = self.run, self.tx, self.deferred, False
        if isinstance(error, Misjudged):
            run.refresh(list(tx.outbox.guessed))
            return
        if isinstance(error, Stale):
            run.has_changed(tx.reads)
            return
        if isinstance(error, PrimaryChanged):
            run.forget()  # Not every read is checked, since some things cannot change on one primary.
            return
        if isinstance(error, DeferredTaskGone):
            self.deferred = [entry for entry in deferred if entry.text != error.args[0]]
            return
        if isinstance(error, Rejected | Unavailable):
            raise error
        # An old snapshot, or a task that is already done, can mislead a rule into any error.
        due = timers.due_at(ledger, [entry.text for entry in deferred])
        undone = [entry for entry, when in zip(deferred, due, strict=True) if when is not None]
        if run.has_changed(tx.reads) or len(undone) < len(deferred):
            self.deferred = undone
        elif isinstance(error, OSError | BadSetting):
            raise Unavailable(f"this process cannot work on run {run.id!r}: {error}") from None
        elif tx.part is None and isinstance(error, ChordalError | Fault):
            raise error
        elif not self._is_afresh:
            run.forget()
            self._is_afresh = True
        elif tx.part is None or tx.enter(*tx.part):
            raise error
        else:
            log.error(
                "run %r: %r failed", run.id, tx.part, exc_info=None if isinstance(error, Lost) else error
            )
            self._failed_parts.append((tx.part, failure_of(error)))
