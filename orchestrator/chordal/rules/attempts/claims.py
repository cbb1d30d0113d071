"""Claims an operation for a slot: the last checks before its step or its probe is called.

A claim raises the operation's fence and names the slot as its holder. For a guarded step the same write
records the intent. Quick idempotent steps that follow it in a batch get a *batched claim*, which writes
nothing until the step reports, since such a step can simply be run again.
"""

from typing import Any, NamedTuple, Protocol

import msgspec

from chordal.rules import waits
from chordal.rules.artifacts import apply_addresses
from chordal.rules.digests import digest_and_size, digest_of
from chordal.rules.effects import intents, reconciliation, senders
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import resolve_inputs, store_all
from chordal.rules.limits import permits
from chordal.rules.operations.endings import begin_attempt, fail, finish, succeed
from chordal.rules.operations.halts import halt_over, halt_stopping
from chordal.rules.reuse import replay
from chordal.rules.reuse.results import passes_cache_by
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Failure, Fault
from chordal_shared.model.attempt import Contract, Invocation
from chordal_shared.model.deferred import RecheckWait, TimeOutAttempt
from chordal_shared.model.effect import Effect
from chordal_shared.model.events import MoveEvent
from chordal_shared.model.fields import LATEST_WITH_KEY, PAUSE
from chordal_shared.model.lifecycle import CANCELLED, COMPENSATED, READY, RETRYING
from chordal_shared.model.offers import Ticket
from chordal_shared.model.operation_id import is_in_compensator, key_id, stable_id
from chordal_shared.model.plan import Node
from chordal_shared.model.records import Head, Operation
from chordal_shared.policy import EFFECT_DENIED
from chordal_shared.steps.retries import forbidden_retry

TIMEOUT_GRACE = 1.0
"""A slot stops an idempotent step by itself. The ledger's timer is for when it cannot."""
_LOOK_FOR_STEP_AGAIN = 1.0
_MOST_BATCHED_BYTES = 128 * 1024
"""Each claim copies its inputs, which is wasted if the batch's time is up before its step starts."""
_PLAIN = Contract()
_PAUSED = (PAUSE,)
_NESTED = frozenset({list, dict, tuple})
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


class StepTerms(msgspec.Struct, frozen=True):
    """What a slot's copy of a step promises, which code it is, and whether it and its probe may overlap."""

    contract: Contract
    code_digest: str | None
    overlaps: bool = False
    probe_overlaps: bool = False


class Catalog(Protocol):
    """The steps that a slot can run."""

    def terms(self, node: Node) -> StepTerms | None:
        """None if it lacks the step. Raises `Fault` if the node's config does not suit it."""

    def target(self, invocation: Invocation) -> str | None:
        """What the call acts on, for a person who has to settle it."""


class Asked(NamedTuple):
    """How far an attempt has got with the calls of one name, which are numbered from 1."""

    last: int = 0
    highest: int = 0
    passed: tuple[int, ...] = ()
    """The lower ones that an earlier attempt made, and this one has not asked for."""
    first_to_act: int = 0
    """The first that may have used the key that they share."""

    def then(self, number: int) -> "Asked":
        passed = (*(lower for lower in self.passed if lower != number), *range(self.highest + 1, number))
        return Asked(number, max(self.highest, number), passed, self.first_to_act)


AskedUnder = str | tuple[str, str]
"""A call's name, or else a series, or a series with the name that a step's context gave to one of it."""


class Claim(msgspec.Struct, gc=False, eq=False):
    """A slot's right to make one attempt. If it is `batched`, the ledger has no record of it yet."""

    invocation: Invocation
    ref: OperationRef
    inputs_digest: str
    code_digest: str | None
    batched: bool = False
    permits: tuple[str, ...] = ()
    window_end: float = 0.0
    asked: dict[AskedUnder, Asked] | None = None
    """For each name that this attempt has given to `ctx.call`."""
    overlaps: bool = False
    """Whether it runs beside others, and not in its process's main thread."""
    size: int = 0
    """Of its inputs, as JSON. The step has a copy of its own, which takes several times that."""


def claim(tx: Transaction, ticket: Ticket, slot: str, catalog: Catalog) -> Claim | None:
    """Returns the attempt, probe or resend to make. None if the ticket is stale or it cannot start now."""
    operation, fence = ticket
    op = tx.read(operation)
    if op is None or op.fence != fence or op.waiting:
        return None
    ref = tx.locate(operation)
    if op.state != READY:
        return _claim_unknown(tx, ref, slot, catalog) if reconciliation.awaits_slot(op) else None
    if halt_stopping(tx, ref, op):
        finish(tx, ref, tx.edit(operation), CANCELLED)
    elif tx.has_none_of(_PAUSED) or not _parked_for_pause(tx, ref):
        try:
            return _claim_ready(tx, ref, op, slot, catalog)
        except Fault as fault:
            fail(tx, ref, tx.edit(operation), fault.failure)
    return None


def is_claimable(op: Operation, fence: int) -> bool:
    """Whether a ticket with this fence still stands."""
    return op.fence == fence and not op.waiting and (op.state == READY or reconciliation.awaits_slot(op))


def may_share_commit(ref: OperationRef, op: Operation, contract: Contract) -> bool:
    """Whether the step can simply be run again, with no need to account for each attempt."""
    node = ref.node
    special = node.timeout or node.compensators or node.type in ("human", "sink")
    return not (special or contract.guarded or op.runs_alone or op.losses or op.made_calls)


def claim_in_batch(tx: Transaction, ticket: Ticket, catalog: Catalog) -> Claim | None:
    """Returns a batched claim, and writes nothing. None leaves the operation for an ordinary claim."""
    operation, fence = ticket
    op = tx.read(operation)
    if (
        op is None
        or op.fence != fence
        or op.state != READY
        or op.waiting
        or tx.claimed_bytes > _MOST_BATCHED_BYTES
    ):
        return None
    ref = tx.locate(operation)
    try:
        terms = _terms(ref, ref.node, catalog)
        if terms is None or terms.overlaps:
            return None
        if not may_share_commit(ref, op, terms.contract) or halt_over(tx, ref):
            return None
        batched_claim = make_claim(tx, ref, op, ref.node, resolve_inputs(tx, ref, op), terms)
    except Fault:
        return None
    if ref.node.limits and not permits.may_start_in_batch(tx, ref, op):
        return None
    batched_claim.invocation.attempt += 1
    batched_claim.invocation.fence += 1
    batched_claim.batched = True
    return batched_claim


def record_claim(tx: Transaction, op: Operation, claimed: Claim, slot: str) -> None:
    begin_attempt(tx, claimed.ref, op)
    op.holder, op.effect, op.doubted_call, op.failed_calls = slot, None, None, ()
    op.inputs_digest, op.code_digest = claimed.inputs_digest, claimed.code_digest
    if op.permits:
        permits.note_start(tx, claimed.ref, op)
    claimed.invocation.attempt, claimed.invocation.fence = op.attempt, op.fence


def record_intent(
    tx: Transaction, op: Operation, claimed: Claim, catalog: Catalog, earlier: Effect | None
) -> bool:
    """Returns False if the request must not be sent yet. `earlier` is the last effect under the same key."""
    invocation = claimed.invocation
    may_send = intents.record_intent(
        tx, claimed.ref, op, invocation.contract, catalog.target(invocation), earlier
    )
    claimed.window_end = senders.window_end(senders.effect_of(op))
    return may_send


def key_seed(tx: Transaction, operation: str, generation: int = 0) -> str:
    return key_seed_in(tx.run.settings.namespace, tx.run.head, operation, generation)


def key_seed_in(namespace: str, head: Head, operation: str, generation: int) -> str:
    return identities.key_seed(namespace, head.first_run, key_id(operation), generation, head.key_scope)


def make_claim(
    tx: Transaction, ref: OperationRef, op: Operation, node: Node, inputs: dict[str, Any], terms: StepTerms
) -> Claim:
    digest, size = digest_and_size(inputs)
    tx.claimed_bytes += size
    graph, head, own = ref.scope.graph_index.graph, tx.run.head, dict(inputs)
    if not (is_flat := _NESTED.isdisjoint(map(type, inputs.values()))):
        # The step may change what it is given, and plans and large values are shared.
        own |= {name: _decode(_encode(value)) for name, value in inputs.items() if type(value) in _NESTED}
    if node.addresses:
        graph = apply_addresses(node, graph, own)
    seed = key_seed_in(tx.run.settings.namespace, head, ref.id, op.generation)
    invocation = Invocation(
        tx.run.id, ref.id, node, graph, op.attempt, op.fence, seed, own, terms.contract, is_flat=is_flat
    )
    if node.cache and replay.is_replay(tx):
        invocation.node = msgspec.structs.replace(node, cache=False)
    elif node.cache:
        invocation.no_cache = passes_cache_by(head, ref.id)
    return Claim(invocation, ref, digest, terms.code_digest, False, op.permits, size=size)


def node_to_run(ref: OperationRef, op: Operation) -> Node:
    """The operation's node, with the step and config of its call if it is one."""
    call = op.sub_call
    return ref.node if call is None else msgspec.structs.replace(ref.node, impl=call.impl, config=call.config)


def _terms(ref: OperationRef, node: Node, catalog: Catalog) -> StepTerms | None:
    terms = catalog.terms(node)
    if terms is None:
        return None
    if node.type == "human":
        # Its step only sends the notification; the decision is the effect.
        return msgspec.structs.replace(terms, contract=_PLAIN)
    if not terms.contract.idempotent:
        retried = next(
            (each for each in ref.outwards() if each.node.retry and not each.node.retry.safe), None
        )
        applies = retried and ref.scope.kind != "call" and (retried.id == ref.id or ref.scope.kind != "undo")
        if retried and applies and (failure := forbidden_retry(retried.node, node.impl)):
            raise Fault(failure.code, failure.message)
    return terms


def _claim_ready(
    tx: Transaction, ref: OperationRef, op: Operation, slot: str, catalog: Catalog
) -> Claim | None:
    node = ref.node
    if (refusal := tx.run.refusal) and not _may_still_undo(ref, refusal):
        raise refusal.with_traceback(None)
    terms = _terms(ref, node, catalog)
    if terms is None:
        _leave_for_another_worker(tx, ref, node)
        return None
    if terms.contract.guarded and replay.is_replay(tx):
        raise replay.diverged(tx, ref)
    inputs = resolve_inputs(tx, ref, op)
    received = store_all(tx, inputs) if node.type in ("sink", "human") else None
    if node.limits and not permits.may_start(tx, ref):
        return None
    op = tx.edit(ref.id)
    op.received, earlier = received, op.effect
    if terms.contract.guarded and ref.scope.owner and not op.attempt and (before := _earlier_round(tx, ref)):
        op.fence = max(op.fence, before.fence)
        earlier = None if before.state == COMPENSATED else before.effect
        if earlier and earlier.status != "absent" and not terms.contract.repeatable:
            _end_as_earlier_round(tx, ref, op, before, digest_of(inputs))
            return None
    claimed = make_claim(tx, ref, op, node, inputs, terms)
    record_claim(tx, op, claimed, slot)
    if terms.contract.guarded and not record_intent(tx, op, claimed, catalog, earlier):
        return None
    if node.timeout:
        _start_timeout(tx, ref, op, terms.contract)
    return claimed


def _may_still_undo(ref: OperationRef, refusal: Fault) -> bool:
    """Whether it is a compensator, which a tightened policy judges by its own effects and not the plan's."""
    return refusal.failure.code == EFFECT_DENIED and is_in_compensator(ref.id)


def _earlier_round(tx: Transaction, ref: OperationRef) -> Operation | None:
    """The operation that had the same key in an earlier attempt of a retried loop or subworkflow."""
    if not any(outer.node.retry for outer in ref.outwards()[1:]):
        return None
    field = LATEST_WITH_KEY + stable_id(ref.id)
    before = tx.read(latest) if (latest := tx.read_field(field, str)) else None
    tx.set(field, ref.id)
    return before


def _end_as_earlier_round(
    tx: Transaction, ref: OperationRef, op: Operation, before: Operation, inputs: str
) -> None:
    """Ends it as its earlier round did. The effect exists or may exist, so nothing is sent again."""
    begin_attempt(tx, ref, op)
    op.effect, op.inputs_digest, op.code_digest = before.effect, before.inputs_digest, before.code_digest
    if before.failure is not None:
        op.maybe_applied = True
        fail(tx, ref, op, before.failure)
    elif inputs != before.inputs_digest:
        message = "it had its effect in an earlier attempt of its loop or subworkflow, with other inputs"
        fail(tx, ref, op, Failure("CH-4115", message, structural=True))
    else:
        succeed(tx, ref, op, before.outputs)


def _claim_unknown(tx: Transaction, ref: OperationRef, slot: str, catalog: Catalog) -> Claim | None:
    op = tx.edit(ref.id)
    assert op.effect is not None
    if senders.may_have_forgotten(tx, op):
        intents.doubt_after_restore(tx, ref, op, unsent=False)
        return None
    node, probing = node_to_run(ref, op), op.effect.next == "ask"
    try:
        terms = catalog.terms(node)
    except Fault:
        terms = None
    if terms is None:
        _leave_for_another_worker(tx, ref, node)
        return None
    if probing:
        reconciliation.prepare_probe(tx, op)
        op.fence += 1
    elif not _may_resend_now(tx, ref) or not reconciliation.prepare_resend(tx, ref, op, slot):
        return None
    else:
        op.excused_attempts += 1
        tx.move(ref, op, RETRYING, MoveEvent(excused="sent again within the dedup window"))
        tx.move(ref, op, READY)
        begin_attempt(tx, ref, op)
        _start_timeout(tx, ref, op, op.effect.contract)
        permits.note_start(tx, ref, op)
    op.holder = slot
    frozen = op.sub_call
    inputs = {k: tx.value(v) for k, v in frozen.inputs.items()} if frozen else resolve_inputs(tx, ref, op)
    claimed = make_claim(tx, ref, op, node, inputs, StepTerms(op.effect.contract, terms.code_digest))
    claimed.invocation.probing, claimed.window_end = probing, senders.window_end(op.effect)
    claimed.invocation.reached_commit = not op.effect.preparing
    return claimed


def _may_resend_now(tx: Transaction, ref: OperationRef) -> bool:
    return not _parked_for_pause(tx, ref) and (not ref.node.limits or permits.may_start(tx, ref))


def _start_timeout(tx: Transaction, ref: OperationRef, op: Operation, contract: Contract) -> None:
    if timeout := ref.node.timeout:
        grace = TIMEOUT_GRACE if contract.idempotent and ref.node.type != "human" else 0.0
        tx.set_timer(timeout.seconds + grace, TimeOutAttempt(ref.id, op.attempt))


def _parked_for_pause(tx: Transaction, ref: OperationRef) -> bool:
    if paused := tx.read_field(PAUSE, bool):
        waits.park(tx, ref, "resume")
        waits.subscribe(tx, waits.RESUME, ref)
    return bool(paused)


def _leave_for_another_worker(tx: Transaction, ref: OperationRef, node: Node) -> None:
    op = tx.edit(ref.id)
    if op.missing_step == node.impl:
        # This worker lists the step, but cannot load it.
        waits.park(tx, ref, "step")
        tx.set_timer(_LOOK_FOR_STEP_AGAIN, RecheckWait(ref.id))
    else:
        op.missing_step = node.impl
        tx.offer(ref, op)
