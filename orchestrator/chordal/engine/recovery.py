"""Takes back what a slot had in hand."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from chordal.engine.engine import Engine, Rule
from chordal.rules.attempts import reports as attempts
from chordal.rules.attempts.claims import Claim
from chordal.rules.containment import as_text, failure_of, stop_run
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.write import AssignmentChanged, Rejected, Restored, RunGone, Write
from chordal_shared.model.attempt import Report
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Offer, Ticket

log = logging.getLogger("chordal.engine")

decode_offer = msgspec.json.Decoder(Offer).decode


def offer_unstarted_steps(
    engine: Engine, slot: str, started: int, is_still_blocked: Callable[[], bool]
) -> None:
    """Offers what a slot has not started, when its step keeps it from doing so itself."""
    ledger = engine.ledger
    text = ledger.connection.call("HGET", ledger.keys.assignments, slot)
    if text is None:
        return
    assignment = decode_offer(text)

    def relieve(tx: Transaction, write: Write) -> None:
        write.require_same(ledger.keys.assignments, {slot: text}, AssignmentChanged)
        attempts.offer_unstarted(tx, slot, assignment.tickets, started)
        if not is_still_blocked():
            raise AssignmentChanged

    with suppress(AssignmentChanged, Restored, RunGone):
        engine.transact(
            engine.new_snapshot(assignment.run), relieve, most_in_a_slice=max(len(assignment.tickets) // 4, 1)
        )


def is_assignment_wanted(engine: Engine, slot: str) -> bool:
    """False once nothing that the slot took is still its own, or still to be started."""
    text = engine.ledger.connection.call("HGET", engine.ledger.keys.assignments, slot)
    if text is None:
        return False
    assignment = decode_offer(text)
    operations = [operation for operation, _ in assignment.tickets]
    tx = Transaction(engine.new_snapshot(assignment.run))
    tx.preload(operations)
    return any(op and (op.holder == slot or op.state == READY) for op in map(tx.read, operations))


def recover_assignment(engine: Engine, slot: str, *, only_if_lapsed: bool = True) -> None:
    """Of several who try this at once, one succeeds. A renewal or a commit by the slot stops them all."""
    ledger = engine.ledger
    text = ledger.connection.call("HGET", ledger.keys.assignments, slot)
    if text is None:
        return
    assignment = decode_offer(text)

    def require_assignment(write: Write) -> None:
        write.require_same(ledger.keys.assignments, {slot: text}, AssignmentChanged)
        if only_if_lapsed:
            write.require_lapsed(slot)

    def recover(tickets: Sequence[Ticket], tx: Transaction, write: Write) -> None:
        require_assignment(write)
        attempts.recover(tx, slot, tickets)

    def recover_all(tx: Transaction, write: Write) -> None:
        recover(assignment.tickets, tx, write)
        write.release(slot, assignment.line.queue)

    with suppress(AssignmentChanged, Restored):
        with suppress(RunGone):
            if _try(engine, assignment.run, recover_all) is None:
                return
            for ticket in assignment.tickets:
                if error := _try(engine, assignment.run, partial(recover, [ticket])):
                    _stop_run(engine, assignment.run, ticket[0], error)
        require_assignment(write := ledger.write())
        write.release(slot, assignment.line.queue)
        ledger.apply(write)


def return_hand(engine: Engine, slot: str) -> None:
    """Offers it again as it is, for a slot that cannot read the run. A sweeper sends the message."""
    ledger = engine.ledger
    if text := ledger.connection.call("HGET", ledger.keys.assignments, slot):
        assignment, write = replace(decode_offer(text), pooled=False, chord=None), ledger.write()
        write.require_same(ledger.keys.assignments, {slot: text}, AssignmentChanged)
        write.release(slot, assignment.line.queue)
        write.offer(assignment)
        with suppress(AssignmentChanged, Restored):
            ledger.apply(write)


def salvage_hand(
    engine: Engine, slot: str, run_id: str, reports: Sequence[tuple[Claim, Report]], error: Exception
) -> None:
    """For a slot whose write raises an error that no chore or claim accounts for.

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
    def conclude(given: Report, tx: Transaction, write: Write) -> None:
        attempts.conclude(tx, claim, given, slot, has_lease=False)
        while tx.agenda:
            name, args = tx.agenda.popleft()
            tx.afterwards(name, *args)

    def note(tx: Transaction, write: Write) -> None:
        outputs = {name: tx.store(text) for name, text in (report.outputs or {}).items()}
        tx.note(claim.at.id, "late", claim.call.attempt, ending=report.ending, slot=slot, outputs=outputs)

    run_id, failure = claim.call.run_id, report.failure
    if failure is not None:
        failure = replace(failure, message=as_text(str(failure.message)), traceback=None, retry_after=None)
    for given in (report, replace(report, log="", facts=None, failure=failure)):
        if (error := _try(engine, run_id, partial(conclude, given))) is None:
            return
    assert error is not None
    _try(engine, run_id, note)
    _stop_run(engine, run_id, claim.at.id, error)


def _stop_run(engine: Engine, run_id: str, subject: str, error: Exception) -> None:
    _try(engine, run_id, lambda tx, _: stop_run(tx, subject, failure_of(error)))


def _try(engine: Engine, run_id: str, rule: Rule[object]) -> Exception | None:
    """Applies the rule, or returns its error if that will not pass."""
    try:
        chores = engine.transact(engine.new_snapshot(run_id), rule).chores
    except (Rejected, Unavailable):
        raise
    except Exception as error:
        log.warning("run %r: a write failed: %r", run_id, error)
        return error
    engine.pursue(chores, seconds=0.25)
    return None
