"""Takes back the assignment of a slot that is gone, is blocked, or cannot make its write."""

import logging
import uuid
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from chordal.engine.engine import Engine, Rule
from chordal.rules.attempts.claims import Claim
from chordal.rules.attempts.reports import conclude, offer_unstarted, recover
from chordal.rules.containment import as_text, failure_of, stop_run
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import assignments, offers
from chordal_shared.ledger.write import AssignmentChanged, Rejected, Restored, RunGone, Write
from chordal_shared.model.attempt import Report
from chordal_shared.model.events import LateEvent
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Ticket

log = logging.getLogger("chordal.engine")

Reports = Sequence[tuple[Claim, Report]]
_BATCHES_GIVEN_BACK = 4


def smaller_batch(tickets: Sized) -> int:
    """The size of batch in which tickets that were stuck behind a slow step are offered again."""
    return max(len(tickets) // _BATCHES_GIVEN_BACK, 1)


def offer_unstarted_steps(
    engine: Engine, slot: str, started: int, is_still_blocked: Callable[[], bool]
) -> None:
    """Offers what a slot has not started, when its step keeps it from doing so itself."""
    if not (held := assignments.read(engine.ledger, slot)):
        return
    assignment = held[0]
    offer = assignment.offer

    def rule(tx: Transaction, write: Write) -> None:
        assignments.require_unchanged(write, assignment)
        offer_unstarted(tx, slot, offer.tickets, started)
        if not is_still_blocked():
            raise AssignmentChanged

    with suppress(AssignmentChanged, Restored, RunGone):
        engine.transact(engine.new_snapshot(offer.run), rule, most_in_a_batch=smaller_batch(offer.tickets))


def is_assignment_wanted(engine: Engine, slot: str) -> bool:
    """Whether anything that the slot took is still its own, or still to be started."""
    if not (held := assignments.read(engine.ledger, slot)):
        return False
    assignment = held[0]
    operations = [operation for operation, _ in assignment.offer.tickets]
    tx = Transaction(engine.new_snapshot(assignment.offer.run))
    tx.preload(operations)
    return any(op and (op.holder == slot or op.state == READY) for op in map(tx.read, operations))


def recover_assignment(engine: Engine, slot: str, *, only_if_lapsed: bool = True) -> None:
    """Counts the slot's running attempts as lost, offers the rest again, and ends its lease.

    Of several who try this at once, one succeeds. A renewal or a commit by the slot stops them all.
    """
    for assignment in assignments.read(engine.ledger, slot):
        _recover(engine, assignment, only_if_lapsed)


def _recover(engine: Engine, assignment: assignments.StoredAssignment, only_if_lapsed: bool) -> None:
    slot, offer = assignment.slot, assignment.offer

    def require_unchanged(write: Write) -> None:
        assignments.require_unchanged(write, assignment)
        if only_if_lapsed:
            assignments.require_lapsed(write, slot)

    def recover_all(tx: Transaction, write: Write) -> None:
        require_unchanged(write)
        assignments.release(write, slot, assignment.name, offer)
        recover(tx, slot, offer.tickets)

    def recover_one(ticket: Ticket, tx: Transaction, write: Write) -> None:
        require_unchanged(write)
        recover(tx, slot, [ticket])

    with suppress(AssignmentChanged, Restored):
        with suppress(RunGone):
            if _try(engine, offer.run, recover_all) is None:
                return
            for ticket in offer.tickets:
                if error := _try(engine, offer.run, partial(recover_one, ticket)):
                    _stop_run(engine, offer.run, ticket[0], error)
        require_unchanged(write := engine.ledger.write())
        assignments.release(write, slot, assignment.name, offer)
        engine.ledger.apply(write)


def return_assignment(engine: Engine, slot: str) -> None:
    """Offers it again as it is, for a slot that cannot read the run. A sweeper sends the message."""
    for assignment in assignments.read(engine.ledger, slot):
        assignments.require_unchanged(write := engine.ledger.write(), assignment)
        assignments.release(write, slot, assignment.name, assignment.offer)
        offers.add(write, replace(assignment.offer, pooled=False, chord=None, id=uuid.uuid4().hex))
        with suppress(AssignmentChanged, Restored):
            engine.ledger.apply(write)


def salvage_assignment(engine: Engine, slot: str, run_id: str, reports: Reports, error: Exception) -> None:
    """Saves what it can after a slot's write raised an error that no deferred task or claim accounts for.

    Each report is committed by itself. If there is none to blame, the error is the run's.
    """
    log.error("run %r: slot %s cannot make its write", run_id, slot, exc_info=error)
    with suppress(Restored, RunGone):
        for claim, report in reports:
            _commit_alone(engine, slot, claim, report)
        if not reports:
            _stop_run(engine, run_id, "", error)
    recover_assignment(engine, slot, only_if_lapsed=False)


def _commit_alone(engine: Engine, slot: str, claim: Claim, report: Report) -> None:
    """Commits the report, or else a bare copy of it. If both fail, logs its outputs and stops the run."""

    def commit(given: Report, tx: Transaction, write: Write) -> None:
        conclude(tx, claim, given, slot, has_lease=False)
        while tx.pending:
            tx.do_in_later_write(tx.pending.popleft())

    def note(tx: Transaction, write: Write) -> None:
        outputs = {name: tx.store(text) for name, text in (report.outputs or {}).items()}
        event = LateEvent(ending=report.ending, slot=slot, outputs=outputs)
        tx.record(claim.ref.id, event, claim.invocation.attempt)

    run_id, failure = claim.invocation.run_id, report.failure
    if failure is not None:
        failure = replace(failure, message=as_text(str(failure.message)), traceback=None, retry_after=None)
    for given in (report, replace(report, log="", facts=None, failure=failure)):
        if (error := _try(engine, run_id, partial(commit, given))) is None:
            return
    assert error is not None
    _try(engine, run_id, note)
    _stop_run(engine, run_id, claim.ref.id, error)


def _stop_run(engine: Engine, run_id: str, subject: str, error: Exception) -> None:
    _try(engine, run_id, lambda tx, _: stop_run(tx, subject, failure_of(error)))


def _try(engine: Engine, run_id: str, rule: Rule[object]) -> Exception | None:
    """Applies the rule, or returns its error if that will not pass."""
    try:
        follow_ups = engine.transact(engine.new_snapshot(run_id), rule).follow_ups
    except (Rejected, Unavailable):
        raise
    except Exception as error:
        log.warning("run %r: a write failed: %r", run_id, error)
        return error
    engine.run_deferred(follow_ups, seconds=0.25)
    return None
