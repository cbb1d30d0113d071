"""Many attempts at once in one runner, and calls that are awaited."""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from chordal_shared.errors import StepError
from chordal_shared.model.attempt import Contract
from chordal_shared.model.plan import Resource
from chordal_shared.settings import Settings
from chordal_shared.steps.context import Context
from chordal_shared.steps.definition import BadStep, step
from chordal_workers.attempt.wear import Wear
from support.performing import Bench, call_of, outputs_of
from support.servers import wait_until


def test_a_step_and_its_probe_know_where_they_run():
    async def waits():
        pass

    plain, threaded, awaited = step("a")(dict), step("b", threaded=True)(dict), step("c")(waits)
    for each in (plain, threaded, awaited):
        each.probe()(lambda: None)
    assert [each.runs_on() for each in (plain, threaded, awaited)] == ["main", "thread", "loop"]
    assert [each.runs_on(probing=True) for each in (plain, threaded, awaited)] == ["main", "thread", "thread"]
    with pytest.raises(BadStep, match="async"):
        step("d", threaded=True)(waits)


@pytest.mark.parametrize("kind", ["async", "threaded"])
def test_overlapping_attempts_keep_their_own_logs_and_credentials(kind, monkeypatch):
    count, pool = 300, ThreadPoolExecutor(2)
    in_threads, in_tasks = threading.Barrier(count), asyncio.Barrier(count)

    def speak(ctx, n):
        pool.submit(print, n, ctx.resource("bank").credential).result()
        return {"end": ctx.resource("bank").credential[-3:]}

    @step("threaded", threaded=True)
    def threaded(ctx, n):
        print(n)
        in_threads.wait(30)
        return speak(ctx, n)

    @step("async")
    async def awaited(ctx, n):
        print(n)
        await in_tasks.wait()
        return speak(ctx, n)

    bench, started = Bench(threaded, awaited), []
    for n in range(count):
        monkeypatch.setenv(f"KEY_{n}", f"a word for {n:03}")
        bank = Resource("bank", "service", credential_ref=f"KEY_{n}")
        started.append(bench.start(call_of(kind, {"n": n}, resources=[bank])))
    found = [(report.log, outputs_of(report)["end"]) for report in (each.result(30) for each in started)]
    assert found == [(f"{n}\n{n} ***\n", f"{n:03}") for n in range(count)]


def test_a_thread_that_is_left_behind_does_not_write_in_the_next_attempts_log(capsys):
    go = threading.Event()
    left = threading.Thread(target=lambda: go.wait() and print("late"))
    first, second = step("first")(lambda: left.start()), step("second")(lambda: go.set() or left.join())
    bench = Bench(first, second)
    assert (bench.perform(first).log, bench.perform(second).log) == ("", "")
    assert capsys.readouterr().out == "late\n"


def interrupted(bench, invocation, has_begun):
    report = bench.start(invocation)
    wait_until(has_begun, "the step to begin")
    wait_until(lambda: bench.runner.interrupt(invocation) or report.done(), "the step to stop")
    return report.result()


@pytest.mark.parametrize("name", ["sleeps", "spins", "blocks_the_loop", "is_stuck", "denies_it"])
def test_an_interruption_stops_one_attempt_and_no_other(name):
    begun, done = threading.Event(), threading.Event()

    async def sleeps():
        begun.set()
        await asyncio.sleep(600)

    async def denies_it():
        try:
            await sleeps()
        except BaseException:
            raise StepError("nothing happened") from None

    def spins():
        while begun.set() is None:
            time.sleep(0.001)

    async def blocks_the_loop():
        spins()

    def is_stuck():
        begun.set()
        done.wait()

    @step("other")
    async def other():
        await asyncio.create_task(asyncio.to_thread(done.wait))

    function = locals()[name]
    bench = Bench(other, step(name, threaded=not asyncio.iscoroutinefunction(function))(function))
    neighbour = bench.start(call_of(other))
    try:
        assert interrupted(bench, call_of(name), begun.is_set).ending == "interrupted"
    finally:
        done.set()
    assert neighbour.result(30).ending == "returned"


@pytest.mark.parametrize("contract", [Contract(probe=True, settle=1), Contract(idempotent=False)])
def test_a_thread_that_could_still_make_its_effect_is_never_given_up(contract):
    begun, ended = threading.Event(), []

    @step("pay", threaded=True)
    def pay():
        try:
            begun.set()
            time.sleep(0.8)
        finally:
            ended.append(True)

    invocation = call_of(pay)
    invocation.contract = contract
    report = interrupted(Bench(pay), invocation, begun.is_set)
    assert ended and report.ending == ("interrupted" if contract.idempotent else "returned")


def test_a_step_that_can_get_no_new_thread_waits_for_one(monkeypatch, caplog):
    begun, release = threading.Event(), threading.Event()

    @step("pay", threaded=True)
    def pay():
        begun.set()
        release.wait(30)

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    first = (bench := Bench(pay)).start(call_of(pay))
    assert begun.wait(30)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    second = bench.start(call_of(pay))
    wait_until(lambda: "must wait for another's thread" in caplog.text)
    release.set()
    assert [each.result(30).ending for each in (first, second)] == ["returned"] * 2


def test_a_slot_outlasts_the_threads_of_one_cancelled_run_but_not_many_more():
    wear = Wear(Settings(async_slots=100))
    for count in range(1, 134):
        wear.note_stuck(Future())
        assert bool(wear.reason()) == (count > 132)


def test_calls_can_be_awaited_several_at_once():
    together = threading.Barrier(3)
    plain = step("plain")(lambda n: {"n": n, "place": together.wait(30)})

    @step
    async def double(n: int) -> int:
        await asyncio.to_thread(together.wait, 30)
        return 2 * n

    def ask(ctx, n):
        return ctx.call(plain, f"ask-{n}", {"n": n})

    @step("outer")
    async def outer(ctx):
        first = ctx.call(double, 1)
        found = await asyncio.gather(first, *(ctx.call(double, n) for n in (2, 3)))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ask(ctx, n)) for n in range(3)]
        return {"found": found + [task.result()["n"] for task in tasks]}

    bench = Bench(plain, double, outer)
    assert outputs_of(bench.start(call_of(outer)).result(30)) == {"found": [2, 4, 6, 0, 1, 2]}
    assert [name for _, name, *_ in bench.subcalls[:3]] == ["double", "double-2", "double-3"]


def test_a_call_that_is_not_awaited_is_made_all_the_same_and_in_order():
    made = []

    @step("note")
    def note(word):
        if word == "bad":
            raise StepError("no")
        made.append(word)
        return {"word": word}

    @step("outer")
    async def outer(ctx, word):
        await asyncio.sleep(0)
        ctx.call(note, "a", {"word": "at once"})
        made.append("then")
        _unread, read = ctx.call(note, "b", {"word": word}), ctx.call(note, "c", {"word": "read"})
        made.append(read["word"].upper())
        _last = ctx.call(note, "d", {"word": "last"})

    bench = Bench(note, outer)
    for _ in range(20):  # Python specialises code that has run a few times.
        made.clear()
        assert bench.perform(outer, {"word": "unread"}).ending == "returned"
        assert made == ["at once", "then", "unread", "read", "READ", "last"]
    made.clear()
    assert bench.perform(outer, {"word": "bad"}).ending == "declined" and made == ["at once", "then"]


def test_async_steps_that_call_each_other_without_awaiting_do_not_wait_for_the_loop_that_they_block():
    @step("inner")
    async def inner():
        return {"depth": 2}

    @step("middle")
    async def middle(ctx):
        return ctx.call(inner, "inner", {})

    @step("outer")
    async def outer(ctx):
        return ctx.call(middle, "middle", {})

    assert outputs_of(Bench(inner, middle, outer).start(call_of(outer)).result(10)) == {"depth": 2}


def test_an_attempt_ends_only_after_its_calls():
    ended = []

    @step("slow")
    async def slow():
        try:
            await asyncio.sleep(600)
        finally:
            ended.append(True)

    @step("outer")
    async def outer(ctx):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.call(slow, "slow", {}), 0.05)

    assert Bench(slow, outer).perform(outer).ending == "returned" and ended


def test_a_call_can_be_awaited_outside_a_worker():
    @step("inner")
    async def inner(n):
        return {"n": n}

    async def outer(ctx):
        return await ctx.call(inner, "a", {"n": 1})

    assert asyncio.run(outer(Context())) == Context().call(inner, "a", {"n": 1}) == {"n": 1}


@pytest.mark.parametrize(
    ("settings", "sizes", "lasts"),
    [
        ({}, [200, 300, 400, 500, 600, 700, 800, 900], 6),
        ({}, [4000, 4100, 5000, 7900, 8100], 4),
        ({"max_memory_per_child": "250M"}, [200, 300], 1),
        ({"max_memory_per_child": 256_000}, [200, 300], 1),
        ({"max_memory_per_child": "0"}, [200, 9000], 2),
        ({"max_tasks_per_child": 3}, [200] * 5, 2),
    ],
)
def test_a_slot_wears_out_at_its_bound_but_not_for_loading_a_model(settings, sizes, lasts, monkeypatch):
    usage = type("Usage", (), {"rss": 100 << 20})
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: usage)
    wear, sound = Wear(Settings(**settings)), 0
    for second, megabytes in enumerate(sizes, 1):
        usage.rss = megabytes << 20
        wear.note_attempt("step", second)
        sound += not wear.reason()
    assert sound == lasts
