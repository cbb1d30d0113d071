"""Steps that write down when and where they ran, in the worker's folder."""

import json
import os
import time
from pathlib import Path

from chordal import Context, StepError, step


def _record(ctx, started):
    line = {"run": ctx.run_id, "operation": ctx.operation, "start": started, "end": time.time()}
    with open("calls.jsonl", "a") as calls:
        calls.write(json.dumps({**line, "worker": os.getppid(), "key": ctx.idempotency_key}) + "\n")


def _work(ctx: Context, x=0):
    started = time.time()
    time.sleep(float(ctx.config.get("seconds", 0)) * float(os.environ.get("SCALE", 1)))
    while (gate := ctx.config.get("gate")) and not Path(gate).exists():
        time.sleep(0.01)
    _record(ctx, started)
    return {"y": x + 1}


def _sleep(ctx: Context):
    _work(ctx)


slow = step("slow")(_work)
quick = step("quick")(_work)
work = step("bench.work")(_sleep)


@step("usually_quick")
def usually_quick(ctx: Context, x):
    started = time.time()
    while x < 0 and not Path(f"{ctx.run_id}.gate").exists():
        time.sleep(0.01)
    _record(ctx, started)
    return {"y": x}


@step("add")
def add(x, y=1):
    return {"y": x + y}


@step("gather")
def gather(ctx: Context, values=(), **parts):
    _record(ctx, time.time())
    return {"y": sum(values) + sum(parts.values())}


@step("picky")
def picky(ctx: Context, x):
    _record(ctx, time.time())
    if x < 0 or (x % 2 and ctx.attempt == 1):
        raise StepError(f"not {x}")
    return {"y": x}


@step("refuse")
def refuse():
    raise StepError("no")


@step("lose_the_result")
def lose_the_result():
    """Leaves Celery's main process counting this task for ever, as a fault in its pool can."""
    from billiard import pool, queues

    send = queues._SimpleQueue.send_payload

    def drop_one_result(self, payload):
        if queues.ForkingPickler.loads(payload)[0] == pool.READY:
            queues._SimpleQueue.send_payload = send
        else:
            send(self, payload)

    queues._SimpleQueue.send_payload = drop_one_result
