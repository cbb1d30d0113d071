"""What follows when a rule raises, so that the error stops nothing beyond its own operation or run.

A transaction is made of parts: deferred tasks and claims. When one raises an error that will not pass, the
engine applies the transaction again, and this module takes that part's place. The rest, such as a step's
result, is committed as usual.

    a claim                 its operation fails, or is held if its effect is in doubt
    AdvanceLoop             the loop fails, once its iterations have ended
    any other task          the run halts and is compensated, as for an unhandled failure
    a task under a halt     the run cannot be compensated, and ends as failed once no effect is open
"""

from chordal.rules.attempts import claims
from chordal.rules.attempts.claims import Catalog, Claim
from chordal.rules.effects import reconciliation
from chordal.rules.graph.loops import fail_loop
from chordal.rules.graph.progress import end_run
from chordal.rules.operations.endings import fail
from chordal.rules.operations.halts import halt, own_halt
from chordal.rules.transaction import Transaction
from chordal_shared.errors import ChordalError, Failure, Fault
from chordal_shared.model import deferred, events
from chordal_shared.model.deferred import FLEET, DeferredTask
from chordal_shared.model.fields import ABANDONED, ERRORS, HALT, PAUSE, RESULT, tally_field
from chordal_shared.model.lifecycle import READY
from chordal_shared.model.offers import Ticket
from chordal_shared.model.operation_id import parse_prefix, split_id
from chordal_shared.model.records import Error, Halt, RunResult

_LOOK_AGAIN = 1.0
_LONGEST_MESSAGE = 1000


def failure_of(error: Exception) -> Failure:
    """The failure that users see for an error that a rule raised."""
    if isinstance(error, Fault):
        return error.failure
    if isinstance(error, ChordalError):
        return Failure(error.code, as_text(error.message), structural=True)
    reason = f"{type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
    return Failure("CH-4166", f"the run's data could not be worked on: {as_text(reason)}", structural=True)


def as_text(text: str) -> str:
    """The text without the lone surrogates that JSON cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def claim(tx: Transaction, ticket: Ticket, slot: str, catalog: Catalog) -> Claim | None:
    """Claims an operation, or fails it if the claim is known to raise."""
    claimed = None
    if failure := tx.enter("claim", *ticket):
        _after_failed_claim(tx, ticket, failure)
    else:
        claimed = claims.claim(tx, ticket, slot, catalog)
    tx.leave()
    return claimed


def claim_in_batch(tx: Transaction, ticket: Ticket, catalog: Catalog) -> Claim | None:
    """Makes a batched claim. One that is known to raise is left for an ordinary claim."""
    batched_claim = None if tx.enter("claim", *ticket) else claims.claim_in_batch(tx, ticket, catalog)
    tx.leave()
    return batched_claim


def after_failed_task(tx: Transaction, task: DeferredTask, failure: Failure) -> None:
    if tx.run.id == FLEET:
        put_off(tx, task)
    elif isinstance(task, deferred.AdvanceLoop):
        fail_loop(tx, task.operation, failure)
    elif stop_run(tx, _subject_of(task), failure):
        tx.do_in_later_write(task)  # Under a halt it has less to work out, and the graph needs it to close.


def put_off(tx: Transaction, task: DeferredTask) -> None:
    """Tries the task again after a lease."""
    tx.set_timer(tx.run.settings.lease, task)


def stop_run(tx: Transaction, subject: str, failure: Failure) -> bool:
    """Halts the run, or abandons it if it had halted already. Returns whether this was its first halt.

    It reads neither the plan nor an operation, which may be what is damaged.
    """
    if tx.read_field(RESULT, RunResult) or tx.read_field(ABANDONED, bool):
        return False
    is_first = own_halt(tx, "") is None
    if is_first:
        halt(tx, None, "", Halt("failed", failure, subject or "the run"))
    elif tx.reads[HALT]:
        tx.set(ABANDONED, True)
        tx.record("", events.AbandonedEvent(failure))
        tx.do_in_later_write(deferred.AbandonRun())
    else:
        return True
    tx.append(ERRORS, Error(subject, split_id(subject)[1], 0, failure))
    return is_first


def abandon_run(tx: Transaction) -> None:
    """Ends a run whose graph cannot close. A pause keeps compensators from starting meanwhile."""
    if tx.read_field(RESULT, RunResult):
        return
    running, held = (tx.read_field(tally_field(name), int) for name in ("running", "held"))
    # An operation whose record is damaged is counted as running for ever.
    if not tx.read_field(PAUSE, bool) or held or (running and tx.run.has_assignments()):
        tx.set(PAUSE, True)
        tx.set_timer(_LOOK_AGAIN, deferred.AbandonRun())
    else:
        end_run(tx, RunResult("failed"), own_halt(tx, ""))


def _after_failed_claim(tx: Transaction, ticket: Ticket, failure: Failure) -> None:
    operation, fence = ticket
    op = tx.read(operation)
    if op is None or not claims.is_claimable(op, fence):
        return
    if op.state == READY:
        fail(tx, tx.locate(operation), tx.edit(operation), failure)
    else:
        reconciliation.hold_unasked(tx, tx.locate(operation), tx.edit(operation), failure)


def _subject_of(task: DeferredTask) -> str:
    """The operation that an error in this task is reported under. Empty for the run itself."""
    if isinstance(task, deferred.OpenGraph | deferred.CloseGraph | deferred.AdvanceCompensation):
        return task.prefix and parse_prefix(task.prefix).attempt_id
    return str(next(iter(task.stored()[1]), ""))
