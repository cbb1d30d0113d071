"""The steps of the rich workflows. They pay and refund through support/bank.py.

An account names one payment that a family is to make, whichever of its runs makes it.
"""

import json
import os
import random
import socket
import time

from chordal import Absent, Committed, StepError, step

SETTLE = 3.0
CALM = "calm"
"""Nothing is declined in a run whose id ends so."""
IDEMPOTENT = ("undeclared", "windowed")
PAYING = ("settled", "fenced", "blind", *IDEMPOTENT)
CALLING = ("caller", "agent")
CALLS = ("one", "two")
REFUNDING = ("refund", "fenced refund")


def send(request):
    """None is no answer. The virtual soak replaces this."""
    with socket.create_connection(("127.0.0.1", int(os.environ["BANK_PORT"]))) as bank:
        bank.sendall(json.dumps({**request, "sent": time.monotonic()}).encode() + b"\n")
        return json.loads(bank.makefile().read() or "null")


def ask(ctx, what, **more):
    who = {"run": ctx.run_id, "operation": ctx.operation, "attempt": ctx.attempt, "pid": os.getpid()}
    terms = {"key": ctx.idempotency_key, "fence": ctx.fence, "deduplicate": False, "patient": False}
    if (answer := send({"what": what, **who, **terms, **more})) is None:
        raise ConnectionError("the bank hung up")
    return answer


def flatten(value):
    if isinstance(value, list):
        return [part for item in value for part in flatten(item)]
    return [] if value is None else [value]


def maybe_decline(ctx, chance):
    dice = random.Random(f"{ctx.run_id} {ctx.operation} {ctx.attempt}")
    if not ctx.run_id.endswith(CALM) and dice.random() < chance:
        raise StepError("declined")


def book(ctx, kind, declines, **entry):
    ask(ctx, "start", fenced=kind.startswith("fenced"))
    maybe_decline(ctx, declines)
    answer = ask(ctx, "pay", deduplicate=kind == "windowed", **entry)
    if "refused" in answer:
        raise StepError(answer["refused"])
    return {"receipts": [answer["receipt"]]}


def define(kind, probe=None, **options):
    def pay(ctx, account):
        """A node named `first` has an error handler, which is to be reached often."""
        return book(ctx, kind, 0.4 if ctx.node == "first" else 0.05, account="/".join(flatten(account)))

    def refund(ctx, receipts):
        return book(ctx, kind, 0.03, refunds=flatten(receipts))

    def find(ctx):
        answer = ask(ctx, "find", bar="fences" in probe)
        return Committed({"receipts": [answer["receipt"]]}) if "receipt" in answer else Absent()

    made = step(kind, **options)(refund if kind in REFUNDING else pay)
    if probe:
        made.probe(patience=4 * SETTLE, **probe)(find)
    return made


settled = define("settled", {"settle": SETTLE}, idempotent=False)
undeclared = define("undeclared", {"settle": SETTLE})
fenced = define("fenced", {"fences": True}, idempotent=False)
windowed = define("windowed", dedup_window=3600)
blind = define("blind", idempotent=False)
refund = define("refund", {"settle": SETTLE}, idempotent=False)
fenced_refund = define("fenced refund", {"fences": True}, idempotent=False)


@step("check")
def check(ctx):
    """Has no effect, and often fails."""
    ask(ctx, "start")
    maybe_decline(ctx, 0.3)
    return {"receipts": []}


@step("caller")
def caller(ctx, account):
    calls = zip((settled, fenced), CALLS, strict=True)
    return {
        "receipts": [ctx.call(pay, name, {"account": [account, name]})["receipts"] for pay, name in calls]
    }


@step("model")
def model(ctx):
    """Idempotent, and never gives the same answer twice."""
    ask(ctx, "start")
    return {"id": f"{ctx.run_id}-{random.getrandbits(48):x}"}


@step("agent")
def agent(ctx, account):
    """Names each payment as its model says, so asking the model again would pay again."""
    receipts = []
    for name in CALLS:
        tool = ctx.call(model, f"ask-{name}", {})["id"]
        receipts += ctx.call(settled, f"tool-{tool}", {"account": [account, name]})["receipts"]
    maybe_decline(ctx, 0.05)
    return {"receipts": receipts}
