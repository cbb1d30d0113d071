"""A resume or a fork takes over what its family has done, as each operation becomes ready."""

from typing import Any

from msgspec.structs import replace

from chordal.rules.digests import (
    digest_of,
    is_answered_from_outside,
    request_digest,
    request_likeness,
    result_digest,
)
from chordal.rules.effects import reconciliation
from chordal.rules.graph_index import OperationRef, stable_id
from chordal.rules.inputs import resolve_inputs, store_all
from chordal.rules.operations import invalidation
from chordal.rules.operations.endings import begin_attempt, fail, succeed
from chordal.rules.reuse import duplicates
from chordal.rules.reuse.results import CONFLICT, begin_reuse, lineage_of, stop_run
from chordal.rules.transaction import Transaction
from chordal_shared.errors import Fault
from chordal_shared.model.attempt import Contract
from chordal_shared.model.lifecycle import COMPENSATED
from chordal_shared.model.plan import Graph, Node
from chordal_shared.model.prior_results import PAST, PriorEffect, PriorResult, Success, calls_field
from chordal_shared.model.records import Effect, Operation

_NO_PAST = PriorResult()
_LAST_ROUND = "@taken:"
_DOUBTS = {
    "failed": "run {!r} gave it up without knowing whether it took effect",
    "unusable": "it took effect in run {!r}, but its result could not be used",
    "late": "it reported an effect after run {!r} had taken it to be absent",
    "partly undone": "run {!r} made it and may have undone it; it is absent only if it was wholly undone",
}


def past_of(tx: Transaction, operation: str) -> PriorResult:
    return tx.peek(PAST + stable_id(operation), PriorResult) or _NO_PAST


def take_over(tx: Transaction, at: OperationRef, op: Operation) -> bool:
    """False if the operation is to be launched as in any other run."""
    node = at.node
    past = past_of(tx, at.id)
    op.generation, op.fence = past.generation, max(op.fence, past.fence)
    if _undone_in_this_run(tx, at):
        return False
    before = invalidation.era_before(tx, at)
    if past.failure:
        begin_reuse(tx, at, op, past.failure[0])
        fail(tx, at, op, past.failure[1])
        return True
    if node.impl is None and not is_answered_from_outside(node) and not past.effect:
        return False
    try:
        inputs = resolve_inputs(tx, at, op)
    except Fault:
        return False
    try:
        taken_from = _take_step(tx, at, op, past, inputs, before)
    except Fault as fault:
        fail(tx, at, op, stop_run(tx, at, fault.failure).failure)
        return True
    is_in_doubt = past.effect is not None and past.effect.doubt is not None
    # Whether a cached step's result is a new one is known only when it ends.
    if taken_from is not None or not node.cache:
        invalidation.note_result(tx, at, None if is_in_doubt else taken_from)
    return taken_from is not None


def latest_round_of(tx: Transaction, operation: str) -> str:
    """The id that a covered operation last had in this run, given its `stable_id`."""
    return tx.read_field(_LAST_ROUND + operation, str) or operation


def _undone_in_this_run(tx: Transaction, at: OperationRef) -> bool:
    """Whether an earlier round of a retried loop or subworkflow took it over, and then compensated it."""
    places = at.outwards()
    if not (any(p.node.retry for p in places[1:]) and any(p.node.compensators for p in places)):
        return False
    field = _LAST_ROUND + stable_id(at.id)
    if earlier := tx.read_field(field, str):
        records = (tx.read(place.id) for place in tx.place(earlier).outwards())
        if any(op and op.state == COMPENSATED for op in records):
            return True
    tx.set(field, at.id)
    return False


def take_effect(
    tx: Transaction, at: OperationRef, op: Operation, effect: PriorEffect, step: str, inputs: str
) -> None:
    """Succeeds with it, or holds the operation if it is in doubt. Raises `Fault` if the request differs."""
    changed = (
        "inputs have" if inputs != effect.inputs else "step or config has" if step != effect.step else ""
    )
    if effect.doubt is None and changed:
        message = f"its effect was committed in run {effect.run!r}, and its {changed} changed since"
        raise Fault(CONFLICT, message)
    op.inputs_digest = inputs
    if effect.doubt is not None:
        _hold_in_doubt(tx, at, op, effect, may_ask=not changed and effect.doubt == "failed")
        return
    begin_reuse(tx, at, op, effect.run)
    if effect.contract:
        by = f"{lineage_of(tx).kind} from {effect.run}"
        op.effect = Effect(effect.contract, "committed", op.attempt, effect.target, settled_by=by)
    succeed(tx, at, op, effect.outputs)


def note_absent(tx: Transaction, at: OperationRef, op: Operation) -> None:
    """An inherited effect that turns out to have been undone is made again under a new key."""
    past = past_of(tx, at.id) if tx.run.head.lineage else _NO_PAST
    if past.effect and past.effect.doubt == "partly undone" and op.generation == past.generation:
        op.generation += 1


def question_of(node: Node, graph: Graph, inputs: str | None, items: tuple[str, ...]) -> str:
    """What must be the same for a result to be taken over. Stored digests were made with the final 0.

    A person's answer is about the item too, even where no input shows it.
    """
    if node.type == "human":
        return digest_of((result_digest(node, graph), inputs, items))
    if node.wait:
        return digest_of((result_digest(node, graph), 0))
    return digest_of((result_digest(node, graph), inputs, 0))


def _result_to_take(
    tx: Transaction, node: Node, past: PriorResult, question: str, before: int
) -> Success | None:
    """An answer from outside stands whatever has run since. The cache checks a cached step's files."""
    is_answer = node.type == "human" or (node.wait and node.wait.event)
    for result in () if node.cache else past.successes:
        if result.question == question and (is_answer or invalidation.era_of(tx, result.run) >= before):
            return result
    return None


def _take_step(
    tx: Transaction, at: OperationRef, op: Operation, past: PriorResult, inputs: dict[str, Any], before: int
) -> str | None:
    """Returns the run whose work it took, or None if it is to run."""
    node, graph = at.node, at.frame.graph_index.graph
    digest = digest_of(inputs)
    if node.type in ("sink", "human"):
        op.received = store_all(tx, inputs)
    if past.effect:
        op.committed_call = _has_committed_call(tx, at)
        take_effect(tx, at, op, past.effect, request_digest(node, graph), digest)
        return past.effect.run
    question = question_of(node, graph, digest, duplicates.item_digests(tx, at))
    if success := _result_to_take(tx, node, past, question, before):
        op.inputs_digest = digest if node.impl else None
        op.committed_call = _has_committed_call(tx, at)
        begin_reuse(tx, at, op, success.run)
        succeed(tx, at, op, success.outputs)
        return success.run
    if node.impl is not None:
        step = request_digest(node, graph)
        duplicates.check_not_moved(tx, at, past, step, digest)
        _check_key(at, op, past, request_likeness(step, digest))
    return None


def _has_committed_call(tx: Transaction, at: OperationRef) -> bool:
    """It matters only where a compensator may have to account for the call."""
    return at.frame.is_covered and bool(tx.peek(calls_field(stable_id(at.id)), tuple[str, ...]))


def _check_key(at: OperationRef, op: Operation, past: PriorResult, request: str) -> None:
    """Under the old key a remote would replay its old answer, and under a new one it would act again."""
    if past.keyed is None or past.keyed[1] == request:
        return
    if not past.may_renew:
        raise Fault(
            CONFLICT,
            f"it used its idempotency key in run {past.keyed[0]!r}, and its request has changed since; "
            f"if a second request is wanted, `--rerun {at.node.id}` makes it under a new key",
        )
    op.generation += 1


def _hold_in_doubt(
    tx: Transaction, at: OperationRef, op: Operation, effect: PriorEffect, *, may_ask: bool
) -> None:
    """Nobody knows whether the old attempt is over, so only a fence or a person can prove it absent."""
    known = effect.contract or Contract()
    contract = replace(
        known, idempotent=False, dedup_window=None, settle=None, probe=known.probe and may_ask, patience=0.0
    )
    begin_attempt(tx, at, op)
    op.accompanied = True  # No worker was lost, so this attempt is not counted as a loss.
    op.effect = Effect(contract, attempt=op.attempt, target=effect.target, in_doubt=1)
    why = _DOUBTS[effect.doubt or ""].format(effect.run)
    reconciliation.inherit_doubt(tx, at, op, why, committed=effect.doubt == "unusable")
