"""What slots with many claims write, and how they find a step that kills its process, on a virtual fleet."""

from itertools import count

import pytest

from chordal import Workflow
from chordal.engine.executor import Executor, RunningAttempt, State
from chordal.rules.attempts.claims import StepTerms
from chordal.testing.virtual import VirtualFleet
from chordal_shared.model.attempt import Contract, Report
from chordal_shared.model.requests import Traits
from chordal_shared.settings import Settings

RETURNED = Report("returned")


class Fleet(VirtualFleet):
    """The step `wait` overlaps and is slow. Any other is plain and quick."""

    def __init__(self):
        super().__init__(Settings(url="redis://virtual", async_slots=64))
        self._slots, self.round_trips = count(), 0
        self.executor = self.new_slot()

    def engine(self, actor):
        engine = super().engine(actor)
        engine.durations.seconds = lambda node: 1.0 if node.impl == "wait" else 1e-4
        engine.traits.of = lambda node: Traits(overlaps=node.impl == "wait")
        apply_many = engine.ledger.apply_many

        def counted(writes):
            self.round_trips += 1
            return apply_many(writes)

        engine.ledger.apply_many = counted
        return engine

    def new_slot(self):
        return Executor(self.engine(f"host:{next(self._slots)}"), self, lambda: self.now, ("default",))

    def terms(self, node):
        return StepTerms(Contract(), None, node.impl == "wait")

    def target(self, call):
        return None

    def start(self, flow, runs=1):
        prepared = self.client.documents.prepare(flow)
        return [self.submit(prepared, f"run-{number}") for number in range(runs)]

    def play(self, killers=()):
        """Runs everything on one slot after another. Returns the operations of each wave that it ran."""
        waves = []
        while self.messages or self.executor.is_busy:
            executor, self.now = self.executor, self.now + 0.03
            if not (wave := self._next_wave(executor)):
                continue
            waves.append([step.claim.ref.id for step in wave])
            if set(killers) & set(waves[-1]):
                self.bury(executor.engine.actor)
                self.executor = self.new_slot()
                continue
            for step in wave:
                executor.attempt_ended(step, RETURNED)
        return waves

    def _next_wave(self, executor):
        if executor.state is State.IDLE and self.messages:
            executor.message_received(self.messages.popleft())
        if executor.state is State.WAITING:
            executor.wait(0)
        elif executor.state is not State.IDLE and isinstance(step := executor.advance(), RunningAttempt):
            self.now -= 0.03
            return [step]
        while executor.carry_on():
            pass
        launched, executor.launched = executor.launched, []
        return launched


def many(count):
    flow = Workflow("many")
    body = flow.task("step", "wait")
    options = {"max_iterations": count, "max_concurrency": count, "on_item_failure": "continue"}
    flow.for_each("each", list(range(count)), body, **options)
    return flow


def test_the_quick_steps_of_many_runs_advance_in_the_same_round_trips():
    flow = Workflow("small")
    flow.task("c", "c", after=[flow.task("b", "b", after=[flow.task("a", "a")])])
    runs = (fleet := Fleet()).start(flow, 100)
    fleet.round_trips = 0
    assert len(fleet.play()) == 300 and fleet.round_trips < 60
    assert {run.summary().outcome for run in runs} == {"succeeded"}


def test_a_plain_step_that_kills_the_batch_of_many_runs_is_the_only_one_to_fail():
    innocent, guilty = Workflow("small"), Workflow("small")
    innocent.task("a", "a")
    guilty.task("killer", "a")
    runs = (fleet := Fleet()).start(innocent, 3)
    runs.append(fleet.submit(fleet.client.documents.prepare(guilty), "guilty"))
    runs += [fleet.submit(fleet.client.documents.prepare(innocent), f"later-{n}") for n in range(16)]
    fleet.play(killers=["killer"])
    assert [run.id for run in runs if run.summary().outcome != "succeeded"] == ["guilty"]


def test_a_quick_step_that_kills_its_process_alone_starts_as_often_as_it_may_lose_one():
    flow = Workflow("small")
    flow.task("killer", "a")
    (run,) = (fleet := Fleet()).start(flow)
    assert fleet.play(killers=["killer"]) == [["killer"]] * 3
    assert [error["code"] for error in run.status().errors] == ["CH-4102"]


@pytest.mark.parametrize("killers", [[0], [41], [7, 8, 63]])
def test_steps_that_kill_their_process_are_found_by_halves_and_no_other_fails(killers):
    (run,) = (fleet := Fleet()).start(many(64))
    names = [f"each[{index}]/step" for index in killers]
    waves = fleet.play(names)
    assert sorted((error["operation"], error["code"]) for error in run.status().errors) == sorted(
        (name, "CH-4102") for name in names
    )
    assert run.summary().outcome == "succeeded"
    assert sum(len(wave) == 1 and wave[0] not in names for wave in waves) <= 8 * len(killers)
