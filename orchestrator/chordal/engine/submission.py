"""Makes runs durable, or finds that they already are."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from chordal.engine.change import Change
from chordal.engine.documents import Prepared
from chordal.engine.engine import Engine, Rule
from chordal.engine.input_files import InputFiles, read_input, with_default_files
from chordal.rules import actions
from chordal.rules.effects.senders import restored_slot
from chordal.rules.ports import values_for_inputs
from chordal.rules.transaction import Transaction
from chordal_shared import identities
from chordal_shared.errors import Fault, Refused, Unavailable
from chordal_shared.files.reference import MARK
from chordal_shared.files.value import text_naming_files
from chordal_shared.ledger import plans, runs
from chordal_shared.ledger.upgrading import NotUpgraded, require_upgraded, upgrade
from chordal_shared.ledger.write import PlanGone, Rejected, Restored, Write
from chordal_shared.model.fields import HEAD
from chordal_shared.model.records import Head, Sealed

_LOOKED_UP_AT_ONCE = 500


class Submission(NamedTuple):
    """A run to create. `head` lacks its inputs, and its epoch unless it has a family."""

    run_id: str
    prepared: Prepared
    inputs: dict[str, bytes]
    head: Head
    first: Rule[None] | None = None
    """A rule to apply in the same write."""
    has_fresh_id: bool = False
    """Whether the id was made up just now, so that no run can have had it."""


class _Taken(Rejected):
    """The run id is in use."""


def checked_inputs(
    prepared: Prepared, inputs: Mapping[str, Any] | None, files: InputFiles | None = None
) -> dict[str, bytes]:
    """Each input as JSON text. It does no I/O unless there are files. With no `files`, none may be named."""
    graph = prepared.plan.graphs[0]
    if not isinstance(inputs, Mapping | None):
        raise Refused(f"inputs must map names to values, and are a {type(inputs).__name__}")
    try:
        with text_naming_files():
            typed = prepared.types.inputs_as_json(inputs or {}) if prepared.types else inputs
            given = values_for_inputs(graph, with_default_files(graph, typed or {}))
        texts = {name: msgspec.json.encode(value) for name, value in given.items()}
    except ValueError as error:
        raise Refused(f"workflow {graph.id!r}: {error}", code="CH-1006") from None
    for name, text in texts.items():
        if MARK in text:
            texts[name] = msgspec.json.encode(read_input(files, graph, name, given[name]))
    return texts


def require_storable(engine: Engine, inputs: dict[str, bytes]) -> None:
    """Refuses, before any write is tried, an input that creating the run would find too large."""
    limit = engine.ledger.settings.max_value_bytes
    for name, text in inputs.items():
        if len(text) > limit and engine.store.open() is None:
            problem = f"is past Redis's limit of {limit:,}, and the fleet has no CHORDAL_STORE"
            raise Refused(f"input {name!r}, of {len(text):,} bytes, {problem}", code="CH-4105")


def identity_of(prepared: Prepared, inputs: dict[str, bytes]) -> str:
    """A digest of the plan and the inputs, which a repeated submission must match."""
    fingerprint = prepared.plan.fingerprint
    both = identities.digest(fingerprint.encode() + identities.canonical_inputs(inputs))
    return f"{fingerprint[-12:]}-{both[-24:]}"


def already_submitted(engine: Engine, run_id: str, identity: str) -> bool:
    """Whether the run exists. Raises `Refused` if it does with another plan or other inputs."""
    return _exists(engine, run_id, identity, *runs.heads_and_summaries(engine.ledger, [run_id]))


def find_submitted(engine: Engine, submissions: Sequence[Submission]) -> list[bool | Exception]:
    """As `already_submitted` for each, in few round trips. It returns a run's error, and raises an outage."""
    found: list[bool | Exception] = [False] * len(submissions)
    named = [(position, one) for position, one in enumerate(submissions) if not one.has_fresh_id]
    for first in range(0, len(named), _LOOKED_UP_AT_ONCE):
        batch = named[first : first + _LOOKED_UP_AT_ONCE]
        texts = runs.heads_and_summaries(engine.ledger, [one.run_id for _, one in batch])
        for (position, one), both in zip(batch, texts, strict=True):
            try:
                found[position] = _exists(engine, one.run_id, one.head.identity, both)
            except (Refused, msgspec.DecodeError) as error:
                found[position] = error
    return found


def _exists(engine: Engine, run_id: str, identity: str, found: tuple[str | None, str | None]) -> bool:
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
) -> None:
    """Creates one run unless it exists. `Submission` describes the arguments."""
    if error := create_runs(engine, [Submission(run_id, prepared, inputs, head, first)])[0]:
        raise error


def create_runs(engine: Engine, submissions: Sequence[Submission]) -> list[Exception | None]:
    """Creates the runs that do not exist, with writes that share a sync. Returns each one's error."""
    errors: list[Exception | None] = [None] * len(submissions)
    waiting = list(enumerate(submissions))
    while waiting:
        outcomes = engine.transact_many([_creation(engine, one) for _, one in waiting])
        tried, waiting, follow_ups = waiting, [], []
        uploaded: set[str] = set()
        for (position, one), outcome in zip(tried, outcomes, strict=True):
            try:
                if not isinstance(outcome, Exception):
                    follow_ups += outcome.follow_ups
                elif _can_try_again(engine, one, outcome, uploaded):
                    waiting.append((position, one))
            except Exception as error:
                errors[position] = error
        engine.run_deferred(follow_ups, seconds=0.1)
    return errors


def _creation(engine: Engine, submission: Submission) -> Change[None]:
    run_id, prepared, inputs, head, first, has_fresh_id = submission
    scope = head.key_scope if head.lineage else identities.key_scope(head.workflow, inputs)
    run = engine.new_snapshot(run_id)
    run.program = engine.plans.remember(prepared.packed.key, prepared.program)

    def rule(tx: Transaction, write: Write) -> None:
        tx.reads[HEAD] = ""  # Or an error here would be taken for a sign that the run has gone.
        kept = {name: tx.store(text) for name, text in inputs.items()}
        epoch = run.epoch
        if head.lineage and head.lineage.family:
            epoch = head.epoch
        elif epoch and not has_fresh_id and run.gone_at(restored_slot(epoch)) is None:
            epoch -= 1  # The restored ledger may have forgotten a run of this id, so it counts as revived.
        group = head.group or head.workflow
        run.head = msgspec.structs.replace(head, inputs=kept, epoch=epoch, key_scope=scope, group=group)
        runs.require_unknown(write, run_id, _Taken)
        require_upgraded(write)
        runs.mark_submitted(write, run_id, head.workflow)
        engine.local_routing.assign(write, run_id)
        if first is not None:
            first(tx, write)
        # The last guard, so that the plan is not uploaded for a write that would be refused anyway.
        plans.pin(write, prepared.packed.key)
        actions.submit(tx, run.head)

    return Change(run, rule)


def _can_try_again(engine: Engine, submission: Submission, error: Exception, uploaded: set[str]) -> bool:
    """Removes what stood in the way. Returns False if the run exists, and raises if it never will."""
    if isinstance(error, NotUpgraded):
        upgrade(engine.ledger)
    elif isinstance(error, PlanGone):
        if (packed := submission.prepared.packed).key not in uploaded:
            engine.plans.upload(packed)
            uploaded.add(packed.key)
    elif isinstance(error, _Taken | Restored):
        return not already_submitted(engine, submission.run_id, submission.head.identity)
    elif isinstance(error, Fault):
        raise Refused(f"an input is too large: {error.failure.message}", code=error.failure.code)
    else:
        raise error
    return True
