"""Approvals: `human` nodes that say who may answer, until when, and what a refusal does.

The names are worked out once, when the question is put, and kept in the operation's `Asking`. Whether an
escalation has happened, or the deadline has passed, is judged by the time of the answer. So neither waits
for a timer, which only tells people and ends the node.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec
from msgspec import Raw

from chordal.language.expressions.evaluation import evaluate
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import Reader
from chordal.rules.operations.endings import fail, succeed
from chordal.rules.transaction import Transaction
from chordal_shared import values
from chordal_shared.errors import Failure, Fault, Refused
from chordal_shared.model import deferred, events
from chordal_shared.model.plan import APPROVED, DECIDED_BY, Approval, Expression, Node, Port
from chordal_shared.model.records import Asking, Head, Operation

MAY_NOT_DECIDE = "CH-1140"
TIME_FORMAT = "%Y-%m-%d %H:%M:%S UTC"
_NAMES_SHOWN = 10
_YEAR_9999 = 253e9


def ask(tx: Transaction, ref: OperationRef, op: Operation, approval: Approval) -> None:
    """Notes who is asked, and starts the timers. Raises `Fault` if the approvers cannot be worked out."""
    now, timeout = tx.run.now(), ref.node.timeout
    approvers, *further = named_in(tx, ref, approval)
    escalations = tuple(
        (now + each.after, names) for each, names in zip(approval.escalations, further, strict=True)
    )
    op.asking = Asking(approvers, escalations, now + timeout.seconds if timeout else None, now)
    if timeout:  # It counts from the question, and not from the claim of a step that announces it.
        tx.set_timer(timeout.seconds, deferred.TimeOutAttempt(ref.id, op.attempt))
    for position, escalation in enumerate(approval.escalations):
        tx.set_timer(escalation.after, deferred.Escalate(ref.id, op.attempt, position))
    tx.record(ref.id, events.AskedEvent(approvers or None, op.asking.deadline), op.attempt)


def named_in(tx: Transaction, ref: OperationRef, approval: Approval) -> list[tuple[str, ...]]:
    """The first approvers, and then those of each escalation."""
    reader = Reader(tx, ref.scope)
    stages = (approval.approvers, *(escalation.approvers for escalation in approval.escalations))
    return [_names(stage, reader) for stage in stages]


def escalate(tx: Transaction, operation: str, attempt: int, position: int) -> None:
    """Says that a question is still open, and who may now answer it too."""
    op = tx.read(operation)
    if op and op.waiting == "person" and op.attempt == attempt and op.asking:
        tx.record(operation, events.EscalatedEvent(op.asking.escalations[position][1] or None), attempt)
        tx.outbox.notices.append(("escalated", operation))


def approvers_at(asking: Asking, now: float) -> tuple[str, ...]:
    """Who may answer by now. Empty if anybody may."""
    if not asking.approvers:
        return ()
    further = (name for at, names in asking.escalations if at <= now for name in names)
    return tuple(dict.fromkeys((*asking.approvers, *further)))


def barred(head: Head, node: Node) -> tuple[str, ...]:
    """Who may not answer, for having submitted the run or an earlier member of its family."""
    return () if node.approval is None or node.approval.allow_submitter else submitters(head)


def submitters(head: Head) -> tuple[str, ...]:
    earlier = head.earlier_submitters
    return tuple(dict.fromkeys((*earlier, str(head.by)) if head.by else earlier))


def may_answer(name: str, approvers: Sequence[str], submitted_by: Iterable[str] = ()) -> bool:
    """Whether the person is an approver, and no submitter. Only the whole name makes an approver."""
    is_asked = not approvers or name.strip().lower() in map(str.lower, approvers)
    return is_asked and not is_one_of(name, submitted_by)


def is_one_of(name: str, people: Iterable[str]) -> bool:
    """Errs towards yes: `ana`, `ana@laptop` and `Ana@example.com` are taken for one person."""
    return _user(name) in map(_user, people)


def answering_name(tx: Transaction, ref: OperationRef, op: Operation, names: Sequence[str]) -> str:
    """The first of one person's names that may answer. Raises `Refused` if none may, or it is too late."""
    assert ref.node.approval is not None
    by = names[0]
    try:  # The answer may come while the step that announces the question is still running.
        now, asking = tx.run.now(), op.asking or Asking(named_in(tx, ref, ref.node.approval)[0])
    except Fault as fault:
        raise Refused(fault.failure.message, code=MAY_NOT_DECIDE) from None
    if asking.deadline is not None and now > asking.deadline:
        raise Refused(
            f"{ref.id!r} had to be decided by {as_time(asking.deadline):{TIME_FORMAT}}", code="CH-1141"
        )
    if is_one_of(by, barred(tx.run.head, ref.node)):
        what = "this run, or one that it continues" if tx.run.head.lineage else "this run"
        raise Refused(f"{by} submitted {what}, so somebody else must decide {ref.id!r}", code=MAY_NOT_DECIDE)
    approvers = approvers_at(asking, now)
    for name in names:
        if may_answer(name, approvers):
            return name
    raise Refused(
        f"{by} may not decide {ref.id!r}; its approvers are {listed(approvers)}", code=MAY_NOT_DECIDE
    )


def asked_ports(node: Node) -> tuple[Port, ...]:
    """The outputs that a person gives."""
    return tuple(port for port in node.outputs if not (node.approval and port.name == DECIDED_BY))


def conclude(
    tx: Transaction, ref: OperationRef, op: Operation, given: dict[str, Raw], by: str, shown: str
) -> None:
    """Ends a `human` node with a person's answer. `shown` is the digest of its inputs."""
    if approval := ref.node.approval:
        given = {**given, DECIDED_BY: tx.store(msgspec.json.encode(by))}
    tx.record(ref.id, events.DecisionEvent(by, shown, given), op.attempt)
    if approval and approval.on_refusal == "fail" and tx.value(given[APPROVED]) is not True:
        # Structural, so that no retry asks again until somebody gives in.
        fail(tx, ref, op, Failure("CH-4340", f"{by} refused it", "refused", structural=True))
    else:
        succeed(tx, ref, op, given)


def still_stands(tx: Transaction, ref: OperationRef, outputs: dict[str, Raw] | None) -> bool:
    """Whether an earlier run's answer holds in a fork, which may have other approvers and submitters."""
    head, approval = tx.run.head, ref.node.approval
    if approval is None or head.lineage is None or not head.lineage.forked:
        return True
    try:
        stages = named_in(tx, ref, approval)
    except Fault:
        return False  # Asking again reports it.
    approvers = [name for stage in stages for name in stage]
    return may_answer(tx.value((outputs or {})[DECIDED_BY]), approvers, barred(head, ref.node))


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def as_time(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, _YEAR_9999), UTC)


def _user(name: str) -> str:
    return (name.partition("@")[0] or name).strip().casefold()


def _names(expressions: Sequence[Expression], reader: Reader) -> tuple[str, ...]:
    names: list[str] = []
    for expression in expressions:
        value = evaluate(expression, reader)
        found = value if isinstance(value, list | tuple) else [value]
        # An empty list must not come to mean that anybody may answer.
        if not found or not all(isinstance(name, str) and name.strip() for name in found):
            problem = f"must be a name or a list of names, and is {values.encode(value).decode():.80}"
            raise Fault("CH-4341", f"the approver {expression.source} {problem}")
        names += (name.strip() for name in found)
    return tuple(dict.fromkeys(names))
