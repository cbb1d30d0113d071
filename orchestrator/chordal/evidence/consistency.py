"""Checks that a bundle's events, records and plan agree, and describe a legal run."""

from collections.abc import Callable

from msgspec import Raw

from chordal.evidence.lineage import operation_of
from chordal.history.sealed.format import EVENTS, MANIFEST, RECORDS, LineageLine
from chordal.history.sealed.view import BundleView
from chordal.history.user_data import digests_of
from chordal.rules.graph_index import OperationRef
from chordal.rules.inputs import loops_round
from chordal_shared.model import events as kinds
from chordal_shared.model.events import EventLine, MoveEvent
from chordal_shared.model.fields import HALT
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
from chordal_shared.model.operation_id import is_loop_member
from chordal_shared.model.plan import FORWARD
from chordal_shared.model.records import Halt, Operation

ReportProblem = Callable[[str, str], None]
"""Takes the file at fault, and what is wrong."""

_MOVES = {name: move for move, name in MOVE_NAMES.items()}
_CALL_STATES = {f"call-{state.lower()}": state for state in (RUNNING, *SETTLED)}
_PRODUCTIVE = (SUCCEEDED, COMPENSATED)
_OF_AN_ATTEMPT = frozenset({"offered", "unknown", "verdict", "settled", "decision", "reused"})


class ConsistencyCheck:
    """Takes all the events in order, then all the operations, and then `finish`."""

    def __init__(self, view: BundleView, report: ReportProblem) -> None:
        self._view, self._program, self._report = view, view.sparse_program, report
        self._states: dict[str, str] = {}
        self._attempts: dict[str, int] = {}
        """Each operation's count of attempts, unless that is one: there may be millions of operations."""
        self._unknown: set[str] = set()
        self._passed_over: dict[str, str] = {}
        """The nodes that may never start, each with one that went ahead without it."""
        self._decisions: dict[str, dict[str, str]] = {}
        self._reused: dict[str, tuple[str, ...]] = {}
        """The runs from which each operation took something."""
        self._routes: dict[str, str | None] = {}
        self._proven: dict[str, str | None] = {}
        """What the latest verdict or late report showed of each effect."""
        self._write = -1
        self._submissions = 0
        self._outcome: str | None = None
        self._top_level = 0
        self.notes: list[str] = []

    def add_events(self, events: list[EventLine]) -> None:
        for event in events:
            if event.write != self._write:
                if event.write != self._write + 1:
                    self._report(EVENTS, f"write {event.write} follows write {self._write}")
                self._write = event.write
            if move := _MOVES.get(event.event):
                self._move(event, *move)
            elif ">" in event.event:
                self._wrong(event, "is not a legal transition")
            else:
                self._other_event(event)

    def add_operation(self, line: LineageLine, op: Operation, ref: OperationRef) -> None:
        name, node = line.operation, ref.node
        logged = self._states.pop(name, None)
        self._top_level += ref.scope.owner is None
        if op.state not in SETTLED:
            self._report(RECORDS, f"{name} is still {op.state}, though the run has ended")
        if logged is None:
            self._check_unstarted(ref, op)
            return
        attempts = self._attempts.pop(name, 1) if op.attempt else self._attempts.pop(name, 0)
        if (logged, attempts) != (op.state, op.attempt):
            self._report(
                EVENTS,
                f"its events leave {name} {logged} after attempt {attempts}, "
                f"but its record is {op.state} after attempt {op.attempt}",
            )
        if op.outputs and logged not in _PRODUCTIVE:
            self._report(EVENTS, f"{name} has outputs, but no attempt of it succeeded")
        if op.effect is not None or not (node.idempotent or op.sub_call):
            self._check_effect(ref, op)
        if op.chosen and logged in _PRODUCTIVE and self._routes.pop(name, None) != op.chosen:
            self._report(EVENTS, f"{name} chose {op.chosen}, and its events say otherwise")
        if op.reused and name not in self._reused:
            self._report(EVENTS, f"{name} was taken from an earlier run, and no event says so")
        if op.cached_operations:
            self._check_cached(ref, op)
        if node.type == "human" and logged in _PRODUCTIVE and not (op.reused or op.sub_call):
            if self._decisions.get(name) != (line.outputs or {}):
                self._report(EVENTS, f"the outputs of {name} are not those of a recorded decision")
        elif node.type == "sink" and op.received:
            self._check_received(ref, op)
        if op.state == FAILED and self._outcome == "succeeded" and ref.scope.owner is None:  # noqa: SIM102
            if not (node.handlers or op.lost_race):
                self._report(EVENTS, f"the run is said to have succeeded, but {name} failed with no handler")

    def finish(self) -> None:
        view, graph = self._view, self._program.plan.graphs[0]
        for name in self._states:
            self._report(RECORDS, f"{name} has events, but no record")
        for name in sorted(self._unknown):
            self._report(EVENTS, f"the effect of {name} became unknown, and was never settled")
        if self._top_level != len(graph.nodes):
            self._report(RECORDS, f"it has {self._top_level} of the workflow's {len(graph.nodes)} nodes")
        if self._submissions != 1:
            self._report(EVENTS, f"the run is submitted {self._submissions} times")
        result = view.result()
        if result is None or self._outcome is None:
            self._report(EVENTS if result else RECORDS, "the run never ends")
            return
        for file, outcome in ((EVENTS, self._outcome), (MANIFEST, view.manifest.outcome)):
            if outcome != result.outcome:
                self._report(file, f"it gives the outcome as {outcome}, but the record is {result.outcome}")
        if (result.outcome == "succeeded") != (view.get(HALT, Halt) is None):
            self._report(RECORDS, f"the outcome {result.outcome} does not fit how the run stopped")
        for name, stored in result.outputs.items():
            sink, port = graph.outputs.get(name, ("", ""))
            op = view.get(sink, Operation)
            if not (op and op.state in _PRODUCTIVE and self._same(stored, (op.received or {}).get(port))):
                self._report(RECORDS, f"the run's output {name!r} comes from no successful attempt")

    def _move(self, event: EventLine, old: str, new: str) -> None:
        name = event.operation
        state = self._states.get(name, PENDING)
        self._states[name] = new
        if new == SUCCEEDED and b'"routed"' in bytes(event.detail):
            self._routes[name] = event.decode(MoveEvent).routed
        if state != old:
            self._wrong(event, f"cannot happen: it was {state}")
        if self._outcome is not None:
            self._wrong(event, "comes after the run's end")
        if old == PENDING:
            self._attempts[name] = 0
            if new == READY:
                self._check_predecessors(event)
        elif new == RUNNING:
            self._begin(event)
        elif event.attempt != self._attempts.get(name, 1):
            self._wrong(event, f"names attempt {event.attempt}, which is not its latest")
        elif old == RUNNING and name in self._unknown and event.decode(MoveEvent).excused is None:
            self._wrong(event, "comes while its effect is unknown")

    def _begin(self, event: EventLine) -> None:
        before = self._attempts.pop(event.operation, 1)
        if event.attempt != before + 1:
            self._wrong(event, f"starts attempt {event.attempt} after attempt {before}")
        if event.attempt != 1:
            self._attempts[event.operation] = event.attempt

    def _check_predecessors(self, event: EventLine) -> None:
        name = event.operation
        if name in self._passed_over:
            self._wrong(event, f"comes after {self._passed_over[name]} had started without it")
        if is_loop_member(name):
            return
        ref = self._program.locate(name)
        node, scope = ref.node, ref.scope
        if scope.kind != "graph" or node.quorum is not None:
            return
        for link in node.links:
            state = self._states.get(source := scope.prefix + link.source, PENDING)
            if state in SUCCESSFUL or link.kind not in FORWARD or scope.nodes[link.source].owners:
                continue
            if any(other.kind == "error" for other in node.links):
                return
            if link.required or (state != PENDING and state not in SETTLED):
                self._wrong(event, f"comes while {source}, which it waits for, is {state}")
            elif state == PENDING:
                self._passed_over[source] = name

    def _other_event(self, event: EventLine) -> None:
        what, name = event.event, event.operation
        if what in _OF_AN_ATTEMPT and name not in self._states:
            self._wrong(event, "comes before that operation has begun")
        if what in _CALL_STATES:
            self._move_call(event, _CALL_STATES[what])
        elif what == kinds.OfferedEvent.NAME:
            return  # By far the commonest.
        elif what == kinds.SubmittedEvent.NAME:
            self._submissions += 1
        elif what == kinds.EndedEvent.NAME:
            if self._outcome is not None:
                self._report(EVENTS, "the run ends twice")
            self._outcome = str(event.decode(kinds.EndedEvent).outcome)
        elif what == kinds.UnknownEvent.NAME:
            self._unknown.add(name)
        elif what == kinds.SettledEvent.NAME:
            self._unknown.discard(name)
            proven, settled = self._proven.pop(name, None), event.decode(kinds.SettledEvent)
            if settled.by == "probe" and proven != settled.status:
                self._wrong(event, f"says that a probe found it {settled.status}, and no verdict does")
        elif what == kinds.VerdictEvent.NAME:
            found = event.decode(kinds.VerdictEvent)
            self._proven[name] = found.verdict if found.verdict != "absent" or found.final else None
        elif what == kinds.LateEvent.NAME:
            self._proven[name] = "committed"
        elif what == kinds.ReusedEvent.NAME:
            self._reused[name] = (*self._reused.get(name, ()), str(event.decode(kinds.ReusedEvent).source))
        elif what == kinds.DecisionEvent.NAME:
            self._decisions[name] = digests_of(event.decode(kinds.DecisionEvent).outputs, self._view.erased)

    def _move_call(self, event: EventLine, new: str) -> None:
        state = self._states.get(event.operation)
        self._states[event.operation] = new
        if new == RUNNING:
            if state in _PRODUCTIVE:
                self._wrong(event, "repeats a call that had succeeded")
            if state in (None, *_PRODUCTIVE):
                self._attempts[event.operation] = 0
            self._begin(event)

    def _check_unstarted(self, ref: OperationRef, op: Operation) -> None:
        """Only a loop's member has a state without events: that of its last successful iteration."""
        if op.state == UNREACHED and not op.outputs and not op.attempt:
            return
        for owner in loops_round(ref.scope, ref.node):
            loop = self._view.get(ref.scope.prefix + owner, Operation)
            last = loop and self._view.get((loop.last_successes or {}).get(ref.node.id, ""), Operation)
            if last and last.state in SUCCESSFUL and last.outputs == op.outputs and not op.attempt:
                return
        self._report(EVENTS, f"{ref.id} is {op.state} in its record, but has no events")

    def _check_cached(self, ref: OperationRef, op: Operation) -> None:
        """An item's cached operations have no events, and answer to the plan and to the item's own."""
        child, held = ref.node.subworkflow, {inner.node: inner for inner in op.cached_operations}
        graph = self._program.plan.graphs[child.graph] if child and child.graph is not None else None
        if (
            graph is None
            or op.reused != "cache"
            or sorted(graph.nodes) != sorted(one.node for one in op.cached_operations)
        ):
            self._report(RECORDS, f"{ref.id} holds cached operations that are not those of its subworkflow")
            return
        for name, inner in held.items():
            node = graph.nodes[name]
            if node.impl and not (node.cache and inner.cached_by in self._reused.get(ref.id, ())):
                self._report(EVENTS, f"{name} of {ref.id} was taken from the cache, and no event says so")
            for link in node.links if inner.received else ():
                got = (inner.received or {}).get(link.to_port or "")
                given = (held[link.source].outputs or {}).get(link.from_port or "")
                if got is not None and given is not None and not self._same(got, given):
                    self._report(
                        RECORDS, f"{name} of {ref.id} has a {link.to_port!r} that {link.source} did not give"
                    )
        for name, stored in (op.outputs or {}).items():
            sink, port = graph.outputs.get(name, ("", ""))
            if sink not in held or not self._same(stored, (held[sink].received or {}).get(port)):
                self._report(RECORDS, f"the output {name!r} of {ref.id} is not its subworkflow's")

    def _check_effect(self, ref: OperationRef, op: Operation) -> None:
        effect, productive = op.effect, op.state in _PRODUCTIVE
        if effect is None:
            if productive and ref.node.impl and ref.node.type != "human" and not op.reused:
                self._report(RECORDS, f"{ref.id} is not idempotent, and has no record of its effect")
        elif effect.status in ("intended", "unknown"):
            self._report(RECORDS, f"the effect of {ref.id} is unsettled: it is {effect.status}")
        elif productive and effect.status != "committed":
            self._report(RECORDS, f"{ref.id} succeeded, but its effect is {effect.status}")
        elif effect.status == "failed":
            self.notes.append(f"{effect.settled_by} gave up on the effect of {ref.id}, which may exist")

    def _check_received(self, ref: OperationRef, op: Operation) -> None:
        for link in ref.node.links:
            got = (op.received or {}).get(link.to_port or "")
            if link.kind != "data" or got is None or link.to_port in op.undelivered:
                continue
            name = operation_of(ref.scope, link.source)
            source = self._view.get(name, Operation)
            given = (source.outputs or {}).get(link.from_port or "") if source else None
            if (given is not None or link.required) and not self._same(got, given):
                self._report(RECORDS, f"{ref.id} has a {link.to_port!r} that {name} did not give")

    def _same(self, one: Raw, other: Raw | None) -> bool:
        if other is None:
            return False
        # A value that passes through a node is written out anew, perhaps with other spelling.
        return one == other or self._view.erased or bool(self._view.value(one) == self._view.value(other))

    def _wrong(self, event: EventLine, how: str) -> None:
        self._report(EVENTS, f"in write {event.write}, {event.event} of {event.operation} {how}")
