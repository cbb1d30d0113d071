"""Which of `pay`, `pay-2` and so on a call is, when its step gave it no name.

Tasks and threads may ask in another order in each attempt. So a call takes the number under which an earlier
attempt or run made the same request, and otherwise the lowest that this attempt has not used.
"""

from itertools import chain, count
from typing import NamedTuple

from msgspec.structs import replace

from chordal.rules.attempts.calls import Request
from chordal.rules.attempts.claims import Asked, Catalog, Claim
from chordal.rules.digests import digest_of, request_digest, step_digest
from chordal.rules.reuse.inheritance import prior_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.fields import RECORDED
from chordal_shared.model.operation_id import call_id, key_id, stable_id
from chordal_shared.model.plan import Graph, Node
from chordal_shared.model.prior_results import Recorded
from chordal_shared.steps.calls import numbered


class Choice(NamedTuple):
    number: int
    is_repeat: bool = False
    """The same request was made under that number before."""
    displaces: bool = False
    """Another request was, and this attempt may yet come to make it."""


def choose_number(tx: Transaction, caller: Claim, request: Request, used: Asked, catalog: Catalog) -> Choice:
    """`used` has the numbers that the caller's attempt has used in the request's series."""
    lowest, above = (*used.passed, used.highest + 1)[0], stable_id(caller.ref.id)
    ref = tx.locate(call_id(above, request.series))
    node, graph = replace(ref.node, impl=request.impl, config=request.config), caller.invocation.graph
    try:
        terms = catalog.terms(node)
    except Fault:
        terms = None
    if terms is None:
        return Choice(lowest)  # Opening the call refuses it.
    inputs = digest_of(request.inputs)
    for number in chain(used.passed, count(used.highest + 1)):
        operation = call_id(above, numbered(request.series, number))
        is_same = _was_asked(
            tx, key_id(operation) if terms.contract.guarded else operation, node, graph, inputs
        )
        if is_same:
            return Choice(number, is_repeat=True)
        if is_same is None:
            break
    return Choice(lowest, displaces=number != lowest)


def _was_asked(tx: Transaction, operation: str, node: Node, graph: Graph, inputs: str) -> bool | None:
    """Whether the call's record is of this request. None if it has no record, here or in an earlier run."""
    if (op := tx.read(operation)) and (made := op.sub_call):
        return (made.impl, made.config, op.inputs_digest) == (node.impl, node.config, inputs)
    if not tx.run.head.lineage:
        return None
    prior, recorded = prior_of(tx, key_id(operation)), tx.peek(RECORDED + operation, Recorded)
    earlier = {
        recorded and recorded.request,
        prior.effect and request_digest(prior.effect.step, prior.effect.inputs),
        prior.last_request,
        *(success.fingerprint for success in prior.successes),
        *prior.failed_requests,
    } - {None}
    return request_digest(step_digest(node, graph), inputs) in earlier if earlier else None
