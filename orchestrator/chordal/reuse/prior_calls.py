"""Keeps the answers that led a step to its effects, so that when it runs again it asks for the same ones."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from msgspec.structs import replace

from chordal.rules.attempts.claims import node_to_run
from chordal.rules.digests import request_digest, step_digest
from chordal.rules.graph_index import OperationRef
from chordal_shared.model.fields import DIVERGED
from chordal_shared.model.lifecycle import SUCCEEDED
from chordal_shared.model.operation_id import key_id, step_of
from chordal_shared.model.prior_results import PriorResult, Success
from chordal_shared.model.records import Operation


def is_plain_call(op: Operation) -> bool:
    """Whether it is an idempotent call with no intent. Its key follows its step's."""
    return op.sub_call is not None and op.effect is None


def request_of(ref: OperationRef, op: Operation) -> str:
    return request_digest(step_digest(node_to_run(ref, op), ref.scope.graph_index.graph), op.inputs_digest)


def keep_answers(
    priors: dict[str, PriorResult],
    run: str,
    calls: Iterable[OperationRef],
    records: Mapping[str, Operation],
    fields: Container[str],
) -> None:
    """Adds the answers to a run's `calls`, given in the order that they ended. `fields` is its hash."""
    steps = defaultdict(list)
    for ref in calls:
        steps[step_of(ref.id)].append((ref, records[ref.id]))
    for step, made in steps.items():
        while made and not priors.get(made[-1][0].id, PriorResult()).effect:
            made.pop()
        plain = [
            (ref, op)
            for ref, op in made
            if is_plain_call(op) and _led_to_an_effect(ref.id, made[-1][0].id, records)
        ]
        if DIVERGED + step not in fields:
            plain = [(ref, op) for ref, op in plain if not op.reused]
        elif any(op.effect and not op.reused for _, op in made):
            # It has asked for all its old effects and made a new one, so its new path is the one to keep.
            priors.update({key_id(ref.id): PriorResult() for ref, _ in plain})
        else:
            continue
        for ref, op in plain:
            prior, request = priors.get(name := key_id(ref.id)) or PriorResult(), request_of(ref, op)
            if op.state == SUCCEEDED:
                priors[name] = replace(prior, successes=(*prior.successes, Success(run, request, op.outputs)))
            elif request not in prior.failed_requests:
                priors[name] = replace(prior, failed_requests=(*prior.failed_requests, request))


def _led_to_an_effect(call: str, last_effect: str, records: Mapping[str, Operation]) -> bool:
    """False if its step had none, and a retried loop or subworkflow then asked afresh."""
    step = records[name := step_behind(call, records)]
    may_have_acted = records[call].reused or step.committed_call or step.maybe_applied
    return bool(may_have_acted) or name == step_behind(last_effect, records)


def step_behind(operation: str, records: Mapping[str, Operation]) -> str:
    """The step behind a call, whose own id does not say in which attempt of a loop it was made."""
    while call := records[operation].sub_call:
        operation = call.caller
    return operation
