"""Runs a run's steps again, with its effects, waits and decisions taken from the record, and compares."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import msgspec

from chordal.client import evidence
from chordal.engine.submission import identity_of
from chordal.evidence.verify import verify_bundle
from chordal.history.sealed.bundle import Bundle
from chordal.history.sealed.format import Damaged
from chordal.history.sealed.view import BundleView
from chordal.history.view import RunView
from chordal.language.document.signing import read_trusted_keys
from chordal.reuse import staging
from chordal.reuse.comparison import Findings, Verdict, compare
from chordal.reuse.prior_calls import request_of
from chordal.rules.digests import is_answered_from_outside
from chordal.rules.graph_index import CALL, OperationRef, stable_id
from chordal.rules.reuse.replay import reaches_outside
from chordal_shared.errors import Refused
from chordal_shared.ledger.workers import live_workers
from chordal_shared.model.lifecycle import CANCELLED, COMPENSATED, SUCCEEDED
from chordal_shared.model.prior_results import PAST, RECORDED, SOURCE_HALT, Recorded
from chordal_shared.model.records import RESULT, Halt, Head, Lineage, Operation, Result, halt_field

if TYPE_CHECKING:
    from chordal.client.client import Client
    from chordal.client.run import Run

T = TypeVar("T")


class Replay:
    """`source` is a run's id, or the folder of a bundle. It is only read."""

    def __init__(self, client: "Client", source: str | os.PathLike[str]) -> None:
        self._client = client
        is_folder = evidence.is_folder(source)
        self._bundle = _verified(source, client) if is_folder else None
        self._stored = None if is_folder else client.run(str(source))
        self.source = self._read(_ended_id)
        self.prepared = self._read(partial(staging.prepared_from, client.engine))

    def start(self, run_id: str | None = None) -> "Run":
        client, prepared = self._client, self.prepared
        earlier = self._read(lambda view: view.head)
        values = self._read(lambda view: view.values(earlier.inputs))
        inputs = {name: msgspec.json.encode(value) for name, value in values.items()}
        new_id, identity = staging.id_after(self.source, "replay", run_id), identity_of(prepared, inputs)
        if not staging.already_started(client, new_id, identity, "replay", self.source):
            records = self._read(_records_of)
            outputs = [recorded.outputs for recorded in records.values()]
            self._read(lambda view: staging.copy_values(client.engine, view, new_id, outputs))
            fields: dict[str, object] = {RECORDED + name: recorded for name, recorded in records.items()}
            if self._halt is not None:
                fields[SOURCE_HALT] = self._halt
            lineage = Lineage("replay", self.source)
            head = Head(
                earlier.workflow,
                prepared.packed.key,
                identity,
                earlier.first_run,
                by=client.by,
                lineage=lineage,
                key_scope=earlier.key_scope,
            )
            staging.start_run(client, new_id, prepared, inputs, head, fields, lambda tx: None)
        return client.run(new_id)

    def judge(self, run: "Run") -> Verdict:
        """For a replay that has ended."""
        run.read(_ended_id)
        return compare(self._read(Findings), run.read(Findings))

    @cached_property
    def _halt(self) -> Halt | None:
        return self._read(lambda view: view.get(halt_field(""), Halt))

    def _read(self, reader: Callable[[RunView], T]) -> T:
        if self._bundle is not None:
            return reader(self._bundle)
        assert self._stored is not None
        return staging.read_values(self._stored, reader)


def _verified(folder: str | os.PathLike[str], client: "Client") -> BundleView:
    """Its plan is about to be run, so where documents must be signed, so must it."""
    bundle = Bundle.in_folder(folder)
    settings, workers, trusted = client.settings, live_workers(client.engine.ledger), {}
    if settings.require_signatures or any(worker.requires_signatures for worker in workers):
        trusted = read_trusted_keys(settings.trusted_keys)
        trusted.update(key for worker in workers for key in worker.trusted_keys.items())
    if problems := verify_bundle(bundle, trusted).problems:
        raise Damaged(f"bundle {bundle.where} cannot be replayed: {problems[0].file}: {problems[0].message}")
    return BundleView(bundle)


def _ended_id(view: RunView) -> str:
    staging.require_values(view)
    if view.get(RESULT, Result) is None:
        raise Refused(f"run {view.id!r} has not ended, so it cannot be replayed or compared", code="CH-1040")
    return view.id


def _records_of(view: RunView) -> dict[str, Recorded]:
    ops, locate = dict(view.operations()), view.program.locate
    # A step that was inherited whole has no calls on record here to answer it with.
    callers = {field.removeprefix(PAST).partition(CALL)[0] for field, _ in view.all_fields() if CALL in field}
    records = {}
    for name, op in ops.items():
        at = locate(name)
        if op.state == CANCELLED or op.withheld:
            records[name] = Recorded(CANCELLED)
        elif op.attempt and (at.node.impl or op.sub_call or is_answered_from_outside(at.node)):
            unanswerable = op.reused not in (None, "cache") and stable_id(name) in callers
            records[name] = Recorded(
                SUCCEEDED if op.state == COMPENSATED else op.state,
                op.generation,
                again=_may_run_again(at, op) and not unanswerable,
                outputs=op.outputs,
                failure=op.failure,
                request=request_of(at, op) if op.sub_call else None,
            )
    return records


def _may_run_again(at: OperationRef, op: Operation) -> bool:
    return not (op.effect or is_answered_from_outside(at.node) or reaches_outside(at))
