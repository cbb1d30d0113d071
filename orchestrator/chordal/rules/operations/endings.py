"""How an operation ends, or is retried. Every ending goes through `finish`."""

import random

import msgspec
from msgspec import Raw

from chordal.language.expressions.evaluation import evaluate
from chordal.rules.allowances import release_permits
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader, is_taken, loop_with_body
from chordal.rules.operations import invalidation, left_in_place, repeated_covers
from chordal.rules.operations.halts import halt, halt_stopping
from chordal.rules.transaction import Transaction
from chordal_shared.errors import RETRY_ASKED, Failure, Fault
from chordal_shared.model import deferred
from chordal_shared.model.events import MoveEvent
from chordal_shared.model.fields import (
    ERRORS,
    FAILED_ITEMS,
    FAILED_ITEMS_WITHIN,
    REPEATED_ERRORS,
    SPENT_KEYS,
    UNDO_LIST,
)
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
from chordal_shared.model.records import Error, Halt, Operation, is_repeated_error

TIMED_OUT = "HX-4108"
MISFIT_CODES = {"CH-4004": "declined", "CH-4005": "declined", "CH-4003": "unusable"}
"""How an attempt ends if its step has other parameters, takes other values, or gives other outputs."""
_LONGEST_DELAY = 100 * 365 * 86400.0
_AFTER_ENDING = {
    "graph": deferred.NotifyTargets,
    "iteration": deferred.AdvanceIteration,
    "undo": deferred.RecordCompensator,
    "call": deferred.NotifyCaller,
}


def begin_attempt(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    op.attempt += 1
    op.fence += 1
    op.cut_short = None
    tx.move(ref, op, RUNNING)


def succeed(tx: Transaction, ref: OperationRef, op: Operation, outputs: dict[str, Raw] | None = None) -> None:
    """Ends an operation as SUCCEEDED, with defaults for the outputs that it lacks."""
    for port in ref.node.outputs:
        if port.default is not None and port.name not in (outputs or ()):
            default = evaluate(port.default, Reader(tx, ref.scope))
            outputs = {**(outputs or {}), port.name: tx.store(msgspec.json.encode(default))}
    op.outputs = outputs or None
    finish(tx, ref, op, SUCCEEDED, MoveEvent(routed=op.chosen) if op.chosen else None)


def fail(tx: Transaction, ref: OperationRef, op: Operation, failure: Failure) -> None:
    """Fails an operation for good, whatever its retry policy says."""
    if op.state == READY:
        begin_attempt(tx, ref, op)
    op.failure = msgspec.structs.replace(failure, traceback=None)
    if op.sub_call is None:
        report_error(tx, ref, op, failure)
        if (loop := loop_with_body(ref)) and loop.on_item_failure != "fail":
            _count_failed_items(tx, ref, 1)
    finish(tx, ref, op, FAILED, MoveEvent(error=failure))
    if ref.scope.kind == "graph":
        halt_unless_handled(tx, ref, op)


def fail_attempt(tx: Transaction, ref: OperationRef, op: Operation, failure: Failure) -> None:
    """Retries, skips or fails an operation whose attempt has failed, as its policy says."""
    charged, retry = op.attempt - op.excused_attempts, ref.node.retry
    if op.version and failure.code in MISFIT_CODES and not _may_have_acted(op):
        run_again(tx, ref, op, f"it was passed on to a worker with other code, after {failure.code}")
    elif _on_timeout(ref.node, failure) == "skip":
        finish(tx, ref, op, SKIPPED, MoveEvent(error=failure))
    elif failure.code == RETRY_ASKED and not (op.sub_call or _may_have_acted(op)):
        op.excused_attempts += 1
        _schedule_retry(tx, ref, op, failure.retry_after or 0.0, MoveEvent(error=failure))
    elif (
        retry is None or op.lost_race or not _allows_retry(ref.node, charged, failure) or _may_have_acted(op)
    ):
        fail(tx, ref, op, failure)
    elif ref.node.impl is None and (undone := tx.read_field(SPENT_KEYS + ref.id, str)):
        # A remote that ignores a repeated key would say that it had done what has since been undone.
        why = f"It is not retried, as {undone} was undone and would be sent under its old key; resume the run"
        fail(tx, ref, op, msgspec.structs.replace(failure, message=f"{failure.message}. {why}"))
    else:
        delay = backoff(retry, charged + 1, f"{tx.run.id}\0{ref.id}")
        _schedule_retry(tx, ref, op, max(delay, failure.retry_after or 0.0), MoveEvent(error=failure))


def end_halted(tx: Transaction, ref: OperationRef, op: Operation, reason: Halt | None) -> None:
    """Ends the attempt of a loop or subworkflow that stopped early. `reason` is its own halt, if any."""
    if reason and reason.kind == "timeout":
        fail_attempt(tx, ref, op, timeout_failure(ref))
    elif reason and (cause := reason.failure):
        message = f"{reason.operation} failed: {cause.code} {cause.message}"
        fail_attempt(tx, ref, op, Failure("CH-4110", message, cause.error_class, structural=cause.structural))
    else:
        finish(tx, ref, op, CANCELLED)


def may_halt(ref: OperationRef, attempt: int, failure: Failure) -> bool:
    """False if this failure is sure to leave the operation's siblings free to start."""
    loop = loop_with_body(ref)
    tolerated = loop is not None and loop.outlasts_failures
    return not (_allows_retry(ref.node, attempt, failure) or (tolerated and not ref.node.handlers))


def _allows_retry(node: Node, charged: int, failure: Failure) -> bool:
    retry = node.retry
    if retry is None or charged >= retry.max_attempts or failure.structural:
        return False
    is_listed = retry.retry_on is None or failure.error_class in retry.retry_on
    return (is_listed and failure.error_class not in retry.except_on) or _on_timeout(node, failure) == "retry"


def _may_have_acted(op: Operation) -> bool:
    """Whether it is not idempotent, and one of its attempts is not proven to have done nothing."""
    return op.effect is not None and not op.effect.contract.idempotent and not op.effect.is_proven_absent


def _on_timeout(node: Node, failure: Failure) -> str | None:
    return node.timeout.action if node.timeout and failure.code == TIMED_OUT else None


def run_again(tx: Transaction, ref: OperationRef, op: Operation, why: str) -> None:
    """Retries at once after an attempt that was not the step's failure, and so is not charged to it."""
    op.excused_attempts += 1
    _schedule_retry(tx, ref, op, 0.0, MoveEvent(excused=why))


def after_loss(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Runs a step again after its worker was lost, unless that has happened too often."""
    if op.loss_excused:
        op.loss_excused, op.runs_alone = False, True
    else:
        op.losses += 1
    if op.losses < tx.run.settings.max_losses:
        run_again(tx, ref, op, "the worker was lost")
        return
    message = f"its worker was lost {op.losses} times while it ran; the step may be killing its process"
    fail(tx, ref, op, Failure("CH-4102", message))


def timeout_failure(ref: OperationRef) -> Failure:
    limit = f" of {ref.node.timeout.seconds:g} s" if ref.node.timeout else ""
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
    tx: Transaction, ref: OperationRef, op: Operation, state: str, detail: MoveEvent | None = None
) -> None:
    """Settles an operation, and queues the task that tells its scope."""
    node, was_running = ref.node, op.state == RUNNING
    _clear_attempt(tx, ref, op)
    tx.move(ref, op, state, detail)
    if node.compensators or (node.subworkflow and not op.cached_operations):
        _record_for_undo(tx, ref, op, was_running=was_running)
    if node.compensators or ref.scope.is_covered:
        left_in_place.note_ending(tx, ref, op)
    if node.impl and tx.run.head.lineage:
        invalidation.note_ending(tx, ref, op)
    tx.do_in_this_write(_AFTER_ENDING[ref.scope.kind](ref.id))


def report_error(tx: Transaction, ref: OperationRef, op: Operation, failure: Failure) -> None:
    tx.append(ERRORS, Error(ref.id, ref.node.id, op.attempt, failure))
    if is_repeated_error(failure.code, ref.id):
        tx.add(REPEATED_ERRORS, 1)


def taken_handlers(tx: Transaction, ref: OperationRef) -> list[Route]:
    """The error edges that a failed operation takes."""
    return [route for route in ref.node.handlers if _leads_on(tx, ref, route)]


def halt_unless_handled(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Halts a failed operation's graph, unless a handler has run or still may."""
    scope = ref.scope
    handlers = [tx.read_field(scope.prefix + route.target, Operation) for route in taken_handlers(tx, ref)]
    if not op.lost_race and all(handler and handler.state == UNREACHED for handler in handlers):
        halt(tx, scope.owner, scope.attempt_id, Halt("failed", op.failure, ref.id))


def _leads_on(tx: Transaction, ref: OperationRef, route: Route) -> bool:
    try:
        return is_taken(tx, ref, route)
    except Fault:
        return True  # The handler fails with the condition's error.


def _schedule_retry(
    tx: Transaction, ref: OperationRef, op: Operation, delay: float, detail: MoveEvent
) -> None:
    _clear_attempt(tx, ref, op)
    detail.delay = round(delay, 3)
    tx.move(ref, op, RETRYING, detail)
    tx.outbox.metrics["retries"] += 1
    if ref.node.impl is None and (failed := tx.peek_count(FAILED_ITEMS_WITHIN + ref.id)):
        # A loop or subworkflow that is tried again takes back its failed items.
        tx.add(FAILED_ITEMS_WITHIN + ref.id, -failed)
        _count_failed_items(tx, ref, -failed)
    if op.lost_race or halt_stopping(tx, ref, op):
        finish(tx, ref, op, CANCELLED)
    elif delay:
        tx.set_timer(delay, deferred.RetryOperation(ref.id, op.fence))
    else:
        tx.do_in_this_write(deferred.RetryOperation(ref.id, op.fence))


def _count_failed_items(tx: Transaction, ref: OperationRef, amount: int) -> None:
    """Counts iterations that failed without failing their loop, so that a success cannot hide them."""
    tx.add(FAILED_ITEMS, amount)
    for container in ref.outwards()[1:]:
        if container.node.retry:
            tx.add(FAILED_ITEMS_WITHIN + container.id, amount)


def _clear_attempt(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Cancels the timers of the current attempt, and gives up what it holds."""
    if ref.node.timeout:
        tx.cancel_timer(deferred.TimeOutAttempt(ref.id, op.attempt))
    if op.state == RETRYING:
        tx.cancel_timer(deferred.RetryOperation(ref.id, op.fence))
    elif op.waiting == "timer":
        tx.cancel_timer(deferred.EndTimedWait(ref.id, op.fence))
    elif op.waiting == "person":
        tx.index("inbox", ref.id, present=False)
        for position in range(len(op.asking.escalations) if op.asking else 0):
            tx.cancel_timer(deferred.Escalate(ref.id, op.attempt, position))
        op.asking = None
    if op.permits:
        release_permits(tx, ref, op)
    op.holder = op.waiting = None


def _record_for_undo(tx: Transaction, ref: OperationRef, op: Operation, *, was_running: bool) -> None:
    home = ref.scope.home
    if any(outer.scope.kind == "undo" and outer.scope.home.prefix == home.prefix for outer in ref.outwards()):
        return
    # A subworkflow that was cut short has not compensated itself, as one that failed has.
    if op.state == SUCCEEDED or (ref.node.subworkflow and op.state == CANCELLED and was_running):
        tx.append(UNDO_LIST + home.prefix, ref.id)
        repeated_covers.note_ending(tx, ref, op)
