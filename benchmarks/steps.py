"""The steps that the benchmarks' workflows are made of."""

import asyncio
import os
import time

from chordal import Absent, Context, StepError, step


@step("bench.add")
def add(x: int, y: int) -> dict[str, int]:
    return {"sum": x + y}


@step("bench.call")
async def call(x: int, y: int) -> dict[str, int]:
    await asyncio.sleep(0.1)
    return {"sum": x + y}


@step("bench.block", threaded=True)
def block(x: int, y: int) -> dict[str, int]:
    time.sleep(0.01)
    return {"sum": x + y}


@step("bench.pay", idempotent=False)
async def pay(x: int, y: int) -> dict[str, int]:
    await asyncio.sleep(0.01)
    return {"sum": x + y}


@pay.probe(settle=1)
async def find_payment() -> Absent:
    return Absent()


@step("bench.total")
def total(values: list[int] | None = None, **parts: int) -> dict[str, int]:
    return {"sum": sum(values or ()) + sum(parts.values())}


@step
def plus(x: int, y: int) -> int:
    return x + y


@step
def summed(values: list[int]) -> int:
    return sum(values)


@step("bench.work")
def work(ctx: Context) -> None:
    time.sleep(float(ctx.config["seconds"]) * float(os.environ.get("BENCH_SCALE", "1")))


@step("bench.nap")
def nap() -> None:
    time.sleep(0.1)


@step("bench.flaky")
def flaky(ctx: Context) -> None:
    if ctx.attempt == 1:
        raise StepError("not this time", error_class="transient")


@step("bench.nothing")
def nothing(**_: object) -> None:
    pass


@step("bench.refuse")
def refuse() -> None:
    raise StepError("no")


@step("bench.text")
def text(size: int) -> dict[str, str]:
    return {"text": os.urandom(size // 2).hex()}


@step("bench.uneven")
def uneven(index: int, every: int) -> None:
    if index % every == every // 2:
        time.sleep(1)
