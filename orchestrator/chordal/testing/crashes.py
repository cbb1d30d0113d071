"""Runs a step and its probe under the real rules, with a crash at each point."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count as count_from
from typing import Any, Literal

import msgspec

from chordal.authoring.builder import Workflow
from chordal.client.run import Run
from chordal.engine.documents import Documents, Prepared
from chordal.testing.virtual import VirtualFleet
from chordal.testing.virtual_slot import VirtualSlot
from chordal_shared.errors import Refused
from chordal_shared.model.lifecycle import ENDED
from chordal_shared.model.records import Operation
from chordal_shared.settings import Settings
from chordal_shared.steps.definition import Step
from chordal_shared.steps.registry import AnyStep, Registry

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

    @property
    def problems(self) -> dict[str, Problem]:
        """By point. Empty if the step passed."""
        return {finding.point: finding.problem for finding in self.findings if finding.problem}

    @property
    def held(self) -> list[str]:
        """The points at which a person would have had to settle the effect."""
        return [finding.point for finding in self.findings if finding.outcome == "held"]

    def __str__(self) -> str:
        return "\n".join([f"Crash test of step {self.step!r}:", *(f"  {found}" for found in self.findings)])


def crash_test(
    step: AnyStep,
    inputs: Mapping[str, Any] | None = None,
    *,
    count: Callable[[], int],
    reset: Callable[[], object] | None = None,
    effects: int = 1,
    calls: Iterable[AnyStep] = (),
    resources: Mapping[str, Mapping[str, Any]] | None = None,
    **node: Any,
) -> CrashReport:
    """Runs `step` once for each point, each time under a new key, and counts its effects.

    `count` gives the number of effects in the remote system so far, and one run should add `effects` to it.
    `reset` is called before each run. `calls` are your own steps that it reaches through `ctx.call`.
    `resources` maps each role to the options of `Workflow.resource`; other keywords go to `Workflow.task`.
    """
    if not isinstance(step, Step):
        raise Refused(f"{step!r} is not a step: decorate it with @step")
    if effects < 1:
        raise Refused(f"effects must be 1 or more, not {effects!r}")
    settings = Settings(url="redis://memory")
    prepared = Documents(settings).prepare(_workflow(step, inputs or {}, resources or {}, node))
    registry = Registry([step, *calls], allow=("*",))
    findings = []
    for point, crash in _points(effects).items():
        if reset is not None:
            reset()
        trial = _Trial(settings, prepared, registry, count)
        crash(trial)
        trial.carry_on()
        findings.append(trial.finding(point, effects))
    return CrashReport(step.name, findings)


def _workflow(
    step: AnyStep, inputs: Mapping[str, Any], resources: Mapping[str, Mapping[str, Any]], node: dict[str, Any]
) -> Workflow:
    flow = Workflow("crash-test")
    roles = {role: flow.resource(role, **{"type": "service", **given}) for role, given in resources.items()}
    flow.task(_NODE, step.name, inputs=inputs, resources=roles, **node)
    return flow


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
    """One run of the step, on a fleet of its own."""

    def __init__(
        self, settings: Settings, prepared: Prepared, registry: Registry, count: Callable[[], int]
    ) -> None:
        self._fleet, self._registry = VirtualFleet(settings), registry
        self._count, self._before = count, count()
        self._serial = count_from(1)
        self._run: Run = self._fleet.submit(prepared, f"crash-test-{secrets.token_hex(8)}")

    def die(self, *, claims: bool = True, performs: bool = True, after_effects: int = 0) -> None:
        """A slot takes the step, gets this far with it, and dies before it commits."""
        slot = self._take()
        if claims and slot.claim() and performs:
            slot.perform((lambda: self._effects() >= after_effects) if after_effects else None)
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
        status, effects = self._run.status(), self._effects()
        verdicts = tuple(event["verdict"] for event in self._run.trace() if event.get("event") == "verdict")
        details = [event["detail"] for event in self._run.trace() if "verdict" in event and "detail" in event]
        errors = dict.fromkeys([*(error["message"] for error in status.errors), *details])
        op = self._run.read(lambda view: view.get(_NODE, Operation))
        outputs = self._run.read(lambda view: view.values(op.outputs if op else None))
        problem = _problem(status.outcome, effects, expected, was_asked=bool(verdicts))
        if point == _NO_CRASH and status.outcome == "held":
            problem = problem or "failed"
        return Finding(point, effects, status.outcome, problem, verdicts, outputs, tuple(errors))

    def _effects(self) -> int:
        return self._count() - self._before

    def _take(self) -> VirtualSlot:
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
