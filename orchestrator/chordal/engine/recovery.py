"""Takes back what a slot had in hand."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from chordal.engine.engine import Engine, Rule
from chordal.rules import attempts
from chordal.rules.claims import Claim
from chordal.rules.containment import as_text, failure_of, stop_run
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Unavailable
from chordal_shared.ledger.write import HandChanged, Rejected, Restored, RunGone, Write
from chordal_shared.models.attempts import Report
from chordal_shared.models.lifecycle import READY
from chordal_shared.models.offers import Offer, Ticket

log = logging.getLogger("chordal.engine")

decode_offer = msgspec.json.Decoder(Offer).decode


def relieve_hand(engine: Engine, slot: str, started: int, is_still_blocked: Callable[[], bool]) -> None:
    """Offers what a slot has not started, when its step keeps it from doing so itself."""
    ledger = engine.ledger
    text = ledger.link.call("HGET", ledger.keys.hands, slot)
    if text is None:
        return
    hand = decode_offer(text)

    def relieve(tx: Transaction, write: Write) -> None:
        write.require_same(ledger.keys.hands, {slot: text}, HandChanged)
        attempts.offer_unstarted(tx, slot, hand.tickets, started)
        if not is_still_blocked():
            raise HandChanged

    with suppress(HandChanged, Restored, RunGone):
        engine.transact(
            engine.blank_memory(hand.run), relieve, most_in_a_slice=max(len(hand.tickets) // 4, 1)
        )


def is_hand_wanted(engine: Engine, slot: str) -> bool:
    """False once nothing that the slot took is still its own, or still to be started."""
    text = engine.ledger.link.call("HGET", engine.ledger.keys.hands, slot)
    if text is None:
        return False
    hand = decode_offer(text)
    operations = [operation for operation, _ in hand.tickets]
    tx = Transaction(engine.blank_memory(hand.run))
    tx.preload(operations)
    return any(op and (op.holder == slot or op.state == READY) for op in map(tx.read, operations))


def recover_hand(engine: Engine, slot: str, *, only_if_lapsed: bool = True) -> None:
    """Of several who try this at once, one succeeds. A renewal or a commit by the slot stops them all."""
    ledger = engine.ledger
    text = ledger.link.call("HGET", ledger.keys.hands, slot)
    if text is None:
        return
    hand = decode_offer(text)

    def require_hand(write: Write) -> None:
        write.require_same(ledger.keys.hands, {slot: text}, HandChanged)
        if only_if_lapsed:
            write.require_lapsed(slot)

    def recover(tickets: Sequence[Ticket], tx: Transaction, write: Write) -> None:
        require_hand(write)
        attempts.recover(tx, slot, tickets)

    def recover_all(tx: Transaction, write: Write) -> None:
        recover(hand.tickets, tx, write)
        write.release(slot, hand.line.queue)

    with suppress(HandChanged, Restored):
        with suppress(RunGone):
            if _try(engine, hand.run, recover_all) is None:
                return
            for ticket in hand.tickets:
                if error := _try(engine, hand.run, partial(recover, [ticket])):
                    _stop_run(engine, hand.run, ticket[0], error)
        require_hand(write := ledger.write())
        write.release(slot, hand.line.queue)
        ledger.apply(write)


def return_hand(engine: Engine, slot: str) -> None:
    """Offers it again as it is, for a slot that cannot read the run. A sweeper sends the message."""
    ledger = engine.ledger
    if text := ledger.link.call("HGET", ledger.keys.hands, slot):
        hand, write = replace(decode_offer(text), pooled=False, chord=None), ledger.write()
        write.require_same(ledger.keys.hands, {slot: text}, HandChanged)
        write.release(slot, hand.line.queue)
        write.offer(hand)
        with suppress(HandChanged, Restored):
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
    recover_hand(engine, slot, only_if_lapsed=False)


def _commit_alone(engine: Engine, slot: str, claim: Claim, report: Report) -> None:
    def conclude(given: Report, tx: Transaction, write: Write) -> None:
        attempts.conclude(tx, claim, given, slot, has_lease=False)
        while tx.agenda:
            name, args = tx.agenda.popleft()
            tx.afterwards(name, *args)

    def note(tx: Transaction, write: Write) -> None:
        outputs = {name: tx.keep(text) for name, text in (report.outputs or {}).items()}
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
        chores = engine.transact(engine.blank_memory(run_id), rule).chores
    except (Rejected, Unavailable):
        raise
    except Exception as error:
        log.warning("run %r: a write failed: %r", run_id, error)
        return error
    engine.pursue(chores, seconds=0.25)
    return None
