"""Checks that a bundle's events, records and plan tell one story, and a legal one."""

from collections.abc import Callable

from msgspec import Raw

from chordal.evidence.lineage import operation_of
from chordal.history.sealed.format import EVENTS, MANIFEST, RECORDS, EventLine, LineageLine
from chordal.history.sealed.values import digest_of, parts_of
from chordal.history.sealed.view import BundleView
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import loops_round
from chordal_shared.model.lifecycle import (
    COMPENSATED,
    FAILED,
    MOVE_NAMES,
    PENDING,
    READY,
    RUNNING,
    SETTLED,
    SUCCEEDED,
    SUCCESSFUL,
    UNREACHED,
)
from chordal_shared.model.plan import FORWARD
from chordal_shared.model.records import RESULT, Halt, Operation, Result, halt_field

Complain = Callable[[str, str], None]
"""Takes the file at fault, and what is wrong."""

_MOVES = {name: move for move, name in MOVE_NAMES.items()}
_CALL_STATES = {f"call-{state.lower()}": state for state in (RUNNING, *SETTLED)}
_PRODUCTIVE = (SUCCEEDED, COMPENSATED)
_OF_AN_ATTEMPT = frozenset({"offered", "unknown", "verdict", "settled", "decision", "reused"})


class ConsistencyCheck:
    """Takes all the events in order, then all the operations, and then `finish`."""

    def __init__(self, view: BundleView, complain: Complain) -> None:
        self._view, self._program, self._complain = view, view.sparse_program, complain
        self._erased = view.manifest.erased is not None
        self._states: dict[str, str] = {}
        self._retried: dict[str, int] = {}
        self._unknown: set[str] = set()
        self._passed_over: dict[str, str] = {}
        self._decisions: dict[str, dict[str, str]] = {}
        self._reused: set[str] = set()
        self._routes: dict[str, str | None] = {}
        self._proven: dict[str, str | None] = {}
        self._write = -1
        self._submissions = 0
        self._outcome: str | None = None
        self._top_level = 0
        self.notes: list[str] = []

    def add_events(self, events: list[EventLine]) -> None:
        for event in events:
            if event.write != self._write:
                if event.write != self._write + 1:
                    self._complain(EVENTS, f"write {event.write} follows write {self._write}")
                self._write = event.write
            if move := _MOVES.get(event.event):
                self._move(event, *move)
            elif ">" in event.event:
                self._wrong(event, "is not a legal transition")
            else:
                self._note(event)

    def add_operation(self, line: LineageLine, op: Operation, at: OperationRef) -> None:
        name, node = line.operation, at.node
        told = self._states.pop(name, None)
        self._top_level += at.frame.owner is None
        if op.state not in SETTLED:
            self._complain(RECORDS, f"{name} is still {op.state}, though the run has ended")
        if told is None:
            self._check_unstarted(at, op)
            return
        attempts = self._retried.pop(name, 1) if op.attempt else self._retried.pop(name, 0)
        if (told, attempts) != (op.state, op.attempt):
            self._complain(
                EVENTS,
                f"its events leave {name} {told} after attempt {attempts}, "
                f"but its record is {op.state} after attempt {op.attempt}",
            )
        if op.outputs and told not in _PRODUCTIVE:
            self._complain(EVENTS, f"{name} has outputs, but no attempt of it succeeded")
        if op.effect is not None or not (node.idempotent or op.sub_call):
            self._check_effect(at, op)
        if op.chosen and told in _PRODUCTIVE and self._routes.pop(name, None) != op.chosen:
            self._complain(EVENTS, f"{name} chose {op.chosen}, and its events say otherwise")
        if op.reused and name not in self._reused:
            self._complain(EVENTS, f"{name} was taken from an earlier run, and no event says so")
        if node.type == "human" and told in _PRODUCTIVE and not (op.reused or op.sub_call):
            if self._decisions.get(name) != (line.outputs or {}):
                self._complain(EVENTS, f"the outputs of {name} are not those of a recorded decision")
        elif node.type == "sink" and op.received:
            self._check_received(at, op)
        if op.state == FAILED and self._outcome == "succeeded" and at.frame.owner is None:  # noqa: SIM102
            if not (node.handlers or op.withheld):
                self._complain(
                    EVENTS, f"the run is said to have succeeded, but {name} failed with no handler"
                )

    def finish(self) -> None:
        view, graph = self._view, self._program.plan.graphs[0]
        for name in self._states:
            self._complain(RECORDS, f"{name} has events, but no record")
        for name in sorted(self._unknown):
            self._complain(EVENTS, f"the effect of {name} became unknown, and was never settled")
        if self._top_level != len(graph.nodes):
            self._complain(RECORDS, f"it has {self._top_level} of the workflow's {len(graph.nodes)} nodes")
        if self._submissions != 1:
            self._complain(EVENTS, f"the run is submitted {self._submissions} times")
        result = view.get(RESULT, Result)
        if result is None or self._outcome is None:
            self._complain(EVENTS if result else RECORDS, "the run never ends")
            return
        for file, outcome in ((EVENTS, self._outcome), (MANIFEST, view.manifest.outcome)):
            if outcome != result.outcome:
                self._complain(file, f"it gives the outcome as {outcome}, but the record is {result.outcome}")
        if (result.outcome == "succeeded") != (view.get(halt_field(""), Halt) is None):
            self._complain(RECORDS, f"the outcome {result.outcome} does not fit how the run stopped")
        for name, stored in result.outputs.items():
            sink, port = graph.outputs.get(name, ("", ""))
            op = view.get(sink, Operation)
            if not (op and op.state in _PRODUCTIVE and self._same(stored, (op.received or {}).get(port))):
                self._complain(RECORDS, f"the run's output {name!r} comes from no successful attempt")

    def _move(self, event: EventLine, old: str, new: str) -> None:
        name = event.operation
        state = self._states.get(name, PENDING)
        self._states[name] = new
        if new == SUCCEEDED and b'"routed"' in bytes(event.detail):
            self._routes[name] = event.details.get("routed")
        if state != old:
            self._wrong(event, f"cannot happen: it was {state}")
        if self._outcome is not None:
            self._wrong(event, "comes after the run's end")
        if old == PENDING:
            self._retried[name] = 0
            if new == READY:
                self._check_turn(event)
        elif new == RUNNING:
            self._begin(event)
        elif event.attempt != self._retried.get(name, 1):
            self._wrong(event, f"names attempt {event.attempt}, which is not its latest")
        elif old == RUNNING and name in self._unknown and "excused" not in event.details:
            self._wrong(event, "comes while its effect is unknown")

    def _begin(self, event: EventLine) -> None:
        """Only counts other than one are kept, since there may be millions of operations."""
        before = self._retried.pop(event.operation, 1)
        if event.attempt != before + 1:
            self._wrong(event, f"starts attempt {event.attempt} after attempt {before}")
        if event.attempt != 1:
            self._retried[event.operation] = event.attempt

    def _check_turn(self, event: EventLine) -> None:
        name = event.operation
        if name in self._passed_over:
            self._wrong(event, f"comes after {self._passed_over[name]} had started without it")
        if name[: name.rfind("/")].endswith("]"):
            return
        at = self._program.locate(name)
        node, frame = at.node, at.frame
        if frame.kind != "graph" or node.quorum is not None:
            return
        for link in node.links:
            state = self._states.get(source := frame.prefix + link.source, PENDING)
            if state in SUCCESSFUL or link.kind not in FORWARD or frame.nodes[link.source].owners:
                continue
            if any(other.kind == "error" for other in node.links):
                return
            if link.required or (state != PENDING and state not in SETTLED):
                self._wrong(event, f"comes while {source}, which it waits for, is {state}")
            elif state == PENDING:
                self._passed_over[source] = name

    def _note(self, event: EventLine) -> None:
        what, name = event.event, event.operation
        if what in _OF_AN_ATTEMPT and name not in self._states:
            self._wrong(event, "comes before that operation has begun")
        if what in _CALL_STATES:
            self._move_call(event, _CALL_STATES[what])
        elif what == "submitted":
            self._submissions += 1
        elif what == "ended":
            if self._outcome is not None:
                self._complain(EVENTS, "the run ends twice")
            self._outcome = str(event.details.get("outcome"))
        elif what == "unknown":
            self._unknown.add(name)
        elif what == "settled":
            self._settle(event)
        elif what == "verdict":
            verdict = event.details.get("verdict")
            self._proven[name] = verdict if verdict != "absent" or event.details.get("final") else None
        elif what == "late":
            self._proven[name] = "committed"
        elif what == "reused":
            self._reused.add(name)
        elif what == "decision":
            outputs = parts_of((parts_of(event.detail) or {}).get("outputs", b"{}")) or {}
            self._decisions[name] = {port: digest_of(value, self._erased) for port, value in outputs.items()}

    def _settle(self, event: EventLine) -> None:
        self._unknown.discard(event.operation)
        proven, status = self._proven.pop(event.operation, None), event.details.get("status")
        if event.details.get("by") == "probe" and proven != status:
            self._wrong(event, f"says that a probe found it {status}, and no verdict does")

    def _move_call(self, event: EventLine, new: str) -> None:
        state = self._states.get(event.operation)
        self._states[event.operation] = new
        if new == RUNNING and state in (None, *_PRODUCTIVE):
            if state:
                self._wrong(event, "repeats a call that had succeeded")
            self._retried[event.operation] = 0
        if new == RUNNING:
            self._begin(event)

    def _check_unstarted(self, at: OperationRef, op: Operation) -> None:
        """Only a loop's member has a state without events: that of its last successful iteration."""
        if op.state == UNREACHED and not op.outputs and not op.attempt:
            return
        for owner in loops_round(at.frame, at.node):
            loop = self._view.get(at.frame.prefix + owner, Operation)
            last = self._view.get((loop.last or {}).get(at.node.id, ""), Operation) if loop else None
            if last and last.state in SUCCESSFUL and last.outputs == op.outputs and not op.attempt:
                return
        self._complain(EVENTS, f"{at.id} is {op.state} in its record, but has no events")

    def _check_effect(self, at: OperationRef, op: Operation) -> None:
        effect, productive = op.effect, op.state in _PRODUCTIVE
        if effect is None:
            if productive and at.node.impl and at.node.type != "human" and not op.reused:
                self._complain(RECORDS, f"{at.id} is not idempotent, and has no record of its effect")
        elif effect.status in ("intended", "unknown"):
            self._complain(RECORDS, f"the effect of {at.id} is unsettled: it is {effect.status}")
        elif productive and effect.status != "committed":
            self._complain(RECORDS, f"{at.id} succeeded, but its effect is {effect.status}")
        elif effect.status == "failed":
            self.notes.append(f"{effect.settled_by} gave up on the effect of {at.id}, which may exist")

    def _check_received(self, at: OperationRef, op: Operation) -> None:
        for link in at.node.links:
            got = (op.received or {}).get(link.to_port or "")
            if link.kind != "data" or got is None or link.to_port in op.undelivered:
                continue
            name = operation_of(at.frame, link.source)
            source = self._view.get(name, Operation)
            given = (source.outputs or {}).get(link.from_port or "") if source else None
            if (given is not None or link.required) and not self._same(got, given):
                self._complain(RECORDS, f"{at.id} has a {link.to_port!r} that {name} did not give")

    def _same(self, one: Raw, other: Raw | None) -> bool:
        if other is None:
            return False
        # A value that passes through a node is written out anew, perhaps with other spelling.
        return one == other or self._erased or bool(self._view.value(one) == self._view.value(other))

    def _wrong(self, event: EventLine, how: str) -> None:
        self._complain(EVENTS, f"in write {event.write}, {event.event} of {event.operation} {how}")
