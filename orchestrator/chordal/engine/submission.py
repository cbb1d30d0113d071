"""Makes a run durable, or finds that it already is."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine, Rule
from chordal.rules import actions
from chordal.rules.effects.senders import restored_slot
from chordal.rules.ports import values_for_inputs
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Fault, Refused, Unavailable
from chordal_shared.ledger import plans, runs
from chordal_shared.ledger.upgrading import NotUpgraded, require_upgraded, upgrade
from chordal_shared.ledger.write import PlanGone, Rejected, Restored, Write
from chordal_shared.model.fields import HEAD
from chordal_shared.model.records import Head, Sealed


class _Taken(Rejected):
    """The run id is in use."""


def checked_inputs(prepared: Prepared, inputs: Mapping[str, Any] | None) -> dict[str, bytes]:
    """Each input as JSON text."""
    graph = prepared.plan.graphs[0]
    if not isinstance(inputs, Mapping | None):
        raise Refused(f"inputs must map names to values, and are a {type(inputs).__name__}")
    try:
        given = values_for_inputs(graph, inputs or {})
        return {name: msgspec.json.encode(value) for name, value in given.items()}
    except ValueError as error:
        raise Refused(f"workflow {graph.id!r}: {error}", code="CH-1006") from None


def identity_of(prepared: Prepared, inputs: dict[str, bytes]) -> str:
    """A digest of the plan and the inputs, which a repeated submission must match."""
    fingerprint = prepared.plan.fingerprint
    both = identities.digest(fingerprint.encode() + identities.canonical_inputs(inputs))
    return f"{fingerprint[-12:]}-{both[-24:]}"


def already_submitted(engine: Engine, run_id: str, identity: str) -> bool:
    """Whether the run exists. Raises `Refused` if it does with another plan or other inputs."""
    found = runs.head_and_summary(engine.ledger, run_id)
    text = found[0] or found[1]
    if text is None:
        return _was_forgotten(engine, run_id) and already_submitted(engine, run_id, identity)
    earlier = msgspec.json.decode(text, type=Head if found[0] else Sealed).identity
    if earlier != identity:
        is_same_plan = earlier.partition("-")[0] == identity.partition("-")[0]
        differs = "other inputs" if is_same_plan else "another workflow"
        raise Refused(f"run {run_id!r} already exists with {differs}; give this one a new id", code="CH-1007")
    return True


def _was_forgotten(engine: Engine, run_id: str) -> bool:
    """Asks the store, but only if the ledger was restored or is local mode's, which is easily deleted."""
    engine.store.check_before_submitting()
    ledger = engine.ledger
    if engine.reinstate is None or not (ledger.epoch or ledger.settings.local):
        return False
    # Without the store it is still safe: until `attest` has reinstated every run, each effect is probed.
    with suppress(Unavailable):
        return engine.reinstate(engine, run_id)
    return False


def create_run(
    engine: Engine,
    run_id: str,
    prepared: Prepared,
    inputs: dict[str, bytes],
    head: Head,
    first: Rule[None] | None = None,
    *,
    has_fresh_id: bool = False,
) -> None:
    """Creates the run unless it exists, and applies `first` in the same write.

    `head` lacks its inputs, and its epoch unless it has a family.
    """
    packed = prepared.packed
    scope = head.key_scope if head.lineage else identities.key_scope(head.workflow, inputs)

    def rule(tx: Transaction, write: Write) -> None:
        tx.reads[HEAD] = ""  # Or an error here would be taken for a sign that the run has gone.
        kept = {name: tx.store(text) for name, text in inputs.items()}
        epoch = run.epoch
        if head.lineage and head.lineage.family:
            epoch = head.epoch
        elif epoch and not has_fresh_id and run.gone_at(restored_slot(epoch)) is None:
            epoch -= 1  # The restored ledger may have forgotten a run of this id, so it counts as revived.
        run.head = msgspec.structs.replace(head, inputs=kept, epoch=epoch, key_scope=scope)
        runs.require_unknown(write, run_id, _Taken)
        require_upgraded(write)
        runs.mark_submitted(write, run_id)
        engine.local_routing.assign(write, run_id)
        if first is not None:
            first(tx, write)
        # The last guard, so that the plan is not uploaded for a write that would be refused anyway.
        plans.pin(write, packed.key)
        actions.submit(tx, run.head)

    while True:
        run = engine.new_snapshot(run_id)
        run.program = engine.plans.remember(packed.key, prepared.program)
        try:
            engine.run_deferred(engine.transact(run, rule).follow_ups, seconds=0.1)
            return
        except NotUpgraded:
            upgrade(engine.ledger)
        except PlanGone:
            engine.plans.upload(packed)
        except (_Taken, Restored):
            if already_submitted(engine, run_id, head.identity):
                return
        except Fault as fault:
            failure = fault.failure
            raise Refused(f"an input is too large: {failure.message}", code=failure.code) from None
