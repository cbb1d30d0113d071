"""Answers for each step, person and event as scripted, and moves the clock on when none is left.

It runs on the virtual fleet, but with no slots: it claims operations itself, in the document's order, and
any number of them may be running at once.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from chordal.client.run import Run
from chordal.engine.arguments import with_budget
from chordal.engine.documents import Document, Prepared
from chordal.engine.engine import Change, CommitResult, T
from chordal.engine.input_files import with_default_files
from chordal.engine.submission import create_run
from chordal.maintenance.sweeper import Sweeper
from chordal.rules import actions
from chordal.rules.attempts import claims, reports
from chordal.rules.attempts.claims import Claim
from chordal.rules.graph_index import OperationRef
from chordal.rules.operations.endings import fail_attempt, succeed, timeout_failure
from chordal.rules.ports import input_ports, values_for
from chordal.rules.runner import work_through
from chordal.rules.transaction import Transaction
from chordal.testing.simulation import typed
from chordal.testing.simulation.answers import Answer, BadScenario, Fail, Ok, Script, Silence, as_answer
from chordal.testing.simulation.files import SimulatedFiles, for_item
from chordal.testing.simulation.results import ScriptedAttempt, Simulated, result_of
from chordal.testing.simulation.scenario import Scenario, ScenarioSource
from chordal.testing.simulation.stubs import OpenCatalog, ask, default_outputs, report_of, with_stand_ins
from chordal.testing.virtual import START, VirtualEngine, VirtualFleet
from chordal_shared import values
from chordal_shared.amounts import Budget
from chordal_shared.durations import Duration, usable_seconds
from chordal_shared.errors import Refused
from chordal_shared.files.reference import MARK
from chordal_shared.files.value import text_naming_files
from chordal_shared.ledger import timers
from chordal_shared.ledger.write import Write
from chordal_shared.model.attempt import Contract, Invocation, Report
from chordal_shared.model.fields import RESULT
from chordal_shared.model.lifecycle import ENDED
from chordal_shared.model.plan import DECIDED_BY
from chordal_shared.model.records import Head, Operation, RunResult
from chordal_shared.settings import Settings

Events = Mapping[str, Ok | Silence | Mapping[str, Any]]
ACTOR = "simulation"
_RUN_ID = "simulation"


def simulate(
    document: Document,
    scenario: ScenarioSource = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    events: Events | None = None,
    budget: Budget | None = None,
) -> Simulated:
    """Runs a workflow to its end. `scenario` is its text, a `Path`, or a mapping of targets to scripts."""
    return Simulation(document, scenario, inputs, events=events, budget=budget).finish()


class Simulation:
    """A simulated run that a test moves on by hand. `run` is its `Run`, to decide, signal or cancel.

    With `defaults=False`, people and events that have no script stay silent.
    """

    def __init__(
        self,
        document: Document | Prepared,
        scenario: ScenarioSource = None,
        inputs: Mapping[str, Any] | None = None,
        *,
        events: Events | None = None,
        budget: Budget | None = None,
        defaults: bool = True,
        settings: Settings | None = None,
    ) -> None:
        settings = replace(settings or Settings(), require_signatures=False)
        self._fleet = fleet = VirtualFleet(settings, by=ACTOR)
        self._set_clock(0)
        client = fleet.client
        client.files = self._files = SimulatedFiles()
        client.engine = self._engine = ScriptedEngine(fleet, self._on_ready)
        fleet.sweeper = Sweeper(self._engine)
        real = document if isinstance(document, Prepared) else client.documents.prepare(document)
        self.attempts: list[ScriptedAttempt] = []
        types = typed.types_by_graph(real.plan, real.types)
        if types and isinstance(scenario, Mapping):
            scenario = typed.typed_scenario(scenario, types)
        self._scenario = Scenario(scenario, real.program, is_typed=bool(types))
        self._inputs = _checked_inputs(real, inputs or {})
        self._unscripted: Answer = Ok() if defaults else Silence()
        self._ready: list[tuple[list[tuple[int, int]], int, OperationRef, Operation]] = []
        self._asked: set[tuple[str, int]] = set()
        self._planned: list[tuple[int, int, Callable[[Transaction], None]]] = []
        self._serial = count()
        self._events = events or {}
        plan, self._notes = with_stand_ins(real.plan, self._scenario.scripted)
        self._order = {id(g): {name: i for i, name in enumerate(g.nodes)} for g in plan.graphs}
        self._types = {id(plan.graphs[number]): each for number, each in types.items()}
        head = Head(plan.graphs[0].id, "", "", _RUN_ID, by=ACTOR, simulated=True)
        prepared = Prepared(plan, real.documents)
        for event, given in self._events.items():
            self._plan_signal(prepared, event, as_answer(given, f"event {event!r}"))
        create_run(
            self._engine, _RUN_ID, prepared, {}, replace(head, plan=prepared.packed.key), with_budget(budget)
        )
        self.run = Run(client, _RUN_ID, real.types)

    def advance(self, duration: Duration = 0.0) -> Simulated:
        """Lets that much time pass, and does all that falls due in it."""
        until = self._elapsed + _milliseconds(duration)
        self._play(until)
        self._set_clock(until)
        return self.result()

    def finish(self) -> Simulated:
        """Goes on until the run ends, or nothing that is scripted can move it."""
        self._play(None)
        return self.result()

    def result(self) -> Simulated:
        return result_of(self.run, self._elapsed / 1000, self._notes)

    def _play(self, until: int | None) -> None:
        planned = self._planned
        while True:
            while self._ready or (planned and planned[0][0] <= self._elapsed):
                if planned and planned[0][0] <= self._elapsed:
                    self._engine.apply(_RUN_ID, heapq.heappop(planned)[2])
                else:
                    self._answer(*heapq.heappop(self._ready)[2:])
            times = [planned[0][0]] if planned else []
            if (timer := timers.next_due(self._fleet.ledger)) is not None:
                times.append(round((timer - START) * 1000))
            if not times or (until is not None and min(times) > until) or self.run.summary().outcome in ENDED:
                return
            self._set_clock(max(min(times), self._elapsed))
            # An answer that comes at the very moment of a timeout is in time.
            if not planned or planned[0][0] > self._elapsed:
                self._fleet.sweeper.fire_timers()

    def _set_clock(self, elapsed: int) -> None:
        """`elapsed` is in milliseconds. The half keeps rounding from losing one."""
        self._elapsed, self._fleet.now = elapsed, START + (elapsed + 0.5) / 1000

    def _on_ready(self, ref: OperationRef, op: Operation) -> None:
        if op.waiting:
            if (ref.id, op.fence) in self._asked:
                return
            self._asked.add((ref.id, op.fence))
        position = [
            (
                level.scope.label if isinstance(level.scope.label, int) else 0,
                self._order[id(level.scope.graph_index.graph)][level.node.id],
            )
            for level in reversed(ref.outwards())
        ]
        heapq.heappush(self._ready, (position, next(self._serial), ref, op))

    def _answer(self, ref: OperationRef, op: Operation) -> None:
        if op.waiting == "person":
            self._ask_person(ref, op)
        elif op.waiting != "event":
            self._run_step(ref, op)
        elif ref.node.wait and ref.node.wait.event not in self._events:
            self._answer_wait(ref, op, self._unscripted)

    def _run_step(self, ref: OperationRef, op: Operation) -> None:
        is_notice = ref.node.type == "human"
        script = Ok({}) if is_notice else self._scenario.script_for(ref, op.attempt + 1) or Ok()
        at_once = isinstance(script, Ok | Fail) and not script.after

        def begin(tx: Transaction) -> Claim | None:
            claim = claims.claim(tx, (ref.id, op.fence), ACTOR, OpenCatalog())
            if claim and at_once:
                _conclude(claim, self._report(as_answer(script, ref.id), ref), tx)
            return claim

        claim = self._engine.apply(_RUN_ID, begin)
        if claim is None or is_notice:
            return
        answer = self._called(script, ref, claim.invocation)
        if not at_once:
            self._plan_report(claim, answer)

    def _plan_report(self, claim: Claim, answer: Answer) -> None:
        ref, delay = claim.ref, _delay(answer, claim.ref)
        report, timeout = self._report(answer, ref), ref.node.timeout
        if timeout and ref.node.idempotent and (delay is None or delay > _milliseconds(timeout.seconds)):
            delay = _milliseconds(timeout.seconds)
            report = Report("interrupted", failure=timeout_failure(ref))
        report.seconds = (delay or 0) / 1000
        self._plan(delay, partial(_conclude, claim, report))

    def _ask_person(self, ref: OperationRef, op: Operation) -> None:
        def question(tx: Transaction) -> Invocation | None:
            if not _still_waits(tx, ref, op):
                return None
            inputs = {name: tx.value(value) for name, value in (op.received or {}).items()}
            terms = claims.StepTerms(Contract(), None)
            return claims.make_claim(tx, ref, op, ref.node, inputs, terms).invocation

        if invocation := question(Transaction(self._engine.new_snapshot(_RUN_ID))):
            script = self._scenario.script_for(ref, op.attempt) or self._unscripted
            self._answer_wait(ref, op, self._called(script, ref, invocation))

    def _answer_wait(self, ref: OperationRef, op: Operation, answer: Answer) -> None:
        report = self._report(answer, ref)

        def rule(tx: Transaction) -> None:
            if not _still_waits(tx, ref, op):
                return
            if report.failure:
                fail_attempt(tx, ref, tx.edit(ref.id), report.failure)
            elif ref.node.approval and isinstance(answer, Ok):
                _decide(tx, ref, op, report, is_scripted=answer.outputs is not None)
            else:
                outputs = {name: tx.store(text) for name, text in (report.outputs or {}).items()}
                succeed(tx, ref, tx.edit(ref.id), outputs)

        self._plan(_delay(answer, ref), rule)

    def _plan_signal(self, prepared: Prepared, event: str, answer: Answer) -> None:
        actions.event_ports(prepared.plan, event)
        if not isinstance(answer, Ok | Silence):
            raise BadScenario(f"event {event!r} either comes (Ok) or does not (Silence)")

        def rule(tx: Transaction) -> None:
            if isinstance(answer, Ok) and not tx.read_field(RESULT, RunResult):
                actions.signal(tx, event, self._files.in_outputs(dict(answer.outputs or {})), ACTOR)

        self._plan(_milliseconds(answer.after) if isinstance(answer, Ok) else None, rule)

    def _plan(self, delay: int | None, rule: Callable[[Transaction], None]) -> None:
        if delay is not None:
            heapq.heappush(self._planned, (self._elapsed + delay, next(self._serial), rule))

    def _called(self, script: Script, ref: OperationRef, invocation: Invocation) -> Answer:
        seconds = self._elapsed / 1000
        self.attempts.append(ScriptedAttempt(ref.id, invocation.attempt, seconds, invocation.inputs))
        if not callable(script):
            return as_answer(script, ref.id)
        with self._files.workspace.active():
            return ask(script, ref, invocation)

    def _report(self, answer: Answer, ref: OperationRef) -> Report:
        defaults = default_outputs(ref.node)
        if types := self._types.get(id(ref.scope.graph_index.graph)):
            defaults |= typed.made_up_outputs(ref.node, types)
        if iterations := [each.scope.label for each in ref.outwards() if each.scope.kind == "iteration"]:
            defaults = for_item(defaults, iterations[0])
        if ref.node.type == "source" and ref.scope.home.owner is None:
            defaults.update(self._inputs.get(ref.node.id, {}))
        with text_naming_files():
            report = report_of(answer, ref, defaults)
        for name, text in (outputs := report.outputs or {}).items():
            if MARK in text:
                outputs[name] = values.encode(self._files.checked(values.decode(text), f"{ref.id}.{name}"))
        return report


class ScriptedEngine(VirtualEngine):
    """Makes no offers. It tells `on_ready` of each operation that waits for a step, a person or an event."""

    def __init__(self, fleet: VirtualFleet, on_ready: Callable[[OperationRef, Operation], None]) -> None:
        super().__init__(fleet.ledger, fleet, ACTOR)
        self._on_ready = on_ready

    def transact_many(self, changes: Sequence[Change[T]]) -> list[CommitResult[T] | Exception]:
        return [self._without_offers(change) for change in changes]

    def _without_offers(self, change: Change[T]) -> CommitResult[T] | Exception:
        ready: list[tuple[OperationRef, Operation]] = []
        rule = change.rule

        def taking_the_ready(tx: Transaction, write: Write) -> T:
            result = rule(tx, write)
            work_through(tx)
            ready[:], tx.ready = tx.ready, []
            return result

        change.rule = taking_the_ready
        (done,) = super().transact_many([change])
        if isinstance(done, Exception):
            return done
        for ref, op in ready:
            self._on_ready(ref, op)
        for operation in done.tx.tallies_before:
            if (op := done.tx.writes[operation]).waiting in ("person", "event"):
                self._on_ready(done.tx.locate(operation), op)
        return done

    def apply(self, run_id: str, rule: Callable[[Transaction], T]) -> T:
        done = self.transact(self.cached_snapshot(run_id), lambda tx, _: rule(tx))
        self.run_deferred(done.follow_ups)
        return done.result


def _conclude(claim: Claim, report: Report, tx: Transaction) -> None:
    reports.conclude(tx, claim, report, ACTOR, has_lease=True)


def _decide(tx: Transaction, ref: OperationRef, op: Operation, report: Report, *, is_scripted: bool) -> None:
    """Answers an approval as its first approver, unless the script gives another name as `decided_by`."""
    outputs = {name: values.decode(text) for name, text in (report.outputs or {}).items()}
    named = outputs.pop(DECIDED_BY, None)
    first = next(iter(op.asking.approvers if op.asking else ()), "approver")
    try:
        actions.decide(tx, ref.id, outputs, named if named and is_scripted else first, None)
    except Refused as refusal:
        raise BadScenario(f"the scenario for {ref.id!r}: {refusal.message}") from None


def _still_waits(tx: Transaction, ref: OperationRef, asked: Operation) -> bool:
    op = tx.read(ref.id)
    return op is not None and (op.waiting, op.fence) == (asked.waiting, asked.fence)


def _milliseconds(duration: Duration) -> int:
    seconds = usable_seconds(duration)
    if seconds is None:
        raise BadScenario(f"a duration is a timedelta or seconds, from 0 up, and not {duration!r:.80}")
    return int(seconds * 1000)


def _delay(answer: Answer, ref: OperationRef) -> int | None:
    if isinstance(answer, Ok | Fail):
        return _milliseconds(answer.after)
    if isinstance(answer, Silence):
        return None
    return _milliseconds(ref.node.timeout.seconds) if ref.node.timeout else 0


def _checked_inputs(prepared: Prepared, given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By source and port. None is required, since a simulation has defaults."""
    graph, types = prepared.plan.graphs[0], prepared.types
    ports = {name: replace(port, required=False) for name, port in input_ports(graph).items()}
    try:
        with text_naming_files():
            typed_inputs = types.inputs_as_json(given) if types else given
            checked = values_for(ports, with_default_files(graph, typed_inputs), "input")
    except ValueError as error:
        raise Refused(f"workflow {graph.id!r}: {error}", code="CH-1006") from None
    by_source: dict[str, dict[str, Any]] = {}
    for name, value in checked.items():
        source, port = graph.inputs[name]
        by_source.setdefault(source, {})[port] = value
    return by_source
