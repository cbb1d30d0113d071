"""How an operation ends, or goes round again."""

import random
from typing import Any

import msgspec
from msgspec import Raw

from chordal.language.expressions.evaluation import evaluate
from chordal.rules.graph_index import Frame, OperationRef
from chordal.rules.inputs import Reader, is_taken
from chordal.rules.operations import failed_items, invalidation, left_in_place
from chordal.rules.operations.halts import halt, halt_stopping
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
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
from chordal_shared.model.records import ERRORS, Error, Halt, Operation

TIMED_OUT = "HX-4108"
_LONGEST_DELAY = 100 * 365 * 86400.0
_LONGEST_STOP = 8.0
"""By when a cancelled step has stopped, or been killed."""
_SEQUELS = {"graph": "notify", "iteration": "iterated", "undo": "undone", "call": "called"}


def undo_list(home: Frame) -> str:
    return "@undo:" + home.prefix


def spent_keys_field(container: OperationRef) -> str:
    return "@spent-keys:" + container.id


def begin_attempt(tx: Transaction, at: OperationRef, op: Operation) -> None:
    op.attempt += 1
    op.fence += 1
    tx.move(at, op, RUNNING)


def succeed(tx: Transaction, at: OperationRef, op: Operation, outputs: dict[str, Raw] | None = None) -> None:
    for port in at.node.outputs:
        if port.default is not None and port.name not in (outputs or ()):
            default = evaluate(port.default, Reader(tx, at.frame))
            outputs = {**(outputs or {}), port.name: tx.store(msgspec.json.encode(default))}
    op.outputs = outputs or None
    finish(tx, at, op, SUCCEEDED, {"routed": op.chosen} if op.chosen else None)


def fail(tx: Transaction, at: OperationRef, op: Operation, failure: Failure) -> None:
    """For good, whatever the retry policy says."""
    if op.state == READY:
        begin_attempt(tx, at, op)
    op.failure = msgspec.structs.replace(failure, traceback=None)
    if op.sub_call is None:
        report_error(tx, at, op, failure)
        failed_items.count_if_item(tx, at)
    finish(tx, at, op, FAILED, {"error": failure})
    if at.frame.kind == "graph":
        halt_unless_handled(tx, at, op)


def fail_attempt(tx: Transaction, at: OperationRef, op: Operation, failure: Failure) -> None:
    charged, retry = op.attempt - op.excused, at.node.retry
    if _on_timeout(at.node, failure) == "skip":
        finish(tx, at, op, SKIPPED, {"error": failure})
    elif retry is None or op.withheld or not _allows_retry(at.node, charged, failure):
        fail(tx, at, op, failure)
    elif at.node.impl is None and (undone := tx.read_field(spent_keys_field(at), str)):
        # A remote that ignores a repeated key would say that it had done what has since been undone.
        why = f"It is not retried, as {undone} was undone and would be sent under its old key; resume the run"
        fail(tx, at, op, msgspec.structs.replace(failure, message=f"{failure.message}. {why}"))
    else:
        delay = backoff(retry, charged + 1, f"{tx.run.id}\0{at.id}")
        _go_round(tx, at, op, max(delay, failure.retry_after or 0.0), {"error": failure})


def may_halt(at: OperationRef, attempt: int, failure: Failure) -> bool:
    """False if this failure is sure to leave the operation's siblings free to start."""
    loop = at.frame.owner.node.loop if at.frame.kind == "iteration" and at.frame.owner else None
    tolerated = loop is not None and loop.on_item_failure == "continue" and loop.body == at.node.id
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
    """For an attempt that was not the step's failure, and so is not charged to it."""
    op.excused += 1
    _go_round(tx, at, op, 0.0, {"excused": why})


def after_loss(tx: Transaction, at: OperationRef, op: Operation) -> None:
    if op.accompanied:
        op.accompanied, op.alone = False, True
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
    tx: Transaction, at: OperationRef, op: Operation, state: str, detail: dict[str, Any] | None = None
) -> None:
    node, was_running = at.node, op.state == RUNNING
    _leave(tx, at, op)
    tx.move(at, op, state, detail)
    if node.compensators or node.subworkflow:
        _record_for_undo(tx, at, op, was_running=was_running)
    if node.compensators or at.frame.is_covered:
        left_in_place.note_ending(tx, at, op)
    if node.cache:
        invalidation.note_cached(tx, at, op)
    tx.then(_SEQUELS[at.frame.kind], at.id)


def report_error(tx: Transaction, at: OperationRef, op: Operation, failure: Failure) -> None:
    tx.append(ERRORS, Error(at.id, at.node.id, op.attempt, failure))


def release_permits(tx: Transaction, at: OperationRef, op: Operation) -> None:
    if not op.permits:
        return
    tx.after(None, "forfeit", at.id, op.permits[0])
    started = op.state == RUNNING and op.waiting != "limit"
    if op.holder is None:
        tx.afterwards("release", op.permits, started, tx.seconds.get(at.id), run="")
    else:
        # The step is still running. Its slot gives them back sooner if it reports.
        tx.after(_LONGEST_STOP, "release", op.permits, started, run="")
    op.permits = ()


def taken_handlers(tx: Transaction, at: OperationRef) -> list[Route]:
    return [route for route in at.node.handlers if _leads_on(tx, at, route)]


def halt_unless_handled(tx: Transaction, at: OperationRef, op: Operation) -> None:
    frame = at.frame
    handlers = [tx.read_field(frame.prefix + route.target, Operation) for route in taken_handlers(tx, at)]
    if not op.withheld and all(handler and handler.state == UNREACHED for handler in handlers):
        halt(tx, frame.owner, frame.stem, Halt("failed", op.failure, at.id))


def _leads_on(tx: Transaction, at: OperationRef, route: Route) -> bool:
    try:
        return is_taken(tx, at, route)
    except Fault:
        return True  # The handler fails with the condition's error.


def _go_round(tx: Transaction, at: OperationRef, op: Operation, delay: float, detail: dict[str, Any]) -> None:
    _leave(tx, at, op)
    tx.move(at, op, RETRYING, {**detail, "delay": round(delay, 3)})
    tx.outbox.metrics["retries"] += 1
    if at.node.impl is None:
        failed_items.forget_within(tx, at)
    if op.withheld or halt_stopping(tx, at, op):
        finish(tx, at, op, CANCELLED)
    elif delay:
        tx.after(delay, "retry", at.id, op.fence)
    else:
        tx.then("retry", at.id, op.fence)


def _leave(tx: Transaction, at: OperationRef, op: Operation) -> None:
    if at.node.timeout:
        tx.after(None, "timeout", at.id, op.attempt)
    if op.state == RETRYING or op.waiting == "timer":
        tx.after(None, "retry" if op.state == RETRYING else "elapse", at.id, op.fence)
    elif op.waiting == "person":
        tx.index("inbox", at.id, present=False)
    if op.permits:
        release_permits(tx, at, op)
    op.holder = op.waiting = None


def _record_for_undo(tx: Transaction, at: OperationRef, op: Operation, *, was_running: bool) -> None:
    home = at.frame.home
    if any(place.frame.kind == "undo" and place.frame.home.prefix == home.prefix for place in at.outwards()):
        return
    # A subworkflow that was cut short has not unwound itself, as one that failed has.
    if op.state == SUCCEEDED or (at.node.subworkflow and op.state == CANCELLED and was_running):
        tx.append(undo_list(home), at.id)
