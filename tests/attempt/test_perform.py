import asyncio
import contextlib
import fcntl
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import date, timedelta

import pytest
from pydantic import BaseModel, Field

from chordal_shared.errors import StepError
from chordal_shared.model.attempt import Contract
from chordal_shared.model.logs import LOG_LIMIT
from chordal_shared.steps.context import Context
from chordal_shared.steps.definition import step
from chordal_shared.steps.verdicts import Absent, Committed, Conflicting, Indeterminate
from support.performing import Bench, call_of, interrupting, outputs_of, perform


class Order(BaseModel):
    sku: str
    due: date


class Receipt(BaseModel):
    order: Order = Field(serialization_alias="the-order")
    scan: bytes


def returning(result):
    return step("work")(lambda: result)


def raising(error):
    @step("work")
    def work():
        raise error

    return work


def test_inputs_arrive_by_keyword_as_their_types():
    @step("work")
    def work(context: Context, due_date, from_, extra, limit=7, **rest):
        return {"seen": repr((context.node, due_date, from_, extra, limit, rest))}

    ports = {"due-date": "date", "from": "string", "raw.scan": "binary", "extra?": None, "limit?": None}
    report = perform(work, {"due-date": "2027-01-02", "from": "a", "raw.scan": "/w=="}, ports=ports)
    assert outputs_of(report) == {
        "seen": repr(("work", date(2027, 1, 2), "a", None, 7, {"raw.scan": b"\xff"}))
    }


def test_pydantic_models_go_in_and_come_out():
    @step("work")
    def work(orders: "list[Order]", other: "NotImported" = None):  # noqa: F821
        return Receipt(order=orders[0], scan=b"\xff")

    order = {"sku": "a", "due": "2027-01-02"}
    outputs = {"the-order": "json", "scan": "binary"}
    assert outputs_of(perform(work, {"orders": [order]}, outputs=outputs)) == {
        "the-order": order,
        "scan": "/w==",
    }
    report = perform(work, {"orders": [{"sku": "a", "due": "soon"}]})
    assert (report.ending, report.failure.error_class) == ("declined", "invalid_input")
    assert "input 'orders'[0]['due']: 'soon'" in report.failure.message


@pytest.mark.parametrize(
    ("function", "inputs", "words"),
    [
        (lambda amount=0: None, {"amout": 1}, "no parameter for input 'amout' (did you mean 'amount'?)"),
        (lambda amount: None, {}, "parameter 'amount' has no input"),
        (lambda amount, /: None, {"amount": 1}, "positional-only"),
        (lambda a_b: None, {"a-b": 1, "a.b": 2}, "both mean parameter 'a_b'"),
        (lambda ctx, **rest: None, {"ctx": 1}, "context parameter"),
    ],
)
def test_a_signature_that_does_not_fit_is_declined(function, inputs, words):
    report = perform(step("work")(function), inputs)
    assert (report.ending, report.failure.code) == ("declined", "CH-4004")
    assert words in report.failure.message


def test_a_mistyped_input_and_an_unknown_step_are_declined():
    report = perform(step("work")(lambda n: None), {"n": "3"}, ports={"n": "integer"})
    assert (report.ending, report.failure.message) == ("declined", "input 'n': '3' is not an integer")
    report = Bench(returning(None)).perform("wrok")
    assert (report.ending, report.failure.message) == (
        "declined",
        "no step is named 'wrok' (did you mean 'work'?)",
    )


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (5, "5 is not a mapping keyed by output port, such as {'total': ...}"),
        ({"total": "5"}, "output 'total': '5' is not a number"),
        ({"total": float("nan")}, "output 'total': nan"),
        ({"totl": 5}, "'totl' is not an output of the node (did you mean 'total'?)"),
        ({1: 5}, "1 cannot name an output port"),
    ],
)
def test_a_wrong_result_is_unusable(result, words):
    report = perform(returning(result), outputs={"total": "number"})
    assert (report.ending, report.outputs) == ("unusable", None)
    assert words in report.failure.message


def test_a_missing_output_is_left_out_and_a_node_without_ports_keeps_all():
    assert outputs_of(perform(returning(None), outputs={"total": "number"})) == {}
    assert outputs_of(perform(returning({"any": [1]}))) == {"any": [1]}


def test_a_step_error_declines_with_the_authors_terms():
    report = perform(raising(StepError("later", error_class="rate_limit", retry_after=timedelta(seconds=3))))
    failure = report.failure
    assert (report.ending, failure.message, failure.error_class, failure.retry_after) == (
        "declined",
        "later",
        "rate_limit",
        3,
    )


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(0),
        KeyboardInterrupt(),
        GeneratorExit(),
        asyncio.CancelledError(),
        Unprintable(),
        ValueError("\ud800" * 10**6),
        ExceptionGroup("some", [StepError("one")]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_any_other_exception_leaves_the_effect_unknown(error):
    report = perform(raising(error))
    assert (report.ending, report.failure.error_class) == ("raised", "internal")
    assert type(error).__name__ in report.failure.message
    assert len(f"{report.failure.message}{report.failure.traceback}".encode()) < 150_000


def test_the_traceback_is_the_users_own():
    @step("work")
    async def work():
        try:
            json.loads("{")
        except ValueError as error:
            raise RuntimeError("no luck") from error

    trace = perform(work).failure.traceback
    assert 'json.loads("{")' in trace and trace.endswith("RuntimeError: no luck")
    assert "chordal_workers" not in trace and "asyncio" not in trace


def test_a_forked_child_does_not_carry_on_as_the_worker():
    @step("work")
    def work():
        if (child := os.fork()) == 0:
            sys.exit(0)
        return {"status": os.waitpid(child, 0)[1]}

    assert outputs_of(perform(work)) == {"status": 0}


def test_prints_and_logs_are_kept_with_their_own_attempt(capsys):
    @step("work")
    def work(ctx, word):
        print(word)
        sys.stderr.buffer.write("é\n".encode())
        ctx.log.info("paid %d", 5)
        logging.getLogger("bank").warning("slow")

    bench = Bench(work)
    assert bench.perform(work, {"word": "one"}).log == "one\né\nINFO: paid 5\nWARNING bank: slow\n"
    assert "one" not in bench.perform(work, {"word": "two"}).log
    print("the worker")
    assert capsys.readouterr().out == "the worker\n"


def test_a_long_log_keeps_its_start_and_its_end():
    @step("work")
    def work():
        for line in range(50_000):
            print("line", line)

    log = perform(work).log
    assert log.startswith("line 0\n") and log.endswith("line 49999\n") and "characters left out" in log
    assert len(log) < LOG_LIMIT + 100


def test_async_steps_share_a_loop_but_leave_no_task_running():
    seen = []

    @step("work")
    async def work():
        seen.append((asyncio.get_running_loop(), asyncio.create_task(asyncio.sleep(600))))
        return {"count": len(seen)}

    bench = Bench(work)
    assert [outputs_of(bench.perform(work)) for _ in range(2)] == [{"count": 1}, {"count": 2}]
    assert seen[0][0] is seen[1][0] and all(task.cancelled() for _, task in seen)


def stop():
    signal.raise_signal(signal.SIGUSR1)


def blocked():
    stop()
    time.sleep(600)


def claims_to_have_done_nothing():
    try:
        blocked()
    except BaseException as error:
        raise StepError("nothing happened") from error


async def stopped_in_a_callback():
    while True:  # A slot, too, signals until the step has stopped.
        asyncio.get_running_loop().call_soon(stop)
        await asyncio.sleep(0.01)


async def stopped_in_a_child_task():
    async def child():
        while True:
            stop()
            time.sleep(0.01)

    await asyncio.gather(child(), asyncio.sleep(600), return_exceptions=True)


@pytest.mark.parametrize(
    "function", [blocked, claims_to_have_done_nothing, stopped_in_a_callback, stopped_in_a_child_task]
)
def test_an_interrupted_step_is_reported_so_and_the_next_one_runs(function):
    work, after = step("work")(function), step("after")(lambda: asyncio.sleep(0, {"fine": True}))
    bench = Bench(work, after)
    with interrupting(bench.runner):
        assert bench.perform(work).ending == "interrupted"
    assert not bench.runner.interruption.is_open
    assert outputs_of(bench.perform(after)) == {"fine": True}


def ask(answer, **options):
    work = step("work")(lambda amount, note: pytest.fail("a probe must not run its step"))
    work.probe()(lambda amount: answer())
    return perform(work, {"amount": 1, "note": ""}, probing=True, outputs={"id": "string"}, **options)


def test_a_probe_gives_each_verdict():
    committed = ask(lambda: Committed({"id": "r1"}))
    assert (committed.ending, outputs_of(committed)) == ("committed", {"id": "r1"})
    assert ask(Absent).ending == "absent"
    for verdict, ending in ((Conflicting("why"), "conflicting"), (Indeterminate("why"), "indeterminate")):
        report = ask(lambda verdict=verdict: verdict)
        assert (report.ending, report.facts) == (ending, {"detail": "why"})


@pytest.mark.parametrize("answer", [lambda: None, lambda: Absent, lambda: 1 / 0, raising(StepError("down"))])
def test_a_probe_that_fails_never_says_absent(answer):
    report = ask(answer)
    assert report.ending == "indeterminate" and report.facts["detail"]


def test_a_probe_with_bad_outputs_still_says_committed():
    report = ask(lambda: Committed({"id": 5}))
    assert (report.ending, report.outputs, report.failure.code) == ("committed", None, "CH-4003")


def test_a_probe_that_does_not_fit_stops_the_step_before_its_effect():
    work = step("work")(lambda amount: pytest.fail("it ran"))
    work.probe()(lambda amont: Absent())
    report = perform(work, {"amount": 1})
    assert report.ending == "declined" and report.failure.message.startswith("the probe of step 'work'")


def test_a_call_has_its_own_key_and_log_and_is_shielded_in_the_host():
    @step("inner")
    async def inner(ctx, n):
        print("inner")
        return {"key": ctx.idempotency_key, "n": n}

    @step("outer")
    def outer(ctx):
        result = ctx.call(inner, "first", {"n": 1}, {"unit": "kg"})
        print("outer")
        return {"own": result["key"] != ctx.idempotency_key, "open": bench.runner.interruption.is_open}

    bench = Bench(inner, outer)
    report = bench.perform(outer)
    assert (outputs_of(report), report.log) == ({"own": True, "open": True}, "outer\n")
    assert bench.subcalls == [("inner", "first", {"n": 1}, {"unit": "kg"}, False)]


def test_a_call_from_a_thread_leaves_the_step_interruptible_and_a_late_one_is_refused():
    inner, contexts = step("inner")(lambda: None), []

    @step("outer")
    def outer(ctx):
        contexts.append(ctx)
        thread = threading.Thread(target=ctx.call, args=(inner, "aside", {}))
        thread.start()
        thread.join()
        return {"open": bench.runner.interruption.is_open}

    bench = Bench(inner, outer)
    assert outputs_of(bench.perform(outer)) == {"open": True}
    with pytest.raises(StepError, match="has ended"):
        contexts[0].call(inner, "late", {})
    assert len(bench.subcalls) == 1


def test_an_unknown_call_makes_the_step_unknown():
    inner, outer = step("inner")(lambda: 1 / 0), step("outer")(lambda ctx: ctx.call(inner, "first", {}))
    report = Bench(inner, outer).perform(outer)
    assert (report.ending, report.failure.code) == ("raised", "CH-4009")


def test_a_step_cannot_change_the_plans_config():
    config = {"unit": "kg"}
    report = perform(step("work")(lambda ctx: ctx.config.pop("unit")), config=config)
    assert (report.ending, config) == ("raised", {"unit": "kg"})


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("options", [{}, {"close_fds": False}])
def test_a_child_of_a_non_idempotent_step_keeps_the_lock(tmp_path, idempotent, options):
    children = []
    work = step("work")(lambda: children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE, **options)))
    bench, call = Bench(work), call_of(work)
    call.contract = Contract(idempotent=idempotent)
    with open(tmp_path / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        bench.lock_fd = lock.fileno()
        assert bench.runner.perform(call, bench).ending == "returned"
    outcome = contextlib.nullcontext() if idempotent else pytest.raises(BlockingIOError)
    with children[0], open(tmp_path / "lock") as lock, outcome:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if idempotent else fcntl.LOCK_NB))
