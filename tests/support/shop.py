"""Workflows over `shop_steps.py`."""

from pathlib import Path

import psutil

from chordal import Workflow
from chordal.authoring.builder import Expr, Port

STEPS = Path(__file__).with_name("shop_steps.py")


def saved(flow, folder):
    path = Path(folder, f"{flow.id}.hxml")
    path.write_bytes(flow.to_bytes())
    return path


def one(impl, name="one", **options):
    flow = Workflow(name)
    flow.task("work", impl, **options)
    return flow


def echoing(**types):
    """Its inputs come back as its outputs."""
    flow = Workflow("echoing")
    start = flow.source("start", outputs=types)
    work = flow.task("work", "shop.echo", inputs={name: start[name] for name in types}, outputs=types)
    flow.sink("end", inputs={name: work[name] for name in types})
    return flow


def payment(flow, impl, folder, **options):
    inputs = {"folder": str(folder)}
    return flow.task("pay", impl, inputs=inputs, outputs={"amount": "integer"}, idempotent=False, **options)


def paying(impl, folder, name="paying"):
    flow = Workflow(name)
    flow.sink("end", inputs={"amount": payment(flow, impl, folder)["amount"]})
    return flow


def paying_each(impl, folder, count, name="each"):
    flow = Workflow(name)
    flow.repeat("loop", count, payment(flow, impl, folder), max_concurrency=count, on_item_failure="continue")
    return flow


def reviewing(name="reviewing"):
    flow = Workflow(name)
    review = flow.human("review", inputs={"claim": "a vase"}, outputs={"approved": "boolean"})
    flow.sink("end", inputs={"approved": review["approved"]})
    return flow


def reviewing_each(count):
    flow = Workflow("reviews")
    review = flow.human("review", inputs={"n": Port(Expr("index"))}, outputs={"approved": "boolean"})
    loop = flow.repeat("loop", count, review, max_concurrency=count, outputs=["approved"])
    flow.sink("end", inputs={"approved": loop["approved"]})
    return flow


def processes_in(folder):
    """Those that a command in local mode started there: they have it as their home or their folder."""
    found = []
    for process in psutil.process_iter(["cwd", "environ", "status"]):
        places = (process.info["cwd"] or "", (process.info["environ"] or {}).get("CHORDAL_HOME", ""))
        if process.info["status"] != psutil.STATUS_ZOMBIE and any(
            Path(p).is_relative_to(folder) for p in places
        ):
            found.append(process)
    return found
