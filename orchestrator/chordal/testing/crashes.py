"""Runs a step or a whole workflow, with their probes, under the real rules, with a crash at each point."""

import functools
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count as count_from
from typing import Any, Literal

import msgspec

from chordal.authoring.builder import Workflow
from chordal.authoring.typed.compiled import Compiled
from chordal.authoring.typed.flows import Flow
from chordal.authoring.typed.ports import input_port
from chordal.authoring.typed.stand_ins import constant
from chordal.client.client import Client
from chordal.client.run import Run
from chordal.engine.documents import Documents, Prepared
from chordal.engine.input_files import holds_files
from chordal.testing.replacements import call_in_place
from chordal.testing.virtual import VirtualFleet
from chordal.testing.virtual_slot import VirtualSlot
from chordal_shared.errors import Refused
from chordal_shared.files.scratch import scratch_folder
from chordal_shared.model.lifecycle import ENDED
from chordal_shared.model.plan import APPROVED
from chordal_shared.model.records import Operation
from chordal_shared.settings import Settings
from chordal_shared.steps.context import Context
from chordal_shared.steps.definition import Step
from chordal_shared.steps.registry import AnyStep, Registry
from chordal_shared.values import RETURN

_NODE = "step"
_NO_CRASH = "no crash"
_MOST_ROUNDS = 300
_ROUNDS_BEFORE_HURRYING = 150
_ROUNDS_BEFORE_WAKING = 12

Problem = Literal["repeated", "lost", "unreported", "failed", "unsettled"]
_MEANINGS = {
    "repeated": "the effect was repeated",
    "lost": "the effect was lost: the step counts as a success without it",
    "unreported": "the effect happened, and the step counts as a failure",
    "failed": "the step failed",
    "unsettled": "the probe never settled the effect",
}


class Finding(msgspec.Struct, frozen=True):
    """What came of a crash at one point. `effects` is how many there were, and `outcome` is the run's."""

    point: str
    effects: int
    outcome: str
    problem: Problem | None
    verdicts: tuple[str, ...]
    outputs: dict[str, Any]
    errors: tuple[str, ...]

    def __str__(self) -> str:
        said = f"; the probe said {', '.join(dict.fromkeys(self.verdicts))}" if self.verdicts else ""
        facts = f"{self.effects} effect{'s' * (self.effects != 1)}, {self.outcome}{said}"
        if self.problem is None:
            return f"ok    {self.point}: {facts}"
        details = "".join(f"\n        {error}" for error in self.errors)
        return f"FAIL  {self.point}: {_MEANINGS[self.problem]} ({facts}){details}"


class CrashReport(msgspec.Struct, frozen=True):
    step: str
    findings: list[Finding]
    kind: str = "step"

    @property
    def problems(self) -> dict[str, Problem]:
        """By point. Empty if the step passed."""
        return {finding.point: finding.problem for finding in self.findings if finding.problem}

    @property
    def held(self) -> list[str]:
        """The points at which a person would have had to settle the effect."""
        return [finding.point for finding in self.findings if finding.outcome == "held"]

    def __str__(self) -> str:
        return "\n".join(
            [f"Crash test of {self.kind} {self.step!r}:", *(f"  {found}" for found in self.findings)]
        )


def crash_test(
    step: AnyStep | Flow[..., Any],
    inputs: Mapping[str, Any] | None = None,
    *,
    count: Callable[[], int],
    reset: Callable[[], object] | None = None,
    effects: int | None = None,
    calls: Iterable[AnyStep] = (),
    replace: Mapping[AnyStep | str, Callable[..., Any]] | None = None,
    events: Mapping[str, Mapping[str, Any]] | None = None,
    resources: Mapping[str, Mapping[str, Any]] | None = None,
    **node: Any,
) -> CrashReport:
    """Runs a step or a typed workflow once for each point, each time under new keys, and counts its effects.

    `count` gives the number of effects in the remote system so far, and one run should add `effects` to it.
    `reset` is called before each run. `calls` are your own steps that it reaches through `ctx.call`.
    `replace` gives functions to call in place of steps. A workflow's approvals are granted, and it is sent
    `events`. For a step, `resources` maps each role to the options of `Workflow.resource`, and other keywords
    go to `Workflow.task`.
    """
    if not isinstance(step, Step | Flow):
        raise Refused(f"{step!r} is not a step: decorate it with @step, or with @workflow")
    if effects is not None and effects < 1:
        raise Refused(f"effects must be 1 or more, not {effects!r}")
    if isinstance(step, Flow) and (node or resources):
        raise Refused(
            f"a workflow's nodes have their own options, so it takes no {min(node, default='resources')}"
        )
    settings, given = Settings(url="redis://memory"), inputs or {}
    if isinstance(step, Flow):
        prepared, steps = Documents(settings).prepare(step), [*_steps_of(step.compile()), *calls]
    else:
        flow, given = _workflow(step, given, resources or {}, node)
        prepared, steps = Documents(settings).prepare(flow), [step, *calls]
    registry = Registry(_with_replacements(steps, replace or {}), allow=("*",))

    def new_trial() -> _Trial:
        if reset is not None:
            reset()
        own = msgspec.structs.replace(settings, store=os.path.join(stores, secrets.token_hex(8)))
        return _Trial(own, prepared, registry, count, given, events or {})

    findings = []
    with scratch_folder() as stores:
        if isinstance(step, Flow):
            return CrashReport(step.id, list(_crash_workflow(new_trial, effects)), "workflow")
        for point, crash in _points(effects or 1).items():
            crash(trial := new_trial())
            trial.carry_on()
            findings.append(trial.finding(point, effects or 1))
    return CrashReport(step.name, findings)


def _crash_workflow(new_trial: Callable[[], "_Trial"], effects: int | None) -> Iterator[Finding]:
    """A run with no crash shows the attempts that there are, and the effects that each makes."""
    (whole := new_trial()).reach(None)
    yield (first := whole.finding(_NO_CRASH, expected := effects or whole.effects()))
    for number, (operation, made) in enumerate(whole.attempts):
        for point, crash in list(_points(made).items())[2:]:
            (trial := new_trial()).reach(number)
            crash(trial)
            trial.reach(None)
            finding = trial.finding(f"attempt {number + 1}, {operation}: {point}", expected)
            is_as_first = (finding.outcome, finding.effects) == (first.outcome, first.effects)
            yield msgspec.structs.replace(finding, problem=None) if is_as_first else finding


def _steps_of(types: Compiled) -> Iterator[AnyStep]:
    yield from (callee for callee in types.callees.values() if isinstance(callee, Step))
    for child in dict.fromkeys(types.children.values()):
        yield from _steps_of(child)


def _with_replacements(steps: list[AnyStep], functions: Mapping[Any, Callable[..., Any]]) -> list[AnyStep]:
    found = {step.name: step for step in (*steps, *functions) if isinstance(step, Step)}
    for target, function in functions.items():
        named = [step for step in found.values() if target in (step.name, step.__name__) or target is step]
        if not named:
            raise Refused(f"there is no step {target!r} to replace")
        found |= {step.name: _replaced(step, function) for step in named}
    return list(found.values())


def _replaced(step: AnyStep, function: Callable[..., Any]) -> AnyStep:
    """The step with another body. It keeps its types, its promises and its probe."""

    @functools.wraps(step.function)
    def body(**arguments: Any) -> Any:
        return call_in_place(function, arguments.pop(step.interface.context or "", Context()), arguments)

    made = Step[..., Any](body, step.name, step.contract_for({}), None)
    made.is_named, made.probe_function = step.is_named, step.probe_function
    return made


def _workflow(
    step: AnyStep, inputs: Mapping[str, Any], resources: Mapping[str, Mapping[str, Any]], node: dict[str, Any]
) -> tuple[Workflow, dict[str, Any]]:
    """A workflow of the one step, and its inputs: those of the step's that hold files."""
    flow = Workflow("crash-test")
    roles = {role: flow.resource(role, **{"type": "service", **given}) for role, given in resources.items()}
    files = {name: value for name, value in inputs.items() if holds_files(value)}
    inputs = {name: value for name, value in inputs.items() if name not in files}
    if not step.is_named:
        files = {name: step.interface.codec(name).dump(value, name) for name, value in files.items()}
        codecs = {name: step.interface.codec(name) for name in inputs}
        inputs = {
            name: input_port(constant(inputs[name], each, f"input {name!r}"), each)
            for name, each in codecs.items()
        }
        node = {"outputs": [] if step.interface.returns_nothing else [RETURN], **node}
    if files:
        source = flow.source("files", outputs=list(files))
        inputs |= {name: source[name] for name in files}
    flow.task(_NODE, step.name, inputs=inputs, resources=roles, **node)
    return flow, files


def _points(effects: int) -> dict[str, Callable[["_Trial"], None]]:
    after_each = {
        "after the call" if effects == 1 else f"after call {made}": partial(_Trial.die, after_effects=made)
        for made in range(1, effects + 1)
    }
    return {
        _NO_CRASH: lambda _: None,
        "before the intent is recorded": partial(_Trial.die, claims=False),
        "before the call": partial(_Trial.die, performs=False),
        **after_each,
        "before the commit": _Trial.die,
        "frozen before the call": _Trial.freeze_before_call,
    }


class _Trial:
    """One run, on a fleet of its own."""

    def __init__(
        self,
        settings: Settings,
        prepared: Prepared,
        registry: Registry,
        count: Callable[[], int],
        inputs: Mapping[str, Any],
        events: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self._fleet, self._registry = VirtualFleet(settings), registry
        self._count, self._before = count, count()
        self._serial, self._waits = count_from(1), 0
        self._run: Run = self._fleet.submit(prepared, f"crash-test-{secrets.token_hex(8)}", inputs)
        self._stopped: VirtualSlot | None = None
        self.attempts: list[tuple[str, int]] = []
        """The operation of each attempt that `reach` has made, and how many effects it had."""
        for event, outputs in events.items():
            self._run.signal(event, outputs)

    def reach(self, number: int | None) -> None:
        """Goes on until the attempt of this number, counted from 0, has been claimed, or else to the end."""
        while True:
            while self._fleet.messages:
                slot = self._take()
                while slot.claim():
                    if len(self.attempts) == number:
                        self._stopped = slot
                        return
                    operation, before = slot.operation or "", self.effects()
                    slot.perform()
                    self.attempts.append((operation, self.effects() - before))
            if not self._approve() and not self._wait():
                return

    def _approve(self) -> bool:
        """Grants the approvals that are open, each as the first person who may."""
        questions = [
            each for each in self._fleet.client.inbox() if APPROVED in (port.name for port in each.outputs)
        ]
        for question in questions:
            person = Client(settings=self._fleet.settings, by=next(iter(question.approvers), "approver"))
            person.engine = self._fleet.client.engine
            person.run(self._run.id).decide(question.operation, {"approved": True})
        return bool(questions)

    def _wait(self) -> bool:
        self._waits += 1
        if self._waits > _ROUNDS_BEFORE_HURRYING:
            self._fleet.now += 1.1 ** (
                self._waits - _ROUNDS_BEFORE_HURRYING
            )  # A long `settle` must pass too.
        goes_on = self._waits < _MOST_ROUNDS and self._run.summary().outcome not in ENDED
        return goes_on and self._fleet.skip_to_next_timer()

    def die(self, *, claims: bool = True, performs: bool = True, after_effects: int = 0) -> None:
        """A slot takes the step, gets this far with it, and dies before it commits."""
        slot = self._take()
        if claims and slot.claim() and performs:
            due = self.effects() + after_effects
            slot.perform((lambda: self.effects() >= due) if after_effects else None)
        self._fleet.bury(slot.name)

    def freeze_before_call(self) -> None:
        """The slot is given up, the others do what they can, and then it wakes and makes its call."""
        claimed = (slot := self._take()).claim()
        self._fleet.outwait_leases()
        self.carry_on(_ROUNDS_BEFORE_WAKING)
        if claimed:
            slot.perform()
            slot.work()

    def carry_on(self, rounds: int = _MOST_ROUNDS) -> None:
        for done in range(rounds):
            if done > _ROUNDS_BEFORE_HURRYING:
                self._fleet.now += 1.1 ** (done - _ROUNDS_BEFORE_HURRYING)  # A long `settle` must pass too.
            if self._fleet.messages:
                self._take().work()
            elif self._run.summary().outcome in ENDED or not self._fleet.skip_to_next_timer():
                return

    def finding(self, point: str, expected: int) -> Finding:
        status, effects = self._run.status(), self.effects()
        verdicts = tuple(event["verdict"] for event in self._run.trace() if event.get("event") == "verdict")
        details = [event["detail"] for event in self._run.trace() if "verdict" in event and "detail" in event]
        errors = dict.fromkeys([*(error["message"] for error in status.errors), *details])
        op = self._run.read(lambda view: view.get(_NODE, Operation))
        outputs = self._run.read(lambda view: view.values(op.outputs if op else None)) or status.outputs
        problem = _problem(status.outcome, effects, expected, was_asked=bool(verdicts))
        if point == _NO_CRASH and status.outcome == "held":
            problem = problem or "failed"
        return Finding(point, effects, status.outcome, problem, verdicts, outputs, tuple(errors))

    def effects(self) -> int:
        return self._count() - self._before

    def _take(self) -> VirtualSlot:
        if (slot := self._stopped) is not None:
            self._stopped = None
            return slot
        slot = VirtualSlot(self._fleet.engine(f"test:{next(self._serial)}"), self._registry)
        slot.executor.message_received(self._fleet.messages.popleft())
        return slot


def _problem(outcome: str, effects: int, expected: int, *, was_asked: bool) -> Problem | None:
    if effects > expected:
        return "repeated"
    if outcome == "succeeded":
        return "lost" if effects < expected else None
    if outcome in ENDED:
        return "unreported" if effects else "failed"
    return "unsettled" if was_asked else None
