"""How an operation ends, or is retried. Every ending goes through `finish`."""

import random

import msgspec
from msgspec import Raw

from chordal.language.expressions.evaluation import evaluate
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader, is_taken, loop_with_body
from chordal.rules.operations import failed_items, invalidation, left_in_place
from chordal.rules.operations.halts import halt, halt_stopping
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
from chordal_shared.model import deferred
from chordal_shared.model.deferred import FLEET
from chordal_shared.model.events import MoveEvent
from chordal_shared.model.fields import ERRORS, SPENT_KEYS, UNDO_LIST
from chordal_shared.model.lifecycle import (
    CANCELLED,
    FAILED,
    READY,
    RETRYING,
    RUNNING,
    SKIPPED,
    SUCCEEDED,
    UNREACHED,
)
from chordal_shared.model.plan import Node, Retry, Route
from chordal_shared.model.records import Error, Halt, Operation

TIMED_OUT = "HX-4108"
_LONGEST_DELAY = 100 * 365 * 86400.0
_LONGEST_STOP = 8.0
"""By when a cancelled step has stopped, or been killed."""
_AFTER_ENDING = {
    "graph": deferred.NotifyTargets,
    "iteration": deferred.AdvanceIteration,
    "undo": deferred.RecordCompensator,
    "call": deferred.NotifyCaller,
}


def begin_attempt(tx: Transaction, at: OperationRef, op: Operation) -> None:
    op.attempt += 1
    op.fence += 1
    tx.move(at, op, RUNNING)


def succeed(tx: Transaction, at: OperationRef, op: Operation, outputs: dict[str, Raw] | None = None) -> None:
    """Ends an operation as SUCCEEDED, with defaults for the outputs that it lacks."""
    for port in at.node.outputs:
        if port.default is not None and port.name not in (outputs or ()):
            default = evaluate(port.default, Reader(tx, at.frame))
            outputs = {**(outputs or {}), port.name: tx.store(msgspec.json.encode(default))}
    op.outputs = outputs or None
    finish(tx, at, op, SUCCEEDED, MoveEvent(routed=op.chosen) if op.chosen else None)


def fail(tx: Transaction, at: OperationRef, op: Operation, failure: Failure) -> None:
    """Fails an operation for good, whatever its retry policy says."""
    if op.state == READY:
        begin_attempt(tx, at, op)
    op.failure = msgspec.structs.replace(failure, traceback=None)
    if op.sub_call is None:
        report_error(tx, at, op, failure)
        failed_items.count_if_item(tx, at)
    finish(tx, at, op, FAILED, MoveEvent(error=failure))
    if at.frame.kind == "graph":
        halt_unless_handled(tx, at, op)


def fail_attempt(tx: Transaction, at: OperationRef, op: Operation, failure: Failure) -> None:
    """Retries, skips or fails an operation whose attempt has failed, as its policy says."""
    charged, retry = op.attempt - op.excused_attempts, at.node.retry
    if _on_timeout(at.node, failure) == "skip":
        finish(tx, at, op, SKIPPED, MoveEvent(error=failure))
    elif retry is None or op.lost_race or not _allows_retry(at.node, charged, failure):
        fail(tx, at, op, failure)
    elif at.node.impl is None and (undone := tx.read_field(SPENT_KEYS + at.id, str)):
        # A remote that ignores a repeated key would say that it had done what has since been undone.
        why = f"It is not retried, as {undone} was undone and would be sent under its old key; resume the run"
        fail(tx, at, op, msgspec.structs.replace(failure, message=f"{failure.message}. {why}"))
    else:
        delay = backoff(retry, charged + 1, f"{tx.run.id}\0{at.id}")
        _schedule_retry(tx, at, op, max(delay, failure.retry_after or 0.0), MoveEvent(error=failure))


def end_halted(tx: Transaction, at: OperationRef, op: Operation, reason: Halt | None) -> None:
    """Ends the attempt of a loop or subworkflow that stopped early. `reason` is its own halt, if any."""
    if reason and reason.kind == "timeout":
        fail_attempt(tx, at, op, timeout_failure(at))
    elif reason and (cause := reason.failure):
        message = f"{reason.operation} failed: {cause.code} {cause.message}"
        fail_attempt(tx, at, op, Failure("CH-4110", message, cause.error_class, structural=cause.structural))
    else:
        finish(tx, at, op, CANCELLED)


def may_halt(at: OperationRef, attempt: int, failure: Failure) -> bool:
    """False if this failure is sure to leave the operation's siblings free to start."""
    loop = loop_with_body(at)
    tolerated = loop is not None and loop.on_item_failure == "continue"
    return not (_allows_retry(at.node, attempt, failure) or (tolerated and not at.node.handlers))


def _allows_retry(node: Node, charged: int, failure: Failure) -> bool:
    retry = node.retry
    if retry is None or charged >= retry.max_attempts or failure.structural:
        return False
    return (
        retry.retry_on is None
        or failure.error_class in retry.retry_on
        or _on_timeout(node, failure) == "retry"
    )


def _on_timeout(node: Node, failure: Failure) -> str | None:
    return node.timeout.action if node.timeout and failure.code == TIMED_OUT else None


def run_again(tx: Transaction, at: OperationRef, op: Operation, why: str) -> None:
    """Retries at once after an attempt that was not the step's failure, and so is not charged to it."""
    op.excused_attempts += 1
    _schedule_retry(tx, at, op, 0.0, MoveEvent(excused=why))


def after_loss(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """Runs a step again after its worker was lost, unless that has happened too often."""
    if op.loss_excused:
        op.loss_excused, op.runs_alone = False, True
    else:
        op.losses += 1
    if op.losses < tx.run.settings.max_losses:
        run_again(tx, at, op, "the worker was lost")
        return
    message = f"its worker was lost {op.losses} times while it ran; the step may be killing its process"
    fail(tx, at, op, Failure("CH-4102", message))


def timeout_failure(at: OperationRef) -> Failure:
    limit = f" of {at.node.timeout.seconds:g} s" if at.node.timeout else ""
    return Failure(TIMED_OUT, f"the attempt ran past its timeout{limit}", "timeout")


def backoff(retry: Retry, attempt: int, seed: str) -> float:
    """The delay before `attempt`. Jitter is seeded, so that applying a rule twice gives one answer."""
    delay = 0.0 if retry.backoff == "none" else retry.initial_delay
    if retry.backoff == "linear":
        delay *= retry.multiplier * (attempt - 1)
    elif retry.backoff == "exponential" and delay:
        try:
            delay *= retry.multiplier ** (attempt - 2)
        except OverflowError:
            delay = _LONGEST_DELAY
    delay = max(0.0, min(delay, _LONGEST_DELAY if retry.max_delay is None else retry.max_delay))
    return delay * random.Random(f"{seed}\0{attempt}").random() if retry.jitter and delay else delay


def finish(
    tx: Transaction, at: OperationRef, op: Operation, state: str, detail: MoveEvent | None = None
) -> None:
    """Settles an operation, and queues the task that tells its scope."""
    node, was_running = at.node, op.state == RUNNING
    _clear_attempt(tx, at, op)
    tx.move(at, op, state, detail)
    if node.compensators or node.subworkflow:
        _record_for_undo(tx, at, op, was_running=was_running)
    if node.compensators or at.frame.is_covered:
        left_in_place.note_ending(tx, at, op)
    if node.cache:
        invalidation.note_cached(tx, at, op)
    tx.do_in_this_write(_AFTER_ENDING[at.frame.kind](at.id))


def report_error(tx: Transaction, at: OperationRef, op: Operation, failure: Failure) -> None:
    tx.append(ERRORS, Error(at.id, at.node.id, op.attempt, failure))


def release_permits(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """Gives the operation's permits back to the fleet."""
    if not op.permits:
        return
    tx.cancel_timer(deferred.ForfeitPermits(at.id, op.permits[0]))
    started = op.state == RUNNING and op.waiting != "limit"
    if op.holder is None:
        tx.do_in_later_write(
            deferred.ReturnTimedPermits(op.permits, started, tx.seconds.get(at.id)), run=FLEET
        )
    else:
        # The step is still running. Its slot gives them back sooner if it reports.
        tx.set_timer(_LONGEST_STOP, deferred.ReturnPermits(op.permits, started), run=FLEET)
    op.permits = ()


def taken_handlers(tx: Transaction, at: OperationRef) -> list[Route]:
    """The error edges that a failed operation takes."""
    return [route for route in at.node.handlers if _leads_on(tx, at, route)]


def halt_unless_handled(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """Halts a failed operation's graph, unless a handler has run or still may."""
    frame = at.frame
    handlers = [tx.read_field(frame.prefix + route.target, Operation) for route in taken_handlers(tx, at)]
    if not op.lost_race and all(handler and handler.state == UNREACHED for handler in handlers):
        halt(tx, frame.owner, frame.attempt_id, Halt("failed", op.failure, at.id))


def _leads_on(tx: Transaction, at: OperationRef, route: Route) -> bool:
    try:
        return is_taken(tx, at, route)
    except Fault:
        return True  # The handler fails with the condition's error.


def _schedule_retry(
    tx: Transaction, at: OperationRef, op: Operation, delay: float, detail: MoveEvent
) -> None:
    _clear_attempt(tx, at, op)
    detail.delay = round(delay, 3)
    tx.move(at, op, RETRYING, detail)
    tx.outbox.metrics["retries"] += 1
    if at.node.impl is None:
        failed_items.forget_within(tx, at)
    if op.lost_race or halt_stopping(tx, at, op):
        finish(tx, at, op, CANCELLED)
    elif delay:
        tx.set_timer(delay, deferred.RetryOperation(at.id, op.fence))
    else:
        tx.do_in_this_write(deferred.RetryOperation(at.id, op.fence))


def _clear_attempt(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """Cancels the timers of the current attempt, and gives up what it holds."""
    if at.node.timeout:
        tx.cancel_timer(deferred.TimeOutAttempt(at.id, op.attempt))
    if op.state == RETRYING:
        tx.cancel_timer(deferred.RetryOperation(at.id, op.fence))
    elif op.waiting == "timer":
        tx.cancel_timer(deferred.EndTimedWait(at.id, op.fence))
    elif op.waiting == "person":
        tx.index("inbox", at.id, present=False)
    if op.permits:
        release_permits(tx, at, op)
    op.holder = op.waiting = None


def _record_for_undo(tx: Transaction, at: OperationRef, op: Operation, *, was_running: bool) -> None:
    home = at.frame.home
    if any(place.frame.kind == "undo" and place.frame.home.prefix == home.prefix for place in at.outwards()):
        return
    # A subworkflow that was cut short has not compensated itself, as one that failed has.
    if op.state == SUCCEEDED or (at.node.subworkflow and op.state == CANCELLED and was_running):
        tx.append(UNDO_LIST + home.prefix, at.id)
