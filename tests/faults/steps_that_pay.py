"""Steps that pay through support/bank.py.

The config's `before` and `after` say what goes wrong round the call: in the first attempt, or `always`.
"""

import asyncio
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time

from chordal import Absent, Committed, Conflicting, Indeterminate, StepError, step

SETTLE = float(os.environ["BANK_SETTLE"])
PATIENCE = 2.0
CHILD = """
import json, socket, sys, time
for request in json.loads(sys.argv[2]):
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as bank:
        bank.sendall(json.dumps({**request, "sent": time.monotonic()}).encode() + b"\\n")
        bank.recv(1000)
"""


def request_for(ctx, what, **more):
    who = {"run": ctx.run_id, "operation": ctx.operation, "attempt": ctx.attempt, "pid": os.getpid()}
    terms = {"key": ctx.idempotency_key, "fence": ctx.fence, "deduplicate": False}
    return {"what": what, **who, **terms, "patient": "impatient" not in ctx.config, **more}


def ask(ctx, what, **more):
    with socket.create_connection(("127.0.0.1", int(os.environ["BANK_PORT"]))) as bank:
        bank.sendall(json.dumps(request_for(ctx, what, sent=time.monotonic(), **more)).encode() + b"\n")
        answer = bank.makefile().read()
    if not answer:
        raise ConnectionError("the bank hung up")
    return json.loads(answer)


def go_wrong(ctx, when):
    fault = ctx.config.get(when) if ctx.attempt == 1 or "always" in ctx.config else None
    if fault == "gate":
        ask(ctx, "gate", clock=time.time())
    elif fault == "gate with the GIL":
        with socket.create_connection(("127.0.0.1", int(os.environ["BANK_PORT"]))) as bank:
            bank.sendall(json.dumps(request_for(ctx, "gate")).encode() + b"\n")
            ctypes.PyDLL(None).read(bank.fileno(), ctypes.create_string_buffer(8), 8)
    elif fault == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "raise":
        raise ConnectionError("no answer")
    elif fault == "decline":
        raise StepError("no")


def pay(ctx, **terms):
    ask(ctx, "start")
    go_wrong(ctx, "before")
    answer = ask(ctx, "pay", **terms)
    go_wrong(ctx, "after")
    if "refused" in answer:
        raise StepError(answer["refused"])
    results = {"too large": "x" * 2_000_000, "not storable": object()}
    return {"receipt": results.get(ctx.config.get("result"), answer["receipt"])}


def find(ctx, bar=False):
    if "gated_probe" in ctx.config:
        ask(ctx, "gate")
    answer = ask(ctx, "find", bar=bar)
    if answer["verdict"] == "committed":
        return Committed({"receipt": answer["receipt"]})
    if answer["verdict"] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    verdicts = {
        "absent": Absent(),
        "conflicting": Conflicting("other"),
        "indeterminate": Indeterminate("busy"),
    }
    return verdicts[answer["verdict"]]


def pay_in_a_child(ctx):
    requests = [request_for(ctx, "gate"), request_for(ctx, "pay")]
    subprocess.run([sys.executable, "-c", CHILD, os.environ["BANK_PORT"], json.dumps(requests)], check=True)
    return {"receipt": "by a child"}


def paying(name, probe=None, function=pay, idempotent=False, **options):
    deduplicate = {"deduplicate": True} if "dedup_window" in options else {}
    made = step(name, idempotent=idempotent, **options)(lambda ctx: function(ctx, **deduplicate))
    if probe is not None:
        made.probe(**{"patience": PATIENCE, **probe})(lambda ctx: find(ctx, bar="fences" in probe))
    return made


settled = paying("settled", {"settle": SETTLE})
paying("patient", {"settle": SETTLE, "patience": 300})
paying("fenced", {"fences": True})
paying("groundless", {})
paying("blind")
paying("windowed", dedup_window=60)
paying("brief window", dedup_window=1, idempotent=True)
paying("by a child", {"settle": SETTLE}, pay_in_a_child)


@step("plain")
def plain(ctx, fault=None):
    """Idempotent. `fault` lets one iteration of a loop go wrong."""
    if fault != "none":
        ask(ctx, "start")
        ctx.config = {"before": fault, "always": "true"} if fault else ctx.config
        go_wrong(ctx, "before")
    return {"receipt": "none"}


@step("caller")
def caller(ctx):
    """Idempotent, with two payments. The second gets the config, but for `between`."""
    ask(ctx, "start")
    ctx.call(settled, "first", {}, {"impatient": "true"} if "impatient" in ctx.config else {})
    go_wrong(ctx, "between")
    return ctx.call(settled, "second", {}, ctx.config)


@step("forward")
def forward(ctx):
    return ctx.call(settled, "payment", {}, ctx.config)


in_flight = set()


async def pay_beside_others(ctx):
    """It takes its time, so that its process fills up."""
    in_flight.add(token := object())
    try:
        await asyncio.sleep(0.3)
        return await asyncio.to_thread(pay, ctx, in_flight=len(in_flight))
    finally:
        in_flight.discard(token)


async_settled = step("async settled", idempotent=False)(pay_beside_others)
async_settled.probe(settle=SETTLE, patience=PATIENCE)(lambda ctx: find(ctx))
async_fenced = step("async fenced", idempotent=False)(pay_beside_others)
async_fenced.probe(fences=True, patience=PATIENCE)(lambda ctx: find(ctx, bar=True))


@step("async forward")
async def async_forward(ctx):
    return await ctx.call(async_settled, "payment", {}, ctx.config)
