"""Steps that overlap. Each notes what it does in the fleet's folder, where a file is also a gate."""

import asyncio
import contextlib
import contextvars
import json
import os
import signal
import time
from pathlib import Path

from chordal import Absent, Committed, StepError, step


def note(ctx, what):
    who = {"run": ctx.run_id, "operation": ctx.operation, "attempt": ctx.attempt, "pid": os.getpid()}
    with open("notes", "a") as notes:
        notes.write(json.dumps({"what": what, **who}) + "\n")


_open_gates = {}


async def gate(name):
    """All who wait at one gate share one look at its file."""
    if (opened := _open_gates.get(name)) is None:
        opened = _open_gates[name] = asyncio.Event()

        def look():
            opened.set() if Path(name).exists() else asyncio.get_running_loop().call_later(0.02, look)

        look()
    await opened.wait()


@step("wait")
async def wait(ctx, item=None):
    note(ctx, "start")
    print("printed by", ctx.operation)
    if item == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        await (asyncio.sleep(item) if isinstance(item, float) else gate(ctx.config["gate"]))
    except asyncio.CancelledError:
        note(ctx, "cancelled")
        raise


@step("wait in a thread", threaded=True)
def wait_in_a_thread(ctx, item=None):
    note(ctx, "start")
    while not Path(ctx.config["gate"]).exists():
        time.sleep(0.02)


@step("block")
def block(ctx, item=None):
    wait_in_a_thread(ctx)


@step("block the loop")
async def block_the_loop(ctx, item=None):
    wait_in_a_thread(ctx)


@step("pay blindly", idempotent=False)
async def pay_blindly(ctx, item=None):
    note(ctx, "start")
    await asyncio.sleep(0.01)
    note(ctx, "end")


@step("pay", idempotent=False)
async def pay(ctx, item=None):
    note(ctx, "pay")
    await gate(ctx.config["gate"])
    return {"paid": item}


@pay.probe(settle=0.1)
async def find(ctx, item=None):
    lines = map(json.loads, Path("notes").read_text().splitlines())
    is_paid = any((line["run"], line["operation"]) == (ctx.run_id, ctx.operation) for line in lines)
    return Committed({"paid": item}) if is_paid else Absent()


@step("double")
async def double(ctx, number):
    note(ctx, "double")
    await asyncio.sleep(0.05 - number / 100)
    return {"twice": 2 * number}


@step("agent")
async def agent(ctx, item=None):
    """Its first attempt fails after its calls, and its second asks in another order."""
    numbers = range(5) if ctx.attempt == 1 else range(4, -1, -1)
    doubled = await asyncio.gather(*(ctx.call(double, "double", {"number": n}) for n in numbers))
    assert doubled == [{"twice": 2 * n} for n in numbers]
    paid = await asyncio.gather(*(ctx.call(pay, f"pay-{n}", {"item": n}, ctx.config) for n in [*numbers, 0]))
    assert paid == [{"paid": n} for n in [*numbers, 0]]
    await asyncio.gather(*(ctx.call(pay_blindly, f"blind-{n}", {}) for n in numbers))
    if ctx.attempt == 1:
        raise ConnectionError("after all that")


@step("call without awaiting")
async def call_without_awaiting(ctx, item=None):
    ctx.call(pay_in_plain_code, "pay", {})


@step("pay in plain code", idempotent=False)
def pay_in_plain_code(ctx):
    note(ctx, "pay")


@step("call through another")
async def call_through_another(ctx, item=None):
    with contextlib.suppress(StepError):
        return await ctx.call(call_without_awaiting, "through", {})
    await ctx.call(pay_in_plain_code, "pay in its place", {})


@step("call with a probe", idempotent=False)
async def call_with_a_probe(ctx, item=None):
    note(ctx, "start")
    ctx.call(pay_in_plain_code, "pay", {})


@call_with_a_probe.probe(fences=True)
def find_it():
    return Committed({})


@step("pay in the main thread", idempotent=False)
def pay_in_the_main_thread(ctx, item=None):
    wait_in_a_thread(ctx)
    if ctx.config.get("then"):
        ctx.call(double, "double", {"number": 4})


@step("call once told", idempotent=False, dedup_window=60)
async def call_once_told(ctx, item=None):
    note(ctx, "start")
    await gate(ctx.config["gate"])
    ctx.call(pay_in_plain_code, "pay", {})


@step("call two")
async def call_two(ctx):
    first = asyncio.create_task(ctx.call(pay_slowly, "first", {"item": 0.3}))
    await asyncio.sleep(0.1)
    ctx.call(pay_in_plain_code, "second", {})
    await first


@step("call two from plain code")
def call_two_from_plain_code(ctx, item=None):
    ctx.call(call_two, "two", {})


@step("pay slowly", idempotent=False)
async def pay_slowly(ctx, item=None):
    await wait(ctx, item)


@step("give up a call")
async def give_up_a_call(ctx, item=None):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(ctx.call(pay_in_plain_code, "pay", {}), 0.1)


_tasks = []


@step("start tasks")
async def start_tasks(ctx, item=None):
    for context in (contextvars.Context(), None):
        _tasks.append(asyncio.create_task(gate(ctx.config["gate"]), context=context))


@step("await tasks")
async def await_tasks(ctx, item=None):
    for task in _tasks:
        await task
        note(ctx, "awaited")


@step(idempotent=False)
async def pay_one(ctx, seller: int) -> int:
    note(ctx, f"paid {seller}")
    await asyncio.sleep(0.1)
    return seller


@step("pay in tasks")
async def pay_in_tasks(ctx, item=None):
    """Its first attempt fails half-way, and in its second those who are not yet paid come first."""

    async def handle(seller):
        await asyncio.sleep(0.02 * (seller if ctx.attempt == 1 else 4 - seller))
        return await ctx.call(pay_one, seller)

    sellers = range(2 * ctx.attempt)
    assert await asyncio.gather(*map(handle, sellers)) == list(sellers)
    if ctx.attempt == 1:
        raise ConnectionError("half-way")


@step("pay impatiently")
async def pay_impatiently(ctx, item=None):
    paying = asyncio.create_task(ctx.call(pay_one, 7))
    while f'"paid 7", "run": "{ctx.run_id}"' not in Path("notes").read_text():
        await asyncio.sleep(0.005)
    paying.cancel()
    await asyncio.wait([paying])
    assert await ctx.call(pay_one, 7) == 7
