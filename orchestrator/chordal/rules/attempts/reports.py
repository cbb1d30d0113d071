"""How an attempt comes to an end: by its own report, by its timeout, or with its worker."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from chordal.rules import waits
from chordal.rules.attempts import misfits
from chordal.rules.attempts.claims import Claim, is_claimable, record_claim
from chordal.rules.attempts.late_reports import apply_late_report
from chordal.rules.effects import reconciliation
from chordal.rules.effects.settlement import NEVER_ARRIVED
from chordal.rules.graph_index import OperationRef
from chordal.rules.limits import budgets, permits
from chordal.rules.operations.endings import (
    after_loss,
    fail,
    fail_attempt,
    run_again,
    succeed,
    timeout_failure,
)
from chordal.rules.operations.halts import halt
from chordal.rules.reuse.results import mark_reused
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.attempt import Report
from chordal_shared.model.deferred import FLEET, ReturnPermits
from chordal_shared.model.events import FactsEvent, LogEvent, LostEvent
from chordal_shared.model.lifecycle import CANCELLED, READY, RUNNING, SUCCEEDED
from chordal_shared.model.offers import Ticket
from chordal_shared.model.records import Ending, Halt, Operation

MOST_IN_A_COMMIT = 256
Batch = Literal["none", "after a claim", "from the start"]
"""Where among an assignment's tickets its slot may have made batched claims."""


def conclude(tx: Transaction, claimed: Claim, report: Report, slot: str, *, has_lease: bool) -> None:
    """Applies what a slot reports of an attempt or a probe. A batched claim is recorded only now."""
    ref, invocation = claimed.ref, claimed.invocation
    op = tx.read(ref.id)
    if claimed.batched and has_lease and op and op.state == READY and op.fence + 1 == invocation.fence:
        record_claim(tx, op := tx.edit(ref.id), claimed, slot)
    if report.log:
        tx.record(ref.id, LogEvent(report.log), invocation.attempt)
    if report.facts and not invocation.probing:
        tx.record(ref.id, FactsEvent.of(report.facts), invocation.attempt)
    if report.charges:
        budgets.charge(tx, ref.id, invocation.attempt, report.charges)
    ending = _ending(tx, claimed, report)
    if op is None or op.holder != slot or op.fence != invocation.fence:
        if claimed.permits and op and op.state == CANCELLED:
            tx.set_timer(0.0, ReturnPermits(claimed.permits, True), run=FLEET)
        apply_late_report(tx, claimed, ending, slot)
        return
    op = tx.edit(ref.id)
    op.holder = None
    if invocation.probing:
        detail = ending.failure.message if ending.failure else (report.facts or {}).get("detail")
        reconciliation.apply_verdict(tx, ref, op, ending.kind, ending.outputs, detail)
    else:
        op.used_key = op.used_key or (report.keyed and op.sub_call is None)
        if report.charges:
            budgets.note_usage(
                tx, tx.locate([ref.id, *reconciliation.callers_of(tx, op)][-1]), report.charges
            )
        if report.cached_by:
            mark_reused(tx, ref, op, "cache", report.cached_by)
        op.loss_excused, op.company, tx.seconds[ref.id] = False, 0, round(report.seconds, 6)
        if ending.failure:
            misfits.choose_version(tx, ref, op, ending, slot)
        end_attempt(tx, ref, op, ending)


def end_attempt(tx: Transaction, ref: OperationRef, op: Operation, ending: Ending) -> None:
    """Succeeds, fails, retries or reconciles the operation, once none of its calls is open."""
    op.holder, kind = None, ending.kind
    is_own_failure = not op.cut_short and (kind == "declined" or (kind == "raised" and op.effect is None))
    if op.sub_call is not None and is_own_failure:
        op.failed_as = "declined" if kind == "declined" else "raised"
    if op.permits and ending.failure and ending.failure.retry_after:
        permits.hold_back(tx, ref, op, ending.failure.retry_after)
    if op.open_calls:
        op.ending, op.waiting = ending, "calls"
    elif op.effect is not None:
        reconciliation.after_attempt(tx, ref, op, op.attempt, ending)
    elif op.sub_call is not None and op.cut_short:
        fail(tx, ref, op, Failure("CH-4112", op.cut_short))
    elif op.sub_call is not None and kind != "returned":
        fail(tx, ref, op, ending.failure or Failure(NEVER_ARRIVED, "the call was lost with its worker"))
    elif why := op.cut_short:
        op.cut_short = None
        run_again(tx, ref, op, why)
    elif ref.node.type == "human" and (kind == "returned" or (kind == "lost" and not ref.node.idempotent)):
        waits.ask_person(tx, ref, op)
    elif kind == "returned":
        succeed(tx, ref, op, ending.outputs)
    elif kind == "raised" and op.doubted_call and _is_blameless(tx.read(op.doubted_call)):
        run_again(tx, ref, op, "the call that it could not account for has been settled")
    else:
        op.maybe_applied = op.maybe_applied or kind != "declined"
        if ending.failure is None:
            after_loss(tx, ref, op)
        elif kind == "unusable" and not op.version:
            fail(tx, ref, op, ending.failure)
        else:
            fail_attempt(tx, ref, op, ending.failure)


def time_out(tx: Transaction, operation: str, attempt: int) -> None:
    """Gives up an attempt that has run past its timeout. A slot may still be running it."""
    op = tx.read(operation)
    if op is None or op.state != RUNNING or op.attempt != attempt:
        return
    ref = tx.locate(operation)
    if op.waiting == "children":
        halt(tx, ref, ref.attempt_id(op), Halt("timeout"))
    elif op.waiting in ("timer", "event", "condition", "person"):
        fail_attempt(tx, ref, tx.edit(operation), timeout_failure(ref))
    elif op.holder and not _is_probing(op):
        end_attempt(tx, ref, tx.edit(operation), Ending("overdue", failure=timeout_failure(ref)))


def recover(
    tx: Transaction, slot: str, tickets: Sequence[Ticket], company: int = 1, batch: Batch = "after a claim"
) -> None:
    """Ends a lost slot's attempts, and offers again what it had not started.

    Its tickets may name operations that it had long finished with. Batched claims leave no record, so each
    step that may have been batched runs alone from now on, and a step that kills its process is found.
    If it was alone already, that counts as its first loss. A step that was lost in a `company` of overlapping
    ones gets half as many next time.
    """
    tx.preload([operation for operation, _ in tickets])
    has_claim = any((op := tx.read(operation)) and op.holder == slot for operation, _ in tickets)
    unrecorded = MOST_IN_A_COMMIT if batch == "from the start" and not has_claim else 0
    for operation, fence in dict(tickets).items():
        op, ref = tx.read(operation), tx.locate(operation)
        if op is None:
            continue
        if op.holder == slot:
            op = tx.edit(operation)
            if op.loss_excused and not _is_probing(op):
                op.company = max(min(company, op.company or company) // 2, 1)
                unrecorded = 0 if batch == "none" else MOST_IN_A_COMMIT
            _lose(tx, ref, op, slot)
        elif is_claimable(op, fence):
            if unrecorded and op.state == READY:
                unrecorded -= 1
                op = tx.edit(operation)
                if company == 1 and not (op.runs_alone or op.losses):
                    op.losses = 1
                op.runs_alone = True
                if op.permits:
                    permits.after_lost_batch(tx, ref, op)
                tx.record(operation, LostEvent(slot, started="perhaps"), op.attempt)
            tx.offer(ref, op)


def offer_unstarted(tx: Transaction, slot: str, tickets: Sequence[Ticket], started: int) -> None:
    """Takes from a living slot what waits behind its step. It has begun `started` of its batch."""
    tx.preload([operation for operation, _ in tickets])
    records = [(operation, fence, tx.read(operation)) for operation, fence in dict(tickets).items()]
    for operation, fence, op in records:
        is_unclaimed = op and op.fence == fence and op.state == READY and not op.waiting
        if started and op and (is_unclaimed or op.holder == slot):
            started -= 1
        elif is_unclaimed:
            op = tx.edit(operation)
            op.fence += 1  # The slot's own ticket is void, or it would offer the step a second time.
            tx.offer(tx.locate(operation), op)


def _is_blameless(call: Operation | None) -> bool:
    """Whether a call took effect after all, or was in doubt through no failure of its own."""
    if call is None or call.failure is None:
        return call is not None and call.state == SUCCEEDED
    return call.failure.code == NEVER_ARRIVED


def _lose(tx: Transaction, ref: OperationRef, op: Operation, slot: str) -> None:
    tx.record(ref.id, LostEvent(slot), op.attempt)
    tx.outbox.metrics["losses"] += 1
    if _is_probing(op):
        op.holder = None
        reconciliation.after_lost_probe(tx, ref, op)
    else:
        end_attempt(tx, ref, op, Ending("lost"))


def _is_probing(op: Operation) -> bool:
    return op.effect is not None and op.effect.next == "ask"


def _ending(tx: Transaction, claimed: Claim, report: Report) -> Ending:
    ref, invocation, kind = claimed.ref, claimed.invocation, report.ending
    if invocation.probing:
        kind = "unusable" if kind == "committed" and report.failure else kind
    elif kind == "interrupted" or (
        ref.node.timeout and report.seconds > ref.node.timeout.seconds and not invocation.contract.guarded
    ):
        return Ending("interrupted", failure=timeout_failure(ref))
    outputs = {}
    try:
        for name, text in report.outputs.items() if report.outputs else ():
            outputs[name] = tx.store(text)
    except Fault as fault:
        return Ending("unusable", failure=fault.failure)
    failure = report.failure
    if failure is not None and kind == "unusable":
        failure = replace(failure, structural=True)
    return Ending(kind, outputs or None, failure)
