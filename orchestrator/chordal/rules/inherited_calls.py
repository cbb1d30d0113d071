"""A step's call through an adapter, in a run that has a lineage."""

from typing import Any

from chordal.rules import inheritance, moves, replaying
from chordal.rules.claims import Claim
from chordal.rules.places import Place
from chordal.rules.requests import digest_of, request_digest
from chordal.rules.reusing import begin_reuse, lineage_of, mark_reused, stop_run
from chordal.rules.transaction import Transaction
from chordal_shared.errors import EffectUnknown, Fault, StepError
from chordal_shared.models.heritage import PAST, RECORDED, Past, Recorded
from chordal_shared.models.lifecycle import SUCCEEDED
from chordal_shared.models.records import Operation, SubCall

Answer = dict[str, Any] | Exception | None


def first_record(tx: Transaction, caller: Place, at: Place) -> Operation:
    """A call that was never recorded gets a new key when its caller has been undone, or its key renewed."""
    above, op = inheritance.past_of(tx, caller.id), tx.read(caller.id)
    renewed = above.renewed + bool(above.may_renew and op and op.generation > above.generation)
    past = tx.glance(PAST + at.id, Past) or Past(generation=above.undone + renewed)
    return Operation(fence=past.fence, generation=past.generation)


def answer(tx: Transaction, running: list[Claim], claimed: Claim, frozen: SubCall) -> Answer:
    """What the step is to get or see raised. None if the call is to be made."""
    at, call, caller = claimed.at, claimed.call, running[0 if running[0].call.probing else -1]
    step = request_digest(call.node, call.graph)
    try:
        if lineage_of(tx).kind == "replay":
            return _replay(tx, running[0].at, claimed, frozen, digest_of((step, claimed.inputs_digest)))
        past = inheritance.past_of(tx, at.id)
        if past.effect is None:
            if call.contract.guarded:
                moves.check_not_moved(tx, at, past, step, claimed.inputs_digest)
            return None
        op = first_record(tx, caller.at, at)
        op.sub_call = frozen
        inheritance.take_effect(tx, at, op, past.effect, step, claimed.inputs_digest)
    except Fault as fault:
        failure = stop_run(tx, at, fault.failure).failure
        return StepError(f"{at.id} was not made: {failure.message}", code=failure.code)
    _enter(tx, at, op)
    if op.state == SUCCEEDED:
        return {port: tx.value(stored) for port, stored in (op.outputs or {}).items()}
    parent = tx.edit(caller.at.id)
    parent.open_calls = (*parent.open_calls, at.id)
    return EffectUnknown(f"the effect of {at.id} is unknown, and is being reconciled")


def _enter(tx: Transaction, at: Place, op: Operation) -> None:
    tx.create(at.id)
    tx.set(at.id, op)


def _replay(tx: Transaction, caller: Place, claimed: Claim, frozen: SubCall, request: str) -> Answer:
    at, source = claimed.at, lineage_of(tx).source
    recorded = tx.glance(RECORDED + at.id, Recorded)
    if recorded is None or (recorded.request != request and not claimed.call.contract.guarded):
        # An idempotent call may differ from run to run, so the whole step is taken from the source instead.
        whole = tx.glance(RECORDED + caller.id, Recorded)
        if whole is None or claimed.call.contract.guarded:
            raise replaying.diverged(tx, at)
        parent = tx.edit(caller.id)
        mark_reused(tx, caller, parent, "replay", source)
        replaying.end_as_recorded(tx, caller, parent, whole)
        return StepError(f"{at.id} was not made: this is a replay", code="CH-4112")
    if recorded.request != request:
        raise replaying.diverged(tx, at)
    if tx.read(at.id) is None:
        op = tx.create(at.id)
        op.sub_call, op.inputs_digest = frozen, claimed.inputs_digest
        begin_reuse(tx, at, op, source)
        replaying.end_as_recorded(tx, at, op, recorded)
    if failure := recorded.failure:
        return StepError(failure.message, error_class=failure.error_class, code=failure.code)
    return {port: tx.value(stored) for port, stored in (recorded.outputs or {}).items()}
