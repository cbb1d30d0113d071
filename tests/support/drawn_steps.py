"""Steps and typed workflows whose graphs and timelines are worth looking at."""

import asyncio
import time
from pathlib import Path

from chordal import StepError, step, workflow

STEPS = Path(__file__)


@step
def nap(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


@step
async def doze(number: int) -> int:
    await asyncio.sleep(0.2)
    return number


@step
def look_up(name: str) -> str:
    return name


@step
def charge(account: str) -> str:
    if account.startswith("bo"):
        raise StepError("no such account", error_class="not_found")
    return account


@step
def finish(seconds: list[float], refuse: bool) -> int:
    if refuse:
        raise StepError("not today", error_class="invalid_input")
    return len(seconds)


@workflow
def bill(name: str) -> str:
    return charge(look_up(name))


@workflow
def bill_all(names: list[str]) -> list[str]:
    return bill.map(names, key=".", concurrency=1)


@workflow
def month_end(names: list[str]) -> list[str]:
    return bill_all(names)


@workflow
def naps(seconds: list[float], refuse: bool = False) -> int:
    return finish(nap.map(seconds), refuse)


@workflow
def dozes(numbers: list[int]) -> list[int]:
    return doze.map(numbers)
