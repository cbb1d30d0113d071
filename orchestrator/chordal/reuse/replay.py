"""Runs a run's steps again, with its effects, waits and decisions taken from the record, and compares."""

import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from chordal.engine.admission import Admission
from chordal.engine.engine import Engine
from chordal.engine.submission import identity_of
from chordal.evidence.verify import verify_bundle
from chordal.history.sealed.bundle import Bundle, is_folder
from chordal.history.sealed.format import Damaged
from chordal.history.sealed.view import BundleView
from chordal.history.view import RunView
from chordal.language.document.signing import read_trusted_keys
from chordal.reuse import staging
from chordal.reuse.comparison import ComparedRun, ReplayVerdict, compare
from chordal.reuse.prior_calls import request_of
from chordal.reuse.sources import prepared_from, read_source, with_values
from chordal.rules.digests import is_answered_from_outside
from chordal.rules.graph_index import OperationRef
from chordal.rules.reuse.replay import reaches_outside
from chordal_shared.errors import Refused
from chordal_shared.identities import check_run_id
from chordal_shared.ledger.workers import live_workers
from chordal_shared.model.fields import HALT, PRIOR_RESULT, RECORDED, SOURCE_HALT
from chordal_shared.model.lifecycle import CANCELLED, COMPENSATED, SUCCEEDED
from chordal_shared.model.operation_id import is_call, stable_id, step_of
from chordal_shared.model.prior_results import Recorded
from chordal_shared.model.records import Halt, Head, Lineage, Operation

T = TypeVar("T")


class Replay:
    """A replay that has not been started. `source` is a run's id or a bundle's folder, and is only read."""

    def __init__(self, engine: Engine, source: str | os.PathLike[str]) -> None:
        self._engine = engine
        self._bundle = with_values(_verified(source, engine)) if is_folder(source) else None
        self.source = self._bundle.id if self._bundle else check_run_id(str(source))
        self.prepared = self._read(lambda view: prepared_from(_ended(view)))

    def submit(self, admission: Admission, by: str, run_id: str | None = None) -> str:
        """Starts the replay, unless it has been started already, and returns its id."""
        engine, prepared, lineage = self._engine, self.prepared, Lineage("replay", self.source)
        earlier, values = self._read(lambda view: (view.head, view.values(view.head.inputs)))
        inputs = {name: msgspec.json.encode(value) for name, value in values.items()}
        new_id, identity = staging.id_after(self.source, "replay", run_id), identity_of(prepared, inputs)
        if not staging.already_started(engine, new_id, identity, lineage):
            head = Head(
                earlier.workflow,
                prepared.packed.key,
                identity,
                earlier.first_run,
                by=by,
                lineage=lineage,
                key_scope=earlier.key_scope,
                group=earlier.group,
            )
            fields = self._read(partial(self._copy_record, new_id))
            staging.start_run(engine, admission, new_id, prepared, inputs, head, fields, lambda tx: None)
        return new_id

    def compare(self, run_id: str) -> ReplayVerdict:
        """Compares the replay, which must have ended, with its source."""
        replay = read_source(self._engine, run_id, lambda view: ComparedRun(_ended(view)))
        return compare(self._read(ComparedRun), replay)

    def _copy_record(self, run_id: str, source: RunView) -> dict[str, object]:
        """Copies the source's large values for the new run, and returns the fields that it starts with."""
        records = _records_of(source)
        staging.copy_values(self._engine, source, run_id, (record.outputs for record in records.values()))
        fields: dict[str, object] = {RECORDED + name: recorded for name, recorded in records.items()}
        if halt := source.get(HALT, Halt):
            fields[SOURCE_HALT] = halt
        return fields

    def _read(self, reader: Callable[[RunView], T]) -> T:
        return reader(self._bundle) if self._bundle else read_source(self._engine, self.source, reader)


def _verified(folder: str | os.PathLike[str], engine: Engine) -> BundleView:
    """Opens and verifies a bundle. Its plan is about to be run, so it must be signed if documents must."""
    bundle = Bundle.in_folder(folder)
    settings, workers, trusted = engine.ledger.settings, live_workers(engine.ledger), {}
    if settings.require_signatures or any(worker.requires_signatures for worker in workers):
        trusted = read_trusted_keys(settings.trusted_keys)
        trusted.update(key for worker in workers for key in worker.trusted_keys.items())
    if problems := verify_bundle(bundle, trusted).problems:
        raise Damaged(f"bundle {bundle.where} cannot be replayed: {problems[0].file}: {problems[0].message}")
    return BundleView(bundle)


def _ended(view: RunView) -> RunView:
    if view.result() is None:
        raise Refused(f"run {view.id!r} has not ended, so it cannot be replayed or compared", code="CH-1040")
    return view


def _records_of(view: RunView) -> dict[str, Recorded]:
    ops, locate = dict(view.operations()), view.program.locate
    # A step that was inherited whole has no calls on record here to answer it with.
    callers = {step_of(field.removeprefix(PRIOR_RESULT)) for field, _ in view.all_fields() if is_call(field)}
    records = {}
    for name, op in ops.items():
        ref = locate(name)
        if op.state == CANCELLED or op.lost_race:
            records[name] = Recorded(CANCELLED)
        elif op.attempt and (ref.node.impl or op.sub_call or is_answered_from_outside(ref.node)):
            unanswerable = op.reused not in (None, "cache") and stable_id(name) in callers
            records[name] = Recorded(
                SUCCEEDED if op.state == COMPENSATED else op.state,
                op.generation,
                again=_may_run_again(ref, op) and not unanswerable,
                outputs=op.outputs,
                failure=op.failure,
                request=request_of(ref, op) if op.sub_call else None,
            )
    return records


def _may_run_again(ref: OperationRef, op: Operation) -> bool:
    return not (op.effect or is_answered_from_outside(ref.node) or reaches_outside(ref))
