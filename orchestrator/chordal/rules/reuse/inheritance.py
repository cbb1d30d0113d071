"""A resume or a fork takes over what its family has done, as each operation becomes ready."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from chordal.rules import approvals, digests
from chordal.rules.effects import reconciliation
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import resolve_inputs, store_all
from chordal.rules.operations import invalidation
from chordal.rules.operations.endings import begin_attempt, fail, succeed
from chordal.rules.operations.invalidation import Numbers
from chordal.rules.reuse import duplicates
from chordal.rules.reuse.results import CONFLICT, begin_reuse, halt_in_conflict, lineage_of
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.attempt import Contract
from chordal_shared.model.effect import Effect
from chordal_shared.model.fields import PRIOR_CALLS, PRIOR_RESULT, TAKEN_BY
from chordal_shared.model.lifecycle import COMPENSATED
from chordal_shared.model.operation_id import stable_id, subworkflow_prefix
from chordal_shared.model.plan import Node
from chordal_shared.model.prior_results import PriorEffect, PriorResult, Success
from chordal_shared.model.records import Operation

_NO_PRIOR = PriorResult()
_MOST_NODES_PRELOADED = 10
_DOUBTS = {
    "failed": "run {!r} gave it up without knowing whether it took effect",
    "unusable": "it took effect in run {!r}, but its result could not be used",
    "late": "it reported an effect after run {!r} had taken it to be absent",
    "partly undone": "run {!r} made it and may have undone it; it is absent only if it was wholly undone",
}


def prior_of(tx: Transaction, operation: str) -> PriorResult:
    """Prior results are written with the run, so one that has been seen to be absent stays so."""
    field = PRIOR_RESULT + stable_id(operation)
    return _NO_PRIOR if tx.run.texts.get(field) == "" else tx.peek(field, PriorResult) or _NO_PRIOR


def preload_priors(tx: Transaction, body: Node, prefixes: Iterable[str]) -> None:
    """Fetches in one go the prior results that some iterations of a loop are about to ask for."""
    names = [body.id]
    if body.subworkflow and body.subworkflow.graph is not None:
        nodes = tx.run.program.plan.graphs[body.subworkflow.graph].nodes
        names += (subworkflow_prefix(body.id) + name for name in islice(nodes, _MOST_NODES_PRELOADED))
    tx.preload([PRIOR_RESULT + stable_id(prefix + name) for prefix in prefixes for name in names])


def take_over(tx: Transaction, ref: OperationRef, op: Operation) -> bool:
    """Ends or holds an operation by its prior result. False if it is to run as in any other run."""
    node = ref.node
    prior = prior_of(tx, ref.id)
    op.generation, op.fence = prior.generation, max(op.fence, prior.fence)
    if _undone_in_this_run(tx, ref):
        return False
    before = invalidation.member_before(tx, ref)
    if prior.failure:
        begin_reuse(tx, ref, op, prior.failure[0])
        fail(tx, ref, op, prior.failure[1])
        return True
    if node.impl is None and not digests.is_answered_from_outside(node) and not prior.effect:
        return False
    try:
        inputs = resolve_inputs(tx, ref, op)
    except Fault:
        return False
    try:
        return _take_step(tx, ref, op, prior, inputs, before)
    except Fault as fault:
        fail(tx, ref, op, halt_in_conflict(tx, ref, fault.failure).failure)
        return True


def latest_id_of(tx: Transaction, operation: str) -> str:
    """The id that a covered operation last had in this run, given its `stable_id`."""
    return tx.read_field(TAKEN_BY + operation, str) or operation


def _undone_in_this_run(tx: Transaction, ref: OperationRef) -> bool:
    """Whether an earlier attempt of a retried loop or subworkflow took it over, and then compensated it."""
    refs = ref.outwards()
    if not (any(outer.node.retry for outer in refs[1:]) and any(outer.node.compensators for outer in refs)):
        return False
    field = TAKEN_BY + stable_id(ref.id)
    if earlier := tx.read_field(field, str):
        records = (tx.read(outer.id) for outer in tx.locate(earlier).outwards())
        if any(op and op.state == COMPENSATED for op in records):
            return True
    tx.set(field, ref.id)
    return False


def take_effect(
    tx: Transaction, ref: OperationRef, op: Operation, effect: PriorEffect, step: str, inputs: str
) -> None:
    """Takes an effect over, or holds the operation if it is in doubt. Raises `Fault` if it has changed."""
    changed = (
        "inputs have" if inputs != effect.inputs else "step or config has" if step != effect.step else ""
    )
    if effect.doubt is None and changed:
        message = f"its effect was committed in run {effect.run!r}, and its {changed} changed since"
        raise Fault(CONFLICT, message)
    op.inputs_digest = inputs
    if effect.doubt is not None:
        _hold_in_doubt(tx, ref, op, effect, may_ask=not changed and effect.doubt == "failed")
        return
    begin_reuse(tx, ref, op, effect.run)
    if effect.contract:
        by = f"{lineage_of(tx).kind} from {effect.run}"
        op.effect = Effect(effect.contract, "committed", op.attempt, effect.target, settled_by=by)
    succeed(tx, ref, op, effect.outputs)


def note_absent(tx: Transaction, ref: OperationRef, op: Operation) -> None:
    """Gives a new key to an inherited effect that turns out to have been undone."""
    prior = prior_of(tx, ref.id) if tx.run.head.lineage else _NO_PRIOR
    if prior.effect and prior.effect.doubt == "partly undone" and op.generation == prior.generation:
        op.generation += 1


def _result_to_take(
    tx: Transaction, ref: OperationRef, prior: PriorResult, fingerprint: str, before: Numbers
) -> Success | None:
    """The prior result that still holds. An answer from outside holds whatever has run since."""
    node = ref.node
    is_answer = node.type == "human" or (node.wait and node.wait.event)
    for result in () if node.cache else prior.successes:  # The cache checks a cached step's files.
        if result.fingerprint != fingerprint or not approvals.still_stands(tx, ref, result.outputs):
            continue
        if is_answer or invalidation.is_up_to_date(tx, result, before):
            return result
    return None


def _take_step(
    tx: Transaction,
    ref: OperationRef,
    op: Operation,
    prior: PriorResult,
    inputs: dict[str, Any],
    before: Numbers,
) -> bool:
    """Takes a step's effect or result over. False if it is to run."""
    node, graph = ref.node, ref.scope.graph_index.graph
    digest = digests.digest_of(inputs)
    if node.type in ("sink", "human"):
        op.received = store_all(tx, inputs)
    if prior.effect:
        op.committed_call = _has_committed_call(tx, ref)
        take_effect(tx, ref, op, prior.effect, digests.step_digest(node, graph), digest)
        invalidation.note_result(tx, ref, None if prior.effect.doubt else prior.effect.run)
        return True
    fingerprint = digests.result_fingerprint(node, graph, digest, duplicates.item_digests(tx, ref))
    if success := _result_to_take(tx, ref, prior, fingerprint, before):
        op.inputs_digest = digest if node.impl else None
        op.committed_call = _has_committed_call(tx, ref)
        begin_reuse(tx, ref, op, success.run)
        succeed(tx, ref, op, success.outputs)
        invalidation.note_taken(tx, ref, prior, success)
        return True
    if node.impl is not None:
        step = digests.step_digest(node, graph)
        duplicates.check_not_moved(tx, ref, prior, step, digest)
        _check_key(ref, op, prior, digests.request_digest(step, digest))
    if digests.is_answered_from_outside(node):  # A step is numbered when it ends.
        invalidation.note_result(tx, ref, None)
    return False


def _has_committed_call(tx: Transaction, ref: OperationRef) -> bool:
    """Whether one of its calls has had an effect that a compensator may have to account for."""
    return ref.scope.is_covered and bool(tx.peek(PRIOR_CALLS + stable_id(ref.id), tuple[str, ...]))


def _check_key(ref: OperationRef, op: Operation, prior: PriorResult, request: str) -> None:
    """Refuses a changed request. Its old key would get the old answer, and a new one would act again."""
    if prior.key_use is None or prior.key_use[1] == request:
        return
    if not prior.may_renew:
        raise Fault(
            CONFLICT,
            f"it used its idempotency key in run {prior.key_use[0]!r}, and its request has changed since; "
            f"if a second request is wanted, `--rerun {ref.node.id}` makes it under a new key",
        )
    op.generation += 1


def _hold_in_doubt(
    tx: Transaction, ref: OperationRef, op: Operation, effect: PriorEffect, *, may_ask: bool
) -> None:
    """Holds the operation. The old attempt may not be over, so only a fence or a person can free it."""
    known = effect.contract or Contract()
    contract = replace(
        known, idempotent=False, dedup_window=None, settle=None, probe=known.probe and may_ask, patience=0.0
    )
    begin_attempt(tx, ref, op)
    op.loss_excused = True  # No worker was lost, so this attempt is not counted as a loss.
    op.effect = Effect(contract, attempt=op.attempt, target=effect.target, in_doubt=1)
    why = _DOUBTS[effect.doubt or ""].format(effect.run)
    reconciliation.inherit_doubt(tx, ref, op, why, committed=effect.doubt == "unusable")
