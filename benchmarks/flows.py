"""The graphs of `workflows.py` as typed Python. Each call makes a new workflow, so building it is timed."""

from chordal import workflow
from steps import plus, summed


def chain(n: int):
    @workflow
    def chain() -> int:
        x = 0
        for _ in range(n):
            x = plus(x, 1)
        return x

    return chain


def fan_as_loop(n: int, *, idempotent: bool = True):
    @workflow
    def fan(items: list[int]) -> int:
        return summed(plus.map(items, concurrency=n + 1, x=plus(0, 1)))

    return fan


@workflow
def diamond(x: int) -> int:
    a = plus(x, 1)
    return summed([plus(a, 1), plus(a, 2)])
