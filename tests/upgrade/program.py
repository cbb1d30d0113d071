"""A user's steps and workflows, written for the release. Both sides of the upgrade run them unchanged."""

import json
import os
from http.client import HTTPConnection
from urllib.parse import urlsplit

import chordal
from chordal import Absent, Committed, Expr, Limit, StepError, Workflow, step

RECEIPT = {"receipt": "string"}
SETTLE = 0.5


def ask(method, path, body=None, **headers):
    bank = HTTPConnection(urlsplit(os.environ["BANK_URL"]).netloc)
    try:
        bank.request(method, path, body and json.dumps(body), headers)
        reply = bank.getresponse()
        return json.load(reply) if reply.status == 200 else None
    finally:
        bank.close()


def send(ctx):
    payment = {"run": ctx.run_id, "operation": ctx.operation, "code": chordal.__file__}
    if receipt := ask("POST", "/payments", payment, **{"Idempotency-Key": ctx.idempotency_key}):
        return receipt
    raise StepError("declined")


def find(ctx):
    receipt = ask("GET", f"/payments/{ctx.idempotency_key}")
    return Committed(receipt) if receipt else Absent()


pay = step("bank.pay", idempotent=False)(send)
pay.probe(settle=SETTLE)(find)
pay_blindly = step("bank.pay_blindly", idempotent=False)(send)
pay_undeclared = step("bank.pay_undeclared")(send)
pay_undeclared.probe(settle=SETTLE)(find)


@step("bank.quote")
def quote(size: int):
    print("quoting")
    return {"text": "q" * size}


@step("bank.pay_thrice")
def pay_thrice(ctx):
    ctx.call(quote, "quote", {"size": 1})
    return {"receipt": " ".join(ctx.call(pay, name, {})["receipt"] for name in ("one", "two", "three"))}


def payment(flow, name, impl=pay, **options):
    return flow.task(name, impl, outputs=RECEIPT, **options)


def ending_with(flow, last, port="receipt"):
    flow.sink("end", inputs={port: last[port]})
    return flow


def single(impl):
    flow = Workflow("single")
    return ending_with(flow, payment(flow, "pay", impl))


def pair(first=pay, name="pair"):
    flow = Workflow(name)
    return ending_with(flow, payment(flow, "last", after=payment(flow, "first", first)))


def saga():
    flow = Workflow("saga")
    first = payment(flow, "first").undone_by(payment(flow, "refund_first"))
    second = payment(flow, "second", after=first).undone_by(payment(flow, "refund_second"))
    return ending_with(flow, payment(flow, "last", after=second))


def waiting(kind):
    """Pays, waits for a `signal` or a `person`, and pays again."""
    flow = Workflow(kind)
    first = payment(flow, "first")
    if kind == "person":
        approval = flow.human("approve", outputs={"approved": "boolean"}, after=first)
        return ending_with(flow, payment(flow, "last", after=approval, when="approve.approved"))
    return ending_with(flow, payment(flow, "last", after=flow.wait("go", event="go", after=first)))


def timer():
    flow = Workflow("timer")
    return ending_with(flow, payment(flow, "pay", after=flow.wait("nap", 1)))


def scheduled():
    flow = Workflow("scheduled")
    start = flow.source("start", outputs={"time": "dateTime"})
    flow.wait("go", event="go", after=payment(flow, "pay", after=start))
    return flow


def loop():
    flow = Workflow("loop")
    start = flow.source("start", outputs={"sellers": "array<string>"})
    body = payment(flow, "pay", limits=[Limit("bank", concurrency=2)], when=Expr("item != ''"))
    outputs = {"receipt": "array<string>"}
    each = flow.for_each("each", start["sellers"], body, max_iterations=9, max_concurrency=4, outputs=outputs)
    return ending_with(flow, each)


def parent():
    pair(pay_undeclared, "child").save("child.hxml")
    flow = Workflow("parent")
    return ending_with(flow, flow.subworkflow("child", "child.hxml", outputs=RECEIPT))


def quoted(size, **options):
    flow = Workflow("quoted")
    return ending_with(
        flow, flow.task("quote", quote, inputs={"size": size}, outputs={"text": "string"}, **options), "text"
    )


def over_http(run_id, desk):
    flow = Workflow("http")
    looking_up = {"lookup": f"/{desk}/{{idempotencyKey}}", "settle": str(SETTLE)}
    recovery = {"dedupWindow": "3600"} if desk == "deduplicating" else looking_up
    flow.task(
        "pay",
        "chordal.http",
        inputs={"run": run_id, "operation": "pay"},
        config={"method": "POST", "path": f"/{desk}", **recovery},
        resources={"bank": flow.resource("bank", "service", uri=os.environ["BANK_URL"])},
    )
    return flow


def submissions():
    """The workflow and the inputs of each run."""
    with_no_inputs = {
        "succeeded": pair(),
        "large": quoted(300_000),
        "cached": quoted(3, cache=True),
        "cache-hit": quoted(3, cache=True),
        "failed": pair(),
        "compensated": saga(),
        "cancelled": waiting("signal"),
        "held": single(pay_blindly),
        "signal": waiting("signal"),
        "person": waiting("person"),
        "paused": waiting("signal"),
        "subworkflow": parent(),
        "calls": single(pay_thrice),
        "unwinding": saga(),
        "http-verbatim": over_http("http-verbatim", "verbatim"),
        "http-unquoting": over_http("http-unquoting", "unquoting"),
        "http-deduplicating": over_http("http-deduplicating", "deduplicating"),
        "timer": timer(),
        "queued": pair(),
        "unsealed": waiting("signal"),
    }
    return {
        **{run_id: (flow, {}) for run_id, flow in with_no_inputs.items()},
        "resumed": (loop(), {"sellers": ["ann"]}),
        "loop": (loop(), {"sellers": ["ann", "bob", "cy", "di", "ed", "flo"]}),
    }
