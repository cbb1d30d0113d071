"""The files that are derived from a run's events and records, by sealing and again by `verify`."""

import hashlib
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from chordal.evidence.lineage import execution_fingerprint, sources_of
from chordal.history.sealed.format import (
    ATTEMPTS,
    BUNDLE_FORMAT,
    EFFECTS,
    LINEAGE,
    AttemptLine,
    EffectLine,
    EventLine,
    LineageLine,
    Manifest,
    RecordLine,
)
from chordal.history.sealed.values import collect_blobs, digest_of
from chordal.rules.attempts.claims import key_seed_in
from chordal.rules.graph_index import OperationRef, Program
from chordal_shared import identities
from chordal_shared.model.facts import artifact_records
from chordal_shared.model.records import BLOB_MARK, Head, Operation, Result

STARTS = ("READY>RUNNING", "call-running")
_PER_OPERATION = ("execution", "environment", "cache", "artifact")
_FACTS = {"artifacts": "artifacts", "environment": "environment", "cache_key": "cache"}


class _Coded(msgspec.Struct, gc=False):
    code: str


class _Ending(msgspec.Struct, gc=False):
    seconds: float | None = None
    error: _Coded | None = None


_decode_ending = msgspec.json.Decoder(_Ending).decode
_decode_operation = msgspec.json.Decoder(Operation).decode
encode_lines = msgspec.json.Encoder().encode_lines


class Indexer:
    """Takes all the events, then all the records, in order. `emit` gets a file's name and more of it."""

    def __init__(
        self, program: Program, head: Head, namespace: str, emit: Callable[[str, bytes], object], erased: bool
    ) -> None:
        self._program, self._head, self._namespace = program, head, namespace
        self._emit, self._erased = emit, erased
        self._running: dict[str, AttemptLine] = {}
        self._noted: dict[str, dict[str, Any]] = {}
        self._hashes = {name: hashlib.sha256() for name in _PER_OPERATION}
        self.blobs: set[str] = set()
        self._runs = {head.lineage.source, *head.lineage.family} if head.lineage else set()
        self._times: dict[str, float] = {}

    def add_events(self, events: list[EventLine]) -> None:
        ended, running = [], self._running
        for event in events:
            what = event.event
            if what in STARTS:
                running[event.operation] = AttemptLine(
                    event.operation, event.attempt, event.worker, event.task, event.time
                )
            elif what.startswith(("RUNNING>", "call-")) and (attempt := running.pop(event.operation, None)):
                attempt.ended, attempt.ending = event.time, what[5:].upper() if what[0] == "c" else what[8:]
                if event.detail:
                    ending = _decode_ending(event.detail)
                    attempt.seconds, attempt.error = (
                        ending.seconds,
                        ending.error.code if ending.error else None,
                    )
                ended.append(attempt)
            elif event.detail:
                self._add_note(event)
        self._emit(ATTEMPTS, encode_lines(ended))

    def add_records(self, records: list[RecordLine]) -> list[tuple[LineageLine, Operation, OperationRef]]:
        found, effects = [], []
        for record in records:
            text = bytes(record.value)
            if BLOB_MARK in text:
                collect_blobs(text, self.blobs)
            if record.field[0] not in "@=!":
                op, at = _decode_operation(text), self._program.locate(record.field)
                found.append((line := self._lineage(at, op), op, at))
                if op.effect is not None:
                    effects.append(self._effect(line, op))
        lines = [line for line, _, _ in found]
        self._fingerprint(lines)
        self._emit(LINEAGE, encode_lines(lines))
        self._emit(EFFECTS, encode_lines(effects))
        return found

    def manifest(self, run_id: str, result: Result) -> Manifest:
        """Without its files."""
        plan, head = self._program.plan, self._head
        combined = {name: "sha256:" + hashed.hexdigest() for name, hashed in self._hashes.items()}
        return Manifest(
            BUNDLE_FORMAT,
            run_id,
            self._namespace,
            head.workflow,
            result.outcome,
            self._times.get("submitted", 0.0),
            self._times.get("ended", 0.0),
            {"graph": plan.graph_fingerprint, "plan": plan.fingerprint, **combined},
            self._digests(result.outputs),
            files={},
            first_run=head.first_run if head.lineage else None,
            refers_to=tuple(sorted(self._runs - {run_id})),
        )

    def _digests(self, ports: dict[str, Raw]) -> dict[str, str]:
        return {name: digest_of(value, self._erased) for name, value in ports.items()}

    def _add_note(self, event: EventLine) -> None:
        if event.event == "facts":
            facts = event.details
            if kept := {name: facts[fact] for fact, name in _FACTS.items() if fact in facts}:
                self._noted.setdefault(event.operation, {}).update(kept)
            return
        collect_blobs(event.detail, self.blobs)
        if event.event == "reused" and event.operation:
            self._noted.setdefault(event.operation, {})["reused"] = reused = event.details
            self._runs.add(str(reused.get("source")))
        elif event.event in ("submitted", "ended"):
            self._times[event.event] = event.time / 1000

    def _lineage(self, at: OperationRef, op: Operation) -> LineageLine:
        line = LineageLine(at.id, op.state, op.attempt, **self._noted.pop(at.id, {}))
        if ports := op.received if at.node.type == "sink" else op.outputs:
            line.outputs = self._digests(ports)
        if op.attempt:
            line.execution = execution_fingerprint(at.node, op)
            line.sources = [op.sub_call.caller] if op.sub_call else sources_of(at) or None
        return line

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


def written(line: LineageLine) -> list[tuple[str, str]]:
    """The id and digest of each artifact that the operation wrote."""
    return [(one["id"], one["digest"]) for one in artifact_records(line.artifacts) if one["access"] != "read"]


def effect_key(namespace: str, head: Head, operation: str, op: Operation) -> str:
    return identities.idempotency_key(key_seed_in(namespace, head, operation, op.generation))
