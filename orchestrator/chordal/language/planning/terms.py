"""Says in words when a node is retried, what limits it, and who may answer it."""

from collections.abc import Iterable, Iterator

from chordal_shared.model.plan import Approval, Expression, Limit, Node, Retry


def terms_of(node: Node) -> tuple[str, ...]:
    retry = [_retry(node.retry)] if node.retry else []
    return (
        *retry,
        *map(limit_in_words, node.limits),
        *(_approval(node, node.approval) if node.approval else ()),
    )


def limit_in_words(limit: Limit) -> str:
    bounds = [f"{limit.concurrency:,} at once"] if limit.concurrency else []
    if limit.rate:
        bounds.append(f"{limit.rate:,} {limit.unit if limit.weight else 'starts'} in {limit.per:g} s")
    each = f" for each {limit.key.source}" if limit.key else ""
    return f"limit {limit.name!r} of {' and '.join(bounds)}{each}"


def _retry(retry: Retry) -> str:
    words = f"up to {retry.max_attempts:,} attempts"
    if retry.retry_on is not None:
        words += f", after {' or '.join(retry.retry_on) or 'no error'}"
    if retry.except_on:
        words += f", but none after {' or '.join(retry.except_on)}"
    return words + "; unless it is idempotent, only after one that provably did nothing" * retry.safe


def _approval(node: Node, approval: Approval) -> Iterator[str]:
    submitter = "" if approval.allow_submitter else ", but not by the submitter"
    yield f"decided by {_names(approval.approvers) or 'anybody'}{submitter}"
    for each in approval.escalations:
        yield f"escalated after {each.after:g} s" + f" to {_names(each.approvers)}" * bool(each.approvers)
    if node.timeout:
        yield f"to be decided within {node.timeout.seconds:g} s"
    yield "a refusal fails it" if approval.on_refusal == "fail" else "the run goes on after a refusal"


def _names(approvers: Iterable[Expression]) -> str:
    return " or ".join(approver.source for approver in approvers)
