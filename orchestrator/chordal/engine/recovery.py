"""Takes back the assignment of a slot that is gone, is blocked, or cannot make its write."""

import logging
import uuid
import zlib
from collections.abc import Callable, Container, Sequence, Sized
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from chordal.engine.engine import Engine, Rule
from chordal.rules.attempts.claims import Claim
from chordal.rules.attempts.late_reports import apply_report_after_sealing
from chordal.rules.attempts.reports import Batch, conclude, offer_unstarted, recover
from chordal.rules.containment import as_text, failure_of, stop_run
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Unavailable
from chordal_shared.ledger import assignments, blobs, offers
from chordal_shared.ledger.assignments import StoredAssignment
from chordal_shared.ledger.write import AssignmentChanged, Rejected, Restored, RunGone, Write
from chordal_shared.model.attempt import Report
from chordal_shared.model.deferred import FLEET
from chordal_shared.model.events import LateEvent
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import OVERLAPPING, Ticket

log = logging.getLogger("chordal.engine")

Reports = Sequence[tuple[Claim, Report]]
_BATCHES_GIVEN_BACK = 4


def smaller_batch(tickets: Sized) -> int:
    """The size of batch in which tickets that were stuck behind a slow step are offered again."""
    return max(len(tickets) // _BATCHES_GIVEN_BACK, 1)


def progress_mark(assignment: str | None, started: int) -> int:
    """One number that says which assignment a slot is working on, and how much of its batch has begun."""
    return zlib.crc32((assignment or "").encode()) << 16 | started


def offer_unstarted_steps(engine: Engine, slot: str, mark: int, is_still_blocked: Callable[[], bool]) -> None:
    """Offers what a slot has not started, when its step keeps it from doing so itself."""

    def rule(assignment: StoredAssignment, tx: Transaction, write: Write) -> None:
        started = mark & 0xFFFF
        is_current = progress_mark(assignment.name, started) == mark
        assignments.require_unchanged(write, assignment)
        offer_unstarted(tx, slot, assignment.offer.tickets, started if is_current else 0)
        if not is_still_blocked():
            raise AssignmentChanged

    for each in assignments.read(engine.ledger, slot):
        run, most = engine.new_snapshot(each.offer.run), smaller_batch(each.offer.tickets)
        with suppress(AssignmentChanged, Restored, RunGone):
            engine.transact(run, partial(rule, each), most_in_a_batch=most)


def is_assignment_wanted(engine: Engine, slot: str) -> bool:
    """Whether anything that the slot took is still its own, or still to be started."""
    for assignment in assignments.read(engine.ledger, slot):
        operations = [operation for operation, _ in assignment.offer.tickets]
        tx = Transaction(engine.new_snapshot(assignment.offer.run))
        tx.preload(operations)
        if any(op and (op.holder == slot or op.state == READY) for op in map(tx.read, operations)):
            return True
    return False


def recover_assignment(
    engine: Engine, slot: str, names: Container[str] | None = None, *, only_if_lapsed: bool = True
) -> None:
    """Counts the running attempts as lost and offers the rest again, in all of a slot's assignments or some.

    Of several who try this at once, one succeeds. A renewal or a commit by the slot stops them all.
    """
    held = assignments.read(engine.ledger, slot)
    company = sum(len(each.offer.tickets) for each in held)
    shares_a_batch = sum(each.offer.kind != OVERLAPPING for each in held) > 1
    problem: Exception | None = None
    for each in held:
        if names is None or each.name in names:
            batch: Batch = "from the start" if each.offer.cost or shares_a_batch else "after a claim"
            try:
                _recover(
                    engine, each, company, "none" if each.offer.kind == OVERLAPPING else batch, only_if_lapsed
                )
            except Exception as error:  # One run's trouble must not keep the others' work.
                problem = error
    if problem:
        raise problem


def _recover(
    engine: Engine, assignment: StoredAssignment, company: int, batch: Batch, only_if_lapsed: bool
) -> None:
    slot, offer = assignment.slot, assignment.offer

    def require_unchanged(write: Write) -> None:
        assignments.require_unchanged(write, assignment)
        if only_if_lapsed:
            assignments.require_lapsed(write, slot)

    def recover_all(tx: Transaction, write: Write) -> None:
        require_unchanged(write)
        assignments.release(write, slot, assignment.name, offer)
        recover(tx, slot, offer.tickets, company, batch)

    def recover_one(ticket: Ticket, tx: Transaction, write: Write) -> None:
        require_unchanged(write)
        recover(tx, slot, [ticket], company, "none")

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


def return_assignment(engine: Engine, slot: str, names: Container[str]) -> None:
    """Offers it again as it is, for a slot that cannot read the run. A sweeper sends the message."""
    for assignment in assignments.read(engine.ledger, slot):
        if assignment.name not in names:
            continue
        assignments.require_unchanged(write := engine.ledger.write(), assignment)
        assignments.release(write, slot, assignment.name, assignment.offer)
        offers.add(write, replace(assignment.offer, pooled=False, chord=None, id=uuid.uuid4().hex))
        with suppress(AssignmentChanged, Restored):
            engine.ledger.apply(write)


def report_after_sealing(engine: Engine, run_id: str, reports: Reports) -> None:
    """Keeps what the reports say of effects, for a run that is no longer in the ledger."""
    blobs.discard(engine.ledger, run_id)
    for claim, report in reports:
        if claim.invocation.contract.guarded:
            rule = partial(apply_report_after_sealing, claimed=claim, kind=report.ending, slot=engine.actor)
            engine.apply_rule(FLEET, rule)


def salvage_assignment(
    engine: Engine, names: Container[str], run_id: str, reports: Reports, error: Exception
) -> None:
    """Saves what it can after a slot's write raised an error that no deferred task or claim accounts for.

    Each report is committed by itself. If there is none to blame, the error is the run's.
    """
    slot = engine.actor
    log.error("run %r: slot %s cannot make its write", run_id, slot, exc_info=error)
    with suppress(Restored, RunGone):
        for claim, report in reports:
            _commit_alone(engine, slot, claim, report)
        if not reports:
            _stop_run(engine, run_id, "", error)
    recover_assignment(engine, slot, names, only_if_lapsed=False)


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
