"""Workflows made of `watched_steps`."""

from pathlib import Path

from chordal import Workflow
from chordal.authoring.builder import Expr, Port, Retry

STEPS = Path(__file__).with_name("watched_steps.py")
MARKUP = """<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;'"""


def echoing():
    flow = Workflow("echoing")
    start = flow.source("start", outputs={"text": "string"})
    echo = flow.task("echo", "watched.echo", inputs={"text": start["text"]}, outputs={"text": "string"})
    flow.sink("end", inputs={"text": echo["text"]})
    return flow


def failing(text="no such account"):
    flow = Workflow("failing")
    first = flow.task("first", "watched.echo", outputs=["text"])
    flow.sink("end", after=flow.task("refuse", "watched.refuse", inputs={"text": text}, after=first))
    return flow


def retrying():
    flow = Workflow("retrying")
    flow.task("flaky", "watched.flaky", retry=Retry(2, backoff="none"))
    return flow


def probed():
    flow = Workflow("probed")
    flow.task("send", "watched.send", idempotent=False)
    return flow


def paying(amounts=(1, 13, 2)):
    """The payment of 13 is held."""
    flow = Workflow("paying")
    flow.task(
        "pay", "watched.pay", inputs={"amount": Expr("item")}, outputs={"paid": "integer"}, idempotent=False
    )
    size = len(amounts)
    each = flow.for_each(
        "each",
        list(amounts),
        "pay",
        max_iterations=size,
        max_concurrency=size,
        outputs={"paid": "array<integer>"},
    )
    flow.sink("end", inputs={"paid": each["paid"]})
    return flow


def reviewing(shown="a refund"):
    flow = Workflow("reviewing")
    ports = {"approved": "boolean", "limit": "integer", "note": Port(type="string", required=False)}
    review = flow.human("review", inputs={"subject": shown, "account": 2**60 + 1}, outputs=ports)
    flow.sink("end", inputs={"approved": review["approved"], "limit": review["limit"]})
    return flow


def waiting():
    flow = Workflow("waiting")
    flow.sink("end", inputs={"n": flow.wait("gate", event="go", outputs={"n": "integer"})["n"]})
    return flow


def blocking(until, queue="default"):
    flow = Workflow("blocking")
    flow.task("block", "watched.block", inputs={"until": str(until)}, queue=queue)
    return flow


def wide(size):
    """A node, then `size` side by side, of which the last fails."""
    flow = Workflow("wide")
    root = flow.parallel("root")
    nodes = [
        flow.task(f"n{index}", "watched.echo", outputs=["text"], after=root) for index in range(size - 1)
    ]
    flow.task("last", "watched.refuse", inputs={"text": "no"}, after=nodes)
    return flow


def checking(size, mended, on_item_failure="continue", max_concurrency=20):
    """Each of the input `rows` that has a negative amount fails, until the file `MENDED.ok` exists."""
    flow = Workflow("checking")
    inputs = {"row": Expr("item"), "mended": str(mended)}
    body = flow.task("check", "watched.check", inputs=inputs, outputs={"doubled": "integer"})
    rows = flow.source("start", outputs={"rows": "array"})["rows"]
    options = {"key": "name", "max_concurrency": max_concurrency, "on_item_failure": on_item_failure}
    flow.for_each("each", rows, body, max_iterations=size, **options)
    return flow


def reporting(summary):
    """It makes two files and a folder of the input `source`, and writes an artifact to the path `summary`."""
    flow = Workflow("reporting")
    report = flow.task(
        "report",
        "watched.report",
        inputs={"source": flow.source("start", outputs={"source": "file"})["source"]},
        outputs={"page": "file", "large": "file", "site": "folder"},
        artifacts={flow.artifact("summary", "report", uri=summary): "out"},
    )
    flow.sink("end", inputs={"page": report["page"]})
    return flow


def leaking():
    flow = Workflow("leaking")
    flow.task(
        "leak", "watched.leak", resources={"bank": flow.resource("bank", "service", credential="BANK_KEY")}
    )
    return flow
