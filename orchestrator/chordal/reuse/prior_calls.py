"""Keeps the answers that led a step to its effects, so that when it runs again it asks for the same ones."""

from collections import defaultdict
from collections.abc import Container, Iterable

from msgspec.structs import replace

from chordal.rules.attempts.claims import node_of
from chordal.rules.digests import request_digest, request_likeness
from chordal.rules.graph_index import CALL, OperationRef, key_id
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.prior_results import STRAYED, PriorResult, Success
from chordal_shared.model.records import Operation


def is_plain_call(op: Operation) -> bool:
    """An idempotent call with no intent. Its key follows its step's."""
    return op.sub_call is not None and op.effect is None


def request_of(at: OperationRef, op: Operation) -> str:
    return request_likeness(request_digest(node_of(at, op), at.frame.graph_index.graph), op.inputs_digest)


def keep_answers(
    pasts: dict[str, PriorResult],
    run: str,
    calls: Iterable[tuple[OperationRef, Operation]],
    fields: Container[str],
) -> None:
    """`calls` are those of the run, in the order that they ended, and `fields` the names in its hash."""
    steps = defaultdict(list)
    for at, op in calls:
        steps[at.id.partition(CALL)[0]].append((at, op))
    for step, made in steps.items():
        while made and not pasts.get(made[-1][0].id, PriorResult()).effect:
            made.pop()
        plain = [(at, op) for at, op in made if is_plain_call(op)]
        if STRAYED + step not in fields:
            plain = [(at, op) for at, op in plain if not op.reused]
        elif any(op.effect and not op.reused for _, op in made):
            # It has asked for all its old effects and made a new one, so its new path is the one to keep.
            pasts.update({key_id(at.id): PriorResult() for at, _ in plain})
        else:
            continue
        for at, op in plain:
            past, request = pasts.get(name := key_id(at.id)) or PriorResult(), request_of(at, op)
            if op.state == SUCCEEDED:
                pasts[name] = replace(past, successes=(*past.successes, Success(run, request, op.outputs)))
            elif request not in past.unanswered:
                pasts[name] = replace(past, unanswered=(*past.unanswered, request))
