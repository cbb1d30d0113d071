"""Steps that note in the worker's folder what they really did, and the workflows made of them."""

import asyncio
import time
from pathlib import Path

from chordal import Context, StepError, step, workflow


def note(ctx, what):
    with open("done.jsonl", "a") as file:
        file.write(f'["{ctx.run_id}", "{what}"]\n')


def is_open(ctx):
    return Path(f"open-{ctx.run_id}").exists()


@step
def check(ctx: Context, number: int, bad: list[int]) -> int:
    note(ctx, "failed" if number in bad else "succeeded")
    if number in bad:
        raise StepError(f"{number} is no good")
    return number


@step
def gate(ctx: Context, number: int, free: int) -> int:
    """Lets the first `free` of its run's steps pass. The others wait until it is opened."""
    with open(f"arrivals-{ctx.run_id}", "ab", buffering=0) as arrivals:
        arrivals.write(b".")
        must_wait = arrivals.tell() > free
    if must_wait:
        note(ctx, "waits")
    while must_wait and not is_open(ctx):
        time.sleep(0.02)
    note(ctx, "succeeded")
    return number


@step(idempotent=False)
def pay(ctx: Context, number: int, free: int) -> int:
    return gate(ctx, number, free)


@step
async def listen(ctx: Context) -> None:
    note(ctx, "waits")
    while not is_open(ctx):
        await asyncio.sleep(0.2)


@step
async def converse(ctx: Context, number: int) -> int:
    await ctx.call(listen)
    note(ctx, "succeeded")
    return number


@workflow
def item(number: int, bad: list[int], free: int) -> int:
    return gate(check(check(number, []), bad), free)


@workflow
def items(numbers: list[int], bad: list[int], free: int) -> None:
    item.try_map(numbers, bad=bad, free=free)


@workflow
def gates(numbers: list[int], free: int) -> None:
    gate.map(numbers, free=free)


@workflow
def unserved(numbers: list[int]) -> None:
    gate.options(queue="unserved").map(numbers, free=0)


@workflow
def payments(numbers: list[int], free: int) -> None:
    pay.map(numbers, free=free, concurrency=1)


@workflow
def conversations(numbers: list[int]) -> None:
    converse.map(numbers)
