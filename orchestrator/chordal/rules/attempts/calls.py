"""Calls that a step makes with `ctx.call`. Each is an operation, with a record and a key of its own.

A later attempt of the step is given each finished call's recorded result, so it takes the same path and
asks for the same effects. Only a probe's calls leave no record.

A retry makes a failed call again, unless the step went on to have an effect after it. That effect may
have taken its place, as a cheque takes the place of a declined card, so from then on its failure stands.
"""

from collections.abc import Iterable
from itertools import chain, count
from typing import Any, NamedTuple

from msgspec.structs import replace

from chordal.rules.attempts import claims, inherited_calls
from chordal.rules.attempts.claims import Asked, Catalog, Claim
from chordal.rules.attempts.reports import end_attempt
from chordal.rules.digests import digest_of
from chordal.rules.effects import reconciliation
from chordal.rules.effects.call_errors import error_for
from chordal.rules.inputs import store_all
from chordal.rules.limits import budgets
from chordal.rules.operations.halts import halt_stopping
from chordal.rules.transaction import Transaction
from chordal_shared.errors import EffectUnknown, Fault, StepError
from chordal_shared.model.lifecycle import RUNNING, SUCCEEDED
from chordal_shared.model.operation_id import call_id, key_id, repeated_call_id, stable_id
from chordal_shared.model.records import Operation, SubCall

Answer = Claim | dict[str, Any] | Exception
"""The call to make, or its recorded outputs, or what to raise in the step."""
_OUT_OF_TURN = "a call that is not awaited cannot wait for its process's other at-most-once effect; await it"


class Request(NamedTuple):
    name: str
    impl: str
    config: dict[str, str]
    inputs: dict[str, Any]
    series: str = ""
    """If the step gave it no name: what its name is numbered from. `name` is then only its first guess."""
    is_concurrent: bool = False
    """It comes from a task that its step has started, so others may be about to ask too."""


def open_call(
    tx: Transaction,
    running: list[Claim],
    request: Request,
    before: Asked,
    slot: str,
    catalog: Catalog,
    is_out_of_turn: bool = False,
) -> tuple[Answer, Asked | None]:
    """Answers a `ctx.call` by the last of `running`, and says how far its name has got from `before`.

    An at-most-once call `is_out_of_turn` if its process has such an intent open, and its step cannot wait.
    """
    name, is_probing = request.name, running[0].invocation.probing
    caller = running[0 if is_probing else -1]
    parent = tx.read(caller.ref.id)
    if parent is None or parent.holder != slot or parent.fence != caller.invocation.fence:
        return StepError(f"call {name!r} was not made: this attempt has been given up", code="CH-4112"), None
    operation = call_id(stable_id(running[-1].ref.id), name)
    try:
        inputs = store_all(tx, request.inputs)
        frozen = SubCall(caller.ref.id, request.impl, request.config, inputs, _occasion(tx, running[0]))
        node = claims.node_to_run(tx.locate(operation), Operation(sub_call=frozen))
        terms = catalog.terms(node)
    except Fault as fault:
        return StepError(fault.failure.message, code=fault.failure.code), None
    if terms is None:
        return StepError(f"this worker does not serve the step {request.impl!r}", code="CH-4101"), None
    asked = Asked(last=1, highest=1)
    shares_key = False
    if terms.contract.guarded:
        operation = key_id(operation)
    elif not is_probing:
        digest = digest_of(request.inputs)
        if (found := _find_position(tx, operation, frozen, digest, before, running[0])) is None:
            return _another_request(name), None
        asked = found
        first = tx.read(repeated_call_id(operation, asked.first_to_act)) if asked.first_to_act else None
        shares_key = caller.invocation.shares_key or bool(
            first and not _is_same_request(first, frozen, digest)
        )
        operation = repeated_call_id(operation, asked.last)
    ref, lineage = tx.locate(operation), tx.run.head.lineage
    earlier = tx.read(operation)
    record = earlier or (inherited_calls.first_record(tx, caller.ref, ref) if lineage else Operation())
    claimed = claims.make_claim(tx, ref, record, node, request.inputs, terms)
    claimed.invocation.shares_key = shares_key
    if is_probing and not terms.contract.guarded:
        return claimed, None
    answer: Answer | None = None
    if lineage and (earlier is None or lineage.kind == "replay"):
        answer = inherited_calls.answer(tx, running, claimed, frozen)
    elif earlier is not None:
        answer = _from_the_record(tx, name, earlier, frozen, claimed, is_repeat=asked.last == before.last)
    if isinstance(answer, Exception) and (failed := tx.read(operation)) and failed.failure and not is_probing:
        _note_failure(tx.edit(caller.ref.id), operation)
        if failed.failure_stands and terms.contract.guarded:
            return answer, None  # Asking once more is no new request either.
    if answer is None and is_probing:
        answer = StepError(f"a probe may only look, and call {name!r} has an effect", code="CH-4112")
    if answer is None and terms.contract.guarded and _is_stopping(tx, running):
        answer = StepError(f"call {name!r} was not made: the run is stopping", code="CH-4112")
    if answer is None and (why := _cut_short(tx, running, is_out_of_turn)):
        answer = StepError(f"call {name!r} was not made: {why}", code="CH-4112")
    if answer is None:
        op = tx.create(operation) if earlier is None else tx.edit(operation)
        op.sub_call, op.fence, op.generation = frozen, record.fence, record.generation
        answer = claimed if _begin(tx, op, claimed, slot, catalog) else _unknown(name)
    return answer, asked


def called(tx: Transaction, operation: str) -> None:
    """Tells a caller that its call has settled, and ends the caller's attempt if that was waiting for it."""
    op = tx.read(operation)
    assert op is not None and op.sub_call is not None
    if op.effect is not None and (op.maybe_applied or op.state == SUCCEEDED):
        for above in map(tx.edit, reconciliation.callers_of(tx, op)):
            above.maybe_applied = True
            above.committed_call = above.committed_call or op.state == SUCCEEDED
        for acted in (operation, *reconciliation.callers_of(tx, op)):
            _let_failures_stand(tx, tx.edit(acted).sub_call)
    caller = tx.edit(op.sub_call.caller)
    if op.failure:
        _note_failure(caller, operation)
    caller.open_calls = tuple(call for call in caller.open_calls if call != operation)
    if caller.ending is not None and not caller.open_calls:
        ending, caller.ending, caller.waiting = caller.ending, None, None
        end_attempt(tx, tx.locate(op.sub_call.caller), caller, ending)


def _note_failure(caller: Operation, call: str) -> None:
    if call not in caller.failed_calls:
        caller.failed_calls = (*caller.failed_calls, call)


def _let_failures_stand(tx: Transaction, acted: SubCall | None) -> None:
    if acted and acted.after:
        caller, stood_in_for = tx.edit(acted.caller), set(acted.after)
        caller.failed_calls = tuple(call for call in caller.failed_calls if call not in stood_in_for)
        for failed in map(tx.edit, acted.after):
            failed.failure_stands = failed.failure is not None


def _begin(tx: Transaction, op: Operation, claimed: Claim, slot: str, catalog: Catalog) -> bool:
    """Records the call. Returns False if its effect must be reconciled before anything is sent."""
    assert op.sub_call is not None
    earlier, op.failure, op.failed_as, op.failure_stands = op.effect, None, None, False
    claims.record_claim(tx, op, claimed, slot)
    caller = tx.edit(op.sub_call.caller)
    if caller.failed_calls:
        caller.failed_calls = tuple(call for call in caller.failed_calls if call != claimed.ref.id)
        op.sub_call = replace(op.sub_call, after=caller.failed_calls)
    caller.open_calls, caller.made_calls = (*caller.open_calls, claimed.ref.id), True
    return not claimed.invocation.contract.guarded or claims.record_intent(tx, op, claimed, catalog, earlier)


def _occasion(tx: Transaction, step: Claim) -> str:
    op = tx.read(step.ref.id)
    return digest_of((step.ref.id, op.attempt - op.excused_attempts if op else 0))[:8]


def has_intent(running: Iterable[Claim]) -> bool:
    """Whether a step, or one of the calls that are open under it, has an effect of its own to guard."""
    return any(claim.invocation.contract.guarded for claim in running)


def _is_stopping(tx: Transaction, running: list[Claim]) -> bool:
    """Whether a halt forbids new effects. A step that has an intent of its own is never cut short."""
    step = tx.read(running[0].ref.id)
    return (
        not has_intent(running) and step is not None and halt_stopping(tx, running[0].ref, step) is not None
    )


def _cut_short(tx: Transaction, running: list[Claim], is_out_of_turn: bool) -> str | None:
    """Why the caller is to stop here and run again from its recorded calls, if it is.

    One with an intent of its own never is: a probe could find it committed, and the call would be left out.
    """
    caller = running[-1].ref.id
    if (op := tx.read(caller)) is None or has_intent(running):
        return None
    if len(running) == 1 and budgets.is_paused_for_budget(tx):
        op = tx.edit(caller)
        op.cut_short = "the run's budget is spent"
    elif is_out_of_turn:
        for claim in running:
            op = tx.edit(claim.ref.id)
            op.cut_short, op.reserves_intent = _OUT_OF_TURN, True
    return op.cut_short


def _find_position(
    tx: Transaction, operation: str, frozen: SubCall, inputs: str, asked: Asked, step: Claim
) -> Asked | None:
    """Which call of its name an idempotent call is. A step may use one name again and again, as to poll.

    An earlier attempt's calls are matched by request, since threads and tasks may ask in any order. None if
    that attempt made other requests only and the step has had an effect, which a new answer could lead
    it to repeat under another name.
    """
    is_retry = False
    if last := tx.read(repeated_call_id(operation, asked.last)) if asked.last else None:
        has_failed = last.state not in (SUCCEEDED, RUNNING)
        if not has_failed or last.failed_as == "raised":
            asked = asked._replace(first_to_act=asked.first_to_act or asked.last)
        is_retry = has_failed and _is_same_request(last, frozen, inputs)
    tx.preload([repeated_call_id(operation, position) for position in asked.passed])
    may_repeat_an_effect = False
    for position in chain(asked.passed, count(asked.highest + 1)):
        if (op := tx.read(repeated_call_id(operation, position))) is None:
            if is_retry:
                return asked
            if may_repeat_an_effect:
                return None
            break
        asker = reconciliation.callers_of(tx, op)[-1]
        record = tx.read(asker) or Operation()
        # A retried loop or subworkflow starts afresh, but for the answers that may have led to an effect.
        stands = asker == step.ref.id or op.reused or record.committed_call or record.maybe_applied
        if stands and _is_same_request(op, frozen, inputs):
            break
        may_repeat_an_effect = may_repeat_an_effect or (op.state == SUCCEEDED and record.committed_call)
    return asked.then(position)


def _is_same_request(earlier: Operation, frozen: SubCall, inputs: str) -> bool:
    before = earlier.sub_call
    assert before is not None
    return (before.impl, before.config, earlier.inputs_digest) == (frozen.impl, frozen.config, inputs)


def _from_the_record(
    tx: Transaction, name: str, earlier: Operation, frozen: SubCall, claimed: Claim, *, is_repeat: bool
) -> dict[str, Any] | Exception | None:
    """What the record answers, or None to make the call again. `is_repeat`: this attempt has asked before."""
    if earlier.state == RUNNING:
        return _unknown(name)
    is_same = _is_same_request(earlier, frozen, claimed.inputs_digest)
    if earlier.state != SUCCEEDED and (earlier.effect is None or earlier.effect.status == "absent"):
        if earlier.failure_stands and earlier.failure and not is_repeat:
            return error_for(name, earlier.failure, did_nothing=earlier.failed_as != "raised")
        return None if is_repeat or not is_same else _failure_seen_before_a_crash(name, earlier, frozen)
    if not is_same:
        return _another_request(name)
    if earlier.state == SUCCEEDED:
        return {port: tx.value(stored) for port, stored in (earlier.outputs or {}).items()}
    return StepError(earlier.failure.message if earlier.failure else f"call {name!r} failed", code="CH-4103")


def _failure_seen_before_a_crash(name: str, earlier: Operation, frozen: SubCall) -> Exception | None:
    """The failure that a lost attempt saw, and may have gone on from. A retry makes the call again."""
    failure, before = earlier.failure, earlier.sub_call
    if not (earlier.failed_as and failure and before and before.occasion == frozen.occasion):
        return None
    return error_for(name, failure, did_nothing=earlier.failed_as == "declined")


def _another_request(name: str) -> Exception:
    message = f"call {name!r} was already made with another request; give each call its own name"
    return StepError(message, error_class="invalid_input", code="CH-4113")


def _unknown(name: str) -> Exception:
    return EffectUnknown(f"the effect of call {name!r} is unknown, and is being reconciled")
