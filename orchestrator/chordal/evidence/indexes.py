"""Derives a bundle's indexes and manifest from its events and records: to seal it, and again to verify it.

`verify` compares them byte for byte, so deriving anything differently needs a new bundle format.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import msgspec

from chordal.evidence.lineage import execution_fingerprint, nodes_read, sources_of
from chordal.history.attempts import AttemptTracker, LoggedAttempt
from chordal.history.sealed import format as files
from chordal.history.sealed.format import AttemptLine, EffectLine, LineageLine, Manifest, RecordLine
from chordal.history.user_data import blobs_in, digests_of, layout_of_event, layout_of_field
from chordal.rules.attempts.claims import key_seed_in
from chordal.rules.graph_index import OperationRef, Program
from chordal_shared import identities
from chordal_shared.model import events as kinds
from chordal_shared.model.events import EventLine, MoveEvent
from chordal_shared.model.facts import artifacts_written
from chordal_shared.model.fields import is_operation
from chordal_shared.model.lifecycle import MOVE_NAMES
from chordal_shared.model.operation_id import subworkflow_prefix
from chordal_shared.model.plan import Node
from chordal_shared.model.records import BLOB_MARK, Head, Operation, RunResult

Sinks = Mapping[str, Callable[[bytes], object]]
_PER_OPERATION = ("execution", "environment", "cache", "artifact")
_WITHOUT_DATA = frozenset({*MOVE_NAMES.values(), kinds.OfferedEvent.NAME})
"""The commonest events, whose details hold no value and add nothing to an index."""
_FACTS = {"artifacts": "artifacts", "environment": "environment", "cache_key": "cache"}
"""The facts that a line of the lineage copies, each with its name there."""
_MOST_NODES_KEPT = 1000
_decode_operation = msgspec.json.Decoder(Operation).decode
encode_lines = msgspec.json.Encoder().encode_lines


class Indexer:
    """Takes all the events, then all the records, in order. `sinks` has the writer of each index."""

    def __init__(self, program: Program, head: Head, namespace: str, sinks: Sinks, erased: bool) -> None:
        self._program, self._head, self._namespace = program, head, namespace
        self._sinks, self._erased = sinks, erased
        self._attempts = AttemptTracker()
        self._noted: dict[str, dict[str, Any]] = {}
        self._read_by: dict[int, tuple[Node, list[str]]] = {}
        self._hashes = {name: hashlib.sha256() for name in _PER_OPERATION}
        self.blobs: set[str] = set()
        """The digests of the large values that the run refers to."""
        self._runs = {head.lineage.source, *head.lineage.family} if head.lineage else set()
        self._times: dict[str, float] = {}

    def add_events(self, events: list[EventLine]) -> None:
        self._sinks[files.ATTEMPTS](encode_lines(map(_attempt_line, self._attempts.ended_by(events))))
        for event in events:
            if event.event not in _WITHOUT_DATA and event.detail:
                self._add_detail(event)

    def add_records(self, records: list[RecordLine]) -> list[tuple[LineageLine, Operation, OperationRef]]:
        """Returns each operation among the records, with its line of the lineage."""
        found, lines, effects = [], [], []
        for record in records:
            text = bytes(record.value)
            if BLOB_MARK in text:
                self.blobs |= blobs_in(record.value, layout_of_field(record.field))
            if is_operation(record.field):
                op, ref = _decode_operation(text), self._program.locate(record.field)
                found.append((line := self._lineage(ref, op), op, ref))
                lines.append(line)
                if op.cached_operations:
                    lines += self._cached_lineage(ref, op)
                if op.effect is not None:
                    effects.append(self._effect(line, op))
        self._fingerprint(lines)
        self._sinks[files.LINEAGE](encode_lines(lines))
        self._sinks[files.EFFECTS](encode_lines(effects))
        return found

    def manifest(self, run_id: str, result: RunResult) -> Manifest:
        """Returns the run's manifest, without its list of files."""
        plan, head = self._program.plan, self._head
        combined = {name: "sha256:" + hashed.hexdigest() for name, hashed in self._hashes.items()}
        return Manifest(
            files.BUNDLE_FORMAT,
            run_id,
            self._namespace,
            head.workflow,
            result.outcome,
            self._times.get(kinds.SubmittedEvent.NAME, 0.0),
            self._times.get(kinds.EndedEvent.NAME, 0.0),
            {"graph": plan.graph_fingerprint, "plan": plan.fingerprint, **combined},
            digests_of(result.outputs, self._erased),
            files={},
            first_run=head.first_run if head.lineage else None,
            refers_to=tuple(sorted(self._runs - {run_id})),
        )

    def _add_detail(self, event: EventLine) -> None:
        if event.event == kinds.FactsEvent.NAME:
            facts = event.details
            if kept := {name: facts[fact] for fact, name in _FACTS.items() if fact in facts}:
                self._noted.setdefault(event.operation, {}).update(kept)
            return
        self.blobs |= blobs_in(event.detail, layout_of_event(event))
        if event.event == kinds.ReusedEvent.NAME and event.operation:
            self._noted.setdefault(event.operation, {})["reused"] = event.details
            self._runs.add(str(event.decode(kinds.ReusedEvent).source))
        elif event.event in (kinds.SubmittedEvent.NAME, kinds.EndedEvent.NAME):
            self._times[event.event] = event.time / 1000

    def _lineage(self, ref: OperationRef, op: Operation) -> LineageLine:
        line = LineageLine(ref.id, op.state, op.attempt, **self._noted.pop(ref.id, {}))
        if ports := op.received if ref.node.type == "sink" else op.outputs:
            line.outputs = digests_of(ports, self._erased)
        if op.attempt:
            line.execution = execution_fingerprint(ref.node, op)
            line.sources = [op.sub_call.caller] if op.sub_call else sources_of(ref, self._nodes_read) or None
        return line

    def _nodes_read(self, node: Node) -> list[str]:
        """Kept for the nodes of loops and subworkflows, each of which may have many operations."""
        if id(node) not in self._read_by:
            if len(self._read_by) > _MOST_NODES_KEPT:
                self._read_by.clear()
            self._read_by[id(node)] = node, nodes_read(node)
        return self._read_by[id(node)][1]

    def _cached_lineage(self, item: OperationRef, op: Operation) -> Iterator[LineageLine]:
        """The lines that a cached item's operations would have had if each had its own record."""
        scope = self._program.scope(subworkflow_prefix(item.id))
        for inner in sorted(op.cached_operations, key=attrgetter("node")):
            line = self._lineage(scope.ref(inner.node), inner.as_operation())
            if inner.cached_by:
                line.cache, line.reused = inner.cache_key, {"kind": "cache", "source": inner.cached_by}
            yield line

    def _effect(self, line: LineageLine, op: Operation) -> EffectLine:
        effect = op.effect
        assert effect is not None
        return EffectLine(
            line.operation,
            effect_key(self._namespace, self._head, line.operation, op),
            effect.contract.guarantee,
            effect.status,
            effect.attempt,
            effect.target,
            effect.verdicts,
            effect.settled_by,
            line.outputs if effect.status == "committed" else None,
        )

    def _fingerprint(self, lines: list[LineageLine]) -> None:
        parts: dict[str, list[tuple[Any, ...]]] = {
            "execution": [(line.operation, line.execution) for line in lines if line.execution],
            "environment": [(line.operation, line.environment) for line in lines if line.environment],
            "cache": [(line.operation, line.cache) for line in lines if line.cache],
            "artifact": [
                (line.operation, line.execution, line.outputs, written(line) if line.artifacts else [])
                for line in lines
                if line.outputs or line.artifacts
            ],
        }
        for name, rows in parts.items():
            self._hashes[name].update(encode_lines(rows))


def _attempt_line(attempt: LoggedAttempt) -> AttemptLine:
    start, move = attempt.start, attempt.end.decode(MoveEvent)
    ending = attempt.end.time, attempt.ending, move.seconds, move.error.code if move.error else None
    return AttemptLine(start.operation, start.attempt, start.worker, start.task, start.time, *ending)


def written(line: LineageLine) -> list[tuple[str, str]]:
    """The id and digest of each artifact that the operation wrote."""
    return [(one["id"], one["digest"]) for one in artifacts_written(line.artifacts)]


def effect_key(namespace: str, head: Head, operation: str, op: Operation) -> str:
    return identities.idempotency_key(key_seed_in(namespace, head, operation, op.generation))
