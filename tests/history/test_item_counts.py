import pytest

from chordal import StepError, approval, step, when, workflow
from chordal.cli.status_report import describe_items
from chordal.history.item_counts import count_items
from chordal.history.status import without_repeats
from chordal.testing import Ok, Silence
from chordal.testing.simulation import Simulation
from chordal_shared.model.attempt import Contract
from support.stage import Stage, end


@step
def work(number: int) -> int:
    return number


@workflow
def thrice(number: int) -> int:
    return work(work(work(number)))


@workflow
def batch(numbers: list[int]) -> None:
    thrice.try_map(numbers, concurrency=2)


@workflow
def outer(numbers: list[int]) -> None:
    batch(numbers)


def fails_at_three(number):
    if number == 3:
        raise StepError("no")
    return number


def counted(simulation):
    (counts,) = simulation.run.status().loops
    return counts


@pytest.mark.parametrize(("flow", "loop"), [(batch, "thrice-each"), (outer, "batch/thrice-each")])
def test_an_item_counts_once_however_many_steps_it_has(flow, loop):
    simulation = Simulation(flow, {work: fails_at_three}, {"numbers": list(range(10))})
    simulation.finish()
    assert (counted(simulation).loop, describe_items(counted(simulation))) == (loop, "9 of 10 done, 1 failed")


def test_time_left_follows_the_pace_and_a_cancelled_loop_says_what_was_done():
    simulation = Simulation(batch, {work: Ok(1, after=10)}, {"numbers": list(range(40))})
    simulation.advance(151)
    counts = counted(simulation)
    assert (counts.done, counts.left, counts.seconds_left) == (10, 30, pytest.approx(450, rel=0.05))
    assert simulation.run.read(count_items) == [counts]
    simulation.run.cancel()
    simulation.finish()
    assert describe_items(counted(simulation)) == "10 of 40 done, 2 cancelled, 28 not started"
    assert simulation.run.status().nodes["thrice"] == "CANCELLED"


def test_the_body_of_a_failed_loop_is_failed_though_earlier_items_were_done():
    @workflow
    def strict(numbers: list[int]) -> None:
        work.map(numbers, concurrency=1)

    simulation = Simulation(strict, {work: fails_at_three}, {"numbers": list(range(10))})
    assert simulation.finish().nodes["work"] == "FAILED"
    assert describe_items(counted(simulation)) == "3 of 10 done, 1 failed, 6 not started"


@pytest.mark.parametrize("failures", [5, 130])
def test_a_failed_item_is_one_error_however_many_steps_it_has(failures):
    simulation = Simulation(batch, {work: fails_at_three}, {"numbers": [1] + [3] * failures})
    simulation.finish()
    status = simulation.run.status()
    errors, more = without_repeats(status.errors, status.more_errors, status.repeated_errors)
    assert (len(errors) + more, {error["message"] for error in errors}) == (failures, {"no"})


def test_a_loop_that_waits_for_a_person_has_no_time_left():
    @workflow
    def checked(number: int) -> None:
        with when(work(number) > 1):
            approval("Go on?", number)

    @workflow
    def all_checked(numbers: list[int]) -> None:
        checked.map(numbers, concurrency=4)

    simulation = Simulation(
        all_checked, {work: lambda number: number, "approval": Silence()}, {"numbers": [0, 1, 2, 3]}
    )
    simulation.advance(60)
    assert describe_items(counted(simulation)) == "2 of 4 done, 2 under way"


def test_items_of_one_sequence_are_counted_one_by_one():
    @workflow
    def in_order(numbers: list[int]) -> None:
        work.try_map(numbers, ordered_by=".")

    simulation = Simulation(in_order, {work: fails_at_three}, {"numbers": [1, 1, 3, 3, 2, 1]})
    simulation.finish()
    assert describe_items(counted(simulation)) == "4 of 6 done, 2 failed"


def test_time_left_is_known_before_any_item_of_a_wide_loop_has_ended():
    @workflow
    def wide(numbers: list[int]) -> None:
        thrice.map(numbers)

    simulation = Simulation(wide, {work: Ok(1, after=10)}, {"numbers": list(range(30))})
    simulation.advance(10.5)
    counts = counted(simulation)
    assert (counts.done, counts.under_way, counts.seconds_left) == (0, 30, pytest.approx(20, rel=0.15))


def test_a_wide_loop_finishes_an_item_before_it_begins_the_next():
    @step
    def rest() -> None: ...

    @workflow
    def twice(number: int) -> None:
        rest()
        rest()

    @workflow
    def wide(numbers: list[int]) -> None:
        twice.map(numbers, concurrency=5)

    stage, items = Stage(Contract(), wide, {"numbers": list(range(5))}), []
    while slot := stage.claim():
        items.append(slot.running[0].ref.iteration)
        end(slot, "returned")
        stage.now += 1
    assert (stage.outcome, items[::2], len(items)) == ("succeeded", items[1::2], 10)
