"""What follows when a rule raises, so that the error stops nothing beyond its own operation or run.

A transaction is made of parts: chores and claims. When one raises an error that will not pass, the engine
applies the transaction again, and this module takes that part's place. The rest, such as a step's result,
is committed as usual.

    a claim                 its operation fails, or is held if its effect is in doubt
    a loop's chore          the loop fails, once its iterations have ended
    any other chore         the run halts and unwinds, as for an unhandled failure
    a chore under a halt    the run cannot unwind, and ends as failed once no effect is open
"""

from typing import Any

from chordal.rules.attempts import claims
from chordal.rules.attempts.claims import Catalog, Claim
from chordal.rules.effects import reconciliation
from chordal.rules.graph.loops import iteration_counter, started_field
from chordal.rules.graph.progress import end_run
from chordal.rules.operations.endings import fail
from chordal.rules.operations.halts import halt, own_halt
from chordal.rules.transaction import Transaction
from chordal_shared.errors import ChordalError, Failure, Fault
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Ticket
from chordal_shared.model.records import ERRORS, PAUSE, RESULT, Error, Halt, Result, halt_field, tally_field

_ABANDONED = "@abandoned"
_LOOK_AGAIN = 1.0
_LONGEST_MESSAGE = 1000


def failure_of(error: Exception) -> Failure:
    if isinstance(error, Fault):
        return error.failure
    if isinstance(error, ChordalError):
        return Failure(error.code, as_text(error.message), structural=True)
    reason = f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
    return Failure("CH-4166", f"the run's data could not be worked on: {as_text(reason)}", structural=True)


def as_text(text: str) -> str:
    """Without the lone surrogates that JSON cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def claim(tx: Transaction, ticket: Ticket, slot: str, catalog: Catalog) -> Claim | None:
    claimed = None
    if failure := tx.enter("claim", *ticket):
        _after_failed_claim(tx, ticket, failure)
    else:
        claimed = claims.claim(tx, ticket, slot, catalog)
    tx.leave()
    return claimed


def claim_in_batch(tx: Transaction, ticket: Ticket, catalog: Catalog) -> Claim | None:
    """One that fails is left for an ordinary claim."""
    batched_claim = None if tx.enter("claim", *ticket) else claims.claim_in_batch(tx, ticket, catalog)
    tx.leave()
    return batched_claim


def after_failed_chore(tx: Transaction, name: str, args: tuple[Any, ...], failure: Failure) -> None:
    if not tx.run.id:
        put_off(tx, name, args)
    elif name == "tend":
        _stop_loop(tx, args[0], failure)
    elif stop_run(tx, str(args[0]).rstrip("/") if args else "", failure):
        tx.afterwards(name, *args)  # Under a halt it has less to work out, and the graph needs it to close.


def put_off(tx: Transaction, name: str, args: tuple[Any, ...]) -> None:
    tx.after(tx.run.settings.lease, name, *args)


def stop_run(tx: Transaction, subject: str, failure: Failure) -> bool:
    """Reads neither the plan nor an operation, which may be what is damaged. False if it cannot unwind."""
    if tx.read_field(RESULT, Result) or tx.read_field(_ABANDONED, bool):
        return False
    is_first = own_halt(tx, "") is None
    if is_first:
        halt(tx, None, "", Halt("failed", failure, subject or "the run"))
    elif tx.reads[halt_field("")]:
        tx.set(_ABANDONED, True)
        tx.note("", "abandoned", error=failure)
        tx.afterwards("abandon")
    else:
        return True
    tx.append(ERRORS, Error(subject, subject.rpartition("/")[2], 0, failure))
    return is_first


def abandon(tx: Transaction) -> None:
    """Ends a run whose graph cannot close. A pause keeps compensators from starting meanwhile."""
    if tx.read_field(RESULT, Result):
        return
    running, held = (tx.read_field(tally_field(name), int) for name in ("running", "held"))
    # An operation whose record is damaged is counted as running for ever.
    if not tx.read_field(PAUSE, bool) or held or (running and tx.run.is_in_a_hand()):
        tx.set(PAUSE, True)
        tx.after(_LOOK_AGAIN, "abandon")
    else:
        end_run(tx, Result("failed"), own_halt(tx, ""))


def _after_failed_claim(tx: Transaction, ticket: Ticket, failure: Failure) -> None:
    operation, fence = ticket
    op = tx.read(operation)
    if op is None or not claims.is_claimable(op, fence):
        return
    if op.state == READY:
        fail(tx, tx.place(operation), tx.edit(operation), failure)
    else:
        reconciliation.hold_unasked(tx, tx.place(operation), tx.edit(operation), failure)


def _stop_loop(tx: Transaction, operation: str, failure: Failure) -> None:
    op = tx.read(operation)
    if op is None or op.waiting != "children":
        return
    at = tx.place(operation)
    stem = at.stem(op)
    started = tx.read_field(started_field(stem), int) or 0
    if tx.count(iteration_counter(stem)) < started:
        halt(tx, at, stem, Halt("failed", failure, operation))
    else:
        op = tx.edit(operation)
        op.maybe_applied = op.maybe_applied or bool(started and at.node.compensators)
        fail(tx, at, op, failure)
